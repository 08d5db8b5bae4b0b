"""Splits a program into a forward one that also gives what must be saved, and the backward ones that read it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..analysis.activity import active_values
from ..analysis.uses import reads_for_results
from ..ir import BOOL, Block, Builder, Descriptor, Kind, Node, Program, Tracking, Value, inline_calls, weak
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


def split(
    program: Program, needs_gradient: Sequence[bool], written: Collection[int], leaves: Sequence[int] = ()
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
    copies = {cut.inputs[0]: cut.output for cut in cuts}
    unwatched = {value for k, value in enumerate(body.args) if k in written or not value.type.tracking}
    reverse, active = ReverseMode([body], sources, unwatched.difference(against)), active_values(body.nodes, sources)
    outputs, is_cut = list(body.yields), set(cuts).__contains__
    seeds = [k for k, value in enumerate(outputs) if value in active]
    groups = _independent_groups(body, [outputs[k] for k in seeds], active.difference(sources))
    backward = functools.partial(_backward, reverse, sources)

    def to_cuts(values: Sequence[Value], positions: Sequence[int], more: Sequence[Value] = ()) -> BackwardProgram:
        nodes, starts = list(itertools.filterfalse(is_cut, body.nodes)), [copies.get(v, v) for v in values]
        positions = [*positions, *range(len(values), len(values) + len(more))]
        return backward(nodes, [*starts, *more], positions, [*against, *copies.values()], takes_masks=True)

    whole, masked = (backward(body.nodes, outputs, seeds, against, takes_masks=on) for on in (False, True))
    between = [to_cuts(outputs, seeds, list(copies))] if cuts else []
    saved = list(dict.fromkeys(value for each in (whole, masked, *between) for value in each.body.free_values()))
    count = -1
    while count != (count := len(saved)):  # to start from a saved value may need more of them
        active = active_values(body.nodes, sources)
        from_saved = to_cuts(saved, [k for k, value in enumerate(saved) if value in active])
        saved = list(dict.fromkeys([*saved, *from_saved.body.free_values()]))

    places, shared = _place(body, saved, active, copies, written)
    numbers = {value: k for k, value in enumerate(copies)}
    return Split(
        Program(program.name, body),
        places,
        shared,
        from_outputs=_taking(saved, whole),
        from_parts=_taking(saved, masked),
        from_saved=_taking(saved, from_saved),
        between_cuts=_taking(saved, *between) if between else None,
        cuts=tuple(numbers.get(outputs[k]) for k in seeds),
        dependents=functools.cache(functools.partial(dependents_past_cuts, program, needs_gradient)),
        groups=groups,
        has_own_history=bool(outputs_with_history(program.body, [])),
    )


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


def _taking(saved: Sequence[Value], backward: BackwardProgram) -> BackwardProgram:
    """A copy that takes the saved values as its first arguments, where this one reads them from the forward block."""
    renamed = {value: Value(value.type, name=value.name) for value in saved}
    arguments, block = list(renamed.values()), backward.body.clone(renamed)
    block.args[:0] = arguments
    return replace(backward, body=block)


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
    remove_dead_code(block)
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
