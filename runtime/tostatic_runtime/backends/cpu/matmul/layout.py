"""What call sites and kernels agree on: operands, tiles, and how a shared kernel is reached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from ..jit import linking
from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import minimum
from ..llvm.values import I64, Index, LLType, LLValue

TILE_ROWS = 6
PACKED = -(2**63)  # The row stride of a B that is laid out in panels; its column stride is their depth.
PRODUCT_NUMBERS = 10

Routine: TypeAlias = Callable[[LLModule, LLType], None]  # Defines a module's one export, for an element type.


@dataclass(frozen=True)
class Matrix:
    """A pointer to float32 or float64, and strides in elements, which may be negative or zero."""

    pointer: LLValue
    row_stride: Index
    column_stride: Index
    batch_strides: Sequence[Index] = ()

    @property
    def element(self) -> LLType:
        assert self.pointer.type.pointee is not None
        return self.pointer.type.pointee

    @property
    def arguments(self) -> tuple[LLValue, Index, Index]:
        return self.pointer, self.row_stride, self.column_stride

    def at(self, row: Index, column: Index) -> LLValue:
        return self.pointer + row * self.row_stride + column * self.column_stride

    def starting_at(self, row: Index, column: Index) -> Self:
        return replace(self, pointer=self.at(row, column))

    def transposed(self) -> Self:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)


def tile_vectors(module: LLModule) -> int:
    """The vectors in one row of a tile, whose sums must fit in registers beside a row of B."""
    return module.target.vector_registers // 8


def tile_width(module: LLModule, element: LLType) -> int:
    return tile_vectors(module) * module.lanes(element)


@contextmanager
def panels(fn: LLFunction, element: LLType, n: LLValue) -> Iterator[tuple[LLValue, LLValue]]:
    """Loop over the first column and the width of each tile, given at least a vector of columns.

    No tile is narrower than a vector, so overlapping vectors can cover each one exactly, without masks.
    """
    lanes, full = fn.module.lanes(element), tile_width(fn.module, element)
    start = fn.variable(0)
    with fn.loop() as leave_if:
        column = start.value
        left = n - column
        width = fn.select(left <= full, left, minimum(left - lanes, full))
        yield column, width
        start.value = column + width
        leave_if(width.eq(left))


def vector_offsets(width: LLValue, lanes: int, vectors: int) -> list[Index]:
    return [0, *(minimum(index * lanes, width - lanes) for index in range(1, vectors))]


def shared(fn: LLFunction, define: Routine, element: LLType) -> LLValue:
    """The address of the one function that `define` exports, which is compiled on its first use in the process."""
    code = linking.library(fn.module.target, define, element)
    fn.module.imports.update(code.addresses)
    (name,) = code.addresses
    return fn.symbol(name)


@contextmanager
def exported(module: LLModule, name: str, element: LLType, parameters: Sequence[LLType]) -> Iterator[LLFunction]:
    with module.function(f"tostatic.{name}.{element.mangled}", None, parameters, export=True) as fn:
        yield fn


@dataclass(frozen=True)
class Product:
    """C = A B, or C += A B if `accumulate` is not zero: the arguments of every kernel."""

    a: Matrix
    b: Matrix
    c: Matrix
    m: Index
    n: Index
    k: Index
    accumulate: Index

    @classmethod
    def of(cls, pointers: Sequence[LLValue], numbers: Sequence[Index]) -> Self:
        a, b, c = (Matrix(pointer, numbers[2 * i], numbers[2 * i + 1]) for i, pointer in enumerate(pointers))
        return cls(a, b, c, *numbers[6:])

    @property
    def pointers(self) -> list[LLValue]:
        return [self.a.pointer, self.b.pointer, self.c.pointer]

    @property
    def numbers(self) -> list[Index]:
        strides = [stride for x in (self.a, self.b, self.c) for stride in (x.row_stride, x.column_stride)]
        return [*strides, self.m, self.n, self.k, self.accumulate]

    def run(self, kernel: LLValue) -> None:
        kernel.fn.call(kernel, None, *self.pointers, *self.numbers)


@contextmanager
def kernel(module: LLModule, name: str, element: LLType) -> Iterator[tuple[LLFunction, Product]]:
    with exported(module, name, element, [element.pointer] * 3 + [I64] * PRODUCT_NUMBERS) as fn:
        yield fn, Product.of(fn.arguments[:3], fn.arguments[3:])


def on_stack(fn: LLFunction, element: LLType, items: Sequence[Index]) -> LLValue:
    start = fn.stack(element, len(items))
    for position, item in enumerate(items):
        start[position] = item
    return start
