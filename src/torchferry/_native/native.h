/* What the files of the C core share.
 *
 * The core serves well-formed input of exact built-in and NumPy types, and declines
 * the rest. Python then says what is wrong, or rewrites the input into those types.
 * So no method of an element runs while a row is read.
 */
#ifndef TORCHFERRY_NATIVE_H
#define TORCHFERRY_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL torchferry_numpy_api
#ifndef TORCHFERRY_MODULE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAX_DEPTH 200

/* The element types that the core writes, with their torch names and sizes. */
// clang-format off
#define FOR_EACH_KIND(X)                                                                     \
    X(K_BOOL, "bool", 1) X(K_U8, "uint8", 1) X(K_U16, "uint16", 2) X(K_U32, "uint32", 4)     \
    X(K_U64, "uint64", 8) X(K_I8, "int8", 1) X(K_I16, "int16", 2) X(K_I32, "int32", 4)       \
    X(K_I64, "int64", 8) X(K_F16, "float16", 2) X(K_BF16, "bfloat16", 2)                     \
    X(K_F32, "float32", 4) X(K_F64, "float64", 8) X(K_C64, "complex64", 8)                   \
    X(K_C128, "complex128", 16)
// clang-format on

#define KIND_ENUM(kind, name, size) kind,
typedef enum { K_NONE = -1, FOR_EACH_KIND(KIND_ENUM) KIND_COUNT } Kind;

static inline Py_ALWAYS_INLINE Py_ssize_t kind_size(Kind kind)
{
#define KIND_SIZE(kind, name, size)                                                                \
    case kind: return size;
    switch (kind) {
        FOR_EACH_KIND(KIND_SIZE)
    default: return 1;
    }
}

typedef enum {
    DONE,
    FAILED,   /* a Python exception is set */
    DECLINED, /* Python must look at this input */
    UNTRIED,  /* the data was not looked at, because of a mode or an option */
    WIDENED,  /* an element needs a wider kind than the output has */
} Status;

/* Python objects that the core calls. They live as long as the process. */
typedef struct {
    PyObject *tensor_type, *parameter_type, *empty, *from_numpy, *numpy_method;
    PyObject *default_dtype, *cpu, *memmap_type;
    PyObject *dtypes[KIND_COUNT];
    PyObject *s_data_ptr, *s_dtype, *s_inside, *s_is_cpu, *s_requires_grad, *s_storage_offset,
        *s_view, *s_nbytes, *s_untyped_storage;
    PyObject *empty_keywords, *force_keyword;
    /* From configure(); the module's stub describes them. */
    PyObject *probes, *forward_level, *open_node, *refusal_type;
    PyObject *refuse_nesting, *shared, *shared_view, *numpy_dtypes;
    signed char promotion[KIND_COUNT][KIND_COUNT];
} Runtime;

extern Runtime rt;

/* One call of build(). */
typedef struct {
    enum { RECTANGULAR, PADDED, JAGGED } mode;
    int ndim;
    Py_ssize_t shape[MAX_DEPTH];   /* when jagged, shape[1] is the sum of the rows' lengths */
    Py_ssize_t strides[MAX_DEPTH]; /* in bytes */
    Kind kind;                     /* of the output */
    Kind real_kind;                /* what a Python float stands for */
    uint32_t accepted;             /* bit k: an element of kind k does not widen the output */
    char pad[16];
    Py_ssize_t work; /* elements since signals were last checked */
} Job;

static inline bool is_row(PyObject *x) { return PyList_CheckExact(x) || PyTuple_CheckExact(x); }

/* Other subclasses may mean more than their bytes, as a masked array does. */
static inline bool is_array(PyObject *x)
{
    return PyArray_CheckExact(x) || (PyObject *)Py_TYPE(x) == rt.memmap_type;
}

/* The length of a row or of an array's first dimension, or -1 if `x` is neither. */
static inline Py_ssize_t row_length(PyObject *x)
{
    if (is_row(x)) return Py_SIZE(x);
    bool has_rows = is_array(x) && PyArray_NDIM((PyArrayObject *)x) > 0;
    return has_rows ? PyArray_DIM((PyArrayObject *)x, 0) : -1;
}

/* Lets Ctrl-C through now and then. A handler is Python code, which may change any list. */
static inline Status count_work(Job *job, Py_ssize_t elements)
{
    job->work += elements + 1;
    if (job->work < (1 << 20)) return DONE;
    job->work = 0;
    return PyErr_CheckSignals() < 0 ? FAILED : DONE;
}

/* kinds.c */
Kind kind_of_dtype(PyObject *dtype);
Kind kind_of_array(PyArrayObject *array);
Kind kind_of_scalar_type(PyTypeObject *type);
Status admit(Job *job, Kind kind);

/* memory.c */
bool can_allocate(double bytes);
void prefer_huge_pages(char *start, Py_ssize_t bytes);

/* measure.c, fill.c, arrays.c */
Status measure(Job *job, PyObject *data);
Status fill(Job *job, PyObject *data, char *out);
Status copy_array(Job *job, PyArrayObject *array, Kind from, const Py_ssize_t *strides, char *out);

/* tree.c: `leaf` returns a new reference, or NULL to end the walk. */
typedef PyObject *(*LeafFunction)(PyObject *leaf, void *context);
PyObject *walk(PyObject *tree, LeafFunction leaf, void *context);
int is_container(PyObject *x);

/* leaves.c: 1 if a transform, a tracer or a mode is on, 0 if not, -1 on error. */
int intercepted(void);

/* The functions of the module, described in its stub. */
#define FASTCALL(name) PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
FASTCALL(py_build);
FASTCALL(py_map_leaves);
FASTCALL(py_to_numpy);
FASTCALL(py_to_torch);
PyObject *py_can_allocate(PyObject *module, PyObject *bytes);
PyObject *py_run_loop(PyObject *module, PyObject *args);
PyObject *py_untracked_views(PyObject *module, PyObject *tensors);
PyObject *py_columns(PyObject *module, PyObject *samples);

/* Whether a call may go ahead. If not, an exception is set. */
bool check_call(Py_ssize_t nargs, Py_ssize_t expected);

#endif
