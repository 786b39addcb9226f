/* What the files of the C core share.
 *
 * The core converts well-formed input of exact built-in, NumPy and torch types, and declines
 * the rest. Python then converts that, or says what is wrong with it.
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
#define KIND_SIZE(kind, name, size) size,
    static const signed char sizes[] = {1 /* K_NONE */, FOR_EACH_KIND(KIND_SIZE)};
    return sizes[kind + 1];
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
    PyObject *tensor_type, *parameter_type, *storage_type, *from_numpy;
    PyObject *default_dtype, *cpu, *memmap_type;
    PyObject *dtypes[KIND_COUNT];
    PyObject *s_data_ptr, *s_dtype, *s_inside, *s_is_cpu, *s_lengths, *s_mask, *s_min_bytes,
        *s_requires_grad, *s_side, *s_untyped_storage;
    PyObject *empty_keywords;
    /* From configure(); the module's stub describes them. */
    PyObject *probes, *forward_level, *open_node, *refusal_type, *refuse_nesting, *shared,
        *shared_view, *check_source, *storage_layout, *watch_if_shared, *dtype_names, *width_for,
        *allocators, *empty_on_cpu, *pooled_empty, *pixels_of, *numpy_fallback, *torch_fallback;
    Py_ssize_t pooled_bytes;
    signed char promotion[KIND_COUNT][KIND_COUNT];
} Runtime;

extern Runtime rt;

/* The elements of an array or a tensor. Python code can reshape either, or move a tensor's
 * memory, so a view is used before any such code runs. */
typedef struct {
    PyObject *owner; /* borrowed: the array or the tensor */
    const char *data;
    Kind kind;
    int ndim;
    const npy_intp *shape, *strides; /* strides in bytes */
    npy_intp own_shape[NPY_MAXDIMS], own_strides[NPY_MAXDIMS];
} View;

/* The meaning of dtype=. */
typedef struct {
    bool is_fixed; /* every kind has the same target */
    signed char target[KIND_COUNT];
} Casts;

/* How elements are written. */
typedef struct {
    Kind kind;
    bool streams;    /* the output is too large for the cache, so stores bypass it */
    char pad[16];    /* the pad value, repeated */
    Py_ssize_t work; /* elements since signals were last checked */
} Output;

/* The arrays whose memory maps one call has checked. */
typedef struct {
    PyObject *last; /* borrowed from `all` */
    PyObject *all;  /* NULL, or a dict from address to array */
} CheckedMaps;

/* One call of build(). */
typedef struct {
    enum { RECTANGULAR, PADDED, JAGGED } mode;
    int ndim;
    Py_ssize_t shape[MAX_DEPTH];   /* when jagged, shape[1] is the sum of the rows' lengths */
    Py_ssize_t strides[MAX_DEPTH]; /* in bytes */
    Output out;
    Casts casts;
    Kind common;    /* the promotion of the elements so far, before `casts` */
    Kind real_kind; /* what a Python float stands for */
    bool is_real_default;
    uint32_t accepted; /* bit k: an element of kind k does not change `common` */
    enum { TENSORS_UNSEEN, TENSORS_READ, TENSORS_DECLINED } tensors;
    bool has_empty_array;   /* among ragged rows, where it has no say in `common` */
    bool has_integer_array; /* of one or more dimensions, or a tensor of integers */
    CheckedMaps maps;
    bool pads_left;
    bool is_uneven; /* some row is short in a dimension after the first of a sample */
    Py_ssize_t row_length, all_rows; /* the last length of dimension 1, and the sum of them */
    int64_t *lengths;                /* NULL, or room for the length of each row */
} Job;

static inline bool is_row(PyObject *x) { return PyList_CheckExact(x) || PyTuple_CheckExact(x); }

/* Other subclasses may mean more than their bytes, as a masked array does. */
static inline bool is_array(PyObject *x)
{
    return PyArray_CheckExact(x) || (PyObject *)Py_TYPE(x) == rt.memmap_type;
}

static inline bool is_plain_tensor(PyObject *x)
{
    return (PyObject *)Py_TYPE(x) == rt.tensor_type || (PyObject *)Py_TYPE(x) == rt.parameter_type;
}

static inline Py_ssize_t count_elements(const View *view)
{
    Py_ssize_t count = 1;
    for (int d = 0; d < view->ndim; d++) count *= view->shape[d];
    return count;
}

/* Whether the elements lie in C order with no gaps. */
static inline bool is_packed(const View *view)
{
    Py_ssize_t stride = kind_size(view->kind);
    for (int d = view->ndim - 1; d >= 0; stride *= view->shape[d--]) {
        if (view->strides[d] != stride && view->shape[d] != 1) return false;
    }
    return true;
}

static inline void view_array(PyArrayObject *array, Kind kind, View *view)
{
    view->owner = (PyObject *)array;
    view->data = PyArray_BYTES(array);
    view->kind = kind;
    view->ndim = PyArray_NDIM(array);
    view->shape = PyArray_DIMS(array);
    view->strides = PyArray_STRIDES(array);
}

/* Checks for Ctrl-C about every million elements. A signal handler may change any list. */
static inline Status count_work(Output *out, Py_ssize_t elements)
{
    out->work += elements + 1;
    if (out->work < (1 << 20)) return DONE;
    out->work = 0;
    return PyErr_CheckSignals() < 0 ? FAILED : DONE;
}

/* kinds.c */
Kind kind_of_dtype(PyObject *dtype);
Kind kind_of_array(PyArrayObject *array);
Kind kind_of_scalar_type(PyTypeObject *type);
int type_number_of(Kind kind);
bool parse_casts(PyObject *dtype, Casts *casts);
Status promote(Job *job, Kind kind);

/* Takes note of an element of `kind`. WIDENED means that job->out.kind has changed. */
static inline Status admit(Job *job, Kind kind)
{
    return kind == K_NONE ? DECLINED : job->accepted & (1u << kind) ? DONE : promote(job, kind);
}

/* As admit(), for an array or a tensor. Among ragged rows, an empty one has no say. */
static inline Status admit_array(Job *job, Kind kind, int ndim, const npy_intp *shape)
{
    for (int d = 0; job->mode != RECTANGULAR && d < ndim; d++) {
        if (shape[d] > 0) continue;
        job->has_empty_array = true;
        return kind == K_NONE || kind >= K_C64 ? DECLINED : DONE;
    }
    return admit(job, kind);
}

/* tensors.c. The functions that give an int give 1, 0, or -1 with an exception set. */
int intercepted(void);
int in_forward_ad(void);
Status decline_if_refused(void);
Status inspect_tensor(PyObject *tensor, Kind *kind, bool *requires_grad);
Status view_tensor(PyObject *tensor, View *view, bool *requires_grad);
Status hold_memory(const View *view, PyObject **holder);
Status share_tensor(PyObject *tensor, PyObject **array);
Status view_element(Job *job, PyObject *tensor, View *view);
Status lay_out(View *view, int64_t ndim, const int64_t *sizes, const int64_t *strides);
bool load_libtorch(PyObject *found);

/* tensors_by_dlpack.c */
bool load_exchange(PyObject *found);
Status view_by_dlpack(PyObject *tensor, View *view, bool *requires_grad);
void storage_by_offsets(PyObject *tensor, uintptr_t *start, int64_t *size);

/* holds.c */
typedef void (*Deleter)(void *context);

/* Where a storage has the three fields of its c10::DataPtr. */
typedef struct {
    char **data;
    void **context;
    Deleter *deleter;
} DataPtr;

DataPtr data_ptr_of(void *impl);
bool is_hold(PyObject *x);
Status hold_tensor(PyObject *tensor, PyObject **hold);
const char *held_data(PyObject *hold);
PyObject *array_on(PyObject *hold, PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                   const npy_intp *strides, const char *data, bool is_read_only);

/* maps.c */
bool may_be_mapped(PyArrayObject *array);
Status check_map(CheckedMaps *maps, PyArrayObject *array);

/* allocate.c */
bool fits_machine(double bytes);
bool can_allocate(double bytes);
void prefer_huge_pages(char *start, Py_ssize_t bytes);
bool has_room(double bytes, double limit);
Status new_tensor(PyObject *empty, Kind kind, int ndim, const Py_ssize_t *shape, PyObject **tensor,
                  char **data);

/* copy.c */
Output output_of(Kind kind, Py_ssize_t bytes);
bool is_fast_cast(Kind from, Kind to);
Status copy_view(Output *out, const View *view, const Py_ssize_t *strides, char *to);
void copy_bytes(char *to, const char *from, Py_ssize_t bytes, bool streams);
void repeat_pad(Output *out);
void write_pad(const Output *out, char *to, Py_ssize_t bytes);

/* measure.c, fill.c */
Status measure(Job *job, PyObject *data);
Py_ssize_t set_strides(Job *job, int first);
Status fill(Job *job, PyObject *data, char *to);

/* tree.c: `leaf` returns a new reference, or NULL to end the walk. */
typedef PyObject *(*LeafFunction)(PyObject *leaf, void *context);
PyObject *walk(PyObject *tree, LeafFunction leaf, void *context);
int is_container(PyObject *x);

/* The functions of the module, described in its stub. */
#define FASTCALL(name) PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
#define KEYWORD_CALL(name)                                                                         \
    PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords)
KEYWORD_CALL(py_build);
KEYWORD_CALL(py_join_rows);
FASTCALL(py_index_rows);
FASTCALL(py_shift_rows);
FASTCALL(py_copy_pixels);
FASTCALL(py_pad_rows);
FASTCALL(py_map_leaves);
FASTCALL(py_permutation);
FASTCALL(py_row_numbers);
FASTCALL(py_take);
FASTCALL(py_to_numpy);
FASTCALL(py_to_torch);
PyObject *py_can_allocate(PyObject *module, PyObject *bytes);
PyObject *py_plan(PyObject *module, PyObject *fields);
PyObject *py_try_lock(PyObject *module, PyObject *word);
PyObject *py_unlock(PyObject *module, PyObject *word);
PyObject *py_can_hold(PyObject *module, PyObject *unused);
PyObject *py_view_storage(PyObject *module, PyObject *args);
PyObject *py_take_memory(PyObject *module, PyObject *storage);
PyObject *py_physical_memory(PyObject *module, PyObject *unused);
PyObject *py_describe_region(PyObject *module, PyObject *number);
PyObject *py_thread_time(PyObject *module, PyObject *identifier);
PyObject *py_has_room(PyObject *module, PyObject *args);
PyObject *py_install_hook(PyObject *module, PyObject *args);
PyObject *py_next_copied(PyObject *module, PyObject *unused);
PyObject *py_prepare_hook(PyObject *module, PyObject *args);
PyObject *py_own_mapping(PyObject *module, PyObject *args);
PyObject *py_take_lease(PyObject *module, PyObject *args);
PyObject *py_checksum(PyObject *module, PyObject *array);
PyObject *py_referents(PyObject *module, PyObject *args);
PyObject *py_has_referents(PyObject *module, PyObject *args);
PyObject *py_run_loop(PyObject *module, PyObject *args);
PyObject *py_view_op_inputs(PyObject *module, PyObject *tensors);
PyObject *py_columns(PyObject *module, PyObject *samples);

/* Whether a call may go ahead. If not, an exception is set. */
bool check_call(Py_ssize_t nargs, Py_ssize_t expected);

/* A keyword argument of a function. `name` is made from `text` at the first call. */
typedef struct {
    const char *text;
    PyObject *name;
} Keyword;

/* Sets `values` to what was passed for each of `known`, or to None. They are borrowed. */
bool read_keywords(PyObject *keywords, PyObject *const *passed, Keyword *known, int count,
                   PyObject **values);

#endif
