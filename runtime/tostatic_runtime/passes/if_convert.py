"""If-conversion: turns a branch between a few scalar ops into `where`, which cannot be mispredicted."""

from __future__ import annotations

from ..ir import CONST, IF, Block, Cost, Descriptor, If, Kind, Node, Value, rename, rewrite_nodes
from ..ops.primitives.conversion import cast
from ..ops.primitives.elementwise import add, subtract, where
from ..ops.staging.replacing import NodeStaging, staged_for

_MOST_OPS = 6  # in both arms together
_SAFE_WITH_ZERO = (add, subtract)  # as their last operand


def convert_ifs(block: Block) -> None:
    rewrite_nodes(block, lambda node: _as_selects(If(node)) if node.op is IF and _is_light(node) else None)


def _is_light(branch: Node) -> bool:
    nodes = [node for arm in branch.blocks for node in arm.nodes if node.op is not CONST]
    work = [node for node in nodes if node.op is not cast or node.op.raises(node)]
    values = [*branch.outputs, *(value for node in nodes for value in [*node.inputs, *node.outputs])]
    return len(work) <= _MOST_OPS and all(map(_is_cheap, work)) and all(_fits_a_register(v.type) for v in values)


def _is_cheap(node: Node) -> bool:
    # An unchecked node is safe only inside its arm, so `raises` is asked rather than `errors`.
    return node.op.cost is Cost.CHEAP and (node.op in _SAFE_WITH_ZERO or not node.op.raises(node))


def _fits_a_register(type: Descriptor) -> bool:
    is_number = not type.shape and type.kind not in (Kind.LIST, Kind.OBJECT)
    return is_number and (type.dtype.kind in "biu" or type.dtype.name in ("float32", "float64"))


def _as_selects(branch: If) -> list[Node]:
    with staged_for(branch.node) as staging:
        results = [_speculate(staging, branch, arm) for arm in (branch.then, branch.otherwise)]
        for output, a, b in zip(branch.results, *results, strict=True):
            staging.give(output, where(branch.condition, a, b))
    return staging.block.nodes


def _speculate(staging: NodeStaging, branch: If, arm: Block) -> list[Value]:
    """Run an arm on every path, and give what it yields. Off its own path, an op that could overflow gets a zero."""
    renamed: dict[Value, Value] = {}
    for node in arm.nodes:
        staging.source, inputs = node.source, rename(node.inputs, renamed)
        if node.op.raises(node):
            choices, type = (inputs[-1], 0) if arm is branch.then else (0, inputs[-1]), inputs[-1].type
            inputs[-1] = cast(where(branch.condition, *choices), dtype=type.dtype, kind=type.kind).value
        (renamed[node.output],) = staging.emit(node.op, inputs, node.attrs)
    return rename(arm.yields, renamed)
