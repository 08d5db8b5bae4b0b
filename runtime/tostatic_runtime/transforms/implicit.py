"""The op that gives a root its derivative by the implicit function theorem, whatever found that root.

If `residual(x, p) == 0` and `J` is the residual's Jacobian in `x`, then `dx = -inv(J) @ d residual / dp @ dp`. So the
gradient rule solves `J.T @ u == -g`, and pulls `u` back through the residual to `p`. That `u` is the root of a linear
residual, and gets this op in turn. So no derivative of any order goes through a solver's iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..ir import CALL, Block, ComplexRule, Descriptor, Function, Node, Op, Program, Schema, Value, active
from ..ir.schema import of_type
from ..ops.backward.gradients import zeros_like
from ..ops.primitives.conversion import track
from ..ops.staging.symbolic import Staging, Symbolic
from ..passes.rewrites import rewrite
from .reverse_mode import pull_back_inside
from .vjp.reverse import Gradient


def private_copy(function: Function) -> Function:
    """Passes edit the functions that a program calls, so none of those may be one that this op holds."""
    return Function(function.name, Program(function.name, function.body).clone().body, function.results[:])


def _applied(staging: Staging, function: Function, *operands: Any) -> Symbolic:
    """The user's code keeps its checks, even in a backward program."""
    values, checked, source = list(map(staging.lift, operands)), staging.checked, staging.source
    staging.checked, function = True, private_copy(function)
    if function.can_be_inlined:
        (result,) = staging.replay(function.body, values)
    else:
        (result,) = staging.replay_node(Node(CALL, values, {"callee": function}), {})
    staging.checked, staging.source = checked, source
    return Symbolic(result)


def _pulled_back(staging: Staging, residual: Function, operands: Sequence[Any], wanted: Sequence[bool], u: Any) -> Any:
    """For each operand of the residual that is wanted, its gradient or None, given `u` for the residual's."""
    lifted = list(map(staging.lift, operands))
    with staging.inside(Block()) as block:
        own = [track(x, tracking=x.type.tracking).value if on else x for x, on in zip(lifted, wanted, strict=True)]
        seed = _applied(staging, residual, *own).value, Gradient(u.value)
    found = iter(pull_back_inside(block, [seed], [x for x, on in zip(own, wanted, strict=True) if on]))
    staging.block.nodes += block.nodes
    return [Symbolic(g.value) if on and (g := next(found)) else None for on in wanted]


def _defined(name: str, like: Sequence[Any], body: Callable[..., Symbolic]) -> Function:
    """A function of values like these, whose result is like the first. `body` takes a builder, and those."""
    types = [x.type for x in like]
    function, staging = Function.declare(name, types, types[:1]), Staging()
    with staging.active():
        return staging.define(function, lambda *args: [body(staging, *map(Symbolic, args)).value])


def _adjoint_problem(operands: Sequence[Any], residual: Function, solve: Function, transposed: Function) -> Any:
    """The attributes of `implicit(u, g, x, *p)`, for the `u` with `J.T @ u + g == 0`."""

    def linear(staging: Staging, u: Any, g: Any, x: Any, *p: Any) -> Any:
        product = _pulled_back(staging, residual, [x, *p], [True, *[False] * len(p)], u)[0]
        return (zeros_like(u) if product is None else product) + g

    def solver(function: Function) -> Function:
        like = [operands[0], *operands]
        return _defined(function.name, like, lambda staging, u, b, g, x, *p: _applied(staging, function, x, b, *p))

    return {"residual": _defined("adjoint", operands, linear), "solve": solver(transposed), "transposed": solver(solve)}


def _gradient(wanted: Sequence[bool], g: Any, x: Any, start: Any, *given: Any, **functions: Function) -> list[Any]:
    staging = active.tracer
    assert isinstance(staging, Staging), "only programs have this op"
    p = [Symbolic(staging.lift(each)) for each in given]
    operands = [_applied(staging, functions["transposed"], x, -g, *p), g, x, *p]
    u = implicit(*operands, **_adjoint_problem(operands, **functions))
    return _pulled_back(staging, functions["residual"], [x, *p], [False, *wanted[1:]], u)


def _fits(x: Descriptor, *p: Descriptor, residual: Function, solve: Function, transposed: Function) -> bool:
    def takes(function: Function, *types: Descriptor) -> bool:
        declared, found = [*function.parameters, *function.results], [*types, x]
        return len(declared) == len(found) and all(map(Descriptor.is_like, declared, found))

    return x.dtype.kind == "f" and takes(residual, x, *p) and takes(solve, x, x, *p) and takes(transposed, x, x, *p)


# `implicit(x, *p)` gives the vector `x`, with no gradient to that operand. Its functions run only in a derivative:
# `residual(x, *p)`, and `solve(x, b, *p)` and `transposed(x, b, *p)`, which give `inv(J) @ b` and `inv(J.T) @ b`.
implicit: Op = Op(
    "implicit",
    lambda x, *p, **_: x,
    lambda x, *p, **_: x,
    _gradient,
    decomposition=lambda x, *p, **_: x,
    on_complex=ComplexRule.ADJOINT,
    schema=Schema("v(N|l)*", dict.fromkeys(["residual", "solve", "transposed"], of_type(Function)), holds=_fits),
)


@rewrite(implicit)
def forget_residual(node: Node) -> Value:
    return node.inputs[0]
