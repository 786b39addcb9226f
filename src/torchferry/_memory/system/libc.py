"""The C library of a POSIX system, for the calls that Python does not offer."""

import ctypes
import functools
import os

MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def library() -> ctypes.CDLL:
    """The library, with the types of the functions that take or give a pointer."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.malloc.restype = ctypes.c_void_p
    libc.malloc.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


def last_error() -> OSError:
    """The error of the last call that failed."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
