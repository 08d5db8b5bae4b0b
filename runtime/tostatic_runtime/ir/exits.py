"""How an error leaves a block: landing pads, and the `try` region that they may lead to.

An `on_error` node is a *landing pad*. It does nothing where it stands. It *covers* the nodes after it in its block, at
any depth, as far as the next pad. When a covered node fails, the pad's block runs on the error, and what it yields goes
`to` the handler of the innermost `try` with that label, or else, with the error, to the program's caller.

    %y = try(label=1)                       try:
      body {                                    n = n + 1
        %m = add(%n, 1)                         y = x[n]
        on_error(to=1) { yield %m }         except IndexError:
        %item = index(%x, %m)                   y = 0.5 * n
        yield %item }
      handler(%k) { yield multiply(0.5, %k) }

A pad's block and a handler start with no cover. An error that nothing covers leaves the function, and is then an error
of the call. So the state that an error needs costs nothing until there is one, beyond keeping its values alive.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import Source
from .descriptor import OBJECT, Descriptor, Tracking
from .graph import Block, Node, Value
from .op import Errors, InternalOp, Op, structural
from .regions import Execution, Flow, RegionView, keep_only, replaying, view_of
from .rewriter import take_as_arguments
from .schema import Schema, each, is_count, of_type

if TYPE_CHECKING:
    from .builder import Builder

CALLER = 0  # the label of no `try`


class LandingPad(RegionView):
    """The view of an `on_error` node, whose block runs when a node that it covers fails.

    A pad for a `try` yields the handler's arguments. A pad for the caller yields the new values of the inputs at
    `written`, and then its `exit_values`.
    """

    __slots__ = ()
    titles, repeats = ("pad",), False

    @property
    def body(self) -> Block:
        return self.node.blocks[0]

    @property
    def error(self) -> Value:
        return self.body.args[0]

    @property
    def label(self) -> int:
        return self.node.attrs["to"]  # type: ignore[no-any-return]

    @property
    def exit(self) -> int | None:
        """Which of the signature's exits the caller is to take, if any."""
        return self.node.attrs.get("exit")

    @property
    def written(self) -> tuple[int, ...]:
        return self.node.attrs.get("written", ())  # type: ignore[no-any-return]

    @property
    def exit_values(self) -> list[Value]:
        """What it yields for the stores of its `exit`."""
        return self.body.yields[len(self.written) :]

    @exit_values.setter
    def exit_values(self, values: list[Value]) -> None:
        self.body.yields[len(self.written) :] = values

    @property
    def has_stores(self) -> bool:
        """Whether it gives the caller anything to store."""
        return bool(self.written) or self.exit is not None

    @property
    def is_idle(self) -> bool:
        """Whether it only lets the error leave the function, as if there were no pad."""
        return self.label == CALLER and not (self.body.nodes or self.has_stores)

    @property
    def types(self) -> list[Descriptor]:
        """The descriptors of its yields, with the trackings that they had before the passes dropped any."""
        types = [value.type for value in self.body.yields]
        levels = self.node.attrs.get("trackings") or [type.tracking for type in types]
        return [type.but(tracking=level) for type, level in zip(types, levels, strict=True)]

    def drop_written(self, kept: Sequence[bool]) -> None:
        """Stop yielding the inputs that are not kept."""
        attrs, all_kept = self.node.attrs, [*kept, *[True] * len(self.exit_values)]
        trackings = keep_only([type.tracking for type in self.types], all_kept)
        self.node.attrs = attrs | {"written": tuple(keep_only(self.written, kept)), "trackings": tuple(trackings)}
        self.body.yields = keep_only(self.body.yields, all_kept)

    def flows(self) -> list[Flow]:
        """It has no edges of its own: `Try.flows` lists those from its yields to the handler."""
        return []

    def inherits_cover(self, block: Block) -> bool:
        return False

    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        builder.landing_pad(self.node.attrs, replaying(builder, self.body, values))
        return []

    def execute(self, operands: Sequence[Any]) -> Execution:
        yield from ()
        return ()

    def count_fault(self) -> str | None:
        is_right = [len(block.args) for block in self.node.blocks] == [1] and not self.node.outputs
        count = len(self.body.yields) if is_right else -1
        fits = len(self.written) <= count and len(self.node.attrs.get("trackings", ())) in (0, count)
        return None if fits else "has the wrong blocks"

    def type_fault(self) -> str | None:
        return None if self.error.type == OBJECT else "needs an object for its error"

    def controls(self) -> list[Value]:
        return self.body.yields if self.label == CALLER else []

    @property
    def must_run(self) -> bool:
        return False


class Caught(Exception):
    """Thrown into the execution of a `try`, with what a pad has yielded."""


class Try(RegionView):
    """Gives what its body yields, or, if a pad leads out of that, what its handler yields."""

    __slots__ = ()
    titles, repeats = ("body", "handler"), False

    @property
    def body(self) -> Block:
        return self.node.blocks[0]

    @property
    def handler(self) -> Block:
        return self.node.blocks[1]

    @property
    def label(self) -> int:
        return self.node.attrs["label"]  # type: ignore[no-any-return]

    @property
    def results(self) -> list[Value]:
        return self.node.outputs

    @property
    def pads(self) -> list[LandingPad]:
        return list(pads_to(self.label, self.body))

    def add_state(self, values: Sequence[Value]) -> list[Value]:
        """Make each pad yield these values, and the handler take them as arguments. Gives the new arguments."""
        for pad in self.pads:
            pad.body.yields = [*pad.body.yields, *values]
        return take_as_arguments(self.handler, values)

    def set_state(self, old: Value, new: Value) -> None:
        """Replace an argument of the handler. Uses of the old one are left to the caller."""
        self.handler.args[self.handler.args.index(old)] = new

    def set_result(self, old: Value, new: Value) -> None:
        """Replace a result. Uses of the old one are left to the caller."""
        self.results[self.results.index(old)] = new

    def inherits_cover(self, block: Block) -> bool:
        return block is self.body

    def flows(self) -> list[Flow]:
        caught = (Flow(*ends) for pad in self.pads for ends in zip(pad.body.yields, self.handler.args, strict=True))
        given = (Flow(*ends) for block in self.node.blocks for ends in zip(block.yields, self.results, strict=True))
        return [*caught, *given]

    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        body, handler = (replaying(builder, block, values) for block in self.node.blocks)
        return builder.try_(self.label, body, handler, [arg.type for arg in self.handler.args])

    def execute(self, operands: Sequence[Any]) -> Execution:
        try:
            return (yield self.body, ())
        except Caught as caught:
            state = caught.args
        return (yield self.handler, state)

    def count_fault(self) -> str | None:
        if len(self.node.blocks) != 2 or self.body.args or self.label == CALLER:
            return "has the wrong blocks"
        if any(len(block.yields) != len(self.results) for block in self.node.blocks):
            return f"has a block that does not give {len(self.results)} values"
        is_fed = all(len(pad.body.yields) == len(self.handler.args) for pad in self.pads)
        return None if is_fed else "has a pad that does not fit its handler"

    def controls(self) -> list[Value]:
        return []

    def prune(self, live: Any) -> None:
        kept = [arg in live for arg in self.handler.args]
        self.handler.args = keep_only(self.handler.args, kept)
        for pad in self.pads:
            pad.body.yields = keep_only(pad.body.yields, kept)
        kept = [result in live for result in self.results]
        self.node.outputs = keep_only(self.results, kept)
        for block in self.node.blocks:
            block.yields = keep_only(block.yields, kept)

    @property
    def must_run(self) -> bool:
        return False


ON_ERROR = Op(
    "on_error",
    structural,
    structural,
    many=True,
    regions=LandingPad,
    schema=Schema(
        "", {"to": is_count}, {"exit": is_count, "written": each(is_count), "trackings": each(of_type(Tracking))}
    ),
)
TRY = Op("try", structural, structural, many=True, regions=Try, schema=Schema("", {"label": is_count}))

# Where Ctrl-C may be raised. A program that has a pad is interrupted only there and in the user's host calls, since
# only there is a pad known to be up to date. In any other program a back end chooses the places.
SAFEPOINT = Op("safepoint", lambda: (), lambda: (), many=True, schema=Schema(""))


def empty_pad(source: Source | None = None) -> Node:
    """An idle pad, which ends the cover of the one before it."""
    return Node(ON_ERROR, [], {"to": CALLER}, [Block([Value(OBJECT, name="error")])], source)


def pads_to(label: int, block: Block) -> Iterator[LandingPad]:
    """The pads in a block, at any depth, that lead out of it to this label."""
    for node in block.nodes:
        if node.op is ON_ERROR and node.attrs["to"] == label:
            yield LandingPad(node)
        for inner in node.blocks[node.op is TRY and node.attrs["label"] == label :]:
            yield from pads_to(label, inner)


def errors_at(node: Node, unnamed: type[BaseException] = BaseException) -> Errors:
    """The errors that may start at this node.

    A safepoint or an effect of the user's names none, but Ctrl-C or a closed pipe may stop it. It gives `unnamed`.
    """
    may_be_stopped = node.op is SAFEPOINT or (node.op.effect and not isinstance(node.op, InternalOp))
    return node.errors or ((unnamed,) if may_be_stopped else ())


def needs_cover(node: Node) -> bool:
    """Whether an error may start at this node."""
    return bool(errors_at(node))


def covers(block: Block) -> Iterator[tuple[Node, Node | None]]:
    """Each node at any depth at which an error may start, with the pad that covers it."""
    return (pair for pair in each_with_cover(block) if needs_cover(pair[0]))


def each_with_cover(block: Block, outer: Node | None = None) -> Iterator[tuple[Node, Node | None]]:
    """Each node at any depth, with the pad that covers it."""
    for node in block.nodes:
        yield node, outer
        for inner in node.blocks:
            yield from each_with_cover(inner, outer if view_of(node).inherits_cover(inner) else None)
        outer = node if node.op is ON_ERROR else outer


def has_pads(block: Block) -> bool:
    return any(node.op is ON_ERROR for node in block.walk())
