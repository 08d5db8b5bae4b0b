"""Every test here but those of `test_jobs.py` holds for any number of ranks, and that file runs them on several."""

import pytest

import tostatic as ts


@pytest.fixture(autouse=True)
def mpi():
    pytest.importorskip("mpi4py")


@pytest.fixture
def rank():
    return ts.distributed.get_rank()


@pytest.fixture
def size():
    return ts.distributed.get_world_size()


@pytest.fixture
def several(size):
    if size == 1:
        pytest.skip("runs under mpiexec")


@pytest.fixture(params=["eager", "converted"])
def interpret(request):
    return (lambda fn: fn) if request.param == "eager" else ts.to_static(backend="numpy")
