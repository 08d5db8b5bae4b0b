"""What `.explain()` tells of scheduled loops."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...ir import Node
from .ir.statements import CallHost, FusedKernel, MatMul, Procedure, Statement


def describe_kernels(procedures: Sequence[Procedure]) -> Iterator[str]:
    """Each kernel, with what it stores and why."""
    products: set[Node | None] = set()
    for statement in _statements(procedures):
        if isinstance(statement, MatMul) and statement.node not in products:
            products.add(statement.node)
            yield f"kernel: {_place(statement.node)}"
        elif isinstance(statement, FusedKernel):
            threads = "one thread" if statement.tasks == 1 else "threads"
            yield f"kernel: {len(statement.stages)} stages in {len(statement.nests)} loops, on {threads}"
            for stage in statement.stages:
                if stage.output not in statement.registers and stage.output not in statement.tiles:
                    yield f"  stores for {_place(stage.node)}: {stage.why}"


def left_to_numpy(procedures: Sequence[Procedure]) -> tuple[str, ...]:
    """The ops that the host runs."""
    calls = (x for x in _statements(procedures) if isinstance(x, CallHost) and not x.is_fallback)
    return tuple(dict.fromkeys(str(x.node.attrs.get("function", x.node.op.name)) for x in calls))


def _statements(procedures: Sequence[Procedure]) -> Iterator[Statement]:
    return (statement for procedure in procedures for statement in procedure.body.walk())


def _place(node: Node | None) -> str:
    if node is None:
        return "the end of a block"
    return f"`{node}`" + (f" at {os.path.basename(str(node.source))}" if node.source else "")
