"""Translates a program to ONNX nodes in the open graph. An op with no rule and no decomposition is refused."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.distributed import collectives
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import BOOL, CONST, IF, INT, WHILE, Block, Dim, If, Kind, Loop, Node, Program, Value
from tostatic_runtime.ops.primitives.draws import draw, new_generator
from tostatic_runtime.ops.primitives.effects import check, error_text, print_
from tostatic_runtime.ops.primitives.lists import list_get, list_new, list_put
from tostatic_runtime.ops.primitives.sorting import argpartition, partition
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic

from . import arithmetic, functions, indexing, linalg, lists, logs, reductions  # noqa: F401  (they fill RULES)
from .arrays import length
from .graph import Wire, branch, constant, loop, require_scalar, scope
from .rules import RULES

_OUTSIDE = "do that outside the exported function, or ship it with `ts.save`."
_REFUSALS = {
    **dict.fromkeys(collectives.OPS, collectives.NOT_PORTABLE),
    print_: ("ONNX cannot print.", "remove the `print`, or return the value."),
    **dict.fromkeys(
        [draw, new_generator],
        ("ONNX cannot follow NumPy's random streams.", "pass the draws in, or export a Layer after `.eval()`."),
    ),
    **dict.fromkeys(
        [partition, argpartition],
        ("ONNX cannot reproduce the order that NumPy's partition leaves.", "use `np.sort` or `np.argsort`."),
    ),
}


def translate(program: Program, inputs: Mapping[Value, Wire]) -> list[Wire]:
    """The wires of its outputs, given those of the inputs that it reads."""
    return _Translator(program).block(Block(list(inputs), program.body.nodes, program.outputs), list(inputs.values()))


def require_real(value: Value) -> None:
    dtype = value.type.dtype
    if value.type.kind is not Kind.OBJECT and (dtype.kind == "c" or dtype.itemsize > 8):
        raise UnsupportedError(f"ONNX has no arithmetic on {dtype}.", _OUTSIDE, source=scope().source)


class _Translator:
    def __init__(self, program: Program) -> None:
        self.held: dict[Value, Any] = {}
        self.pooled = lists.pooled_lists(program)
        self.measurable: ChainMap[Dim, tuple[Wire, int]] = ChainMap()  # an axis in scope with each run-time size
        self.log_keys: dict[Node, int] = {}

    def block(self, block: Block, args: Sequence[Any] = ()) -> list[Any]:
        self.measurable = self.measurable.new_child()
        self._bind(block.args, args)
        for node in block.nodes:
            scope().source = node.source or scope().source
            self._bind(node.outputs, self._node(node, list(map(self.held.get, node.inputs))))
        self.measurable = self.measurable.parents
        return [self.held[value] for value in block.yields]

    def _bind(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            if value.type.kind not in (Kind.LIST, Kind.OBJECT):
                result = result.cast(value.type.dtype)
                for axis, dim in enumerate(value.type.shape):
                    self.measurable.setdefault(dim, (result, axis))
            self.held[value] = result

    def _node(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        for value in [*node.inputs, *node.outputs]:
            require_real(value)
        if node.op is CONST:
            return [constant(node.attrs["data"])]
        if node.op is IF:
            return self._branch(If(node))
        if node.op is WHILE:
            return self._loop(Loop(node))
        if node.op is check:
            require_scalar(operands[0].cast(BOOL), error_text(node))
            return []
        if node.op is list_new:
            return [lists.empty(node.output.type, node.output in self.pooled)]
        if node.op is list_put and isinstance(operands[0], logs.Log):
            return [operands[0].put(self.log_keys[node], *operands[1:])]
        if node.op is list_get and isinstance(operands[0], logs.Log):
            return [operands[0].recent[self.log_keys[node]]]
        try:
            return self._by_rule(node, operands)
        except NotImplementedError as missing:
            cause, cure = _REFUSALS.get(node.op, (f"ONNX has no op for {missing}.", _OUTSIDE))
            raise UnsupportedError(cause, cure, source=scope().source) from None

    def _by_rule(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.op in RULES:
            results = RULES[node.op](node, *operands)
            return results if node.op.many else [results]
        if not node.op.decomposition:
            raise NotImplementedError(f"`{node.op.label(node.attrs)}`")
        staging = Staging()
        with staging.active():
            operands = [Symbolic(value) for value in node.inputs]
            if node.op.elementwise:  # a formula's steps may overflow float16 where its result does not
                operands = [x.astype(np.float32) if x.dtype == np.float16 else x for x in operands]
            results = node.op.decomposition(*operands, **node.attrs)
            staging.block.yields = list(map(staging.lift, results if node.op.many else [results]))
        return self.block(staging.block)

    def _branch(self, region: If) -> list[Any]:
        condition = self.held[region.condition].cast(BOOL)
        return branch(condition, lambda: self.block(region.then), lambda: self.block(region.otherwise))  # type: ignore[no-any-return]

    def _loop(self, region: Loop) -> list[Any]:
        limit, condition = self.held[region.limit], self.held[region.condition]
        starts = [self.held[start] for start in region.starts]
        logged = {k: log for k in range(len(starts)) if (log := self._first_log(region, starts, k))}

        def step(index: Wire, carries: list[Any]) -> Any:
            args = [logged[k]._replace(recent=held) if k in logged else held for k, held in enumerate(carries)]
            again, *ends = self.block(region.body, [index, *args])
            records = {k: ends[k].record(region.results[k].type.ndim) for k in logged}
            return again.cast(BOOL), [end.recent if k in logged else end for k, end in enumerate(ends)], records

        carried = [logged[k].recent if k in logged else start for k, start in enumerate(starts)]
        finals, records = loop(limit.cast(INT), condition.cast(BOOL), carried, step)
        return [logs.replayed(starts[k], records[k]) if k in logged else final for k, final in enumerate(finals)]

    def _first_log(self, region: Loop, starts: Sequence[Any], k: int) -> logs.Log | None:
        """What stands for a loop's carry on its first iteration, if a log can."""
        is_stack = region.results[k].type.kind is Kind.LIST and isinstance(starts[k], Wire)
        if not is_stack or not (uses := logs.uses_of(region, region.carries[k])):
            return None
        dims = uses.puts[0].inputs[2].type.shape if uses.needs_sizes else ()
        if not all(isinstance(dim, int) or dim in self.measurable for dim in dims):
            return None
        self.log_keys |= uses.keys
        sizes = [dim if isinstance(dim, int) else length(*self.measurable[dim]) for dim in dims]
        return uses.first_log(starts[k], starts[uses.counter], sizes)
