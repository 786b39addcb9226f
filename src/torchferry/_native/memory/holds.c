/* Keeps the memory of a storage alive for the arrays on it.
 *
 * torch frees a storage's memory whenever it gives the storage other memory, as share_memory_()
 * and resize_() do, so a reference to the storage is not enough. This file replaces the deleter
 * in the storage with one that waits for the last array. The deleter's argument, the context,
 * stays as it is, because torch finds a block of pinned memory by it.
 */
#include "../native.h"

/* The memory of one context. The same context may serve several storages, such as slices. */
typedef struct {
    PyObject_HEAD void *context;
    Deleter deleter;     /* torch's own */
    Py_ssize_t storages; /* how many have our deleter */
    Py_ssize_t put_off;  /* how many calls of `deleter` are due */
} Memory;

/* The base of an array. */
typedef struct {
    PyObject_HEAD PyObject *storage;
    PyObject *memory; /* NULL where there is nothing to put off */
    const char *data;
} Hold;

/* As _compat.storage.Layout. The offsets are in bytes. */
static struct {
    Py_ssize_t impl, data, context, deleter;
    Deleter usual_deleter;
} layout;

static enum { UNTESTED, WORKS, FAILS } state;

/* From the address of a context to its Memory, while a storage has our deleter for it. */
static PyObject *memories;

static void free_memory(Memory *memory)
{
    for (; memory->put_off > 0; memory->put_off--) memory->deleter(memory->context);
    PyObject_Free(memory);
}

static void free_hold(Hold *hold)
{
    Py_XDECREF(hold->memory);
    Py_DECREF(hold->storage);
    PyObject_Free(hold);
}

// clang-format off
static PyTypeObject MemoryType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "torchferry._native.core.Memory",
    .tp_basicsize = sizeof(Memory),
    .tp_dealloc = (destructor)free_memory,
};

static PyTypeObject HoldType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "torchferry._native.core.Hold",
    .tp_doc = "Keeps a storage alive, and the memory that it had when this was made.",
    .tp_basicsize = sizeof(Hold),
    .tp_dealloc = (destructor)free_hold,
};
// clang-format on

bool is_hold(PyObject *x) { return Py_IS_TYPE(x, &HoldType); }

/* torch calls this from any thread. It takes the GIL, as the deleter of torch.from_numpy does. */
static void put_off_deletion(void *context)
{
    if (!Py_IsInitialized()) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *key = PyLong_FromVoidPtr(context);
    Memory *memory = key ? (Memory *)PyDict_GetItemWithError(memories, key) : NULL;
    if (memory) {
        memory->put_off++;
        if (--memory->storages == 0) PyDict_DelItem(memories, key);
    }
    Py_XDECREF(key);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

/* The fields of a c10::StorageImpl, once can_hold() is true. */
DataPtr data_ptr_of(void *impl)
{
    char *start = impl;
    return (DataPtr){(char **)(start + layout.data), (void **)(start + layout.context),
                     (Deleter *)(start + layout.deleter)};
}

static DataPtr fields_of(PyObject *storage)
{
    return data_ptr_of(*(void **)((char *)storage + layout.impl));
}

/* Gives `storage` our deleter if it lacks it. A new reference to its Memory. No Python code runs.
 */
static PyObject *take_over(PyObject *storage)
{
    void *context = *fields_of(storage).context;
    Deleter *deleter = fields_of(storage).deleter;
    PyObject *key = PyLong_FromVoidPtr(context);
    Memory *memory = key ? (Memory *)Py_XNewRef(PyDict_GetItemWithError(memories, key)) : NULL;
    if (memory == NULL && !PyErr_Occurred() && (memory = PyObject_New(Memory, &MemoryType))) {
        memory->context = context;
        memory->deleter = *deleter;
        memory->storages = memory->put_off = 0;
        if (PyDict_SetItem(memories, key, (PyObject *)memory) < 0) Py_CLEAR(memory);
    }
    if (memory && *deleter == memory->deleter) {
        memory->storages++;
        *deleter = put_off_deletion;
    } else if (memory && *deleter != put_off_deletion) {
        PyErr_SetString(PyExc_RuntimeError, "two storages claim to own the same memory");
        Py_CLEAR(memory);
    }
    Py_XDECREF(key);
    return (PyObject *)memory;
}

static PyObject *new_hold(PyObject *storage, bool takes_over)
{
    Hold *hold = PyObject_New(Hold, &HoldType);
    if (hold == NULL) return NULL;
    hold->storage = Py_NewRef(storage);
    hold->data = *fields_of(storage).data;
    /* torch calls no deleter for a null context: something else owns such memory. */
    takes_over = takes_over && *fields_of(storage).context != NULL;
    hold->memory = takes_over ? take_over(storage) : NULL;
    if (takes_over && hold->memory == NULL) Py_CLEAR(hold);
    return (PyObject *)hold;
}

/* Whether our deleter gets the call when a scratch storage grows. -1 with an exception set. */
static int passes_self_test(PyObject *scratch)
{
    Hold *hold = (Hold *)new_hold(scratch, true);
    PyObject *grown = hold ? PyObject_CallMethod(scratch, "resize_", "i", 1 << 12) : NULL;
    int passes = grown == NULL ? -1 : hold->memory && ((Memory *)hold->memory)->put_off == 1;
    Py_XDECREF(grown);
    Py_XDECREF(hold);
    return passes;
}

/* Whether holds work with this torch. The first call finds out, and runs Python code. */
static int can_hold(void)
{
    if (state != UNTESTED) return state == WORKS;
    if (memories == NULL) {
        if (PyType_Ready(&MemoryType) < 0 || PyType_Ready(&HoldType) < 0) return -1;
        if ((memories = PyDict_New()) == NULL) return -1;
    }
    PyObject *found = PyObject_CallNoArgs(rt.storage_layout), *scratch;
    unsigned long long deleter;
    int works = found == NULL ? -1 : found != Py_None;
    if (works > 0 && !PyArg_ParseTuple(found, "nnnnKO", &layout.impl, &layout.data, &layout.context,
                                       &layout.deleter, &deleter, &scratch)) {
        works = -1;
    }
    if (works > 0) {
        layout.usual_deleter = (Deleter)(uintptr_t)deleter;
        works = passes_self_test(scratch);
    }
    Py_XDECREF(found);
    if (works >= 0) state = works ? WORKS : FAILS;
    return works;
}

/* A hold on an UntypedStorage on the CPU, once can_hold() is true. It may run Python code. */
static PyObject *hold_storage(PyObject *storage)
{
    Deleter deleter = *fields_of(storage).deleter;
    if (deleter == layout.usual_deleter || deleter == put_off_deletion) {
        return new_hold(storage, true);
    }
    /* torch knows shared memory by its deleter, so Python watches such a storage instead. */
    PyObject *is_watched = PyObject_CallOneArg(rt.watch_if_shared, storage);
    PyObject *hold = is_watched ? new_hold(storage, is_watched != Py_True) : NULL;
    Py_XDECREF(is_watched);
    return hold;
}

/* A hold on the storage of a plain CPU tensor. */
Status hold_tensor(PyObject *tensor, PyObject **hold)
{
    int works = can_hold();
    if (works <= 0) return works < 0 ? FAILED : DECLINED;
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, rt.s_untyped_storage);
    if (storage == NULL) return decline_if_refused();
    *hold = hold_storage(storage);
    Py_DECREF(storage);
    return *hold ? DONE : FAILED;
}

/* Where the storage began when the hold was made. */
const char *held_data(PyObject *hold) { return ((Hold *)hold)->data; }

/* An array whose base is `hold`. It steals `dtype`. */
PyObject *array_on(PyObject *hold, PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                   const npy_intp *strides, const char *data, bool is_read_only)
{
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, (void *)data,
                                           is_read_only ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(hold)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *py_can_hold(PyObject *module, PyObject *unused)
{
    int works = check_call(0, 0) ? can_hold() : -1;
    return works < 0 ? NULL : PyBool_FromLong(works);
}

static bool check_holdable(PyObject *storage)
{
    int works = check_call(1, 1) ? can_hold() : -1;
    if (works > 0 && PyObject_TypeCheck(storage, (PyTypeObject *)rt.storage_type)) return true;
    if (works >= 0) PyErr_SetString(PyExc_TypeError, "this object cannot be held");
    return false;
}

PyObject *py_view_storage(PyObject *module, PyObject *args)
{
    PyObject *storage, *hold = NULL, *array = NULL;
    PyArray_Descr *dtype;
    PyArray_Dims shape = {NULL, 0}, strides = {NULL, 0};
    Py_ssize_t offset;
    int is_read_only;
    if (PyArg_ParseTuple(args, "OO!O&O&np", &storage, &PyArrayDescr_Type, &dtype,
                         PyArray_IntpConverter, &shape, PyArray_IntpConverter, &strides, &offset,
                         &is_read_only) &&
        check_holdable(storage) && (hold = hold_storage(storage))) {
        array = array_on(hold, (PyArray_Descr *)Py_NewRef(dtype), Py_MIN(shape.len, strides.len),
                         shape.ptr, strides.ptr, held_data(hold) + offset, is_read_only);
    }
    Py_XDECREF(hold);
    PyDimMem_FREE(shape.ptr);
    PyDimMem_FREE(strides.ptr);
    return array;
}

PyObject *py_take_memory(PyObject *module, PyObject *storage)
{
    return check_holdable(storage) ? take_over(storage) : NULL;
}
