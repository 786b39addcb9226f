/* Reads CPU tensors through the functions that _compat/libtorch.py has found.
 *
 * Those check almost nothing, so this file repeats the guard of _readers/tensor_memory.py. It
 * declines every tensor whose values are not simply the bytes at its address.
 */
#include "native.h"

/* An at::Tensor. The functions of the stable ABI return 0, or else torch has refused. */
typedef struct {
    void *impl;
} Handle;

typedef struct {
    int32_t (*device_type)(Handle *, int32_t *);
    int32_t (*layout)(Handle *, int32_t *);
    int32_t (*dtype)(Handle *, int32_t *);
    int32_t (*dim)(Handle *, int64_t *);
    int32_t (*storage_offset)(Handle *, int64_t *);
    int32_t (*storage_size)(Handle *, int64_t *);
    int32_t (*sizes)(Handle *, int64_t **);
    int32_t (*strides)(Handle *, int64_t **);
    int32_t (*mutable_data)(Handle *, void **);
    int32_t (*const_data)(Handle *, const void **);
    bool (*is_conj)(Handle *);
    bool (*is_neg)(Handle *);
    bool (*requires_grad)(void *impl);
} Libtorch;

#define FUNCTION_COUNT (sizeof(Libtorch) / sizeof(void *))
#define DTYPE_CODES 64

static Libtorch lib;
static Py_ssize_t handle_offset; /* 0 if libtorch cannot be called */
static int cpu_code, strided_code;
static signed char kind_of_code[DTYPE_CODES];

/* Takes a _compat.libtorch.Libtorch, or None. */
bool load_libtorch(PyObject *found)
{
    PyObject *functions, *codes;
    Py_ssize_t offset;
    void *addresses[FUNCTION_COUNT];
    handle_offset = 0;
    if (found == Py_None) return true;
    if (!PyArg_ParseTuple(found, "O!niiO!", &PyTuple_Type, &functions, &offset, &cpu_code,
                          &strided_code, &PyTuple_Type, &codes)) {
        return false;
    }
    for (size_t i = 0; i < FUNCTION_COUNT; i++) {
        PyObject *address = PyTuple_GetItem(functions, i);
        if (address == NULL || (addresses[i] = PyLong_AsVoidPtr(address)) == NULL) return false;
    }
    memcpy(&lib, addresses, sizeof lib);
    memset(kind_of_code, K_NONE, sizeof kind_of_code);
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        PyObject *item = PyTuple_GetItem(codes, kind);
        long code = item ? PyLong_AsLong(item) : -1;
        if (PyErr_Occurred()) return false;
        if (0 <= code && code < DTYPE_CODES) kind_of_code[code] = (signed char)kind;
    }
    handle_offset = offset;
    return true;
}

static Handle *handle_of(PyObject *tensor) { return (Handle *)((char *)tensor + handle_offset); }

static int truth_of(PyObject *owned)
{
    int truth = owned == NULL ? -1 : owned == Py_False ? 0 : PyObject_IsTrue(owned);
    Py_XDECREF(owned);
    return truth;
}

/* Whether a transform, a tracer or a mode is on. */
int intercepted(void)
{
    int seen = 0;
    for (Py_ssize_t i = 0; seen == 0 && i < PyTuple_GET_SIZE(rt.probes); i++) {
        seen = truth_of(PyObject_CallNoArgs(PyTuple_GET_ITEM(rt.probes, i)));
    }
    return seen;
}

int in_forward_ad(void)
{
    PyObject *level = PyObject_CallNoArgs(rt.forward_level);
    long value = level ? PyLong_AsLong(level) : -1;
    Py_XDECREF(level);
    return value >= 0 ? 1 : PyErr_Occurred() ? -1 : 0;
}

/* For a call into torch that has raised. These two errors are how torch refuses a tensor with no
 * storage or no shape, and Python then converts it or explains it. */
Status decline_if_refused(void)
{
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError) && !PyErr_ExceptionMatches(PyExc_TypeError)) {
        return FAILED;
    }
    PyErr_Clear();
    return DECLINED;
}

static Status inspect_through_python(PyObject *tensor, Kind *kind, bool *requires_grad)
{
    int on_cpu = truth_of(PyObject_GetAttr(tensor, rt.s_is_cpu));
    if (on_cpu <= 0) return on_cpu < 0 ? FAILED : DECLINED;
    int tracked = truth_of(PyObject_GetAttr(tensor, rt.s_requires_grad));
    PyObject *dtype = tracked < 0 ? NULL : PyObject_GetAttr(tensor, rt.s_dtype);
    *requires_grad = tracked > 0;
    *kind = kind_of_dtype(dtype);
    Status status = dtype == NULL ? FAILED : *kind == K_NONE ? DECLINED : DONE;
    Py_XDECREF(dtype);
    return status;
}

/* Declines a plain tensor that is not on the CPU, or whose dtype the core lacks. Through libtorch
 * it also declines one that is not strided, or that is lazily conjugated or negated. */
Status inspect_tensor(PyObject *tensor, Kind *kind, bool *requires_grad)
{
    if (handle_offset == 0) return inspect_through_python(tensor, kind, requires_grad);
    Handle *handle = handle_of(tensor);
    int32_t device, layout, code;
    if (handle->impl == NULL || lib.device_type(handle, &device) || device != cpu_code ||
        lib.layout(handle, &layout) || layout != strided_code || lib.dtype(handle, &code) ||
        code < 0 || code >= DTYPE_CODES || (*kind = kind_of_code[code]) == K_NONE) {
        return DECLINED;
    }
    *requires_grad = lib.requires_grad(handle->impl);
    return lib.is_neg(handle) || (*kind >= K_C64 && lib.is_conj(handle)) ? DECLINED : DONE;
}

/* Declines a view of `tensor` that its storage does not hold: that was freed, a failed resize_ has
 * changed the shape, or there is no memory and the address is a null pointer plus the offset. */
static Status check_storage(PyObject *tensor, const View *view)
{
    /* In doubles, since the shape that a failed resize_ leaves may overflow any integer. */
    double size = (double)kind_size(view->kind), reach = size;
    for (int d = 0; d < view->ndim; d++) {
        if (view->shape[d] == 0) return DONE;
        reach += (double)(view->shape[d] - 1) * (double)view->strides[d];
    }
    int64_t offset, held;
    Handle *handle = handle_of(tensor);
    if (handle_offset == 0) {
        uintptr_t start;
        storage_by_offsets(tensor, &start, &held);
        if (start == 0) return DECLINED;
        return (double)held < (double)((uintptr_t)view->data - start) + reach ? DECLINED : DONE;
    }
    if (lib.storage_offset(handle, &offset) || lib.storage_size(handle, &held)) return DECLINED;
    bool is_null = (uintptr_t)view->data == (uintptr_t)offset * kind_size(view->kind);
    return is_null || (double)held < (double)offset * size + reach ? DECLINED : DONE;
}

/* Gives a view of a known kind its shape, and its strides, which torch counts in elements. */
Status lay_out(View *view, int64_t ndim, const int64_t *sizes, const int64_t *strides)
{
    if (ndim > NPY_MAXDIMS) return DECLINED;
    view->ndim = (int)ndim;
    view->shape = view->own_shape;
    view->strides = view->own_strides;
    for (int d = 0; d < ndim; d++) {
        if (sizes[d] < 0 || strides[d] < 0 || strides[d] > PY_SSIZE_T_MAX / 16) return DECLINED;
        view->own_shape[d] = (npy_intp)sizes[d];
        view->own_strides[d] = (npy_intp)strides[d] * kind_size(view->kind);
    }
    return DONE;
}

static Status view_by_libtorch(PyObject *tensor, View *view, bool *requires_grad)
{
    Handle *handle = handle_of(tensor);
    int64_t ndim, *sizes, *strides;
    const void *data;
    if (inspect_tensor(tensor, &view->kind, requires_grad) != DONE || lib.dim(handle, &ndim) ||
        lib.sizes(handle, &sizes) || lib.strides(handle, &strides) ||
        lay_out(view, ndim, sizes, strides) != DONE || lib.const_data(handle, &data)) {
        return DECLINED;
    }
    view->owner = tensor;
    view->data = data;
    return DONE;
}

/* A view of a plain tensor, which borrows it. No Python code runs. */
Status view_tensor(PyObject *tensor, View *view, bool *requires_grad)
{
    Status status = handle_offset ? view_by_libtorch(tensor, view, requires_grad)
                                  : view_by_dlpack(tensor, view, requires_grad);
    return status == DONE ? check_storage(tensor, view) : DECLINED;
}

/* A view for build(). Autograd must see the copy of a tensor with a gradient or a tangent. */
Status view_element(Job *job, PyObject *tensor, View *view)
{
    if (job->tensors == TENSORS_UNSEEN) {
        int has_tangents = in_forward_ad(); /* a C function, so `tensor` stays in its row */
        if (has_tangents < 0) return FAILED;
        job->tensors = has_tangents ? TENSORS_DECLINED : TENSORS_READ;
    }
    bool requires_grad;
    if (job->tensors == TENSORS_DECLINED) return DECLINED;
    return view_tensor(tensor, view, &requires_grad) != DONE || requires_grad ? DECLINED : DONE;
}

/* Gives an object that keeps the memory of a tensor's view alive while other threads run. One of
 * them may give the tensor another storage, or set off copy on write. */
Status hold_memory(const View *view, PyObject **holder)
{
    PyObject *tensor = Py_NewRef(view->owner);
    *holder = PyDict_GET_SIZE(rt.shared) > 0 ? PyObject_CallOneArg(rt.shared_view, tensor)
                                             : Py_NewRef(Py_None);
    if (*holder == Py_None)
        Py_SETREF(*holder, PyObject_CallMethodNoArgs(tensor, rt.s_untyped_storage));
    /* Those calls ran Python code, so the view is checked again. */
    View now;
    bool tracked;
    Status status = *holder == NULL ? FAILED
                    : view_tensor(tensor, &now, &tracked) != DONE || now.data != view->data
                        ? DECLINED
                        : check_storage(tensor, view);
    Py_DECREF(tensor);
    return status;
}

/* An array on the memory of a plain tensor, which keeps that memory. It is read-only if autograd
 * tracks the tensor. */
Status share_tensor(PyObject *tensor, PyObject **array)
{
    View view;
    bool tracked;
    void *data;
    int64_t offset;
    Handle *handle = handle_of(tensor);
    PyObject *hold = NULL;
    Status status = handle_offset ? view_tensor(tensor, &view, &tracked) : DECLINED;
    /* Asking to write gives a lazy clone memory of its own now, and not under the array. */
    if (status == DONE && lib.mutable_data(handle, &data)) status = DECLINED;
    if (status == DONE) status = hold_tensor(tensor, &hold);
    /* That may have run Python code, so the tensor is read again, and compared with the hold. */
    if (status == DONE) status = view_tensor(tensor, &view, &tracked);
    int type = status == DONE ? type_number_of(view.kind) : NPY_NOTYPE;
    if (status == DONE &&
        (type == NPY_NOTYPE || view.data == NULL || lib.storage_offset(handle, &offset) ||
         (uintptr_t)view.data != (uintptr_t)held_data(hold) + offset * kind_size(view.kind))) {
        status = DECLINED;
    }
    if (status == DONE) {
        *array = array_on(hold, PyArray_DescrFromType(type), view.ndim, view.shape, view.strides,
                          view.data, tracked);
        status = *array ? DONE : FAILED;
    }
    Py_XDECREF(hold);
    return status;
}
