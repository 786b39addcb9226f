/* build(): measure, allocate, fill; and start again if an element needs a wider kind. */
#include "../number.h"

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
    Kind kind = job->out.kind;
    if (read_number(job, value, &n) == K_NONE) return false;
    bool integer = kind <= K_I64;
    if (!integer && n.form != COMPLEX) n = (Number){REAL, .re = real_part(n)};
    if (!store(kind, job->out.pad, n)) return false;
    if (!is_normal(real_part(n), kind) || !is_normal(n.im, kind)) return false;
    if (integer && (n.form == COMPLEX || real_part(load(kind, job->out.pad)) != real_part(n))) {
        return false;
    }
    repeat_pad(&job->out);
    return true;
}

static Status set_kinds(Job *job, PyObject *dtype, PyObject *real)
{
    if (!parse_casts(dtype, &job->casts)) return UNTRIED;
    bool is_fixed = job->casts.is_fixed;
    job->out = output_of(is_fixed ? job->casts.target[0] : K_NONE, 0);
    job->common = K_NONE;
    job->accepted = is_fixed ? UINT32_MAX : 0;
    job->real_kind = K_F64;
    if (is_fixed) return DONE;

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

/* Sets the shape of the output, and the first guess at its kind. */
static Status plan(Job *job, PyObject *data, PyObject *pad)
{
    Number n;
    Kind filler = job->mode == PADDED ? read_number(job, pad, &n) : job->real_kind;
    /* Python turns any other pad value into a Python number first. */
    if (filler == K_NONE || (job->mode == PADDED && PyArray_IsScalar(pad, Generic))) return UNTRIED;
    /* Python copies a lone transposed array in its own order, which is faster. */
    if (job->mode == RECTANGULAR && is_array(data) && is_transposed((PyArrayObject *)data)) {
        return DECLINED;
    }
    Status status = measure(job, data);
    if (status == DONE && job->out.kind == K_NONE) { /* no element seen, so far or at all */
        if (job->has_empty_array) return DECLINED;   /* the empty rows give the kind */
        job->common = filler;
        job->out.kind = job->casts.target[filler];
    }
    return status;
}

/* Gives the rows the width and the side that a Pad asks for. */
static Status apply_arrangement(Job *job, PyObject *arrangement)
{
    PyObject *side = PyObject_GetAttr(arrangement, rt.s_side), *result = NULL;
    if (side) result = PyObject_CallFunction(rt.width_for, "On", arrangement, job->shape[1]);
    Py_ssize_t width = result ? PyNumber_AsSsize_t(result, NULL) : -1;
    job->pads_left =
        width >= 0 && PyUnicode_Check(side) && PyUnicode_CompareWithASCIIString(side, "left") == 0;
    Py_XDECREF(result);
    Py_XDECREF(side);
    if (width < job->shape[1]) return PyErr_Occurred() ? FAILED : DECLINED;
    if (!can_allocate((double)job->shape[0] * (double)width)) return DECLINED; /* the mask */
    job->shape[1] = width;
    job->lengths = PyMem_Calloc(job->shape[0], sizeof(int64_t));
    return job->lengths ? DONE : DECLINED;
}

/* Gives the samples the shape that `widths` makes of the least one that holds them all. */
static Status apply_widths(Job *job, PyObject *widths)
{
    PyObject *least = PyArray_IntTupleFromIntp(job->ndim - 1, job->shape + 1);
    PyObject *list = least ? PyObject_CallOneArg(widths, least) : NULL;
    PyObject *shape = list ? PySequence_Tuple(list) : NULL;
    Status status = !shape ? FAILED : PyTuple_GET_SIZE(shape) == job->ndim - 1 ? DONE : DECLINED;
    double count = (double)job->shape[0];
    for (int d = 1; status == DONE && d < job->ndim; d++) {
        Py_ssize_t width = PyNumber_AsSsize_t(PyTuple_GET_ITEM(shape, d - 1), NULL);
        if (width < job->shape[d]) status = PyErr_Occurred() ? FAILED : DECLINED;
        job->shape[d] = width;
        count *= (double)Py_MAX(width, 1); /* a width of 0 must not hide a huge one */
    }
    Py_XDECREF(shape);
    Py_XDECREF(list);
    Py_XDECREF(least);
    return status == DONE && !can_allocate(count) ? DECLINED : status;
}

static inline Py_ALWAYS_INLINE bool reaches(Kind kind, const char *floats, Py_ssize_t bytes,
                                            double limit)
{
    double found = 0; /* a double, so that the compiler vectorizes the loop */
    for (Py_ssize_t i = 0; i < bytes / kind_size(kind); i++) {
        found = fabs(load(kind, floats + i * kind_size(kind)).re) >= limit ? 1 : found;
    }
    return found != 0;
}

/* Whether promotion may have rounded an integer where _rules/promotion.py does not allow it.
 * Such an integer is now a float so large that its neighbours are more than 1 apart. */
static bool may_have_rounded(const Job *job, const char *out, Py_ssize_t bytes)
{
    const uint32_t integers = (1u << (K_I64 + 1)) - 1 - (1u << K_BOOL);
    Kind kind = job->out.kind;
    if (job->casts.is_fixed || kind <= K_I64 || kind != job->common) return false;
    if (!(job->accepted & integers)) return false;
    if (job->is_real_default && kind == job->real_kind && !job->has_integer_array) return false;
    switch (kind) {
    case K_BF16: return reaches(K_BF16, out, bytes, 0x1p8);
    case K_F16: return reaches(K_F16, out, bytes, 0x1p11);
    case K_F32:
    case K_C64: return reaches(K_F32, out, bytes, 0x1p24);
    default: return reaches(K_F64, out, bytes, 0x1p53);
    }
}

static Status write_tensor(Job *job, PyObject *data, PyObject *pad, PyObject *empty,
                           PyObject **tensor)
{
    int first = job->mode == JAGGED;
    Status status = WIDENED;
    while (status == WIDENED) {
        Py_CLEAR(*tensor);
        Py_ssize_t bytes = set_strides(job, first);
        job->out = output_of(job->out.kind, bytes);
        if (bytes < 0 || (job->mode == PADDED && !set_pad(job, pad))) return DECLINED;
        char *out;
        status =
            new_tensor(empty, job->out.kind, job->ndim - first, job->shape + first, tensor, &out);
        if (status == DONE) status = fill(job, data, out);
        if (status == DONE && may_have_rounded(job, out, bytes)) return DECLINED;
    }
    return status;
}

static void write_mask(const Job *job, char *out)
{
    Py_ssize_t width = job->shape[1];
    memset(out, false, job->shape[0] * width);
    for (Py_ssize_t i = 0; i < job->shape[0]; i++, out += width) {
        memset(job->pads_left ? out + width - job->lengths[i] : out, true, job->lengths[i]);
    }
}

/* Adds the mask or the lengths to `siblings`, if the Pad names a field for it. */
static Status add_sibling(const Job *job, PyObject *arrangement, bool is_mask, PyObject *empty,
                          PyObject *siblings)
{
    PyObject *name = PyObject_GetAttr(arrangement, is_mask ? rt.s_mask : rt.s_lengths);
    PyObject *tensor = NULL;
    Status status = name ? DONE : FAILED;
    char *out;
    if (name && name != Py_None) {
        status =
            new_tensor(empty, is_mask ? K_BOOL : K_I64, 1 + is_mask, job->shape, &tensor, &out);
    }
    if (status == DONE && tensor) {
        if (is_mask) {
            write_mask(job, out);
        } else {
            memcpy(out, job->lengths, job->shape[0] * sizeof(int64_t));
        }
        if (PyDict_SetItem(siblings, name, tensor) < 0) status = FAILED;
    }
    Py_XDECREF(tensor);
    Py_XDECREF(name);
    return status;
}

/* Replaces the tensor in `result` with the pair of it and the fields to put beside it. */
static Status add_siblings(const Job *job, PyObject *arrangement, PyObject *empty,
                           PyObject **result)
{
    PyObject *siblings = PyDict_New();
    Status status = siblings ? add_sibling(job, arrangement, true, empty, siblings) : FAILED;
    if (status == DONE) status = add_sibling(job, arrangement, false, empty, siblings);
    if (status == DONE) Py_SETREF(*result, PyTuple_Pack(2, *result, siblings));
    Py_XDECREF(siblings);
    return *result ? status : FAILED;
}

KEYWORD_CALL(py_build)
{
    enum { DTYPE, PAD, ARRANGEMENT, IS_JAGGED, EMPTY, REAL_DTYPE, DECLINES_TENSORS, EVEN, WIDTHS, COUNT };
    static Keyword known[COUNT] = {{"dtype"}, {"pad"},  {"arrangement"},      {"jagged"}, {"empty"},
                                   {"real"},  {"declines_tensors"}, {"even"}, {"widths"}};
    PyObject *given[COUNT];
    if (!check_call(nargs, 1) || !read_keywords(keywords, args + 1, known, COUNT, given)) {
        return NULL;
    }
    PyObject *data = args[0], *pad = given[PAD], *arrangement = given[ARRANGEMENT];
    PyObject *empty = given[EMPTY], *result = NULL;
    Job job;
    job.mode = given[IS_JAGGED] == Py_True ? JAGGED : pad == Py_None ? RECTANGULAR : PADDED;
    job.tensors = given[DECLINES_TENSORS] == Py_True ? TENSORS_DECLINED : TENSORS_UNSEEN;
    job.has_empty_array = job.has_integer_array = false;
    job.is_real_default = given[REAL_DTYPE] == Py_None;
    job.maps = (CheckedMaps){NULL, NULL};
    job.pads_left = job.is_uneven = false;
    job.lengths = NULL;
    job.row_length = 0;

    int seen = intercepted();
    Status status = seen < 0 ? FAILED
                    : seen   ? UNTRIED
                             : set_kinds(&job, given[DTYPE], given[REAL_DTYPE]);
    if (status == DONE) status = plan(&job, data, pad);
    if (status == DONE && job.mode == PADDED && job.ndim > 1 && is_row(data)) {
        if (arrangement != Py_None) status = apply_arrangement(&job, arrangement);
        if (status == DONE && given[WIDTHS] != Py_None) status = apply_widths(&job, given[WIDTHS]);
    }
    if (status == DONE) status = write_tensor(&job, data, pad, empty, &result);
    if (status == DONE && job.is_uneven && given[EVEN] == Py_True) status = DECLINED;
    if (status == DONE && job.lengths) status = add_siblings(&job, arrangement, empty, &result);
    PyMem_Free(job.lengths);
    Py_XDECREF(job.maps.all);
    if (status != DONE) {
        PyObject *answer = status == UNTRIED ? Py_NotImplemented : Py_None;
        Py_XSETREF(result, status == FAILED ? NULL : Py_NewRef(answer));
    }
    return result;
}
