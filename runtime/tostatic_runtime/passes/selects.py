"""Turns a branch between a few scalar ops into `where`, which cannot be mispredicted."""

from __future__ import annotations

from ..ir import CONST, IF, Block, Descriptor, Kind, Node
from ..ops.elementwise import where
from .editing import staged_for

_MOST_OPS = 6  # in both arms together
_CHEAP = {"add", "subtract", "multiply", "negative", "absolute", "square", "minimum", "maximum", "where"}
_CHEAP |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "left_shift", "right_shift"}
_CHEAP |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "logical_and", "logical_or", "logical_not"}


def select_instead_of_branching(block: Block) -> None:
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for inner in node.blocks:
            select_instead_of_branching(inner)
        block.nodes += _selects(node) if node.op is IF and _is_light(node) else [node]


def _is_light(branch: Node) -> bool:
    work = [node for arm in branch.blocks for node in arm.nodes if node.op is not CONST and not _is_relabelling(node)]
    values = [*branch.outputs, *(value for node in work for value in node.inputs)]
    # A check that was waived holds only inside its arm, so `raises` is asked rather than `errors`.
    is_safe = all(node.op.name in _CHEAP and not node.op.raises(node) for node in work)
    return is_safe and len(work) <= _MOST_OPS and all(_fits_a_register(value.type) for value in values)


def _is_relabelling(node: Node) -> bool:
    return node.op.name == "cast" and node.inputs[0].type.dtype == node.output.type.dtype


def _fits_a_register(type: Descriptor) -> bool:
    is_number = type.kind in (Kind.SCALAR, Kind.WEAK)
    return is_number and (type.dtype.kind in "biu" or type.dtype.name in ("float32", "float64"))


def _selects(branch: Node) -> list[Node]:
    then, otherwise = branch.blocks
    with staged_for(branch) as staging:
        for output, a, b in zip(branch.outputs, then.yields, otherwise.yields, strict=True):
            staging.give(output, where(branch.inputs[0], a, b))
    return [*then.nodes, *otherwise.nodes, *staging.block.nodes]
