"""Tells the user's frames from the library's, and makes tracebacks that show the user's."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

import numpy as np

_RUNTIME = os.path.dirname(__file__) + os.sep
_NUMPY_AND_PYTHON = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (np, functools))
_COMPILER = getattr(importlib.util.find_spec("tostatic"), "origin", None)  # the runtime may be installed without it
OWN_FOLDERS = (_RUNTIME, os.path.dirname(_COMPILER) + os.sep) if _COMPILER else (_RUNTIME,)

GENERATED = _RUNTIME + "<generated>"  # the file name to compile generated Python under


@dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    function: str = "<converted>"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of(cls, code: CodeType, line: int | None = None) -> Source:
        return cls(code.co_filename, line or code.co_firstlineno, code.co_name)

    def traceback(self) -> TracebackType | None:
        """A traceback of one frame at this line. Debuggers and IPython need a real one, so code raises from there."""
        module, line = ast.parse("raise LookupError"), max(self.line, 1)
        for node in ast.walk(module.body[0]):
            vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)  # nothing to underline
        try:
            exec(compile(module, self.file, "exec").replace(co_name=self.function, co_qualname=self.function), {})
        except LookupError as error:
            return error.__traceback__ and error.__traceback__.tb_next
        return None


Caller = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
_call: Any = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731  (its body must be on its first line)


@functools.lru_cache(maxsize=1024)
def caller_at(source: Source | None) -> Caller:
    """A function that calls another from a frame at this line, which warnings and log records then name."""
    return _call if source is None else caller_in(_namespace_of(source.file), source)


def caller_in(namespace: dict[str, Any], source: Source) -> Caller:
    """The same, given the globals of the line. They hold its module's name, and the warnings that it has shown."""
    code = _call.__code__.replace(co_filename=source.file, co_name=source.function, co_firstlineno=max(source.line, 1))
    return FunctionType(code, namespace)


@functools.lru_cache(maxsize=1024)
def _namespace_of(file: str) -> dict[str, Any]:
    """The globals of the module with this file. A notebook's cell has none, and runs as `__main__`."""
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next((each for each in modules if each.get("__file__") == file), {"__name__": "__main__"})


def is_users(code: CodeType) -> bool:
    """Whether it is neither ours, NumPy's nor the standard library's."""
    if code.co_filename == "<string>":  # `exec`, `python -c`, or a method that `dataclass` or `namedtuple` wrote
        return not code.co_qualname.startswith("__create_fn__") and "_tuple_new" not in code.co_names
    return _is_users_file(code.co_filename)


@functools.lru_cache(maxsize=1024)
def _is_users_file(file: str) -> bool:
    numpy, python = _NUMPY_AND_PYTHON
    is_standard = file.startswith((python, "<frozen ")) and "-packages" not in file
    return not is_standard and not file.startswith((*OWN_FOLDERS, numpy))


def user_frame() -> FrameType | None:
    """The innermost one that is running."""
    frame = sys._getframe().f_back
    while frame and (frame.f_code.co_filename.startswith(OWN_FOLDERS) or not is_users(frame.f_code)):
        frame = frame.f_back
    return frame


def calling_line() -> Source:
    """The user's line that is running. A pool's thread may have none, and then it is the line that called us."""
    frame = user_frame() or sys._getframe()
    while frame.f_code.co_filename.startswith(OWN_FOLDERS) and frame.f_back:
        frame = frame.f_back
    return Source.of(frame.f_code, frame.f_lineno)


def filtered(traceback: TracebackType | None, source: Source | None = None) -> TracebackType | None:
    """The user's frames. Written code of the library's that comes after them stays too, as the fault may be in it.

    Given the `source` of the fault, it ends there instead.
    """
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    kept = None
    if source:
        entries = [entry for entry in entries if is_users(entry.tb_frame.f_code)]
        last = Source.of(entries[-1].tb_frame.f_code, entries[-1].tb_lineno) if entries else calling_line()
        kept = None if last == source else source.traceback()
    has_users = False
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        has_users = has_users or is_users(code)
        if is_users(code) or not (has_users or code.co_filename == GENERATED):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
