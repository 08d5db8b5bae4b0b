"""The tangent of one op. Few ops need a rule of their own.

- A linear op is applied to the tangents.
- An elementwise op multiplies by its partial derivatives, which its gradient rule does too.
- Any other gradient rule is a linear function of the gradient that arrives, and the tangent rule is its transpose. So
  reverse mode derives it: from `g -> solve(a.T, g)` it makes `t -> solve(a, t)`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...custom.calls import CustomCall, custom
from ...errors import GradientError
from ...ir import Block, ComplexRule, Node, Op, Value
from ...ops.backward.gradients import add_gradient, operand_gradients, zeros_like
from ...ops.backward.unused import has_pole
from ...ops.operands.queries import dims_of, is_complex
from ...ops.primitives.conversion import cast, overwrite, track
from ...ops.primitives.effects import check
from ...ops.primitives.elementwise import UFUNCS, where
from ...ops.primitives.linalg import expm
from ...ops.primitives.reductions import matmul, norm
from ...ops.primitives.shapes import broadcast
from ...ops.staging.symbolic import Staging, Symbolic, rule_operand
from ...passes import remove_dead_code
from ..reverse_mode import pull_back_inside
from ..vjp.reverse import Gradient

_KINKED_AT_ZERO = {norm, *(UFUNCS[ufunc] for ufunc in (np.absolute, np.fabs, np.hypot))}


class Push(NamedTuple):
    """One op in a forward pass."""

    staging: Staging
    node: Node
    tangents: Sequence[Any]  # for each operand; None stands for zeros
    masks: Sequence[Any]  # which elements of each tangent may be other than zero; None if all may
    needed: Sequence[bool]  # for each result

    @property
    def operands(self) -> list[Any]:
        return list(map(rule_operand, self.node.inputs))

    @property
    def out(self) -> Any:
        results = tuple(map(Symbolic, self.node.outputs))
        return results if self.node.op.many else results[0]

    def only(self, k: int) -> Push:
        """With the tangent of just this operand."""
        return self._replace(tangents=[t if j == k else None for j, t in enumerate(self.tangents)])


def result_tangents(push: Push) -> Sequence[Any]:
    """For each result a tangent of its shape, or None for zeros."""
    op = push.node.op
    is_linear = op.linear and not (op.elementwise and len(push.tangents) > 1)
    found = RULES.get(op, _linear if is_linear else _elementwise if op.elementwise else _transposed)(push)
    return [_kinked(found[0], push.out)] if op in _KINKED_AT_ZERO else found


def _kinked(tangent: Any, out: Any) -> Any:
    """Where `out` is 0 this tangent is only a convention. The pole of a root makes its own slope there NaN."""
    marked = tangent + np.sqrt(np.where(out == 0, out, 1))
    return overwrite(marked, cast(tangent, dtype=marked.dtype, kind=marked.kind))


def applied_to(node: Node, given: Sequence[Any], zero: Callable[[Any], Any]) -> Any:
    """A node's op on `given` in the place of its float operands. `zero(operand)` stands for one that is None."""
    pairs = zip(map(Symbolic, node.inputs), given, strict=True)
    return node.op(
        *(x if x.dtype.kind not in "fc" else zero(x) if new is None else new for x, new in pairs), **node.attrs
    )


def _linear(push: Push) -> list[Any]:
    return [applied_to(push.node, push.tangents, zeros_like)]


def _elementwise(push: Push) -> list[Any]:
    terms = [_term(push, k) for k, tangent in enumerate(push.tangents) if tangent is not None]
    total = functools.reduce(add_gradient, terms)
    return [total if total is None or dims_of(total) == dims_of(push.out) else broadcast(total, *push.out.shape)]


def _term(push: Push, k: int) -> Any:
    """The share of one operand of an elementwise op."""
    op, operands = push.node.op, push.operands
    if op.gradient is None or (any(map(is_complex, [push.out, operands[k]])) and not _is_holomorphic(op)):
        (term,) = _transposed(push.only(k))
    else:
        wanted = [j == k for j in range(len(operands))]
        term = op.gradient(wanted, push.tangents[k], push.out, *operands, **push.node.attrs)[k]
    is_masked = term is not None and push.masks[k] is not None and has_pole(op, operands, k)
    return where(push.masks[k], term, 0) if is_masked else term


def _is_holomorphic(op: Op) -> bool:
    return ComplexRule.HOLOMORPHIC in op.on_complex


def _transposed(push: Push) -> list[Any]:
    staging, node, wanted = push.staging, push.node, [tangent is not None for tangent in push.tangents]
    if node.op.communicates:
        raise _no_rule(node)
    with staging.inside(Block()) as block:
        g = tuple(zeros_like(Symbolic(y)) if on else None for y, on in zip(node.outputs, push.needed, strict=True))
        found = operand_gradients(node.op, wanted, g if node.op.many else g[0], push.out, push.operands, node.attrs)
        pairs = [(add_gradient(None, x), t) for x, t in zip(found, push.tangents, strict=True) if x is not None]
        seeds = [(staging.lift(x), Gradient(t.value)) for x, t in pairs]
    against: list[Value] = [x.value for x in g if x is not None]
    results = pull_back_inside(block, seeds, against)
    block.yields = [result.value for result in results if result]
    remove_dead_code(block)
    if refusal_in(block):
        raise _no_rule(node)
    staging.block.nodes += block.nodes
    by_result = iter(results)
    return [Symbolic(result.value) if on and (result := next(by_result)) else None for on in push.needed]


def refusal_in(block: Block) -> Node | None:
    """The node that stands for a missing rule, and raises when it is reached."""
    checks = (node for node in block.walk() if node.op is check and node.attrs["error"] is GradientError)
    return next((node for node in checks if node.inputs[0].constant is not None and not node.inputs[0].constant), None)


def _no_rule(node: Node) -> GradientError:
    name = node.op.label(node.attrs)
    define = f"define one with @{name}.jvp, or " if node.op is custom else ""
    cure = f'{define}use reverse mode: `ts.vjp`, or `ts.jacobian(..., mode="reverse")`.'
    return GradientError(f"`{name}` has no rule for forward mode.", cure)


def _product(push: Push) -> list[Any]:
    (a, b), (for_a, for_b) = push.operands, push.tangents
    terms = [matmul(x, y) for x, y in ((for_a, b), (a, for_b)) if x is not None and y is not None]
    return [functools.reduce(operator.add, terms)]


def _exponential(push: Push) -> Sequence[Any]:
    """Its gradient is its derivative at the transpose. Transposing that rule would take a matrix of twice the size."""
    assert expm.gradient
    return expm.gradient([True], push.tangents[0], push.out, push.operands[0].mT)


def _custom(push: Push) -> Sequence[Any]:
    call = CustomCall(**push.node.attrs)
    if call.op.tangent:
        return call.tangents(push.tangents, push.out, push.operands)
    if call.op.gradient is None:
        raise _no_rule(push.node)
    return _transposed(push)


RULES: dict[Op, Callable[[Push], Sequence[Any]]] = {
    matmul: _product,
    expm: _exponential,
    custom: _custom,
    **dict.fromkeys([track, overwrite], lambda push: push.tangents[:1]),
}
READ_MASKS: set[Op] = set()  # the ops whose own rule may meet a pole
