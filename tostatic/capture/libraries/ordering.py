"""`min`, `max` and `sorted`, on values that may be known only at run time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tostatic_runtime.ir import Kind, promoted

from ..control.branches import require
from ..joining.patterns import ListSegment
from ..joining.scalars import descriptor_of, is_exact_in, options_of, promoted_of
from ..prelude import basics, searching
from ..semantics import calls, tables
from ..semantics.exposure import will_read
from ..semantics.iteration import list_of
from ..semantics.operands import as_array, holds_traced
from ..semantics.replacements import replaces
from ..semantics.unions import is_scalar
from ..state.arrays import Traced
from ..state.storage import new
from ..state.values import OMITTED, is_primitive


def _in_any_order(iterable: Any) -> list[Any]:
    return tables.keys_of(iterable, in_any_order=True) if tables.is_table(iterable) else list_of(iterable)


def _extreme(function: Any) -> None:
    def apply(*args: Any, key: Any = None, default: Any = OMITTED) -> Any:
        values = args[0] if len(args) == 1 and not isinstance(args[0], ListSegment) else args
        values = values if isinstance(values, Traced) else _in_any_order(values)
        if key is None and default is OMITTED and not isinstance(values, Traced) and all(map(is_primitive, values)):
            return function(values)
        return calls.invoke(basics.extreme, values, key, default, function is max)

    replaces(function)(apply)


_extreme(min)
_extreme(max)


@replaces(sorted)
def _sorted(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    values = _in_any_order(iterable)
    ranks = values if key is None else calls.invoke(basics.mapped, key, values)
    if not holds_traced(ranks):
        will_read(ranks, "compared")
        return new([values[k] for k in sorted(range(len(values)), key=ranks.__getitem__, reverse=reverse)])
    columns = _columns(ranks)
    if not columns or not all(map(_compare_as_one_array, columns)):
        return calls.invoke(basics.picked, values, calls.invoke(searching.sorted_positions, ranks, reverse))
    keys = [as_array(calls.invoke(basics.mapped, functools.partial(_part, k), ranks)) for k in range(len(columns))]
    for each in keys:
        require(~np.any(each != each), ValueError, "a converted function cannot sort by keys that are NaN")
    order = _stable_order([each[::-1] for each in keys] if reverse else keys)
    return calls.invoke(basics.picked, values, order.shape[0] - 1 - order[::-1] if reverse else order)


def _columns(ranks: list[Any]) -> list[tuple[Any, ...]]:
    """The first parts of the ranks, their second parts, and so on. Empty if they differ in length."""
    samples = [rank.at(0) if isinstance(rank, ListSegment) else rank for rank in ranks]
    rows = [sample if isinstance(sample, tuple) else (sample,) for sample in samples]
    return list(zip(*rows, strict=True)) if len(set(map(len, rows))) == 1 else []


def _part(k: int, rank: Any) -> Any:
    return promoted_of(rank[k] if isinstance(rank, tuple) else rank)


def _compare_as_one_array(column: tuple[Any, ...]) -> bool:
    """Whether they are numbers that neither an array of them nor a comparison of two would round."""
    if not all(map(is_scalar, column)):
        return False
    types = [descriptor_of(option) for number in column for option in options_of(number)]
    dtype = promoted(*set(types))
    floats = {type.dtype for type in types if type.kind is not Kind.WEAK and type.dtype.kind == "f"}
    return floats <= {dtype} and all(is_exact_in(dtype, number) for number in column)


def _stable_order(keys: list[Any]) -> Any:
    """The stable lexicographic argsort of these keys, the first of which matters most."""
    order = np.argsort(keys[-1], kind="stable")
    for each in reversed(keys[:-1]):
        order = order[np.argsort(each[order], kind="stable")]
    return order
