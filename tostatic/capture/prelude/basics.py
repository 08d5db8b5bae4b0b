"""Builtins, and their kin in `functools` and `itertools`."""

from __future__ import annotations

import operator
import statistics
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.numpy.basics import refuse_unless

from ..state.values import OMITTED, is_one_object

_READS_ITS_WRITES = "Through a mask, NumPy would read elements of this view that it has just overwritten."


def total(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def float_mean(data: Any, weights: Any = None) -> float:
    values = [float(value) for value in data]
    if weights is not None:
        return _weighted_mean(values, [float(weight) for weight in weights])
    if len(values) == 0:
        raise statistics.StatisticsError("fmean requires at least one data point")
    return sum(values) / len(values)


def _weighted_mean(values: list[float], weights: list[float]) -> float:
    if len(values) != len(weights):
        raise statistics.StatisticsError("data and weights must be the same length")
    if sum(weights) == 0:
        raise statistics.StatisticsError("sum of weights must be non-zero")
    return sum(value * weight for value, weight in zip(values, weights, strict=False)) / sum(weights)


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


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    totals = list(iterable) if initial is None else [initial, *iterable]
    for k in range(1, len(totals)):
        totals[k] = totals[k - 1] + totals[k] if func is None else func(totals[k - 1], totals[k])
    return iter(totals)


def filtered(function: Any, items: Any, /) -> Any:
    return (item for item in items if (item if function is None else function(item)))


def numbered(items: Any, start: Any) -> Any:
    number = start - 1
    return ((number := number + 1, item) for item in items)  # noqa: F841


def pairwise(items: Any) -> Any:
    previous = None
    for k, item in enumerate(items):
        if k:
            yield previous, item
        previous = item


def sliced(items: Any, start: Any, stop: Any, step: Any) -> Any:
    if start > 0 or stop > 0:
        for k, item in enumerate(items):
            if k >= start and k < stop and (k - start) % step == 0:
                yield item
            if k + 1 >= start and k + 1 >= stop:
                break


def counted(start: Any, step: Any, k: Any) -> Any:
    return start + k * step


def lazily_mapped(function: Any, items: Any) -> Any:
    return (function(item) for item in items)


def bit_length(number: Any) -> int:
    count, number = 0, abs(number)
    while number:
        count, number = count + 1, number >> 1
    return count


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    if not (isinstance(base, int) and isinstance(exponent, int) and isinstance(modulus, int)):
        raise TypeError("pow() 3rd argument not allowed unless all arguments are Python's integers")
    if modulus == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    refuse_unless(exponent >= 0, "A program has no modular inverse.", "for a prime `p`, write `pow(a, p - 2, p)`.")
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


def until_stopped(step: Any) -> Any:
    """The items of an object with `__next__`."""
    while True:
        try:
            item = step()
        except StopIteration:
            return
        yield item


def until_equal(step: Any, sentinel: Any) -> Any:
    """`iter(step, sentinel)`."""
    for item in until_stopped(step):
        if is_one_object(item, sentinel) or item == sentinel:
            return
        yield item


def until_out_of_range(get: Any) -> Any:
    """The items of an object that has `__getitem__` and no `__iter__`."""
    position = 0
    while True:
        try:
            item = get(position)
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


def next_or(step: Any, default: Any) -> Any:
    try:
        return step()
    except StopIteration:
        return default


def mapped(function: Any, items: Any) -> list[Any]:
    return [function(item) for item in items]


def scanned(step: Any, state: Any, items: Any) -> tuple[Any, list[Any]]:
    found = []
    for item in items:
        state, result = step(state, item)
        found.append(result)
    return state, found


def to_list(array: Any) -> Any:
    return [to_list(row) for row in array] if array.ndim else array.item()


def picked(items: Any, positions: Any) -> list[Any]:
    return [items[k] for k in positions]


def repeated(items: Any, count: Any) -> list[Any]:
    return [item for _ in range(count) for item in items]


def contains(items: Any, wanted: Any) -> bool:
    return any(is_one_object(item, wanted) or item == wanted for item in items)


def count(items: Any, wanted: Any) -> int:
    return sum(1 for item in items if is_one_object(item, wanted) or item == wanted)


def index(items: Any, wanted: Any) -> int:
    for k, item in enumerate(items):
        if is_one_object(item, wanted) or item == wanted:
            return k
    if isinstance(items, tuple):
        raise ValueError("tuple.index(x): x not in tuple")
    raise ValueError(f"{wanted!r} is not in {'list' if isinstance(items, list) else 'deque'}")


def place_to_remove(items: Any, wanted: Any) -> int:
    for k, item in enumerate(items):
        if is_one_object(item, wanted) or item == wanted:
            return k
    raise ValueError("list.remove(x): x not in list" if isinstance(items, list) else f"{wanted!r} is not in deque")


def compare(left: Any, right: Any, holds: Any) -> Any:
    """Two tuples or lists, in dictionary order."""
    for a, b in zip(left, right, strict=False):
        if not is_one_object(a, b) and a != b:
            return holds(a, b) if holds is not operator.eq and holds is not operator.ne else holds is operator.ne
    return holds(len(left), len(right))


def store_own_elements(array: Any, mask: Any, values: Any) -> None:
    """`array[mask] = values`, for a view of `array`. Which of its own writes NumPy reads back is up to its loops."""
    wanted, result = values.copy(), array.copy()
    result[mask] = wanted
    places = np.argwhere(mask)
    for k in range(min(len(places), len(wanted))):
        is_intact = (values[k] == wanted[k]) | ((values[k] != values[k]) & (wanted[k] != wanted[k]))
        refuse_unless(is_intact, _READS_ITS_WRITES, "assign a `.copy()` of the view.", UnsupportedError)
        array[tuple(places[k])] = wanted[k]
    array[...] = result


def replace(instance: Any, names: Any, changes: Any) -> Any:
    return type(instance)(**{**{name: getattr(instance, name) for name in names}, **changes})


def add_note(error: BaseException, note: str, /) -> None:
    if not isinstance(note, str):
        raise TypeError(f"note must be a str, not {type(note).__name__!r}")
    error.__notes__ = [*getattr(error, "__notes__", ()), note]


def store_flat_in_turn(array: Any, key: Any, values: Any) -> None:
    """`array.flat[key] = values`, for a view of `array`. NumPy reads each element just before it writes it."""
    places = np.arange(array.size)[key].ravel()
    for k in range(len(places) if values.size else 0):
        array.flat[places[k]] = values.flat[k % values.size]


def set_flat_in_turn(array: Any, values: Any) -> None:
    """The same for `array.flat = values`, which first puts them in Fortran order if `array` is."""
    store_flat_in_turn(array, slice(None), np.asfortranarray(values) if np.isfortran(array) else values)


def fill_diagonal_in_turn(array: Any, values: Any) -> None:
    """The same for `np.fill_diagonal`."""
    places = np.zeros(array.shape, bool)
    np.fill_diagonal(places, True)
    store_flat_in_turn(array, np.flatnonzero(places), values)


def run_at_the_yield(generator: Any, body: Any) -> None:
    """A `with` on the generator of a `contextlib.contextmanager`."""
    has_yielded = False
    for value in generator:
        if has_yielded:
            raise RuntimeError("generator didn't stop")
        has_yielded = True
        body(value)
    if not has_yielded:
        raise RuntimeError("generator didn't yield")
