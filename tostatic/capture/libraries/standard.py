"""What converted code calls in the place of builtins, and of library functions that must see traced values."""

from __future__ import annotations

import bisect
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import logging
import math
import operator
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind

from ..control.branches import each_case
from ..prelude import basics, callbacks, searching
from ..semantics import arithmetic, calls, errors, items, printing, sequences, tables, unions
from ..semantics.exposure import will_compare, will_dispatch_on
from ..semantics.iteration import Indexed, StagedGenerator, list_of, negation
from ..semantics.operands import holds_traced
from ..semantics.provenance import adopted, refuse_if_outer
from ..semantics.replacements import replaces
from ..state.arrays import Traced, may_overlap
from ..state.constants import constant
from ..state.storage import new
from ..state.text import Text
from ..state.trace import current
from ..state.values import MISSING
from . import copying
from .library_calls import LOG_METHODS, call_library, log


def _staged(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: calls.invoke(function, *args, **kwargs)


for _original, _python in {
    sum: basics.total,
    heapq.nsmallest: searching.smallest,
    heapq.nlargest: searching.largest,
    any: basics.any_of,
    all: basics.all_of,
    statistics.fmean: basics.float_mean,
    math.prod: basics.product,
    functools.reduce: basics.reduce,
    itertools.accumulate: basics.accumulate,
    np.apply_along_axis: callbacks.apply_along_axis,
    np.piecewise: callbacks.piecewise,
    np.rot90: callbacks.rot90,
    np.fromfunction: callbacks.from_function,
    heapq.heappush: searching.heap_push,
    heapq.heapify: searching.heapify,
    heapq.heapreplace: searching.heap_replace,
    heapq.heappushpop: searching.heap_push_pop,
    bisect.insort_left: searching.insort_left,
    bisect.insort_right: searching.insort_right,
    heapq.heappop: searching.heap_pop,
    bisect.bisect_left: searching.bisect_left,
    bisect.bisect_right: searching.bisect_right,
}.items():
    replaces(_original)(_staged(_python))  # type: ignore[arg-type]

for _name in arithmetic.BINARY_OPERATORS:
    replaces(getattr(operator, _name))(arithmetic.binary(_name))
for _name in arithmetic.UNARY_OPERATORS:
    replaces(getattr(operator, _name))(arithmetic.unary(_name))

replaces(operator.getitem)(items.load_item)
replaces(operator.setitem)(items.store_item)
replaces(operator.delitem)(lambda holder, key: items.store_item(holder, key, MISSING))
replaces(operator.contains)(lambda container, item: arithmetic.in_(item, container))
replaces(operator.is_)(arithmetic.is_)
replaces(operator.is_not)(lambda a, b: negation(arithmetic.is_(a, b)))
replaces(operator.not_)(lambda value: negation(arithmetic.truth(value)))
replaces(print)(lambda *args, **kwargs: printing.print_values(*args, **kwargs))
replaces(repr)(lambda value: printing.field(value, "r"))
replaces(format)(lambda value, spec="": printing.field(value, "", spec))
replaces(bool, operator.truth)(lambda value=False: arithmetic.truth(value))
replaces(list)(lambda iterable=(): list_of(iterable))
replaces(tuple)(lambda iterable=(): iterable if type(iterable) is tuple else tuple(list_of(iterable)))
replaces(np.vectorize)(lambda pyfunc, **options: _vectorized(pyfunc, **options))
replaces(slice)(slice)
replaces(super)(super)
replaces(sys.exit)(sys.exit)
replaces(sys.exc_info)(errors.exc_info)
replaces(sys.exception)(sys.exception)
replaces(functools.partial)(functools.partial)
for _effect in (getattr(logging, name) for name in LOG_METHODS):
    replaces(_effect)(functools.partial(log, _effect))


@replaces(str)
def _str(object: Any = "", *codec: Any, **named: Any) -> Any:
    return call_library(str, (object, *codec), named) if codec or named else printing.field(object, "s")


@replaces(np.fromiter)
def _fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    if np.dtype(dtype).kind in "biufc":
        return calls.invoke(callbacks.from_iterable, iter, dtype, count)
    return call_library(np.fromiter, (list_of(iter) if isinstance(iter, StagedGenerator) else iter, dtype, count), {})


@replaces(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: Any = False) -> Any:
    if may_overlap(a, val) and wrap is False:
        return calls.invoke(basics.fill_diagonal_in_turn, a, val)
    return call_library(np.fill_diagonal, (a, val, wrap), {})


@replaces(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> Any:
    if may_overlap(arr, vals):
        cause = "`np.place` takes its values from the array that it writes to, and NumPy may read what it has written."
        raise UnsupportedError(cause, "pass a `.copy()` of the values.")
    return call_library(np.place, (arr, mask, vals), {})


def _vectorized(function: Any, otypes: Any = None, **others: Any) -> Any:
    if others or (otypes is not None and len(otypes) != 1):
        raise UnsupportedError("`np.vectorize` is converted only with one result and no options.", "write a loop.")
    return functools.partial(callbacks.vectorized, function, otypes and otypes[0])


def _number_function(function: Any, special: str) -> None:
    others = {int: ["__index__"], float: ["__index__"], complex: ["__float__", "__index__"]}.get(function, [])

    @each_case
    def apply(*args: Any, **kwargs: Any) -> Any:
        if args and (method := calls.special_method(args[0], special)):
            return method(*args[1:])
        if len(args) == 2 and (method := calls.special_method(args[1], f"__r{special[2:]}")):
            return method(args[0])
        for name in others if args else ():  # what Python falls back on
            if method := calls.special_method(args[0], name):
                return calls.invoke(function, method(), *args[1:], **kwargs)
        for arg in args:
            will_dispatch_on(arg, f"passed to `{function.__name__}`")
        if not holds_traced([args, kwargs]):
            return function(*(str(arg) if isinstance(arg, Text) else arg for arg in args), **kwargs)
        if function is pow and len(args) == 3:
            return calls.invoke(basics.modular_power, *args)
        result = ops.call_numpy(function, args, kwargs)
        known = constant(current(), result.value) if isinstance(result, Traced) and result.kind is Kind.WEAK else None
        return result if known is None or result.tracking else known

    if function is abs:
        replaces(function)(unions.operator_on_cases("abs", apply))
    elif function in (int, float, complex):
        replaces(function)(lambda *args, **kwargs: apply(*map(unions.by_value, args), **kwargs))
    else:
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
    if tables.is_table(value):
        return tables.length(value)
    refuse_if_outer(value, "measured")
    return (
        sequences.length(value)
        if sequences.is_sequence(value)
        else len(str(value) if isinstance(value, Text) else value)
    )


def _collection(cls: Any) -> None:
    def make(iterable: Any = (), /, *args: Any, **kwargs: Any) -> Any:
        iterable = kwargs.pop("iterable", iterable) if cls is collections.deque else iterable
        iterable = () if iterable is None and cls is collections.Counter else iterable
        are_pairs = cls in (dict, collections.OrderedDict)
        iterable = items.pairs_if_keyed(iterable) if are_pairs else iterable
        will_dispatch_on(iterable if isinstance(iterable, Mapping) else None, f"passed to `{cls.__name__}`")
        elements = iterable if isinstance(iterable, Mapping) or tables.is_table(iterable) else list_of(iterable)
        is_keyed = cls not in (collections.deque, frozenset) and not kwargs
        if is_keyed and (
            tables.is_table(elements) or (isinstance(elements, list) and tables.has_run_time_keys(elements, are_pairs))
        ):
            return tables.fill(new(cls()), elements)
        if cls is not collections.deque or args or kwargs:
            sequences.require_plain(elements)
        if cls is not collections.deque and isinstance(elements, list):
            for element in elements:
                will_compare(element[0] if are_pairs and sequences.is_sequence(element) and element else element)
        if cls is collections.deque:
            args, kwargs = optree.tree_map(operator.index, (args, kwargs))  # type: ignore[arg-type,assignment]
        if cls in (set, frozenset) and type(iterable) in (set, frozenset):
            elements = iterable  # a copy of a set has another order than a set of its members
        return adopted(cls(elements, *args, **kwargs))

    replaces(cls)(make)


for _cls in (set, frozenset, dict, collections.OrderedDict, collections.deque, collections.Counter):
    _collection(_cls)


@replaces(collections.defaultdict)
def _defaultdict(factory: Any = None, /, *source: Any, **named: Any) -> Any:
    made = new(collections.defaultdict(factory))
    if source or named:
        items.call_method(made, "update", [calls.invoke(dict, *source, **named)], {})
    return made


replaces(copy.copy)(lambda x: copying.copy_of(x, None))
replaces(copy.deepcopy)(lambda x, memo=None: copying.deep_copy(x, memo))
replaces(dataclasses.replace)(lambda instance, /, **changes: copying.replace(instance, changes))
replaces(dataclasses.asdict)(lambda obj, *, dict_factory=dict: copying.as_plain(obj, dict_factory, "asdict"))
replaces(dataclasses.astuple)(lambda obj, *, tuple_factory=tuple: copying.as_plain(obj, tuple_factory, "astuple"))
replaces(dataclasses.fields)(dataclasses.fields)
replaces(dataclasses.is_dataclass)(lambda obj: copying.is_dataclass(obj))
