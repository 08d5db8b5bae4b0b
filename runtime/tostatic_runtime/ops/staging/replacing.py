"""Builds the nodes that take the place of another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ...ir import Node, Value
from ..primitives.conversion import cast
from .symbolic import Staging


class Replacement(Staging):
    def give(self, output: Value, result: Any) -> None:
        """Make `output` the value of `result`. It keeps its descriptor, whose sizes later nodes may refer to."""
        copy = self.append(cast, [self.lift(result)], {"dtype": output.type.dtype, "kind": output.type.kind})
        copy.outputs, output.producer = [output], copy


@contextlib.contextmanager
def staged_for(node: Node) -> Iterator[Replacement]:
    """Ops called inside are added to a new block, with this node's line and its waiver of checks."""
    staging = Replacement()
    staging.source, staging.infallible = node.source, node.infallible
    with staging.active():
        yield staging
