"""The plain loop over rows, which is what batched code means, and the sizes that its results are known to have.

A *row function* is a block that takes a row's index, and yields that row's results.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...ir import Block, Descriptor, Dim, Kind, Value, sizes
from ...ops.primitives.lists import list_attrs, list_new, list_put, list_stack
from ...ops.primitives.shapes import size
from ...ops.staging.symbolic import Staging, Symbolic


def stacked_type(row: Descriptor, count: Dim) -> Descriptor:
    """The descriptor of `count` such values on a new first axis. In a tensor array, each item gets the axis."""
    kind = {"item_kind" if row.kind is Kind.LIST else "kind": Kind.ARRAY}
    return row.but(shape=(count, *row.shape), **kind)


def declare_shape(value: Value, shape: Sequence[Dim]) -> Value:
    """Give a new value the sizes that it is known to have, where its descriptor rule could not prove them."""
    value.type = replace(value.type, shape=tuple(shape))
    return value


def collect(staging: Staging, body: Block, count: Value) -> list[Value]:
    """Add the loop of a row function, which it takes over. Gives a tensor array for each result."""
    (index,), items, always = body.args, body.yields, staging.const(True)
    starts = [staging.emit(list_new, [], list_attrs(item.type))[0] for item in items]
    with staging.inside(body):
        args = [body.add_arg(item.type.but(kind=Kind.LIST, item_kind=item.type.kind)) for item in items]
        for arg, steady in zip(args, steady_sizes(body, items), strict=True):
            declare_shape(arg, arg.type.keeping_sizes(steady.__contains__).shape)
        body.yields = [
            always,
            *(staging.emit(list_put, [x, index, y], {})[0] for x, y in zip(args, items, strict=True)),
        ]
    return staging.make_while(count, always, starts, body)


def stack_rows(staging: Staging, body: Block, count: Value) -> list[Value]:
    """`np.stack([body(i) for i in range(count)])` for each result, where `count` is at least 1."""
    stacks, checked = [], staging.checked
    for items in collect(staging, body, count):
        staging.checked = sizes.RAGGED in items.type.shape
        (stack,) = staging.emit(list_stack, [items], {})
        stacks.append(declare_shape(stack, [dim_of(count), *stack.type.shape[1:]]))
    staging.checked = checked
    return stacks


def dim_of(count: Value) -> Dim:
    assert count.type.known is not None
    return count.type.known


def symbols_of(*dims: Dim | None) -> set[sizes.Atom]:
    """The unknown integers that these sizes are formulas of."""
    return {atom for atom in sizes.nested_atoms_of(*dims) if not atom.operands}


def symbols_in(values: Iterable[Value]) -> set[sizes.Atom]:
    dims = (dim for value in values for dim in (*value.type.shape, value.type.known))
    return symbols_of(*(dim for dim in dims if dim not in (sizes.RAGGED, sizes.UNSET)))


def steady_sizes(body: Block, values: Sequence[Value]) -> list[set[Dim]]:
    """For each value, those of its sizes that the values outside the block decide."""
    outer = symbols_in(body.free_values())
    return [{dim for dim in value.type.shape if symbols_of(dim) <= outer} for value in values]


def length_of(dim: Dim, among: Iterable[Value]) -> Any:
    """A size as an int or a staged one, read from values that have it or its terms. None if they do not."""
    sources: dict[Dim, tuple[Value, int | None]] = {}
    for value in among:
        if value.type.kind is not Kind.LIST:
            sources.update({each: (value, axis) for axis, each in enumerate(value.type.shape)})
        if value.type.known is not None and value.type.kind is Kind.WEAK:
            sources[value.type.known] = value, None

    def read(found: Dim) -> Any:
        value, axis = sources[found]
        return Symbolic(value) if axis is None else size(value, axis=axis)

    if isinstance(dim, int) or dim in sources:
        return dim if isinstance(dim, int) else read(dim)
    terms = {atom: sizes.Size(frozenset([((atom,), 1)])) for atom in sizes.atoms_of(dim)}
    return sizes.evaluate(dim, lambda atom: read(terms[atom])) if sources.keys() >= {*terms.values()} else None
