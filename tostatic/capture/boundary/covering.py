"""Puts a landing pad before each node that may fail, unless the pad that covers it already has the present state.

A pad for the caller is filled at once. One for a `try` holds a snapshot until `control/handlers.py` has seen them all.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tostatic_runtime.errors import is_taken
from tostatic_runtime.ir import CALLER, OBJECT, ON_ERROR, SAFEPOINT, Block, Errors, Node, Value, tracing
from tostatic_runtime.ops.primitives.effects import host

from ..joining.snapshots import Snapshot
from ..state.exceptions import CaughtError
from ..state.journal import Location
from ..state.trace import Catcher, Trace, Transaction
from .exits import Exits

NO_INTERRUPTS = "no interrupts"  # a switch: the program is for a runtime in which Ctrl-C is no exception


@dataclass(frozen=True)
class Cover:
    """Where a pad leads, the errors that it may get, and the state then. `raised` is the exception of a `raise`."""

    catcher: Catcher | None
    errors: Errors
    snapshot: Snapshot
    raised: BaseException | None = None
    context: Value | None = None  # the error that is being handled


@dataclass
class FunctionFrame:
    """The body of an outlined function, which has none of its caller's pads or handlers."""

    start: int
    drops_writes: bool = False  # whether an error may leave it after a write to something older


class _Scanned(NamedTuple):
    length: int = 0
    last_pad: Node | None = None


class Covering:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.exits = trace, Exits(trace)
        self.covers: dict[Node, Cover] = {}
        self.handler_blocks: set[Block] = set()  # which start with no cover
        self._scanned: dict[Block, _Scanned] = {}
        self._frame: FunctionFrame | None = None
        self._raising: tuple[Errors, BaseException | None] | None = None

    @contextlib.contextmanager
    def raising(self, errors: Errors, raised: BaseException | None = None) -> Iterator[None]:
        """A context in which nodes fail only with these errors. A handler gets `raised` in the place of theirs."""
        self._raising = errors, raised
        try:
            yield
        finally:
            self._raising = None

    @contextlib.contextmanager
    def in_function(self, body: Transaction) -> Iterator[FunctionFrame]:
        trace, outer = self.trace, (self.trace.catchers, self._frame)
        self.handler_blocks.add(body.block)
        trace.catchers, self._frame = [], FunctionFrame(body.start)
        try:
            yield self._frame
        finally:
            trace.catchers, self._frame = outer

    def outer_writes(self) -> list[Location]:
        return self._without_clock(self.trace.journal.outer.values())

    def _without_clock(self, locations: Iterable[Location]) -> list[Location]:
        return [location for location in locations if location.key != self.trace.clock_field.key]

    def cover(self, node: Node) -> None:
        """Put a pad before `node`, the last of the open block, unless the present pad will do."""
        is_plain_safepoint = node.op is SAFEPOINT and not self._raising
        if is_plain_safepoint and NO_INTERRUPTS in self.trace.specialised:
            return
        errors, raised = self._raising or (node.errors, None)
        # A handler of a signal may raise anything, but a `try` is staged only for Ctrl-C.
        catcher = self._catcher_for((KeyboardInterrupt,) if is_plain_safepoint else errors, node)
        errors = (errors or (BaseException,)) if catcher else ()
        roots, present = self._roots(catcher), self.present_pad()
        old = self.covers.get(present) if present else None
        context = None if self._raising or node.op is SAFEPOINT else self._handled_error()
        if old is None and present is None and not (catcher or roots or context):
            return
        is_alike = old and (old.catcher, old.errors, old.context) == (catcher, errors, context)
        if old and is_alike and old.raised is raised is None and old.snapshot.is_current(roots):
            return
        block = Block([Value(OBJECT, name="error")])
        snapshot = Snapshot(self.trace, block, roots, catcher.start if catcher else 0, raised)
        self._insert_pad(node, Cover(catcher, errors, snapshot, raised, context))

    def _handled_error(self) -> Value | None:
        """The error of the running program whose handler is being traced, if a host node can reach it from here."""
        trace, error = self.trace, sys.exception()
        is_live = not (self._frame or trace.scratch_cache or trace.environment.inputs.is_for_saving)
        return error.real.value if is_live and isinstance(error, CaughtError) else None

    def cover_derivative(self, errors: Errors) -> None:
        """Put a pad with the present state here, for the nodes that a transform will add, which may raise these."""
        interrupts = () if NO_INTERRUPTS in self.trace.specialised else (KeyboardInterrupt,)
        with self.raising((*errors, *interrupts)) if errors else contextlib.nullcontext():
            self.trace.emit(SAFEPOINT, [], {})

    def leads_to(self, node: Node, catcher: Catcher) -> bool:
        return node in self.covers and self.covers[node].catcher is catcher

    def _catcher_for(self, errors: Errors, node: Node) -> Catcher | None:
        """The innermost `try`, if it or one around it has a use for these errors."""
        found = None
        for catcher in reversed(self.trace.catchers):
            if catcher.transaction is None:
                if not found and node.op is not SAFEPOINT:
                    catcher.refuse_any(_foreseen(errors, catcher), node.inputs)
            elif is_taken(errors, catcher.classes) is not False:
                found = catcher.transaction.staged = True  # the rest of its body may not run
            else:
                found = found or catcher.has_cleanup
        return self.trace.staged_catchers[-1] if found else None

    def _roots(self, catcher: Catcher | None) -> list[Location]:
        journal = self.trace.journal
        if catcher:
            return journal.written_since(catcher.start)
        if self._frame:
            self._frame.drops_writes |= bool(self._without_clock(journal.written_since(self._frame.start)))
        return [] if self._frame else self.outer_writes()

    def present_pad(self) -> Node | None:
        for block in reversed(self.trace.open):
            count, pad = self._scanned.get(block, _Scanned())
            later = block.nodes[count - 1 :] if 0 < count <= len(block.nodes) else block.nodes
            pad = next((node for node in reversed(later) if node.op is ON_ERROR), pad)
            self._scanned[block] = _Scanned(len(block.nodes), pad)
            if pad or block in self.handler_blocks:
                return pad
        return None

    def _insert_pad(self, node: Node, cover: Cover) -> None:
        trace, block, work = self.trace, cover.snapshot.block, self.trace.work
        if cover.catcher:
            attrs, block.yields = {"to": cover.catcher.label}, cover.snapshot.values  # so that no rewrite drops them
        elif self._frame:
            attrs = {"to": CALLER}
        else:
            with trace.uncovered(), tracing(trace):
                attrs = self.exits.fill(block)
        if cover.context:
            block.nodes.insert(0, Node(host, [block.args[0], cover.context], {"fn": _set_context, "returns": ()}))
        self.covers[pad := Node(ON_ERROR, [], attrs, [block], node.source)] = cover
        trace.block.nodes.insert(-1, pad)
        trace.work = work


def _set_context(error: BaseException, handled: BaseException) -> tuple[()]:
    """Chain `handled` as Python would have: after the errors that a host call has chained, before the caller's."""
    seen = {id(handled)}
    while (earlier := error.__context__) is not None and earlier is not handled.__context__ and id(error) not in seen:
        seen.add(id(error))
        error = earlier
    if id(error) not in seen:
        error.__context__ = handled
    return ()


def _foreseen(errors: Errors, catcher: Catcher) -> Errors:
    """The errors for which a handler of Python's own is refused.

    Every host node declares `BaseException`, even one that only formats text, so that counts only for a handler that
    takes everything. A user's host call is refused under any handler, by `staged_results`.
    """
    return tuple(error for error in errors if error is not BaseException or error in catcher.classes)
