"""The optimiser: passes that rewrite a program into one that computes the same with less work."""

from ..ir import Program, Verifier
from .checks import expand_checks, remove_proved_checks
from .dce import narrow_signatures, remove_dead_code
from .exits import drop_idle_safepoints, simplify_exits
from .flat_reads import unravel_flat_reads
from .if_convert import convert_ifs
from .licm import hoist_invariants
from .masks import blend_masked_writes
from .periodic_constants import fold_periodic_tests
from .scalar_promotion import promote_sums
from .simplify import simplify
from .writes import merge_writes

PASSES = (
    remove_dead_code,
    simplify,
    remove_dead_code,
    expand_checks,
    remove_proved_checks,
    remove_dead_code,
    simplify_exits,
    convert_ifs,
    blend_masked_writes,
    merge_writes,
    unravel_flat_reads,
    hoist_invariants,
    promote_sums,
    fold_periodic_tests,
    simplify,
    remove_dead_code,
)

verify_each_pass = False  # the tests switch this on


def optimize(program: Program) -> Program:
    """A program to run. It has lost the marks that gradients need, so differentiate first."""
    program, verifier = program.clone(), Verifier()
    narrow_signatures(program)
    bodies = program.bodies
    for run in PASSES:
        for body in bodies:
            run(body)
        if verify_each_pass:
            verifier.verify(program, after=run.__name__)
    narrow_signatures(program)
    drop_idle_safepoints(program)
    return program


__all__ = ["narrow_signatures", "optimize", "remove_dead_code"]
