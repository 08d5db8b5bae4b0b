"""A program as text."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .descriptor import MAX_INT
from .graph import CONST, Block, Node, Program, Value


def format_program(program: Program) -> str:
    return renumber_sizes("\n".join(_Printer().block(program.body, f"program {program.name}", "")))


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
    def __init__(self) -> None:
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

    def block(self, block: Block, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self.declare(block.args)}) {{" if block.args else f"{indent}{title} {{"
        for node in block.nodes:
            if not is_literal(node):
                yield from self.node(node, indent + "  ")
        yield f"{indent}  yield {', '.join(map(self.name, block.yields))}".rstrip()
        yield f"{indent}}}"

    def node(self, node: Node, indent: str) -> Iterator[str]:
        operands = [*map(self.name, node.inputs), *(f"{key}={format_attribute(v)}" for key, v in node.attrs.items())]
        results = f"{self.declare(node.outputs)} = " if node.outputs else ""
        where = f"  # {os.path.basename(str(node.source))}" if node.source else ""
        yield f"{indent}{results}{node.op.name}({', '.join(operands)}){where}"
        for title, block in zip(["then", "else"] if len(node.blocks) == 2 else ["body"], node.blocks, strict=False):
            yield from self.block(block, title, indent + "  ")
