import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tostatic_runtime.eager import Parameter, grad, no_grad, to_tensor
from tostatic_runtime.eager.writes import hand_over
from tostatic_runtime.errors import GradientError


def multiply_in_place(y):
    y *= np.cos(y)
    y **= 2
    return y


def out_argument(y):
    np.tanh(y, out=y)
    np.sin(y, out=y)
    return y


def normalise_a_result(y):
    y = np.exp(y)
    y /= y.sum()
    y = np.tanh(y)
    y[0] = 0
    return y


def write_through_a_view(y):
    column = y.T[1]
    column *= y[0, 0]
    return y * y


def view_sees_a_later_write(y):
    flat = y.reshape(-1)[1:]
    y[1] = np.sin(y[0])
    return flat * flat


def view_of_zeros_gains_a_gradient(y):
    table = np.zeros_like(y)
    row = table[0]
    table[:, 1:] = y[1, 1] ** 3
    return row


def recurrence(y):
    for k in range(1, 3):
        y[k] = np.sin(y[k - 1]) * y[k]
    return y


def fancy_writes(y):
    y[[0, 2, 0], 1] = y[1] ** 2
    y[y > 0.9] *= y[1, 0]
    np.add.at(y, ([1, 1], [0, 0]), y[0, :2] ** 2)
    return y


def overlapping_copy(y):
    y[1:] = y[:-1]
    y += y.T
    return y**2


def constant_overwrites(y):
    z = y.copy() ** 3
    y[...] = 1
    z[0] = 2
    return y + z


def reshape_that_copies(y):
    flat = y.T.reshape(-1)
    flat[0] = 5
    return flat * y.ravel()


PROGRAMS = [
    multiply_in_place,
    out_argument,
    normalise_a_result,
    write_through_a_view,
    view_sees_a_later_write,
    view_of_zeros_gains_a_gradient,
    recurrence,
    fancy_writes,
    overlapping_copy,
    constant_overwrites,
    reshape_that_copies,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_differentiate_to_second_order(program):
    start, direction = np.random.default_rng(0).uniform(0.2, 1.2, (2, 3, 3))

    def loss(x):
        result = program(x * 1.0)
        return np.sum(result * np.cos(np.arange(result.size)).reshape(result.shape))

    x, step = Parameter(start), 1e-4
    value = loss(x)
    slope = np.sum(grad(value, x, create_graph=True)[0] * direction)
    curvature = np.sum(grad(slope, x)[0] * direction)
    left, middle, right = (loss(start + k * step * direction) for k in (-1, 0, 1))
    assert_allclose(value.item(), middle)
    assert_allclose(slope.item(), (right - left) / (2 * step), rtol=1e-5)
    assert_allclose(curvature.item(), (right - 2 * middle + left) / step**2, rtol=1e-4)
    assert_allclose(np.sum(grad(loss(x), x)[0] * direction).item(), slope.item())


@pytest.mark.parametrize("target", [lambda p: p, lambda p: p[:1], lambda p: p.reshape(1, 2).T])
def test_a_leaf_is_written_only_under_no_grad(target):
    p = Parameter([1.0, 2.0])
    with pytest.raises(GradientError, match="leaf"):
        target(p)[0] = 5
    assert (p.tolist(), p._version) == ([1, 2], 0)
    with no_grad():
        target(p)[0] = 5
    assert (p.tolist(), p._version, p.is_leaf, p.stop_gradient) == ([5, 2], 1, True, False)


def test_an_overwritten_value_is_an_error_only_if_it_is_read():
    x = Parameter([1.0, 2.0])
    y = x * 1
    reads_operand, reads_result, reads_other = np.sin(y), np.exp(y), y * 3
    y.detach()[0] = 0
    with pytest.raises(GradientError, match="operand 1 of `sin`.*modified in place"):
        reads_operand.backward()
    (reads_result + reads_other).backward()
    assert_allclose(x.grad.numpy(), np.exp([1, 2]) + 3)


def test_an_overwritten_result_or_index_is_caught():
    x, where = Parameter([1.0, 2.0]), to_tensor([0, 0])
    result, gathered = np.exp(x), x[where]
    result.detach()[0] = where[0] = 1
    for output in (result, gathered):
        with pytest.raises(GradientError, match="modified in place"):
            output.backward()


def test_plain_arrays_may_change_after_the_forward_pass():
    x, weights, where = Parameter([1.0, 2.0]), np.array([3.0, 4.0]), np.array([0, 0])
    loss = np.sum(x[where] * weights)
    weights[:], where[:] = 0, 1
    loss.backward()
    assert x.grad.tolist() == [7, 0]


def test_a_failed_write_changes_nothing():
    t = to_tensor([1.0, 2.0])
    with pytest.raises(IndexError):
        t[[0, 5]] = Parameter(3.0)
    with pytest.raises(ValueError, match="read-only"):
        np.broadcast_to(t, (2, 2))[0] = 1
    assert (t.tolist(), t._version, t.stop_gradient) == ([1, 2], 0, True)


def test_a_small_write_does_not_copy_the_array():
    t, v = to_tensor(np.zeros((1000, 1000))), Parameter(2.0)
    tracemalloc.start()
    t[3] = v
    t[[1, 2], 5] = t[3, 0] * v
    t[4, 4] += v
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < t.nbytes / 20
    t.sum().backward()
    assert v.grad.item() == 1009


def test_handing_over_an_array_looks_like_a_write():
    alone, viewed, saved = (Parameter([1.0, 2.0]) for _ in range(3))
    view, pending, new = viewed[1:], np.sin(saved), np.array([3.0, 4.0])
    for target in (alone, viewed, saved):
        hand_over(target, new if target is alone else new.copy())
        assert (target.tolist(), target._version, target.is_leaf) == ([3, 4], 1, True)
    assert alone._data is new
    assert view.tolist() == [4]
    with pytest.raises(GradientError, match="modified in place"):
        pending.backward()
