"""Adds nodes to a program, running each op's descriptor rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..errors import Source, with_cleanup
from . import sizes
from .descriptor import INT, OBJECT, Descriptor, Kind, Tracking, join, weak, widen
from .exits import ON_ERROR, TRY, pads_to
from .functions import CALL, Function, callee_of, with_any_sizes
from .graph import CONST, Block, Node, Value, rename
from .op import Attrs, Op
from .regions import IF, WHILE, view_of


class Builder:
    """Appends to the innermost of its open blocks. Each new node takes the builder's line and flags."""

    keeps_unchecked = False  # whether `replay` leaves a node unchecked; that is right only on operands like its own

    def __init__(self, root: Block | None = None) -> None:
        self.open = [root or Block()]
        self.source: Source | None = None
        self.checked, self.reassoc, self.finite = True, False, False
        self._generalised: dict[Function, Function] = {}

    def imitate(self, node: Node) -> None:
        """Give new nodes the line and the flags of this one."""
        self.source, self.checked, self.reassoc, self.finite = node.source, node.checked, node.reassoc, node.finite

    @property
    def block(self) -> Block:
        return self.open[-1]

    @with_cleanup
    def inside(self, block: Block) -> Iterator[Block]:
        self.open.append(block)
        try:
            yield block
        finally:
            self.open.pop()

    def append(self, op: Op, inputs: Sequence[Value], attrs: Attrs, blocks: Sequence[Block] = ()) -> Node:
        node = Node(op, list(inputs), attrs, list(blocks), self.source, self.checked, self.reassoc, self.finite)
        self.block.nodes.append(node)
        return node

    def const(self, data: Any) -> Value:
        return self.emit(CONST, [], {"data": data})[0]

    def emit(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value]:
        results = op.results([value.type for value in inputs], attrs)
        tracking = max((value.type.tracking for value in inputs), default=Tracking.PLAIN)
        node = self.append(op, inputs, attrs)
        limit = attrs.get("tracking")  # an op with this attribute sets the tracking of its result
        device = attrs["device"] if "device" in attrs else None if limit == Tracking.PLAIN else _device_among(inputs)
        return [node.add_output(_tracked(type, tracking if limit is None else limit, device)) for type in results]

    def make_if(self, condition: Value, then: Block, otherwise: Block) -> list[Value]:
        node = self.append(IF, [condition], {}, [then, otherwise])
        return [node.add_output(join(a.type, b.type)) for a, b in zip(then.yields, otherwise.yields, strict=True)]

    def make_while(self, limit: Value, condition: Value, starts: Sequence[Value], body: Block) -> list[Value]:
        node = self.append(WHILE, [limit, condition, *starts], {}, [body])
        return [node.add_output(join(s.type, arg.type), arg.name) for s, arg in zip(starts, body.args[1:], strict=True)]

    def branch(self, condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
        """An `if` whose two blocks are what the `arms` build and return."""
        blocks = [Block(), Block()]
        for block, arm in zip(blocks, arms, strict=True):
            with self.inside(block):
                block.yields = list(arm())
        return self.make_if(condition, *blocks)

    def loop(
        self, limit: Value, condition: Value, starts: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """A `while`. `body(index, *carries)` returns `(condition, *carries)`, and runs until their types are stable."""
        types = [start.type.but() for start in starts]
        while True:
            with self.inside(loop_block(types)) as block:
                block.yields = list(body(*block.args))
            flows = zip(types, starts, block.yields[1:], strict=True)
            widened = [widen(type, start.type, yielded.type) for type, start, yielded in flows]
            if widened == types:
                return self.make_while(limit, condition, starts, block)
            types = widened

    def landing_pad(self, attrs: Attrs, body: Callable[[Value], Sequence[Value]]) -> Node:
        """An `on_error`, whose block is what `body(error)` builds and returns."""
        with self.inside(Block([Value(OBJECT, name="error")])) as block:
            block.yields = list(body(*block.args))
        return self.append(ON_ERROR, [], attrs, [block])

    def make_try(self, label: int, body: Block, handler: Block) -> list[Value]:
        node = self.append(TRY, [], {"label": label}, [body, handler])
        return [node.add_output(join(a.type, b.type)) for a, b in zip(body.yields, handler.yields, strict=True)]

    def try_(
        self,
        label: int,
        body: Callable[[], Sequence[Value]],
        handler: Callable[..., Sequence[Value]],
        state: Sequence[Descriptor] = (),
    ) -> list[Value]:
        """A `try`. `handler` takes what the pads to `label` yield, or values like `state` if there is no such pad."""
        with self.inside(Block()) as first:
            first.yields = list(body())
        unreachable = Block([Value(with_any_sizes(type)) for type in state])
        with self.inside(handler_block(label, first) if any(pads_to(label, first)) else unreachable) as second:
            second.yields = list(handler(*second.args))
        return self.make_try(label, first, second)

    def make_call(self, callee: Function, operands: Sequence[Value]) -> list[Value]:
        results = callee.results_for([value.type for value in operands])
        tracking = max((value.type.tracking for value in operands), default=Tracking.PLAIN)
        node, device = self.append(CALL, operands, {"callee": callee}), _device_among(operands)
        return [node.add_output(_tracked(x, max(x.tracking, tracking), x.device or device)) for x in results]

    def make_exact_call(self, callee: Function, operands: Sequence[Value]) -> list[Value]:
        """A call of a function that was built for the trackings of these operands, so its results are as declared."""
        node = self.append(CALL, operands, {"callee": callee})
        return list(map(node.add_output, callee.results_for([value.type for value in operands])))

    def define(self, function: Function, body: Callable[..., Sequence[Value]]) -> Function:
        """Fill a declared function with what `body(*arguments)` builds and returns."""
        with self.inside(function.body) as block:
            block.yields = list(body(*block.args))
        return function

    def replay(self, block: Block, args: Sequence[Value], outer: dict[Value, Value] | None = None) -> list[Value]:
        """Build the nodes of `block` again on other arguments, trusting none of its descriptors."""
        values = {} if outer is None else outer
        values.update(zip(block.args, args, strict=True))
        for node in block.nodes:
            self.source, count = node.source or self.source, len(self.block.nodes)
            values.update(zip(node.outputs, self.replay_node(node, values), strict=True))
            if len(self.block.nodes) > count and (copy := self.block.nodes[-1]).op is node.op:
                copy.source = node.source or copy.source
                copy.reassoc, copy.finite = copy.reassoc or node.reassoc, copy.finite or node.finite
                copy.recomputed = node.recomputed
                copy.checked = copy.checked and (node.checked or not self.keeps_unchecked)
        return rename(block.yields, values)

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        if node.blocks:
            return view_of(node).replay(self, values)
        inputs = rename(node.inputs, values)
        if node.op is not CALL:
            return self.emit(node.op, inputs, node.attrs)
        fits = callee_of(node).accepts([value.type for value in inputs])
        return self.make_call(callee_of(node) if fits else self._generalise(callee_of(node)), inputs)

    def _generalise(self, function: Function) -> Function:
        """The same function for operands of any sizes."""
        if function not in self._generalised:
            signature = ([*map(with_any_sizes, types)] for types in (function.parameters, function.results))
            copy = self._generalised[function] = Function.declare(function.name, *signature)
            self.define(copy, lambda *args: self.replay(function.body, args))
        return self._generalised[function]


def loop_block(carries: Sequence[Descriptor]) -> Block:
    """An empty loop body with its arguments."""
    return Block([Value(weak(INT, sizes.fresh()), name="i"), *map(Value, carries)])


def handler_block(label: int, body: Block) -> Block:
    """An empty handler, with arguments for what the pads in `body` yield. Sizes that only `body` knows are unknown."""
    outer = sizes.atoms_of(*(dim for value in body.free_values() for dim in value.type.shape))

    def seen_outside(type: Descriptor) -> Descriptor:
        return type.keeping_sizes(lambda dim: sizes.is_fixed(dim) or sizes.atoms_of(dim) <= outer).with_symbols()

    columns = zip(*(pad.body.yields for pad in pads_to(label, body)), strict=True)
    return Block([Value(seen_outside(functools.reduce(join, (value.type for value in each)))) for each in columns])


def _device_among(values: Sequence[Value]) -> Any:
    for value in values:
        if value.type.device:
            return value.type.device
    return None


def _tracked(type: Descriptor, tracking: Tracking, device: Any) -> Descriptor:
    if type.kind is Kind.OBJECT or (
        type.kind is Kind.WEAK and (tracking < Tracking.GRADIENT or type.dtype.kind in "bi")
    ):
        tracking, device = Tracking.PLAIN, None  # a Python number is a Tensor only so as to keep a gradient
    elif type.dtype.kind not in "fc":
        tracking = min(tracking, Tracking.TENSOR)
    is_right = type.tracking == tracking and type.device is device
    return type if is_right else replace(type, tracking=tracking, device=device)
