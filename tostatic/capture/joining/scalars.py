"""Scalars whose type depends on the path, such as a total that starts as `0.0` and becomes a float32.

Such a scalar is a tagged union. The program also carries it in one promoted type, which serves every use that cannot
tell the options apart. Where all uses are like that, the tag and the options are dead code.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import INT, Descriptor, DType, Kind, Value, describe, promoted, weak
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.staging.symbolic import Staged, Symbolic

from ..state.arrays import Traced, handle
from ..state.trace import Trace, current
from ..state.values import DEAD, ScalarUnion
from .patterns import LeafPattern, Pattern, Roots, Side

ScalarType = tuple[str, str]


def descriptor_of(number: Any) -> Descriptor:
    number = promoted_of(number)
    return number.type if isinstance(number, Staged) else describe(number)


def scalar_type(number: Any) -> ScalarType:
    """A key that sorts Python's numbers before NumPy's."""
    type = descriptor_of(number)
    return "" if type.kind is Kind.WEAK else type.kind.value, type.dtype.name


def options_of(value: Any) -> Sequence[Any]:
    return value.options if isinstance(value, ScalarUnion) else [value]


def promoted_of(value: Any) -> Any:
    return value.promoted if isinstance(value, ScalarUnion) else value


def has_one_dtype(union: ScalarUnion) -> bool:
    """Whether its options differ only in being Python's or NumPy's."""
    return all(descriptor_of(option).dtype == union.promoted.dtype for option in union.options)


def is_exact_in(dtype: DType, number: Any) -> bool:
    """Whether `dtype` holds whatever value the number may have."""
    if isinstance(number, ScalarUnion):
        return all(is_exact_in(dtype, option) for option in number.options)
    own = descriptor_of(number).dtype
    if isinstance(number, Staged | np.ndarray) or own.kind == "c":
        is_long_integer = own.kind in "iu" and own.itemsize == 8  # which NumPy lets pass as a float64
        return bool(np.can_cast(own, dtype)) and not (is_long_integer and dtype.kind in "fc")
    plain = number.item() if isinstance(number, np.generic) else number
    try:
        with np.errstate(all="ignore"):
            return bool(dtype.type(plain).item() == plain or plain != plain and dtype.kind in "fc")
    except (OverflowError, ValueError):
        return False


def promotion_is_unseen(dtype: DType, number: Any) -> bool:
    """Whether casting the promoted value to `dtype` equals, up to rounding, casting the option itself."""
    through = descriptor_of(number).dtype
    return is_exact_in(through, number) or (dtype.kind in "fc" and bool(np.can_cast(dtype, through)))


def in_type(number: Any, dtype: DType, kind: Kind = Kind.SCALAR) -> Value:
    """A number or a union of numbers, cast to this type. The cast must be one that cannot fail."""
    trace = current()
    if isinstance(number, ScalarUnion) and not promotion_is_unseen(dtype, number):
        return _selected(trace, number.which, [in_type(option, dtype, kind) for option in number.options])
    number = promoted_of(number)
    if not isinstance(number, Traced):
        with np.errstate(all="ignore"):
            return trace.lift(cast.kernel(number, dtype=dtype, kind=kind))
    if (number.dtype, number.kind) == (dtype, kind):
        return number.value
    with trace.unchecked():
        return trace.emit(cast, [number.value], {"dtype": dtype, "kind": kind})[0]


def _selected(trace: Trace, which: Value, values: Sequence[Any], first: int = 0) -> Value:
    """`values[which - first]`."""
    if len(values) == 1:
        return trace.lift(values[0])
    with trace.on_values():
        is_first = Symbolic(which) == first
    return trace.choose(is_first, lambda: values[0], lambda: _selected(trace, which, values[1:], first + 1)).value


def _promoted_type(options: Sequence[Any]) -> Descriptor:
    types = list(map(descriptor_of, options))
    if all(type.kind is Kind.WEAK for type in types):
        return weak(np.result_type(*(type.dtype for type in types)))
    dtype = promoted(*types)
    if dtype.kind in "iu" and not all(is_exact_in(dtype, option) for option in options):
        dtype = np.result_type(dtype, INT)
    return Descriptor(Kind.SCALAR, dtype)


def with_promoted(union: ScalarUnion, equal: Traced) -> ScalarUnion:
    """The union with its promoted value replaced by `equal`, which is known to be the same number."""
    options = [
        handle(in_type(equal, equal.dtype, x.kind)) if isinstance(x, Traced) and x.dtype == equal.dtype else x
        for x in union.options
    ]
    return ScalarUnion(union.which, options, promoted=equal)


class Scalars(Pattern):
    """Scalars of different types: a tag, the promoted value, and each option that this value does not hold as it is.

    `last` is the one type that they have at the end of a loop's iteration, if there is one.
    """

    def __init__(self, options: dict[ScalarType, Pattern], last: ScalarType | None, name: str, in_list: bool) -> None:
        self.options, self.last, self.name = dict(sorted(options.items())), last, name
        self.type = _promoted_type([_example(option) for option in self.options.values()])
        self._apart = {key: each for key, each in self.options.items() if not self._is_promoted(each, in_list)}
        self.children = list(self._apart.values())

    def _is_promoted(self, option: Pattern, in_list: bool) -> bool:
        """A list that is returned is built from its columns as they are, so there the kind must agree too."""
        has_dtype = isinstance(option, LeafPattern) and option.type.dtype == self.type.dtype
        return has_dtype and not (in_list and option.types()[0].kind is not self.type.kind)

    def types(self) -> list[Descriptor]:
        return [weak(INT), self.type, *super().types()]

    def signature(self) -> Hashable:
        return tuple((key, option.signature()) for key, option in self.options.items())

    def layout(self) -> Hashable:
        return self.signature()

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        given = {scalar_type(option): option for option in options_of(value)}
        tags = list(map(list(self.options).index, given))
        if not isinstance(value, ScalarUnion):
            which = trace.const(tags[0])
        else:
            which = value.which if tags == list(range(len(tags))) else _selected(trace, value.which, tags)
        rows = (option.flatten(trace, given.get(key, DEAD), side) for key, option in self._apart.items())
        return [which, in_type(value, self.type.dtype, self.type.kind), *(flat for row in rows for flat in row)]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        which, common = next(values), handle(next(values))
        common.value.name = common.value.name or self.name
        options = {
            key: option.build(values, roots)
            if key in self._apart
            else handle(in_type(common, common.dtype, option.types()[0].kind))
            for key, option in self.options.items()
        }
        if roots.follow_an_iteration and self.last:
            return options[self.last]
        return ScalarUnion(which, list(options.values()), promoted=common)


def _example(option: Any) -> Any:
    """A number that the pattern of one option fits."""
    return Symbolic(Value(option.type)) if isinstance(option, LeafPattern) else option.value
