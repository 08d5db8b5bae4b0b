"""`raise`, `try` and `with`, in terms of `control/handlers.py`."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.errors import Source, UnsupportedError
from tostatic_runtime.ir import Errors

from ..boundary.environment import current_environment
from ..boundary.float_errors import entered_errstate
from ..boundary.roles import is_library_class
from ..control.branches import Thunk, cases, each_case, if_
from ..control.handlers import TryStatement
from ..prelude import basics
from ..state.trace import NOT_THE_USERS, Restart, Trace, Unreachable, current
from . import calls, errors
from .arithmetic import truth
from .iteration import StagedGenerator
from .provenance import is_outer

# Of an `except`: what gives its classes, whether that may be called before the body as well, and its block.
Clause = tuple[Thunk, bool, Callable[[BaseException], Any]]


@each_case
def raise_(error: Any, *cause: Any) -> None:
    error, *causes = (calls.invoke(each) if _is_error_class(each) else each for each in (error, *cause))
    current().handled[id(error)] = error
    if causes:
        raise error from causes[0]
    raise error


def _is_error_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def try_(body: Thunk, clauses: Sequence[Clause], otherwise: Thunk = lambda: None) -> None:
    def handle(error: BaseException, k: int = 0) -> None:
        if k == len(clauses):
            raise error
        caught, _, handler = clauses[k]
        is_taken = cases(caught(), lambda classes: errors.matches(error, errors.flattened(classes)))
        if_(truth(is_taken), lambda: handler(error), lambda: handle(error, k + 1))

    foreseen = [_foreseen(caught) if is_settled else (BaseException,) for caught, is_settled, _ in clauses]
    TryStatement(body, handle, foreseen, otherwise=otherwise).run()


def _foreseen(caught: Thunk) -> Errors:
    """The classes of a clause, which Python looks at only after an error. If they cannot be told, it may take any."""
    with contextlib.suppress(NameError, AttributeError):
        if all(map(_is_error_class, classes := errors.flattened(caught()))):
            return classes
    return (BaseException,)


def finally_(body: Thunk, final: Thunk, has_jumped: Thunk | None = None) -> None:
    """A `break`, `continue` or `return` in `final` swallows the error."""

    def handle(error: BaseException) -> None:
        final()
        _raise_unless(has_jumped() if has_jumped else False, error)

    TryStatement(body, handle, [(BaseException,)] * bool(has_jumped), has_cleanup=True, otherwise=final).run()


def _raise_unless(is_swallowed: Any, error: BaseException) -> None:
    def again() -> None:
        raise error

    if_(truth(is_swallowed), lambda: if_(errors.matches(error, (BaseException,)), lambda: None, again), again)


def with_(manager: Any, body: Callable[[Any], Any]) -> None:
    cases(manager, lambda each: _with(each, body))


def _with(manager: Any, body: Callable[[Any], Any]) -> None:
    if _is_entered_now(manager):
        with entered_errstate(manager) if type(manager) is np.errstate else manager as entered:
            body(entered)
    elif generator := _unstarted_generator(manager):
        calls.invoke(basics.run_at_the_yield, generator, body)
    elif type(manager) is contextlib.suppress:
        try_(lambda: body(None), [(lambda: _swallowed_by(manager), True, lambda error: None)])
    else:
        leave = _method(manager, "__exit__")
        entered = _method(manager, "__enter__")()

        def handle(error: BaseException) -> None:
            _raise_unless(leave(errors.class_of(error), error, error.__traceback__), error)

        clauses = [swallowed] if (swallowed := _swallowed_by(manager)) else []
        TryStatement(lambda: body(entered), handle, clauses, True, lambda: leave(None, None, None)).run()


def _unstarted_generator(manager: Any) -> StagedGenerator | None:
    """That of a `contextlib.contextmanager`. In push form, its own `try` is around the body like any other."""
    is_new = type(manager) is contextlib._GeneratorContextManager and not is_outer(manager)
    generator = manager.gen if is_new else None
    return generator.for_with() if isinstance(generator, StagedGenerator) and generator.started is None else None


def _method(manager: Any, name: str) -> Callable[..., Any]:
    if method := calls.special_method(manager, name):
        return method
    if not hasattr(manager, name):
        raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
    raise UnsupportedError(
        f"A {type(manager).__name__} cannot be entered here.", "enter it outside the converted function."
    )


def _is_entered_now(manager: Any) -> bool:
    """Whether the real manager is entered during capture.

    That suits `no_grad` and `errstate`, which only set a mode.
    """
    is_ours = is_library_class(type(manager)) and type(manager).__module__.startswith("tostatic")
    is_mode = is_ours or (type(manager) is np.errstate and not is_outer(manager))
    return is_mode and not calls.special_method(manager, "__exit__")


def _swallowed_by(manager: Any) -> Errors:
    if isinstance(manager, contextlib.suppress):
        return errors.flattened(calls.invoke(getattr, manager, "_exceptions"))
    code = getattr(getattr(type(manager), "__exit__", None), "__code__", None)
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
    return () if all(step.opname.endswith("CONST") and not step.argval for step in returned) else (BaseException,)


# A generator that is run item by item keeps Python's own `try` and `with`, and so does `except*`. A program's errors
# pass those by, so what they would catch or do is refused.


def catching(*caught: Any) -> contextlib.AbstractContextManager[None]:
    """Surrounds the body of a `try` that has handlers."""
    return current().catching(*errors.flattened(caught))


def mark() -> int:
    return current().fallible


@contextlib.contextmanager
def cleanup(fallible_before: int) -> Iterator[None]:
    """Surrounds a `finally` block."""
    trace = current()
    may_be_skipped = trace.fallible > fallible_before and not isinstance(sys.exception(), NOT_THE_USERS)
    before = (trace.effects, trace.journal.outer_writes)
    if fallible_before in trace.refused_failures and trace.fallible in trace.refused_failures:
        may_be_skipped = False
    yield
    is_refused = isinstance(sys.exception(), NOT_THE_USERS)  # already, and for a better reason
    if may_be_skipped and not is_refused and (trace.effects, trace.journal.outer_writes) != before:
        raise UnsupportedError(
            "This generator's cleanup is seen from outside, and a program would skip it if the code before it raised.",
            "move the `try` or `with` out of the generator.",
        )


@contextlib.contextmanager
def closing_generators() -> Iterator[None]:
    """Surrounds a whole trace. A generator that is left at a `yield` has converted code, which cannot outlive that."""
    trace = current()
    try:
        yield
        for generator in _suspended(trace):
            source, before = (
                Source.of(generator.gi_code, generator.gi_frame.f_lineno),
                (trace.effects, trace.journal.writes),
            )
            generator.close()
            if (trace.effects, trace.journal.writes) != before:
                cause = "This generator is left unfinished, and its cleanup would run whenever Python frees it."
                raise UnsupportedError(cause, "run it to its end, or call its `.close()`.", source=source)
    finally:
        for generator in _suspended(trace):
            with contextlib.suppress(Exception, Restart, Unreachable):
                generator.close()


def _suspended(trace: Trace) -> Iterator[Any]:
    made = [each for _, each in trace.births.values() if inspect.isgenerator(each)]
    return (each for each in made if inspect.getgeneratorstate(each) == inspect.GEN_SUSPENDED)


class context:
    """The wrapper around the manager of a `with`."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager = current_environment().resolved(manager)
        self._method = functools.partial(getattr if _is_entered_now(manager) else _method, manager)

    def __enter__(self) -> Any:
        result = self._method("__enter__")()
        self.guard, self.fallible = catching(_swallowed_by(self.manager)), mark()
        self.guard.__enter__()
        return result

    def __exit__(self, cls: Any, error: Any, traceback: Any) -> Any:
        self.guard.__exit__(None, None, None)
        if isinstance(error, NOT_THE_USERS):
            if _is_entered_now(self.manager):
                self.manager.__exit__(None, None, None)
            return False
        with cleanup(self.fallible):
            return self._method("__exit__")(cls, error, traceback)
