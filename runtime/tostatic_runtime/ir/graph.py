"""The graph: values in SSA form, made by nodes, in blocks that nest. No value is ever written to.

A block may read any value of the blocks around it. The ops that own blocks are in `regions.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import Source
from . import sizes
from .descriptor import MAX_INT, WEAK_DTYPES, Descriptor, describe
from .op import Attrs, Errors, Op
from .schema import Schema


def _is_data(data: Any, _: Any) -> bool:
    is_number = type(data) in WEAK_DTYPES and not (type(data) is int and not -MAX_INT - 1 <= data <= MAX_INT)
    return is_number or isinstance(data, np.ndarray | np.generic)


# Gives its `data` attribute.
CONST = Op("const", kernel=lambda data: data, infer=lambda data: describe(data), schema=Schema("", {"data": _is_data}))


class Value:
    __slots__ = ("name", "producer", "type")

    def __init__(self, type: Descriptor, producer: Node | None = None, name: str = "") -> None:
        if type.known is None and type.is_integer:
            type = type.but(known=sizes.fresh(nonnegative=False))
        self.type, self.producer, self.name = type, producer, name

    @property
    def constant(self) -> Any:
        """The data of a `const`, else None."""
        return self.producer.attrs["data"] if self.producer and self.producer.op is CONST else None

    def __repr__(self) -> str:
        return f"<{self.name or self.producer or 'argument'}: {self.type}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One use of an op. Its flags tell a pass what the op alone does not.

    checked: it tests its operands, and may raise. False where those tests are known to pass, as in a backward program.
    reassoc: its float sums may be added in another order, as a gradient's may.
    finite: it is a loop that is known to end, so it may be dropped if nothing uses it.
    recomputed: backward code computes its result again, so no pass merges it with an equal node.
    """

    op: Op
    inputs: list[Value]
    attrs: Attrs = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    source: Source | None = None
    checked: bool = True
    reassoc: bool = False
    finite: bool = False
    recomputed: bool = False
    outputs: list[Value] = field(default_factory=list)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def add_output(self, type: Descriptor, name: str = "") -> Value:
        self.outputs.append(Value(type, self, name))
        return self.outputs[-1]

    @property
    def errors(self) -> Errors:
        """What this node itself may raise."""
        return self.op.raises(self) if self.checked else ()

    def walk(self) -> Iterator[Node]:
        yield self
        for block in self.blocks:
            yield from block.walk()

    def reads(self) -> list[Value]:
        """Its operands, and the values that its blocks read from outside."""
        return [*self.inputs, *(value for block in self.blocks for value in block.free_values())]

    def __repr__(self) -> str:
        return self.op.name


@dataclass(eq=False, slots=True)
class Block:
    args: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def add_arg(self, type: Descriptor, name: str = "") -> Value:
        self.args.append(Value(type, None, name))
        return self.args[-1]

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each before the nodes of its blocks."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def walk_blocks(self) -> Iterator[Block]:
        """This block, then every block inside it."""
        yield self
        for node in self.walk():
            yield from node.blocks

    def own_values(self) -> list[Value]:
        return [*self.args, *(value for node in self.nodes for value in node.outputs)]

    def free_values(self, reads: Callable[[Node], list[Value]] = Node.reads) -> list[Value]:
        """The values of enclosing blocks that it reads, in order of first use. `reads` may answer from a cache."""
        own = set(self.own_values())
        read = [*(value for node in self.nodes for value in reads(node)), *self.yields]
        return [value for value in dict.fromkeys(read) if value not in own]

    def clone(self, renamed: dict[Value, Value]) -> Block:
        """A copy that keeps every descriptor. `renamed` maps its free values, and gains its own."""
        copy = Block()
        renamed.update({arg: copy.add_arg(arg.type, arg.name) for arg in self.args})
        copy.nodes = [clone_node(node, renamed) for node in self.nodes]
        copy.yields = rename(self.yields, renamed)
        return copy


def rename(values: Sequence[Value], renamed: dict[Value, Value]) -> list[Value]:
    return [renamed.get(value, value) for value in values]


def clone_node(node: Node, renamed: dict[Value, Value]) -> Node:
    blocks = [block.clone(renamed) for block in node.blocks]
    inputs = rename(node.inputs, renamed)
    flags = node.checked, node.reassoc, node.finite, node.recomputed
    copy = Node(node.op, inputs, node.attrs, blocks, node.source, *flags)
    renamed.update({value: copy.add_output(value.type, value.name) for value in node.outputs})
    return copy
