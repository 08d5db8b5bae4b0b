"""Turns an error record into an exception. A node's is NumPy's own: its kernel is run on stand-in operands."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from .....errors import in_units, located
from .....ir import WHILE, Descriptor, Dim, Kind, Program, conform, sizes
from ....interpreter import run_kernel
from ....loops.ir.arrays import LazyArray
from ....loops.ir.expressions import Access, Buffer, Expr, Immediate, Polynomial, Scalar, wrapped
from ....loops.ir.statements import FixedError, Name, Passed
from ...emit.environment import FailureSite
from ...math.elements import HALF
from .allocator import new_capsule
from .lists import NativeList, words_at
from .objects import OUT_OF_MEMORY


def raise_failure(program: Program, sites: Sequence[FailureSite], address: int) -> NoReturn:
    if (number := words_at(address, 1)[0]) == OUT_OF_MEMORY:
        raise _memory_error(program, *words_at(address + 8, 2))
    site = sites[number]
    record, cause = _ErrorRecord(site, address + 8), site.cause
    if isinstance(cause, FixedError):
        numbers = [record.number(argument) for argument in site.arguments]
        raise located(cause.error(cause.message.format(*numbers)), cause.source)
    try:
        run_kernel(cause, [*map(record.operand, site.arguments, [value.type for value in cause.inputs])])
    except BaseException as error:
        raise located(error, cause.source) from None
    raise located((*cause.errors, ValueError)[0](f"invalid operands for {cause}"), cause.source)


def _memory_error(program: Program, refused: int, held: int) -> BaseException:
    if not 0 < refused < 2**62:
        return MemoryError(f"An array in `{program.name}` has more elements than any memory holds.")
    text = f"Unable to allocate {in_units(refused)} for an array in `{program.name}`, which holds {in_units(held)}."
    loops = [node for node in program.body.walk() if node.op is WHILE and not node.reassoc]
    growing = [node for node in loops if any(value.type.kind is Kind.LIST for value in node.outputs)]
    if held < refused or not growing:
        return MemoryError(text)
    lines = ", ".join(dict.fromkeys(str(node.source) for node in growing))
    text += f" It keeps values from each iteration at {lines}, in a list or for a gradient."
    text += " For a gradient, `.explain()` says which, and a lower `gradient_memory` recomputes more."
    return located(MemoryError(text), growing[0].source)


class _ErrorRecord:
    """Evaluates the operands of a check, from the values that their names had."""

    def __init__(self, site: FailureSite, address: int) -> None:
        self.positions, self.address = site.words, address

    def operand(self, item: Passed, type: Descriptor) -> Any:
        if isinstance(item, Buffer):
            return tuple(NativeList(new_capsule(self._words(item)[0], None, None), type))
        shape, expr = ([*map(self._dim, item.shape)], item.expr) if isinstance(item, LazyArray) else ([], item)
        if isinstance(expr, Access) and expr.buffer and expr.dtype.hasobject:
            return ctypes.cast(self._words(expr.buffer)[0], ctypes.py_object).value
        if isinstance(expr, Access):
            return conform(self._copied(expr, shape), type.kind)
        # Writable, so that a store fails for the reason that it should.
        return conform(np.ndarray(shape, expr.dtype, np.array(self.number(expr)), strides=[0] * len(shape)), type.kind)

    def number(self, expr: Expr) -> Any:
        if isinstance(expr, Immediate):
            return expr.value
        if isinstance(expr, Polynomial):
            return np.int64(self._dim(expr.size))
        assert isinstance(expr, Scalar)
        words = np.array(self._words(expr.atom, 1 + (expr.dtype.kind == "c")))
        if expr.dtype == HALF:
            return words.astype(np.uint16).view(HALF)[0]
        return words.view({"f": np.float64, "c": np.complex128}.get(expr.dtype.kind, np.int64)).astype(expr.dtype)[0]

    def _copied(self, view: Access, shape: Sequence[int]) -> np.ndarray[Any, Any]:
        assert view.buffer is not None
        width = view.dtype.itemsize
        start = self._words(view.buffer)[0] + self._dim(view.offset) * width
        first = np.ctypeslib.as_array((ctypes.c_uint8 * width).from_address(start)).view(view.dtype)
        return np.lib.stride_tricks.as_strided(first, shape, [self._dim(step) * width for step in view.strides]).copy()

    def _dim(self, dim: Dim) -> int:
        return wrapped(sizes.evaluate(dim, lambda atom: self._words(atom)[0]))

    def _words(self, name: Name, count: int = 1) -> list[int]:
        return list(words_at(self.address + 8 * self.positions[name], count))
