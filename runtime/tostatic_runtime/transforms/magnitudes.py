"""Differentiates `abs(z) ** 2` as `z.real ** 2 + z.imag ** 2`.

The square is smooth at 0 although `abs` is not, so by the chain rule its second derivative there would be NaN. An
amplitude that starts at exactly 0 is common. The gradient also needs no root or quotient this way.
"""

from __future__ import annotations

import numpy as np

from ..ir import Kind, Node, Tracking, Value
from ..ops.operands.queries import constant_of
from ..ops.primitives.conversion import cast, detach, overwrite
from ..ops.primitives.elementwise import UFUNCS, multiply, power
from ..ops.primitives.parts import squared_magnitude
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Symbolic


def complex_squared_by(node: Node) -> Value | None:
    """`z`, if the node is `abs(z) ** 2`. The gradient of a Tensor `abs(z)` may be asked for, so that does not count."""
    if node.op is power:
        is_square = constant_of(Symbolic(node.inputs[1])) == 2
    else:
        is_square = node.op is UFUNCS[np.square] or (node.op is multiply and node.inputs[0] is node.inputs[1])
    length = node.inputs[0].producer if is_square and node.inputs[0].type.tracking is Tracking.PLAIN else None
    if length and length.op is UFUNCS[np.absolute] and length.inputs[0].type.dtype.kind == "c":
        return length.inputs[0]
    return None


def with_smooth_gradient(node: Node, z: Value) -> list[Node]:
    """Nodes that give the same value."""
    dtype = node.output.type.dtype
    with staged_for(node) as staging:
        square = node.op(*(detach(Symbolic(x), tracking=Tracking.PLAIN) for x in node.inputs), **node.attrs)
        both = (cast(x, dtype=dtype, kind=Kind.ARRAY) for x in (squared_magnitude(Symbolic(z)), square))
        staging.give(node.output, overwrite(*both))
    return staging.block.nodes
