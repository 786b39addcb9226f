/* to_numpy() and to_torch() with default options: plain CPU leaves here, others in Python. */
#include "native.h"

typedef struct {
    PyObject *fallback; /* converts a leaf that is not plain */
    bool declined;      /* Python must take the whole call; no exception is set */
} Conversion;

/* These three return 1, 0, or -1 with an exception set. */
static int truth_of(PyObject *owned)
{
    int truth = owned == NULL ? -1 : owned == Py_False ? 0 : PyObject_IsTrue(owned);
    Py_XDECREF(owned);
    return truth;
}

int intercepted(void)
{
    int seen = 0;
    for (Py_ssize_t i = 0; seen == 0 && i < PyTuple_GET_SIZE(rt.probes); i++) {
        seen = truth_of(PyObject_CallNoArgs(PyTuple_GET_ITEM(rt.probes, i)));
    }
    return seen;
}

static int in_forward_ad(void)
{
    PyObject *level = PyObject_CallNoArgs(rt.forward_level);
    long value = level ? PyLong_AsLong(level) : -1;
    Py_XDECREF(level);
    return value >= 0 ? 1 : PyErr_Occurred() ? -1 : 0;
}

static bool is_plain_tensor(PyObject *x)
{
    return (PyObject *)Py_TYPE(x) == rt.tensor_type || (PyObject *)Py_TYPE(x) == rt.parameter_type;
}

static PyObject *leave_to_python(Conversion *conversion, PyObject *leaf)
{
    if (conversion->fallback) return PyObject_CallOneArg(conversion->fallback, leaf);
    conversion->declined = true;
    return NULL;
}

/* The result of a method that gives a size, or -1 with an exception set. */
static Py_ssize_t size_from(PyObject *owner, PyObject *method)
{
    PyObject *size = owner ? PyObject_CallMethodNoArgs(owner, method) : NULL;
    Py_ssize_t value = size ? PyLong_AsSsize_t(size) : -1;
    Py_XDECREF(size);
    return value;
}

/* Repeats _readers/tensors.py:check_memory(), since Tensor.numpy() gives garbage and no error
 * for such a tensor. For a wrapper that outlived functionalize, NumPy has allocated memory of its
 * own, or the address is a null pointer plus the tensor's offset. */
static int lacks_memory(PyObject *tensor, PyArrayObject *array)
{
    Py_ssize_t size = PyArray_ITEMSIZE(array), reach = size;
    for (int d = 0; d < PyArray_NDIM(array); d++) {
        if (PyArray_DIM(array, d) == 0) return 0;
        reach += (PyArray_DIM(array, d) - 1) * PyArray_STRIDE(array, d);
    }
    if (PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA)) return 1;
    Py_ssize_t offset = size_from(tensor, rt.s_storage_offset);
    if (offset < 0) return -1;
    if ((uintptr_t)PyArray_DATA(array) == (uintptr_t)(offset * size)) return 1;
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, rt.s_untyped_storage);
    Py_ssize_t held = size_from(storage, rt.s_nbytes);
    Py_XDECREF(storage);
    return held < 0 ? -1 : held < offset * size + reach;
}

/* Sparse, nested and lazily negated tensors are rare, so torch is left to be the one to tell.
 * Turns its error into None, and leaves any other error set. */
static PyObject *forgive_refusal(void)
{
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError) && !PyErr_ExceptionMatches(PyExc_TypeError)) {
        return NULL;
    }
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* The array for a plain tensor, None if Tensor.numpy() does not suit it, or NULL. */
static PyObject *view_tensor(PyObject *tensor, bool tracked)
{
    PyObject *args[] = {tensor, Py_True};
    PyObject *array =
        PyObject_Vectorcall(rt.numpy_method, args, 1, tracked ? rt.force_keyword : NULL);
    if (array == NULL) return forgive_refusal();
    int unusable = PyArray_CheckExact(array) ? lacks_memory(tensor, (PyArrayObject *)array) : 1;
    if (unusable) {
        Py_SETREF(array, unusable < 0 ? forgive_refusal() : Py_NewRef(Py_None));
    } else if (tracked) {
        PyArray_CLEARFLAGS((PyArrayObject *)array, NPY_ARRAY_WRITEABLE);
    }
    return array;
}

/* torch's bridge refuses bfloat16, so it crosses as int16. */
static PyObject *view_bfloat16(PyObject *tensor, bool tracked)
{
    PyObject *bits = PyObject_CallMethodOneArg(tensor, rt.s_view, rt.dtypes[K_I16]);
    PyObject *array = bits ? view_tensor(bits, tracked) : forgive_refusal();
    Py_XDECREF(bits);
    if (array && array != Py_None) {
        PyObject *dtype = PyObject_GetItem(rt.numpy_dtypes, rt.dtypes[K_BF16]);
        PyArrayObject *ints = (PyArrayObject *)array;
        Py_SETREF(array,
                  dtype ? PyArray_View(ints, (PyArray_Descr *)dtype, NULL) : NULL); /* steals */
    }
    return array;
}

/* As view_tensor(), for a CPU tensor of any dtype. Sets `simple` if it needed no special care. */
static PyObject *inspect_and_view(PyObject *tensor, bool *simple)
{
    PyObject *dtype = PyObject_GetAttr(tensor, rt.s_dtype);
    int tracked = dtype ? truth_of(PyObject_GetAttr(tensor, rt.s_requires_grad)) : -1;
    Kind kind = kind_of_dtype(dtype);
    Py_XDECREF(dtype);
    if (tracked < 0 || kind == K_NONE) return tracked < 0 ? NULL : Py_NewRef(Py_None);
    PyObject *array =
        kind == K_BF16 ? view_bfloat16(tensor, tracked) : view_tensor(tensor, tracked);
    *simple = array != Py_None && kind != K_BF16 && !tracked;
    return array;
}

/* Asking a tensor for its device, dtype and requires_grad costs a quarter of the conversion.
 * Not asking costs ten conversions if Tensor.numpy() then refuses. So the questions are skipped
 * only after this many tensors in a row did not need them. The results are the same. */
#define TRUSTED_STREAK 64
static int streak;

static PyObject *convert_tensor(PyObject *tensor, Conversion *conversion)
{
    bool plain = is_plain_tensor(tensor);
    PyObject *array = Py_NewRef(Py_None);
    if (plain && PyList_GET_SIZE(rt.shared) > 0)
        Py_SETREF(array, PyObject_CallOneArg(rt.shared_view, tensor));
    if (plain && array == Py_None && streak >= TRUSTED_STREAK) {
        Py_SETREF(array, view_tensor(tensor, false));
        if (array == Py_None) streak = 0;
    }
    if (array != Py_None) return array;

    /* Transfers from a device are batched over the whole structure, by Python. */
    int on_cpu = truth_of(PyObject_GetAttr(tensor, rt.s_is_cpu));
    bool simple = false;
    conversion->declined = on_cpu == 0;
    if (on_cpu <= 0) {
        Py_CLEAR(array);
    } else if (plain) {
        Py_SETREF(array, inspect_and_view(tensor, &simple));
    }
    streak = simple ? Py_MIN(streak + 1, TRUSTED_STREAK) : 0;
    if (array == Py_None) Py_SETREF(array, leave_to_python(conversion, tensor));
    return array;
}

static PyObject *numpy_leaf(PyObject *leaf, void *context)
{
    if (PyObject_TypeCheck(leaf, (PyTypeObject *)rt.tensor_type))
        return convert_tensor(leaf, context);
    bool ready = PyArray_CheckExact(leaf) && kind_of_array((PyArrayObject *)leaf) != K_NONE;
    return ready ? Py_NewRef(leaf) : leave_to_python(context, leaf);
}

/* NumPy's own alignment flag asks less than torch's kernels assume. */
static bool torch_can_share(PyArrayObject *array)
{
    Kind kind = kind_of_array(array);
    /* np.ulonglong equals np.uint64, but torch.from_numpy knows only one of them. */
    if (kind == K_NONE || PyArray_TYPE(array) == NPY_ULONGLONG) return false;
    Py_ssize_t size = kind_size(kind);
    /* np.broadcast_arrays leaves the top flag on arrays that are writable only with a warning. */
    if (PyArray_FLAGS(array) < 0) return false;
    if (!PyArray_ISWRITEABLE(array) || (uintptr_t)PyArray_DATA(array) % size != 0) return false;
    for (int d = 0; d < PyArray_NDIM(array); d++) {
        if (PyArray_STRIDE(array, d) <= 0 || PyArray_STRIDE(array, d) % size != 0) return false;
    }
    return true;
}

static PyObject *torch_leaf(PyObject *leaf, void *context)
{
    if (is_plain_tensor(leaf)) return Py_NewRef(leaf);
    if (PyArray_CheckExact(leaf) && torch_can_share((PyArrayObject *)leaf)) {
        return PyObject_CallOneArg(rt.from_numpy, leaf);
    }
    return leave_to_python(context, leaf);
}

/* `blocked` is 0 if the fast path may run. Returns NotImplemented if it does not. */
static PyObject *convert(int blocked, LeafFunction leaf, PyObject *x, PyObject *fallback)
{
    if (blocked != 0) return blocked < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    Conversion conversion = {.fallback = NULL};
    PyObject *result;
    /* A lone leaf has rules of its own, so only one inside a structure goes to `fallback`. */
    if (is_plain_tensor(x) || PyArray_Check(x)) {
        result = leaf(x, &conversion);
    } else {
        int container = is_container(x);
        conversion = (Conversion){.fallback = fallback, .declined = container == 0};
        result = container > 0 ? walk(x, leaf, &conversion) : NULL;
    }
    return conversion.declined ? Py_NewRef(Py_NotImplemented) : result;
}

FASTCALL(py_to_numpy)
{
    if (!check_call(nargs, 2)) return NULL;
    int blocked = intercepted();
    return convert(blocked ? blocked : in_forward_ad(), numpy_leaf, args[0], args[1]);
}

FASTCALL(py_to_torch)
{
    return check_call(nargs, 2) ? convert(intercepted(), torch_leaf, args[0], args[1]) : NULL;
}

PyObject *py_untracked_views(PyObject *module, PyObject *tensors)
{
    int blocked = !check_call(1, 1) ? -1 : !PyTuple_CheckExact(tensors) ? 1 : intercepted();
    if (blocked == 0) blocked = PyList_GET_SIZE(rt.shared) > 0 ? 1 : in_forward_ad();
    PyObject *arrays = blocked ? NULL : PyList_New(0);
    for (Py_ssize_t i = 0; arrays && i < PyTuple_GET_SIZE(tensors); i++) {
        PyObject *tensor = PyTuple_GET_ITEM(tensors, i), *array = NULL;
        int usable = is_plain_tensor(tensor) ? truth_of(PyObject_GetAttr(tensor, rt.s_is_cpu)) : 0;
        int tracked = usable > 0 ? truth_of(PyObject_GetAttr(tensor, rt.s_requires_grad)) : 1;
        bool simple = false;
        if (tracked == 0) array = inspect_and_view(tensor, &simple);
        if (array && simple) PyArray_CLEARFLAGS((PyArrayObject *)array, NPY_ARRAY_WRITEABLE);
        if (!array || !simple || PyList_Append(arrays, array) < 0) Py_CLEAR(arrays);
        Py_XDECREF(array);
    }
    return arrays || PyErr_Occurred() ? arrays : Py_NewRef(Py_None);
}
