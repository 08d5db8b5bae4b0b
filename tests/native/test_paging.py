"""LLVM's code leaves resident memory after a compilation, and comes back for the next."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.backends.native import paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def kilobytes(field):
    """For each mapping that is released."""
    found = re.findall(rf"(?ms)^([0-9a-f]+)-\w+ .*?^{field}: +(\d+)", Path("/proc/self/smaps").read_text())
    starts = dict(paging._unchanging_spans())
    return [int(size) for start, size in found if int(start, 16) in starts]


def test_the_compiler_is_not_resident_between_compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path))
    for n in (3, 5):
        np.testing.assert_array_equal(ts.to_static(lambda x: x * 2)(np.ones(n)), np.full(n, 2.0))
        assert kilobytes("Rss") and sum(kilobytes("Rss")) < 16 * 1024


def test_no_page_that_was_written_to_is_released():
    assert set(kilobytes("Anonymous")) == {0}
