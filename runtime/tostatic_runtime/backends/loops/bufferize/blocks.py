"""Lowers a block: each node by its rule, and regions and landing pads by lowering their blocks in turn."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from ....analysis.liveness import Liveness
from ....ir import IF, ON_ERROR, TRY, WHILE, Block, If, LandingPad, Loop, Node, Try, Value
from ..ir.arrays import LazyArray
from ..ir.expressions import Access, Buffer, Immediate, accesses, cost, subexpressions
from ..ir.statements import Body, Conditional, ErrorPath, For, Passed, TryCatch
from .borrowing import has_axes
from .carries import PassingMode, pass_values, receive_all, receive_results
from .host import call_host
from .rules import rule_for
from .scope import BlockScope, OpenTry

_LARGEST_EXPRESSION = 48
_CHEAPER_THAN_A_PASS = 12  # in instructions for each element


def lower_block(scope: BlockScope, block: Block) -> None:
    """Lower its nodes, and leave the values that it yields dying."""
    reading, last = [*map(scope.usage.live.reads, block.nodes)], scope.usage.live.last_readers(block)
    uses = Counter(value for values in [*map(scope.usage.hot.reads, block.nodes), block.yields] for value in values)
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
    if node.op is ON_ERROR:
        scope.lowering.tries_around[node] = scope.tries
        return
    if node in scope.usage.calling_host:
        scope.finish_reading_arguments()
    if node.op is TRY:
        return _lower_try(scope, Try(node))
    if node.op is IF:
        return _lower_branch(scope, If(node))
    if node.op is WHILE:
        return _lower_loop(scope, Loop(node))
    pad = scope.usage.live.pads.get(node)
    scope.builder.error_path = _error_path(scope, pad) if pad else None
    results: Sequence[Passed]
    if rule := rule_for(node, scope.lowering.machine):
        results = rule(scope, node) if node.op.many else [rule(scope, node)]
    else:
        results = call_host(scope, node)
    for value, result in zip(node.outputs, results, strict=True):
        scope.define(value, result)


def _lower_branch(scope: BlockScope, branch: If) -> None:
    condition = scope.scalar(branch.condition)
    if isinstance(condition, Immediate):
        arm = branch.then if condition.value else branch.otherwise
        if not arm.nodes:  # as when a gradient's sizes turn out to be equal
            for result, value in zip(branch.results, arm.yields, strict=True):
                scope.define(result, scope.values[value])
            return
        if not branch.results:  # as when a store asks whether a reshape is a view
            _preserve_readers(scope, branch.node)
            return lower_block(_inner_scope(scope, arm), arm)
    given = _hand_over(scope, branch.node)
    modes = [PassingMode(is_strided=value in scope.usage.strided) for value in branch.results]
    bodies = Body(), Body()
    for arm, body in zip((branch.then, branch.otherwise), bodies, strict=True):
        with scope.inside(body):
            _lower_into(body, _inner_scope(scope, arm, given), arm, modes)
    scope.builder.append(statement := Conditional(condition, *bodies))
    statement.results = receive_all(scope, branch.results, modes)


def _lower_try(scope: BlockScope, region: Try) -> None:
    usage, results = scope.usage, region.results
    with scope.keeping(usage.live.free_values(region.handler)):
        given = _hand_over(scope, region.node)
    statement = TryCatch(Body(), Body(), [*given])
    modes = [PassingMode(is_strided=value in usage.strided) for value in results]
    with scope.inside(statement.body):
        inner = _inner_scope(scope, region.body, given)
        inner.tries = (*scope.tries, OpenTry(region.label, statement, scope))
        _lower_into(statement.body, inner, region.body, modes)
    for value, mode in zip(results, modes, strict=True):
        # Where the body gives the only reference, so must the handler, or the path without errors would have to ask.
        mode.is_written = has_axes(value) and value in usage.written and not mode.is_shared
    with scope.inside(statement.handler):
        inner, caught = _inner_scope(scope, region.handler), region.handler.args
        statement.handler.arguments = receive_all(inner, caught, [PassingMode(is_shared=True) for _ in caught])
        _lower_into(statement.handler, inner, region.handler, modes)
    scope.builder.append(statement)
    statement.results = receive_all(scope, results, modes)


def _error_path(scope: BlockScope, pad: LandingPad) -> ErrorPath | None:
    """The pad, lowered for its free values as they are held now. Nodes at which they are held alike share one."""
    if pad.is_idle:
        return None
    key = pad.node, *(scope.values[value] for value in scope.usage.live.free_values(pad.body))
    if found := next((outer.error_paths[key] for outer in scope.enclosing() if key in outer.error_paths), None):
        return found
    scope.error_paths[key] = _lower_pad(scope, pad)
    return scope.error_paths[key]


def _lower_pad(scope: BlockScope, pad: LandingPad) -> ErrorPath:
    tries, block = scope.lowering.tries_around[pad.node], pad.body
    within, outside = (tries[-1].statement, tries[-1].outside) if tries else (None, None)
    inner = _inner_scope(scope, block)
    inner.parent, inner.tries = outside, tries
    left = [*itertools.takewhile(lambda each: each is not outside, scope.enclosing())]
    takes = [inner.adopt(x, is_exclusive=False) for x in inner.holders if any(x in each.owned for each in left)]
    with scope.inside(Body()) as body:
        if scope.usage.uses.count(pad.error):
            body.arguments = receive_all(inner, [pad.error], [PassingMode()])
        _lower_into(body, inner, block, [PassingMode() for _ in block.yields])
    return ErrorPath(body, takes, within, next((x.statement for x in tries[::-1] if x.label == pad.label), None))


def _lower_into(body: Body, scope: BlockScope, block: Block, modes: Sequence[PassingMode]) -> None:
    lower_block(scope, block)
    body.yields = pass_values(scope, block.yields, modes)
    scope.end_node()


def _hand_over(scope: BlockScope, node: Node) -> dict[Buffer, bool]:
    """Get ready for blocks that run at most once. They are given the buffers that die there."""
    _materialize_free(scope, node)
    _preserve_readers(scope, node)
    for value in _free_values(scope.usage.live, node):
        if value in scope.usage.written and has_axes(value) and scope.can_overwrite(value):
            scope.evict_others(value)
    return scope.give_up_dying()


def _lower_loop(scope: BlockScope, loop: Loop) -> None:
    builder, usage = scope.builder, scope.usage
    modes = [PassingMode(bool(x.type.shape) and x in usage.written, x in usage.strided) for x in loop.args]
    limit = scope.dim(loop.limit)
    count = limit if loop.condition.constant else builder.select(scope.scalar(loop.condition), limit, 0)
    with scope.keeping(usage.live.free_values(loop.body)):
        _materialize_free(scope, loop.node)
        _preserve_readers(scope, loop.node)
        starts = pass_values(scope, loop.starts, modes)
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
    statement.results = receive_results(scope, loop, modes)


def _free_values(liveness: Liveness, node: Node) -> list[Value]:
    return [*dict.fromkeys(value for block in node.blocks for value in liveness.free_values(block))]


def _inner_scope(scope: BlockScope, block: Block, given: Mapping[Buffer, bool] | None = None) -> BlockScope:
    inner = BlockScope(scope.lowering, scope)
    for value in scope.usage.live.free_values(block):
        inner.bind(value, scope.values[value])
    for buffer, is_exclusive in (given or {}).items():
        inner.adopt(buffer, is_exclusive=is_exclusive)
    return inner


def _preserve_readers(scope: BlockScope, node: Node) -> None:
    """A store in a block sees only that block's values, and not that the next iteration needs them again."""
    for value in scope.usage.stores_of(node):
        scope.preserve_readers(scope.lowering.donated[value])


def _materialize_free(scope: BlockScope, node: Node) -> None:
    """Compute what its blocks read from outside, which they might otherwise do many times."""
    for value in _free_values(scope.usage.hot, node):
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
