/* pad_rows(): copies rows that lie end to end into one array, and pads the short ones. */
#include "../native.h"

typedef struct {
    PyArrayObject *array;
    Output out;
    int ndim; /* of one row */
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    bool is_raw; /* the core lacks the dtype, and copies it as a kind of the same size */
} Rows;

static Status refuse(PyObject *type, const char *message)
{
    PyErr_Format(type, "pad_rows: %s", message);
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
    if (!PyArray_Check(pad) || PyArray_NDIM((PyArrayObject *)pad) != 0 ||
        !PyArray_EquivArrTypes((PyArrayObject *)pad, array)) {
        return refuse(PyExc_TypeError, "pad must be a 0-d array with the dtype of out");
    }
    memcpy(rows->out.pad, PyArray_DATA((PyArrayObject *)pad), kind_size(kind));
    repeat_pad(&rows->out);
    return DONE;
}

static Status open_flat(const Rows *rows, PyObject *flat, View *view)
{
    PyArrayObject *array = (PyArrayObject *)(view->owner = flat);
    if (!PyArray_Check(flat) || PyArray_NDIM(array) != rows->ndim ||
        !PyArray_CompareLists(PyArray_DIMS(array) + 1, rows->shape + 1, rows->ndim - 1)) {
        return refuse(PyExc_ValueError, "flat is not an array with the inner shape of out");
    }
    view->kind = !rows->is_raw                               ? kind_of_array(array)
                 : PyArray_EquivArrTypes(array, rows->array) ? rows->out.kind
                                                             : K_NONE;
    view->ndim = rows->ndim;
    view->data = PyArray_BYTES(array);
    view->shape = memcpy(view->own_shape, PyArray_DIMS(array), rows->ndim * sizeof(npy_intp));
    view->strides =
        memcpy(view->own_strides, PyArray_STRIDES(array), rows->ndim * sizeof(npy_intp));
    return view->kind == K_NONE ? DECLINED : DONE;
}

static Status write_rows(Rows *rows, View *view, const int64_t *lengths, Py_ssize_t count)
{
    bool is_like_output = view->kind == rows->out.kind && is_packed(view);
    Py_ssize_t left = view->shape[0], row_bytes = rows->shape[0] * rows->strides[0];
    char *to = PyArray_BYTES(rows->array);
    Status status = DONE;
    for (Py_ssize_t i = 0; status == DONE && i < count; i++, to += row_bytes) {
        int64_t length = Py_MAX(lengths[i], 0);
        if (length > rows->shape[0] || length > left) {
            return refuse(PyExc_ValueError, "a row is longer than out, or than what is left");
        }
        Py_ssize_t bytes = length * rows->strides[0];
        write_pad(&rows->out, to + bytes, row_bytes - bytes);
        view->own_shape[0] = length;
        if (is_like_output && bytes <= 4096) {
            memcpy(to, view->data, bytes);
        } else if (length > 0) {
            status = copy_view(&rows->out, view, rows->strides, to);
        }
        view->data += length * view->strides[0];
        left -= length;
        if (status == DONE) status = count_work(&rows->out, rows->shape[0]);
    }
    return status;
}

FASTCALL(py_pad_rows)
{
    if (!check_call(nargs, 4)) return NULL;
    PyArrayObject *lengths = (PyArrayObject *)args[2];
    Rows rows;
    View view;
    Status status = open_output(&rows, args[0], args[3]);
    if (status == DONE &&
        (!PyArray_Check(lengths) || kind_of_array(lengths) != K_I64 ||
         !PyArray_ISCARRAY_RO(lengths) || PyArray_SIZE(lengths) != PyArray_DIM(rows.array, 0))) {
        status = refuse(PyExc_TypeError, "lengths must be contiguous int64, one for each row");
    }
    if (status == DONE) status = open_flat(&rows, args[1], &view);
    if (status == DONE) {
        status = write_rows(&rows, &view, PyArray_DATA(lengths), PyArray_SIZE(lengths));
    }
    return status == FAILED ? NULL : PyBool_FromLong(status == DONE);
}
