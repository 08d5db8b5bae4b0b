"""Holds the gradient of a converted function against finite differences of the plain one."""

import functools

import numpy as np

import tostatic as ts
from fuzz.case import data
from fuzz.outcomes import Difference, observe

_STEP = 1e-6


class NoSlope(Exception):
    """The call raises, is not finite, or stands at a kink or a jump."""


def _direction(seed, shape):
    return np.random.default_rng([seed, 1]).normal(size=shape)


def _moved(step, seed, shape, dtype, flavour):
    array = data(seed, shape, dtype, flavour)
    return array + step * _direction(seed, shape) if step and dtype == "float64" else array


def _loss(outcome):
    """A fixed weighting of the floats in the result and in the arguments afterwards."""
    if outcome.error or outcome.is_undefined:
        raise NoSlope
    total = 0.0
    for k, leaf in enumerate(outcome.leaves.values()):
        if type(leaf) is float or getattr(leaf, "dtype", None) == np.float64:
            total = total + np.sum(leaf * np.cos(k + np.arange(np.size(leaf))).reshape(np.shape(leaf)))
    return total


def _by_differences(fn, call):
    def loss(step):
        return _loss(observe(fn, call, functools.partial(_moved, step)))

    before, at, after = map(loss, (-_STEP, 0, 2 * _STEP))  # unequal, or the jump of `sign` at 0 would look straight
    left, right = (at - before) / _STEP, (after - at) / (2 * _STEP)
    if not (abs(left - right) < 1e-4 * (1 + abs(left)) < 1e2 and abs(at) < 1e4):
        raise NoSlope
    return (left + right) / 2


def _by_gradient(fn, call, step=0.0):
    """The slope, or the error that the call raises on Tensors."""
    inputs = {}

    def tracked(seed, shape, dtype, flavour):
        if dtype != "float64":
            return data(seed, shape, dtype, flavour)
        inputs[seed] = ts.to_tensor(_moved(step, seed, shape, dtype, flavour), stop_gradient=False)
        return inputs[seed].copy()  # a leaf may not be written to

    outcome = observe(fn, call, tracked)
    if outcome.error:
        return outcome.error
    loss = _loss(outcome)
    if not isinstance(loss, ts.Tensor) or loss.stop_gradient:
        return 0.0
    gradients = zip(inputs, ts.grad(loss, list(inputs.values()), allow_unused=True), strict=True)
    return sum(np.sum(g.numpy() * _direction(seed, g.shape)) for seed, g in gradients if g is not None)


def slope_difference(plain, converted, call):
    with np.errstate(all="ignore"):
        expected, found = _by_differences(plain, call), _by_gradient(converted, call)
        if isinstance(found, Exception):
            return Difference(f"{type(found).__name__} on Tensors", str(found))
        if _is_close(found, expected):
            return None
        # The chain rule itself gives NaN for `sqrt(x - x)`, and a slope for `x[x == 0]` at a tie. The tape shows both.
        eager = _on_the_tape(plain, call)
        if (not np.isfinite(found) and not np.isfinite(eager)) or ("exact" in call and _is_close(found, eager)):
            raise NoSlope
        # Where the tape cannot tell, a tie shows as a slope that is right on either side of it.
        beside = (_by_gradient(converted, call, step) for step in (-_STEP, _STEP))
        if "exact" in call and np.isnan(eager) and all(_is_close(slope, expected) for slope in beside):
            raise NoSlope
    return Difference("slope" if np.isfinite(found) else "no slope", f"the slope is {found}, by differences {expected}")


def _is_close(found, expected):
    return not isinstance(found, Exception) and abs(found - expected) < 2e-4 * (1 + abs(expected))


def _on_the_tape(plain, call):
    """NaN where eager Tensors cannot run the function."""
    try:
        slope = _by_gradient(plain, call)
    except ts.ConversionError:
        return np.nan
    return np.nan if isinstance(slope, Exception) else slope
