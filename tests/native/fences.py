import ctypes
import mmap

import numpy as np

_LIBC = ctypes.CDLL(None)


def fenced(count, dtype, at_end):
    """An array that touches an unreadable page, so that straying past that end is a crash."""
    size, page = int(count) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    usable = size + -size % page
    memory = mmap.mmap(-1, usable + 2 * page)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    for offset in (0, page + usable):
        assert _LIBC.mprotect(ctypes.c_void_p(address + offset), ctypes.c_size_t(page), 0) == 0
    return np.frombuffer(memory, dtype, int(count), page + usable - size if at_end else page)
