"""Recursion that data ends, in plain Python. Python, Numba and tostatic all run the same source."""

import numpy as np

from .case import Case


def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


def partition(a, low, high):
    pivot, i = a[high], low
    for j in range(low, high):
        if a[j] < pivot:
            a[i], a[j] = a[j], a[i]
            i += 1
    a[i], a[high] = a[high], a[i]
    return i


def sort_range(a, low, high):
    if low < high:
        middle = partition(a, low, high)
        sort_range(a, low, middle - 1)
        sort_range(a, middle + 1, high)


def quicksort(a, shuffled):
    """Sorts in the caller's `a`, which is filled again first so that each call has the same work."""
    a[:] = shuffled
    sort_range(a, 0, len(a) - 1)
    return a


RECURSIONS = {
    "fibonacci": Case(fibonacci, 25, lambda rng, n: (np.int64(min(n, 30)),)),
    "quicksort": Case(quicksort, 20_000, lambda rng, n: (np.empty(n), rng.random(n))),
}
