"""Makes a program compute its uncertain trackings, where the path that is taken matters.

A *flag* is a bool that says whether a value has at least a given tracking. A tensor array has a flag for each item.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..analysis.trackings import LEVELS, STACKING, Claim, UncertainTrackings, causes_of, is_followed
from ..ir import (
    BOOL,
    CALL,
    IF,
    ON_ERROR,
    TRY,
    WHILE,
    Block,
    Descriptor,
    Function,
    If,
    Kind,
    LandingPad,
    Loop,
    Node,
    Tracking,
    Try,
    Value,
    callee_of,
    weak,
)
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
from ..ops.staging.symbolic import Staging, Symbolic
from ..passes import remove_dead_code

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
        flags.yield_flags(body, flagged)
        for function, (_, results) in flags.passed.items():
            flags.yield_flags(function.body, results)
        for block in bodies:
            remove_dead_code(block)
    return flagged


class _Flags(Staging):
    """Computes a flag for every uncertain claim. Most of them are dead code."""

    def __init__(self, uncertain: UncertainTrackings) -> None:
        super().__init__()
        self.uncertain, self.checked = uncertain, False
        self.flags: dict[Claim, Value] = {}
        self.passed = {function: self._widen(function) for function in uncertain.functions}
        self._caught: dict[int, Flagged] = {}  # by the label of each open `try`: what its handler takes flags for

    def extend(self, block: Block, wanted: Sequence[Claim]) -> list[Value]:
        """Add the flags of a block's values to it, and give those that are wanted at its end."""
        nodes, block.nodes = block.nodes, []
        with self.inside(block), self.active():
            for node in nodes:
                self.source = node.source
                self._add(node)
            return [*map(self._flag, wanted)]

    def _add(self, node: Node) -> None:
        if node.op is tracking_flag:
            flag = self._flag((node.inputs[0], node.attrs["level"]))
            node.op, node.inputs, node.attrs = cast, [flag], {"dtype": BOOL, "kind": Kind.WEAK}
        elif node.op is IF:
            self._join(If(node))
        elif node.op is WHILE:
            self._carry(Loop(node))
        elif node.op is TRY:
            self._try(Try(node))
        elif node.op is ON_ERROR:
            self.yield_flags(LandingPad(node).body, self._caught.get(LandingPad(node).label, ()))
        claims = () if node.blocks or is_followed(node) else self._needing_flags(node.outputs)
        if node.op is CALL:
            self._call(node)
        self.block.nodes.append(node)
        for claim in claims:
            self.flags[claim] = self._of_op(*claim)

    def yield_flags(self, block: Block, flagged: Flagged) -> None:
        block.yields = [*block.yields, *self.extend(block, [(block.yields[k], level) for k, level in flagged])]

    def _positions(self, values: Sequence[Value]) -> Flagged:
        return [(values.index(value), level) for value, level in self._needing_flags(values)]

    def _take_flags(self, block: Block) -> Flagged:
        flagged = self._positions(block.args)
        for k, level in flagged:
            self.flags[block.args[k], level] = block.add_arg(_flag_type(block.args[k]))
        return flagged

    def _give_flags(self, node: Node, flagged: Flagged) -> None:
        for k, level in flagged:
            self.flags[node.outputs[k], level] = node.add_output(_flag_type(node.outputs[k]))

    def _widen(self, function: Function) -> tuple[Flagged, Flagged]:
        """Declare flags for a function's parameters and results, and say which they are for."""
        yields, may_be_false = function.body.yields, self.uncertain.may_be_false
        claims = ((k, level) for k in range(len(yields)) for level in LEVELS)
        highest = max((type.tracking for type in [*function.parameters, *function.results]), default=Tracking.PLAIN)
        results = [(k, level) for k, level in claims if level <= highest and (yields[k], level) in may_be_false]
        function.results += [_flag_type(yields[k]) for k, _ in results]
        return self._take_flags(function.body), results

    def _call(self, call: Node) -> None:
        parameters, results = self.passed[callee_of(call)]
        call.inputs += [self._flag((call.inputs[k], level)) for k, level in parameters]
        self._give_flags(call, results)

    def _try(self, region: Try) -> None:
        outer, results = self._caught, self._positions(region.results)
        self._caught = {**outer, region.label: self._take_flags(region.handler)}
        self.yield_flags(region.body, results)
        self._caught = outer
        self.yield_flags(region.handler, results)
        self._give_flags(region.node, results)

    def _needing_flags(self, values: Sequence[Value]) -> list[Claim]:
        return [(value, level) for value in values for level in LEVELS if (value, level) in self.uncertain]

    def _join(self, branch: If) -> None:
        results = self._positions(branch.results)
        for arm in (branch.then, branch.otherwise):
            self.yield_flags(arm, results)
        self._give_flags(branch.node, results)

    def _carry(self, loop: Loop) -> None:
        flagged = [(carry, level) for carry in loop.carries for level in LEVELS if (carry.arg, level) in self.uncertain]
        added = [loop.add_carry(self._flag((carry.start, level)), _flag_type(carry.arg)) for carry, level in flagged]
        for (carry, level), flag in zip(flagged, added, strict=True):
            self.flags[carry.arg, level], self.flags[carry.result, level] = flag.arg, flag.result
        lasts = self.extend(loop.body, [(carry.next, level) for carry, level in flagged])
        for flag, last in zip(added, lasts, strict=True):
            loop.set_carry(flag, next=last)

    def _of_op(self, value: Value, level: Tracking) -> Value:
        node = value.producer
        assert node
        if node.op in (list_put, list_get, list_drop):
            items, position, *item = node.inputs
            flags = [self._flag((x, level)) for x in [items, *item]]
            return self.emit(node.op, [flags[0], position, *flags[1:]], {})[0]
        first, *others = (Symbolic(self._flag(cause)) for cause in causes_of(value, level))
        if node.op in STACKING:
            (first,) = self.repeat(list_length(first), [False], lambda i, seen: [seen | list_get(first, i)])
        for other in others:
            first = first | other
        return first.value

    def _flag(self, claim: Claim) -> Value:
        if claim in self.uncertain:
            return self.flags[claim]
        value, level = claim
        holds = value.type.tracking >= level
        if value.type.kind is not Kind.LIST:
            return self.const(holds)
        empty = list_new(**list_attrs(weak(BOOL)))
        if value.producer and value.producer.op is list_new:
            return self.lift(empty)
        return self.repeat(list_length(value), [empty], lambda i, flags: [list_put(flags, i, holds)])[0].value


def _flag_type(value: Value) -> Descriptor:
    return Descriptor(Kind.LIST, BOOL, item_kind=Kind.WEAK) if value.type.kind is Kind.LIST else weak(BOOL)
