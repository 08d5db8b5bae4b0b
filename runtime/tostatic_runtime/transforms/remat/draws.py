"""Large draws, for which a replay keeps the state of the generator, and draws again from a copy of that.

To take a state costs time, so a draw keeps its results until they have filled its allowance.
"""

from __future__ import annotations

import math
from typing import Any

from ...ir import Kind, Node, Value, sizes
from ...ops.primitives.draws import STATE, draw, redraw
from ...ops.primitives.lists import list_get, list_put
from ...ops.staging.symbolic import Staging, Symbolic
from ..residuals.storage import KeptResult, ResidualStorage
from .schedule import larger, select, stacked_bytes

# Native code makes up to 1,024 numbers without Python, which is given up only if the user has asked to save memory.
_FEWEST_NUMBERS, _FEWEST_IF_ASKED = 1025, 64


def is_large_draw(node: Node, budget: float | None) -> bool:
    if node.op is not draw or not node.outputs or any(x.type.kind is Kind.LIST for x in node.inputs):
        return False
    shape: Any = node.outputs[0].type.shape
    fewest = _FEWEST_NUMBERS if budget is None and not node.recomputed else _FEWEST_IF_ASKED
    return not sizes.is_static(shape) or math.prod(shape) >= fewest


def gives_state(node: Node) -> bool:
    return node.op is draw and "gives_state" in node.attrs


def keep_draw(storage: ResidualStorage, node: Node, allowance: Value) -> dict[Value, KeptResult]:
    """Each slot of the two stacks has the result and an empty state, or else a state and no result."""
    drawn, block = node.outputs[0], storage.nesting.block_of(node.outputs[0])
    if not gives_state(node):
        count, total = storage.lasting_count(block), storage.lasting_total(drawn, lambda: stacked_bytes([drawn]))

        def most_bytes() -> Any:
            """A state must save at least half of what a result has taken on average."""
            is_full = Symbolic(total) > (0 if node.recomputed else Symbolic(allowance))
            return select(is_full, Symbolic(total) // larger(2 * Symbolic(count), 1), 0)

        node.inputs = [*node.inputs, storage.insert_before(drawn, most_bytes)]
        node.attrs = {**node.attrs, "gives_state": True}
        storage.nesting.define(block, node.add_output(STATE.but(shape=(sizes.fresh(),)), "generator state"))
    state = node.outputs[1]

    def put_if_no_state(builder: Staging, stack: Symbolic, slot: Symbolic, item: Symbolic) -> Any:
        return builder.choose(Symbolic(state).shape[0] > 0, lambda: stack, lambda: list_put(stack, slot, item))

    return {drawn: storage.lasting(drawn, put_if_no_state), state: storage.lasting(state)}


def draw_again(
    builder: Staging, node: Node, operands: list[Value], results: KeptResult, states: KeptResult
) -> tuple[Value, Value]:
    """The results of a draw that `gives_state`. `operands` and the slots are those of the replay."""
    attrs = {name: value for name, value in node.attrs.items() if name != "gives_state"}
    with builder.active():
        state = list_get(Symbolic(states.stack), Symbolic(states.slot))
        again = builder.choose(
            state.shape[0] > 0,
            lambda: redraw(state, *map(Symbolic, operands), **attrs)[0],
            lambda: list_get(Symbolic(results.stack), Symbolic(results.slot)),
        ).value
    again.type, state.value.type = (value.type for value in node.outputs)
    return again, state.value
