"""`heapq` and `bisect`."""

from __future__ import annotations

from typing import Any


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


def smallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[: max(n, 0)]


def largest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]
