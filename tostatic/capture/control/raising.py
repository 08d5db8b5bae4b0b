"""Turns an exception met while tracing into one that the program raises, if it gets there."""

from __future__ import annotations

import inspect
import traceback
from pathlib import PurePath
from typing import Any, NoReturn

from tostatic_runtime.errors import ConversionError, Source, is_taken, located
from tostatic_runtime.ir import active
from tostatic_runtime.ops.primitives.effects import check
from tostatic_runtime.ops.primitives.exceptions import reraise
from tostatic_runtime.tracebacks import calling_line, is_users

from ..boundary.environment import environment_of
from ..boundary.host import call_on_host, text_operands
from ..boundary.tracer import covering_of
from ..state.exceptions import CaughtError, chain_of, fields_of, last_user_line, user_lines
from ..state.text import Text
from ..state.trace import NOT_THE_USERS, OWN_FOLDERS, CaptureFault, Trace, current
from ..state.values import is_primitive


def for_the_user(error: ConversionError, fn: Any) -> ConversionError:
    """`error`, located at the user's line. For a line in an installed package, that is the line that called it."""
    if error.source == calling_line():  # no line of `fn` was running
        error.source = last_user_line(error) or _definition(fn) or error.source
    inner, callers = error.source, [source for source in user_lines(error) if not _is_installed(source)]
    if inner and _is_installed(inner) and callers:
        error.source, error.args = callers[-1], (f"{error.args[0]} That is in `{inner.function}`, at {inner}.",)
    error.values, error.__context__ = (), None
    return error.with_traceback(None)


def _definition(fn: Any) -> Source | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return Source.of(code) if code and is_users(code) else None


def _is_installed(source: Source) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(source.file).parts)


def is_users_error(error: BaseException) -> bool:
    """Whether the traced code has raised it, rather than capture, or a signal that came while it was traced."""
    if isinstance(error, NOT_THE_USERS) or active.tracer is None:  # Ctrl-C may skip the end of an untraced block.
        return False
    if id(error) in current().handled:
        return True
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, AssertionError) and innermost.f_code.co_filename.startswith(OWN_FOLDERS):
        raise CaptureFault from error
    return isinstance(error, Exception | SystemExit | CaughtError)


def stage_raise(trace: Trace, error: BaseException) -> None:
    trace.source, raised = last_user_line(error), (type(error),)
    try:
        if isinstance(error, CaughtError):
            trace.emit(reraise, [error.real.value], {"classes": error.classes})
        elif any(is_taken(raised, catcher.classes) is not False for catcher in trace.staged_catchers):
            with covering_of(trace).raising(raised, error):
                check(False, error=type(error), message=None)
        else:
            with covering_of(trace).raising(raised):
                _raise_for_the_caller(trace, error)
    finally:
        trace.source = None


def _raise_for_the_caller(trace: Trace, error: BaseException) -> None:
    has_message = len(error.args) == 1 and isinstance(error.args[0], str | Text)
    has_more = fields_of(error) or chain_of(error) or inspect.isfunction(type(error).__new__)
    if (error.args and not has_message) or has_more or environment_of(trace).holds(error):
        call_on_host(raise_in_full, (error, trace.source), {})  # A saved program has only the check below.
    message = error.args[0] if has_message else _as_text(error)
    template = message.template if isinstance(message, Text) else None if message is None else (message,)
    check(False, *text_operands(message), error=type(error), message=template)


def _as_text(error: BaseException) -> str | None:
    fields = [value for name, value in fields_of(error).items() if name != "__notes__"]
    is_known = all(map(is_primitive, [*error.args, *fields]))
    return str(error) if (error.args or fields) and is_known else None


def raise_in_full(error: BaseException, source: Source | None) -> NoReturn:
    raise located(error, source)
