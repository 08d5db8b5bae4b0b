"""Says what a gradient keeps and what it recomputes, for `.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from ...analysis.nesting import Nesting
from ...errors import Source, in_units
from ...ir import Block, Loop, Node, Value
from ..residuals.planning import ResidualPlan
from .checkpoints import Checkpoints
from .draws import gives_state


def describe_residuals(nesting: Nesting, plan: ResidualPlan, checkpoints: Checkpoints) -> Iterator[str]:
    read = {value for loop in checkpoints.applied.values() for value in loop.replay.reads()}
    kept = [value for value, x in checkpoints.lasting.items() if x.stack in read]
    draws = {node: None for value in kept if (node := value.producer) and gives_state(node)}
    kept = [value for value in kept if value.producer not in draws]
    rows: list[tuple[str, Collection[Value], Callable[[Value], str]]] = [
        ("kept for each iteration", plan.stored, _in_full),
        ("read back from an array", plan.read_back.keys(), _in_full),
        ("recomputed from those", [value for value in plan.recomputed if value.type.dtype.kind in "fc"], _name),
        ("kept between snapshots too, since it cannot run twice", kept, _in_full),
        ("drawn again from a copy of its generator, if need be", [node.outputs[0] for node in draws], _in_full),
    ]
    loops: dict[Block, dict[str, list[str]]] = {loop.body: {} for loop in checkpoints.loops}
    for title, values, show in rows:
        for value in values:
            if body := next(filter(nesting.loop_of, nesting.path(nesting.block_of(value))), None):
                loops.setdefault(body, {}).setdefault(title, []).append(show(value))
    for loop in sorted((nesting.parent_op(body) for body in loops), key=lambda node: _line(node) or 0):
        yield f"the loop at {loop.source}"
        yield from (f"  {title}: {_listed(names)}" for title, names in loops[Loop(loop).body].items())
        yield f"  {_policy(Loop(loop), checkpoints)}"


def describe_marked(values: Collection[Value]) -> list[str]:
    lines: dict[Source | None, dict[str, None]] = {}
    for value in values:
        lines.setdefault(value.producer.source if value.producer else None, {})[_name(value)] = None
    return [f"recomputed at {line}, as `ts.checkpoint` asks: {', '.join(names)}" for line, names in lines.items()]


def _policy(loop: Loop, checkpoints: Checkpoints) -> str:
    if loop.node not in checkpoints.applied:
        return f"it takes no snapshots, since {checkpoints.why_not(loop)}"
    state = _listed([_in_full(x) for x in checkpoints.applied[loop.node].state if x.type.dtype.kind in "fc"])
    limit = in_units(checkpoints.allowance(loop))
    when = f"as `ts.checkpoint` asks, and within {limit}" if loop.node.recomputed else f"to stay within {limit}"
    return f"{when}, iterations may be recomputed from snapshots of {state or 'its counters'}"


def _line(node: Node | None) -> int | None:
    return node.source.line if node and node.source else None


def _name(value: Value) -> str:
    return value.name or (value.producer.op.label(value.producer.attrs) if value.producer else "a carry")


def _in_full(value: Value) -> str:
    line = None if value.name else _line(value.producer)
    return f"{_name(value)} {value.type}{f' of line {line}' if line else ''}"


def _listed(names: Collection[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n} times)" for name, n in Counter(sorted(names)).items())
