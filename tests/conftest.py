"""What every test shares: a cache for this run, a verifier after each pass, and the two back ends."""

import functools
import gc
import os
import signal
import tempfile

import pytest

import tostatic as ts
from tostatic_runtime import passes

passes.verify_each_pass = True
# A shell starts its background jobs with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["UCX_TLS"] = "sm,self"  # MPI stays on this machine
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess would compile both packages again


def pytest_addoption(parser):
    parser.addoption("--backend", default="native", help="for the tests that do not run on both back ends")


def pytest_configure(config):
    """The cache starts empty. Workers and subprocesses inherit it, so the shared routines are compiled once."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="tostatic-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["TOSTATIC_CACHE_DIR"] = cache.name


def pytest_collection_finish():
    """The collector would spend a tenth of the run walking the tests themselves and the libraries that they import."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture
def jit(request):
    """`to_static` on the back end that `--backend` names."""
    return functools.partial(ts.to_static, backend=request.config.getoption("--backend"))
