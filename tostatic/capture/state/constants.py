"""Constant evaluation: computes a traced value during capture, when Python needs it and it depends on no input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tostatic_runtime.backends.interpreter import run_node
from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.errors import GradientError, HostCallCure, RunTimeValueError
from tostatic_runtime.ir import WHILE, Kind, Node, Value
from tostatic_runtime.ops.primitives.conversion import detach
from tostatic_runtime.ops.staging.symbolic import Staged

from .trace import Trace


def constant(trace: Trace, value: Value) -> Any:
    """The data of `value`, or None if it depends on an input, comes from a loop, or carries a gradient."""
    data = _evaluated(trace, value, through_loops=False)
    return None if data is None or carries_gradient(trace, value) else data


def _evaluated(trace: Trace, value: Value, *, through_loops: bool) -> Any:
    if value.type.kind is Kind.WEAK and isinstance(value.type.known, int):
        return value.type.known
    nodes = list(_unevaluated(trace, value))
    if value in trace.varying or (not through_loops and any(n.op is WHILE for node in nodes for n in node.walk())):
        return None
    for node in nodes:
        run_node(node, trace.constants)
    return trace.constants[value]


def require_constant(trace: Trace, value: Value, use: str, *, is_discrete: bool = False) -> Any:
    """The data of `value`, or a refusal.

    `is_discrete` says that it becomes an int or a bool, so no gradient is lost.
    """
    data = _evaluated(trace, value, through_loops=True)
    if data is None:
        name = trace.variable_holding(
            lambda held: isinstance(held, Staged) and getattr(held, "first_value", None) is value
        )
        named = f"`{name or value.name}`" if name or value.name else "a value"
        raise RunTimeValueError(
            f"Python needs {named} {use}, but it is known only when the program runs.",
            HostCallCure("keep it in NumPy operations, pass it as a Python number, or do this step in `ts.host_call`."),
            values=(value,),
        )
    if not is_discrete and carries_gradient(trace, value):
        raise GradientError(
            f"Python needs a value {use}, which would lose its gradient.",
            "keep it in NumPy operations, or use `ts.stop_gradient` if that is what you mean.",
        )
    return data


def carries_gradient(trace: Trace, value: Value) -> bool:
    if not (grad_enabled() and trace.may_need_gradient(value)):
        return False
    waiting, seen = [value] if trace.differentiated else [], {value}
    while waiting:
        source = waiting.pop()
        if source in trace.differentiated:
            trace.differentiated.add(value)  # where the next search can stop
            return True
        if source.producer and source.producer.op is not detach:
            reads = {read for read in source.producer.reads() if read.type.dtype.kind in "fc"} - seen
            waiting += reads
            seen |= reads
    return not value.type.stop_gradient


def _unevaluated(trace: Trace, value: Value) -> Iterator[Node]:
    """The nodes that `value` needs, in topological order. Stops early on finding that `value` is not constant."""
    path: list[tuple[Value, Iterator[Value]]] = [(value, iter([value]))]
    seen: set[Node] = set()
    while path:
        read = next(path[-1][1], None)
        if read is None:
            done = path.pop()[0].producer
            if path and done:
                yield done
        elif read not in trace.constants and read.producer not in seen:
            node = read.producer
            if node is None or read in trace.varying or any(inner.op.effect for inner in node.walk()):
                trace.varying.update(entry[0] for entry in path)
                return
            seen.add(node)
            path.append((read, iter(node.reads())))
