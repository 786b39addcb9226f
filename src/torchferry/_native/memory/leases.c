/* Moves a private mapping of a file into ordinary memory before anything can truncate the file.
 *
 * Truncation discards the pages of every mapping, even those that were copied on write. While a
 * read lease is on a file, Linux holds back any process that opens it for writing, and signals the
 * thread below. That thread needs no GIL, since torch.save holds the GIL as it opens its file.
 *
 * The thread has a table of descriptors to itself. So the leased files do not count against the
 * user's open files, a fork does not inherit them, and closing one drops no POSIX lock.
 */
#include "../native.h"

#ifdef __linux__
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* Goes to our thread alone. A real-time signal is queued, so none is lost. */
#define WAKE (SIGRTMAX - 3)
/* Memory is checked again after each such piece, as forked processes copy at the same time. */
#define PIECE ((size_t)64 << 20)
/* close_range and its flag CLOSE_RANGE_UNSHARE, from Linux 5.9, which older headers lack. */
#define CLOSE_RANGE 436
#define UNSHARE 2

typedef struct Lease Lease;

/* A part of a private, writable mapping. */
typedef struct Pages {
    struct Pages *next;
    Lease *lease;
    char *address;
    size_t size;
    double memory_limit;
} Pages;

struct Lease {
    Lease *next;
    Pages *pages; /* with none left, the thread ends the lease and frees this */
    dev_t device;
    ino_t inode;
    const char *path; /* borrowed, until the thread has tried to take the lease */
    int descriptor;   /* in the thread's table, or -1 if the lease is not held */
    int error;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t answered = PTHREAD_COND_INITIALIZER;
static Lease *leases;
static pthread_t watcher;
static bool has_watcher;

/* A thread that writes to pages while they move waits in a handler, and then writes again. */
static struct sigaction usual_action;
static volatile bool is_handling;
static char *volatile lowest_moved, *volatile highest_moved;

static void wait_for_move(int number, siginfo_t *info, void *context)
{
    char *address = info->si_addr;
    if (info->si_code == SEGV_ACCERR && lowest_moved <= address && address < highest_moved) {
        nanosleep(&(struct timespec){0, 100000}, NULL);
        return;
    }
    sigaction(SIGSEGV, &usual_action, NULL);
    if (info->si_code <= 0) raise(number); /* a real fault happens again by itself */
}

static void start_handling(const Pages *pages)
{
    char *end = pages->address + pages->size;
    if (!is_handling || pages->address < lowest_moved) lowest_moved = pages->address;
    if (!is_handling || end > highest_moved) highest_moved = end;
    struct sigaction action = {.sa_sigaction = wait_for_move, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!is_handling) is_handling = sigaction(SIGSEGV, &action, &usual_action) == 0;
}

static void stop_handling(void)
{
    struct sigaction present;
    if (is_handling && sigaction(SIGSEGV, NULL, &present) == 0 &&
        present.sa_sigaction == wait_for_move) {
        sigaction(SIGSEGV, &usual_action, NULL);
    }
    is_handling = false;
}

/* Puts anonymous pages with the same contents in place of the file's, if there is room. */
static void move_to_memory(const Pages *pages)
{
    if (!has_room(pages->size, pages->memory_limit)) return;
    int access = PROT_READ | PROT_WRITE;
    char *copy = mmap(NULL, pages->size, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return;
    madvise(copy, pages->size, MADV_HUGEPAGE);
    start_handling(pages);
    bool goes_on = mprotect(pages->address, pages->size, PROT_READ) == 0;
    for (size_t done = 0; goes_on && done < pages->size; done += PIECE) {
        goes_on = done == 0 || has_room(pages->size - done, pages->memory_limit);
        if (goes_on) memcpy(copy + done, pages->address + done, Py_MIN(PIECE, pages->size - done));
    }
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    if (!goes_on || mremap(copy, pages->size, pages->size, flags, pages->address) == MAP_FAILED) {
        munmap(copy, pages->size);
        mprotect(pages->address, pages->size, access);
    }
}

/* Returns 0 or an errno. */
static int take(Lease *lease)
{
    struct stat status;
    struct f_owner_ex owner = {F_OWNER_TID, (pid_t)syscall(SYS_gettid)};
    int descriptor = open(lease->path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) return errno;
    errno = ESTALE;
    bool is_taken = fstat(descriptor, &status) == 0 && status.st_dev == lease->device &&
                    status.st_ino == lease->inode && fcntl(descriptor, F_SETOWN_EX, &owner) == 0 &&
                    fcntl(descriptor, F_SETSIG, WAKE) == 0 &&
                    fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;
    int error = is_taken ? 0 : errno;
    if (is_taken) lease->descriptor = descriptor;
    if (!is_taken) close(descriptor);
    return error;
}

/* Takes the leases that are asked for, and ends those that have no pages or that a writer waits
 * for. With `obstacle`, an errno, none can be taken. */
static void serve(bool has_writer, int obstacle)
{
    for (Lease **link = &leases, *lease; (lease = *link);) {
        if (lease->path) {
            lease->error = obstacle ? obstacle : take(lease);
            lease->path = NULL;
        } else if (lease->descriptor >= 0 &&
                   (!lease->pages ||
                    (has_writer && fcntl(lease->descriptor, F_GETLEASE) != F_RDLCK))) {
            for (Pages *pages = lease->pages; pages; pages = pages->next) move_to_memory(pages);
            close(lease->descriptor);
            lease->descriptor = -1;
        }
        if (lease->pages) {
            link = &lease->next;
        } else {
            *link = lease->next;
            free(lease);
        }
    }
    pthread_cond_broadcast(&answered);
}

static void *watch(void *unused)
{
    int obstacle = syscall(CLOSE_RANGE, 0, ~0U, UNSHARE) == 0 ? 0 : errno;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, WAKE);
    sigaddset(&signals, SIGIO); /* sent in its place if the queue of signals is full */
    for (;;) {
        /* After this pause, any thread that faulted during a move has entered the handler. */
        struct timespec pause = {0, 200000000};
        siginfo_t info;
        int number = sigtimedwait(&signals, &info, is_handling ? &pause : NULL);
        pthread_mutex_lock(&lock);
        if (number < 0) stop_handling();
        if (number > 0) serve(info.si_code > 0, obstacle); /* the kernel's codes are positive */
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

/* The child has neither the thread nor its descriptors. Python takes the leases anew. */
static void after_fork_in_child(void)
{
    for (Lease *lease = leases; lease; lease = lease->next) lease->descriptor = -1;
    has_watcher = false;
    stop_handling();
    pthread_mutex_unlock(&lock);
}

/* Returns 0 or an errno. The thread blocks every signal, so that none of the user's goes to it. */
static int start_watcher(void)
{
    static bool handles_forks;
    int error = 0;
    if (!handles_forks)
        error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    if (error) return error;
    handles_forks = true;
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    error = pthread_create(&watcher, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    has_watcher = error == 0;
    return error;
}

/* Puts `pages` under the lease of a file, which is taken if need be. Returns 0 or an errno. */
static int protect(Pages *pages, const char *path, dev_t device, ino_t inode)
{
    int error = has_watcher ? 0 : start_watcher();
    if (error) return error;
    Lease *lease = leases;
    while (lease && (lease->descriptor < 0 || lease->device != device || lease->inode != inode)) {
        lease = lease->next;
    }
    if (lease == NULL) {
        if ((lease = malloc(sizeof *lease)) == NULL) return ENOMEM;
        *lease = (Lease){leases, NULL, device, inode, path, .descriptor = -1};
        leases = lease;
    }
    pages->next = lease->pages;
    pages->lease = lease;
    lease->pages = pages;
    if (lease->path && (lease->error = pthread_kill(watcher, WAKE))) lease->path = NULL;
    while (lease->path) pthread_cond_wait(&answered, &lock);
    return lease->error;
}

static void release(PyObject *capsule)
{
    Pages *pages = PyCapsule_GetPointer(capsule, NULL);
    pthread_mutex_lock(&lock);
    if (pages->lease) {
        Pages **link = &pages->lease->pages;
        while (*link != pages) link = &(*link)->next;
        *link = pages->next;
        if (pages->lease->pages == NULL && has_watcher) pthread_kill(watcher, WAKE);
    }
    pthread_mutex_unlock(&lock);
    free(pages);
    Py_DECREF(PyCapsule_GetContext(capsule)); /* only now may the pages be unmapped */
}

PyObject *py_take_lease(PyObject *module, PyObject *args)
{
    PyObject *owner;
    const char *path;
    unsigned long long device, inode, address;
    Py_ssize_t size;
    double limit;
    if (!PyArg_ParseTuple(args, "yKKKndO", &path, &device, &inode, &address, &size, &limit, &owner))
        return NULL;
    Pages *pages = malloc(sizeof *pages);
    PyObject *capsule = pages ? PyCapsule_New(pages, NULL, release) : PyErr_NoMemory();
    if (capsule == NULL) {
        free(pages);
        return NULL;
    }
    PyCapsule_SetContext(capsule, Py_NewRef(owner));
    *pages = (Pages){.address = (char *)(uintptr_t)address, .size = size, .memory_limit = limit};
    pthread_mutex_lock(&lock);
    int error = protect(pages, path, device, inode);
    pthread_mutex_unlock(&lock);
    if (error == 0) return capsule;
    Py_DECREF(capsule);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

#else
PyObject *py_take_lease(PyObject *module, PyObject *args)
{
    return PyErr_Format(PyExc_OSError, "leases need Linux");
}
#endif
