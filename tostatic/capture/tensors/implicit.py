"""`ts.implicit` in a trace: outlines the residual and its linear solvers as functions of one real vector."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime.eager import grad_enabled, vjp
from tostatic_runtime.errors import GradientError, UnsupportedError
from tostatic_runtime.ir import Block, Function, Kind, Value
from tostatic_runtime.ir.lifting import close_over, is_literal
from tostatic_runtime.ops.numpy.basics import without_gradient
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.draws import draw
from tostatic_runtime.ops.primitives.effects import host, print_
from tostatic_runtime.transforms.implicit import implicit, private_copy

from ..boundary.tracer import covering_of
from ..control.branches import RAISED, require, trace_block
from ..semantics import calls, operands
from ..semantics.provenance import adopted
from ..semantics.replacements import replaces
from ..state.arrays import Traced, handle
from ..state.trace import Trace, current
from ..static_callable import CaptureClosure, Transform
from .differentiation import differentiating, like
from .gradients import all_nodes
from .packing import as_traced, refuse_run_time_lists, settled


class _Packing:
    """Turns nested numbers and arrays into one real vector, and such a vector into values like them."""

    def __init__(self, solution: Any) -> None:
        leaves, self.structure = _flatten(solution)
        if not leaves or any(x.dtype.kind not in "fc" for x in leaves):
            raise TypeError("the solution of ts.implicit is a float, an array of floats, or a container of them")
        self.leaves = [handle(x.value) for x in leaves]
        self.dtype = np.result_type(*(np.finfo(x.dtype).dtype for x in leaves))

    def pack(self, tree: Any) -> Any:
        parts = ((x.real, x.imag) if x.dtype.kind == "c" else (x,) for x in _flatten(tree)[0])
        vectors = [np.ravel(part).astype(self.dtype) for part in itertools.chain(*parts)]
        return np.concatenate(vectors) if vectors else as_traced(np.zeros(0, self.dtype))

    def pack_alike(self, tree: Any, name: str) -> Any:
        """Of something that must be nested and shaped like the solution."""
        if (found := optree.tree_structure(tree)).num_leaves != len(self.leaves):
            raise TypeError(f"the {name} must be nested as the solution is, {self.structure}, but is {found}")
        pairs = zip(self.structure.flatten_up_to(tree), self.leaves, strict=True)
        return self.pack([like(given, x, name, "the solution") for given, x in pairs])

    def unpack(self, vector: Any) -> Any:
        leaves, start = [], 0
        for x in self.leaves:
            count = math.prod(x.shape)
            part, start = vector[start : start + count], start + count
            if x.dtype.kind == "c":
                part, start = part + 1j * vector[start : start + count], start + count
            leaves.append(cast(part.reshape(x.shape), dtype=x.dtype, kind=x.kind))
        return adopted(self.structure.unflatten(leaves))

    def on_vectors(self, fn: Any) -> Callable[[Any], Any]:
        """The residual, as a function of vectors."""

        def run(vector: Any) -> Any:
            result, size = self.pack(calls.invoke(fn, self.unpack(vector))), vector.shape[0]
            found = "The residual of ts.implicit gives ", result.shape[0], " real numbers"
            require(result.shape[0] == size, GradientError, *found, ", but the solution has ", size, ".")
            return result.reshape(size)

        return CaptureClosure(run)


def _flatten(tree: Any) -> tuple[list[Traced], optree.PyTreeSpec]:
    leaves, structure = optree.tree_flatten(settled(tree))
    refuse_run_time_lists("ts.implicit", leaves)
    return [as_traced(operands.as_operand(leaf)) for leaf in leaves], structure


@replaces(Transform.IMPLICIT)
def _implicit(fn: Any, solve: Any, /, solution: Any) -> Any:
    trace, packing = current(), _Packing(solution)
    x = without_gradient(packing.pack(solution))
    residual = packing.on_vectors(fn)
    body = _outlined(trace, "residual", [x], residual)
    if not body.yields:  # It always raises, which must not pass for a constant.
        residual(x)
    if grad_enabled() and any(map(trace.may_need_gradient, body.free_values())):
        bodies = {"residual": body}
        for name, is_transposed in (("solve", False), ("transposed", True)):
            solver = functools.partial(_solver(packing, solve), residual, is_transposed)
            bodies[name] = _outlined_or_refusing(trace, x, solver)
        x = _root(trace, x, bodies)
    with trace.unchecked():
        return optree.tree_map(_laid_out_like, packing.unpack(x), settled(solution))


def _root(trace: Trace, x: Traced, bodies: dict[str, Block]) -> Traced:
    free = dict.fromkeys(value for body in bodies.values() for value in body.free_values() if not is_literal(value))
    for body in bodies.values():
        body.yields = body.yields or body.args[:1]
        close_over(body, free)
    functions = {name: private_copy(Function(name, body, [body.args[0].type])) for name, body in bodies.items()}
    covering_of(trace).cover_derivative(functions["solve"].errors)  # forward mode solves here
    return handle(trace.emit(implicit, [x.value, *free], functions)[0])


def _laid_out_like(x: Traced, model: Any) -> Any:
    if x.ndim < 2:
        return x
    own = without_gradient(as_traced(model).copy(order="K"))
    own[...] = x
    return own


def _solver(packing: _Packing, solve: Any) -> Callable[..., Any]:
    def dense(residual: Any, is_transposed: bool, x: Any, b: Any) -> Any:
        matrix = calls.invoke(Transform.JACOBIAN, residual, 0, False, "auto", x)
        return np.linalg.solve(matrix.T if is_transposed else matrix, b).astype(b.dtype)

    def matrix_free(residual: Any, is_transposed: bool, x: Any, b: Any) -> Any:
        pullback = calls.invoke(vjp, residual, x)[1] if is_transposed else None

        def product(tree: Any) -> Any:
            v = packing.pack_alike(tree, "vector for `matvec`")
            found = pullback(v)[0] if pullback else calls.invoke(Transform.JVP, residual, False, 1, x, v)[1]
            return packing.unpack(found)

        found = calls.invoke(solve, CaptureClosure(product), packing.unpack(b))
        return packing.pack_alike(found, "result of `solve`").reshape(b.shape)

    return dense if solve is None else matrix_free


def _outlined_or_refusing(trace: Trace, x: Traced, solver: Callable[..., Any]) -> Block:
    """Each mode has its own solver, and a rule that one lacks is no error in the other."""
    try:
        return _outlined(trace, "solver", [x, x], solver)
    except GradientError as error:
        return _outlined(trace, "solver", [x, x], functools.partial(_refuse, trace, error))


def _refuse(trace: Trace, error: GradientError, x: Traced, b: Traced) -> Traced:
    trace.raise_when_reached(error)
    return b


def _outlined(trace: Trace, name: str, examples: Sequence[Traced], run: Callable[..., Any]) -> Block:
    """The block of a function that runs only in a derivative, and so must have no effect.

    It yields nothing if it always raises.
    """
    block = Block([Value(x.type.but(kind=Kind.ARRAY)) for x in examples])
    with trace.transaction(staged=True, block=block) as transaction, covering_of(trace).in_function(transaction):
        with differentiating(trace, block.args):
            result = trace_block(trace, lambda: run(*map(handle, block.args)))
        block.yields = [] if result is RAISED else [result.value]
    written = [at.name for key, (at, _) in transaction.finals.items() if key != trace.clock_field.key]
    if (effect := next((node for node in all_nodes(block.nodes) if node.op in (print_, draw, host)), None)) or written:
        does = "prints, draws or calls the host" if effect else f"writes to `{written[0]}`"
        raise UnsupportedError(
            f"The {name} of ts.implicit {does}, but it runs only when a derivative is taken.",
            "make it compute its result and nothing else.",
            source=effect.source if effect else None,
        )
    return block
