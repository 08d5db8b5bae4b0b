"""Guesses at what batching costs, counted in elements of one row. They decide only speed and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...analysis.cost import likely_elements
from ...ir import IF, WHILE, Block, Cost, Kind, Loop, Node, Value
from ...ops.primitives.indexing import gather
from ...ops.primitives.sorting import searchsorted

_COMPACTION = 4  # the iterations of a light loop that take about as long as compacting its batch
_FEW = 16  # rows or iterations, of which little can be wasted
_FREE_COPIES = 4
_LIGHT_WORK = 64


def elements(value: Value) -> int:
    return 1 if value.type.kind in (Kind.LIST, Kind.OBJECT) else likely_elements(value.type.shape)


def _touched(node: Node) -> int:
    if node.blocks or not node.op.reads_elements:
        return 0
    if node.op.updates:
        return max(map(elements, node.inputs[1:]))
    is_part = node.op.linear and node.op.combiner is None  # as a subscript is, which reads only what it gives
    return max(map(elements, [*node.outputs, *([] if is_part else node.inputs)]), default=0)


def _work(block: Block) -> int:
    """For one pass through it, and through each block inside it."""
    return sum(map(_touched, block.walk()))


def _is_few(number: Value) -> bool:
    return isinstance(number.type.known, int) and number.type.known <= _FEW


def _can_compact(count: Value, read: Sequence[Value]) -> bool:
    return not _is_few(count) and all(value.type.kind is not Kind.LIST for value in read)


def is_worth_copying(copied: int, body: Block) -> bool:
    """Whether a loop's body does enough to pay for this many copies. One that writes a few elements does not."""
    return copied <= _FREE_COPIES + _work(body)


def waste_per_round(loop: Loop, count: Value, read: Sequence[Value]) -> int | None:
    """The idle iterations for each row that cost as much as compacting a batch. None if it is never worth it.

    `read` is the batched values that the loop reads from outside.
    """
    if _is_few(loop.limit) or not _can_compact(count, read):
        return None
    return _COMPACTION + sum(map(elements, read)) // max(_work(loop.body), 1)


def is_worth_compacting(arm: Block, count: Value, read: Sequence[Value]) -> bool:
    """Whether an arm does so much that it should run only on the rows that take it."""
    moved = sum(map(elements, [*read, *arm.yields]))
    is_heavy = any(node.op is WHILE for node in arm.walk()) or _work(arm) > _LIGHT_WORK + _FEW * moved
    return is_heavy and _can_compact(count, read)


def is_light(arm: Block) -> bool:
    """Whether an arm may as well run when no row takes it."""
    return _work(arm) <= _LIGHT_WORK + _FEW * sum(map(elements, arm.yields))


def barely_read(body: Block) -> set[Value]:
    """The views and the results of branches of which a row reads only a small part.

    In `tables[label][k]` a loop takes `tables[label]` for nothing, where a batch would copy a table for each row.
    """
    found = set[Value]()
    _count_reads(body, list(map(elements, body.yields)), found)
    return found


def _count_reads(block: Block, of_yields: Sequence[int], barely: set[Value]) -> Counter[Value]:
    """How many elements of each value one pass reads, given that for the yields. It adds to `barely` on the way."""
    reads = Counter[Value]()
    for value, count in zip(block.yields, of_yields, strict=True):
        reads[value] += count
    for node in reversed(block.nodes):
        of_results = [min(reads[value], elements(value)) for value in node.outputs]
        if node.op is IF or node.op.cost is Cost.FREE:
            barely.update(x for x in node.outputs if elements(x) > _LIGHT_WORK + _FREE_COPIES * reads[x])
        for inner in node.blocks:
            inside = _count_reads(inner, of_results if node.op is IF else list(map(elements, inner.yields)), barely)
            reads.update({value: count * _passes(node) for value, count in inside.items()})
        for k, value in enumerate(node.inputs if node.op.reads_elements else ()):
            is_picked_from = k == 0 and (node.op.cost is Cost.FREE or node.op in (gather, searchsorted))
            reads[value] += sum(of_results) if is_picked_from else elements(value)
    return reads


def _passes(region: Node) -> int:
    if region.op is not WHILE:
        return 1
    limit = Loop(region).limit.type.known
    return likely_elements((limit,)) if Loop(region).is_counted and limit is not None else _FEW
