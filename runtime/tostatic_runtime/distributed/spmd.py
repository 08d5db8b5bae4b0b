"""Runs a custom op, or a gradient of one, on distributed arrays, in the layouts that its `spmd=` rule gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..custom import arguments
from ..custom.calls import CustomCall, custom
from ..ir import Descriptor, DType, describe
from .placements import MeshLayout, Placement, ProcessMesh, Shard, checked_layout, replicated
from .rules import described
from .shards import Shards, moved


@dataclass(frozen=True)
class Placed:
    """What a rule sees of an input."""

    shape: tuple[Any, ...]
    ndim: int
    dtype: DType
    process_mesh: ProcessMesh
    placements: list[Placement]


def run(call: CustomCall, operands: Sequence[Any], mesh: ProcessMesh) -> list[Shards]:
    """The operands in slots are `Shards` on `mesh`. After them come the sizes of a gradient's results."""
    inputs = [x for x in operands if isinstance(x, Shards)]
    results = described(custom, operands, vars(call))
    needed, layouts = _layouts(call, inputs, results, mesh)
    if replicated(mesh).coordinates is None:
        return [Shards(None, result, layout) for result, layout in zip(results, layouts, strict=True)]
    expected = [x.but(shape=layout.local_shape(x.shape)) for x, layout in zip(results, layouts, strict=True)]
    parts = call.run([moved(x, layout).local for x, layout in zip(inputs, needed, strict=True)], expected)
    return [
        Shards(part, _completed(result, describe(part)), layout)
        for part, result, layout in zip(parts, results, layouts, strict=True)
    ]


def _completed(result: Descriptor, part: Descriptor) -> Descriptor:
    """With the sizes that only the kernel knew."""
    return result.but(
        shape=tuple(n if isinstance(n, int) else m for n, m in zip(result.shape, part.shape, strict=True))
    )


def _layouts(
    call: CustomCall, inputs: Sequence[Shards], results: Sequence[Descriptor], mesh: ProcessMesh
) -> tuple[list[MeshLayout], list[MeshLayout]]:
    op = call.op
    if op.spmd is None:
        return [replicated(mesh)] * len(inputs), [replicated(mesh)] * len(results)
    seen = [Placed(x.shape, x.ndim, x.dtype, mesh, list(x.layout.placements)) for x in inputs]
    answer = op.spmd(*arguments.regroup(call.inputs, seen.__getitem__), **call.keywords)
    try:
        if not (isinstance(answer, tuple | list) and len(answer) == 2):
            raise ValueError(f"it must return (for the inputs, for the outputs), not {arguments.sketch(answer)}")
        return (
            _checked(op.inputs, call.inputs, answer[0], [x.type for x in inputs], mesh),
            _checked(op.outputs, call.outputs, answer[1], results, mesh),
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"the spmd= of `{op.name}` is at fault: {error}") from None


def _checked(
    names: Sequence[str], layout: arguments.Layout, given: Any, types: Sequence[Descriptor], mesh: ProcessMesh
) -> list[MeshLayout]:
    if not (isinstance(given, tuple | list) and len(given) == len(names)):
        raise ValueError(f"it must give a list with an entry for each of ({', '.join(names)}), not {given!r:.80}")
    found = [placements for slot, entry in zip(layout, given, strict=True) for placements in _spread(slot, entry)]
    layouts = [checked_layout(mesh, placements, x.ndim) for placements, x in zip(found, types, strict=True)]
    for (_, placements), x in zip(layouts, types, strict=True):
        if any(isinstance(p, Shard) and not isinstance(x.shape[p.axis], int) for p in placements):
            raise ValueError("an axis can be sharded only if infer= gives its size")
    return layouts


def _spread(slot: arguments.Layout, entry: Any) -> list[Any]:
    """The placements of each array in a slot. One entry may stand for all the members of a list."""
    if not isinstance(slot, tuple):
        return [] if slot is None else [entry.placements if isinstance(entry, Placed) else entry]
    is_for_each = isinstance(entry, list | tuple) and not any(isinstance(item, Placement) for item in entry)
    if is_for_each and len(entry) != len(slot):
        raise ValueError(f"it gives {len(entry)} entries for a list of {len(slot)}")
    entries = entry if is_for_each else [entry] * len(slot)
    return [placements for member, own in zip(slot, entries, strict=True) for placements in _spread(member, own)]
