"""Everything that converted code calls. It knows this module as `_ts_`."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.errors import UnsupportedError

from .boundary.environment import current_environment
from .boundary.guards import Unread
from .control.branches import cases, if_
from .libraries.declarations import base_class
from .semantics import arithmetic, attributes, calls, items, sequences
from .semantics.arithmetic import in_, is_, truth
from .semantics.contexts import catching, cleanup, context, finally_, mark, raise_, try_, with_
from .semantics.iteration import StagedGenerator, for_, list_of, negation, python_iter, unpack, while_
from .semantics.matching import has_fields, has_keys, is_sequence, matched, matched_field, other_items
from .semantics.printing import field, text
from .semantics.variables import Globals, load_global, read, read_free, store_slot
from .state.arrays import Traced, plain_type
from .state.journal import CellVariable
from .state.storage import new
from .state.trace import NOT_THE_USERS, current
from .state.values import BEFORE_TRACING, DEAD, MISSING, ScalarUnion, next_serial

# The operators that other modules define.
__all__ = ["DEAD", "NOT_THE_USERS", "catching", "cleanup", "context", "field", "for_", "has_fields", "has_keys"]
__all__ += ["is_sequence", "mark", "matched", "matched_field", "new", "other_items", "python_iter", "text", "unpack"]
__all__ += ["base_class", "finally_", "raise_", "read_free", "try_", "while_", "with_"]

Cells = Callable[[], Any]
ANY_ERROR = BaseException
key = np.s_
generator = StagedGenerator

globals().update({name: arithmetic.binary(name) for name in arithmetic.BINARY_OPERATORS})
globals().update({name: arithmetic.unary(name) for name in arithmetic.UNARY_OPERATORS})


def is_not(a: Any, b: Any) -> bool | Traced:
    return negation(is_(a, b))


def not_in(item: Any, container: Any) -> bool | Traced:
    return negation(in_(item, container))


def none_of(*conditions: Any) -> bool | Traced:
    tests = list(map(truth, conditions))
    if any(test is True for test in tests):
        return False
    unknown: list[Any] = [test for test in tests if test is not False]
    return negation(functools.reduce(lambda a, b: a | b, unknown)) if unknown else True


def and_then(first: Any, rest: Callable[[], Any]) -> Any:
    return _whole_or_cases(first, lambda value: if_(truth(value), rest, lambda: False if _is_bool(value) else value))


def or_else(first: Any, rest: Callable[[], Any]) -> Any:
    return _whole_or_cases(first, lambda value: if_(truth(value), lambda: True if _is_bool(value) else value, rest))


def _whole_or_cases(first: Any, use: Callable[[Any], Any]) -> Any:
    """`cases`, but a scalar union stays whole, or a chain of tests would be traced for each combination of types."""
    return use(first) if isinstance(first, ScalarUnion) else cases(first, use)


def _is_bool(value: Any) -> bool:
    return isinstance(value, Traced) and plain_type(value) is bool


def python_truth(condition: bool | Traced) -> bool:
    """The truth test of a branch that is never staged, as in a generator."""
    return bool(condition)


def call(fn: Any) -> Callable[..., Any]:
    return functools.partial(calls.invoke, fn)


def spread(iterable: Any) -> Any:
    return iterable if type(iterable) is tuple else list_of(iterable)


def spread_items(mapping: Any) -> Any:
    """The operand of `**`, as one real dict."""

    def as_dict(option: Any) -> Any:
        sequences.require_plain(option)
        keys = list_of(calls.invoke(attributes.load_attribute(option, "keys")))
        return new({name: items.load_item(option, name) for name in keys})

    merged = cases(mapping, as_dict)
    sequences.require_plain(merged)
    return merged


def set_of(elements: StagedGenerator) -> Any:
    return calls.invoke(set, elements)


def dict_of(pairs: StagedGenerator) -> Any:
    return calls.invoke(dict, pairs)


def as_lambda(function: FunctionType, defaults: tuple[Any, ...], keyword_defaults: dict[str, Any]) -> FunctionType:
    made = FunctionType(function.__code__, function.__globals__, "<lambda>", defaults or None, function.__closure__)
    made.__kwdefaults__ = keyword_defaults or None
    return made


def module(name: str, package: str | None) -> Any:
    """An imported module. Each call looks for it in `sys.modules` again, as `import` does."""
    name, env = importlib.util.resolve_name(name, package), current_environment()
    found, modules = importlib.import_module(name), env.guards.follow("object", sys.modules, label="sys.modules")
    return env.read("lookup", (name, MISSING), modules, label=name, found=found)


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} cannot be converted.", "move it out of the converted function.")


def _variables(cells: Cells) -> Iterator[CellVariable]:
    births = current().births
    for name, cell in zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True):
        yield CellVariable(cell, name, births.get(id(cell), (BEFORE_TRACING,))[0])


def declare(cells: Cells) -> None:
    """On entry to a function, register those of its variables that its blocks may write."""
    for variable in _variables(cells):
        current().births[id(variable.cell)] = next_serial(), variable.cell
        variable.set(variable.get())


def writes(cells: Cells) -> None:
    for variable in _variables(cells):
        current().journal.record(variable)


def assigned(cells: Cells) -> None:
    """After a statement that has bound these free variables."""
    for variable in _variables(cells):
        current_environment().accesses.write_slot(variable)


def assign(cells: Cells, value: Any) -> Any:
    for variable in _variables(cells):
        store_slot(variable, value)
    return value


def assign_global(namespace: Globals, name: str, value: Any) -> Any:
    setattr(namespace, name, value)
    return value


def forget(cells: Cells) -> None:
    assign(cells, DEAD)


def clear(cells: Cells) -> None:
    assign(cells, MISSING)


def unbind(cells: Cells) -> None:
    (variable,) = _variables(cells)
    read(variable.get(), variable.name)
    clear(cells)


def _target(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "target")


class at:
    """`at(x).name` and `at(x)[key]`, to load, store or delete."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        return attributes.load_attribute(_target(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes.store_attribute(_target(self), name, value)

    def __delattr__(self, name: str) -> None:
        attributes.store_attribute(_target(self), name, MISSING)

    def __getitem__(self, key: Any) -> Any:
        return items.load_item(_target(self), key)

    def __setitem__(self, key: Any, value: Any) -> None:
        items.store_item(_target(self), key, value)

    def __delitem__(self, key: Any) -> None:
        items.store_item(_target(self), key, MISSING)


class peek(at):
    """`at` on the way to an `append`: it leaves an outer list or dict unread, and so unguarded."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        target = _target(self)
        if isinstance(target, Globals):
            return load_global(target, name, peek=True)
        if isinstance(target, Unread) and type(target.real) is list and name in ("append", "extend"):
            return lambda value: items.call_method(target, name, [value], {})
        return attributes.load_attribute(target, name, peek=True)

    def __getitem__(self, key: Any) -> Any:
        return items.load_item(_target(self), key, peek=True)
