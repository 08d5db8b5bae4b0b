"""Builtins and library functions written in plain Python, so that conversion stages them like the user's own code."""

from __future__ import annotations

from typing import Any

import numpy as np

from .values import OMITTED


def total(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def total_of_arrays(items: Any, /, start: Any = 0) -> Any:
    found = None
    for item in items:
        found = start + item if found is None else found + item
    if found is None:
        raise ValueError("sum() of no arrays is a number, which one program cannot give: pass `start=np.zeros(shape)`")
    return found


def product(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def any_of(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def extreme(items: Any, key: Any, default: Any, is_max: bool) -> Any:
    if len(items) == 0:
        if default is OMITTED:
            raise ValueError(f"{'max' if is_max else 'min'}() arg is an empty sequence")
        return default
    best = items[0]
    best_rank = best if key is None else key(best)
    for item in items[1:]:
        rank = item if key is None else key(item)
        if rank > best_rank if is_max else rank < best_rank:
            best, best_rank = item, rank
    return best


def reduce(function: Any, items: Any, initial: Any = OMITTED, /) -> Any:
    if initial is OMITTED:
        items = list(items)
        if len(items) == 0:
            raise TypeError("reduce() of empty iterable with no initial value")
        initial, items = items[0], items[1:]
    for item in items:
        initial = function(initial, item)
    return initial


def accumulate(items: Any, func: Any = None, *, initial: Any = None) -> Any:
    totals = list(items) if initial is None else [initial, *items]
    for k in range(1, len(totals)):
        totals[k] = totals[k - 1] + totals[k] if func is None else func(totals[k - 1], totals[k])
    return iter(totals)


def filtered(function: Any, items: Any, /) -> Any:
    return (item for item in items if (item if function is None else function(item)))


def numbered(items: Any, start: Any) -> Any:
    number = start - 1
    return ((number := number + 1, item) for item in items)  # noqa: F841


def lazily_mapped(function: Any, items: Any) -> Any:
    return (function(item) for item in items)


def bit_length(number: Any) -> int:
    count, number = 0, abs(number)
    while number:
        count, number = count + 1, number >> 1
    return count


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    if exponent < 0:
        raise ValueError("a converted function has no modular inverse")
    result, base = 1 % modulus, base % modulus
    while exponent:
        result = result * base % modulus if exponent & 1 else result
        base, exponent = base * base % modulus, exponent >> 1
    return result


def first(items: Any, default: Any = OMITTED) -> Any:
    for item in items:
        return item
    if default is OMITTED:
        raise StopIteration
    return default


def mapped(function: Any, items: Any) -> list[Any]:
    return [function(item) for item in items]


def to_list(array: Any) -> Any:
    return [to_list(row) for row in array] if array.ndim else array.item()


def picked(items: Any, positions: Any) -> list[Any]:
    return [items[k] for k in positions]


def repeated(items: Any, count: Any) -> list[Any]:
    return [item for _ in range(count) for item in items]


def contains(items: Any, wanted: Any) -> bool:
    return any(item == wanted for item in items)


def count(items: Any, wanted: Any) -> int:
    return sum(1 for item in items if item == wanted)


def index(items: Any, wanted: Any) -> int:
    for k, item in enumerate(items):
        if item == wanted:
            return k
    raise ValueError(f"{wanted} is not in list")


def compare(left: Any, right: Any, holds: Any) -> Any:
    """Two tuples or lists, in dictionary order."""
    for a, b in zip(left, right, strict=False):
        if a != b:
            return bool(holds(a, b))
    return holds(len(left), len(right))


def look_up(mapping: Any, key: Any, default: Any = OMITTED) -> Any:
    for known, value in mapping.items():
        if known == key:
            return value
    if default is OMITTED:
        raise KeyError(key)
    return default


def replace(instance: Any, names: Any, changes: Any) -> Any:
    return type(instance)(**{**{name: getattr(instance, name) for name in names}, **changes})


def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = axis % np.ndim(arr)
    moved = np.moveaxis(arr, axis, -1)
    results = np.stack([np.array(func1d(row, *args, **kwargs)) for row in moved.reshape(-1, moved.shape[-1])])
    results = results.reshape(moved.shape[:-1] + results.shape[1:])
    added = range(moved.ndim - 1, results.ndim)
    return np.moveaxis(results, tuple(added), tuple(range(axis, axis + len(added))))


def from_function(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*np.indices(shape, dtype=dtype), **kwargs)


def vectorized(function: Any, dtype: Any, *args: Any) -> Any:
    arrays = np.broadcast_arrays(*args)
    flat = [array.ravel() for array in arrays]
    if dtype is None:  # as NumPy does, take the type of the first result
        dtype = np.asarray(function(*[array[0] for array in flat])).dtype
    results = np.empty(flat[0].shape, dtype)
    for k in range(len(results)):
        results[k] = function(*[float(a[k]) if a.dtype.kind == "f" else a[k].item() for a in flat])
    return results.reshape(arrays[0].shape)


def _rise(heap: Any, position: Any, item: Any) -> None:
    while position > 0 and item < heap[(position - 1) // 2]:
        heap[position] = heap[(position - 1) // 2]
        position = (position - 1) // 2
    heap[position] = item


def heap_push(heap: Any, item: Any, /) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


def heap_pop(heap: Any, /) -> Any:
    """Leaves the heap as `heapq` would: the hole sinks to a leaf, and the last item rises from there."""
    smallest = heap[0]
    last = heap.pop()
    if len(heap) > 0:
        hole = 0
        while 2 * hole + 1 < len(heap):
            child = 2 * hole + 1
            if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
                child += 1
            heap[hole] = heap[child]
            hole = child
        _rise(heap, hole, last)
    return smallest


def _bisect(items: Any, goes_left: Any, low: Any, high: Any) -> Any:
    high = len(items) if high is None else high
    while low < high:
        middle = (low + high) // 2
        if goes_left(items[middle]):
            high = middle
        else:
            low = middle + 1
    return low


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, lambda item: not (item if key is None else key(item)) < x, lo, hi)


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    return _bisect(a, lambda item: x < (item if key is None else key(item)), lo, hi)
