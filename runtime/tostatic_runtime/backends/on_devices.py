"""The back end of a program that has values on a device: the interpreter, with each node run where it belongs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..devices import Device, DeviceArray, on_host, placed
from ..devices.array import compute, fallback_of
from ..ir import CALL, Descriptor, Kind, Node, Op, Program, conform
from ..ops.primitives import lists
from ..ops.primitives.conversion import cast
from ..ops.primitives.draws import draw, redraw
from ..ops.primitives.effects import host
from ..ops.primitives.shapes import size
from ..ops.primitives.stores import load
from . import Executable
from .interpreter import call_kernel, entry_point, run_kernel

# These read no element, and so take an array wherever it is.
_BLIND = {size, lists.list_length, lists.list_has, lists.list_get, lists.list_put, lists.list_drop, lists.list_sizes}


def compile_for_devices(program: Program, outputs: Sequence[Descriptor]) -> Executable:
    """`outputs` are the descriptors from before `passes.optimize`, which does not keep track of devices."""
    run_body = entry_point(program, outputs, _run_node, _placed_copy)

    def run(*inputs: Any) -> tuple[Any, ...]:
        return run_body(*[_of_kind(x, value.type) for x, value in zip(inputs, program.inputs, strict=True)])

    nodes = [(node, device) for body in program.bodies for node in body.walk() if (device := _device_of(node))]
    places = " and ".join(dict.fromkeys(repr(device.name) for _, device in nodes)) or "the CPU"
    found = [fallback_of(n.op, [value.type for value in n.inputs], n.attrs, device) for n, device in nodes]
    return Executable(run, (f"ops run one by one on {places}", *dict.fromkeys(map(str, filter(None, found)))))


def _device_of(node: Node) -> Device | None:
    """Where it computes. Python numbers are the CPU's business, and so are host calls and random draws."""
    if node.blocks or node.op in _BLIND or node.op in (CALL, host, draw, redraw, load):
        return None
    return next((value.type.device for value in node.outputs if value.type.kind is not Kind.WEAK), None)


def _run_node(node: Node, operands: Sequence[Any]) -> list[Any]:
    device = _device_of(node)
    if device is None and node.op not in _BLIND:
        return run_kernel(node, list(map(on_host, operands)))
    results = call_kernel(node, functools.partial(_compute, node.op, device) if device else node.op.kernel, operands)
    return [_of_kind(data, value.type) for data, value in zip(results, node.outputs, strict=True)]


def _compute(op: Op, device: Device, /, *operands: Any, **attrs: Any) -> Any:
    return compute(op, operands, attrs, device)


def _of_kind(data: Any, type: Descriptor) -> Any:
    if type.kind is Kind.LIST:
        return tuple(data)
    if not isinstance(data, DeviceArray):
        return conform(data, type.kind)
    if type.kind is Kind.WEAK:
        return data.item()
    return data if data.kind is type.kind else DeviceArray(data.raw, data.device, data.dtype, type.kind)


def _placed_copy(data: Any, type: Descriptor) -> Any:
    """A result on its device, and on memory of its own."""
    if type.kind is Kind.LIST:
        return tuple(None if item is None else _placed_copy(item, type.item()) for item in data)
    if type.kind in (Kind.WEAK, Kind.OBJECT):
        return data
    return cast(placed(data, type.device), dtype=type.dtype, kind=type.kind)
