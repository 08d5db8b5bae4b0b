"""The rewrite driver: visits each node once, in order, and puts in its place what a rewrite gives."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .graph import Block, Node, Value, rename


class Forwarded(NamedTuple):
    """A replacement by other values: uses of the node's results become uses of `values`, which `nodes` may define."""

    values: Sequence[Value]
    nodes: Sequence[Node] = ()


# A list of nodes must define the old node's results, and may include that node. An empty one erases it.
Replacement = list[Node] | Forwarded
Rewrite = Callable[[Node], Replacement | None]


def rewrite_nodes(block: Block, *rewrites: Rewrite, enters: Callable[[Node], bool] = lambda node: True) -> None:
    """Replace each node by what the first rewrite that does not give None gives. Inner blocks go first."""
    Rewriter(*rewrites, enters=enters).block(block)


class Rewriter:
    """A subclass can keep state for each scope, in `block`, or look at a node before its blocks, in `rewrite`."""

    revisits = False  # whether the nodes of a replacement are rewritten in turn

    def __init__(self, *rewrites: Rewrite, enters: Callable[[Node], bool] = lambda node: True) -> None:
        self.rewrites, self.enters = rewrites, enters
        self.forwarded: dict[Value, Value] = {}

    def block(self, block: Block) -> None:
        nodes, block.nodes = block.nodes, []
        for node in nodes:
            self._visit(node, block)
        block.yields = rename(block.yields, self.forwarded)

    def rewrite(self, node: Node) -> Replacement | None:
        for inner in node.blocks:
            if self.enters(node):
                self.block(inner)
            else:
                rename_in(inner, self.forwarded)
        for rewrite in self.rewrites:
            if (found := rewrite(node)) is not None:
                return found
        return None

    def _visit(self, node: Node, into: Block) -> None:
        if self.forwarded:
            node.inputs = rename(node.inputs, self.forwarded)
        if (found := self.rewrite(node)) is None:
            return into.nodes.append(node)
        for new in found.nodes if isinstance(found, Forwarded) else found:
            if self.revisits and new is not node:
                self._visit(new, into)
            else:
                into.nodes.append(new)
        if isinstance(found, Forwarded):
            self.forwarded.update(zip(node.outputs, rename(found.values, self.forwarded), strict=True))


def rename_in(block: Block, renamed: dict[Value, Value]) -> None:
    """Make each use in a block, at any depth, of a key of `renamed` a use of its value."""
    if renamed:
        renamer = Rewriter()
        renamer.forwarded = renamed
        renamer.block(block)


def take_as_arguments(block: Block, values: Iterable[Value]) -> list[Value]:
    """Give a block a new argument for each of these outer values, and make it read those instead."""
    arguments = {value: block.add_arg(value.type, value.name) for value in values}
    rename_in(block, arguments)
    return list(arguments.values())


class Edits:
    """Deferred insertions and erasures, for a pass that changes other places than the node that it is looking at."""

    def __init__(self) -> None:
        self.at_start: dict[Block, list[Node]] = defaultdict(list)
        self.before: dict[Node, list[Node]] = defaultdict(list)
        self.after: dict[Node, list[Node]] = defaultdict(list)
        self.erased: set[Node] = set()

    def replace(self, node: Node, **changes: Any) -> None:
        """Put in its place a node that differs in these fields, and that takes over its results."""
        self.before[node].append(new := dataclasses.replace(node, **changes))
        self.erased.add(node)
        for value in new.outputs:
            value.producer = new

    def apply(self, blocks: Iterable[Block]) -> None:
        """Make the edits that fall in these blocks."""
        for block in list(blocks):
            nodes = [*self.at_start.get(block, ())]
            for node in block.nodes:
                nodes += *self.before.get(node, ()), *(() if node in self.erased else [node]), *self.after.get(node, ())
            block.nodes[:] = nodes
