"""Sorting, `heapq` and `bisect`."""

from __future__ import annotations

from typing import Any


def sorted_positions(ranks: Any, reverse: bool) -> list[int]:
    """A stable sort for keys that are not plain numbers, which need only `<`."""
    order = list(range(len(ranks)))
    for end in range(1, len(ranks)):
        at = end
        while at > 0 and (ranks[order[at - 1]] < ranks[end] if reverse else ranks[end] < ranks[order[at - 1]]):
            order[at] = order[at - 1]
            at -= 1
        order[at] = end
    return order


def _rise(heap: Any, position: Any, item: Any, top: Any = 0) -> None:
    while position > top and item < heap[(position - 1) // 2]:
        heap[position] = heap[(position - 1) // 2]
        position = (position - 1) // 2
    heap[position] = item


def _settle(heap: Any, top: Any, item: Any) -> None:
    """Leaves the heap as `heapq` would: the hole at `top` sinks to a leaf, and `item` rises from there."""
    hole = top
    while 2 * hole + 1 < len(heap):
        child = 2 * hole + 1
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[hole] = heap[child]
        hole = child
    _rise(heap, hole, item, top)


def heapify(heap: Any, /) -> None:
    for top in reversed(range(len(heap) // 2)):
        _settle(heap, top, heap[top])


def heap_push(heap: Any, item: Any, /) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


def heap_replace(heap: Any, item: Any, /) -> Any:
    smallest = heap[0]
    _settle(heap, 0, item)
    return smallest


def heap_pop(heap: Any, /) -> Any:
    if len(heap) == 0:
        raise IndexError("index out of range")
    last = heap.pop()
    return heap_replace(heap, last) if len(heap) > 0 else last


def heap_push_pop(heap: Any, item: Any, /) -> Any:
    return heap_replace(heap, item) if len(heap) > 0 and heap[0] < item else item


def insort_left(a: Any, x: Any) -> None:
    insert(a, bisect_left(a, x), x)


def insort_right(a: Any, x: Any) -> None:
    insert(a, bisect_right(a, x), x)


def insert(items: Any, position: Any, item: Any) -> None:
    position = max(position + len(items), 0) if position < 0 else min(position, len(items))
    items.append(item)
    for k in range(len(items) - 1, position, -1):
        items[k] = items[k - 1]
    items[position] = item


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


def smallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[: max(n, 0)]


def largest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]
