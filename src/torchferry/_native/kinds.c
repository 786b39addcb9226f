/* Which kind a dtype, an array or a scalar has, and what kinds promote to. */
#include "number.h"

Kind kind_of_dtype(PyObject *dtype)
{
    for (int kind = KIND_COUNT - 1; kind >= 0; kind--) {
        if (rt.dtypes[kind] == dtype) return (Kind)kind;
    }
    return K_NONE;
}

static Kind kind_of_type_number(int number)
{
    switch (number) {
    case NPY_BOOL: return K_BOOL;
    case NPY_UBYTE: return K_U8;
    case NPY_USHORT: return K_U16;
    case NPY_UINT: return K_U32;
    case NPY_ULONG: return sizeof(long) == 8 ? K_U64 : K_U32;
    case NPY_ULONGLONG: return K_U64;
    case NPY_BYTE: return K_I8;
    case NPY_SHORT: return K_I16;
    case NPY_INT: return K_I32;
    case NPY_LONG: return sizeof(long) == 8 ? K_I64 : K_I32;
    case NPY_LONGLONG: return K_I64;
    case NPY_HALF: return K_F16;
    case NPY_FLOAT: return K_F32;
    case NPY_DOUBLE: return K_F64;
    case NPY_CFLOAT: return K_C64;
    case NPY_CDOUBLE: return K_C128;
    default: return K_NONE;
    }
}

Kind kind_of_array(PyArrayObject *array)
{
    return PyArray_ISNOTSWAPPED(array) ? kind_of_type_number(PyArray_TYPE(array)) : K_NONE;
}

Kind kind_of_scalar_type(PyTypeObject *type)
{
#define MATCH(name, number)                                                                        \
    if (type == &Py##name##ArrType_Type) return kind_of_type_number(number);
    MATCH(Double, NPY_DOUBLE)
    MATCH(Long, NPY_LONG)
    MATCH(Float, NPY_FLOAT)
    MATCH(Int, NPY_INT)
    MATCH(Bool, NPY_BOOL)
    MATCH(UByte, NPY_UBYTE)
    MATCH(LongLong, NPY_LONGLONG)
    MATCH(Half, NPY_HALF)
    MATCH(Byte, NPY_BYTE)
    MATCH(Short, NPY_SHORT)
    MATCH(UShort, NPY_USHORT)
    MATCH(UInt, NPY_UINT)
    MATCH(ULong, NPY_ULONG)
    MATCH(ULongLong, NPY_ULONGLONG)
    MATCH(CFloat, NPY_CFLOAT)
    MATCH(CDouble, NPY_CDOUBLE)
    return K_NONE;
}

static Kind read_int(PyObject *x, Number *n)
{
    int overflow;
    *n = (Number){SIGNED, .i = PyLong_AsLongLongAndOverflow(x, &overflow)};
    if (overflow <= 0) return overflow ? K_NONE : K_I64;

    *n = (Number){UNSIGNED, .u = PyLong_AsUnsignedLongLong(x)};
    if (!PyErr_Occurred()) return K_I64;
    PyErr_Clear();
    return K_NONE;
}

Kind read_number(const Job *job, PyObject *x, Number *n)
{
    if (PyFloat_CheckExact(x)) {
        *n = (Number){REAL, .re = PyFloat_AS_DOUBLE(x)};
        return job->real_kind;
    }
    if (PyBool_Check(x)) {
        *n = (Number){SIGNED, .i = x == Py_True};
        return K_BOOL;
    }
    if (PyLong_CheckExact(x)) return read_int(x, n);
    if (PyComplex_CheckExact(x)) {
        Py_complex value = ((PyComplexObject *)x)->cval;
        *n = (Number){COMPLEX, .re = value.real, .im = value.imag};
        return job->real_kind == K_F64 ? K_C128 : K_C64;
    }
    Kind kind = kind_of_scalar_type(Py_TYPE(x));
    if (kind != K_NONE) *n = load(kind, scalar_data(x));
    return kind;
}

/* Takes note of an element of `kind`. WIDENED means that job->kind has changed. */
Status admit(Job *job, Kind kind)
{
    if (kind == K_NONE) return DECLINED;
    if (job->accepted & (1u << kind)) return DONE;
    Kind before = job->kind, after = before == K_NONE ? kind : rt.promotion[before][kind];
    if (after == K_NONE) return DECLINED;
    job->accepted |= 1u << kind;
    job->kind = after;
    return after == before ? DONE : WIDENED;
}
