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

static PyObject *py_configure(PyObject *module, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {
        "probes", "forward_level", "open_node",    "refusal",   "refuse_nesting",
        "shared", "shared_view",   "numpy_dtypes", "promotion", NULL};
    Runtime next = rt;
    const char *promotion;
    Py_ssize_t size;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O!OOOOO!OOy#", names, &PyTuple_Type, &next.probes, &next.forward_level,
            &next.open_node, &next.refusal_type, &next.refuse_nesting, &PyList_Type, &next.shared,
            &next.shared_view, &next.numpy_dtypes, &promotion, &size)) {
        return NULL;
    }
    if (size != sizeof rt.promotion) return PyErr_Format(PyExc_ValueError, "bad promotion table");
    memcpy(next.promotion, promotion, size);
    /* Never released, since another thread may be in the middle of a call that uses them. */
    PyObject *kept[] = {next.probes,       next.forward_level,  next.open_node,
                        next.refusal_type, next.refuse_nesting, next.shared,
                        next.shared_view,  next.numpy_dtypes};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(kept); i++) Py_INCREF(kept[i]);
    rt = next;
    configured = true;
    Py_RETURN_NONE;
}

static bool load_names(void)
{
#define INTERN(name) (rt.s_##name = PyUnicode_InternFromString(#name))
    return INTERN(data_ptr) && INTERN(dtype) && INTERN(inside) && INTERN(is_cpu) &&
           INTERN(requires_grad) && INTERN(storage_offset) && INTERN(view) && INTERN(nbytes) &&
           INTERN(untyped_storage) &&
           (rt.empty_keywords =
                Py_BuildValue("ON", rt.s_dtype, PyUnicode_InternFromString("device"))) &&
           (rt.force_keyword = Py_BuildValue("(N)", PyUnicode_InternFromString("force")));
}

static bool load_libraries(void)
{
#define GET(field, owner, name) (rt.field = PyObject_GetAttrString(owner, name))
#define GET_DTYPE(kind, name, size) loaded = loaded && GET(dtypes[kind], torch, name);
    PyObject *torch = PyImport_ImportModule("torch");
    PyObject *nn = torch ? PyImport_ImportModule("torch.nn") : NULL;
    PyObject *numpy = nn ? PyImport_ImportModule("numpy") : NULL;
    bool loaded = numpy && GET(memmap_type, numpy, "memmap") &&
                  GET(parameter_type, nn, "Parameter") && GET(tensor_type, torch, "Tensor") &&
                  GET(numpy_method, rt.tensor_type, "numpy") && GET(empty, torch, "empty") &&
                  GET(from_numpy, torch, "from_numpy") &&
                  GET(default_dtype, torch, "get_default_dtype") &&
                  (rt.cpu = PyObject_CallMethod(torch, "device", "s", "cpu"));
    FOR_EACH_KIND(GET_DTYPE)
    Py_XDECREF(numpy);
    Py_XDECREF(nn);
    Py_XDECREF(torch);
    return loaded;
}

#define FUNCTION(name, flags) {#name, (PyCFunction)(void (*)(void))py_##name, flags, NULL}

static PyMethodDef functions[] = {
    FUNCTION(build, METH_FASTCALL),
    FUNCTION(can_allocate, METH_O),
    FUNCTION(columns, METH_O),
    FUNCTION(configure, METH_VARARGS | METH_KEYWORDS),
    FUNCTION(map_leaves, METH_FASTCALL),
    FUNCTION(run_loop, METH_VARARGS),
    FUNCTION(to_numpy, METH_FASTCALL),
    FUNCTION(to_torch, METH_FASTCALL),
    FUNCTION(untracked_views, METH_O),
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
