"""Gradients of Tensors inside a converted function, which become part of its program."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import optree

from tostatic_runtime import eager, ops
from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.analysis.uses import reads_for_results
from tostatic_runtime.custom.calls import CustomCall, custom
from tostatic_runtime.eager import refusals, stop_gradient
from tostatic_runtime.eager.functional import grad_arguments, grad_of_function, is_given_function
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError, GradientError
from tostatic_runtime.ir import Block, Kind, Node, Tracking, Value
from tostatic_runtime.ir.functions import functions_called
from tostatic_runtime.ops.numpy.basics import without_gradient
from tostatic_runtime.ops.primitives.conversion import cast, detach, track
from tostatic_runtime.passes import remove_dead_code
from tostatic_runtime.signature.guards import DISTINCT, NO_HOOKS
from tostatic_runtime.tracebacks import is_users
from tostatic_runtime.transforms.implicit import implicit
from tostatic_runtime.transforms.reverse_mode import ReverseMode
from tostatic_runtime.transforms.vjp.reverse import Gradient

from ..boundary.environment import current_environment, environment_of
from ..boundary.tracer import covering_of
from ..control.branches import cases, if_, require
from ..control.host_calls import between_barriers
from ..prelude import basics
from ..semantics import calls, operands, sequences
from ..semantics.provenance import adopted, is_convertible
from ..semantics.replacements import replaces
from ..state.arrays import Traced, TracedBuffer, eager_type, handle
from ..state.text import Deferred, Text
from ..state.trace import Trace, current
from ..state.values import Poison, TaggedUnion
from .versions import before_updates, require_one_version

Found = tuple[Traced | None, bool | Traced]  # a gradient, and whether any path reached it


def differentiate(
    trace: Trace,
    nodes: Sequence[Node],
    seeds: Sequence[tuple[Traced, Any]],
    against: Sequence[Value],
    masks: Sequence[Value | None] = (),
) -> list[Found]:
    """Stage the backward code of `nodes`. `masks` say which elements of each seed count, if not all do."""
    require_finished(trace, nodes)
    if not trace.recomputed.isdisjoint(against):
        raise GradientError(
            "This gradient is for an inner value of a `ts.checkpoint`, which an earlier gradient has recomputed.",
            "return the value from the marked function, so that it is kept.",
        )
    with grad_mode(True):
        given = [
            (y.value, Gradient(seed_for(y, g).value, None, mask))
            for (y, g), mask in zip(seeds, masks or [None] * len(seeds), strict=True)
        ]

    def pull_back() -> Any:
        solvers = (node.attrs["transposed"] for node in all_nodes(nodes) if node.op is implicit)
        covering_of(trace).cover_derivative(tuple(dict.fromkeys(e for solver in solvers for e in solver.errors)))
        reverse = ReverseMode(trace.open, against, budget=environment_of(trace).hints.gradient_memory)
        gradients = reverse.pull_back(nodes, given, against, trace.block, gives_masks=False)
        trace.gradient_notes += reverse.finish()
        trace.recomputed.update(reverse.marked)
        return gradients

    found = between_barriers("backward", [*(hook for _, _, hook in trace.hooks), *derivative_kernels(nodes)], pull_back)
    return [(handle(g.value), handle(g.live) if g.live else True) if g else (None, False) for g in found]


def require_finished(trace: Trace, nodes: Sequence[Node]) -> None:
    if trace.unfinished.intersection(functions_called(Block(nodes=list(nodes))) if trace.unfinished else ()):
        raise GradientError(
            "This gradient is taken inside a recursive function, after or around a call of that function.",
            "take it outside the recursion, or with `ts.value_and_grad` of a function that does not recurse.",
        )


def derivative_kernels(nodes: Sequence[Node]) -> list[Any]:
    """The user's functions that give the derivatives of the custom ops among these nodes."""
    return [rule.kernel for op in custom_ops(nodes) for rule in (op.gradient, op.tangent) if rule]


def custom_ops(nodes: Sequence[Node]) -> set[Any]:
    return {CustomCall(**node.attrs).op for node in all_nodes(nodes) if node.op is custom}


def all_nodes(nodes: Sequence[Node]) -> list[Node]:
    """These at any depth, and those of the functions that they call."""
    blocks = [block := Block(nodes=list(nodes)), *(function.body for function in functions_called(block))]
    return [node for each in blocks for node in each.walk()]


def seed_for(output: Traced, given: Any) -> Traced:
    if given is None:
        if output.dtype.kind == "c":
            raise refusals.complex_loss()
        return ops.call_numpy(np.ones, (output.shape, output.dtype), {})  # type: ignore[no-any-return]
    seed = ops.call_numpy(np.asarray, (operands.as_operand(given), output.dtype), {})
    if seed.ndim != output.ndim:
        raise GradientError(f"The given gradient is {seed.type}, but its Tensor is {output.type}.")
    return seed.reshape(output.shape)  # type: ignore[no-any-return]


def as_tensor(value: Any, like: Any, keep_history: bool) -> Any:
    value = typed_like(value, like)
    value = value if keep_history and not value.stop_gradient else detach(value, tracking=Tracking.TENSOR)
    return track(value, tracking=value.tracking)  # a Tensor on every path


def typed_like(gradient: Any, x: Any) -> Any:
    return cast(gradient, dtype=x.dtype, kind=Kind.SCALAR if x.kind is Kind.WEAK else x.kind)._on(x._device)


def mend_cure(trace: Trace, error: ConversionError) -> None:
    """Replace a cure that recommends a host call, if the failed step may need a gradient."""
    inputs = trace.open[0].args
    if not trace.differentiated and not trace.leaves and all(value.type.stop_gradient for value in inputs):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    step = itertools.takewhile(lambda frame: not is_users(frame.f_code), reversed(frames))
    held = optree.tree_leaves([list(frame.f_locals.values()) for frame in step])  # type: ignore[arg-type,var-annotated]
    if any(_may_hold_gradient(trace, value) for value in held):
        refusals.without_host_call(error)


def _may_hold_gradient(trace: Trace, value: Any) -> bool:
    if isinstance(value, Text | Deferred):
        parts = value.operands if isinstance(value, Text) else value.args
        return any(_may_hold_gradient(trace, part) for part in parts)
    if isinstance(value, Traced | Value):
        return trace.may_need_gradient(value.first_value if isinstance(value, Traced) else value)
    return is_convertible(getattr(value, "__func__", value)) if isinstance(value, FunctionType | MethodType) else False


def map_traced(function: Callable[[Any], Any], tree: Any, other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """`tree`, with `function` applied to its traced leaves and `other` to the rest."""

    def leaf(value: Any) -> Any:
        if sequences.has_segment(value):
            items = calls.invoke(basics.mapped, lambda item: map_traced(function, item, other), value)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, TaggedUnion | Poison):
            return cases(value, lambda option: map_traced(function, option, other))
        return function(value) if isinstance(value, Traced) else other(value)

    return adopted(optree.tree_map(leaf, tree, is_leaf=sequences.has_segment))


@replaces(stop_gradient)
def _stop_gradient(x: Any) -> Any:
    def stopped(leaf: Traced) -> Any:
        return without_gradient(leaf if leaf.kind is not Kind.ARRAY else leaf.copy(order="K"))

    return map_traced(stopped, x, lambda leaf: leaf if isinstance(leaf, Text) else stop_gradient(leaf))


def pull_back_here(outputs: Sequence[Traced], seeds: Sequence[Any], against: Sequence[Value]) -> list[Found]:
    trace = current()
    if not all(isinstance(y, Traced) and y.tracking is Tracking.GRADIENT for y in outputs):
        raise refusals.no_history()
    values = [y.value for y in outputs]
    nodes = open_nodes(trace)
    for position, transaction in enumerate(trace.transactions):
        inner = {value for later in trace.transactions[position:] for value in later.block.own_values()}
        carried = [
            arg for arg in transaction.block.args if arg.type.tracking is Tracking.GRADIENT and arg not in against
        ]
        if not inner.issuperset(against) and not active_values(nodes, carried).isdisjoint(values):
            raise GradientError(
                "This gradient is taken inside a loop, and would have to go back through its earlier iterations.",
                "take it after the loop, or `.detach()` what one iteration hands to the next.",
                values=tuple(carried),
            )
    return differentiate(trace, nodes, list(zip(outputs, seeds, strict=True)), against)


@replaces(eager.grad)
def _grad(*args: Any, **kwargs: Any) -> Any:
    return (grad_of_function if is_given_function(args, kwargs) else grad)(*args, **kwargs)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    outputs, inputs, seeds = grad_arguments(outputs, inputs, grad_outputs, _class_on_every_path)
    for x in inputs:
        if x.current_rereads():
            raise GradientError(
                "This gradient is for a view whose array has been written to, or which a branch or a loop has chosen.",
                "make a `.copy()` of the view, compute with that, and take its gradient.",
            )
    _require_no_outer_history(outputs, inputs)
    require_one_version(current(), inputs, outputs)
    against = [before_updates(x.value) if x.buffer.is_published and not x.steps else x.value for x in inputs]
    results = []
    for position, (x, (g, live)) in enumerate(zip(inputs, pull_back_here(outputs, seeds, against), strict=True)):
        if not allow_unused:
            require(live, GradientError, str(refusals.unused_input(position)))
        with grad_mode(create_graph):
            owned = None if g is None else as_tensor(g, x, create_graph)
        results.append(if_(live, lambda owned=owned: owned) if allow_unused else owned)  # type: ignore[misc]
    return adopted(results)  # type: ignore[no-any-return]


def _class_on_every_path(value: Any) -> type:
    if isinstance(value, TaggedUnion | Poison):
        bool(value)  # which refuses
    return eager_type(value)


def _require_no_outer_history(outputs: Sequence[Any], inputs: Sequence[Traced]) -> None:
    """Refuse a gradient for an outer Tensor if it would run hooks or go through history outside the function."""
    trace, outer = current(), [x.buffer for x in inputs if x.buffer.path]
    values, nodes = [y.value for y in outputs if isinstance(y, Traced)], open_nodes(trace)
    used = Block([], nodes, values).clone({})
    remove_dead_code(used)
    read = set(used.free_values(reads_for_results))
    env, paths = environment_of(trace), [buffer.path for buffer in outer]
    for each in env.inputs.all if outer else ():
        if each.buffer and not each.value.type.stop_gradient and each.value in read:
            require_self_contained(each.buffer, may_have_history=outer == [each.buffer])
            paths.append(each.path)
    if len(distinct := dict.fromkeys(filter(None, paths))) > 1:  # tied weights add up their gradients
        env.guards.require(DISTINCT, *distinct, says="no two Tensors that `ts.grad` reaches are one object")


def open_nodes(trace: Trace) -> list[Node]:
    return [node for block in dict.fromkeys(trace.open) for node in block.nodes]


def require_self_contained(buffer: TracedBuffer, may_have_history: bool) -> None:
    path, env = buffer.path, current_environment()
    if path is None:
        return
    if env.inputs.example_of(buffer)._hooks or not (may_have_history or env.inputs.is_leaf(buffer)):
        raise GradientError(
            f"This gradient reaches `{path.label}`, which has a history or hooks outside the converted function.",
            "take the gradient outside it, or pass a `.detach()`.",
        )
    env.guards.require(NO_HOOKS, path, says=f"{path.label} has no hooks")
