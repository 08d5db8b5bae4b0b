"""Decorators that make a test of a plain function, by holding it against its converted self.

Each names one outcome, so a function that converts today cannot come to be refused unseen.
"""

import contextlib
import copy
import functools
import inspect
import io
import numbers

import numpy as np
import pytest

import tostatic as ts

X = np.array([0.5, -1.5, 2.0, 0.25])
VECTORS = [X, -X, np.array([3.0, 1.0, 0.75, 2.5]), np.array([-0.3, -2.0, -1.25, -0.6])]


def matches(fn=None, *, calls=VECTORS, gradients=True):
    """One program gives what `fn` gives on each of `calls`: tuples of arguments, or single ones."""
    if fn is None:
        return functools.partial(matches, calls=calls, gradients=gradients)

    def test(jit):
        static = jit(fn)
        for args in calls:
            ts.testing.assert_static_matches_eager(static, *_as_tuple(args), gradients=False)
        assert len(static.programs) == 1
        for args in calls if gradients else ():
            ts.testing.assert_static_matches_eager(static, *_as_tuple(args))

    return test


def refused(error, *, given=X):
    """The function is refused with just this class of error. Once it converts, it takes `matches` instead."""

    def decorate(fn):
        def test(jit):
            with _raises_refusal(error):
                jit(fn)(*copy.deepcopy(_as_tuple(given)))

        return test

    return decorate


def scenario(steps):
    """`steps(jit)` yields and prints the same whether `jit` converts functions or leaves them alone."""
    assert inspect.isgeneratorfunction(steps)

    def test(jit):
        assert_same_steps(steps, jit)

    return test


def refused_scenario(error, *, step=0):
    """A `scenario` that is refused with just this class of error, on its way to the yield numbered `step`."""

    def decorate(steps):
        def test(jit):
            assert_refused_at_step(steps, jit, error, step)

        return test

    return decorate


def assert_same_steps(steps, jit):
    expected = list(_watch(steps, lambda fn: fn))
    _compare_steps(list(_watch(steps, jit)), expected)


def assert_refused_at_step(steps, jit, error, step=0):
    expected, found = list(_watch(steps, lambda fn: fn)), []
    with _raises_refusal(error):
        found.extend(_watch(steps, jit))
    assert len(found) == step, f"step {len(found)} is refused, not step {step}"
    _compare_steps(found, expected[:step])


@contextlib.contextmanager
def _raises_refusal(error):
    with pytest.raises(error) as caught:
        yield
    assert caught.type is error, f"refused with {caught.value!r}, not {error.__name__}"
    assert caught.value.source and caught.value.cure, f"no line or no cure in {caught.value!r}"


def _as_tuple(args):
    return args if isinstance(args, tuple) else (args,)


def _compare_steps(found, expected):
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
