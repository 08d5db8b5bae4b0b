"""An array's elements in registers, one lane or many, and how they move to and from memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ....ir import DType
from ..llvm.builder import LLFunction
from ..llvm.indices import is_exactly
from ..llvm.values import I64, PTR, U16, Index, LLType, LLValue, scalar_type

HALF = np.dtype(np.float16)


class Complex(NamedTuple):
    real: LLValue
    imag: LLValue


Element: TypeAlias = LLValue | Complex
_E = TypeVar("_E", bound=Element)


class Lanes(NamedTuple):
    """The width of a vector, and how many of its lanes lie inside the array if not all do."""

    width: int = 1
    inside: Index | None = None
    only: LLValue | None = None  # a mask that loads and stores obey, in place of that count

    def mask(self, fn: LLFunction) -> LLValue | None:
        return self.only if self.only is not None or self.inside is None else fn.first_lanes(self.inside, self.width)


SCALAR = Lanes()


def is_storable(dtype: DType) -> bool:
    return dtype.isnative and dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def part_type(dtype: DType) -> LLType:
    """The type of an element, or of each half of a complex one. Half floats are only ever moved, as bits."""
    if dtype.hasobject:
        return PTR
    if dtype.kind == "c":
        return scalar_type("f", dtype.itemsize // 2)
    return U16 if dtype == HALF else scalar_type(dtype.kind, dtype.itemsize)


def parts(element: Element) -> Sequence[LLValue]:
    return element if isinstance(element, Complex) else (element,)


def from_parts(values: Sequence[LLValue]) -> Element:
    return Complex(*values) if len(values) == 2 else values[0]


def partwise(function: Callable[..., LLValue], *elements: Element) -> Element:
    return from_parts([function(*values) for values in zip(*map(parts, elements), strict=True)])


def width_of(element: Element) -> int:
    return max(part.type.lanes for part in parts(element))


def fold_lanes(element: _E, combine: Callable[[_E, _E], _E], width: int = 1) -> _E:
    """Fold a power-of-two number of lanes into `width`, half against half."""
    while (half := width_of(element) // 2) >= width:
        low, high = ([part.shuffle(range(k, k + half)) for part in parts(element)] for k in (0, half))
        element = combine(cast(_E, from_parts(low)), cast(_E, from_parts(high)))
    return element


def literal(fn: LLFunction, dtype: DType, data: Any, width: int = 1) -> Element:
    type, number = part_type(dtype).vector(width), np.asarray(data, dtype)
    if dtype.kind == "c":
        return Complex(fn.constant(type, number.real.item()), fn.constant(type, number.imag.item()))
    return fn.constant(type, (number.view(np.uint16) if dtype == HALF else number).item())


def part_types(dtype: DType) -> list[LLType]:
    return [part_type(dtype)] * (1 + (dtype.kind == "c"))


def typed(pointer: LLValue, dtype: DType) -> LLValue:
    return pointer.bitcast(part_type(dtype).pointer)


def advance(pointer: LLValue, dtype: DType, elements: Index) -> LLValue:
    return pointer + (elements * 2 if dtype.kind == "c" else elements)


class Cell:
    """A variable that holds an element."""

    def __init__(self, fn: LLFunction, dtype: DType, initial: Element | None = None, width: int = 1) -> None:
        self._variables = [fn.variable(0, type.vector(width)) for type in part_types(dtype)]
        if initial is not None:
            self.value = initial

    @property
    def value(self) -> Element:
        return from_parts([variable.value for variable in self._variables])

    @value.setter
    def value(self, element: Element) -> None:
        for variable, part in zip(self._variables, parts(element), strict=True):
            variable.value = part


def load(pointer: LLValue, dtype: DType, stride: Index = 1, lanes: Lanes = SCALAR) -> Element:
    """The elements that lie `stride` apart. With a stride of 0, that is one scalar."""
    fn, width = pointer.fn, lanes.width
    if pointer.type.lanes > 1:
        return _each_part(pointer, dtype, lambda part: part.load(width, lanes.mask(fn)))
    if lanes.only is not None:
        return _load_only(pointer, dtype, stride, lanes, lanes.only)
    if width == 1 or is_exactly(stride, 0):
        return _each_part(pointer, dtype, LLValue.load)
    if isinstance(stride, LLValue):
        result = Cell(fn, dtype, width=width)
        with fn.if_else(stride.eq(1)) as otherwise:
            result.value = load(pointer, dtype, 1, lanes)
            otherwise()
            result.value = _load_apart(pointer, dtype, stride, lanes)
        return result.value
    if stride == -1 and lanes.inside is None:
        backwards = load(advance(pointer, dtype, 1 - width), dtype, 1, lanes)
        return partwise(lambda part: part.shuffle(range(width)[::-1]), backwards)
    if stride != 1:
        return _load_apart(pointer, dtype, stride, lanes)
    if dtype.kind != "c":
        return pointer.load(width, lanes.mask(fn))
    pairs = pointer.load(2 * width, _doubled(lanes).mask(fn))
    return Complex(pairs.shuffle(range(0, 2 * width, 2)), pairs.shuffle(range(1, 2 * width, 2)))


def store(pointer: LLValue, dtype: DType, element: Element, stride: Index = 1, lanes: Lanes = SCALAR) -> None:
    """Write elements that lie `stride` apart. A scalar goes to every lane."""
    fn, width = pointer.fn, lanes.width
    element = partwise(lambda part: part.splat(width), element)
    if lanes.only is not None:
        _store_only(pointer, dtype, element, stride, lanes.only)
    elif width == 1:
        for position, part in enumerate(parts(element)):
            pointer[position] = part
    elif isinstance(stride, LLValue):
        with fn.if_else(stride.eq(1)) as otherwise:
            store(pointer, dtype, element, 1, lanes)
            otherwise()
            _store_apart(pointer, dtype, element, stride, lanes)
    elif stride != 1:
        _store_apart(pointer, dtype, element, stride, lanes)
    elif isinstance(element, Complex):
        order = [lane + half for lane in range(width) for half in (0, width)]
        _store_together(pointer, element.real.shuffle(order, element.imag), _doubled(lanes))
    else:
        _store_together(pointer, element, lanes)


def lane_numbers(fn: LLFunction, width: int) -> LLValue:
    return fn.vector(I64, range(width))


def _doubled(lanes: Lanes) -> Lanes:
    return Lanes(2 * lanes.width, None if lanes.inside is None else 2 * lanes.inside)


def _each_part(pointer: LLValue, dtype: DType, read: Callable[[LLValue], LLValue]) -> Element:
    return Complex(read(pointer), read(pointer + 1)) if dtype.kind == "c" else read(pointer)


def _load_only(pointer: LLValue, dtype: DType, stride: Index, lanes: Lanes, mask: LLValue) -> Element:
    fn = pointer.fn
    if lanes.width == 1 or is_exactly(stride, 0):
        result = Cell(fn, dtype)
        with fn.when(mask.any()):
            result.value = load(pointer, dtype)
        return result.value
    if is_exactly(stride, 1) and dtype.kind != "c":
        return pointer.load(lanes.width, mask)
    return load(advance(pointer, dtype, lane_numbers(fn, lanes.width) * stride), dtype, stride, lanes)


def _store_only(pointer: LLValue, dtype: DType, element: Element, stride: Index, mask: LLValue) -> None:
    fn, width = pointer.fn, mask.type.lanes
    if width == 1:
        with fn.when(mask):
            store(pointer, dtype, element)
    elif is_exactly(stride, 1) and isinstance(element, LLValue):
        pointer.store(element, mask)
    else:
        for position, part in enumerate(parts(element)):
            advance(pointer + position, dtype, lane_numbers(fn, width) * stride).store(part, mask)


def _load_apart(pointer: LLValue, dtype: DType, stride: Index, lanes: Lanes) -> Element:
    fn = pointer.fn
    if isinstance(lanes.inside, LLValue):
        return load(advance(pointer, dtype, lane_numbers(fn, lanes.width) * stride), dtype, stride, lanes)
    result = literal(fn, dtype, 0, lanes.width)
    for lane in range(lanes.inside or lanes.width):
        item = load(advance(pointer, dtype, stride * lane), dtype)
        result = from_parts(
            [whole.with_lane(lane, part) for whole, part in zip(parts(result), parts(item), strict=True)]
        )
    return result


def _store_apart(pointer: LLValue, dtype: DType, element: Element, stride: Index, lanes: Lanes) -> None:
    fn = pointer.fn
    for position, part in enumerate(parts(element)):
        if isinstance(lanes.inside, LLValue):
            advance(pointer + position, dtype, lane_numbers(fn, lanes.width) * stride).store(part, lanes.mask(fn))
        else:
            for lane in range(lanes.inside or lanes.width):
                advance(pointer + position, dtype, stride * lane).store(part.lane(lane))


def _store_together(pointer: LLValue, vector: LLValue, lanes: Lanes) -> None:
    """Masked stores are slow, so a fixed number of lanes goes out in whole pieces."""
    if not isinstance(lanes.inside, int):
        return pointer.store(vector, lanes.mask(pointer.fn))
    start = 0
    while start < lanes.inside:
        piece = 1 << (lanes.inside - start).bit_length() - 1
        (pointer + start).store(vector.shuffle(range(start, start + piece)))
        start += piece
