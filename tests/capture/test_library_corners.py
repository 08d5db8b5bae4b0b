"""Library functions whose answer depends on the order of their writes, or on the class or the value of an argument."""

import itertools

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps, outcome, scenario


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
    yield jit(lambda x: x * np.fromiter([(1, 2)], (float, 2)))(np.ones(2))
    yield outcome(jit(lambda x: np.fromiter(x, float)), grid())


def test_a_callable_that_has_no_hash_is_refused():
    with pytest.raises(ts.UnsupportedError):
        ts.to_static(lambda x: np.poly1d([1.0, 2.0])(x))(np.ones(2))


@pytest.mark.parametrize(
    "accumulate",
    [
        lambda x: np.cumsum(x.astype(int) << 59, 0, out=np.zeros((4, 4))),
        lambda x: np.sum((x * 4000).astype(np.float16), 0, out=np.zeros(4)),
        lambda x: (x.astype(np.float32) + 1e7).sum(0, out=np.zeros(4)),
        lambda x: np.multiply.reduce(x.astype(int) << 20, 1, out=np.zeros(4)),
        lambda x: np.mean((x * 1e37).astype(np.float32), 1, out=np.zeros(4)),
        lambda x: np.einsum("ij,jk", x.astype(np.int8), x.astype(np.int8), out=np.zeros((4, 4))),
        lambda x: np.einsum("ij,jk", x.astype(np.int8), x.astype(np.int8), dtype=int),
        lambda x: np.einsum("ij->i", x.astype(np.int8) * 8, out=np.zeros(4, int)),
        lambda x: np.einsum("ij->ji", x.astype(np.int8), dtype=int),
        lambda x: np.ptp((x * 16 - 120).astype(np.int8), 0, np.zeros(4)),
        lambda x: np.sum(x + 0.5, 0, out=np.zeros(4, int)),
    ],
)
def test_a_wider_out_is_the_accumulator(accumulate, jit):
    def steps(jit):
        yield jit(accumulate)(grid())

    assert_same_steps(steps, jit)


@scenario
def test_a_flat_assignment_reads_its_own_writes(jit):
    @jit
    def shuffled(x, y, z):
        x.flat = x[::-1]
        y.flat[3::2] = y[1]
        np.fill_diagonal(z, z.diagonal()[::-1])

    arrays = grid(), grid(), grid()
    yield shuffled(*arrays), arrays
    arrays = grid().T, grid().T, grid().T
    yield shuffled(*arrays), arrays


def test_a_memmap_is_one_and_is_flushed(jit, tmp_path, monkeypatch):
    def fill(x):
        x[0] = 1
        if isinstance(x, np.memmap):
            x.flush()
        return [isinstance(each, np.memmap) for each in (x, x[1:].T, x + 1, x[[0]], np.asarray(x), np.asarray(x)[0])]

    def steps(jit):
        table, flushed, static = np.memmap(tmp_path / "table", float, "w+", shape=(2, 2)), [], jit(fill)
        monkeypatch.setattr(np.memmap, "flush", lambda self: flushed.append(self.sum()))
        yield static(np.zeros((2, 2))), static(table), static(table), flushed

    assert_same_steps(steps, jit)


@pytest.mark.parametrize("average", [np.mean, np.var])
@pytest.mark.parametrize("dtype", ["int64", "float16", "float32", "float64"])
def test_an_average_keeps_its_sum_in_out(average, dtype, jit):
    def steps(jit):
        into = jit(lambda x, out: average(x, axis=0, out=out) is out)
        for x in (grid() / 4 + 0.125, np.arange(16).reshape(4, 4), grid().astype("float16")):
            out = np.zeros(4, dtype)
            yield into(x, out), out

    assert_same_steps(steps, jit)


@scenario
def test_a_narrow_out_wraps_the_sum_of_a_mean(jit):
    out = np.zeros((), "int8")
    yield jit(lambda x, out: np.mean(x, out=out))(np.full(4, 100, "int8"), out), out


def test_dot_takes_an_out_of_its_own_dtype_only(jit):
    square = jit(lambda x, out: np.dot(x, x, out))
    np.testing.assert_array_equal(square(grid(), grid()), grid() @ grid())
    with pytest.raises(ValueError, match="not acceptable"):
        square(grid(), grid().astype("float32"))


@pytest.mark.parametrize("target", [np.s_[::2], np.s_[:4], np.s_[2:6], np.s_[::-2], np.s_[5:1:-1]])
@pytest.mark.parametrize("source", [np.s_[::2], np.s_[:4], np.s_[1::2], np.s_[::-2], np.s_[4:0:-1]])
def test_the_tape_follows_or_refuses_an_overlapping_assignment(target, source):
    def total(x, read=lambda view: view):
        a = x * 1
        a[target] = read(a[source])
        return (a * 10.0 ** np.arange(8)).sum()

    x = np.arange(8.0)
    if total(x) == total(x, np.copy):
        np.testing.assert_array_equal(ts.value_and_grad(total)(x)[1], [total(x + e) - total(x) for e in np.eye(8)])
    else:
        with pytest.raises(ts.GradientError, match="unequal strides"):
            ts.value_and_grad(total)(x)


LINES = [
    lambda a: a.ravel()[::2][:4],
    lambda a: a.ravel()[:4],
    lambda a: a.reshape(2, 8)[0, 1::2],
    lambda a: a.reshape(8, 2)[1:5, 1],
    lambda a: a[0],
    lambda a: a[:, 1],
]


@pytest.mark.parametrize("assign", [np.copyto, lambda target, source: target.__setitem__(slice(None), source)])
def test_lines_of_other_shapes_overlap_as_in_numpy_or_are_refused(assign):
    refused = 0
    for target, source in itertools.product(LINES, repeat=2):
        wanted, safe, given = grid(), grid(), grid()
        assign(target(wanted), source(wanted))
        assign(target(safe), source(safe).copy())
        static = ts.to_static(lambda a, f=target, g=source: assign(f(a), g(a)), backend="numpy")
        if np.array_equal(wanted, safe):
            static(given)
            np.testing.assert_array_equal(given, wanted)
        else:
            refused += 1
            with pytest.raises(ts.UnsupportedError, match="unequal strides"):
                static(given)
    assert refused


def test_the_tape_sees_the_order_of_memory():
    def weighted(x):
        return (x.T.ravel("K") * np.arange(16) + x.T.ravel("A")[1]).sum()

    value, gradient = ts.value_and_grad(weighted)(grid())
    assert value == weighted(grid()) == weighted(ts.to_tensor(grid())).item()
    np.testing.assert_array_equal(gradient, grid() + 16 * (grid() == 1))


TEXT_OPERATIONS = {
    "format": lambda k: f"%.{k}f" % 1.2345,
    "repeat": lambda k: (f"{k}" * 2, 3 * f"{k}", f"{k}" * k),
    "order": lambda k: (f"{k}" < "2", "2" >= f"{k}", f"{k}" > f"{k}0"),  # noqa: SIM300
    "search": lambda k: ("2" in f"a{k}", f"{k}" in "12", f"{k}" in f"a{k}"),
    "sort": lambda k: (sorted([f"{k}", "2"]), max(f"{k}", "2")),
    "iterate": lambda k: [*f"a{k}"],
    "mistake": lambda k: f"{k}" - 1,
}


@pytest.mark.parametrize("name", TEXT_OPERATIONS)
def test_operator_on_run_time_text(jit, name):
    operation = TEXT_OPERATIONS[name]

    def caught(k):
        try:
            return operation(k)
        except TypeError:
            return "bad"

    static = jit(caught)
    assert [static(k) for k in (1, 2, 3)] == [caught(k) for k in (1, 2, 3)]
