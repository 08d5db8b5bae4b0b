"""Lowers `publish` and `reread` to host calls that copy, where buffer donation has not made them free."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..devices import on_host, placed
from ..eager import Tensor
from ..ir import CALL, Node, Program, Tracking, Value, rename_in, rewrite_nodes
from ..ops.primitives.barriers import publish, reread
from ..ops.primitives.conversion import transfer
from ..ops.primitives.effects import host
from ..ops.primitives.stores import expose


def publishes_of(program: Program) -> dict[int, Node]:
    """One `publish` for each input that has any, by its position."""
    return {node.attrs["position"]: node for body in program.bodies for node in body.walk() if node.op is publish}


def expose_memories(program: Program, donated: Collection[int]) -> None:
    """Mark each place after which the host may change a donated input. A recursive call may do that to any of them."""
    shared = [k for k in publishes_of(program) if k in donated]

    def with_marks(node: Node) -> list[Node] | None:
        positions = shared if node.op is CALL else [node.attrs["position"]] if node.op is publish else []
        return [*(Node(expose, [program.inputs[k]], source=node.source) for k in positions if k in donated), node]

    if shared:
        rewrite_nodes(program.body, with_marks)


def copy_at_barriers(program: Program, undonated: dict[int, Node]) -> None:
    """Lower the barrier ops that are left. The inputs in `undonated` are copied first, as their memory may change."""
    first, copies = [], {}
    for position, node in undonated.items():
        given = program.inputs[position]
        copies[given] = Value(given.type, name=given.name)
        first += _fetching(program.inputs[node.attrs["frame"]], node, copies[given])
    rename_in(program.body, copies)
    program.body.nodes[:0] = first
    for body in program.bodies:
        rewrite_nodes(body, _lowered)


def _lowered(node: Node) -> list[Node] | None:
    if node.op is reread:
        return _fetching(node.inputs[1], node, node.output)
    if node.op is not publish:
        return None
    attrs = {"fn": _named(_copy_out, node), "returns": ()}
    return [Node(host, node.inputs, attrs, source=node.source)] if node.attrs["is_stale"] else []


def _fetching(frame: Value, barrier: Node, result: Value) -> list[Node]:
    """The nodes that define `result` as a copy of the caller's array."""
    on_cpu = result.type.but(tracking=Tracking.PLAIN, device=None)
    nodes = [Node(host, [frame], {"fn": _named(_copy_in, barrier), "returns": (on_cpu,)}, source=barrier.source)]
    if device := result.type.device:
        nodes.append(Node(transfer, [nodes[0].add_output(on_cpu)], {"device": device}, source=barrier.source))
    nodes[-1].outputs, result.producer = [result], nodes[-1]
    return nodes


def _named(copy: Any, barrier: Node) -> Any:
    return functools.update_wrapper(functools.partial(copy, barrier.attrs["item"]), copy)


def _copy_out(item: int, new: Any, frame: Sequence[Any]) -> tuple[()]:
    target = frame[item]
    if isinstance(target, Tensor) and target._device:
        target._data._assign(placed(new, target._device))
    else:
        np.copyto(target._data if isinstance(target, Tensor) else target, new)
    return ()


def _copy_in(item: int, frame: Sequence[Any]) -> tuple[Any]:
    source = frame[item]
    return (np.array(on_host(source._data) if isinstance(source, Tensor) else source, order="C"),)
