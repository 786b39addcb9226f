/* gather(): copies spans of arrays into the rows of one array, and pads the short rows. */
#include "../native.h"

typedef struct {
    PyArrayObject *array;
    Output out;
    int ndim; /* of one row */
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    bool is_raw; /* the core lacks the dtype, and copies it as a kind of the same size */
    bool has_pad, pads_left;
} Rows;

static Status refuse(PyObject *type, const char *message)
{
    PyErr_Format(type, "gather: %s", message);
    return FAILED;
}

static Kind kind_of_size(Py_ssize_t size)
{
    for (int kind = K_U8; kind < KIND_COUNT; kind++) {
        if (kind_size(kind) == size) return kind;
    }
    return K_NONE;
}

static Status open_output(Rows *rows, PyObject *out, PyObject *pad)
{
    PyArrayObject *array = rows->array = (PyArrayObject *)out;
    if (!PyArray_Check(out) || PyArray_NDIM(array) < 2 || PyArray_NDIM(array) > NPY_MAXDIMS ||
        !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISWRITEABLE(array)) {
        return refuse(PyExc_TypeError, "out must be a writable, contiguous array of rows");
    }
    Kind kind = kind_of_array(array);
    rows->is_raw = kind == K_NONE;
    if (rows->is_raw && !PyDataType_REFCHK(PyArray_DESCR(array))) {
        kind = kind_of_size(PyArray_ITEMSIZE(array));
    }
    if (kind == K_NONE) return DECLINED;
    rows->out = output_of(kind, PyArray_NBYTES(array));
    rows->ndim = PyArray_NDIM(array) - 1;
    /* NumPy's stride for an axis of length one may be anything. */
    Py_ssize_t stride = kind_size(kind);
    for (int d = rows->ndim - 1; d >= 0; stride *= rows->shape[d--]) {
        rows->shape[d] = PyArray_DIM(array, d + 1);
        rows->strides[d] = stride;
    }
    rows->has_pad = pad != Py_None;
    if (!rows->has_pad) return DONE;
    if (!PyArray_Check(pad) || PyArray_NDIM((PyArrayObject *)pad) != 0 ||
        !PyArray_EquivArrTypes((PyArrayObject *)pad, array)) {
        return refuse(PyExc_TypeError, "pad must be a 0-d array with the dtype of out");
    }
    memcpy(rows->out.pad, PyArray_DATA((PyArrayObject *)pad), kind_size(kind));
    repeat_pad(&rows->out);
    return DONE;
}

/* Sets `numbers` to the `count` integers of `x`, or to NULL if `x` is None. */
static Status open_numbers(PyObject *x, Py_ssize_t count, const int64_t **numbers)
{
    PyArrayObject *array = (PyArrayObject *)x;
    *numbers = NULL;
    if (x == Py_None) return DONE;
    if (!PyArray_Check(x) || kind_of_array(array) != K_I64 || !PyArray_ISCARRAY_RO(array) ||
        PyArray_SIZE(array) != count) {
        return refuse(PyExc_TypeError, "expected a contiguous int64 array, one number a row");
    }
    *numbers = PyArray_DATA(array);
    return DONE;
}

/* A chunk that rows are taken from. view.shape[0] is the length of the current row. */
typedef struct {
    View view;
    const char *data;
    Py_ssize_t length;
    bool is_like_output; /* so a row takes one memcpy */
} Chunk;

/* The tuple of chunks keeps the array alive. */
static Status open_chunk(const Rows *rows, PyObject *chunks, int64_t index, Chunk *chunk)
{
    if (index < 0 || index >= PyTuple_GET_SIZE(chunks)) {
        return refuse(PyExc_IndexError, "there is no such chunk");
    }
    View *view = &chunk->view;
    PyArrayObject *array = (PyArrayObject *)(view->owner = PyTuple_GET_ITEM(chunks, index));
    if (!PyArray_Check(array) || PyArray_NDIM(array) != rows->ndim ||
        !PyArray_CompareLists(PyArray_DIMS(array) + 1, rows->shape + 1, rows->ndim - 1)) {
        return refuse(PyExc_ValueError, "a chunk is not an array with the inner shape of out");
    }
    view->kind = !rows->is_raw                               ? kind_of_array(array)
                 : PyArray_EquivArrTypes(array, rows->array) ? rows->out.kind
                                                             : K_NONE;
    view->ndim = rows->ndim;
    view->shape = memcpy(view->own_shape, PyArray_DIMS(array), rows->ndim * sizeof(npy_intp));
    view->strides =
        memcpy(view->own_strides, PyArray_STRIDES(array), rows->ndim * sizeof(npy_intp));
    chunk->data = PyArray_BYTES(array);
    chunk->length = PyArray_DIM(array, 0);
    chunk->is_like_output = view->kind == rows->out.kind && PyArray_IS_C_CONTIGUOUS(array);
    return view->kind == K_NONE ? DECLINED : DONE;
}

static inline Status write_row(Rows *rows, Chunk *chunk, int64_t start, int64_t length, char *to)
{
    if (length > rows->shape[0] || (length < rows->shape[0] && !rows->has_pad)) {
        return refuse(PyExc_ValueError, "a row is too long, or is short and there is no pad");
    }
    Py_ssize_t bytes = length * rows->strides[0], spare = rows->shape[0] * rows->strides[0] - bytes;
    if (spare > 0) write_pad(&rows->out, rows->pads_left ? to : to + bytes, spare);
    if (length == 0) return DONE;
    if (start < 0 || start > chunk->length - length) {
        return refuse(PyExc_IndexError, "a row lies outside its chunk");
    }
    to += rows->pads_left ? spare : 0;
    chunk->view.data = chunk->data + start * chunk->view.strides[0];
    chunk->view.own_shape[0] = length;
    if (!chunk->is_like_output || bytes > 4096) {
        return copy_view(&rows->out, &chunk->view, rows->strides, to);
    }
    memcpy(to, chunk->view.data, bytes);
    return DONE;
}

/* Rows in random order are seldom in the cache, so those that come soon are asked for early.
 * Nothing is checked yet, and a prefetch of a bad address does no harm. */
static inline void prefetch_row(PyObject *chunks, int64_t index, int64_t start, int64_t length)
{
#ifdef __GNUC__
    if (index < 0 || index >= PyTuple_GET_SIZE(chunks)) return;
    PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(chunks, index);
    if (!PyArray_CheckExact(array) || PyArray_NDIM(array) == 0) return;
    uintptr_t stride = PyArray_STRIDE(array, 0), bytes = Py_MIN((uintptr_t)length * stride, 1024);
    uintptr_t first = (uintptr_t)PyArray_BYTES(array) + (uintptr_t)start * stride;
    for (uintptr_t at = 0; at < bytes; at += 64) __builtin_prefetch((void *)(first + at));
#endif
}

KEYWORD_CALL(py_gather)
{
    enum { WHICH, STARTS, LENGTHS, PAD, LEFT, COUNT };
    static Keyword known[COUNT] = {{"which"}, {"starts"}, {"lengths"}, {"pad"}, {"left"}};
    PyObject *given[COUNT];
    if (!check_call(nargs, 2) || !read_keywords(keywords, args + 2, known, COUNT, given)) {
        return NULL;
    }
    PyObject *chunks = args[1];
    const int64_t *which, *starts, *lengths;
    Rows rows;
    rows.pads_left = given[LEFT] == Py_True;
    Status status = PyTuple_Check(chunks) ? open_output(&rows, args[0], given[PAD])
                                          : refuse(PyExc_TypeError, "chunks must be a tuple");
    Py_ssize_t count = status == DONE ? PyArray_DIM(rows.array, 0) : 0;
    if (status == DONE) status = open_numbers(given[WHICH], count, &which);
    if (status == DONE) status = open_numbers(given[STARTS], count, &starts);
    if (status == DONE) status = open_numbers(given[LENGTHS], count, &lengths);

    Chunk chunk;
    char *to = status == DONE ? PyArray_BYTES(rows.array) : NULL;
    int64_t current = 0, next = 0;
    for (Py_ssize_t i = 0; status == DONE && i < count; i++) {
        int64_t index = which ? which[i] : 0, length = lengths ? lengths[i] : rows.shape[0];
        length = Py_MAX(length, 0);
        Py_ssize_t soon = i + 8;
        if (starts && soon < count) {
            prefetch_row(chunks, which ? which[soon] : 0, starts[soon],
                         lengths ? lengths[soon] : rows.shape[0]);
        }
        if (i == 0 || index != current) status = open_chunk(&rows, chunks, current = index, &chunk);
        if (status == DONE)
            status = write_row(&rows, &chunk, starts ? starts[i] : next, length, to);
        if (status != DONE) break;
        next += length;
        to += rows.shape[0] * rows.strides[0];
        status = count_work(&rows.out, rows.shape[0]);
    }
    return status == FAILED ? NULL : PyBool_FromLong(status == DONE);
}
