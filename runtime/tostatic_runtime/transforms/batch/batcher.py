"""Walks a row function, and builds the code that runs it on all the rows.

A node that reads only uniform values is copied, and so runs once. Any other goes by its op's rule. One that cannot
starts a loop over the rows, which takes in the nodes that depend on it until what they leave can be stacked:

    big = x[x > 0]              mask = X > 0                        batched
    y = exp(big.sum())          S = stack(X[i][mask[i]].sum())      a loop, as `big` has a size of its own in each row
                                Y = exp(S)                          batched

A new value keeps the descriptor of the one that it stands for, with the rows' axis, so no size that was proved is lost.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir import IF, SAFEPOINT, WHILE, Block, If, Kind, Loop, Node, Value, clone_node, loop_block, rename, sizes
from ...ops.primitives.conversion import cast, track
from ...ops.primitives.memory import gradient_budget
from ...ops.primitives.shapes import iota
from ...ops.staging.symbolic import Symbolic
from . import subscripts  # noqa: F401  (it registers its rules)
from .branches import batch_branch
from .builder import BatchBuilder, Batched, RowIndex, Unbatchable
from .loops import batch_loop
from .profit import barely_read, elements
from .row_loop import declare_shape, dim_of, stack_rows, stacked_type, symbols_in, symbols_of
from .rules import rule_for


class Batcher(BatchBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Value, Symbolic] = {}  # what stands for each value of the row function
        self.steady: set[sizes.Atom] = set()  # the size symbols in scope that are the same for every row
        self.batched_carries: dict[Node, set[Value]] = {}  # of each loop; its index if the rows end it apart
        self.copied = 0  # the elements of a row that are moved only because of batching
        self.run_once: set[Node] = set()  # the new nodes that every row would run alike
        self.shares_budget = False  # whether the rows keep their gradients' residuals at the same time

    def rows(self, body: Block, first: Any, count: Any) -> list[Value]:
        """The stacked results of a row function, for `count` rows from `first` on."""
        self.first, self.count, self.steady = first, Symbolic(self.lift(count)), symbols_in(body.free_values())
        self.barely_read = barely_read(body)
        indices = iota(self.count) if isinstance(first, int) else iota(self.count) + first
        self.values[body.args[0]] = RowIndex(declare_shape(indices.value, [dim_of(self.count.value)]))
        return [self.stacked(x).value for x in self.run(body)]

    def read(self, value: Value) -> Symbolic:
        return self.values[value] if value in self.values else Symbolic(value)

    def is_batched(self, value: Value) -> bool:
        return isinstance(self.values.get(value), Batched)

    def bind(self, old: Value, new: Any, *, is_batched: bool) -> None:
        value = self.lift(new)
        type = stacked_type(old.type, dim_of(self.count.value)) if is_batched else old.type
        if not value.type.is_like(type) or value.type.device is not type.device:
            raise Unbatchable
        is_new = bool(self.block.nodes) and value.producer is self.block.nodes[-1]
        if value.type.tracking > type.tracking or (value.type.shape != type.shape and not is_new):
            value, is_new = track(value, tracking=type.tracking).value, True
        if is_new:
            value.type = type
        self.note(old, value, is_batched=is_batched)

    def note(self, old: Value, new: Value, *, is_batched: bool) -> None:
        """Let `new`, which already has the right descriptor, stand for `old`."""
        self.values[old] = (Batched if is_batched else Symbolic)(new)
        self.steady |= symbols_in([new])

    def take(self, old: Sequence[Value], new: Sequence[Value], are_batched: Sequence[bool]) -> None:
        """Let the arguments or the results of a new region stand for those of the old one."""
        for was, value, is_batched in zip(old, new, are_batched, strict=True):
            value.type = stacked_type(was.type, dim_of(self.count.value)) if is_batched else was.type
            self.note(was, value, is_batched=is_batched)

    @contextlib.contextmanager
    def on_other_rows(self, positions: Value, parts: dict[Value, Value]) -> Iterator[None]:
        """A context for a batch of only some rows, in which `parts` stand for the batched values from outside."""
        count, whole = self.count, {old: self.values[old] for old in parts}
        self.count = Symbolic(positions).shape[0]
        self.values |= {old: Batched(part) for old, part in parts.items()}
        try:
            yield
        finally:
            self.count = count
            self.values |= whole

    @contextlib.contextmanager
    def within(self, block: Block, mask: Any) -> Iterator[Block]:
        outer = self.mask, self.steady
        self.mask, self.steady = mask, set(self.steady)
        try:
            with self.inside(block):
                yield block
        finally:
            self.mask, self.steady = outer

    def run(self, block: Block) -> list[Symbolic]:
        """Add the batched form of a block's nodes, and give what stands for its yields."""
        reads = [node.reads() for node in block.nodes]
        last_use = {value: k for k, values in enumerate([*reads, block.yields]) for value in values}
        looped, live = list[Node](), dict[Value, None]()
        for k, node in enumerate(block.nodes):
            if live.keys().isdisjoint(reads[k]) and self._add(node, reads[k], may_be_early=bool(looped)):
                continue
            if self.mask is not None:
                raise Unbatchable
            looped.append(node)
            live = {value: None for value in [*live, *node.outputs] if last_use.get(value, 0) > k}
            if all(map(self._can_stack, live)):
                self._loop_over_rows(looped, list(live))
                looped, live = [], {}
        if looped:
            raise Unbatchable
        return list(map(self.read, block.yields))

    def _add(self, node: Node, reads: Sequence[Value], *, may_be_early: bool) -> bool:
        """Add the batched form of one node, if it has one."""
        length, copied, steady = len(self.block.nodes), self.copied, set(self.steady) if node.blocks else self.steady
        self.imitate(node)
        self.checked |= may_be_early  # the check that made it safe may come later now
        try:
            if node.op is gradient_budget and self.shares_budget:
                self.bind(node.output, gradient_budget(**node.attrs) // self.count, is_batched=False)
            elif not any(map(self.is_batched, reads)):
                self._copy(node, reads)
            elif node.op is IF:
                batch_branch(self, If(node))
            elif node.op is WHILE:
                batch_loop(self, Loop(node))
            else:
                self._apply_rule(node)
        except Unbatchable:
            self.block.nodes[length:], self.copied, self.steady = [], copied, steady
            return False
        return True

    def _copy(self, node: Node, reads: Sequence[Value]) -> None:
        self.block.nodes.append(copy := clone_node(node, {value: self.read(value).value for value in reads}))
        copy.checked = self.checked
        self.run_once.update(copy.walk() if self.mask is None else ())
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            self.note(old, new, is_batched=False)

    def _apply_rule(self, node: Node) -> None:
        if (rule := rule_for(node.op)) is None:
            raise Unbatchable
        results = rule(self, node, *map(self.read, node.inputs))
        for old, new in zip(node.outputs, results if node.op.many else [results], strict=True):
            self.bind(old, new, is_batched=node.op.reads_elements)

    def _can_stack(self, value: Value) -> bool:
        is_array = value.type.kind not in (Kind.LIST, Kind.OBJECT)
        return is_array and value not in self.barely_read and symbols_of(*value.type.shape) <= self.steady

    def _loop_over_rows(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        part, self.checked = Block([], list(nodes), list(results)), False
        with self.inside(loop_block([])) as body:
            self.emit(SAFEPOINT, [], {})
            renamed = {value: self._row_of(value, Symbolic(body.args[0])) for value in part.free_values()}
            body.nodes += [clone_node(node, renamed) for node in nodes]
            body.yields = rename(results, renamed)
        for old, new in zip(results, stack_rows(self, body, self.count.value), strict=True):
            self.bind(old, new, is_batched=True)
            self.copied += elements(old)

    def _row_of(self, old: Value, i: Symbolic) -> Value:
        x: Any = self.read(old)
        if not isinstance(x, Batched):
            return self.lift(x)
        if old.type.kind is Kind.LIST:
            row = self.each_item(x, lambda item: item[i], old.type).value
        else:
            row = cast(x[i], dtype=old.type.dtype, kind=old.type.kind).value
        row.type = old.type
        return row
