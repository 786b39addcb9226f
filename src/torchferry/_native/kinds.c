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
    case NPY_LONGDOUBLE: return NPY_SIZEOF_LONGDOUBLE == 8 ? K_F64 : K_NONE;
    case NPY_CLONGDOUBLE: return NPY_SIZEOF_LONGDOUBLE == 8 ? K_C128 : K_NONE;
    default: return K_NONE;
    }
}

/* NPY_NOTYPE for bfloat16, which is not one of NumPy's own types. */
int type_number_of(Kind kind)
{
    static const int numbers[KIND_COUNT] = {
        NPY_BOOL,  NPY_UINT8, NPY_UINT16, NPY_UINT32, NPY_UINT64, NPY_INT8,   NPY_INT16,  NPY_INT32,
        NPY_INT64, NPY_HALF,  NPY_NOTYPE, NPY_FLOAT,  NPY_DOUBLE, NPY_CFLOAT, NPY_CDOUBLE};
    return numbers[kind];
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
    MATCH(LongDouble, NPY_LONGDOUBLE)
    MATCH(CLongDouble, NPY_CLONGDOUBLE)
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

/* The kind that a dtype, a scalar type or a name stands for. No Python code runs. */
static Kind kind_of_spec(PyObject *spec)
{
    Kind kind = kind_of_dtype(spec);
    if (kind != K_NONE) return kind;
    if (PyArray_DescrCheck(spec)) {
        PyArray_Descr *descr = (PyArray_Descr *)spec;
        bool is_plain = PyArray_ISNBO(descr->byteorder) && !PyDataType_HASFIELDS(descr);
        return is_plain ? kind_of_type_number(descr->type_num) : K_NONE;
    }
    if (!PyUnicode_CheckExact(spec) && !PyType_CheckExact(spec)) return K_NONE;
    return kind_of_dtype(PyDict_GetItem(rt.dtype_names, spec));
}

/* Reads the usual forms of dtype=, as _rules/options.py does. False for any other. */
bool parse_casts(PyObject *dtype, Casts *casts)
{
    casts->is_fixed = dtype != Py_None && !PyDict_CheckExact(dtype);
    if (casts->is_fixed) {
        memset(casts->target, kind_of_spec(dtype), KIND_COUNT);
        return casts->target[0] != K_NONE;
    }
    for (int kind = 0; kind < KIND_COUNT; kind++) casts->target[kind] = (signed char)kind;
    PyObject *key, *value;
    Py_ssize_t position = 0;
    while (dtype != Py_None && PyDict_Next(dtype, &position, &key, &value)) {
        Kind from = kind_of_spec(key), to = kind_of_spec(value);
        if (from == K_NONE || to == K_NONE) return false;
        casts->target[from] = to;
    }
    return true;
}

/* The part of admit() for a kind that it has not met yet. */
Status promote(Job *job, Kind kind)
{
    Kind before = job->out.kind;
    job->common = job->common == K_NONE ? kind : rt.promotion[job->common][kind];
    if (job->common == K_NONE) return DECLINED;
    job->accepted |= 1u << kind;
    job->out.kind = job->casts.target[job->common];
    return job->out.kind == before ? DONE : WIDENED;
}
