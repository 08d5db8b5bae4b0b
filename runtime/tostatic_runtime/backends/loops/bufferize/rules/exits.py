"""Safepoints, giving up, and the placeholder for an error."""

from __future__ import annotations

import numpy as np

from .....ir import OBJECT, SAFEPOINT, Node
from .....ops.primitives.exceptions import no_error
from .....ops.primitives.memory import OverBudget, give_up_if
from ...ir.arrays import LazyArray, whole
from ...ir.expressions import Ownership, apply
from ...ir.statements import ConstantArray, FixedError, Passed, Safepoint
from ..scope import BlockScope
from .registry import rule


@rule(SAFEPOINT)
def _safepoint(scope: BlockScope, node: Node) -> list[Passed]:
    scope.builder.append(Safepoint())
    return []


@rule(give_up_if)
def _give_up_if(scope: BlockScope, node: Node) -> list[Passed]:
    scope.builder.check(apply("logical_not", scope.scalar(node.inputs[0])), FixedError(OverBudget))
    return []


@rule(no_error)
def _no_error(scope: BlockScope, node: Node) -> LazyArray:
    buffer = scope.builder.buffer(OBJECT.dtype, (), Ownership.BORROWED)
    scope.builder.append(ConstantArray(buffer, np.array(None)))
    return whole(buffer)
