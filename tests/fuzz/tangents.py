"""Holds forward mode against reverse mode, on a weighted sum of all the floats that a case's function gives."""

import dataclasses
import re
import zlib

import numpy as np

import tostatic as ts
from fuzz.case import data, fenced_data
from fuzz.liberties import trips_numpy
from fuzz.outcomes import Difference, observe

_MODES = {
    "reverse": "along(ts.grad(loss)(varied), varied)",
    "forward": "ts.jvp(loss, (varied,), ([weights(part) for part in varied],))[1]",
    "columns": "along(ts.jacobian(loss, mode='forward')(varied), varied)",
}
_SLOPE = """
def {}(x, y, n, s):
    def loss(varied):
        a, b = varied[0] if x.dtype == float else x.copy(), varied[-1] if y.dtype == float else y.copy()
        return total(g(a, b, n, s)) + total([a, b])

    varied = [part for part in (x, y) if part.dtype == float]
    return {}
"""
_IMPORTS = "import tostatic as ts\nfrom fuzz.tangents import along, total, weights\n"


def weights(x):
    return np.cos(np.arange(np.size(x))).reshape(np.shape(x))


def along(gradients, varied):
    return sum(np.sum(g * weights(x)) for g, x in zip(gradients, varied, strict=True))


def total(value):
    if isinstance(value, dict | list | tuple):
        return sum([total(item) for item in (value.values() if isinstance(value, dict) else value)], np.float64(0))
    is_float = isinstance(value, float | np.ndarray) and np.result_type(value) == np.float64
    return np.sum(value * weights(value)) if is_float else np.float64(0)


def tangents_difference(case, counts):
    """Either mode may give NaN where the chain rule fails, so only two finite slopes must agree."""
    if not any("'float64'" in call for call in case.calls):
        return None
    bits, source = zlib.crc32(case.source.encode()), _IMPORTS + re.sub(r"\bf\(", "g(", case.source)
    is_native, mode = bits % 4 == 0, "columns" if bits % 3 == 0 else "forward"
    source += _SLOPE.format("f", _MODES["reverse"]) + _SLOPE.format("forward", _MODES[mode])
    reverse = dataclasses.replace(case, source=source).function()
    by_reverse = ts.to_static(reverse, backend="numpy")
    by_forward = ts.to_static(reverse.__globals__["forward"], backend="native" if is_native else "numpy")
    for call in (call for call in case.calls if not trips_numpy(case, call)):
        expected, found = observe(by_reverse, call), observe(by_forward, call, fenced_data if is_native else data)
        if type(found.error) is not type(expected.error) or found.printed != expected.printed:
            return Difference("effects", f"{mode} gives {found.error!r}, and reverse {expected.error!r}\nfor {call}")
        a, b = (outcome.leaves.get("result", np.nan) for outcome in (found, expected))
        if np.isfinite([a, b]).all() and "smooth" in call and abs(a - b) > 1e-4 * (1 + abs(b)):
            return Difference("tangent", f"{mode} gives {a}, and reverse {b}\nfor {call}")
        counts["tangents checked"] += bool(np.isfinite([a, b]).all())
        counts["slopes that only reverse mode finds"] += bool(np.isfinite(b) and not np.isfinite(a))
    counts["programs checked: forward"] += 1
    return None
