/* copy_pixels(): reads the pixels that Pillow exports through the Arrow C interface. */
#include "../native.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <tmmintrin.h>
#define HAS_BYTE_SHUFFLE
#endif

/* The leading fields of the ArrowArray of the Arrow C data interface. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children, *dictionary;
    void (*release)(struct ArrowArray *);
} ArrowArray;

#ifdef HAS_BYTE_SHUFFLE
/* Four pixels at a time. A store is 4 bytes too long, so the last pixels are left out. */
__attribute__((target("ssse3"))) static Py_ssize_t shuffle(char *to, const char *from,
                                                           Py_ssize_t count)
{
    const __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    Py_ssize_t i = 0;
    for (; i + 6 <= count; i += 4) {
        __m128i pixels = _mm_loadu_si128((const __m128i *)(const void *)(from + 4 * i));
        _mm_storeu_si128((__m128i *)(void *)(to + 3 * i), _mm_shuffle_epi8(pixels, order));
    }
    return i;
}
#endif

/* Pillow keeps a pixel of three bands in four bytes. */
static void drop_fourth_byte(char *to, const char *from, Py_ssize_t count)
{
    Py_ssize_t i = 0;
#ifdef HAS_BYTE_SHUFFLE
    if (__builtin_cpu_supports("ssse3")) i = shuffle(to, from, count);
#endif
    for (; i < count; i++) {
        for (int band = 0; band < 3; band++) to[3 * i + band] = from[4 * i + band];
    }
}

/* The values of an export with `count` of them and no nulls, or NULL if it is anything else. */
static const char *values_of(const ArrowArray *array, Py_ssize_t count)
{
    bool is_plain = array->length == count && array->offset == 0 && array->null_count == 0;
    return is_plain && array->n_buffers == 2 && array->n_children == 0 ? array->buffers[1] : NULL;
}

FASTCALL(py_copy_pixels)
{
    const ArrowArray *image =
        check_call(nargs, 2) ? PyCapsule_GetPointer(args[0], "arrow_array") : NULL;
    if (image == NULL) return NULL;
    PyArrayObject *out = (PyArrayObject *)args[1];
    if (!PyArray_Check(out) || !PyArray_ISCARRAY(out) || PyArray_NDIM(out) < 2 ||
        kind_of_array(out) == K_NONE || image->release == NULL) {
        return PyErr_Format(PyExc_TypeError, "expected an export and a writable array of pixels");
    }
    Py_ssize_t count = PyArray_DIM(out, 0) * PyArray_DIM(out, 1), bytes = PyArray_NBYTES(out);
    const char *from = NULL;
    if (PyArray_NDIM(out) == 2) {
        from = values_of(image, count);
    } else if (image->n_children == 1 && image->offset == 0 &&
               (bytes == 3 * count || bytes == 4 * count)) {
        from = values_of(image->children[0], 4 * count);
    }
    if (from && bytes == 3 * count) {
        drop_fourth_byte(PyArray_BYTES(out), from, count);
    } else if (from) {
        memcpy(PyArray_BYTES(out), from, bytes);
    }
    return PyBool_FromLong(from != NULL);
}
