"""A scalar whose type depends on the path has, on each path, the type that Python would give it."""

import heapq
import itertools
import math

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps, matches, scenario

F32, F64 = np.array([0.5, 3.0, 0.1], np.float32), np.array([0.5, 3.0, 0.1])
PAIRS = {
    "float_float64": (0.1, np.float64(-2.5)),
    "zero_float64": (0, np.float64(2.5)),
    "float_float32": (0.1, np.float32(0.1)),
    "int_uint8": (200, np.uint8(200)),
    "negative_uint64": (-1, np.uint64(2**63 + 1)),
    "int_int64": (2, np.int64(1)),
    "infinity_int64": (math.inf, np.int64(2**60 + 1)),
    "bool_int": (True, 2),
    "int_float": (2, 0.5),
    "bool_numpy_bool": (True, np.True_),
    "float32_float64": (np.float32(0.1), np.float64(0.1)),
    "float_complex": (1.5, np.complex64(1 + 2j)),
    "scalar_array": (np.float64(1.5), np.array(2.5)),
}


def stored(s, dtype):
    out = np.zeros(2, dtype)
    out[0] = s
    return out


def added_in_place(s):
    other = s
    s += 1
    return s, other


def counted(s):
    return sum(k for k in range(s % 5))


def keyed(s):
    table = {}
    table[s + 0, 1] = "a"
    table[2, 1] = "b"
    return list(table.items())


USES = {
    "arithmetic": lambda s: (s + 100, s * s, -s, abs(s), s - 0.25, s + s),
    "division": lambda s: (1 / s, s / 3),
    "arrays": lambda s: (F32 * s, F64 + s, np.arange(3, dtype=np.uint8) * s),
    "comparisons": lambda s: (s == 0.1, s == F32, s == 2**60, s != np.float64(0.1), not s, s and 1, s or 2.5),
    "functions": lambda s: (np.sqrt(s), np.maximum(F32, s), np.where(F64 > 1, F32, s), np.full(2, s), np.real(s * 1)),
    "lists": lambda s: (np.array([s, 1]), np.array([s, s + 1, s * 2, s - 1, s]), np.concatenate([F32, [s]])),
    "types": lambda s: (type(s).__name__, isinstance(s, int), hasattr(s, "dtype"), s is True),
    "text": lambda s: print(s, [s], f"{s!r} {s:.3f} {s}", "%5.2f" % abs(s)),  # noqa: UP031
    "index": lambda s: (F64[s], F64[s:], [1, 2.5, 3][s]),
    "stores": lambda s: (stored(abs(s), np.float32), stored(abs(s), np.float64), stored(abs(s), np.uint8)),
    "in_place": added_in_place,
    "range": counted,
    "sorted": lambda s: sorted([s, 0.1, 2**60, 1]),
    "keys": keyed,
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("use", USES)
def test_each_use_of_each_pair(use, pair):
    def chosen(x, a, b):
        return [USES[use](a if x > 0 else b)]

    def steps(jit):
        static = jit(chosen)
        for x in (1.0, -1.0):
            try:
                yield static(np.array(x), *(np.copy(s) if isinstance(s, np.ndarray) else s for s in PAIRS[pair]))
            except (TypeError, IndexError, ZeroDivisionError, OverflowError, ValueError) as error:
                yield type(error)

    assert_same_steps(steps, lambda fn: ts.to_static(fn, backend="numpy"))


def running_total(x):
    total = 0.0
    for v in x[x > 0]:
        total += v
    return total


def least(x):
    best = math.inf
    for v in x[x > 0]:
        best = min(best, v)
    return best


def rectified(x):
    return np.array([max(0, v) for v in x[x != 0]])


def positions(x):
    found = [i for i, v in enumerate(x) if v > 0]
    return np.array(found) * 2, np.sum(found), x[found]


def best_stretch(x):
    best = stretch = 0
    for v in x[x != 0]:
        stretch = max(0, stretch + v)
        best = max(best, stretch)
    return best


def by_key(x):
    totals = {}
    for v in x[x != 0]:
        totals[int(v) % 2] = max(totals.get(int(v) % 2, 0), v)
    return totals


def on_a_heap(x):
    heap = [(0.5, -1)]
    for i, v in enumerate(x[x != 0]):
        heapq.heappush(heap, (v, i))
    return sorted(heap), heapq.heappop(heap), [*itertools.accumulate(x[x > 0], initial=1)]


def drawn(x):
    return np.random.default_rng(0).normal(0, max(1, x[0]), min(2, len(x[x > 0])))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    "fn", [running_total, least, rectified, positions, best_stretch, by_key, on_a_heap, drawn, lambda x: sum(x[x > 0])]
)
def test_loops_of_any_number_of_trips(fn, dtype, jit):
    def steps(jit):
        static = jit(lambda x: [fn(x)])
        for x in ([3, -1, 2, 5], [0, 0, 0, 0], [-1, -2, 0, -3]):
            yield static(np.array(x, dtype))

    assert_same_steps(steps, jit)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.array([(max(0, v), i) for i, v in enumerate(x[x != 1])]),
        lambda x: np.concatenate([np.ones(i, int) * max(0, v) for i, v in enumerate(x[x != 1])]),
        lambda x: np.stack([np.ones(2, int) * max(0, v) for v in [*x, *x, *x]]),
        lambda x: np.apply_along_axis(lambda row: max(0, row[0]), 1, x[:, None]),
        lambda x: list(zip(itertools.count(max(0, x.astype(int)[1])), x)),
        lambda x: [(max(0, x[0]), 1) < (2, 2), (max(0, x[0]), 1) == (2, 2)],
    ],
)
def test_collections_of_unions(fn, jit):
    assert_same_steps(lambda jit: map(jit(fn), [F64, -F64, F64 - 1]), jit)


@scenario
def test_a_narrow_integer_against_a_python_int(jit):
    brighten = jit(lambda image: min(image.max(), 200) + 100)
    for top in (250, 100):
        yield brighten(np.array([top], np.uint8))


@scenario
def test_a_python_int_is_compared_with_a_float_exactly(jit):
    compare = jit(lambda n, x: [(a < b, a == b, a >= b) for a, b in [(int(n), float(x)), (float(x), 2**53 + 1)]])
    for n, x in itertools.product([2**53 + 1, -(2**53) - 1, 2**63 - 1, 3], [2.0**53, -(2.0**53), 2.0**63, math.nan, 3]):
        yield compare(np.int64(n), np.float64(x))


@scenario
def test_outer_state_keeps_its_type(jit):
    state = {}

    @jit
    def remember(x):
        state["best"] = max(0.0, x[0])
        return state["best"] * 2 + x[1]

    for x in (F64, -F64):
        yield remember(x), state


@matches(calls=[F64, -F64, F64 - 1])
def test_gradients(x):
    return running_total(x) * best_stretch(x) + np.sum(rectified(x) ** 2.0) + np.sum(x) * min(x[0], 0.25)


@scenario
def test_value_and_grad_of_and_by_a_union(jit):
    of, by = jit(ts.value_and_grad(running_total)), jit(lambda x: ts.value_and_grad(np.sin)(max(0.0, x[0])))
    for x in (F32, F64 - 1):
        yield of(x), by(x), by(-x)


def test_saved_program_keeps_the_types(tmp_path):
    ts.save(running_total, tmp_path / "f.tsp", [ts.InputSpec([None], "float32")])
    loaded = ts.load(tmp_path / "f.tsp")
    assert [repr(loaded(x)) for x in (F32, -F32)] == [repr(running_total(x)) for x in (F32, -F32)]


@pytest.mark.parametrize("fn", [running_total, least, best_stretch])
def test_a_loop_carries_no_tag_that_nothing_reads(fn):
    static = ts.to_static(lambda x: x * fn(x), backend="numpy")
    static(F64)
    (loop,) = (node for node in static.programs[0].body.walk() if node.op.name == "while")
    assert {str(carry.type) for carry in loop.blocks[0].args[1:]} == {"f64"}


def test_many_unions_do_not_multiply_the_program():
    def f(x):
        parts = [max(0, x[k]) for k in range(len(x))]
        are_small = parts[0] < 9 and parts[1] < 9 and parts[2] < 9 and parts[3] < 9 and parts[4] < 9
        return np.array(parts), sum(parts), max(parts), are_small

    def nodes(count):
        static = ts.to_static(f, backend="numpy")
        ts.testing.assert_static_matches_eager(static, np.arange(count) - 2.0, gradients=False)
        return len(list(static.programs[0].body.walk()))

    assert nodes(10) < 2.5 * nodes(5)
