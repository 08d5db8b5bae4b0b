"""Cuts a very long LLVM function into pieces, because LLVM's time grows faster than a function's length.

A piece is a run of lines that control enters at the top and leaves at the bottom, made a function of its own. Labels,
variables and aggregates stay within one piece. Other registers pass between pieces through a frame on the stack.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .values import Type, Value

LONGEST_FUNCTION, PIECE = 6000, 1000  # in lines
_LONGEST_OPTIMISED = 40_000  # Past this, pieces with neither loops nor vectors are compiled four times as quickly.

_REGISTER = re.compile(r"%v\d+")
_NAME = re.compile(r"%v\d+|(?<=[%\n])b\d+|^ret ")
_AGGREGATE = re.compile(r"extractvalue \{.*\} (%v\d+)")
_BYTES = re.compile(r"(%v\d+) = alloca \[(\d+) x i8\], align (\d+)")

Define = Callable[[str, str], str]  # Takes a function's name and text, and gives the name to call.


@dataclass(eq=False)
class _Piece:
    items: list[str | _Piece]
    caller: _Piece | None = None
    needs: dict[str, None] = field(default_factory=dict)  # the registers that its own lines mention

    def __post_init__(self) -> None:
        for item in self.items:
            if isinstance(item, _Piece):
                item.caller = self
            else:
                self.needs.update(dict.fromkeys(_REGISTER.findall(item)))


def in_pieces(
    name: str, arguments: Sequence[Value], prologue: list[str], lines: list[str], types: Sequence[Type], define: Define
) -> list[str]:
    """The body of the function `name`: all its lines if they are few. `types` are those of its registers."""
    if len(lines) <= LONGEST_FUNCTION:
        return [*prologue, *lines]
    allocas = {_defined_by(line): line for line in prologue if " = alloca " in line}
    lines = [*(line for line in prologue if " = alloca " not in line), *lines]
    variables = {register for register, line in allocas.items() if not _BYTES.match(line)}
    root = _cut(lines, variables | {found[1] for line in lines if (found := _AGGREGATE.search(line))})
    writer = _Writer(name, allocas, types, define, in_haste=len(lines) > _LONGEST_OPTIMISED)
    return writer.function(root, [argument.text for argument in arguments])


def _defined_by(line: str) -> str:
    return line.partition(" = ")[0] if line.startswith("%v") else ""


def _cut(lines: Sequence[str], confined: set[str]) -> _Piece:
    """Two places bound a piece if the same labels and `confined` registers are open at both, and unused between."""
    ties = [[name for name in _NAME.findall(line) if name[0] != "%" or name in confined] for line in lines]
    last = {name: position for position, names in enumerate(ties) for name in names} | {"ret ": len(lines)}
    open_ties: dict[str, int] = {}  # where each was last mentioned, the latest last
    starts: dict[tuple[int, int], int] = {}
    items: list[str | _Piece] = []
    for position, line in enumerate(lines):
        state = len(open_ties), next(reversed(open_ties.values()), -1)
        start = starts.setdefault(state, len(items))
        if len(items) - start >= PIECE:
            items[start:] = [_Piece(items[start:])]
            starts[state] = len(items)
        items.append(line)
        for name in ties[position]:
            open_ties.pop(name, None)
            if last[name] > position:
                open_ties[name] = position
    return _Piece(items)


class _Writer:
    def __init__(self, name: str, allocas: dict[str, str], types: Sequence[Type], define: Define, in_haste: bool):
        self.name, self.allocas, self.types, self.define, self.in_haste = name, allocas, types, define, in_haste
        self.homes: dict[str, _Piece] = {}  # where each register is defined
        self.offsets: dict[str, int] = {}  # in the frame: of a register's copy, or of the bytes that it points to
        self.frame_bytes = self.count = 0

    def function(self, root: _Piece, arguments: Sequence[str]) -> list[str]:
        self.homes.update(dict.fromkeys(arguments, root))
        pieces = [root]
        for piece in pieces:
            pieces += [item for item in piece.items if isinstance(item, _Piece)]
            self.homes.update({_defined_by(item): piece for item in piece.items if isinstance(item, str)})
        for piece in pieces:
            for register in piece.needs:
                if register not in self.offsets and self.homes.get(register) is not piece:
                    self._reserve(register)
        frame = f"%frame = alloca [{self.frame_bytes} x i8], align 64"
        return [frame, *(self._store(each) for each in arguments if each in self.offsets), *self._body(root)]

    def _reserve(self, register: str) -> None:
        if register not in self.allocas:
            size = alignment = self._type(register).size
        elif found := _BYTES.match(self.allocas[register]):
            size, alignment = int(found[2]), int(found[3])
        else:
            return
        self.offsets[register] = self.frame_bytes + -self.frame_bytes % alignment
        self.frame_bytes = self.offsets[register] + size

    def _body(self, piece: _Piece) -> list[str]:
        fetches: dict[_Piece | None, list[str]] = defaultdict(list)
        for register in piece.needs:
            if (home := self.homes.get(register)) is not piece:
                while home and home.caller is not piece:
                    home = home.caller
                fetches[home].append(self._fetch(register))  # after the call that defines it, or else at the top
        lines = fetches[None]
        for item in piece.items:
            if isinstance(item, _Piece):
                lines += [f"call void @{self._outlined(item)}(ptr %frame)", *fetches[item]]
            else:
                lines += [item, self._store(defined)] if (defined := _defined_by(item)) in self.offsets else [item]
        return lines

    def _outlined(self, piece: _Piece) -> str:
        body = "\n".join(self._body(piece))
        self.count += 1
        name = f"{self.name}.piece{self.count}"
        effort = "optnone" if self.in_haste and " = phi " not in body and "<" not in body else ""
        signature = f"define internal void @{name}(ptr %frame) nounwind noinline {effort}"
        return self.define(name, f"{signature} {{\n{body}\nret void\n}}")

    def _fetch(self, register: str) -> str:
        if register not in self.offsets:
            return self.allocas[register]
        if register in self.allocas:
            return f"{register} = {self._address(register)}"
        load = f"{register} = load {self._type(register).text}, ptr {register}.copy, align 1"
        return f"{register}.copy = {self._address(register)}\n{load}"

    def _store(self, register: str) -> str:
        store = f"store {self._type(register).text} {register}, ptr {register}.copy, align 1"
        return f"{register}.copy = {self._address(register)}\n{store}"

    def _address(self, register: str) -> str:
        return f"getelementptr i8, ptr %frame, i64 {self.offsets[register]}"

    def _type(self, register: str) -> Type:
        return self.types[int(register[2:])]
