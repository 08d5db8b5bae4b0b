"""Rewrites a program into one that computes the same with less work."""

from ..ir import Program
from ..ir.verifier import Verifier
from .cycles import settle_cyclic_tests
from .dead_code import remove_dead_code
from .flat_reads import unravel_flat_reads
from .hoist import hoist_invariants
from .masks import blend_masked_writes
from .selects import select_instead_of_branching
from .simplify import simplify
from .totals import total_in_scalars
from .writes import merge_writes

PASSES = (
    remove_dead_code,
    simplify,
    remove_dead_code,
    select_instead_of_branching,
    blend_masked_writes,
    merge_writes,
    unravel_flat_reads,
    hoist_invariants,
    total_in_scalars,
    settle_cyclic_tests,
    simplify,
    remove_dead_code,
)

verify_each_pass = False  # the tests switch this on


def optimize(program: Program) -> Program:
    """A program to run. It has lost the marks that gradients need, so differentiate first."""
    program, verifier = program.clone(), Verifier()
    bodies = program.bodies
    for run in PASSES:
        for body in bodies:
            run(body)
        if verify_each_pass:
            verifier.verify(program, after=run.__name__)
    return program


__all__ = ["optimize", "remove_dead_code"]
