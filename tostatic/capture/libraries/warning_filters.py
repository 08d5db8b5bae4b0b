"""`warnings.warn`, and the filters that converted code sets around it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.primitives.filters import Filters, installed_filters
from tostatic_runtime.tracebacks import OWN_FOLDERS, Caller, Source, caller_at, caller_in, is_users

from ..boundary.host import call_on_host
from ..control.host_calls import call_observer
from ..semantics.calls import call_converted
from ..semantics.replacements import replaces
from ..state.trace import current

Filter = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]


def _refuse(what: str) -> NoReturn:
    cause = f"A program does not warn of floating-point errors, so it cannot {what}."
    raise UnsupportedError(cause, "test the result with `np.isfinite`, or do this outside the converted function.")


class _WarningScope:
    """Stands for `warnings.catch_warnings`. Its filters hold while tracing, and for each `warn` inside it."""

    def __init__(self, *, record: bool = False, module: Any = None, action: Any = None, **options: Any) -> None:
        if record or module:
            _refuse("record warnings")
        _require_silent(action)
        self.action, self.options, self.real = action, options, warnings.catch_warnings()
        self.filters: list[Filter] = []

    def __enter__(self) -> None:
        self.scope = current().scope()
        self.real.__enter__()
        current().warning_scopes.append(self)
        if self.action:
            _filter(warnings.simplefilter, self.action, **self.options)

    def hides(self, warning: Warning) -> bool:
        """Whether the filters of the open blocks ignore it."""
        with warnings.catch_warnings(record=True, action="always") as shown:
            _apply(each for scope in current().warning_scopes for each in scope.filters)
            caller_at(current().where())(warnings.warn, (warning,), {})
        return not shown

    def all_filters(self) -> Filters:
        """Those of the open blocks."""
        with warnings.catch_warnings():
            warnings.resetwarnings()
            _apply(each for scope in current().warning_scopes for each in scope.filters)
            return installed_filters()

    def __exit__(self, *error: Any) -> None:
        current().warning_scopes.remove(self)
        self.real.__exit__(*error)


def _require_silent(action: Any = None, *_: Any) -> None:
    if action == "error":
        _refuse("turn warnings into errors")


def _filter(change: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _require_silent(kwargs.get("action"))
    _require_silent(*args)
    trace = current()
    if not trace.warning_scopes:
        call_on_host(change, args, kwargs)
    elif trace.warning_scopes[-1].scope != trace.scope():
        raise UnsupportedError("A filter of warnings is set on some paths only.", "set it first in its `with` block.")
    else:
        change(*args, **kwargs)
        trace.warning_scopes[-1].filters.append((change, args, kwargs))


def stage_warning(message: Any, category: Any = None, stacklevel: Any = 1, source: Any = None, **options: Any) -> None:
    """Stage `warnings.warn`, so that it names the line and the module that it would name in eager code."""
    filters = [each for scope in current().warning_scopes for each in scope.filters]
    callers, level = _converted_callers(), max(operator.index(stacklevel), 1)
    traced, further = callers[level - 1] if level <= len(callers) else None, level - len(callers)

    def warn(filters: Sequence[Filter], *args: Any) -> None:
        caller = traced or _running_caller(further)
        with warnings.catch_warnings() if filters else contextlib.nullcontext():
            _apply(filters)
            caller(warnings.warn, args, options)

    call_observer(warn, (filters, message, category), {})


def _apply(filters: Iterable[Filter]) -> None:
    for change, args, kwargs in filters:
        change(*args, **kwargs)


def _caller_for(frame: FrameType) -> Caller:
    return caller_in(frame.f_globals, Source.of(frame.f_code, frame.f_lineno))


def _converted_callers() -> list[Caller]:
    """One for each of the user's functions that is being traced, from the innermost. Each has many frames."""
    callers: list[Caller] = []
    innermost = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is call_converted.__code__:
            callers += [_caller_for(innermost)] if innermost else []
            innermost = None
        elif innermost is None and is_users(frame.f_code):
            innermost = frame
    return callers


def _running_caller(level: int) -> Caller:
    """For the frame that is this many calls above the program, which is running."""
    frames = [f for f, _ in traceback.walk_stack(sys._getframe()) if not f.f_code.co_filename.startswith(OWN_FOLDERS)]
    outside = list(itertools.dropwhile(lambda frame: not is_users(frame.f_code), frames)) or [sys._getframe()]
    return _caller_for(outside[min(level, len(outside)) - 1])


replaces(warnings.catch_warnings)(_WarningScope)
replaces(warnings.warn)(stage_warning)
for _change in (warnings.simplefilter, warnings.filterwarnings, warnings.resetwarnings):
    replaces(_change)(functools.partial(_filter, _change))
