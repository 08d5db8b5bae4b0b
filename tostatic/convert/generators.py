"""Gives a generator function a second form that hands its items to a callback, so that its loops can be staged."""

from __future__ import annotations

import ast
import copy

from .scopes import stored_names
from .syntax import Names, all_parameters, apply, define, is_generator, load, parameters, placed, walk_scope

_YIELDS = (ast.Yield, ast.YieldFrom)


def emit_or_return(emit: str, element: ast.expr) -> ast.stmt:
    """`emit` returns True when its consumer wants no more."""
    return ast.If(ast.Call(load(emit), [element], []), [ast.Return(None)], [])


def _only_gives(function: ast.FunctionDef) -> bool:
    """Whether no value can come back into it through a `yield`."""
    nodes = list(walk_scope(function.body))
    statements = sum(isinstance(node, ast.Expr) and isinstance(node.value, _YIELDS) for node in nodes)
    return statements == sum(isinstance(node, _YIELDS) for node in nodes)


def _sees_errors(function: ast.FunctionDef) -> bool:
    guarded = (node for node in walk_scope(function.body) if isinstance(node, ast.Try | ast.TryStar | ast.With))
    return any(isinstance(node, _YIELDS) for node in walk_scope(guarded))


def split_generator(function: ast.FunctionDef, names: Names) -> None:
    if hasattr(function, "is_pulled") or not is_generator(function) or not _only_gives(function):
        return
    push, pull, emit = map(names.fresh, ("comprehension", "comprehension", "emit"))
    rebound = [arg.arg for arg in all_parameters(function.args) if arg.arg in stored_names(function.body)]
    start: list[ast.stmt] = [ast.Nonlocal(rebound)] if rebound else []
    pushed = [_Push(emit, names).visit(node) for node in copy.deepcopy(function.body)]
    forms = [
        define(push, parameters(names.fresh("items"), emit), [*start, *pushed]),
        define(pull, parameters(), [*copy.deepcopy(start), *function.body]),
    ]
    forms[1].__dict__["is_pulled"] = True
    made = apply("generator", load(push), None, False, load(pull), _sees_errors(function))
    function.body = placed([*forms, ast.Return(made)], function)


class _Push(ast.NodeTransformer):
    def __init__(self, emit: str, names: Names) -> None:
        self.emit, self.names = emit, names

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if isinstance(node.value, ast.Yield):
            return ast.copy_location(emit_or_return(self.emit, node.value.value or ast.Constant(None)), node)
        if isinstance(node.value, ast.YieldFrom):
            item = self.names.fresh("element")
            loop = ast.For(ast.Name(item, ast.Store()), node.value.value, [emit_or_return(self.emit, load(item))], [])
            return ast.copy_location(loop, node)
        return node
