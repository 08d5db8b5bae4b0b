"""Scheduling: rewrites of the loop IR that decide how its work runs. At most they reassociate a reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..ir.statements import Body, Procedure
from ..machine import Machine
from .defer import fuse_stages
from .memory import allocate_on_stack, reuse_buffers
from .order import order_axes
from .packing import pack_invariant_matrices
from .parallelize import parallelize
from .sites import KernelSite, rewrite_kernels
from .tile import tile
from .unwind import release_on_errors


def schedule(procedure: Procedure, machine: Machine, *, is_entry: bool, has_handlers: bool) -> Iterator[str]:
    """Run each pass, and give its name once it has run. `has_handlers` is about the whole program."""
    roots = procedure.roots()

    def on_bodies(run: Callable[[Body], None]) -> str:
        for body in (body for root in roots for body in root.walk_bodies()):
            run(body)
        return run.__name__

    def on_kernels(run: Callable[[KernelSite], None]) -> str:
        on_bodies(lambda body: rewrite_kernels(body, procedure.numbers, run))
        return run.__name__

    for root in roots:
        pack_invariant_matrices(root, procedure.numbers, machine)
    yield "pack_invariant_matrices"
    yield on_bodies(order_axes)
    yield on_bodies(fuse_stages)
    yield on_kernels(parallelize)
    yield on_kernels(tile)
    if is_entry:
        allocate_on_stack(roots)
        yield "allocate_on_stack"
    yield on_kernels(reuse_buffers)
    if has_handlers:
        release_on_errors(procedure.body, may_be_caught=not is_entry)
        yield "release_on_errors"
