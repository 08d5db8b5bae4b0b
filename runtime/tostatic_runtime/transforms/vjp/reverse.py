"""The vector-Jacobian product: walks forward nodes from last to first, and builds the nodes of their gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...analysis.activity import active_values
from ...analysis.nesting import Nesting
from ...errors import GradientError
from ...ir import CALL, IF, WHILE, Block, If, Kind, Loop, Node, Value
from ...ops.backward.gradients import SparseCotangent
from ...ops.backward.masks import Step, operand_masks
from ...ops.backward.unused import used_gradients
from ...ops.primitives.effects import HookView, hook
from ...ops.primitives.indexing import gather, index, scatter, update
from ...ops.primitives.lists import list_concatenate, list_get, list_has, list_put, list_stack
from ...ops.primitives.shapes import reshape, transpose
from ...ops.staging.symbolic import Symbolic, rule_operand
from ..handlers.attempts import attempted_node
from ..residual_nodes import Reversal, iteration_count, mark
from . import lists
from .builder import BackwardBuilder
from .calls import CallReverser
from .cotangents import ALWAYS, Cotangent, CotangentForm, Cotangents, Live, either, is_masked, unpack, widen_forms
from .coverage import part_used_by

_MOST_BITS = 8  # More live bits than this are merged into one, or a long chain would gather them all at every node.


class Gradient(NamedTuple):
    """A gradient that goes into backward code, or comes out of it. See `cotangents.py`."""

    value: Value
    live: Value | None = None  # whether any path reached it; None if one always does
    used: Value | None = None  # its mask; None if every element is used


def vjp(
    forward: Nesting,
    nodes: Sequence[Node],
    seeds: Sequence[tuple[Value, Gradient]],
    against: Sequence[Value],
    *,
    may_bypass: bool,
) -> tuple[Block, list[Gradient | None]]:
    """Backward code with abstract residuals, and in it the gradient of each of `against` that some path reaches.

    With `may_bypass`, the gradient of a part of a transposed or reshaped view goes straight to the view's base.
    """
    builder = BackwardBuilder(forward)
    given = [(primal, Cotangent(g.value, (g.live,) if g.live else ALWAYS, g.used)) for primal, g in seeds]
    with builder.active():
        state = _Reverse(builder, active_values(nodes, against), may_bypass).block(nodes, given, {}, kept=set(against))
        found = {v: Gradient(g.value, state.bit(g) if g.live else None, g.used) for v in against if (g := state.get(v))}
    return builder.block, list(map(found.get, against))


class _GuardedRun:
    """A run of backward nodes under one `if`, which the same live bits guard."""

    def __init__(self, state: Cotangents, live: Live) -> None:
        self.state, self.condition = state, state.bit(Cotangent(live[0], live))
        self.live = live if len(live) <= _MOST_BITS else (self.condition,)
        self.before: dict[Value, Cotangent | None] = {}
        state.builder.open.append(Block())

    def admit(self, node: Node, bypassed: Sequence[Node]) -> None:
        """Note the gradients that reversing `node` may change."""
        for primal in [*node.outputs, *node.inputs, *(view.inputs[0] for view in bypassed)]:
            self.before.setdefault(primal, self.state.get(primal))

    def close(self) -> None:
        state, builder = self.state, self.state.builder
        changed = [primal for primal, old in self.before.items() if (new := state.get(primal)) and new is not old]
        forms = {primal: CotangentForm(mask=is_masked(state.known[primal])) for primal in changed}
        builder.block.yields = [x for v in changed for x in state.pack(v, state.known[v], forms[v])]
        taken = builder.open.pop()
        with builder.inside(Block()) as skipped:
            skipped.yields = [x for v in changed for x in state.pack(v, self.before[v], forms[v])]
        for primal, found in unpack(builder.make_if(self.condition, taken, skipped), forms).items():
            state.known[primal] = replace(state.known[primal], value=found.value, used=found.used)


class _MoreCarries(Exception):
    """A backward loop turned out to need a carry, a live bit or a mask that it was not built with."""


class _Reverse:
    def __init__(self, builder: BackwardBuilder, active: set[Value], may_bypass: bool) -> None:
        self.builder, self.active, self.may_bypass = builder, active, may_bypass
        # For each loop: the values whose gradients its backward loop carries, and in what form.
        self.carried: dict[Node, dict[Value, CotangentForm]] = defaultdict(dict)
        self.is_filled: dict[Node, bool] = {}  # for a `list_put`: whether its slot is sure to have a gradient
        self.calls = CallReverser(builder, active, self.block)

    def block(
        self,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Value, Cotangent]],
        known: dict[Value, Cotangent],
        kept: Collection[Value] = (),
    ) -> Cotangents:
        state = Cotangents(self.builder, known)
        for primal, seed in seeds:
            if primal in self.active:
                state.add(primal, seed.value, seed.live, seed.used)
        hooks: dict[Value, list[Block]] = defaultdict(list)
        run: _GuardedRun | None = None
        for node in reversed([attempted_node(each) or each for each in nodes]):
            if node.op is hook:
                view = HookView(node)
                hooks[view.operand].insert(0, view.body)
            reached = [value for value in node.outputs if state.get(value)]
            if not reached:
                continue
            self.builder.source = node.source
            # Control flow hands its live bits on to its blocks. Any other node is skipped where they are clear.
            live = either(*(state.known[value].live for value in reached))
            is_control = bool(node.blocks) or node.op is CALL
            guard = ALWAYS if is_control and not any(value in hooks for value in reached) else live
            if run and set(run.live) != set(guard):
                run.close()
                run = None
            if guard != ALWAYS:
                run = run or _GuardedRun(state, guard)
                run.admit(node, self._bypassed_views(node))
                live = run.live
            for value in reached:
                self._run_hooks(state, value, hooks.get(value, []))
            if run and is_control:
                run.close()
                run = None
            incoming = {value: state.known[value] if value in kept else state.known.pop(value) for value in reached}
            if not self.active.isdisjoint(node.reads()):
                self._node(state, node, incoming, live)
        if run:
            run.close()
        return state

    def _run_hooks(self, state: Cotangents, primal: Value, blocks: Sequence[Block]) -> None:
        for block in blocks:
            outer = {value: self.builder.lift(value) for value in block.free_values()}
            old = state.known[primal]
            (value,) = self.builder.replay(block, [old.value], outer)
            # A hook may give an unused element a gradient.
            used = old.used and state.normalized(Symbolic(old.used) | (Symbolic(value) != 0))
            state.known[primal] = replace(old, value=state.normalized(value), used=used)

    def _node(self, state: Cotangents, node: Node, incoming: dict[Value, Cotangent], live: Live) -> None:
        if node.blocks:
            self._region(state, node, incoming, live)
        elif node.op is CALL:
            self.calls.reverse(state, node, incoming)
        elif node.inputs[0].type.kind is Kind.LIST and not node.op.many:
            self._list_op(state, node, incoming[node.output], live)
        else:
            self._op(state, node, incoming, live)

    def _region(self, state: Cotangents, node: Node, incoming: dict[Value, Cotangent], live: Live) -> None:
        reached = frozenset(value for value, g in incoming.items() if set(either(g.live, live)) == set(g.live))
        if node.op is IF:
            self._branch(state, If(node), incoming, Reversal(node, reached))
        elif node.op is WHILE:
            self._loop(state, Loop(node), incoming, Reversal(node, reached))
        else:
            error = GradientError(f"`{node}` has no gradient.", "apply `ts.stop_gradient` to its results.")
            error.source = node.source
            raise error

    def _bypassed_views(self, node: Node) -> list[Node]:
        """The transposes and reshapes, in its own inner block, through which a node reads or writes a part."""
        forward, views = self.builder.forward, list[Node]()
        if self.may_bypass and node.op in (index, update, gather, scatter) and forward.is_inner(node.output):
            block, view = forward.block_of(node.output), node.inputs[0].producer
            while view and view.op in (transpose, reshape) and forward.block_of(view.output) is block:
                views.append(view)
                view = view.inputs[0].producer
        return views

    def _op(self, state: Cotangents, node: Node, incoming: dict[Value, Cotangent], live: Live) -> None:
        step, wanted = _step(node, incoming), [value in self.active for value in node.inputs]
        try:
            found = used_gradients(step, wanted)
        except GradientError as error:
            # As on the tape, it is an error only if a gradient really arrives here.
            error.source = node.source
            self.builder.raise_when_reached(error)
            return
        inputs, masks = list(node.inputs), operand_masks(step, wanted, found)
        views = self._bypassed_views(node) if wanted[0] else []
        for view in views:
            inputs[0], found[0], masks[0] = view.inputs[0], _through(view, found[0]), _through(view, masks[0])
        part = part_used_by(node) if step.used is None and not views else None
        for k, (value, gradient, mask) in enumerate(zip(inputs, found, masks, strict=True)):
            if gradient is not None:
                state.add(value, gradient, live, mask, None if k else part)

    def _list_op(self, state: Cotangents, node: Node, g: Cotangent, live: Live) -> None:
        if node.op is list_put and node.inputs[2] in self.active:
            self._hand_to_item(state, node, g)
        if (items := node.inputs[0]) not in self.active:
            return
        used = None
        if is_masked(g, state.get(items)):
            used = lists.gradient_of_read(self.builder, node, Symbolic(state.mask(node.output, g)))
        state.add(items, lists.gradient_of_read(self.builder, node, Symbolic(g.value)), live, used)
        if node.op in (list_stack, list_concatenate) and live == ALWAYS:
            state.stacked.add(items)

    def _hand_to_item(self, state: Cotangents, write: Node, g: Cotangent) -> None:
        _, slot, item = write.inputs
        if self.is_filled.get(write):
            state.add(item, list_get(g.value, slot), ALWAYS, g.used and list_get(g.used, slot))
            return
        filled, choose = list_has(g.value, slot), self.builder.choose
        handed = choose(filled, lambda: list_get(g.value, slot), lambda: state.data(item, None))
        used = g.used and choose(filled, lambda: list_get(g.used, slot), lambda: state.mask(item, None))
        state.add(item, handed, (filled.value,), used)

    def _branch(self, state: Cotangents, branch: If, incoming: dict[Value, Cotangent], reversal: Reversal) -> None:
        builder, node, arms, ends = self.builder, branch.node, [Block(), Block()], []
        known = {value: state.known[value] for value in node.reads() if value in state.known}
        for block, arm in zip(node.blocks, arms, strict=True):
            seeds = [(v, incoming[out]) for v, out in zip(block.yields, branch.results, strict=True) if out in incoming]
            with builder.inside(arm):
                ends.append(self.block(block.nodes, seeds, known))
        changed = [
            v for v in dict.fromkeys([*ends[0], *ends[1]]) if any(end.get(v) is not state.get(v) for end in ends)
        ]
        lives = {v: _common_live(v, ends) for v in changed}
        forms = {v: CotangentForm(lives[v] is None, is_masked(*(end.get(v) for end in ends))) for v in changed}
        for end, arm in zip(ends, arms, strict=True):
            with builder.inside(arm):
                arm.yields = [x for v in changed for x in end.pack(v, end.get(v), forms[v])]
        builder.source = node.source
        results = builder.make_if(builder.lift(branch.condition), *arms)
        mark(builder.block.nodes[-1], reversal)
        for primal, found in unpack(results, forms).items():
            state.known[primal] = replace(found, live=lives[primal] or found.live)

    def _loop(self, state: Cotangents, loop: Loop, incoming: dict[Value, Cotangent], reversal: Reversal) -> None:
        carried, carries = self.carried[loop.node], {carry.arg: carry for carry in loop.carries}
        entering = {arg: incoming[carry.result] for arg, carry in carries.items() if carry.result in incoming}
        for carry in carries.values():
            if write := lists.append_of(loop, carry):
                self.is_filled[write] = carry.result in state.stacked
        while True:
            starts = {v: entering.get(v) if v in carries else state.get(v) for v in [*carried, *entering]}
            widen_forms(carried, starts)
            try:
                finals = self._backward_loop(state, loop, starts)
                break
            except _MoreCarries:
                continue
        mark(self.builder.block.nodes[-1], reversal)
        state.known.update({primal: final for primal, final in finals.items() if primal not in carries})
        for arg, carry in carries.items():
            if arg in finals and carry.start in self.active:
                state.add(carry.start, finals[arg].value, finals[arg].live, finals[arg].used)

    def _backward_loop(
        self, state: Cotangents, loop: Loop, starts: dict[Value, Cotangent | None]
    ) -> dict[Value, Cotangent]:
        builder, carried = self.builder, self.carried[loop.node]
        nexts = dict(zip(loop.args, loop.nexts, strict=True))
        if loop.is_counted and loop.limit.type.kind is Kind.WEAK:
            count = builder.lift(loop.limit)  # which gives the index a known range
        else:
            (count,) = builder.emit(iteration_count, [], {"of": loop.node})

        def pack(source: Cotangents, found: dict[Value, Cotangent | None], like: dict[Value, Value]) -> list[Value]:
            return [x for v, form in carried.items() for x in source.pack(like.get(v, v), found[v], form)]

        def step(_: Value, *values: Value) -> list[Value]:
            current = unpack(values, carried)
            seeds = [(nexts[v], cotangent) for v, cotangent in current.items() if v in nexts]
            end = self.block(loop.body.nodes, seeds, {v: c for v, c in current.items() if v not in nexts})
            found = {v: end.get(v) for v in [*carried, *end]}
            if widen_forms(carried, found):
                raise _MoreCarries
            return [builder.const(True), *pack(end, found, {})]

        first = pack(state, starts, dict(zip(loop.args, loop.results, strict=True)))
        return unpack(builder.loop(count, builder.const(True), first, step), carried)


def _through(view: Node, gradient: Any) -> Any:
    """The gradient or mask of a whole view as one of its base, so that a sparse one is added in place."""
    if gradient is None:
        return None
    base, *operands = map(Symbolic, view.inputs)

    def back(viewed: Any) -> Any:
        assert view.op.write_back
        return view.op.write_back(base, viewed, *operands, **view.attrs)

    def write(total: Any, *parts: Any, **attrs: Any) -> Any:
        return back(gradient.write(view.op(total, *operands, **view.attrs), *parts, **attrs))

    return replace(gradient, shape=base.shape, write=write) if isinstance(gradient, SparseCotangent) else back(gradient)


def _step(node: Node, incoming: dict[Value, Cotangent]) -> Step:
    arriving = list(map(incoming.get, node.outputs))
    grads = tuple(Symbolic(each.value) if each else None for each in arriving)
    masks = tuple(Symbolic(each.used) if each and each.used else None for each in arriving)
    results = tuple(map(Symbolic, node.outputs))
    g, used, out = (grads, masks, results) if node.op.many else (grads[0], masks[0], results[0])
    return Step(
        node.op, g, used if is_masked(*arriving) else None, out, list(map(rule_operand, node.inputs)), node.attrs
    )


def _common_live(primal: Value, ends: Sequence[Cotangents]) -> Live | None:
    if primal.type.kind is Kind.LIST:
        return ALWAYS
    first, second = (end.get(primal) for end in ends)
    return first.live if first and second and set(first.live) == set(second.live) else None
