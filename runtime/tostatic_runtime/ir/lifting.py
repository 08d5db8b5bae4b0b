"""Lambda lifting: the values that a new function reads from the blocks around its call become its parameters."""

from __future__ import annotations

from collections.abc import Iterable

from .functions import Function, callee_of, calls_in, functions_called
from .graph import Block, Node, Value, clone_node
from .rewriter import rename_in, take_as_arguments


def lift_free_values(call: Node) -> None:
    """Close the callee, and each function that it reaches. A caller must then have its callee's free values too."""
    functions = functions_called(Block(nodes=[call]))
    calls = [call, *(each for function in functions for each in calls_in(function.body))]
    lifted: dict[Function, dict[Value, None]] = {function: {} for function in functions}
    is_growing = True
    while is_growing:
        is_growing = False
        for function, known in lifted.items():
            found = [value for value in function.body.free_values() if value not in known and not is_literal(value)]
            known.update(dict.fromkeys(found))
            is_growing |= bool(found)
            for each in calls:
                each.inputs += found if callee_of(each) is function else ()
    for function, known in lifted.items():
        close_over(function.body, known)


def is_literal(value: Value) -> bool:
    return value.constant is not None and not value.type.shape


def close_over(body: Block, parameters: Iterable[Value]) -> None:
    """Make these values parameters, and copy in the literals. They keep the caller's size symbols, as the body does."""
    take_as_arguments(body, parameters)
    copies: dict[Value, Value] = {}
    body.nodes[:0] = [clone_node(value.producer, copies) for value in body.free_values() if value.producer]
    rename_in(body, copies)
