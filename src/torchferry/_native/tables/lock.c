/* A lock in one word of shared memory. One from multiprocessing suits a single start method. */
#include "../native.h"

#ifdef _MSC_VER
#include <intrin.h>
#define EXCHANGE(word, value) _InterlockedExchange64(word, value)
#else
#define EXCHANGE(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#endif

static int64_t *word_of(PyObject *x)
{
    PyArrayObject *array = (PyArrayObject *)x;
    if (PyArray_Check(x) && kind_of_array(array) == K_I64 && PyArray_ISCARRAY(array) &&
        PyArray_SIZE(array) > 0) {
        return PyArray_DATA(array);
    }
    PyErr_SetString(PyExc_TypeError, "a lock is a writable array of int64");
    return NULL;
}

PyObject *py_try_lock(PyObject *module, PyObject *array)
{
    int64_t *word = word_of(array);
    return word ? PyBool_FromLong(EXCHANGE(word, 1) == 0) : NULL;
}

PyObject *py_unlock(PyObject *module, PyObject *array)
{
    int64_t *word = word_of(array);
    if (word) EXCHANGE(word, 0);
    return word ? Py_NewRef(Py_None) : NULL;
}
