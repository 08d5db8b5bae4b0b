"""Gradient rules against finite differences, and their answers at kinks."""

import numpy as np
import pytest
import scipy.special

from ops.harness import arguments, function, leaves, outcome, parse, plain
from ops.samples import FAMILIES, SAMPLES
from ops.worlds import FLOATS
from tostatic_runtime.eager import Parameter, Tensor, grad
from tostatic_runtime.errors import GradientError

DIFFERENTIABLE = [
    sample for sample in SAMPLES if not {"flat", "raises"} & sample.marks and set(FLOATS) & set(parse(sample.code)[0])
]


def is_float(x):
    return isinstance(x, Tensor | np.ndarray | np.generic | float | complex) and np.result_type(plain(x)).kind in "fc"


def parts(x):
    return [x.real, x.imag] if np.iscomplexobj(plain(x)) else [x]


def loss_of(sample, run, world="float64"):
    """A function from the sample's float arguments to one number, in which every result plays a nonlinear part."""
    names, fixed = parse(sample.code)[0], arguments(sample, world)
    varied = [k for k, name in enumerate(names) if name in FLOATS]

    def loss(*points):
        args = arguments(sample, world)
        for k, point in zip(varied, points, strict=True):
            args[k] = point.copy() if isinstance(fixed[k], np.ndarray) else point[()]
        args = [Tensor(x) if isinstance(x, np.ndarray) and isinstance(points[0], Tensor) else x for x in args]
        rng = np.random.default_rng(1)
        results = [part for x in leaves(run(*args)) if is_float(x) for part in parts(x)]
        return sum(np.sum(np.sin(np.where(np.isfinite(x), x, 0) * 0.3 + rng.normal(size=np.shape(x)))) for x in results)

    return loss, [np.array(fixed[k]) for k in varied]


def gradients(total, points, create_graph=False):
    if not isinstance(total, Tensor) or total.stop_gradient:
        return [np.zeros(x.shape) for x in points]
    found = grad(total, points, create_graph=create_graph, allow_unused=True)
    return [np.zeros(x.shape) if g is None else g for g, x in zip(found, points, strict=True)]


def along(vectors, directions):
    return sum(np.sum(g * np.conj(d)).real for g, d in zip(vectors, directions, strict=True))


ON_TENSORS = [sample for sample in DIFFERENTIABLE if "math." not in sample.code]  # `math` refuses a Parameter


@pytest.mark.parametrize("sample", ON_TENSORS, ids=lambda sample: sample.code)
def test_first_and_second_order(sample):
    check_gradients(sample, function(sample, on_ops=True))


ONLY_REAL = ("scipy.special.", "scipy.stats.", "median", "geomspace")  # left to the generic op, which refuses


def takes_complex_numbers(sample):
    if "-complex128" in sample.marks or sample in FAMILIES["complex"] or any(name in sample.code for name in ONLY_REAL):
        return False
    return not isinstance(outcome(function(sample), *arguments(sample, "complex128")), Exception)


@pytest.mark.parametrize("sample", list(filter(takes_complex_numbers, ON_TENSORS)), ids=lambda sample: sample.code)
def test_on_complex_arguments(sample):
    check_gradients(sample, function(sample, on_ops=True), world="complex128")


def check_gradients(sample, run, second_order=True, world="float64"):
    reference, start = loss_of(sample, function(sample), world)
    loss, _ = loss_of(sample, run, world)
    rng, step = np.random.default_rng(2), 1e-6

    def direction(x):
        return rng.normal(size=x.shape) + (1j * rng.normal(size=x.shape) if np.iscomplexobj(x) else 0)

    first, second = (list(map(direction, start)) for _ in range(2))

    def moved(directions, by):
        return [np.asarray(x + by * d) for x, d in zip(start, directions, strict=True)]

    def slope(points, create_graph=False):
        return along(gradients(loss(*points), points, create_graph), first)

    def check():
        points = list(map(Parameter, start))
        found = slope(points, create_graph=second_order)
        expected = (reference(*moved(first, step)) - reference(*moved(first, -step))) / (2 * step)
        np.testing.assert_allclose(plain(found), expected, rtol=1e-5, atol=1e-6)
        if not second_order:
            return
        up, down = (plain(slope(list(map(Parameter, moved(second, by))))) for by in (step, -step))
        curvature = along(gradients(found, points), second)
        np.testing.assert_allclose(plain(curvature), (up - down) / (2 * step), rtol=1e-5, atol=1e-6)

    if isinstance(failure := outcome(check), Exception):
        raise failure


@pytest.mark.parametrize(
    ("fn", "point", "expected"),
    [
        (np.abs, [0.0, -1.0], [0, -1]),
        (lambda x: np.maximum(x, 0), [0.0, 1.0, -1.0], [0.5, 1, 0]),
        (np.max, [2.0, 2.0, 1.0], [0.5, 0.5, 0]),
        (lambda x: np.clip(x, 0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
        (np.linalg.norm, [0.0, 0.0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3), [0.0, 0.0], [0, 0]),
        (np.std, [1.0, 1.0], [0, 0]),
        (lambda x: np.hypot(x[0], x[1]), [0.0, 0.0], [0, 0]),
        (lambda x: x**0, [0.0], [0]),
        (lambda x: x ** np.array([0, 1, 2]), [0.0, 0.0, 0.0], [0, 1, 0]),
        (lambda x: 0.0**x, [2.0], [0]),
        (np.prod, [0.0, 2.0, 3.0], [6, 0, 0]),
        (np.prod, [0.0, 0.0, 3.0], [0, 0, 0]),
        (np.cumprod, [2.0, 0.0, 3.0], [1, 8, 0]),
        (lambda x: np.logaddexp(x, -np.inf), [1.0], [1]),
        (lambda x: np.linalg.det(x.reshape(2, 2)), [1.0, 2.0, 2.0, 4.0], [4, -2, -2, 1]),
        (np.nanmean, [1.0, np.nan, 2.0], [0.5, 0, 0.5]),
        (np.nanstd, [1.0, np.nan, 3.0], [-0.5, 0, 0.5]),
        (lambda x: np.linalg.eigvalsh(x.reshape(2, 2)), [1.0, 0.0, 0.0, 1.0], [1, 0, 0, 1]),
    ],
)
def test_kinks(fn, point, expected):
    x = Parameter(point)
    np.sum(fn(x)).backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-12)


def test_each_gradient_has_its_operands_dtype():
    x, y = Parameter(np.ones(2, np.float32)), Parameter(np.ones((3, 1)))
    np.sum(np.concatenate([x, y[0]]) @ (x * y)).backward()
    assert (x.grad.dtype, y.grad.dtype) == (np.float32, np.float64)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (np.unique, "numpy.unique"),
        (lambda a: scipy.special.gammainc(a, 1.0), "gammainc. has no gradient in its argument 1"),
        (lambda x: x * 1j, "this result is complex"),
        (lambda x: scipy.special.gamma(x * 1j).real, "scipy.special.gamma"),
    ],
)
def test_a_missing_gradient_is_an_error(fn, words):
    with pytest.raises(GradientError, match=words):
        np.sum(fn(Parameter([1.0, 2.0]))).backward()
