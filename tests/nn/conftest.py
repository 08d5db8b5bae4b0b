import pytest

import tostatic as ts


@pytest.fixture(params=["eager", "numpy", "native"])
def run(request):
    """Makes a function or a layer run in each of the three ways."""
    return (lambda fn: fn) if request.param == "eager" else lambda fn: ts.to_static(fn, backend=request.param)


@pytest.fixture(autouse=True)
def seeded():
    ts.seed(0)
