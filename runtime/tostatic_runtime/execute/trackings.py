"""Values that are Tensors, or need a gradient, on some paths only.

A descriptor has the highest tracking of any path. Where the path that is taken matters, the program also computes a
*flag*: a bool that says whether a value has at least a given tracking. A tensor array has a flag for each item.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..analysis.aliases import passed_along, passed_by_call
from ..eager import Tensor
from ..eager.boxes import boxed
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
    conform,
    weak,
)
from ..ir.functions import functions_called
from ..ir.op import InternalOp
from ..ops.primitives.conversion import cast, detach
from ..ops.primitives.effects import hook
from ..ops.primitives.lists import (
    list_attrs,
    list_concatenate,
    list_drop,
    list_get,
    list_length,
    list_new,
    list_put,
    list_stack,
)
from ..ops.staging.symbolic import Staging, Symbolic
from ..passes import remove_dead_code

Claim = tuple[Value, Tracking]  # that the value has at least this tracking
Flagged = Sequence[tuple[int, Tracking]]  # the output and the level that each of a program's last outputs is a flag of
_LEVELS = Tracking.TENSOR, Tracking.GRADIENT
_STACKING = list_stack, list_concatenate

# The flag of its operand, until `add_flags` puts that in its place.
tracking_flag = InternalOp("tracking_flag", lambda x, level: True, lambda x, level: weak(BOOL), effect=True)


class UncertainTrackings:
    """The claims that a descriptor makes, but that are false on some path. No path reads the `placeholders`."""

    def __init__(self, body: Block, placeholders: Collection[Value] = ()) -> None:
        self.body, self.placeholders = body, placeholders
        self.may_fail: set[Claim] = set()
        self.functions = functions_called(body)
        if any(node.blocks or node.op in (list_put, CALL) for node in body.nodes):
            self._spread()

    def __contains__(self, claim: Claim) -> bool:
        return claim[0].type.tracking >= claim[1] and claim in self.may_fail

    def _spread(self) -> None:
        has_tensors = any(value.type.tracking for node in self.body.walk() for value in node.outputs)
        for level in reversed(_LEVELS) if has_tensors else ():
            self.may_fail.update((arg, level) for arg in self.body.args if arg.type.tracking < level)
            count = None
            while count != len(self.may_fail):
                count = len(self.may_fail)
                for block in [self.body, *(function.body for function in self.functions)]:
                    self._visit(block, level)

    def _visit(self, block: Block, level: Tracking) -> None:
        for node in block.nodes:
            if node.op is WHILE:
                self.may_fail.add((Loop(node).index, level))
            elif node.op is ON_ERROR:
                self.may_fail.add((LandingPad(node).error, level))
            elif node.blocks and node.outputs and node.op not in (IF, TRY):
                raise NotImplementedError(f"the tracking of values cannot be followed through `{node}`")
            for inner in node.blocks if node.op is not hook else ():
                self._visit(inner, level)
            if joins := (passed_by_call(node) if _is_followed(node) else passed_along(node)).items():
                failing = [value for value, met in joins if any((each, level) in self.may_fail for each in met)]
            else:
                failing = [value for value in node.outputs if self._may_be_below(value, level)]
            self.may_fail.update((value, level) for value in failing)

    def _may_be_below(self, value: Value, level: Tracking) -> bool:
        if value in self.placeholders or (value.producer and value.producer.op is list_new):
            return False
        if value.type.tracking < level:
            return True
        causes = _causes(value, level)
        return bool(causes) and self.may_fail.issuperset(causes)


def _is_followed(node: Node) -> bool:
    """Whether it is a call whose callee was built for the trackings of its operands. Any other counts as an op."""
    pairs = zip(node.inputs, callee_of(node).parameters, strict=False) if node.op is CALL else ()
    return node.op is CALL and all(operand.type.tracking <= parameter.tracking for operand, parameter in pairs)


def _causes(value: Value, level: Tracking) -> list[Claim]:
    """The result of an op has at least `level` if any of these holds. If there are none, it always has."""
    node = value.producer
    assert node
    if node.op is detach and node.attrs["tracking"] is Tracking.TENSOR:  # it leaves an ndarray an ndarray
        return [(x, level) for x in node.inputs if x.type.tracking]
    has_lists = any(x.type.kind is Kind.LIST for x in [value, *node.inputs])
    if "tracking" in node.attrs or (has_lists and node.op not in _STACKING):
        return []
    level = Tracking.GRADIENT if value.type.kind is Kind.WEAK else level  # a Python number is a Tensor only then
    return [(x, level) for x in node.inputs if x.type.tracking >= level]


def add_flags(uncertain: UncertainTrackings, written: Collection[int]) -> Flagged:
    """Give the program an output for each uncertain claim about an output. A write leaves its target's class alone."""
    body = uncertain.body
    claims = ((k, level) for k in range(len(body.yields)) for level in _LEVELS[k in written :])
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
            self._attempt(Try(node))
        elif node.op is ON_ERROR:
            self.yield_flags(LandingPad(node).body, self._caught.get(LandingPad(node).label, ()))
        claims = () if node.blocks or _is_followed(node) else self._needing_flags(node.outputs)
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
        yields, may_fail = function.body.yields, self.uncertain.may_fail
        claims = ((k, level) for k in range(len(yields)) for level in _LEVELS)
        highest = max((type.tracking for type in [*function.parameters, *function.results]), default=Tracking.PLAIN)
        results = [(k, level) for k, level in claims if level <= highest and (yields[k], level) in may_fail]
        function.results += [_flag_type(yields[k]) for k, _ in results]
        return self._take_flags(function.body), results

    def _call(self, call: Node) -> None:
        parameters, results = self.passed[callee_of(call)]
        call.inputs += [self._flag((call.inputs[k], level)) for k, level in parameters]
        self._give_flags(call, results)

    def _attempt(self, region: Try) -> None:
        outer, results = self._caught, self._positions(region.results)
        self._caught = {**outer, region.label: self._take_flags(region.handler)}
        self.yield_flags(region.body, results)
        self._caught = outer
        self.yield_flags(region.handler, results)
        self._give_flags(region.node, results)

    def _needing_flags(self, values: Sequence[Value]) -> list[Claim]:
        return [(value, level) for value in values for level in _LEVELS if (value, level) in self.uncertain]

    def _join(self, branch: If) -> None:
        results = self._positions(branch.results)
        for arm in (branch.then, branch.otherwise):
            self.yield_flags(arm, results)
        self._give_flags(branch.node, results)

    def _carry(self, loop: Loop) -> None:
        flagged = [
            (carry, level) for carry in loop.carries for level in _LEVELS if (carry.arg, level) in self.uncertain
        ]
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
        first, *others = (Symbolic(self._flag(cause)) for cause in _causes(value, level))
        if node.op in _STACKING:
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


def apply_flags(outputs: list[Any], values: Sequence[Value], flagged: Flagged, *, has_boxes: bool) -> None:
    """Take the flags off `outputs`, and make each what they say. A box keeps its gradient, as a NumPy value does."""
    for k, level in reversed(flagged):
        flag = outputs.pop()
        if kind := values[k].type.item_kind:
            pairs = zip(outputs[k], flag, strict=True)
            outputs[k] = [x if holds else _below(level, x, kind, has_boxes) for x, holds in pairs]
        elif not flag:
            outputs[k] = _below(level, outputs[k], values[k].type.kind, has_boxes)


def _below(level: Tracking, x: Any, kind: Kind, has_boxes: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    if has_boxes and not x.stop_gradient:
        return boxed(x, kind) if level is Tracking.TENSOR else x
    if level is Tracking.GRADIENT and kind is not Kind.WEAK:
        return x.detach()
    return conform(np.asarray(x.numpy()), kind)  # a copy, since the backward program may read the Tensor
