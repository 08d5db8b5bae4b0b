"""Tensor arrays, in one of two forms.

A wire: the items, which have one shape, stacked. Reading one is cheap, and writing one copies them all.
A `Pool`: for items that differ in size, and for gradients, which have empty slots.
Inside a loop, a `Log` may stand for a stack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tostatic_runtime.ir import INT, Descriptor, DType, Kind, Node, Program, Value, flows, sizes
from tostatic_runtime.ops.primitives import lists

from .arithmetic import maximum
from .arrays import expand, iota, length, reshape, shape, unsqueeze, vector, where, zeros
from .graph import Wire, add_node, element_type, loop, of_rank, op, require_scalar, scope
from .rules import rule

_NO_ITEMS = "ValueError: need at least one array to join"


class Pool(NamedTuple):
    items: Wire  # a sequence of all that was ever written
    slots: Wire  # for each slot, where its item is, counting from 1; 0 if it is empty


def _links(node: Node) -> Sequence[tuple[Value, Value]]:
    """Pairs of values that must have one form."""
    return [(node.inputs[0], node.output)] if node.op in (lists.list_put, lists.list_drop) else flows(node)


def pooled_lists(program: Program) -> set[Value]:
    """The tensor arrays that cannot be stacks."""
    nodes = list(program.body.walk())
    families: dict[Value, set[Value]] = {}
    for group in (group for node in nodes for group in _links(node) if group[0].type.kind is Kind.LIST):
        family = set().union(*(families.get(value, {value}) for value in group))
        families.update(dict.fromkeys(family, family))
    lasting = {dim for value in program.inputs for dim in value.type.shape}
    holed = {node.inputs[0] for node in nodes if node.op is lists.list_has}

    def is_uniform(family: set[Value]) -> bool:
        shapes = {v.producer.inputs[2].type.shape for v in family if v.producer and v.producer.op is lists.list_put}
        if len(shapes) == 1 and all(isinstance(dim, int) or dim in lasting for dim in shapes.pop()):
            return True
        return not any(sizes.RAGGED in value.type.shape for value in family)

    distinct = {id(family): family for family in families.values()}.values()
    return holed.union(*(family for family in distinct if family & holed or not is_uniform(family)))


def _empty_sequence(dtype: DType) -> Wire:
    sequence = scope().new_wire(dtype, is_sequence=True)
    add_node("SequenceEmpty", [], [sequence], dtype=element_type(dtype))
    return sequence


def empty(type: Descriptor, pooled: bool) -> Wire | Pool:
    if pooled:
        return Pool(_empty_sequence(type.dtype), zeros(INT, 0))
    return zeros(type.dtype, 0, *(dim if isinstance(dim, int) else 0 for dim in type.shape))


def written(stack: Wire, positions: Wire, rows: Wire, needed: Wire) -> Wire:
    """An empty stack may not know the sizes of its items yet, so it takes those of `rows`."""
    n, item = length(stack), shape(rows, 1)
    grown = op("Concat", reshape(stack, n, item), zeros(stack.dtype, maximum(needed, n) - n, item), axis=0)
    return op("ScatterND", grown, unsqueeze(positions, 1), rows)


@rule(lists.list_put)
def _put(node: Node, items: Wire | Pool, position: Wire, item: Wire) -> Wire | Pool:
    if isinstance(items, Wire):
        return written(items, vector(position), unsqueeze(item, 0), position + 1)
    pool = op("SequenceInsert", items.items, item, is_sequence=True)
    return Pool(
        pool, written(items.slots, vector(position), vector(op("SequenceLength", pool, dtype=INT)), position + 1)
    )


@rule(lists.list_length)
def _length(node: Node, items: Wire | Pool) -> Wire:
    return length(items.slots if isinstance(items, Pool) else items)


def _slot(pool: Pool, position: Wire) -> Wire:
    """0 for a slot that is empty or does not exist."""
    n = length(pool.slots)
    return op("Gather", vector(pool.slots, 0), where((position >= 0) & (position < n), position, n))


@rule(lists.list_has)
def _has(node: Node, pool: Pool, position: Wire) -> Wire:
    return _slot(pool, position) > 0


def _item(items: Wire | Pool, position: Wire) -> Wire:
    if isinstance(items, Wire):
        return op("Gather", items, position)
    return op("SequenceAt", items.items, op("Gather", items.slots, position) - 1)


@rule(lists.list_get)
def _get(node: Node, items: Wire | Pool, position: Wire) -> Wire:
    if node.errors:
        exists = _slot(items, position) > 0 if isinstance(items, Pool) else (position >= 0) & (position < length(items))
        require_scalar(exists, "IndexError: list index out of range")
    return _item(items, position)


@rule(lists.list_drop)
def _drop(node: Node, items: Wire | Pool, position: Wire) -> Wire | Pool:
    def popped(stack: Wire) -> Wire:
        n = length(stack)
        return op("Slice", stack, [0], vector(n - position.equals(n - 1).cast(INT)), [0])

    if isinstance(items, Wire):
        return popped(items)
    return Pool(items.items, popped(where(iota(length(items.slots)).equals(position), 0, items.slots)))


@rule(lists.list_sizes)
def _sizes(node: Node, items: Wire | Pool) -> Wire:
    n = _length(node, items)
    if isinstance(items, Wire):
        return expand(length(items, 1), n)
    return reshape(loop(n, True, (), lambda i, _: (True, (), of_rank(length(_item(items, i)), 0)))[1], n)


@rule(lists.list_stack, lists.list_concatenate)
def _join(node: Node, items: Wire | Pool) -> Wire:
    n, stacks = _length(node, items), node.op is lists.list_stack
    require_scalar(n > 0, _NO_ITEMS)
    if isinstance(items, Wire):
        return items if stacks else reshape(items, n * length(items, 1), shape(items, 2))

    def collect(i: Wire, ordered: Wire) -> Any:
        return True, op("SequenceInsert", ordered, _item(items, i), is_sequence=True), ()

    ordered, _ = loop(n, True, _empty_sequence(items.items.dtype), collect)
    return op("ConcatFromSequence", ordered, axis=0, new_axis=int(stacks))
