"""Decorators that make a test of a plain function, by holding it against its converted self."""

import contextlib
import functools
import inspect
import io
import numbers

import numpy as np
import pytest

import tostatic as ts

X = np.array([0.5, -1.5, 2.0, 0.25])
VECTORS = [X, -X, np.array([3.0, 1.0, 0.75, 2.5]), np.array([-0.3, -2.0, -1.25, -0.6])]


def matches(fn=None, *, calls=VECTORS, may_refuse=False, gradients=True):
    """One program gives what `fn` gives on each of `calls`: tuples of arguments, or single ones."""
    if fn is None:
        return functools.partial(matches, calls=calls, may_refuse=may_refuse, gradients=gradients)

    def test(jit):
        static = jit(fn)
        with contextlib.suppress(*[ts.ConversionError] * may_refuse):
            for args in calls:
                args = args if isinstance(args, tuple) else (args,)
                ts.testing.assert_static_matches_eager(static, *args, gradients=False)
            assert len(static.programs) == 1
            for args in calls if gradients else ():
                ts.testing.assert_static_matches_eager(static, *(args if isinstance(args, tuple) else (args,)))

    return test


matches_or_refuses = functools.partial(matches, may_refuse=True)


def scenario(steps=None, *, may_refuse=False):
    """`steps(jit)` yields and prints the same whether `jit` converts functions or leaves them alone."""
    if steps is None:
        return functools.partial(scenario, may_refuse=may_refuse)
    assert inspect.isgeneratorfunction(steps)

    def test(jit):
        assert_same_steps(steps, jit, may_refuse=may_refuse)

    return test


scenario_or_refusal = functools.partial(scenario, may_refuse=True)


def assert_same_steps(steps, jit, *, may_refuse=False):
    expected, found = list(_watch(steps, lambda fn: fn)), []
    try:
        found.extend(_watch(steps, jit))
    except ts.ConversionError:
        if not may_refuse:
            raise
        expected = expected[: len(found)]
    for number, (step, wanted) in enumerate(zip(found, expected, strict=True)):
        assert step == _roughly(wanted), f"step {number} gives {step}, not {wanted}"


def _watch(steps, jit):
    with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
        for seen in steps(jit):
            yield _snapshot([seen, printed.getvalue()])


def _snapshot(value):
    if isinstance(value, ts.Tensor):
        return ["Tensor", value.stop_gradient, _snapshot(np.asarray(value.numpy()))]
    if isinstance(value, np.ndarray | np.generic):
        return [type(value).__name__, str(value.dtype), value.shape, value.tolist()]
    if isinstance(value, dict | list | tuple):
        return [type(value).__name__, *map(_snapshot, value.items() if isinstance(value, dict) else value)]
    return [type(value).__name__, value if isinstance(value, numbers.Number) else repr(value)]


def _roughly(value):
    if isinstance(value, list):
        return list(map(_roughly, value))
    return pytest.approx(value, rel=1e-6, abs=1e-9, nan_ok=True) if isinstance(value, float) else value


def outcome(fn, *args, **kwargs):
    """The result of a call, or the class of the error that it raises."""
    try:
        return fn(*args, **kwargs)
    except ts.GradientError:
        return ts.GradientError
    except ts.ConversionError:
        raise
    except Exception as error:
        return type(error)


def leaf(data=X):
    return ts.to_tensor(data, stop_gradient=False)
