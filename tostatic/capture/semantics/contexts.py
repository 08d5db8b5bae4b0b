"""`with` and `try`. A program's errors pass no handler, so what the user's code would catch or see is refused."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Iterator
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError

from ..boundary.environment import current_environment
from ..boundary.roles import is_library_class
from ..state.trace import NOT_THE_USERS, Restart, current
from . import calls
from .provenance import is_outer


def _classes(caught: Any) -> Iterator[type[BaseException]]:
    for each in caught:
        yield from _classes(each) if isinstance(each, tuple) else [each]


def catching(*caught: Any) -> contextlib.AbstractContextManager[None]:
    """Surrounds the body of a `try` that has handlers."""
    return current().catching(*_classes(caught))


def mark() -> int:
    return current().fallible


@contextlib.contextmanager
def cleanup(fallible_before: int) -> Iterator[None]:
    """Surrounds a `finally` block, which a program skips when it raises."""
    trace = current()
    may_be_skipped, effects = trace.fallible > fallible_before, trace.effects
    yield
    if may_be_skipped and trace.effects > effects:
        raise UnsupportedError(
            "This cleanup prints or calls out, and a program would skip it if the code before it raised.",
            "move the `try` or `with` outside the converted function.",
        )


class context:
    """The wrapper that converted code puts around the manager of a `with`."""

    def __init__(self, manager: Any) -> None:
        self.manager = current_environment().resolved(manager)

    def _call(self, name: str, *args: Any) -> Any:
        if method := calls.special_method(self.manager, name):
            return method(*args)
        if not _is_entered_now(self.manager):
            raise UnsupportedError(
                f"A {type(self.manager).__name__} cannot be entered here.", "enter it outside the converted function."
            )
        return getattr(self.manager, name)(*args)

    def __enter__(self) -> Any:
        result = self._call("__enter__")
        self.guard, self.fallible = catching(_swallowed_by(self.manager)), mark()
        self.guard.__enter__()
        return result

    def __exit__(self, cls: Any, error: Any, traceback: Any) -> Any:
        self.guard.__exit__(None, None, None)
        if isinstance(error, NOT_THE_USERS):
            if _is_entered_now(self.manager):
                self.manager.__exit__(None, None, None)
            elif isinstance(self.manager, contextlib._GeneratorContextManager):
                with contextlib.suppress(Exception, Restart):  # its code is converted, and cannot outlive the capture
                    self.manager.gen.close()
            return False
        with cleanup(self.fallible):
            return self._call("__exit__", cls, error, traceback)


def _is_entered_now(manager: Any) -> bool:
    """Whether the real manager is entered during capture.

    That suits `no_grad` and `errstate`, which only set a mode.
    """
    is_ours = is_library_class(type(manager)) and type(manager).__module__.startswith("tostatic")
    return is_ours or (type(manager) is np.errstate and not is_outer(manager))


def _swallowed_by(manager: Any) -> tuple[type[BaseException], ...]:
    if isinstance(manager, contextlib.suppress):
        return calls.invoke(getattr, manager, "_exceptions")  # type: ignore[no-any-return]
    code = getattr(type(manager).__exit__, "__code__", None)
    if (
        code is None
        or not calls.special_method(manager, "__exit__")
        or isinstance(manager, contextlib._GeneratorContextManager | contextlib.ExitStack)
    ):
        return ()
    steps = list(dis.get_instructions(code))
    returned = (
        step if step.opname == "RETURN_CONST" else before
        for before, step in zip(steps, steps[1:], strict=False)
        if step.opname.startswith("RETURN")
    )
    return () if all(step.opname.endswith("CONST") and not step.argval for step in returned) else (Exception,)
