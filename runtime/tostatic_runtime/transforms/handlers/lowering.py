"""Lowers a `try`: each node that may fail is attempted, and what follows it runs under a test of how that went.

    %y = try(label=1)                             %ok = attempt { index(%a, %i) }
      body {                                      %b, %s = if(%ok)
        on_error(to=1) { yield %a }                 then { %b0 = update(%a, 0.0, %i);  yield %b0, sum(%b0) }
        %b0 = update(%a, 0.0, %i)                   else { yield %a, placeholder }
        yield sum(%b0) }                          %y = if(%ok)
      handler(%c) { yield max(%c) }                 then { yield %s }  else { yield max(%b) }

The block of a pad is copied to each failure that it covers. Nodes are otherwise moved, so their values stay as they
are, and so do the pads that lead further out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ...errors import GradientError
from ...ir import (
    BOOL,
    CALL,
    CALLER,
    IF,
    OBJECT,
    ON_ERROR,
    TRY,
    WHILE,
    Block,
    Descriptor,
    Dim,
    Function,
    If,
    LandingPad,
    Loop,
    Node,
    Try,
    Value,
    callee_of,
    clone_node,
    rename,
    rename_in,
    rewrite_nodes,
    weak,
)
from ...ir.exits import covers, each_with_cover, needs_cover
from ...ops.primitives.effects import HookView, hook
from ...passes.chains import join_reads, join_writes
from .attempts import AttemptResults, attempt, gives_floats, needs_lowering, probe_of
from .outcomes import Outcome, OutcomeBuilder
from .pads import catch_everything, cover_start, main_blocks, outline_pads

_DEEPEST_CHAIN = 8  # A block with more failures than this is lowered in halves, so that the branches nest shallowly.
_FUNCTION = -2  # the label of the `try` round a function's body, which is lowered at once


class TryLowering:
    """Rewrites `try` regions as branches on a status, which reverse mode can differentiate.

    A call under a `try` goes to a copy of its function that returns its error, made once for all the regions. This
    also serves loaded programs, unlike `ReturnedErrors` in capture, which returns Python state with the error.
    """

    def __init__(self) -> None:
        self._catching: dict[Function, Function] = {}

    def lower(self, node: Node) -> list[Node]:
        """The nodes to put in the place of a `try`. They define its results."""
        region = Try(node)
        _refuse_unknown_regions(region)
        while self._lower_inner(region.body) or outline_pads(region):
            pass
        has_hooks = any(each.op is hook for each in region.body.walk())
        for block in () if has_hooks else main_blocks(region.body):  # while each chain is still in one block
            join_writes(block)
            join_reads(block)
        return _StatusBuilder(self, region).nodes()

    def _lower_inner(self, body: Block) -> bool:
        blocks = [block for block in main_blocks(body) if any(map(needs_lowering, block.nodes))]
        for block in blocks:
            rewrite_nodes(
                block, lambda node: self.lower(node) if needs_lowering(node) else None, enters=lambda _: False
            )
        return bool(blocks)

    def catching(self, function: Function) -> Function:
        """A function that gives what an attempt of this one would, so that its stacks come back from a failure too."""
        if function not in self._catching:
            copy = function.body.clone({})
            own = {dim for x in function.parameters for dim in x.shape}
            results = [_with_sizes_among(own, type) for type in function.results]
            made = self._catching[function] = Function(function.name, Block(copy.args), [*results, weak(BOOL), OBJECT])
            catch_everything(copy, _FUNCTION)
            builder = OutcomeBuilder(copy.args)
            attempt(builder, copy.nodes, copy.yields, _FUNCTION)
            made.body.yields = builder.block.nodes[-1].outputs[:]
            made.body.nodes = self.lower(builder.block.nodes[-1])
        return self._catching[function]

    def original_of(self, function: Function) -> Function:
        """The function that this one catches the errors of, or else itself."""
        return next((original for original, made in self._catching.items() if made is function), function)

    @functools.cached_property
    def depth_probe(self) -> Function:
        """A function that returns at once, but counts as recursive. It fails where any call would go too deep."""
        probe, builder = Function.declare("depth_probe", [weak(BOOL)], []), OutcomeBuilder(())
        return builder.define(
            probe, lambda again: builder.branch(again, lambda: builder.make_call(probe, [again]), list)
        )


def _refuse_unknown_regions(region: Try) -> None:
    """Only branches and loops are lowered, so an error in any other region would pass its handler by."""
    unknown = [node for node in region.body.walk() if node.blocks and node.op not in (IF, WHILE, TRY, ON_ERROR, hook)]
    if not unknown:
        return
    pads = {pad.node for pad in region.pads}
    leading_here = pads.union(node for node, pad in covers(region.body) if pad in pads)
    for node in unknown:
        if not leading_here.isdisjoint(node.walk()):
            cause = f"A gradient passes through this `try`, whose handler takes errors from inside `{node}`."
            error = GradientError(cause, "move that step outside the `try`.")
            error.source = node.source or region.node.source
            raise error


def _with_sizes_among(known: set[Dim], type: Descriptor) -> Descriptor:
    """Forget each run-time size that is not `known`, since no placeholder could be given it."""
    return type.keeping_sizes(lambda dim: isinstance(dim, int) or dim in known).with_symbols()


class _StatusBuilder(OutcomeBuilder):
    def __init__(self, functions: TryLowering, region: Try) -> None:
        super().__init__(region.node.reads())
        self.functions, self.region = functions, region
        self.renamed: dict[Value, Value] = {}
        self.failing: set[Node] = set()  # the nodes whose errors come to this `try`, and the regions around them
        self.covers: dict[Node, LandingPad] = {}
        self._find_failures(region.body, dict(each_with_cover(region.body)))

    def _find_failures(self, block: Block, pads: dict[Node, Node | None]) -> bool:
        for node in block.nodes:
            if node.op in (IF, WHILE) and any([self._find_failures(inner, pads) for inner in node.blocks]):
                self.failing.add(node)
            elif (pad := pads[node]) and self._is_own_pad(pad) and needs_cover(node):
                self.failing.add(node)
                self.covers[node] = LandingPad(pad)
        return not self.failing.isdisjoint(block.nodes)

    def _is_own_pad(self, node: Node) -> bool:
        return node.op is ON_ERROR and LandingPad(node).label == self.region.label

    def nodes(self) -> list[Node]:
        region = self.region
        self._shield_last_pads(region.body)
        with self.inside(Block()) as block:
            end = self._run(region.body.nodes, region.body.yields)
        self.source = region.node.source
        if any(node.op is ON_ERROR for node in block.nodes):  # which must not come to cover what follows the `try`
            end = self.meet(self.const(True), [block, Block()], [end, Outcome()])
        else:
            self.block.nodes += block.nodes
        assert end.values is not None
        if end.state is None:
            self.redefine(region.results, end.values)
        else:
            assert end.finished
            self.define_by_branch(region.results, end.finished, Block([], [], [*end.values]), self._handler(end.state))
        return self.block.nodes

    def _shield_last_pads(self, body: Block) -> None:
        """Keep every value in scope after the last failure, if there are pads there for an outer `try`.

        Such pads come from an `else` clause. Capture may fill them after this lowering, with any value of the body.
        """
        count = max((k + 1 for k, node in enumerate(body.nodes) if node in self.failing), default=0)
        head, tail = Block(nodes=body.nodes[:count]), Block(nodes=body.nodes[count:])
        labels = {LandingPad(node).label for node in tail.walk() if node.op is ON_ERROR}
        if labels - {CALLER, self.region.label}:
            copies = {value: Value(value.type, value.producer, value.name) for value in head.own_values()}
            for node in head.nodes:
                node.outputs = rename(node.outputs, copies)
            rename_in(head, copies)
            with self.inside(head):
                self.redefine(list(copies), list(copies.values()))
            body.nodes = [*head.nodes, *tail.nodes]

    def _handler(self, state: Sequence[Value]) -> Block:
        handler = self.region.handler
        cover_start(handler, {"to": CALLER}, lambda error: [])
        with self.inside(Block()) as arm:
            self.redefine(handler.args, state)
        arm.nodes, arm.yields = [*arm.nodes, *handler.nodes], handler.yields
        return arm

    def _replace(self, originals: Sequence[Value], values: Sequence[Value]) -> None:
        """Make later nodes read `values` in the place of `originals`.

        An original with a tracking stays defined, as dead code, since capture may have assumed that tracking.
        """
        kept = {old: new for old, new in zip(originals, values, strict=True) if old.type.tracking}
        self.redefine(list(kept), list(kept.values()))
        self.renamed.update(zip(originals, values, strict=True))

    def _place(self, node: Node) -> None:
        """Append a node that cannot come to this `try`, less the pads in it that cover nothing."""
        if not self._is_own_pad(node):
            for block in (block for inner in node.blocks if node.op in (IF, WHILE) for block in main_blocks(inner)):
                block.nodes = [each for each in block.nodes if not self._is_own_pad(each)]
            self._rename(node)
            is_parted = node.op is hook and HookView(node).operand not in self.block.own_values()
            self._refuse_hook(node) if is_parted else self.block.nodes.append(node)

    def _refuse_hook(self, node: Node) -> None:
        """Stage a refusal in the place of a hook that has left its value's block, where reverse mode would miss it.

        To raise at once would leave the program half rewritten.
        """
        error = GradientError(
            "Inside this `try`, something may fail between a Tensor's making and its hook.",
            "register the hook on `x * 1`, or outside the `try`.",
        )
        error.source = self.source = node.source
        self.raise_when_reached(error)

    def _rename(self, node: Node) -> None:
        rename_in(Block(nodes=[node]), self.renamed)
        for call in (each for each in node.walk() if each.op is CALL and self.renamed):
            if not callee_of(call).accepts([value.type for value in call.inputs]):
                call.attrs = {"callee": self._generalise(callee_of(call))}

    def _run(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> Outcome:
        """Lower some nodes of one block. The outcome's values stand for `wanted`."""
        if cut := self._cut(nodes):
            head, cover = nodes[:cut], [node for node in nodes[:cut] if node.op is ON_ERROR][-1:]
            tail, own = [*filter(self._is_own_pad, cover), *nodes[cut:]], set(Block(nodes=[*head]).own_values())
            passed = [value for value in Block([], tail, [*wanted]).free_values() if value in own]
            first = self._run(head, passed)
            return self._then(first, lambda values: self.renamed.update(zip(passed, values, strict=True)), tail, wanted)
        for k, node in enumerate(nodes):
            if node in self.failing:
                self.source = node.source
                return (self._region if node.blocks else self._node)(node, nodes[k + 1 :], wanted)
            self._place(node)
        return Outcome(rename(wanted, self.renamed))

    def _cut(self, nodes: Sequence[Node]) -> int | None:
        """Where to halve a long run. A pad that leads further out stays with all that it covers."""
        starts, foreign = list[int](), None
        for k, node in enumerate(nodes):
            if node.op is ON_ERROR:
                foreign = None if self._is_own_pad(node) else k
            elif node in self.failing:
                starts.append(k if foreign is None else foreign)
        is_long = len(starts) > _DEEPEST_CHAIN and starts[len(starts) // 2] > starts[0]
        return starts[len(starts) // 2] if is_long else None

    def _then(
        self,
        first: Outcome,
        receive: Callable[[Sequence[Value]], None],
        rest: Sequence[Node],
        wanted: Sequence[Value],
        cover: LandingPad | None = None,
    ) -> Outcome:
        """Go on with `rest` if `first` has finished. With a `cover`, its state is an error that is to land there."""
        assert first.values is not None and first.state is not None and first.finished
        source = self.source
        with self.inside(Block()) as failed:
            state = self._land(cover, *first.state) if cover else first.state
        with self.inside(Block()) as finished:
            receive(first.values)
            end = self._run(rest, wanted)
        self.source = source
        return self.meet(first.finished, [finished, failed], [end, Outcome(None, state)])

    def _land(self, pad: LandingPad, error: Value) -> list[Value]:
        values = {value: self.renamed.get(value, value) for value in pad.body.free_values()} | {pad.error: error}
        self.block.nodes += [clone_node(node, values) for node in pad.body.nodes]
        return rename(pad.body.yields, values)

    def _region(self, node: Node, rest: Sequence[Node], wanted: Sequence[Value]) -> Outcome:
        node.inputs, ends = rename(node.inputs, self.renamed), []
        for block in node.blocks:
            nodes, block.nodes = block.nodes, []
            with self.inside(block):
                ends.append(self._run(nodes, block.yields))
        self.source = node.source
        if node.op is WHILE:
            return self._then(self.stop_at_failure(Loop(node), *ends), lambda values: None, rest, wanted)
        first = self.meet(If(node).condition, node.blocks, ends)
        return self._then(first, functools.partial(self._replace, node.outputs), rest, wanted)

    def _node(self, node: Node, rest: Sequence[Node], wanted: Sequence[Value]) -> Outcome:
        self._rename(node)
        outputs: Sequence[Value] = node.outputs
        if node.op is CALL and gives_floats(node):
            if node.checked and callee_of(node).is_recursive:
                return self._probe_depth(node, rest, wanted)
            return self._after(self._call(node), functools.partial(self._replace, outputs), node, rest, wanted)
        if probe := probe_of(node):
            node.checked, outputs, rest = False, [], [node, *rest]
            self.failing.remove(node)
        made = attempt(self, probe or [node], outputs)
        return self._after(
            made, lambda values: self.renamed.update(zip(outputs, values, strict=True)), node, rest, wanted
        )

    def _after(
        self,
        made: AttemptResults,
        receive: Callable[[Sequence[Value]], None],
        node: Node,
        rest: Sequence[Node],
        wanted: Sequence[Value],
    ) -> Outcome:
        return self._then(Outcome(made.results, [made.error], made.finished), receive, rest, wanted, self.covers[node])

    def _probe_depth(self, call: Node, rest: Sequence[Node], wanted: Sequence[Value]) -> Outcome:
        probe = Node(CALL, [self.const(False)], {"callee": self.functions.depth_probe}, [], call.source)
        call.checked = False
        return self._after(attempt(self, [probe], []), lambda values: None, call, [call, *rest], wanted)

    def _call(self, call: Node) -> AttemptResults:
        callee = self.functions.catching(callee_of(call))
        node = self.append(CALL, call.inputs, {"callee": callee})
        types = callee.results_for([value.type for value in call.inputs])
        kept = [
            new.but(tracking=old.type.tracking, device=old.type.device)
            for new, old in zip(types, call.outputs, strict=False)
        ]
        return AttemptResults.of([node.add_output(type) for type in [*kept, *types[len(kept) :]]])
