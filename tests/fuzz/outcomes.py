"""All that a caller can see of one call, and how two such outcomes differ."""

import contextlib
import io
import itertools
import signal
import traceback
import warnings
from collections import deque
from dataclasses import dataclass

import numpy as np

import tostatic as ts
from fuzz.case import arguments, data
from fuzz.props import outer, reset_outer


@dataclass
class Outcome:
    leaves: dict  # the numbers in the result, the arguments' memory and outer state, and containers' types, by path
    printed: str
    next_draw: float  # which tells where the random stream stands
    error: Exception | None
    is_undefined: bool  # it casts to an integer what none can hold, for which NumPy promises nothing


@dataclass(frozen=True)
class Difference:
    kind: str  # which shrinking must keep
    detail: str


def leaves_of(value, path="result"):
    if isinstance(value, dict | list | tuple | deque):
        yield path, f"{type(value).__name__} of {len(value)}"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_of(item, f"{path}[{key!r}]")
    else:
        yield path, value


def observe(fn, call, make=data):
    """A refusal is raised; any other error is part of the outcome."""
    _, allowance = signal.getitimer(signal.ITIMER_PROF)  # a worker's, else 0
    signal.setitimer(signal.ITIMER_PROF, allowance, allowance)
    memory, leaves, error = [], {}, None

    def recorded(*recipe):
        memory.append(make(*recipe))
        return memory[-1]

    args = arguments(call, recorded).values()
    reset_outer(), np.random.seed(0)
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        try:
            leaves = dict(leaves_of(fn(*args)))
        except ts.ConversionError:
            raise
        except Exception as raised:
            error = raised
    leaves.update([*leaves_of(memory, "memory"), *leaves_of(vars(outer), "outer")])
    is_undefined = any("invalid value encountered in cast" in str(each.message) for each in warned)
    return Outcome(leaves, printed.getvalue(), np.random.rand(), error, is_undefined)


def difference(found, expected, slack=None):
    """The first way in which `found` is not `expected`, or None. `slack` is a further tolerance for each path."""
    is_name_error = type(found.error) is UnboundLocalError and type(expected.error) is NameError  # in a closure
    if type(found.error) is not type(expected.error) and not is_name_error:
        kind = f"{type(found.error).__name__} for {type(expected.error).__name__}".replace("NoneType", "a result")
        frames = traceback.format_tb(found.error.__traceback__)[-3:] if found.error else []
        return Difference(kind, "".join([*frames, f"{found.error!r}, and NumPy {expected.error!r}"]))
    if found.printed != expected.printed:
        return Difference("text", f"it prints {found.printed!r}, and NumPy {expected.printed!r}")
    if found.next_draw != expected.next_draw:
        return Difference("draws", "it leaves the random stream elsewhere than NumPy does")
    for path, wanted in expected.leaves.items():
        given = found.leaves.get(path)
        if kind := _unlike(given, wanted, path, (slack or {}).get(path, 0)):
            return Difference(kind, f"{path} is {given!r}, and in NumPy {wanted!r}")
    arrays = [path for path, leaf in found.leaves.items() if isinstance(leaf, np.ndarray)]
    for one, other in itertools.combinations(arrays[:12], 2):
        if (shares := _overlap(found, one, other)) != _overlap(expected, one, other):
            return Difference("aliasing", f"that {one} shares memory with {other} is {shares}, and in NumPy not")
    for path in arrays:
        given, wanted = found.leaves[path], expected.leaves[path]
        if _order(given) != _order(wanted):
            return Difference("layout", f"{path} has the strides {given.strides}, and in NumPy {wanted.strides}")
    return None


def _overlap(outcome, one, other):
    return np.shares_memory(outcome.leaves[one], outcome.leaves[other])


def _order(array):
    """Its axes from the longest stride to the shortest, less those that have no say."""
    axes = [k for k, n in enumerate(array.shape) if n > 1 and array.size and array.strides[k]]
    return sorted(axes, key=lambda k: -abs(array.strides[k]))


def _unlike(given, wanted, path, slack):
    if isinstance(wanted, str) or wanted is None:
        return "structure" if given != wanted else None
    # The second liberty, which a program does not take for what is in a dict.
    is_promoted = "'" not in path and (type(wanted), type(given)) in ((float, np.float64), (int, np.int64))
    a, b = np.asarray(given), np.asarray(wanted)
    if not is_promoted and (type(given), a.dtype) != (type(wanted), b.dtype):
        return "type"
    if a.shape != b.shape:
        return "shape"
    if a.dtype.kind not in "fc":
        return None if np.array_equal(a, b) else "values"
    rounding = 4 * np.finfo(a.dtype).eps * 8 ** (a.real.itemsize // 4)
    with np.errstate(all="ignore"):
        is_close = np.abs(a - b) <= rounding * (1 + np.abs(b)) + slack
    # Whether a complex product with an infinity is infinite or NaN is up to the BLAS.
    are_lost = ~np.isfinite(a) & ~np.isfinite(b) if a.dtype.kind == "c" else np.isnan(a) & np.isnan(b)
    return None if np.all((a == b) | are_lost | is_close & np.isfinite(b)) else "values"
