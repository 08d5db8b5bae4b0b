"""Exceptions as traced values: those that converted code makes, and stand-ins for those of the running program."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from tostatic_runtime.errors import Source, is_wildcard, located
from tostatic_runtime.ir import Errors
from tostatic_runtime.tracebacks import is_users

from ...convert import is_converted
from .forms import ContainerForm
from .text import Deferred
from .trace import current
from .values import MISSING, Opaque

# A failed lookup's object is only a hint for "Did you mean", and `__new__` sets what an ExceptionGroup holds.
_NOT_COPIED = (AttributeError, NameError, BaseExceptionGroup, BaseException)


class CaughtError(BaseException):
    """Stands for an error of the running program, which is of one of the `classes`, as `Op.raises` gives them."""

    def __init__(self, real: Opaque, classes: Errors) -> None:
        self.real, self.classes = real, classes

    @property
    def exact_class(self) -> type[BaseException] | None:
        return self.classes[0] if len(self.classes) == 1 and not is_wildcard(self.classes[0]) else None


def user_lines(error: BaseException) -> list[Source]:
    frames = traceback.walk_tb(error.__traceback__)
    return [Source.of(frame.f_code, line) for frame, line in frames if is_users(frame.f_code)]


def last_user_line(error: BaseException) -> Source | None:
    return next(reversed(user_lines(error)), None)


def fields_of(error: BaseException) -> dict[str, Any]:
    """The attributes of an exception, including slots and those of built-in classes, such as `filename`."""
    fields = dict(vars(error))
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and cls not in _NOT_COPIED and hasattr(error, name):
                value = getattr(error, name)
                if value is not None or cls.__module__ != "builtins":  # to these, None is not the same as unset
                    fields[name] = value
    return fields


def chain_of(error: BaseException) -> dict[str, Any]:
    """The `__cause__` and `__context__` to restore. A context from the caller is left out: it differs between calls."""
    handler = error.__context__ and error.__context__.__traceback__
    in_generator = handler and is_converted(handler.tb_frame.f_code) and is_users(handler.tb_frame.f_code)
    is_own = in_generator or id(error.__context__) in current().handled
    chain = {"__context__": error.__context__} if is_own else {}
    if error.__cause__ or (is_own and error.__suppress_context__):
        chain["__cause__"] = error.__cause__
    return chain


@dataclass(frozen=True)
class ExceptionForm(ContainerForm):
    """The class of an exception, the names of its fields, and as `option` its line, or a stand-in's classes."""

    chained: tuple[Any, ...] = ()  # the identities of its cause and its context, which cannot be unions
    is_mutable = False

    def identity(self) -> Any:
        return self.cls, self.keys, self.option, self.chained

    def make(self, children: Sequence[Any]) -> Any:
        if self.cls is CaughtError:
            return CaughtError(children[0], self.option)
        made = _rebuilt(self.cls, children[0], dict(zip(self.keys, children[1:], strict=True)), self.option)
        current().handled.update({id(each): each for each in (made, made.__context__) if each is not None})
        return made


def exception_parts(error: BaseException) -> tuple[ExceptionForm, Sequence[Any]]:
    if isinstance(error, CaughtError):
        return ExceptionForm(CaughtError, option=error.classes), [error.real]
    fields = fields_of(error) | (chain := chain_of(error))
    chained = tuple(map(_chained_identity, chain.values()))
    form = ExceptionForm(type(error), tuple(fields), last_user_line(error), chained=chained)
    return form, [error.args, *fields.values()]


def _chained_identity(error: BaseException | None) -> Any:
    return id(error) if error is None or current().environment.holds(error) else exception_parts(error)[0].identity()


def deferred(value: Any, above: tuple[int, ...] = ()) -> Any:
    """`value`, where each exception that the function made is made anew whenever the program needs it."""
    if type(value) in (list, tuple) and any(isinstance(item, BaseException | list | tuple) for item in value):
        return value if id(value) in above else type(value)(deferred(item, (*above, id(value))) for item in value)
    if isinstance(value, CaughtError):
        return value.real
    if not isinstance(value, BaseException) or current().environment.holds(value):
        return value
    if id(value) in above:
        return None
    above, fields = (*above, id(value)), fields_of(value) | chain_of(value)
    fields = {name: deferred(field, above) for name, field in fields.items()}
    return Deferred(_rebuilt, (type(value), deferred(value.args, above), fields, last_user_line(value)))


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
