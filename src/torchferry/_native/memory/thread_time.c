/* How long a thread has run, for _memory/readonly/threads.py. Python can tell on Linux alone. */
#include "../native.h"

/* Each version gives a number that grows whenever the thread runs, or -1 if it cannot. */
#if defined(_WIN32)
#include <windows.h>

/* GetThreadTimes would miss a run between two ticks of the clock. */
static long long time_of(unsigned long thread)
{
    ULONG64 cycles;
    HANDLE handle = OpenThread(THREAD_QUERY_LIMITED_INFORMATION, FALSE, thread);
    bool is_known = handle && QueryThreadCycleTime(handle, &cycles);
    if (handle) CloseHandle(handle);
    return is_known ? (long long)cycles : -1;
}

#elif defined(__APPLE__)
#include <mach/mach.h>
#include <pthread.h>

static long long time_of(unsigned long thread)
{
    thread_extended_info_data_t info;
    mach_msg_type_number_t count = THREAD_EXTENDED_INFO_COUNT;
    kern_return_t result = thread_info(pthread_mach_thread_np((pthread_t)thread),
                                       THREAD_EXTENDED_INFO, (thread_info_t)&info, &count);
    /* The times of a running thread may be as old as its last system call. */
    if (result != KERN_SUCCESS || info.pth_run_state == TH_STATE_RUNNING) return -1;
    return (long long)(info.pth_user_time + info.pth_system_time);
}

#else
#include <pthread.h>
#include <time.h>

static long long time_of(unsigned long thread)
{
    clockid_t clock;
    struct timespec time;
    if (pthread_getcpuclockid((pthread_t)thread, &clock) || clock_gettime(clock, &time)) return -1;
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
#endif

PyObject *py_thread_time(PyObject *module, PyObject *identifier)
{
    unsigned long thread = PyLong_AsUnsignedLong(identifier);
    if (PyErr_Occurred()) return NULL;
    long long time = time_of(thread);
    return time < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(time);
}
