"""Where Tensors live, how they get there, and what works on them."""

import copy
import pickle
import subprocess
import sys

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic_runtime.devices.device import CudaName

pytestmark = pytest.mark.filterwarnings("error")
DATA = np.arange(6.0).reshape(2, 3)


def leaf(data, device):
    return ts.to_tensor(data, device=device, stop_gradient=False)


def test_a_tensor_says_where_it_is(device):
    t = ts.to_tensor(DATA, device=device)
    assert t.device == device and device == t.device and t.device != "cpu"
    assert ts.to_tensor(DATA).device == t.to("cpu").device == "cpu"
    assert t.to(device) is t and t.to(t.device) is t
    assert ts.to_tensor(t).device == ts.to_tensor([t, t]).device == ts.Parameter(t, "float32").device == device
    assert ts.to_tensor(t, device="cpu").device == "cpu"
    assert repr(t[0]) == f"Tensor([0. 1. 2.], device={t.device!r})"


def test_an_array_of_the_library_keeps_its_device_and_is_copied(strict):
    array = array_api_strict.asarray([1.0, 2.0], device=strict)
    t = ts.to_tensor(array)
    array[0] = 5.0
    assert (t.device, t.tolist()) == (strict, [1.0, 2.0])


def test_data_comes_back_as_numpy_has_it(device):
    t = ts.to_tensor(DATA, "float32", device=device)
    assert type(t.numpy()) is np.ndarray and type(t.sum().numpy()) is np.float32
    assert_array_equal(np.asarray(t), DATA.astype("float32"), strict=True)
    assert (t[1, 2].item(), float(t[0, 1]), f"{t.sum():.1f}", str(t)) == (5.0, 1.0, "15.0", str(DATA))
    assert t.argmax() in {5}
    t.numpy()[...] = 0
    assert t.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_on_the_device(device, clone):
    p = ts.Parameter(DATA, device=device)
    (p * p).sum().backward()
    twin = clone(p)
    assert type(twin) is ts.Parameter and twin.device == twin.grad.device == device
    assert_array_equal(twin.grad.numpy(), 2 * DATA)


@pytest.mark.parametrize("name", ["cuda:999", "gpu:999", "tpu", "cuda:x", 3, None, object()])
def test_an_absent_device_is_refused_with_a_cure(name):
    with pytest.raises(ValueError, match="there is no device.*'cpu'"):
        ts.to_tensor(DATA).to(name)


def test_the_names_of_a_gpu_are_equal():
    assert CudaName("cuda:0") == "cuda" == CudaName("cuda:0") and CudaName("cuda:1") == "gpu:1"
    assert CudaName("cuda:1") != "cuda" and CudaName("cuda:0") != "cpu"


def test_importing_loads_no_device_library():
    code = "import sys, tostatic.optim; print([m for m in sys.modules if m.startswith(('cupy', 'array_api'))])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def add(a, b):
    return a + b


def index(a, b):
    return a[b.astype(int) % 2]


def assign(a, b):
    a[...] = b


def assign_row(a, b):
    a[0] = b[0]


def accumulate(a, b):
    a += b


@pytest.mark.parametrize("fn", [add, index, assign, assign_row, accumulate])
@pytest.mark.parametrize("order", [1, -1])
def test_mixing_devices_names_both(device, mode, fn, order):
    a, b = [ts.to_tensor(DATA, device=device), ts.to_tensor(DATA + 1)][::order]
    before = a.numpy()
    with pytest.raises(ts.DeviceError, match=r"\.to\(device\)") as error:
        mode(fn)(a, b)
    assert repr(a.device) in str(error.value) and repr(b.device) in str(error.value)
    assert_array_equal(a.numpy(), before)


def test_two_devices_of_one_library_do_not_mix(strict, mode):
    other = array_api_strict.Device("device2")
    a, b = ts.to_tensor(DATA, device=strict), ts.to_tensor(DATA, device=other)
    with pytest.raises(ts.DeviceError, match="device1.*device2"):
        mode(add)(a, b)
    assert mode(add)(a.to(other), b).device == other


def test_plain_values_go_with_any_device(device, mode):
    def fn(t):
        return np.where(np.eye(2, 3, dtype=bool), np.ones(3, "float32") - t * 2, np.float32(7))[[1, 0]]

    found = mode(fn)(ts.to_tensor(DATA, "float32", device=device))
    assert found.device == device
    assert_array_equal(found.numpy(), fn(DATA.astype("float32")), strict=True)


def test_gradients_come_back_through_moves(device, mode):
    def there_and_back(x):
        return np.sum((x.to(device) ** 3).to("cpu") * x)

    x = leaf(DATA, "cpu")
    (first,) = ts.grad(mode(there_and_back)(x), x, create_graph=True)
    first.sum().backward()
    assert first.device == x.grad.device == "cpu"
    assert_allclose(first.numpy(), 4 * DATA**3)
    assert_allclose(x.grad.numpy(), 12 * DATA**2)


def test_gradients_and_hooks_are_on_the_device(device, mode):
    x, seen = leaf(DATA, device), []
    y = mode(lambda x: x.T)(x)
    y.register_hook(lambda g: seen.append(g.device) or np.full((3, 2), 2.0))
    x.register_hook(lambda g: seen.append(g.device))
    y.backward(np.ones((3, 2)))
    assert seen == [device, device] and x.grad.device == device
    assert_array_equal(x.grad.numpy(), np.full((2, 3), 2.0))
    with pytest.raises(ts.DeviceError):
        x.grad = ts.to_tensor(DATA)
    with pytest.raises(ts.DeviceError):
        (x * 2).backward(ts.to_tensor(DATA))


def test_value_and_grad(device, mode):
    def loss(params):
        return np.sum(params["w"] ** 2) + np.sum(params["b"])

    params = {name: ts.to_tensor(DATA, device=device) for name in ("w", "b", "unused")}
    value, grads = mode(ts.value_and_grad(loss))(params)
    assert all(x.device == device for x in [value, *grads.values()])
    assert_array_equal([grads[name].numpy() for name in params], [2 * DATA, np.ones((2, 3)), np.zeros((2, 3))])


def writes(x):
    y = np.zeros_like(x)
    row = y[1]
    y[:, ::-2] = x[:, :2] ** 2
    row *= x[0]
    y[[0, 0], [1, 1]] = x[1, 1:]
    np.add.at(y.T, [0, 2, 0, 0, 0], x[:, 1])
    np.einsum("ii->i", y[:, :2])[...] += x[0, 2]
    return y * row


def test_views_and_writes_with_gradients(device, mode):
    x, reference = leaf(DATA, device), leaf(DATA, "cpu")
    y = mode(writes)(x)
    y.backward()
    writes(reference).backward()
    assert y.device == x.grad.device == device
    assert_array_equal(y.numpy(), writes(DATA))
    assert_array_equal(x.grad.numpy(), reference.grad.numpy())


def test_a_write_after_use_is_caught(device, mode):
    x = leaf(DATA, device) * 1
    y = mode(lambda x: np.sum(x * x))(x)
    with ts.no_grad():
        x[0] = 9
    with pytest.raises(ts.GradientError, match="modified in place"):
        y.backward()


def test_a_view_that_the_standard_lacks_follows_its_base(device):
    t = ts.to_tensor(DATA, device=device)
    diagonal, windows = np.diagonal(t)[::-1], np.lib.stride_tricks.sliding_window_view(t[0], 2)
    copied = windows.reshape(4)
    t += 1
    assert (diagonal.tolist(), windows.tolist(), copied.tolist()) == ([5, 1], [[1, 2], [2, 3]], [0, 1, 1, 2])
    with pytest.raises(ValueError, match="read-only"):
        diagonal[0] = 0


@pytest.mark.parametrize("bad", [2, -3])
def test_an_index_out_of_range_raises(device, mode, bad):
    def write(t, places):
        t[places] = 1

    t, places = ts.to_tensor(DATA, device=device), ts.to_tensor([0, bad], device=device)
    for fn in (lambda t, places: t[places], lambda t, places: t[places[1]], write):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            mode(fn)(t, places)
    assert_array_equal(t.numpy(), DATA)
