"""Chooses the loops to checkpoint. That costs a second copy of a loop, so any that cannot gain from it is left out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ...analysis.cost import likely_bytes, likely_size
from ...analysis.effects import has_effect
from ...analysis.iterations import IterationContext
from ...analysis.nesting import Nesting
from ...analysis.ranges import Ranges
from ...analysis.uses import UseIndex
from ...errors import in_units
from ...ir import CALL, MAX_INT, WHILE, Block, Dim, Loop, Node, Value, sizes
from ...ops.primitives.barriers import reread
from ...ops.primitives.indexing import index, key_operands, update
from ..handlers.pads import main_blocks
from .draws import is_large_draw
from .replay import can_be_stacked
from .schedule import item_bytes

_SMALL_BYTES = 128 * 2**20  # Residuals that are proved to take less are taken to fit the default budget anywhere.
INNER_SHARE = 4  # One execution of an inner loop may take this fraction of what the loop around it may.
_MOST_PER_PART = 32  # times the part of an array that an iteration reads or writes


class LoopChooser:
    def __init__(self, nesting: Nesting, stored: Collection[Value], budget: float | None, parts: set[Value]) -> None:
        """`parts` are small parts of inputs, which are stored so that no input need be copied whole."""
        self._parts = parts
        self._nesting, self._budget, self._context = nesting, budget, IterationContext(nesting, Ranges())
        self._stored: dict[Block, list[Value]] = defaultdict(list)
        for value in stored:
            self._stored[nesting.block_of(value)].append(value)

    def decide(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, str | None]]:
        """The loops in these top-level nodes, outer ones first, each with the reason to leave it out or with None.

        A reason that is given for a whole top-level node holds for all the loops in it.
        """
        reasons = {node: self._against_nest(node) for node in nodes}
        yield from ((node, reason) for node, reason in reasons.items() if reason)
        small = _SMALL_BYTES if self._budget is None else self._budget
        yield from self._decide([node for node in nodes if not reasons[node]], small, is_inner=False)

    def _against_nest(self, nest: Node) -> str | None:
        if self._budget is not None and self._budget > MAX_INT // 2:
            return "it has no budget, or a hook in a loop must see every gradient"
        calls = [node for node in nest.walk() if node.op is CALL and self._stored_in(node)]
        if any(has_effect([call]) or not all(map(can_be_stacked, call.inputs)) for call in calls):
            return "a recursion there has an effect or takes a list, and so cannot run twice"
        return None

    def _decide(self, nodes: Sequence[Node], small: float, *, is_inner: bool) -> Iterator[tuple[Node, str | None]]:
        loops = [loop for loop in _outermost_loops(nodes) if self._stored_in(loop.node)]
        if any(loop.node.reassoc for loop in loops):
            why = "this differentiates a gradient, whose own loops would still keep as much"
            yield from ((node, why) for loop in loops for node in loop.node.walk() if node.op is WHILE)
            return
        for loop in loops:
            is_large = (most := self._most_bytes(loop.node)) > (share := small / len(loops))
            is_wanted = is_large or loop.node.recomputed
            yield loop.node, self._against(loop, is_inner) if is_wanted else f"it keeps at most {in_units(most)}"
            yield from self._decide(loop.body.nodes, share / INNER_SHARE if is_large else math.inf, is_inner=True)

    def _stored_in(self, node: Node) -> list[Value]:
        blocks = [*node.blocks, *(function.body for function in self._nesting.functions_entered(node))]
        inner = [value for block in blocks for each in block.nodes for value in self._stored_in(each)]
        return [*(value for block in blocks for value in self._stored.get(block, ())), *inner]

    def _most_bytes(self, node: Node) -> float:
        """An upper bound on the residuals of one execution of a node."""
        if node.op is CALL:
            return math.inf if self._stored_in(node) else 0
        runs = self._most_iterations(Loop(node)) if node.op is WHILE else 1
        types = [value.type for block in node.blocks for value in self._stored.get(block, ())]
        own = sum(item_bytes(type, map(self._at_most, type.shape)) for type in types)
        inner = sum(self._most_bytes(each) for block in node.blocks for each in block.nodes)
        return runs and runs * (own + inner)

    def _most_iterations(self, loop: Loop) -> int:
        """It also bounds the index, on which sizes in the body may depend."""
        most = self._at_most(self._context.limit(loop))
        if (symbol := loop.index.type.known) is not None and sizes.is_symbol(symbol):
            self._context.ranges.assume(symbol, lower=[0], upper=[most])
        return most

    def _at_most(self, dim: Dim) -> int:
        return max(self._context.ranges.interval(dim).high, 0)

    def _against(self, loop: Loop, is_inner: bool) -> str | None:
        nodes = [node for block in main_blocks(loop.body) for node in block.nodes]
        if any(node.op in (WHILE, CALL) and self._stored_in(node) for node in nodes):
            return None
        uses, stored = UseIndex(loop.body), self._stored_in(loop.node)
        arrays = [value for value in stored if value.type.shape]
        if self._budget is None and arrays and self._parts.issuperset(arrays):
            return "it keeps only parts of an argument, all of which a replay would need"
        steps = (node for node in loop.body.nodes if not node.blocks and node.op is not reread)
        kept = (node for node in steps if has_effect([node]) and not is_large_draw(node, self._budget))
        results = [x for node in kept for x in node.outputs]
        if _likely_bytes([x for x in results if can_be_stacked(x) and uses.count(x)]) >= _likely_bytes(stored):
            return "the results of its draws and calls, which cannot run twice, would take as much"
        if is_inner and self._budget is None and not loop.node.recomputed and _sweeps_array(loop, stored):
            return "what it keeps is in proportion to an array that it goes along"
        return None


def _outermost_loops(nodes: Sequence[Node]) -> Iterator[Loop]:
    for node in nodes:
        if node.op is WHILE:
            yield Loop(node)
        else:
            yield from (loop for block in node.blocks for loop in _outermost_loops(block.nodes))


def _likely_bytes(values: Collection[Value]) -> int:
    return sum(item_bytes(value.type, map(likely_size, value.type.shape)) for value in values)


def _sweeps_array(loop: Loop, stored: Collection[Value]) -> bool:
    """Whether it goes along an array, and its residuals are in proportion to that, however large its state is."""
    own, of_state = sizes.atoms_of(loop.index.type.known or 0), _unknown_sizes(stored) & _unknown_sizes(loop.args)
    for node in loop.body.nodes:
        if node.op in (index, update) and own & sizes.atoms_of(*(x.type.known or 0 for x in key_operands(node))):
            part = node.output if node.op is index else node.inputs[1]
            if of_state <= _unknown_sizes([part]) and _likely_bytes(stored) <= _MOST_PER_PART * likely_bytes(part.type):
                return True
    return False


def _unknown_sizes(values: Collection[Value]) -> set[sizes.Atom]:
    return sizes.nested_atoms_of(*(dim for value in values for dim in value.type.shape))
