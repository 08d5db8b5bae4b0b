"""Buffer donation: makes a program write to its caller's arrays in place, and only where the user's code does.

Each assignment among an input's versions (`versions.py`) becomes a store, and each version a `load` of the one memory.
A value that comes out of any other op or region is stored whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..analysis.uses import UseIndex
from ..ir import (
    CALL,
    CALLER,
    IF,
    ON_ERROR,
    TRY,
    WHILE,
    Block,
    Edits,
    Forwarded,
    If,
    LandingPad,
    Loop,
    Node,
    Program,
    Try,
    Value,
    callee_of,
    inline_calls,
    rewrite_nodes,
)
from ..ir.exits import each_with_cover, needs_cover
from ..ops.primitives.barriers import publish
from ..ops.primitives.conversion import GRADIENT_MARKS
from ..ops.primitives.effects import check
from ..ops.primitives.elementwise import where
from ..ops.primitives.exceptions import reraise
from ..ops.primitives.indexing import ALL
from ..ops.primitives.parts import part_of
from ..ops.primitives.shapes import broadcast
from ..ops.primitives.stores import STORES, load, snapshot, store, store_where
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Staging, Symbolic
from .assignment_stores import store_assignment
from .assignments import RecoveredAssignment
from .barriers import copy_at_barriers, expose_memories, publishes_of
from .donated_calls import DonatedCalls
from .rewrites import forget_gradient_marks
from .stored_values import forget_stored_values
from .versions import Versions, arms_of


def donate(program: Program, finals: Mapping[int, int]) -> Program:
    """`finals` maps the position of each input to that of the output which is its final value.

    That output becomes the input itself. `program` must not have been through `optimize`, and is left as it is.
    """
    published = publishes_of(program)
    if not (finals or published):
        return program
    program, excluded = inline_calls(program), set[int]()
    while conflicts := _donate_in_place(donated := program.clone(), finals, excluded):
        excluded |= conflicts
    for body in donated.bodies:
        forget_stored_values(body)
    if published:
        expose_memories(donated, finals)
        copy_at_barriers(donated, {k: node for k, node in published.items() if k not in finals})
    return donated


def _donate_in_place(program: Program, finals: Mapping[int, int], excluded: set[int]) -> set[int]:
    """Gives the functions that should have been `excluded` too. If there are any, the program is spoilt."""
    body, bodies = program.body, program.bodies
    for each in bodies:
        rewrite_nodes(each, _without_gradient_mark)
    donor = _Donor(bodies, [body.args[k] for k in finals], DonatedCalls(program, excluded))
    for position, output in finals.items():
        memory, first = donor.take_memory(body, position)
        donor.store_versions(memory, body, first, body.yields[output])
        donor.store_failing_paths(memory, position)
        body.yields[output] = memory
    donor.edits.apply(block for each in bodies for block in each.walk_blocks())
    donor.skip_stored(body)
    donor.spare_unwritten(bodies)
    return donor.calls.conflicts()


def _without_gradient_mark(node: Node) -> Forwarded | None:
    return Forwarded([forget_gradient_marks(node)]) if node.op in GRADIENT_MARKS else None


class _Donor:
    """Collects the edits that keep each version in its input's memory."""

    def __init__(self, bodies: Sequence[Block], inputs: Sequence[Value], calls: DonatedCalls) -> None:
        self.calls, self.body, self.edits = calls, bodies[0], Edits()
        self.versions = Versions(bodies, inputs, calls)
        self.stored: set[tuple[Value, Value | None]] = set()  # each memory, with the versions that it holds in turn
        self.covers = dict(pair for body in bodies for pair in each_with_cover(body))
        self.uses = UseIndex(Block([], [n for x in bodies for n in x.nodes], [v for x in bodies for v in x.yields]))

    def take_memory(self, body: Block, position: int) -> tuple[Value, Value]:
        """Make an argument a reference. Gives that, and its first version."""
        first = body.args[position]
        memory = body.args[position] = _twin(first)
        self.edits.at_start[body].append(_loading(memory, first))
        return memory, first

    def store_versions(self, memory: Value, block: Block, first: Value | None, last: Value) -> None:
        """Make `memory`, which holds `first` at the start of a block, hold `last` at its end."""
        start, *versions = self.versions.chain(block, last)
        self.stored.add((memory, first))
        if start is not first:
            return self._store_whole(memory, block, last)
        self._store_in_turn(memory, versions)

    def _store_in_turn(self, memory: Value, versions: Sequence[Value]) -> None:
        self.stored.update((memory, version) for version in versions)
        for version in versions:
            node = version.producer
            assert node is not None
            if node.op is IF:
                self._store_in_branch(memory, If(node), version)
            elif node.op is CALL:
                self._store_in_call(memory, node, version)
            elif node.op is TRY:
                self._store_in_try(memory, Try(node), version)
            elif node.op is WHILE:
                self._store_in_loop(memory, Loop(node), version)
            else:
                self._store_assignment(memory, node, self.versions.assignments[version])

    def store_failing_paths(self, memory: Value, position: int) -> None:
        """Do the same for the writes that lead only to an error, which a pad would otherwise hand on whole."""
        pads = [LandingPad(node) for node in self.body.walk() if node.op is ON_ERROR]
        failing = {pad.body for pad in pads if pad.label == CALLER} | set(
            filter(_ends_in_raise, self.body.walk_blocks())
        )
        for pad in (pad for pad in pads if position in pad.written):
            last = pad.body.yields[pad.written.index(position)]
            if (block := self.versions.defining_block.get(last)) not in failing or (memory, last) in self.stored:
                continue
            chain = self.versions.chain(block, last)
            held = [k for k, version in enumerate(chain) if (memory, version) in self.stored]
            if held and (node := chain[held[-1] + 1].producer):
                # `forget_stored_values` drops this store, if it can.
                self.edits.before[node] += _storing_whole(memory, chain[held[-1]])
                self._store_in_turn(memory, chain[held[-1] + 1 :])

    def skip_stored(self, body: Block) -> None:
        """Leave nothing to copy to each `publish` of a version that is in memory."""
        for node in body.walk():
            if node.op is publish and (body.args[node.attrs["position"]], node.inputs[0]) in self.stored:
                node.attrs = node.attrs | {"is_stale": False}

    def spare_unwritten(self, bodies: Sequence[Block]) -> None:
        """Drop the stores to each input that only host calls change. It has those values, and may be read-only."""
        marks = (node.attrs for body in bodies for node in body.walk() if node.op is publish)
        unwritten = {self.body.args[mark["position"]] for mark in marks if not mark["is_written"]}

        def dropped(node: Node) -> list[Node] | None:
            is_idle = node.op in STORES and self.calls.inputs.get(node.inputs[0], node.inputs[0]) in unwritten
            return [] if is_idle else None

        for body in bodies if unwritten else ():
            rewrite_nodes(body, dropped)

    def _store_assignment(self, memory: Value, node: Node, assignment: RecoveredAssignment) -> None:
        with self._staged_after(node) as staging:
            store_assignment(staging, Symbolic(memory), assignment)
        self.edits.after[node].append(_loading(memory, node.output))
        self.edits.erased.add(node)
        for inner in assignment.inner:
            if self.uses.count(inner.output) > 1 or inner.op is where or self.covers[inner] is not self.covers[node]:
                break
            inner.checked = False  # The store makes its checks, so it is dead code.

    def _store_in_branch(self, memory: Value, branch: If, version: Value) -> None:
        for arm, last in arms_of(branch, version):
            if assignment := self.versions.assignment_to_alias(arm, last):
                with self._staged_after(arm.nodes[-1]) as staging:
                    store_assignment(staging, Symbolic(memory), assignment)
            else:
                self.store_versions(memory, arm, self.versions.previous[version], last)
        branch.set_result(version, _twin(version))
        self.edits.after[branch.node].append(_loading(memory, version))

    def _store_in_try(self, memory: Value, region: Try, version: Value) -> None:
        handler, position, first = region.handler, region.results.index(version), self.versions.previous[version]
        self.store_versions(memory, region.body, first, region.body.yields[position])
        start = self.versions.chain(handler, handler.yields[position])[0]
        if (
            start in handler.args and start in self.versions.previous
        ):  # `forget_stored_values` drops this store, if it can
            region.set_state(start, caught := _twin(start))
            self.edits.at_start[handler] += [*_storing_whole(memory, caught), _loading(memory, start)]
            first = start
        self.store_versions(memory, handler, first, handler.yields[position])
        region.set_result(version, _twin(version))
        self.edits.after[region.node].append(_loading(memory, version))

    def _store_in_call(self, memory: Value, call: Node, version: Value) -> None:
        callee, threading = callee_of(call), self.calls.threadings[version]
        if callee in self.calls.excluded:
            call.inputs[threading.parameter] = self._store_changes(memory, call, version)
            return
        call.inputs[threading.parameter], call.outputs[threading.result] = memory, _twin(version)
        self.edits.after[call].append(_loading(memory, version))
        if self.calls.donate(memory, call, threading):
            inner, first = self.take_memory(callee.body, threading.parameter)
            self.calls.inputs[inner] = self.calls.inputs.get(memory, memory)
            self.store_versions(inner, callee.body, first, callee.body.yields[threading.result])

    def _store_in_loop(self, memory: Value, loop: Loop, version: Value) -> None:
        if self.versions.is_mostly_new(version) and not self._is_published(memory, loop):
            loop.set_carry(loop.carry_of(version), start=self._store_changes(memory, loop.node, version))
            return
        carry = loop.carry_of(version)
        self.store_versions(memory, loop.body, carry.arg, carry.next)
        loop.set_carry(carry, arg=_twin(carry.arg), result=_twin(version))
        self.edits.at_start[loop.body].append(_loading(memory, carry.arg))
        self.edits.after[loop.node].append(_loading(memory, version))

    def _is_published(self, memory: Value, loop: Loop) -> bool:
        """Whether a host call in the loop looks at this memory."""
        return any(n.op is publish and self.body.args[n.attrs["position"]] is memory for n in loop.body.walk())

    def _store_changes(self, memory: Value, node: Node, version: Value) -> Value:
        """Gives a copy for a loop or a call to run on. A stencil can then swap two buffers, and not copy each time."""
        with staged_for(node, into=self.edits.before[node]):
            old = snapshot(memory)
        with self._staged_after(node):
            store_where(memory, version, _differs(Symbolic(version), old))
        return old.value  # type: ignore[no-any-return]

    def _store_whole(self, memory: Value, block: Block, last: Value) -> None:
        """Store all of `last`, as soon as nothing can fail, so that the store may fuse with what computes it."""
        waits = (node for node in reversed(block.nodes) if last in node.outputs or any(map(_keeps_order, node.walk())))
        anchor = next(waits, None)
        stores = _unless_empty(memory, last) if _may_be_placeholder(memory, last) else _storing_whole(memory, last)
        (self.edits.after[anchor] if anchor else self.edits.at_start[block]).extend(stores)

    def _staged_after(self, node: Node) -> AbstractContextManager[Staging]:
        return staged_for(node, into=self.edits.after[node])


def _ends_in_raise(block: Block) -> bool:
    return any(node.op is reraise or (node.op is check and node.inputs[0].constant is False) for node in block.nodes)


def _twin(value: Value) -> Value:
    """A new argument or result to take the place of `value`, which a `load` will then define."""
    return Value(value.type, value.producer, value.name)


def _loading(memory: Value, version: Value) -> Node:
    version.producer = Node(load, [memory], outputs=[version])
    return version.producer


def _storing_whole(memory: Value, new: Value) -> list[Node]:
    staging = Staging()
    staging.source = new.producer.source if new.producer else None
    staging.emit(store, [memory, new], {"key": (ALL,) * memory.type.ndim})
    return staging.block.nodes


def _may_be_placeholder(memory: Value, new: Value) -> bool:
    """Whether it may be the empty array that a lowered `try` yields on a path that has failed."""
    node = new.producer
    return new.type.shape != memory.type.shape and bool(node and (node.op in (broadcast, CALL) or node.blocks))


def _unless_empty(memory: Value, new: Value) -> list[Node]:
    staging = Staging()
    with staging.active():
        if (has_elements := Symbolic(new).size != 0) is not False:
            staging.only_if(has_elements, lambda: staging.block.nodes.extend(_storing_whole(memory, new)))
    return staging.block.nodes


def _keeps_order(node: Node) -> bool:
    """Whether a store may not move ahead of it."""
    return bool(node.op.effect or needs_cover(node))


def _differs(new: Any, old: Any) -> Any:
    """The mask of changed elements. A NaN that stays one has not changed, and a zero with a new sign has."""
    if new.dtype.kind == "c":
        real, imag = (_differs(*(part_of(x, imaginary=half) for x in (new, old))) for half in (False, True))
        return real | imag
    if new.dtype.kind != "f":
        return new != old
    return ((new != old) & ((new == new) | (old == old))) | (np.signbit(new) != np.signbit(old))
