"""The errors that tostatic raises on its own account, and the way any error is pinned to a user's line."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    function: str = "<converted>"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def traceback(self) -> TracebackType | None:
        """A traceback of one frame that stands at this line, although no Python ran there."""
        code = compile("raise LookupError", self.file, "exec")
        try:
            exec(code.replace(co_firstlineno=max(self.line, 1), co_name=self.function), {})
        except LookupError as error:
            frame = error.__traceback__.tb_next.tb_frame  # type: ignore[union-attr]
        return TracebackType(None, frame, -1, self.line)


def located(error: BaseException, source: Source | None) -> BaseException:
    """`error` as if the user's line had raised it, with no library frames."""
    return error if source is None else error.with_traceback(source.traceback())


class LoadError(ValueError):
    """A file that is damaged, foreign, too new or past the loader's limits, or that needs a missing custom op."""


class ConversionError(Exception):
    """Code that cannot become a static program. The message gives the user's line, the cause and a cure."""

    _cure = ""
    source: Source | None = None
    values: tuple[Any, ...] = ()  # the IR values at fault, so that capture can try again with them constant

    def __init__(self, cause: str, cure: str = "", *, source: Source | None = None, values: tuple[Any, ...] = ()):
        super().__init__(cause)
        self._cure, self.source, self.values = cure, source, values

    @property
    def cure(self) -> str:
        """Read from the message, which is all that an error raised by a running program has."""
        return str(self).partition("\nCure: ")[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"_cure": self._cure, "source": self.source}

    def __str__(self) -> str:
        lines = [*self.args]
        if self.source:
            lines.append(f'  File "{self.source.file}", line {self.source.line}, in {self.source.function}')
            if text := linecache.getline(self.source.file, self.source.line).strip():
                lines.append(f"    {text}")
        if self._cure:
            lines.append(f"Cure: {self._cure}")
        return "\n".join(lines)


def without_library_frames(function: Callable[P, R]) -> Callable[P, R]:
    """For an entry point: a ConversionError that it raises shows the caller's frames and the line at fault alone."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ConversionError as error:
            last = error.__traceback__
            while last and last.tb_next:
                last = last.tb_next
            stands_for_a_line = last is not None and last.tb_lasti == -1
            error.__traceback__ = error.source.traceback() if error.source else last if stands_for_a_line else None
            raise  # which adds no frame

    return run


class JoinError(ConversionError):
    """A variable differs between two paths in a way that one program cannot hold."""


class RunTimeValueError(ConversionError):
    """Python needs a value while tracing that is known only when the program runs."""


class AliasError(ConversionError):
    """A write may or may not be seen through another name, and that name is read later."""


class UnsupportedError(ConversionError):
    """A call or a construct whose behaviour a program cannot reproduce."""


class SourceError(ConversionError):
    """A function whose source is missing, or is no longer the code that was loaded."""


class LimitError(ConversionError):
    """Unrolling, recursion or recapture went past its limit."""


class GradientError(ConversionError, RuntimeError):
    """A gradient that cannot be computed, or that would be lost."""
