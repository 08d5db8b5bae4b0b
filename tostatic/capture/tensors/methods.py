"""What a traced Tensor has that an array lacks: `.grad`, `.stop_gradient`, `.backward()` and hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime import eager, ops
from tostatic_runtime.eager import Parameter, Tensor, refusals
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import RunTimeValueError, UnsupportedError
from tostatic_runtime.ir import Block, Kind, Tracking, Value
from tostatic_runtime.ops.numpy.basics import without_gradient
from tostatic_runtime.ops.primitives.conversion import detach, overwrite, track
from tostatic_runtime.ops.primitives.effects import hook
from tostatic_runtime.signature.guards import NEEDS_GRADIENT

from ..boundary.environment import current_environment, environment_of
from ..boundary.host import call_on_host
from ..control.branches import cases, if_
from ..semantics import operands
from ..semantics.array_types import by_tracking
from ..semantics.replacements import replaces
from ..semantics.variables import grad_of, load_slot, store_slot, tensor_slot
from ..state.arrays import Traced, TracedBuffer, handle
from ..state.constants import carries_gradient
from ..state.trace import Trace, current
from ..state.values import Poison, TensorUse, next_serial
from . import data_parallel, gradients
from .versions import before_updates, require_one_version


def _stops_gradient(tensor: Traced) -> Any:
    current_environment().inputs.tracking_matters(tensor.value, NEEDS_GRADIENT)
    tensor.buffer.last_read = next_serial()
    return by_tracking(tensor, Tracking.GRADIENT, lambda: False, lambda: True)


def _backward(output: Traced, grad: Any = None, retain_graph: bool = False) -> None:
    trace = current()
    outer = [
        each.buffer
        for each in environment_of(trace).inputs.all
        if each.buffer and each.value.type.tracking is Tracking.GRADIENT
    ]
    leaves = [Traced(buffer) for buffer in [*outer, *trace.leaves]]
    against = [before_updates(leaf.value) for leaf in leaves]
    require_one_version(trace, leaves, [output])
    found = gradients.pull_back_here([output], [grad], against)
    if not retain_graph:
        _note_spent(trace, output.value)
    for leaf, (g, live) in zip(leaves, found, strict=True):
        if g is not None:
            gradients.require_self_contained(leaf.buffer, may_have_history=False)
            if_(live, lambda leaf=leaf, g=g: _accumulate(leaf, g))  # type: ignore[misc]
    data_parallel.after_backward(gradients.open_nodes(trace), output.value, list(zip(leaves, against, strict=True)))


def _note_spent(trace: Trace, output: Value) -> None:
    waiting = [output]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node and node.op not in (detach, overwrite) and not value.type.stop_gradient and value not in trace.spent:
            trace.spent.add(value)
            waiting += node.reads()


def _accumulate(leaf: Traced, g: Traced) -> None:
    slot = tensor_slot(leaf, "_grad")
    with grad_mode(False):
        total = cases(load_slot(slot), lambda old: gradients.as_tensor(g if old is None else old + g, leaf, False))
    store_slot(slot, total)


def _register_hook(tensor: Traced, function: Callable[[Any], Any]) -> Poison:
    trace, value = current(), tensor.value
    if tensor.stop_gradient:
        raise refusals.idle_hook()
    staged = [k for k, block in enumerate(trace.open) if any(s.staged and s.block is block for s in trace.transactions)]
    if not any(value.producer in block.nodes for block in trace.open[max(staged, default=0) :]):
        raise UnsupportedError(
            "A hook can be registered here only on a Tensor that was computed in the same block.",
            "register it outside the converted function, or on `x * 1`.",
        )
    block = Block()
    gradient = block.add_arg(value.type.but(tracking=Tracking.TENSOR, kind=Kind.ARRAY if tensor.ndim else Kind.SCALAR))
    with trace.inside(block), trace.uncovered():
        block.yields = call_on_host(
            _run_hook, (function, handle(gradient)), {}, [gradient.type], lambda result: [result]
        )
    trace.hooks.append((tensor, trace.append(hook, [value], {}, [block]), function))
    cure = "register the hook outside the converted function."
    return Poison(UnsupportedError, "The handle of a hook that is registered here cannot be used.", cure, trace.where())


def _run_hook(function: Callable[[Any], Any], gradient: Tensor) -> Any:
    replaced = function(gradient)
    return gradient if replaced is None else replaced


def to_tensor(data: Any, dtype: Any = None, *, stop_gradient: bool = True, device: Any = None) -> Traced:
    array = ops.call_numpy(np.array, (operands.as_operand(data), dtype), {})
    if array.tracking:
        current_environment().inputs.stops_because_tensor(array.value)
    # Only a copy of a Tensor is a leaf. NumPy values keep the gradient that a function transform takes of them.
    tensor: Traced = track(without_gradient(array) if array.tracking else array, tracking=Tracking.TENSOR)
    if not stop_gradient and not array.tracking and carries_gradient(current(), array.value):
        raise refusals.new_leaf()
    tensor = tensor if device is None else tensor.to(device)
    if not stop_gradient:
        _set_stop_gradient(tensor, False)
    return tensor


def parameter(*args: Any, **kwargs: Any) -> Any:
    try:
        return operands.call_on_operands(Parameter, args, kwargs)
    except RunTimeValueError as error:
        raise UnsupportedError(
            "A Parameter cannot be made here from run-time values, such as a layer's random weights.",
            "make it, or its layer, outside the converted function.",
            values=error.values,
        ) from None


def _as_grad_of(tensor: Traced, g: Any) -> Any:
    return g if g is None or getattr(g, "tracking", None) else to_tensor(g, tensor.dtype, device=tensor.device)


def set_attribute(tensor: Traced, name: str, value: Any) -> None:
    trace, buffer = current(), tensor.buffer
    if name == "grad" and value is None and tensor.steps:
        return  # a view has none
    if name == "grad":
        store_slot(tensor_slot(tensor, "_grad"), cases(value, lambda g: _as_grad_of(tensor, g)))
        if value is not None and not buffer.path:
            tensor.note_made()
    elif name != "stop_gradient":
        store_slot(tensor_slot(tensor, name), value)
    elif bool(value) != tensor.stop_gradient:
        if buffer.path and not tensor.steps:
            raise UnsupportedError(
                f"`{buffer.path.label}.stop_gradient` cannot be set here.", "set it outside, or on a `.detach()`."
            )
        if any(transaction.staged and tensor.born < transaction.start for transaction in trace.transactions):
            raise UnsupportedError("`.stop_gradient` cannot be set on some paths only.", "set it on a `.detach()`.")
        memory = tensor.detach().aliases
        _set_stop_gradient(tensor, bool(value))
        tensor.buffer.shares(memory)


def _set_stop_gradient(tensor: Traced, stop: bool) -> None:
    """Give a Tensor a buffer of its own, with a new history or none. It keeps its class and its `.grad`."""
    trace, old = current(), tensor.buffer
    environment_of(trace).inputs.guard_grad_mode()
    (value,) = trace.emit(detach, [tensor.value], {"tracking": Tracking.TENSOR if stop else Tracking.GRADIENT})
    own = TracedBuffer(value, old.roots)
    own.identity, was_made = None, not tensor.steps and old in trace.made_tensors
    if was_made:
        own.tensor_class, own.grad = old.tensor_class, old.grad
        trace.leaves.pop(old, None)
    Traced.__init__(tensor, own)
    if was_made or not tensor.stop_gradient:
        tensor.note_made(is_leaf=not tensor.stop_gradient)


def _is_leaf(tensor: Traced) -> Any:
    tensor.note_use(TensorUse.ASKS_LEAF)
    return tensor.is_leaf or _stops_gradient(tensor)


ATTRIBUTES: dict[str, Callable[[Traced], Any]] = {
    "grad": grad_of,
    "stop_gradient": _stops_gradient,
    "is_leaf": _is_leaf,
    "clear_grad": lambda tensor: lambda: set_attribute(tensor, "grad", None),
    "backward": lambda tensor: lambda *args, **kwargs: _backward(tensor, *args, **kwargs),
    "register_hook": lambda tensor: lambda function: _register_hook(tensor, function),
}

replaces(Parameter)(parameter)
replaces(eager.to_tensor, Tensor)(functools.partial(operands.call_by_case, to_tensor))
