"""The versions of a leaf. A write under `no_grad`, or a host call, gives it a new value, but it stays the same leaf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.analysis.reachability import reachable
from tostatic_runtime.ir import Tracking, Value, sources_of
from tostatic_runtime.ops.primitives.conversion import overwrite

from ..control.reloads import RELOADED
from ..state.arrays import Traced
from ..state.trace import Trace


def _chain(value: Value) -> list[Value]:
    """A version and those before it, as far as no region lies between them."""
    found = [value]
    while (node := found[-1].producer) and node.op is overwrite:
        found.append(node.inputs[0])
    return found


def before_updates(value: Value) -> Value:
    """The oldest version, which the gradient of every later one reaches. It is looked for through finished regions."""
    value, sources = _chain(value)[-1], dict[Value, list[Value]]()

    def earlier(version: Value) -> list[Value] | None:
        if (node := version.producer) and version not in sources:
            sources.update({version: node.inputs[:1]} if node.op is overwrite else sources_of(node))
        return sources.get(version)

    oldest = reachable([value], earlier).difference(sources)
    return oldest.pop() if len(oldest) == 1 else value


def require_one_version(trace: Trace, leaves: Sequence[Traced], outputs: Sequence[Any]) -> None:
    """Restart without rereading these leaves after host calls, if their gradient would miss an earlier use.

        h = w * 2                       uses the `w` from before the loop
        for x in batches:
            ts.host_call(callback)      rereads `w`, so the loop carries it
            (h * w * x).sum().backward()

    The gradient is taken for the `w` that the loop carries, and so would miss the path through `h`.
    """
    shared = [leaf.buffer.path for leaf in leaves if leaf.buffer.path and leaf.buffer.is_published]
    blocks = list(dict.fromkeys(trace.open))
    loops = [k for k, block in enumerate(blocks) if k and block.args]
    if not (shared and loops):
        return
    before = {value for block in blocks[: loops[-1]] for node in block.nodes for value in node.outputs}
    before -= {version for leaf in leaves for version in _chain(leaf.value)}
    nodes = [node for block in blocks[loops[-1] :] for node in block.nodes]
    reached = active_values(nodes, [value for value in before if value.type.tracking is Tracking.GRADIENT])
    if any(isinstance(y, Traced) and y.value in reached for y in outputs):
        trace.require_specialised(*((RELOADED, path.label) for path in shared))
