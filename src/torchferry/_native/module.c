/* The module: its functions, and the Python objects that they call. */
#define TORCHFERRY_MODULE
#include "native.h"

Runtime rt;
static bool configured;

bool check_call(Py_ssize_t nargs, Py_ssize_t expected)
{
    if (!configured) {
        PyErr_SetString(PyExc_RuntimeError, "the C core of torchferry is not configured");
    } else if (nargs != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, nargs);
    }
    return configured && nargs == expected;
}

static int find_keyword(PyObject *name, const Keyword *known, int count)
{
    for (int k = 0; k < count; k++) {
        if (name == known[k].name) return k; /* names in source code are interned */
    }
    for (int k = 0; k < count; k++) {
        if (PyUnicode_CompareWithASCIIString(name, known[k].text) == 0) return k;
    }
    PyErr_Format(PyExc_TypeError, "unexpected keyword argument %R", name);
    return -1;
}

bool read_keywords(PyObject *keywords, PyObject *const *passed, Keyword *known, int count,
                   PyObject **values)
{
    for (int k = 0; known[count - 1].name == NULL; k++) {
        if ((known[k].name = PyUnicode_InternFromString(known[k].text)) == NULL) return false;
    }
    for (int k = 0; k < count; k++) values[k] = Py_None;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        int k = find_keyword(PyTuple_GET_ITEM(keywords, i), known, count);
        if (k < 0) return false;
        values[k] = passed[i];
    }
    return true;
}

static bool load_promotion(PyObject *table)
{
    bool fits = PyBytes_GET_SIZE(table) == sizeof rt.promotion;
    if (fits) memcpy(rt.promotion, PyBytes_AS_STRING(table), sizeof rt.promotion);
    if (!fits) PyErr_SetString(PyExc_ValueError, "the promotion table has the wrong size");
    return fits;
}

/* Stores a keyword argument. What it replaces is not released: a call may be using that. */
static bool take(PyObject *kwargs, const char *name, PyTypeObject *type, PyObject **field)
{
    PyObject *value = kwargs ? PyDict_GetItemString(kwargs, name) : NULL;
    bool suits = value && PyObject_TypeCheck(value, type);
    if (suits) *field = Py_NewRef(value);
    if (!suits) PyErr_Format(PyExc_TypeError, "%s= must be a %s", name, type->tp_name);
    return suits;
}

static PyObject *py_configure(PyObject *module, PyObject *args, PyObject *kwargs)
{
#define TAKE_AS(name, type) take(kwargs, #name, &type, &rt.name)
#define TAKE(name) TAKE_AS(name, PyBaseObject_Type)
    PyObject *promotion, *libtorch, *exchange, *pooled_bytes;
    configured = TAKE_AS(probes, PyTuple_Type) && TAKE_AS(shared, PyDict_Type) &&
                 TAKE_AS(dtype_names, PyDict_Type) && TAKE(forward_level) && TAKE(open_node) &&
                 TAKE(refusal_type) && TAKE(refuse_nesting) && TAKE(shared_view) &&
                 TAKE(check_source) && TAKE(storage_layout) && TAKE(watch_if_shared) &&
                 TAKE(width_for) && TAKE_AS(allocators, PyTuple_Type) && TAKE(pooled_empty) &&
                 TAKE(empty_on_cpu) && TAKE(pixels_of) && TAKE(numpy_fallback) &&
                 TAKE(torch_fallback) && take(kwargs, "promotion", &PyBytes_Type, &promotion) &&
                 take(kwargs, "libtorch", &PyBaseObject_Type, &libtorch) &&
                 take(kwargs, "exchange", &PyBaseObject_Type, &exchange) &&
                 take(kwargs, "pooled_bytes", &PyLong_Type, &pooled_bytes) &&
                 (rt.pooled_bytes = PyLong_AsSsize_t(pooled_bytes)) != -1 &&
                 load_promotion(promotion) && load_libtorch(libtorch) && load_exchange(exchange);
    return configured ? Py_NewRef(Py_None) : NULL;
}

static bool load_names(void)
{
#define INTERN(name) (rt.s_##name = PyUnicode_InternFromString(#name))
    return INTERN(data_ptr) && INTERN(dtype) && INTERN(inside) && INTERN(is_cpu) &&
           INTERN(requires_grad) && INTERN(untyped_storage) && INTERN(lengths) && INTERN(mask) &&
           INTERN(min_bytes) && INTERN(side) &&
           (rt.empty_keywords =
                Py_BuildValue("ON", rt.s_dtype, PyUnicode_InternFromString("device")));
}

static bool load_libraries(void)
{
#define GET(field, owner, name) (rt.field = PyObject_GetAttrString(owner, name))
#define GET_DTYPE(kind, name, size) loaded = loaded && GET(dtypes[kind], torch, name);
    PyObject *torch = PyImport_ImportModule("torch");
    PyObject *nn = torch ? PyImport_ImportModule("torch.nn") : NULL;
    PyObject *numpy = nn ? PyImport_ImportModule("numpy") : NULL;
    bool loaded =
        numpy && GET(memmap_type, numpy, "memmap") && GET(parameter_type, nn, "Parameter") &&
        GET(tensor_type, torch, "Tensor") && GET(storage_type, torch, "UntypedStorage") &&
        GET(from_numpy, torch, "from_numpy") && GET(default_dtype, torch, "get_default_dtype") &&
        (rt.cpu = PyObject_CallMethod(torch, "device", "s", "cpu"));
    FOR_EACH_KIND(GET_DTYPE)
    Py_XDECREF(numpy);
    Py_XDECREF(nn);
    Py_XDECREF(torch);
    return loaded;
}

#define FUNCTION(name, flags) {#name, (PyCFunction)(void (*)(void))py_##name, flags, NULL}

static PyMethodDef functions[] = {
    FUNCTION(build, METH_FASTCALL | METH_KEYWORDS),
    FUNCTION(can_allocate, METH_O),
    FUNCTION(can_hold, METH_NOARGS),
    FUNCTION(checksum, METH_O),
    FUNCTION(columns, METH_O),
    FUNCTION(configure, METH_VARARGS | METH_KEYWORDS),
    FUNCTION(copy_pixels, METH_FASTCALL),
    FUNCTION(describe_region, METH_O),
    FUNCTION(has_room, METH_VARARGS),
    FUNCTION(index_rows, METH_FASTCALL),
    FUNCTION(install_hook, METH_VARARGS),
    FUNCTION(join_rows, METH_FASTCALL | METH_KEYWORDS),
    FUNCTION(map_leaves, METH_FASTCALL),
    FUNCTION(next_copied, METH_NOARGS),
    FUNCTION(own_mapping, METH_VARARGS),
    FUNCTION(pad_rows, METH_FASTCALL),
    FUNCTION(permutation, METH_FASTCALL),
    FUNCTION(physical_memory, METH_NOARGS),
    FUNCTION(plan, METH_O),
    FUNCTION(prepare_hook, METH_VARARGS),
    FUNCTION(referents, METH_VARARGS),
    FUNCTION(has_referents, METH_VARARGS),
    FUNCTION(row_numbers, METH_FASTCALL),
    FUNCTION(run_loop, METH_VARARGS),
    FUNCTION(shift_rows, METH_FASTCALL),
    FUNCTION(take, METH_FASTCALL),
    FUNCTION(take_lease, METH_VARARGS),
    FUNCTION(take_memory, METH_O),
    FUNCTION(thread_time, METH_O),
    FUNCTION(to_numpy, METH_FASTCALL),
    FUNCTION(to_torch, METH_FASTCALL),
    FUNCTION(try_lock, METH_O),
    FUNCTION(unlock, METH_O),
    FUNCTION(view_op_inputs, METH_O),
    FUNCTION(view_storage, METH_VARARGS),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "torchferry._native.core",
    .m_doc = "The C core of torchferry.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit_core(void)
{
    if (_import_array() < 0 || !load_names() || !load_libraries()) return NULL;
    PyObject *module = PyModule_Create(&definition);
    PyObject *dtypes = module ? PyTuple_New(KIND_COUNT) : NULL;
    for (int kind = 0; dtypes && kind < KIND_COUNT; kind++) {
        PyTuple_SET_ITEM(dtypes, kind, Py_NewRef(rt.dtypes[kind]));
    }
    if (dtypes == NULL || PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0) Py_CLEAR(module);
    Py_XDECREF(dtypes);
    return module;
}
