"""Constants, casts, ufuncs and checks."""

from __future__ import annotations

import numpy as np

from .....analysis.integers import has_polynomial, polynomial
from .....ir import BOOL, CONST, FLOAT, INT, Kind, Node
from .....ops.primitives import effects, elementwise
from .....ops.primitives.conversion import cast
from .....ops.primitives.parts import part_of
from ...ir.arrays import LazyArray, whole
from ...ir.expressions import (
    Apply,
    Condition,
    Expr,
    Ownership,
    Uniform,
    all_of,
    apply,
    as_expr,
    converted,
    equal,
    immediate,
    integer,
)
from ...ir.statements import ConstantArray, Passed
from ...machine import Machine
from ..checks import require
from ..host import for_host
from ..scope import BlockScope
from .broadcasting import common_shape, operand
from .reductions import reduce_all
from .registry import ANY_ELEMENTWISE, rule


@rule(CONST)
def _const(scope: BlockScope, node: Node) -> LazyArray:
    data = np.asarray(node.attrs["data"], node.output.type.dtype)
    if data.size == 1:
        return LazyArray(data.shape, immediate(data, data.dtype))
    buffer = scope.builder.buffer(data.dtype, data.shape, Ownership.BORROWED)
    scope.builder.append(ConstantArray(buffer, np.require(data, None, ["C", "A"])))
    return whole(buffer)


@rule(effects.check)
def _check(scope: BlockScope, node: Node) -> list[Passed]:
    arguments = for_host(scope, node.inputs, "an error message may show it")
    scope.builder.check(converted(scope.scalar(node.inputs[0]), BOOL), node, arguments)
    return []


def _has_cast(node: Node, machine: Machine) -> bool:
    source, result = node.inputs[0].type, node.output.type
    drops_python_imaginary = Kind.WEAK in (source.kind, result.kind) and source.dtype.kind == "c" != result.dtype.kind
    converts = all(machine.cost("cast", [type.dtype]) is not None for type in (source, result))
    return source.dtype == result.dtype or (converts and not drops_python_imaginary)


@rule(cast, when=_has_cast)
def _cast(scope: BlockScope, node: Node) -> Passed:
    (x,), dtype = node.inputs, node.output.type.dtype
    if x.type.dtype == dtype:
        return scope.values[x]
    if node.errors:
        require(scope, _fits(scope.scalar(x), np.iinfo(dtype)), {x: scope.scalar(x)})
    return _elementwise(scope, node)


def _fits(number: Expr, limits: np.iinfo[np.int64]) -> Condition:
    if number.dtype.kind == "f":
        whole = apply("trunc", converted(number, FLOAT))
        low, beyond = (immediate(float(end), FLOAT) for end in (limits.min, limits.max + 1))
        return all_of(apply("greater_equal", whole, low), apply("less", whole, beyond))
    own = np.iinfo(number.dtype)
    low, high = (immediate(end, number.dtype) for end in (max(limits.min, own.min), min(limits.max, own.max)))
    return all_of(apply("greater_equal", number, low), apply("less_equal", number, high))


def _instruction(node: Node) -> str:
    if node.op is part_of:
        return "imag" if node.attrs["imaginary"] else "real"
    if node.op is elementwise.power and node.output.type.dtype.kind == "f" and node.output.type.shape:
        return "power" if node.inputs[1].type.shape else "power_of_array"
    return node.op.name


def _has_instruction(node: Node, machine: Machine) -> bool:
    return machine.cost(_instruction(node), [value.type.dtype for value in node.inputs]) is not None


@rule(ANY_ELEMENTWISE, part_of, when=_has_instruction)
def _elementwise(scope: BlockScope, node: Node) -> Passed:
    type = node.output.type
    if not type.shape:
        return scope.builder.let(_scalar(scope, node))
    shape = common_shape(scope, [scope.array(value).shape for value in node.inputs])
    operands = [operand(scope, value, shape) for value in node.inputs]
    if _may_have_negative_power(node):
        lowest = reduce_all(scope, operands[1], "minimum")
        require(scope, apply("greater_equal", lowest, immediate(0, lowest.dtype)), {node.inputs[1]: lowest})
    result = scope.mapped(_instruction(node), *operands, dtype=type.dtype)
    is_uniform = all(isinstance(array.expr, Uniform) for array in operands)
    return LazyArray(shape, scope.builder.let(result.expr)) if is_uniform else result


def _may_have_negative_power(node: Node) -> bool:
    return node.op is elementwise.power and node.output.type.dtype.kind == "i" and bool(node.errors)


def _scalar(scope: BlockScope, node: Node) -> Expr:
    op, type, operands = node.op, node.output.type, [scope.scalar(value) for value in node.inputs]
    if _may_have_negative_power(node):
        require(scope, apply("greater_equal", operands[1], immediate(0, operands[1].dtype)))
    if op is elementwise.equal and all(x.dtype == INT for x in operands):
        return as_expr(equal(*map(scope.dim, node.inputs)))
    if has_polynomial(node) and type.known is not None:
        if op in (elementwise.maximum, elementwise.minimum):
            choose = scope.builder.maximum if op is elementwise.maximum else scope.builder.minimum
            return integer(scope.sizes.define(type.known, choose(*map(scope.dim, node.inputs))))
        if op.on_integers:
            _follow_size(scope, node, operands)
    if node in scope.usage.unordered:
        return scope.compute("add_reassoc", *operands)
    instruction, dtypes = _instruction(node), [x.dtype for x in operands]
    is_special = scope.lowering.machine.cost(f"scalar_{instruction}", dtypes) is not None
    return scope.compute(f"scalar_{instruction}" if is_special else instruction, *operands, dtype=type.dtype)


def _follow_size(scope: BlockScope, node: Node, operands: list[Uniform]) -> None:
    """Keep the polynomial of an integer result. Arithmetic on Python ints raises where an int64 would wrap."""
    assert node.output.type.known is not None
    ranges = scope.builder.ranges
    if (size := polynomial(node, [*map(scope.dim, node.inputs)], ranges)) is not None:
        size = scope.sizes.define(node.output.type.known, size)
    if node.errors and (size is None or not ranges.cannot_overflow(size)):
        require(scope, Apply(f"{_instruction(node)}_fits", tuple(operands), BOOL))
