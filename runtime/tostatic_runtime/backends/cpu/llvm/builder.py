"""A builder of LLVM modules and functions, as plain text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .target import Target, host_target
from .values import BOOL, F64, I32, I64, PTR, Index, LLType, LLValue, Operand

# This flag and `nonlazybind` send outside calls through the GOT: LLVM's loader reserves no room for x86 call stubs.
_CALL_THROUGH_GOT = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'
_LIKELY, _UNLIKELY = (f', !prof !{{!"branch_weights", i32 {a}, i32 {b}}}' for a, b in ((2000, 1), (1, 2000)))
COLD = "noinline optnone"  # Attributes for code that runs seldom or mostly waits: it compiles several times faster.


class LLModule:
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

    def lanes(self, element: LLType) -> int:
        """How many elements fill a vector register."""
        return self.target.vector_bytes // element.scalar.size

    @contextmanager
    def function(
        self,
        name: str,
        result: LLType | None,
        parameters: Sequence[LLType],
        *,
        export: bool = False,
        attributes: str = "",
    ) -> Iterator[LLFunction]:
        """Define a function. Others may be defined while it is open."""
        self.definitions[name] = ""
        yield (fn := LLFunction(self, result, parameters))
        self.definitions[name] = fn.definition(name, attributes, export=export)
        if export:
            self.exports.append(name)

    def define_once(self, fn: LLFunction, attributes: str = "") -> str:
        """Define a function unless an equal one is defined already, and give the name to call."""
        name = self._names_by_form.setdefault(fn.definition("", attributes), f"outlined.{len(self._names_by_form)}")
        if name not in self:
            self.definitions[name] = fn.definition(name, attributes)
        return name

    def zeroed(self, name: str, size: int, *, export: bool = False) -> None:
        """Define `size` writable bytes, aligned to a cache line."""
        if export and name not in self:
            self.exports.append(name)
        self.definitions[name] = (
            f"@{name} = {'' if export else 'internal '}global [{size} x i8] zeroinitializer, align 64"
        )

    def table(self, name: str, element: LLType, numbers: Sequence[float], *, export: bool = False) -> None:
        """Define an array that nothing changes."""
        if export and name not in self:
            self.exports.append(name)
        items = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        self.definitions[name] = (
            f"@{name} = {'' if export else 'internal '}constant [{len(numbers)} x {element.text}] [{items}], align 64"
        )


class Variable:
    """A mutable scalar or vector, which LLVM keeps in a register."""

    def __init__(self, slot: LLValue, type: LLType) -> None:
        self.slot, self.type = slot, type

    @property
    def value(self) -> LLValue:
        return self.slot.fn.instruction(self.type, f"load {self.type.text}, {self.slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        self.slot.fn.line(f"store {self.slot.fn.coerce(new, self.type)}, {self.slot}")


@dataclass
class Closure:
    """A function that is being written, with its own copies of the values that it has `captured` from another.

    Once it is written, the other calls `address(environment, *arguments)`.
    """

    fn: LLFunction
    captured: list[LLValue]
    arguments: list[LLValue]
    environment: LLValue
    address: LLValue


class LLFunction:
    """The function being written. Repeated pure instructions are emitted once."""

    def __init__(self, module: LLModule, result: LLType | None, parameters: Sequence[LLType]) -> None:
        self.module, self.result = module, result
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._available: dict[str, str] = {}  # Pure instructions that dominate this point, and their registers.
        self._register_count = self._label_count = 0
        self.arguments = [self.register(parameter) for parameter in parameters]

    @property
    def length(self) -> int:
        return len(self._lines)

    def register(self, type: LLType) -> LLValue:
        self._register_count += 1
        return LLValue(self, type, f"%v{self._register_count}")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, type: LLType, text: str) -> LLValue:
        result = self.register(type)
        self._lines.append(f"{result.text} = {text}")
        return result

    def pure(self, type: LLType, text: str) -> LLValue:
        """An instruction whose result depends on its operands alone."""
        if known := self._available.get(text):
            return LLValue(self, type, known)
        result = self.instruction(type, text)
        self._available[text] = result.text
        return result

    @contextmanager
    def inserting_at(self, length: int) -> Iterator[None]:
        """Add straight-line code at the place where the function had this `length`."""
        self._lines += [""] * (length == len(self._lines))
        lines, available, self._lines, self._available = self._lines, self._available, [], {}
        yield
        lines[length] = "\n".join([*self._lines, lines[length]])
        self._lines, self._available = lines, available

    def definition(self, name: str, attributes: str = "", *, export: bool = False) -> str:
        signature = f"{self.result.text if self.result else 'void'} @{name}({', '.join(map(repr, self.arguments))})"
        body = "\n".join([*self._allocas, *self._lines, "unreachable" if self.result else "ret void"])
        return f"define {'dso_local' if export else 'internal'} {signature} nounwind {attributes} {{\n{body}\n}}"

    # Values

    def constant(self, type: LLType, number: float) -> LLValue:
        return LLValue(self, type, type.literal(number), None if type.kind in "fp" else int(number))

    def value(self, operand: Operand) -> LLValue:
        """A Python number as a boolean, int64 or float64 constant."""
        if isinstance(operand, LLValue):
            return operand
        return self.constant(BOOL if isinstance(operand, bool) else I64 if isinstance(operand, int) else F64, operand)

    def coerce(self, operand: Operand, type: LLType) -> LLValue:
        if not isinstance(operand, LLValue):
            return self.constant(type, operand)
        if operand.type is type:
            return operand
        if operand.type.text not in (type.text, type.scalar.text):
            raise TypeError(f"expected {type}, got {operand}")
        return operand.splat(type.lanes).cast(type)

    def unify(self, *operands: Operand) -> list[LLValue]:
        """Give all operands the type of the first with most lanes."""
        type = None
        for operand in operands:
            if isinstance(operand, LLValue) and (type is None or operand.type.lanes > type.lanes):
                type = operand.type
        type = type or self.value(operands[0]).type
        return [self.coerce(operand, type) for operand in operands]

    def vector(self, element: LLType, numbers: Sequence[float]) -> LLValue:
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        items = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        return LLValue(self, element.vector(len(numbers)), f"<{items}>")

    def symbol(self, name: str, type: LLType = PTR) -> LLValue:
        """The address of a function or global; one that this module does not define comes from outside."""
        self.module.declarations.setdefault(name, f"@{name} = external global i8")
        return LLValue(self, type, f"@{name}")

    def first_lanes(self, count: Index, lanes: int) -> LLValue:
        """A mask of the first `count` lanes, where `count` fits in 32 bits."""
        if isinstance(count, int):
            return self.vector(BOOL, [lane < count for lane in range(lanes)])
        return self.vector(I32, range(lanes)) < count.cast(I32)

    def select(self, condition: LLValue | bool, if_true: Operand, if_false: Operand) -> LLValue:
        a, b = self.unify(if_true, if_false)
        if isinstance(condition, bool):
            return a if condition else b
        if condition.type.lanes > a.type.lanes:
            a, b = a.splat(condition.type.lanes), b.splat(condition.type.lanes)
        return self.pure(a.type, f"select {condition}, {a}, {b}")

    def fma(self, a: Operand, b: Operand, c: Operand) -> LLValue:
        """`a * b + c`, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", a, b, c)

    def intrinsic(self, name: str, *operands: Operand) -> LLValue:
        """An elementwise LLVM intrinsic whose operands and result share a type: sqrt, floor, copysign, smax..."""
        values = self.unify(*operands)
        type = values[0].type
        return self.pure(type, self._call_text(f"llvm.{name}.{type.mangled}", type, values))

    # Calls and memory

    def call(self, callee: str | LLValue, result: LLType | None, *arguments: Operand) -> LLValue:
        """Call by name, declaring it if need be, or through a pointer. With no result, a null pointer is returned."""
        text = self._call_text(callee, result, [self.value(argument) for argument in arguments])
        if result is not None:
            return self.instruction(result, text)
        self.line(text)
        return self.constant(PTR, 0)

    def _call_text(self, callee: str | LLValue, result: LLType | None, arguments: list[LLValue]) -> str:
        returned = result.text if result else "void"
        if isinstance(callee, str) and not self.module.declarations.get(callee, "").startswith("declare"):
            types = ", ".join(argument.type.text for argument in arguments)
            self.module.declarations[callee] = f"declare {returned} @{callee}({types}) nonlazybind"
        address = f"@{callee}" if isinstance(callee, str) else callee.text
        return f"call {returned} {address}({', '.join(map(repr, arguments))})"

    def stack(self, element: LLType, count: int = 1) -> LLValue:
        """Uninitialised elements that last until the function returns."""
        size = element.size * count
        return self._alloca(element.pointer, f"[{size} x i8], align {64 if size >= 256 else 16}")

    def variable(self, initial: Operand, type: LLType | None = None) -> Variable:
        variable = self.unset_variable(type or self.value(initial).type)
        variable.value = initial
        return variable

    def unset_variable(self, type: LLType) -> Variable:
        return Variable(self._alloca(PTR, type.text), type)

    def _alloca(self, type: LLType, text: str) -> LLValue:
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

    def jump(self, label: str) -> None:
        self._lines.append(f"br label %{label}\n{self.label()}:")

    def jump_if(self, condition: LLValue, label: str) -> None:
        """For a condition that seldom holds."""
        stay = self.label()
        self._lines.append(f"br {condition}, label %{label}, label %{stay}{_UNLIKELY}\n{stay}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that later code may be reached without: its instructions are not reused afterwards."""
        size = len(self._available)
        yield
        while len(self._available) > size:
            self._available.popitem()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Code that is jumped to from many places: it reuses no instruction from before it."""
        available, self._available = self._available, {}
        yield
        self._available = available

    @contextmanager
    def when(self, condition: LLValue | bool, *, unlikely: bool = False) -> Iterator[None]:
        inside, after = self.label(), self.label()
        weights = _UNLIKELY if unlikely else ""
        self._lines.append(f"br {self.value(condition)}, label %{inside}, label %{after}{weights}\n{inside}:")
        with self.scope():
            yield
        self.place(after)

    @contextmanager
    def if_else(self, condition: LLValue | bool, *, likely: bool | None = None) -> Iterator[Callable[[], None]]:
        """The block is the true branch up to a call of what this yields, and the false branch from there."""
        true, false, after = self.label(), self.label(), self.label()
        size = len(self._available)

        def otherwise() -> None:
            self._lines.append(f"br label %{after}\n{false}:")
            while len(self._available) > size:
                self._available.popitem()

        weights = {True: _LIKELY, False: _UNLIKELY, None: ""}[likely]
        self._lines.append(f"br {self.value(condition)}, label %{true}, label %{false}{weights}\n{true}:")
        with self.scope():
            yield otherwise
        self.place(after)

    @contextmanager
    def loop(self) -> Iterator[Callable[[LLValue | bool], None]]:
        """Repeat the block; what this yields leaves it if its argument is true."""
        head, after = self.label(), self.label()

        def leave_if(condition: LLValue | bool) -> None:
            stay = self.label()
            self._lines.append(f"br {self.value(condition)}, label %{after}, label %{stay}\n{stay}:")

        self.place(head)
        with self.scope():
            yield leave_if
        self._lines.append(f"br label %{head}\n{after}:")

    @contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[LLValue]:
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
    def closure(self, captured: Sequence[LLValue], *parameters: LLType) -> Iterator[Closure]:
        """Write `void f(environment, *parameters)`, which can use these scalars. Equal closures share their code."""
        inner = LLFunction(self.module, None, [I64.pointer, *parameters])
        passed = {value.text: value for value in captured if not value.is_constant}
        environment, loaded = self.stack(I64, len(passed)), {}
        for position, value in enumerate(passed.values()):
            (environment + position).cast(value.type.pointer).store(value)
            loaded[value.text] = (inner.arguments[0] + position).cast(value.type.pointer).load().text
        copies = [LLValue(inner, x.type, loaded.get(x.text, x.text), x.known) for x in captured]
        yield (closure := Closure(inner, copies, inner.arguments[1:], environment, self.constant(PTR, 0)))
        closure.address = self.symbol(self.module.define_once(inner))
