"""Runaway unrolling, recursion and recapture each end in an error that names the cause."""

import itertools

import numpy as np
import pytest

import tostatic as ts
from tostatic import static_function
from tostatic.capture.control import loops, recursion

X = np.ones(4)


@pytest.fixture
def low_limits(monkeypatch):
    """Reaching the real ones takes a few seconds."""
    for module in (loops, recursion):
        monkeypatch.setattr(module, "MOST_NODES", 1000)
        monkeypatch.setattr(module, "MOST_OPEN_STEPS", 3000)
    monkeypatch.setattr(loops, "MOST_OPEN_ITERATIONS_WITH_OPS", 300)


def counted(x):
    for k in range(10**5):
        x = x + len(str(k))
    return x


def nested(x):
    for a in range(40):
        for b in range(40):
            for c in range(40):
                x = x + len(str(a + b + c))
    return x


def endless(x):
    for step in itertools.cycle([np.sin, np.cos]):
        x = step(x)


def endless_without_ops(x):
    for _ in itertools.cycle("ab"):
        pass


def growing(x):
    steps = [np.sin]
    for step in steps:
        steps.append(step)
        x = step(x)


def tree(x, depth=40):
    return x * len(str(depth)) if depth == 0 else tree(x + 1, depth - 1) + tree(x * 2, depth - 1)


def fibonacci(x, n=60):
    return len(str(n)) if n < 2 else fibonacci(x, n - 1) + fibonacci(x, n - 2)


def halves(x):
    yield x
    if x[0] > 0:
        yield from halves(x / 2)


def all_halves(x):
    return sum(halves(x))


@pytest.mark.parametrize(
    ("fn", "error", "cause"),
    [
        (counted, ts.RunTimeValueError, "as text.* unrolling it takes more than 1,000 ops"),
        (nested, ts.RunTimeValueError, "as text.* unrolling it takes more than 1,000 ops"),
        (endless, ts.LimitError, "unrolling it takes more than 300 iterations"),
        (endless_without_ops, ts.LimitError, "unrolling it takes more than 3,000 iterations"),
        (growing, ts.ConversionError, "unrolling it takes more than"),
        (tree, ts.RunTimeValueError, "as text.* `tree` calls itself too often to be inlined"),
        (fibonacci, ts.RunTimeValueError, "as text.* `fibonacci` calls itself too often"),
        (all_halves, ts.LimitError, "generator `halves` calls itself"),
    ],
)
def test_a_runaway_is_refused_at_the_users_line(fn, error, cause, jit, low_limits):
    with pytest.raises(error, match=cause) as caught:
        jit(fn)(X)
    assert caught.value.source.file == __file__ and caught.value.cure


def test_a_hopeless_loop_is_refused_long_before_the_limit(jit, monkeypatch):
    trips, original = [], loops.PythonLoop._check_size
    monkeypatch.setattr(loops.PythonLoop, "_check_size", lambda *args: trips.append(1) or original(*args))
    with pytest.raises(ts.ConversionError, match="more than 100,000 ops"):
        jit(counted)(X)
    assert len(trips) < 3000


def test_a_generous_count_that_python_cuts_short_is_no_runaway(jit):
    def f(x):
        for k in range(10**9):
            if len(str(k)) > 2:
                break
            x = x + 1
        return x

    np.testing.assert_array_equal(jit(f)(X), f(X))


def test_recursion_that_python_ends_is_unrolled(jit):
    np.testing.assert_array_equal(jit(tree)(X, 7), tree(X, 7))


def test_endless_recapture_is_stopped_and_old_programs_still_run(jit):
    static, most = jit(lambda x, name: x * len(name)), static_function.MOST_CAPTURES
    for k in range(most):
        assert static(X, "a" * k)[0] == k
    assert len(static.programs) == static_function.MOST_PROGRAMS
    with pytest.raises(ts.LimitError, match=f"captured {most} times.*name is"):
        static(X, "b")
    assert static(X, "a" * (most - 1))[0] == most - 1
