"""`ts.jacobian` in a trace: the derivative along each vector of a basis, with the function itself run once.

Forward mode takes a basis of the inputs, and carries all its tangents at once. Reverse mode takes a basis of the
outputs, and maps the backward code over it. A complex element has two basis vectors, 1 and 1j.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir import Kind, sizes
from tostatic_runtime.ir.sizes import Atom
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.indexing import keep_axes
from tostatic_runtime.ops.primitives.shapes import iota, reshape
from tostatic_runtime.signature.overlap import data_of
from tostatic_runtime.transforms.jvp.forward import Tangent

from ..boundary.environment import current_environment
from ..semantics.replacements import replaces
from ..state.arrays import Traced
from ..state.trace import current
from ..static_callable import Transform
from .batching import map_rows
from .differentiation import InTheTrace, by_case
from .gradients import custom_ops

_NO_FORWARD_MODE = "some op has no rule for forward mode"
_ANY_SIZE = 1000  # the guess for a size that only the running program knows


class _Basis:
    """The unit vectors of some arrays, numbered through all of them."""

    def __init__(self, arrays: Sequence[Traced]) -> None:
        self.arrays = arrays
        self.sizes = [math.prod(x.shape) for x in arrays]
        counts = (size * 2 if x.dtype.kind == "c" else size for x, size in zip(arrays, self.sizes, strict=True))
        *self.starts, self.count = itertools.accumulate(counts, initial=0)

    def vectors(self, numbers: Any) -> list[tuple[Any, Any]]:
        """Each array's part of the vectors with these numbers, and the mask of its non-zero elements."""
        found = []
        for x, start, size in zip(self.arrays, self.starts, self.sizes, strict=True):
            places = reshape(iota(size), *x.shape) + start
            own = keep_axes(numbers, tuple(range(1, x.ndim + 1))) if np.ndim(numbers) else numbers
            mask = own == places
            vector = mask.astype(x.dtype)
            if x.dtype.kind == "c":
                is_imaginary = own == places + size
                vector, mask = np.where(is_imaginary, x.dtype.type(1j), vector), mask | is_imaginary
            found.append((vector, mask))
        return found

    def rows_of(self, k: int, rows: Any) -> Any:
        """From a row for each vector, those of one array, with its axes in the place of the first."""
        x, start, size = self.arrays[k], self.starts[k], self.sizes[k]
        own = rows[start : start + size]
        own = own + 1j * rows[start + size : start + 2 * size] if x.dtype.kind == "c" else own
        return reshape(own, *x.shape, *rows.shape[1:])


@replaces(Transform.JACOBIAN)
def _jacobian(fn: Any, argnums: Any, has_aux: bool, mode: str, /, *args: Any, **kwargs: Any) -> Any:
    def run(args: Sequence[Any]) -> Any:
        call = InTheTrace("jacobian", fn, argnums, has_aux)
        with call.evaluating(args, kwargs) as result:
            blocks = _blocks(call, call.outputs_of(result)[0], mode)
            found = call.for_value(list(map(call.for_arguments, blocks)), as_tangents=False)
            return call.finish((found, call.parts(result)[1]) if has_aux else found)

    return by_case(run, args, InTheTrace("jacobian", fn, argnums, has_aux).positions(len(args)))


def _blocks(call: InTheTrace, outputs: Sequence[Traced], mode: str) -> list[list[Any]]:
    """For each output, its derivative by each input."""
    trace, inputs = current(), call.given
    if all(any(x.dtype.kind == "c" for x in side) for side in (inputs, outputs)):
        raise GradientError(
            "Complex results have no Jacobian matrix in complex arguments unless they are holomorphic, and the "
            "gradient that a Hessian differentiates never is.",
            "pass the real and imaginary parts as two arguments, or take `ts.jvp` along each direction.",
        )
    no_forward_mode = _NO_FORWARD_MODE, getattr(call.fn, "__qualname__", None)
    is_forward = mode == "forward"
    if mode == "auto" and no_forward_mode not in trace.specialised:
        is_forward = _has_only_forward_rule(call) or _prefers_forward(inputs, outputs)
    with trace.unchecked():
        try:
            blocks = _forward(call, outputs, is_strict=mode == "auto") if is_forward else _reverse(call, outputs)
        except GradientError:
            if is_forward and mode == "auto":
                trace.require_specialised(no_forward_mode)
            raise
        rows = zip(outputs, blocks, strict=True)
        return [[_owned(block, y, x) for x, block in zip(inputs, row, strict=True)] for y, row in rows]


def _owned(block: Any, y: Traced, x: Traced) -> Any:
    dtype = np.promote_types(x.dtype, y.dtype) if y.dtype.kind in "fc" else x.dtype
    return cast(block, dtype=dtype, kind=Kind.ARRAY if block.ndim else Kind.SCALAR)


def _forward(call: InTheTrace, outputs: Sequence[Traced], is_strict: bool) -> list[list[Any]]:
    basis = _Basis(call.given)
    numbers = iota(np.maximum(basis.count, 1))  # with no inputs, one direction that moves nothing
    seeds = [Tangent(vector.value, mask.value) for vector, mask in basis.vectors(numbers)]
    tangents = call.tangents(seeds, outputs, current().lift(numbers.shape[0]), is_strict)

    def block(k: int, tangent: Any) -> Any:
        own = range(call.given[k].ndim)
        return np.moveaxis(basis.rows_of(k, tangent), own, [axis - len(own) for axis in own])

    return [[block(k, tangent) for k in range(len(seeds))] for tangent in tangents]


def _reverse(call: InTheTrace, outputs: Sequence[Traced]) -> list[list[Any]]:
    basis = _Basis(outputs)

    def row(number: Any) -> list[Any]:
        vectors, masks = zip(*basis.vectors(number), strict=True)
        seeds = list(zip(outputs, vectors, strict=True))
        return call.gradients(seeds, is_last=True, masks=[mask.value for mask in masks])

    if isinstance(basis.count, int) and basis.count == 1:
        ones = [(y, np.ones_like(y)) for y in outputs]
        rows = [keep_axes(gradient, (0,)) for gradient in call.gradients(ones, is_last=True)]
    else:
        rows = map_rows(basis.count, row) if outputs else []
    return [[basis.rows_of(j, each) for each in rows] for j in range(len(outputs))]


def _has_only_forward_rule(call: InTheTrace) -> bool:
    """Whether some custom op in the function has a rule for forward mode, and no gradient."""
    return any(op.tangent and not op.gradient for op in custom_ops(call.nodes))


def _prefers_forward(inputs: Sequence[Traced], outputs: Sequence[Traced]) -> bool:
    """Whether it takes no more passes. Either mode is right, so run-time sizes are taken to be as in this call."""
    examples: dict[Atom | None, int] = {}
    for each in current_environment().inputs.all:
        if each.buffer and each.value.type.is_integer:
            examples[sizes.atom_of(each.value.type.known or 0)] = int(data_of(each.example))
        elif each.buffer:
            examples |= zip(map(sizes.atom_of, each.value.type.shape), np.shape(each.example), strict=True)

    def guess(atom: Atom) -> int:
        operands = (abs(sizes.evaluate(dim, guess)) for dim in atom.operands if dim is not None)
        return examples[atom] if atom in examples else max(operands, default=_ANY_SIZE)

    def count(arrays: Sequence[Traced]) -> int:
        return sizes.evaluate(sum(sizes.product(x.type.shape) for x in arrays), guess)

    return count(inputs) <= count(outputs)
