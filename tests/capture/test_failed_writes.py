"""A write that fails midway leaves what NumPy leaves."""

import numpy as np
import pytest

import tostatic as ts

GOOD, BAD, BAD_FIRST = np.array([3, -1, 0, 1]), np.array([0, -3, 9, 2]), np.array([-9, 0, 1, 2])


def put(a, i):
    np.put(a, i, [1, 2, 3])


def put_by_name(a, i):
    np.put(a, ind=i, v=7)


def put_constants(a, i):
    a.put([0, 1, 9], i)


def put_clipped(a, i):
    np.put(a, i, 7, mode="clip")


def put_nothing(a, i):
    np.put(a, i, np.zeros(0, int))


def put_into_transpose(a, i):
    np.put(a.reshape(2, 2).T, i, 7)


def put_own_elements(a, i):
    np.put(a, i, a[::-1])


def put_overlapping(a, i):
    np.put(a, i, a[1:])


def flat(a, i):
    a.reshape(2, 2).T.flat[i.reshape(2, 2).T] = i


def flat_in_handler(a, i):
    b = a * 2
    try:
        b.flat[i] = -1
    except IndexError:
        b += 100
    a[:] = b


def subscript(a, i):
    a[i] = 7


def power(a, i):
    a **= i


def power_of_rows(a, i):
    rows = a.reshape(2, 2)
    rows **= i[:2]


def power_into(a, i):
    np.power(3, i, out=a)


def left_by(fn, indices):
    a = np.arange(2, 6)
    try:
        fn(a, indices)
    except (IndexError, ValueError) as error:
        return a.tolist(), type(error), str(error).split()[:2]
    return a.tolist()


WRITES = [put, put_by_name, put_constants, put_clipped, put_nothing, put_into_transpose, put_own_elements]
WRITES += [put_overlapping, flat, flat_in_handler, subscript, power, power_of_rows, power_into]


@pytest.mark.parametrize("size", [4, None])
@pytest.mark.parametrize("write", WRITES)
def test_it_has_written_what_numpy_has(write, size):
    backend = "native" if write is put and size else "numpy"
    static = ts.to_static(write, backend=backend, input_spec=[ts.InputSpec([size], int)] * 2)
    for indices in (GOOD, BAD, BAD_FIRST, abs(GOOD)):
        assert left_by(static, indices) == left_by(write, indices)


def test_a_saved_program_does_too(tmp_path):
    ts.save(put, tmp_path / "put.tsp", [ts.InputSpec([None], int)] * 2)
    assert left_by(ts.load(tmp_path / "put.tsp", backend="numpy"), BAD) == left_by(put, BAD)
