"""Every sample's results have NumPy's layout, whatever the layout of the arguments."""

import numpy as np
import pytest

from ops.harness import arguments, assert_same, function, outcome
from ops.samples import SAMPLES
from ops.test_converted import converted  # noqa: F401
from ops.test_table import sharing

VALID = [sample for sample in SAMPLES if "raises" not in sample.marks]


def in_layout(x, layout):
    if not isinstance(x, np.ndarray) or x.ndim < 2:
        return x
    if layout == "rotated":  # neither C nor Fortran order, and with gaps
        return np.moveaxis(np.repeat(np.moveaxis(x, -1, 0), 2, -1).copy()[..., ::2], 0, -1)
    return x.copy(layout)


def order_of(x):
    return sorted((k for k, n in enumerate(np.shape(x)) if n > 1), key=lambda k: -abs(x.strides[k]))


def flags_of(x):
    return isinstance(x, np.ndarray) and (x.flags.c_contiguous, x.flags.f_contiguous, x.flags.writeable)


def is_part_of_a_temporary(x, args):
    """As each result of `np.nonzero` is. Ours is dense."""
    base = getattr(x, "base", None)
    return isinstance(base, np.ndarray) and base.size > x.size and not any(np.shares_memory(x, arg) for arg in args)


@pytest.mark.parametrize("sample", VALID, ids=lambda sample: sample.code)
def test_results_have_numpys_layout(sample, converted):  # noqa: F811
    run = converted(sample, backend="numpy")
    rank = max(map(np.ndim, arguments(sample, "float64")), default=0)
    for layout in ("C", "F", "rotated")[: max(rank, 1)]:
        originals, args = ([in_layout(x, layout) for x in arguments(sample, "float64")] for _ in range(2))
        expected, found = outcome(function(sample), *originals), outcome(run, *args)
        assert_same(found, expected)
        for k, (ours, numpys) in enumerate(zip(found, expected, strict=True)):
            assert order_of(ours) == order_of(numpys), (layout, k)
            if not is_part_of_a_temporary(numpys, originals) and "broadcast_arrays" not in sample.code:
                assert flags_of(ours) == flags_of(numpys), (layout, k)
        assert sharing(found, args) == sharing(expected, originals), layout
