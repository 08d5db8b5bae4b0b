"""Callees, closures, classes and comprehensions."""

import collections
import dataclasses
import enum
import functools
import operator
import types
import typing

import numpy as np

import tostatic as ts
from differential import VECTORS, matches, refused

double, halve = (lambda v: v * 2 if v[0] > 0 else v), (lambda v: v / 2 if v[0] > 0 else -v)


def scaled(factor):
    def decorate(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            result = fn(*args, **kwargs)
            return result * factor if result[0] > 0 else result

        return wrapper

    return decorate


@scaled(2)
@scaled(-3)
def affine(x, /, slope=2.0, *shifts, power=1, **named):
    return (x * slope + sum(shifts) + sum(named.values())) ** power


class Base:
    rate = 0.5

    def __init__(self, w):
        self.__w = w

    @property
    def w(self):
        return self.__w if self.__w[0] > 0 else -self.__w

    @w.setter
    def w(self, value):
        self.__w = value * 2

    def step(self, x):
        return x * self.w * self.rate

    @classmethod
    def ones(cls):
        return cls(np.ones(4))


class Derived(Base):
    def step(self, x):
        if x[1] > 0:
            return super().step(x) + 1
        return sum(Base.step(self, x * k) for k in range(2))


class Dual:
    __slots__ = ("slope", "value")

    def __init__(self, value, slope):
        self.value, self.slope = value, slope

    def __mul__(self, other):
        return Dual(self.value * other.value, self.value * other.slope + self.slope * other.value)

    def __radd__(self, other):
        return Dual(other + self.value, self.slope)

    def __lt__(self, other):
        return self.value < other.value

    def __abs__(self):
        return self if self.value > 0 else Dual(-self.value, -self.slope)


@dataclasses.dataclass(order=True)
class Point:
    x: float
    y: float = 0.0
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float


class State(typing.NamedTuple):
    position: np.ndarray
    steps: int = 0

    def moved(self):
        return self._replace(position=self.position / 2, steps=self.steps + 1)


class Sign(enum.Enum):
    UP = 1
    DOWN = -1


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 2


@functools.singledispatch
def size_of(value):
    return -1


@size_of.register
def _(value: np.ndarray):
    return value.size


@matches
def test_two_lambdas_on_one_line(x):
    return double(x), halve(x)


@matches
def test_stacked_decorators_and_every_kind_of_argument(x):
    return affine(x), affine(x, 3.0, *x[:2], power=2, **{"a": x[3]})


@matches
def test_wrong_arguments_are_a_type_error(x):
    return double(x, x) if x[0] > 0 else x


@matches
def test_properties_private_names_and_super(x):
    model = Derived.ones()
    if x[2] > 0:
        model.w = x
    return model.step(x)


@matches
def test_operators_of_a_class_with_slots(x):
    d = abs(Dual(x[0], 1.0))
    while d.value < 20:
        d = 1 + d * d
    return d.value, d.slope, min(d, Dual(x[1] * 30, x[2])).slope


@matches
def test_dataclass_carried_round_a_loop(x):
    p = Point(x[0], x[1])
    while abs(p.x) < 10:
        p = dataclasses.replace(p, x=p.x * 2)
        p.y += 1
    return p, dataclasses.asdict(p)


@refused(ts.RunTimeValueError)
def test_dataclasses_compare_by_their_fields(x):
    a, b = Point(x[0], x[1]), Point(np.abs(x[0]), x[1])
    return bool(a == b), bool(a < b)


@matches
def test_frozen_dataclass_cannot_be_written(x):
    f = Frozen(x[0])
    if x[0] > 0:
        f.value = x[1]
    return f.value


@matches
def test_named_tuple_as_loop_state(x):
    state = State(x)
    while np.abs(state.position).max() > 0.3:
        state = state.moved()
    return state, state._asdict()


@refused(ts.UnsupportedError)
def test_namespace_written_in_a_branch(x):
    box = types.SimpleNamespace(v=x)
    if x[0] > 0:
        box.v = x * 2
        box.extra = 1
    return box.v, hasattr(box, "extra"), getattr(box, "extra", 5)


@matches
def test_enum_chosen_by_data(x):
    sign = Sign.UP if x[0] > 0 else Sign.DOWN
    return x * sign.value, sign is Sign.UP, sign.name, sign


@matches
def test_int_enum_as_number_and_index(x):
    return x[Level.HIGH] * Level.HIGH, x * (Level.HIGH if x[0] > 0 else Level.LOW)


@matches
def test_dispatch_on_the_type_of_an_array(x):
    return size_of(x)


@matches
def test_closure_sees_a_later_rebinding(x):
    scale = x[0]
    get = lambda: scale  # noqa: E731
    while abs(scale) < 5:
        scale = get() * 2
    return get()


@matches
def test_closures_made_in_a_loop_share_its_variable(x):
    late = [lambda: x[k] for k in range(3)]  # noqa: B023
    early = [lambda k=k: x[k] for k in range(3)]
    return [f() for f in late + early]


@matches
def test_counter_factory(x):
    def counter():
        n = 0

        def bump():
            nonlocal n
            n += 1
            return n

        return bump

    a, b = counter(), counter()
    for v in np.tile(x, 10):
        a() if v > 0 else b()
    return a(), b()


@matches
def test_function_defined_in_a_run_time_loop(x):
    for k in range(int(abs(x[1]) * 2)):

        def shift(v, by=k):
            return v + by

        x = shift(x)
    return x


@matches
def test_comprehension_keeps_its_variable_to_itself(x):
    v = 7
    kept = [v * w for v in x if v > 0 for w in x if w < v]
    return v, kept, {k: x[k] for k in range(2)}, {k % 2 for k in range(4)} == {0, 1}


@matches
def test_generator_arguments(x):
    positive = sum(1 for v in x if v > 0)
    return positive, any(v > 2 for v in x), all(v < 0 for v in x), next((i for i, v in enumerate(x) if v > 1), -1)


@matches
def test_generator_function(x):
    def powers(v, n):
        for _ in range(n):
            yield v
            v = v * x
        yield from (v, -v)

    return sum(powers(x, 3))


@matches
def test_generator_function_that_branches_on_data(x):
    def positive():
        for v in x:
            if v > 0:
                yield v

    return list(positive())


@matches
def test_generator_expression_is_lazy_under_zip(x):
    def loud(v):
        print("made")
        return v

    for _ in zip(range(2), (loud(v) for v in x), strict=False):
        print("used")


@matches
def test_generator_expression_is_lazy_under_enumerate(x):
    y, out = x.copy(), []
    for i, v in enumerate(y[k] for k in range(3)):
        y[i + 1] += v
        out.append(v)
    return out


@refused(ts.UnsupportedError)
def test_generator_is_spent_after_one_pass(x):
    squares = (v * v for v in x)
    return sum(squares), sum(squares)


@matches
def test_map_runs_its_function_once_for_each_item(x):
    def loud(v):
        print(v)
        return v

    a, b = map(loud, x[:2])
    return max(map(loud, x)) + a + b


@refused(ts.UnsupportedError)
def test_one_iterator_zipped_with_itself(x):
    items = iter(x)
    return [a * b for a, b in zip(items, items, strict=False)]


@matches
def test_star_unpacking(x):
    first, *middle, last = x
    (a, b), c = x[:2], [*middle, *x[:1]]
    return first, middle, last, a, b, c


@matches
def test_unpacking_checks_a_run_time_length(x):
    a, b, c = x[x > 0]
    return a + b + c


@matches
def test_swap_of_items_and_chained_assignment(x):
    i = int(x[0] > 0)
    x[i], x[3] = x[3], x[i]
    i = x[i] = 2
    return x


@matches
def test_partial_reduce_and_getters(x):
    add = functools.partial(affine, slope=x[0])
    pairs = [(v, k) for k, v in enumerate(x)]
    return add(x), functools.reduce(operator.mul, x), max(pairs, key=operator.itemgetter(0))


@matches
def test_attrgetter_and_methodcaller(x):
    return operator.attrgetter("T")(x), operator.methodcaller("sum")(x), operator.neg(x)


@matches
def test_in_place_functions_of_operator(x):
    items = [x[0]]
    if x[0] > 0:
        operator.iadd(items, [x[1]])
        operator.setitem(x, 0, 9.0)
    return items, x


@matches
def test_unbound_container_methods(x):
    items, table = [x[0]], {"a": x[0]}
    if x[0] > 0:
        list.append(items, x[1])
        dict.update(table, a=x[2])
    return items, table


@matches
def test_special_methods_called_by_name(x):
    items = [x[0]]
    if x[0] > 0:
        items.__setitem__(0, x[1])
    return items, x.__mul__(2)


@matches
def test_default_dict_and_counter(x):
    groups, counts = collections.defaultdict(list), collections.Counter(a=0, b=0)
    for k, name in enumerate("abab"):
        groups[name].append(x[k])
        if x[k] > 0:
            counts[name] += 1
    return dict(groups), counts["a"], counts["b"]


@matches
def test_imports_annotations_and_shadowed_builtins(x):
    from math import pi as len

    import numpy.linalg as la

    sum: float = la.norm(x) * len
    unset: int  # noqa: F842
    return sum


@matches
def test_class_defined_inside(x):
    class Local:
        scale = x[0]

        def apply(self):
            return x * self.scale if self.scale > 0 else x

    return Local().apply()


@refused(ts.UnsupportedError)
def test_locals(x):
    y = x * 2  # noqa: F841
    return sorted(locals())


@matches(calls=[(v, 3) for v in VECTORS])
def test_recursion_under_a_run_time_test_with_a_known_depth(x, depth):
    def descend(v, n):
        return v if n == 0 or v[0] > 2 else descend(v * 2, n - 1) + 1

    return descend(x, depth)


@refused(ts.SourceError)
def test_names_like_the_generated_ones(x):
    _ts_, then_1, body_1, _ts_result = x, 1, 2, 3
    for _ in range(int(abs(x[1]) * 2)):
        if _ts_[0] > 0:
            return _ts_ + then_1 + body_1 + _ts_result
    return x
