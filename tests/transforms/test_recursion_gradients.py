"""Gradients through recursions that data ends, against the tape's."""

import re

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.backends.cpu.compiler import Cpu
from tostatic_runtime.backends.loops import lower
from tostatic_runtime.backends.loops.ir.printer import show_procedure
from tostatic_runtime.ir import CALL
from tostatic_runtime.passes import optimize
from transforms.checks import assert_first_order, assert_second_order, assert_tensor_gradients

X = np.array([1.0, 3.0, 0.4, 2.2, 0.7, 1.6, 0.9])
CHILDREN = np.array([[1, 2, -1], [3, 4, 5], [-1, 6, -1], *[[-1] * 3] * 4])


def integral(p):
    def f(t):
        return np.exp(-p[0] * t * t) * np.cos(p[1] * t)

    def halve(a, b, whole):
        middle = (a + b) / 2
        left, right = (middle - a) * (f(a) + f(middle)) / 2, (b - middle) * (f(middle) + f(b)) / 2
        return left + right if abs(left + right - whole) < 2e-2 else halve(a, middle, left) + halve(middle, b, right)

    return halve(0.0, 2.0, 10.0)


def tree_sum(x):
    def force(cell, at):
        if x[cell] < 0.5:
            return np.sqrt(x[cell]) * at
        total, k = np.sin(x[cell] * at), 0
        while k < 3 + (at > 50):
            if CHILDREN[cell, k] >= 0:
                total = np.tanh(total) + force(CHILDREN[cell, k], at * x[k])
            k += 1
        return total

    result, i = np.float64(0), 0
    while x[i] != x[2]:
        result, i = result + force(np.int64(0), x[i]), i + 1
    return result


def mutual(x):
    def even(v, w):
        return np.sum(v * w) if v[0] < 0.2 else odd(v * 0.7, w) * v[1]

    def odd(v, w):
        return np.sum(v) if v[0] < 0.2 else even(np.sin(v), w) + w[2]

    return even(x, x * 2)


def halves(x):
    def merged(v):
        if len(v) <= 1:
            return np.exp(v)
        middle = len(v) // 2
        return np.concatenate([merged(v[middle:]) * v[0], merged(v[:middle])])

    return np.sum(np.cumsum(merged(x[x > 0.5] / 3)) ** 2)


def in_place(x):
    def relax(a, i):
        if a[i] < 0.1 or i + 1 == len(a):
            return
        a[i + 1] *= np.tanh(a[i])
        relax(a, i + 1)
        a[i] += a[i + 1] ** 2

    relax(a := x * 1, np.argmin(x) - 2)
    return np.sum(a**2)


def appends(x):
    def walk(v, found):
        if v > 0.5:
            found.append(v * x[1])
            walk(v / 2, found)
            walk(v / x[1], found)

    walk(x[3], found := [x[0]])
    return np.sum(np.cumsum(np.stack(found)) ** 2)


def nested(x):
    def inner(v, scale):
        return np.sum(v) if v[0] < 0.3 else inner(v * 0.6, scale) * scale[1]

    def outer(t):
        return t if t < 0.4 else outer(t / 2) * inner(x * t, np.cos(x * t))

    return outer(x[3])


def unused_pole(x):
    def both(v):
        if v < 0.5:
            return v, np.sqrt(v - v)
        first, second = both(v / 2)
        return first * v, second + v

    return both(x[1])[0]


CASES = [integral, tree_sum, mutual, halves, in_place, appends, nested, unused_pole]


@pytest.mark.parametrize("fn", CASES)
def test_a_first_derivative(fn):
    backend = "native" if fn in (tree_sum, halves, in_place) else "numpy"
    assert any(node.op is CALL for node in assert_first_order(fn, X, backend).body.walk())


@pytest.mark.parametrize("fn", [tree_sum, in_place, appends])
def test_a_second_derivative(fn):
    assert_second_order(fn, X, "numpy")


def test_the_grad_node_to_the_second_order():
    assert_tensor_gradients(mutual, X, "numpy")


def test_a_third_derivative():
    def power(x):
        return np.sin(x) if x < 0.5 else power(x / 2) * x

    def derivative(fn):
        return lambda x: ts.value_and_grad(fn)(x)[1]

    third = derivative(derivative(derivative(power)))
    assert ts.to_static(third, backend="numpy")(np.float64(1.7)) == pytest.approx(third(np.float64(1.7)))


def reads(x, a, lo, hi):
    if hi - lo == 1:
        return np.sin(x[lo])
    return reads(x, a, lo, (lo + hi) // 2) * reads(x, a, (lo + hi) // 2, hi)


def writes(x, a, lo, hi):
    if hi - lo == 1:
        a[lo] = np.sin(a[lo]) * x[lo]
        return a[lo]
    return writes(x, a, lo, (lo + hi) // 2) * writes(x, a, (lo + hi) // 2, hi)


@pytest.mark.parametrize("recurse", [reads, writes])
def test_a_call_costs_one_element_of_an_array_of_any_size(recurse):
    def total(x):
        x, a = (v := x[x > 0]), v * 2
        return recurse(x, a, np.int64(0), np.sum(x > 0)) + np.sum(a)

    _, *functions = lower(optimize(assert_first_order(total, X, "numpy")), Cpu())
    copies = re.findall(r"(b\d+)\[i0\] <- b\d+\[i0\]", "".join(map(show_procedure, functions)))
    assert len(functions) == 2 and not copies


def test_a_result_that_no_gradient_reaches_has_no_history():
    def both(x, plain):
        if plain[0] < 0.5:
            return x, plain
        return both(x * 2, plain / 2)

    tensor, plain = ts.to_static(both, backend="numpy")(ts.to_tensor(X, stop_gradient=False), X)
    assert not tensor.stop_gradient and type(plain) is np.ndarray


def test_a_result_is_a_tensor_only_on_the_path_that_makes_it_one():
    def scaled(y, tensor):
        if y[0] < 0.5:
            return y
        return scaled(y / 2 * tensor if y[0] > 3 else y / 2, tensor)

    static, tensor = ts.to_static(scaled, backend="numpy"), ts.to_tensor(X, stop_gradient=False)
    assert [type(static(X * k, tensor)) for k in (2, 5)] == [np.ndarray, ts.Tensor]
