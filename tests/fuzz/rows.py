"""Holds `ts.vmap` of a case's function against the loop over three rows of arguments."""

import dataclasses
import re
import zlib
from collections import deque

import numpy as np

import tostatic as ts
from fuzz.case import data, fenced_data
from fuzz.liberties import is_allowed, rounding_slack, trips_numpy
from fuzz.outcomes import Difference, difference, observe
from fuzz.slopes import NoSlope, slope_difference

# A function that writes to its arguments keeps its rows in order, so most cases give it copies.
_ROW = """
def row(x, y, n, s):
    x, y = {}
    return g(x, y, {}, {}), x, y
"""
_MAPPED = """
def f(x, y, n, s):
    return ts.vmap(row, {})(x, y, n, s)
"""
_LOOPED = """
def f(x, y, n, s):
    return rows.stacked([row(*(a if axis is None else a[i] for a, axis in zip((x, y, n, s), {}))) for i in range(3)])
"""
_IMPORTS = "import tostatic as ts\nfrom fuzz import rows\n"


class Unstackable(Exception):
    """The rows give containers of different forms."""


def stacked(results):
    """`np.stack` of each leaf."""
    first = results[0]
    if isinstance(first, dict):
        return {key: stacked([each[key] for each in results]) for key in first}
    if all(each is None for each in results):
        return None
    if all(isinstance(each, int | float | complex | np.generic | np.ndarray) for each in results):
        return np.stack(results)
    if not all(type(each) in (list, tuple, deque) and len(each) == len(first) for each in results):
        raise Unstackable
    return type(first)(stacked(items) for items in zip(*results, strict=True))


def _with_rows(call, axes):
    """The call with three rows of each argument that has an axis."""
    x, y, n, s = (text.split(" = ")[1] for text in call.split("; "))

    def array(text):
        if text.endswith(".T"):
            return re.sub(r"\)\[::-1\], ", ")[::-1] + (3,), ", text)
        return re.sub(r"\[(::-1|1:)\]$", r"[:, \1]", re.sub(r"^(data\(\d+, )", r"\1(3,) + ", text))

    mapped = array(x), array(y), f"np.array([{n}, 2, {n} + 1])", f"np.array([{s}, 0.5, -{s}])"
    chosen = (own if axis is None else new for own, new, axis in zip((x, y, n, s), mapped, axes, strict=True))
    return "; ".join(map("{} = {}".format, "xyns", chosen))


def _variants(case):
    """The case as `ts.vmap` and as a loop. Its own text chooses the axes, and what the rows are given."""
    bits = [bool(zlib.crc32(case.source.encode()) >> k & 1) for k in range(7)]
    is_view = any("y = x" in call for call in case.calls)
    axes = 0, 0 if is_view or bits[0] else None, 0 if bits[1] else None, 0 if bits[2] else None
    arrays = "x, y" if bits[3] and bits[4] else "x.copy(), y.copy()"
    row = _ROW.format(arrays, "int(n)" if bits[5] else "n", "float(s)" if bits[6] else "s")
    source = _IMPORTS + re.sub(r"\bf\(", "g(", case.source) + row
    calls = tuple(_with_rows(call, axes) for call in case.calls)
    return [dataclasses.replace(case, source=source + f.format(axes), calls=calls) for f in (_MAPPED, _LOOPED)]


def rows_difference(case, counts):
    """The first call on which they differ, if any. The few cases that are saved run natively."""
    if not all(re.fullmatch(r"x = data[^;]*; y = [^;]*; n = [^;]*; s = [^;]*", call) for call in case.calls):
        return None
    mapped, looped = _variants(case)
    is_native = case.is_saved and not case.gradient
    static, plain = ts.to_static(mapped.function(), backend="native" if is_native else "numpy"), looped.function()
    for call in mapped.calls:
        if trips_numpy(looped, call) or isinstance((expected := observe(plain, call)).error, Unstackable):
            continue
        found = observe(static, call, fenced_data if is_native else data)
        if (unlike := difference(found, expected)) and is_allowed(looped, call, found, expected):
            continue
        if unlike := unlike or (case.gradient and _slope_difference(looped, static, call, expected, counts)):
            return Difference(unlike.kind, f"{unlike.detail}\nfor {call}\nin {mapped.source[len(case.source) :]}")
    counts["programs checked: vmap"] += 1
    return None


def _slope_difference(looped, static, call, expected, counts):
    try:
        unlike = slope_difference(looped.function(), static, call)
    except NoSlope:
        return None
    counts["gradients checked"] += 1
    is_at_a_jump = unlike and unlike.kind.endswith("slope") and rounding_slack(looped, call, expected) is None
    return None if is_at_a_jump else unlike
