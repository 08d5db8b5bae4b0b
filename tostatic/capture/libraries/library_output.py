"""Record and replay of what a library prints or warns when it runs on constants, so that each call shows it."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tostatic_runtime.ops.primitives.effects import print_

from ..boundary.environment import current_environment
from .warning_filters import stage_warning


class _Recorder:
    """Stands in for a standard stream. What other threads write goes through."""

    def __init__(self, name: str, replays: list[Callable[[], Any]]) -> None:
        self._name, self._replays = name, replays
        self._real, self._thread = getattr(sys, name), threading.get_ident()

    def write(self, text: str) -> Any:
        if threading.get_ident() != self._thread:
            return self._real.write(text)
        self._replays.append(lambda: print_(template=(text,), stream=self._name, flush=False))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def stop(self) -> None:
        """Stop recording, also for a library that has kept this object, as a log handler does."""
        self._thread = 0
        if getattr(sys, self._name) is self:
            setattr(sys, self._name, self._real)


@contextlib.contextmanager
def replayed_output() -> Iterator[None]:
    """Stages what is printed or warned of within it. A file cannot hold a warning, so saving shows that at once."""
    replays: list[Callable[[], Any]] = []
    recorders = {name: _Recorder(name, replays) for name in ("stdout", "stderr") if getattr(sys, name)}
    vars(sys).update(recorders)
    try:
        with contextlib.nullcontext() if current_environment().inputs.is_for_saving else _recorded_warnings(replays):
            yield
    finally:
        for recorder in recorders.values():
            recorder.stop()
        for replay in replays:
            replay()


@contextlib.contextmanager
def _recorded_warnings(replays: list[Callable[[], Any]]) -> Iterator[None]:
    thread, show = threading.get_ident(), warnings.showwarning

    def record(message: Any, category: Any, *place: Any, **options: Any) -> None:
        if threading.get_ident() == thread:
            replays.append(lambda: stage_warning(str(message), category))
        else:
            show(message, category, *place, **options)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record
        yield
