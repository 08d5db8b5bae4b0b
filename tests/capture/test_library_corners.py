"""Library functions whose answer depends on the order of their writes, or on the class or the value of an argument."""

import itertools

import numpy as np
import pytest
from differential import assert_same_steps, outcome, scenario

import tostatic as ts


def grid():
    return np.arange(16.0).reshape(4, 4)


@pytest.mark.parametrize(
    "join",
    [
        lambda x: np.concatenate([x[2:], x[:2]], out=x),
        lambda x: np.concatenate([x[:, 1:], x[:, :1]], -1, x),
        lambda x: np.concatenate([x[1:, 3], x[0, 0]], None, x[0]),
        lambda x: np.stack([x[1], x[0]], out=x[:2]),
        lambda x: np.concatenate(x[:2].copy(), out=x.ravel()[:8]),
        lambda x: np.concatenate([x[2:], x[:1]], out=x),
        lambda x: np.concatenate([x[2:, :1], x[:2, :1]], out=x),
        lambda x: np.concatenate([x[0], x[1]], out=np.zeros(8, int)),
        lambda x: np.concatenate([x[0], x[1]], out=np.zeros(8, int), casting="unsafe"),
    ],
)
def test_parts_are_copied_to_out_in_turn(join, jit):
    def steps(jit):
        x = grid()
        yield outcome(jit(join), x), x

    assert_same_steps(steps, jit)


@scenario
def test_the_parts_of_a_python_bool_are_ints(jit):
    parts = jit(lambda x: [repr(part(number)) for part in (np.real, np.imag) for number in (bool(x), float(x), x > 0)])
    yield parts(np.float64(2)), parts(np.float64(0))


@pytest.mark.parametrize(
    "sliced",
    [
        lambda x, n: sum(itertools.islice(x, n)),
        lambda x, n: list(itertools.islice(x, n, None)),
        lambda x, n: [k * v for k, v in itertools.islice(enumerate(x), 1, 9, n)],
        lambda x, n: sum(itertools.islice((x[0] / (k + 1) for k in itertools.count()), n)),
        lambda x, n: sum(itertools.islice([x[0], x[1], x[2]], n)),
    ],
)
def test_islice_with_run_time_bounds(sliced, jit):
    def steps(jit):
        static = jit(sliced)
        for n in np.array([2, 0, 7, -1]):
            yield outcome(static, np.arange(1.0, 6), n)

    assert_same_steps(steps, jit)


@scenario
def test_islice_of_a_generator_with_a_count_that_varies(jit):
    def powers(x):
        while True:
            yield (x := x * 2)

    @jit
    def split(x, n):
        rest = powers(x)
        return list(itertools.islice(rest, n)), next(rest)

    for n in (1, 2, 3):
        yield split(np.ones(2), n)


@scenario
def test_islice_sees_a_list_grow(jit):
    @jit
    def doubled(x, n):
        queue = [x]
        for item in itertools.islice(queue, n):
            queue.append(item * 2)
        return queue

    yield doubled(np.float64(1), np.int64(3))


@scenario
def test_fromiter(jit):
    squares = jit(lambda x, n: np.fromiter((v * v for v in x), np.float32, count=n))
    for n in np.array([-1, 2, 9]):
        yield outcome(squares, np.arange(5.0), n)
    yield jit(lambda x: x * np.fromiter((k * k for k in range(3)), int))(np.ones(3))


def test_a_callable_that_has_no_hash_is_refused():
    with pytest.raises(ts.UnsupportedError):
        ts.to_static(lambda x: np.poly1d([1.0, 2.0])(x))(np.ones(2))
