"""Stages a host call as a barrier: it sees every earlier write, and its changes are seen later, or are an error.

    state.step = step               host(store)     the places that are pending, and `publish` for the arrays
    ts.host_call(callback)          host(callback)  between checks of what later code takes to be constant
    if state.stop: ...              host(reload)    gives `state.stop`; and `reread` for the arrays

A barrier has to know what the code reads after it, so the function is traced until a pass finds nothing new, and the
checks are generated when the last pass has ended. An *observer*, such as a log record, reloads no number.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.eager import Tensor
from tostatic_runtime.ir import Node, Program, Tracking, Value, rewrite_nodes
from tostatic_runtime.ops.primitives.barriers import publish, reread
from tostatic_runtime.ops.primitives.conversion import detach, overwrite
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature import Path
from tostatic_runtime.signature.guards import IS

from ..boundary.environment import environment_of
from ..boundary.flushing import StoredCopy, flush, has_history, holds_history, keep_identities
from ..boundary.host import HostFunction
from ..boundary.inputs import TracedInput
from ..boundary.places import ContainerPlace, Place, TailPlace, is_routed, routes
from ..boundary.tracer import covering_of
from ..boundary.watches import CallSite, Frame
from ..state.journal import Field
from ..state.trace import Trace
from ..state.values import BEFORE_TRACING, Poison, next_serial
from .barrier_checks import Barrier, BarrierChecks, BarrierPair, MadeObject
from .branches import as_condition, if_
from .handlers import TryStatement
from .reloads import PLAIN_FLOATS, RELOADED, Reloads, has_narrow_floats, stand_in

_UNKNOWN = Path("object", None, (), "the outer objects of host calls")  # the frame's path, until the trace has ended
_HUGE_BYTES = 2**28


class Changes(enum.Enum):
    """What a barrier reads again."""

    NOTHING = enum.auto()
    ELEMENTS = enum.auto()  # of outer arrays
    ANYTHING = enum.auto()  # numbers too


def barriers_of(trace: Trace) -> Barriers:
    trace.barriers = trace.barriers or Barriers(trace)
    return trace.barriers  # type: ignore[no-any-return]


class Barriers:
    """The barriers of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.env, self.frame = trace, environment_of(trace), Frame()
        self.log = self.env.accesses
        self._staged: dict[Any, Barrier] = {}  # by the function of its node, which a copy of the node has too
        self._copies: dict[Any, list[StoredCopy]] = {}  # by the function of the store's node
        self._known: tuple[int, int] | None = None  # what the first barrier of this pass knew

    def trace_to_fixed_point(self, run: Callable[[], Any]) -> Any:
        while True:
            self._known, self.log.has_barrier = None, False
            with self.trace.transaction(staged=False) as tentative:
                result = run()
                tentative.keep = self._known in (None, self._knowledge())
            self._refuse_twins([value for node in tentative.block.walk() for value in node.outputs])
            if tentative.keep:
                return result

    def _knowledge(self) -> tuple[int, int]:
        return self.log.findings, len(self.env.inputs.arrays())

    def _refuse_twins(self, values: Sequence[Value]) -> None:
        if self._known and has_narrow_floats(values):
            self.trace.require_specialised(PLAIN_FLOATS)

    # Staging

    def around(self, name: str, stage: Callable[[], Any]) -> Any:
        """`stage()`, between a barrier that stores and one that reloads."""
        idle, results = HostFunction(stand_in(name), (), ()), []
        first = self.stage(idle, Changes.ELEMENTS)
        first.pair = pair = BarrierPair(first, first, self.frame.scratch())

        def close(error: BaseException | None = None) -> None:
            last = self.stage(idle, Changes.ANYTHING)
            first.pair = last.pair = pair._replace(last=last)
            if error is not None:
                raise error

        if self.trace.staged_catchers:  # whose handlers need the reloads too
            TryStatement(lambda: results.append(stage()), close, has_cleanup=True, otherwise=close).run()
        else:
            results.append(stage())
            close()
        return results[0]

    def stage(self, function: HostFunction, may_change: Changes) -> Barrier:
        trace, frame, reloads = self.trace, self.env.inputs.opaque(_UNKNOWN), may_change is Changes.ANYTHING
        self._known, self.log.has_barrier = self._known or self._knowledge(), True
        self._refuse_twins(trace.open[0].args)
        loops = [each.start for each in trace.transactions if each.staged and each.block.args]
        site = CallSite(function.name, trace.where())
        barrier = Barrier(function, Reloads(trace, self.frame, site), [*loops, next_serial()])
        with self._only_interrupted():
            shared = self.store_pending(barrier, may_change is not Changes.NOTHING)
        with self.log.paused():
            barrier.reloads.choose() if reloads else None
            self._note_made(barrier)
        self._staged |= dict.fromkeys([run := stand_in(function.name), barrier.reloads.unfinished], barrier)
        barrier.error = self.frame.scratch() if (reloads or shared) and trace.staged_catchers else None
        with contextlib.nullcontext() if barrier.error is None else self._only_interrupted():
            barrier.results = trace.emit(host, [frame, *function.operands], {"fn": run, "returns": function.returns})
        with self.log.paused(), self._only_interrupted():
            for position, each in shared:
                self._reread(position, each)
            barrier.reloads.stage(frame)
        if barrier.error is not None:
            raise_kept = functools.update_wrapper(functools.partial(_raise_kept, barrier.error), run)
            trace.emit(host, [frame], {"fn": raise_kept, "returns": ()})
        return barrier

    def _only_interrupted(self) -> contextlib.AbstractContextManager[None]:
        """A context for nodes that raise nothing of the user's."""
        return covering_of(self.trace).raising((KeyboardInterrupt,))

    def store_pending(self, barrier: Barrier, shares: bool) -> list[tuple[int, TracedInput]]:
        """Stage the stores before a call. Returns the arrays that the host may change."""
        shared = []
        for position, each in self.env.inputs.arrays():
            is_shared = shares and self._can_share(each, barrier)
            self._publish(position, each, barrier, is_shared)
            shared += [(position, each)] * is_shared
        self._store_objects()
        return shared

    def _store_objects(self) -> None:
        log, trace = self.log, self.trace
        for place in log.pending():
            if isinstance(place, ContainerPlace | TailPlace) and holds_history(trace, tuple(place.tail)):
                log.store_again(place)
        keep_identities(trace)
        for place in log.pending():  # A tail comes after its holder, whose store may leave nothing of it.
            if place.is_pending is not True and not isinstance(place, TailPlace):
                self._flush_if_pending(place)
        self._flush([place for place in log.pending() if place.is_pending is True])
        for place in log.pending():
            self._flush_if_pending(place)
        for place in log.written():
            if not place.is_appended_to and holds_history(trace, place.value):
                log.store_again(place)

    def _flush_if_pending(self, place: Place) -> None:
        if_(as_condition(place.is_pending), lambda: self._flush([place]))
        self.log.set_pending(place, False)
        if place.is_appended_to:
            self.log.mark_stored(place)

    def _flush(self, places: Sequence[Place]) -> None:
        if places:
            copies = flush(self.trace, self.frame, self.env.inputs.opaque(_UNKNOWN), places)
            self._copies[self.trace.block.nodes[-1].attrs["fn"]] = copies
        for place in places:
            self.log.mark_stored(place)

    def _can_share(self, array: TracedInput, barrier: Barrier) -> bool:
        """Whether it is read again after the call."""
        if _is_huge_and_read_only(array.example):
            found = self.env.guards.follow("call", _is_huge_and_read_only, array.path)
            self.env.guards.require(IS, found, expected=True, says=f"{array.path.label} is huge and read-only")
            return False
        if (RELOADED, array.path.label) in self.trace.specialised:
            barrier.unshared.append(array)
            return False
        return True

    def _operands(self, position: int, array: TracedInput) -> tuple[list[Value], dict[str, int]]:
        assert array.buffer
        if isinstance(state := array.buffer.state, Poison):
            state.fail()
        trace, value, frame = self.trace, state.value, self.env.inputs.opaque(_UNKNOWN)
        if trace.may_need_gradient(value):
            (value,) = trace.emit(detach, [value], {"tracking": min(value.type.tracking, Tracking.TENSOR)})
        where = {"position": position, "frame": trace.open[0].args.index(frame)}
        return [value, frame], where | {"item": self.frame.position(array.path)}

    def _publish(self, position: int, array: TracedInput, barrier: Barrier, is_shared: bool) -> None:
        buffer, trace = array.buffer, self.trace
        assert buffer
        is_stale = buffer.written is not False
        if not (is_stale or is_shared):
            return
        operands, attrs = self._operands(position, array)
        trace.emit(publish, operands, attrs | {"is_stale": is_stale})
        buffer.is_published, buffer.was_written = True, buffer.was_written or is_stale
        if is_stale and isinstance(array.example, Tensor):
            barrier.written.append(array)
        if is_stale and not (buffer.tracked_write and has_history(trace, buffer.state.value)):  # type: ignore[union-attr]
            trace.journal.write(Field(buffer, "written", BEFORE_TRACING), False)

    def _reread(self, position: int, array: TracedInput) -> None:
        buffer, trace = array.buffer, self.trace
        assert buffer and isinstance(old := buffer.state, Symbolic)
        new = Symbolic(trace.emit(reread, *self._operands(position, array))[0])
        with trace.on_values():
            new = overwrite(old, new) if trace.may_need_gradient(old.value) else new
        buffer.refresh(trace, new, (RELOADED, array.path.label))

    def _note_made(self, barrier: Barrier) -> None:
        reloaded = [each.array.buffer for each in barrier.reloads.arrays]
        for place in (place for place in self.log.written() if not place.is_appended_to):
            for route, part in [((), place.value)] if isinstance(place, ContainerPlace) else routes(place.value):
                is_shallow = is_routed(part) and not isinstance(place, ContainerPlace)
                found = map(self.log.storage_of, [part] if is_shallow else self.log.parts_in(part))
                if storages := [each for each in found if each and each not in reloaded]:
                    barrier.made.append(MadeObject(place, route, storages, is_shallow, type(part) is list))

    # Finishing

    def finish(self, program: Program) -> None:
        """Generate the functions of the barriers in a program that has no dead code."""
        blocks = [block for body in program.bodies for block in body.walk_blocks()]
        used = {value for block in blocks for value in [*block.yields, *(x for n in block.nodes for x in n.inputs)]}
        calls = {node.attrs["fn"] for block in blocks for node in block.nodes if node.op is host}
        copies = [each for store, some in self._copies.items() if store in calls for each in some]
        checks = BarrierChecks(self.env, self.frame, copies)
        written = [each.value for each in self.env.inputs.written()]

        def finished(node: Node) -> list[Node] | None:
            if node.op is publish:
                node.attrs = node.attrs | {"is_written": self.env.inputs.all[node.attrs["position"]].value in written}
            if node.op is not host or (barrier := self._staged.get(node.attrs["fn"])) is None:
                return None
            if node.attrs["fn"] is barrier.reloads.unfinished:
                return barrier.reloads.finish(node, used, barrier.start)
            node.attrs = node.attrs | {"fn": checks.checked(barrier)}
            return None

        for body in program.bodies:
            rewrite_nodes(body, finished)
        self.env.inputs.resolve_opaque(_UNKNOWN, self.frame.path)


def _is_huge_and_read_only(array: Any) -> bool:
    """Such an array is taken to stay as it is: a join copies one that is shared, and no memory may hold it."""
    return isinstance(array, np.ndarray) and array.nbytes > _HUGE_BYTES and not array.flags.writeable


def _raise_kept(position: int, frame: list[Any]) -> tuple[()]:
    if frame[position] is None:
        return ()
    try:
        raise frame[position]
    finally:
        frame[position] = None
