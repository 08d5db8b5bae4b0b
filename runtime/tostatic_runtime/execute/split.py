"""Splits a program into a forward one that also gives what must be saved, and the backward ones that read it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..autodiff import ALWAYS, Cotangent, Forward, active_values, pull_back
from ..ir import BOOL, Block, Descriptor, Kind, Program, Tracking, Value, weak
from ..passes import remove_dead_code


@dataclass(frozen=True)
class Backward:
    """A program from `(*saved, gradient, live, gradient, live, ...)` to a gradient and a live bit for each input."""

    program: Program
    seeds: tuple[int, ...]  # whose gradients it takes: positions among the outputs, or among the saved values
    types: tuple[Descriptor, ...]  # of those gradients


@dataclass(frozen=True)
class Split:
    forward: Program  # its outputs are the program's own, then the saved values that are not among them
    saved: tuple[int, ...]  # each saved value's position in (*inputs, *forward outputs)
    shared: tuple[tuple[int, int], ...]  # the items of `enumerate(saved)` that the caller holds too
    from_outputs: Backward
    from_saved: Backward  # under `create_graph`, the saved values are further outputs
    groups: tuple[int, ...]  # of the seeds of `from_outputs`, if there are several that share no computation


def split(program: Program, needs_gradient: Sequence[bool], written: Collection[int]) -> Split:
    """The inputs at `written` are overwritten after the call, so what is needed of them is saved as a copy."""
    body = program.clone().body
    against = [value for value, needed in zip(body.args, needs_gradient, strict=True) if needed]
    forward, active = Forward([body]), active_values(body.nodes, against)
    output_seeds = [k for k, value in enumerate(body.yields) if value in active]
    groups = _independent_groups(body, [body.yields[k] for k in output_seeds], active)
    first = _backward(forward, body, [body.yields[k] for k in output_seeds], against)

    saved, count = first.free_values(), -1
    while count != (count := len(saved)):  # to start from a saved value may need more of them
        active = active_values(body.nodes, against)
        saved_seeds = [k for k, value in enumerate(saved) if value in active]
        second = _backward(forward, body, [saved[k] for k in saved_seeds], against)
        saved = list(dict.fromkeys([*saved, *second.free_values()]))

    # A Tensor output is shared with the caller, and its version is watched. A plain array has none.
    places = {v: len(body.args) + k for k, v in enumerate(body.yields) if v in active and v.type.kind is not Kind.LIST}
    places |= {value: k for k, value in enumerate(body.args) if k not in written}
    shared = tuple((k, places[value]) for k, value in enumerate(saved) if value in places)
    for value in saved:
        if value not in places:
            places[value] = len(body.args) + len(body.yields)
            body.yields.append(value)

    def finished(block: Block, seeds: list[int]) -> Backward:
        renamed = {value: Value(value.type, name=value.name) for value in saved}
        arguments, block = list(renamed.values()), block.clone(renamed)
        types = tuple(gradient.type for gradient in block.args[::2])
        block.args[:0] = arguments
        return Backward(Program(f"{program.name}_backward", block), tuple(seeds), types)

    backwards = finished(first, output_seeds), finished(second, saved_seeds)
    return Split(Program(program.name, body), tuple(places[value] for value in saved), shared, *backwards, groups)


def _backward(forward: Forward, body: Block, seeded: Sequence[Value], against: Sequence[Value]) -> Block:
    block, seeds = Block(), []
    for value in seeded:
        kind = Kind.ARRAY if value.type.shape else Kind.SCALAR
        kinds = {"item_kind": kind} if value.type.kind is Kind.LIST else {"kind": kind}
        gradient = block.add_arg(value.type.but(tracking=Tracking.PLAIN, **kinds), "gradient")
        live = block.add_arg(weak(BOOL), "live")
        seeds.append((value, Cotangent(gradient, ALWAYS if len(seeded) == 1 else (live,))))
    found = pull_back(forward, body.nodes, seeds, against, [block])
    with found.builder.active():
        for value in against:
            cotangent = found.get(value)
            block.yields += [cotangent.value if cotangent else found.builder.const(0.0), found.bit(cotangent)]
    remove_dead_code(block)
    return block


def _independent_groups(body: Block, outputs: Sequence[Value], active: set[Value]) -> tuple[int, ...]:
    leaders: dict[Value, Value] = {}

    def leader(value: Value) -> Value:
        while (above := leaders.get(value, value)) is not value:
            leaders[value] = leaders.get(above, above)
            value = above
        return value

    for node in body.nodes:
        linked = [leader(value) for value in [*node.outputs, *node.reads()] if value in active and value.producer]
        leaders.update(dict.fromkeys(linked, linked[-1]) if linked else {})
    numbers: dict[Value, int] = {}
    groups = tuple(numbers.setdefault(leader(value), len(numbers)) for value in outputs)
    return groups if len(numbers) > 1 else ()
