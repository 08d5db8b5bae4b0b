"""Integer ops as polynomials, and induction variables.

The polynomial of a node agrees with its int64 result modulo 2**64. The two are equal if the node `never_wraps` and its
operands' polynomials are exact, or if `Ranges.is_exact` says so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import INT, Dim, Kind, LoopCarry, Node, Op, Value, sizes
from ..ops.primitives.conversion import cast, track
from ..ops.primitives.elementwise import add, maximum, minimum, subtract
from .ranges import Ranges

# The ops that give one of their operands. Those that do arithmetic have `Op.on_integers`.
_SELECTING: dict[Op, Callable[..., Dim]] = {
    maximum: Ranges.maximum,
    minimum: Ranges.minimum,
    cast: lambda ranges, x: x,
    track: lambda ranges, x: x,
}


def is_int64(value: Value) -> bool:
    return value.type.is_integer and value.type.dtype == INT


def has_polynomial(node: Node) -> bool:
    """Whether it is an op on int64 scalars that `polynomial` knows."""
    is_known = node.op.on_integers is not None or node.op in _SELECTING
    return is_known and all(map(is_int64, [*node.inputs, *node.outputs]))


def polynomial(node: Node, operands: Sequence[Dim], ranges: Ranges) -> Dim | None:
    """The result of a node that `has_polynomial`, from those of its operands. None if it is too long to keep."""
    result: Dim = node.op.on_integers(*operands) if node.op.on_integers else _SELECTING[node.op](ranges, *operands)
    return result if sizes.is_short(result) else None


def never_wraps(node: Node) -> bool:
    """For a node that `has_polynomial`. Arithmetic on Python ints raises OverflowError where NumPy's would wrap."""
    return node.op in _SELECTING or node.output.type.kind is Kind.WEAK


def induction_step(carry: LoopCarry) -> int | None:
    """The constant by which each iteration advances a carry, as `i += 1` does. None unless there is one."""
    node = carry.next.producer
    if node is None or node.op not in (add, subtract) or not has_polynomial(node):
        return None
    first, second = node.inputs
    if node.op is add and second is carry.arg:
        first, second = second, first
    if first is not carry.arg or second.constant is None:
        return None
    return int(second.constant) if node.op is add else -int(second.constant)
