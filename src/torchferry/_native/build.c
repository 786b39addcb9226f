/* build(): measure, allocate, fill; and start again if an element needs a wider kind. */
#include "number.h"

#include <float.h>

/* False for a finite value that `kind` may round to zero or to infinity. */
static bool is_normal(double value, Kind kind)
{
    double smallest = kind == K_F16 ? 0x1p-14 : FLT_MIN;
    double largest = kind == K_F16                    ? 65504
                     : kind == K_BF16                 ? 0x1.FEp127
                     : kind == K_F32 || kind == K_C64 ? FLT_MAX
                                                      : DBL_MAX;
    return !isfinite(value) || value == 0 || (smallest <= fabs(value) && fabs(value) <= largest);
}

/* Accepts a pad value that _rules/fill.py is sure to accept. */
static bool set_pad(Job *job, PyObject *value)
{
    Number n;
    if (read_number(job, value, &n) == K_NONE || !store(job->kind, job->pad, n)) return false;
    if (!is_normal(real_part(n), job->kind) || !is_normal(n.im, job->kind)) return false;
    bool integer = job->kind <= K_I64;
    if (integer && (n.form == COMPLEX || real_part(load(job->kind, job->pad)) != real_part(n))) {
        return false;
    }
    Py_ssize_t size = kind_size(job->kind);
    for (Py_ssize_t i = size; i < (Py_ssize_t)sizeof job->pad; i++)
        job->pad[i] = job->pad[i - size];
    return true;
}

/* Returns the size of the output in bytes, or -1 if it is too large. */
static Py_ssize_t set_strides(Job *job, int first)
{
    Py_ssize_t bytes = kind_size(job->kind);
    for (int d = job->ndim - 1; d >= first; d--) {
        if ((double)bytes * (double)job->shape[d] > 0x1p62) return -1;
        job->strides[d] = bytes;
        bytes *= job->shape[d];
    }
    return can_allocate((double)bytes) ? bytes : -1;
}

/* Calls empty(*shape, dtype=dtype, device=cpu), the form that torch parses fastest. */
static PyObject *allocate(const Job *job, int first, PyObject *empty)
{
    PyObject *args[MAX_DEPTH + 2], *tensor = NULL;
    int count = 0;
    bool complete = true;
    if (job->ndim == 0) complete = (args[count++] = PyTuple_New(0)) != NULL;
    for (int d = first; complete && d < job->ndim; d++) {
        complete = (args[count++] = PyLong_FromSsize_t(job->shape[d])) != NULL;
    }
    args[count] = rt.dtypes[job->kind];
    args[count + 1] = rt.cpu;
    if (complete) tensor = PyObject_Vectorcall(empty, args, count, rt.empty_keywords);
    while (count > 0) Py_XDECREF(args[--count]);
    return tensor;
}

static Status fill_tensor(Job *job, PyObject *data, PyObject *tensor, Py_ssize_t bytes)
{
    PyObject *address = PyObject_CallMethodNoArgs(tensor, rt.s_data_ptr);
    if (address == NULL) return FAILED;
    char nowhere, *out = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    if (out == NULL && PyErr_Occurred()) return FAILED;
    if (out == NULL && bytes > 0) return DECLINED;
    prefer_huge_pages(out, bytes);
    return fill(job, data, out ? out : &nowhere);
}

static Status set_kinds(Job *job, PyObject *dtype, PyObject *real)
{
    bool infer = dtype == Py_None;
    job->kind = infer ? K_NONE : kind_of_dtype(dtype);
    job->accepted = infer ? 0 : UINT32_MAX;
    if (!infer) return job->kind == K_NONE ? UNTRIED : DONE;

    real = real == Py_None ? PyObject_CallNoArgs(rt.default_dtype) : Py_NewRef(real);
    if (real == NULL) return FAILED;
    job->real_kind = kind_of_dtype(real);
    Py_DECREF(real);
    return job->real_kind == K_NONE ? UNTRIED : DONE;
}

static bool is_transposed(PyArrayObject *array)
{
    return PyArray_IS_F_CONTIGUOUS(array) && !PyArray_IS_C_CONTIGUOUS(array);
}

FASTCALL(py_build)
{
    if (!check_call(nargs, 6)) return NULL;
    PyObject *data = args[0], *pad = args[2], *tensor = NULL;
    PyObject *empty = args[4] == Py_None ? rt.empty : args[4];
    Job job;
    job.mode = args[3] == Py_True ? JAGGED : pad == Py_None ? RECTANGULAR : PADDED;
    job.work = 0;
    job.real_kind = K_F64;
    int first = job.mode == JAGGED, seen = intercepted();

    Status status = seen < 0 ? FAILED : seen ? UNTRIED : set_kinds(&job, args[1], args[5]);
    Number n;
    Kind filler = status == DONE && job.mode == PADDED ? read_number(&job, pad, &n) : job.real_kind;
    /* Python turns any other pad value into a Python number first. */
    if (status == DONE && (filler == K_NONE || PyArray_IsScalar(pad, Generic))) status = UNTRIED;
    /* Python copies a lone transposed array in its own order, which is faster. */
    if (status == DONE && job.mode == RECTANGULAR && is_array(data) &&
        is_transposed((PyArrayObject *)data))
        status = DECLINED;
    if (status == DONE) status = measure(&job, data);
    if (status == DONE) {
        if (job.kind == K_NONE) job.kind = filler; /* no element seen, so far or at all */
        status = WIDENED;
    }
    while (status == WIDENED) {
        Py_CLEAR(tensor);
        Py_ssize_t bytes = set_strides(&job, first);
        if (bytes < 0 || (job.mode == PADDED && !set_pad(&job, pad))) {
            status = DECLINED;
        } else {
            tensor = allocate(&job, first, empty);
            status = tensor ? fill_tensor(&job, data, tensor, bytes) : FAILED;
        }
    }
    if (status == UNTRIED) Py_RETURN_NOTIMPLEMENTED;
    if (status != DONE) Py_XSETREF(tensor, status == DECLINED ? Py_NewRef(Py_None) : NULL);
    return tensor;
}
