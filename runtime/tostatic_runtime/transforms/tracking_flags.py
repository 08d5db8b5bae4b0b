"""Makes a program compute its uncertain trackings, where the path that is taken matters.

A *flag* is a bool that says whether a value has at least a given tracking. A tensor array has a flag for each item.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..analysis.trackings import LEVELS, STACKING, UncertainTrackings, causes_of, is_followed
from ..ir import BOOL, Descriptor, Function, Kind, Node, Tracking, Value, weak
from ..ir.op import InternalOp
from ..ops.primitives.conversion import cast
from ..ops.primitives.lists import (
    list_attrs,
    list_drop,
    list_get,
    list_length,
    list_new,
    list_put,
)
from ..ops.staging.symbolic import Symbolic
from ..passes import remove_dead_code
from .companions import Companions

Flagged = Sequence[tuple[int, Tracking]]  # the output and the level that each of a program's last outputs is a flag of

# The flag of its operand, until `add_flags` puts that in its place.
tracking_flag = InternalOp("tracking_flag", lambda x, level: True, lambda x, level: weak(BOOL), effect=True)


def add_flags(uncertain: UncertainTrackings, written: Collection[int]) -> Flagged:
    """Give the program an output for each uncertain claim about an output. A write leaves its target's class alone."""
    body = uncertain.body
    claims = ((k, level) for k in range(len(body.yields)) for level in LEVELS[k in written :])
    flagged = [(k, level) for k, level in claims if (body.yields[k], level) in uncertain]
    bodies = [body, *(function.body for function in uncertain.functions)]
    if flagged or any(node.op is tracking_flag for block in bodies for node in block.walk()):
        flags = _Flags(uncertain)
        flags.extend(body, flagged)
        flags.extend_functions()
        for block in bodies:
            remove_dead_code(block)
    return flagged


class _Flags(Companions[Tracking]):
    """Computes a flag for every uncertain claim. Most of them are dead code."""

    def __init__(self, uncertain: UncertainTrackings) -> None:
        self.uncertain = uncertain
        super().__init__(uncertain.functions)

    def roles_of(self, value: Value) -> list[Tracking]:
        return [level for level in LEVELS if (value, level) in self.uncertain]

    def type_of(self, type: Descriptor, role: Tracking) -> Descriptor:
        return Descriptor(Kind.LIST, BOOL, item_kind=Kind.WEAK) if type.kind is Kind.LIST else weak(BOOL)

    def results_of(self, function: Function) -> Flagged:
        yields, may_be_false = function.body.yields, self.uncertain.may_be_false
        claims = ((k, level) for k in range(len(yields)) for level in LEVELS)
        highest = max((type.tracking for type in [*function.parameters, *function.results]), default=Tracking.PLAIN)
        return [(k, level) for k, level in claims if level <= highest and (yields[k], level) in may_be_false]

    def companion(self, value: Value, role: Tracking) -> Value:
        return self.companions[value, role] if (value, role) in self.uncertain else self.default(value, role)

    def default(self, value: Value, role: Tracking) -> Value:
        holds = value.type.tracking >= role
        if value.type.kind is not Kind.LIST:
            return self.const(holds)
        empty = list_new(**list_attrs(weak(BOOL)))
        if value.producer and value.producer.op is list_new:
            return self.lift(empty)
        return self.repeat(list_length(value), [empty], lambda i, flags: [list_put(flags, i, holds)])[0].value

    def after_op(self, node: Node) -> None:
        if node.op is tracking_flag:
            self.block.nodes.pop()
            flag = self.companion(node.inputs[0], node.attrs["level"])
            node.op, node.inputs, node.attrs = cast, [flag], {"dtype": BOOL, "kind": Kind.WEAK}
            self.block.nodes.append(node)
        for value in () if node.blocks or is_followed(node) else node.outputs:
            self.companions |= {(value, level): self._of_op(node, value, level) for level in self.roles_of(value)}

    def _of_op(self, node: Node, value: Value, level: Tracking) -> Value:
        if node.op in (list_put, list_get, list_drop):
            items, position, *item = node.inputs
            flags = [self.companion(x, level) for x in [items, *item]]
            return self.emit(node.op, [flags[0], position, *flags[1:]], {})[0]
        first, *others = (Symbolic(self.companion(*cause)) for cause in causes_of(value, level))
        if node.op in STACKING:
            (first,) = self.repeat(list_length(first), [False], lambda i, seen: [seen | list_get(first, i)])
        for other in others:
            first = first | other
        return first.value
