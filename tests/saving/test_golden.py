"""Files of every version of the format load for good, and give what NumPy gave when they were written."""

from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
from saving.golden import FOLDER, X, covered, observed
from tostatic_runtime.archive.files import read_model
from tostatic_runtime.ir import REGISTRY
from tostatic_runtime.signature.guards import KEPT_TESTS

FILES = sorted(Path(__file__).parent.glob("golden_v*/*.npz"))
NEED_PYTHON = {"host", "hook", "transfer"}
NEED_RANKS = {
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast_from",
    "get_rank",
    "others_average",
}
NEEDS_DATES = {"isnat"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden_file(path, backend):
    with np.load(path) as expected:
        for found, wanted in zip(
            observed(ts.load(path.with_suffix(".tsp"), backend=backend)), expected.values(), strict=True
        ):
            if wanted.dtype.kind in "fc":
                np.testing.assert_allclose(
                    found, wanted, 1e-5 if wanted.dtype in ("f4", "c8") else 1e-9, 1e-9, strict=True
                )
            else:
                np.testing.assert_array_equal(found, wanted, strict=True)


def test_golden_layer_of_version_1():
    layer, log, rows = ts.load(Path(__file__).parent / "golden_v1" / "layer.tsp"), [], np.ones((3, 4))
    np.testing.assert_array_equal(layer({"x": rows, "scale": 2.0}, log).numpy(), rows * X * 2)
    np.testing.assert_array_equal(layer.eval()({"x": rows[:1], "scale": 2.0}, []).numpy(), [X])
    state = layer.state_dict()
    assert list(state) == ["weight", "tied", "calls"] and state["tied"] is state["weight"]
    assert (log, state["calls"].item(), layer.total().item()) == ([3], 1, X.sum())


def test_golden_layer_of_version_2():
    layer, rows = ts.load(Path(__file__).parent / "golden_v2" / "layer.tsp"), np.ones((3, 4))
    for scale in (2.0, np.float64(2)):
        log = []
        np.testing.assert_array_equal(layer({"x": rows, "scale": scale}, log).numpy(), rows * X * 2)
    (tail, last, drops), again = found = layer.total()
    assert (tail.item(), last, drops, log) == (X[2:].sum(), 2 * X[-1], False, [3]) and again is found[0]
    tail.backward()
    np.testing.assert_array_equal(layer.state_dict()["weight"].grad.numpy(), [0, 0, 1, 1])
    assert layer.train().total()[0][2] is True


def test_golden_exits_and_functions():
    visit, seen, log = ts.load(Path(__file__).parent / "golden_v2" / "exits.tsp", backend="numpy"), np.zeros(4), []
    assert visit(np.array([1, 2, -1]), seen, [], np.int64(0)) == 2
    with pytest.raises(IndexError):
        visit(np.array([1, 7, -1]), seen, log, np.int64(1))
    assert (seen[0], log) == (2, [1])


@pytest.fixture(scope="module")
def signatures():
    return ts.load(Path(__file__).parent / "golden_v2" / "signatures.tsp", backend="numpy")


def test_golden_views_and_shared_results(signatures):
    y = X + 10
    for x, source, factor in [(X, X[1:], 2), (-X, y[:3], 3)]:
        view, picked, first = signatures.either(x, y)
        np.testing.assert_array_equal([picked, first], [x * factor, x * 2])
        assert view.tolist() == source.tolist() and np.shares_memory(view, source)
        assert (picked is first) is (factor == 2)


def test_golden_guards_on_tensors(signatures):
    variable = ts.to_tensor(X, stop_gradient=False)
    assert list(map(signatures.by_class, [X, ts.to_tensor(X), variable])) == ["plain", "constant", "variable"]
    gradient, is_leaf = signatures.slope(variable)
    assert is_leaf and observed(lambda: gradient)[0].tolist() == (2 * X).tolist()
    variable.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(ValueError, match="x has no hooks"):
        signatures.slope(variable)


def test_golden_guards_on_what_changes_after_loading(signatures):
    assert signatures.watchful(X) == (False, None, X[0])
    with ts.no_grad(), pytest.raises(ValueError, match="no_grad is off"):
        signatures.watchful(X)
    assert ts.value_and_grad(lambda x: signatures.watchful(x)[2])(X)[1].tolist() == [1, 0, 0, 0]
    signatures.parameters()[0].sum().backward()
    with pytest.raises(ValueError, match="grad is None"):
        signatures.watchful(X)


def test_golden_layouts(signatures):
    grid = np.arange(6.0).reshape(2, 3)
    for x in (grid, grid.T, grid.T[::2]):
        result, table = signatures.laid_out(x)
        assert (result.tolist(), result.strides) == ((x + 1).tolist(), (x + 1).strides)
    assert (table.tolist(), table.strides, table.flags.writeable) == ([[0, 2, 4], [1, 3, 5]], (8, 16), False)
    assert signatures.flattened(grid).tolist() == signatures.flattened(grid.T).tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(ValueError, match="x is in C order"):
        signatures.flattened(grid.T[::2])


def test_golden_keywords_runs_and_sublayers(signatures):
    np.testing.assert_array_equal(signatures.stacked(a=X, b=-X), [X, -X])
    with pytest.raises(ValueError, match="in the order a, b"):
        signatures.stacked(b=X, a=X)
    seen, text = signatures.halvings(X)
    assert ([each.first for each in seen], seen[0].last, text) == ([0.25, 0.125, 0.0625], 0.125, "0.06")
    with pytest.raises(AttributeError, match="has no sublayers"):
        signatures.drop.eval()


def test_every_guard_is_in_a_golden_file():
    paths = FOLDER.parent.glob("golden_v*/*.tsp")
    methods = [method for path in paths for method in read_model(path).methods.values()]
    guards = [guard for method in methods for variant in method.variants for guard in variant.signature.guards]
    assert KEPT_TESTS.keys() - {guard.test.name for guard in guards} == set()


def test_every_op_is_in_a_golden_file():
    assert {name for name, op in REGISTRY.items() if op.schema is None} == NEED_PYTHON | NEED_RANKS
    assert REGISTRY.keys() - NEED_PYTHON - NEED_RANKS - NEEDS_DATES - covered() == set()
