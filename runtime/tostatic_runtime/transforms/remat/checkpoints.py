"""Checkpointing, the last stage of reverse mode. It edits forward and backward loops that have their stacks already.

A loop stores its residuals, as it would anyway, until it has spent its allowance. From then on it takes snapshots of
its carries instead (`snapshots.py`). The backward loop gets the missing residuals a window at a time, from a replay
that starts at a snapshot (`segments.py`). Say that 1,000 iterations leave room for 8 snapshots and windows of 30:

    forwards     stores 0-99, and ends with snapshots at 100, 228, ..., 996
    backwards    replays and reverses 996-999. The 128 from 868 do not fit, so it replays 30 at a time, with further
                 snapshots, and reverses 988-995, 958-987, and so on. Last it reverses 0-99 as they were stored.

To the loop around it, the snapshots of an inner loop are residuals like any others. The result has only branches, loops
and tensor arrays, so it can be differentiated again, batched or saved.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...ir import MAX_INT, Block, Loop, Node, Value, rename
from ...ops.primitives.memory import gradient_budget
from ..residuals.materialize import BackwardLoop
from ..residuals.planning import ResidualPlanner
from ..residuals.storage import KeptResult, ResidualStorage
from .choosing import INNER_SHARE, LoopChooser
from .draws import gives_state, is_large_draw, keep_draw
from .replay import KeptNodes, keep_results, new_staging, nodes_to_keep, replay_of, trim
from .schedule import stacked_bytes
from .segments import reverse_in_segments
from .snapshots import SnapshotLoop, add_snapshots, any_dropped

_DRAWS_SHARE = 8  # The results of large draws may together take this fraction of the budget, on top of it.


class Checkpoints:
    """Call `choose` before each materialization, and `apply` once after the last."""

    def __init__(self, storage: ResidualStorage, top: Sequence[Block], budget: float | None) -> None:
        """`budget` is in bytes; None for the default of the machine that runs the program."""
        self.loops: list[Loop] = []  # each before those inside it
        self.sites: list[BackwardLoop] = []
        self.lasting: dict[Value, KeptResult] = {}
        self.applied: dict[Node, SnapshotLoop] = {}
        self._storage, self._nesting, self._top, self._budget = storage, storage.nesting, top, budget
        self._original = {x for block in top for x in block.own_values() if x.constant is None}
        self._kept: dict[Node, KeptNodes] = {}  # for the replay of an iteration of each loop
        self._kept_in_nests: dict[Node, KeptNodes] = {}  # for that of each top-level region that has such a loop
        self._history_reads: dict[Node, dict[Value, Value]] = {}
        self._reasons: dict[Node, str] = {}
        self._seen: set[Node] = set()
        self._around: dict[Node, Node | None] = {}  # for each of the loops, the innermost other one that has it

    def choose(self, reversed_nodes: Sequence[Node], planner: ResidualPlanner) -> None:
        """Decide for the loops of those top-level nodes that are reversed for the first time."""
        nodes = [node for node in reversed_nodes if node not in self._seen]
        self._seen.update(nodes)
        decided = dict(
            LoopChooser(self._nesting, planner.plan.stored, self._budget, set(planner.always_stored)).decide(nodes)
        )
        self._reasons |= {node: reason for node, reason in decided.items() if reason}
        loops = [Loop(node) for node, reason in decided.items() if not reason]
        self.loops += loops
        self._history_reads |= {loop.node: planner.history_reads(loop) for loop in loops}
        self._keep_draws(loops)
        for loop in loops:
            regions = map(self._nesting.parent_op, self._nesting.path(loop.body)[1:])
            self._around[loop.node] = next(filter(self._around.__contains__, regions), None)
            entering = [*loop.args, *filter(self._nesting.is_inner, loop.body.free_values())]
            self._kept[loop.node] = self._keep(nodes_to_keep(loop.node, entering))
            if (nest := self._nesting.parent_op(self._nesting.path(loop.body)[-1])) not in self._kept_in_nests:
                self._kept_in_nests[nest] = self._keep(nodes_to_keep(nest))

    def _keep_draws(self, loops: Sequence[Loop]) -> None:
        nests = dict.fromkeys(self._nesting.parent_op(self._nesting.path(loop.body)[-1]) for loop in loops)
        kept = (node for nest in nests for node in nodes_to_keep(nest))
        draws = [node for node in kept if gives_state(node) or is_large_draw(node, self._budget)]
        for node in draws:
            share = functools.partial(self._share, _DRAWS_SHARE * len(draws))
            allowance = self._storage.at_top(self._nesting.block_of(node.outputs[0]), share)
            self.lasting |= keep_draw(self._storage, node, allowance)

    def _keep(self, nodes: Sequence[Node]) -> KeptNodes:
        for node in nodes:
            if self.lasting.keys().isdisjoint(node.outputs):
                self.lasting |= keep_results(self._storage, node)
        return {node: {x: self.lasting[x] for x in node.outputs if x in self.lasting} for node in nodes}

    def why_not(self, loop: Loop) -> str:
        path = self._nesting.path(loop.body)
        if self._nesting.recursion_of(loop.body):
            return "it is in a recursion"
        return self._reasons.get(loop.node) or self._reasons.get(self._nesting.parent_op(path[-1]), "it keeps nothing")

    def apply(self) -> None:
        self._storage.add_tallies(self.loops, stacked_bytes)
        for loop in reversed(self.loops):
            allowance = self._storage.at_top(loop.body, functools.partial(self._share, self._parts(loop)))
            kept, reads = self._kept[loop.node], self._history_reads[loop.node]
            self.applied[loop.node] = add_snapshots(self._storage, loop, kept, reads, allowance)
        for site in self.sites:
            regions = map(self._nesting.parent_op, self._nesting.path(site.forward.body))
            nest = [self.applied[node] for node in regions if node in self.applied]
            reverse_in_segments(site, nest[0], nest)

    def allowance(self, loop: Loop) -> int:
        """The bytes that one execution of a loop may take in this process."""
        return int(gradient_budget.kernel() if self._budget is None else self._budget) // self._parts(loop)

    def _share(self, parts: int) -> Any:
        given = {} if self._budget is None else {"given": min(int(self._budget), MAX_INT)}
        return gradient_budget(**given) // parts

    def _parts(self, loop: Loop) -> int:
        """What the budget is divided by. The loops that are side by side take equal shares."""
        outer = self._around[loop.node]
        siblings = sum(other is outer for other in self._around.values())
        return siblings * (INNER_SHARE * self._parts(Loop(outer)) if outer else 1)

    def dropped_flag(self, into: Block) -> Value:
        """Whether some loop has dropped residuals."""
        builder = new_staging(self.loops[0].node)
        with builder.active():
            flag = builder.lift(any_dropped(self.applied.values()))
        into.nodes += builder.block.nodes
        return flag

    def replay_inputs(self) -> list[Value]:
        """The top-level values that replays read."""
        return self._replay_for(self._refilled())[0].free_values() if self.loops else []

    def with_replay(self, backward: Block) -> Block:
        """A copy of backward code that first fills the stacks again, from the `replay_inputs` alone."""
        replay, stacks = self._replay_for([*filter(set(self._refilled()).__contains__, backward.free_values())])
        copy = backward.clone(dict(zip(stacks, replay.yields, strict=True)))
        copy.nodes[:0] = replay.nodes
        return copy

    def _refilled(self) -> list[Value]:
        """The stacks and counts that a replay of whole nests makes again. That is all but the results of effects."""
        effects = {node for kept in self._kept_in_nests.values() for node in kept}
        reads = [kept.stack for value, kept in self.lasting.items() if value.producer not in effects]
        return [*self._storage.results(), *reads]

    def _replay_for(self, wanted: Sequence[Value]) -> tuple[Block, list[Value]]:
        """A block that yields those of the values that come from checkpointed nests; and which they are."""
        nests, renamed, block = self._kept_in_nests, dict[Value, Value](), Block()
        for node in (node for top in self._top for node in top.nodes):
            if node in nests or (node.outputs and self._original.isdisjoint(node.outputs)):
                block.nodes += replay_of([node], nests.get(node, {}), renamed)
                for value in self._original.intersection(node.outputs):  # Later nests read these as they were saved.
                    del renamed[value]
        block.yields = rename(found := [value for value in wanted if value in renamed], renamed)
        trim(block)
        return block, found
