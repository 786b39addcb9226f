/* permutation(): the shuffle of an epoch. Stored states rely on its order, so it must not change.
 * NumPy promises that only of its old generator, which takes five times as long. */
#include "../native.h"

/* SplitMix64. */
static inline uint64_t next_bits(uint64_t *state)
{
    uint64_t bits = *state += 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

/* The upper half of the product of `a` and `b`. */
static inline uint64_t upper_product(uint64_t a, uint64_t b)
{
    uint64_t a0 = (uint32_t)a, a1 = a >> 32, b0 = (uint32_t)b, b1 = b >> 32;
    uint64_t middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (uint32_t)middle) >> 32);
}

FASTCALL(py_permutation)
{
    if (!check_call(nargs, 2)) return NULL;
    npy_intp count = PyLong_AsSsize_t(args[0]);
    uint64_t state = PyErr_Occurred() ? 0 : PyLong_AsUnsignedLongLong(args[1]);
    PyObject *result = PyErr_Occurred() ? NULL : PyArray_SimpleNew(1, &count, NPY_INT64);
    if (result == NULL) return NULL;
    int64_t *order = PyArray_DATA((PyArrayObject *)result);
    Py_BEGIN_ALLOW_THREADS
    for (npy_intp i = 0; i < count; i++) {
        uint64_t place = upper_product(next_bits(&state), (uint64_t)i + 1);
        order[i] = i;
        order[i] = order[place];
        order[place] = i;
    }
    Py_END_ALLOW_THREADS
    return result;
}
