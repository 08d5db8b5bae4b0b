"""`ts.vmap` against the loop that it means: values, errors, effects, gradients, files, and what is batched."""

import collections
import itertools
import math

import numpy as np
import onnxruntime
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from execute.test_callers_memory import peak_of
from fuzz.campaign import distinct_cases
from fuzz.rows import stacked
from fuzz.trial import judge
from tostatic_runtime.ir import WHILE, Loop
from tostatic_runtime.ops.primitives.indexing import gather, nonzero
from tostatic_runtime.ops.primitives.reductions import matmul
from tostatic_runtime.passes import optimize
from tostatic_runtime.transforms.batch import profit, strips

COUNT = 7  # no other size in these tests, so a loop with this limit goes over the rows
ROWS = 2 * np.random.default_rng(0).normal(size=(COUNT, 4))
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4))


def looped(fn):
    return lambda *arrays: stacked([fn(*rows) for rows in zip(*arrays, strict=True)])


def interpreted(fn, **options):
    return ts.to_static(fn, backend="numpy", **options)


def running_nodes(static):
    """Those outside landing pads."""
    return [node for top in optimize(static.programs[-1]).body.nodes if top.outputs for node in top.walk()]


def row_loops(static):
    return [node for node in running_nodes(static) if node.op is WHILE and Loop(node).limit.constant == COUNT]


def slope(fn):
    return lambda x: ts.value_and_grad(lambda x: np.sum(np.sin(fn(x))))(x)[1]


def newton(x):
    root, steps = np.abs(x) + 1, 0
    while np.abs(root**2 - np.abs(x)).max() > 1e-6:
        root, steps = (root + np.abs(x) / root) / 2, steps + 1
    return root * steps


def piecewise(x):
    if x[0] > 1:
        return np.sqrt(x[0] - 1) * x
    if x[1] < 0:
        return np.log(-x[1]) + x @ WEIGHTS
    return x / x[2]


def nested_exits(x):
    total = np.float64(0)
    for k in range(int(abs(x[0]) * 20)):
        y = x[k % 4]
        while abs(y) > 0.3:
            y = y / 2
            if y < -1:
                break
        if total > 3:
            break
        total += y
    return total


def recurrent(x):
    states = []
    for k in range(40):
        x = np.tanh(WEIGHTS @ x) if k % 2 else x * 0.9
        states.append(x[:2])
    return np.concatenate(states)[::9] + np.stack(states).sum()


def moves_its_largest(x):
    x, k = np.outer(x, x + 1), np.argmax(x)
    x[k, 1:] += x[:3, k]
    x[::2, k] = 0.5
    return x[None, k, ::-1] * x[k, k]


def solves_if_it_can(x):
    a = np.outer(x, x) + np.eye(4) * np.maximum(x[0], 0)
    return np.linalg.solve(a, x) + np.linalg.cholesky(a)[-1] if x[0] > 0 else np.linalg.solve(WEIGHTS, x)


def python_numbers(x):
    a, k = float(x[0]), int(x[1] * 3)
    return (math.sqrt(a) / k if a > 0 and k else a * (k + 2) ** 2) * x


def selects(x):
    return np.exp(x[x > 0].sum()) * np.sort(x)


def decays(x):
    x, kept = x.copy(), []
    while np.abs(x).max() > 0.2:
        x[1:] = 0.6 * np.sin(x[1:] + x[:-1] / 5)
        x[0] /= 2
        kept.append(x.copy() if x.sum() > 0 else -x)
    return np.stack(kept).sum(axis=0)


def handles(x):
    try:
        return WEIGHTS[int(x[0] * 3)] * x
    except IndexError:
        return -x


def recurses(x):
    return x if x.sum() < 0.5 else recurses(x / 2) * x[0]


BATCHED = [newton, piecewise, nested_exits, recurrent, moves_its_largest, solves_if_it_can, python_numbers]
PARTLY_LOOPED = [selects, decays, handles, recurses]


@pytest.mark.parametrize("fn", BATCHED + PARTLY_LOOPED)
def test_values_and_gradients(fn):
    static = interpreted(ts.vmap(fn))
    assert_allclose(static(ROWS), looped(fn)(ROWS), rtol=1e-10, strict=True)
    assert bool(row_loops(static)) == (fn in PARTLY_LOOPED)
    expected = looped(interpreted(slope(fn)) if fn is python_numbers else slope(fn))(ROWS)
    assert np.isfinite(expected).all()
    assert_allclose(interpreted(ts.vmap(slope(fn)))(ROWS), expected, rtol=1e-8, atol=1e-12)
    assert_allclose(interpreted(slope(ts.vmap(fn)))(ROWS), expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("fn", [nested_exits, moves_its_largest, selects])
def test_natively_with_any_number_of_rows(fn):
    static = ts.to_static(ts.vmap(fn), input_spec=[ts.InputSpec([None, 4], "float64")])
    for rows in (ROWS, ROWS[:1], np.tile(ROWS, (9, 1))):
        assert_allclose(static(rows), looped(fn)(rows), rtol=1e-10)
    with pytest.raises(ValueError, match="need at least one array to stack"):
        static(ROWS[:0])
    assert len(static.programs) == 1


@pytest.mark.parametrize("fn", [newton, piecewise, recurrent, moves_its_largest, selects])
def test_nested_in_itself(fn):
    grid = np.stack([ROWS[:3], -ROWS[3:6]])
    assert_allclose(interpreted(ts.vmap(ts.vmap(fn)))(grid), looped(looped(fn))(grid), rtol=1e-10)


@pytest.mark.parametrize("fn", [newton, nested_exits, lambda x: recurrent(x).sum() * x if x[0] > 1 else x])
def test_heavy_work_is_done_only_for_the_rows_that_need_it(fn, monkeypatch):
    rows = np.concatenate([ROWS * 3.0**k for k in (-1, 0, 1)])
    monkeypatch.setattr(profit, "_COMPACTION", 0)
    static = interpreted(ts.vmap(fn))
    assert_allclose(static(rows), looped(fn)(rows))
    assert any(node.op is nonzero for node in running_nodes(static))
    assert_allclose(interpreted(slope(ts.vmap(fn)))(rows), looped(slope(fn))(rows), atol=1e-12)


def test_a_second_derivative_through_a_divergent_branch():
    assert_allclose(interpreted(slope(slope(ts.vmap(piecewise))))(ROWS), looped(slope(slope(piecewise)))(ROWS))


def test_a_skipped_row_adds_nothing_to_a_shared_gradient():
    def row(w, x):
        return np.sum(np.sqrt(x[0] - w) @ WEIGHTS) if x[0] > w.max() else np.sum(w * x)

    w = np.array([0.1, 0.2, -0.3, 0.0])
    found = interpreted(slope(lambda w: ts.vmap(row, (None, 0))(w, ROWS)))(w)
    assert_allclose(found, slope(lambda w: np.stack([row(w, x) for x in ROWS]))(w), equal_nan=False)


def test_a_skipped_row_adds_nothing_to_shared_bands():
    def row(bands, x):
        return scipy.linalg.solve_banded((1, 1), bands, x * np.log(x[0])) if x[0] > 0 else x

    bands = WEIGHTS[:3] + [[0], [4], [0]]
    found = interpreted(slope(lambda w: ts.vmap(row, (None, 0))(w, ROWS)))(bands)
    assert_allclose(found, interpreted(slope(lambda w: np.stack([row(w, x) for x in ROWS])))(bands), equal_nan=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda tables, x: tables[int(x[0] > 0)][np.argmax(x)],
        lambda tables, x: (tables[0] if x[0] > 0 else tables[1])[3:5] * x[1],
        lambda tables, x: tables[np.argmax(x) % 2, ::2][np.argsort(x)] if x[0] > 0 else x,
    ],
)
def test_a_table_that_rows_only_look_into_is_not_copied_for_each(fn):
    tables, static = np.random.default_rng(0).normal(size=(2, 500)), interpreted(ts.vmap(fn, (None, 0)))
    assert_allclose(static(tables, ROWS), [fn(tables, x) for x in ROWS])
    made = [value.type.shape for node in running_nodes(static) for value in node.outputs]
    assert not [shape for shape in made if shape[:1] == (COUNT,) and math.prod(shape) > ROWS.size]


def test_the_matrices_that_rows_choose_are_copied_a_strip_at_a_time(monkeypatch):
    def expert(weights, x):
        return weights[int(x[0] > 0)] @ x

    monkeypatch.setattr(strips, "_MOST_BYTES", 2**16)
    weights, rows = (np.random.default_rng(0).normal(size=shape) for shape in [(2, 40, 40), (200, 40)])
    static = interpreted(ts.vmap(expert, (None, 0)))
    assert_allclose(static(weights, rows), [expert(weights, x) for x in rows])
    assert any(node.op is gather for node in running_nodes(static))
    assert peak_of(static, weights, rows) < len(rows) * weights[0].nbytes / 4


def test_a_result_that_a_later_row_writes_to():
    def passes_on(source, target):
        target += source
        return source[:2]

    def doubles(rows, mapping):
        return mapping(lambda x: (np.multiply(x, 2, out=x), rows[3]))(rows)

    static, expected = interpreted(lambda rows: ts.vmap(passes_on)(rows[:-1], rows[1:])), ROWS.copy()
    assert_array_equal(static(ROWS.copy()), looped(passes_on)(expected[:-1], expected[1:]))
    assert_array_equal(interpreted(doubles)(ROWS.copy(), ts.vmap), doubles(ROWS.copy(), looped))
    with pytest.raises(ts.UnsupportedError, match="a later row writes to that"):
        interpreted(lambda rows: ts.vmap(passes_on)(rows[1:], rows[:-1]))(ROWS.copy())


def test_uniform_work_runs_once_and_products_are_joined():
    static = interpreted(ts.vmap(lambda w, x: np.exp(w @ w) @ x + x @ w, (None, 0)))
    assert_allclose(static(WEIGHTS, ROWS), [np.exp(WEIGHTS @ WEIGHTS) @ x + x @ WEIGHTS for x in ROWS])
    shapes = [node.output.type.shape for node in running_nodes(static) if node.op is matmul]
    assert shapes == [(4, 4), (COUNT, 4), (COUNT, 4)]


def test_a_ufunc_that_is_left_to_numpy_is_called_once():
    def fn(x):
        return scipy.special.airy(x)[0] + scipy.special.owens_t(x[0], WEIGHTS[0]) if x[1] > 0 else x

    static = interpreted(ts.vmap(fn))
    assert_allclose(static(ROWS), looped(fn)(ROWS))
    assert not row_loops(static)


def test_a_loop_that_writes_few_of_many_elements_is_not_masked():
    def counts(x):
        seen, k = np.zeros(500), 0
        while x[0] * k < 3 and k < 20:
            seen[k], k = x[1], k + 1
        return seen

    static = interpreted(ts.vmap(counts))
    assert_array_equal(static(ROWS), looped(counts)(ROWS))
    assert row_loops(static)


def test_large_temporaries_are_made_a_strip_at_a_time(monkeypatch):
    def energy(x):
        return np.sin(x[:, None] * x).sum(axis=0)

    monkeypatch.setattr(strips, "_MOST_BYTES", 2**18)
    rows = np.random.default_rng(0).normal(size=(100, 100))
    for spec in (None, [ts.InputSpec([None, None], "float64")]):
        static = interpreted(ts.vmap(energy), input_spec=spec)
        assert_allclose(static(rows), looped(energy)(rows))
        assert peak_of(static, rows) < 100**3 * 8 / 4
    assert_allclose(interpreted(slope(ts.vmap(energy)))(rows[:8]), looped(slope(energy))(rows[:8]))


def test_the_rows_share_a_gradients_budget():
    def energy(x, steps):
        while steps:
            x, steps = np.sin(x) + 0.1, steps - 1
        return x.sum()

    rows, steps = np.random.default_rng(0).normal(size=(20, 250)), np.int64(200)
    static = interpreted(ts.vmap(ts.grad(energy), (0, None)), gradient_memory=2**21)
    assert_allclose(static(rows, steps)[-1], ts.grad(energy)(rows[-1], steps))
    assert peak_of(static, rows, steps) < 1.5 * 2**21 < rows.nbytes * steps / 2


Pair = collections.namedtuple("Pair", "left right")


def test_axes_and_containers():
    def fn(pair, options, label, *, scale):
        return {"sum": Pair(pair.left + pair.right, None), label: [np.outer(options["a"], options["b"]) * scale, 2]}

    in_axes, out_axes = (Pair(0, -1), {"b": None, "a": 1}, None), {"outer": [-1, None], "sum": 1}
    static = interpreted(ts.vmap(fn, in_axes, out_axes))
    found = static(Pair(ROWS, 2 * ROWS.T), {"a": ROWS.T, "b": WEIGHTS[0, :2]}, "outer", scale=ROWS[:, 0])
    assert list(found) == ["sum", "outer"] and found["sum"].right is None and found["outer"][1] == 2
    assert_allclose(found["sum"].left, 3 * ROWS.T)
    assert_allclose(found["outer"][0], np.einsum("ri,j,r->ijr", ROWS, WEIGHTS[0, :2], ROWS[:, 0]))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_result_is_laid_out_as_np_stack_does(axis):
    expected = np.stack([np.outer(x, x[:3]).T for x in ROWS], axis)
    assert interpreted(ts.vmap(lambda x: np.outer(x, x[:3]).T, 0, axis))(ROWS).strides == expected.strides


def test_a_layout_that_depends_on_the_paths():
    def fn(x):
        return np.outer(x, x[::-1]).T if x[0] > 0 else np.outer(x, x)

    static = interpreted(ts.vmap(fn))
    for rows in (ROWS, np.abs(ROWS), -np.abs(ROWS)):
        assert static(rows).strides == looped(fn)(rows).strides


def test_a_long_list_is_a_list_of_stacks():
    found = interpreted(ts.vmap(lambda x, n: [x * k for k in range(n)], (0, None), 1))(ROWS, np.int64(3))
    assert type(found) is list
    assert_allclose(found, [ROWS.T * k for k in range(3)])


def test_the_dtype_follows_the_paths_that_rows_take():
    def ramp(x):
        return x if x > 0 else 0

    static = interpreted(ts.vmap(ramp))
    for x in (ROWS[:, 0], -np.abs(ROWS[:, 0]), np.abs(ROWS[:, 0]).astype("f"), ROWS[:, 0].astype("f")):
        assert_array_equal(static(x), looped(ramp)(x), strict=True)


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "args", "error", "message"),
    [
        (0, 0, (ROWS, ROWS[:3]), ValueError, "different sizes to map over: 7 and 3"),
        ((0,), 0, (ROWS, ROWS), ValueError, "1 in_axes, but got 2"),
        (None, 0, (ROWS, ROWS), ValueError, "at least one array"),
        (0, 0, (ROWS, 2.0), ValueError, "cannot take rows of a float"),
        (2, 0, (ROWS, ROWS), np.exceptions.AxisError, "in_axes: axis 2"),
        (0, 2, (ROWS, ROWS), np.exceptions.AxisError, "out_axes: axis 2"),
        (0, None, (ROWS, ROWS), ValueError, "differs from row to row"),
        ((0, (0, 0)), 0, (ROWS, ROWS), ValueError, "in_axes has a tuple of 2 where the value is a ndarray"),
        ((0, "rows"), 0, (ROWS, ROWS), TypeError, "must hold ints and None"),
    ],
)
def test_misuse(in_axes, out_axes, args, error, message):
    with pytest.raises(error, match=message):
        interpreted(ts.vmap(lambda x, y: x + y, in_axes, out_axes))(*args)


def test_rows_of_different_shapes_raise_as_np_stack_does():
    static = interpreted(ts.vmap(lambda x: x[x > 0]))
    assert_array_equal(static(np.abs(ROWS)), np.abs(ROWS))
    with pytest.raises(ValueError, match="all input arrays must have the same shape"):
        static(ROWS)


def test_a_branch_that_a_row_skips_raises_nothing(backend):
    def look_up(table, k):
        k = int(k)
        return table[k] + 1 / k + k * 2**40 if 0 < k < len(table) else -1.0

    keys = np.array([1, 2**62, 0, 3, -9])
    static = ts.to_static(ts.vmap(look_up, (None, 0)), backend=backend)
    for each in (keys, keys * 0):
        assert_array_equal(static(ROWS[0], each), [look_up(ROWS[0], k) for k in each])


def fails_twice(k):
    item = WEIGHTS[0, k]
    if k < 0:
        raise KeyError(f"{k} is negative")
    return item


def test_the_first_row_to_fail_gives_the_error_and_earlier_writes_last(backend):
    def fn(keys, out, log):
        out[0], log["stage"] = 1, "before"
        found = ts.vmap(fails_twice)(keys)
        out[1], log["stage"] = 1, "after"
        return found

    static = ts.to_static(fn, backend=backend)
    for keys, error, message in [([0, -2, 9], KeyError, "-2 is negative"), ([0, 9, -2], IndexError, "index 9 is out")]:
        with pytest.raises(error, match=message) as caught:
            static(np.array(keys), out := np.zeros(2), log := {})
        assert (list(out), log) == ([1, 0], {"stage": "before"})
        assert caught.traceback[-1].name == "fails_twice" and caught.value.__context__ is None


def test_a_handler_round_it_gets_the_first_error():
    def fn(keys):
        try:
            return ts.vmap(fails_twice)(keys)
        except KeyError:
            return keys * 0.5

    static = interpreted(fn)
    assert_array_equal(static(np.array([0, -2, 9])), [0, -1, 4.5])
    with pytest.raises(IndexError):
        static(np.array([0, 9, -2]))


def test_a_python_int_never_wraps_round():
    static = interpreted(ts.vmap(lambda k: int(k) * int(k) + 1))
    assert_array_equal(static(np.array([3037000499, -5])), [3037000499**2 + 1, 26])
    with pytest.raises(OverflowError):
        static(np.array([1, 3037000500]))


def test_effects_keep_their_order(capsys):
    def run(mapping):
        rng, seen, rows = np.random.default_rng(0), [], ROWS.copy()

        def fn(x):
            x += rng.normal() if x[0] > 0 else rng.random()
            print(len(seen), x[0])
            seen.append(x[1])
            return x[len(seen)]

        with pytest.raises(IndexError, match="index 4 is out"):
            mapping(fn)(rows)
        return rows, seen, rng.random(), capsys.readouterr().out

    for found, expected in zip(run(lambda fn: interpreted(ts.vmap(fn))), run(looped), strict=True):
        assert_array_equal(found, expected)


def test_layers_and_tensors():
    ts.seed(0)
    layer = ts.nn.Linear(4, 3)

    def fn(x):
        y = layer(x)
        return np.tanh(y) if y.sum() > 0 else y * y

    def gradients(mapped):
        x = ts.to_tensor(ROWS.astype("float32"), stop_gradient=False)
        return [g.numpy() for g in ts.grad(mapped(x).sum(), [x, *layer.parameters()])]

    static = interpreted(ts.vmap(fn))
    for found, expected in zip(gradients(static), gradients(lambda x: np.stack(list(map(fn, x)))), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert not row_loops(static)


def test_what_no_row_uses_gets_no_gradient():
    used, unused = (ts.to_tensor(row, stop_gradient=False) for row in WEIGHTS[:2])
    interpreted(ts.vmap(lambda x: x * (unused if x[0] > 99 else used)))(ROWS).sum().backward()
    assert unused.grad is None
    assert_allclose(used.grad.numpy(), ROWS.sum(axis=0))
    lacking = ts.vmap(lambda x: np.nextafter(x, 0) if x[0] > 99 else x)
    assert_allclose(interpreted(slope(lacking))(ROWS), np.cos(ROWS))


@pytest.mark.parametrize("fn", [nested_exits, decays])
def test_saved(fn, tmp_path):
    ts.save(ts.vmap(fn), tmp_path / "f.tsp", [ts.InputSpec([None, 4], "float64")])
    loaded = ts.load(tmp_path / "f.tsp", backend="numpy")
    assert_allclose(loaded(ROWS), looped(fn)(ROWS))
    x = ts.to_tensor(ROWS[:2], stop_gradient=False)
    assert_allclose(ts.grad(np.sin(loaded(x)).sum(), x)[0].numpy(), looped(slope(fn))(ROWS[:2]))


def test_a_saved_program_raises_the_first_error(tmp_path):
    ts.save(ts.vmap(fails_twice), tmp_path / "f.tsp", [ts.InputSpec([None], "int64")])
    with pytest.raises(KeyError, match="-2 is negative"):
        ts.load(tmp_path / "f.tsp", backend="numpy")(np.array([0, -2, 9]))


@pytest.mark.parametrize("fn", [newton, piecewise, selects])
def test_exported(fn, tmp_path):
    ts.export_onnx(ts.vmap(fn), tmp_path / "f.onnx", [ts.InputSpec([None, 4], "float64")])
    session = onnxruntime.InferenceSession(tmp_path / "f.onnx")
    assert_allclose(session.run(None, {session.get_inputs()[0].name: ROWS})[0], looped(fn)(ROWS))


def test_random_programs():
    verdicts = [judge(case, ("vmap",)) for case in itertools.islice(distinct_cases(2), 10)]
    assert not any(verdict.is_fault for verdict in verdicts), [str(v) for v in verdicts if v.is_fault]
    assert sum(verdict.counts["programs checked: vmap"] for verdict in verdicts) > 7
