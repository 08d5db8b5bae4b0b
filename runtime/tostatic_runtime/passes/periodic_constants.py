"""Periodic constant propagation: folds the tests on integer carries that only go round a few constants.

After `u, v = v, u` such carries say which array each name holds, and every write asks whether they are equal.
They are (0, 1), then (1, 0), then (0, 1) again, so the test is always false.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..ir import BOOL, WHILE, Block, Loop, Node, Value, rewrite_nodes
from ..ops.staging.replacing import staged_for
from .evaluation import evaluate

_MOST_VALUES, _MOST_ITERATIONS = 6, 32  # A carry that takes more values is a counter, and is followed no further.
Constants = dict[Value, Any]


def fold_periodic_tests(body: Block) -> None:
    for loop in [Loop(node) for node in body.walk() if node.op is WHILE]:
        if iterations := _possible_iterations(loop):
            rewrite_nodes(loop.body, functools.partial(_folded, iterations), enters=lambda node: False)


def _possible_iterations(loop: Loop) -> list[Constants]:
    """The constants of a few iterations, such that any iteration is like one of them. Empty if there are too many."""
    iterations: list[Constants] = []
    states = [tuple(start.constant if type(start.constant) is int else None for start in loop.starts)]
    while len(states[0]) - states[0].count(None) > 1 and len(iterations) < _MOST_ITERATIONS:
        iterations.append(_constants(loop, states[-1]))
        histories = zip(loop.nexts, zip(*states, strict=True), strict=True)
        state = tuple(
            None if None in past or len(set(past)) > _MOST_VALUES else iterations[-1].get(end, end.constant)
            for end, past in histories
        )
        if state in states:
            return iterations
        states.append(state)
    return []


def _constants(loop: Loop, state: tuple[Any, ...]) -> Constants:
    known = dict(zip(loop.args, state, strict=True))
    for node in loop.body.nodes:
        if node.op.elementwise and not node.output.type.shape:
            operands = [known.get(value, value.constant) for value in node.inputs]
            result = None if any(operand is None for operand in operands) else evaluate(node, operands)
            known[node.output] = result[()] if isinstance(result, np.ndarray) else result
    return known


def _folded(iterations: list[Constants], node: Node) -> list[Node] | None:
    is_test = node.op.elementwise and node.output.type.dtype == BOOL
    answers = {each.get(node.output) for each in iterations} if is_test else {None}
    if len(answers) > 1 or None in answers:
        return None
    with staged_for(node) as staging:
        staging.give(node.output, answers.pop())
    return staging.block.nodes
