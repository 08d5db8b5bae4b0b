"""Random programs against plain NumPy. For a longer run: `python tests/generated/test_generated.py FIRST LAST`."""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts

Writer = runpy.run_path(str(Path(__file__).with_name("writer.py")))["Writer"]


def loss(result):
    floats = [leaf for leaf in result if not isinstance(leaf, int)]
    return sum(np.sum(np.sin(leaf + 0.1 * k)) for k, leaf in enumerate(floats))


def check_slope(fn, static, arrays, n, rng):
    directions = [rng.normal(size=array.shape) for array in arrays]
    inputs = [ts.to_tensor(array, stop_gradient=False) for array in arrays]
    grads = ts.grad(loss(static(*(x * 1.0 for x in inputs), n)), inputs, allow_unused=True)
    found = sum(np.sum(g.numpy() * d) for g, d in zip(grads, directions, strict=True) if g is not None)
    ends = [loss(fn(*(a + step * d for a, d in zip(arrays, directions, strict=True)), n)) for step in (1e-6, -1e-6)]
    assert found == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4, abs=1e-5)


def check(seed, folder, backend):
    path = Path(folder, f"generated_{seed}.py")
    path.write_text(Writer(seed).function())
    fn, rng = runpy.run_path(str(path))["generated"], np.random.default_rng(seed)
    static = ts.to_static(fn, backend=backend)
    for n in map(np.array, (0, 1, 3)):
        arrays = [rng.normal(size=shape) for shape in (5, 5, (5, 5))]
        ts.testing.assert_static_matches_eager(static, *arrays, n, gradients=False)
        check_slope(fn, static, arrays, n, rng)
    assert len(static.programs) == 2  # one for arrays, one for Tensors


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed, tmp_path):
    check(seed, tmp_path, "native")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                check(number, scratch, "native")
            except Exception as error:
                print(f"seed {number}: {type(error).__name__}: {error}", flush=True)
