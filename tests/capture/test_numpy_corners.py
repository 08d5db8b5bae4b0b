"""Where NumPy's answer has a quirk, a program has it too, or refuses."""

import math

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, matches, outcome, scenario

U8, I8 = np.uint8, np.int8


def assert_same_calls(fn, calls, jit):
    def steps(jit):
        static = jit(fn)
        for args in calls:
            yield outcome(static, *(x.copy() if isinstance(x, np.ndarray) else x for x in args))

    assert_same_steps(steps, jit)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (np.array(range(len(x) - 6)), np.sum(range(len(x) - 6))),
        lambda x: print(range(len(x)), [range(1, len(x), 2)]),
    ],
)
def test_a_range_of_run_time_length(fn, jit):
    assert_same_calls(fn, [(np.ones(n),) for n in (5, 6, 7)], jit)


@scenario
def test_counts_of_nothing_are_integers(jit):
    count = jit(lambda x: np.bincount(np.flatnonzero(x > 0), x[x > 0], minlength=3))
    yield count(X), count(X * 0)


@scenario
def test_the_square_of_a_mask(jit):
    power = jit(lambda x: (x > 0) ** int(x[2]))
    yield power(X), power(X + 1)


@pytest.mark.parametrize(
    ("fn", "fine", "refused"),
    [
        (lambda x: np.array([x * v for v in x if v > 0]), X, X * 0),
        (lambda x: 2 ** int(x[2]), X, -X),
        (lambda x: float(x[0]) ** 0.5, X, -X),
        (lambda x: np.nanquantile(x[x > 0], [0.2, 0.5]), X, X * 0),
        (lambda x: np.linalg.pinv(x[x[:, 0] > 0]), np.eye(2, dtype=int), np.zeros((2, 2), int)),
        (lambda x: np.cov(np.eye(4)[x > 0], np.eye(4)), X, X * 0),
        (lambda x: np.arange(x[0], x[1]), U8([2, 5]), U8([5, 2])),
        (lambda x: np.arange(x[0], x[1], 50), I8([-100, 20]), I8([-100, 100])),
        (lambda x: np.arange(x[0], np.int64(300)), U8([250]), U8([255])),
        (lambda x: np.linalg.multi_dot([x[x > 0], np.eye(4)[x > 0], np.eye(4)]), X, X + math.inf),
    ],
)
def test_data_that_a_program_is_not_made_for(fn, fine, refused, jit):
    static = jit(fn)
    ts.testing.assert_static_matches_eager(static, fine, gradients=False)
    with pytest.raises(ts.UnsupportedError, match="Cure"):
        static(refused)


def test_a_saved_program_refuses_too(tmp_path):
    ts.save(lambda x: 2 ** int(x[0]), tmp_path / "f.tsp", [ts.InputSpec([1], "int64")])
    with pytest.raises(ts.UnsupportedError, match="negative power"):
        ts.load(tmp_path / "f.tsp")(np.array([-1]))


def test_a_view_stored_through_a_mask(jit):
    def store(a, mask):
        a[mask] = a[1:3]
        return a

    assert_same_calls(store, [(X, np.array(mask, bool)) for mask in ([1, 1, 0, 0], [1, 0, 0, 1], [1, 1, 1, 0])], jit)
    with pytest.raises(ts.UnsupportedError, match="copy"):
        jit(store)(X.copy(), np.array([0, 0, 1, 1], bool))


@pytest.mark.parametrize("ends", [(250, 260), (255, 260), (256, 256), (-1, 3)])
def test_a_range_in_a_narrow_dtype(ends, jit):
    assert_same_calls(lambda x: np.arange(x[0], x[1], dtype=U8), [(np.array(ends),)], jit)


def test_a_grid_has_the_type_of_its_bounds(jit):
    assert_same_calls(lambda x: (np.mgrid[: x[0], :2], *np.ogrid[: x[0], 0:1:3j]), [(np.int32([3]),)], jit)


def test_geometric_sequences_that_are_not_finite(jit):
    ends = [math.nan, math.inf, -2.0, 3.0]
    calls = [(np.array([a, b]),) for a in ends for b in ends]
    assert_same_calls(lambda x: [np.geomspace(x[0], x[1], n) for n in (1, 3)], calls, jit)


@pytest.mark.parametrize("dims", [(1, 3, 2, 3), (3, 2, 3, 1), (2, 2, 2, 2), (1, 2, 3, 2, 3)])
def test_a_chain_of_products_goes_in_numpys_order(dims, jit):
    parts = [np.ones(shape) for shape in zip(dims, dims[1:], strict=False)]
    parts[0][0, 0], parts[1][0, 0] = math.inf, 0
    assert_same_calls(lambda *parts: np.linalg.multi_dot(parts), [parts], jit)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.put(x, x.astype(np.uint64)[:1], 1),
        lambda x: x.put(x.astype(np.uint64)[:1], 1),
        lambda x: np.delete(x[0], 0, axis=0),
        lambda x: np.linalg.multi_dot([x, x, x]),
        lambda x: np.diag_indices_from(x[None]),
        lambda x: np.ix_(x[None] > 0),
        lambda x: np.bincount([0, 1], x[0]),
        lambda x: np.delete(x, x[0] > 0),
        lambda x: np.searchsorted(x, 1, sorter=[0, 1]),
        lambda x: np.max(x, initial=x[:1]),
    ],
)
def test_arguments_that_numpy_rejects(fn, jit):
    assert isinstance(outcome(fn, X.copy()), type)
    assert_same_calls(fn, [(X,)], jit)


@pytest.mark.parametrize("view", [np.transpose, lambda m: m[::-1], lambda m: np.zeros((2, 4))[:, ::2]])
def test_dot_takes_only_a_c_array_as_out(view, jit):
    static = jit(lambda m, view: np.dot(m, m, out=view(np.zeros((2, 2)))))
    assert static(np.ones((2, 2)), lambda m: m[:]).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(ValueError, match="C-Array"):
        static(np.ones((2, 2)), view)


@matches
def test_squeeze_with_nothing_to_squeeze_is_the_array_itself(x):
    return x.squeeze() is x, np.squeeze(x, ()) is x, x[None].squeeze() is x


def test_complex_array_to_the_power_of_a_half_is_its_square_root(jit):
    found = jit(lambda z: z**0.5)(np.array([complex(np.inf, 0), -4]))
    assert found.tolist() == [complex(np.inf, 0), 2j]


def test_a_handler_gets_numpys_error_for_a_flat_position_or_a_huge_element(jit, capsys):
    def caught(a, k, huge):
        for step in range(3):
            try:
                if step == 0:
                    print(a.flat[k])
                elif step == 1:
                    a.flat[k] = 1
                else:
                    a[0, 0] = huge
            except (IndexError, OverflowError) as error:
                print(error)
        return a

    for k, huge in [(3, np.float64(7.5)), (-5, np.float64(9.3e18)), (4, np.uint64(2**63))]:
        found, expected = (
            (fn(np.zeros((2, 2), int), np.int64(k), huge).tolist(), capsys.readouterr().out)
            for fn in (jit(caught), caught)
        )
        assert found == expected


def test_a_shuffle_of_a_read_only_array_draws_nothing(jit):
    rng, frozen = np.random.default_rng(0), np.broadcast_to(np.arange(3.0), (4, 3))
    with pytest.raises(ValueError, match="read-only"):
        jit(lambda x: rng.shuffle(x))(frozen)
    assert rng.random() == np.random.default_rng(0).random()
