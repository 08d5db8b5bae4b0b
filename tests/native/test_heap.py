"""What an idle heap keeps of a large call's memory."""

import pathlib
import re

import numpy as np
import pytest

import tostatic as ts

STATUS = pathlib.Path("/proc/self/status")


def resident_megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", STATUS.read_text())[1]) // 1024


def squares(x):
    for _ in range(50):
        x = x * x
    return np.sum(x)


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux's count of resident memory")
def test_a_large_calls_memory_is_kept_for_the_next_and_given_back_later():
    large, small, x = ts.to_static(ts.value_and_grad(squares)), ts.to_static(np.sum), np.ones(1_200_000)
    large(x)
    large(x)
    kept = resident_megabytes()
    large(x)
    kept = max(kept, resident_megabytes())  # One call in many gives it back at once.
    for _ in range(70):
        small(x[:9])
    assert kept - resident_megabytes() > 100
