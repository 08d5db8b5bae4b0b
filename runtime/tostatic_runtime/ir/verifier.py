"""The verifier: checks a program's scopes, schemas, descriptors, regions and calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import sizes
from .descriptor import Descriptor
from .exits import CALLER, ON_ERROR, TRY
from .functions import CALL, callee_of
from .graph import Block, Node, Value
from .program import Program
from .regions import sources_of, view_of


class MalformedProgram(Exception):
    """A fault in tostatic itself, or in a file that claims to hold a program."""


class Verifier:
    """Verifies a program after each of several passes, and infers again only the nodes that have changed."""

    def __init__(self, *, schemas: bool = True) -> None:
        """Without `schemas`, only region ops are held to theirs."""
        self._schemas = schemas
        self._labels = [CALLER]  # of each `try` whose body is being verified
        self._sound: dict[Node, tuple[Any, ...]] = {}

    def verify(self, program: Program, after: str = "building") -> None:
        try:
            for body in program.bodies:
                self._block(body, set())
            for function in program.functions:
                if fault := function.result_fault():
                    raise MalformedProgram(f"`{function}` {fault}")
        except MalformedProgram as error:
            raise MalformedProgram(f"after {after}: {error}\n{program}") from None

    def _block(self, block: Block, visible: set[Value]) -> None:
        visible.update(block.args)
        for node in block.nodes:
            if fault := self._fault(node, visible):
                raise MalformedProgram(f"`{node}` at {node.source} {fault}")
            visible.update(node.outputs)
        if not visible.issuperset(block.yields):
            raise MalformedProgram("a block yields a value that is not in scope")
        visible.difference_update(block.own_values())

    def _fault(self, node: Node, visible: set[Value]) -> str | None:
        if not visible.issuperset(node.inputs):
            return "reads a value that is not in scope"
        for inner in node.blocks:
            is_body = node.op is TRY and inner is node.blocks[0]
            self._labels += [node.attrs.get("label", CALLER)] * is_body
            self._block(inner, visible)
            del self._labels[len(self._labels) - is_body :]
        if node.op is ON_ERROR and node.attrs.get("to") not in self._labels:
            return "leads to no handler"
        for value in node.outputs:
            if value.producer is not node or value in visible:
                return "redefines a value"
        if node.blocks or node.op.regions:
            return _region_fault(node)
        operands = [value.type for value in node.inputs]
        state = node.op, operands, [value.type for value in node.outputs], id(node.attrs), node.attrs
        if node.op is CALL or self._sound.get(node) != state:
            if fault := (_schema_fault(node) if self._schemas else None) or _op_fault(node, operands):
                return fault
            self._sound[node] = state  # it holds the attributes, so that no other dict takes their id
        return None


def verify(program: Program, after: str = "building") -> None:
    Verifier().verify(program, after)


def _op_fault(node: Node, operands: Sequence[Descriptor]) -> str | None:
    if node.op is CALL and not callee_of(node).accepts(operands):
        return "does not fit its callee"
    return _type_fault(node.op.results(operands, node.attrs), [value.type for value in node.outputs])


def _schema_fault(node: Node) -> str | None:
    fault = node.op.schema.fault([value.type for value in node.inputs], node.attrs) if node.op.schema else None
    return fault and f"is not valid: {fault}"


def _region_fault(node: Node) -> str | None:
    if node.op.regions is None:
        return "owns blocks, but is no region op"
    view = view_of(node)
    if fault := view.count_fault() or _schema_fault(node) or view.type_fault():
        return fault
    sources = sources_of(node)
    for target, direct in sources.items():  # What reaches a result through a block's argument must fit it too.
        for source in (*direct, *(earlier for value in direct for earlier in sources.get(value, ()))):
            if not _agree(source.type, target.type):
                return _type_fault([source.type], [target.type])
    return None


def _agree(a: Descriptor, b: Descriptor) -> bool:
    if a is b or a == b:
        return True
    return a.is_like(b) and all(sizes.same(m, n) is not False for m, n in zip(a.shape, b.shape, strict=True))


def _type_fault(given: Sequence[Descriptor], declared: Sequence[Descriptor]) -> str | None:
    if len(given) == len(declared) and all(map(_agree, given, declared)):
        return None
    found, wanted = (", ".join(map(str, types)) for types in (given, declared))
    return f"gives ({found}) where ({wanted}) is declared"
