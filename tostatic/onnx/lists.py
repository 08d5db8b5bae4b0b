"""Tensor arrays, in one of three forms.

A wire: the items, which have one shape, stacked. Reading one is cheap, and writing one copies them all.
A `Pool`: for items that differ in size, and for gradients, which have empty slots.
A `Log`: in a loop that only writes to a stack, the writes of this trip. They become the loop's scan outputs and are
applied once, after it, so the time is linear.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tostatic_runtime.ir import IF, INT, WHILE, Block, Descriptor, DType, Kind, Node, Program, Value, sizes
from tostatic_runtime.ops.lists import list_drop, list_has, list_put

from .arithmetic import maximum
from .arrays import expand, iota, last_writes, length, reshape, shape, unsqueeze, vector, where, zeros
from .graph import Wire, add_node, branch, element_type, loop, of_rank, op, require_scalar, scope
from .rules import rule

_NO_ITEMS = "ValueError: need at least one array to join"


class Pool(NamedTuple):
    items: Wire  # a sequence of all that was ever written
    slots: Wire  # for each slot, where its item is, counting from 1; 0 if it is empty


# The position and the item of each `list_put`, in the program's order. The position is -1 if it did not run.
Log = dict[int, tuple[Wire, Wire]]


def _flows(node: Node) -> Iterator[tuple[Value, ...]]:
    """Groups of values that must have one form."""
    if node.op is IF:
        yield from zip(node.outputs, *(block.yields for block in node.blocks), strict=True)
    elif node.op is WHILE:
        yield from zip(node.outputs, node.inputs[2:], node.blocks[0].args[1:], node.blocks[0].yields[1:], strict=True)
    elif node.op in (list_put, list_drop):
        yield node.output, node.inputs[0]


def pooled_lists(program: Program) -> set[Value]:
    """The tensor arrays that cannot be stacks."""
    nodes = list(program.body.walk())
    families: dict[Value, set[Value]] = {}
    for group in (group for node in nodes for group in _flows(node) if group[0].type.kind is Kind.LIST):
        family = set().union(*(families.get(value, {value}) for value in group))
        families.update(dict.fromkeys(family, family))
    lasting = {dim for value in program.inputs for dim in value.type.shape}
    holed = {node.inputs[0] for node in nodes if node.op is list_has}

    def is_uniform(family: set[Value]) -> bool:
        shapes = {v.producer.inputs[2].type.shape for v in family if v.producer and v.producer.op is list_put}
        if len(shapes) == 1 and all(isinstance(dim, int) or dim in lasting for dim in shapes.pop()):
            return True
        return not any(sizes.RAGGED in value.type.shape for value in family)

    distinct = {id(family): family for family in families.values()}.values()
    return holed.union(*(family for family in distinct if family & holed or not is_uniform(family)))


def only_writes(body: Block, carry: int) -> list[Node] | None:
    """The `list_put` nodes of a loop's carry, if the body does nothing else with it."""
    versions, puts = {body.args[carry]}, []

    def follow(block: Block) -> bool:
        for node in block.nodes:
            if node.op is list_put and node.inputs[0] in versions:
                versions.add(node.output)
                puts.append(node)
            elif node.op is IF:
                if not all(map(follow, node.blocks)):
                    return False
                for output, *yielded in _flows(node):
                    if versions.issuperset(yielded):
                        versions.add(output)
                    elif not versions.isdisjoint(yielded):
                        return False
            elif not versions.isdisjoint(node.reads()):
                return False
        return True

    is_unread = follow(body) and [k for k, value in enumerate(body.yields) if value in versions] == [carry]
    return puts if is_unread and puts else None


def _empty_sequence(dtype: DType) -> Wire:
    sequence = scope().new_wire(dtype, is_sequence=True)
    add_node("SequenceEmpty", [], [sequence], dtype=element_type(dtype))
    return sequence


def empty(type: Descriptor, pooled: bool) -> Wire | Pool:
    if pooled:
        return Pool(_empty_sequence(type.dtype), zeros(INT, 0))
    return zeros(type.dtype, 0, *(dim if isinstance(dim, int) else 0 for dim in type.shape))


def _written(stack: Wire, positions: Wire, rows: Wire, needed: Wire) -> Wire:
    """An empty stack may not know the sizes of its items yet, so it takes those of `rows`."""
    n, item = length(stack), shape(rows, 1)
    grown = op("Concat", reshape(stack, n, item), zeros(stack.dtype, maximum(needed, n) - n, item), axis=0)
    return op("ScatterND", grown, unsqueeze(positions, 1), rows)


def put(items: Wire | Pool, position: Wire, item: Wire) -> Wire | Pool:
    if isinstance(items, Wire):
        return _written(items, vector(position), unsqueeze(item, 0), position + 1)
    pool = op("SequenceInsert", items.items, item, is_sequence=True)
    return Pool(
        pool, _written(items.slots, vector(position), vector(op("SequenceLength", pool, dtype=INT)), position + 1)
    )


def as_record(log: Log, ndim: int) -> Log:
    return {key: (of_rank(position, 0), of_rank(item, ndim)) for key, (position, item) in log.items()}


def apply_logs(stack: Wire, logs: Log) -> Wire:
    """`stack` after the writes of all of a loop's trips, where each wire of `logs` has a row for each trip."""
    columns = list(zip(*(logs[key] for key in sorted(logs)), strict=True))

    def in_order(column: tuple[Wire, ...]) -> Wire:
        trips = op("Concat", *(unsqueeze(wire, 1) for wire in column), axis=1)
        return reshape(trips, length(trips) * len(column), shape(trips, 2))

    def apply() -> Wire:
        positions, rows = map(in_order, columns)
        needed, ran = (
            op("ReduceMax", positions, keepdims=0) + 1,
            op("Compress", iota(length(positions)), positions >= 0),
        )
        positions = op("Gather", positions, ran)
        return _written(stack, positions, op("Gather", rows, last_writes(positions, ran, needed)), needed)

    return branch(length(columns[0][0]) > 0, apply, lambda: stack)  # type: ignore[no-any-return]


@rule("list_length")
def _length(node: Node, items: Wire | Pool) -> Wire:
    return length(items.slots if isinstance(items, Pool) else items)


def _slot(pool: Pool, position: Wire) -> Wire:
    """0 for a slot that is empty or does not exist."""
    n = length(pool.slots)
    return op("Gather", vector(pool.slots, 0), where((position >= 0) & (position < n), position, n))


@rule("list_has")
def _has(node: Node, pool: Pool, position: Wire) -> Wire:
    return _slot(pool, position) > 0


def _item(items: Wire | Pool, position: Wire) -> Wire:
    if isinstance(items, Wire):
        return op("Gather", items, position)
    return op("SequenceAt", items.items, op("Gather", items.slots, position) - 1)


@rule("list_get")
def _get(node: Node, items: Wire | Pool, position: Wire) -> Wire:
    if node.errors:
        exists = _slot(items, position) > 0 if isinstance(items, Pool) else (position >= 0) & (position < length(items))
        require_scalar(exists, "IndexError: list index out of range")
    return _item(items, position)


@rule("list_drop")
def _drop(node: Node, items: Wire | Pool, position: Wire) -> Wire | Pool:
    def popped(stack: Wire) -> Wire:
        n = length(stack)
        return op("Slice", stack, [0], vector(n - position.equals(n - 1).cast(INT)), [0])

    if isinstance(items, Wire):
        return popped(items)
    return Pool(items.items, popped(where(iota(length(items.slots)).equals(position), 0, items.slots)))


@rule("list_sizes")
def _sizes(node: Node, items: Wire | Pool) -> Wire:
    n = _length(node, items)
    if isinstance(items, Wire):
        return expand(length(items, 1), n)
    return reshape(loop(n, True, (), lambda i, _: (True, (), of_rank(length(_item(items, i)), 0)))[1], n)


@rule("list_stack", "list_concatenate")
def _join(node: Node, items: Wire | Pool) -> Wire:
    n, stacks = _length(node, items), node.op.name == "list_stack"
    require_scalar(n > 0, _NO_ITEMS)
    if isinstance(items, Wire):
        return items if stacks else reshape(items, n * length(items, 1), shape(items, 2))

    def collect(i: Wire, ordered: Wire) -> Any:
        return True, op("SequenceInsert", ordered, _item(items, i), is_sequence=True), ()

    ordered, _ = loop(n, True, _empty_sequence(items.items.dtype), collect)
    return op("ConcatFromSequence", ordered, axis=0, new_axis=int(stacks))
