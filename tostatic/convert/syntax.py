"""Small tools for making and searching syntax trees."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

OPERATORS, GLOBALS = "_ts_", "_globals_"  # the two names that converted code gets from its closure
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Names:
    """Makes names for generated variables and functions."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def fresh(self, stem: str) -> str:
        return f"_{stem}{next(self._numbers)}_"


def is_generated(name: str) -> bool:
    return re.fullmatch(r"_[a-z]+\d+_", name) is not None


def is_temporary(name: str) -> bool:
    """A generated name that never outlives the block in which it is set."""
    return re.fullmatch(r"_(target|subject|lambda|comprehension)\d+_", name) is not None


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(target: str | ast.expr, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(target, ast.Store()) if isinstance(target, str) else target], value)


def operator(name: str) -> ast.Attribute:
    return ast.Attribute(load(OPERATORS), name, ast.Load())


def apply(name: str, *args: Any) -> ast.Call:
    """A call of an operator. An argument that is not syntax is a constant."""
    return ast.Call(operator(name), [arg if isinstance(arg, ast.AST) else ast.Constant(arg) for arg in args], [])  # type: ignore[misc]


def is_operator(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == OPERATORS


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), body)


def cells(names: Iterable[str]) -> ast.Lambda:
    """A function whose closure is these variables, which is how an operator reaches them."""
    return thunk(ast.Tuple([load(name) for name in names], ast.Load()))


def define(name: str, args: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node = ast.parse("def f(): pass").body[0]  # so that it has the fields of this Python version
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, args, body or [ast.Pass()]
    del node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
    return node


def placed(nodes: Iterable[ast.stmt], origin: ast.AST) -> list[ast.stmt]:
    """`nodes`, where those that have no position take that of `origin`."""
    nodes = list(nodes)
    for node in nodes:
        if not hasattr(node, "lineno"):  # its first line alone, which is then the line of any call that it makes
            ast.copy_location(node, origin)
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return nodes


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, but not what is inside a nested function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from walk_scope(ast.iter_child_nodes(node))


def is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk_scope(function.body))


def all_parameters(args: ast.arguments) -> list[ast.arg]:
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *filter(None, [args.vararg, args.kwarg])]
