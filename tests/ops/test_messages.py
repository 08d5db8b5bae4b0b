"""An error has the class and the text that eager code gives it, and its op declares that class."""

import ast
import collections
import heapq
import math
import random

import numpy as np
import pytest
import scipy.linalg

import tostatic as ts
from numpy_versions import needs_numpy
from tostatic_runtime.backends import interpreter

pytestmark = needs_numpy("2.4", "the compositions have its wording")

ARGUMENTS = {
    "x": np.arange(12.0).reshape(3, 4),
    "y": np.ones((2, 5)),
    "t": np.ones((2, 3, 4)),
    "v": np.arange(4.0),
    "u": np.arange(3.0),
    "empty": np.zeros(0),
    "singular": np.zeros((2, 2)),
    "good": np.array([0, 1]),
    "bad": np.array([1, 7, -9, 12]),
    "ints": np.array([7, 0, -1]),
    "floats": np.array([np.nan, np.inf, 0.0, 1e308, 2.5]),
}
# Values that only the running program knows.
LOCALS = {
    **{name: f"int(ints[{k}])" for k, name in enumerate(["i", "zero", "minus"])},
    **{name: f"float(floats[{k}])" for k, name in enumerate(["nan", "inf", "naught", "big", "f"])},
    "items": "[float(q) for q in v if q > 0]",
    "nothing": "[float(q) for q in v if q > 9]",
    "table": "{int(q): q for q in v if q > 0}",
    "rng": "np.random.default_rng(0)",
    "pyrng": "random.Random(0)",
}


def rows(text):
    return [row.strip() for line in text.strip().splitlines() for row in line.split(" | ")]


NATIVE = rows("""
    x[:, i] | x[0][i] | x[:, bad] | t[good, :, good + 7] | v[bad[::-1]] | v[np.arange(i) + 1] | x[:, bad] = 1
    np.maximum.at(x, (0, bad), 1) | x + y | x @ u | x.reshape(5, 2) | np.concatenate([x, y]) | empty.argmax()
    np.zeros(minus) | scipy.linalg.cholesky(singular) | int(nan) | f // naught | rng.integers(zero) | u[:1] += v
""")
ANY_SIZES = rows("""
    v += u | v += x | x[:, :1] += x | np.add(v, v, out=u) | np.exp(v, out=u[:1]) | np.add(v, 1, out=v, where=u > 0)
    np.add(v[:1], 1, out=v[:1], where=u > 0) | np.copyto(v, u, where=v > 0) | np.copyto(v, 1, where=u > 0)
    np.put(v, bad, 1) | v.flat[bad] = 1 | ints **= ints
    x[i] | t[0, bad] | x[good, u.astype(int)] | x[::zero] | x[u > 0, u > 0] | x[0] = u | v[good] = u
    np.insert(v, i, 1) | np.repeat(v, minus) | x.reshape(i, -1) | x.reshape(-1, 5) | x.reshape(minus, minus)
    np.take(x, bad, 1) | np.arange(0, 5, zero) | v @ u | np.dot(x, y) | np.inner(v, u) | np.stack([v, u])
    np.array([v, u])
    np.vstack([v for _ in range(zero)]) | empty.max() | np.percentile(empty, 50) | np.average(v, weights=u)
    np.partition(v, i) | np.linalg.inv(singular) | np.linalg.det(x) | np.linalg.solve(singular, u)
    scipy.linalg.solve(singular, good) | scipy.linalg.inv(singular) | bool(empty) | 1 if v > 0 else 2 | v.item()
    a, b = items | a, b, c, d = items | items[i] | items[i] = 1.0 | del items[i] | items.pop(i) | nothing.pop()
    items.index(f) | items.remove(f) | "abc"[i] | range(3)[i] | heapq.heappop(nothing) | table[i]
    collections.deque(nothing).popleft() | list(zip(items, v, strict=True)) | list(zip(v, u, strict=True))
    int(inf) | round(big * 1.7, -308) | i / zero | i // zero | i % zero | f / zero | f % naught | divmod(f, naught)
    complex(f) / zero | naught**minus | complex(naught) ** minus | complex(big) ** 2 | complex(inf) ** f | big**f
    pow(i, 2, zero) | "%d" % nan | math.sqrt(minus) | math.log(f, 1) | math.exp(big) | math.factorial(minus)
    rng.normal(0, minus) | rng.normal(v, u) | rng.random(minus) | rng.uniform(0, inf) | rng.choice(empty)
    rng.multivariate_normal(good, singular, method="cholesky") | np.random.default_rng(minus).random()
    pyrng.expovariate(naught) | pyrng.randrange(zero) | pyrng.sample([1], 2) | pyrng.choices([1], [inf])
""")
FIXED_SIZES = rows("""
    v[:2] = x | x[:, good] = u | np.full(3, v) | np.einsum("ij,j", x, u) | np.concatenate([x, v])
    np.broadcast_arrays(v, u) | x.reshape(5, 2, order="F")
""")


def names_in(code):
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def function_of(row, folder):
    body = [f"{name} = {code}" for name, code in LOCALS.items() if name in names_in(row)] + [row]
    names = [name for name in ARGUMENTS if name in names_in("\n".join(body))]
    path, scope = folder / "row.py", {m.__name__: m for m in (collections, heapq, math, random, scipy)} | {"np": np}
    path.write_text(f"def fails({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in body))
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["fails"], [ARGUMENTS[name] for name in names]


def failure(fn, args):
    with pytest.raises(Exception) as caught:
        fn(*(x.copy() for x in args))
    return caught.type, str(caught.value)


@pytest.fixture(autouse=True)
def errors_are_declared(monkeypatch):
    call_kernel = interpreter.call_kernel

    def call_checked(node, *args):
        try:
            return call_kernel(node, *args)
        except Exception as error:
            assert {type(error), Exception, BaseException} & {*node.errors}, f"{node} does not declare {error!r}"
            raise

    monkeypatch.setattr(interpreter, "call_kernel", call_checked)


@pytest.mark.parametrize("row", NATIVE + ANY_SIZES + FIXED_SIZES)
def test_with_fixed_sizes(row, tmp_path):
    fn, args = function_of(row, tmp_path)
    assert failure(ts.to_static(fn, backend="numpy"), args) == failure(fn, args)


@pytest.mark.parametrize("row", NATIVE + ANY_SIZES)
def test_with_run_time_sizes(row, tmp_path):
    fn, args = function_of(row, tmp_path)
    specs = [ts.InputSpec([None] * x.ndim, x.dtype) for x in args]
    static = ts.to_static(fn, input_spec=specs, backend="native" if row in NATIVE else "numpy")
    assert failure(static, args) == failure(fn, args)
