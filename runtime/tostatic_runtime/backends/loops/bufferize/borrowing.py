"""Finds the branch results and loop carries that can stay views of the arguments, with strides of their own."""

from __future__ import annotations

from collections.abc import Collection

from ....ir import Block, Kind, Node, Value, sources_of
from ....ops.primitives.indexing import ALL, index


def strided_joins(body: Block, strided: Collection[Value], written: Collection[Value]) -> set[Value]:
    """Those that are always views of arguments, and not always dense ones. `strided` are the arguments that are not."""
    sources = _sources(body)
    views = {value for value in [*body.args, *sources] if has_axes(value) and value not in written}
    while doubtful := {value for value in views if not views.issuperset(sources.get(value, ()))}:
        views -= doubtful
    found = {value for value in views if value in strided or (value.producer and _leaves_gaps(value.producer))}
    while reached := {value for value in views - found if not found.isdisjoint(sources.get(value, ()))}:
        found |= reached
    return found


def has_axes(value: Value) -> bool:
    return value.type.kind is Kind.ARRAY and bool(value.type.shape)


def _sources(body: Block) -> dict[Value, list[Value]]:
    """Each value that only shows the memory of others, with those."""
    sources: dict[Value, list[Value]] = {}
    for node in body.walk():
        sources |= {node.output: node.inputs[:1]} if node.op.restrides else sources_of(node)
    return sources


def _leaves_gaps(node: Node) -> bool:
    if node.op is not index:
        return node.op.restrides
    entries = [entry for entry in node.attrs["key"] if entry is not None]
    first, *rest = entries[next((k for k, entry in enumerate(entries) if type(entry) is tuple), 0) :] or [ALL]
    return type(first) is tuple and (first[2] not in (None, 1) or any(entry != ALL for entry in rest))
