"""`subslice` takes what two slices in a row do, by its kernel and by its decomposition."""

import numpy as np
import pytest

from tostatic_runtime.backends import compile_program
from tostatic_runtime.ir import INT, MAX_INT, weak
from tostatic_runtime.ops.primitives.slices import subslice
from tostatic_runtime.ops.staging.symbolic import trace

BOUNDS = [*range(-13, 14), 0, 0, *[MAX_INT, -MAX_INT] * 4, -MAX_INT - 1]
STEPS = [1, 1, -1, -1, 2, -2, 3, 0, MAX_INT, -MAX_INT - 1]


@pytest.mark.parametrize("has_steps", [False, True])
def test_one_slice_takes_what_two_do(backend, has_steps):
    def composed(n, a, b, c, d, e, f):
        return subslice(n, a, b, c if has_steps else 1, d, e, f if has_steps else 1)

    run, rng = compile_program(trace(composed, [weak(INT)] * 7), backend).run, np.random.default_rng(0)
    for n in rng.integers(0, 13, 3000).tolist():
        slices = [(*rng.choice(BOUNDS, 2).tolist(), int(rng.choice(STEPS)) if has_steps else 1) for _ in range(2)]
        expected = items = list(range(n))
        for start, stop, step in slices:
            expected = expected[start : stop : step or 1]
        found = tuple(run(n, *slices[0], *slices[1]))
        assert items[slice(*found)] == expected and found == subslice(n, *slices[0], *slices[1]), (n, slices)
