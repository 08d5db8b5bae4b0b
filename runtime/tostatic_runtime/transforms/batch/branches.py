"""Batches a branch.

One whose test is uniform keeps its form. One whose test is *divergent* runs both arms on all the rows, each under a
mask, and `where` gives each row its own arm's results. It also keeps the other arm's, NaN or not, out of any gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...ir import Block, If, Kind, Node, Value, sources_of
from ...ops.primitives.conversion import track
from ...ops.primitives.shapes import broadcast
from ...ops.staging.symbolic import Symbolic
from .builder import Batched, Unbatchable, any_of, chosen
from .profit import elements, is_connective, is_light
from .row_loop import length_of

if TYPE_CHECKING:
    from .batcher import Batcher


def require_selectable(node: Node) -> None:
    """Rows that take different paths through a region must agree in all that a descriptor says."""
    for target, sources in sources_of(node).items():
        if target.type.kind in (Kind.LIST, Kind.OBJECT) or any(source.type != target.type for source in sources):
            raise Unbatchable


def batch_branch(batcher: Batcher, branch: If) -> None:
    if batcher.is_batched(branch.condition) or is_connective(branch):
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
    test: Any = batcher.stacked(batcher.read(branch.condition))
    then = _masked_arm(batcher, branch, branch.then, batcher.among_active(test))
    otherwise = _masked_arm(batcher, branch, branch.otherwise, batcher.among_active(~test))
    for result, a, b in zip(branch.results, then, otherwise, strict=True):
        batcher.bind(result, chosen(test, a, b, result.type.ndim), is_batched=True)
        batcher.copied += elements(result)


def _masked_arm(batcher: Batcher, branch: If, arm: Block, mask: Any) -> list[Symbolic]:
    """What an arm yields in the rows of `mask`. Unless it is light and cannot fail, it runs only if there are any."""
    is_guarded = not is_light(arm)
    with batcher.within(Block(), mask) as taken:
        found = batcher.run(arm)
        taken.yields = [batcher.stacked(x).value for x in found if is_guarded]
    batcher.imitate(branch.node)
    if not is_guarded:
        batcher.block.nodes += taken.nodes
        return found
    outer = [batcher.read(value).value for value in branch.node.reads()]
    with batcher.inside(Block()) as skipped:
        skipped.yields = [_unused(batcher, value, outer) for value in arm.yields]
    return list(map(Symbolic, batcher.make_if(any_of(mask), taken, skipped)))


def _unused(batcher: Batcher, like: Value, outer: Sequence[Value]) -> Value:
    lengths = [length_of(dim, outer) for dim in like.type.shape]
    if any(length is None for length in lengths):
        raise Unbatchable
    zeros = broadcast(like.type.dtype.type(0), batcher.count, *lengths)
    return batcher.lift(track(zeros, tracking=like.type.tracking) if like.type.tracking else zeros)
