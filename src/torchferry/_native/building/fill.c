/* Writes nested data into the output, checking each length and kind on the way.
 *
 * Python code can run in count_work() and while an array or a tensor is read. After either, a
 * row's length is checked and its items are fetched again.
 */
#include "../number.h"

/* Numbers read between two calls of count_work(). */
#define STRETCH (1 << 16)

static Status fill_item(Job *job, PyObject *x, int depth, char *out);

/* The hot loop. Stores the leading items that are floats, small ints or bools, of kinds
 * already accepted, and returns how many there were. */
static inline Py_ALWAYS_INLINE Py_ssize_t store_plain(Kind kind, const Job *job, PyObject **items,
                                                      Py_ssize_t count, char *out)
{
    const PyTypeObject *floats = job->accepted & (1u << job->real_kind) ? &PyFloat_Type : NULL;
    const PyTypeObject *ints = job->accepted & (1u << K_I64) ? &PyLong_Type : NULL;
    const PyTypeObject *bools = job->accepted & (1u << K_BOOL) ? &PyBool_Type : NULL;
    const Py_ssize_t size = kind_size(kind);
    Py_ssize_t i = 0, before;
    int64_t value;
    do {
        before = i;
        while (i < count && Py_TYPE(items[i]) == floats &&
               store(kind, out + i * size, (Number){REAL, .re = PyFloat_AS_DOUBLE(items[i])})) {
            i++;
        }
        while (i < count && Py_TYPE(items[i]) == ints && read_small_int(items[i], &value) &&
               store(kind, out + i * size, (Number){SIGNED, .i = value})) {
            i++;
        }
        while (i < count && Py_TYPE(items[i]) == bools &&
               store(kind, out + i * size, (Number){SIGNED, .i = items[i] == Py_True})) {
            i++;
        }
    } while (i < count && i > before);
    return i;
}

#define STORE_PLAIN(kind, name, size)                                                              \
    case kind: return store_plain(kind, job, items, count, out);

static Py_ssize_t fill_plain(const Job *job, PyObject **items, Py_ssize_t count, char *out)
{
    switch (job->out.kind) {
        FOR_EACH_KIND(STORE_PLAIN)
    default: return 0;
    }
}

static Py_NO_INLINE Status fill_number(Job *job, PyObject *x, char *out)
{
    Kind kind = kind_of_scalar_type(Py_TYPE(x));
    if (kind == job->out.kind) { /* copied as bits, which keeps the payload of a NaN */
        memcpy(out, scalar_data(x), kind_size(kind));
        return admit(job, kind);
    }
    Number n;
    Status status = admit(job, read_number(job, x, &n));
    if (status != DONE) return status;
    /* torch.tensor makes a double of a Python int before it rounds that to a narrower float. */
    if (PyLong_CheckExact(x) && job->out.kind > K_I64) n = (Number){REAL, .re = real_part(n)};
    return store(job->out.kind, out, n) ? DONE : DECLINED;
}

static Status fill_numbers(Job *job, PyObject *row, Py_ssize_t length, char *out)
{
    Py_ssize_t size = kind_size(job->out.kind), i = 0;
    Status status = DONE;
    while (status == DONE && i < length) {
        if (Py_SIZE(row) != length) return DECLINED;
        PyObject **items = PySequence_Fast_ITEMS(row), *x = items[i];
        Py_ssize_t count =
            PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyBool_Check(x)
                ? fill_plain(job, items + i, Py_MIN(length - i, STRETCH), out + i * size)
                : 0;
        if (count == 0) status = fill_item(job, x, job->ndim, out + i * size);
        i += Py_MAX(count, 1);
        if (status == DONE) status = count_work(&job->out, count);
    }
    return status;
}

static bool may_be_short(const Job *job, int depth)
{
    return (job->mode == PADDED && depth > 0) || (job->mode == JAGGED && depth == 1);
}

/* Whether `length` items suit the dimension. */
static bool length_suits(const Job *job, int depth, Py_ssize_t length)
{
    return may_be_short(job, depth) ? length <= job->shape[depth] : length == job->shape[depth];
}

/* An empty list among ragged rows stands for any shape and has no kind. Any other has one
 * dimension and, as in torch.tensor, counts as a float unless rows may be ragged. */
static Status admit_empty_row(Job *job, int depth)
{
    if (!may_be_short(job, depth) && depth != job->ndim - 1) return DECLINED;
    return job->mode == RECTANGULAR ? admit(job, job->real_kind) : DONE;
}

/* Writes the padding beside a row of `length` items, and returns where its first item goes. */
static inline char *place_row(Job *job, int depth, Py_ssize_t length, char *out)
{
    if (depth == 1) job->row_length = length;
    if (job->mode != PADDED || length == job->shape[depth]) return out;
    Py_ssize_t stride = job->strides[depth], spare = (job->shape[depth] - length) * stride;
    bool left = job->pads_left && depth == 1;
    job->is_uneven |= depth > 1;
    write_pad(&job->out, left ? out : out + length * stride, spare);
    return left ? out + spare : out;
}

static Py_NO_INLINE Status fill_row(Job *job, PyObject *row, int depth, char *out)
{
    Py_ssize_t length = Py_SIZE(row);
    if (depth >= job->ndim || !length_suits(job, depth, length)) return DECLINED;
    Py_ssize_t stride = job->strides[depth];
    Status status = length == 0 ? admit_empty_row(job, depth) : DONE;
    if (status != DONE) return status;
    out = place_row(job, depth, length, out);
    Py_INCREF(row); /* Python code may drop it from its parent */
    if (depth == job->ndim - 1) {
        status = fill_numbers(job, row, length, out);
    } else {
        for (Py_ssize_t i = 0; status == DONE && i < length; i++) {
            status = Py_SIZE(row) != length ? DECLINED
                                            : fill_item(job, PySequence_Fast_ITEMS(row)[i],
                                                        depth + 1, out + i * stride);
            if (depth == 0 && job->lengths) job->lengths[i] = job->row_length;
            if (status == DONE) status = count_work(&job->out, 0);
        }
    }
    Py_DECREF(row);
    return status;
}

static inline Py_ALWAYS_INLINE Status fill_view(Job *job, const View *view, bool packed, int depth,
                                                char *out)
{
    if (depth + view->ndim != job->ndim) return DECLINED;
    bool gaps = false; /* between the view's rows in the output */
    for (int d = 0; d < view->ndim; d++) {
        if (!length_suits(job, depth + d, view->shape[d])) return DECLINED;
        gaps |= d > 0 && view->shape[d] < job->shape[depth + d];
    }
    Status status = admit_array(job, view->kind, view->ndim, view->shape);
    if (status != DONE) return status;
    if (view->kind <= K_I64 && (view->ndim > 0 || !is_array(view->owner))) {
        job->has_integer_array = true;
    }

    Py_ssize_t bytes = kind_size(job->out.kind);
    if (view->ndim > 0) {
        bytes = view->shape[0] * job->strides[depth];
        out = place_row(job, depth, view->shape[0], out);
    }
    if (gaps) {
        job->is_uneven |= depth > 1 || (depth == 1 && view->shape[0] > 0);
        write_pad(&job->out, out, bytes);
    } else if (view->kind == job->out.kind && 0 < bytes && bytes <= 4096 && packed) {
        memcpy(out, view->data, bytes);
        job->out.work += bytes / 8;
        return DONE;
    }
    return copy_view(&job->out, view, job->strides + depth, out);
}

/* This and fill_tensor() are not inlined, so that the frames of a deep recursion hold no View. */
static Py_NO_INLINE Status fill_array(Job *job, PyArrayObject *array, int depth, char *out)
{
    View view;
    Py_INCREF(array); /* the check runs Python code, which may drop it from its row */
    Status status = PyArray_BASE(array) ? check_map(&job->maps, array) : DONE;
    view_array(array, kind_of_array(array), &view);
    if (status == DONE) status = fill_view(job, &view, PyArray_IS_C_CONTIGUOUS(array), depth, out);
    Py_DECREF(array);
    return status;
}

static Py_NO_INLINE Status fill_tensor(Job *job, PyObject *tensor, int depth, char *out)
{
    View view;
    Status status = view_element(job, tensor, &view);
    if (status != DONE) return status;
    /* Python copies a lone tensor in its own order, as clone() does. */
    bool packed = is_packed(&view);
    return packed || depth > 0 ? fill_view(job, &view, packed, depth, out) : DECLINED;
}

static Status fill_item(Job *job, PyObject *x, int depth, char *out)
{
    if (is_array(x)) return fill_array(job, (PyArrayObject *)x, depth, out);
    if (is_row(x)) return fill_row(job, x, depth, out);
    if (is_plain_tensor(x)) return fill_tensor(job, x, depth, out);
    return depth == job->ndim ? fill_number(job, x, out) : DECLINED;
}

/* Writes the rows of `data` end to end. Meanwhile shape[1] is the room that is left. */
static Status fill_jagged(Job *job, PyObject *data, char *out)
{
    Py_ssize_t total = job->shape[1];
    Status status = DONE;
    for (Py_ssize_t i = 0; status == DONE && i < Py_SIZE(data); i++) {
        char *to = out + (total - job->shape[1]) * job->strides[1];
        status = fill_item(job, PySequence_Fast_ITEMS(data)[i], 1, to);
        if (status == DONE) job->shape[1] -= job->row_length;
        if (status == DONE) status = count_work(&job->out, 0);
    }
    if (status == DONE && job->shape[1] > 0) status = DECLINED;
    job->shape[1] = total;
    return status;
}

Status fill(Job *job, PyObject *data, char *out)
{
    return job->mode == JAGGED ? fill_jagged(job, data, out) : fill_item(job, data, 0, out);
}
