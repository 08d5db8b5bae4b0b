"""Arguments written as for Paddle or torch mean the same here, or are refused."""

import numpy as np
import pytest

import tostatic as ts
from tostatic import nn

F, X = nn.functional, np.linspace(-2, 2, 16).reshape(4, 4)


@pytest.mark.parametrize(("name", "flag"), [("none", False), ("tanh", True)])
def test_gelu_takes_torchs_names(name, flag, jit):
    expected = F.gelu(X, flag)
    assert not np.allclose(expected, F.gelu(X, not flag), atol=1e-5)
    for found in (F.gelu(X, approximate=name), nn.GELU(name)(X), jit(F.gelu)(X, name)):
        np.testing.assert_allclose(found, expected)


def test_a_negative_padding_index_counts_from_the_end():
    assert F.embedding([3, 0], X, padding_idx=-1).tolist() == [[0] * 4, X[0].tolist()]


def test_a_bias_attr_of_none_is_the_default():
    assert nn.Linear(2, 3, bias_attr=None).bias.shape == nn.Conv2D(2, 3, 1, bias_attr=None).bias.shape == (3,)
    assert nn.Linear(2, 3, bias_attr=False).bias is None


def test_training_may_be_a_run_time_flag(jit):
    static = jit(lambda x: F.dropout(x, 1.0, x[0, 0] > 0))
    assert not static(-X).any() and (static(X) == X).all()


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: F.gelu(X, "sigmoid")),
        (TypeError, lambda: F.dropout(X, 0.5, 0)),
        (TypeError, lambda: F.dropout(X, 0.5, 1)),
        (TypeError, lambda: F.dropout(X, 0.5, None)),
        (TypeError, lambda: F.dropout(X, 0.5, [0, 1])),
        (TypeError, lambda: ts.to_static(F.dropout, backend="numpy")(X, 0.5, 1)),
        (TypeError, lambda: F.avg_pool2d(X[None, None], 3, 2, 1, False)),
        (TypeError, lambda: ts.to_tensor(X).std(False)),
        (TypeError, lambda: ts.to_tensor(X).sort(1, True)),
        (TypeError, lambda: nn.Linear(2, 3, bias_attr="bias")),
        (ValueError, lambda: nn.MultiHeadAttention(4, 2, 0.0, True)),
    ],
)
def test_an_argument_meant_for_another_parameter_is_refused(error, call):
    with pytest.raises(error):
        call()
