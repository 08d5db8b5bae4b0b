"""Devices in a program. Each value's descriptor names the device that it belongs to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..errors import JoinError, located
from ..ir import IF, WHILE, Block, Builder, Node, Program, Tracking, Value
from ..ops.primitives.conversion import transfer
from ..ops.primitives.effects import host
from .choice import op_name
from .device import Device, DeviceError, mixed_devices


class DeviceJoinError(JoinError, DeviceError):
    """Devices that meet on some paths only. Eager code may get by, so this is a refusal to convert."""


def uses_devices(program: Program) -> bool:
    return any(value.type.device for value in program.inputs) or any(n.op is transfer for n in program.body.walk())


def check_devices(program: Program) -> None:
    """Raise at the first line where Tensors of two devices meet."""
    for node in program.body.walk():
        for values in _meetings(node):
            devices = [v.type.device for v in values if v.type.device or v.type.tracking > Tracking.PLAIN]
            if len(distinct := list(dict.fromkeys(devices))) > 1:
                what = "A variable" if node.blocks else f"`{op_name(node.op, node.attrs)}`"
                error = mixed_devices(what, *distinct[:2])
                if node.blocks or node not in program.body.nodes:
                    raise DeviceJoinError(f"{error}.", "keep to one device on every path.", source=node.source)
                raise located(error, node.source)


def _meetings(node: Node) -> Iterator[Sequence[Value]]:
    if node.op is IF:
        yield from zip(*(block.yields for block in node.blocks), strict=True)
    elif node.op is WHILE:
        yield from zip(node.inputs[2:], node.blocks[0].yields[1:], strict=True)
    elif node.outputs and node.op is not host:
        yield node.inputs


def with_all_tensors_on(program: Program, device: Device) -> Program:
    """A saved program, which names no device, for Tensors that are all on this one."""
    inputs = [Value(v.type.but(device=device if v.type.tracking else None), name=v.name) for v in program.inputs]
    builder = Builder(Block(inputs))
    builder.block.yields = builder.replay(with_new_tensors_on(program, device).body, inputs)
    return Program(program.name, builder.block)


def with_new_tensors_on(program: Program, device: Device) -> Program:
    """A saved program, with the Tensors that it makes from plain values moved to this device."""
    program = program.clone()
    _move_new_tensors(program.body, device)
    return program


def _move_new_tensors(block: Block, device: Device) -> None:
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        for inner in node.blocks:
            _move_new_tensors(inner, device)
        if node.attrs.get("tracking", Tracking.PLAIN) > Tracking.PLAIN:
            move = Node(transfer, node.inputs, {"device": device}, source=node.source)
            node.inputs = [move.add_output(node.inputs[0].type)]
            block.nodes.append(move)
        block.nodes.append(node)
