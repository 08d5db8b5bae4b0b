"""Turns an exception met while tracing into one that the program raises, if it gets there."""

from __future__ import annotations

import traceback
from typing import NoReturn

from tostatic_runtime.errors import Source, located
from tostatic_runtime.ops.effects import check

from .host import call_on_host
from .text import Text
from .trace import Trace, is_users, source_of


def last_user_line(error: BaseException) -> Source | None:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code)]
    return source_of(*frames[-1]) if frames else None


def stage_raise(trace: Trace, error: BaseException) -> None:
    trace.source = source = last_user_line(error)
    try:
        trace.refuse_if_caught([type(error)])
        message = error.args[0] if error.args else None
        if len(error.args) < 2 and not vars(error) and (not error.args or isinstance(message, str | Text)):
            template = message.template if isinstance(message, Text) else None if message is None else (message,)
            check(False, *(x.value for x in getattr(message, "operands", ())), error=type(error), message=template)
        else:
            call_on_host(_raise, (type(error), error.args, vars(error), source), {})
    finally:
        trace.source = None


def _raise(cls: type[BaseException], args: tuple[object, ...], fields: dict[str, object], source: Source) -> NoReturn:
    # An exception class of the user's ran its own __init__ while tracing.
    error = cls(*args) if cls.__module__ == "builtins" else cls.__new__(cls, *args)
    vars(error).update(fields)
    raise located(error, source)
