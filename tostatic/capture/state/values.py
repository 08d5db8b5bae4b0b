"""The special values that a variable may hold while tracing: markers, poison and tagged unions."""

from __future__ import annotations

import enum
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.errors import ConversionError, HostCallCure, RunTimeValueError, Source
from tostatic_runtime.ir import Value

# Everything made while tracing takes a serial, so that a block can tell what is older than itself.
next_serial = itertools.count().__next__
BEFORE_TRACING = -1
SHARED_INTS = range(-5, 257)  # CPython has one object for each


class Marker(enum.Enum):
    DEAD = "never read"  # on a path that has returned; it joins with anything
    MISSING = "missing"  # an attribute, global or variable that is not bound
    OMITTED = "omitted"  # an optional argument


DEAD, MISSING, OMITTED = Marker


@dataclass(frozen=True, eq=False)
class Poison:
    """A value that no program can hold, with the error that reading it raises. If nothing reads it, it is harmless."""

    error: type[ConversionError]
    cause: str
    cure: str
    source: Source | None
    blamed: tuple[Any, ...] = ()

    def fail(self, *_: Any, **__: Any) -> NoReturn:
        raise self.error(self.cause, self.cure, source=self.source, values=self.blamed)

    def fail_for(self, name: str) -> NoReturn:
        """Raise its error, naming the variable through which it is read, if that is known."""
        cause = f"{self.cause} It is `{name}` that is read." if name and f"`{name}`" not in self.cause else self.cause
        replace(self, cause=cause).fail()

    __bool__ = __iter__ = __len__ = __index__ = __float__ = __array__ = __call__ = __str__ = fail


class TensorUse(enum.Enum):
    """A use of a Tensor that depends on more than its elements and its history."""

    LEAVES = "is returned or stored, and may be a leaf, a Parameter or have a `.grad` that the function made"
    ASKS_LEAF = "may be a leaf, and is copied or asked for its `.grad` or `.is_leaf`"
    ASKS_CLASS = "may be a Parameter, and is copied or has its class tested"


@dataclass(frozen=True, eq=False)
class TaggedUnion:
    """One of a few values that cannot merge, such as None or an array. `which` is the run-time tag."""

    which: Value
    options: Sequence[Any]
    born: int = field(default_factory=next_serial)
    origin: tuple[Any, Any] | None = None  # for views: the array and the key that they were read with

    def __bool__(self) -> NoReturn:
        raise ConversionError(
            "This value is of a different sort on different paths, and reached code that is not converted.",
            "test it first, as in `if value is not None:`, or give it one type on every path.",
            values=(self.which,),
        )

    __iter__ = __len__ = __index__ = __float__ = __str__ = __hash__ = __bool__


@dataclass(frozen=True, eq=False)
class ScalarUnion(TaggedUnion):
    """A tagged union of scalars. `promoted` holds the current option, cast to the common type of all options."""

    promoted: Any = field(kw_only=True)

    def __bool__(self) -> NoReturn:
        raise RunTimeValueError(
            "Python needs a number whose type is known only when the program runs.",
            HostCallCure("keep it in NumPy operations, or do this step in `ts.host_call`."),
            values=(self.which, self.promoted.value),
        )

    __index__ = __float__ = __complex__ = __str__ = __hash__ = __bool__


@dataclass(eq=False)
class Opaque:
    """An object that each run of the program makes, such as a random generator or an error."""

    value: Value
    cls: type
    born: int = field(default_factory=next_serial)


class OwnIterator:
    """The base of capture's own iterators. The journal does not see them advance."""

    born: int


_BY_VALUE = (type(None), bool, int, str, bytes, range, type(...), Marker, np.dtype)


def is_primitive(value: Any) -> bool:
    return isinstance(value, (*_BY_VALUE, float, complex, np.generic))


def is_native_tuple(value: Any) -> bool:
    """Whether it is a tuple that only C code can make, such as `sys.float_info` or a `torch.Size`."""
    if not isinstance(value, tuple):
        return False
    return hasattr(type(value), "n_sequence_fields") or getattr(type(value).__new__, "__self__", tuple) is not tuple


def is_nan(value: Any) -> bool:
    return isinstance(value, float | complex | np.inexact) and bool(value != value)


def identity(value: Any) -> Any:
    """A key that is equal for two values only if no code can tell them apart. Floats compare by their bits."""
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, range):
        return range, repr(value)
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return (type(value), value) if isinstance(value, _BY_VALUE) else id(value)


def has_own_equality(value: Any) -> bool:
    cls: Any = type(value)
    return cls.__eq__ is not object.__eq__


def is_one_object(a: Any, b: Any) -> bool:
    """`a is b`, the shortcut that Python's containers take before they compare, so that a NaN finds itself."""
    return a is b
