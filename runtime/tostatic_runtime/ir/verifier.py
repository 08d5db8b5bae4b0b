"""Checks that a program is well formed: scopes, descriptors and the signatures of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from . import sizes
from .descriptor import BOOL, INT, Descriptor, Kind
from .graph import IF, WHILE, Block, Node, Program, Value


class MalformedProgram(Exception):
    """A fault in tostatic itself, or in a file that claims to hold a program."""


def verify(program: Program, after: str = "building") -> None:
    try:
        _verify_block(program.body, set())
    except MalformedProgram as fault:
        raise MalformedProgram(f"after {after}: {fault}\n{program}") from None


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.args)
    for node in block.nodes:
        where = f"`{node}` at {node.source}"
        _expect(visible.issuperset(node.inputs), f"{where} reads a value that is not in scope")
        for inner in node.blocks:
            _verify_block(inner, visible)
        _verify_node(node, where)
        _expect(all(v.producer is node and v not in visible for v in node.outputs), f"{where} redefines a value")
        visible.update(node.outputs)
    _expect(visible.issuperset(block.yields), "a block yields a value that is not in scope")
    visible.difference_update(block.own_values())


def _verify_node(node: Node, where: str) -> None:
    if node.op is IF:
        _expect(_is_scalar(node.inputs[0], BOOL), f"{where} needs a boolean")
        for block in node.blocks:
            _expect_types(block.yields, node.outputs, where)
    elif node.op is WHILE:
        (body,), (limit, go, *starts) = node.blocks, node.inputs
        _expect(_is_scalar(limit, INT) and _is_scalar(body.args[0], INT), f"{where} needs an integer limit and index")
        _expect(_is_scalar(go, BOOL) and _is_scalar(body.yields[0], BOOL), f"{where} needs a boolean")
        for flowing in (starts, body.yields[1:]):
            _expect_types(flowing, body.args[1:], where)
            _expect_types(flowing, node.outputs, where)
    else:
        inferred = node.op.results([value.type for value in node.inputs], node.attrs)
        _expect_types([Value(type) for type in inferred], node.outputs, where)


def _is_scalar(value: Value, dtype: object) -> bool:
    return value.type.kind is not Kind.LIST and value.type.dtype == dtype and not value.type.shape


def _agree(a: Descriptor, b: Descriptor) -> bool:
    alike = (a.kind, a.item_kind, a.dtype, a.ndim) == (b.kind, b.item_kind, b.dtype, b.ndim)
    return alike and all(sizes.same(m, n) is not False for m, n in zip(a.shape, b.shape, strict=True))


def _expect_types(given: Sequence[Value], declared: Sequence[Value], where: str) -> None:
    if len(given) != len(declared) or not all(_agree(a.type, b.type) for a, b in zip(given, declared, strict=True)):
        found, wanted = (", ".join(str(value.type) for value in values) for values in (given, declared))
        raise MalformedProgram(f"{where} gives ({found}) where ({wanted}) is declared")


def _expect(holds: bool, fault: str) -> None:
    if not holds:
        raise MalformedProgram(fault)
