/* Reads CPU tensors where libtorch lacks a function that tensors.c needs.
 *
 * DLPack's exchange table gives the layout. It shows neither the lazy bits nor the size of the
 * storage, so those come from torch's structs, at offsets that _compat/exchange.py has found.
 */
#include "native.h"

/* A DLTensor. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Exported;

enum { DL_CPU = 1 };
enum { DL_INT, DL_UINT, DL_FLOAT, DL_BFLOAT = 4, DL_COMPLEX, DL_BOOL };

/* As _compat.exchange.Exchange. The offsets are in bytes. */
static int (*export_tensor)(void *tensor, Exported *exported); /* NULL if there is none */
static struct {
    Py_ssize_t handle, storage, autograd, keys, data, size;
} offsets;
static unsigned long long lazy_bits;

#define FIELD(type, start, offset) (*(type *)((char *)(start) + offsets.offset))

bool load_exchange(PyObject *found)
{
    unsigned long long function = 0;
    if (found != Py_None && !PyArg_ParseTuple(found, "KnnnnnnK", &function, &offsets.handle,
                                              &offsets.storage, &offsets.autograd, &offsets.keys,
                                              &offsets.data, &offsets.size, &lazy_bits)) {
        return false;
    }
    export_tensor = (int (*)(void *, Exported *))(uintptr_t)function;
    return true;
}

static Kind kind_of(const Exported *exported)
{
    static const Kind firsts[] = {[DL_INT] = K_I8,      [DL_UINT] = K_U8,     [DL_FLOAT] = K_F16,
                                  [DL_BFLOAT] = K_BF16, [DL_COMPLEX] = K_C64, [DL_BOOL] = K_BOOL};
    static const Kind lasts[] = {[DL_INT] = K_I64,     [DL_UINT] = K_U64,     [DL_FLOAT] = K_F64,
                                 [DL_BFLOAT] = K_BF16, [DL_COMPLEX] = K_C128, [DL_BOOL] = K_BOOL};
    if (exported->lanes != 1 || exported->code > DL_BOOL) return K_NONE;
    for (int kind = firsts[exported->code]; kind <= lasts[exported->code]; kind++) {
        if (8 * kind_size(kind) == exported->bits) return kind;
    }
    return K_NONE;
}

/* An export counts as a write, which would make a tensor copy the memory that it shares. */
static bool may_be_lent(const char *storage)
{
    if (PyDict_GET_SIZE(rt.shared) == 0) return false;
    PyObject *key = PyLong_FromVoidPtr((void *)storage);
    bool may = key == NULL || PyDict_Contains(rt.shared, key) != 0;
    Py_XDECREF(key);
    return may;
}

/* As view_tensor(), without the check of the storage. */
Status view_by_dlpack(PyObject *tensor, View *view, bool *requires_grad)
{
    Exported exported;
    char *impl = export_tensor ? FIELD(char *, tensor, handle) : NULL;
    char *storage = impl ? FIELD(char *, impl, storage) : NULL;
    if (storage == NULL || FIELD(uint64_t, impl, keys) & lazy_bits || may_be_lent(storage) ||
        export_tensor(tensor, &exported) != 0 || exported.device_type != DL_CPU ||
        (view->kind = kind_of(&exported)) == K_NONE) {
        PyErr_Clear(); /* Python converts the tensor, or explains it. */
        return DECLINED;
    }
    /* The getter is a C function, and most tensors need no call of it. */
    PyObject *tracked = FIELD(void *, impl, autograd) ? PyObject_GetAttr(tensor, rt.s_requires_grad)
                                                      : Py_NewRef(Py_False);
    *requires_grad = tracked != Py_False;
    Py_XDECREF(tracked);
    PyErr_Clear();
    view->owner = tensor;
    view->data = (const char *)((uintptr_t)exported.data + exported.byte_offset);
    return lay_out(view, exported.ndim, exported.shape, exported.strides);
}

/* Where a tensor that view_by_dlpack() has read has its storage, and how many bytes. */
void storage_by_offsets(PyObject *tensor, uintptr_t *start, int64_t *size)
{
    char *storage = FIELD(char *, FIELD(char *, tensor, handle), storage);
    *start = FIELD(uintptr_t, storage, data);
    *size = FIELD(int64_t, storage, size);
}
