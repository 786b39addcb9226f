/* One number: reading it from memory or from an object, and storing it as any kind.
 *
 * Callers pass constant kinds, so each inlined switch folds to one conversion.
 */
#ifndef TORCHFERRY_NUMBER_H
#define TORCHFERRY_NUMBER_H

#include "native.h"

#include <math.h>

typedef struct {
    enum { SIGNED, UNSIGNED, REAL, COMPLEX } form;
    int64_t i;
    uint64_t u;
    double re, im;
} Number;

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Both 16-bit formats are rounded from float32, to nearest even, as torch rounds them. */
static inline uint16_t to_bfloat16(float value)
{
    uint32_t bits = float_bits(value);
    return isnan(value) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

static inline uint16_t to_half(float value)
{
    float size = fabsf(value);
    uint32_t bits = float_bits(size), half;
    if (isnan(value)) {
        half = 0x7E00;
    } else if (size >= 65520.0f) {
        half = 0x7C00;
    } else if (size < 0x1p-14f) {
        /* Floats near 0.5 are spaced like subnormal halves, so the sum does the rounding. */
        half = float_bits(size + 0.5f) - float_bits(0.5f);
    } else {
        half = (bits - (112u << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
    }
    return (uint16_t)(half | ((float_bits(value) >> 16) & 0x8000));
}

static inline double from_half(uint16_t half)
{
    int exponent = (half >> 10) & 0x1F, fraction = half & 0x3FF;
    double size = exponent == 0x1F ? (fraction ? NAN : INFINITY)
                  : exponent == 0  ? fraction * 0x1p-24
                                   : (fraction + 1024) * 0x1p-25 * (1 << exponent);
    return half & 0x8000 ? -size : size;
}

/* `from` may be unaligned. */
static inline Py_ALWAYS_INLINE Number load(Kind kind, const char *from)
{
#define LOAD(type, ...)                                                                            \
    {                                                                                              \
        type v[2];                                                                                 \
        memcpy(v, from, kind_size(kind));                                                          \
        return (Number){__VA_ARGS__};                                                              \
    }
    switch (kind) {
    case K_BOOL: LOAD(uint8_t, SIGNED, .i = v[0] != 0)
    case K_U8: LOAD(uint8_t, SIGNED, .i = v[0])
    case K_U16: LOAD(uint16_t, SIGNED, .i = v[0])
    case K_U32: LOAD(uint32_t, SIGNED, .i = v[0])
    case K_U64: LOAD(uint64_t, UNSIGNED, .u = v[0])
    case K_I8: LOAD(int8_t, SIGNED, .i = v[0])
    case K_I16: LOAD(int16_t, SIGNED, .i = v[0])
    case K_I32: LOAD(int32_t, SIGNED, .i = v[0])
    case K_I64: LOAD(int64_t, SIGNED, .i = v[0])
    case K_F16: LOAD(uint16_t, REAL, .re = from_half(v[0]))
    case K_BF16: LOAD(uint16_t, REAL, .re = bits_float((uint32_t)v[0] << 16))
    case K_F32: LOAD(float, REAL, .re = v[0])
    case K_F64: LOAD(double, REAL, .re = v[0])
    case K_C64: LOAD(float, COMPLEX, .re = v[0], .im = v[1])
    case K_C128: LOAD(double, COMPLEX, .re = v[0], .im = v[1])
    default: return (Number){REAL, .re = NAN};
    }
}

static inline Py_ALWAYS_INLINE double real_part(Number n)
{
    return n.form == SIGNED ? (double)n.i : n.form == UNSIGNED ? (double)n.u : n.re;
}

/* Rounds an integer once, as a cast of an array does. Through double it would round twice. */
static inline Py_ALWAYS_INLINE float real_float(Number n)
{
    return n.form == SIGNED ? (float)n.i : n.form == UNSIGNED ? (float)n.u : (float)n.re;
}

/* Whether `n`, truncated, lies in [low, high]. */
static inline Py_ALWAYS_INLINE bool in_range(Number n, int64_t low, uint64_t high)
{
    if (n.form == SIGNED) return n.i >= low && (n.i < 0 || (uint64_t)n.i <= high);
    if (n.form == UNSIGNED) return n.u <= high;
    /* As doubles, INT64_MIN - 1 rounds to INT64_MIN, and high + 1 is a power of two. */
    return (n.re > (double)low - 1 || n.re == (double)low) && n.re < 2.0 * (double)(high / 2 + 1);
}

/* Returns false, and stores nothing, if `kind` has no value for `n`. */
static inline Py_ALWAYS_INLINE bool store(Kind kind, char *to, Number n)
{
#define STORE(type, ...)                                                                           \
    {                                                                                              \
        type v[] = {__VA_ARGS__};                                                                  \
        memcpy(to, v, sizeof v);                                                                   \
        return true;                                                                               \
    }
#define STORE_INTEGER(type, low, high)                                                             \
    if (!in_range(n, low, high)) return false;                                                     \
    STORE(type, n.form == SIGNED ? (type)n.i : n.form == UNSIGNED ? (type)n.u : (type)n.re)

    if (n.form == COMPLEX && kind != K_C64 && kind != K_C128 && kind != K_BOOL) return false;
    switch (kind) {
    case K_BOOL: STORE(uint8_t, real_part(n) != 0 || n.im != 0)
    case K_U8: STORE_INTEGER(uint8_t, 0, UINT8_MAX)
    case K_U16: STORE_INTEGER(uint16_t, 0, UINT16_MAX)
    case K_U32: STORE_INTEGER(uint32_t, 0, UINT32_MAX)
    case K_U64: STORE_INTEGER(uint64_t, 0, UINT64_MAX)
    case K_I8: STORE_INTEGER(int8_t, INT8_MIN, INT8_MAX)
    case K_I16: STORE_INTEGER(int16_t, INT16_MIN, INT16_MAX)
    case K_I32: STORE_INTEGER(int32_t, INT32_MIN, INT32_MAX)
    case K_I64: STORE_INTEGER(int64_t, INT64_MIN, INT64_MAX)
#ifdef __aarch64__ /* torch rounds a double to float16 in one step there */
    case K_F16: STORE(__fp16, (__fp16)real_part(n))
#else
    case K_F16: STORE(uint16_t, to_half(real_float(n)))
#endif
    case K_BF16: STORE(uint16_t, to_bfloat16(real_float(n)))
    case K_F32: STORE(float, real_float(n))
    case K_F64: STORE(double, real_part(n))
    case K_C64: STORE(float, real_float(n), (float)n.im)
    case K_C128: STORE(double, real_part(n), n.im)
    default: return false;
    }
}

/* Reads an int of one digit, which nearly all are, without a call. */
static inline Py_ALWAYS_INLINE bool read_small_int(PyObject *x, int64_t *value)
{
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact((PyLongObject *)x)) return false;
    *value = PyUnstable_Long_CompactValue((PyLongObject *)x);
#else
    Py_ssize_t sign = Py_SIZE(x);
    if ((size_t)(sign + 1) > 2) return false;
    *value = sign * (int64_t)((PyLongObject *)x)->ob_digit[0];
#endif
    return true;
}

/* The value of a NumPy scalar, which every type of the core keeps in the same place. */
static inline const char *scalar_data(PyObject *x)
{
    return (const char *)&PyArrayScalar_VAL(x, Double);
}

/* kinds.c: the kind that `x` stands for and its value, or K_NONE if it is no plain number. */
Kind read_number(const Job *job, PyObject *x, Number *n);

#endif
