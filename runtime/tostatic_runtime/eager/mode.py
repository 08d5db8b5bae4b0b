"""Whether this thread records ops on the tape."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any


class _Mode(threading.local):
    def __init__(self) -> None:
        self.enabled = True
        self.outer: list[bool] = []


mode = _Mode()


def grad_enabled() -> bool:
    """False inside `no_grad`."""
    return mode.enabled


class grad_mode:
    """Turns recording on or off within a `with` block. One instance may be entered again, from any thread."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        mode.outer.append(mode.enabled)
        mode.enabled = self.enabled

    def __exit__(self, *error: object) -> None:
        mode.enabled = mode.outer.pop()


class no_grad(grad_mode):
    """A context manager and decorator under which results need no gradient, and leaves may be written to."""

    def __init__(self) -> None:
        self.enabled = False

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def without_grad(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return without_grad
