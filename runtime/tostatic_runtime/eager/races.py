"""Lost-update detection for a converted call that stores a whole Tensor.

A program stores just the elements that the code writes, unless the Tensor is on a device or the write has a gradient.
Then it computes all of the new value and stores that, which would undo what another thread has written meanwhile.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from ..devices import shares_memory
from ..errors import AliasError
from .tape import TensorStorage


class WriteWatch:
    """Records the threads that write to `data`, a part of `buffer`, for as long as it lives."""

    def __init__(self, buffer: TensorStorage, data: Any) -> None:
        self.data, self.writers = data, set[int]()
        watches = vars(buffer).setdefault("watches", [])
        watches.append(weakref.ref(self, watches.remove))


def report_write(buffer: TensorStorage, part: Any) -> None:
    """Call before and after `part` of a watched buffer is written, so that no switch of threads can hide the write."""
    for reference in list(buffer.watches):
        if (watch := reference()) and shares_memory(watch.data, part):
            watch.writers.add(threading.get_ident())


def forget_own_writes(buffer: TensorStorage) -> None:
    """For a program that has made its writes known to a host call, and reads those of the call again."""
    for reference in list(buffer.watches):
        if watch := reference():
            watch.writers.discard(threading.get_ident())


@contextlib.contextmanager
def refusing_lost_writes(watch: WriteWatch | None) -> Iterator[None]:
    """Surrounds the store of a value that was computed from what `watch` has watched."""
    if not (watch and watch.writers):
        yield
        if not (watch and watch.writers - {threading.get_ident()}):
            return
    raise AliasError(
        "Another thread wrote to a Tensor of which a converted call stores all, since it is on a device or the write "
        "has a gradient.",
        "pass each thread a slice of its own part, or let it return the part.",
    )
