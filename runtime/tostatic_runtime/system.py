"""All that the runtime's Python code asks of the operating system. This is for POSIX."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# Where MPICH, Open MPI and MVAPICH say how many ranks of the job they started on this machine.
_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_sigaction, _SignalAction = ctypes.PyDLL(None).sigaction, ctypes.c_int64 * 32


def fair_share() -> int:
    """The cores that it may use. As one of several ranks, no more than its part of those that their launcher has."""
    ranks = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 1)
    return _cores_of(0) if ranks == 1 else max(1, min(_cores_of(0), _cores_of(os.getppid()) // ranks))


def _cores_of(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def yield_core() -> None:
    os.sched_yield()


def around_fork(**callbacks: Callable[[], object]) -> None:
    """Takes `before`, `after_in_parent` and `after_in_child`."""
    os.register_at_fork(**callbacks)


def signal_action(number: int) -> ctypes.Array[ctypes.c_int64]:
    """The system's own record of how a signal is handled."""
    _sigaction(number, None, action := _SignalAction())
    return action


def set_signal_action(number: int, action: ctypes.Array[ctypes.c_int64]) -> None:
    _sigaction(number, action, None)


def can_allocate(size: int) -> bool:
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def memory_limit() -> int:
    """The bytes that this process shares with others: the RAM, or the limit of its cgroup."""
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *_cgroup_limits()])


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of its own group and of each above it. In a container, only the topmost folder may be there."""
    for line in _text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                if (text := _text_of(root / "sys/fs/cgroup" / controllers / folder / name).strip()).isdigit():
                    yield int(text)


def memory_left_by_ulimit() -> int:
    """Libraries and the stacks of threads take much of the address space without using it."""
    pages = [*map(int, _text_of(Path("/proc/self/statm")).split())] or [0] * 6
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], pages[0]),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], pages[5]),
    )
    left = [limit - taken * mmap.PAGESIZE for limit, taken in limits if limit != resource.RLIM_INFINITY]
    return max(min(left, default=sys.maxsize), 0)


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def user_id() -> int:
    return os.geteuid()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to the file."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def open_plainly(path: str, flags: int) -> int:
    """An `opener` that follows no link, and does not wait for the other end of a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def new_thread_local() -> ctypes.c_int64:
    """The key of a pointer for each thread, which is freed when the thread ends."""
    key, libc = ctypes.c_int64(), ctypes.CDLL(None)
    if error := libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise OSError(error, "no key is left for thread-specific data")
    return key
