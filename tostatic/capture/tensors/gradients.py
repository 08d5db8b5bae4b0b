"""`grad` and `value_and_grad` inside a converted function, which become part of its program."""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import optree

from tostatic_runtime import eager, ops
from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.eager import ValueAndGrad, grad_enabled, refusals, stop_gradient
from tostatic_runtime.eager.functional import as_numpy_float, listed
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError, GradientError
from tostatic_runtime.ir import Block, Kind, Node, Tracking, Value
from tostatic_runtime.ops.backward.gradients import zeros_like
from tostatic_runtime.ops.numpy.basics import without_gradient
from tostatic_runtime.ops.primitives.conversion import cast, detach, track
from tostatic_runtime.passes import remove_dead_code
from tostatic_runtime.signature.guards import NO_HOOKS
from tostatic_runtime.tracebacks import is_users
from tostatic_runtime.transforms.reverse_mode import ReverseMode
from tostatic_runtime.transforms.vjp.reverse import Gradient

from ..boundary.environment import current_environment, environment_of
from ..control.branches import cases, if_, require
from ..prelude import basics
from ..semantics import calls, operands, sequences, unions
from ..semantics.provenance import adopted, is_convertible
from ..semantics.replacements import replaces
from ..state.arrays import Traced, TracedBuffer, handle
from ..state.text import Deferred, Text
from ..state.trace import Trace, current
from ..state.values import Poison, TaggedUnion

Found = tuple[Traced | None, bool | Traced]  # a gradient, and whether any path reached it


def _differentiate(
    trace: Trace, nodes: Sequence[Node], seeds: Sequence[tuple[Traced, Any]], against: Sequence[Value]
) -> list[Found]:
    with grad_mode(True):
        given = [(y.value, Gradient(_seed(y, g).value)) for y, g in seeds]
    found = ReverseMode(trace.open).pull_back(nodes, given, against, trace.block, gives_masks=False)
    return [(handle(g.value), handle(g.live) if g.live else True) if g else (None, False) for g in found]


def _seed(output: Traced, given: Any) -> Traced:
    if given is None:
        return ops.call_numpy(np.ones, (output.shape, output.dtype), {})  # type: ignore[no-any-return]
    seed = ops.call_numpy(np.asarray, (operands.as_operand(given), output.dtype), {})
    if seed.ndim != output.ndim:
        raise GradientError(f"The given gradient is {seed.type}, but its Tensor is {output.type}.")
    return seed.reshape(output.shape)  # type: ignore[no-any-return]


def as_tensor(value: Any, like: Any, keep_history: bool) -> Any:
    value = _like(value, like)
    value = value if keep_history and not value.stop_gradient else detach(value, tracking=Tracking.TENSOR)
    return track(value, tracking=value.tracking)  # a Tensor on every path


def _like(gradient: Any, x: Any) -> Any:
    return cast(gradient, dtype=x.dtype, kind=Kind.SCALAR if x.kind is Kind.WEAK else x.kind)._on(x._device)


replaces(eager.value_and_grad)(eager.value_and_grad)


def value_and_grad(spec: ValueAndGrad, /, *args: Any, **kwargs: Any) -> Any:
    trace, positions = current(), spec.positions(len(args))
    leaves, structure = optree.tree_flatten(tuple(args[k] for k in positions))  # type: ignore[arg-type,var-annotated]
    if any(isinstance(leaf, TaggedUnion) for leaf in leaves):
        return operands.call_by_case(value_and_grad, spec, *args, **kwargs)
    given = [_float_operand(leaf) for leaf in leaves]
    inputs = [track(x, tracking=Tracking.GRADIENT if x.tracking else Tracking.PLAIN) for x in given]
    against = [x.value for x in inputs]
    replaced = dict(zip(positions, adopted(structure.unflatten(inputs)), strict=True))
    with trace.transaction(staged=False) as transaction, _differentiating(trace, against):
        result = calls.invoke(spec.fn, *(replaced.get(k, arg) for k, arg in enumerate(args)), **kwargs)
        promoted = operands.map_unions(unions.as_promoted, result)
        value = spec.value_of(promoted)
        returned = [leaf.value for leaf in optree.tree_leaves(promoted) if isinstance(leaf, Traced)]
    other_history = _has_other_history(transaction.block, returned, against)
    as_tensors = other_history or any(isinstance(x, Traced) and x.tracking for x in leaves)
    keep_history = grad_enabled() and (other_history or not all(x.stop_gradient for x in given))

    def finished(x: Traced) -> Traced:
        if keep_history and not x.stop_gradient:
            return track(x, tracking=Tracking.GRADIENT)  # type: ignore[no-any-return]
        # A transform round this one differentiates NumPy values too, so they are cut only under `no_grad`.
        tracking = Tracking.TENSOR if as_tensors else Tracking.PLAIN
        return track(x if grad_enabled() else detach(x, tracking=tracking), tracking=tracking)  # type: ignore[no-any-return]

    found = _differentiate(
        trace, transaction.block.nodes, [(value, None)] if isinstance(value, Traced) else [], against
    )
    grads = [finished(_like(zeros_like(x) if g is None else g, x)) for x, (g, _) in zip(given, found, strict=True)]
    result = spec.map_value(lambda value: cases(unions.by_value(value), as_numpy_float), result)
    if not grad_enabled() or as_tensors or any(value.type.tracking for value in returned):
        result = _mapped(finished, result)
    return result, spec.as_asked(adopted(structure.unflatten(grads)))


@contextlib.contextmanager
def _differentiating(trace: Trace, inputs: Sequence[Value]) -> Iterator[None]:
    outer, trace.differentiated = trace.differentiated, {*trace.differentiated, *inputs}
    try:
        with grad_mode(True):
            yield
    except ConversionError as error:
        mend_cure(trace, error)
        raise
    finally:
        trace.differentiated = outer | trace.differentiated.intersection(trace.open[0].args)  # boxes met meanwhile


def mend_cure(trace: Trace, error: ConversionError) -> None:
    """A host call is a cure only for a step that no gradient can go through, such as reading a clock."""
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


def _float_operand(leaf: Any) -> Traced:
    value = leaf if isinstance(leaf, Traced) else handle(current().lift(leaf))
    if value.dtype.kind not in "fc":
        raise TypeError(f"value_and_grad differentiates floats and arrays of floats, not {value.dtype}")
    return cast(value, dtype=value.dtype, kind=value.kind)  # type: ignore[no-any-return]


def _has_other_history(block: Block, returned: list[Value], own: Sequence[Value]) -> bool:
    outer = Block([], block.nodes, returned).free_values()
    sources = [value for value in outer if value.type.tracking is Tracking.GRADIENT and value not in own]
    return not active_values(block.nodes, sources).isdisjoint(returned)


def _mapped(function: Callable[[Any], Any], tree: Any, other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """`tree`, with `function` applied to its traced leaves and `other` to the rest."""

    def leaf(value: Any) -> Any:
        if sequences.has_segment(value):
            items = calls.invoke(basics.mapped, lambda item: _mapped(function, item, other), value)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, TaggedUnion | Poison):
            return cases(value, lambda option: _mapped(function, option, other))
        return function(value) if isinstance(value, Traced) else other(value)

    return adopted(optree.tree_map(leaf, tree, is_leaf=sequences.has_segment))


@replaces(stop_gradient)
def _stop_gradient(x: Any) -> Any:
    def stopped(leaf: Traced) -> Any:
        return without_gradient(leaf if leaf.kind is not Kind.ARRAY else leaf.copy(order="K"))

    return _mapped(stopped, x, lambda leaf: leaf if isinstance(leaf, Text) else stop_gradient(leaf))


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
                "This gradient is taken inside a loop, and would have to go back through its earlier trips.",
                "take it after the loop, or `.detach()` what one trip hands to the next.",
                values=tuple(carried),
            )
    return _differentiate(trace, nodes, list(zip(outputs, seeds, strict=True)), against)


@replaces(eager.grad)
def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    outputs, inputs = listed(outputs), listed(inputs)
    for position, x in enumerate(inputs):
        if not isinstance(x, Traced) or x.stop_gradient:
            raise refusals.constant_input(position)
        if x.current_rereads():
            raise GradientError(
                "This gradient is for a view whose array has been written to, or which a branch or a loop has chosen.",
                "make a `.copy()` of the view, compute with that, and take its gradient.",
            )
    _require_no_outer_history(outputs, inputs)
    seeds = [None] * len(outputs) if grad_outputs is None else listed(grad_outputs)
    results = []
    for position, (x, (g, live)) in enumerate(
        zip(inputs, pull_back_here(outputs, seeds, [x.value for x in inputs]), strict=True)
    ):
        if not allow_unused:
            require(live, GradientError, str(refusals.unused_input(position)))
        with grad_mode(create_graph):
            owned = None if g is None else as_tensor(g, x, create_graph)
        results.append(if_(live, lambda owned=owned: owned) if allow_unused else owned)  # type: ignore[misc]
    return adopted(results)  # type: ignore[no-any-return]


def _require_no_outer_history(outputs: Sequence[Any], inputs: Sequence[Traced]) -> None:
    """A gradient for a Tensor from outside would also run its hooks, and the history of any other that is used."""
    trace, outer = current(), [x.buffer for x in inputs if x.buffer.path]
    values, nodes = [y.value for y in outputs if isinstance(y, Traced)], open_nodes(trace)
    used = Block([], nodes, values).clone({})
    remove_dead_code(used)
    read = set(used.free_values())
    for each in environment_of(trace).inputs.all if outer else ():
        if each.buffer and not each.value.type.stop_gradient and each.value in read:
            require_self_contained(each.buffer, may_have_history=outer == [each.buffer])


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
