"""What a loaded function keeps of the one that was saved."""

import collections
import copy
import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest

import tostatic as ts
import tostatic_runtime
from differential import VECTORS, X, assert_same_steps, leaf, outcome
from tostatic.capture.control import recursion

Point = collections.namedtuple("Point", "x y")
ANY_VECTOR = [ts.InputSpec([None], "float64")]
TABLE = np.arange(4.0)


class TooLarge(OverflowError):
    def __init__(self, amount):
        super().__init__(f"{amount:.1f} is too large")
        self.amount = amount


def halvings(x):
    steps = []
    while np.abs(x).max() > 0.3:
        x = x / 2
        steps.append((len(steps), x))
    return {"steps": steps, "last": Point(x, "label"), "first": x[0] if x[0] > 0 else None}


def writes_and_views(x):
    if x[0] > 0:
        x[1:] += 1
    doubled = x * 2
    return x, x[::2], doubled, doubled[1:], TABLE


def talks(x):
    print(f"sum {x.sum():.2f}", x > 0)
    if x[0] < 0:
        raise KeyError(f"first is {x[0]}")
    return f"largest: {x.max()}", b"bytes", 1j, -0.0, np.float32(1.5), range(3), {1, 2}


def selects(x):
    kept = x[x > 0.3]
    return kept, np.sort(kept)[::-1], collections.OrderedDict(n=len(kept)), collections.deque([x[0]], 3)


@pytest.mark.parametrize("fn", [halvings, writes_and_views, talks, selects])
@pytest.mark.parametrize("inlined", [False, True])
def test_every_path_at_any_size(fn, inlined, reloaded, backend):
    def saved(fn):
        loaded = reloaded(fn, input_spec=ANY_VECTOR, backend=backend)
        return ts.to_static(lambda x: loaded(x), input_spec=ANY_VECTOR, backend=backend) if inlined else loaded

    def steps(jit):
        run = jit(fn)
        for x in map(np.copy, [*VECTORS, X[:2], np.array([0.1])]):
            yield outcome(run, x), x

    assert_same_steps(steps, saved)


def test_results_share_memory_as_they_did(reloaded):
    x = X.copy()
    same, view, doubled, tail, _ = reloaded(writes_and_views, X.copy())(x)
    assert same is x and np.shares_memory(view, x) and np.shares_memory(doubled, tail)


def test_nested_arguments_and_keywords(reloaded):
    def combine(parts, point, *more, scale, mode="sum"):
        return parts["a"] + parts["b"][1] * point.y * scale + more[0]

    args = {"a": X, "b": [None, X + 1]}, Point("name", X + 2), X + 3
    loaded = reloaded(combine, *args, scale=2.0)
    np.testing.assert_allclose(loaded(*args, scale=2.0), combine(*args, scale=2.0))
    renamed = collections.namedtuple("Other", "x y")("name", X)
    np.testing.assert_allclose(loaded(args[0], renamed, X, scale=2.0), combine(args[0], renamed, X, scale=2.0))


def test_arguments_by_name_or_position(reloaded):
    loaded = reloaded(lambda x, y: x - y, X, y=X * 2)
    for result in (loaded(X, X * 2), loaded(y=X * 2, x=X)):
        np.testing.assert_array_equal(result, -X)


def test_containers_among_the_arguments_are_written(reloaded):
    def record(log, totals, x):
        log.append(x.sum())
        totals["x"] = totals["x"] + x
        return log

    loaded = reloaded(record, [], {"x": X}, X)
    for run in (loaded, ts.to_static(lambda *args: loaded(*args), backend="numpy")):
        log, totals = [], {"x": X * 2}
        assert run(log, totals, X) is log and log == [X.sum()]
        np.testing.assert_array_equal(totals["x"], X * 3)


def test_a_dataclass_result_keeps_its_fields(reloaded):
    @dataclasses.dataclass
    class Summary:
        total: float
        name: str

    assert vars(reloaded(lambda x: Summary(x.sum(), "x"), X)(X)) == {"total": X.sum(), "name": "x"}


@pytest.mark.parametrize(
    ("args", "error", "cause"),
    [
        ((X, X.astype("float32"), "a"), TypeError, r"`y` must be float64\[n\], not float32"),
        ((X, X[:2], "a"), ValueError, "where n is 4, but has shape"),
        ((X[None], X, "a"), ValueError, r"has shape \(1, 4\)"),
        ((X, list(X), "a"), TypeError, "not the list"),
        ((X, np.ma.array(X), "a"), TypeError, "MaskedArray"),
        ((X, X, "b"), ValueError, "`mode` must be 'a'"),
        ((X, X), TypeError, r"takes \(x, y, mode\), but got \(x, y\)"),
    ],
)
def test_each_call_is_checked(args, error, cause, reloaded):
    spec = ts.InputSpec(["n"], "float64")
    with pytest.raises(error, match=cause):
        reloaded(lambda x, y, mode: x + y, input_spec=[spec, spec, "a"])(*args)


def test_constants_are_compared_by_bits(reloaded):
    loaded = reloaded(lambda x, k: x * k, X, 0.0)
    for other in (-0.0, 0, np.float64(0)):
        with pytest.raises(ValueError, match="as when it was saved"):
            loaded(X, other)


def test_every_capture_is_kept(reloaded):
    static = ts.to_static(lambda x, k: x * k, backend="numpy")
    for args in [(X, 2), (X[:3], 3), (X.astype("float32"), 4)]:
        static(*args)
    loaded = reloaded(static)
    np.testing.assert_array_equal(loaded(X[:1], 7), X[:1] * 7)
    assert loaded(X.astype("float32"), 4).dtype == "float32"


def test_an_array_that_was_passed_twice(reloaded):
    np.testing.assert_array_equal(reloaded(lambda x, y: x - y, X, X)(X, 2 * X), -X)
    compares = reloaded(lambda x, y: x is y, X, X)
    assert compares(X, X) and not compares(X, X.copy())
    with pytest.raises(ValueError, match="no two of x, y are one object"):
        reloaded(lambda x, y: x is y, X, X.copy())(X, X)


def test_a_written_argument_must_not_overlap_another(reloaded):
    def add_into(x, y):
        x += y

    x = X.copy()
    with pytest.raises(ValueError, match="overlaps"):
        reloaded(add_into, x, X)(x, x[::-1])


def test_memory_order_is_checked_only_where_it_matters(reloaded):
    def through_reshape(x):
        y = x * 1
        y.reshape(-1)[0] = 9
        return y

    matrix = X.reshape(2, 2)
    np.testing.assert_array_equal(reloaded(lambda x: x.reshape(-1) + 1, matrix)(matrix.T), matrix.T.reshape(-1) + 1)
    np.testing.assert_array_equal(reloaded(through_reshape, matrix)(matrix.T), through_reshape(matrix.T))
    with pytest.raises(ValueError, match="(C|Fortran) order"):
        reloaded(through_reshape, matrix)(matrix.T[::-1])
    with pytest.raises(ValueError, match="C order"):
        reloaded(lambda x: x.ravel().fill(0), X.copy())(X.copy()[::-1])  # NumPy's `ravel` would be a copy


def test_what_it_read_is_frozen_as_it_was_at_the_save(reloaded):
    weights, settings = {"used": X.copy(), "unused": np.zeros(10**5)}, {"scale": 2.0}
    static = ts.to_static(lambda x: x * weights["used"] * settings["scale"], backend="numpy")
    static(X)
    settings["scale"] = 3.0
    loaded = reloaded(static)
    weights["used"][:], settings["scale"] = 0, 0.0
    np.testing.assert_allclose(loaded(X), X * X * 3)
    assert len(loaded._state) == 1


def test_an_outer_array_that_is_written_becomes_the_models_own(reloaded):
    total = np.zeros(4)

    def accumulate(x):
        total[:] += x
        return total.sum()

    loaded = reloaded(accumulate, input_spec=[X])
    assert [loaded(X), loaded(X), total.sum()] == [X.sum(), 2 * X.sum(), 0]


def test_an_error_of_the_users_loads_as_its_built_in_base(reloaded):
    def checked(x):
        if x.sum() > 5:
            raise TooLarge(x.sum())
        return x

    with pytest.raises(OverflowError, match="12.5 is too large") as caught:
        reloaded(checked, X)(X * 10)
    assert caught.type is OverflowError and caught.traceback[-1].name == "checked"


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
@pytest.mark.parametrize("cls", [np.random.Generator, np.random.RandomState])
def test_a_generator_goes_on_from_where_it_was_saved(cls, bits, reloaded):
    rng, python = cls(getattr(np.random, bits)(1)), random.Random(2)

    def noisy(x):
        return x + rng.normal(size=x.shape) + python.gauss(0, 1) + np.random.default_rng(3).random()

    loaded = reloaded(noisy, X)
    np.testing.assert_allclose([loaded(X), loaded(X)], [noisy(X), noisy(X)])


def test_the_global_stream_is_that_of_the_process_that_loads(reloaded, backend):
    loaded = reloaded(lambda x: x + np.random.rand(4), X, backend=backend)
    np.random.seed(5)
    drawn = loaded(X)
    np.random.seed(5)
    np.testing.assert_allclose(drawn, X + np.random.rand(4))


def test_gradients_of_a_function_that_was_saved_on_ndarrays(reloaded, backend):
    def shrink(x):
        with ts.no_grad():
            scale = np.abs(x).max()
        while (x * x).sum() > 1:
            x = np.tanh(x) * 0.9
        return (x**3 * scale).sum()

    def steps(jit):
        run, x = jit(shrink), leaf()
        (slope,) = ts.grad(run(x), x, create_graph=True)
        yield slope.detach(), ts.grad(slope.sum(), x), run(X), run(ts.to_tensor(X))

    assert_same_steps(steps, lambda fn: reloaded(fn, X, backend=backend))


def test_a_size_that_only_the_caller_knows_is_checked_when_it_runs(reloaded):
    loaded = reloaded(lambda x: x.mean(), X)
    caller = ts.to_static(lambda x: loaded(x[x > -2]), backend="numpy")
    assert caller(X) == X.mean()
    with pytest.raises(ValueError, match=r"must be float64\[4\]"):
        caller(X - 1)


def test_it_runs_and_differentiates_with_the_runtime_alone(path):
    ts.save(halvings, str(path), ANY_VECTOR)
    script = f"""
import sys, numpy as np, tostatic_runtime
from tostatic_runtime.eager import to_tensor
x = to_tensor(np.ones(3), stop_gradient=False)
tostatic_runtime.load({str(path)!r})(x)["last"].x.sum().backward()
print(x.grad, "tostatic" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0.25 0.25 0.25] False\n"


def test_the_runtimes_own_model_says_how_to_be_called_from_converted_code(path):
    ts.save(lambda x: x, path, ANY_VECTOR)
    loaded = tostatic_runtime.load(path)
    with pytest.raises(ts.UnsupportedError, match="ts.load"):
        ts.to_static(lambda x: loaded(x))(X)


def test_a_loaded_function_can_be_copied(reloaded):
    weight = ts.Parameter(TABLE)
    loaded = reloaded(lambda x: x * weight if x[0] > 0 else weight + 0, X)
    twin = copy.deepcopy(loaded)
    loaded.set_state_dict({"weight": X})
    np.testing.assert_array_equal([twin(X).numpy(), loaded(X).numpy()], [X * TABLE, X * X])


HISTORY = []


def keeps_history(x):
    HISTORY.append(x.sum())


def calls_the_host(x):
    ts.host_call(print, x)


@pytest.mark.parametrize(
    ("fn", "spec", "cause"),
    [
        (keeps_history, [X], "changes `HISTORY`"),
        (calls_the_host, [X], r"host call of `print`(.|\n)*ts.host_call\(print, x\)"),
        (lambda x: lambda: x, [X], "holds a function"),
        (lambda x, f: f(x), [X, np.sin], "argument `f`"),
        (lambda x: x + 1, [X.astype(np.longdouble)], "float128"),
    ],
)
def test_what_cannot_be_saved_is_refused(fn, spec, cause, path):
    if "128" in cause and np.dtype(np.longdouble).itemsize == 8:
        pytest.skip("here a long double is a double")
    with pytest.raises(ts.UnsupportedError, match=cause):
        ts.save(fn, path, spec)
    assert not list(path.parent.iterdir())


def test_mistakes_in_calling_save(path):
    with pytest.raises(ValueError, match="call it once, or pass input_spec"):
        ts.save(ts.to_static(halvings), path)
    with pytest.raises(ValueError, match="does not fit.*TypeError.*positional"):
        ts.save(halvings, path, [X, X])
    with pytest.raises(ValueError, match="does not fit.*broadcast.*test_functions.py"):
        ts.save(lambda x: x * TABLE, path, [X[:3]])
    with pytest.raises(TypeError, match="is a list"):
        ts.save(halvings, path, ANY_VECTOR[0])
    with pytest.raises(TypeError, match="can be saved"):
        ts.save({"w": X}, path)


def test_and_is_no_test_for_tensors(tmp_path):
    def counts(x):
        return 1 if x[0] and x[1] else 0

    ts.save(counts, tmp_path / "f.tsp", [ts.InputSpec([2], "int64")])
    loaded = ts.load(tmp_path / "f.tsp", backend="numpy")
    assert len(loaded.programs) == 1
    assert (loaded(np.array([1, 2])), loaded(ts.to_tensor(np.array([1, 0])))) == (1, 0)


def test_a_long_recursion_is_not_tried_inline_for_every_variant(tmp_path, monkeypatch):
    def halved(x):
        return halved(x / 2) if x.max() > 1 else x

    restarts, restart = [], recursion._Inlined._restart
    monkeypatch.setattr(recursion._Inlined, "_restart", lambda *args: restarts.append(args) or restart(*args))
    ts.save(halved, tmp_path / "halved.tsp", [ts.InputSpec([2, 2], "float64")])
    assert len(restarts) == 1
    assert (ts.load(tmp_path / "halved.tsp", backend="numpy")(np.full((2, 2), 6.0).T) == 0.75).all()
