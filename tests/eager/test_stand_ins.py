"""Under an eager `value_and_grad`, a NumPy value is no Tensor, and its text cannot lose the gradient unseen."""

import numpy as np
import pytest

import tostatic as ts


def test_only_a_tensor_is_an_instance_of_tensor():
    seen = []

    def total(*values):
        seen.extend(isinstance(value, ts.Tensor) for value in values)
        return sum(np.sum(value) for value in values)

    ts.value_and_grad(total, (0, 1, 2, 3))(np.ones(2), np.float64(1), 1.0, ts.Parameter(np.ones(2)))
    assert seen == [False, False, False, True]


@pytest.mark.parametrize(
    "edit", [lambda text: text.strip("[]").split()[0], lambda text: text[1:3], lambda text: text[1:].partition(" ")[0]]
)
def test_a_number_from_edited_text_is_refused(edit):
    with pytest.raises(ts.GradientError, match="text"):
        ts.value_and_grad(lambda x: x.sum() * float(edit(str(x))))(np.ones(2))
