"""The reference back end: each node's NumPy kernel, in order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import located
from ..ir import CALL, Attrs, Block, Descriptor, Kind, Node, Program, Value, callee_of, conform, run_quietly, view_of
from ..ir.regions import Execution
from ..ops.primitives.effects import check
from ..ops.primitives.stores import STORES, first_writes, refuse_self_overlap
from .snapshots import with_snapshots

Values = dict[Value, Any]
Runner = Callable[[Node, Sequence[Any]], list[Any]]


def interpret(program: Program) -> Callable[..., tuple[Any, ...]]:
    program = with_snapshots(program)
    types = [value.type for value in program.outputs]
    return entry_point(program, types, lambda inputs: run_block(program.body, inputs, {}), _owned)


def entry_point(
    program: Program,
    types: Sequence[Descriptor],
    run_body: Callable[[Sequence[Any]], list[Any]],
    copy: Callable[[Any, Descriptor], Any],
) -> Callable[..., tuple[Any, ...]]:
    """The function that runs a program. It gives a donated input back as it is, and a `copy` of any other result."""
    donated = first_writes(program.body)
    given_back = {program.inputs[k] for k in donated}

    def run(*inputs: Any) -> tuple[Any, ...]:
        refuse_self_overlap(inputs, donated)
        results = zip(run_body(inputs), program.outputs, types, strict=True)
        return tuple(data if value in given_back else copy(data, type) for data, value, type in results)

    return run


def _owned(data: Any, type: Descriptor) -> Any:
    if type.kind is Kind.LIST:
        return tuple(map(_copied, data))
    return _copied(data) if type.kind is Kind.ARRAY else data


def _copied(data: Any) -> Any:
    return data.copy() if isinstance(data, np.ndarray) else data


def run_block(block: Block, args: Sequence[Any], values: Values, run: Runner | None = None) -> list[Any]:
    """`run` takes the place of `run_kernel`."""
    values.update(zip(block.args, args, strict=True))
    _run_nodes(block.nodes, values, run or run_kernel)
    return [values[value] for value in block.yields]


def run_node(node: Node, values: Values, run: Runner | None = None) -> None:
    _run_nodes([node], values, run or run_kernel)


class _Suspended(NamedTuple):
    """A region op or a call that waits for one of its blocks, with the state of the block that it stands in."""

    node: Node
    execution: Execution
    rest: Iterator[Node]
    yields: Sequence[Value]
    values: Values
    depth: int


def _run_nodes(nodes: Sequence[Node], values: Values, run: Runner) -> None:
    """It keeps a stack of its own, so that calls nest as deeply as Python's do."""
    stack: list[_Suspended] = []
    rest, depth = iter(nodes), 0
    yields: Sequence[Value] = ()
    while True:
        yielded: Any = None
        for node in rest:
            operands = [values[value] for value in node.inputs]
            if node.blocks or node.op is CALL:
                execution = view_of(node).execute(operands) if node.blocks else _calling(node, operands, depth)
                stack.append(_Suspended(node, execution, rest, yields, values, depth))
                break
            values.update(zip(node.outputs, run(node, operands), strict=True))
        else:
            if not stack:
                return
            yielded = [values[value] for value in yields]
        node, execution, rest, yields, values, depth = stack[-1]
        try:
            block, args = execution.send(yielded)
        except StopIteration as end:
            values.update(zip(stack.pop().node.outputs, end.value, strict=True))
            continue
        if node.op is CALL:
            values, depth = {}, depth + 1
        values.update(zip(block.args, args, strict=True))
        rest, yields = iter(block.nodes), block.yields


def _calling(call: Node, operands: Sequence[Any], depth: int) -> Execution:
    if depth >= sys.getrecursionlimit():
        raise located(RecursionError("maximum recursion depth exceeded"), call.source)
    return (yield callee_of(call).body, operands)


def run_kernel(node: Node, operands: Sequence[Any]) -> list[Any]:
    """The results of a node without blocks."""
    outputs = zip(call_kernel(node, node.op.kernel, operands), node.outputs, strict=True)
    return [conform(data, value.type.kind) for data, value in outputs]


def call_kernel(node: Node, kernel: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Its results in a sequence. An error points at the user's line."""
    try:
        results = run_quietly(kernel, *operands, **kernel_attrs(node))
    except BaseException as error:
        if not is_declared_error(error, node):
            raise
        raise located(error, node.source) from None
    return results if node.op.many else [results]


def kernel_attrs(node: Node) -> Attrs:
    return {**node.attrs, "source": node.source} if node.op.warns else node.attrs


def is_declared_error(error: BaseException, node: Node) -> bool:
    """Whether the op is known to raise it. Any other error may come from a user's function, and keeps its frames."""
    is_ours = node.op in STORES or not node.op.effect
    return is_ours and (node.op is check or isinstance(error, node.op.raises(node)))
