"""Region ops, which own blocks, and the views through which every pass reads them.

`if(condition)` runs the first of its two blocks or the second, and gives what that one yields.

`while(limit, condition, *starts)` runs its block at most `limit` times, for as long as the condition holds. The block
takes `(index, *carries)`, with the index counting from 0, and yields `(condition, *carries)`. The results are the
carries.

Only this file and the builder know those positions. The regions through which errors leave are in `exits.py`.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Container, Generator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from .descriptor import BOOL, INT, MAX_INT, Descriptor, DType, Kind
from .graph import Block, Node, Value, rename
from .op import Op, structural
from .schema import Schema

if TYPE_CHECKING:
    from .builder import Builder

T = TypeVar("T")
# Asks for a block to be run on some arguments, is sent what it yields, and returns the node's results.
Execution = Generator[tuple[Block, Sequence[Any]], Sequence[Any], Sequence[Any]]


class Flow(NamedTuple):
    """A data-flow edge into or out of a block: `target` may take the value of `source`."""

    source: Value
    target: Value


class RegionView(abc.ABC):
    """The interface of a region op, as a view of one node. The op's record names its subclass in `regions`.

    The defaults are the cautious answers, so a pass that knows only this interface is right for any subclass.
    """

    __slots__ = ("node",)
    titles: ClassVar[tuple[str, ...]]  # one for each block
    repeats: ClassVar[bool] = True  # whether a block may run more than once

    def __init__(self, node: Node) -> None:
        self.node = node

    @abc.abstractmethod
    def flows(self) -> list[Flow]:
        """The edges from operands and yields to block arguments and results."""

    @abc.abstractmethod
    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        """Build the node again, with its operands renamed by `values` and its descriptors inferred again."""

    @abc.abstractmethod
    def execute(self, operands: Sequence[Any]) -> Execution:
        """The op's meaning, which the interpreter follows."""

    def count_fault(self) -> str | None:
        """What is wrong with the number of its operands, blocks, arguments or yields. No descriptor is read."""
        return None if len(self.node.blocks) == len(self.titles) else "has the wrong blocks"

    def type_fault(self) -> str | None:
        """What is wrong with the types in its blocks. Its schema covers the operands, and the verifier the flows."""
        return None

    def inherits_cover(self, block: Block) -> bool:
        """Whether the landing pad that covers the node also covers this block of it."""
        return True

    def controls(self) -> list[Value]:
        """The operands and yields that it needs even if no result is used."""
        return [*self.node.inputs, *(value for block in self.node.blocks for value in block.yields)]

    def prune(self, live: Container[object]) -> None:  # noqa: B027
        """Remove the results and arguments that are not live. Whoever narrows `controls` must do this too."""

    @property
    def must_run(self) -> bool:
        """Whether it must stay even if no result is used and nothing in its blocks has an effect."""
        return True


class If(RegionView):
    __slots__ = ()
    titles, repeats = ("then", "else"), False

    @property
    def condition(self) -> Value:
        return self.node.inputs[0]

    @property
    def then(self) -> Block:
        return self.node.blocks[0]

    @property
    def otherwise(self) -> Block:
        return self.node.blocks[1]

    @property
    def results(self) -> list[Value]:
        return self.node.outputs

    def choices(self, result: Value) -> list[Value]:
        """What each block yields for this result."""
        position = self.results.index(result)
        return [arm.yields[position] for arm in self.node.blocks]

    def add_result(self, choices: Sequence[Value], type: Descriptor) -> Value:
        """A new result, given what each block is to yield for it."""
        for arm, choice in zip(self.node.blocks, choices, strict=True):
            arm.yields.append(choice)
        return self.node.add_output(type)

    def set_result(self, old: Value, new: Value) -> None:
        """Uses of the old one are left to the caller."""
        self.results[self.results.index(old)] = new

    def keep_results(self, kept: Sequence[bool]) -> None:
        self.node.outputs = keep_only(self.results, kept)
        for arm in self.node.blocks:
            arm.yields = keep_only(arm.yields, kept)

    def flows(self) -> list[Flow]:
        return [Flow(*ends) for arm in self.node.blocks for ends in zip(arm.yields, self.results, strict=True)]

    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        arms = [replaying(builder, arm, values) for arm in self.node.blocks]
        return builder.branch(values.get(self.condition, self.condition), *arms)

    def execute(self, operands: Sequence[Any]) -> Execution:
        return (yield self.then if operands[0] else self.otherwise, ())

    def count_fault(self) -> str | None:
        if len(self.node.inputs) != 1:
            return "has the wrong number of operands"
        return _blocks_fault(self.node, blocks=2, args=0, yields=len(self.results))

    def controls(self) -> list[Value]:
        return [self.condition]

    def prune(self, live: Container[object]) -> None:
        self.keep_results([value in live for value in self.results])

    @property
    def must_run(self) -> bool:
        return False


class LoopCarry(NamedTuple):
    """A loop-carried value: before the loop, at the start of an iteration, at its end, and after the loop."""

    start: Value
    arg: Value
    next: Value
    result: Value


class Loop(RegionView):
    """The lists that it gives are copies. To change the loop, call its methods."""

    __slots__ = ()
    titles = ("body",)

    @property
    def body(self) -> Block:
        return self.node.blocks[0]

    @property
    def limit(self) -> Value:
        return self.node.inputs[0]

    @property
    def condition(self) -> Value:
        """Whether the first iteration runs."""
        return self.node.inputs[1]

    @property
    def next_condition(self) -> Value:
        return self.body.yields[0]

    @next_condition.setter
    def next_condition(self, value: Value) -> None:
        self.body.yields[0] = value

    @property
    def index(self) -> Value:
        return self.body.args[0]

    @index.setter
    def index(self, value: Value) -> None:
        self.body.args[0] = value

    @property
    def starts(self) -> list[Value]:
        return self.node.inputs[2:]

    @property
    def args(self) -> list[Value]:
        """The carries as the body sees them."""
        return self.body.args[1:]

    @property
    def nexts(self) -> list[Value]:
        return self.body.yields[1:]

    @property
    def results(self) -> list[Value]:
        return self.node.outputs[:]

    @property
    def carries(self) -> list[LoopCarry]:
        return [LoopCarry(*parts) for parts in zip(self.starts, self.args, self.nexts, self.results, strict=True)]

    @property
    def is_counted(self) -> bool:
        """Whether it makes exactly `max(limit, 0)` iterations."""
        return bool(self.condition.constant and self.next_condition.constant)

    def carry_of(self, value: Value) -> LoopCarry:
        """The carry whose argument or result this is."""
        k = (self.results if value.producer is self.node else self.args).index(value)
        return LoopCarry(self.starts[k], self.args[k], self.nexts[k], self.node.outputs[k])

    def add_carry(self, start: Value, type: Descriptor | None = None, name: str = "") -> LoopCarry:
        """A new carry that every iteration passes on as it is, until `set_carry` gives it a `next`."""
        type = type or start.type.but()
        self.node.inputs.append(start)
        self.body.yields.append(arg := self.body.add_arg(type, name))
        return LoopCarry(start, arg, arg, self.node.add_output(type, name))

    def set_carry(self, carry: LoopCarry, **parts: Value) -> LoopCarry:
        """Replace some of its parts, by name. Uses of an old argument or result are left to the caller."""
        k = self.args.index(carry.arg)
        carry = self.carry_of(carry.arg)._replace(**parts)
        self.node.inputs[k + 2], self.body.args[k + 1], self.body.yields[k + 1], self.node.outputs[k] = carry
        return carry

    def keep_carries(self, kept: Sequence[bool]) -> None:
        node, body = self.node, self.body
        node.inputs, node.outputs = (
            [self.limit, self.condition, *keep_only(self.starts, kept)],
            keep_only(self.results, kept),
        )
        body.args, body.yields = (
            [self.index, *keep_only(self.args, kept)],
            [self.next_condition, *keep_only(self.nexts, kept)],
        )

    def flows(self) -> list[Flow]:
        return [
            *map(Flow, self.starts, self.args),
            *map(Flow, self.nexts, self.args),
            *map(Flow, self.args, self.results),
        ]

    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        limit, condition, *starts = rename(self.node.inputs, values)
        return builder.loop(limit, condition, starts, replaying(builder, self.body, values))

    def execute(self, operands: Sequence[Any]) -> Execution:
        (limit, condition, *carries), body = operands, self.body
        for index in range(limit):
            if not condition:
                break
            condition, *carries = yield body, (index, *carries)
        return carries

    def count_fault(self) -> str | None:
        count = len(self.node.outputs)
        if len(self.node.inputs) != count + 2:
            return "has the wrong number of operands"
        return _blocks_fault(self.node, blocks=1, args=count + 1, yields=count + 1)

    def type_fault(self) -> str | None:
        if not _is_scalar(self.index, INT):
            return "needs an integer index"
        return None if _is_scalar(self.next_condition, BOOL) else "needs a boolean condition"

    def controls(self) -> list[Value]:
        return [self.limit, self.condition, self.next_condition]

    def prune(self, live: Container[object]) -> None:
        self.keep_carries([arg in live for arg in self.args])

    @property
    def must_run(self) -> bool:
        """Dropping a loop that may never end would return where Python does not."""
        return not self.node.finite and bool(self.limit.constant == MAX_INT)


IF = Op("if", structural, structural, many=True, regions=If, schema=Schema("b"))
WHILE = Op("while", structural, structural, many=True, regions=Loop, schema=Schema("ib(N|l|o)*"))


def view_of(node: Node) -> RegionView:
    """The view of any node that owns blocks."""
    if node.op.regions is None:
        raise TypeError(f"`{node}` owns blocks, so its record must name a RegionView")
    return node.op.regions(node)


def flows(node: Node) -> list[Flow]:
    """The data-flow edges through a node's blocks; none if it owns no block."""
    return view_of(node).flows() if node.blocks else []


def sources_of(node: Node) -> dict[Value, list[Value]]:
    """Each target of a node's flows, with the values that flow straight into it."""
    found: dict[Value, list[Value]] = {}
    for source, target in flows(node):
        found.setdefault(target, []).append(source)
    return found


def _blocks_fault(node: Node, blocks: int, args: int, yields: int) -> str | None:
    if [len(block.args) for block in node.blocks] != [args] * blocks:
        return "has the wrong blocks"
    counts = (len(block.yields) for block in node.blocks)
    return next((f"has a block that gives {n} values, not {yields}" for n in counts if n != yields), None)


def replaying(builder: Builder, block: Block, values: dict[Value, Value]) -> Callable[..., list[Value]]:
    return lambda *args: builder.replay(block, args, values)


def keep_only(items: Sequence[T], kept: Sequence[bool]) -> list[T]:
    return [item for item, keep in zip(items, kept, strict=True) if keep]


def _is_scalar(value: Value, dtype: DType) -> bool:
    return value.type.kind is not Kind.LIST and value.type.dtype == dtype and not value.type.shape
