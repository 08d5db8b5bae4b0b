"""Library code that makes or inspects classes and functions sees them as they are on each call."""

import abc
import collections.abc
import dataclasses
import functools
import types
import typing

import numpy as np
import pytest

import tostatic as ts
from differential import X, refused, scenario

Precision = float


def annotated(x: "Precision"):
    pass


class Base:
    scale = 1


class Counted:
    def __init_subclass__(cls):
        Base.scale += 1


class Registering(type):
    def __init__(cls, *args):
        Base.scale += 1


def test_type_hints_follow_their_globals(jit, monkeypatch):
    static = jit(lambda x: x.astype(typing.get_type_hints(annotated)["x"]))
    assert static(X).dtype == float
    monkeypatch.setitem(globals(), "Precision", int)
    assert static(X).dtype == int


@pytest.mark.parametrize(
    "make",
    [
        lambda: type("New", (Base,), {}),
        lambda: types.new_class("New", (Base,)),
        lambda: dataclasses.make_dataclass("New", [], bases=(Base,)),
    ],
)
def test_a_new_class_reads_its_base_on_each_call(make, jit, monkeypatch):
    static = jit(lambda: (make().scale, make()().scale, make().__module__))
    assert static() == (1, 1, make().__module__)
    monkeypatch.setattr(Base, "scale", 2)
    assert static()[:2] == (2, 2)


def test_a_made_dataclass_runs_its_factories(jit):
    made = []
    record = dataclasses.make_dataclass("Record", [("n", int, dataclasses.field(default_factory=lambda: len(made)))])
    static = jit(lambda: record().n)
    assert [made.append(None) or static() for _ in range(2)] == [1, 2]


@scenario
def test_classes_are_registered_later(jit):
    class Marked(abc.ABC):  # noqa: B024
        pass

    static = jit(lambda x: (issubclass(Base, Marked), isinstance(Base(), Marked), isinstance(x, int | Marked)))
    yield static(X)
    Marked.register(Base)
    yield static(X)
    Marked.register(np.ndarray)
    yield static(X)
    yield jit(lambda: issubclass(list, (int, collections.abc.Sequence)))()


@scenario
def test_a_metaclass_answers_issubclass(jit):
    allowed = []

    class Listed(type):
        def __subclasscheck__(cls, other):
            return other in allowed

    marked = Listed("Marked", (), {})
    static = jit(lambda: issubclass(Base, marked))
    yield static()
    allowed.append(Base)
    yield static()


@scenario
def test_wraps_copies_what_is_there_now(jit):
    def original():
        """First."""

    original.weight = np.ones(2)

    def copied():
        wrapper = functools.wraps(original)(lambda: None)
        return wrapper.__doc__, wrapper.weight * 2, wrapper.__wrapped__ is original

    static = jit(copied)
    yield static()
    original.weight = np.zeros(2)
    yield static()
    original.__doc__ = "Second."
    yield static()


@scenario
def test_total_ordering_of_an_inner_class(jit):
    def compare():
        @functools.total_ordering
        class Rank:
            def __lt__(self, other):
                return True

        return Rank.__name__, Rank() >= Rank()

    yield jit(compare)()


@pytest.mark.parametrize(
    "act",
    [
        lambda: type("New", (Counted,), {}),
        lambda: types.new_class("New", (Counted,)),
        lambda: types.new_class("New", kwds={"metaclass": Registering}),
        lambda: dataclasses.make_dataclass("New", [], bases=(Counted,)),
        lambda: dataclasses.dataclass(Base),
        lambda: abc.abstractmethod(annotated),
        lambda: functools.wraps(len)(annotated),
        lambda: typing.get_type_hints(lambda: None),
        lambda: (lambda: None).__annotations__,
        lambda: typing.reveal_type(1),
    ],
)
def test_what_would_run_once_is_refused(act, jit):
    with pytest.raises(ts.UnsupportedError):
        jit(lambda: act() and None)()
    assert Base.scale == 1 and annotated.__name__ == "annotated"


@refused(ts.UnsupportedError)
def test_a_class_statement_with_a_metaclass(x):
    class New(metaclass=Registering):
        pass

    return x
