"""Library objects, callables and caches from outside: each is followed as it changes, or refused."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import math
import operator
import statistics
import sys
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.signal
import scipy.special
import scipy.stats

import tostatic as ts
from differential import X, assert_same_steps, outcome, scenario

NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
KNOTS = np.arange(4.0)


class Shape(tuple):
    pass


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


def cycle(*values):
    return [*values, values[0]]


SEQUELS = {
    "scipy_functions": (lambda x, f: f(x), cycle(scipy.special.softmax, scipy.special.log_softmax)),
    "windows": (lambda x, f: x * f(len(x)), cycle(np.hanning, np.hamming, scipy.signal.windows.cosine)),
    "statistics": (lambda x, f: x * f([1, 2, 9]), cycle(statistics.mean, statistics.median)),
    "itemgetters": (lambda x, f: f(x), cycle(*map(operator.itemgetter, (0, 1, 2)), operator.itemgetter(0, 3))),
    "attrgetters": (lambda x, f: f(x), cycle(operator.attrgetter("size"), operator.attrgetter("T.ndim", "shape"))),
    "methodcallers": (lambda x, f: f(x), cycle(*(operator.methodcaller(n, axis=0) for n in ("sum", "max")))),
    "unbound_methods": (lambda x, f: f("aB"), cycle(str.upper, str.lower)),
    "method_wrappers": (lambda x, f: x * f(0), cycle([1.0].__getitem__, [2.0].__getitem__)),
    "distributions": (lambda x, d: x * d.pdf(0.5), cycle(scipy.stats.norm, scipy.stats.cauchy)),
    "their_methods": (lambda x, f: f(x), cycle(scipy.stats.norm.pdf, scipy.stats.norm.cdf, scipy.stats.cauchy.cdf)),
    "time_zones": (
        lambda x, t: x * t.hour,
        cycle(NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2)))),
    ),
    "decimals": (lambda x, d: str(d), cycle(decimal.Decimal("1.0"), decimal.Decimal("1.00"))),
    "frozensets": (lambda x, s: [x.astype(int) * k for k in s], cycle(frozenset([1]), frozenset([1.0]))),
    "unions": (lambda x, t: isinstance(1, t), cycle(int | str, float | str)),
    "tuple_subclasses": (lambda x, s: x * s[0], cycle(Shape([1]), Shape([2]))),
    "records": (lambda x, r: x * r["a"], cycle(*np.array([(1.0,), (2.0,)], [("a", "f8")]))),
    "int_enums": (lambda x, level: x * level + len(level.name), cycle(*Level)),
    "frozen_keys": (lambda x, k: x * {Key(1): 5, Key(2): 7}[k], cycle(Key(1), Key(2), Key(1))),
    "specs": (lambda x, s: ts.host_call(lambda: [1.0] * s.shape[0], returns=s), [ts.InputSpec([n]) for n in (1, 2)]),
}


@pytest.mark.parametrize("name", SEQUELS)
def test_one_after_another(name, jit):
    fn, values = SEQUELS[name]
    assert_same_steps(lambda jit: map(functools.partial(jit(fn), X), values), jit)


class Scaler:
    k = 2.0

    def __call__(self, v):
        return v * self.k

    def __float__(self):
        return self.k


REFUSED = {
    "method_of_a_spline": (lambda o: o.integrate(0, 3), scipy.interpolate.CubicSpline(KNOTS, KNOTS)),
    "method_of_a_polynomial": (lambda o: o.deriv()(1.0), np.poly1d([1.0, 2.0])),
    "operator_of_a_polynomial": (lambda o: (-o)(1.0), np.poly1d([1.0, 2.0])),
    "density": (lambda o: o.logpdf(0.0), scipy.stats.gaussian_kde([1.0, 2.0, 4.0])),
    "bound_method": (lambda o: o(0.0), scipy.stats.norm(0, 2).pdf),
    "python_ufunc": (lambda o: o(1.0), np.frompyfunc(abs, 1, 1)),
    "callable_as_a_number": (lambda o: math.sqrt(o), Scaler()),
    "inside_a_list": (lambda o: math.fsum([o]), Scaler()),
    "inside_a_partial": (lambda o: scipy.integrate.quad(functools.partial(o), 0, 1), Scaler()),
    "mapping": (lambda o: dict(o), collections.UserDict(a=1)),
    "clearing_a_cache": (lambda o: o.cache_clear(), functools.cache(abs)),
    "subclass_of_deque": (lambda o: o[0], type("Queue", (collections.deque,), {})([1])),
    "draw_of_an_inner_density": (lambda o: scipy.stats.gaussian_kde([1.0, 2.0]).resample(1), None),
    "draw_of_the_standard_library": (lambda o: statistics.NormalDist().samples(1), None),
    "decimal_context": (lambda o: decimal.setcontext(decimal.Context(3)), None),
    "switch": (lambda o: ts.enable_to_static(True), None),
    "returned_view_of_a_dict": (lambda o: {"a": X * 2}.values(), None),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_guarded_is_refused(name, jit):
    fn, value = REFUSED[name]
    with pytest.raises(ts.UnsupportedError) as caught:
        jit(fn)(value)
    assert caught.value.cure and caught.value.source.file == __file__


@scenario
def test_attributes_come_and_go(jit):
    class Base:
        pass

    class Config(Base):
        pass

    config = Config()
    f = jit(lambda x: (x * getattr(Config, "scale", 1), getattr(config, "shift", 0), bool(config), vars(Base).get("k")))
    yield f(X)
    for owner, name, value in [
        (Base, "scale", 2),
        (Config, "shift", 3),
        (Base, "__len__", lambda _: 0),
        (Base, "k", 4),
    ]:
        setattr(owner, name, value)
        yield f(X)


@scenario
def test_a_class_gets_other_bases_and_an_inherited_attribute_is_deleted(jit):
    first, second = (type("Base", (), {"gain": gain}) for gain in (2, 7))
    thing = type("Thing", (first,), {})()
    f = jit(lambda x: x * thing.gain)
    yield f(X)
    type(thing).__bases__ = (second,)
    yield f(X), outcome(jit(lambda: delattr(thing, "gain")))


def test_a_library_that_needs_real_numbers(jit):
    assert jit(lambda: statistics.mean([np.ones(2).sum(), 4.0]))() == 3
    for fn, error in [
        (lambda x: statistics.stdev([x[0], x[1]]), ts.RunTimeValueError),
        (lambda x: scipy.stats.pearsonr(x, -x), ts.UnsupportedError),
        (lambda x: np.float64(str(x[0])), ts.RunTimeValueError),
    ]:
        with pytest.raises(error):
            jit(fn)(X)


@scenario
def test_libraries_are_patched(jit):
    layer = ts.nn.ReLU()
    f = jit(lambda x: layer(np.sin(x) * math.pi + abs(x)))
    yield f(X)
    for target, new in [("numpy.sin", np.cos), ("math.pi", 3.0), ("tostatic.nn.ReLU.forward", lambda self, x: -x)]:
        with mock.patch(target, new):
            yield f(X)
    yield f(X)


@scenario
def test_a_module_computes_its_attributes(jit):
    settings, scale = types.ModuleType("settings"), [1.0]
    settings.__getattr__ = lambda name: scale[0]
    f = jit(lambda x: x * settings.scale)
    for scale[0] in (1.0, 2.0):
        yield f(X)


@scenario
def test_objects_among_keys_and_members_of_enums(jit):
    class Planet(enum.Enum):
        EARTH = 1

    first = Scaler()
    weights, Planet.EARTH.mass = {(first, 0): 2.0}, 1.0
    f = jit(lambda x: x * sum(key[0].k * weight for key, weight in weights.items()) + Planet(1).mass)
    for first.k, Planet.EARTH.mass in [(1.0, 1.0), (3.0, 1.0), (3.0, 5.0)]:
        yield f(X)


@scenario
def test_an_object_joins_a_list_that_is_searched(jit):
    a, b = Scaler(), Scaler()
    chosen = [b]
    f = jit(lambda: (a in chosen, chosen.count(a), chosen == [a]))
    for chosen[0] in (b, a):
        yield f()


@scenario
def test_state_that_is_keyed_by_id(jit):
    a, b = X.copy(), X.copy()
    rates = {id(a): 1.0, id(b): 2.0}
    f = jit(lambda x: x * rates[id(x)])
    yield f(a), f(b), f(a)


@scenario
def test_special_methods_that_python_runs_by_itself(jit):
    sign = [1]

    class Item:
        def __init__(self, rank):
            self.rank = rank

        def __lt__(self, other):
            return self.rank * direction < other.rank * direction

    by_sign = functools.cmp_to_key
    f = jit(lambda x: x * sorted([Item(2), Item(1)])[0].rank)
    g = jit(lambda x: x * sorted([2, 1], key=by_sign(compare))[0])

    def compare(a, b):
        return (a - b) * sign[0]

    for direction in (1, -1):
        sign[0] = direction
        yield f(X), g(X)


@scenario
def test_a_default_of_a_dataclass(jit):
    shared = Scaler()

    @dataclasses.dataclass
    class Holder:
        scaler: Scaler = shared

    f = jit(lambda x: Holder().scaler(x))
    for shared.k in (1.0, 3.0):
        yield f(X)


@scenario
def test_settings_of_the_process(jit):
    f = jit(lambda: (f"{np.array([1 / 3])}", str(decimal.Decimal(1) / 3)))
    yield f()
    with np.printoptions(precision=2), decimal.localcontext(prec=3):
        yield f()


@scenario
def test_results_are_made_anew(jit):
    f = jit(lambda x: (np.poly1d([1.0, 2.0]), bytearray(2), functools.partial(np.add, x * 2), np.array(["a"])))
    polynomial, buffer, add, letters = f(X)
    polynomial[0], buffer[0], letters[0] = 7, 1, "b"
    polynomial, buffer, other, letters = f(-X)
    yield polynomial.coeffs, list(buffer), add(1), other(1), str(letters)


def sets_a_coefficient(x):
    p = np.poly1d([1.0, 2.0])
    if x[0] > 0:
        p[0] = 5.0
    return p(1.0)


def sorts_strings(x):
    names = np.array(["b", "a"])
    if x[0] > 0:
        names.sort()
    return str(names[0])


def writes_through_an_attribute(x):
    p = np.poly1d([1.0, 2.0])
    p.coeffs[0] = 5.0
    return p(1.0)


def raises_warnings(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return np.log(x)


def records_warnings(x):
    with warnings.catch_warnings(record=True) as caught:
        np.log(x)
    return len(caught)


def redirects(x):
    with contextlib.redirect_stdout(None):
        print(x)


def redirects_by_hand(x):
    sys.stdout = None
    print(x)


@pytest.mark.parametrize(
    "fn",
    [sets_a_coefficient, sorts_strings, writes_through_an_attribute]
    + [raises_warnings, records_warnings, redirects, redirects_by_hand],
)
def test_changes_that_a_program_cannot_follow_are_refused(fn, jit):
    with pytest.raises(ts.AliasError if fn is writes_through_an_attribute else ts.UnsupportedError):
        jit(fn)(X)


@scenario
def test_contexts_that_are_followed(jit):
    class Door:
        closed = 0

        def close(self):
            self.closed += 1

    door = Door()

    @jit
    def f(x):
        with warnings.catch_warnings(), contextlib.closing(door), contextlib.nullcontext(2) as k:
            warnings.simplefilter("ignore")
            warnings.warn("hidden", stacklevel=1)
        warnings.warn("shown", stacklevel=1)
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.closing(door))
            return x * k

    with warnings.catch_warnings(record=True, action="always") as caught:
        yield f(X), f(X), door.closed, [str(each.message) for each in caught]


@scenario
def test_another_file_than_stderr(jit):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        f, other = jit(lambda file: print("text", file=file)), io.StringIO()
        yield f(errors), f(other), errors.getvalue(), other.getvalue()


@scenario
def test_callables_that_a_library_calls(jit):
    scaler = Scaler()
    f = jit(lambda x: x * next(itertools.starmap(scaler, [(2,)])) + [s.k for s in itertools.repeat(scaler, 1)][0])
    for scaler.k in (1.0, 4.0):
        yield f(X)


def test_methods_of_a_loaded_model_are_told_apart(jit, tmp_path):
    class Both(ts.nn.Linear):
        def negated(self, x):
            return -self(x)

    spec, model, x = [ts.InputSpec([4])], Both(4, 1), X.astype("float32")
    ts.save(model, tmp_path / "m.tsp", {"forward": spec, "negated": spec})
    loaded = ts.load(tmp_path / "m.tsp", backend="numpy")
    apply = jit(lambda method, x: method(x) + sum(p.sum() for p in loaded.parameters()))
    for method in (loaded.forward, loaded.negated):
        expected = method(x) + sum(p.sum() for p in loaded.parameters())
        np.testing.assert_allclose(apply(method, x).numpy(), expected.numpy(), 1e-5)


# Memoised functions


@scenario
def test_a_cached_draw_is_made_once_and_in_its_turn(jit):
    np.random.seed(0)
    mask = functools.cache(lambda shape: np.random.rand(*shape))
    first = jit(lambda x: (x * mask(x.shape)).sum())
    later = jit(lambda x: np.random.rand() + mask((9,)).sum() if x[0] > 0 else x[0])
    yield [first(np.ones(n)) for n in (2, 3, 3, 4, 3)]
    yield later(-X), np.random.rand(), later(X), later(X), mask.cache_info().misses


@scenario
def test_a_cached_buffer_keeps_its_writes(jit):
    total = functools.cache(np.zeros)

    @jit
    def add(x):
        buffer = total(x.shape)
        buffer += x
        return buffer

    for n in (2, 2, 3, 3, 2):
        yield add(np.ones(n)) is total((n,)), total((n,))


def test_a_cached_table_serves_every_size_with_one_program(jit):
    weights = functools.lru_cache(lambda n: np.arange(n) ** 2.0)
    weigh = jit(lambda x: x @ weights(len(x)))
    weights(5)[:] = 1
    assert [weigh(np.ones(n)) for n in range(2, 8)] == [weights(n).sum() for n in range(2, 8)]
    assert len(weigh.programs) == 2


@scenario
def test_a_cache_keeps_what_it_made_from_old_state(jit):
    class Grid:
        step = 1.0

        @functools.cache  # noqa: B019
        def points(self, n):
            return np.arange(n) * self.step

    grids = Grid(), Grid()
    scaled = functools.cache(lambda k: k * grids[0].step)
    f = jit(lambda grid, x: grid.points(4) + scaled(int(x[0] > 0)))
    for grids[0].step, grids[1].step in [(1.0, 2.0), (3.0, 4.0)]:
        yield [f(grid, x) for grid in grids for x in (X, -X)]
    scaled.cache_clear()
    yield f(grids[0], X)


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.cache
def square(k):
    return k * k


@scenario
def test_pure_memoised_functions(jit):
    @jit
    def f(x):
        @functools.cache
        def ways(n):
            return x[0] if n < 2 else ways(n - 1) + ways(n - 2)

        total = ways(25)
        for k in range(100):
            total += square(k)
        return total + fibonacci(40) if x[0] > 0 else total

    yield f(X), f(-X), outcome(jit(lambda x: square(x)), X)


def test_a_pure_memoised_function_is_saved(tmp_path):
    table = functools.cache(lambda n: np.arange(n) * 2.0)
    ts.save(lambda x: x @ table(len(x)), tmp_path / "m.tsp", [ts.InputSpec([None], "float64")])
    assert ts.load(tmp_path / "m.tsp")(np.ones(3)) == 6


def test_a_cached_file_is_read_only_where_eager_code_would(jit, tmp_path):
    np.save(tmp_path / "table.npy", X)
    table = functools.cache(lambda: np.load(tmp_path / "table.npy"))
    with pytest.raises(ts.UnsupportedError, match="memoised"):
        jit(lambda x: table() if x[0] > 5 else x)(X)
    assert table.cache_info().misses == 0
    np.testing.assert_array_equal(jit(lambda x: table() + x)(X), 2 * X)
