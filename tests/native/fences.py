import ctypes
import mmap

import numpy as np


def fenced(count, dtype, at_end):
    """An array that touches an unreadable page, so that straying past that end is a crash."""
    size, page = int(count) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    usable = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for offset in (0, page + usable):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + usable - size if at_end else page
    return memory[start : start + size].view(dtype)
