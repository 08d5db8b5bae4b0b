"""Turns an exception met while tracing into one that the program raises, if it gets there."""

from __future__ import annotations

import traceback
from typing import Any, NoReturn

from tostatic_runtime.errors import Source, located
from tostatic_runtime.ops.effects import check

from ..boundary.host import call_on_host
from ..state.text import Text
from ..state.trace import Trace, is_users, source_of


def last_user_line(error: BaseException) -> Source | None:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code)]
    return source_of(*frames[-1]) if frames else None


def stage_raise(trace: Trace, error: BaseException) -> None:
    trace.source = source = last_user_line(error)
    try:
        trace.refuse_if_caught([type(error)])
        message = error.args[0] if error.args else None
        is_plain = len(error.args) < 2 and not vars(error) and error.__cause__ is None
        if is_plain and (not error.args or isinstance(message, str | Text)):
            template = message.template if isinstance(message, Text) else None if message is None else (message,)
            check(False, *(x.value for x in getattr(message, "operands", ())), error=type(error), message=template)
        else:
            call_on_host(_raise, (_parts(error), source), {})
    finally:
        trace.source = None


def _parts(error: BaseException | None) -> Any:
    return error and (type(error), error.args, vars(error), _parts(error.__cause__))


def _rebuilt(cls: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any], cause: Any) -> BaseException:
    # An exception class of the user's ran its own __init__ while tracing.
    error = cls(*args) if cls.__module__ == "builtins" else cls.__new__(cls, *args)
    vars(error).update(fields)
    error.__cause__ = cause and _rebuilt(*cause)
    return error


def _raise(parts: Any, source: Source) -> NoReturn:
    raise located(_rebuilt(*parts), source)
