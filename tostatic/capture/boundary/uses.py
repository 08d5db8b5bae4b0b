"""Finds the one value through which the rest of a finished program depends on an array that leaves it.

The caller may ask for the gradient of that array, which must then count every use.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from tostatic_runtime.ir import Block, Node, Value, rename

from ..state.arrays import Traced
from ..state.trace import Trace


class _Use(NamedTuple):
    position: int  # of `node` in the program as it was traced
    node: Node  # in the outermost block
    operands: list[Value]  # its own, or some that are inside it


class LeavingUses:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    @functools.cached_property
    def _all(self) -> dict[Value, list[_Use]]:
        found = defaultdict(list)
        for position, node in enumerate(self.trace.block.nodes):
            for inner in node.walk():
                for operands in [inner.inputs, *(block.yields for block in inner.blocks)]:
                    for value in operands:
                        found[value].append(_Use(position, node, operands))
        return found

    def value_in_use(self, array: Traced) -> Value | None:
        """The value through which the program uses `array`. None if it needs no gradient, or nothing reads it."""
        if copies := array.current_rereads():
            return self._computed_once(array, copies)
        value = array.value
        return value if not value.type.stop_gradient and value in self._all else None

    def _computed_once(self, view: Traced, copies: list[Value]) -> Value | None:
        uses = [use for copy in copies for use in self._all.get(copy, ())]
        if not uses:
            return None
        with self.trace.inside(Block()) as block:
            value = view.value_to_pass_on(view.buffer.state)
        view.read_as(value)
        nodes = self.trace.block.nodes
        first = nodes.index(min(uses, key=lambda use: use.position).node)
        nodes[first:first] = block.nodes
        renamed = dict.fromkeys(copies, value)
        for use in uses:
            use.operands[:] = rename(use.operands, renamed)
        return value
