"""Objects that cross between the caller and a program: their sharing, their order, and how they are rebuilt."""

import collections
import copy
import decimal
import io
import itertools
import types

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, leaf, refused, refused_scenario, scenario


class Thing:
    pass


# Objects that become one


@scenario
def test_grad_adds_up_over_tensors_that_become_one(jit):
    f = jit(lambda a, b: ts.grad((a * b * b).sum(), [a]))
    unused = jit(lambda a, b: ts.grad((b * b).sum(), [a], allow_unused=True))
    w, v = leaf(), leaf()
    for other in v, w, v:
        yield f(w, other), unused(w, other)


@scenario
def test_a_deep_copy_keeps_the_sharing_of_each_call(jit):
    @jit
    def f(a, b):
        first, second = copy.deepcopy([a, b])
        first += 1
        return second

    yield f(X, X.copy())
    yield f(X, X)


@scenario
def test_a_bound_method_under_two_names_follows_its_array(jit):
    weights = X.copy()
    methods = [weights.dot] * 2
    f = jit(lambda x: methods[1](x))
    yield f(X)
    weights += 1
    yield f(X)


# Results


@scenario
def test_instances_that_are_keys_are_those_of_the_call(jit):
    @jit
    def f(given, x):
        made = Thing()
        made.value = x * 2
        return {given: 1, made: 2}, {(given, 0)}, made

    for given, x in (Thing(), X), (Thing(), X + 1):
        table, members, made = f(given, x)
        yield given in table, made in table, (given, 0) in members, list(table)[1].value


@scenario
def test_rebuilding_an_instance_runs_none_of_its_code(jit):
    class Doubled:
        def __new__(cls, x):
            print("new")
            return super().__new__(cls)

        def __init__(self, x):
            self.value = x

        @property
        def value(self):
            return self.__dict__["value"]

        @value.setter
        def value(self, x):
            self.__dict__["value"] = x * 2

    yield jit(lambda x: Doubled(x))(X).value


@scenario
def test_a_returned_container_keeps_its_attributes(jit):
    class Pair(collections.namedtuple("Pair", "a b")):
        pass

    @jit
    def f(x):
        pair, state = Pair(x, 1), collections.OrderedDict(w=x)
        pair.extra, state.version = x * 2, 3
        return pair, state

    pair, state = f(X)
    yield pair.extra, state.version


@pytest.mark.parametrize("base", [float, str, decimal.Decimal])
def test_a_subclass_of_a_value_is_not_made_empty(jit, base):
    class Unit(base):
        pass

    with pytest.raises(ts.UnsupportedError, match="subclasses a built-in value"):
        jit(lambda x: x * float(Unit("2")))(X)


@refused(ts.UnsupportedError)
def test_a_local_class_that_holds_an_array(x):
    class Result:
        doubled = x * 2

    return Result()


# Outer objects


@scenario
def test_attributes_are_stored_as_they_were_bound(jit):
    @jit
    def f(state, x):
        if not hasattr(state, "z"):
            state.y, state.z = 1, 2
        if x[0] > 0:
            del state.a
            state.a = 5

    for x in X, -X:
        f(state := types.SimpleNamespace(a=1, b=2), x)
        yield list(vars(state).items())


@scenario
def test_a_set_is_iterated_in_its_own_order(jit):
    members = set(range(100))
    for k in set(range(100)) - {1, 9, 17, 64}:
        members.remove(k)
    yield jit(lambda x: [x * k for k in members])(X)
    yield jit(lambda x: [*dict.fromkeys(members), *itertools.combinations(members, 2)])(X)


@scenario
def test_default_factories_see_outer_state(jit):
    class Totals(collections.defaultdict):
        pass

    vocabulary, totals = collections.defaultdict(), Totals(float)
    vocabulary.default_factory = vocabulary.__len__

    @jit
    def f(x):
        totals["x"] += x.sum()
        return vocabulary["a"], vocabulary["b"]

    yield f(X), f(X), dict(totals)


@refused_scenario(ts.UnsupportedError)
def test_a_default_factory_that_advances_an_iterator(jit):
    vocabulary = collections.defaultdict(itertools.count().__next__)
    yield jit(lambda x: x * vocabulary["a"])(X)


@scenario
def test_attributes_of_an_ordered_dict(jit):
    state = collections.OrderedDict(a=1)
    f = jit(lambda x: x * getattr(state, "scale", 1))
    yield f(X)
    state.scale = 3
    yield f(X)


@scenario
def test_a_descriptor_that_only_sets(jit):
    class Incremented:
        def __set__(self, owner, value):
            owner.__dict__["a"] = value + 1

    class Holder:
        a = Incremented()

    @jit
    def f(holder, x):
        holder.a = x
        return holder.a

    (holder := Holder()).a = 0
    yield f(holder, X)


@refused_scenario(ts.UnsupportedError)
def test_a_librarys_property_after_a_write(jit):
    line = np.poly1d([1.0, 2.0])

    @jit
    def f(x):
        line.coeffs[1] += x[0]
        return line.roots

    yield f(X)


@scenario
def test_write_gives_its_count(jit):
    file = io.StringIO()
    f = jit(lambda x: 1 + file.write(f"{x[0]}"))
    yield f(X), f(X * 100), file.getvalue()


def set_and_restored(a, b, v):
    old, a.x = a.x, 5
    seen = b.x * v
    a.x = old
    return seen


def appended_and_popped(a, b, v):
    a.items.append(1)
    seen = len(b.items) * v
    a.items.pop()
    return seen


def set_before_an_error(a, b, v):
    if v > 0:
        a.x = 5
        raise ValueError(f"{b.x}")


@pytest.mark.parametrize("fn", [set_and_restored, appended_and_popped, set_before_an_error])
def test_a_write_that_does_not_last_is_seen_under_another_name(jit, fn):
    def steps(jit):
        static = jit(fn)
        for is_shared in (False, True):
            a, b = (types.SimpleNamespace(x=1, items=[]) for _ in range(2))
            try:
                yield static(a, a if is_shared else b, np.array(1.0))
            except ValueError as error:
                yield str(error)

    assert_same_steps(steps, jit)


@scenario
def test_a_window_whose_length_varies_between_calls(jit):
    static = jit(lambda x, n: sum(collections.deque(x, maxlen=n)))
    yield from (static(np.arange(5.0), n) for n in (2, 3, None, 4))
