/* to_numpy() and to_torch() of plain CPU tensors and arrays. Python converts any other leaf. */
#include "../native.h"

/* Larger results are left to Python, where torch casts on several threads. */
#define MAX_FAST_CAST_BYTES (1 << 25)
#define MAX_SLOW_CAST_BYTES (1 << 15)

typedef struct Conversion Conversion;

/* Converts a plain leaf into *result, which the caller owns and which may stay NULL. */
typedef Status (*PlainLeaf)(const Conversion *conversion, PyObject *leaf, PyObject **result);

struct Conversion {
    PlainLeaf convert_plain;
    PyObject *dtype, *copy;
    Casts casts;
    PyObject *make_fallback;
    PyObject *fallback; /* NULL until a leaf needs it, then the pair (convert, finish) */
};

static bool needs_copy(const Conversion *conversion, Kind kind)
{
    return conversion->copy == Py_True || conversion->casts.target[kind] != kind;
}

static Status made(PyObject *result) { return result ? DONE : FAILED; }

/* Copies a view into a new array or tensor. Python keeps the order in memory of
 * any view that is not contiguous. */
static Status copy_leaf(View *view, Kind kind, bool as_tensor, PyObject **result)
{
    int type = type_number_of(kind);
    Py_ssize_t limit = is_fast_cast(view->kind, kind) ? MAX_FAST_CAST_BYTES : MAX_SLOW_CAST_BYTES;
    npy_intp count = count_elements(view), shape[NPY_MAXDIMS];
    Py_ssize_t size = kind_size(kind), from_size = kind_size(view->kind);
    Status status = DECLINED;
    char *to = NULL;
    if (0 < count && count <= limit / size && view->ndim <= NPY_MAXDIMS && is_packed(view)) {
        /* Allocating a tensor runs Python code. `view` is then of an array, whose memory stays. */
        for (int d = 0; d < view->ndim; d++) shape[d] = view->shape[d];
        if (as_tensor && (type == NPY_NOTYPE || count * size >= rt.pooled_bytes)) {
            int seen = intercepted(); /* a mode could give a tensor with no memory */
            status = seen < 0 ? FAILED
                     : seen   ? DECLINED
                              : new_tensor(Py_None, kind, view->ndim, shape, result, &to);
        } else if (type != NPY_NOTYPE) {
            status = made(*result = PyArray_SimpleNew(view->ndim, shape, type));
            if (status == DONE) to = PyArray_BYTES((PyArrayObject *)*result);
        }
    }
    if (status == DONE) {
        Output out = output_of(kind, count * size);
        view->ndim = 1;
        view->shape = &count;
        view->strides = &from_size;
        status = copy_view(&out, view, &size, to);
    }
    if (status == DONE && as_tensor && PyArray_CheckExact(*result)) {
        Py_SETREF(*result, PyObject_CallOneArg(rt.from_numpy, *result));
        status = made(*result);
    }
    return status;
}

/* As share_tensor(), for a tensor that may lie on read-only memory. */
static Status share_as_array(PyObject *tensor, PyObject **array)
{
    if (PyDict_GET_SIZE(rt.shared) > 0) {
        *array = PyObject_CallOneArg(rt.shared_view, tensor);
        if (*array != Py_None) return made(*array);
        Py_CLEAR(*array);
    }
    return share_tensor(tensor, array);
}

/* The kind of an exact ndarray whose memory needs no check, else K_NONE. */
static Kind kind_of_plain_array(PyObject *x)
{
    PyArrayObject *array = (PyArrayObject *)x;
    return PyArray_CheckExact(x) && !may_be_mapped(array) ? kind_of_array(array) : K_NONE;
}

static Status numpy_leaf(const Conversion *conversion, PyObject *leaf, PyObject **result)
{
    View view;
    Kind kind;
    if (is_plain_tensor(leaf)) {
        bool tracked;
        Status status = inspect_tensor(leaf, &kind, &tracked);
        if (status != DONE) return status;
        /* Python tells whether dtype= asks for the bits of bfloat16, or does not name it. */
        if (conversion->casts.target[kind] == K_BF16) return DECLINED;
        if (!needs_copy(conversion, kind)) return share_as_array(leaf, result);
        status = view_tensor(leaf, &view, &tracked);
        if (status != DONE) return status;
    } else {
        if ((kind = kind_of_plain_array(leaf)) == K_NONE) return DECLINED;
        if (!needs_copy(conversion, kind)) return made(*result = Py_NewRef(leaf));
        view_array((PyArrayObject *)leaf, kind, &view);
    }
    return copy_leaf(&view, conversion->casts.target[view.kind], false, result);
}

/* Repeats the commonest case of _rules/sharing.py. */
static bool torch_can_share(PyArrayObject *array, Kind kind)
{
    /* Of two C types with one layout, torch.from_numpy knows both only for signed integers. */
    if (PyArray_TYPE(array) != type_number_of(kind) && !PyArray_ISSIGNED(array)) return false;
    Py_ssize_t size = kind_size(kind);
    /* np.broadcast_arrays leaves the top flag on arrays that are writable only with a warning. */
    if (PyArray_FLAGS(array) < 0) return false;
    if (!PyArray_ISWRITEABLE(array) || (uintptr_t)PyArray_DATA(array) % size != 0) return false;
    for (int d = 0; d < PyArray_NDIM(array); d++) {
        if (PyArray_STRIDE(array, d) <= 0 || PyArray_STRIDE(array, d) % size != 0) return false;
    }
    return true;
}

static Status torch_leaf(const Conversion *conversion, PyObject *leaf, PyObject **result)
{
    Kind kind;
    if (is_plain_tensor(leaf)) { /* Python makes any copy, which keeps its gradient */
        bool tracked, has_options = conversion->dtype != Py_None || conversion->copy != Py_None;
        Status status = has_options ? inspect_tensor(leaf, &kind, &tracked) : DONE;
        if (status == DONE && has_options && needs_copy(conversion, kind)) status = DECLINED;
        return status == DONE ? made(*result = Py_NewRef(leaf)) : status;
    }
    if ((kind = kind_of_plain_array(leaf)) == K_NONE) return DECLINED;
    if (needs_copy(conversion, kind)) {
        View view;
        view_array((PyArrayObject *)leaf, kind, &view);
        return copy_leaf(&view, conversion->casts.target[view.kind], true, result);
    }
    if (!torch_can_share((PyArrayObject *)leaf, kind)) return DECLINED;
    return made(*result = PyObject_CallOneArg(rt.from_numpy, leaf));
}

/* Calls the function at `index` of the fallback pair. */
static PyObject *call_fallback(Conversion *conversion, Py_ssize_t index, PyObject *argument)
{
    if (conversion->fallback == NULL) {
        conversion->fallback = PyObject_CallFunctionObjArgs(
            conversion->make_fallback, conversion->dtype, conversion->copy, NULL);
    }
    PyObject *function = conversion->fallback ? PyTuple_GetItem(conversion->fallback, index) : NULL;
    return function ? PyObject_CallOneArg(function, argument) : NULL;
}

static PyObject *convert_alone(const Conversion *conversion, PyObject *leaf)
{
    PyObject *result = NULL;
    Status status = conversion->convert_plain(conversion, leaf, &result);
    if (status != DONE) Py_CLEAR(result);
    return status == DECLINED ? Py_NewRef(Py_NotImplemented) : result;
}

static PyObject *convert_leaf(PyObject *leaf, void *context)
{
    PyObject *result = convert_alone(context, leaf);
    if (result == Py_NotImplemented) Py_SETREF(result, call_fallback(context, 0, leaf));
    return result;
}

/* None unless `x` is an image. The steps of a reader would take longer than its pixels. */
static PyObject *convert_image(const Conversion *conversion, PyObject *x)
{
    Conversion shared = *conversion;
    shared.copy = Py_None; /* the pixels are a copy already */
    PyObject *pixels = PyObject_CallOneArg(rt.pixels_of, x);
    if (pixels && pixels != Py_None) Py_SETREF(pixels, convert_alone(&shared, pixels));
    return pixels;
}

/* A structure is never declined once its walk has begun, since a stream can be read only once. */
static PyObject *convert(PlainLeaf convert_plain, PyObject *make_fallback, PyObject *const *args)
{
    PyObject *x = args[0], *result = NULL;
    Conversion conversion = {convert_plain, args[1], args[2], .make_fallback = make_fallback};
    if (conversion.copy != Py_None && conversion.copy != Py_True) Py_RETURN_NOTIMPLEMENTED;
    if (!parse_casts(conversion.dtype, &conversion.casts)) Py_RETURN_NOTIMPLEMENTED;
    if (convert_plain == numpy_leaf && conversion.dtype == Py_None) {
        conversion.casts.target[K_BF16] = K_F32; /* repeats Options.result_dtype */
    }

    /* A lone leaf has rules of its own, so only one inside a structure goes to the fallback. */
    if (is_plain_tensor(x) || PyArray_Check(x)) return convert_alone(&conversion, x);
    if (conversion.dtype == Py_None && !is_row(x) && !PyDict_CheckExact(x)) {
        result = convert_image(&conversion, x);
        if (result != Py_None) return result;
        Py_DECREF(result);
    }
    int container = is_container(x);
    if (container <= 0) return container < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    result = walk(x, convert_leaf, &conversion);
    if (result && conversion.fallback) Py_SETREF(result, call_fallback(&conversion, 1, result));
    Py_XDECREF(conversion.fallback);
    return result;
}

FASTCALL(py_to_numpy)
{
    int blocked = check_call(nargs, 3) ? intercepted() : -1;
    if (blocked == 0) blocked = in_forward_ad();
    if (blocked != 0) return blocked < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    return convert(numpy_leaf, rt.numpy_fallback, args);
}

/* torch.from_numpy tells any mode or transform of its result, so none has to be ruled out. */
FASTCALL(py_to_torch)
{
    return check_call(nargs, 3) ? convert(torch_leaf, rt.torch_fallback, args) : NULL;
}

/* The inputs of a numpy_op, as they are gathered. A call with more sizes is left to Python. */
#define MAX_TRAITS 128
/* Up to this size a copy takes less time than a hold. */
#define MAX_COPIED_INPUT_BYTES 4096
typedef struct {
    npy_intp traits[MAX_TRAITS]; /* for each tensor: its kind, its ndim and its shape */
    Py_ssize_t count;
    bool requires_grad;
} OpInputs;

static Status view_op_input(OpInputs *inputs, PyObject *tensor, PyObject **result)
{
    Kind kind;
    bool tracked;
    Status status = is_plain_tensor(tensor) ? inspect_tensor(tensor, &kind, &tracked) : DECLINED;
    if (status == DONE && (kind == K_F16 || kind == K_BF16)) status = DECLINED; /* to be widened */
    if (status != DONE) return status;
    View view;
    bool is_small = view_tensor(tensor, &view, &tracked) == DONE &&
                    count_elements(&view) <= MAX_COPIED_INPUT_BYTES / kind_size(kind);
    status = is_small ? copy_leaf(&view, kind, false, result) : DECLINED;
    if (status == DECLINED && PyDict_GET_SIZE(rt.shared) == 0) {
        status = share_tensor(tensor, result);
    }
    if (status != DONE) return status;
    PyArrayObject *array = (PyArrayObject *)*result;
    int ndim = PyArray_NDIM(array);
    if (inputs->count + 2 + ndim > MAX_TRAITS) return DECLINED;
    PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE);
    inputs->requires_grad |= tracked;
    inputs->traits[inputs->count++] = kind;
    inputs->traits[inputs->count++] = ndim;
    for (int d = 0; d < ndim; d++) inputs->traits[inputs->count++] = PyArray_DIM(array, d);
    return DONE;
}

PyObject *py_view_op_inputs(PyObject *module, PyObject *tensors)
{
    int blocked = !check_call(1, 1) ? -1 : !PyTuple_CheckExact(tensors) ? 1 : intercepted();
    if (blocked == 0) blocked = in_forward_ad();
    if (blocked != 0) return blocked < 0 ? NULL : Py_NewRef(Py_None);
    OpInputs inputs;
    inputs.count = inputs.requires_grad = 0;
    PyObject *arrays = PyList_New(0), *traits = NULL, *result = NULL;
    Status status = made(arrays);
    for (Py_ssize_t i = 0; status == DONE && i < PyTuple_GET_SIZE(tensors); i++) {
        PyObject *array = NULL;
        status = view_op_input(&inputs, PyTuple_GET_ITEM(tensors, i), &array);
        if (status == DONE && PyList_Append(arrays, array) < 0) status = FAILED;
        Py_XDECREF(array);
    }
    if (status == DONE) {
        traits = PyBytes_FromStringAndSize((char *)inputs.traits, inputs.count * sizeof(npy_intp));
    }
    if (traits) result = PyTuple_Pack(3, arrays, traits, inputs.requires_grad ? Py_True : Py_False);
    Py_XDECREF(arrays);
    Py_XDECREF(traits);
    return status == DECLINED ? Py_NewRef(Py_None) : result;
}
