/* Copy on write for a torch storage that lies on read-only memory.
 *
 * torch calls a storage's materializer before it hands out a writable pointer. The one here runs
 * with or without the GIL, and never waits for it.
 */
#include "../native.h"

#ifdef _WIN32
#include <windows.h>
typedef SRWLOCK Mutex;
#define MUTEX_INIT(mutex) InitializeSRWLock(mutex)
#define LOCK(mutex) AcquireSRWLockExclusive(mutex)
#define UNLOCK(mutex) ReleaseSRWLockExclusive(mutex)
#define FENCE() MemoryBarrier()
#else
#include <pthread.h>
typedef pthread_mutex_t Mutex;
#define MUTEX_INIT(mutex) pthread_mutex_init(mutex, NULL)
#define LOCK(mutex) pthread_mutex_lock(mutex)
#define UNLOCK(mutex) pthread_mutex_unlock(mutex)
#define FENCE() __sync_synchronize()
#endif

/* As _compat.storage.HookLayout. The offsets are in bytes. */
static struct {
    Py_ssize_t has_check, materializer;
    void *(*allocate)(size_t); /* throws a C++ exception if it fails */
    void (*release)(void *);
} torch;

/* The number by which Python knows a storage. */
typedef struct Ticket {
    struct Ticket *next;
    unsigned long long number;
} Ticket;

/* The context of a hooked storage. A kernel may still be reading the source after the first write.
 * So the source's context stays, and Python releases the memory behind it when that is safe. */
typedef struct {
    Ticket *ticket; /* NULL once the storage is copied */
    size_t size;
    void *source_context;
    Deleter source_deleter;
    char *copy;
} Buffers;

/* Several locks, so that writers of different storages seldom wait for each other. They are not
 * kept in Buffers, because reaching those safely already takes a lock. The last guards `copied`. */
#define STORAGE_LOCKS 31
static Mutex locks[STORAGE_LOCKS + 1];
static Mutex *const copied_lock = locks + STORAGE_LOCKS;

/* The tickets of the storages that were copied, and the Python function that collects them. */
static Ticket *copied;
static PyObject *collector;
static bool collector_is_due;

static void free_buffers(void *context)
{
    Buffers *buffers = context;
    if (buffers->copy) torch.release(buffers->copy);
    if (buffers->source_context) buffers->source_deleter(buffers->source_context);
    free(buffers->ticket);
    free(buffers);
}

static int call_collector(void *unused)
{
    LOCK(copied_lock);
    collector_is_due = false;
    UNLOCK(copied_lock);
    PyObject *result = PyObject_CallNoArgs(collector);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Python's main thread calls the collector between two of its instructions. */
static void report_copy(Ticket *ticket)
{
    LOCK(copied_lock);
    ticket->next = copied;
    copied = ticket;
    if (!collector_is_due && Py_IsInitialized()) {
        collector_is_due = Py_AddPendingCall(call_collector, NULL) == 0;
    }
    UNLOCK(copied_lock);
}

/* glibc copies a large block past the cache. On AMD that is three times slower if both sides
 * start just apart within a page, as the buffers of NumPy and torch do. */
static void copy_in_pieces(char *to, const char *from, size_t size)
{
    const size_t piece = 1 << 18;
    for (size_t done = 0; done < size; done += piece) {
        memcpy(to + done, from + done, Py_MIN(piece, size - done));
    }
}

/* NULL if torch has put other memory in the storage, or another writer came first. */
static Buffers *uncopied(DataPtr pointer)
{
    Buffers *buffers = *pointer.deleter == free_buffers ? *pointer.context : NULL;
    return buffers && buffers->ticket ? buffers : NULL;
}

static void copy_before_write(void *impl)
{
    DataPtr pointer = data_ptr_of(impl);
    Mutex *lock = locks + (uintptr_t)impl % STORAGE_LOCKS;
    LOCK(lock);
    Buffers *buffers = uncopied(pointer);
    size_t size = buffers ? buffers->size : 0;
    UNLOCK(lock);
    if (size == 0) return;
    /* No lock is held, so an exception leaves all as it was, and the next write tries again. */
    char *copy = torch.allocate(size);
    LOCK(lock);
    if ((buffers = uncopied(pointer))) {
        prefer_huge_pages(copy, size);
        copy_in_pieces(copy, *pointer.data, size);
        /* Readers take no lock. They see the old address or the new one, and both are valid. */
        FENCE();
        *pointer.data = buffers->copy = copy;
        report_copy(buffers->ticket);
        buffers->ticket = NULL;
    }
    UNLOCK(lock);
    if (buffers == NULL) torch.release(copy);
}

#ifndef _WIN32
static void lock_all(void)
{
    for (int i = 0; i <= STORAGE_LOCKS; i++) LOCK(locks + i);
}

static void unlock_all(void)
{
    for (int i = 0; i <= STORAGE_LOCKS; i++) UNLOCK(locks + i);
}
#endif

PyObject *py_prepare_hook(PyObject *module, PyObject *args)
{
    Py_ssize_t has_check, materializer;
    unsigned long long allocate, release;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "(nnKK)O", &has_check, &materializer, &allocate, &release,
                          &function)) {
        return NULL;
    }
    if (collector) Py_RETURN_NONE;
    for (int i = 0; i <= STORAGE_LOCKS; i++) MUTEX_INIT(locks + i);
#ifndef _WIN32
    /* A fork waits for the copies in progress, or the child would inherit a lock held for ever. */
    if (pthread_atfork(lock_all, unlock_all, unlock_all) != 0) return PyErr_NoMemory();
#endif
    torch.has_check = has_check;
    torch.materializer = materializer;
    torch.allocate = (void *(*)(size_t))(uintptr_t)allocate;
    torch.release = (void (*)(void *))(uintptr_t)release;
    collector = Py_NewRef(function);
    Py_RETURN_NONE;
}

PyObject *py_install_hook(PyObject *module, PyObject *args)
{
    unsigned long long number, size, impl, address;
    if (!PyArg_ParseTuple(args, "KKKK", &number, &size, &impl, &address)) return NULL;
    if (collector == NULL) Py_RETURN_FALSE;
    char *storage = (char *)(uintptr_t)impl;
    DataPtr pointer = data_ptr_of(storage);
    void (**materializer)(void *) = (void *)(storage + torch.materializer);
    if ((uintptr_t)*pointer.data != address || *materializer != NULL) Py_RETURN_FALSE;
    Ticket *ticket = malloc(sizeof *ticket);
    Buffers *buffers = ticket ? malloc(sizeof *buffers) : NULL;
    if (buffers == NULL) {
        free(ticket);
        return PyErr_NoMemory();
    }
    ticket->number = number;
    *buffers = (Buffers){ticket, (size_t)size, *pointer.context, *pointer.deleter, NULL};
    *pointer.context = buffers;
    *pointer.deleter = free_buffers;
    *materializer = copy_before_write;
    storage[torch.has_check] = true;
    Py_RETURN_TRUE;
}

PyObject *py_next_copied(PyObject *module, PyObject *unused)
{
    Ticket *ticket = NULL;
    if (collector) {
        LOCK(copied_lock);
        if ((ticket = copied)) copied = ticket->next;
        UNLOCK(copied_lock);
    }
    PyObject *number = PyLong_FromUnsignedLongLong(ticket ? ticket->number : 0);
    free(ticket);
    return number;
}
