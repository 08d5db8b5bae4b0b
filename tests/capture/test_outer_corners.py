"""Less common ways in which a function reaches outer state, or hands objects back."""

import abc
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import random
import sys
import types
import typing
import weakref
from unittest import mock

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import scipy.stats

import tostatic as ts
from differential import X, outcome, scenario


class Thing:
    k = 1

    def method(self):
        return 1


# Memoised functions


@scenario
def test_a_cache_is_filled_only_when_eager_code_would(jit):
    k = [1]
    first, second = functools.cache(lambda: k[0]), functools.cache(lambda: k[0])

    @jit
    def checked(x):
        assert x[0] > 0
        return x * second()

    branching = jit(lambda x: x * first() if x[0] > 0 else x)
    for k[0], x in [(1, -X), (2, X), (3, X)]:
        yield branching(x), outcome(checked, x)


@scenario
def test_a_new_key_finds_an_equal_one(jit):
    @dataclasses.dataclass(frozen=True)
    class Key:
        n: int

    table = functools.cache(lambda key: np.zeros(key.n))
    table(Key(4))[:] = 3
    yield jit(lambda x: x * table(Key(4)))(X)


@pytest.mark.parametrize("size", [lambda x: 4, lambda x: int(x[0] > 0) * 4])
def test_a_cache_sees_the_writes_so_far(size, jit):
    class Grid:
        half = property(lambda self: self.step / 2)
        kernel = functools.cache(lambda self, n: np.ones(n) * self.half)

    def f(grid, x):
        grid.step = 0.1
        return x * grid.kernel(size(x))

    grid = Grid()
    grid.step = 1.0
    np.testing.assert_array_equal(jit(f)(grid, X), X * 0.05)
    assert Grid.kernel.cache_info().misses == 1


# Attributes


@scenario
def test_writes_through_the_dict_of_an_instance(jit):
    class Stored:
        def __get__(self, instance, owner=None):
            return instance.__dict__["v"]

        def __set__(self, instance, value):
            instance.__dict__["v"] = value

    thing = type("Holder", (Thing,), {"v": Stored()})()
    thing.v = 1

    @jit
    def f(x):
        held = vars(thing)
        thing.v += 1
        held.update(k=thing.k + 1)
        return x * held["v"] * thing.k, held.pop("absent", None), sorted(held)

    yield f(X), f(X), vars(thing)


@scenario
def test_questions_that_a_class_can_come_to_answer_otherwise(jit):
    kind, thing = type("Kind", (abc.ABC,), {}), type("Own", (Thing,), {})()
    f = jit(lambda: (isinstance(thing, kind), callable(thing)))
    yield f()
    kind.register(type(thing))
    yield f()
    type(thing).__call__ = Thing.method
    yield f()


@scenario
def test_a_proxy_a_failing_property_and_a_patched_distribution(jit):
    class Lazy:
        value = property(lambda self: self.found)

        def __getattr__(self, name):
            if name != "value":
                raise AttributeError(name)
            return 7

    lazy, thing = Lazy(), Thing()
    proxy = weakref.proxy(thing)
    f = jit(lambda x: x * lazy.value + proxy.k + scipy.stats.norm.ppf(0.9))
    yield f(X)
    lazy.found, thing.k = 2, 3
    yield f(X)
    with mock.patch.object(scipy.stats.norm, "ppf", lambda q: 7.0):
        yield f(X)


@scenario
def test_a_list_that_iterates_in_its_own_way(jit):
    class Backwards(list):
        def __iter__(self):
            return iter(self[::-1])

    items = Backwards([1.0, 2.0])
    yield jit(lambda x: [x * item for item in items])(X)


@scenario
def test_generator_contexts_on_a_stack(jit):
    state = {"k": 1}

    @contextlib.contextmanager
    def scaled(k):
        before, state["k"] = state["k"], k
        yield
        state["k"] = before

    @jit
    def f(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(scaled(3))
            x = x * state["k"]
        return x * state["k"]

    for state["k"] in (1, 2):
        yield f(X)


@scenario
def test_defaults_that_a_class_holds(jit):
    options, log = {"rate": 1.0}, []

    @dataclasses.dataclass
    class Config:
        own: dict = dataclasses.field(default_factory=options.copy)

    class Record(typing.NamedTuple):
        entries: list = log

    f = jit(lambda x: (x * Config().own["rate"], Record().entries.append(1)))
    for options["rate"] in (1.0, 3.0):
        yield f(X), log


@scenario
def test_hooks_that_python_calls_on_a_class(jit):
    state = {"k": 1}

    class Meta(type):
        def __instancecheck__(cls, instance):
            return state["k"] == 1

    class Hooked(metaclass=Meta):
        def __init__(self, n):
            self.n = n * state["k"]

        def __class_getitem__(cls, key):
            return state[key]

    class Mode(enum.Enum):
        A, B = 1, 2

        @classmethod
        def _missing_(cls, value):
            return cls(state["k"])

    f = jit(lambda: (isinstance(3, Hooked), Hooked["k"], Mode(7).value, next(itertools.starmap(Hooked, [(2,)])).n))
    for state["k"] in (1, 2):
        yield f()


@scenario
def test_a_log_record_names_the_users_line(jit):
    logger, handler = logging.Logger("lines"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(module)s %(funcName)s:%(lineno)d %(message)s"))
    logger.addHandler(handler)

    @jit
    def step(x):
        logger.info("first is %s", x[0])

    yield step(X), step(-X)


@scenario
def test_the_transforms_of_scipy_fft(jit):
    yield jit(lambda x: (scipy.fft.dct(x), x @ scipy.fft.idct(np.eye(4)), scipy.fft.fft([1.0, 2.0]).real))(X)


# Results


@scenario
def test_returned_samplers_use_the_streams_of_the_process(jit):
    f = jit(lambda: (np.random.normal, functools.partial(random.uniform, 0, 1), scipy.stats.norm(1, 2).rvs))
    f()
    np.random.seed(0), random.seed(0)
    yield [draw() for _ in range(2) for draw in f()]


@scenario
def test_returned_closures_share_their_variables(jit):
    outer = 0

    @jit
    def make(x):
        nonlocal outer
        outer, count = 5, 0

        def add():
            nonlocal count
            count += 1

        @functools.wraps(Thing.method)
        def read():
            return count, outer, x

        read.tag = x * 2
        return add, read

    add, read = make(X)
    outer = 7
    yield add(), read(), read.__name__, read.tag


@scenario
def test_a_returned_method_is_the_one_that_was_bound(jit):
    class Child(Thing):
        def method(self):
            return 2

        def __hidden(self):
            return 3

        def both(self):
            return super().method, self.__hidden

    yield [method() for method in jit(lambda child: child.both())(Child())]


class Doubling(list):
    def append(self, item):
        super().append(item * 2)


class Registering:
    def __init_subclass__(cls):
        Thing.k += 1


class Finalised:
    def __del__(self):
        pass


def returns_an_instance_of_its_own_class(x, given):
    class Local:
        def get(self):
            return x

    return Local()


def subclasses(x, given):
    class Local(given):
        pass


def writes_by_two_ways(x, given):
    given[0].k += 1
    return given[1]["k"]


NAMESPACE = types.SimpleNamespace(k=1)
REFUSED = {
    "override": (lambda x, items: items.append(x), Doubling()),
    "local_class": (returns_an_instance_of_its_own_class, None),
    "subclass_hook": (subclasses, Registering),
    "finaliser": (lambda x, cls: cls(), Finalised),
    "class_of_an_instance": (lambda x, thing: setattr(thing, "__class__", Finalised), Thing()),
    "namespace_as_a_dict": (writes_by_two_ways, (NAMESPACE, vars(NAMESPACE))),
    "own_state_in_a_copy": (lambda x, thing: copy.copy(thing), type("Kept", (), {"__getstate__": lambda self: {}})()),
    "sparse_product": (lambda x, _: scipy.sparse.eye(4, format="csr") @ x, None),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_program_would_miss_is_refused(name, jit):
    fn, given = REFUSED[name]
    with pytest.raises(ts.AliasError if name == "namespace_as_a_dict" else ts.UnsupportedError):
        jit(fn)(X, given)
