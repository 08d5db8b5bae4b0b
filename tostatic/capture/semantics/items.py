"""Subscripts, and the methods of lists, dicts and their kin."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.operands.operand import Flat

from ..boundary.environment import current_environment
from ..boundary.guards import Unread
from ..boundary.roles import is_library_class
from ..control.branches import cases, each_case
from ..prelude import basics, searching
from ..state.arrays import Traced, may_overlap
from ..state.constants import constant
from ..state.journal import CONTAINERS
from ..state.storage import new, will_write
from ..state.text import Text, characters
from ..state.trace import current
from ..state.values import MISSING, Poison, TaggedUnion
from . import calls, sequences, tables, unions
from .exposure import will_change, will_compare, will_dispatch_on
from .iteration import Cursor, StagedGenerator, StagedRange, for_, greater, list_of
from .operands import as_array, as_operand, holds_traced, map_unions, nested_cases
from .provenance import adopted, holds_instance, is_convertible, refuse_if_outer
from .variables import InstanceDict

_READERS = {"copy", "count", "get", "index", "items", "keys", "values", "most_common", "total", "elements", "fromkeys"}
_READERS |= {"union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint"}


def _known(index: Any) -> Any:
    """An index as a Python value, where it is a constant."""
    if isinstance(index, slice):
        return slice(*map(_known, (index.start, index.stop, index.step)))
    if isinstance(index, Traced) and not index.ndim and (data := constant(current(), index.value)) is not None:
        return data
    return index


def load_item(holder: Any, key: Any, *, peek: bool = False) -> Any:
    env = current_environment()
    if peek and (found := env.shadows.peek_item(holder, key)):
        return found
    holder = env.resolved(holder)
    item = _load(holder, _as_key(holder, key))
    if not _is_view_of(holder, item):
        return item
    if isinstance(item, TaggedUnion):
        return replace(item, origin=(holder, key))
    item.origin = holder, key
    return item


def _is_view_of(holder: Any, item: Any) -> bool:
    """Whether, on every path, `holder` is an array and `item` is in its memory."""
    arrays, views = (x.options if isinstance(x, TaggedUnion) else [x] for x in (holder, item))
    if not all(isinstance(x, Traced) for x in (*arrays, *views)):
        return False
    return {view.buffer for view in views} <= {array.buffer for array in arrays}


def _as_key(holder: Any, key: Any) -> Any:
    """The key for a subscript. For an array or a sequence, a union of integer types becomes one integer."""
    is_indexed = isinstance(holder, Traced | np.ndarray) or sequences.is_sequence(holder)
    if is_indexed and isinstance(key, slice):
        key = slice(*map(unions.by_own_index, (key.start, key.stop, key.step)))
    return map_unions(unions.as_index, key) if is_indexed else key


@each_case
def _load(holder: Any, key: Any) -> Any:
    if isinstance(holder, Traced):
        return nested_cases(as_operand(key), holder.__getitem__)
    if isinstance(holder, np.ndarray | np.generic) and holds_traced(key):
        return nested_cases(as_operand(key), lambda each: ops.call_numpy(operator.getitem, (holder, each), {}))
    if method := calls.special_method(holder, "__getitem__"):
        return method(key)
    if isinstance(holder, type) and not is_library_class(holder) and hasattr(holder, "__class_getitem__"):
        method = calls.invoke(getattr, holder, "__class_getitem__")
        return calls.invoke(method, key) if is_convertible(getattr(method, "__func__", None)) else method(key)
    sequences.check_readable(holder, key)
    if isinstance(holder, range | StagedRange | str) and isinstance(_known(key), Traced):
        if isinstance(holder, str):
            return sequences.get_item(tuple(holder), key, "string")
        return sequences.get_item(list_of(holder), key, "range object")
    if isinstance(holder, range | StagedRange):
        if not (holds_traced(key) or isinstance(holder, StagedRange)):
            return holder[key]
        return _part_of_range(holder, key) if isinstance(key, slice) else _load(list_of(holder), key)
    if sequences.is_sequence(holder):
        key = _known(key)
        return _slice(holder, key) if isinstance(key, slice) else _readable(sequences.get_item(holder, key))
    if isinstance(holder, dict):
        return _readable(_dict_item(holder, _known(key)))
    if ops.has_composition(getattr(holder, "__getitem__", None)):  # np.r_ and its kin
        return nested_cases(as_operand(key), lambda each: adopted(ops.call_numpy(holder.__getitem__, (each,), {})))
    will_dispatch_on(holder, "indexed")
    return adopted((str(holder) if isinstance(holder, Text) else holder)[key])


def _readable(value: Any) -> Any:
    return value.fail() if isinstance(value, Poison) else value


def _dict_item(mapping: dict[Any, Any], key: Any) -> Any:
    will_compare(key)
    if missing := calls.special_method(mapping, "__missing__"):
        if tables.applies(mapping, key):
            cause = f"A {type(mapping).__name__} has its own `__missing__`, and is given a run-time key."
            blamed = (key.value,) if isinstance(key, Traced) else ()
            raise UnsupportedError(cause, "use a plain dict and `get`.", values=blamed)
        return mapping[key] if key in dict.keys(mapping) else missing(key)
    if tables.applies(mapping, key):
        return tables.get_item(mapping, key)
    if isinstance(mapping, collections.defaultdict) and mapping.default_factory and key not in mapping:
        store_item(mapping, key, calls.invoke(current_environment().shadows.factory_of(mapping)))
    return mapping[key]


def _is_whole(key: slice) -> bool:
    return key.start is key.stop is key.step is None


def _slice(sequence: Any, key: slice) -> Any:
    if _is_whole(key) or not (sequences.has_segment(sequence) or holds_traced(key)):
        return adopted(sequence[key])
    positions = StagedRange(*_indices(key, sequences.length(sequence)))
    picked = calls.invoke(basics.picked, new([sequences.packed(sequence)]), positions)
    return tuple(picked) if isinstance(sequence, tuple) else picked


def _part_of_range(numbers: range | StagedRange, key: slice) -> StagedRange:
    whole = StagedRange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers
    start, stop, step = _indices(key, whole.length())
    return StagedRange(whole.at(start), whole.at(stop), whole.bounds[2] * step)


def _indices(key: slice, count: Any) -> tuple[Any, Any, int]:
    """`key.indices(count)`."""
    step = 1 if key.step is None else operator.index(key.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, count) if step > 0 else (-1, count - 1)

    def clamped(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        bound = unions.as_integer(bound)
        return -greater(-greater(bound + count * (bound < 0), low), -high)

    return clamped(key.start, low if step > 0 else high), clamped(key.stop, high if step > 0 else low), step


def store_item(holder: Any, key: Any, value: Any) -> None:
    """`holder[key] = value`, or `del holder[key]` if `value` is MISSING."""
    origin = value.origin if isinstance(value, Traced | TaggedUnion) else None
    # After `a[i] += b` the view has been written through, and assigning it to itself changes nothing.
    if not (origin and origin[0] is current_environment().resolved(holder) and origin[1] is key):
        cases(holder, lambda each: cases(_as_key(each, key), lambda index: _store(each, index, value)))


def _store(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, Traced):
        _store_in_array(holder, key, value)
    elif isinstance(holder, Flat) and may_overlap(holder.base, value):
        calls.invoke(basics.store_flat_in_turn, holder.base, key, value)
    elif method := calls.special_method(holder, "__delitem__" if value is MISSING else "__setitem__"):
        method(*([key] if value is MISSING else [key, value]))
    elif isinstance(holder, InstanceDict):
        holder.__delitem__(characters(key)) if value is MISSING else holder.__setitem__(characters(key), value)
    elif isinstance(holder, CONTAINERS):
        _store_in_container(holder, _known(key), value)
    elif isinstance(holder, np.ndarray | np.void):
        raise UnsupportedError("This ndarray was made by code that is not converted.", "write to a `.copy()` of it.")
    else:
        will_dispatch_on(holder, "written to")
        will_change(holder)
        _store_operand(holder, key, value)


def _store_in_array(array: Traced, key: Any, value: Any) -> None:
    mask = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    if may_overlap(array, value) and value.ndim == 1 and isinstance(mask, Traced | list):
        mask = as_array(mask)
        if isinstance(mask, Traced) and mask.dtype == bool and mask.ndim == array.ndim:
            calls.invoke(basics.store_own_elements, array, mask, value)
            return
    _store_operand(array, key, unions.for_elements_of(array.dtype, value))


def _store_operand(holder: Any, key: Any, value: Any) -> None:
    nested_cases((as_operand(key), as_operand(value)), lambda pair: operator.setitem(holder, *pair))


def _store_in_container(holder: Any, key: Any, value: Any) -> None:
    sequences.refuse_poisoned(holder)
    if sequences.is_sequence(holder) and not isinstance(key, slice):
        sequences.delete_item(holder, key) if value is MISSING else sequences.set_item(holder, key, value)
        return
    if tables.applies(holder, key):
        tables.call_method(holder, "pop", [key]) if value is MISSING else tables.set_item(holder, key, value)
        return
    if isinstance(key, slice):
        value = value if value is MISSING else list_of(value)
        if not _is_whole(key):
            sequences.require_plain(holder)
    will_compare(key)
    will_write(holder, change=MISSING if value is MISSING else key)
    holder.__delitem__(key) if value is MISSING else holder.__setitem__(key, value)


def call_method(holder: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a method of a built-in container, or of an outer list that is only appended to."""
    if isinstance(holder, Unread):
        holder = current_environment().shadows.tail_of(holder)
    key = args[0] if name == "get" and args else MISSING
    sequences.refuse_poisoned(holder) if name in ("append", "extend") else sequences.check_readable(holder, key)
    refuse_if_outer(holder, f"asked for `{name}`")
    if name == "pop" and isinstance(holder, collections.deque) and args:
        raise TypeError(f"deque.pop() takes no arguments ({len(args)} given)")
    if sequences.is_sequence(holder) and name in _SEQUENCE_METHODS:
        return _SEQUENCE_METHODS[name](holder, *args, **kwargs)
    if isinstance(holder, dict | set) and name not in ("copy", "clear"):
        if name == "update" and args and isinstance(holder, dict) and not isinstance(holder, collections.Counter):
            args = [pairs_if_keyed(args[0]), *args[1:]]
        if args and isinstance(args[0], TaggedUnion):
            return cases(args[0], lambda key: call_method(holder, name, [key, *args[1:]], kwargs))
        if name == "update" and len(args) == 1 and not kwargs and isinstance(args[0], StagedGenerator | Cursor):
            return _add_each(args[0], lambda item: call_method(holder, name, [new([item])], {}))
        if (
            tables.applies(holder, *args[:1])
            or any(map(tables.is_table, args))
            or (name == "update" and _may_hold_run_time_keys(*args))
        ):
            return tables.call_method(holder, name, args, **kwargs)
    if (
        name == "insert"
        and isinstance(holder, list)
        and (holds_traced(_known(args[0])) or (sequences.has_segment(holder) and _known(args[0]) != 0))
    ):
        return calls.invoke(searching.insert, holder, *args)
    at_front = name == "appendleft" or (name == "insert" and isinstance(args[0], int) and args[0] == 0)
    if name not in ("copy", "clear") and not (at_front and getattr(holder, "maxlen", None) is None):
        sequences.require_plain(holder, key)
    if args and not sequences.is_sequence(holder):
        will_dispatch_on(args[0] if name == "update" else None, "passed to `update`")
        for arg in args if isinstance(holder, set) else args[:1]:
            will_compare(tuple(arg) if isinstance(arg, dict) else arg)
    if name not in _READERS:
        will_write(holder)
    return adopted(getattr(holder, name)(*args, **kwargs))


def pairs_if_keyed(source: Any) -> Any:
    """What `dict` reads of an instance that has `keys` and its own `__getitem__`. Anything else stays as it is."""
    is_own = calls.special_method(source, "__getitem__") and not isinstance(source, dict)
    if not (is_own and calls.invoke(hasattr, source, "keys")):
        return source
    keys = source if isinstance(source, Mapping) else calls.invoke(calls.invoke(getattr, source, "keys"))
    return new([(key, load_item(source, key)) for key in list_of(keys)])


def _may_hold_run_time_keys(source: Any = ()) -> bool:
    return not isinstance(source, Mapping) and (
        holds_traced(source) or not isinstance(source, (str, range, tuple, *CONTAINERS))
    )


def _add_each(items: Any, add: Callable[[Any], None]) -> None:
    """An iterator's items are added as they come, so it sees them, and they stay if it fails."""
    if not sequences.is_sequence(items):
        return for_(items, add)
    for element in list_of(items):
        add(element)


def _replace_with(make: Callable[..., Any]) -> Callable[..., None]:
    def method(sequence: Any, **options: Any) -> None:
        elements = list_of(make(sequence, **options))
        will_write(sequence)
        sequence.clear()
        sequence.extend(elements)

    return method


def _searching(name: str, staged: Callable[..., Any]) -> Callable[..., Any]:
    def method(sequence: Any, *args: Any) -> Any:
        if len(args) == 1 and (holds_traced([sequence, args]) or holds_instance([sequence, args])):
            return calls.invoke(staged, sequence, *args)
        sequences.require_plain(sequence)
        will_compare((*sequence, *args))
        return getattr(sequence, name)(*args)

    return method


def _remove(sequence: Any, value: Any) -> None:
    sequences.pop(sequence, calls.invoke(basics.place_to_remove, sequence, value))


_SEQUENCE_METHODS: dict[str, Callable[..., Any]] = {
    "append": sequences.append,
    "extend": lambda sequence, items: _add_each(items, lambda item: sequences.append(sequence, item)),
    "extendleft": lambda queue, items: _add_each(items, lambda item: call_method(queue, "appendleft", [item], {})),
    "pop": sequences.pop,
    "popleft": lambda queue: sequences.pop(queue, 0),
    "reverse": _replace_with(lambda sequence: calls.invoke(reversed, sequence)),
    "sort": _replace_with(lambda sequence, **options: calls.invoke(sorted, sequence, **options)),
    "remove": _remove,
    "index": _searching("index", basics.index),
    "count": _searching("count", basics.count),
}
