"""Safepoints, and the placeholder for an error."""

from __future__ import annotations

import numpy as np

from .....ir import OBJECT, SAFEPOINT, Node
from .....ops.primitives.exceptions import no_error
from ...ir.arrays import LazyArray, whole
from ...ir.expressions import Ownership
from ...ir.statements import ConstantArray, Passed, Safepoint
from ..scope import BlockScope
from .registry import rule


@rule(SAFEPOINT)
def _safepoint(scope: BlockScope, node: Node) -> list[Passed]:
    scope.builder.append(Safepoint())
    return []


@rule(no_error)
def _no_error(scope: BlockScope, node: Node) -> LazyArray:
    buffer = scope.builder.buffer(OBJECT.dtype, (), Ownership.BORROWED)
    scope.builder.append(ConstantArray(buffer, np.array(None)))
    return whole(buffer)
