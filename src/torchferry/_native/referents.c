/* What some objects refer to, and whether they still do. No Python code runs meanwhile. */
#include "native.h"

/* Visits the referents of each holder and then the holder, which marks where they end. */
static int visit_referents(PyObject *holders, visitproc visit, void *state)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(holders); i++) {
        PyObject *holder = PyTuple_GET_ITEM(holders, i), *key, *value;
        Py_ssize_t position = 0;
        /* The collector's own walk leaves out keys that are strings. */
        while (PyDict_Check(holder) && PyDict_Next(holder, &position, &key, &value)) {
            if (visit(key, state) || visit(value, state)) return 1;
        }
        traverseproc traverse = Py_TYPE(holder)->tp_traverse;
        bool has_more = !PyDict_CheckExact(holder) && PyObject_IS_GC(holder) && traverse != NULL;
        if ((has_more && traverse(holder, visit, state)) || visit(holder, state)) return 1;
    }
    return 0;
}

static int append(PyObject *referent, void *list) { return PyList_Append(list, referent) < 0; }

PyObject *py_referents(PyObject *module, PyObject *args)
{
    PyObject *holders;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &holders)) return NULL;
    PyObject *found = PyList_New(0);
    if (found != NULL && visit_referents(holders, append, found)) Py_CLEAR(found);
    return found;
}

typedef struct {
    PyObject *expected;
    Py_ssize_t position;
} Comparison;

static int differs(PyObject *referent, void *state)
{
    Comparison *c = state;
    return c->position == PyList_GET_SIZE(c->expected) ||
           PyList_GET_ITEM(c->expected, c->position++) != referent;
}

PyObject *py_has_referents(PyObject *module, PyObject *args)
{
    PyObject *holders;
    Comparison c = {NULL, 0};
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &holders, &PyList_Type, &c.expected)) {
        return NULL;
    }
    bool matches = !visit_referents(holders, differs, &c);
    return PyBool_FromLong(matches && c.position == PyList_GET_SIZE(c.expected));
}
