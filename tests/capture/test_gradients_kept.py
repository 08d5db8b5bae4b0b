"""A gradient is the derivative of what NumPy computes, or a GradientError. The oracle is finite differences."""

import collections.abc
import copy
import dataclasses
import fractions
import functools
import math
import numbers
import pickle
import random
import statistics
import time

import numpy as np
import pytest
import scipy.integrate

import tostatic as ts
from differential import leaf, scenario

X = np.array([0.3, 0.7, 1.2])
WEIGHTS = np.array([1.0, -2.0, 5.0])
VECTOR = ts.InputSpec([3], "float64")
LAYER = ts.nn.LayerNorm(3)


def each(**cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases.keys())


def assert_derivative(fn, differentiated, x=X):
    value, gradient = differentiated(x)
    slopes = [(fn(x + step) - fn(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(value, fn(x.copy()), rtol=1e-12)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)


def inside(fn):
    return ts.to_static(ts.value_and_grad(fn), backend="numpy")


def outside(fn):
    return ts.value_and_grad(ts.to_static(fn, backend="numpy"))


def on_a_constant(fn):
    return ts.to_static(lambda _: ts.value_and_grad(fn)(np.array([0.3, 0.7, 1.2])), backend="numpy")


EVERY_WAY = pytest.mark.parametrize("way", [ts.value_and_grad, inside, outside])


@functools.singledispatch
def dispatched(x):
    return "other"


dispatched.register(np.ndarray, lambda x: "array")
dispatched.register(float, lambda x: "float")


def matched(x):
    match x:
        case np.ndarray():
            return "array"
        case float():
            return "float"
    return "other"


def type_tests(x):
    classes = np.ndarray, np.generic, np.float64, float, int, numbers.Real, collections.abc.Iterable
    names = "shape", "dtype", "__len__", "__iter__", "item", "numpy", "detach", "grad", "stop_gradient"
    found = [isinstance(x, cls) for cls in classes], [hasattr(x, name) for name in names]
    return *found, np.isscalar(x), np.iterable(x), x.__class__.__name__, matched(x), dispatched(x)


@EVERY_WAY
@pytest.mark.parametrize("x", [X, X.astype(np.float32), np.array(2.0), np.float64(2), 2.0], ids=repr)
def test_type_tests_answer_as_in_numpy(way, x):
    def fn(x):
        total = np.sum(x)
        return total, [type_tests(v) for v in (x, x * 2, total, total.item(), np.zeros_like(x), x > 0)]

    transform = {ts.value_and_grad: lambda f: ts.value_and_grad(f, has_aux=True)}
    transform[inside] = lambda f: ts.to_static(ts.value_and_grad(f, has_aux=True), backend="numpy")
    transform[outside] = lambda f: ts.value_and_grad(ts.to_static(f, backend="numpy"), has_aux=True)
    assert transform[way](fn)(x)[0][1] == fn(x)[1]


def unpacked(x):
    a, b, c = x.tolist()
    return a * b**2 / c


def under_no_grad(x):
    with ts.no_grad():
        quiet = x * 2
    return (x * quiet).sum()


def nested(x):
    value, slope = ts.value_and_grad(lambda y: (x * y**3).sum().item())(x[0].item())
    return value + slope.item()


@EVERY_WAY
@each(
    item=lambda x: (x @ x).item() ** 2 + x.item(1) + np.outer(x, x).item(1, 2),
    tolist=unpacked,
    rows_to_lists=lambda x: sum(np.outer(x, x).tolist()[1]),
    python_operators=lambda x: (1 / (a := x[0].item()) - -a) * abs(a) + 2**a + a % 0.2 + divmod(a, 0.2)[1],
    copies=lambda x: copy.copy(x) @ copy.deepcopy({"x": x})["x"],
    to_tensor=lambda x: (ts.to_tensor(x) ** 2).sum(),
    nested=nested,
)
def test_numpy_values_keep_their_gradient(way, fn):
    assert_derivative(lambda x: np.float64(fn(x)), way(fn))


@EVERY_WAY
def test_a_python_float_takes_the_dtype_of_an_array(way):
    halves = np.full(2, 0.5, np.float32)
    value, slope = way(lambda x: (x * halves + halves * x**2).sum())(3.0)
    assert (value.dtype, value, slope.dtype, slope) == (np.float32, 12, np.float64, 7)


def written(x):
    plain = np.zeros(2)
    plain[0] = x[1]
    return plain.sum()


@each(
    written=written,
    asarray=lambda x: np.asarray(x).sum(),
    array_of_items=lambda x: np.array(x.tolist()).sum(),
    math=lambda x: math.exp(x[0].item()),
    float=lambda x: float(x[0]),
    mean=lambda x: statistics.fmean(x),
    not_converted=ts.not_to_static(lambda x: math.exp(x[0])),
)
def test_what_eager_mode_refuses_is_kept_when_converted(fn):
    with pytest.raises(ts.GradientError):
        ts.value_and_grad(fn)(X)
    for way in (inside, outside, on_a_constant):
        assert_derivative(fn, way(fn))


@pytest.mark.parametrize("way", [ts.value_and_grad, inside, outside, on_a_constant])
@each(
    text=lambda x: float(str(x[0])),
    formatted=lambda x: float(f"{x[0]:.17g}"),
    pickled=lambda x: pickle.loads(pickle.dumps(x)).sum(),
    ratio=lambda x: float(fractions.Fraction(*x[0].as_integer_ratio())),
    state=lambda x: LAYER.set_state_dict({"weight": x, "bias": x}) or LAYER(WEIGHTS).sum(),
    new_leaf=lambda x: ts.to_tensor(x, stop_gradient=False).sum(),
)
def test_a_way_round_the_gradient_is_refused(way, fn):
    with pytest.raises(ts.ConversionError):
        way(fn)(X)


def test_a_cache_does_not_answer_for_a_value_that_is_being_differentiated():
    square = functools.cache(lambda x: x * x)
    square(np.float64(2))
    with pytest.raises(ts.GradientError):
        ts.value_and_grad(square)(np.float64(2))


def test_values_that_outlive_a_transform_are_plain():
    losses = []

    def fn(x):
        losses.append((x @ x).item())
        return x.sum() * losses[0]

    ts.value_and_grad(fn)(X)
    np.testing.assert_allclose(ts.value_and_grad(fn)(2 * X)[1], X @ X)
    assert type(losses[0] * 2) is float
    np.testing.assert_allclose(pickle.loads(pickle.dumps(np.array(losses))), [X @ X, 4 * X @ X])


@EVERY_WAY
@each(
    array=lambda x: x @ ts.stop_gradient(x) * 2,
    container=lambda x: x @ ts.stop_gradient({"a": [x * 2, None, 1]})["a"][0],
    number=lambda x: sum(v * ts.stop_gradient(2 * v.item()) for v in x),
    as_an_ndarray=lambda x: x @ np.asarray(ts.stop_gradient(2 * x)),
    tensor=lambda x: x @ ts.to_tensor(2 * x).numpy(),
    no_grad=under_no_grad,
    host_call=lambda x: x @ ts.host_call(lambda v: 2 * v, ts.stop_gradient(x), returns=VECTOR),
)
def test_a_gradient_can_be_stopped_on_purpose(way, fn):
    np.testing.assert_allclose(way(fn)(X)[1], 2 * X)


@scenario
def test_stop_gradient_copies_and_keeps_types(jit):
    @jit
    def f(t, x):
        stopped = ts.stop_gradient((t, x, x[0], 2.5, [t.sum()]))
        stopped[0][0] = stopped[1][0] = 9
        return stopped, t, x

    yield f(leaf(), X.copy())


def test_stop_gradient_does_not_pass_over_what_it_cannot_look_into():
    holder = dataclasses.make_dataclass("Holder", ["x"])
    with pytest.raises(TypeError, match="not a Holder"):
        ts.stop_gradient(holder(leaf()))


@EVERY_WAY
def test_detach_of_a_numpy_value_points_to_stop_gradient(way):
    with pytest.raises(AttributeError, match="ts.stop_gradient"):
        way(lambda x: x.detach().sum())(X)


def shuffled(rng, x, **options):
    rng.shuffle(x, **options)
    return x


def drawing(make, draw):
    """The draw, weighted element by element, and the next number of the stream."""

    def fn(x):
        rng = make(1)
        drawn = np.ravel(draw(rng, x))
        return drawn @ np.arange(1.0, len(drawn) + 1) + rng.random()

    return fn


def table(x):
    return np.outer(x, WEIGHTS) + x**2


NUMPY_DRAWS = dict(  # noqa: C408
    normal=lambda rng, x: rng.normal(x, x[0], (2, 3)),
    normal_of_a_list=lambda rng, x: rng.normal([x[0], 1.0]),
    laplace=lambda rng, x: rng.laplace(scale=x),
    logistic=lambda rng, x: rng.logistic(x[0], x[1]),
    gumbel=lambda rng, x: rng.gumbel(x[0], size=2),
    lognormal=lambda rng, x: rng.lognormal(x, x[1]),
    uniform=lambda rng, x: rng.uniform(x[0], x + 1),
    triangular=lambda rng, x: rng.triangular(x[0], x[1], x[2], 6),
    exponential=lambda rng, x: rng.exponential(x),
    rayleigh=lambda rng, x: rng.rayleigh(x),
    gamma=lambda rng, x: rng.gamma(2.0, x),
    mean=lambda rng, x: rng.multivariate_normal(x, np.eye(3), size=2),
    covariance=lambda rng, x: rng.multivariate_normal(x, np.diag(x) + 0.1),
    permutation=lambda rng, x: rng.permutation(table(x)),
    shuffle=lambda rng, x: shuffled(rng, table(x)),
    shuffle_of_a_list=lambda rng, x: shuffled(rng, [x[0], x[1] * 2, x[2]]),
    choice=lambda rng, x: rng.choice(x, (2, 2)),
    one_choice=lambda rng, x: rng.choice(x, p=x / x.sum()),
    without_replacement=lambda rng, x: rng.choice(x, 2, replace=False),
    count=lambda rng, x: rng.poisson(x) * x,
)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@each(**NUMPY_DRAWS)
def test_numpy_draws_that_shift_scale_or_reorder(make, fn):
    assert_derivative(drawing(make, fn), inside(drawing(make, fn)))


@each(
    cholesky=lambda rng, x: rng.multivariate_normal(x, np.diag(x) + 0.1, (2, 1), method="cholesky"),
    eigh=lambda rng, x: rng.multivariate_normal(x, np.diag(x) + 0.1, method="eigh"),
    permutation=lambda rng, x: rng.permutation(table(x), axis=1),
    shuffle=lambda rng, x: shuffled(rng, table(x), axis=1),
    permuted=lambda rng, x: rng.permuted(table(x)),
    permuted_transpose=lambda rng, x: rng.permuted(table(x).T),
    permuted_rows=lambda rng, x: rng.permuted(y := table(x), axis=1, out=y),
    choice=lambda rng, x: rng.choice(table(x), 2, False, None, 1, False),
)
def test_options_that_only_a_generator_has(fn, jit):
    fn = drawing(np.random.default_rng, fn)
    assert_derivative(fn, jit(ts.value_and_grad(fn)))


@each(
    gauss=lambda rng, x: [rng.gauss(x[0], x[1]), rng.gauss(x[2])],
    normalvariate=lambda rng, x: rng.normalvariate(x[0], x[1]),
    lognormvariate=lambda rng, x: rng.lognormvariate(x[0], x[1]),
    uniform=lambda rng, x: rng.uniform(x[0], x[1]),
    triangular=lambda rng, x: [rng.triangular(x[0], x[2], x[1]) for _ in range(3)],
    expovariate=lambda rng, x: rng.expovariate(x[0]),
    gammavariate=lambda rng, x: rng.gammavariate(2.0, x[0]),
    weibullvariate=lambda rng, x: rng.weibullvariate(x[0], x[1]),
    choice=lambda rng, x: rng.choice(x.tolist()),
    choices=lambda rng, x: rng.choices(x, k=4) + rng.choices(x, x, k=4),
    sample=lambda rng, x: rng.sample(list(x), 2) + rng.sample(list(x), 3, counts=[2, 1, 2]),
    shuffle=lambda rng, x: shuffled(rng, x * x),
    shuffle_of_a_list=lambda rng, x: shuffled(rng, list(x)),
)
def test_python_draws_that_shift_scale_or_reorder(fn):
    assert_derivative(drawing(random.Random, fn), inside(drawing(random.Random, fn)))


@scenario
def test_random_choice_gives_the_item_itself(jit):
    f = jit(lambda: (random.choice([1, 2.5, True]), random.choice("abc"), random.choice(range(5, 10**9, 5))))
    random.seed(0)
    yield [f() for _ in range(8)]


@scenario
def test_draws_from_a_range_of_run_time_length(jit):
    f = jit(
        lambda x: (random.choice(range(len(x))), np.random.choice(range(len(x))), shuffled(random, [*range(len(x))]))
    )
    random.seed(0)
    np.random.seed(0)
    yield [f(np.ones(n)) for n in (3, 5, 8, 1)]


@EVERY_WAY
@each(
    beta=lambda x: np.random.default_rng(0).beta(x, 2.0).sum(),
    gamma=lambda x: np.random.default_rng(0).gamma(x, 2.0).sum(),
    dirichlet=lambda x: np.random.dirichlet(x)[0],
    python=lambda x: random.vonmisesvariate(x[0], x[1]),
    host_call=lambda x: x @ ts.host_call(lambda v: 2 * v, x, returns=VECTOR),
    host_call_on_a_container=lambda x: ts.host_call(lambda v: 2 * v["x"], {"x": x}, returns=VECTOR).sum(),
    host_call_on_a_closure=lambda x: ts.host_call(lambda: 2 * x, returns=VECTOR).sum(),
)
def test_other_draws_and_host_calls_refuse_a_gradient(way, fn):
    with pytest.raises(ts.GradientError):
        way(fn)(X)


@EVERY_WAY
def test_a_host_call_that_no_gradient_reaches_is_no_obstacle(way):
    def fn(x):
        is_array = ts.host_call(lambda v: type(v) is np.ndarray, x, returns=ts.InputSpec([], "bool"))
        return (x * x).sum() * is_array * (ts.host_call(np.sort, x, returns=VECTOR)[0] > 0)

    assert_derivative(fn, way(fn))


def test_eager_shuffle_does_not_lose_a_row():
    with pytest.raises(ts.GradientError), pytest.warns(UserWarning, match="shuffling"):
        ts.value_and_grad(lambda x: shuffled(np.random.default_rng(3), table(x)).sum())(X)


@pytest.mark.parametrize("convert", [lambda fn: fn, ts.to_static], ids=["eager", "converted"])
def test_a_host_call_refuses_the_gradient_of_a_tensor(convert):
    t = leaf(X)
    for fn in (
        lambda x: x @ ts.host_call(lambda v: 2 * v.numpy(), x, returns=VECTOR),
        lambda x: x @ ts.host_call(lambda: 2 * t, returns=VECTOR),
    ):
        with pytest.raises(ts.GradientError, match="on the host"):
            convert(fn)(leaf(X)).backward()


@each(
    item=lambda x: (x @ x).item() + x.sum(),
    type_test=lambda x: x.sum() if isinstance(x, np.ndarray) else x[0],
    draws=drawing(np.random.default_rng, lambda rng, x: rng.permutation(rng.normal(x, x))),
)
def test_a_saved_function_keeps_its_gradient(fn, tmp_path):
    ts.save(ts.to_static(fn, input_spec=[VECTOR]), tmp_path / "f.tsp")
    loaded = ts.load(tmp_path / "f.tsp")
    for way in (ts.value_and_grad, inside):
        assert_derivative(fn, way(loaded))
    ts.save(ts.to_static(ts.value_and_grad(fn), input_spec=[VECTOR]), tmp_path / "g.tsp")
    assert_derivative(fn, ts.load(tmp_path / "g.tsp"))


@pytest.mark.parametrize("way", [inside, outside, lambda fn: lambda x: ts.to_static(fn)(leaf(x))])
@each(
    callback=lambda x: scipy.integrate.quad(lambda t: t * x[0], 0, 1)[0],
    constant_needed=lambda x: statistics.median_grouped(x),
    view=lambda x: x.view(np.int64).sum(),
)
def test_a_cure_does_not_recommend_a_host_call_where_a_gradient_is_wanted(way, fn):
    with pytest.raises(ts.ConversionError) as caught:
        way(fn)(X)
    assert "host_call" not in str(caught.value)


def test_a_host_call_is_still_the_cure_for_a_clock():
    with pytest.raises(ts.UnsupportedError, match="host_call"):
        inside(lambda x: x.sum() * time.time())(X)


@pytest.mark.parametrize(
    "arguments, error", [(lambda x: (x, np.ones(2)), TypeError), (lambda x: (x, x, [x, x]), ValueError)]
)
def test_grad_checks_its_arguments_as_eager_code_does(arguments, error, jit):
    def fn(x):
        return ts.grad(*arguments(x * 2))

    for version in (fn, jit(fn)):
        with pytest.raises(error, match="ts.grad"):
            version(ts.Parameter(np.ones(2)))
