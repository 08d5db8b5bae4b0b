"""Converted functions on a device: control flow, guards, gradients, and saved programs."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts

pytestmark = pytest.mark.filterwarnings("error")
DATA = np.array([3.0, -9.0, 5.0])


def leaf(data, device):
    return ts.to_tensor(data, device=device, stop_gradient=False)


def halvings(x):
    seen, total = [], np.zeros(3)
    while np.max(np.abs(x)) > 1:
        x = x / 2 if x[0] > 1 else np.sin(x)
        seen.append(x * x)
        total = total + x[x > 0].sum()
    return np.stack(seen) * total, len(seen), seen


def derivatives(fn, device):
    x = leaf(DATA, device)
    stacked, count, seen = fn(x)
    (first,) = ts.grad(stacked.sum() + seen[0].sum(), x, create_graph=True)
    (first * first).sum().backward()
    assert all(t.device == device for t in [stacked, *seen, first, x.grad]) and type(count) is int
    return np.concatenate([t.numpy().ravel() for t in [stacked, *seen, first, x.grad]])


def test_one_function_serves_each_device_in_turn(device, backend):
    fn, expected = ts.to_static(halvings, backend=backend), derivatives(halvings, "cpu")
    for where in (device, "cpu", device):
        assert_allclose(derivatives(fn, where), expected)
    assert len(fn.programs) == 2
    assert "is on" in fn.explain().split("Program 2")[1].splitlines()[0]


def test_devices_inside_a_function(device, mode):
    def fn(x, other):
        made = ts.to_tensor(np.arange(3.0), device=x.device)
        if other.device != x.device:
            other = other.to(x.device)
        return made + other, made, np.ones_like(x), x.to(x.device) is x, x.numpy() + 1, x.to("cpu"), repr(x)

    x = ts.to_tensor(DATA, device=device)
    total, made, ones, is_same, plain, home, text = mode(fn)(x, ts.to_tensor(DATA))
    assert total.device == made.device == ones.device == device and home.device == "cpu"
    assert is_same and type(plain) is np.ndarray and text == repr(x)
    assert_array_equal([total.numpy(), plain, home.numpy()], [DATA + np.arange(3), DATA + 1, DATA])


def test_a_gradient_crosses_devices_in_a_loop(device):
    def loss(x, where):
        while np.max(np.abs(x)) > 1:
            x = np.sin(x.to(where) * 0.1).to("cpu") * x
        return x.sum()

    value, g = ts.to_static(ts.value_and_grad(loss))(ts.to_tensor(DATA), device)
    assert value.device == g.device == "cpu"
    assert_allclose(g.numpy(), ts.value_and_grad(loss)(ts.to_tensor(DATA), "cpu")[1].numpy())


def test_a_device_that_is_an_argument_is_guarded():
    fn = ts.to_static(lambda x, where: x.to(where) + ts.to_tensor(1.0, device=where), backend="numpy")
    for name in ("device1", "device2", "device1"):
        assert fn(ts.to_tensor(DATA), array_api_strict.Device(name)).device == array_api_strict.Device(name)
    assert len(fn.programs) == 2


def test_a_variable_may_not_be_on_either_device(device):
    fn = ts.to_static(lambda a, b: a * 2 if a[0] > 0 else b * 2)
    with pytest.raises(ts.DeviceError, match="A variable mixes"):
        fn(ts.to_tensor(DATA), ts.to_tensor(DATA, device=device))


def test_devices_that_mix_on_some_paths_only_are_a_refusal_to_convert(device):
    a, b = ts.to_tensor(DATA), ts.to_tensor(DATA, device=device)
    for fn in (lambda a, b: a if a.sum() < 1e9 else b, lambda a, b: a if a.sum() < 1e9 else a + b):
        with pytest.warns(RuntimeWarning, match="(?s)runs eagerly.*mixes Tensors"):
            assert ts.to_static(fn, fallback="eager")(a, b) is a


def test_host_calls_and_print_see_the_values(device, capsys):
    seen = []

    @ts.to_static
    def fn(x):
        print(x * 2)
        return x + ts.host_call(lambda t: seen.append(t.device) or t.numpy(), x, returns=ts.InputSpec([3], "float64"))

    assert fn(ts.to_tensor(DATA, device=device)).tolist() == list(2 * DATA)
    assert seen == [device] and capsys.readouterr().out == f"{2 * DATA}\n"


@pytest.mark.parametrize("convert", [lambda fn: fn, ts.to_static], ids=["eager", "converted"])
def test_a_host_call_on_what_needs_a_gradient_stays_on_the_device(device, convert):
    def fn(x):
        return x * ts.stop_gradient(ts.host_call(lambda t: t.numpy(), x, returns=ts.InputSpec([3], "float64")))

    x = leaf(DATA, device)
    assert ts.grad(convert(fn)(x).sum(), [x])[0].tolist() == list(DATA)


def test_the_testing_helper_keeps_devices(device):
    weights = ts.to_tensor(DATA, device=device)
    ts.testing.assert_static_matches_eager(lambda x, y: x * y * weights, DATA, ts.to_tensor(DATA, device=device))


def test_an_array_of_the_library_is_refused(strict):
    with pytest.raises(ts.UnsupportedError, match="ts.to_tensor"):
        ts.to_static(lambda x: x + 1)(array_api_strict.asarray(DATA, device=strict))


def shift(a, b):
    a += b
    return a * b


def test_written_arguments_may_not_overlap(device):
    fn, t = ts.to_static(shift), ts.to_tensor(np.arange(4.0), device=device)
    assert fn(t[:2], t[2:]).tolist() == [4, 12] and t.tolist() == [2, 4, 2, 3]
    with pytest.raises(ts.AliasError):
        fn(t[:2], t[1:3])


class Gate(ts.nn.Layer):
    def __init__(self):
        self.linear, self.scale = ts.nn.Linear(3, 3), ts.to_tensor(np.float32(2))

    def forward(self, x):
        y = np.zeros_like(x)
        while np.sum(np.abs(y)) < 20:
            y = y + np.abs(self.linear(x)) * self.scale
        return y


def test_a_layer_is_saved_from_a_device_and_loaded_onto_one(device, tmp_path):
    ts.seed(0)
    layer, x = Gate().to(device), ts.to_tensor(DATA, "float32", device=device)
    expected = layer(x)
    expected.backward()
    ts.save(layer, tmp_path / "gate.tsp", [ts.InputSpec([3])])
    loaded = ts.load(tmp_path / "gate.tsp", backend="numpy")
    assert_allclose(loaded(x.to("cpu")).numpy(), expected.numpy(), rtol=1e-5)
    with pytest.raises(ts.DeviceError):
        loaded(x)
    loaded.to(device)
    for run in (loaded, ts.to_static(lambda x: loaded(x))):
        loaded.clear_gradients()
        found = run(x)
        found.backward()
        assert found.device == loaded.parameters()[0].grad.device == device
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)
        assert_allclose(loaded.parameters()[0].grad.numpy(), layer.linear.weight.grad.numpy(), rtol=1e-5)


def test_a_loaded_function_runs_where_its_arguments_are(device, tmp_path):
    fn = ts.to_static(shift)
    fn(ts.to_tensor(DATA, device=device), ts.to_tensor(DATA, device=device))
    ts.save(fn, tmp_path / "shift.tsp")
    loaded = ts.load(tmp_path / "shift.tsp", backend="numpy")
    for where in (device, "cpu"):
        a = ts.to_tensor(DATA, device=where)
        found = loaded(a, ts.to_tensor(DATA, device=where))
        assert found.device == a.device == where
        assert_array_equal([a.numpy(), found.numpy()], [2 * DATA, 2 * DATA**2])


def test_a_loaded_function_makes_its_tensors_on_the_device(device, tmp_path):
    def fn(x):
        return x + ts.to_tensor(np.ones(3)), np.zeros_like(x), x.numpy() * 2

    ts.save(fn, tmp_path / "fn.tsp", [ts.to_tensor(DATA)])
    loaded = ts.load(tmp_path / "fn.tsp", backend="numpy")
    for run in (loaded, ts.to_static(lambda x: loaded(x))):
        total, zeros, plain = run(ts.to_tensor(DATA, device=device))
        assert total.device == zeros.device == device and type(plain) is np.ndarray
        assert_array_equal([total.numpy(), zeros.numpy(), plain], [DATA + 1, DATA * 0, DATA * 2])


def test_a_move_to_a_device_cannot_be_saved(device, tmp_path):
    with pytest.raises(ts.UnsupportedError, match="transfer"):
        ts.save(lambda x: ts.to_tensor(x, device=device), tmp_path / "move.tsp", [ts.InputSpec([3])])


def test_handlers_and_the_writes_before_an_error(device):
    def run(fn):
        state = {"total": ts.to_tensor(DATA, device=device), "misses": 0}
        weight = ts.to_tensor(DATA, device=device)
        with pytest.raises(ValueError, match="too many"):
            fn(state, weight, np.array([0, 7, 1, 9, 2, 8, 0]))
        assert state["total"].device == weight.device == device
        return state["total"].numpy().tolist(), weight.numpy().tolist(), state["misses"]

    def tally(state, weight, places):
        for place in places:
            weight += 1
            try:
                state["total"] = state["total"] + weight[place]
            except IndexError:
                state["misses"] += 1
            if state["misses"] > 2:
                raise ValueError("too many")

    assert run(ts.to_static(tally)) == run(tally)


def test_a_host_call_sees_and_changes_a_tensor_on_a_device(device):
    state, seen = ts.to_tensor(np.ones(2), device=device), []

    def change():
        seen.append(state.tolist())
        state[0] = 5

    @ts.to_static
    def run(n):
        first = state.copy()
        for _ in range(n):
            state[...] = state * 2
            ts.host_call(change)
        return first + state

    assert run(np.int64(2)).tolist() == [6, 5]
    assert (seen, state.tolist()) == ([[2, 2], [10, 4]], [5, 4])
