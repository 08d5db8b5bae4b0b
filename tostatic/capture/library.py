"""What converted code calls in the place of builtins, and of library functions that must see traced values."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import math
import operator
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.eager import grad, to_tensor, value_and_grad
from tostatic_runtime.errors import JoinError, UnsupportedError
from tostatic_runtime.ir import Kind

from ..convert.desugar import BINARY
from . import arithmetic, attributes, calls, copying, gradients, items, prelude, printing, sequences
from .arrays import Traced, eager_type
from .branches import as_condition, each_case, require
from .constants import constant
from .host import call_on_host
from .iteration import Cursor, Generator, Indexed, StagedRange, combined, indexed, list_of, python_iter
from .numpy_calls import as_operand, holds_traced
from .patterns import Run
from .provenance import adopted, refuse_if_outer
from .results import Opaque
from .storage import new
from .text import Text
from .trace import current
from .values import MISSING, is_primitive

LOG_METHODS = ("debug", "info", "warning", "error", "critical", "log")
_REPLACEMENTS: dict[int, Callable[..., Any]] = {}


def replaces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        _REPLACEMENTS.update(dict.fromkeys(map(id, functions), replacement))
        return replacement

    return register


def replacement_for(fn: Any) -> Callable[..., Any] | None:
    return _REPLACEMENTS.get(id(fn))


def _staged(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: calls.invoke(function, *args, **kwargs)


for _original, _python in {
    any: prelude.any_of,
    all: prelude.all_of,
    filter: prelude.filtered,
    math.prod: prelude.product,
    functools.reduce: prelude.reduce,
    itertools.accumulate: prelude.accumulate,
}.items():
    replaces(_original)(_staged(_python))  # type: ignore[arg-type]

for _name in BINARY.values():
    if not _name.startswith(("is_", "in_", "not_")):
        replaces(getattr(operator, _name))(lambda a, b, name=_name: arithmetic.binary(name)(a, b))

replaces(operator.getitem)(lambda holder, key: items.load_item(holder, key))
replaces(print)(lambda *args, **kwargs: printing.print_values(*args, **kwargs))
replaces(repr)(lambda value: printing.field(value, "r"))
replaces(format)(lambda value, spec="": printing.field(value, "", spec))
replaces(str)(lambda value="", *rest: str(value, *rest) if rest else printing.field(value, "s"))
replaces(bool)(lambda value=False: arithmetic.truth(value))
replaces(list)(lambda iterable=(): list_of(iterable))
replaces(tuple)(lambda iterable=(): tuple(list_of(iterable)))
replaces(slice)(slice)
replaces(super)(super)
replaces(sys.exit)(sys.exit)
replaces(callable)(callable)
replaces(functools.partial)(functools.partial)
replaces(value_and_grad)(value_and_grad)
replaces(grad)(lambda *args, **kwargs: gradients.grad(*args, **kwargs))
replaces(to_tensor)(lambda *args, **kwargs: gradients.to_tensor(*args, **kwargs))
replaces(setattr)(lambda owner, name, value: attributes.store_attribute(owner, str(name), value))
replaces(delattr)(lambda owner, name: attributes.store_attribute(owner, str(name), MISSING))
replaces(object.__setattr__)(lambda owner, name, value: attributes.store_plainly(owner, name, value))
replaces(vars)(lambda owner: attributes.load_attribute(owner, "__dict__"))

for _effect in (warnings.warn, *(getattr(logging, name) for name in LOG_METHODS)):
    replaces(_effect)(lambda *args, fn=_effect, **kwargs: call_on_host(fn, args, kwargs) or None)


def _number_function(function: Any, special: str) -> None:
    @each_case
    def apply(*args: Any, **kwargs: Any) -> Any:
        if args and (method := calls.special_method(args[0], special)):
            return method(*args[1:])
        if not holds_traced([args, kwargs]):
            return function(*(str(arg) if isinstance(arg, Text) else arg for arg in args), **kwargs)
        result = ops.call_numpy(function, args, kwargs)
        known = constant(current(), result.value) if isinstance(result, Traced) and result.kind is Kind.WEAK else None
        return result if known is None or result.tracking else known

    replaces(function)(apply)


for _function in (int, float, complex, abs, round, divmod, pow):
    _number_function(_function, f"__{_function.__name__}__")


@replaces(len)
@each_case
def _length(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.shape[0] if value.ndim else len(value)
    if method := calls.special_method(value, "__len__"):
        return method()
    if isinstance(value, Indexed):
        return value.length()
    sequences.check_readable(value)
    refuse_if_outer(value, "measured")
    return (
        sequences.length(value)
        if sequences.is_sequence(value)
        else len(str(value) if isinstance(value, Text) else value)
    )


@replaces(range)
@each_case
def _range(*bounds: Any) -> Any:
    numbers = list(map(sequences.as_int, bounds))
    known = [constant(current(), n.value) if isinstance(n, Traced) else n for n in numbers]
    return StagedRange(*numbers) if any(n is None for n in known) else range(*known)


@replaces(enumerate)
@each_case
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (source := indexed(iterable)) is None:
        return adopted(enumerate(python_iter(iterable), start))
    first = sequences.as_int(start)
    return combined([source], lambda k: (k if (first == 0) is True else k + first, source.at(k)))


@replaces(zip)
@each_case
def _zip(*iterables: Any, strict: bool = False) -> Any:
    if any(isinstance(each, Run) for each in iterables):  # zip(*pairs)
        rows = new(list(iterables))
        width = len(sequences.packed(rows).at(0))
        require(sequences.length(rows) > 0, ValueError, f"not enough values to unpack (expected {width}, got 0)")
        return iter([tuple(calls.invoke(prelude.mapped, operator.itemgetter(k), rows)) for k in range(width)])
    sources = list(map(indexed, iterables))
    found = [source for source in sources if source]
    if len(found) < len(sources):
        iterators = (
            iter(source) if source else python_iter(each) for source, each in zip(sources, iterables, strict=True)
        )
        return adopted(zip(*iterators, strict=strict))
    for position, source in enumerate(found[1:] if strict else (), start=2):
        require(
            source.length() == found[0].length(),
            ValueError,
            f"zip() argument {position} has a different length than argument 1",
        )
    return combined(found, lambda k: tuple(source.at(k) for source in found))


@replaces(map)
def _map(function: Any, *iterables: Any) -> Any:
    rows = _zip(*iterables)
    if not isinstance(rows, Cursor):
        return adopted(calls.invoke(function, *row) for row in rows)
    source = rows.take()
    return combined([source], lambda k: calls.invoke(function, *source.at(k)))


@replaces(reversed)
@each_case
def _reversed(sequence: Any) -> Any:
    if method := calls.special_method(sequence, "__reversed__"):
        return method()
    if isinstance(sequence, Cursor | Generator):
        raise TypeError("an iterator is not reversible")
    source = indexed(sequence) or indexed(list_of(sequence))
    assert source
    count = source.length()
    return Cursor(Indexed(lambda: count, lambda k: source.at(count - 1 - k), source.can_stage))


@replaces(iter)
@each_case
def _iter(iterable: Any) -> Any:
    if isinstance(iterable, Cursor):
        return iterable
    source = indexed(iterable)
    return Cursor(source) if source else adopted(python_iter(iterable))


@replaces(next)
def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, Generator):
        return calls.invoke(prelude.first, iterator, *default)
    return next(python_iter(iterator), *default)


def _extreme(function: Any) -> None:
    def apply(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
        values = args[0] if len(args) == 1 and not isinstance(args[0], Run) else args
        values = values if isinstance(values, Traced) else list_of(values)
        if key is None and default is MISSING and not isinstance(values, Traced) and all(map(is_primitive, values)):
            return function(values)
        return calls.invoke(prelude.extreme, values, key, default, function is max)

    replaces(function)(apply)


_extreme(min)
_extreme(max)


@replaces(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    again = copy.copy(iterable) if isinstance(iterable, Cursor | Generator) else iterable
    with current().section(staged=False) as attempt:
        try:
            return calls.invoke(prelude.total, iterable, start)
        except JoinError:  # a run-time number of arrays, added to a number
            attempt.keep = False
    return calls.invoke(prelude.total_of_arrays, again, start)


@replaces(sorted)
def _sorted(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    values = list_of(iterable)
    ranks = values if key is None else calls.invoke(prelude.mapped, key, values)
    if not holds_traced(ranks):
        for rank in ranks:
            refuse_if_outer(rank, "compared")
        return new([values[k] for k in sorted(range(len(values)), key=ranks.__getitem__, reverse=reverse)])
    keys = ops.call_numpy(np.array, (as_operand(ranks),), {})
    if keys.ndim != 1:
        raise UnsupportedError(
            "These items are sorted by run-time keys that are not single numbers.", "use `np.lexsort`."
        )
    require(as_condition(~np.any(keys != keys)), ValueError, "a converted function cannot sort by keys that are NaN")
    order = (
        keys.shape[0] - 1 - np.argsort(keys[::-1], kind="stable")[::-1] if reverse else np.argsort(keys, kind="stable")
    )
    return calls.invoke(prelude.picked, values, order)


def _collection(cls: Any) -> None:
    def make(iterable: Any = (), /, *args: Any, **kwargs: Any) -> Any:
        elements = iterable if isinstance(iterable, Mapping) else list_of(iterable)
        if cls is not collections.deque or args or kwargs:
            sequences.require_plain(elements)
        return adopted(cls(elements, *args, **kwargs))

    replaces(cls)(make)


for _cls in (set, frozenset, dict, collections.OrderedDict, collections.deque, collections.Counter):
    _collection(_cls)

replaces(collections.defaultdict)(lambda *args, **kwargs: new(collections.defaultdict(*args, **kwargs)))


@replaces(type)
@each_case
def _type(value: Any, *rest: Any) -> Any:
    if rest:
        return type(value, *rest)
    stand_ins = {
        Text: str,
        StagedRange: range,
        Opaque: getattr(value, "cls", None) if isinstance(value, Opaque) else None,
    }
    return stand_ins.get(type(value)) or eager_type(value)


@replaces(isinstance)
@each_case
def _isinstance(value: Any, classes: Any) -> bool:
    return isinstance(value, classes) if _type(value) is type(value) else issubclass(_type(value), classes)


@replaces(getattr)
def _getattr(owner: Any, name: Any, default: Any = MISSING) -> Any:
    try:
        return attributes.load_attribute(owner, str(name))
    except AttributeError:
        if default is MISSING:
            raise
        return default


@replaces(hasattr)
@each_case
def _hasattr(owner: Any, name: str) -> bool:
    return hasattr(_type(owner), name) if isinstance(owner, Traced) else _getattr(owner, name, _hasattr) is not _hasattr


@replaces(id)
def _id(value: Any) -> int:
    current().outside.pin_identity(value)
    return id(value)


replaces(copy.copy)(lambda value: copying.copy_of(value, None))
replaces(copy.deepcopy)(lambda value, memo=None: copying.copy_of(value, {}))
replaces(dataclasses.replace)(lambda instance, /, **changes: copying.replace(instance, changes))
replaces(dataclasses.asdict)(lambda instance: copying.as_dict(instance))
replaces(dataclasses.fields)(dataclasses.fields)
replaces(dataclasses.is_dataclass)(dataclasses.is_dataclass)
