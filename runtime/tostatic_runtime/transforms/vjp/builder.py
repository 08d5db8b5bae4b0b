"""The builder of backward code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...analysis.nesting import Nesting
from ...ir import Attrs, Op, Value
from ...ops.primitives.lists import list_sizes
from ...ops.primitives.shapes import size
from ...ops.staging.symbolic import Staging
from ..residual_nodes import residual, residual_size


class BackwardBuilder(Staging):
    """Its ops may take any forward value as an operand: one that is out of scope becomes an abstract residual."""

    def __init__(self, forward: Nesting) -> None:
        super().__init__()
        self.forward = forward
        self.checked, self.reassoc, self.finite = False, True, True

    def stage(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Value]:
        if op in (size, list_sizes) and (value := super().lift(operands[0])) in self.forward:
            results = self.emit(op, [value], attrs)  # for the descriptor
            request = self.block.nodes[-1]
            request.op, request.inputs, request.attrs = residual_size, [], {"of": value, "axis": attrs.get("axis")}
            return results
        return super().stage(op, operands, attrs)

    def lift(self, operand: Any) -> Value:
        value = super().lift(operand)
        if value.constant is not None and value in self.forward:
            return self.const(value.constant)
        if self.forward.is_inner(value):
            return self.append(residual, [], {"of": value}).add_output(value.type, value.name)
        return value
