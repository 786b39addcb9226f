/* Questions and hints for the operating system about large outputs. */
#include "native.h"

#ifndef _WIN32
#include <sys/mman.h>
#include <unistd.h>
#endif

/* Where memory is overcommitted, a huge allocation succeeds and filling it kills the process. */
static bool exceeds_physical_memory(double bytes)
{
#ifdef _SC_PHYS_PAGES
    long pages = sysconf(_SC_PHYS_PAGES);
    if (pages > 0) return bytes > (double)pages * (double)sysconf(_SC_PAGESIZE);
#endif
    return bytes >= (double)PY_SSIZE_T_MAX;
}

bool can_allocate(double bytes)
{
    if (bytes < (1 << 26)) return true;
    if (exceeds_physical_memory(bytes)) return false;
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
