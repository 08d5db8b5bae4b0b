"""No op's mask leaves out an element that has a gradient."""

import numpy as np
import pytest

from ops.harness import arguments, function, leaves, plain, tensors
from ops.test_gradients import ON_TENSORS, parts
from tostatic_runtime.eager import Tensor, grad

pytestmark = pytest.mark.filterwarnings("ignore")


def through_a_pole(x):
    """`x`, by way of an op that obeys its mask."""
    if not isinstance(x, Tensor) or x.stop_gradient:
        return x
    return x ** np.ones(x.shape) if x.ndim else x.copy()


def gradients(sample, select):
    """Of a third of the results, picked by `select(result, mask)`."""
    args, run = tensors(arguments(sample, "float64")), function(sample, on_ops=True)
    inputs = [x for x in args if isinstance(x, Tensor) and x.dtype.kind == "f"]
    for x in inputs:
        x.stop_gradient = False
    results = run(*map(through_a_pole, args))
    rng, total = np.random.default_rng(0), 0
    for y in (part for result in leaves(results) for part in parts(result)):
        if isinstance(y, Tensor) and not y.stop_gradient:
            total = total + np.sum(select(y, rng.random(y.shape) < 0.3) * rng.normal(size=y.shape))
    found = grad(total, inputs, create_graph=True, allow_unused=True) if isinstance(total, Tensor) else []
    return [plain(g) for g in found if g is not None]


@pytest.mark.parametrize("sample", ON_TENSORS, ids=lambda sample: sample.code)
def test_choosing_results_is_like_multiplying_by_a_mask(sample):
    found = gradients(sample, lambda y, mask: np.where(mask, y, 0))
    expected = gradients(sample, lambda y, mask: y * mask)
    for masked, multiplied in zip(found, expected, strict=True):
        known = np.isfinite(multiplied)
        np.testing.assert_allclose(np.asarray(masked)[known], np.asarray(multiplied)[known], rtol=1e-7, atol=1e-9)
