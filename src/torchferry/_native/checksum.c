/* A checksum of an array's memory, which takes about as long as reading that memory. */
#include "native.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define HAS_SSE2
#endif

#define BLOCK_WORDS 256
#define GOLDEN UINT64_C(0x9E3779B97F4A7C15)
/* Below this, giving up the GIL and waiting for it again costs more than the sum. */
#define BULK_BYTES (1 << 20)

/* The finaliser of SplitMix64: one to one, and each bit of `x` reaches every bit. */
static uint64_t mixed(uint64_t x)
{
    x = (x ^ (x >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94D049BB133111EB);
    return x ^ (x >> 31);
}

/* In a plain sum, moves and changes of sign would cancel. So each place has a key of its own. */
static uint64_t sum_of_words(const char *data, size_t count, const uint64_t *keys)
{
    uint64_t sum = 0;
    size_t i = 0;
#ifdef HAS_SSE2
    /* The same sum. Compilers multiply all 64 bits here, which takes twice as long. */
    __m128i sums = _mm_setzero_si128();
    for (; i + 8 <= count; i += 8) {
        /* The processor's own prefetch stops at the end of a page. No address can fault. */
        _mm_prefetch((const char *)((uintptr_t)data + 8 * i + 4096), _MM_HINT_T1);
        for (size_t k = i; k < i + 8; k += 2) {
            __m128i words = _mm_xor_si128(_mm_loadu_si128((const __m128i *)(data + 8 * k)),
                                          _mm_loadu_si128((const __m128i *)(keys + k)));
            __m128i products = _mm_mul_epu32(words, _mm_srli_epi64(words, 32));
            sums = _mm_add_epi64(sums, _mm_add_epi64(words, products));
        }
    }
    uint64_t halves[2];
    _mm_storeu_si128((__m128i *)halves, sums);
    sum = halves[0] + halves[1];
#endif
    for (; i < count; i++) {
        uint64_t word;
        memcpy(&word, data + 8 * i, 8);
        word ^= keys[i];
        sum += word + (uint64_t)(uint32_t)word * (uint32_t)(word >> 32);
    }
    return sum;
}

static uint64_t checksum(const char *data, size_t size)
{
    uint64_t keys[BLOCK_WORDS], total = size, rest = 0;
    size_t words = size / 8;
    for (size_t i = 0; i < BLOCK_WORDS && i < words; i++) keys[i] = mixed(mixed(i) + GOLDEN);
    for (size_t start = 0; start < words; start += BLOCK_WORDS) {
        size_t count = words - start < BLOCK_WORDS ? words - start : BLOCK_WORDS;
        total = mixed(total + GOLDEN) + sum_of_words(data + 8 * start, count, keys);
    }
    if (size % 8) memcpy(&rest, data + 8 * words, size % 8);
    return mixed(total) ^ rest;
}

PyObject *py_checksum(PyObject *module, PyObject *given)
{
    PyArrayObject *array = (PyArrayObject *)given;
    if (!PyArray_Check(given) || !PyArray_IS_C_CONTIGUOUS(array)) {
        PyErr_SetString(PyExc_TypeError, "checksum takes a C-contiguous array");
        return NULL;
    }
    const char *data = PyArray_DATA(array);
    size_t size = (size_t)PyArray_NBYTES(array);
    PyThreadState *thread = size >= BULK_BYTES ? PyEval_SaveThread() : NULL;
    uint64_t total = checksum(data, size);
    if (thread != NULL) PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(total);
}
