"""A program as text."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .descriptor import MAX_INT
from .functions import CALL, Function, callee_of
from .graph import CONST, Block, Node, Value

if TYPE_CHECKING:
    from .program import Program


def format_program(program: Program) -> str:
    names = function_names(program)
    lines = [*_Printer(names).block(program.body, f"program {program.name}", "")]
    for function, name in names.items():
        results = f" -> ({', '.join(map(str, function.results))})"
        lines += _Printer(names).block(function.body, f"function {name}", "", results)
    return renumber_sizes("\n".join(lines))


def function_names(program: Program) -> dict[Function, str]:
    """A name of its own for each function."""
    names, taken = {}, Counter[str]()
    for function in program.functions:
        names[function] = f"@{function.name}.{taken[function.name]}".removesuffix(".0")
        taken[function.name] += 1
    return names


def titled_blocks(node: Node) -> Iterator[tuple[str, Block]]:
    """A malformed node prints too, since the verifier shows it."""
    titles = node.op.regions.titles if node.op.regions else ()
    return zip((*titles, *["block"] * len(node.blocks)), node.blocks, strict=False)


def renumber_sizes(text: str) -> str:
    """Symbols are numbered across the process; renumbering makes the text of a program repeatable."""
    numbers: dict[str, str] = {}
    return re.sub(r"(?<![%\w])s\d+\b", lambda match: numbers.setdefault(match[0], f"s{len(numbers)}"), text)


def format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 6 else "..."
    if isinstance(value, np.dtype | np.generic):
        return str(value)
    return str(getattr(value, "__name__", None) or getattr(value, "name", None) or repr(value))


def is_literal(node: Node) -> bool:
    return node.op is CONST and not isinstance(node.attrs["data"], np.ndarray)


class _Printer:
    def __init__(self, functions: dict[Function, str]) -> None:
        self.functions = functions
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()

    def name(self, value: Value) -> str:
        if value.producer and is_literal(value.producer):
            return "unlimited" if value.constant is MAX_INT else format_attribute(value.constant)
        if value not in self.names:
            count = self.taken[value.name]
            self.taken[value.name] += 1
            self.names[value] = f"%{value.name}.{count}".removesuffix(".0") if value.name else f"%{count}"
        return self.names[value]

    def declare(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def block(self, block: Block, title: str, indent: str, results: str = "") -> Iterator[str]:
        arguments = f"({self.declare(block.args)})" if block.args else ""
        yield f"{indent}{title}{arguments}{results} {{"
        for node in block.nodes:
            if not is_literal(node):
                yield from self.node(node, indent + "  ")
        yield f"{indent}  yield {', '.join(map(self.name, block.yields))}".rstrip()
        yield f"{indent}}}"

    def node(self, node: Node, indent: str) -> Iterator[str]:
        op, attrs = (f"call {self.functions[callee_of(node)]}", {}) if node.op is CALL else (node.op.name, node.attrs)
        operands = [*map(self.name, node.inputs), *(f"{key}={format_attribute(v)}" for key, v in attrs.items())]
        results = f"{self.declare(node.outputs)} = " if node.outputs else ""
        where = f"  # {os.path.basename(str(node.source))}" if node.source else ""
        yield f"{indent}{results}{op}({', '.join(operands)}){where}"
        for title, block in titled_blocks(node):
            yield from self.block(block, title, indent + "  ")
