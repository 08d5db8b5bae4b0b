"""Draws that shift, scale or reorder, written round a standard draw: the same numbers, and a gradient.

Each takes the generator, then the arguments of the method that it is named after.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

# NumPy's Generator and RandomState


def _parameters(size: Any, *given: Any) -> Any:
    """The size of the draw, then each parameter as floats of that size."""
    arrays = np.broadcast_arrays(*[np.asarray(parameter, np.float64) for parameter in given])
    if size is None:
        return (arrays[0].shape if arrays[0].ndim else None, *arrays)
    return (size, *[np.broadcast_to(array, size) for array in arrays])


def _as_drawn(numbers: Any, size: Any) -> Any:
    return float(numbers) if size is None else np.ascontiguousarray(numbers) if np.ndim(numbers) else np.array(numbers)


def _require_nonnegative(parameter: Any, name: str) -> None:
    if np.any(np.less(parameter, 0)):
        raise ValueError(f"{name} < 0")


def _shifted(standard: Any, loc: Any, scale: Any, size: Any) -> Any:
    _require_nonnegative(scale, "scale")
    size, loc, scale = _parameters(size, loc, scale)
    return _as_drawn(loc + scale * standard(0.0, 1.0, size), size)


def normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _shifted(rng.normal, loc, scale, size)


def laplace(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _shifted(rng.laplace, loc, scale, size)


def logistic(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _shifted(rng.logistic, loc, scale, size)


def gumbel(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _shifted(rng.gumbel, loc, scale, size)


def lognormal(rng: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    _require_nonnegative(sigma, "sigma")
    size, mean, sigma = _parameters(size, mean, sigma)
    return _as_drawn(np.exp(mean + sigma * rng.normal(0.0, 1.0, size)), size)


def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    size, low, high = _parameters(size, low, high)
    if not np.all(np.isfinite(high - low)):
        raise OverflowError("Range exceeds valid bounds")
    if isinstance(rng, np.random.Generator):
        _require_nonnegative(high - low, "high - low")
    return _as_drawn(low + (high - low) * rng.random(size), size)


def triangular(rng: Any, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
    size, left, mode, right = _parameters(size, left, mode, right)
    if np.any((left > mode) | (mode > right) | (left == right)):
        raise ValueError(
            "left > mode" if np.any(left > mode) else "mode > right" if np.any(mode > right) else "left == right"
        )
    unit, width = rng.random(size), right - left
    rises = unit <= (mode - left) / width
    distance = np.sqrt(np.where(rises, unit * ((mode - left) * width), (1 - unit) * ((right - mode) * width)))
    return _as_drawn(np.where(rises, left + distance, right - distance), size)


def exponential(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    _require_nonnegative(scale, "scale")
    size, scale = _parameters(size, scale)
    return _as_drawn(scale * rng.standard_exponential(size), size)


def rayleigh(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    _require_nonnegative(scale, "scale")
    size, scale = _parameters(size, scale)
    return _as_drawn(scale * rng.rayleigh(1.0, size), size)


def gamma(rng: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    _require_nonnegative(scale, "scale")
    size, _, scale = _parameters(size, shape, scale)
    return _as_drawn(scale * rng.standard_gamma(shape, size), size)


def multivariate_normal(
    rng: Any, mean: Any, cov: Any, size: Any = None, check_valid: str = "warn", tol: Any = 1e-8, **options: Any
) -> Any:
    mean, cov = np.asarray(mean, np.float64), np.asarray(cov, np.float64)
    rng.multivariate_normal.as_it_is(mean, cov, 0, check_valid, tol, **options)  # draws nothing: NumPy's checks
    shape = (*(() if size is None else size if isinstance(size, (tuple, list)) else (size,)), len(mean))
    return mean + rng.standard_normal(shape) @ _factor(cov, options.get("method", "svd"), rng).T


def _factor(cov: Any, method: str, rng: Any) -> Any:
    """The square root of a covariance that NumPy takes."""
    if method == "cholesky":
        return np.linalg.cholesky(cov)
    if method == "eigh":
        values, vectors = np.linalg.eigh(cov)
    else:
        u, values, vh = np.linalg.svd(cov)
        vectors = u if isinstance(rng, np.random.Generator) else vh.T
    if _is_tied_diagonal(cov):
        return _root_of_diagonal(cov) @ (1.0 * (vectors > 0.5) - (vectors < -0.5))
    return vectors * np.sqrt(np.abs(values))


def _is_tied_diagonal(cov: Any) -> Any:
    """Whether it is diagonal with equal variances. Its vectors then only reorder the axes, but have no slope."""
    variances = np.diagonal(cov)
    has_ties = np.sum(variances[:, None] == variances) > len(variances)
    return has_ties & np.all(variances > 0) & np.all(cov == np.diag(variances))


def _root_of_diagonal(cov: Any) -> Any:
    """Its slope is NaN for a covariance between unequal variances, which would turn NumPy's vectors."""
    is_tied = np.diagonal(cov)[:, None] == np.diagonal(cov)
    return np.linalg.cholesky(np.where(is_tied, cov, 0)) + 0 * np.sqrt(np.where(is_tied, 0, cov))


def permutation(rng: Any, x: Any, axis: int = 0) -> Any:
    x = np.asarray(x)
    return np.take(x, rng.permutation(x.shape[axis]), axis) if x.ndim else rng.permutation.as_it_is(x)


def permuted(rng: Any, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    x = np.asarray(x)
    result = np.empty_like(x) if out is None else out
    if result.shape != x.shape:
        raise ValueError("out must have the same shape as x")
    np.copyto(result, x, casting="safe")
    places = np.empty_like(result, np.int64)
    places[...] = np.arange(x.size).reshape(x.shape)
    if axis is None:
        order = places.ravel("A")  # NumPy shuffles a Fortran array as it lies in memory
        result.flat[order] = result.ravel()[order[rng.permutation(x.size)]]
    else:
        result[...] = result.ravel()[rng.permuted.as_it_is(places, axis=axis)]
    return result


def shuffle(rng: Any, x: Any, *axis: Any, **named_axis: Any) -> None:
    if isinstance(x, list):
        x[:] = [x[k] for k in rng.permutation(len(x))]
    else:
        x[:0] = 0  # a read-only array raises before anything is drawn
        x[...] = rng.permutation(x, *axis, **named_axis)


def choice(
    rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: int = 0, shuffle: bool = True
) -> Any:
    a = np.asarray(a)
    options = {} if shuffle else {"shuffle": False}  # which RandomState lacks
    if not a.ndim:
        return rng.choice.as_it_is(a[()], size, replace, p, **options)
    if a.ndim > 1 and not isinstance(rng, np.random.Generator):
        raise ValueError("a must be 1-dimensional")
    chosen = np.take(a, rng.choice.as_it_is(a.shape[axis], size, replace, p, **options), axis)
    return chosen if size is None else np.asarray(chosen)


# Python's Random


def gauss(rng: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + rng.gauss(0.0, 1.0) * sigma


def normalvariate(rng: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + rng.normalvariate(0.0, 1.0) * sigma


def lognormvariate(rng: Any, mu: Any, sigma: Any) -> Any:
    return math.exp(normalvariate(rng, mu, sigma))


def python_uniform(rng: Any, a: Any, b: Any) -> Any:
    return a + (b - a) * rng.random()


def python_triangular(rng: Any, low: Any = 0.0, high: Any = 1.0, mode: Any = None) -> Any:
    unit = rng.random()
    if high == low:
        return low
    peak = 0.5 if mode is None else (mode - low) / (high - low)
    if unit > peak:
        return high + (low - high) * math.sqrt((1.0 - unit) * (1.0 - peak))
    return low + (high - low) * math.sqrt(unit * peak)


def expovariate(rng: Any, lambd: Any) -> Any:
    return rng.expovariate(1.0) / lambd


def gammavariate(rng: Any, alpha: Any, beta: Any) -> Any:
    if beta <= 0.0:
        raise ValueError("gammavariate: alpha and beta must be > 0.0")
    return rng.gammavariate.as_it_is(alpha, 1.0) * beta


def weibullvariate(rng: Any, alpha: Any, beta: Any) -> Any:
    return alpha * rng.weibullvariate(1.0, 1.0) ** (1.0 / beta)


def _item(seq: Any, position: Any) -> Any:
    if isinstance(seq, range) and len(seq) > 1:  # which may be too long to list
        return seq[0] + (seq[1] - seq[0]) * position
    return seq[position]


def python_choice(rng: Any, seq: Any) -> Any:
    if len(seq) == 0:
        raise IndexError("Cannot choose from an empty sequence")
    return _item(seq, rng.randrange(len(seq)))


def python_shuffle(rng: Any, x: Any) -> None:
    for i in range(len(x) - 1, 0, -1):
        j = rng.randrange(i + 1)
        x[i], x[j] = x[j], x[i]


def choices(rng: Any, population: Any, weights: Any = None, *, cum_weights: Any = None, k: Any = 1) -> Any:
    return [_item(population, _chosen(rng, len(population), weights, cum_weights)) for _ in range(k)]


def _chosen(rng: Any, count: Any, weights: Any, cum_weights: Any) -> Any:
    if weights is None and cum_weights is None:
        return math.floor(rng.random() * count)
    if weights is not None and cum_weights is not None:
        raise TypeError("Cannot specify both weights and cumulative weights")
    totals = np.asarray(cum_weights) if weights is None else np.cumsum(weights)
    if len(totals) != count:
        raise ValueError("The number of weights does not match the population")
    if totals[-1] <= 0:
        raise ValueError("Total of weights must be greater than zero")
    if not math.isfinite(totals[-1]):
        raise ValueError("Total of weights must be finite")
    return int(np.searchsorted(totals[:-1], rng.random() * float(totals[-1]), "right"))


def sample(rng: Any, population: Any, k: Any, *, counts: Any = None) -> Any:
    if not isinstance(population, (list, tuple, range)):
        raise TypeError("Population must be a sequence.  For dicts or sets, use sorted(d).")
    if counts is not None:
        population = [item for item, count in zip(population, counts, strict=True) for _ in range(count)]
    return [_item(population, position) for position in rng.sample.positions(len(population), k)]
