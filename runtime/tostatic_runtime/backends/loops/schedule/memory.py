"""Memory planning: small buffers go on the stack, and a kernel writes its result over an operand that dies there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..ir.expressions import Buffer
from ..ir.statements import Allocate, Body, Check, Free, FusedKernel, Intrinsic, Retain, buffers_passed
from .rows import stays_in_row
from .sites import KernelSite

_STACK_BUFFER_BYTES, _STACK_BYTES = 1024, 2**15


def allocate_on_stack(roots: Sequence[Body]) -> None:
    """Only for the entry: a procedure that may be deep in a recursion keeps its frame small."""
    bodies = [body for root in roots for body in root.walk_bodies()]
    escaping, room, moved = set(_escaping(bodies)), _STACK_BYTES, set()
    for statement in roots[0].walk():
        if isinstance(statement, Allocate) and (buffer := statement.buffer) not in escaping:
            size = buffer.size * buffer.dtype.itemsize
            if isinstance(size, int) and size <= min(_STACK_BUFFER_BYTES, room):
                statement.on_stack, room = True, room - size
                moved.add(buffer)
    for body in bodies:
        body.statements = [x for x in body.statements if not (isinstance(x, Free) and x.buffer in moved)]


def _escaping(bodies: Sequence[Body]) -> Iterator[Buffer]:
    """Escape analysis: the buffers that something may still refer to after their body has ended."""
    for body in bodies:
        yield from buffers_passed(body.yields)
        for statement in body.statements:
            if isinstance(statement, Retain):
                yield statement.buffer
            elif isinstance(statement, Check):
                yield from buffers_passed(statement.arguments)  # The host reads them once the call has returned.
            elif not isinstance(statement, Free):
                yield from statement.consumed()
                yield from statement.keeps if isinstance(statement, Intrinsic) else ()


def reuse_buffers(site: KernelSite) -> None:
    for new in [buffer for buffer, allocation in site.allocations.items() if not allocation.on_stack]:
        dying = (old for old, free in site.frees.items() if free.is_last and old not in site.allocations)
        if old := next((old for old in dying if _can_take_over(site.kernel, new, old)), None):
            site.kernel.reuses[new] = old
            del site.allocations[new], site.frees[old]


def _can_take_over(kernel: FusedKernel, new: Buffer, old: Buffer) -> bool:
    """Whether a kernel could write `new` over `old`, because it has by then read each element for the last time."""
    stages, rows = kernel.stages, kernel.rows
    writers = [stage for stage in stages if stage.output is new]
    if (new.dtype, new.size) != (old.dtype, old.size) or len(writers) != 1 or writers[0].combiner:
        return False
    (writer,) = writers
    nest = next(nest for nest in kernel.nests if writer in nest)
    return old not in kernel.reuses and all(
        stages.index(stage) <= stages.index(writer)
        and stage.output is not old
        and (
            access == writer.store._replace(buffer=old)
            if stage in nest
            else stays_in_row(access, stage, rows) and stays_in_row(writer.store, writer, rows)
        )
        for stage in stages
        for access in (stage.store, *stage.loads)
        if access.buffer is old
    )
