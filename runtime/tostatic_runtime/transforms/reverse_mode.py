"""The pipeline of reverse mode: normalise, differentiate, plan and materialize the residuals, and checkpoint."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ..analysis.nesting import Nesting
from ..ir import Block, Node, Program, Value, rename
from ..ir.rewriter import rename_in, take_as_arguments
from ..passes import remove_dead_code
from .normal_form import NormalForm
from .remat.checkpoints import Checkpoints
from .remat.marked import recompute_marked
from .remat.report import describe_marked, describe_residuals
from .residual_nodes import REQUESTS, reversal_of
from .residuals.materialize import materialize
from .residuals.parts import small_parts
from .residuals.planning import ResidualPlanner
from .residuals.storage import ResidualStorage
from .vjp.reverse import Gradient, vjp


class ReverseMode:
    """Builds backward code for the nodes of some top-level blocks, and adds to those what that code needs.

    All the backward code that one instance builds shares one plan, and so one set of stacks. It is right as
    it stands, and within the budget once `finish` has been called.
    """

    def __init__(
        self,
        top: Sequence[Block],
        sources: Collection[Value],
        copied: Collection[Value] = (),
        budget: float | None = None,
    ) -> None:
        """Gradients are for `sources`. A step scope has to copy the `copied` inputs, if backward code reads them."""
        self._top = top
        self.marked: dict[Value, None] = {}  # the top-level values that backward code computes again
        self._normal_form = NormalForm(top, sources)
        # A hook must see every gradient of its value, so then no gradient may take a short cut round a value.
        self._may_bypass = not self._normal_form.has_inner_hooks()
        if self._may_bypass:
            self._normal_form.join_subscripts()
        self._nesting = Nesting(top, self._normal_form.recursions)
        self._planner = ResidualPlanner(self._nesting, small_parts(top, copied), reads_back=self._may_bypass)
        self._storage = ResidualStorage(self._nesting)
        self.checkpoints = Checkpoints(self._storage, top, budget if self._may_bypass else math.inf)

    def pull_back(
        self,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Value, Gradient]],
        against: Sequence[Value],
        into: Block,
        *,
        gives_masks: bool,
    ) -> list[Gradient | None]:
        """Append backward code to a block. Gives the gradient of each of `against`, or None if no path reaches it."""
        nodes = self._normal_form.in_place_of(nodes)
        backward, gradients = vjp(self._nesting, nodes, seeds, against, may_bypass=self._may_bypass)
        if not gives_masks:
            gradients = [gradient and gradient._replace(used=None) for gradient in gradients]
        backward.yields = results = [value for gradient in gradients for value in gradient or () if value]
        if any(node.blocks or node.op in REQUESTS for node in backward.nodes):
            for body in Program("backward", backward).bodies:
                remove_dead_code(body)  # so that nothing is kept for code that will not run
            self._materialize(backward, into)
        if self._may_bypass:
            self.marked |= dict.fromkeys(recompute_marked(backward, self._top, against))
        into.nodes += backward.nodes
        final = dict(zip(results, backward.yields, strict=True))
        return [gradient and Gradient._make(value and final[value] for value in gradient) for gradient in gradients]

    def _materialize(self, backward: Block, into: Block) -> None:
        plan, checkpoints = self._planner.plan_for(backward), self.checkpoints
        regions = (found.forward for found in map(reversal_of, backward.walk()) if found)
        outermost = {node for block in self._top for node in block.nodes}
        checkpoints.choose([node for node in regions if node in outermost], self._planner)
        for site in materialize(backward, plan, self._storage, checkpoints.loops):
            checkpoints.sites.append(site._replace(parent=into) if site.parent is backward else site)

    def finish(self) -> list[str]:
        """Checkpoint the loops. No dead code may have been removed meanwhile. Gives notes for `.explain()`."""
        self.checkpoints.apply()
        return [
            *describe_marked(self.marked),
            *describe_residuals(self._nesting, self._planner.plan, self.checkpoints),
        ]


def pull_back_inside(
    block: Block, seeds: Sequence[tuple[Value, Gradient]], against: Sequence[Value]
) -> list[Gradient | None]:
    """Append to a block the backward code of its own nodes. The values that it reads from outside count as inputs."""
    outer, count = [value for value in block.free_values() if value.constant is None], len(block.args)
    inner = dict(zip(outer, take_as_arguments(block, outer), strict=True))
    seeds, against = [(inner.get(value, value), g) for value, g in seeds], rename(against, inner)
    reverse = ReverseMode([block], against)
    found = reverse.pull_back(block.nodes[:], seeds, against, block, gives_masks=False)
    reverse.finish()
    del block.args[count:]
    rename_in(block, back := {arg: value for value, arg in inner.items()})
    return [g and g._replace(value=back.get(g.value, g.value)) for g in found]
