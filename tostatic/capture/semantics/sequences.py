"""Lists, tuples and deques whose length or index is known only at run time.

Such a sequence is still a real one, with a `ListSegment` among its elements. So concatenating, copying and appending
need no help; what counts or indexes elements goes through here.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime.errors import JoinError
from tostatic_runtime.ops.primitives.effects import check
from tostatic_runtime.ops.primitives.lists import list_drop, list_get, list_put
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..control.branches import as_condition, if_, require
from ..joining.joins import Join
from ..joining.patterns import Items, LeafPattern, ListSegment, Roots, Same, Side
from ..joining.scalars import Scalars, has_one_dtype
from ..state.arrays import Traced, handle
from ..state.forms import Rows
from ..state.journal import CONTAINERS, SEQUENCES, Contents
from ..state.storage import Appended, new, will_read, will_write
from ..state.trace import current
from ..state.values import MISSING, Poison, next_serial
from .unions import as_integer

_FEW = 8
_MOST = 2**40  # items, whose pointers alone take 8 TB


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, *SEQUENCES))


def has_segment(value: Any) -> bool:
    return current().has_segments and is_sequence(value) and any(isinstance(element, ListSegment) for element in value)


def is_long_table(sequence: Any) -> bool:
    """Whether it is many plain numbers of one type, which a constant array can stand for."""
    types = set(map(type, sequence)) if len(sequence) > _FEW else set()
    return len(types) == 1 and issubclass(types.pop(), int | float | np.number) and np.array(sequence).dtype != object


def check_readable(container: Any, key: Any = MISSING) -> None:
    """Call before a container is read, or only its item at `key`."""
    will_read(container, key)
    refuse_poisoned(container)


def refuse_poisoned(container: Any) -> None:
    """Raise the error of a poisoned container, which holds a `Poison` as its only element."""
    if isinstance(container, CONTAINERS) and len(container) == 1:
        (only,) = container
        if isinstance(only, ListSegment):
            only = only.fault
        if isinstance(only, Poison):
            only.fail_for(current().variable_holding(lambda held: held is container))


def require_plain(value: Any, key: Any = MISSING) -> None:
    """Refuse a container that holds a list segment, before code that would take that for one element."""
    check_readable(value, key)
    for element in value if isinstance(value, (tuple, *CONTAINERS)) else [value]:
        if isinstance(element, ListSegment | Rows):
            element.refuse()


def length(sequence: Any) -> Any:
    segments = [element for element in sequence if isinstance(element, ListSegment)] if current().has_segments else []
    with current().unchecked():
        return (
            sum((segment.count() for segment in segments[1:]), segments[0].count() + (len(sequence) - len(segments)))
            if segments
            else len(sequence)
        )


def require_room(sequence: Any, count: Traced) -> None:
    """Stage Python's MemoryError for a huge `sequence * count`, which a program would build item by item."""
    trace = current()
    if (
        sequence
        and not has_segment(sequence)
        and isinstance(fits := as_integer(count) <= _MOST // len(sequence), Traced)
    ):
        # Not through `emit`: like any other allocation, it is no reason to refuse a `try` around it.
        trace.append(check, [fits.value], {"error": MemoryError, "message": None})


def _pattern(*elements: Any) -> Items:
    trace = current()
    pattern = Join(trace, next_serial(), ()).one_list(elements, Side(trace.block))
    if isinstance(pattern, Same):
        pattern.value.fail()
    assert isinstance(pattern, Items)
    return pattern


def _as_segment(pattern: Items, row: list[Any]) -> ListSegment:
    return ListSegment(pattern.item, row[0], row[1:], Roots().of(pattern.held))


def packed(sequence: Any) -> ListSegment:
    """All the elements of a sequence as one list segment."""
    if len(sequence) == 1 and isinstance(sequence[0], ListSegment) and sequence[0].fault is None:
        return sequence[0]
    trace, pattern = current(), _pattern(*sequence)
    return _as_segment(pattern, pattern.pack(trace, list(sequence), Side(trace.block)))


def _position(sequence: Any, index: Any, complaint: str) -> Any:
    count = length(sequence)
    with current().unchecked():
        position = index if (index >= 0) is True else if_(as_condition(index < 0), lambda: index + count, lambda: index)
    require((position >= 0) & (position < count), IndexError, complaint)
    return position


def _plain_position(sequence: Any, index: Any) -> bool:
    """Whether Python's own `sequence[index]` is right: no segment lies between the index and its end."""
    if isinstance(index, Traced):
        return False
    if not current().has_segments:
        return True
    passed = list(sequence)[: index + 1] if index >= 0 else list(sequence)[index:]
    return not any(isinstance(element, ListSegment) for element in passed)


def get_item(sequence: Any, index: Any, noun: str = "") -> Any:
    """`noun` is what an error calls the sequence, if it stands for something else."""
    index, complaint = as_integer(index), f"{noun or _noun(sequence)} index out of range"
    if _plain_position(sequence, index):
        return sequence[index]
    position = _position(sequence, index, complaint)
    if not sequence:
        raise IndexError(complaint)
    if is_long_table(sequence):
        table = handle(current().lift(np.array(sequence)))
        return table[position] if isinstance(sequence[0], np.generic) else table[position].item()
    if has_segment(sequence) or len(sequence) > _FEW or not any(map(_has_identity, sequence)):
        try:
            return packed(sequence).at(position)
        except JoinError:
            if has_segment(sequence):
                raise
    return _select(list(sequence), position, 0)


def _noun(sequence: Any) -> str:
    return "tuple" if isinstance(sequence, tuple) else "list" if isinstance(sequence, list) else "deque"


def _has_identity(element: Any) -> bool:
    return bool(element.ndim) if isinstance(element, Traced) else id(element) in current().storages


def _select(elements: list[Any], position: Traced, k: int) -> Any:
    """Index a few arrays or objects by a branch, which keeps their identities where a tensor array would copy."""
    if k == len(elements) - 1:
        return elements[k]
    return if_(as_condition(position == k), lambda: elements[k], lambda: _select(elements, position, k + 1))


def _replace(sequence: Any, *elements: Any) -> None:
    will_write(sequence)
    Contents(sequence, 0).set(elements)


def append(sequence: Any, value: Any) -> None:
    limit = getattr(sequence, "maxlen", None)
    if limit and (
        has_segment(sequence) or isinstance(value, ListSegment)
    ):  # the deque itself would count a segment as one item
        require_plain([value])
        whole = new([*sequence, value])

        def drop_oldest() -> None:
            pop(whole, 0)

        if_(as_condition(length(whole) > limit), drop_oldest)
        _replace(sequence, packed(whole))
    else:
        will_write(sequence, change=Appended(value))
        sequence.append(value)


def _bad_target(sequence: Any) -> str:
    return "list assignment index out of range" if isinstance(sequence, list) else "deque index out of range"


def delete_item(sequence: Any, index: Any) -> None:
    _position(sequence, as_integer(index), _bad_target(sequence))
    pop(sequence, index)


def set_item(sequence: Any, index: Any, value: Any) -> None:
    index, trace = as_integer(index), current()
    if _plain_position(sequence, index):
        will_write(sequence)
        sequence[index] = value
        return
    position = _position(sequence, index, _bad_target(sequence))
    pattern, side = _pattern(*sequence, value), Side(trace.block)
    count, *columns = pattern.pack(trace, list(sequence), side)
    cells = zip(columns, pattern.item.flatten(trace, value, side), strict=True)
    columns = [trace.stage(list_put, [column, position, cell], {})[0] for column, cell in cells]
    _replace(sequence, _as_segment(pattern, [count, *columns]))


def pop(sequence: Any, index: Any = -1) -> Any:
    index, trace = as_integer(index), current()
    if _plain_position(sequence, index):
        value = sequence[index] if sequence else sequence.pop()
        will_write(sequence)
        del sequence[index]
        return value
    complaint = "pop from empty list" if isinstance(sequence, list) else "pop from an empty deque"
    require(length(sequence) > 0, IndexError, complaint)
    position, segment = _position(sequence, index, "pop index out of range"), packed(sequence)
    value, columns = segment.at(position), list(map(Symbolic, segment.columns))
    with trace.on_values(), trace.unchecked():
        last, first = Symbolic(segment.length) - 1, Symbolic(trace.lift(position))

        def close_gap(i: Symbolic, *columns: Symbolic) -> list[Any]:
            return [list_put(column, first + i, list_get(column, first + i + 1)) for column in columns]

        if (index == -1) is not True:
            columns = trace.repeat(last - first, columns, close_gap)
        shorter = [list_drop(column, last).value for column in columns]
    _replace(sequence, ListSegment(segment.item, last.value, shorter, segment.roots))
    return value


def column_of(segment: ListSegment) -> Traced | None:
    """The tensor array of a segment of arrays or numbers of one dtype. None for any other segment."""
    if isinstance(segment.item, Scalars):
        return handle(segment.columns[1]) if has_one_dtype(segment.at(0)) else None
    return handle(segment.columns[0]) if isinstance(segment.item, LeafPattern) else None
