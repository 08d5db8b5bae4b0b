"""Files of every version of the format load for good, and give what NumPy gave when they were written."""

from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
from saving.golden import X, covered, observed
from tostatic_runtime.archive.contracts import CONTRACTS
from tostatic_runtime.ir import REGISTRY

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


def test_every_op_is_in_a_golden_file():
    assert REGISTRY.keys() - NEED_PYTHON - NEED_RANKS - {"const", "if", "while"} == CONTRACTS.keys()
    assert REGISTRY.keys() - NEED_PYTHON - NEED_RANKS - NEEDS_DATES - covered() == set()
