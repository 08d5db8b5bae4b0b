"""Keeps LLVM's own code out of resident memory while it is not running.

Loading LLVM and compiling with it maps in some 65 MB of its library, which is more than most programs' data. Those
pages never change, so Linux can drop them and map them in again from its page cache, in about a millisecond.
"""

import ctypes
import functools
import itertools
import mmap
import sys

_LIBRARY = "libllvmlite.so"


def release_compiler() -> None:
    for start, size in _unchanging_spans():
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


_libc = functools.cache(functools.partial(ctypes.CDLL, None))


@functools.cache
def _unchanging_spans() -> list[tuple[int, int]]:
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", errors="replace") as maps:
        rows = [line.split()[:2] for line in maps if line.rstrip().endswith(_LIBRARY) and " ---p " not in line]
    # The last mapping before the writable one holds relocated pointers, although it is read-only by now.
    read_only = list(itertools.takewhile(lambda row: "w" not in row[1], rows))[:-1]
    bounds = ([int(end, 16) for end in span.split("-")] for span, _ in read_only)
    return [(start, stop - start) for start, stop in bounds]
