/* What Flat does: joins arrays along an axis, and numbers and shifts the elements by their sample.
 *
 * _rules/layout/flattening.py owns these rules.
 */
#include "../number.h"

/* A view of an array or a plain tensor. If `row` is an array, Python code may run first. */
static Status view_row(Job *job, PyObject *row, View *view)
{
    if (is_plain_tensor(row)) return view_element(job, row, view);
    if (!is_array(row)) return DECLINED;
    PyArrayObject *array = (PyArrayObject *)row;
    Status status = PyArray_BASE(array) ? check_map(&job->maps, array) : DONE;
    view_array(array, kind_of_array(array), view);
    return status == DONE && (view->kind == K_NONE || view->ndim > NPY_MAXDIMS) ? DECLINED : status;
}

/* Whether a row has the kind of the first one and, but for `axis`, the shape of the output. */
static bool is_alike(const Job *job, const View *view, int axis)
{
    if (view->kind != job->common || view->ndim != job->ndim) return false;
    for (int d = 0; d < view->ndim; d++) {
        if (d != axis && view->shape[d] != job->shape[d]) return false;
    }
    return true;
}

/* Sets the kind and the shape of the output, `axis` as counted from 0, and the lengths. */
static Status measure_rows(Job *job, PyObject *rows, Py_ssize_t *axis)
{
    View view;
    Status status = view_row(job, PyTuple_GET_ITEM(rows, 0), &view);
    if (status != DONE) return status;
    if (*axis < -view.ndim || *axis >= view.ndim) return DECLINED;
    if (*axis < 0) *axis += view.ndim;
    job->common = view.kind;
    job->ndim = view.ndim;
    for (int d = 0; d < view.ndim; d++) job->shape[d] = d == *axis ? 0 : view.shape[d];
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rows); i++) {
        if ((status = view_row(job, PyTuple_GET_ITEM(rows, i), &view)) != DONE) return status;
        if (!is_alike(job, &view, (int)*axis)) return DECLINED;
        if (view.shape[*axis] > PY_SSIZE_T_MAX - job->shape[*axis]) return DECLINED;
        job->shape[*axis] += job->lengths[i] = view.shape[*axis];
    }
    return DONE;
}

static Status copy_rows(Job *job, PyObject *rows, int axis, char *out)
{
    View view;
    Status status = DONE;
    for (Py_ssize_t i = 0; status == DONE && i < PyTuple_GET_SIZE(rows); i++) {
        /* Python code may have reshaped the row since it was measured. */
        if ((status = view_row(job, PyTuple_GET_ITEM(rows, i), &view)) != DONE) return status;
        if (!is_alike(job, &view, axis) || view.shape[axis] != job->lengths[i]) return DECLINED;
        Py_ssize_t bytes = view.shape[axis] * job->strides[axis], lines = 1;
        for (int d = 0; d < axis; d++) lines *= view.shape[d];
        if (view.kind == job->out.kind && 0 < bytes && bytes <= 16384 && lines <= 16 &&
            is_packed(&view)) {
            for (Py_ssize_t line = 0; line < lines; line++) {
                char *to = out + (axis ? line * job->strides[axis - 1] : 0);
                memcpy(to, view.data + line * bytes, bytes);
            }
            job->out.work += lines * bytes / 8;
        } else {
            status = copy_view(&job->out, &view, job->strides, out);
        }
        if (status == DONE) status = count_work(&job->out, 0);
        out += bytes;
    }
    return status;
}

KEYWORD_CALL(py_join_rows)
{
    enum { AXIS, DTYPE, EMPTY, COUNT };
    static Keyword known[COUNT] = {{"axis"}, {"dtype"}, {"empty"}};
    PyObject *given[COUNT];
    if (!check_call(nargs, 1) || !read_keywords(keywords, args + 1, known, COUNT, given)) {
        return NULL;
    }
    Py_ssize_t axis = PyNumber_AsSsize_t(given[AXIS], NULL);
    int seen = axis == -1 && PyErr_Occurred() ? -1 : intercepted();
    if (seen < 0) return NULL;
    Job job;
    job.tensors = TENSORS_UNSEEN;
    job.maps = (CheckedMaps){NULL, NULL};
    if (seen || !parse_casts(given[DTYPE], &job.casts) || !is_row(args[0]) || !Py_SIZE(args[0])) {
        Py_RETURN_NONE;
    }
    /* The tuple keeps the rows, whatever Python code does to their list. */
    PyObject *rows = PySequence_Tuple(args[0]), *tensor = NULL, *result = NULL;
    npy_intp count = rows ? PyTuple_GET_SIZE(rows) : 0;
    PyObject *lengths = rows ? PyArray_SimpleNew(1, &count, NPY_INT64) : NULL;
    Status status = lengths == NULL ? FAILED : count == 0 ? DECLINED : DONE;
    char *out;
    if (status == DONE) {
        job.lengths = PyArray_DATA((PyArrayObject *)lengths);
        status = measure_rows(&job, rows, &axis);
    }
    if (status == DONE) {
        job.out.kind = job.casts.target[job.common];
        Py_ssize_t bytes = set_strides(&job, 0);
        job.out = output_of(job.out.kind, bytes);
        status = bytes <= 0
                     ? DECLINED
                     : new_tensor(given[EMPTY], job.out.kind, job.ndim, job.shape, &tensor, &out);
    }
    if (status == DONE) status = copy_rows(&job, rows, (int)axis, out);
    if (status == DONE) result = Py_BuildValue("OOn", tensor, lengths, axis);
    if (status == DECLINED) result = Py_NewRef(Py_None);
    Py_XDECREF(job.maps.all);
    Py_XDECREF(tensor);
    Py_XDECREF(lengths);
    Py_XDECREF(rows);
    return result;
}

/* The lengths of the samples. They are a copy, so no Python code can change them once checked. */
typedef struct {
    int64_t *each;
    Py_ssize_t count, total;
} Lengths;

static Status read_lengths(PyObject *x, Lengths *lengths)
{
    PyArrayObject *array = (PyArrayObject *)x;
    if (!PyArray_CheckExact(x) || kind_of_array(array) != K_I64 || PyArray_NDIM(array) != 1) {
        return DECLINED;
    }
    lengths->count = PyArray_DIM(array, 0);
    if ((lengths->each = PyMem_New(int64_t, lengths->count + 1)) == NULL) return DECLINED;
    for (Py_ssize_t i = 0; i < lengths->count; i++) {
        int64_t length;
        memcpy(&length, PyArray_GETPTR1(array, i), sizeof length);
        if (length < 0 || length > PY_SSIZE_T_MAX / 16 - lengths->total) return DECLINED;
        lengths->total += lengths->each[i] = length;
    }
    return DONE;
}

/* In the order of flattening.KINDS. */
typedef enum { OFFSETS, LENGTHS, POSITIONS, OWNERS } Index;

static void write_index(Index index, const Lengths *lengths, int64_t *out)
{
    if (index == OFFSETS) out[0] = 0;
    for (Py_ssize_t i = 0; i < lengths->count; i++) {
        int64_t length = lengths->each[i];
        if (index == OFFSETS) {
            out[i + 1] = out[i] + length;
        } else if (index == LENGTHS) {
            out[i] = length;
        } else {
            for (int64_t j = 0; j < length; j++) out[j] = index == OWNERS ? i : j;
            out += length;
        }
    }
}

FASTCALL(py_index_rows)
{
    if (!check_call(nargs, 2)) return NULL;
    long index = PyLong_AsLong(args[1]);
    int seen = index == -1 && PyErr_Occurred() ? -1 : intercepted();
    Lengths lengths = {NULL, 0, 0};
    PyObject *tensor = NULL;
    char *out;
    Status status = seen < 0                                    ? FAILED
                    : seen || index < OFFSETS || index > OWNERS ? DECLINED
                                                                : read_lengths(args[0], &lengths);
    Py_ssize_t size = index >= POSITIONS ? lengths.total : lengths.count + (index == OFFSETS);
    if (status == DONE && !can_allocate(8.0 * (double)size)) status = DECLINED;
    if (status == DONE) status = new_tensor(Py_None, K_I64, 1, &size, &tensor, &out);
    if (status == DONE && size > 0) write_index((Index)index, &lengths, (int64_t *)(void *)out);
    if (status != DONE) Py_XSETREF(tensor, status == FAILED ? NULL : Py_NewRef(Py_None));
    PyMem_Free(lengths.each);
    return tensor;
}

/* Copies `lines` lines of `inner` int64 values for each element of the samples, and shifts them. */
static void write_shifted(const Lengths *own, const Lengths *target, Py_ssize_t lines,
                          Py_ssize_t inner, const char *from, char *to)
{
    for (Py_ssize_t line = 0; line < lines; line++) {
        uint64_t shift = 0, value;
        for (Py_ssize_t i = 0; i < own->count; shift += (uint64_t)target->each[i++]) {
            Py_ssize_t bytes = own->each[i] * inner * sizeof value;
            for (Py_ssize_t at = 0; at < bytes; at += sizeof value) {
                memcpy(&value, from + at, sizeof value);
                value += shift;
                memcpy(to + at, &value, sizeof value);
            }
            from += bytes;
            to += bytes;
        }
    }
}

static Status view_indices(PyObject *tensor, View *view)
{
    bool requires_grad;
    if (!is_plain_tensor(tensor) || view_tensor(tensor, view, &requires_grad) != DONE) {
        return DECLINED;
    }
    return view->kind == K_I64 && count_elements(view) > 0 && is_packed(view) ? DONE : DECLINED;
}

FASTCALL(py_shift_rows)
{
    if (!check_call(nargs, 4)) return NULL;
    long axis = PyLong_AsLong(args[1]);
    int seen = axis == -1 && PyErr_Occurred() ? -1 : intercepted();
    Lengths own = {NULL, 0, 0}, target = {NULL, 0, 0};
    View before, view;
    PyObject *tensor = NULL;
    char *out;
    Status status = seen < 0 ? FAILED : seen ? DECLINED : read_lengths(args[2], &own);
    if (status == DONE) status = read_lengths(args[3], &target);
    if (status == DONE) status = view_indices(args[0], &before);
    if (status == DONE && (axis < 0 || axis >= before.ndim || before.shape[axis] != own.total ||
                           own.count != target.count)) {
        status = DECLINED;
    }
    if (status == DONE) {
        status = new_tensor(Py_None, K_I64, before.ndim, before.shape, &tensor, &out);
    }
    /* That ran Python code, so the values are viewed again. */
    if (status == DONE) status = view_indices(args[0], &view);
    if (status == DONE && count_elements(&view) != count_elements(&before)) status = DECLINED;
    if (status == DONE) {
        Py_ssize_t lines = 1;
        for (int d = 0; d < axis; d++) lines *= before.shape[d];
        Py_ssize_t inner = count_elements(&before) / lines / own.total;
        write_shifted(&own, &target, lines, inner, view.data, out);
    }
    if (status != DONE) Py_XSETREF(tensor, status == FAILED ? NULL : Py_NewRef(Py_None));
    PyMem_Free(own.each);
    PyMem_Free(target.each);
    return tensor;
}
