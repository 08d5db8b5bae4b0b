"""An error in a recursion keeps the writes before it, and handlers work round a recursion and inside one."""

import functools
import signal

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps, outcome

TABLE = np.array([3, 0, 4, 9, 1, -1])


def on_both_back_ends(steps):
    return lambda backend: assert_same_steps(steps, functools.partial(ts.to_static, backend=backend))


@on_both_back_ends
def test_writes_before_an_error_are_kept(jit):
    class Walker:
        def __init__(self):
            self.depth, self.path = 0, []

        def walk(self, visits, at):
            visits[at] += 1
            self.depth += 1
            self.path.append(at)
            if TABLE[at] < 0:
                raise ValueError(f"a dead end at {at}")
            if at != 1:
                self.walk(visits, TABLE[at])
            self.depth -= 1

    walker, visits = Walker(), np.zeros(6)
    walk = jit(walker.walk)
    for start in np.array([2, 0, 5]):
        yield outcome(walk, visits, start), visits, walker.depth, walker.path


@on_both_back_ends
def test_a_write_only_on_the_way_to_an_error(jit):
    log = []

    def down(n):
        if n == 3:
            log.append(n)
            raise KeyError
        return 0 if n == 0 else down(n - 1)

    static = jit(down)
    yield [outcome(static, n) for n in np.array([2, 5])], log


@on_both_back_ends
def test_an_error_passes_copies_back(jit):
    def spread(a, n):
        a[0] += 1
        if n > 0:
            spread(a[::-1][:-1], n - 1)

    a = np.zeros(4)
    yield outcome(jit(spread), a, np.int64(9)), a


@on_both_back_ends
def test_a_handler_round_a_recursion(jit):
    class Found(Exception):
        def __init__(self, at):
            self.at = at

    def find(start):
        steps = 0

        def search(at):
            nonlocal steps
            steps += 1
            if TABLE[at] == 0:
                raise Found(at)
            search(TABLE[at])

        try:
            search(start)
        except Found as found:
            return "found", int(found.at), steps
        except IndexError as error:
            print(error)
            return "lost", -1, steps
        except RecursionError:
            return "endless", -1, 0

    static = jit(find)
    yield [static(start) for start in np.array([2, 0, 5])]


@on_both_back_ends
def test_handlers_inside_a_recursion(jit):
    def total(at, left):
        if left == 0:
            return 1.0 / int(TABLE[at])
        try:
            return total(TABLE[at], left - 1) + 1
        except ZeroDivisionError:
            return 100.0
        finally:
            print("leaving", at)

    static = jit(total)
    yield [outcome(static, *pair) for pair in np.array([[2, 1], [2, 2], [0, 4], [1, 0]])]


def test_pythons_limit_keeps_the_writes(backend):
    def climb(count):
        count += 1
        if count[0] > 0:
            climb(count)

    count = np.zeros(1)
    with pytest.raises(RecursionError):
        ts.to_static(climb, backend=backend)(count)
    assert count[0] > 500


def test_ctrl_c_keeps_the_progress(backend):
    def visit(counts, depth):
        counts[0] += 1
        if depth > 0:
            visit(counts, depth - 1)
            visit(counts, depth - 1)

    static, counts = ts.to_static(visit, backend=backend), np.zeros(1)
    static(np.zeros(1), np.int64(1))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            static(counts, np.int64(60))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert counts[0] > 0
