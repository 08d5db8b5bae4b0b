"""Batches a branch.

One whose test is uniform keeps its form. One whose test is *divergent* runs both arms on all the rows, each under a
mask, and `where` gives each row its own arm's results. It also keeps the other arm's, NaN or not, out of any gradient.
A heavy arm runs on a smaller batch instead, of just the rows that take it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...ir import BOOL, Block, If, Kind, Node, Value, sources_of, weak
from ...ops.primitives.conversion import track
from ...ops.primitives.indexing import gather, nonzero, scatter
from ...ops.primitives.shapes import broadcast
from ...ops.staging.symbolic import Symbolic
from .builder import Batched, Unbatchable, any_of, chosen
from .profit import elements, is_light, is_worth_compacting
from .row_loop import length_of

if TYPE_CHECKING:
    from .batcher import Batcher


def require_selectable(node: Node) -> None:
    """Rows that take different paths through a region must agree in all that a descriptor says."""
    for target, sources in sources_of(node).items():
        if target.type.kind in (Kind.LIST, Kind.OBJECT) or any(source.type != target.type for source in sources):
            raise Unbatchable


def batch_branch(batcher: Batcher, branch: If) -> None:
    if batcher.is_batched(branch.condition) or _is_connective(branch):
        return _select(batcher, branch)
    arms, yields = [Block(), Block()], []
    for old, arm in zip(branch.node.blocks, arms, strict=True):
        with batcher.within(arm, batcher.mask):
            yields.append(batcher.run(old))
    are_batched = [any(isinstance(x, Batched) for x in pair) for pair in zip(*yields, strict=True)]
    for arm, found in zip(arms, yields, strict=True):
        with batcher.inside(arm):
            arm.yields = batcher.as_passed(found, are_batched)
    batcher.imitate(branch.node)
    batcher.take(branch.results, batcher.make_if(batcher.read(branch.condition).value, *arms), are_batched)


def _select(batcher: Batcher, branch: If) -> None:
    require_selectable(branch.node)
    if not batcher.barely_read.isdisjoint(branch.results):
        raise Unbatchable
    test: Any = batcher.stacked(batcher.read(branch.condition))
    masks = batcher.among_active(test), batcher.among_active(~test)
    then, otherwise = (_masked_arm(batcher, branch, *each) for each in zip(branch.node.blocks, masks, strict=True))
    batcher.imitate(branch.node)
    for result, a, b in zip(branch.results, then, otherwise, strict=True):
        batcher.bind(result, chosen(test, a, b, result.type.ndim), is_batched=True)
        batcher.copied += elements(result)


def _may_always_run(arm: Block) -> bool:
    """Whether it is light, and running it when no row takes it cannot be seen, even in a gradient.

    An unchecked node is safe only where it stands. A Tensor that no row uses must get no gradient, not a zero one.
    """

    def is_harmless(node: Node) -> bool:
        lacks_gradient = node.inputs and not node.op.gradient and any(y.type.dtype.kind in "fc" for y in node.outputs)
        return not (node.blocks or node.op.raises(node) or lacks_gradient)

    return is_light(arm) and all(map(is_harmless, arm.nodes)) and all(x.type.stop_gradient for x in arm.free_values())


def _is_connective(branch: If) -> bool:
    """Whether it is an `and` or an `or`, which as a branch would only keep the kernels round it from fusing."""
    return [value.type for value in branch.results] == [weak(BOOL)] and all(map(_may_always_run, branch.node.blocks))


def _masked_arm(batcher: Batcher, branch: If, arm: Block, mask: Any) -> list[Symbolic]:
    """What an arm yields in the rows of `mask`, and anything in the others."""
    if _may_always_run(arm):
        with batcher.within(batcher.block, mask):
            return batcher.run(arm)
    outer = [batcher.read(value).value for value in branch.node.reads()]
    read = list(filter(batcher.is_batched, arm.free_values()))
    with batcher.within(Block(), mask) as taken:
        if is_worth_compacting(arm, batcher.count.value, read):
            unused = [_unused(batcher, value, outer) for value in arm.yields]
            taken.yields = _on_active_rows(batcher, arm, read, unused)
        else:
            taken.yields = [batcher.stacked(x).value for x in batcher.run(arm)]
    batcher.imitate(branch.node)
    with batcher.inside(Block()) as skipped:
        skipped.yields = [_unused(batcher, value, outer) for value in arm.yields]
    return list(map(Symbolic, batcher.make_if(any_of(mask), taken, skipped)))


def _on_active_rows(batcher: Batcher, arm: Block, read: Sequence[Value], into: Sequence[Value]) -> list[Value]:
    """Run an arm on a batch of just the active rows, which needs no mask, and put what it yields in their places."""
    (rows,), batcher.checked = nonzero(batcher.mask), False
    parts = {value: gather(batcher.read(value), rows).value for value in read}
    with batcher.within(batcher.block, None), batcher.on_other_rows(rows.value, parts):
        found = batcher.run(arm)
    batcher.checked = False
    batcher.copied += sum(map(elements, read))
    return [scatter(whole, part, rows).value for whole, part in zip(into, found, strict=True)]


def _unused(batcher: Batcher, like: Value, outer: Sequence[Value]) -> Value:
    lengths = [length_of(dim, outer) for dim in like.type.shape]
    if any(length is None for length in lengths):
        raise Unbatchable
    zeros = broadcast(like.type.dtype.type(0), batcher.count, *lengths)
    return batcher.lift(track(zeros, tracking=like.type.tracking) if like.type.tracking else zeros)
