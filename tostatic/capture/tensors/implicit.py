"""`ts.implicit` in a trace: outlines the residual and its linear solvers as functions of one real vector."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime.eager import vjp
from tostatic_runtime.errors import GradientError, UnsupportedError
from tostatic_runtime.ir import Block, Function, Kind, Value
from tostatic_runtime.ir.functions import functions_called
from tostatic_runtime.ir.lifting import close_over, is_literal
from tostatic_runtime.ops.numpy.basics import without_gradient
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.draws import draw
from tostatic_runtime.ops.primitives.effects import host, print_
from tostatic_runtime.transforms.implicit import implicit, private_copy

from ..boundary.tracer import covering_of
from ..control.branches import RAISED, require, trace_block
from ..semantics import calls, operands, unions
from ..semantics.provenance import adopted
from ..semantics.replacements import replaces
from ..state.arrays import Traced, handle
from ..state.trace import Trace, current
from ..static_callable import CaptureClosure, Transform
from .differentiation import as_traced, differentiating


class _Packing:
    """Turns nested numbers and arrays into one real vector, and such a vector into values like them."""

    def __init__(self, solution: Any) -> None:
        leaves, self.structure = _flatten(solution)
        if not leaves or any(x.dtype.kind not in "fc" for x in leaves):
            raise TypeError("the solution of ts.implicit is a float, an array of floats, or a container of them")
        self.forms = [(x.shape, x.dtype, x.kind) for x in leaves]
        self.dtype = np.result_type(*(np.finfo(x.dtype).dtype for x in leaves))

    def pack(self, tree: Any) -> Any:
        parts = ((x.real, x.imag) if x.dtype.kind == "c" else (x,) for x in _flatten(tree)[0])
        return np.concatenate([np.ravel(part).astype(self.dtype) for part in itertools.chain(*parts)])

    def unpack(self, vector: Any) -> Any:
        leaves, start = [], 0
        for shape, dtype, kind in self.forms:
            count = math.prod(shape)
            part, start = vector[start : start + count], start + count
            if dtype.kind == "c":
                part, start = part + 1j * vector[start : start + count], start + count
            leaves.append(cast(part.reshape(shape), dtype=dtype, kind=kind))
        return adopted(self.structure.unflatten(leaves))

    def on_vectors(self, fn: Any, name: str) -> Callable[..., Any]:
        """A function whose last argument and whose result are like the solution, as one of vectors."""

        def run(*args: Any) -> Any:
            *others, vector = args
            result, size = self.pack(calls.invoke(fn, *others, self.unpack(vector))), vector.shape[0]
            found = f"The {name} of ts.implicit gives ", result.shape[0], " real numbers"
            require(result.shape[0] == size, GradientError, *found, ", but the solution has ", size, ".")
            return result.reshape(size)

        return CaptureClosure(run)


def _flatten(tree: Any) -> tuple[list[Traced], optree.PyTreeSpec]:
    leaves, structure = optree.tree_flatten(operands.map_unions(unions.as_promoted, tree))
    return [as_traced(operands.as_operand(leaf)) for leaf in leaves], structure


@replaces(Transform.IMPLICIT)
def _implicit(fn: Any, solve: Any, /, solution: Any) -> Any:
    trace, packing = current(), _Packing(solution)
    x = without_gradient(packing.pack(solution))
    residual = packing.on_vectors(fn, "residual")
    bodies = {"residual": _outlined(trace, "residual", [x], residual)}
    if any(map(trace.may_need_gradient, bodies["residual"].free_values())):
        for name, is_transposed in (("solve", False), ("transposed", True)):
            solver = functools.partial(_solver(packing, solve), residual, is_transposed)
            bodies[name] = _outlined(trace, "solver", [x, x], solver)
        free = dict.fromkeys(value for body in bodies.values() for value in body.free_values() if not is_literal(value))
        for body in bodies.values():
            close_over(body, free)
        functions = {name: private_copy(Function(name, body, [body.args[0].type])) for name, body in bodies.items()}
        x = handle(trace.emit(implicit, [x.value, *free], functions)[0])
    with trace.unchecked():
        return packing.unpack(x)


def _solver(packing: _Packing, solve: Any) -> Callable[..., Any]:
    def dense(residual: Any, is_transposed: bool, x: Any, b: Any) -> Any:
        matrix = calls.invoke(Transform.JACOBIAN, residual, 0, False, "auto", x)
        return np.linalg.solve(matrix.T if is_transposed else matrix, b).astype(b.dtype)

    def matrix_free(residual: Any, is_transposed: bool, x: Any, b: Any) -> Any:
        pullback = calls.invoke(vjp, residual, x)[1] if is_transposed else None

        def product(tree: Any) -> Any:
            v = packing.pack(tree)
            found = pullback(v)[0] if pullback else calls.invoke(Transform.JVP, residual, False, 1, x, v)[1]
            return packing.unpack(found)

        return packing.on_vectors(solve, "solver")(CaptureClosure(product), b)

    return dense if solve is None else matrix_free


def _outlined(trace: Trace, name: str, like: Sequence[Traced], run: Callable[..., Any]) -> Block:
    """The block of a function that runs only in a derivative, and so must have no effect."""
    block = Block([Value(x.type.but(kind=Kind.ARRAY)) for x in like])
    with trace.transaction(staged=True, block=block) as transaction, covering_of(trace).in_function(transaction):
        with differentiating(trace, block.args):
            result = trace_block(trace, lambda: run(*map(handle, block.args)))
        block.yields = [block.args[0] if result is RAISED else result.value]
    written = [at.name for key, (at, _) in transaction.finals.items() if key != trace.clock_field.key]
    nodes = (node for body in [block, *(each.body for each in functions_called(block))] for node in body.walk())
    if (effect := next((node for node in nodes if node.op in (print_, draw, host)), None)) or written:
        does = "prints, draws or calls the host" if effect else f"writes to `{written[0]}`"
        raise UnsupportedError(
            f"The {name} of ts.implicit {does}, but it runs only when a derivative is taken.",
            "make it compute its result and nothing else.",
            source=effect and effect.source,
        )
    return block
