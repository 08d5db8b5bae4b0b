"""The loop IR as text, for people and tests."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from ....ir import DType, Node, Size, computed
from .arrays import LazyArray
from .expressions import Access, Apply, Buffer, Immediate, Ownership, Polynomial, Scalar
from .statements import (
    Allocate,
    Binding,
    Body,
    CallHost,
    CallProcedure,
    Check,
    Conditional,
    ConstantArray,
    CountWork,
    ErrorPath,
    Fallible,
    For,
    Free,
    FusedKernel,
    Intrinsic,
    Let,
    MatMul,
    Operand,
    Procedure,
    Retain,
    Safepoint,
    Stage,
    Statement,
    StoreElement,
    TryCatch,
    Unshare,
)


def show_procedure(procedure: Procedure) -> str:
    return f"procedure {procedure.name}({_bindings(procedure.body.arguments)}):\n{_body(procedure.body, 'return')}"


def show_statement(statement: Statement) -> str:
    defined = _bindings(statement.bindings())
    text = f"{defined} = {_right_side(statement)}" if defined else _right_side(statement)
    if isinstance(statement, Fallible) and statement.releases:
        text += f", freeing {_operands(statement.releases)}"
    return text + _error_path(statement.error_path) if isinstance(statement, Fallible) else text


def _error_path(path: ErrorPath | None) -> str:
    if path is None:
        return ""
    return f", on error({_bindings(path.body.arguments)}):\n{_body(path.body, 'catch')}"


def _right_side(s: Statement) -> str:
    match s:
        case Let():
            return _operand(s.value)
        case StoreElement():
            return f"{_operand(s.target)} <- {_operand(s.value)}"
        case ConstantArray():
            return "constant"
        case Allocate():
            return "allocate on stack" if s.on_stack else "allocate"
        case Retain():
            return f"retain {s.buffer}"
        case Free():
            return f"free {s.buffer}"
        case Unshare():
            return f"unshare {_operand(s.source)}"
        case Stage():
            return f"for {_axes(s.shape)}: {_assignment(s)}"
        case FusedKernel():
            return "\n".join(_kernel(s))
        case MatMul():
            arrow, b = "<-add" if s.accumulates else "<-", s.packed or _operand(s.b)
            return f"{_operand(s.result)} {arrow} {_operand(s.a)} @ {b}"
        case Intrinsic():
            return f"{s.name}({_operands(s.arguments)})"
        case Check():
            cause = s.cause if isinstance(s.cause, Node) else s.cause.error.__name__
            return f"check {_operand(s.condition)} else {cause}({_operands(s.arguments)})"
        case Safepoint():
            return "safepoint"
        case CountWork():
            return f"work {s.work}"
        case TryCatch():
            return f"try:\n{_body(s.body)}\ncatch({_bindings(s.handler.arguments)}):\n{_body(s.handler)}"
        case Conditional():
            otherwise = f"\nelse:\n{_body(s.otherwise)}" if s.otherwise.statements or s.results else ""
            return f"if {_operand(s.condition)}:\n{_body(s.then)}{otherwise}"
        case For():
            index, *carries = s.body.arguments
            starts = [f", {_binding(x)} = {_operand(start)}" for x, start in zip(carries, s.starts, strict=True)]
            return f"for {_binding(index)} < {s.count}{''.join(starts)}:\n{_body(s.body)}"
        case CallProcedure():
            return f"call {s.callee.name}({_operands(s.arguments)})"
        case CallHost():
            return f"host {s.node}({_operands(s.arguments)})"
    raise TypeError(f"no way to print a {type(s).__name__}")


def _body(body: Body, last_word: str = "yield") -> str:
    lines = [*map(show_statement, body.statements)]
    lines += [f"{last_word} {_operands(body.yields)}"] if body.yields else []
    lines += [f"while {_operand(body.proceeds)}"] if body.proceeds else []
    return textwrap.indent("\n".join(lines) or "pass", "  ")


def _kernel(kernel: FusedKernel) -> Iterator[str]:
    facts = {
        "tasks": kernel.tasks != 1 and f"{kernel.tasks}x{kernel.span}",
        "tile": kernel.tile,
        "registers": ",".join(map(str, kernel.registers)),
        "tiles": ",".join(f"{buffer}:{memory.scratch}" for buffer, memory in kernel.tiles.items()),
        "partials": ",".join(f"{total}:{partial}" for total, partial in kernel.partials.items()),
        "reuses": ",".join(map(str, kernel.reuses.values())),
    }
    yield f"kernel rows={kernel.rows}" + "".join(f" {name}={fact}" for name, fact in facts.items() if fact) + ":"
    for nest in kernel.nests:
        yield f"  for {_axes(nest[0].shape)}:"
        yield from (f"    {_assignment(stage)}" for stage in nest)


def _assignment(stage: Stage) -> str:
    return f"{_operand(stage.store)} <-{stage.combiner or 'masked' * stage.is_masked} {_operand(stage.source.expr)}"


def _axes(shape: Iterable[object]) -> str:
    return ", ".join(f"i{axis} < {dim}" for axis, dim in enumerate(shape)) or "once"


def _bindings(bindings: Iterable[Binding]) -> str:
    return ", ".join(map(_binding, bindings))


def _binding(binding: Binding) -> str:
    if isinstance(binding, Scalar):
        return f"{binding.atom}: {_dtype(binding.dtype)}"
    buffer = binding.buffer
    ownership = "" if buffer.ownership is Ownership.COUNTED else f"{buffer.ownership.value} "
    type = f"{_dtype(buffer.dtype)}[{','.join(map(str, buffer.shape))}]"
    sizes = [f"shape[{axis}]={scalar.atom}" for axis, scalar in binding.lengths.items()]
    sizes += [f"strides[{axis}]={scalar.atom}" for axis, scalar in binding.strides.items()]
    listed = f" ({' '.join(sizes)})" if sizes else ""
    return f"{buffer}: {ownership}{type if buffer.item_rank is None else 'list'}{listed}"


def _dtype(dtype: DType) -> str:
    return "object" if dtype.hasobject else str(computed(dtype, ()))


def _operands(operands: Iterable[Operand]) -> str:
    return ", ".join(map(_operand, operands))


def _operand(x: Operand) -> str:
    if isinstance(x, int | Size | Buffer):
        return str(x)
    if isinstance(x, LazyArray):
        return f"({_operand(x.expr)} for {_axes(x.shape)})" if x.shape else _operand(x.expr)
    if isinstance(x, Immediate):
        return str(x.value)
    if isinstance(x, Scalar):
        return str(x.atom)
    if isinstance(x, Polynomial):
        return str(x.size)
    if isinstance(x, Access):
        return _position(x) if x.buffer is None else f"{x.buffer}[{_position(x)}]"
    if isinstance(x, Apply):
        return f"{_dtype(x.dtype) if x.instruction == 'cast' else x.instruction}({_operands(x.operands)})"
    return f"{'fast_path' if x.is_fast_path else 'predicated'}({_operands([x.test, x.inside, x.outside])})"


def _position(access: Access) -> str:
    terms = [str(access.offset)] if access.offset != 0 else []
    for axis, stride in enumerate(access.strides):
        factor = f"({stride})" if isinstance(stride, Size) and len(stride.terms) > 1 else stride
        terms += [] if stride == 0 else [f"i{axis}" if stride == 1 else f"{factor}*i{axis}"]
    terms += [] if access.shift is None else [_operand(access.shift)]
    return "+".join(terms).replace("+-", "-") or "0"
