"""Dicts and sets whose keys are known only at run time.

Such a container holds one `Rows`: its `(key, value)` pairs in order of insertion, searched one by one.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tostatic_runtime.errors import UnsupportedError

from ..boundary.environment import current_environment
from ..prelude import tables as plain
from ..state.arrays import Traced
from ..state.constants import constant
from ..state.forms import Rows, container_parts, table_parts
from ..state.journal import Contents, Entries
from ..state.storage import new, will_write
from ..state.trace import current
from ..state.values import OMITTED, ScalarUnion
from . import calls, sequences


def is_table(holder: Any) -> bool:
    return isinstance(holder, dict | set) and len(holder) == 1 and isinstance(next(iter(holder)), Rows)


def is_run_time_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return sequences.has_segment(key) or any(map(is_run_time_key, key))
    return isinstance(key, ScalarUnion) or (
        isinstance(key, Traced)
        and not key.ndim
        and not key.is_hashed_by_identity
        and constant(current(), key.value) is None
    )


def applies(holder: Any, key: Any = None) -> bool:
    return is_table(holder) or (isinstance(holder, dict | set) and is_run_time_key(key))


def rows_of(holder: Any) -> list[Any]:
    """The `(key, value)` pairs of a dict or a set, as a list. A set's values are None."""
    parts = container_parts(holder)
    assert parts
    return new(list(table_parts(*parts)[1]))  # type: ignore[no-any-return]


def length(holder: Any) -> Any:
    return sequences.length(rows_of(holder)) if is_table(holder) else len(holder)


def _changing(holder: Any, change: Callable[..., Any], *args: Any) -> Any:
    rows = rows_of(holder)
    result = calls.invoke(change, rows, *args)
    will_write(holder)
    Contents(holder, 0).set(Entries((Rows(tuple(rows)),), (None,)))
    return result


def get_item(holder: Any, key: Any) -> Any:
    if isinstance(holder, collections.defaultdict) and holder.default_factory:
        return _changing(holder, plain.get_or_make, key, current_environment().shadows.factory_of(holder))
    return calls.invoke(plain.get, rows_of(holder), key, 0 if isinstance(holder, collections.Counter) else OMITTED)


def set_item(holder: Any, key: Any, value: Any) -> None:
    _changing(holder, plain.put, key, value)


def contains(holder: Any, key: Any) -> Any:
    return calls.invoke(plain.find, rows_of(holder), key) >= 0


def keys_of(holder: Any, *, in_any_order: bool = False) -> list[Any]:
    if isinstance(holder, set) and not in_any_order:
        raise UnsupportedError("The order of a set of run-time values is not known.", "loop over `sorted(...)` of it.")
    return calls.invoke(plain.column, rows_of(holder), 0)  # type: ignore[no-any-return]


def fill(holder: Any, source: Any) -> Any:
    """`holder.update(source)`, for run-time keys. Returns `holder`."""
    if isinstance(holder, set):
        pairs = calls.invoke(plain.as_keys, keys_of(source, in_any_order=True) if is_table(source) else source)
    elif isinstance(source, Mapping):
        pairs = rows_of(source)
    else:
        pairs = calls.invoke(plain.as_counts, source) if isinstance(holder, collections.Counter) else source
    _changing(holder, plain.add_all if isinstance(holder, collections.Counter) else plain.put_all, pairs)
    return holder


def _filtered(holder: Any, other: Any, keep: bool) -> Any:
    other = other if isinstance(other, set | dict) else fill(new(set()), other)
    return fill(new(set()), calls.invoke(plain.members, keys_of(holder, in_any_order=True), other, keep))


_METHODS: dict[str, Callable[..., Any]] = {
    "get": lambda d, key, default=None: calls.invoke(plain.get, rows_of(d), key, default),
    "setdefault": lambda d, key, default=None: _changing(d, plain.get_or_put, key, default),
    "pop": lambda d, key, default=OMITTED: _changing(d, plain.take, key, default),
    "move_to_end": lambda d, key, last=True: _changing(d, plain.move, key, last),
    "popitem": lambda d, last=True: _changing(d, plain.take_end, last),
    "items": rows_of,
    "keys": keys_of,
    "values": lambda d: calls.invoke(plain.column, rows_of(d), 1),
    "update": lambda d, source: fill(d, source) and None,
    "most_common": lambda d, n=None: calls.invoke(plain.most_common, rows_of(d), n),
    "add": lambda s, key: set_item(s, key, None),
    "discard": lambda s, key: _changing(s, plain.take, key, None),
    "remove": lambda s, key: _changing(s, plain.take, key, OMITTED),
    "intersection": lambda s, other: _filtered(s, other, True),
    "difference": lambda s, other: _filtered(s, other, False),
    "issubset": lambda s, other: length(_filtered(s, other, False)) == 0,
    "isdisjoint": lambda s, other: length(_filtered(s, other, True)) == 0,
    "union": lambda s, other: fill(fill(new(set()), s), other),
}
SET_OPERATORS = {"and": "intersection", "sub": "difference", "or": "union"}


def compare_sets(a: Any, b: Any, name: str) -> Any:
    only_in_a, only_in_b = (length(_filtered(x, y, False)) > 0 for x, y in ((a, b), (b, a)))
    if name in ("eq", "ne"):
        return (only_in_a | only_in_b) ^ (name == "eq")
    extra, spare = (only_in_a, only_in_b) if name in ("le", "lt") else (only_in_b, only_in_a)
    return (extra ^ True) & (spare | (name in ("le", "ge")))


COUNTER_OPERATORS: dict[str, Callable[..., Any]] = {"and": min, "or": max, "add": operator.add, "sub": operator.sub}


def combine_counts(a: Any, b: Any, name: str) -> Any:
    combined = new(collections.Counter())
    _changing(combined, plain.put_all, calls.invoke(plain.combined, rows_of(a), rows_of(b), COUNTER_OPERATORS[name]))
    return combined


def call_method(holder: Any, name: str, args: Sequence[Any], **kwargs: Any) -> Any:
    if name not in _METHODS or (name == "pop" and isinstance(holder, set)):
        raise UnsupportedError(
            f"`.{name}` cannot be converted on a {type(holder).__name__} whose keys are known only at run time.",
            "keep its keys and values in arrays.",
        )
    result = _METHODS[name](holder, *args, **kwargs)
    if name in ("keys", "values", "items"):
        current_environment().table_views[id(result)] = result, holder, name
    return result


def viewed(value: Any) -> tuple[Any, str] | None:
    """If this list stands for a view of a dict with run-time keys: that dict, and the method that made it."""
    found = current_environment().table_views.get(id(value))
    return found[1:] if found else None


def has_run_time_keys(elements: Sequence[Any], are_pairs: bool) -> bool:
    keys = (calls.invoke(list, element)[0] if are_pairs else element for element in elements)
    return sequences.has_segment(elements) or any(map(is_run_time_key, keys))
