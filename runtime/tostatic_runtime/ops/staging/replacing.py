"""Builds the nodes that take the place of another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ...ir import Node, Value
from ..primitives.conversion import cast
from .symbolic import Staging


class NodeStaging(Staging):
    def give(self, output: Value, result: Any) -> None:
        """Make `output` the value of `result`. It keeps its descriptor, whose sizes later nodes may refer to."""
        copy = self.append(cast, [self.lift(result)], {"dtype": output.type.dtype, "kind": output.type.kind})
        copy.outputs, output.producer = [output], copy


@contextlib.contextmanager
def staged_for(node: Node, into: list[Node] | None = None) -> Iterator[NodeStaging]:
    """Ops called inside are added to a new block, with this node's line and its flags, and then to `into`."""
    staging = NodeStaging()
    staging.imitate(node)
    with staging.active():
        yield staging
    if into is not None:
        into += staging.block.nodes
