"""Whatever a function reads from outside may change between calls."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import math
import os
import pickle
import sys
import time
import types
import uuid

import numpy as np
import pytest

import tostatic as ts
from differential import (
    X,
    assert_refused_at_step,
    assert_same_steps,
    outcome,
    refused_scenario,
    scenario,
)


class Model:
    gain = 2.0

    def apply(self, x):
        return x * self.gain


@dataclasses.dataclass
class Config:
    rate: float = 1.0


class Mode(enum.Enum):
    A = 1
    B = 2


SEQUELS = {
    "signed_zero": (lambda x, v: np.copysign(x, v), [0.0, -0.0, 0.0]),
    "equal_numbers_of_other_types": (lambda x, v: x.astype(np.int8) * v, [1, 1.0, True, np.float32(1), 1 + 0j, 1]),
    "nan": (lambda x, v: x + v, [math.nan, 1.0, math.nan, math.inf]),
    "huge_int": (lambda x, v: x * v, [1, 2, 2**70, 3]),
    "tuple": (lambda x, v: np.copysign(x, v[0]) * len(v), [(0.0,), (-0.0,), (1, 2)]),
    "long_list": (lambda x, v: np.copysign(x, v[-1]), [[0.0] * 50, [0.0] * 49 + [-0.0], [1] * 50]),
    "none": (lambda x, v: x if v is None else x * v, [None, 2.0, X, None]),
    "string": (lambda x, v: getattr(np, v)(x), ["sin", "cos"]),
    "dtype": (lambda x, v: x.astype(v), [np.float32, np.dtype("i4"), "f2", float]),
    "slice": (lambda x, v: x[v], [slice(1), slice(2), slice(1, None, 2), ..., 1, 2, -1]),
    "range": (lambda x, v: x * v.start + v.step, [range(0), range(3, 3), range(1, 2), range(1, 2, 5)]),
    "enum": (lambda x, v: x * v.value, [Mode.A, Mode.B]),
    "function": (lambda x, v: v(x), [np.sin, abs, lambda a: a + 1, lambda a: a + 2, Model().apply]),
    "closures_of_one_code": (lambda x, v: v(x), list(map(lambda k: lambda a: a * k, [1, 2, 3]))),
    "partial": (lambda x, v: v(x), [functools.partial(np.multiply, k) for k in (1, 2, 3)]),
    "dict_order": (lambda x, v: [x * k for k in v.values()], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    "dict_keys_of_other_types": (lambda x, v: [x.astype(int) * k for k in v], [{1: 0}, {1.0: 0}]),
    "set": (lambda x, v: x * (1 in v), [{1}, {2}, frozenset([1]), frozenset([2])]),
    "axis": (lambda x, v: np.outer(x, x[:2]).sum(axis=v), [0, 1, -1, None, 0]),
    "dataclass": (lambda x, v: x * v.rate, [Config(1.0), Config(2.0), types.SimpleNamespace(rate=3.0)]),
    "equal_dataclass": (lambda x, v: x * (v == Config(1.0)), [Config(1.0), Config(2.0)]),
    "zero_dimensional": (lambda x, v: v * 2, [np.array(1.0), np.float64(2), 3.0, np.array(4.0)]),
    "bytearray": (lambda x, v: x * v[0], [bytearray(b"a"), bytearray(b"b")]),
    "poly1d": (lambda x, v: v(x), [np.poly1d([1, 2]), np.poly1d([3, 4])]),
    "polynomial_on_a_constant": (lambda x, v: x * v(2.0), [np.polynomial.Polynomial([k, 2]) for k in (1, 3)]),
    "masked_array": (lambda x, v: v.sum(), [X, np.ma.array(X, mask=X > 0)]),
    "mapping_proxy": (lambda x, v: x * v["a"], [types.MappingProxyType({"a": k}) for k in (1, 2)]),
    "dict_view": (lambda x, v: x * sum(v), [{"a": k}.values() for k in (1, 2)]),
    "big_endian": (lambda x, v: v + 1, [X, X.astype(">f8")]),
}
REFUSED_STEP = dict.fromkeys(["bytearray", "poly1d", "polynomial_on_a_constant", "mapping_proxy", "dict_view"], 0)
REFUSED_STEP |= {"masked_array": 1, "big_endian": 1}


@pytest.mark.parametrize("name", SEQUELS)
def test_argument_changes(name, jit):
    fn, values = SEQUELS[name]

    def steps(jit):
        static = jit(fn)
        return (static(X, value) for value in values)

    if name in REFUSED_STEP:
        assert_refused_at_step(steps, jit, ts.UnsupportedError, REFUSED_STEP[name])
    else:
        assert_same_steps(steps, jit)


@scenario
def test_global_helper_and_builtin_are_rebound(jit):
    with pytest.MonkeyPatch.context() as patch:
        f = jit(lambda x: abs(helper(x)))  # noqa: F821
        yield outcome(f, X)
        for name, value in [("helper", np.sin), ("helper", lambda v: v * 2), ("abs", np.negative)]:
            patch.setitem(globals(), name, value)
            yield f(X)


@scenario
def test_attribute_of_a_module(jit):
    settings = types.ModuleType("settings")
    f = jit(lambda x: x * settings.scale)
    for settings.scale in (1, 2.5, X):
        yield f(X)


@scenario
def test_classes_are_patched(jit):
    class Child(Model):
        pass

    model = Child()
    f = jit(lambda x: model.apply(x))
    yield f(X)
    Child.gain = 3.0
    yield f(X)
    model.gain = 4.0
    yield f(X)
    del model.gain
    yield f(X)
    Child.apply = lambda self, x: -x
    yield f(X)
    model.apply = np.exp
    yield f(X)


@scenario
def test_code_and_defaults_of_a_helper_are_replaced(jit):
    def helper(x, k=2, *, shift=0):
        return x * k + shift

    f = jit(lambda x: helper(x))
    yield f(X)
    helper.__defaults__ = (3,)
    yield f(X)
    helper.__kwdefaults__["shift"] = 1
    yield f(X)
    helper.__code__ = (lambda x, k, *, shift: x - k).__code__
    yield f(X)


@scenario
def test_attribute_of_a_function(jit):
    def helper():
        pass

    f = jit(lambda x: x * getattr(helper, "scale", 1))
    yield f(X)
    for helper.scale in (2, 3):
        yield f(X)


@scenario
def test_nested_containers_change_in_place(jit):
    state = {"layers": [{"w": np.ones(4)}], "names": set(), "queue": collections.deque([1])}

    @jit
    def f(x):
        for layer in state["layers"]:
            x = x * layer["w"] + layer.get("b", 0)
        return x * state["queue"][0], "a" in state["names"]

    yield f(X)
    state["layers"][0]["w"][1] = 5
    yield f(X)
    state["layers"][0]["b"] = 1
    yield f(X)
    state["layers"].append({"w": X})
    yield f(X)
    state["names"].add("a")
    state["queue"].appendleft(3)
    yield f(X)


@scenario
def test_captured_array_decides_a_branch_a_size_and_a_count(jit):
    control = np.array([1, 2])

    @jit
    def f(x):
        for _ in range(control[1]):
            x = x * 2 if control[0] else x + 1
        return x[: control[1]], np.linalg.norm(control)

    yield f(X)
    control[:] = 0, 3
    yield f(X)


@scenario
def test_captured_array_is_reshaped_in_place(jit):
    table = np.arange(4.0)
    f = jit(lambda x: x[0] * table)
    yield f(X)
    table.resize((2, 2), refcheck=False)
    yield f(X)


@scenario
def test_computed_attributes(jit):
    class Lazy:
        def __init__(self):
            self.values = {"a": 1.0}

        def __getattr__(self, name):
            return self.values[name]

        @functools.cached_property
        def twice(self):
            return self.a * 2

    lazy = Lazy()
    f = jit(lambda x: x * lazy.a + lazy.twice)
    yield f(X)
    lazy.values["a"] = 5.0
    yield f(X)
    del lazy.twice
    yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_getattribute(jit):
    class Doubling:
        scale = 1.0

        def __getattribute__(self, name):
            return object.__getattribute__(self, name) * 2 if name == "scale" else object.__getattribute__(self, name)

    yield jit(lambda x, d: x * d.scale)(X, Doubling())


@scenario
def test_dict_whose_keys_are_attributes(jit):
    class Options(dict):
        __getattr__ = dict.__getitem__

    options = Options(rate=1.0)
    f = jit(lambda x: x * options.rate)
    for options["rate"] in (1.0, 2.0):
        yield f(X)


@pytest.mark.parametrize("read", [lambda o: o["rate"], lambda o: o.get("rate"), lambda o: sum(o.values()), len])
@pytest.mark.parametrize("cls", [type("Options", (dict,), {}), collections.UserDict, collections.ChainMap])
def test_other_mappings(cls, read, jit):
    def steps(jit):
        options = cls({"rate": 1.0})
        f = jit(lambda x: x * read(options))
        yield f(X)
        options.update(rate=2.0, more=1.0)
        yield f(X)

    if not issubclass(cls, dict):
        assert_refused_at_step(steps, jit, ts.UnsupportedError)
    else:
        assert_same_steps(steps, jit)


@pytest.mark.parametrize("read", [lambda o: o[0], sum, np.array, lambda o: [*o][0]])
def test_subclass_of_list(read, jit):
    def steps(jit):
        items = type("Items", (list,), {})([1.0])
        f = jit(lambda x: x * read(items))
        for items[0] in (1.0, 2.0):
            yield f(X)

    assert_same_steps(steps, jit)


@refused_scenario(ts.UnsupportedError)
def test_object_that_turns_into_an_array(jit):
    class Wrapped:
        data = np.ones(4)

        def __array__(self, dtype=None, copy=None):
            return self.data

    wrapped = Wrapped()
    f = jit(lambda x: np.add(x, wrapped))
    for wrapped.data in (X, -X):
        yield f(X)


@scenario
def test_objects_inside_a_list_that_a_library_reads(jit):
    import operator

    configs = [Config(1.0), Config(2.0)]
    f = jit(lambda x: x * max(map(operator.attrgetter("rate"), configs)) + len("{0[0].rate}".format(configs)))  # noqa: UP030, UP032
    for configs[0].rate in (1.0, 50.0):
        yield f(X)


@scenario
def test_attribute_in_a_format_string(jit):
    config = Config()
    f = jit(lambda: "{c.rate}".format(c=config))  # noqa: UP032
    for config.rate in (1.0, 50.0):
        yield f()


@refused_scenario(ts.UnsupportedError)
def test_environment_variable(jit):
    f = jit(lambda x: x * float(os.environ.get("TOSTATIC_TEST_SCALE", "1")))
    with pytest.MonkeyPatch.context() as patch:
        for scale in "23":
            patch.setenv("TOSTATIC_TEST_SCALE", scale)
            yield f(X)


@refused_scenario(ts.UnsupportedError)
def test_iterator_from_outside(jit):
    batches = iter([1.0, 2.0, 3.0])
    f = jit(lambda x: x * next(batches))
    yield f(X), f(X)


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time_ns(),
        lambda: time.perf_counter(),
        lambda: datetime.datetime.now().timestamp(),
        lambda: np.datetime64("now", "ns").astype(float) + time.monotonic_ns(),
        lambda: os.urandom(8),
        lambda: uuid.uuid4().int % 2**40,
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: sys.getallocatedblocks() + time.time_ns(),
    ],
)
def test_clocks_and_entropy_are_refused(read, jit):
    with pytest.raises(ts.UnsupportedError, match="host_call"):
        jit(read)()


def test_an_unseeded_generator_is_fresh_on_each_call(jit):
    static = jit(lambda: np.random.default_rng().random())
    assert static() != static()


class Tempered(ts.nn.Layer):
    temperature = 1.0

    def forward(self, x):
        return x / self.temperature


@scenario
def test_a_copy_of_a_converted_layer_runs_itself(jit):
    model = jit(Tempered())
    yield model(X)
    for clone in (copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), jit(lambda m: copy.copy(m))):
        other = clone(model)
        other.temperature = 2.0
        yield other(X), other.forward(X), model(X)


@scenario
def test_a_converted_layer_follows_its_class(jit):
    class Model(Tempered):
        pass

    model = jit(Model())
    outer = jit(lambda x: model(x) + 1)
    yield model(X), outer(X)
    for forward in (lambda self, x: x * 2, staticmethod(lambda x: x * 3), jit(lambda self, x: x * 4)):
        Model.forward = forward
        yield model(X), outer(X)
    del Model.forward
    yield model(X), outer(X)
