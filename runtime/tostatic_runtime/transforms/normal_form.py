"""Rewrites that come before differentiation. They work in place and keep every value, since capture may hold any."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..analysis.activity import active_values
from ..analysis.recursions import RecursiveGroup, mutually_recursive
from ..analysis.uses import is_aside
from ..ir import CALL, Block, Function, Node, Program, Value, callee_of, clone_node, inline_calls, rename, rewrite_nodes
from ..ops.primitives.effects import hook
from ..passes.chains import join_reads, join_writes
from .handlers.attempts import needs_lowering
from .handlers.lowering import TryLowering
from .handlers.outcomes import OutcomeBuilder
from .handlers.pads import main_blocks
from .magnitudes import complex_squared_by, with_smooth_gradient


class NormalForm:
    """Leaves only ops, branches, loops, attempts and recursions on the way of a gradient for `sources`.

    The functions of each recursion are copies that no other code calls, so residual stacks can be added to them.
    """

    def __init__(self, top: Sequence[Block], sources: Collection[Value]) -> None:
        self.recursions: list[RecursiveGroup] = []
        self._top, self._lowering = top, TryLowering()
        self._replaced: dict[Node, list[Node]] = {}
        nodes = (node for block in top for node in block.walk())
        if any(node.op is CALL or needs_lowering(node) or complex_squared_by(node) for node in nodes):
            active = self._expand(top, sources)
            for call in _active_calls(top, active):
                self._copy_recursion(call, active)

    def in_place_of(self, nodes: Sequence[Node]) -> list[Node]:
        """What has become of these top-level nodes."""
        replaced = self._replaced
        return [each for node in nodes for each in (self.in_place_of(replaced[node]) if node in replaced else [node])]

    def has_inner_hooks(self) -> bool:
        return any(node.op is hook for block in self._inner_blocks() for node in block.nodes)

    def join_subscripts(self) -> None:
        """In inner blocks `a[i][j]` becomes `a[i, j]`, so that its gradient costs an element and not a row."""
        for block in list(self._inner_blocks()):
            join_writes(block)
            join_reads(block)

    def _inner_blocks(self) -> Iterator[Block]:
        bodies = [function.body for recursion in self.recursions for function in recursion.functions]
        regions = [child for block in self._top for node in block.nodes for child in node.blocks]
        return (inner for block in [*regions, *bodies] for inner in block.walk_blocks())

    def _expand(self, blocks: Sequence[Block], sources: Collection[Value]) -> set[Value]:
        """Lower, inline or smooth each active `try`, call and `abs(z) ** 2` that can be. Gives the active values."""
        active: set[Value] = set()

        def expand(node: Node) -> list[Node] | None:
            if not active.isdisjoint(node.outputs):
                if needs_lowering(node):
                    self._replaced[node] = self._lowering.lower(node)
                elif node.op is CALL and callee_of(node).can_be_inlined:
                    self._replaced[node] = _inlined(node)
                elif (z := complex_squared_by(node)) and z in active and node.inputs[0] not in sources:
                    self._replaced[node] = with_smooth_gradient(node, z)
            return self._replaced.get(node)

        count = -1
        while count != (count := len(self._replaced)):
            active = active_values([node for block in blocks for node in block.nodes], sources)
            for block in blocks:
                rewrite_nodes(block, expand, enters=lambda node: not is_aside(node))
        return active

    def _copy_recursion(self, entry: Node, active: set[Value]) -> None:
        """Give this entry its own copies of the functions of its recursion, each in normal form.

        A function that catches the errors of a member counts as a member too.
        """
        original_of, copies = self._lowering.original_of, dict[Function, Function]()
        members = mutually_recursive(original_of(callee_of(entry)))

        def redirect(call: Node) -> None:
            function, is_new = callee_of(call), callee_of(call) not in copies
            if is_new:
                copies[function] = Function(function.name, function.body.clone({}), function.results[:])
            call.attrs, body = {"callee": copies[function]}, copies[function].body
            if is_new:
                analysed = original_of(function) if active.isdisjoint(function.body.args) else function
                pairs = zip(analysed.body.args, body.args, strict=True)
                inside = self._expand([body], [own for original, own in pairs if original in active])
                for each in _active_calls([body], inside):
                    redirect(each) if original_of(callee_of(each)) in members else self._copy_recursion(each, inside)

        redirect(entry)
        self.recursions.append(RecursiveGroup(entry, list(copies.values())))


def _active_calls(blocks: Sequence[Block], active: set[Value]) -> list[Node]:
    nodes = (node for top in blocks for block in main_blocks(top) for node in block.nodes)
    return [
        node
        for node in nodes
        if node.op is CALL and not active.isdisjoint(node.outputs) and not callee_of(node).can_be_inlined
    ]


def _inlined(call: Node) -> list[Node]:
    operands = list(dict.fromkeys(call.inputs))
    body = inline_calls(Program("call", Block(operands, [call], call.outputs))).body
    values, builder = dict(zip(body.args, operands, strict=True)), OutcomeBuilder(())
    builder.source, builder.block.nodes = call.source, [clone_node(node, values) for node in body.nodes]
    builder.redefine(call.outputs, rename(body.yields, values))
    return builder.block.nodes
