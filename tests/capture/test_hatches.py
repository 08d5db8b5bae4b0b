"""The ways out of conversion, and converted functions as Python objects."""

import copy
import inspect
import os
import pickle
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X, leaf, scenario

SCALAR = ts.InputSpec([], "float64")


@ts.to_static(backend="numpy")
def fold(x, scale: float = 2.0):
    """Folds."""
    return x * scale if x[0] > 0 else -x


def plain(x):
    return x if x[0] > 0 else -x


def unconvertible(x):
    print("once")
    x += 1
    return x if x[0] > 1 else "text"


class Model:
    def __init__(self):
        self.w = np.ones(4)
        self.bound = ts.to_static(self.plain, backend="numpy")

    def plain(self, x):
        return x * self.w

    @ts.to_static(backend="numpy")
    def method(self, x):
        return x * self.w

    @ts.to_static(backend="numpy")
    @staticmethod
    def static(x):
        return x + 1

    @classmethod
    @ts.to_static(backend="numpy")
    def named(cls, x):
        return x * len(cls.__name__)

    @property
    @ts.to_static(backend="numpy")
    def total(self):
        return self.w.sum()

    __call__ = method


def test_host_calls_run_in_order_on_the_paths_taken(backend):
    seen = []

    @ts.to_static(backend=backend)
    def f(x):
        for k, v in enumerate(x):
            if v > 0:
                ts.host_call(seen.append, (k, v))
        return ts.host_call(lambda: float(len(seen)), returns=SCALAR)

    assert [f(X), f(-X)] == [3, 4]
    assert seen == [(0, 0.5), (2, 2.0), (3, 0.25), (1, 1.5)]


def test_host_call_is_not_merged_or_lifted_out_of_a_loop(jit):
    ticks = iter(range(1000))
    f = jit(lambda: [ts.host_call(next, ticks, returns=SCALAR) for _ in range(50)])
    assert f() + f() == list(range(100))


def test_host_call_with_several_results_of_run_time_size(jit):
    specs = [ts.InputSpec([None], "float64"), ts.InputSpec([], "int64")]
    static = jit(lambda x: ts.host_call(lambda v: (v[v > 0], 7), x, returns=specs))
    for x in VECTORS:
        ts.testing.assert_static_matches_eager(static, x, gradients=False)


def test_host_call_reads_the_clock(jit):
    f = jit(lambda: ts.host_call(time.monotonic, returns=SCALAR))
    assert f() < f()


def test_host_call_may_call_converted_functions(backend):
    inner = ts.to_static(plain, backend=backend)
    outer = ts.to_static(lambda x: ts.host_call(inner, x * 2, returns=ts.InputSpec([4], "f8")), backend=backend)
    np.testing.assert_array_equal(outer(-X), X * 2)


@pytest.mark.parametrize(
    ("fn", "error"), [(lambda v: v, TypeError), (lambda v: "text", TypeError), (lambda v: {}[1], KeyError)]
)
def test_errors_of_a_host_call(fn, error, backend):
    with pytest.raises(error):
        ts.to_static(lambda x: ts.host_call(fn, x, returns=SCALAR), backend=backend)(X)


def test_write_by_a_host_call_is_not_lost_silently(jit):
    def f(x):
        items = [1.0]
        ts.host_call(lambda given: given.append(2.0), items)
        return x * len(items)

    with pytest.raises(ts.UnsupportedError, match="copy"):
        jit(f)(X)


def test_array_given_to_a_host_call_is_read_only_in_both_modes(jit):
    def f(x):
        ts.host_call(np.ndarray.sort, x)

    for fn in (f, jit(f)):
        with pytest.raises(ValueError, match="read-only"):
            fn(X.copy())


def test_not_to_static_is_traced_and_cannot_branch_on_data(jit):
    settings = {"k": 2.0}
    scaled = ts.not_to_static(lambda x: x * settings["k"])
    static = jit(lambda x: scaled(x) + 1)
    for settings["k"] in (2.0, 3.0):
        ts.testing.assert_static_matches_eager(static, X)
    with pytest.raises(ts.SourceError, match="not_to_static"):
        jit(ts.not_to_static(lambda x: x if x[0] > 0 else -x))(X)


def test_a_tensor_that_is_made_while_tracing_is_new_on_each_call(jit):
    unconverted = ts.not_to_static(lambda: ts.to_tensor([1.0, 2.0]))
    static = jit(lambda: (ts.Parameter([1.0, 2.0]), ts.Tensor([1.0, 2.0]), unconverted(), ts.nn.LayerNorm(2).weight))
    first, second = static(), static()
    with ts.no_grad():
        for tensor in first:
            tensor += 1
    assert [each.tolist() for each in second] == [[1, 2], [1, 2], [1, 2], [1, 1]]
    assert [type(each) for each in second] == [ts.Parameter, ts.Tensor, ts.Tensor, ts.Parameter]


@pytest.mark.parametrize("data", [lambda: [1.0, 2.0], lambda: np.arange(1.0, 3.0)])
def test_a_write_to_a_tensor_that_unconverted_code_made_is_refused(jit, data):
    make = ts.not_to_static(lambda: ts.Tensor(data()))

    def f(x, copies):
        t = make().copy() if copies else make()
        if x[0] > 5:
            t[0] = 7
        return t

    with pytest.raises(ts.UnsupportedError, match="ts.to_tensor"):
        jit(f)(X, False)
    assert [jit(f)(x, True).tolist() for x in (X, X + 9)] == [[1, 2], [7, 2]]


def test_unconverted_code_may_fill_in_a_tensor_that_it_makes(jit):
    @ts.not_to_static
    def make():
        t = ts.Tensor([1.0, 2.0])
        t[0] = 7
        return t

    def f(x):
        t = make()
        t += 1
        return t * make() if x[0] > 5 else t * 1

    assert [jit(f)(x).tolist() for x in (X, X + 9)] == [[8, 3], [56, 6]]


def test_the_tensor_class_is_to_tensor(jit):
    def f(x):
        total = ts.Tensor(np.ones_like(x))
        total += ts.Tensor(x)
        return total

    np.testing.assert_array_equal(jit(f)(X).numpy(), X + 1)


@pytest.mark.parametrize("make", [lambda: ts.nn.Linear(len(X), 2), lambda: ts.nn.LayerNorm(len(X))])
def test_a_layer_that_is_built_and_used_inside_is_refused(jit, make):
    with pytest.raises(ts.ConversionError, match="Parameter") as caught:
        jit(lambda x: make()(x))(X)
    assert "outside the converted function" in caught.value.cure


def test_enable_to_static(jit):
    static = jit(unconvertible)
    ts.enable_to_static(False)
    try:
        assert static(-X) == "text" and not static.programs
    finally:
        ts.enable_to_static(True)
    with pytest.raises(ts.JoinError):
        static(-X)


def test_environment_disables_conversion():
    script = "import tostatic as ts; f = ts.to_static(lambda x: x + 1); assert f(1) == 2 and not f.programs"
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "TOSTATIC_DISABLE": "1"})


def test_fallback_warns_once_and_does_everything_once(jit, capsys):
    static, x = jit(unconvertible, fallback="eager"), X.copy()
    with warnings.catch_warnings(record=True, action="always") as caught:
        static(x), static(x)
    assert [each.filename for each in caught] == [__file__]
    assert capsys.readouterr().out == "once\n" * 2 and x[0] == X[0] + 2


def test_fallback_covers_a_gradient_that_only_eager_mode_has(jit):
    def f(t):
        t.register_hook(lambda g: g * 2)
        return t.sum()

    t = leaf()
    with warnings.catch_warnings(action="ignore"):
        jit(f, fallback="eager")(t).backward()
    assert t.grad.numpy().tolist() == [2] * 4


@pytest.mark.parametrize(
    "arguments", [{"backend": "gpu"}, {"fallback": "ignore"}, {"input_spec": SCALAR}, {"fn": 3}, {"fn": Model}]
)
def test_bad_options(arguments):
    with pytest.raises((TypeError, ValueError)):
        ts.to_static(**{"fn": plain, **arguments})


def test_it_looks_like_the_function():
    assert (fold.__name__, fold.__doc__, fold.__module__) == ("fold", "Folds.", __name__)
    assert str(inspect.signature(fold)) == "(x, scale: float = 2.0)"
    assert str(inspect.signature(Model().method)) == "(x)" and Model().method.__name__ == "method"


@scenario
def test_library_functions_and_callable_objects(jit):
    yield jit(np.tanh)(X), jit(np.sum)(X), jit(Model())(X), jit(abs)(X), jit(jit(plain))(-X)


@scenario
def test_keywords_in_any_order(jit):
    f = jit(lambda self, args=1, kwargs=2, fn=3: self * args - kwargs + fn)
    yield f(X), f(self=X, kwargs=5, args=3), f(args=5, kwargs=3, self=X), f(X, fn=1)


def test_every_kind_of_method(jit):
    def use(x):
        model = Model.__new__(Model)
        model.w = x
        return model.method(x) + model.static(x) + Model.named(x) + model.total + model(x)

    for fn in (use, jit(use)):
        np.testing.assert_allclose(fn(X), 2 * X * X + X + 1 + X * 5 + X.sum())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies(clone, jit):
    model, wrapped = Model(), jit(plain)
    model.bound(X), model.method(X), wrapped(X)
    twin, method = clone((model, model.method))
    twin.w *= 3
    assert clone(fold) is fold and clone(wrapped)(-X)[0] == X[0]
    assert [fn(X)[0] for fn in (model.bound, twin.bound, method)] == [X[0], X[0] * 3, X[0] * 3]


def test_a_function_that_unconverted_code_defines_reads_globals(jit):
    @ts.not_to_static
    def slope(x):
        return ts.grad(lambda y: np.sum(y * y))(x)

    np.testing.assert_array_equal(jit(slope)(np.ones(2)), [2, 2])
