"""Attempts: the only form of `try` that reverse mode has to know. One turns the error of a node into a value.

    %y, %finished, %error = try(label=ATTEMPT)
      body { on_error(to=ATTEMPT) { yield %e };  %factor = cholesky(%a);  yield %factor, True, no_error() }
      handler(%e) { yield placeholder, False, %e }

Only code that runs if it has finished reads `%y`. So its gradient is that of the node, and live bits do the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import CALL, INT, OBJECT, TRY, Block, Cost, Kind, Node, Try, Value, clone_node
from ...ops.primitives.exceptions import no_error
from ...ops.primitives.indexing import ALL, gather, index, key_operands, scatter, scatter_extreme, scatter_with, update
from ...ops.primitives.shapes import filled
from ...ops.staging.replacing import staged_for
from ...ops.staging.symbolic import Symbolic
from .outcomes import OutcomeBuilder

ATTEMPT = 2**31 - 1  # a label that capture never reaches
_SCATTERS = scatter, scatter_with, scatter_extreme


class AttemptResults(NamedTuple):
    results: Sequence[Value]
    finished: Value
    error: Value

    @classmethod
    def of(cls, outputs: Sequence[Value]) -> AttemptResults:
        return cls(outputs[:-2], *outputs[-2:])


def attempt(
    builder: OutcomeBuilder, nodes: Sequence[Node], results: Sequence[Value], label: int = ATTEMPT
) -> AttemptResults:
    """Move these nodes into a `try`, whose one pad yields only the error."""
    with builder.inside(Block()) as body:
        builder.landing_pad({"to": label}, lambda error: [error])
        body.nodes += nodes
        body.yields = [*results, builder.const(True), *builder.emit(no_error, [], {})]
    with builder.inside(Block([Value(OBJECT, name="error")])) as handler:
        handler.yields = [*(builder.placeholder(x.type) for x in results), builder.const(False), *handler.args]
    return AttemptResults.of(builder.make_try(label, body, handler))


def attempted_node(region: Node) -> Node | None:
    """The node of an attempt, as if it stood in the attempt's place and gave its results. None for any other region."""
    if region.op is not TRY or Try(region).label != ATTEMPT or len((body := Try(region).body).nodes) < 2:
        return None
    _, node, *constants = body.nodes
    is_whole = body.yields[: len(node.outputs)] == node.outputs and not any(each.reads() for each in constants)
    if not is_whole or node.blocks or node.op is CALL:
        return None
    return Node(node.op, node.inputs, node.attrs, [], node.source, outputs=region.outputs[: len(node.outputs)])


def needs_lowering(node: Node) -> bool:
    """Whether it is a `try`, other than an attempt that reverse mode can take as it is."""
    if node.op is not TRY:
        return False
    return Try(node).label != ATTEMPT or (gives_floats(node) and attempted_node(node) is None)


def gives_floats(node: Node) -> bool:
    return any(value.type.dtype.kind in "fc" for value in node.outputs)


def probe_of(node: Node) -> list[Node] | None:
    """Cheap nodes that raise whatever this one would, if there are such.

    The node itself can then run unchecked and outside the attempt, so a write stays in place, and a read stays cheap to
    make again.
    """
    op = node.op
    if op is update or op in _SCATTERS:
        return _staged(node, _probe_update if op is update else _probe_scatter)
    reads_list = any(value.type.kind is Kind.LIST for value in node.inputs)
    is_cheap = op.elementwise or op.cost <= Cost.MODERATE or reads_list
    is_repeatable = not (op.effect or op.warns or op.updates or op.communicates)
    return [clone_node(node, {})] if node.outputs and is_cheap and is_repeatable else None


def _staged(node: Node, probe: Callable[..., None]) -> list[Node]:
    with staged_for(node) as staging:
        probe(node, *map(Symbolic, node.inputs[:2]))
    return staging.block.nodes


def _probe_update(node: Node, base: Symbolic, new: Symbolic) -> None:
    part = index(base, *key_operands(node), key=node.attrs["key"])
    if part.ndim and ValueError in node.errors:
        update(filled(0, part.dtype, part.shape), new, key=(ALL,) * part.ndim)


def _probe_scatter(node: Node, base: Symbolic, new: Symbolic) -> None:
    """NumPy tests the shapes before the positions. All the writes of the first test go to one place."""
    _, _, *indices = map(Symbolic, node.inputs)
    one_place = filled(0, base.dtype, (*[1] * len(indices), *base.shape[len(indices) :]))
    node.op(one_place, new, *(filled(0, INT, each.shape) for each in indices), **node.attrs)
    gather(base, *indices)
