"""A recursion in native code ends with a RecursionError before it runs out of stack."""

import concurrent.futures
import sys
import threading

import numpy as np
import pytest

import tostatic as ts
from stress.processes import in_own_process


def depth(x, n):
    return 0.0 if n == 0 else np.linalg.inv(x @ x)[0, 0] + depth(x, n - 1)


def endless_recursions():
    static, x = ts.to_static(depth), np.eye(40)
    assert static(x, np.int64(2)) == 2

    def recurse():
        with pytest.raises(RecursionError):
            static(x, np.int64(-1))
        return static(x, np.int64(20))

    sys.setrecursionlimit(10**8)
    assert recurse() == 20
    for size in (2**17, 2**20):
        threading.stack_size(size)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(recurse).result() == 20


def test_a_small_stack_or_a_raised_limit():
    in_own_process(endless_recursions)
