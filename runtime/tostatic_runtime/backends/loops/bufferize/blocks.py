"""Lowers a block: each node by its rule, and branches and loops by lowering their blocks in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ....ir import IF, WHILE, Block, If, Loop, Node, Value
from ..ir.arrays import LazyArray
from ..ir.expressions import Access, Immediate, accesses, cost, subexpressions
from ..ir.statements import Body, Conditional, For, Passed
from .carries import PassingMode, pass_values, receive_all
from .host import call_host
from .rules import rule_for
from .scope import BlockScope

_LARGEST_EXPRESSION = 48
_CHEAPER_THAN_A_PASS = 12  # in instructions for each element


def lower_block(scope: BlockScope, block: Block) -> None:
    """Lower its nodes, and leave the values that it yields dying."""
    reading, last = [*map(scope.usage.uses.reads, block.nodes)], scope.usage.uses.last_readers(block)
    uses = Counter(value for values in [*reading, block.yields] for value in values)
    scope.dying = dict.fromkeys(value for value in scope.values if value not in last)
    scope.end_node()
    for node, values in zip(block.nodes, reading, strict=True):
        scope.node, scope.dying = node, dict.fromkeys(value for value in values if last[value] is node)
        _lower_node(scope, node)
        for value in node.outputs:
            _materialize_if_better(scope, value, uses[value])
        scope.dying.update(dict.fromkeys(value for value in node.outputs if value not in last))
        scope.end_node()
    scope.node, scope.dying = None, dict.fromkeys(block.yields)


def _lower_node(scope: BlockScope, node: Node) -> None:
    if node in scope.usage.calling_host:
        scope.finish_reading_arguments()
    if node.op is IF:
        return _lower_branch(scope, If(node))
    if node.op is WHILE:
        return _lower_loop(scope, Loop(node))
    results: Sequence[Passed]
    if rule := rule_for(node, scope.lowering.machine):
        results = rule(scope, node) if node.op.many else [rule(scope, node)]
    else:
        results = call_host(scope, node)
    for value, result in zip(node.outputs, results, strict=True):
        scope.define(value, result)


def _lower_branch(scope: BlockScope, branch: If) -> None:
    condition, free = scope.scalar(branch.condition), _free_values(scope, branch.node)
    if isinstance(condition, Immediate):
        arm = branch.then if condition.value else branch.otherwise
        if not arm.nodes:  # as when a gradient's sizes turn out to be equal
            for result, value in zip(branch.results, arm.yields, strict=True):
                scope.define(result, scope.values[value])
            return
        if not branch.results:  # as when a store asks whether a reshape is a view
            _preserve_readers(scope, branch.node)
            return lower_block(_inner_scope(scope, arm), arm)
    _materialize_free(scope, free)
    _preserve_readers(scope, branch.node)
    for value in free:
        if value in scope.usage.written and value.type.shape and scope.can_overwrite(value):
            scope.evict_others(value)
    given = scope.give_up_dying()
    modes = [PassingMode(is_strided=value in scope.usage.strided) for value in branch.results]
    bodies = Body(), Body()
    for arm, body in zip((branch.then, branch.otherwise), bodies, strict=True):
        with scope.inside(body):
            inner = _inner_scope(scope, arm)
            for buffer, is_exclusive in given.items():
                inner.adopt(buffer, is_exclusive=is_exclusive)
            lower_block(inner, arm)
            body.yields = pass_values(inner, arm.yields, modes)
            inner.end_node()
    scope.builder.append(statement := Conditional(condition, *bodies))
    statement.results = receive_all(scope, branch.results, modes)


def _lower_loop(scope: BlockScope, loop: Loop) -> None:
    builder, usage, free = scope.builder, scope.usage, _free_values(scope, loop.node)
    modes = [PassingMode(bool(x.type.shape) and x in usage.written, x in usage.strided) for x in loop.args]
    limit = scope.dim(loop.limit)
    count = limit if loop.condition.constant else builder.select(scope.scalar(loop.condition), limit, 0)
    dying, scope.dying = scope.dying, {value: None for value in scope.dying if value not in free}
    _materialize_free(scope, free)
    _preserve_readers(scope, loop.node)
    starts, scope.dying = pass_values(scope, loop.starts, modes), dying
    with scope.inside(Body()) as body:
        inner, index = _inner_scope(scope, loop.body), builder.scalar()
        assert loop.index.type.known is not None
        scope.sizes.define(loop.index.type.known, builder.index(index, limit))
        inner.define(loop.index, index)
        entering = [PassingMode(is_strided=x.is_strided, is_shared=not x.is_written) for x in modes]
        body.arguments = [index, *receive_all(inner, loop.args, entering)]
        lower_block(inner, loop.body)
        body.yields = pass_values(inner, loop.nexts, modes)
        body.proceeds = None if loop.next_condition.constant else inner.scalar(loop.next_condition)
        inner.end_node()
    builder.append(statement := For(count, starts, body))
    statement.results = receive_all(scope, loop.results, modes)


def _free_values(scope: BlockScope, node: Node) -> list[Value]:
    return [*dict.fromkeys(value for block in node.blocks for value in scope.usage.uses.free_values(block))]


def _inner_scope(scope: BlockScope, block: Block) -> BlockScope:
    inner = BlockScope(scope.lowering, scope)
    for value in scope.usage.uses.free_values(block):
        inner.bind(value, scope.values[value])
    return inner


def _preserve_readers(scope: BlockScope, node: Node) -> None:
    """A store in a block sees only that block's values, and not that the next iteration needs them again."""
    for value in scope.usage.stores_of(node):
        scope.preserve_readers(scope.lowering.donated[value])


def _materialize_free(scope: BlockScope, values: Sequence[Value]) -> None:
    """Compute what a block reads from outside, which it might otherwise do many times."""
    for value in values:
        if isinstance(array := scope.values[value], LazyArray) and cost(array.expr):
            scope.materialize(value, "a branch or a loop reads it")


def _materialize_if_better(scope: BlockScope, value: Value, uses: int) -> None:
    """Decide whether a new array stays lazy. A stage that stores it may yet be fused with those that read it."""
    array, usage = scope.values[value], scope.usage
    if not isinstance(array, LazyArray) or not array.shape or value in usage.references:
        return
    if (needed_for := usage.in_memory.get(value)) and cost(array.expr):
        scope.materialize(value, needed_for)
    elif sum(1 for _ in subexpressions(array.expr)) > _LARGEST_EXPRESSION:
        scope.materialize(value, "its formula has grown long")
    elif value in usage.patches and uses * cost(array.expr) <= _CHEAPER_THAN_A_PASS:
        return
    elif uses > 1 and not _is_cheap(array):
        scope.materialize(value, "it is used more than once, and costs more to compute again than to read")


def _is_cheap(array: LazyArray) -> bool:
    def is_full(load: Access) -> bool:
        return all(stride != 0 or dim == 1 for dim, stride in zip(array.shape, load.strides, strict=True))

    return cost(array.expr) <= 2 and len({load for load in accesses(array.expr) if load.buffer and is_full(load)}) <= 1
