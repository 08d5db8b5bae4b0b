"""Write combining: merges writes to one array, so that they touch less memory."""

from __future__ import annotations

from collections.abc import Hashable

from ..analysis.uses import UseIndex, single_use_runs
from ..ir import Block, Edits, Node, Value
from ..ops.primitives.elementwise import add
from ..ops.primitives.indexing import key_operands, update
from ..ops.staging.replacing import staged_for
from .chains import join_writes


def merge_writes(body: Block) -> None:
    blocks = list(body.walk_blocks())
    uses, edits = UseIndex(body), Edits()
    for block in blocks:
        _merge_sums(block, uses, edits)
    edits.apply(blocks)
    for block in blocks:
        join_writes(block)


def _merge_sums(block: Block, uses: UseIndex, edits: Edits) -> None:
    """Turn `g[i] += a; g[i] += b` into `g[i] += a + b`, where the writes have `reassoc`."""
    for chain in single_use_runs(filter(_is_reorderable_write, block.nodes), uses, _adds):
        if len(set(map(_part, chain))) == len(chain):
            continue
        firsts: dict[Hashable, Node] = {}
        totals: dict[Node, Value] = {}
        for node in chain:
            first = firsts.setdefault(_part(node), node)
            with staged_for(node, into=edits.before[node]):
                totals[first] = _sum(totals.get(first), node.inputs[1])
        with staged_for(chain[-1], into=edits.after[chain[-1]]) as staging:
            result = chain[0].inputs[0]
            for first, total in totals.items():
                result = update(result, total, *key_operands(first), **first.attrs).value
            staging.give(chain[-1].output, result)
        edits.erased.update(chain)


def _sum(total: Value | None, term: Value) -> Value:
    """`total + term`. A constant zero is left out, which can change only the sign of a gradient that is zero."""
    if total is None or (not total.type.shape and total.constant == 0):
        return term
    return add(total, term).value  # type: ignore[no-any-return]


def _part(write: Node) -> Hashable:
    return write.attrs["key"], *key_operands(write)


def _is_reorderable_write(node: Node) -> bool:
    """Whether it writes to a gradient or a mask, and cannot fail."""
    return node.op is update and node.reassoc and not node.errors and node.output.type.dtype.kind in "fcb"


def _adds(run: list[Node], write: Node) -> bool:
    return bool(write.attrs.get("add"))
