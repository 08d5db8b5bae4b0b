"""Puts a frozen function's program, inputs, weights and outputs together as an ONNX model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from tostatic_runtime import passes
from tostatic_runtime.archive.model import MAIN, Model, Variant
from tostatic_runtime.eager import Tensor
from tostatic_runtime.ir import INT, Dim, Kind, Program
from tostatic_runtime.signature import Input

from .arrays import length, reshape, shape
from .exits import without_exits
from .graph import GraphScope, Wire, add_node, constant, require_scalar, scope
from .outputs import flattened
from .translate import require_real, translate

OPSET, _IR_VERSION = 18, 8


def build(frozen: Model) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model, and the data of its large initializers by name, which protobuf may be unable to hold."""
    variant = _chosen_variant(frozen)
    program, names = flattened(replace(variant, program=without_exits(variant.program)))
    given = [tree.detail for tree in variant.signature.arguments.walk() if tree.sort == "input"]
    inputs, state = list(variant.signature.inputs), {}
    for k, each in enumerate(variant.signature.inputs):
        if each.state is not None:
            entry = frozen.state[each.state]
            inputs[k], state[k] = replace(each, name=entry.names[0]), entry.value
    weights: dict[str, Any] = {}
    return model_of(program, inputs, list(dict.fromkeys(given)), state, names, weights), weights


def _chosen_variant(frozen: Model) -> Variant:
    """That of the latest signature, in the mode that the Layer is in."""
    if MAIN not in frozen.methods and len(frozen.methods) > 1:
        raise ValueError(f"an ONNX model is one function: export one of the methods {', '.join(frozen.methods)}")
    method = frozen.methods.get(MAIN) or next(iter(frozen.methods.values()))
    for variant in method.variants:
        if frozen.mode in variant.modes:  # the first is for arguments in C order
            return variant
    raise ValueError(f"`{frozen.name}` was saved with no program for {frozen.mode} mode")


def model_of(
    program: Program,
    inputs: Sequence[Input],
    given: Sequence[int],
    state: dict[int, Any],
    names: Sequence[str],
    weights: dict[str, Any] | None = None,
) -> onnx.ModelProto:
    """`given` lists the inputs that are the graph's, in its order. `state` holds the data of the others."""
    program, taken = passes.optimize(program), set[str]()
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="tostatic", opset_import=opsets)
    model.graph.name = program.name
    with GraphScope(graph=model.graph, weights=weights).opened():
        wires = {k: Wire(_unique(inputs[k].name, taken), inputs[k].dtype) for k in given}
        labels = _declare_inputs(program, inputs, wires)
        for k, data in state.items():
            if inputs[k].kind is not Kind.OBJECT:
                wires[k] = constant(
                    data.numpy() if isinstance(data, Tensor) else data, name=_unique(inputs[k].name, taken)
                )
        results = translate(program, {program.inputs[k]: wire for k, wire in wires.items()})
        for name, value, result in zip(names, program.outputs, results, strict=True):
            sizes = [dim if isinstance(dim, int) else labels.get(dim) for dim in value.type.shape]
            _declare_output(Wire(_unique(name, taken), result.dtype), result, sizes)
    return model


def _unique(name: str, taken: set[str]) -> str:
    base = name.lstrip("%") or "value"  # the names of inner wires start with that
    found = next(free for k in itertools.count(1) if (free := base if k == 1 else f"{base}_{k}") not in taken)
    taken.add(found)
    return found


def _declare_inputs(program: Program, inputs: Sequence[Input], wires: dict[int, Wire]) -> dict[Dim, str]:
    """The name of each run-time size. A runtime need not check that the sizes of one name are equal, so we do."""
    labels: dict[Dim, str] = {}
    first: dict[str, tuple[Wire, int]] = {}
    for k, wire in wires.items():
        require_real(program.inputs[k])
        sizes = [f"{wire.name}_size{axis}" if dim is None else dim for axis, dim in enumerate(inputs[k].shape)]
        scope().graph.input.append(wire.declared(sizes))
        for axis, (label, dim) in enumerate(zip(sizes, program.inputs[k].type.shape, strict=True)):
            if isinstance(label, str) and first.setdefault(labels.setdefault(dim, label), (wire, axis)) != (wire, axis):
                same = length(wire, axis).equals(length(*first[labels[dim]]))
                require_scalar(same, f"ValueError: the sizes named {label} differ")
    return labels


def _declare_output(output: Wire, result: Wire, sizes: Sequence[int | str | None]) -> None:
    if passed := scope().passed:
        result = reshape(result, shape(result) * passed.cast(INT))
    add_node("Identity", [result], [output])
    scope().graph.output.append(output.declared(sizes))
