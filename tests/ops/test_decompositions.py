"""Each decomposition of a ufunc gives what NumPy does, from the smallest numbers to the largest."""

import numpy as np
import pytest

from ops.harness import traced
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.ops.primitives.decompositions import FORMULAS
from tostatic_runtime.ops.primitives.elementwise import UFUNCS

MAGNITUDES = [0, 1e-300, 1e-30, 1e-9, 0.01, 0.5, 0.999, 1, 1.5, 19.9, 21, 89.2, 710.2, 1e8, 2e8, 1e30, 1e300, np.inf]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("ufunc", FORMULAS, ids=lambda ufunc: ufunc.__name__)
def test_decomposition(ufunc, dtype):
    with np.errstate(all="ignore"):
        x = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan], "float64" if ufunc is np.float_power else dtype)
        for args in ([x, x[:, None]], [x[5], x[6]]):
            args = args[: ufunc.nin]
            (found,) = interpret(traced(UFUNCS[ufunc].decomposition, args, run_time_sizes=False))(*args)
            expected, limits = ufunc(*args), np.finfo(dtype)
            assert (type(found), found.dtype) == (type(expected), expected.dtype)
            cancels = 4 * limits.eps * (ufunc in (np.logaddexp, np.logaddexp2))
            np.testing.assert_allclose(found, expected, rtol=8 * limits.eps, atol=cancels + limits.tiny)
            if ufunc.nin == 1:
                assert np.all((np.signbit(found) == np.signbit(expected)) | np.isnan(expected))
