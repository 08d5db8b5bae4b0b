"""Op schemas: what an op may be given. Descriptor rules take that on trust, so the verifier and the loader check it.

The rest of this file is the vocabulary of attribute tests that schemas are written in.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .descriptor import BOOL, INT, MAX_INT, Descriptor, Kind

Operands = Sequence[Descriptor]
AttributeTest = Callable[[Any, Operands], bool]  # whether an attribute suits the operands


@dataclass(frozen=True)
class Schema:
    """The operands and attributes of one op. `Schema("N[is]*", {"axis": is_axis})` takes an array and some scalars.

    operands: a regular expression over one letter for each operand. `b`, `i` and `s` have no axes, and are bool, int64
        and anything else; `v` has one axis and `m` more; `N` is any of those; `l` is a tensor array; `o` is an object.
    attrs, optional: a test for each attribute that it must have, and for each that it may have.
    holds(*descriptors, **attrs): any further test that descriptors can settle.
    preconditions(*operands, **attrs): the tests on sizes that the op leaves to its callers, in NumPy code. A loaded
        program makes them when it runs, unless they are proved.
    """

    operands: str
    attrs: Mapping[str, AttributeTest] = field(default_factory=dict)
    optional: Mapping[str, AttributeTest] = field(default_factory=dict)
    holds: Callable[..., bool] = lambda *operands, **attrs: True
    preconditions: Callable[..., Iterable[Any]] = lambda *operands, **attrs: ()

    def fault(self, operands: Operands, attrs: Mapping[str, Any]) -> str | None:
        if not re.fullmatch(self.operands.replace("N", "[bisvm]"), "".join(map(_letter, operands))):
            return f"it cannot take ({', '.join(map(str, operands))})"
        tests = {**self.attrs, **self.optional}
        if not self.attrs.keys() <= attrs.keys() <= tests.keys():
            return f"its attributes are {list(self.attrs)}, not {list(attrs)}"
        for name, value in attrs.items():
            if not tests[name](value, operands):
                return f"`{name}` cannot be {value!r:.60}"
        return None if self.holds(*operands, **attrs) else f"its operands ({', '.join(map(str, operands))}) do not fit"


def _letter(x: Descriptor) -> str:
    if x.kind in (Kind.LIST, Kind.OBJECT):
        return "l" if x.kind is Kind.LIST else "o"
    return "vm"[x.ndim > 1] if x.shape else {BOOL: "b", INT: "i"}.get(x.dtype, "s")


# Tests of an attribute


def of_type(*types: type) -> AttributeTest:
    return lambda value, _: isinstance(value, types)


def one_of(*choices: Any) -> AttributeTest:
    return lambda value, _: any(type(value) is type(choice) and value == choice for choice in choices)


def each(test: AttributeTest) -> AttributeTest:
    """A tuple of any length."""
    return lambda values, operands: type(values) is tuple and all(test(value, operands) for value in values)


def row(*tests: AttributeTest) -> AttributeTest:
    """A tuple with one item for each test."""

    def fits(values: Any, operands: Operands) -> bool:
        is_row = type(values) is tuple and len(values) == len(tests)
        return is_row and all(test(value, operands) for test, value in zip(tests, values, strict=True))

    return fits


def or_none(test: AttributeTest) -> AttributeTest:
    return lambda value, operands: value is None or test(value, operands)


def is_integer(value: Any, _: Operands = ()) -> bool:
    return type(value) is int and -MAX_INT <= value <= MAX_INT


def is_count(value: Any, _: Operands = ()) -> bool:
    return is_integer(value) and value >= 0


def is_axis(value: Any, operands: Operands) -> bool:
    """An axis of the first operand."""
    return is_count(value) and value < operands[0].ndim


def is_operand(value: Any, operands: Operands) -> bool:
    """The position of an operand."""
    return is_count(value) and value < len(operands)


is_flag, is_text, is_dtype = of_type(bool), of_type(str), of_type(np.dtype)
is_kind, is_shape = one_of(Kind.ARRAY, Kind.SCALAR, Kind.WEAK), each(or_none(is_count))
AXIS, AXES = {"axis": is_axis}, {"axes": each(is_axis)}


# Tests of the operands


def are_alike(*operands: Descriptor, **_: Any) -> bool:
    return len({(x.dtype, x.ndim) for x in operands}) == 1


def integers_after(leading: int) -> Callable[..., bool]:
    return lambda *operands, **_: all(x.dtype.kind in "iu" for x in operands[leading:])


def same_shapes(*operands: Any, **_: Any) -> list[Any]:
    """A precondition."""
    return [m == n for x in operands[1:] for m, n in zip(operands[0].shape, x.shape, strict=True)]
