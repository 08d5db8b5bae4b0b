"""Turns an exception met while tracing into one that the program raises, if it gets there."""

from __future__ import annotations

import inspect
import traceback
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NoReturn

from tostatic_runtime.errors import ConversionError, Source, located
from tostatic_runtime.ops.primitives.effects import check
from tostatic_runtime.tracebacks import calling_line, is_users

from ...convert import is_converted
from ..boundary.environment import current_environment, environment_of
from ..boundary.host import call_on_host, text_operands
from ..state.text import Deferred, Text
from ..state.trace import Trace
from ..state.values import MISSING, is_primitive

# A failed lookup's object is only a hint for "Did you mean", and `__new__` sets what an ExceptionGroup holds.
_NOT_COPIED = (AttributeError, NameError, BaseExceptionGroup, BaseException)


def _user_lines(error: BaseException) -> list[Source]:
    frames = traceback.walk_tb(error.__traceback__)
    return [Source.of(frame.f_code, line) for frame, line in frames if is_users(frame.f_code)]


def last_user_line(error: BaseException) -> Source | None:
    return next(reversed(_user_lines(error)), None)


def for_the_user(error: ConversionError, fn: Any) -> ConversionError:
    """`error`, located at the user's line. For a line in an installed package, that is the line that called it."""
    if error.source == calling_line():  # no line of `fn` was running
        error.source = last_user_line(error) or _definition(fn) or error.source
    inner, callers = error.source, [source for source in _user_lines(error) if not _is_installed(source)]
    if inner and _is_installed(inner) and callers:
        error.source, error.args = callers[-1], (f"{error.args[0]} That is in `{inner.function}`, at {inner}.",)
    error.values, error.__context__ = (), None
    return error.with_traceback(None)


def _definition(fn: Any) -> Source | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return Source.of(code) if code and is_users(code) else None


def _is_installed(source: Source) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(source.file).parts)


def stage_raise(trace: Trace, error: BaseException) -> None:
    trace.source = last_user_line(error)
    try:
        trace.refuse_if_caught([type(error)])
        has_message = len(error.args) == 1 and isinstance(error.args[0], str | Text)
        has_more = _fields(error) or _chain(error) or inspect.isfunction(type(error).__new__)
        has_more = has_more or environment_of(trace).holds(error)
        if (error.args and not has_message) or has_more:
            # A saved program has only the check below.
            call_on_host(raise_in_full, (_deferred(error), trace.source), {})
        message = error.args[0] if has_message else _as_text(error)
        template = message.template if isinstance(message, Text) else None if message is None else (message,)
        check(False, *text_operands(message), error=type(error), message=template)
    finally:
        trace.source = None


def _as_text(error: BaseException) -> str | None:
    fields = [value for name, value in _fields(error).items() if name != "__notes__"]
    is_known = all(map(is_primitive, [*error.args, *fields]))
    return str(error) if (error.args or fields) and is_known else None


def _fields(error: BaseException) -> dict[str, Any]:
    """The attributes of an exception, including slots and those of built-in classes, such as `filename`."""
    fields = dict(vars(error))
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and cls not in _NOT_COPIED and hasattr(error, name):
                value = getattr(error, name)
                if value is not None or cls.__module__ != "builtins":  # to these, None is not the same as unset
                    fields[name] = value
    return fields


def _chain(error: BaseException) -> dict[str, Any]:
    """The `__cause__` and `__context__` to restore. A context from the caller is left out: it differs between calls."""
    handler = error.__context__ and error.__context__.__traceback__
    is_own = handler and is_converted(handler.tb_frame.f_code) and is_users(handler.tb_frame.f_code)
    chain = {"__context__": error.__context__} if is_own else {}
    if error.__cause__ or (is_own and error.__suppress_context__):
        chain["__cause__"] = error.__cause__
    return chain


def _deferred(value: Any, above: tuple[int, ...] = ()) -> Any:
    """`value`, where each exception that the function made is made anew whenever the program raises."""
    if type(value) in (list, tuple) and any(isinstance(item, BaseException | list | tuple) for item in value):
        return value if id(value) in above else type(value)(_deferred(item, (*above, id(value))) for item in value)
    if not isinstance(value, BaseException) or current_environment().holds(value):
        return value
    if id(value) in above:
        return None
    above, fields = (*above, id(value)), _fields(value) | _chain(value)
    fields = {name: _deferred(field, above) for name, field in fields.items()}
    return Deferred(_rebuilt, (type(value), _deferred(value.args, above), fields, last_user_line(value)))


def _rebuilt(cls: Any, args: tuple[Any, ...], fields: dict[str, Any], source: Source | None) -> Any:
    """Rebuild an exception without its `__new__` and `__init__`, which ran while tracing and left `fields`."""
    base = cls
    while base.__module__ != "builtins":
        base = base.__base__
    error = base.__new__(cls, *args)
    for name, value in {"args": args, **fields}.items():
        if value is not MISSING:  # it was set on other paths only
            BaseException.__setattr__(error, name, value)
    return located(error, source)


def raise_in_full(error: BaseException, source: Source | None) -> NoReturn:
    raise located(error, source)
