"""Tensors that the function makes, and that have more than their elements: a leaf, a Parameter, a `.grad`, a hook.

One that leaves gets all of that back after the run. A join keeps only elements and history, so a use of a joined value
that could tell is refused, once the finished program shows what was joined.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tostatic_runtime.analysis.aliases import passed_along, passed_by_call
from tostatic_runtime.analysis.reachability import reachable
from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.tape import Accumulator
from tostatic_runtime.errors import AliasError, UnsupportedError
from tostatic_runtime.ir import Block, Program, Tracking, Value
from tostatic_runtime.ops.primitives.conversion import overwrite

from ..state.arrays import Traced, TracedBuffer
from ..state.trace import Trace
from ..state.values import TensorUse
from .environment import environment_of

_CURES = {
    TensorUse.LEAVES: "hand out a `.detach()` or a `.copy()` of it, or make it after the branch or the loop. For a "
    "snapshot of a layer, make the copy outside, and write to its parameters under `ts.no_grad()`.",
    TensorUse.ASKS_CLASS: "do that before the branch or the loop, or make the Parameter after it.",
    TensorUse.ASKS_LEAF: "make the leaf after the branch or the loop. Or make one before it, and write to that under "
    "`ts.no_grad()`.",
}


def restored(cls: type[Tensor], data: Tensor, grad: Tensor | None, leaf: Tensor | None) -> Tensor:
    """A `cls` on the memory of `data`. With `leaf`, the output that stands for it on the tape, it takes that place."""
    made = object.__new__(cls)
    made._data, made._buffer, made._grad = data._data, data._buffer, grad
    made._edge, made._view = data._edge, data._view
    if leaf is not None:
        accumulator: Any = leaf._edge[0] if leaf._edge else Accumulator(made)
        accumulator.leaf, made._edge, made._view = weakref.ref(made), (accumulator, 0), None
    return made


def add_hook(tensor: Any, hook: Callable[[Any], Any]) -> None:
    if isinstance(tensor, Tensor) and not tensor.stop_gradient:  # the history of a function transform has ended
        tensor.register_hook(hook)


def refuse_view_of_shared_leaf(trace: Trace, array: Traced) -> None:
    """Refuse a view of a leaf that lies in another Tensor's memory. Built from that Tensor, it would miss the leaf."""
    for leaf in () if array.stop_gradient else array.buffer.roots.intersection(trace.leaves):
        if isinstance(leaf, TracedBuffer) and leaf.is_shared:
            maker = array.first_value.producer
            raise AliasError(
                "This may be a view of a leaf that was made by setting `.stop_gradient`, and is returned or stored.",
                "hand out a `.copy()` of it, or make the leaf with `ts.to_tensor`.",
                source=maker.source if maker else None,
            )


def refuse_joined_tensors(trace: Trace) -> None:
    """Refuse each use that took a value for an ordinary Tensor, if on some path it is more."""
    outer = [each for each in environment_of(trace).inputs.all if each.value.type.tracking]
    origins = {
        TensorUse.LEAVES: [*trace.made_tensors.values()],  # an outer Tensor leaves as itself
        TensorUse.ASKS_LEAF: [
            *trace.made_tensors.values(),
            *(each.value for each in outer if each.value.type.tracking is Tracking.GRADIENT),
        ],
        TensorUse.ASKS_CLASS: [
            *(value for buffer, value in trace.made_tensors.items() if buffer.tensor_class is not Tensor),
            *(each.value for each in outer if each.path.type is not Tensor),
        ],
    }
    for use, cure in _CURES.items():
        asked = [(value, source) for value, how, source in trace.tensor_uses if how is use]
        joined = _joined_from(trace.block, origins[use]) if asked and origins[use] else set()
        for value, source in asked:
            if value in joined:
                cause = f"This Tensor {use.value}, but a branch, a loop or a list of run-time length has chosen it."
                where = source or (value.producer.source if value.producer else None)
                raise UnsupportedError(cause, cure, source=where, values=(value,))


def _joined_from(body: Block, origins: Iterable[Value]) -> set[Value]:
    """The results of joins that are one of `origins` on some path, whatever `no_grad` has written to it."""
    targets: dict[Value, list[Value]] = defaultdict(list)
    for node in (node for block in Program("", body).bodies for node in block.walk()):
        sources = {node.output: node.inputs[:1]} if node.op is overwrite else passed_along(node) | passed_by_call(node)
        for target, some in sources.items():
            for source in some:
                targets[source].append(target)
    found = reachable((target for origin in origins for target in targets[origin]), targets.get)
    return {value for value in found if not (value.producer and value.producer.op is overwrite)}
