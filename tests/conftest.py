"""What every test shares: a cache of its own, a verifier after each pass, and the two back ends."""

import functools
import os
import signal

import pytest

import tostatic as ts
from tostatic_runtime import passes

passes.verify_each_pass = True
# A shell starts its background jobs with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["UCX_TLS"] = "sm,self"  # MPI stays on this machine


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help="for the tests that do not run on both back ends")


@pytest.fixture
def jit(request):
    """`to_static` for tests of conversion itself, which the interpreter runs soonest."""
    return functools.partial(ts.to_static, backend=request.config.getoption("--backend"))
