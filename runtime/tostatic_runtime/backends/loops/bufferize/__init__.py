"""Bufferization: from a graph of values to statements over buffers, with their references counted."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ....ir import Block, Program, Value, callee_of
from ....ir.functions import calls_in
from ....ops.primitives.stores import references
from ..ir.builder import StatementBuilder
from ..ir.statements import Body, Procedure
from ..machine import Machine
from .blocks import lower_block
from .carries import PassingMode, pass_values, receive_all
from .host import StridePattern, give_results, receive_argument
from .scope import BlockScope, Lowering
from .usage import Usage


def bufferize(program: Program, machine: Machine, patterns: Mapping[int, StridePattern]) -> list[Procedure]:
    """The entry, then a procedure for each function. `patterns` are those of the inputs that are not dense."""
    entry = Procedure(program.name, Body(), itertools.count())
    procedures = {function: Procedure(function.name, Body(), itertools.count()) for function in program.functions}

    def top_scope(procedure: Procedure, usage: Usage) -> BlockScope:
        builder = StatementBuilder(procedure.numbers, procedure.body.statements)
        return BlockScope(Lowering(machine, builder, usage, procedures))

    usage = Usage(program.body, [program.inputs[k] for k in patterns])
    _lower_entry(top_scope(entry, usage), program.body, entry.body, patterns)
    strided = _passed_on(program, {program.inputs[k]: pattern for k, pattern in patterns.items()})
    for function, procedure in procedures.items():
        usage = Usage(function.body, strided.keys() & function.body.args)
        _lower_function(top_scope(procedure, usage), function.body, procedure.body, strided)
    return [entry, *procedures.values()]


def _passed_on(program: Program, patterns: dict[Value, StridePattern]) -> dict[Value, StridePattern]:
    """With the parameters that are references to those inputs. Callers come first, and all give the same."""
    for call in (call for body in program.bodies for call in calls_in(body)):
        callee = callee_of(call).body
        pairs, donated = zip(callee.args, call.inputs, strict=True), references(callee)
        patterns |= {arg: patterns[value] for arg, value in pairs if arg in donated and value in patterns}
    return patterns


def _lower_entry(scope: BlockScope, block: Block, body: Body, patterns: Mapping[int, StridePattern]) -> None:
    body.arguments = [receive_argument(scope, value, patterns.get(k)) for k, value in enumerate(block.args)]
    lower_block(scope, block)
    body.yields = give_results(scope, block.yields)
    scope.end_node()


def _lower_function(scope: BlockScope, block: Block, body: Body, patterns: Mapping[Value, StridePattern]) -> None:
    body.arguments = [
        receive_argument(scope, value, patterns.get(value))
        if value in scope.usage.references
        else receive_all(scope, [value], [PassingMode(is_shared=True)])[0]
        for value in block.args
    ]
    lower_block(scope, block)
    body.yields = pass_values(scope, block.yields, [PassingMode() for _ in block.yields])
    scope.end_node()
