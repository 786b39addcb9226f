/* columns(): turns a list of dicts into a dict of lists, and a list of rows into a list of tuples.
 */
#include "../native.h"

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

/* In both functions below, allocating can start the garbage collector, and so any Python code.
 * All of it comes first, and `samples` is read again afterwards. */
static PyObject *columns_of_dicts(PyObject *samples, Py_ssize_t rows)
{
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

static bool are_rows_alike(PyObject *samples, Py_ssize_t rows, Py_ssize_t width)
{
    PyObject **items = PySequence_Fast_ITEMS(samples);
    bool alike = Py_SIZE(samples) == rows && is_row(items[0]);
    for (Py_ssize_t row = 0; alike && row < rows; row++) {
        alike = Py_TYPE(items[row]) == Py_TYPE(items[0]) && Py_SIZE(items[row]) == width;
    }
    return alike;
}

static PyObject *columns_of_rows(PyObject *samples, Py_ssize_t rows)
{
    Py_ssize_t width = Py_SIZE(PySequence_Fast_ITEMS(samples)[0]);
    if (!are_rows_alike(samples, rows, width)) Py_RETURN_NONE;
    PyObject *result = PyList_New(width);
    for (Py_ssize_t k = 0; result && k < width; k++) {
        PyObject *column = PyTuple_New(rows);
        PyList_SET_ITEM(result, k, column);
        if (column == NULL) Py_CLEAR(result);
    }
    if (result && !are_rows_alike(samples, rows, width)) Py_SETREF(result, Py_NewRef(Py_None));
    for (Py_ssize_t row = 0; result && result != Py_None && row < rows; row++) {
        PyObject **items = PySequence_Fast_ITEMS(PySequence_Fast_ITEMS(samples)[row]);
        for (Py_ssize_t k = 0; k < width; k++) {
            PyTuple_SET_ITEM(PyList_GET_ITEM(result, k), row, Py_NewRef(items[k]));
        }
    }
    return result;
}

PyObject *py_columns(PyObject *module, PyObject *samples)
{
    Py_ssize_t rows = is_row(samples) ? Py_SIZE(samples) : 0;
    PyObject *first = rows > 0 ? PySequence_Fast_ITEMS(samples)[0] : Py_None;
    if (PyDict_CheckExact(first)) return columns_of_dicts(samples, rows);
    return is_row(first) ? columns_of_rows(samples, rows) : Py_NewRef(Py_None);
}
