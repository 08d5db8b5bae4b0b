"""Buffer donation: makes a program write to its caller's arrays in place, and only where the user's code does.

The *versions* of a written input are the values that lead from it to its final one, through assignments, branches,
loops, handlers and calls. Each assignment among them becomes a store, and each version a `load` of the one memory. A
value that comes out of any other op or region is stored whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..analysis.cost import Guess, selects_most
from ..analysis.uses import UseIndex
from ..ir import (
    CALL,
    IF,
    TRY,
    WHILE,
    Block,
    Edits,
    Forwarded,
    If,
    Loop,
    Node,
    Program,
    Try,
    Value,
    callee_of,
    inline_calls,
    rewrite_nodes,
)
from ..ir.exits import needs_cover
from ..ops.primitives.barriers import publish
from ..ops.primitives.conversion import GRADIENT_MARKS, part_of, with_part
from ..ops.primitives.elementwise import where
from ..ops.primitives.indexing import ALL, diagonal_of, gather, index, key_operands, nonzero, unravelled, update
from ..ops.primitives.shapes import broadcast, iota, reshape
from ..ops.primitives.stores import is_contiguous, load, snapshot, store, store_at, store_where
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Staging, Symbolic
from .assignments import RecoveredAssignment, find_assignment
from .barriers import copy_at_barriers, expose_memories, publishes_of
from .donated_calls import DonatedCalls, Threading
from .rewrites import forget_gradient_marks
from .stored_values import forget_stored_values

_LONG_AXES = Guess(size=2**20, slice=2**20)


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
        body.yields[output] = memory
    donor.edits.apply(block for each in bodies for block in each.walk_blocks())
    donor.skip_stored(body)
    return donor.calls.conflicts()


def _without_gradient_mark(node: Node) -> Forwarded | None:
    return Forwarded([forget_gradient_marks(node)]) if node.op in GRADIENT_MARKS else None


class _Donor:
    def __init__(self, bodies: Sequence[Block], inputs: Sequence[Value], calls: DonatedCalls) -> None:
        self.calls = calls
        self.assignments: dict[Value, RecoveredAssignment] = {}
        self.previous: dict[Value, Value | None] = dict.fromkeys(inputs)  # for each value that may be a version
        self.defining_block: dict[Value, Block] = {}
        self.stored: set[tuple[Value, Value | None]] = set()  # each memory, with the versions that it holds in turn
        self.body = bodies[0]
        self.uses = UseIndex(Block([], [n for x in bodies for n in x.nodes], [v for x in bodies for v in x.yields]))
        self.edits, known = Edits(), None
        while known != self.previous and (known is None or bodies[1:]):  # a call's versions follow from its callee's
            known = dict(self.previous)
            for body in bodies:
                self._find_versions(body)

    # Finding versions

    def _find_versions(self, block: Block) -> None:
        for node in block.nodes:
            self.defining_block.update(dict.fromkeys(node.outputs, block))
            for carry in Loop(node).carries if node.op is WHILE else ():
                self.previous |= {carry.arg: None, carry.result: carry.start} if carry.start in self.previous else {}
            for inner in node.blocks:
                self._find_versions(inner)
                if node.op is TRY and inner is Try(node).body:
                    self._find_caught_versions(Try(node))
            if node.op is IF:
                for result in node.outputs:
                    firsts = (self._versions(arm, last)[0] for arm, last in _arms(If(node), result)[::-1])
                    if first := next((value for value in firsts if value in self.previous), None):
                        self.previous[result] = first
            elif node.op is TRY:
                self._find_versions_after(Try(node))
            elif node.op is CALL and self.calls.are_followed:
                self._find_threaded_versions(node)
            elif found := find_assignment(node, self.assignments):
                self.assignments[node.output] = found
                self.previous |= {node.output: found.base} if found.base in self.previous else {}

    def _find_caught_versions(self, attempt: Try) -> None:
        columns = zip(*(pad.body.yields for pad in attempt.pads), strict=True)
        for arg, values in zip(attempt.handler.args, columns, strict=False):
            self.previous |= {arg: None} if all(value in self.previous for value in values) else {}

    def _find_versions_after(self, attempt: Try) -> None:
        for result, last in zip(attempt.results, attempt.body.yields, strict=True):
            if (first := self._versions(attempt.body, last)[0]) in self.previous:
                self.previous[result] = first

    def _find_threaded_versions(self, call: Node) -> None:
        body = callee_of(call).body
        given = {arg: k for k, arg in enumerate(body.args) if call.inputs[k] in self.previous}
        self.previous |= dict.fromkeys(given)
        for position, (result, last) in enumerate(zip(call.outputs, body.yields, strict=True)):
            if (k := given.get(self._versions(body, last)[0])) is not None:
                self.previous[result], self.calls.threadings[result] = call.inputs[k], Threading(k, position)

    def _versions(self, block: Block, last: Value) -> list[Value]:
        """The chain of versions in a block that ends at `last`, headed by the value that it starts from."""
        found = [last]
        while self.defining_block.get(found[-1]) is block and (previous := self.previous.get(found[-1])):
            found.append(previous)
        return found[::-1]

    # Storing them

    def take_memory(self, body: Block, position: int) -> tuple[Value, Value]:
        """Make an argument a reference. Gives that, and its first version."""
        first = body.args[position]
        memory = body.args[position] = _twin(first)
        self.edits.at_start[body].append(_loading(memory, first))
        return memory, first

    def store_versions(self, memory: Value, block: Block, first: Value | None, last: Value) -> None:
        """Make `memory`, which holds `first` at the start of a block, hold `last` at its end."""
        start, *versions = self._versions(block, last)
        self.stored.add((memory, first))
        if start is not first:
            return self._store_whole(memory, block, last)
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
                self._store_assignment(memory, node, self.assignments[version])

    def skip_stored(self, body: Block) -> None:
        """Leave nothing to copy to each `publish` of a version that is in memory."""
        for node in body.walk():
            if node.op is publish and (body.args[node.attrs["position"]], node.inputs[0]) in self.stored:
                node.attrs = node.attrs | {"is_stale": False}

    def _store_assignment(self, memory: Value, node: Node, assignment: RecoveredAssignment) -> None:
        with self._staged_after(node) as staging:
            _assign(staging, Symbolic(memory), assignment)
        self.edits.after[node].append(_loading(memory, node.output))
        self.edits.erased.add(node)
        for inner in assignment.inner:
            if self.uses.count(inner.output) > 1 or inner.op is where:
                break
            inner.checked = False  # The store makes its checks, so it is dead code.

    def _store_in_branch(self, memory: Value, branch: If, version: Value) -> None:
        for arm, last in _arms(branch, version):
            if assignment := self._assignment_to_alias(arm, last):
                with self._staged_after(arm.nodes[-1]) as staging:
                    _assign(staging, Symbolic(memory), assignment)
            else:
                self.store_versions(memory, arm, self.previous[version], last)
        branch.set_result(version, _twin(version))
        self.edits.after[branch.node].append(_loading(memory, version))

    def _store_in_try(self, memory: Value, attempt: Try, version: Value) -> None:
        handler, position, first = attempt.handler, attempt.results.index(version), self.previous[version]
        self.store_versions(memory, attempt.body, first, attempt.body.yields[position])
        start = self._versions(handler, handler.yields[position])[0]
        if start in handler.args and start in self.previous:  # `forget_stored_values` drops this store, if it can
            caught = handler.args[handler.args.index(start)] = _twin(start)
            self.edits.at_start[handler] += [*_storing_whole(memory, caught), _loading(memory, start)]
            first = start
        self.store_versions(memory, handler, first, handler.yields[position])
        attempt.results[position] = _twin(version)
        self.edits.after[attempt.node].append(_loading(memory, version))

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

    def _assignment_to_alias(self, arm: Block, last: Value) -> RecoveredAssignment | None:
        """A write to an array that may be this one is made outside, and copied here by the arm in which it is."""
        if self.defining_block.get(last) is not arm or last.producer is None or last.producer.op is not reshape:
            return None
        alias = last.producer.inputs[0]
        found = None if self.defining_block.get(alias) is arm else self.assignments.get(alias)
        is_doubtful = found and found.write and found.write.op is where and found.base not in self.previous
        return None if is_doubtful else found

    def _store_in_loop(self, memory: Value, loop: Loop, version: Value) -> None:
        if self._is_mostly_new(version) and not self._is_published(memory, loop):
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

    def _rewrites_most(self, block: Block, first: Value | None, last: Value) -> bool:
        """Whether a block may compute most of the array anew. A reset, such as `if full: a[:] = 0`, does not count."""
        start, *versions = self._versions(block, last)
        if start is not first:
            found = self._assignment_to_alias(block, last)
            return _replaces_most(found) if found else True
        return any(map(self._is_mostly_new, versions))

    def _is_mostly_new(self, version: Value) -> bool:
        node = version.producer
        if version in self.calls.threadings:
            return False
        if node is None or not node.blocks:
            return _replaces_most(self.assignments[version])
        if node.op is TRY:
            body = Try(node).body
            return self._rewrites_most(body, self.previous[version], body.yields[node.outputs.index(version)])
        if node.op is IF:
            arms = _arms(If(node), version)
            return any(self._rewrites_most(arm, self.previous[version], last) for arm, last in arms)
        carry = Loop(node).carry_of(version)
        return self._rewrites_most(Loop(node).body, carry.arg, carry.next)

    def _store_changes(self, memory: Value, node: Node, version: Value) -> Value:
        """Gives a copy for a loop or a call to run on. A stencil can then swap two buffers, and not copy each time."""
        with staged_for(node, into=self.edits.before[node]):
            old = snapshot(memory)
        with self._staged_after(node):
            store_where(memory, version, _differs(Symbolic(version), old))
        return old.value  # type: ignore[no-any-return]

    def _store_whole(self, memory: Value, block: Block, last: Value) -> None:
        """Store all of `last`, as soon as nothing can fail, so that the store may fuse with what computes it."""
        waits = (node for node in reversed(block.nodes) if last in node.outputs or any(map(_may_fail, node.walk())))
        anchor = next(waits, None)
        (self.edits.after[anchor] if anchor else self.edits.at_start[block]).extend(_storing_whole(memory, last))

    def _staged_after(self, node: Node) -> AbstractContextManager[Staging]:
        return staged_for(node, into=self.edits.after[node])


def _arms(branch: If, result: Value) -> list[tuple[Block, Value]]:
    return list(zip((branch.then, branch.otherwise), branch.choices(result), strict=True))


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


def _may_fail(node: Node) -> bool:
    return bool(node.op.effect or needs_cover(node))


def _replaces_most(assignment: RecoveredAssignment) -> bool:
    write = assignment.write
    if write is None or write.op is not update or assignment.views or key_operands(write):
        return False
    return bool(write.inputs[1].type.shape) and selects_most(write.attrs["key"], write.output.type.shape, _LONG_AXES)


def _differs(new: Any, old: Any) -> Any:
    """The mask of changed elements. A NaN that stays one has not changed, and a zero with a new sign has."""
    if new.dtype.kind == "c":
        real, imag = (_differs(*(part_of(x, imaginary=half) for x in (new, old))) for half in (False, True))
        return real | imag
    if new.dtype.kind != "f":
        return new != old
    return ((new != old) & ((new == new) | (old == old))) | (np.signbit(new) != np.signbit(old))


def _assign(staging: Staging, memory: Symbolic, assignment: RecoveredAssignment) -> None:
    """Make an assignment through a reference. Taking the real or imaginary part commutes with other views."""
    if (write := assignment.write) is None:
        return
    halves = [node.attrs["imaginary"] for node in (*assignment.views, write) if node.op in (part_of, with_part)]
    part = {"part": "imag" if halves[0] else "real"} if halves else {}
    staging.imitate(write)
    _through(staging, memory, [view for view in assignment.views if view.op is not part_of], write, part)


def _through(staging: Staging, target: Symbolic, views: Sequence[Node], write: Node, part: dict[str, str]) -> list[Any]:
    if not views:
        _store(staging, target, write, part)
    elif views[0].op is gather:
        _scatter(target, _viewed(staging, Symbolic(views[0].inputs[1]), views[1:]), write, part)
    elif views[0].op is diagonal_of:
        _scatter(target, _viewed(staging, reshape(iota(target.size), *target.shape), views), write, part)
    elif views[0].op is reshape and target.ndim > 1:
        staging.branch(
            is_contiguous(target).value,
            lambda: _through(staging, _viewed(staging, target, views[:1]), views[1:], write, part),
            lambda: _scatter(target, _viewed(staging, iota(target.size), views), write, part),
        )
    else:
        _through(staging, _viewed(staging, target, views[:1]), views[1:], write, part)
    return []


def _viewed(staging: Staging, array: Symbolic, views: Sequence[Node]) -> Symbolic:
    for view in views:
        array = Symbolic(staging.emit(view.op, [array.value, *view.inputs[1:]], view.attrs)[0])
        assert array.value.producer
        array.value.producer.checked = view.checked
    return array


def _store(staging: Staging, target: Symbolic, write: Node, part: dict[str, str]) -> None:
    if write.op is where:
        store_where(target, write.inputs[1], write.inputs[0], **part)
    elif write.op is with_part:
        store(target, write.inputs[1], key=(ALL,) * target.ndim, **part)
    else:
        staging.emit(store if write.op is update else store_at, [target.value, *write.inputs[1:]], write.attrs | part)


def _scatter(target: Symbolic, places: Any, write: Node, part: dict[str, str]) -> list[Any]:
    """Store into a part that no strides describe. `places` holds its elements' flat positions in `target`."""
    new, *operands = map(Symbolic, write.inputs[1:])
    attrs = {name: write.attrs[name] for name in ("add", "function") if name in write.attrs}
    if write.op is where:
        shape = places.shape or (1,)
        chosen = nonzero(broadcast(write.inputs[0], *shape))
        new, places = (gather(broadcast(x, *shape), *chosen) for x in (new, places))
    elif write.op is update:
        places = index(places, *operands, key=write.attrs["key"])
    elif write.op is not with_part:
        places = gather(places, *operands, **{name: write.attrs[name] for name in write.attrs.keys() & {"named_axes"}})
    store_at(target, new, *unravelled(places, target.shape), **attrs, **part)
    return []
