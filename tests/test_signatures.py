"""What `help`, notebooks and editors see of a converted function. `typed_use.py` does the same for type checkers."""

import inspect

import pytest

import tostatic as ts


def scale(x: float, by: float = 2.0, *, shift: int = 0) -> float:
    """Scale and shift."""
    return x * by + shift


class Scaler(ts.nn.Layer):
    def forward(self, x: float, by: float = 2.0) -> float:
        """Scale."""
        return x * by

    converted = ts.to_static(forward)


@pytest.mark.parametrize(
    ("converted", "written"),
    [
        pytest.param(ts.to_static(scale), scale, id="function"),
        pytest.param(ts.to_static(backend="numpy")(scale), scale, id="with options"),
        pytest.param(ts.to_static(ts.value_and_grad(scale)), scale, id="gradient"),
        pytest.param(Scaler.converted, Scaler.forward, id="unbound method"),
        pytest.param(Scaler().converted, Scaler().forward, id="bound method"),
        pytest.param(ts.to_static(Scaler()).forward, Scaler().forward, id="layer"),
    ],
)
def test_a_converted_function_keeps_its_name_docstring_and_signature(converted, written):
    assert (converted.__name__, converted.__doc__) == (written.__name__, written.__doc__)
    assert inspect.signature(converted) == inspect.signature(written)
