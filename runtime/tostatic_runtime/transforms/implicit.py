"""The op that gives a root its derivative by the implicit function theorem, whatever found that root.

If `residual(x, p) == 0` and `J` is the residual's Jacobian in `x`, then `dx = -inv(J) @ d residual / dp @ dp`. So the
tangent rule pushes `dp` forward through the residual to a `t`, and solves `J @ u == -t`. The gradient rule solves
`J.T @ u == -g`, and pulls `u` back through the residual to `p`. Either `u` is the root of a linear residual, and gets
this op in turn. So no derivative of any order goes through a solver's iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import GradientError
from ..ir import CALL, Block, ComplexRule, Descriptor, Function, Node, Op, Program, Schema, Value, active
from ..ir.schema import of_type
from ..ops.backward.gradients import zeros_like
from ..ops.primitives.conversion import track
from ..ops.primitives.effects import message_text
from ..ops.staging.symbolic import Staging, Symbolic
from ..passes.rewrites import rewrite
from .jvp.forward import Tangent, jvp
from .jvp.rules import READ_MASKS, RULES, Push, refusal_in
from .reverse_mode import pull_back_inside
from .vjp.reverse import Gradient

_Product = Callable[[Staging, Any, Sequence[Any]], Any]  # of a vector and a Jacobian at these operands; None for zeros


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


def _pulled_back(
    staging: Staging, residual: Function, operands: Sequence[Any], wanted: Sequence[bool], u: Any
) -> list[Any]:
    """For each operand of the residual that is wanted, its gradient or None, given `u` for the residual's."""
    lifted = list(map(staging.lift, operands))
    with staging.inside(Block()) as block:
        own = [track(x, tracking=x.type.tracking).value if on else x for x, on in zip(lifted, wanted, strict=True)]
        seed = _applied(staging, residual, *own).value, Gradient(u.value)
    found = iter(pull_back_inside(block, [seed], [x for x, on in zip(own, wanted, strict=True) if on]))
    staging.block.nodes += block.nodes
    return [Symbolic(g.value) if on and (g := next(found)) else None for on in wanted]


def _pushed_forward(
    staging: Staging, residual: Function, operands: Sequence[Any], seeds: Mapping[Value, Tangent]
) -> Symbolic:
    with staging.inside(Block()) as block:
        result = _applied(staging, residual, *operands)
    (tangent,) = jvp(block, seeds, [result.value])
    staging.block.nodes += block.nodes
    return Symbolic(tangent)


def _defined(name: str, like: Sequence[Any], body: Callable[..., Symbolic]) -> Function:
    """A function of values like these, whose result is like the first. `body` takes a builder, and those."""
    types = [x.type for x in like]
    function, staging = Function.declare(name, types, types[:1]), Staging()
    with staging.active():
        return staging.define(function, lambda *args: [body(staging, *map(Symbolic, args)).value])


def _linear_root(
    staging: Staging, product: _Product, solvers: Sequence[Function], g: Any, x: Any, p: Sequence[Any]
) -> Any:
    """The `u` with `product(u) + g == 0`. `solvers` invert that product at `(x, *p)`, and its transpose."""
    operands = [_applied(staging, solvers[0], x, -g, *p), g, x, *p]

    def linear(staging: Staging, u: Any, g: Any, x: Any, *p: Any) -> Any:
        try:
            found = product(staging, u, [x, *p])
        except GradientError as error:  # which only a higher derivative reaches
            staging.raise_when_reached(error)
            found = None
        return (zeros_like(u) if found is None else found) + g

    def solver(function: Function) -> Function:
        like = [operands[0], *operands]
        return _defined(function.name, like, lambda staging, u, b, g, x, *p: _applied(staging, function, x, b, *p))

    solve, transposed = map(solver, solvers)
    return implicit(*operands, residual=_defined("linear", operands, linear), solve=solve, transposed=transposed)


def _gradient(wanted: Sequence[bool], g: Any, x: Any, start: Any, *given: Any, **functions: Function) -> list[Any]:
    staging, residual = active.tracer, functions["residual"]
    assert isinstance(staging, Staging), "only programs have this op"
    p = [Symbolic(staging.lift(each)) for each in given]

    def product(staging: Staging, u: Any, operands: Sequence[Any]) -> Any:
        return _pulled_back(staging, residual, operands, [True, *[False] * len(p)], u)[0]

    u = _linear_root(staging, product, [functions["transposed"], functions["solve"]], g, x, p)
    return _pulled_back(staging, residual, [x, *p], [False, *wanted[1:]], u)


def _tangent(push: Push) -> list[Any]:
    residual, solve, transposed = (push.node.attrs[name] for name in ("residual", "solve", "transposed"))
    if refusal := refusal_in(solve.body):
        raise GradientError(message_text(refusal))
    p = list(map(Symbolic, push.node.inputs[1:]))
    rows = zip(p, push.tangents[1:], push.masks[1:], strict=True)
    seeds = {x.value: Tangent(t.value, None if m is None else m.value) for x, t, m in rows if t is not None}

    def product(staging: Staging, u: Any, operands: Sequence[Any]) -> Any:
        return _pushed_forward(staging, residual, operands, {operands[0].value: Tangent(u.value)})

    t = _pushed_forward(push.staging, residual, [push.out, *p], seeds)
    return [_linear_root(push.staging, product, [solve, transposed], t, push.out, p)]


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
RULES[implicit] = _tangent
READ_MASKS.add(implicit)


@rewrite(implicit)
def forget_residual(node: Node) -> Value:
    return node.inputs[0]
