"""The Python functions that native code calls for the nodes that it leaves to NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .....errors import located
from .....ir import Kind, Node
from .....signals import interruptible
from ....interpreter import caller_of, is_declared_error, kernel_attrs, run_kernel
from ....interrupts import runs_users_code
from .lists import NativeList


def callback(node: Node) -> Callable[..., tuple[Any, ...]]:
    """It takes the operands and gives a tuple. It may be called in a tight loop, so all choices are made here."""
    return interruptible(_bound(node)) if runs_users_code(node) else _bound(node)


def _bound(node: Node) -> Callable[..., tuple[Any, ...]]:
    if any(value.type.kind is Kind.LIST for value in node.inputs):
        return partial(_run_on_lists, node)
    attrs = kernel_attrs(node)
    kernel = node.op.bind(**attrs) if node.op.bind else partial(caller_of(node), partial(node.op.kernel, **attrs))
    many = node.op.many
    if node.op.bind and node.op.effect:
        return kernel

    def run(*operands: Any) -> tuple[Any, ...]:
        try:
            return tuple(kernel(*operands)) if many else (kernel(*operands),)
        except BaseException as error:
            if not is_declared_error(error, node):
                raise
            raise located(error, node.source) from None

    return run


def _run_on_lists(node: Node, *operands: Any) -> tuple[Any, ...]:
    pairs = zip(operands, node.inputs, strict=True)
    given = [tuple(NativeList(x, v.type)) if v.type.kind is Kind.LIST else x for x, v in pairs]
    return tuple(run_kernel(node, given))
