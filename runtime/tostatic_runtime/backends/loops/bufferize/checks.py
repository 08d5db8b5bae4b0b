"""Checks that raise a node's own error, which the host finds by running the node's kernel on operands like its own."""

from __future__ import annotations

from collections.abc import Mapping

from ....ir import Kind, Value
from ..ir.arrays import LazyArray
from ..ir.expressions import Buffer, Condition, Uniform, all_of, immediate
from ..ir.statements import Passed
from .scope import BlockScope


def check(scope: BlockScope, *conditions: Condition) -> None:
    """Raise the current node's error unless all hold, if it may have one."""
    if (condition := all_of(*conditions)) is not True and scope.node and scope.node.errors:
        require(scope, condition)


def require(
    scope: BlockScope, condition: Condition, samples: Mapping[Value, Uniform | LazyArray] | None = None
) -> None:
    """Unless `condition` holds, raise what the current node's kernel does on stand-ins for its operands.

    A stand-in has its operand's shape. It is filled with the sample given for it, or an integer's own value, or 0.
    A sample may also be a whole stored array.
    """
    if condition is not True:
        assert scope.node is not None
        stand_ins = [_stand_in(scope, value, (samples or {}).get(value)) for value in scope.node.inputs]
        scope.builder.check(condition, scope.node, stand_ins)


def _stand_in(scope: BlockScope, value: Value, sample: Uniform | LazyArray | None) -> Passed:
    held = scope.values[value]
    if isinstance(held, Buffer) or value.type.kind is Kind.OBJECT:
        return held
    if sample is None and isinstance(held.expr, Uniform) and held.dtype.kind in "biu":
        sample = held.expr
    return sample if isinstance(sample, LazyArray) else LazyArray(held.shape, sample or immediate(0, held.dtype))
