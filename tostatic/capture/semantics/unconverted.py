"""Traces a function that is not rewritten, because it has no source or is marked `not_to_static`.

Its own statements run as they are, so it cannot branch on run-time values. What it reads from outside is still
guarded, since it gets stand-ins that pass each load and call on to the operators.
"""

from __future__ import annotations

import dis
import enum
import inspect
from types import CellType, FunctionType
from typing import Any

from tostatic_runtime.errors import RunTimeValueError, SourceError

from ...convert.source import nested_code
from ..boundary.environment import environment_of
from ..boundary.roles import is_library_class
from ..state.arrays import Traced
from ..state.forms import PLAIN_CONTAINERS, container_parts
from ..state.journal import CellVariable
from ..state.storage import will_write
from ..state.trace import current
from ..state.values import is_primitive
from . import attributes, calls, items
from .provenance import adopted
from .variables import Globals, load_global, store_slot


class Unconverted:
    def __init__(self, function: FunctionType, cells: dict[str, CellType], reason: str) -> None:
        self.function, self.cells, self.reason = function, cells, reason
        self.__code__, self.__name__ = function.__code__, function.__name__
        self.__defaults__: Any = None
        self.__kwdefaults__: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        code, trace = self.__code__, current()
        if any(
            i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
            for c in [code, *nested_code(code)]
            for i in dis.get_instructions(c)
        ):
            raise SourceError(
                f"`{self.__name__}` sets a global or imports, and cannot be converted: {self.reason}.", _CURE
            )
        first = {
            name: _stand_in(environment_of(trace).resolved(CellVariable(self.cells[name], name, 0).get()))
            for name in code.co_freevars
        }
        closure = {name: CellType(value) for name, value in first.items()}
        function = FunctionType(
            code, _RoutedGlobals(self.function.__globals__), None, _stand_in(self.__defaults__), tuple(closure.values())
        )
        function.__kwdefaults__ = self.__kwdefaults__
        try:
            result = function(*map(_stand_in, args), **{key: _stand_in(value) for key, value in kwargs.items()})
        except RunTimeValueError as error:
            cause = f"{error.args[0]} `{self.__name__}` is traced without being converted: {self.reason}."
            raise SourceError(cause, _CURE, source=error.source, values=error.values).with_traceback(
                error.__traceback__
            ) from None
        for name, cell in closure.items():
            if cell.cell_contents is not first[name]:
                store_slot(CellVariable(self.cells[name], name, -1), _real(cell.cell_contents))
        return adopted(_real(result))


_CURE = "define it in a file or a notebook cell, import that again, and leave `not_to_static` off it."


class _RoutedGlobals(dict[str, Any]):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(__builtins__=namespace.get("__builtins__"), __name__=namespace.get("__name__"))
        self.real: Globals = namespace.real if isinstance(namespace, _RoutedGlobals) else Globals(namespace)

    def __missing__(self, name: str) -> Any:
        return _stand_in(load_global(self.real, name))


def is_made_by_unconverted(fn: FunctionType) -> bool:
    return isinstance(fn.__globals__, _RoutedGlobals)


def _stand_in(value: Any) -> Any:
    if is_primitive(value) or isinstance(value, Traced | enum.Enum) or _is_needed_as_it_is(value):
        return value
    if parts := container_parts(value):
        inner = list(map(_stand_in, parts[1]))
        if any(a is not b for a, b in zip(inner, parts[1], strict=True)):
            return _Routed(value) if parts[0].is_mutable else parts[0].make(inner)
        if type(value) in PLAIN_CONTAINERS:
            will_write(value)  # it may, unseen
        return value
    return _Routed(value)


def _is_needed_as_it_is(value: Any) -> bool:
    """Whether it is a class that may serve as a dtype or in an `except`, where a proxy would not do."""
    return (
        inspect.isclass(value) and value is not type and (is_library_class(value) or issubclass(value, BaseException))
    )


def _real(value: Any) -> Any:
    if type(value) is _Routed:
        return object.__getattribute__(value, "target")
    if (parts := container_parts(value)) and id(value) not in current().storages:
        inner = list(map(_real, parts[1]))
        return parts[0].make(inner) if any(a is not b for a, b in zip(inner, parts[1], strict=True)) else value
    return value


def _forward(operation: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _stand_in(operation()(*map(_real, args), **{key: _real(value) for key, value in kwargs.items()}))

    return method


def _builtin(fn: Any) -> Any:
    return _forward(lambda: lambda *args: calls.invoke(fn, *args))


class _Routed:
    """A proxy that sends each use of its target through the operators."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    __getattribute__ = _forward(lambda: attributes.load_attribute)
    __setattr__ = _forward(lambda: attributes.store_attribute)
    __getitem__ = _forward(lambda: items.load_item)
    __setitem__ = _forward(lambda: items.store_item)
    __call__ = _forward(lambda: calls.invoke)
    __len__, __bool__ = _builtin(len), _builtin(bool)

    def __iter__(self) -> Any:
        return map(_stand_in, calls.invoke(list, _real(self)))

    def __enter__(self) -> Any:
        return _stand_in(calls.invoke(attributes.load_attribute(_real(self), "__enter__")))

    def __exit__(self, *error: Any) -> Any:
        return calls.invoke(attributes.load_attribute(_real(self), "__exit__"), *error)
