"""Gradients taken inside a converted function, which become part of its program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

import numpy as np
import optree

from tostatic_runtime import ops
from tostatic_runtime.autodiff import ALWAYS, Cotangent, Forward, active_values, pull_back
from tostatic_runtime.eager import Tensor, ValueAndGrad, grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import GradientError, UnsupportedError
from tostatic_runtime.ir import Block, Kind, Node, Tracking, Value
from tostatic_runtime.ops.conversion import cast, detach, overwrite, track
from tostatic_runtime.ops.effects import hook
from tostatic_runtime.ops.gradients import zeros_like
from tostatic_runtime.passes import remove_dead_code

from ..boundary.host import call_on_host
from ..control.branches import cases, if_, require
from ..state.arrays import Buffer, Traced, handle
from ..state.journal import Variable
from ..state.trace import Trace, current
from ..state.values import Either
from . import calls, distributed, numpy_calls, sequences
from .prelude import basics
from .provenance import adopted
from .slots import if_set, native_slot

Found = tuple[Traced | None, bool | Traced]  # a gradient, and whether any path reached it


def _differentiate(
    trace: Trace, nodes: Sequence[Node], seeds: Sequence[tuple[Traced, Any]], against: Sequence[Value]
) -> list[Found]:
    with grad_mode(True):
        given = [(y.value, Cotangent(_seed(y, g).value, ALWAYS)) for y, g in seeds]
    found = pull_back(Forward(trace.open), nodes, given, against, trace.open)
    results: list[Found] = []
    with found.builder.active():
        bits = [found.bit(c) if c and c.live != ALWAYS else None for c in map(found.get, against)]
    for cotangent, bit in zip(map(found.get, against), bits, strict=True):
        results.append((handle(cotangent.value) if cotangent else None, handle(bit) if bit else cotangent is not None))
    return results


def _seed(output: Traced, given: Any) -> Traced:
    if given is None:
        return ops.call_numpy(np.ones, (output.shape, output.dtype), {})  # type: ignore[no-any-return]
    seed = ops.call_numpy(np.asarray, (numpy_calls.as_operand(given), output.dtype), {})
    if seed.ndim != output.ndim:
        raise GradientError(f"The given gradient is {seed.type}, but its Tensor is {output.type}.")
    return seed.reshape(output.shape)  # type: ignore[no-any-return]


def _as_tensor(value: Any, like: Any, keep_history: bool, tracking: Tracking = Tracking.TENSOR) -> Any:
    kind = Kind.SCALAR if like.kind is Kind.WEAK else like.kind
    value = cast(value, dtype=like.dtype, kind=kind)._on(like._device)
    return value if keep_history and value.tracking is Tracking.GRADIENT else detach(value, tracking=tracking)


def value_and_grad(spec: ValueAndGrad, /, *args: Any, **kwargs: Any) -> Any:
    trace, positions = current(), spec.positions(len(args))
    leaves, structure = optree.tree_flatten(tuple(args[k] for k in positions))  # type: ignore[arg-type,var-annotated]
    given = [_float_operand(leaf) for leaf in leaves]
    inputs = [track(x, tracking=Tracking.GRADIENT) for x in given]
    against, outer = [x.value for x in inputs], grad_enabled()
    replaced = dict(zip(positions, adopted(structure.unflatten(inputs)), strict=True))
    with trace.section(staged=False) as section, grad_mode(True):
        result = calls.invoke(spec.fn, *(replaced.get(k, arg) for k, arg in enumerate(args)), **kwargs)
        value = spec.value_of(result)
        returned = [leaf.value for leaf in optree.tree_leaves(result) if isinstance(leaf, Traced)]
    nodes = section.block.nodes
    other_history = _has_other_history(section.block, returned, against)
    as_tensors = other_history or any(isinstance(x, Traced) and x.tracking for x in leaves)
    keep_history = outer and (other_history or any(x.tracking is Tracking.GRADIENT for x in given))
    tracking = Tracking.TENSOR if as_tensors else Tracking.PLAIN
    found = _differentiate(trace, nodes, [(value, None)] if isinstance(value, Traced) else [], against)
    grads = [
        _as_tensor(zeros_like(x) if g is None else g, x, keep_history, tracking)
        for x, (g, _) in zip(given, found, strict=True)
    ]
    gradients = adopted(structure.unflatten(grads))
    return result if keep_history else _detached(result, tracking), gradients[0] if isinstance(
        spec.argnums, int
    ) else gradients


def _float_operand(leaf: Any) -> Traced:
    value = cases(leaf, lambda each: each if isinstance(each, Traced) else handle(current().lift(each)))
    if value.dtype.kind not in "fc":
        raise TypeError(f"value_and_grad differentiates floats and arrays of floats, not {value.dtype}")
    return cast(value, dtype=value.dtype, kind=Kind.SCALAR if value.kind is Kind.WEAK else value.kind)  # type: ignore[no-any-return]


def _has_other_history(block: Block, returned: list[Value], own: Sequence[Value]) -> bool:
    outer = Block([], block.nodes, returned).free_values()
    sources = [value for value in outer if value.type.tracking is Tracking.GRADIENT and value not in own]
    return not active_values(block.nodes, sources).isdisjoint(returned)


def _detached(result: Any, tracking: Tracking) -> Any:
    def leaf(value: Any) -> Any:
        if sequences.has_run(value):
            items = calls.invoke(basics.mapped, lambda item: _detached(item, tracking), value)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Either):
            return cases(value, lambda option: _detached(option, tracking))
        return detach(value, tracking=tracking) if isinstance(value, Traced) and value.tracking else value

    return adopted(optree.tree_map(leaf, result, is_leaf=sequences.has_run))


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _pull_back_here(outputs: Sequence[Traced], seeds: Sequence[Any], against: Sequence[Value]) -> list[Found]:
    trace = current()
    if not all(isinstance(y, Traced) and y.tracking is Tracking.GRADIENT for y in outputs):
        raise GradientError(
            "This Tensor has no gradient history: nothing that it was computed from needs a gradient.",
            "make the inputs with `stop_gradient=False`, and compute it outside `no_grad`.",
        )
    values = [y.value for y in outputs]
    nodes = _open_nodes(trace)
    for position, section in enumerate(trace.sections):
        inner = {value for later in trace.sections[position:] for value in later.block.own_values()}
        carried = [arg for arg in section.block.args if arg.type.tracking is Tracking.GRADIENT and arg not in against]
        if not inner.issuperset(against) and not active_values(nodes, carried).isdisjoint(values):
            raise GradientError(
                "This gradient is taken inside a loop, and would have to go back through its earlier trips.",
                "take it after the loop, or `.detach()` what one trip hands to the next.",
                values=tuple(carried),
            )
    return _differentiate(trace, nodes, list(zip(outputs, seeds, strict=True)), against)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> list[Any]:
    outputs, inputs = _listed(outputs), _listed(inputs)
    for position, x in enumerate(inputs):
        if not isinstance(x, Traced) or x.stop_gradient:
            raise GradientError(
                f"Input {position} of ts.grad needs no gradient.", "make it with `stop_gradient=False`."
            )
    _require_no_outer_history(outputs, inputs)
    seeds = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    results = []
    for position, (x, (g, live)) in enumerate(
        zip(inputs, _pull_back_here(outputs, seeds, [x.value for x in inputs]), strict=True)
    ):
        if not allow_unused:
            require(live, GradientError, f"The outputs do not depend on input {position} of ts.grad.")
        with grad_mode(create_graph):
            owned = None if g is None else _as_tensor(g, x, create_graph)
        results.append(if_(live, lambda owned=owned: owned) if allow_unused else owned)  # type: ignore[misc]
    return adopted(results)  # type: ignore[no-any-return]


def _require_no_outer_history(outputs: Sequence[Any], inputs: Sequence[Traced]) -> None:
    """A gradient for a Tensor from outside would also run its hooks, and the history of any other that is used."""
    trace, outer = current(), [x.buffer for x in inputs if x.buffer.path]
    values, nodes = [y.value for y in outputs if isinstance(y, Traced)], _open_nodes(trace)
    used = Block([], nodes, values).clone({})
    remove_dead_code(used)
    read = set(used.free_values())
    for each in trace.outside.inputs.all if outer else ():
        if each.buffer and not each.value.type.stop_gradient and each.value in read:
            _require_self_contained(each.buffer, may_have_history=outer == [each.buffer])


def _open_nodes(trace: Trace) -> list[Node]:
    return [node for block in dict.fromkeys(trace.open) for node in block.nodes]


def _backward(output: Traced, grad: Any = None, retain_graph: bool = False) -> None:
    trace = current()
    outer = [
        each.buffer
        for each in trace.outside.inputs.all
        if each.buffer and each.value.type.tracking is Tracking.GRADIENT
    ]
    leaves = [Traced(buffer) for buffer in [*outer, *trace.leaves]]
    against = [_before_updates(leaf.value) for leaf in leaves]
    found = _pull_back_here([output], [grad], against)
    if not retain_graph:
        _note_spent(trace, output.value)
    for leaf, (g, live) in zip(leaves, found, strict=True):
        if g is not None:
            _require_self_contained(leaf.buffer, may_have_history=False)
            if_(live, lambda leaf=leaf, g=g: _accumulate(leaf, g))  # type: ignore[misc]
    distributed.after_backward(_open_nodes(trace), output.value, list(zip(leaves, against, strict=True)))


def _note_spent(trace: Trace, output: Value) -> None:
    waiting = [output]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node and node.op not in (detach, overwrite) and not value.type.stop_gradient and value not in trace.spent:
            trace.spent.add(value)
            waiting += node.reads()


def _before_updates(value: Value) -> Value:
    while value.producer and value.producer.op is overwrite:
        value = value.producer.inputs[0]
    return value


def _require_self_contained(buffer: Buffer, may_have_history: bool) -> None:
    path, outside = buffer.path, current().outside
    if path is None:
        return
    if outside.inputs.example_of(buffer)._hooks or not (may_have_history or outside.inputs.is_leaf(buffer)):
        raise GradientError(
            f"This gradient reaches `{path.label}`, which has a history or hooks outside the converted function.",
            "take the gradient outside it, or pass a `.detach()`.",
        )
    outside.guards.require(f"not {path.variable}._hooks", f"{path.label} has no hooks")


def _accumulate(leaf: Traced, g: Traced) -> None:
    slot = tensor_slot(leaf, "_grad")
    with grad_mode(False):
        total = cases(slot.get(), lambda old: _as_tensor(g if old is None else old + g, leaf, False))
    current().journal.write(slot, total)


def tensor_slot(tensor: Traced, name: str) -> Variable:
    """The slot of a Tensor's `._grad`, or of an attribute of the user's."""
    buffer = tensor.buffer
    if buffer.path and not tensor.steps:
        example = current().outside.inputs.example_of(buffer)
        return native_slot(example, buffer.path.variable, name, f"{buffer.path.label}.{name.lstrip('_')}")
    if name != "_grad" or (len(buffer.roots) > 1 and buffer not in current().leaves):
        raise UnsupportedError(
            f"`.{name.lstrip('_')}` of this Tensor cannot be used here.", "use it on the leaf itself."
        )
    buffer.grad = buffer.grad or CellType(None)
    return Variable(buffer.grad, ".grad", buffer.born)


def _register_hook(tensor: Traced, function: Callable[[Any], Any]) -> None:
    trace, value = current(), tensor.value
    if tensor.stop_gradient:
        raise GradientError("A hook on a Tensor that needs no gradient would never run.")
    staged = [k for k, block in enumerate(trace.open) if any(s.staged and s.block is block for s in trace.sections)]
    if not any(value.producer in block.nodes for block in trace.open[max(staged, default=0) :]):
        raise UnsupportedError(
            "A hook can be registered here only on a Tensor that was computed in the same block.",
            "register it outside the converted function, or on `x * 1`.",
        )
    block = Block()
    gradient = block.add_arg(value.type.but(tracking=Tracking.TENSOR, kind=Kind.ARRAY if tensor.ndim else Kind.SCALAR))
    with trace.inside(block):
        block.yields = call_on_host(
            _run_hook, (function, handle(gradient)), {}, [gradient.type], lambda result: [result]
        )
    trace.append(hook, [value], {}, [block])


def _run_hook(function: Callable[[Any], Any], gradient: Tensor) -> Any:
    replaced = function(gradient)
    return gradient if replaced is None else replaced


def to_tensor(data: Any, dtype: Any = None, *, stop_gradient: bool = True, device: Any = None) -> Traced:
    array = ops.call_numpy(np.array, (numpy_calls.as_operand(data), dtype), {})
    tensor: Traced = detach(array, tracking=Tracking.TENSOR)
    tensor = tensor if device is None else tensor.to(device)
    if not stop_gradient:
        set_tensor_attribute(tensor, "stop_gradient", False)
    return tensor


def _as_grad_of(tensor: Traced, g: Any) -> Any:
    return g if g is None or getattr(g, "tracking", None) else to_tensor(g, tensor.dtype, device=tensor.device)


def set_tensor_attribute(tensor: Traced, name: str, value: Any) -> None:
    trace, buffer = current(), tensor.buffer
    if name == "grad":
        trace.journal.write(tensor_slot(tensor, "_grad"), cases(value, lambda g: _as_grad_of(tensor, g)))
    elif name != "stop_gradient":
        trace.journal.write(tensor_slot(tensor, name), value)
    elif bool(value) != tensor.stop_gradient:
        if buffer.path and not tensor.steps:
            raise UnsupportedError(
                f"`{buffer.path.label}.stop_gradient` cannot be set here.", "set it outside, or on a `.detach()`."
            )
        trace.outside.inputs.guard_grad_mode()
        (marked,) = trace.emit(detach, [tensor.value], {"tracking": Tracking.TENSOR if value else Tracking.GRADIENT})
        if any(section.staged and tensor.born < section.start for section in trace.sections):
            raise UnsupportedError("`.stop_gradient` cannot be set on some paths only.", "set it on a `.detach()`.")
        own = Buffer(marked, buffer.roots)
        own.identity = None
        Traced.__init__(tensor, own)
        if not value:
            trace.leaves.append(tensor.buffer)


TENSOR_ATTRIBUTES: dict[str, Callable[[Traced], Any]] = {
    "grad": lambda tensor: if_set(tensor_slot(tensor, "_grad").get(), lambda: None),
    "clear_grad": lambda tensor: lambda: set_tensor_attribute(tensor, "grad", None),
    "backward": lambda tensor: lambda *args, **kwargs: _backward(tensor, *args, **kwargs),
    "register_hook": lambda tensor: lambda function: _register_hook(tensor, function),
}
