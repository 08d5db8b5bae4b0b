"""Buffer donation: makes a program write to its caller's arrays in place, and only where the user's code does.

The *versions* of a written input are the values that lead from it to its final one, through assignments, branches
and loops. Each assignment among them becomes a store, and each version a `load` of the one memory.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..ir import IF, WHILE, Block, Node, Program, Value, rename
from ..ops.primitives.conversion import detach, overwrite, part_of, track, with_part
from ..ops.primitives.elementwise import where
from ..ops.primitives.indexing import ALL, diagonal_of, gather, index, key_operands, nonzero, unravelled, update
from ..ops.primitives.shapes import broadcast, iota, reshape
from ..ops.primitives.stores import is_contiguous, load, snapshot, store, store_at, store_where
from ..ops.staging.replacing import staged_for
from ..ops.staging.symbolic import Staging, Symbolic
from .assignments import Assignment, find_assignment

_LONG_AXIS = 2**20  # stands for one whose length is known only at run time


def donate(program: Program, finals: Mapping[int, int]) -> Program:
    """`finals` maps the position of each input to that of the output which is its final value.

    That output becomes the input itself. `program` must not have been through `optimize`, and is left as it is.
    """
    if not finals:
        return program
    program = program.clone()
    body = program.body
    _drop_gradient_marks(body, {})
    donor = _Donor(body, [body.args[k] for k in finals])
    for position, output in finals.items():
        first, memory = _swapped(body.args, position)
        donor.before[body].append(_loading(memory, first))
        donor.store_versions(memory, body, first, body.yields[output])
        body.yields[output] = memory
    donor.apply(body)
    return program


def _drop_gradient_marks(block: Block, renamed: dict[Value, Value]) -> None:
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        node.inputs = rename(node.inputs, renamed)
        for inner in node.blocks:
            _drop_gradient_marks(inner, renamed)
        if node.op in (detach, track, overwrite):
            renamed[node.output] = node.inputs[-1]
        else:
            block.nodes.append(node)
    block.yields = rename(block.yields, renamed)


class _Donor:
    def __init__(self, body: Block, inputs: Sequence[Value]) -> None:
        self.assignments: dict[Value, Assignment] = {}
        self.previous: dict[Value, Value | None] = dict.fromkeys(inputs)  # for each value that may be a version
        self.home: dict[Value, Block] = {}
        self.uses: Counter[Value] = Counter()
        self.before: dict[Block, list[Node]] = defaultdict(list)  # the nodes to go at the start of each block
        self.ahead: dict[Node, list[Node]] = defaultdict(list)
        self.after: dict[Node, list[Node]] = defaultdict(list)
        self.dropped: set[Node] = set()
        self._find_versions(body)

    def apply(self, block: Block) -> None:
        for inner in (inner for node in block.nodes for inner in node.blocks):
            self.apply(inner)
        nodes, block.nodes = block.nodes, self.before[block]
        for node in nodes:
            block.nodes += [*self.ahead[node], *[node] * (node not in self.dropped), *self.after[node]]

    # Finding versions

    def _find_versions(self, block: Block) -> None:
        self.uses.update(block.yields)
        for node in block.nodes:
            self.uses.update(node.inputs)
            self.home.update(dict.fromkeys(node.outputs, block))
            if node.op is WHILE:
                for start, carry, output in zip(node.inputs[2:], node.blocks[0].args[1:], node.outputs, strict=True):
                    self.previous |= {carry: None, output: start} if start in self.previous else {}
            for inner in node.blocks:
                self._find_versions(inner)
            if node.op is IF:
                for k, output in enumerate(node.outputs):
                    firsts = (self._versions(arm, arm.yields[k])[0] for arm in reversed(node.blocks))
                    if first := next((value for value in firsts if value in self.previous), None):
                        self.previous[output] = first
            elif found := find_assignment(node, self.assignments):
                self.assignments[node.output] = found
                self.previous |= {node.output: found.base} if found.base in self.previous else {}

    def _versions(self, block: Block, last: Value) -> list[Value]:
        """Those that lead to `last` within a block, after the one that they start from."""
        found = [last]
        while self.home.get(found[-1]) is block and (previous := self.previous.get(found[-1])):
            found.append(previous)
        return found[::-1]

    # Storing them

    def store_versions(self, memory: Value, block: Block, first: Value | None, last: Value) -> None:
        """Make `memory`, which holds `first` at the start of a block, hold `last` at its end."""
        start, *versions = self._versions(block, last)
        if start is not first:
            return self._store_whole(memory, block, last)
        for version in versions:
            node = version.producer
            assert node is not None
            if node.op is IF:
                self._store_in_branch(memory, node, version)
            elif node.op is WHILE:
                self._store_in_loop(memory, node, version)
            else:
                self._store_assignment(memory, node, self.assignments[version])

    def _store_assignment(self, memory: Value, node: Node, assignment: Assignment) -> None:
        with self._staged_after(node) as staging:
            _assign(staging, Symbolic(memory), assignment)
        self.after[node].append(_loading(memory, node.output))
        self.dropped.add(node)
        for inner in assignment.inner:
            if self.uses[inner.output] > 1 or inner.op is where:
                break
            inner.checked = False  # The store makes its checks, so it is dead code.

    def _store_in_branch(self, memory: Value, branch: Node, version: Value) -> None:
        position = branch.outputs.index(version)
        for arm in branch.blocks:
            if assignment := self._assignment_to_alias(arm, arm.yields[position]):
                with self._staged_after(arm.nodes[-1]) as staging:
                    _assign(staging, Symbolic(memory), assignment)
            else:
                self.store_versions(memory, arm, self.previous[version], arm.yields[position])
        self.after[branch].append(_loading(memory, _swapped(branch.outputs, position)[0]))

    def _assignment_to_alias(self, arm: Block, last: Value) -> Assignment | None:
        """A write to an array that may be this one is made outside, and copied here by the arm in which it is."""
        if self.home.get(last) is not arm or last.producer is None or last.producer.op is not reshape:
            return None
        alias = last.producer.inputs[0]
        found = None if self.home.get(alias) is arm else self.assignments.get(alias)
        is_doubtful = found and found.write and found.write.op is where and found.base not in self.previous
        return None if is_doubtful else found

    def _store_in_loop(self, memory: Value, loop: Node, version: Value) -> None:
        (body,), position = loop.blocks, loop.outputs.index(version)
        if self._is_mostly_new(version):
            return self._store_changes(memory, loop, version)
        self.store_versions(memory, body, body.args[position + 1], body.yields[position + 1])
        self.before[body].append(_loading(memory, _swapped(body.args, position + 1)[0]))
        self.after[loop].append(_loading(memory, _swapped(loop.outputs, position)[0]))

    def _rewrites_most(self, block: Block, first: Value | None, last: Value) -> bool:
        """Whether a block may compute most of the array anew. A reset, such as `if full: a[:] = 0`, does not count."""
        start, *versions = self._versions(block, last)
        if start is not first:
            found = self._assignment_to_alias(block, last)
            return _replaces_most(found) if found else True
        return any(map(self._is_mostly_new, versions))

    def _is_mostly_new(self, version: Value) -> bool:
        node = version.producer
        if node is None or not node.blocks:
            return _replaces_most(self.assignments[version])
        k = node.outputs.index(version)
        if node.op is IF:
            return any(self._rewrites_most(arm, self.previous[version], arm.yields[k]) for arm in node.blocks)
        (body,) = node.blocks
        return self._rewrites_most(body, body.args[k + 1], body.yields[k + 1])

    def _store_changes(self, memory: Value, loop: Node, version: Value) -> None:
        """Run a loop on a copy. A stencil can then swap two buffers, where in place it would copy on each trip."""
        with staged_for(loop) as staging:
            old = snapshot(memory)
        self.ahead[loop] += staging.block.nodes
        loop.inputs[2 + loop.outputs.index(version)] = old.value
        with self._staged_after(loop):
            store_where(memory, version, _differs(Symbolic(version), old))

    def _store_whole(self, memory: Value, block: Block, last: Value) -> None:
        """As soon as nothing can fail any more, so that the store may fuse with what computes the value."""
        waits = (node for node in reversed(block.nodes) if last in node.outputs or any(map(_may_fail, node.walk())))
        anchor, staging = next(waits, None), Staging()
        staging.source = last.producer.source if last.producer else None
        staging.emit(store, [memory, last], {"key": (ALL,) * memory.type.ndim})
        (self.after[anchor] if anchor else self.before[block]).extend(staging.block.nodes)

    @contextlib.contextmanager
    def _staged_after(self, node: Node) -> Iterator[Staging]:
        with staged_for(node) as staging:
            yield staging
        self.after[node] += staging.block.nodes


def _swapped(values: list[Value], position: int) -> tuple[Value, Value]:
    """Put a new value in the place of an argument or a result. Gives the old one and the new."""
    old = values[position]
    values[position] = Value(old.type, old.producer, old.name)
    return old, values[position]


def _loading(memory: Value, version: Value) -> Node:
    version.producer = Node(load, [memory], outputs=[version])
    return version.producer


def _may_fail(node: Node) -> bool:
    return bool(node.op.effect or node.errors)


def _replaces_most(assignment: Assignment) -> bool:
    write = assignment.write
    if write is None or write.op is not update or assignment.views or key_operands(write):
        return False
    lengths = [dim if isinstance(dim, int) else _LONG_AXIS for dim in write.output.type.shape]
    entries = zip((entry for entry in write.attrs["key"] if entry is not None), lengths, strict=True)
    taken = [len(range(n)[slice(*entry)]) if type(entry) is tuple else 1 for entry, n in entries]
    return bool(write.inputs[1].type.shape) and 2 * math.prod(taken) > math.prod(lengths)


def _differs(new: Any, old: Any) -> Any:
    """A NaN that has stayed one does not, and a zero that has changed its sign does."""
    if new.dtype.kind == "c":
        real, imag = (_differs(*(part_of(x, imaginary=half) for x in (new, old))) for half in (False, True))
        return real | imag
    if new.dtype.kind != "f":
        return new != old
    return ((new != old) & ((new == new) | (old == old))) | (np.signbit(new) != np.signbit(old))


def _assign(staging: Staging, memory: Symbolic, assignment: Assignment) -> None:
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
    """For a part that no strides describe. `places` holds the flat position in `target` of each of its elements."""
    new, *operands = map(Symbolic, write.inputs[1:])
    attrs = {name: write.attrs[name] for name in ("add", "function") if name in write.attrs}
    if write.op is where:
        shape = places.shape or (1,)
        chosen = nonzero(broadcast(write.inputs[0], *shape))
        new, places = (gather(broadcast(x, *shape), *chosen) for x in (new, places))
    elif write.op is update:
        places = index(places, *operands, key=write.attrs["key"])
    elif write.op is not with_part:
        places = gather(places, *operands)
    store_at(target, new, *unravelled(places, target.shape), **attrs, **part)
    return []
