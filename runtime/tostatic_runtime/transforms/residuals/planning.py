"""Residual planning: decides whether backward code stores, reads back or recomputes each value. It edits nothing.

Take the gradient of

    for i in range(1, n):
        h = np.exp(w * y[i - 1])
        y[i] = h * (x[i] + 1)

Backward code asks for `h`, `x[i] + 1`, `y[i - 1]` and the positions.

- The positions are recomputed from the index, and `x[i] + 1` from `x`, which is in scope. Both are cheap.
- `y[i - 1]` is read back from the `y` that the loop leaves, since no later iteration writes there (`reuse.py`).
- `h` is stored, since an exponential costs more than a load. A row too large for the cache would be recomputed.

The plan is greedy. It takes the requests in order, and recomputes a value if what that would have to store is no
larger than the value itself. What an earlier request has made available costs nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ...analysis.cost import Guess, likely_bytes
from ...analysis.nesting import Nesting
from ...ir import IF, WHILE, Block, Cost, Kind, Loop, Node, Program, Value
from ...ops.primitives.indexing import gather, index, key_operands
from ...ops.primitives.shapes import size
from ..residual_nodes import residual, residual_size, reversal_of
from .reuse import ReadBack, ResidualReuse

_CACHED_BYTES = 32 * 1024  # below this, reading a stored result beats computing an exponential again
_LOOKAHEAD = 8  # in nodes, when weighing a value against its sources
_LONGEST_RECOMPUTATION = 64  # in nodes
# A slice of unknown length may be any part of its array, so the whole must never seem as cheap to keep.
_FOR_COMPARING = Guess(slice=8)
_FOR_THE_CACHE = Guess(size=32, slice=8)  # A costly op is repeated only for a value that is clearly large.


@dataclass
class ResidualPlan:
    """How backward code comes by the values of inner blocks."""

    stored: set[Value] = field(default_factory=set)  # pushed on a stack of its own
    read_back: dict[Value, ReadBack] = field(default_factory=dict)
    recomputed: set[Value] = field(default_factory=set)
    derived_sizes: set[Value] = field(default_factory=set)  # the arrays whose sizes follow from their operands' sizes

    def __contains__(self, value: Value) -> bool:
        return value in self.stored or value in self.read_back or value in self.recomputed


class ResidualPlanner:
    def __init__(self, nesting: Nesting, always_stored: Collection[Value], *, reads_back: bool) -> None:
        self._nesting, self.always_stored, self._reads_back = nesting, always_stored, reads_back
        self._reuse, self.plan = ResidualReuse(nesting), ResidualPlan()
        self._reached: set[Value] = set()
        self._read_backs: dict[Value, ReadBack | None] = {}
        self._shares: dict[Value, Value] = {}

    def plan_for(self, backward: Block) -> ResidualPlan:
        """The plan so far, extended to the requests of this backward code and to all that they need in turn."""
        nodes = [node for body in Program("backward", backward).bodies for node in body.walk()]
        self._reached = {result for found in map(reversal_of, nodes) if found for result in found.reached}
        for node in nodes:
            if node.op is residual:
                self._need([node.attrs["of"]], 0)
            elif node.op is residual_size and node.attrs["axis"] is not None:
                self._need_size(node.attrs["of"], node.attrs["axis"], 0)
        return self.plan

    def history_reads(self, loop: Loop) -> dict[Value, Value]:
        """The reads in a loop whose parts last to its end, each with the argument that carries the array."""
        reads = (node for node in _walk_control_flow(loop.body) if node.op is index and self._reads_back)
        found = {node.output: self._reuse.result_with(node, loop.node) for node in reads}
        return {value: loop.carry_of(end).arg for value, end in found.items() if end and end in self._reached}

    def _need(self, values: Iterable[Value], length: int) -> None:
        """`length` counts the recomputed nodes between these values and the request."""
        plan = self.plan
        for value in map(self._nesting.outside, values):
            if self._is_available(value):
                continue
            if (node := value.producer) and node.op is size:
                plan.recomputed.add(value)
                self._need_size(node.inputs[0], node.attrs["axis"], length + 1)
            elif node is None or length > _LONGEST_RECOMPUTATION:
                plan.stored.add(value)
            elif is_marked_for_recomputing(node) and not (node.op.updates or node.op in (index, gather)):
                plan.recomputed.add(value)  # Not a read or a write of a part, for which the whole would be stored.
                self._need(node.inputs, length + 1)
            elif value in self._to_store(value, 0):
                plan.stored.add(value)
            elif found := self._read_back(value):
                plan.read_back[value] = found
                self._need([found.array, *key_operands(found.access)], length + 1)
            else:
                plan.recomputed.add(value)
                self._need(node.inputs, length + 1)

    def _need_size(self, array: Value, axis: int, length: int) -> None:
        """A size that cannot be derived is measured forwards."""
        array, _ = self._nesting.size_origin(array, axis)
        node = array.producer
        if node is None or array in self.plan.derived_sizes or not self._nesting.is_inner(array):
            return
        if node.op.elementwise or (node.op is index and not self._sources(key_operands(node), 0)):
            self.plan.derived_sizes.add(array)
            for operand in node.inputs:
                for k in (k for k, dim in enumerate(operand.type.shape) if not isinstance(dim, int)):
                    self._need_size(operand, k, length + 1)
            self._need(key_operands(node) if node.op is index else (), length + 1)

    def _is_available(self, value: Value) -> bool:
        if value in self.plan or value.constant is not None or not self._nesting.is_inner(value):
            return True
        if self._nesting.outside(value) is not value:  # kept once for all the calls
            return True
        loop = None if value.producer else self._nesting.loop_of(self._nesting.block_of(value))
        return loop is not None and value is loop.index

    def _to_store(self, value: Value, depth: int) -> set[Value]:
        """The least that must be stored to have `value`. A tie goes to its sources, which other values may share."""
        node = value.producer
        if node and node.op is size:
            return set() if self._nesting.is_invariant_size(value) else {value}
        if value in self.always_stored:
            return {value}
        if found := self._read_back(value):
            return self._share_of(found, value) | self._sources(key_operands(found.access), depth)
        if node is None or depth > _LOOKAHEAD:
            return {value}
        is_cheap = node.op.cost <= Cost.MODERATE
        if not (is_cheap or (node.op.cost is Cost.COSTLY and _bytes([value], _FOR_THE_CACHE) >= _CACHED_BYTES)):
            return {value}
        sources = self._sources(node.inputs, depth)
        return sources if _bytes(sources) <= _bytes([value]) * (1.25 if is_cheap else 0.5) else {value}

    def _sources(self, values: Iterable[Value], depth: int) -> set[Value]:
        return {source for v in set(values) if not self._is_available(v) for source in self._to_store(v, depth + 1)}

    def _read_back(self, value: Value) -> ReadBack | None:
        """A later array will do only if it has a gradient anyway, or a second derivative would go through it."""
        if value not in self._read_backs:
            found = self._reuse.candidates(value) if self._reads_back else ()
            self._read_backs[value] = next((x for x in found if x.result is None or x.result in self._reached), None)
        return self._read_backs[value]

    def _share_of(self, found: ReadBack, value: Value) -> set[Value]:
        """The cost of storing an array to read back from, spread over the iterations: a dummy as large as `value`.

        All reads of one array have the same dummy, so it counts once. So do its states before and after a sweep, since
        one sweep starts with what the last has left.
        """
        if found.is_final or found.array in self.plan.stored:
            return set()
        return {self._shares.setdefault(self._reuse.first_state(found.array), Value(value.type))}


def is_marked_for_recomputing(node: Node) -> bool:
    """Whether `ts.checkpoint` has marked it, and a copy of it alone gives the same value again."""
    if not node.recomputed or node.op.many or node.op.effect:
        return False
    return all(value.type.kind not in (Kind.LIST, Kind.OBJECT) for value in [*node.inputs, node.output])


def _walk_control_flow(block: Block) -> Iterator[Node]:
    """Its nodes, and those of its branches and loops."""
    for node in block.nodes:
        yield node
        for inner in node.blocks if node.op in (IF, WHILE) else ():
            yield from _walk_control_flow(inner)


def _bytes(values: Iterable[Value], guess: Guess = _FOR_COMPARING) -> int:
    return sum(likely_bytes(value.type, guess) for value in values)
