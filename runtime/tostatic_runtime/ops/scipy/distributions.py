"""The densities of `scipy.stats` that likelihoods are most often written in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..numpy.algebra import cholesky, solve
from ..numpy.basics import as_floats, asarray, require, unwrapped
from ..numpy.matrices import diagonal
from ..numpy.pointwise import where
from ..numpy.reducing import sum_
from ..operands.dispatch import Composition, NotComposed, composes
from ..primitives import special
from .functions import ndtr, xlog1py, xlogy

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _standard(x: Any, loc: Any, scale: Any) -> Any:
    return as_floats((asarray(x) - asarray(loc)) / asarray(scale))


def _checked(value: Any, outside: Any, *positive: Any) -> Any:
    """A log density that is -inf outside the support, and NaN unless its parameters are positive."""
    value = value if outside is False else where(outside, -math.inf, value)
    for parameter in positive:
        value = where(asarray(parameter) > 0, value, math.nan)
    return unwrapped(value)


def _normal(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z = _standard(x, loc, scale)
    return _checked(-0.5 * z * z - _LOG_ROOT_TAU - np.log(as_floats(scale)), False, scale)


def _student(x: Any, df: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, nu = _standard(x, loc, scale), as_floats(df)
    density = -special.betaln(nu / 2, np.float64(0.5)) - np.log(nu) / 2 - (nu + 1) / 2 * np.log1p(z * z / nu)
    limit = -0.5 * z * z - _LOG_ROOT_TAU
    return _checked(where(nu == math.inf, limit, density) - np.log(as_floats(scale)), False, df, scale)


def _gamma(x: Any, a: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, a = _standard(x, loc, scale), as_floats(a)
    return _checked(xlogy(a - 1, z) - z - special.gammaln(a) - np.log(as_floats(scale)), z < 0, a, scale)


def _beta(x: Any, a: Any, b: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, a, b = _standard(x, loc, scale), as_floats(a), as_floats(b)
    density = xlogy(a - 1, z) + xlog1py(b - 1, -z) - special.betaln(a, b) - np.log(as_floats(scale))
    return _checked(density, (z < 0) | (z > 1), a, b, scale)


def _poisson(k: Any, mu: Any) -> Any:
    k, mu = as_floats(k), as_floats(mu)
    return _checked(xlogy(k, mu) - special.gammaln(k + 1) - mu, (k < 0) | (np.floor(k) < k), mu >= 0)


def _multivariate_normal(x: Any, mean: Any = None, cov: Any = 1) -> Any:
    x, mean, cov = as_floats(x), as_floats(0 if mean is None else mean), as_floats(cov)
    if x.ndim not in (1, 2) or (mean.ndim, cov.ndim) != (1, 2) or (cov.shape[0] == 1) is True:
        raise NotComposed
    require(mean.shape[0] == cov.shape[0], ValueError, "the sizes of the mean and the covariance must match")
    factor = cholesky(cov)
    whitened = solve(factor, (x - mean).T)
    density = -0.5 * sum_(whitened * whitened, 0) - sum_(np.log(diagonal(factor))) - cov.shape[0] * _LOG_ROOT_TAU
    return density[0] if x.ndim == 2 and (x.shape[0] == 1) is True else density


def _register(distribution: str, suffix: str, log_density: Callable[..., Any]) -> None:
    composes(f"scipy.stats.{distribution}.log{suffix}")(log_density)

    @composes(f"scipy.stats.{distribution}.{suffix}")
    def density(*args: Any, **kwargs: Any) -> Any:
        if not Composition(log_density).takes(args, kwargs):
            raise NotComposed
        return np.exp(log_density(*args, **kwargs))


_register("norm", "pdf", _normal)
_register("t", "pdf", _student)
_register("gamma", "pdf", _gamma)
_register("beta", "pdf", _beta)
_register("poisson", "pmf", _poisson)
_register("multivariate_normal", "pdf", _multivariate_normal)


def _tail(probability: Callable[..., Any], sign: int) -> Callable[..., Any]:
    return lambda x, loc=0, scale=1: _checked(probability(sign * _standard(x, loc, scale)), False, scale)


composes("scipy.stats.norm.cdf")(_tail(ndtr, 1))
composes("scipy.stats.norm.sf")(_tail(ndtr, -1))
composes("scipy.stats.norm.logcdf")(_tail(special.log_ndtr, 1))
composes("scipy.stats.norm.logsf")(_tail(special.log_ndtr, -1))


def _student_tail(sign: int) -> Callable[..., Any]:
    return lambda x, df, loc=0, scale=1: _checked(
        special.stdtr(as_floats(df), sign * _standard(x, loc, scale)), False, df, scale
    )


def _chi_square_tail(probability: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, df: _checked(probability(as_floats(df) / 2, np.maximum(as_floats(x), 0) / 2), False, df)


composes("scipy.stats.t.cdf")(_student_tail(1))
composes("scipy.stats.t.sf")(_student_tail(-1))
composes("scipy.stats.chi2.cdf")(_chi_square_tail(special.gammainc))
composes("scipy.stats.chi2.sf")(_chi_square_tail(special.gammaincc))
