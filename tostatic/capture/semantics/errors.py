"""What a handler may ask of an error of the running program: its class, and its text."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

from tostatic_runtime.errors import HostCallCure, UnsupportedError, is_taken, is_wildcard, takes
from tostatic_runtime.ir import Errors
from tostatic_runtime.ops.primitives.exceptions import error_matches

from ..boundary.host import call_on_host, tested_on_host
from ..state.arrays import Traced, handle
from ..state.exceptions import CaughtError
from ..state.text import Deferred, Text
from ..state.trace import current
from .replacements import loads_attributes, stores_attributes

_HOLD_MORE_THAN_TEXT = (KeyError, OverflowError, KeyboardInterrupt)


@dataclass(frozen=True, eq=False)
class ErrorClass:
    """Stands for the class of such an error, where it may be one of several."""

    error: CaughtError

    def __eq__(self, other: object) -> Any:
        if isinstance(other, ErrorClass):
            return other.error is self.error or _refuse("is compared with another by its class")
        if not (isinstance(other, type) and issubclass(other, BaseException)):
            return False
        if any(map(is_wildcard, self.error.classes)):
            return tested_on_host(_is_exactly, self.error, other)
        narrower = tuple(cls for cls in self.error.classes if cls is not other and issubclass(cls, other))
        return other in self.error.classes and matches(self.error, (other,)) & (matches(self.error, narrower) ^ True)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> NoReturn:
        _refuse("is looked up by its class", "use `isinstance` or `issubclass`.")


def _is_exactly(error: BaseException, cls: type) -> bool:
    return type(error) is cls


def flattened(classes: Any) -> Errors:
    """The classes of an `except` clause."""
    return tuple(cls for each in classes for cls in flattened(each)) if isinstance(classes, tuple) else (classes,)


def matches(error: BaseException, classes: Errors) -> bool | Traced:
    """Whether `except classes` takes it."""
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    if not isinstance(error, CaughtError):
        return takes(classes, type(error))
    answer = is_taken(error.classes, classes)
    return (
        handle(*current().emit(error_matches, [error.real.value], {"classes": classes})) if answer is None else answer
    )


def is_instance(error: CaughtError, classes: Any) -> bool | Traced:
    given = flattened(getattr(classes, "__args__", classes))
    return object in given or matches(error, tuple(cls for cls in given if issubclass(cls, BaseException)))


def class_of(error: BaseException) -> Any:
    return (error.exact_class or ErrorClass(error)) if isinstance(error, CaughtError) else type(error)


def exc_info() -> tuple[Any, ...]:
    error = sys.exception()
    return (class_of(error), error, error.__traceback__) if error else (None, None, None)


def text_of(value: CaughtError | ErrorClass, conversion: str, spec: str) -> Text:
    operand = value.real if isinstance(value, CaughtError) else Deferred(type, (value.error.real,))  # type: ignore[arg-type]
    return Text(((0, conversion, spec),), (operand,))


@loads_attributes(CaughtError)
def _attribute(error: CaughtError, name: str) -> Any:
    if name == "__class__":
        return class_of(error)
    if name == "add_note":
        return functools.partial(_add_note, error)
    if name == "args" and not any(is_wildcard(cls) or issubclass(cls, _HOLD_MORE_THAN_TEXT) for cls in error.classes):
        return (text_of(error, "s", ""),)
    _refuse(f"is asked for `.{name}`")


def _add_note(error: CaughtError, note: Any) -> None:
    call_on_host(BaseException.add_note, (error, note), {})


@stores_attributes(CaughtError)
def _store(error: CaughtError, name: str, value: Any) -> None:
    _refuse(f"is given a `.{name}`")


@loads_attributes(ErrorClass)
def _class_attribute(cls: ErrorClass, name: str) -> Any:
    if name != "__name__":
        _refuse(f"is asked for the `.{name}` of its class")
    return Text(((0, "class", ""),), (cls.error.real,))


def _refuse(use: str, cure: str = "") -> NoReturn:
    default = HostCallCure("read its class or its text, or pass it to `ts.host_call`.")
    raise UnsupportedError(f"An error that only the running program has {use}.", cure or default)
