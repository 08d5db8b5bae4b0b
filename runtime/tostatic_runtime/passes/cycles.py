"""Settles the tests on integer carries that only go round a few constants.

After `u, v = v, u` such carries say which array each name holds, and every write asks whether they are equal.
Following them until they repeat shows that they never are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir import BOOL, WHILE, Block, Node, Value
from ..ops.staging.replacing import staged_for
from .evaluation import evaluate

_MOST_VALUES, _MOST_TRIPS = 6, 32  # A carry that takes more values is a counter, and is followed no further.


def settle_cyclic_tests(body: Block) -> None:
    for loop in [node for node in body.walk() if node.op is WHILE]:
        if trips := _possible_trips(loop):
            block = loop.blocks[0]
            block.nodes = [new for node in block.nodes for new in _settled(node, trips)]


def _possible_trips(loop: Node) -> list[dict[Value, Any]]:
    """What is known in each of a few trips, such that any trip is like one of them. Empty if there are too many."""
    (body,), trips = loop.blocks, list[dict[Value, Any]]()
    states = [tuple(start.constant if type(start.constant) is int else None for start in loop.inputs[2:])]
    while len(states[0]) - states[0].count(None) > 1 and len(trips) < _MOST_TRIPS:
        trips.append(_known_values(body, states[-1]))
        flows = zip(body.yields[1:], zip(*states, strict=True), strict=True)
        state = tuple(
            None if None in past or len(set(past)) > _MOST_VALUES else trips[-1].get(end, end.constant)
            for end, past in flows
        )
        if state in states:
            return trips
        states.append(state)
    return []


def _known_values(body: Block, state: tuple[Any, ...]) -> dict[Value, Any]:
    known = dict(zip(body.args[1:], state, strict=True))
    for node in body.nodes:
        if node.op.elementwise and not node.output.type.shape:
            operands = [known.get(value, value.constant) for value in node.inputs]
            result = None if any(operand is None for operand in operands) else evaluate(node, operands)
            known[node.output] = result[()] if isinstance(result, np.ndarray) else result
    return known


def _settled(node: Node, trips: list[dict[Value, Any]]) -> list[Node]:
    is_test = node.op.elementwise and node.output.type.dtype == BOOL
    answers = {trip.get(node.output) for trip in trips} if is_test else {None}
    if len(answers) > 1 or None in answers:
        return [node]
    with staged_for(node) as staging:
        staging.give(node.output, answers.pop())
    return staging.block.nodes
