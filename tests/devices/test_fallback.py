"""Ops that a device lacks: they run on the CPU, warn once, and keep their in-place outputs in place."""

import warnings

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic_runtime.optim import merged_momentum

DATA = np.array([1.0, 8.0, 27.0])


@pytest.fixture
def warned():
    """The names of the ops that have warned so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message).split("`")[1] for each in caught if each.category is ts.FallbackWarning]


@ts.custom_op
def cube(x):
    assert type(x) is np.ndarray
    return x**3


@cube.backward
def cube_grad(x, out_grad):
    return 3 * x**2 * out_grad


@cube_grad.backward
def cube_grad2(x, out_grad, x_grad_grad):
    return 6 * x * out_grad * x_grad_grad, 3 * x**2 * x_grad_grad


@ts.custom_op(outputs=("x_out", "ys_out", "zs_out"), inplace={"x": "x_out", "ys": "ys_out", "zs": "zs_out"})
def bump(x, ys, zs=None, *, fails=False):
    for array in [x, *ys, *(zs or [])]:
        array += 1
    if fails:
        raise ArithmeticError("the kernel failed")


def lacking(x):
    return np.cbrt(x) + np.cbrt(x + 1) + cube(x) + np.fft.fft(x).real + np.exp2(x)


def test_each_op_warns_once_by_its_own_name(device, mode, warned):
    fn = mode(lacking)
    for _ in range(2):
        found = fn(ts.to_tensor(DATA, device=device))
    assert found.device == device
    assert_allclose(found.numpy(), lacking(DATA))
    assert warned() == ["cbrt", "cube", "fft"]


def test_the_warning_points_at_the_caller(device):
    with pytest.warns(RuntimeWarning, match="`cbrt` falls back to the CPU") as caught:
        np.cbrt(ts.to_tensor(DATA, device=device))
    assert caught[0].filename == __file__


def test_explain_has_a_line_for_each(device, backend):
    report = ts.to_static(lambda x: np.cbrt(x) + cube(x) + np.exp2(x), backend=backend).explain(
        ts.to_tensor(DATA, device=device, stop_gradient=False)
    )
    assert [line.split("`")[1] for line in report.splitlines() if "falls back" in line] == ["cbrt", "cube", "cube_grad"]


def test_a_dtype_that_the_device_lacks(strict, mode, warned):
    def fn(x):
        x[1:] = x[:2] * 3
        return x.astype("float32") + 1

    x = ts.to_tensor(DATA, "float16", device=strict)
    view = x[::-1]
    found = mode(fn)(x)
    assert x.device == found.device == strict and x.dtype == "float16"
    assert (view.tolist(), found.tolist()) == ([24, 3, 1], [2, 4, 25])
    assert warned()[0] == "multiply" and {"add", "cast"}.isdisjoint(warned())


def test_a_cast_to_such_a_dtype_falls_back(strict, warned):
    fn, x = ts.to_static(lambda x: x.astype("float16").copy()[::-1]), ts.to_tensor(DATA, device=strict)
    assert fn(x).tolist() == [27, 8, 1] and warned() == ["cast"]
    assert fn.explain().count("falls back") == 1


def test_the_choice_is_by_device_too(mode, warned):
    narrow = array_api_strict.Device("no_float64")
    fn = mode(lambda x: np.exp(x))
    assert fn(ts.to_tensor(DATA, "float32", device=narrow)).device == narrow and warned() == []
    assert_array_equal(fn(ts.to_tensor(DATA, device=narrow)).numpy(), np.exp(DATA))
    assert warned() == ["exp"]


def test_gradients_of_a_custom_op(device, mode, warned):
    x = ts.to_tensor(DATA, device=device, stop_gradient=False)
    (first,) = ts.grad(mode(lambda x: cube(x).sum())(x), x, create_graph=True)
    first.sum().backward()
    assert first.device == x.grad.device == device
    assert_allclose([first.numpy(), x.grad.numpy()], [3 * DATA**2, 6 * DATA])
    assert warned() == ["cube", "cube_grad", "cube_grad2"]


@pytest.mark.parametrize("has_zs", [False, True])
def test_an_in_place_custom_op(device, mode, warned, has_zs):
    x, *others = [ts.to_tensor(DATA + k, device=device) for k in range(4)]
    ys, zs, views = others[:2], others[2:] if has_zs else None, [t[::-1] for t in [x, *others]]
    x_out, ys_out, zs_out = mode(lambda x, ys, zs: bump(x, ys, zs))(x, ys, zs)
    assert x_out is x and list(map(id, ys_out)) == list(map(id, ys))
    assert zs_out[0] is zs[0] if has_zs else zs_out is None
    assert all(t.device == device for t in [x, *others])
    assert [view[2].item() for view in views] == [2, 3, 4, 4 + has_zs]
    assert warned() == ["bump"]


def test_a_kernel_that_fails_changes_nothing(device, mode, warned):
    x, y, z = [ts.to_tensor(DATA, device=device) for _ in range(3)]
    with pytest.raises(ArithmeticError, match="the kernel failed"):
        mode(lambda x, y, z: bump(x, [y], [z], fails=True))(x, y, z)
    assert_array_equal([x.numpy(), y.numpy(), z.numpy()], [DATA] * 3)


def momentum_lists(device, has_masters):
    def tensors(dtype, scale):
        return [ts.to_tensor(DATA[:n] * scale, dtype, device=device) for n in (2, 3)]

    masters = tensors("float32", 1) if has_masters else None
    return tensors("float16", 1), tensors("float16", 0.25), tensors("float32", 0.5), masters


def momentum_step(params, grads, velocities, masters):
    return merged_momentum(params, grads, velocities, 0.125, masters, multi_precision=masters is not None)


@pytest.mark.parametrize("has_masters", [False, True])
def test_merged_momentum_stays_in_place(strict, mode, warned, has_masters):
    lists, expected = momentum_lists(strict, has_masters), momentum_step(*momentum_lists("cpu", has_masters))
    written = [t for part in (lists[0], lists[2], lists[3] or []) for t in part]
    views = [t[::-1] for t in written]
    returned = mode(momentum_step)(*lists)
    assert [id(t) for part in returned for t in part or []] == list(map(id, written))
    assert (returned[2] is None) is not has_masters and all(t.device == strict for t in written)
    for view, want in zip(views, [t for part in expected for t in part or []], strict=True):
        assert_array_equal(view.numpy()[::-1], want.numpy(), strict=True)
    assert warned() == ["merged_momentum"]


@pytest.mark.parametrize("stray", [None, 0, 1, 2, 3])
def test_merged_momentum_changes_nothing_after_an_error(strict, mode, stray):
    """The error is its warning, or else a Tensor that is on the CPU."""
    lists = momentum_lists(strict, has_masters=True)
    if stray is not None:
        lists[stray][1] = lists[stray][1].to("cpu")
    before = [t.tolist() for part in lists for t in part]
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(ts.FallbackWarning if stray is None else ts.DeviceError),
    ):
        mode(momentum_step)(*lists)
    assert [t.tolist() for part in lists for t in part] == before
