"""The last rewrites of the graph, which serve only the loops that it is about to become."""

from __future__ import annotations

from ....analysis.uses import UseIndex
from ....ir import Program
from ...interrupts import place_safepoints
from ..machine import Machine
from .accumulate import accumulate_products
from .appends import preallocate_lists
from .decompose import decompose
from .exits import end_pads_for_caller, pass_state_to_handlers
from .patches import gather_patches
from .sink import sink_writes


def prepare(program: Program, machine: Machine) -> Program:
    program = program.clone()
    for body in program.bodies:
        preallocate_lists(body)
        decompose(body, machine)
        uses = UseIndex(body)
        for block in [*body.walk_blocks()]:
            gather_patches(block, uses)
            accumulate_products(block, uses)
            sink_writes(block)
        end_pads_for_caller(body)
        pass_state_to_handlers(body)
    place_safepoints(program)
    return program
