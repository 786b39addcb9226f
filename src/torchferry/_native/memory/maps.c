/* Finds the arrays that may lie in a memory map, which can be closed or its file truncated.
 * _memory/sources.py checks those. */
#include "../native.h"

/* The last array in the chain of bases. Its memory contains that of `array`. */
static PyArrayObject *outermost(PyArrayObject *array)
{
    while (PyArray_BASE(array) && PyArray_Check(PyArray_BASE(array))) {
        array = (PyArrayObject *)PyArray_BASE(array);
    }
    return array;
}

bool may_be_mapped(PyArrayObject *array)
{
    PyObject *base = PyArray_BASE(outermost(array));
    return base && !PyBytes_CheckExact(base) && !PyByteArray_CheckExact(base) &&
           !is_plain_tensor(base) && !is_hold(base);
}

/* Declines an array unless all of the outermost array under it can be read. The check takes a
 * system call, so it runs once for all the rows of one map. */
Status check_map(CheckedMaps *maps, PyArrayObject *array)
{
    PyArrayObject *whole = outermost(array);
    if ((PyObject *)whole == maps->last || !may_be_mapped(whole)) return DONE;
    Py_INCREF(whole);
    if (maps->all == NULL) maps->all = PyDict_New();
    PyObject *address = maps->all ? PyLong_FromVoidPtr(whole) : NULL;
    int known = address ? PyDict_Contains(maps->all, address) : -1;
    if (known == 0) {
        PyObject *none = PyObject_CallOneArg(rt.check_source, (PyObject *)whole);
        known = none && PyDict_SetItem(maps->all, address, (PyObject *)whole) == 0 ? 1 : -1;
        Py_XDECREF(none);
    }
    if (known > 0) maps->last = (PyObject *)whole;
    Py_XDECREF(address);
    Py_DECREF(whole);
    if (known > 0) return DONE;
    if (!PyErr_ExceptionMatches(rt.refusal_type)) return FAILED;
    PyErr_Clear();
    return DECLINED;
}
