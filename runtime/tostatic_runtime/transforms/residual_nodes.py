"""Abstract residuals: the nodes by which backward code asks for forward values, without saying how to get them.

A value of a top-level block is simply in scope. One of an inner block is not, and differs from one execution of that
block to the next. So each backward `if`, `while` and `call` names the forward one that it reverses, and a request
inside it is for the execution that is being reversed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..ir import CALL, INT, Descriptor, Function, Node, Value, weak
from ..ir.op import InternalOp, structural
from ..ops.primitives.lists import list_sizes
from ..ops.primitives.shapes import size

# The forward value `of`.
residual = InternalOp("residual", structural, lambda of: of.type)


def _infer_size(of: Value, axis: int | None) -> Descriptor:
    return list_sizes.infer(of.type) if axis is None else size.infer(of.type, axis=axis)  # type: ignore[no-any-return]


# A size of the forward value `of`, whose data need not be kept for that. With no axis, it is its `list_sizes`.
residual_size = InternalOp("residual_size", structural, _infer_size)

# The number of iterations that the forward loop `of` made.
iteration_count = InternalOp("iteration_count", structural, lambda of: weak(INT))

# How many calls of its callee had begun before the forward call `of`.
call_number = InternalOp("call_number", structural, lambda of: weak(INT))

REQUESTS = residual, residual_size, iteration_count, call_number


class Reversal(NamedTuple):
    """Marks a backward region: its blocks reverse those of `forward`, and a loop's iterations go from last to first."""

    forward: Node
    reached: frozenset[Value]  # the results of `forward` that have a gradient whenever the backward region runs
    functions: Mapping[Function, Function] = {}  # if `forward` enters a recursion: the backward function of each

    def __repr__(self) -> str:
        return repr(self.forward)


def mark(backward: Node, reversal: Reversal | None) -> None:
    backward.attrs = {name: value for name, value in backward.attrs.items() if name != "reverses"}
    backward.attrs |= {"reverses": reversal} if reversal else {}


def reversal_of(node: Node) -> Reversal | None:
    return node.attrs.get("reverses") if node.blocks or node.op is CALL else None
