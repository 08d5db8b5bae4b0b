"""A builder of LLVM modules and functions, as plain text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .pieces import in_pieces
from .target import Target, host_target
from .values import BOOL, F64, I32, I64, PTR, Index, Operand, Type, Value

_REGISTER = re.compile(r"%v\d+")
_LOCAL_NAME = re.compile(r"(?<=[%\n])[vb]\d+")
# This flag and `nonlazybind` send outside calls through the GOT: LLVM's loader reserves no room for x86 call stubs.
_CALL_THROUGH_GOT = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'
COLD = "noinline optnone"  # Attributes for code that runs seldom or mostly waits: it compiles several times faster.


class Module:
    """Functions and globals by name, so that asking twice for one defines it once."""

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self._names_by_form: dict[str, str] = {}
        self.exports: list[str] = []
        self.imports: dict[str, int] = {}  # Addresses of the outside symbols that the process does not export.

    def __contains__(self, name: str) -> bool:
        return name in self.definitions

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.definitions]
        return "\n".join([*declared, *self.definitions.values(), _CALL_THROUGH_GOT])

    def lanes(self, element: Type) -> int:
        """How many elements fill a vector register."""
        return self.target.vector_bytes // element.scalar.size

    @contextmanager
    def function(
        self, name: str, result: Type | None, parameters: Sequence[Type], *, export: bool = False, attributes: str = ""
    ) -> Iterator[Function]:
        """Define a function. Others may be defined while it is open."""
        self.definitions[name] = ""
        fn = Function(self, name, result)
        fn.arguments = [fn.register(parameter) for parameter in parameters]
        yield fn
        self.definitions[name] = fn.definition(name, result, fn.arguments, export, attributes)
        if export:
            self.exports.append(name)

    def define_once(self, name: str, text: str) -> str:
        """Define a function unless another differs from it in names alone, and give the name to call."""
        numbers: dict[str, str] = {}
        form = _LOCAL_NAME.sub(
            lambda found: numbers.setdefault(found[0], f"#{len(numbers)}"), text.replace(name, "", 1)
        )
        if self._names_by_form.setdefault(form, name) == name:
            self.definitions[name] = text
        return self._names_by_form[form]

    def zeroed(self, name: str, size: int, *, export: bool = False) -> None:
        """Define `size` writable bytes, aligned to a cache line."""
        if export and name not in self:
            self.exports.append(name)
        self.definitions[name] = (
            f"@{name} = {'' if export else 'internal '}global [{size} x i8] zeroinitializer, align 64"
        )

    def table(self, name: str, element: Type, numbers: Sequence[float], *, export: bool = False) -> None:
        """Define an array that nothing changes."""
        if export and name not in self:
            self.exports.append(name)
        items = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        self.definitions[name] = (
            f"@{name} = {'' if export else 'internal '}constant [{len(numbers)} x {element.text}] [{items}], align 64"
        )


class Variable:
    """A mutable scalar or vector, which LLVM keeps in a register unless a closure shares it."""

    def __init__(self, slot: Value, type: Type) -> None:
        self.slot, self.type = slot, type

    @property
    def value(self) -> Value:
        return self.slot.fn.instruction(self.type, f"load {self.type.text}, {self.slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        self.slot.fn.line(f"store {self.slot.fn.coerce(new, self.type)}, {self.slot}")


@dataclass
class Closure:
    """Code outlined from a function: call `function(context, *arguments)` once its block has ended."""

    function: Value
    context: Value
    arguments: list[Value]


class Function:
    """The function being written. Repeated pure instructions are emitted once."""

    def __init__(self, module: Module, name: str, result: Type | None) -> None:
        self.module, self.name, self.result = module, name, result
        self.arguments: list[Value] = []
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._register_types: list[Type] = []
        self._available: dict[str, str] = {}  # Pure instructions that dominate this point, and their registers.
        self._label_count = 0

    @property
    def length(self) -> int:
        return len(self._lines)

    def register(self, type: Type) -> Value:
        self._register_types.append(type)
        return Value(self, type, f"%v{len(self._register_types) - 1}")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, type: Type, text: str) -> Value:
        result = self.register(type)
        self._lines.append(f"{result.text} = {text}")
        return result

    def pure(self, type: Type, text: str) -> Value:
        """An instruction whose result depends on its operands alone."""
        if known := self._available.get(text):
            return Value(self, type, known)
        result = self.instruction(type, text)
        self._available[text] = result.text
        return result

    def is_first(self, key: str) -> bool:
        """Whether no code that always runs before this point has asked with the same key."""
        is_new = key not in self._available
        self._available[key] = ""
        return is_new

    def definition(self, name: str, result: Type | None, arguments: list[Value], export: bool, attributes: str) -> str:
        signature = f"{result.text if result else 'void'} @{name}({', '.join(map(repr, arguments))})"
        lines = in_pieces(name, arguments, self._allocas, self._lines, self._register_types, self.module.define_once)
        body = "\n".join([*lines, "unreachable" if result else "ret void"])
        return f"define {'dso_local' if export else 'internal'} {signature} nounwind {attributes} {{\n{body}\n}}"

    # Values

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, type.literal(number))

    def value(self, operand: Operand) -> Value:
        """A Python number as a boolean, int64 or float64 constant."""
        if isinstance(operand, Value):
            return operand
        return self.constant(BOOL if isinstance(operand, bool) else I64 if isinstance(operand, int) else F64, operand)

    def coerce(self, operand: Operand, type: Type) -> Value:
        if not isinstance(operand, Value):
            return self.constant(type, operand)
        if operand.type is type:
            return operand
        if operand.type.text not in (type.text, type.scalar.text):
            raise TypeError(f"expected {type}, got {operand}")
        return operand.splat(type.lanes).cast(type)

    def unify(self, *operands: Operand) -> list[Value]:
        """Give all operands the type of the first with most lanes."""
        type = None
        for operand in operands:
            if isinstance(operand, Value) and (type is None or operand.type.lanes > type.lanes):
                type = operand.type
        type = type or self.value(operands[0]).type
        return [self.coerce(operand, type) for operand in operands]

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        items = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        return Value(self, element.vector(len(numbers)), f"<{items}>")

    def symbol(self, name: str, type: Type = PTR) -> Value:
        """The address of a function or global; one that this module does not define comes from outside."""
        self.module.declarations.setdefault(name, f"@{name} = external global i8")
        return Value(self, type, f"@{name}")

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """A mask of the first `count` lanes, where `count` fits in 32 bits."""
        if isinstance(count, int):
            return self.vector(BOOL, [lane < count for lane in range(lanes)])
        return self.vector(I32, range(lanes)) < count.cast(I32)

    def select(self, condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.unify(if_true, if_false)
        if isinstance(condition, bool):
            return a if condition else b
        if condition.type.lanes > a.type.lanes:
            a, b = a.splat(condition.type.lanes), b.splat(condition.type.lanes)
        return self.pure(a.type, f"select {condition}, {a}, {b}")

    def minimum(self, a: Operand, b: Operand) -> Value:
        """`a if a < b else b`: one instruction on x86, and `b` if either is NaN."""
        return self.select(a < b, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """`a if a > b else b`."""
        return self.select(a > b, a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", a, b, c)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """An elementwise LLVM intrinsic whose operands and result share a type: sqrt, floor, copysign, smax..."""
        values = self.unify(*operands)
        type = values[0].type
        return self.pure(type, self._call_text(f"llvm.{name}.{type.mangled}", type, values))

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold a power-of-two number of lanes into a scalar, half against half."""
        while (half := vector.type.lanes // 2) > 0:
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    # Calls and memory

    def call(self, callee: str | Value, result: Type | None, *arguments: Operand) -> Value:
        """Call by name, declaring it if need be, or through a pointer. With no result, a null pointer is returned."""
        text = self._call_text(callee, result, [self.value(argument) for argument in arguments])
        if result is not None:
            return self.instruction(result, text)
        self.line(text)
        return self.constant(PTR, 0)

    def _call_text(self, callee: str | Value, result: Type | None, arguments: list[Value]) -> str:
        returned = result.text if result else "void"
        if isinstance(callee, str) and not self.module.declarations.get(callee, "").startswith("declare"):
            types = ", ".join(argument.type.text for argument in arguments)
            self.module.declarations[callee] = f"declare {returned} @{callee}({types}) nonlazybind"
        address = f"@{callee}" if isinstance(callee, str) else callee.text
        return f"call {returned} {address}({', '.join(map(repr, arguments))})"

    def stack(self, element: Type, count: int = 1) -> Value:
        """Uninitialised elements that last until the function returns."""
        size = element.size * count
        return self._alloca(element.pointer, f"[{size} x i8], align {64 if size >= 256 else 16}")

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        type = type or self.value(initial).type
        variable = Variable(self._alloca(PTR, type.text), type)
        variable.value = initial
        return variable

    def _alloca(self, type: Type, text: str) -> Value:
        slot = self.register(type)
        self._allocas.append(f"{slot.text} = alloca {text}")
        return slot

    # Control flow. A value made inside a block may be used only there; a Variable carries it out.

    def label(self) -> str:
        self._label_count += 1
        return f"b{self._label_count}"

    def place(self, label: str) -> None:
        """Fall through into `label`. Jump to it only from places that all the code before it in this block reaches."""
        self._lines.append(f"br label %{label}\n{label}:")

    def ret(self, result: Operand | None = None) -> None:
        returned = "void" if result is None or self.result is None else self.coerce(result, self.result)
        self._lines.append(f"ret {returned}\n{self.label()}:")

    def unreachable(self) -> None:
        self._lines.append(f"unreachable\n{self.label()}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that later code may be reached without: its instructions are not reused afterwards."""
        size = len(self._available)
        yield
        while len(self._available) > size:
            self._available.popitem()

    @contextmanager
    def when(self, condition: Value | bool, *, unlikely: bool = False) -> Iterator[None]:
        inside, after = self.label(), self.label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if unlikely else ""
        self._lines.append(f"br {self.value(condition)}, label %{inside}, label %{after}{weights}\n{inside}:")
        with self.scope():
            yield
        self.place(after)

    @contextmanager
    def if_else(self, condition: Value | bool, *, likely: bool = False) -> Iterator[Callable[[], None]]:
        """The block is the true branch up to a call of what this yields, and the false branch from there."""
        true, false, after = self.label(), self.label(), self.label()
        size = len(self._available)

        def otherwise() -> None:
            self._lines.append(f"br label %{after}\n{false}:")
            while len(self._available) > size:
                self._available.popitem()

        weights = ', !prof !{!"branch_weights", i32 2000, i32 1}' if likely else ""
        self._lines.append(f"br {self.value(condition)}, label %{true}, label %{false}{weights}\n{true}:")
        with self.scope():
            yield otherwise
        self.place(after)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value | bool], None]]:
        """Repeat the block; what this yields leaves it if its argument is true."""
        head, after = self.label(), self.label()

        def leave_if(condition: Value | bool) -> None:
            stay = self.label()
            self._lines.append(f"br {self.value(condition)}, label %{after}, label %{stay}\n{stay}:")

        self.place(head)
        with self.scope():
            yield leave_if
        self._lines.append(f"br label %{head}\n{after}:")

    @contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Count as Python's `range` does. A step known only at run time must be positive."""
        descending = isinstance(step, int) and step < 0
        before, head, latch, after = (self.label() for _ in range(4))
        index, following = self.register(I64), self.register(I64)
        self.place(before)
        entered = self.value(start > stop if descending else start < stop)
        self._lines.append(f"br {entered}, label %{head}, label %{after}\n{head}:")
        self._lines.append(
            f"{index.text} = phi i64 [{self.value(start).text}, %{before}], [{following.text}, %{latch}]"
        )
        with self.scope():
            yield index
            self.place(latch)
            self._lines.append(f"{following.text} = add nsw {index}, {self.value(step).text}")
            again = following > stop if descending else following < stop
        self._lines.append(f"br {again}, label %{head}, label %{after}\n{after}:")

    @contextmanager
    def closure(self, *parameters: Type) -> Iterator[Closure]:
        """Outline the block as `void f(context, *parameters)`; the values it uses from outside fill the context."""
        name = f"{self.name}.{self.label()}"
        context = self.register(PTR)
        first_inner = len(self._register_types)
        outer_context = self.register(PTR)
        closure = Closure(context, outer_context, [self.register(parameter) for parameter in parameters])
        outer = self._allocas, self._lines, self._available, self.result
        self._allocas, self._lines, self._available, self.result = [], [], {}, None
        yield closure
        used = sorted({int(text[2:]) for text in _REGISTER.findall("\n".join(self._lines))})
        captured = [Value(self, self._register_types[number], f"%v{number}") for number in used if number < first_inner]
        layout = f"{{{', '.join(value.type.text for value in captured)}}}"
        for position, value in enumerate(captured):
            field = self.register(PTR)
            self._allocas.append(f"{field.text} = getelementptr {layout}, {context}, i32 0, i32 {position}")
            self._allocas.append(f"{value.text} = load {value.type.text}, {field}")
        text = self.definition(name, None, [context, *closure.arguments], False, "")
        closure.function = self.symbol(self.module.define_once(name, text))
        self._allocas, self._lines, self._available, self.result = outer
        self._allocas.append(f"{outer_context.text} = alloca {layout}")
        for position, value in enumerate(captured):
            field = self.instruction(PTR, f"getelementptr {layout}, {outer_context}, i32 0, i32 {position}")
            self.line(f"store {value}, {field}")
