/* Allocates outputs, and checks first that a large one can be allocated. */
#include "../native.h"

#ifdef _WIN32
#include <windows.h>

static MEMORYSTATUSEX memory_status(void)
{
    MEMORYSTATUSEX status = {sizeof status};
    GlobalMemoryStatusEx(&status);
    return status;
}

static double physical_memory(void) { return (double)memory_status().ullTotalPhys; }
#else
#include <sys/mman.h>
#include <unistd.h>

static double physical_memory(void)
{
    return (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
}
#endif

PyObject *py_physical_memory(PyObject *module, PyObject *unused)
{
    return PyFloat_FromDouble(physical_memory());
}

#define SMALL_BYTES (1 << 26)

/* Where memory is overcommitted, a huge allocation succeeds and filling it kills the process. */
bool fits_machine(double bytes) { return bytes < SMALL_BYTES || bytes <= physical_memory(); }

bool can_allocate(double bytes)
{
    if (bytes < SMALL_BYTES) return true;
    if (!fits_machine(bytes)) return false;
    /* Untouched pages cost nothing, and this honours any limit set on the process. */
    void *volatile trial = malloc((size_t)bytes);
    bool possible = trial != NULL;
    free(trial);
    return possible;
}

PyObject *py_can_allocate(PyObject *module, PyObject *bytes)
{
    double size = PyFloat_AsDouble(bytes);
    return size == -1 && PyErr_Occurred() ? NULL : PyBool_FromLong(can_allocate(size));
}

#ifdef __linux__
/* The size under `name` in a file such as /proc/meminfo, or `otherwise`. It needs no GIL. */
static double listed_bytes(const char *path, const char *name, double otherwise)
{
    char line[256];
    long kilobytes = -1;
    FILE *file = fopen(path, "r");
    while (file && kilobytes < 0 && fgets(line, sizeof line, file)) {
        if (strncmp(line, name, strlen(name)) == 0) kilobytes = atol(line + strlen(name));
    }
    if (file) fclose(file);
    return kilobytes < 0 ? otherwise : 1024.0 * (double)kilobytes;
}
#endif

/* Whether the system has `bytes` free now, and this process would stay within `limit` with them. */
bool has_room(double bytes, double limit)
{
#if defined(__linux__)
    return bytes <= listed_bytes("/proc/meminfo", "MemAvailable:", limit) &&
           bytes + listed_bytes("/proc/self/status", "RssAnon:", 0) <= limit;
#elif defined(_WIN32)
    return bytes <= (double)memory_status().ullAvailPhys && bytes <= limit;
#else
    return bytes <= limit; /* macOS keeps little memory free, and compresses it on demand. */
#endif
}

PyObject *py_has_room(PyObject *module, PyObject *args)
{
    double bytes, limit;
    return PyArg_ParseTuple(args, "dd", &bytes, &limit) ? PyBool_FromLong(has_room(bytes, limit))
                                                        : NULL;
}

#ifdef _WIN32
PyObject *py_own_mapping(PyObject *module, PyObject *args)
{
    return PyErr_Format(PyExc_OSError, "Windows has no munmap");
}
#else
static void unmap(PyObject *capsule)
{
    munmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

PyObject *py_own_mapping(PyObject *module, PyObject *args)
{
    unsigned long long address, size;
    if (!PyArg_ParseTuple(args, "KK", &address, &size)) return NULL;
    PyObject *capsule = PyCapsule_New((void *)(uintptr_t)address, NULL, unmap);
    if (capsule) PyCapsule_SetContext(capsule, (void *)(uintptr_t)size);
    return capsule;
}
#endif

/* Page faults take most of the time of a large copy into new memory. NumPy asks for huge
 * pages for that reason, and torch does not. */
void prefer_huge_pages(char *start, Py_ssize_t bytes)
{
#ifdef MADV_HUGEPAGE
    if (bytes >= (1 << 22)) {
        uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), skip = -(uintptr_t)start % page;
        madvise(start + skip, ((size_t)bytes - skip) / page * page, MADV_HUGEPAGE);
    }
#endif
}

/* The least size that is allocated by `empty`, or by the pool if that is None. -1 on error. */
static Py_ssize_t least_bytes(PyObject *empty)
{
    if (empty == Py_None || empty == rt.pooled_empty) return rt.pooled_bytes;
    PyObject *least = PyObject_GetAttr(empty, rt.s_min_bytes);
    if (least == NULL && !PyErr_ExceptionMatches(PyExc_AttributeError)) return -1;
    if (least == NULL) PyErr_Clear();
    Py_ssize_t bytes = least ? PyLong_AsSsize_t(least) : 0;
    Py_XDECREF(least);
    return bytes;
}

/* A small tensor from rt.empty_on_cpu, which takes a third of the time of new_empty. */
static PyObject *allocate_directly(Kind kind, int ndim, const Py_ssize_t *shape)
{
    PyObject *args[] = {PyTuple_New(ndim), PyTuple_New(ndim), rt.dtypes[kind]};
    bool complete = args[0] && args[1];
    Py_ssize_t stride = 1;
    for (int d = ndim - 1; complete && d >= 0; d--) {
        PyTuple_SET_ITEM(args[0], d, PyLong_FromSsize_t(shape[d]));
        PyTuple_SET_ITEM(args[1], d, PyLong_FromSsize_t(stride));
        complete = PyTuple_GET_ITEM(args[0], d) && PyTuple_GET_ITEM(args[1], d);
        stride *= Py_MAX(shape[d], 1);
    }
    PyObject *tensor = complete ? PyObject_Vectorcall(rt.empty_on_cpu, args, 3, NULL) : NULL;
    Py_XDECREF(args[0]);
    Py_XDECREF(args[1]);
    return tensor;
}

/* Calls empty(*shape, dtype=dtype, device=cpu), or new_empty(*shape) for a small tensor. */
static PyObject *allocate(PyObject *empty, Kind kind, int ndim, const Py_ssize_t *shape,
                          Py_ssize_t bytes)
{
    Py_ssize_t least = least_bytes(empty);
    if (least == -1 && PyErr_Occurred()) return NULL;
    if (bytes < least && rt.empty_on_cpu != Py_None) return allocate_directly(kind, ndim, shape);
    PyObject *function = bytes < least      ? PyTuple_GetItem(rt.allocators, kind)
                         : empty == Py_None ? rt.pooled_empty
                                            : empty;
    PyObject *args[MAX_DEPTH + 2], *tensor = NULL;
    int count = 0;
    bool complete = function != NULL;
    if (complete && ndim == 0) complete = (args[count++] = PyTuple_New(0)) != NULL;
    for (int d = 0; complete && d < ndim; d++) {
        complete = (args[count++] = PyLong_FromSsize_t(shape[d])) != NULL;
    }
    args[count] = rt.dtypes[kind];
    args[count + 1] = rt.cpu;
    PyObject *keywords = bytes < least ? NULL : rt.empty_keywords;
    if (complete) tensor = PyObject_Vectorcall(function, args, count, keywords);
    while (count > 0) Py_XDECREF(args[--count]);
    return tensor;
}

/* A contiguous CPU tensor from `empty`, which may be None, and its address. The size must be one
 * that can_allocate() accepts. The caller owns *tensor, which may be NULL, whatever the status. */
Status new_tensor(PyObject *empty, Kind kind, int ndim, const Py_ssize_t *shape, PyObject **tensor,
                  char **data)
{
    static char nowhere; /* the address of a tensor with no elements */
    Py_ssize_t bytes = kind_size(kind);
    for (int d = ndim - 1; d >= 0; d--) bytes *= shape[d];
    *tensor = allocate(empty, kind, ndim, shape, bytes);
    PyObject *address = *tensor ? PyObject_CallMethodNoArgs(*tensor, rt.s_data_ptr) : NULL;
    if (address == NULL) return FAILED;
    *data = bytes ? PyLong_AsVoidPtr(address) : &nowhere;
    Py_DECREF(address);
    if (*data == NULL) return PyErr_Occurred() ? FAILED : DECLINED;
    prefer_huge_pages(*data, bytes);
    return DONE;
}
