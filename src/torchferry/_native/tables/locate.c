/* locate(): finds rows of a column in its chunks, in the form that gather() takes. */
#include "../native.h"

static bool is_int64_vector(PyObject *x)
{
    PyArrayObject *array = (PyArrayObject *)x;
    return PyArray_Check(x) && kind_of_array(array) == K_I64 && PyArray_NDIM(array) == 1 &&
           PyArray_ISCARRAY_RO(array);
}

static int64_t *numbers(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }

static npy_intp length(PyObject *array) { return PyArray_DIM((PyArrayObject *)array, 0); }

/* The last of `count` chunks that starts at or before `row`. Rows come in random order, so the
 * search has no branch to mispredict. */
static int64_t find_chunk(const int64_t *first_rows, npy_intp count, int64_t row)
{
    npy_intp low = 0;
    for (; count > 1; count -= count / 2) {
        low += first_rows[low + count / 2] <= row ? count / 2 : 0;
    }
    return low;
}

FASTCALL(py_locate)
{
    if (!check_call(nargs, 3)) return NULL;
    PyObject *rows = args[0], *first_rows = args[1], *offsets = args[2];
    bool is_ragged = offsets != Py_None;
    if (!is_int64_vector(rows) || !is_int64_vector(first_rows) || length(first_rows) < 2 ||
        (is_ragged && !is_int64_vector(offsets))) {
        return PyErr_Format(PyExc_TypeError, "locate: expected contiguous vectors of int64");
    }
    npy_intp count = length(rows), chunks = length(first_rows) - 1;
    PyObject *which = PyArray_SimpleNew(1, &count, NPY_INT64);
    PyObject *starts = PyArray_SimpleNew(1, &count, NPY_INT64);
    PyObject *lengths = is_ragged ? PyArray_SimpleNew(1, &count, NPY_INT64) : Py_NewRef(Py_None);
    PyObject *result = NULL;
    if (which == NULL || starts == NULL || lengths == NULL) goto done;

    const int64_t *firsts = numbers(first_rows), *edges = is_ragged ? numbers(offsets) : NULL;
    int64_t limit = is_ragged ? length(offsets) - 1 : firsts[chunks], longest = 0;
    for (npy_intp i = 0; i < count; i++) {
        int64_t row = numbers(rows)[i], chunk = find_chunk(firsts, chunks, row);
        int64_t first = firsts[chunk];
        if (first < 0 || row < first || row >= limit) {
            PyErr_SetString(PyExc_IndexError, "locate: a row lies outside the column");
            goto done;
        }
        numbers(which)[i] = chunk;
        numbers(starts)[i] =
            is_ragged ? (int64_t)((uint64_t)edges[row] - edges[first]) : row - first;
        if (is_ragged) {
            numbers(starts)[i] = (int64_t)((uint64_t)edges[row] - edges[first]);
            numbers(lengths)[i] = (int64_t)((uint64_t)edges[row + 1] - edges[row]);
            longest = Py_MAX(longest, numbers(lengths)[i]);
        }
    }
    result = Py_BuildValue("OOOL", which, starts, lengths, (long long)longest);
done:
    Py_XDECREF(which);
    Py_XDECREF(starts);
    Py_XDECREF(lengths);
    return result;
}
