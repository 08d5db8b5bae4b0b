"""Stages a host call as a barrier: it sees every earlier write, and its changes are seen later, or are an error.

    state.step = step               host(store)     the places that are pending, and `publish` for the arrays
    ts.host_call(callback)          host(callback)  between checks of what later code takes to be constant
    if state.stop: ...              host(reload)    gives `state.stop`; and `reread` for the arrays

A barrier has to know what the code reads after it, so the function is traced until a pass finds nothing new, and the
checks are generated when the last pass has ended. An *observer*, such as a log record, reloads nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tostatic_runtime.eager import Tensor, grad_enabled
from tostatic_runtime.eager.races import forget_own_writes
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.eager.writes import note_write
from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir import Descriptor, Kind, Node, Program, Tracking, Value, rewrite_nodes
from tostatic_runtime.ops.primitives.barriers import publish, reread
from tostatic_runtime.ops.primitives.conversion import detach, overwrite
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.ops.primitives.stores import overlaps_itself
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature import Path
from tostatic_runtime.signature.guards import WRITABLE
from tostatic_runtime.signature.rendering import Renderer

from ..boundary.accesses import BARRIERS, ContainerPlace, Place, Route, TailPlace, follow, is_routed, routes
from ..boundary.environment import environment_of
from ..boundary.flushing import flush, has_history, holds_history, keep_identities
from ..boundary.host import Flatten, HostFunction, host_function, staged_results
from ..boundary.inputs import TracedInput
from ..boundary.tracer import covering_of
from ..boundary.watches import CallSite, Frame, Watches
from ..state.arrays import TracedBuffer
from ..state.journal import CONTAINERS, Field
from ..state.storage import ObjectStorage, Storage
from ..state.trace import Trace, current
from ..state.values import BEFORE_TRACING, Poison, next_serial
from .branches import as_condition, if_
from .reloads import PLAIN_FLOATS, RELOADED, Reloads, has_narrow_floats, stand_in

_UNKNOWN = Path("object", None, (), "the outer objects of host calls")  # the frame's path, until the trace has ended


def call_staged(fn: Any, args: Sequence[Any], returns: Sequence[Descriptor], flatten: Flatten) -> tuple[Any, ...]:
    """`ts.host_call` in a converted function."""
    name, is_recorded = getattr(fn, "__name__", "host"), grad_enabled()

    def without_history(result: Any) -> Sequence[Any]:
        results = flatten(result)
        if is_recorded and any(map(needs_gradient, results)):  # from a Tensor that is no input of the program
            raise GradientError(
                f"`{name}` runs on the host and returns a value that needs a gradient, which would be lost.",
                "call it directly, or apply `ts.stop_gradient` to what it returns.",
            )
        return results

    return staged_results(stage_barrier(host_function(fn, args, {}, returns, without_history, is_barrier=True)))


def call_observer(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor] = (),
    flatten: Flatten = lambda result: (),
) -> list[Value]:
    """Stage a call of a library's function. It is a barrier if its arguments may lead it to the user's objects."""
    function = host_function(fn, args, kwargs, returns, flatten, is_barrier=True)
    return stage_barrier(function, reloads=False) if function.meets_objects else function.emit()


def store_for_host() -> None:
    """Make the stores so far, for host calls that cannot be barriers themselves."""
    if environment_of(current()).written():
        stage_barrier(host_function(tuple, (), {}, (), tuple), reloads=False)


def stage_barrier(function: HostFunction, *, reloads: bool = True) -> list[Value]:
    trace = current()
    if environment_of(trace).inputs.is_for_saving or trace.scratch_cache:  # such a program never runs it
        return function.emit()
    trace.require_specialised(BARRIERS)
    return barriers_of(trace).stage(function, reloads)


def barriers_of(trace: Trace) -> Barriers:
    trace.barriers = trace.barriers or Barriers(trace)
    return trace.barriers  # type: ignore[no-any-return]


class _Made(NamedTuple):
    """Something mutable that the function has made, and that a place holds at a route."""

    place: Place
    route: Route
    storages: list[Storage]
    is_shallow: bool  # its items have routes of their own
    is_list: bool


@dataclass
class _Barrier:
    function: HostFunction
    reloads: Reloads
    start: int  # what is read after this serial may be read after the call
    error: int | None = None  # in a `try`, where the frame keeps the call's error until the reloads have been made
    written: list[TracedInput] = field(default_factory=list)  # the Tensors stored to since the last barrier
    unshared: list[TracedInput] = field(default_factory=list)  # the arrays that could not be read again
    made: list[_Made] = field(default_factory=list)


class Barriers:
    """The barriers of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.env, self.frame = trace, environment_of(trace), Frame()
        self.log = self.env.accesses
        self._staged: dict[Any, _Barrier] = {}  # by the function of its node, which a copy of the node has too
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
        return self.log.findings, len(self._arrays())

    def _refuse_twins(self, values: Sequence[Value]) -> None:
        if self._known and has_narrow_floats(values):
            self.trace.require_specialised(PLAIN_FLOATS)

    def _arrays(self) -> list[tuple[int, TracedInput]]:
        inputs = enumerate(self.env.inputs.all)
        return [(k, each) for k, each in inputs if each.buffer and each.value.type.kind is Kind.ARRAY]

    # Staging

    def stage(self, function: HostFunction, reloads: bool) -> list[Value]:
        trace, frame = self.trace, self.env.inputs.opaque(_UNKNOWN)
        self._known, self.log.has_barrier = self._known or self._knowledge(), True
        self._refuse_twins(trace.open[0].args)
        loops = (each.start for each in trace.transactions if each.staged and each.block.args)
        site = CallSite(function.name, trace.where())
        barrier = _Barrier(function, Reloads(trace, self.frame, site), min(loops, default=next_serial()))
        with self._only_interrupted():
            shared = self.store_pending(barrier, reloads)
        with self.log.paused():
            barrier.reloads.choose() if reloads else None
            self._note_made(barrier)
        self._staged |= dict.fromkeys([run := stand_in(function.name), barrier.reloads.unfinished], barrier)
        barrier.error = self.frame.scratch() if reloads and trace.staged_catchers else None
        with contextlib.nullcontext() if barrier.error is None else self._only_interrupted():
            results = trace.emit(host, [frame, *function.operands], {"fn": run, "returns": function.returns})
        with self.log.paused(), self._only_interrupted():
            for position, each in shared:
                self._reread(position, each)
            barrier.reloads.stage(frame)
        if barrier.error is not None:
            raise_kept = functools.update_wrapper(functools.partial(_raise_kept, barrier.error), run)
            trace.emit(host, [frame], {"fn": raise_kept, "returns": ()})
        return results

    def _only_interrupted(self) -> contextlib.AbstractContextManager[None]:
        """A context for nodes that raise nothing of the user's."""
        return covering_of(self.trace).raising((KeyboardInterrupt,))

    def store_pending(self, barrier: _Barrier, reloads: bool) -> list[tuple[int, TracedInput]]:
        """Stage the stores before a call. Returns the arrays that the host may change."""
        shared = []
        for position, each in self._arrays():
            is_shared = reloads and self._can_share(each, barrier)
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
        flush(self.trace, self.frame, self.env.inputs.opaque(_UNKNOWN), places)
        for place in places:
            self.log.mark_stored(place)

    def _can_share(self, array: TracedInput, barrier: _Barrier) -> bool:
        """Whether it is read again. A read-only array is taken to stay as it is."""
        if (RELOADED, array.path.label) in self.trace.specialised:
            barrier.unshared.append(array)
            return False
        if isinstance(array.example, Tensor):
            return bool(array.example._device) or array.example._data.flags.writeable
        is_writable = array.example.flags.writeable
        says = f"{array.path.label} is {'writable' if is_writable else 'read-only'}"
        self.env.guards.require(WRITABLE, array.path, expected=is_writable, says=says)
        return bool(is_writable) and not overlaps_itself(array.example)

    def _operands(self, position: int, array: TracedInput) -> tuple[list[Value], dict[str, int]]:
        assert array.buffer
        if isinstance(state := array.buffer.state, Poison):
            state.fail()
        trace, value, frame = self.trace, state.value, self.env.inputs.opaque(_UNKNOWN)
        if trace.may_need_gradient(value):
            (value,) = trace.emit(detach, [value], {"tracking": min(value.type.tracking, Tracking.TENSOR)})
        where = {"position": position, "frame": trace.open[0].args.index(frame)}
        return [value, frame], where | {"item": self.frame.position(array.path)}

    def _publish(self, position: int, array: TracedInput, barrier: _Barrier, is_shared: bool) -> None:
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

    def _note_made(self, barrier: _Barrier) -> None:
        reloaded = [each.array.buffer for each in barrier.reloads.arrays]
        for place in (place for place in self.log.written() if not place.is_appended_to):
            for route, part in [((), place.value)] if isinstance(place, ContainerPlace) else routes(place.value):
                is_shallow = is_routed(part) and not isinstance(place, ContainerPlace)
                found = map(self.log.storage_of, [part] if is_shallow else self.log.parts_in(part))
                if storages := [each for each in found if each and each not in reloaded]:
                    barrier.made.append(_Made(place, route, storages, is_shallow, type(part) is list))

    # Finishing

    def finish(self, program: Program) -> None:
        """Generate the functions of the barriers in a program that has no dead code."""
        blocks = [block for body in program.bodies for block in body.walk_blocks()]
        used = {value for block in blocks for value in [*block.yields, *(x for n in block.nodes for x in n.inputs)]}

        def finished(node: Node) -> list[Node] | None:
            if node.op is not host or (barrier := self._staged.get(node.attrs["fn"])) is None:
                return None
            if node.attrs["fn"] is barrier.reloads.unfinished:
                return barrier.reloads.finish(node, used, barrier.start)
            node.attrs = node.attrs | {"fn": self._checked(barrier)}
            return None

        for body in program.bodies:
            rewrite_nodes(body, finished)
        self.env.inputs.resolve_opaque(_UNKNOWN, self.frame.path)

    def _checked(self, barrier: _Barrier) -> Callable[..., Any]:
        watches = Watches(Renderer(), barrier.reloads.site)
        self._watch_places(watches, barrier)
        self._watch_namespaces(watches, barrier.start)
        self._watch_made(watches, barrier)
        self._watch_arrays(watches, barrier)
        run = watches.around(barrier.function.run, barrier.error, barrier.function.returns)
        run.__name__ = barrier.function.name
        return run

    def _watch_places(self, watches: Watches, barrier: _Barrier) -> None:
        log, code, reloaded = self.log, watches.code, {each.place for each in barrier.reloads.numbers}
        for place in [*log.slots.values(), *log.items()]:
            if place.last_read > barrier.start and place not in reloaded:
                watches.binding(place.label, self.frame.found_again(code, place.path))
        for whole in log.containers.values():
            if whole.last_read > barrier.start:
                free = {key for key, item in whole.items.items() if item in reloaded}
                watches.contents(whole.label, self.frame.name(whole.shadow.path), free)

    def _watch_namespaces(self, watches: Watches, start: int) -> None:
        for cls, names in self.log.absences.items():
            if later := {name for name, last_read in names.items() if last_read > start}:
                watches.absence(cls, later)
        for item, last_read in self.log.peeked.items():
            if last_read > start:
                watches.binding(item.label, self.frame.found_again(watches.code, item))
        for keys, last_read in self.log.listings.items():
            if last_read > start:
                watches.value(self.frame.found_again(watches.code, keys), f"has added an attribute to `{keys.label}`")

    def _watch_made(self, watches: Watches, barrier: _Barrier) -> None:
        """Watch what the function has made and stored. The host has copies, so a change to one would be missed."""
        for place, route, storages, is_shallow, is_list in barrier.made:
            objects = [each for each in storages if isinstance(each, ObjectStorage)]
            is_read = max([place.last_repeated, *(each.last_read for each in objects)]) > barrier.start
            held = self.frame.last_stored(place.path)
            found = watches.code.call(follow, watches.code.constant(route), held) if route else held
            label = place.label + "".join(f"[{key!r}]" for key in route)
            # Only a container's reads are logged.
            is_logged = is_list or all(isinstance(getattr(each, "held", None), CONTAINERS) for each in storages)
            if is_read and is_shallow:
                watches.contents(label, found, ())
            elif is_read or not is_logged:
                watches.deep(label, found, {type(each.held) for each in objects})

    def _watch_arrays(self, watches: Watches, barrier: _Barrier) -> None:
        code, name = watches.code, self.frame.name
        watches.before += [code.call(note_write, name(each.path)) for each in barrier.written]
        for each in barrier.unshared:
            watches.deep(each.path.label, name(each.path), ())
        for _, each in self._arrays():
            if isinstance(each.example, Tensor) and each.buffer and each.buffer.is_published:
                self._watch_tensor(watches, each, each.buffer, barrier.start)

    def _watch_tensor(self, watches: Watches, tensor: TracedInput, buffer: TracedBuffer, start: int) -> None:
        name, label = self.frame.name(tensor.path), tensor.path.label
        # While the frame holds its storage, no write gives it other memory.
        storage = self.frame.name(self.env.guards.attribute(tensor.path, "_buffer"))
        if buffer.last_read > start or buffer.is_ever_written:
            watches.identity(f"{name}._data", f"has changed the dtype or the device of `{label}`")
            watches.value(f"{name}._edge is None", f"has changed whether a gradient goes through `{label}`")
        if buffer.tracked_write or tensor.example._device:
            watches.after.append(watches.code.call(forget_own_writes, storage))


def _raise_kept(position: int, frame: list[Any]) -> tuple[()]:
    if frame[position] is None:
        return ()
    try:
        raise frame[position]
    finally:
        frame[position] = None
