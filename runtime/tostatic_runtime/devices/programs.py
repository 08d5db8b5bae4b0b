"""Devices in a program. Each value's descriptor names the device that it belongs to."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from ..errors import JoinError, located
from ..ir import CALL, Block, Builder, Node, Program, Tracking, Value, inline_calls, rewrite_nodes, sources_of
from ..ops.primitives.conversion import transfer
from ..ops.primitives.effects import host
from .device import Device, DeviceError, mixed_devices


class DeviceJoinError(JoinError, DeviceError):
    """Devices that meet on some paths only. Eager code may get by, so this is a refusal to convert."""


def uses_devices(program: Program) -> bool:
    return any(value.type.device for value in program.inputs) or any(n.op is transfer for n in _nodes(program))


def check_devices(program: Program) -> None:
    """Raise at the first line where Tensors of two devices meet."""
    for node in _nodes(program):
        for values in _meetings(node):
            devices = [v.type.device for v in values if v.type.device or v.type.tracking > Tracking.PLAIN]
            if len(distinct := list(dict.fromkeys(devices))) > 1:
                what = "A variable" if node.blocks else f"`{node.op.label(node.attrs)}`"
                error = mixed_devices(what, *distinct[:2])
                if node.blocks or node not in program.body.nodes:
                    raise DeviceJoinError(f"{error}.", "keep to one device on every path.", source=node.source)
                raise located(error, node.source)


def _nodes(program: Program) -> Iterator[Node]:
    return (node for body in program.bodies for node in body.walk())


def _meetings(node: Node) -> Iterable[Sequence[Value]]:
    """The groups of values that must be on one device: an op's operands, or all that sources_of into one value."""
    if not node.blocks:
        return [node.inputs] if node.outputs and node.op not in (host, CALL) else []
    return sources_of(node).values()


def with_all_tensors_on(program: Program, device: Device) -> Program:
    """A saved program, which names no device, for Tensors that are all on this one."""
    inputs = [Value(v.type.but(device=device if v.type.tracking else None), name=v.name) for v in program.inputs]
    builder = Builder(Block(inputs))
    builder.block.yields = builder.replay(with_new_tensors_on(inline_calls(program), device).body, inputs)
    return Program(program.name, builder.block)


def with_new_tensors_on(program: Program, device: Device) -> Program:
    """A saved program, with the Tensors that it makes from plain values moved to this device."""
    program = program.clone()
    for body in program.bodies:
        rewrite_nodes(body, functools.partial(_with_transfer, device))
    return program


def _with_transfer(device: Device, node: Node) -> list[Node] | None:
    if node.attrs.get("tracking", Tracking.PLAIN) == Tracking.PLAIN:
        return None
    move = Node(transfer, node.inputs, {"device": device}, source=node.source)
    node.inputs = [move.add_output(node.inputs[0].type)]
    return [move, node]
