/* Asks Windows or macOS which file an address shows. _memory/system/linux.py asks Linux. */
#include "../native.h"

#if defined(_WIN32)
#include <windows.h>

#include <psapi.h>

#define LONGEST_PATH 32768

/* The kernel's name for the file behind a view. It is empty for shared memory. */
static PyObject *file_behind(void *view)
{
    wchar_t *name = PyMem_New(wchar_t, LONGEST_PATH);
    if (name == NULL) return PyErr_NoMemory();
    DWORD length = K32GetMappedFileNameW(GetCurrentProcess(), view, name, LONGEST_PATH);
    PyObject *text = PyUnicode_FromWideChar(name, length);
    PyMem_Free(name);
    return text;
}

static PyObject *describe(uintptr_t address)
{
    MEMORY_BASIC_INFORMATION found, next;
    if (!VirtualQuery((void *)address, &found, sizeof found)) return PyErr_SetFromWindowsErr(0);
    if (found.State != MEM_COMMIT) return PyErr_SetFromWindowsErr(ERROR_INVALID_ADDRESS);
    bool is_view = found.Type == MEM_MAPPED;
    char *end = (char *)found.BaseAddress + found.RegionSize;
    /* Pages that were copied on write split a view into several parts. */
    while (is_view && VirtualQuery(end, &next, sizeof next) &&
           next.AllocationBase == found.AllocationBase) {
        end += next.RegionSize;
    }
    DWORD access = found.AllocationProtect;
    return Py_BuildValue(
        "KKNNN", (unsigned long long)(uintptr_t)found.AllocationBase,
        (unsigned long long)(uintptr_t)end, PyBool_FromLong(access != PAGE_READONLY),
        PyBool_FromLong(is_view && (access == PAGE_READONLY || access == PAGE_READWRITE)),
        is_view ? file_behind(found.AllocationBase) : PyUnicode_FromString(""));
}

#elif defined(__APPLE__)
#include <libproc.h>
#include <mach/vm_inherit.h>
#include <mach/vm_prot.h>
#include <sys/stat.h>

static PyObject *describe(uintptr_t address)
{
    struct proc_regionwithpathinfo found;
    const struct proc_regioninfo *region = &found.prp_prinfo;
    const char *path = found.prp_vip.vip_path;
    int size = proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, address, &found, sizeof found);
    /* For an address that is not mapped, it gives the next region. */
    if (size != (int)sizeof found || region->pri_address > address) {
        return PyErr_Format(PyExc_OSError, "no region holds address %p", (void *)address);
    }
    struct stat status;
    uint64_t inode = found.prp_vip.vip_vi.vi_stat.vst_ino;
    if (inode != 0 && (stat(path, &status) != 0 || status.st_ino != inode)) {
        return PyErr_Format(PyExc_OSError, "the mapped file has been deleted or replaced");
    }
    return Py_BuildValue("KKNNN", region->pri_address, region->pri_address + region->pri_size,
                         PyBool_FromLong(region->pri_protection & VM_PROT_WRITE),
                         PyBool_FromLong(region->pri_inheritance == VM_INHERIT_SHARE),
                         PyUnicode_DecodeFSDefault(inode ? path : ""));
}

#else
static PyObject *describe(uintptr_t address)
{
    return PyErr_Format(PyExc_OSError, "this system does not describe its mappings");
}
#endif

PyObject *py_describe_region(PyObject *module, PyObject *number)
{
    void *address = PyLong_AsVoidPtr(number);
    return address == NULL && PyErr_Occurred() ? NULL : describe((uintptr_t)address);
}
