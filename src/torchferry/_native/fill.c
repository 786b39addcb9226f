/* Writes nested data into the output, checking each length and kind on the way.
 *
 * Python code can run in count_work() and during a bulk copy. After either, a row's length
 * is checked and its items are fetched again.
 */
#include "number.h"

/* Numbers read between two calls of count_work(). */
#define STRETCH (1 << 16)

static Status fill_item(Job *job, PyObject *x, int depth, char *out);

/* Pads `bytes` of output by doubling what is already there. */
static void pad(const Job *job, char *out, Py_ssize_t bytes)
{
    Py_ssize_t done = sizeof job->pad;
    if (bytes == 0) return;
    if (memcmp(job->pad, job->pad + 1, done - 1) == 0) {
        memset(out, job->pad[0], bytes);
        return;
    }
    memcpy(out, job->pad, Py_MIN(done, bytes));
    for (; done < bytes; done *= 2) memcpy(out + done, out, Py_MIN(done, bytes - done));
}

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
    switch (job->kind) {
        FOR_EACH_KIND(STORE_PLAIN)
    default: return 0;
    }
}

static Status fill_number(Job *job, PyObject *x, char *out)
{
    Kind kind = kind_of_scalar_type(Py_TYPE(x));
    if (kind == job->kind) { /* bit for bit, which a trip through double is not for NaN */
        memcpy(out, scalar_data(x), kind_size(kind));
        return DONE;
    }
    Number n;
    Status status = admit(job, read_number(job, x, &n));
    return status == DONE && !store(job->kind, out, n) ? DECLINED : status;
}

static Status fill_numbers(Job *job, PyObject *row, Py_ssize_t length, char *out)
{
    Py_ssize_t size = kind_size(job->kind), i = 0;
    Status status = DONE;
    while (status == DONE && i < length) {
        if (Py_SIZE(row) != length) return DECLINED;
        PyObject **items = PySequence_Fast_ITEMS(row);
        Py_ssize_t start = i, end = Py_MIN(length, i + STRETCH);
        while (status == DONE && i < end) {
            PyObject *x = items[i];
            Py_ssize_t plain = PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyBool_Check(x)
                                   ? fill_plain(job, items + i, end - i, out + i * size)
                                   : 0;
            /* At this depth only a number or a 0-d array is accepted: no Python code runs. */
            if (plain == 0) status = fill_item(job, x, job->ndim, out + i * size);
            i += Py_MAX(plain, 1);
        }
        if (status == DONE) status = count_work(job, end - start);
    }
    return status;
}

static bool may_be_short(const Job *job, int depth)
{
    return job->mode == PADDED || (job->mode == JAGGED && depth == 1);
}

/* Whether `length` items suit the dimension. A jagged row is checked by fill_jagged(). */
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

static Status fill_row(Job *job, PyObject *row, int depth, char *out)
{
    Py_ssize_t length = Py_SIZE(row);
    if (depth >= job->ndim || !length_suits(job, depth, length)) return DECLINED;
    Py_ssize_t stride = job->strides[depth];
    Status status = length == 0 ? admit_empty_row(job, depth) : DONE;
    if (status != DONE) return status;
    Py_INCREF(row); /* Python code may drop it from its parent */
    if (depth == job->ndim - 1) {
        status = fill_numbers(job, row, length, out);
    } else {
        for (Py_ssize_t i = 0; status == DONE && i < length; i++) {
            status = Py_SIZE(row) != length ? DECLINED
                                            : fill_item(job, PySequence_Fast_ITEMS(row)[i],
                                                        depth + 1, out + i * stride);
            if (status == DONE) status = count_work(job, 0);
        }
    }
    Py_DECREF(row);
    if (status == DONE && job->mode == PADDED) {
        pad(job, out + length * stride, (job->shape[depth] - length) * stride);
    }
    return status;
}

static Status fill_array(Job *job, PyArrayObject *array, int depth, char *out)
{
    int ndim = PyArray_NDIM(array);
    if (depth + ndim != job->ndim) return DECLINED;
    bool gaps = false; /* between the array's rows in the output */
    for (int d = 0; d < ndim; d++) {
        if (!length_suits(job, depth + d, PyArray_DIM(array, d))) return DECLINED;
        gaps |= d > 0 && PyArray_DIM(array, d) < job->shape[depth + d];
    }
    Kind kind = kind_of_array(array);
    Status status = kind == job->kind ? DONE : admit(job, kind);
    if (status != DONE) return status;
    if (kind >= K_C64 && job->kind < K_C64 && job->kind != K_BOOL)
        return DECLINED; /* even if empty */

    Py_ssize_t bytes = ndim ? PyArray_DIM(array, 0) * job->strides[depth] : kind_size(job->kind);
    if (job->mode == PADDED && ndim > 0) {
        Py_ssize_t from = gaps ? 0 : bytes;
        pad(job, out + from, job->shape[depth] * job->strides[depth] - from);
    }
    if (kind == job->kind && !gaps && 0 < bytes && bytes <= 4096 &&
        PyArray_IS_C_CONTIGUOUS(array)) {
        memcpy(out, PyArray_BYTES(array), bytes);
        job->work += bytes / 8;
        return DONE;
    }
    return copy_array(job, array, kind, job->strides + depth, out);
}

static Status fill_item(Job *job, PyObject *x, int depth, char *out)
{
    if (is_array(x)) return fill_array(job, (PyArrayObject *)x, depth, out);
    if (is_row(x)) return fill_row(job, x, depth, out);
    return depth == job->ndim ? fill_number(job, x, out) : DECLINED;
}

/* Writes the rows of `data` end to end. */
static Status fill_jagged(Job *job, PyObject *data, char *out)
{
    Py_ssize_t used = 0;
    Status status = DONE;
    for (Py_ssize_t i = 0; status == DONE && i < Py_SIZE(data); i++) {
        PyObject *row = PySequence_Fast_ITEMS(data)[i];
        Py_ssize_t length = row_length(row);
        if (length < 0 || length > job->shape[1] - used) return DECLINED;
        status = fill_item(job, row, 1, out + used * job->strides[1]);
        used += length;
        if (status == DONE) status = count_work(job, 0);
    }
    return status == DONE && used != job->shape[1] ? DECLINED : status;
}

Status fill(Job *job, PyObject *data, char *out)
{
    return job->mode == JAGGED ? fill_jagged(job, data, out) : fill_item(job, data, 0, out);
}
