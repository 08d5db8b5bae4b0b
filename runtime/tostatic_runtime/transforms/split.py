"""Splits a program into a forward one that also gives what must be saved, and the backward ones that read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..analysis.activity import active_values
from ..analysis.uses import reads_for_results
from ..ir import BOOL, Block, Builder, Descriptor, Kind, Node, Program, Tracking, Value, inline_calls, rename, weak
from ..ops.primitives.conversion import detach
from ..passes import remove_dead_code
from .cuts import dependents_past_cuts, insert_cuts
from .leaves import detach_other_outputs, inner_leaves, leaf_behind, outputs_with_history
from .reverse_mode import ReverseMode
from .vjp.reverse import Gradient


@dataclass(frozen=True, eq=False)
class BackwardProgram:
    """A program from `(*saved, gradient, live, gradient, live, ..., *masks)` to the same for the inputs."""

    body: Block
    seeds: tuple[int, ...]  # whose gradients it takes: positions among the outputs, or among the saved values
    types: tuple[Descriptor, ...]  # of those gradients
    takes_masks: bool  # one for each seed, or none
    partial: tuple[int, ...]  # the inputs that it has a mask for; the others are wholly used
    # The same, but it fills the stacks of checkpointed loops itself. Only so can it be differentiated after one of them
    # has dropped residuals, since no gradient goes back through snapshots that the forward program has taken.
    replaying: Callable[[], BackwardProgram] | None = None

    def program(self, name: str, asked: Collection[int] = ()) -> Program:
        """A program that gives only the masks of the inputs at `asked`, since the others would cost time."""
        body = self.body.clone({})
        count = len(body.yields) - len(self.partial)
        body.yields[count:] = [mask for k, mask in zip(self.partial, body.yields[count:], strict=True) if k in asked]
        remove_dead_code(body)
        return Program(f"{name}_backward", body)


@dataclass(frozen=True)
class Split:
    forward: Program  # its outputs are the program's own, then the saved values that are not among them
    saved: tuple[int, ...]  # each saved value's position in (*inputs, *forward outputs)
    shared: tuple[tuple[int, int], ...]  # the items of `enumerate(saved)` that the caller holds too
    from_outputs: BackwardProgram
    from_parts: BackwardProgram  # for outputs that are only partly used
    # These two stop at each cut, and give its gradient after those of the inputs.
    from_saved: BackwardProgram  # under `create_graph`, the saved values are further outputs
    between_cuts: BackwardProgram | None  # from the outputs, and then from each cut
    cuts: tuple[int | None, ...]  # for each seed of `from_outputs`: the number of its cut, if it has one
    dependents: Callable[[int], set[int]]  # of an output: `dependents_past_cuts`
    groups: tuple[int, ...]  # of the seeds of `from_outputs`, if there are several that share no computation
    has_own_history: bool  # whether an output needs a gradient for a leaf that the program makes
    # If loops are checkpointed, the last forward output says whether any has dropped residuals.
    for_replays: tuple[int, ...]  # the saved values that the caller holds too, and that are read only if so
    notes: list[str]  # on what is kept and what is recomputed


def split(
    program: Program,
    needs_gradient: Sequence[bool],
    written: Collection[int],
    leaves: Sequence[int] = (),
    budget: float | None = None,
) -> Split:
    """The inputs at `written` are overwritten after the call, so what is needed of them is saved as a copy.

    The outputs at `leaves` stand for leaves that the program makes. Their gradients come after those of the inputs.
    """
    program = inline_calls(program)  # so that cuts see into the callees too
    body = program.clone().body
    against = [value for value, needed in zip(body.args, needs_gradient, strict=True) if needed]
    detach_other_outputs(body, against)
    against += [leaf_behind(body.yields[k]) for k in leaves]
    against = against or [Value(weak(BOOL))]  # which nothing reaches: the tape runs only a node that has an input
    sources = [*against, *inner_leaves(body)]
    cuts = insert_cuts(body, active_values(body.nodes, sources))
    unwatched = {value for k, value in enumerate(body.args) if k in written or not value.type.tracking}
    reverse = ReverseMode([body], sources, unwatched.difference(against), budget)
    active, outputs = active_values(body.nodes, sources), list(body.yields)
    seeds = [k for k, value in enumerate(outputs) if value in active]
    groups = _independent_groups(body, [outputs[k] for k in seeds], active.difference(sources))
    made = _BackwardPrograms(reverse, body, sources, against, cuts)
    whole, masked = (made.add(body.nodes, outputs, seeds, against, takes_masks=on) for on in (False, True))
    between = made.to_cuts(outputs, seeds, list(made.copies)) if cuts else None
    from_saved, notes = made.from_saved(), made.finish()
    places, shared = _place(body, made.saved, active_values(body.nodes, sources), made.copies, written)
    body.yields += [reverse.checkpoints.dropped_flag(body)] if reverse.checkpoints.loops else []
    numbers = {value: k for k, value in enumerate(made.copies)}
    return Split(
        Program(program.name, body),
        places,
        tuple(pair for pair in shared if made.saved[pair[0]] in made.always_read),
        from_outputs=made.closed(whole),
        from_parts=made.closed(masked),
        from_saved=made.closed(from_saved),
        between_cuts=between and made.closed(between),
        cuts=tuple(numbers.get(outputs[k]) for k in seeds),
        dependents=functools.cache(functools.partial(dependents_past_cuts, program, needs_gradient)),
        groups=groups,
        has_own_history=bool(outputs_with_history(program.body, [])),
        for_replays=tuple(k for k, _ in shared if made.saved[k] not in made.always_read),
        notes=notes,
    )


class _BackwardPrograms:
    """Builds the backward programs of one split. Until they are `closed`, their bodies read forward values."""

    def __init__(
        self, reverse: ReverseMode, body: Block, sources: list[Value], against: list[Value], cuts: Sequence[Node]
    ) -> None:
        self.reverse, self.body, self.sources, self.against, self.cuts = reverse, body, sources, against, set(cuts)
        self.copies = {cut.inputs[0]: cut.output for cut in cuts}
        self.always_read: dict[Value, None] = {}  # the saved values that are read whether or not a loop is replayed
        self.saved: list[Value] = []
        self._programs: list[BackwardProgram] = []

    def add(
        self,
        nodes: Sequence[Node],
        values: Sequence[Value],
        seeds: Sequence[int],
        ends: Sequence[Value],
        *,
        takes_masks: bool,
    ) -> BackwardProgram:
        found = _backward(self.reverse, self.sources, nodes, values, seeds, ends, takes_masks=takes_masks)
        self._programs.append(found)
        live = found.body.clone({}) if self.reverse.checkpoints.loops else found.body  # `finish` edits dead code too
        remove_dead_code(live)
        self.always_read |= dict.fromkeys(live.free_values())
        return found

    def to_cuts(self, values: Sequence[Value], seeds: Sequence[int], more: Sequence[Value] = ()) -> BackwardProgram:
        nodes, starts = [node for node in self.body.nodes if node not in self.cuts], rename(values, self.copies)
        seeds = [*seeds, *range(len(values), len(values) + len(more))]
        return self.add(nodes, [*starts, *more], seeds, [*self.against, *self.copies.values()], takes_masks=True)

    def from_saved(self) -> BackwardProgram:
        """To start from a saved value may need more of them."""
        found = None
        while self._save([*self.always_read, *self.reverse.checkpoints.replay_inputs()]) or found is None:
            active = active_values(self.body.nodes, self.sources)
            found = self.to_cuts(self.saved, [k for k, value in enumerate(self.saved) if value in active])
        return found

    def finish(self) -> list[str]:
        notes = self.reverse.finish()
        for program in self._programs if self.reverse.checkpoints.loops else ():
            remove_dead_code(program.body)
            self._save(program.body.free_values())
        return notes

    def _save(self, values: Sequence[Value]) -> bool:
        count, self.saved = len(self.saved), list(dict.fromkeys([*self.saved, *values]))
        return len(self.saved) > count

    def closed(self, backward: BackwardProgram) -> BackwardProgram:
        """A copy that takes the saved values as its first arguments."""
        checkpoints, body = self.reverse.checkpoints, _taking(self.saved, backward.body)

        @functools.cache
        def replaying() -> BackwardProgram:
            return replace(backward, body=_taking(self.saved, checkpoints.with_replay(backward.body)))

        return replace(backward, body=body, replaying=replaying if checkpoints.loops else None)


def _place(
    body: Block, saved: Sequence[Value], active: set[Value], copies: Mapping[Value, Value], written: Collection[int]
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """Make `body` yield the saved values that it does not yet. Gives a split's `saved` and `shared`."""
    # A Tensor output is shared with the caller, and its version is watched. A plain array has none.
    places = {v: len(body.args) + k for k, v in enumerate(body.yields) if v in active and v.type.kind is not Kind.LIST}
    places |= {copy: places[value] for value, copy in copies.items()}
    places |= {value: k for k, value in enumerate(body.args) if k not in written}
    shared = tuple((k, places[value]) for k, value in enumerate(saved) if value in places)
    shared += tuple(_detached_outputs(body, saved))
    for value in saved:
        if value not in places:
            places[value] = len(body.args) + len(body.yields)
            body.yields.append(value)
    return tuple(places[value] for value in saved), shared


def _detached_outputs(body: Block, saved: Sequence[Value]) -> Iterator[tuple[int, int]]:
    """More of `shared`: eagerly a `.detach()`, and so a leaf that leaves, is in the memory of the value behind it."""
    for position, output in enumerate(body.yields, len(body.args)):
        node = output.producer
        if node and node.op is detach and output.type.tracking and node.inputs[0] in saved:
            yield saved.index(node.inputs[0]), position


def _taking(saved: Sequence[Value], body: Block) -> Block:
    renamed = {value: Value(value.type, name=value.name) for value in saved}
    arguments, block = list(renamed.values()), body.clone(renamed)
    block.args[:0] = arguments
    return block


def _backward(
    reverse: ReverseMode,
    sources: Sequence[Value],
    nodes: Sequence[Node],
    values: Sequence[Value],
    seeds: Sequence[int],
    against: Sequence[Value],
    *,
    takes_masks: bool,
) -> BackwardProgram:
    """The backward program from the `values` at `seeds`. Its body still reads forward values.

    It goes back to all `sources`, for the hooks and errors on the way, and gives the gradients of `against`.
    """
    block, types = Block(), tuple(_gradient_type(values[k].type) for k in seeds)
    pairs = [(block.add_arg(type, "gradient"), block.add_arg(weak(BOOL), "live")) for type in types]
    masks = [block.add_arg(type.but(dtype=BOOL), "used") if takes_masks else None for type in types]
    given = [
        (values[k], Gradient(gradient, None if len(seeds) == 1 else live, mask))
        for k, (gradient, live), mask in zip(seeds, pairs, masks, strict=True)
    ]
    ends = list(dict.fromkeys([*against, *sources]))
    found, const = reverse.pull_back(nodes, given, ends, block, gives_masks=True)[: len(against)], Builder(block).const
    for g in found:
        block.yields += [g.value, g.live or const(True)] if g else [const(0.0), const(False)]
    partial = {k: g.used for k, g in enumerate(found) if g and g.used}
    block.yields += partial.values()
    return BackwardProgram(block, tuple(seeds), types, takes_masks, tuple(partial))


def _gradient_type(primal: Descriptor) -> Descriptor:
    kind = Kind.ARRAY if primal.shape else Kind.SCALAR
    kinds = {"item_kind": kind} if primal.kind is Kind.LIST else {"kind": kind}
    return primal.but(tracking=Tracking.PLAIN, **kinds)


def _independent_groups(body: Block, outputs: Sequence[Value], active: set[Value]) -> tuple[int, ...]:
    leaders: dict[Value, Value] = {}

    def leader(value: Value) -> Value:
        while (above := leaders.get(value, value)) is not value:
            leaders[value] = leaders.get(above, above)
            value = above
        return value

    for node in body.nodes:
        linked = [leader(v) for v in [*node.outputs, *reads_for_results(node)] if v in active and v.producer]
        leaders.update(dict.fromkeys(linked, linked[-1]) if linked else {})
    numbers: dict[Value, int] = {}
    groups = tuple(numbers.setdefault(leader(value), len(numbers)) for value in outputs)
    return groups if len(numbers) > 1 else ()
