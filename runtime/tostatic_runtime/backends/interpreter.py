"""The reference back end: each node's NumPy kernel, in order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import located
from ..ir import (
    CALL,
    CALLER,
    ON_ERROR,
    SAFEPOINT,
    TRY,
    Attrs,
    Block,
    Descriptor,
    Kind,
    LandingPad,
    Node,
    Program,
    Try,
    Value,
    callee_of,
    conform,
    run_quietly,
    run_untraced,
    view_of,
)
from ..ir.exits import Caught
from ..ir.regions import Execution
from ..ops.primitives.effects import check, host
from ..ops.primitives.stores import STORES, first_writes, references, refuse_self_overlap
from ..passes.exits import stops_only_at_safepoints
from ..signals import interruptible, raise_held
from .exits import aborting_errors, report_exit
from .interrupts import place_safepoints, runs_users_code, with_signals_held
from .snapshots import with_snapshots

Values = dict[Value, Any]
Runner = Callable[[Node, Sequence[Any]], list[Any]]
Copier = Callable[[Any, Descriptor], Any]


def interpret(program: Program) -> Callable[..., tuple[Any, ...]]:
    return entry_point(program, _types(program.outputs), run_kernel, _owned)


def entry_point(
    program: Program,
    types: Sequence[Descriptor],
    run_one: Runner,
    copy: Copier,
) -> Callable[..., tuple[Any, ...]]:
    """The function that runs a program. It gives a donated input back as it is, and a `copy` of any other result."""
    program = with_snapshots(program)
    place_safepoints(program)  # It changes only a program with stores, which has just been copied.
    written, given_back = first_writes(program.body), set(references(program.body).values())

    def run(*inputs: Any) -> tuple[Any, ...]:
        refuse_self_overlap(inputs, written)
        values = dict(zip(program.inputs, inputs, strict=True))
        _Machine(program.body.nodes, values, run_one, copy).run()
        results = zip(program.outputs, types, strict=True)
        return tuple(values[value] if value in given_back else copy(values[value], type) for value, type in results)

    return with_signals_held(run) if stops_only_at_safepoints(program) else interruptible(run)


def _owned(data: Any, type: Descriptor) -> Any:
    if type.kind is Kind.LIST:
        return tuple(map(_copied, data))
    return _copied(data) if type.kind is Kind.ARRAY else data


def _copied(data: Any) -> Any:
    return data.copy() if isinstance(data, np.ndarray) else data


def run_block(block: Block, args: Sequence[Any], values: Values, run: Runner | None = None) -> list[Any]:
    """`run` takes the place of `run_kernel`."""
    values.update(zip(block.args, args, strict=True))
    _Machine(block.nodes, values, run or run_kernel).run()
    return [values[value] for value in block.yields]


def run_node(node: Node, values: Values, run: Runner | None = None) -> None:
    _Machine([node], values, run or run_kernel).run()


@dataclass(slots=True)
class _Frame:
    """A block that is being run. `execution` is that of the node that owns it, and waits for what it yields."""

    rest: Iterator[Node]
    yields: Sequence[Value]
    values: Values
    node: Node | None = None
    execution: Execution | None = None
    cover: Node | None = None
    depth: int = 0


class _Machine:
    """It keeps a stack of its own, so that calls nest as deeply as Python's do."""

    def __init__(self, nodes: Sequence[Node], values: Values, run: Runner, copy: Copier = _owned) -> None:
        self.stack, self.run_kernel, self.copy = [_Frame(iter(nodes), (), values)], run, copy

    def run(self) -> None:
        while self.stack:
            try:
                self._advance(self.stack[-1])
            except BaseException as error:
                if not self._land(error):
                    raise

    def _advance(self, frame: _Frame) -> None:
        """Run the innermost block until it ends, or another opens."""
        values = frame.values
        for node in frame.rest:
            operands = [values[value] for value in node.inputs]
            if node.op is ON_ERROR:
                frame.cover = node
            elif node.blocks or node.op is CALL:
                execution = view_of(node).execute(operands) if node.blocks else _calling(node, operands, frame.depth)
                return self._resume(node, execution, execution.send, None)
            else:
                values.update(zip(node.outputs, self._results(node, operands), strict=True))
        self.stack.pop()
        yielded = [values[value] for value in frame.yields]
        if frame.node and frame.execution:
            self._resume(frame.node, frame.execution, frame.execution.send, yielded)
        elif frame.node:
            self._leave(LandingPad(frame.node), values, yielded)

    def _results(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        try:
            if node.op is SAFEPOINT:
                raise_held()
            return (interruptible(self.run_kernel) if runs_users_code(node) else self.run_kernel)(node, operands)
        except aborting_errors(node):
            self.stack.clear()
            raise

    def _resume(self, node: Node, execution: Execution, step: Callable[[Any], Any], given: Any) -> None:
        outer = self.stack[-1]
        try:
            block, args = step(given)
        except StopIteration as end:
            return outer.values.update(zip(node.outputs, end.value, strict=True))
        is_call = node.op is CALL
        values = {} if is_call else outer.values
        values.update(zip(block.args, args, strict=True))
        cover = outer.cover if outer.cover and not is_call and view_of(node).inherits_cover(block) else None
        self.stack.append(
            _Frame(iter(block.nodes), block.yields, values, node, execution, cover, outer.depth + is_call)
        )

    def _land(self, error: BaseException) -> bool:
        """Open the pad that covers the failed node, or else the call that led there. False if there is none."""
        while self.stack and not self.stack[-1].cover:
            self._leave_function()
        if self.stack:
            frame = self.stack[-1]
            assert frame.cover
            pad = LandingPad(frame.cover)
            frame.values[pad.error] = error
            self.stack.append(_Frame(iter(pad.body.nodes), pad.body.yields, frame.values, pad.node, depth=frame.depth))
        return bool(self.stack)

    def _leave(self, pad: LandingPad, values: Values, yielded: Sequence[Any]) -> None:
        if pad.label == CALLER:
            report_exit(error := values.pop(pad.error), pad, list(map(self.copy, yielded, _types(pad.body.yields))))
            self._leave_function()
            raise error
        while not _is_body_of(frame := self.stack.pop(), pad.label):
            pass
        assert frame.node and frame.execution
        self._resume(frame.node, frame.execution, frame.execution.throw, Caught(*yielded))

    def _leave_function(self) -> None:
        depth = self.stack[-1].depth
        while self.stack and self.stack[-1].depth == depth:
            self.stack.pop()


def _is_body_of(frame: _Frame, label: int) -> bool:
    node = frame.node
    return bool(node and node.op is TRY and Try(node).label == label and frame.yields is Try(node).body.yields)


def _types(values: Sequence[Value]) -> list[Descriptor]:
    return [value.type for value in values]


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
        results = caller_of(node)(kernel, *operands, **kernel_attrs(node))
    except BaseException as error:
        if not is_declared_error(error, node):
            raise
        raise located(error, node.source) from None
    return results if node.op.many else [results]


def caller_of(node: Node) -> Callable[..., Any]:
    """What calls its kernel. A host call has the floating-point modes of the program's caller."""
    return run_untraced if node.op is host else run_quietly


def kernel_attrs(node: Node) -> Attrs:
    return {**node.attrs, "source": node.source} if node.op.warns else node.attrs


def is_declared_error(error: BaseException, node: Node) -> bool:
    """Whether the op is known to raise it. Any other error may come from a user's function, and keeps its frames."""
    is_ours = node.op in STORES or not node.op.effect
    return is_ours and (node.op is check or isinstance(error, node.op.raises(node)))
