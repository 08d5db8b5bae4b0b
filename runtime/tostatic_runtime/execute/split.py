"""Splits a program into a forward one that also gives what must be saved, and the backward ones that read it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..autodiff import ALWAYS, Cotangent, Forward, active_values, pull_back
from ..ir import BOOL, Block, Descriptor, Kind, Program, Tracking, Value, weak
from ..passes import remove_dead_code


@dataclass(frozen=True, eq=False)
class Backward:
    """A program from `(*saved, gradient, live, gradient, live, ..., *masks)` to the same for the inputs."""

    body: Block
    seeds: tuple[int, ...]  # whose gradients it takes: positions among the outputs, or among the saved values
    types: tuple[Descriptor, ...]  # of those gradients
    takes_masks: bool  # one for each seed, or none
    partial: tuple[int, ...]  # the inputs that it has a mask for; the others are wholly used

    def program(self, name: str, asked: Collection[int] = ()) -> Program:
        """With only the masks of the inputs at `asked`, since the others would cost time."""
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
    from_outputs: Backward
    from_parts: Backward  # for outputs that are only partly used
    from_saved: Backward  # under `create_graph`, the saved values are further outputs
    groups: tuple[int, ...]  # of the seeds of `from_outputs`, if there are several that share no computation


def split(program: Program, needs_gradient: Sequence[bool], written: Collection[int]) -> Split:
    """The inputs at `written` are overwritten after the call, so what is needed of them is saved as a copy."""
    body = program.clone().body
    against = [value for value, needed in zip(body.args, needs_gradient, strict=True) if needed]
    forward, active = Forward([body]), active_values(body.nodes, against)
    output_seeds = [k for k, value in enumerate(body.yields) if value in active]
    groups = _independent_groups(body, [body.yields[k] for k in output_seeds], active)
    first = _backward(forward, body, body.yields, output_seeds, against, takes_masks=False)
    masked = _backward(forward, body, body.yields, output_seeds, against, takes_masks=True)

    saved, count = list(dict.fromkeys([*first.body.free_values(), *masked.body.free_values()])), -1
    while count != (count := len(saved)):  # to start from a saved value may need more of them
        active = active_values(body.nodes, against)
        saved_seeds = [k for k, value in enumerate(saved) if value in active]
        second = _backward(forward, body, saved, saved_seeds, against, takes_masks=True)
        saved = list(dict.fromkeys([*saved, *second.body.free_values()]))

    # A Tensor output is shared with the caller, and its version is watched. A plain array has none.
    places = {v: len(body.args) + k for k, v in enumerate(body.yields) if v in active and v.type.kind is not Kind.LIST}
    places |= {value: k for k, value in enumerate(body.args) if k not in written}
    shared = tuple((k, places[value]) for k, value in enumerate(saved) if value in places)
    for value in saved:
        if value not in places:
            places[value] = len(body.args) + len(body.yields)
            body.yields.append(value)

    def finished(backward: Backward) -> Backward:
        renamed = {value: Value(value.type, name=value.name) for value in saved}
        arguments, block = list(renamed.values()), backward.body.clone(renamed)
        block.args[:0] = arguments
        return replace(backward, body=block)

    backwards = finished(first), finished(masked), finished(second)
    return Split(Program(program.name, body), tuple(places[value] for value in saved), shared, *backwards, groups)


def _backward(
    forward: Forward,
    body: Block,
    values: Sequence[Value],
    seeds: Sequence[int],
    against: Sequence[Value],
    *,
    takes_masks: bool,
) -> Backward:
    """From the `values` at `seeds`. Its body still reads forward values."""
    block, types = Block(), tuple(_gradient_type(values[k].type) for k in seeds)
    pairs = [(block.add_arg(type, "gradient"), block.add_arg(weak(BOOL), "live")) for type in types]
    masks = [block.add_arg(type.but(dtype=BOOL), "used") if takes_masks else None for type in types]
    given = [
        (values[k], Cotangent(gradient, ALWAYS if len(seeds) == 1 else (live,), mask))
        for k, (gradient, live), mask in zip(seeds, pairs, masks, strict=True)
    ]
    found = pull_back(forward, body.nodes, given, against, [block])
    cotangents = list(map(found.get, against))
    with found.builder.active():
        for cotangent in cotangents:
            block.yields += [cotangent.value if cotangent else found.builder.const(0.0), found.bit(cotangent)]
    partial = {k: cotangent.used for k, cotangent in enumerate(cotangents) if cotangent and cotangent.used}
    block.yields += partial.values()
    remove_dead_code(block)
    return Backward(block, tuple(seeds), types, takes_masks, tuple(partial))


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
        linked = [leader(value) for value in [*node.outputs, *node.reads()] if value in active and value.producer]
        leaders.update(dict.fromkeys(linked, linked[-1]) if linked else {})
    numbers: dict[Value, int] = {}
    groups = tuple(numbers.setdefault(leader(value), len(numbers)) for value in outputs)
    return groups if len(numbers) > 1 else ()
