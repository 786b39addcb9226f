/* The loop of a compiled Scan: copy rows in, make a fixed list of calls, copy rows out. */
#include "native.h"

/* Copies between a cell and, on each step, the next row of a ring. */
typedef struct {
    char *cell, *rows;
    Py_ssize_t size, count, position;
} Tap;

static bool is_contiguous(PyArrayObject *array, bool written)
{
    return PyArray_IS_C_CONTIGUOUS(array) && !PyDataType_REFCHK(PyArray_DESCR(array)) &&
           (!written || PyArray_ISWRITEABLE(array));
}

/* The pointers stay valid through the loop: `items` is a tuple of tuples, which own the arrays. */
static bool read_taps(PyObject *items, bool to_cell, Tap *taps)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); i++) {
        PyArrayObject *cell, *rows;
        Py_ssize_t first;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(items, i), "O!O!n", &PyArray_Type, &cell,
                              &PyArray_Type, &rows, &first)) {
            return false;
        }
        Py_ssize_t count = PyArray_NDIM(rows) ? PyArray_DIM(rows, 0) : 0;
        Py_ssize_t size = PyArray_NBYTES(cell);
        if (count == 0 || first < 0 || PyArray_NBYTES(rows) / count != size ||
            !PyArray_EquivArrTypes(cell, rows) || !is_contiguous(cell, to_cell) ||
            !is_contiguous(rows, !to_cell)) {
            PyErr_SetString(PyExc_ValueError, "run_loop: a cell does not match its rows");
            return false;
        }
        taps[i] = (Tap){PyArray_BYTES(cell), PyArray_BYTES(rows), size, count, first % count};
    }
    return true;
}

static char *next_row(Tap *tap)
{
    char *row = tap->rows + tap->position * tap->size;
    if (++tap->position == tap->count) tap->position = 0;
    return row;
}

/* A converter for PyArg_ParseTuple, from None or an array of one bool. */
static int read_flag(PyObject *object, void *flag)
{
    PyArrayObject *array = (PyArrayObject *)object;
    bool is_flag =
        PyArray_Check(object) && PyArray_TYPE(array) == NPY_BOOL && PyArray_SIZE(array) == 1;
    if (!is_flag && object != Py_None) {
        PyErr_SetString(PyExc_TypeError, "run_loop: a flag must be None or an array of one bool");
    }
    *(char **)flag = is_flag ? PyArray_BYTES(array) : NULL;
    return is_flag || object == Py_None;
}

static bool check_calls(PyObject *calls)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(calls); i++) {
        PyObject *function, *arguments;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(calls, i), "OO!", &function, &PyTuple_Type,
                              &arguments)) {
            return false;
        }
    }
    return true;
}

static bool make_calls(PyObject *calls)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(calls); i++) {
        PyObject *call = PyTuple_GET_ITEM(calls, i);
        PyObject *result =
            PyObject_Call(PyTuple_GET_ITEM(call, 0), PyTuple_GET_ITEM(call, 1), NULL);
        if (result == NULL) return false;
        Py_DECREF(result);
    }
    return true;
}

PyObject *py_run_loop(PyObject *module, PyObject *args)
{
    PyObject *calls, *loads, *stores;
    Py_ssize_t steps, taken = 0;
    char *valid, *stop;
    if (!PyArg_ParseTuple(args, "nO!O!O!O&O&", &steps, &PyTuple_Type, &calls, &PyTuple_Type, &loads,
                          &PyTuple_Type, &stores, read_flag, &valid, read_flag, &stop)) {
        return NULL;
    }
    Py_ssize_t load_count = PyTuple_GET_SIZE(loads), count = load_count + PyTuple_GET_SIZE(stores);
    Tap *taps = PyMem_New(Tap, count);
    if (taps == NULL) return PyErr_NoMemory();

    bool ok = check_calls(calls) && read_taps(loads, true, taps) &&
              read_taps(stores, false, taps + load_count);
    bool passed = true, stopped = false;
    while (ok && passed && !stopped && taken < steps) {
        for (Tap *tap = taps; tap < taps + load_count; tap++) {
            memmove(tap->cell, next_row(tap), tap->size);
        }
        ok = make_calls(calls) && (++taken % 64 || PyErr_CheckSignals() == 0);
        for (Tap *tap = taps + load_count; tap < taps + count; tap++) {
            memmove(next_row(tap), tap->cell, tap->size);
        }
        passed = valid == NULL || *valid;
        stopped = stop != NULL && *stop;
    }
    PyMem_Free(taps);
    return !ok ? NULL : passed ? PyLong_FromSsize_t(taken) : Py_NewRef(Py_None);
}
