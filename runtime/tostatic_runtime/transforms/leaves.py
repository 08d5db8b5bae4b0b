"""The leaves that a program makes itself, as by `to_tensor(x, stop_gradient=False)`.

A backward pass from outside goes back to them as to the inputs. Only those that the caller holds keep a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.activity import active_values
from ..ir import Block, Node, Tracking, Value
from ..ops.primitives.conversion import detach


def inner_leaves(body: Block) -> list[Value]:
    return [node.output for node in body.walk() if node.op is detach and node.attrs["tracking"] is Tracking.GRADIENT]


def leaf_behind(output: Value) -> Value:
    """The leaf that an output stands for. That output is a `detach` of it, so that it has no history of its own."""
    assert output.producer
    return output.producer.inputs[0]


def outputs_with_history(body: Block, inputs: Sequence[Value]) -> set[Value]:
    """The outputs that depend on `inputs`, and the Tensors that depend on an inner leaf."""
    from_leaves = active_values(body.nodes, leaves) if (leaves := inner_leaves(body)) else set()
    tensors = {value for value in from_leaves if value.type.tracking is Tracking.GRADIENT}
    return (active_values(body.nodes, inputs) | tensors).intersection(body.yields)


def detach_other_outputs(body: Block, inputs: Sequence[Value]) -> None:
    """Cut from the inner leaves each output that is to have no history, such as a result of `value_and_grad`."""
    if leaves := inner_leaves(body):
        others = active_values(body.nodes, leaves) - outputs_with_history(body, inputs)
        for k, value in enumerate(body.yields):
            if value in others:
                body.nodes.append(node := Node(detach, [value], {"tracking": value.type.tracking}, [], None))
                body.yields[k] = node.add_output(value.type)
