"""The program: values in SSA form, made by nodes, in blocks that nest. Nothing in it is ever written to.

Three ops give it structure.

`const`: its `data` attribute.

`if(condition)`: runs the first of its two blocks or the second, and gives what that one yields.

`while(limit, go, *starts)`: runs its block at most `limit` times, for as long as `go` holds. The block takes
`(index, *carries)`, with the index counting from 0, and yields `(go, *carries)`. The results are the carries.

A block may read any value of the blocks around it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from ..errors import Source
from . import sizes
from .descriptor import Descriptor, describe
from .op import Attrs, Errors, Op


def structural(*operands: Any, **attrs: Any) -> NoReturn:
    raise TypeError("an op that owns blocks is built by the Builder and run by a back end")


CONST = Op("const", kernel=lambda data: data, infer=lambda data: describe(data))
IF = Op("if", structural, structural, many=True)
WHILE = Op("while", structural, structural, many=True)


class Value:
    __slots__ = ("name", "producer", "type")

    def __init__(self, type: Descriptor, producer: Node | None = None, name: str = "") -> None:
        if type.known is None and type.is_integer:
            type = replace(type, known=sizes.fresh(nonnegative=False))
        self.type, self.producer, self.name = type, producer, name

    @property
    def constant(self) -> Any:
        """The data of a `const`, else None."""
        return self.producer.attrs["data"] if self.producer and self.producer.op is CONST else None

    def __repr__(self) -> str:
        return f"<{self.name or self.producer or 'argument'}: {self.type}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: Op
    inputs: list[Value]
    attrs: Attrs = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    source: Source | None = None
    infallible: bool = False  # its checks are known to pass, as in a backward program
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
        return () if self.infallible else self.op.raises(self)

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
            yield from node.walk()

    def own_values(self) -> list[Value]:
        return [*self.args, *(value for node in self.nodes for value in node.outputs)]

    def free_values(self) -> list[Value]:
        """The values of enclosing blocks that it reads, in order of first use."""
        own = set(self.own_values())
        read = [*(value for node in self.nodes for value in node.reads()), *self.yields]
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
    copy = Node(node.op, rename(node.inputs, renamed), node.attrs, blocks, node.source, node.infallible)
    renamed.update({value: copy.add_output(value.type, value.name) for value in node.outputs})
    return copy


@dataclass(eq=False, repr=False)
class Program:
    """A named block that reads nothing but its arguments."""

    name: str
    body: Block

    @property
    def inputs(self) -> list[Value]:
        return self.body.args

    @property
    def outputs(self) -> list[Value]:
        return self.body.yields

    def clone(self) -> Program:
        return Program(self.name, self.body.clone({}))

    def __str__(self) -> str:
        from .printer import format_program

        return format_program(self)

    def _repr_svg_(self) -> str | None:
        from .drawing import notebook_picture

        return notebook_picture(self)
