"""Constants, casts, ufuncs and checks."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from ....ir import Dim, Kind, Node, sizes
from .. import arithmetic, boundary
from ..arithmetic import Operation
from ..arrays import Array, Uniform, applied
from ..boundary import require
from ..elements import literal
from ..frame import Frame, Held
from ..values import BOOL, F64, I64, Value
from .broadcasting import common_shape, operand
from .products import accumulated
from .reductions import extreme
from .registry import ANY_ELEMENTWISE, rule

# The instruction that tells of an overflow, and the op on sizes.
_ON_INTEGERS: dict[str, tuple[str, Callable[..., Dim]]] = {
    "add": ("sadd", operator.add),
    "subtract": ("ssub", operator.sub),
    "multiply": ("smul", operator.mul),
    "negative": ("ssub", operator.neg),
}


@rule("const")
def _const(frame: Frame, node: Node) -> Held:
    data = np.asarray(node.attrs["data"], node.output.type.dtype)
    if data.size == 1:
        return Array(data.shape, Uniform(literal(frame.fn, data.dtype, data.reshape(())), data.dtype))
    return boundary.borrowed(
        frame, boundary.constant(frame, np.require(data, None, ["C", "A"])), data.dtype, data.shape
    )


@rule("check")
def _check(frame: Frame, node: Node) -> list[Held]:
    """Its kernel only formats the message, so it is called back for that alone."""
    boundary.settle(frame, node.inputs, "an error message may show it")
    with frame.fn.when(frame.register(node.inputs[0]).eq(0), unlikely=True):
        boundary.invoke(frame, node)
        frame.fn.unreachable()
    return []


def _operation(node: Node) -> Operation | None:
    dtypes = [value.type.dtype for value in node.inputs]
    if node.op.name == "cast":
        return arithmetic.conversion(dtypes[0], node.output.type.dtype)
    if node.op.name == "part_of":
        return arithmetic.operation("imag" if node.attrs["imaginary"] else "real", dtypes)
    if node.op.name == "power" and dtypes[0].kind == "f" and node.output.type.shape and not node.inputs[1].type.shape:
        return arithmetic.operation("power_of_array", dtypes)
    return arithmetic.operation(node.op.name, dtypes)


def _can_cast(node: Node) -> bool:
    source, result = node.inputs[0].type, node.output.type
    drops_python_imaginary = Kind.WEAK in (source.kind, result.kind) and source.dtype.kind == "c" != result.dtype.kind
    return source.dtype == result.dtype or (_operation(node) is not None and not drops_python_imaginary)


@rule("cast", when=_can_cast)
def _cast(frame: Frame, node: Node) -> Held:
    (x,), dtype = node.inputs, node.output.type.dtype
    if x.type.dtype == dtype:
        return frame.values[x]
    if node.errors:
        number, limits = frame.register(x), np.iinfo(dtype)
        if number.type.kind == "f":
            whole = frame.fn.intrinsic("trunc", number.cast(F64))
            require(frame, (whole >= float(limits.min)) & (whole < float(limits.max + 1)))
        else:
            own = np.iinfo(x.type.dtype)
            require(frame, (number >= max(limits.min, own.min)) & (number <= min(limits.max, own.max)))
    return _elementwise(frame, node)


@rule(ANY_ELEMENTWISE, "part_of", when=_operation)
def _elementwise(frame: Frame, node: Node) -> Held:
    operation, type = _operation(node), node.output.type
    assert operation is not None
    if not type.shape:
        return _scalar(frame, node, operation)
    if operation.name == "add" and (total := accumulated(frame, node)):
        return total
    shape = common_shape(frame, [frame.array(value).shape for value in node.inputs])
    operands = [operand(frame, value, shape) for value in node.inputs]
    if operation.name == "power" and type.dtype.kind == "i" and node.errors:
        lowest = frame.register_at(extreme(frame, operands[1], "minimum"))
        require(frame, lowest >= 0, {node.inputs[1]: lowest})
        operands = [operand(frame, value, shape) for value in node.inputs]
    result = applied(operation, type.dtype, *operands)
    if all(isinstance(array.term, Uniform) for array in operands):
        return Array(shape, Uniform(frame.element_at(result), type.dtype))
    return result


def _scalar(frame: Frame, node: Node, operation: Operation) -> Held:
    operands, type, extents = [frame.element(value) for value in node.inputs], node.output.type, frame.extents
    if type.dtype.kind == "i" and operation.name == "power" and node.errors:
        require(frame, frame.register(node.inputs[1]) >= 0)
    if operation.name in _ON_INTEGERS and type.dtype == np.int64 and type.known is not None:
        instruction, on_sizes = _ON_INTEGERS[operation.name]
        size = on_sizes(*map(frame.dim, node.inputs))
        if sizes.is_short(size):  # or else it is named by its register
            size = extents.define(type.known, size)
        if node.errors and not extents.is_modest(size):
            return _exact(frame, instruction, [frame.register(value) for value in node.inputs])
    if operation.name == "equal" and all(x.type.dtype == np.int64 for x in node.inputs):
        return frame.fn.value(extents.equal(*map(frame.dim, node.inputs)))
    if operation.name in ("maximum", "minimum") and type.dtype == np.int64 and type.known is not None:
        size = getattr(extents, operation.name)(*map(frame.dim, node.inputs))
        return extents.value(extents.define(type.known, size))
    return (operation.scalar or operation.emit)(*operands)


def _exact(frame: Frame, instruction: str, operands: list[Value]) -> Value:
    """Arithmetic on Python ints, which raises where an int64 would wrap."""
    fn, callee = frame.fn, f"llvm.{instruction}.with.overflow.i64"
    a, b = [fn.value(0), *operands][-2:]
    fn.module.declarations[callee] = f"declare {{i64, i1}} @{callee}(i64, i64)"
    pair = f"{{i64, i1}} {fn.pure(I64, f'call {{i64, i1}} @{callee}({a}, {b})').text}"
    require(frame, ~fn.pure(BOOL, f"extractvalue {pair}, 1"))
    return fn.pure(I64, f"extractvalue {pair}, 0")
