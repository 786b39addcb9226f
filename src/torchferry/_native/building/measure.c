/* The shape of nested data, and a first guess at its kind. fill() verifies both. */
#include "../number.h"

/* An output with no elements bounds neither the rows nor the time to visit them, since a
 * list may hold one row many times. Python, which visits each object once, takes those. */
#define MAX_EMPTY_ROWS (1 << 20)
/* More jagged rows than any machine can hold. Their sum stops here, so it cannot overflow. */
#define MAX_ROWS (PY_SSIZE_T_MAX / 4)

static bool is_feasible(const Job *job, bool (*fits)(double bytes))
{
    double count = 1;
    for (int d = 0; d < job->ndim; d++) {
        if (job->shape[d] == 0) return count <= MAX_EMPTY_ROWS;
        /* Until its rows are summed, a jagged output is known to hold only the longest. */
        if (d > 0 || job->mode != JAGGED) count *= (double)job->shape[d];
    }
    return fits(count * (double)kind_size(job->out.kind));
}

static Status note_length(Job *job, int depth, Py_ssize_t length)
{
    if (depth >= MAX_DEPTH) return DECLINED;
    if (depth == 1) job->all_rows = Py_MIN(job->all_rows + Py_MIN(length, MAX_ROWS), MAX_ROWS);
    if (depth < job->ndim && length <= job->shape[depth]) return DONE;
    if (depth >= job->ndim) job->ndim = depth + 1;
    job->shape[depth] = length;
    /* No trial allocation yet: a short list that holds itself would reserve all the memory. */
    return is_feasible(job, fits_machine) ? DONE : DECLINED;
}

/* The outcome of admitting an element. With a wider kind, the output may be too large. */
static Status after_admitting(const Job *job, Status status)
{
    return status != WIDENED ? status : is_feasible(job, can_allocate) ? DONE : DECLINED;
}

static Status visit(Job *job, PyObject *x, int depth);

static Status visit_row(Job *job, PyObject *row, int depth)
{
    Py_ssize_t length = Py_SIZE(row);
    Status status = note_length(job, depth, length);
    if (status != DONE || length == 0) return status;

    PyObject *first = PySequence_Fast_ITEMS(row)[0];
    if (job->mode == RECTANGULAR || !(is_row(first) || is_array(first) || is_plain_tensor(first))) {
        return visit(job, first, depth + 1);
    }
    Py_INCREF(row); /* Python code may drop it from its parent, or shorten it */
    for (Py_ssize_t i = 0; status == DONE && i < Py_SIZE(row); i++) {
        status = visit(job, PySequence_Fast_ITEMS(row)[i], depth + 1);
        if (status == DONE) status = count_work(&job->out, 0);
    }
    Py_DECREF(row);
    return status;
}

static Status note_array(Job *job, int depth, Kind kind, int ndim, const npy_intp *shape)
{
    Status status = after_admitting(job, admit_array(job, kind, ndim, shape));
    for (int d = 0; status == DONE && d < ndim; d++) status = note_length(job, depth + d, shape[d]);
    return status;
}

/* Not inlined, so that the frames of a deep recursion hold no View. */
static Py_NO_INLINE Status visit_tensor(Job *job, PyObject *tensor, int depth)
{
    View view;
    Status status = view_element(job, tensor, &view);
    return status == DONE ? note_array(job, depth, view.kind, view.ndim, view.shape) : status;
}

static Status visit(Job *job, PyObject *x, int depth)
{
    if (is_row(x)) return visit_row(job, x, depth);
    if (is_plain_tensor(x)) return visit_tensor(job, x, depth);
    if (!is_array(x)) {
        Number n;
        return after_admitting(job, admit(job, read_number(job, x, &n)));
    }
    PyArrayObject *array = (PyArrayObject *)x;
    return note_array(job, depth, kind_of_array(array), PyArray_NDIM(array), PyArray_DIMS(array));
}

Status measure(Job *job, PyObject *data)
{
    job->ndim = 0;
    job->all_rows = 0;
    Status status = visit(job, data, 0);
    if (status != DONE) return status;
    if (job->mode == JAGGED) {
        if (!is_row(data) || job->ndim < 2 || job->all_rows == MAX_ROWS) return DECLINED;
        job->shape[1] = job->all_rows;
    }
    return is_feasible(job, can_allocate) ? DONE : DECLINED;
}

/* Returns the size of the output in bytes, or -1 if it is too large. */
Py_ssize_t set_strides(Job *job, int first)
{
    Py_ssize_t bytes = kind_size(job->out.kind);
    for (int d = job->ndim - 1; d >= first; d--) {
        if ((double)bytes * (double)job->shape[d] > 0x1p62) return -1;
        job->strides[d] = bytes;
        bytes *= job->shape[d];
    }
    return can_allocate((double)bytes) ? bytes : -1;
}
