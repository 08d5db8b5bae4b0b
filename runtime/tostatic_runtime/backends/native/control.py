"""Writes the code of a block: its nodes in order, with branches and loops."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ... import ir
from ...ir import IF, WHILE, Block, Node
from . import boundary, runtime
from .analysis import Analysis
from .arrays import Array, Read, cost, reads, subterms
from .carries import Carry, hand_over
from .frame import Frame, Held
from .rules import rule_for
from .rules.products import pack_for_loop
from .values import Index, Value

_LARGEST_TERM = 48
_CHEAPER_THAN_A_PASS = 12  # in instructions for each element
_TRIPS_BETWEEN_POLLS, _NODES_BETWEEN_POLLS = 4096, 2**18
_FUEL_FOR_A_TRIP = 1024


class BlockWriter:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis

    def write(self, frame: Frame, block: Block) -> None:
        """Write the nodes of a block, and leave the values that it yields dying."""
        reading = [self.analysis.reads(node) for node in block.nodes]
        last = {value: position for position, values in enumerate([*reading, block.yields]) for value in values}
        uses = Counter(value for values in [*reading, block.yields] for value in values)
        frame.dying = dict.fromkeys(value for value in frame.values if value not in last)
        frame.end_node()
        for position, node in enumerate(block.nodes):
            frame.node, frame.dying = node, dict.fromkeys(v for v in reading[position] if last[v] == position)
            for value, held in zip(node.outputs, self._results(frame, node), strict=True):
                frame.define(value, held)
                _store_if_better(frame, value, uses[value], self.analysis)
            frame.dying.update(dict.fromkeys(value for value in node.outputs if value not in last))
            frame.end_node()
        frame.node, frame.dying = None, dict.fromkeys(block.yields)

    def _results(self, frame: Frame, node: Node) -> Sequence[Held]:
        if node.op is IF:
            return self._branch(frame, node)
        if node.op is WHILE:
            return self._loop(frame, node)
        if node in self.analysis.unordered:
            a, b = map(frame.register, node.inputs)
            return [frame.fn.pure(a.type, f"fadd reassoc {a}, {b.text}")]
        if (rule := rule_for(node)) is None:
            frame.unit.left_to_numpy.append(str(node.attrs.get("function", node.op.name)))
            return boundary.call_back(frame, node)
        results = rule(frame, node)
        return results if node.op.many else [results]

    def _free_values(self, node: Node) -> list[ir.Value]:
        return [*dict.fromkeys(value for block in node.blocks for value in self.analysis.free[block])]

    def _carry(self, frame: Frame, value: ir.Value, *, is_written: bool = False) -> Carry:
        return Carry(frame, value.type, is_written=is_written, is_strided=value in self.analysis.strided)

    def _preserve_readers(self, frame: Frame, node: Node) -> None:
        """A store in a block sees only that block's values, and not that the next trip needs them again."""
        for value in self.analysis.stores_of(node):
            frame.preserve_readers(frame.unit.donated[value])

    @contextlib.contextmanager
    def _inner_frame(self, frame: Frame, block: Block) -> Iterator[Frame]:
        inner = Frame(frame.unit, frame)
        for value in self.analysis.free[block]:
            inner.bind(value, frame.values[value])
        with frame.extents.scope():
            yield inner

    def _branch(self, frame: Frame, node: Node) -> list[Held]:
        condition, free = frame.register(node.inputs[0]), self._free_values(node)
        if condition.known and not node.blocks[0].nodes:  # as when a gradient's sizes turn out to be equal
            return [frame.values[value] for value in node.blocks[0].yields]
        if condition.known is not None and not node.outputs:  # as when a store asks whether a reshape is a view
            return self._arm_taken(frame, node, node.blocks[not condition.known])
        _settle(frame, free)
        self._preserve_readers(frame, node)
        for value in free:
            if value in self.analysis.written and value.type.shape and frame.can_overwrite(value):
                frame.evict(value)
        frame.flush()
        given = frame.give_up_dying()
        carries = [self._carry(frame, value) for value in node.outputs]
        with frame.fn.if_else(condition) as otherwise:
            for block in node.blocks:
                with self._inner_frame(frame, block) as inner:
                    inner.inherit(given)
                    self.write(inner, block)
                    hand_over(inner, block.yields, carries)
                    inner.end_node()
                if block is node.blocks[0]:
                    otherwise()
        return _outputs(frame, node, carries)

    def _arm_taken(self, frame: Frame, branch: Node, arm: Block) -> list[Held]:
        self._preserve_readers(frame, branch)
        frame.flush()
        with self._inner_frame(frame, arm) as inner:
            self.write(inner, arm)
            inner.flush()
        return []

    def _loop(self, frame: Frame, node: Node) -> list[Held]:
        (body,), (limit, go, *starts), free = node.blocks, node.inputs, self._free_values(node)
        carries = [self._carry(frame, arg, is_written=arg in self.analysis.written) for arg in body.args[1:]]
        trips = frame.dim(limit)
        count = frame.fn.select(frame.register(go), frame.extents.value(trips), 0) if not go.constant else None
        dying, frame.dying = frame.dying, {value: None for value in frame.dying if value not in free}
        _settle(frame, free)
        self._preserve_readers(frame, node)
        hand_over(frame, starts, carries)
        frame.dying, packed = dying, dict(frame.unit.packed)
        pack_for_loop(frame, node)
        trip_count = frame.extents.index(trips) if count is None else count
        with _trips(frame, body, trip_count) as (index, leave_if), self._inner_frame(frame, body) as inner:
            assert body.args[0].type.known is not None
            frame.extents.define(body.args[0].type.known, frame.extents.counter(index, trips))
            inner.bind(body.args[0], index)
            for arg, carry in zip(body.args[1:], carries, strict=True):
                inner.define(arg, carry.read(inner, arg.type, is_exclusive=carry.is_written))
            self.write(inner, body)
            hand_over(inner, body.yields[1:], carries)
            again = inner.register(body.yields[0])
            inner.end_node()
            if not body.yields[0].constant:
                leave_if(~again)
        frame.unit.packed = packed
        return _outputs(frame, node, carries)


def _outputs(frame: Frame, node: Node, carries: Sequence[Carry]) -> list[Held]:
    pairs = zip(carries, node.outputs, strict=True)
    return [carry.read(frame, value.type, is_exclusive=carry.is_exclusive) for carry, value in pairs]


def _settle(frame: Frame, values: Sequence[ir.Value]) -> None:
    """Compute what a block reads from outside, which it might otherwise do many times."""
    values = [value for value in values if value not in frame.unit.references]
    arrays = {value: held for value in values if isinstance(held := frame.values[value], Array)}
    for value, array in arrays.items():
        if array.shape and cost(array.term):
            frame.stored(value, "a branch or a loop reads it")
    for value, array in arrays.items():
        if not array.shape:
            frame.element(value)


def _store_if_better(frame: Frame, value: ir.Value, uses: int, analysis: Analysis) -> None:
    """Decide whether a new value stays a formula. A stage that stores it may yet be fused with those that read it."""
    array = frame.values[value]
    if not isinstance(array, Array) or value in analysis.references:
        return
    if not array.shape:
        if not frame.is_waiting(array):
            frame.element(value)
    elif (needed_for := analysis.in_memory.get(value)) and cost(array.term):
        frame.stored(value, needed_for)
    elif sum(1 for _ in subterms(array.term)) > _LARGEST_TERM:
        frame.stored(value, "its formula has grown long")
    elif value in analysis.patches and uses * cost(array.term) <= _CHEAPER_THAN_A_PASS:
        return
    elif uses > 1 and not _is_cheap(array):
        frame.stored(value, "it is used more than once, and costs more to compute again than to read")


def _is_cheap(array: Array) -> bool:
    def is_full(read: Read) -> bool:
        return all(stride != 0 or dim == 1 for dim, stride in zip(array.shape, read.strides, strict=True))

    return cost(array.term) <= 2 and len({read for read in reads(array.term) if read.buffer and is_full(read)}) <= 1


@contextlib.contextmanager
def _trips(frame: Frame, body: Block, count: Index) -> Iterator[tuple[Value, Callable[[Value], None]]]:
    """A counted loop that spends fuel: an innermost one only between runs of trips, so that those stay tight."""
    fn, is_innermost = frame.fn, not any(node.op is WHILE for node in body.walk())
    nodes = 1 + sum(1 for _ in body.walk())
    run = min(_TRIPS_BETWEEN_POLLS, 1 + _NODES_BETWEEN_POLLS // nodes)
    is_short = isinstance(count, int) and count <= run
    if not frame.unit.is_in_loop:
        runtime.spend(frame.heap, count * len(body.nodes) if is_short else runtime.FIRST_FUEL + 1)
    was_in_loop, frame.unit.is_in_loop = frame.unit.is_in_loop, True
    position = fn.variable(0)
    with fn.loop() as leave_if:
        start: Index = 0
        stop = count
        if is_innermost and not is_short:
            start = position.value
            stop = position.value = start + fn.minimum(count - start, run)
        with fn.range(start, stop) as index:
            if not is_innermost:
                runtime.spend(frame.heap, _FUEL_FOR_A_TRIP)
            yield index, leave_if
        leave_if(stop is count or stop >= count)
        runtime.spend(frame.heap, run * nodes)
    frame.unit.is_in_loop = was_in_loop
