"""Turns an exception met while tracing into one that the program raises, if it gets there."""

from __future__ import annotations

import traceback
from pathlib import PurePath
from typing import Any, NoReturn

from tostatic_runtime.errors import ConversionError, Source, located
from tostatic_runtime.ops.effects import check

from ..boundary.host import call_on_host, text_operands
from ..state.text import Text
from ..state.trace import Trace, is_users, source_of
from ..state.values import is_primitive


def _user_lines(error: BaseException) -> list[Source]:
    return [source_of(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code)]


def last_user_line(error: BaseException) -> Source | None:
    return next(reversed(_user_lines(error)), None)


def for_the_user(error: ConversionError) -> ConversionError:
    """With the user's line, and no frames but theirs. Inside an installed package, that is the line that called it."""
    error.source = inner = error.source or last_user_line(error)
    callers = [source for source in _user_lines(error) if not _is_installed(source)]
    if inner and _is_installed(inner) and callers:
        error.source, error.args = callers[-1], (f"{error.args[0]} That is in `{inner.function}`, at {inner}.",)
    error.values, error.__context__ = (), None
    return error.with_traceback(error.source.traceback() if error.source else None)


def _is_installed(source: Source) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(source.file).parts)


def stage_raise(trace: Trace, error: BaseException) -> None:
    trace.source = source = last_user_line(error)
    try:
        trace.refuse_if_caught([type(error)])
        has_message = len(error.args) == 1 and isinstance(error.args[0], str | Text)
        if (error.args and not has_message) or vars(error) or error.__cause__:
            call_on_host(raise_in_full, (_parts(error), source), {})  # a saved program has only the check below
        message = error.args[0] if has_message else _as_text(error)
        template = message.template if isinstance(message, Text) else None if message is None else (message,)
        check(False, *text_operands(message), error=type(error), message=template)
    finally:
        trace.source = None


def _as_text(error: BaseException) -> str | None:
    is_known = all(map(is_primitive, [*error.args, *vars(error).values()]))
    return str(error) if error.args and is_known else None


def _parts(error: BaseException | None) -> Any:
    return error and (type(error), error.args, vars(error), _parts(error.__cause__))


def _rebuilt(cls: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any], cause: Any) -> BaseException:
    # An exception class of the user's ran its own __init__ while tracing.
    error = cls(*args) if cls.__module__ == "builtins" else cls.__new__(cls, *args)
    vars(error).update(fields)
    error.__cause__ = cause and _rebuilt(*cause)
    return error


def raise_in_full(parts: Any, source: Source) -> NoReturn:
    raise located(_rebuilt(*parts), source)
