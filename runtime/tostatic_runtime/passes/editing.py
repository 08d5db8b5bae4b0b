"""What the passes share: ways to evaluate a node, and to build those that take its place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..ir import Node, Value, conform, tracing
from ..ops.conversion import cast
from ..ops.symbolic import Staging

# Elementwise ops of an instruction or two.
CHEAP = {"add", "subtract", "multiply", "negative", "absolute", "square", "minimum", "maximum", "where"}
CHEAP |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "left_shift", "right_shift"}
CHEAP |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "logical_and", "logical_or", "logical_not"}


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """Its result on these operands, or None if it fails: it raises when, and if, the program reaches it."""
    try:
        with np.errstate(all="ignore"), tracing(None):
            return conform(node.op.kernel(*operands, **node.attrs), node.output.type.kind)
    except Exception:
        return None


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
