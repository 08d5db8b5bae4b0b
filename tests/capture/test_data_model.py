"""Python's data model on the user's own classes: dataclasses, copies, special methods and subclasses of built-ins."""

import collections
import collections.abc
import copy
import ctypes
import dataclasses
import enum
import fractions
import functools
import operator
import re
import statistics
import types

import numpy as np
import pytest
import scipy.sparse

import tostatic as ts
from differential import X, assert_same_steps, outcome

settings = types.SimpleNamespace(k=2.0)


def interpreted(fn):
    return ts.to_static(fn, backend="numpy")


@dataclasses.dataclass
class Pair:
    a: object
    b: object = None


@dataclasses.dataclass
class Scaled:
    a: object
    history: list = dataclasses.field(init=False, default_factory=lambda: [settings.k])

    def __setattr__(self, name, value):
        print("set", name)
        object.__setattr__(self, name, value * 2)


@dataclasses.dataclass
class Validated:
    a: object

    @property
    def a(self):  # noqa: F811
        return self._a

    @a.setter
    def a(self, value):
        self._a = value * settings.k


class Vector:
    def __init__(self, v=1.0):
        self.v, self.get = v, self.value

    def value(self):
        return self.v

    def mean(self, **options):
        return settings.k

    def __rmul__(self, factor):
        return self.v * factor

    def __add__(self, other):
        return "base"

    def __eq__(self, other):
        return self.v == other.v if isinstance(other, Vector) else NotImplemented

    def __index__(self):
        return int(settings.k)

    def __rdivmod__(self, other):
        return settings.k

    __hash__ = None
    __neg__ = functools.partialmethod(lambda self: settings.k)


class Special(Vector):
    def __radd__(self, other):
        return settings.k


class Lazy(dict):
    def __missing__(self, key):
        return settings.k


class Table(collections.abc.Mapping):
    def __getitem__(self, key):
        return settings.k

    def __iter__(self):
        return iter("a")

    def __len__(self):
        return 1


class Rows(collections.abc.Sequence):
    def __getitem__(self, k):
        return [settings.k][k]

    def __len__(self):
        return 1


class Metres(float):
    def __rmul__(self, other):
        return 0.0

    def __repr__(self):
        return "metres"


class Slotted:
    __slots__ = ("a",)


class Both(Slotted):
    def __init__(self):
        self.a, self.b = 1, 2


class Copier:
    def __init__(self, part):
        self.part = part

    def __deepcopy__(self, memo):
        return Copier(copy.deepcopy(self.part, memo))


class Factory:
    def __new__(cls):
        return settings.k


class Name(str, enum.Enum):  # noqa: UP042
    V = "v"


class Level(enum.IntEnum):
    LOW = 1


class Plain:
    def __init__(self):
        self.a, self.b = 1.0, 2.0


vector, lazy, table, metres, both, plain = Vector(), Lazy(), Table(), Metres(2.0), Both(), Plain()


def copy_follows_its_own_state(x):
    twin = copy.deepcopy(vector)
    twin.v = x
    return twin.get()


def copies_share_what_the_originals_do(x):
    first, second = copy.deepcopy([Copier(part := [x]), Copier(part)])
    keyed, key = copy.deepcopy([{(instance := Plain()): 1}, instance])
    return first.part is second.part, key in keyed


def namespace_is_a_dict(x):
    before = copy.copy(vars(plain))
    plain.a = 5.0
    found = before["a"], isinstance(vars(plain), dict), vars(plain) | {"c": x}
    plain.a = 1.0
    return found


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Record(collections.UserDict):
    pass


def inherited_write_in_a_branch(x):
    record = Record(a=1)
    if x[0] > 0:
        record["a"] = 2
    return record["a"]


RIGHT = [
    lambda x: print({"a": x}.values(), frozenset([Name.V])),
    lambda x: dataclasses.astuple(Pair(x, Pair(1, x)), tuple_factory=list),
    lambda x: dataclasses.asdict(Pair(x, [Pair(1)]), dict_factory=collections.OrderedDict),
    lambda x: dict(vars(Scaled(x))),
    lambda x: Validated(x).a,
    lambda x: Factory(),
    lambda x: (vector != None, vector != 3, vector != Vector(x[0]), vector + Special()),  # noqa: E711
    lambda x: (list(range(vector)), int(vector), complex(vector), [0, 1, 2, 3][:vector]),
    lambda x: (divmod(1, vector), -Vector(), "%d" % vector),  # noqa: UP031
    lambda x: (x.astype("float32")[0] * vector, np.sqrt(2) * vector, x * metres),
    lambda x: (lazy["z"], "%(a)s" % table, dict(Table()), "{a}".format_map(table)),  # noqa: UP031
    lambda x: (metres * settings.k, x.astype("float32") * (Level.LOW * settings.k)),
    lambda x: (Name.V.upper(), getattr(vector, Name.V), f"{metres:.2f}"),
    lambda x: ("%*.*lf|%4s" % (8, 2, x[0], f"{x[1]}"), re.sub("a", lambda _: str(settings.k), "ab")),  # noqa: UP031
    lambda x: ",".join([x[0]]),
    lambda x: (copy.copy(both).a, statistics.fmean(x, weights=[1, 2, 3, 4]), collections.deque(iterable=[1])),
    lambda x: isinstance((v for v in x), collections.abc.Iterator),
    copy_follows_its_own_state,
    copies_share_what_the_originals_do,
    namespace_is_a_dict,
]


@pytest.mark.parametrize("fn", RIGHT)
def test_each_call_follows_the_state(fn, monkeypatch):
    def steps(jit):
        static = jit(fn)
        for k in (2.0, 2.0, 3.0):
            monkeypatch.setattr(settings, "k", k)
            yield outcome(static, X * k)

    assert_same_steps(steps, interpreted)


SPARSE = scipy.sparse.eye(2, format="csr")
REFUSED = [
    (lambda x: abs(SPARSE), "cannot be guarded"),
    (lambda x: np.sqrt(2) * SPARSE, "cannot be guarded"),
    (lambda x, given=collections.UserDict(a=1): collections.defaultdict(int, given), "cannot be guarded"),  # noqa: B008
    (lambda x: list(Rows()), "cannot be guarded"),
    (lambda x: np.mean(Vector()), "cannot be guarded"),
    (lambda x: np.add(1, Special()), "cannot be guarded"),
    (lambda x: np.asarray(Wrapper(x)), "__array__"),
    (inherited_write_in_a_branch, "in a branch"),
    (lambda x: x * vector, "array of objects"),
    (lambda x: x * fractions.Fraction(1, 2), "Fraction"),
    (lambda x: copy.deepcopy(lazy), "subclasses `dict`"),
    (lambda x: copy.copy(metres), "subclasses `float`"),
    (lambda x: copy.deepcopy([x], {id(plain): plain}), "memo"),
    (lambda x, cell=ctypes.c_double(): setattr(cell, "value", 1.0), "is set by code"),  # noqa: B008
]


@pytest.mark.parametrize(("fn", "cause"), REFUSED)
def test_what_would_go_stale_or_be_lost_is_refused(fn, cause):
    with pytest.raises(ts.UnsupportedError, match=cause) as caught:
        interpreted(fn)(X)
    assert caught.value.source and caught.value.cure


def test_the_cures_work():
    class Deferring(Vector):
        __array_ufunc__ = None

    assert np.array_equal(interpreted(operator.mul)(X, Deferring(2.0)), X * 2)
    assert interpreted(lambda given: copy.deepcopy(dict(given)))(Lazy(a=1)) == {"a": 1}


def test_a_tuple_that_only_c_can_make():
    size = pytest.importorskip("torch").Size
    reshape = interpreted(lambda x, shape: x.reshape(shape))
    assert [reshape(X, size(shape)).shape for shape in [(2, 2), (4, 1), (1, 4)]] == [(2, 2), (4, 1), (1, 4)]
