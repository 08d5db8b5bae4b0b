"""Large calls: how they write their memory, and what an idle heap keeps of it."""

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


@pytest.mark.parametrize("columns", [2048, 2051])
def test_a_result_larger_than_the_caches_is_whole(columns):
    def differences(x):
        return x[1:, 1:] - x[:-1, :-1], np.full(x.shape, 7)

    x = np.random.default_rng(0).random((2100, columns))
    for found, expected in zip(ts.to_static(differences)(x), differences(x), strict=True):
        np.testing.assert_array_equal(found, expected)
