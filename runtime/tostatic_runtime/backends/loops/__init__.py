"""From the graph to scheduled loops, for any machine: `prepare`, `bufferize`, then `schedule`."""

from __future__ import annotations

from collections.abc import Mapping

from ... import passes
from ...ir import TRY, Program, verify
from .bufferize import bufferize
from .bufferize.host import StridePattern
from .ir.statements import Procedure
from .ir.verifier import verify_procedure
from .machine import Machine
from .prepare import prepare
from .schedule import schedule


def lower(program: Program, machine: Machine, patterns: Mapping[int, StridePattern] | None = None) -> list[Procedure]:
    """The entry, then the procedures that it calls. `patterns` are the strides of the inputs that are not dense."""
    program = prepare(program, machine)
    if passes.verify_each_pass:
        verify(program)
    procedures = bufferize(program, machine, patterns or {})
    has_handlers = any(node.op is TRY for body in program.bodies for node in body.walk())
    for procedure in procedures:
        if passes.verify_each_pass:
            verify_procedure(procedure, after="bufferize")
        is_entry = procedure is procedures[0]
        for name in schedule(procedure, machine, is_entry=is_entry, has_handlers=has_handlers):
            if passes.verify_each_pass:
                verify_procedure(procedure, name, is_unwound=name == "release_on_errors", may_be_caught=not is_entry)
    return procedures
