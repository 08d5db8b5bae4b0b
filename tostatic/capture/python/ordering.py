"""`min`, `max` and `sorted`, on values that may be known only at run time."""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime import ops

from ..control.branches import as_condition, require
from ..joining.patterns import Run
from ..state.arrays import Traced
from ..state.storage import new
from ..state.values import OMITTED, is_primitive
from . import calls, tables
from .iteration import list_of
from .numpy_calls import as_operand, holds_traced
from .prelude import basics, searching
from .provenance import refuse_if_outer
from .replacements import replaces


def _in_any_order(iterable: Any) -> list[Any]:
    return tables.keys_of(iterable, in_any_order=True) if tables.is_table(iterable) else list_of(iterable)


def _extreme(function: Any) -> None:
    def apply(*args: Any, key: Any = None, default: Any = OMITTED) -> Any:
        values = args[0] if len(args) == 1 and not isinstance(args[0], Run) else args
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
        for rank in ranks:
            refuse_if_outer(rank, "compared")
        return new([values[k] for k in sorted(range(len(values)), key=ranks.__getitem__, reverse=reverse)])
    if not _are_numbers(ranks):
        return calls.invoke(basics.picked, values, calls.invoke(searching.sorted_positions, ranks, reverse))
    keys = ops.call_numpy(np.array, (as_operand(ranks),), {})
    require(as_condition(~np.any(keys != keys)), ValueError, "a converted function cannot sort by keys that are NaN")
    order = _stable_order(keys[::-1] if reverse else keys)
    return calls.invoke(basics.picked, values, keys.shape[0] - 1 - order[::-1] if reverse else order)


def _are_numbers(ranks: list[Any]) -> bool:
    """Or tuples of them, all of one length."""
    samples = [rank.at(0) if isinstance(rank, Run) else rank for rank in ranks]
    rows = [sample if isinstance(sample, tuple) else (sample,) for sample in samples]
    is_number = (
        isinstance(x, int | float | np.number) or (isinstance(x, Traced) and not x.ndim) for row in rows for x in row
    )
    return len(set(map(len, rows))) == 1 and all(is_number)


def _stable_order(keys: Any) -> Any:
    """Of numbers, or of rows that stand for tuples."""
    if keys.ndim == 1:
        return np.argsort(keys, kind="stable")
    order = np.argsort(keys[:, -1], kind="stable")
    for column in reversed(range(keys.shape[1] - 1)):
        order = order[np.argsort(keys[order, column], kind="stable")]
    return order
