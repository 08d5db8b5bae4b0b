"""The reference back end: each node's NumPy kernel, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import located
from ..ir import IF, WHILE, Block, Kind, Node, Program, Value, conform, tracing
from ..ops.primitives.effects import check
from ..ops.primitives.stores import STORES, first_writes, refuse_self_overlap
from .snapshots import with_snapshots

Values = dict[Value, Any]
Runner = Callable[[Node, Sequence[Any]], list[Any]]


def interpret(program: Program) -> Callable[..., tuple[Any, ...]]:
    program = with_snapshots(program)
    donated = first_writes(program.body)
    given_back = {program.inputs[k] for k in donated}

    def run(*inputs: Any) -> tuple[Any, ...]:
        refuse_self_overlap(inputs, donated)
        results = zip(run_block(program.body, inputs, {}), program.outputs, strict=True)
        return tuple(data if value in given_back else _owned(data, value.type.kind) for data, value in results)

    return run


def _owned(data: Any, kind: Kind) -> Any:
    if kind is Kind.LIST:
        return tuple(_owned(item, Kind.ARRAY) for item in data)
    return data.copy() if kind is Kind.ARRAY and isinstance(data, np.ndarray) else data


def run_block(block: Block, args: Sequence[Any], values: Values, run: Runner | None = None) -> list[Any]:
    """`run` takes the place of `run_kernel`."""
    values.update(zip(block.args, args, strict=True))
    for node in block.nodes:
        run_node(node, values, run)
    return [values[value] for value in block.yields]


def run_node(node: Node, values: Values, run: Runner | None = None) -> None:
    operands = [values[value] for value in node.inputs]
    if node.op is IF:
        results = run_block(node.blocks[0 if operands[0] else 1], (), values, run)
    elif node.op is WHILE:
        limit, go, *results = operands
        for index in range(limit):
            if not go:
                break
            go, *results = run_block(node.blocks[0], (index, *results), values, run)
    else:
        results = (run or run_kernel)(node, operands)
    values.update(zip(node.outputs, results, strict=True))


def run_kernel(node: Node, operands: Sequence[Any]) -> list[Any]:
    """The results of a node without blocks."""
    outputs = zip(call_kernel(node, node.op.kernel, operands), node.outputs, strict=True)
    return [conform(data, value.type.kind) for data, value in outputs]


def call_kernel(node: Node, kernel: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Its results in a sequence. An error points at the user's line."""
    try:
        with np.errstate(all="ignore"), tracing(None):
            results = kernel(*operands, **node.attrs)
    except BaseException as error:
        if not is_foreseen(error, node):
            raise
        raise located(error, node.source) from None
    return results if node.op.many else [results]


def is_foreseen(error: BaseException, node: Node) -> bool:
    """Whether the op is known to raise it. Any other error may come from a user's function, and keeps its frames."""
    is_ours = node.op in STORES or not node.op.effect
    return is_ours and (node.op is check or isinstance(error, node.op.raises(node)))
