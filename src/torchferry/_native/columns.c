/* columns(): turns a list of dicts with the same keys into a dict of lists. */
#include "native.h"

/* With str keys only, no lookup runs Python code, so the borrowed references stay good. */
static bool scatter(PyObject *sample, Py_ssize_t row, PyObject *keys, PyObject *lists,
                    PyObject *by_key)
{
    Py_ssize_t count = PyList_GET_SIZE(keys), position = 0;
    if (!PyDict_CheckExact(sample) || PyDict_GET_SIZE(sample) != count) return false;
    PyObject *key, *value;
    for (Py_ssize_t k = 0; k < count && PyDict_Next(sample, &position, &key, &value); k++) {
        PyObject *list = PyTuple_GET_ITEM(lists, k);
        if (key != PyList_GET_ITEM(keys, k))
            list = PyUnicode_CheckExact(key) ? PyDict_GetItem(by_key, key) : NULL;
        if (list == NULL) return false;
        PyList_SET_ITEM(list, row, Py_NewRef(value));
    }
    return true;
}

static bool all_str(PyObject *keys)
{
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(keys); k++) {
        if (!PyUnicode_CheckExact(PyList_GET_ITEM(keys, k))) return false;
    }
    return true;
}

PyObject *py_columns(PyObject *module, PyObject *samples)
{
    Py_ssize_t rows = is_row(samples) ? Py_SIZE(samples) : 0;
    if (rows == 0 || !PyDict_CheckExact(PySequence_Fast_ITEMS(samples)[0])) Py_RETURN_NONE;

    /* Allocating can start the garbage collector, and so any Python code. All of it comes
     * first, and `samples` is looked at afresh afterwards. */
    PyObject *first = Py_NewRef(PySequence_Fast_ITEMS(samples)[0]);
    PyObject *keys = PyDict_Keys(first), *lists = NULL, *result = NULL;
    Py_DECREF(first);
    if (keys == NULL || (lists = PyTuple_New(PyList_GET_SIZE(keys))) == NULL) goto done;
    if ((result = PyDict_New()) == NULL) goto done;
    bool alike = all_str(keys);
    for (Py_ssize_t k = 0; alike && k < PyList_GET_SIZE(keys); k++) {
        PyObject *list = PyList_New(rows);
        PyTuple_SET_ITEM(lists, k, list);
        if (list == NULL || PyDict_SetItem(result, PyList_GET_ITEM(keys, k), list) < 0) {
            Py_CLEAR(result);
            goto done;
        }
    }
    alike = alike && Py_SIZE(samples) == rows;
    for (Py_ssize_t row = 0; alike && row < rows; row++) {
        alike = scatter(PySequence_Fast_ITEMS(samples)[row], row, keys, lists, result);
    }
    if (!alike) Py_SETREF(result, Py_NewRef(Py_None));
done:
    Py_XDECREF(keys);
    Py_XDECREF(lists);
    return result;
}
