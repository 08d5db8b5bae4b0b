"""The last rewrites of the graph, which serve only the loops that it is about to become."""

from __future__ import annotations

from ....analysis.uses import UseIndex
from ....ir import Program
from ..machine import Machine
from .accumulate import accumulate_products
from .decompose import decompose
from .patches import gather_patches
from .sink import sink_writes


def prepare(program: Program, machine: Machine) -> Program:
    program = program.clone()
    for body in program.bodies:
        decompose(body, machine)
        uses = UseIndex(body)
        for block in [*body.walk_blocks()]:
            gather_patches(block, uses)
            accumulate_products(block, uses)
            sink_writes(block)
    return program
