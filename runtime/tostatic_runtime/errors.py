"""The errors that tostatic raises on its own account, and the way any error is pinned to a user's line."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from .tracebacks import Source as Source
from .tracebacks import calling_line, filtered

P = ParamSpec("P")
R = TypeVar("R")


def located(error: BaseException, source: Source | None) -> BaseException:
    """`error` as if the user's line had raised it, with no library frames."""
    if isinstance(error, ConversionError):
        error.source = source or calling_line()
    return error if source is None else error.with_traceback(source.traceback())


class LoadError(ValueError):
    """A file that is damaged, foreign, too new or past the loader's limits, or that needs a missing custom op."""


class HostCallCure(str):
    """A cure that recommends `ts.host_call`. It is replaced where a gradient is wanted, since that passes none."""


class ConversionError(Exception):
    """Code that cannot become a static program. The message gives the user's line, the cause and a cure."""

    _cure = ""
    source: Source | None = None
    mentions_unrolling = False  # its cause already says that a loop was too long to unroll
    values: tuple[Any, ...] = ()  # the IR values at fault, so that capture can try again with them constant

    def __init__(self, cause: str, cure: str = "", *, source: Source | None = None, values: tuple[Any, ...] = ()):
        super().__init__(cause)
        self._cure, self.source, self.values = cure, source or calling_line(), values

    @property
    def cure(self) -> str:
        """Read from the message, which is all that an error raised by a running program has."""
        return str(self).partition("\nCure: ")[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"_cure": self._cure, "source": self.source}

    def __str__(self) -> str:
        lines = [*self.args]
        if self.source and not any('\n  File "' in line for line in lines):  # a running program's message has it
            lines.append(f'  File "{self.source.file}", line {self.source.line}, in {self.source.function}')
            if text := linecache.getline(self.source.file, self.source.line).strip():
                lines.append(f"    {text}")
        if self._cure:
            lines.append(f"Cure: {self._cure}")
        return "\n".join(lines)


def hide_library_frames(error: BaseException) -> None:
    """For the handler of an entry point, which then uses a bare `raise`, since that adds no frame."""
    error.with_traceback(filtered(error.__traceback__, error.source if isinstance(error, ConversionError) else None))


def without_library_frames(function: Callable[P, R]) -> Callable[P, R]:
    """For an entry point: its errors show the user's frames and the line at fault."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_library_frames(error)
            raise

    return run


def with_cleanup(function: Callable[P, Iterator[R]]) -> Callable[P, AbstractContextManager[R]]:
    """`contextmanager` for a generator that only cleans up, and that a user's exception may pass.

    That one assigns to the exception's `__traceback__`, which fails for a frozen dataclass.
    """
    return functools.wraps(function)(lambda *args, **kwargs: _Cleanup(function(*args, **kwargs)))


class _Cleanup(AbstractContextManager[R]):
    def __init__(self, generator: Iterator[R]) -> None:
        self.generator = generator

    def __enter__(self) -> R:
        return next(self.generator)

    def __exit__(self, *error: object) -> None:
        next(self.generator, None)


class JoinError(ConversionError):
    """A variable differs between two paths in a way that one program cannot hold."""


class RunTimeValueError(ConversionError):
    """Python needs a value while tracing that is known only when the program runs."""


class AliasError(ConversionError):
    """A write may or may not be seen through another name, and that name is read later."""


class UnsupportedError(ConversionError):
    """A call or a construct whose behaviour a program cannot reproduce."""


class TypeChangeError(UnsupportedError, ValueError):
    """Raised by a running program, on data for which the result would have a type that it is not made for."""


class SourceError(ConversionError):
    """A function whose source is missing, or is no longer the code that was loaded."""


class LimitError(ConversionError):
    """Unrolling, nesting or recapture went past its limit."""


class IntegerLimitError(OverflowError):
    """A Python int has passed 64 bits in a running program."""


INTEGER_LIMIT = "a Python int in a converted function must fit in 64 bits"


def in_units(count: float) -> str:
    """A number of bytes, for a message."""
    units = [(2**40, "TB"), (2**30, "GB"), (2**20, "MB"), (2**10, "KB")]
    return next((f"{count / unit:.1f} {name}" for unit, name in units if count >= unit), f"{count:.0f} bytes")


def in_64_bits(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise IntegerLimitError(INTEGER_LIMIT)
    return number


class GradientError(ConversionError, RuntimeError):
    """A gradient that cannot be computed, or that would be lost."""


# The undecorated function would not raise these, so no `except` inside it may take them.
NOT_CAUGHT = (ConversionError, IntegerLimitError)


def is_wildcard(raised: type[BaseException]) -> bool:
    """Whether an op that declares this class may raise any subclass of it."""
    return raised in (Exception, BaseException)


def takes(caught: tuple[type[BaseException], ...], cls: type[BaseException]) -> bool:
    """Whether `except caught` in a converted function takes an error of exactly this class."""
    return issubclass(cls, caught) and not issubclass(cls, NOT_CAUGHT)


def is_taken(raised: Iterable[type[BaseException]], caught: tuple[type[BaseException], ...]) -> bool | None:
    """Whether `except caught` takes an error of an op that declares the classes `raised`. None if it depends."""

    def of_one(cls: type[BaseException]) -> bool | None:
        if is_wildcard(cls):  # it may be a refusal, so it is never sure to be taken
            return None if any(issubclass(each, cls) or issubclass(cls, each) for each in caught) else False
        return takes(caught, cls)

    answers = set(map(of_one, raised)) or {False}
    return answers.pop() if len(answers) == 1 else None
