"""Routes every load, store, call and operator of an expression through the operators."""

from __future__ import annotations

import ast
from typing import Any

from .desugar import BINARY
from .scopes import LexicalScope
from .syntax import GLOBALS, OPERATORS, apply, cells, is_generated, is_operator, load, thunk

_UNARY: dict[type[ast.AST], str] = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}


class RouteExpressions(ast.NodeTransformer):
    scope: LexicalScope

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if isinstance(result, ast.expr) and result is not node and hasattr(node, "lineno"):
            ast.copy_location(result, node)
            result.end_lineno, result.end_col_offset = result.lineno, result.col_offset
        return result

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth is wanted, so that `a and b` need not join a with b."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, [self.test(value) for value in node.values])
        return ast.copy_location(apply("truth", self.visit(node)), node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == OPERATORS:
            return node
        owner = self.scope.owner(node.id)
        if owner is None:
            return node if is_generated(node.id) else ast.Attribute(load(GLOBALS), node.id, node.ctx)
        return self._read(node, owner) if isinstance(node.ctx, ast.Load) else node

    def _read(self, node: ast.Name, owner: LexicalScope, *peek: bool) -> ast.expr:
        operator = "read" if owner.frame is self.scope.frame else "read_free"
        return apply(operator, node, node.id, *peek) if node.id in owner.shared else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        name, value = node.target.id, self.visit(node.value)
        if self.scope.owner(name) is None:
            return apply("assign_global", load(GLOBALS), name, value)
        return apply("assign", cells([name]), value)  # it may end up inside a lambda

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return node if is_operator(node) else ast.Attribute(apply("at", self.visit(node.value)), node.attr, node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        holder = node.value if is_operator(node.value) else apply("at", self.visit(node.value))
        return ast.Subscript(holder, self.visit(node.slice), node.ctx)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if isinstance(function, ast.Attribute) and function.attr in ("append", "extend"):
            function = apply("call", self._peek(function))
        elif not is_operator(function) and not (isinstance(function, ast.Name) and is_generated(function.id)):
            function = apply("call", self.visit(function))
        return ast.Call(function, [self.visit(arg) for arg in node.args], [self.visit(kw) for kw in node.keywords])

    def _peek(self, node: ast.expr) -> ast.expr:
        """The way to a list that is appended to, reading nothing of it: a growing log is no reason to recapture."""
        if isinstance(node, ast.Name):
            if (owner := self.scope.owner(node.id)) is None:
                return ast.Attribute(apply("peek", load(GLOBALS)), node.id, ast.Load())
            return self._read(node, owner, True)
        if isinstance(node, ast.Attribute):
            return ast.Attribute(apply("peek", self._peek(node.value)), node.attr, ast.Load())
        if isinstance(node, ast.Subscript):
            return ast.Subscript(apply("peek", self._peek(node.value)), self.visit(node.slice), ast.Load())
        return self.visit(node)  # type: ignore[no-any-return]

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        return ast.Starred(apply("spread", self.visit(node.value)), node.ctx)

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = self.visit(node.value) if node.arg else apply("spread_items", self.visit(node.value))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return apply(BINARY[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        return apply(BINARY[type(node.ops[0])], self.visit(node.left), self.visit(node.comparators[0]))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return apply("none_of", self.test(node.operand))
        return (
            node if isinstance(node.operand, ast.Constant) else apply(_UNARY[type(node.op)], self.visit(node.operand))
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, [self.visit(value) for value in node.values])

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = apply("and_then" if isinstance(node.op, ast.And) else "or_else", value, thunk(result))
        return ast.copy_location(result, node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return apply("if_", self.test(node.test), thunk(self.visit(node.body)), thunk(self.visit(node.orelse)))

    def visit_List(self, node: ast.List | ast.Dict | ast.Set) -> ast.AST:
        self.generic_visit(node)
        return apply("new", node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node

    visit_Set = visit_List

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [value if key else apply("spread_items", value) for key, value in pairs]
        return self.visit_List(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return apply("text", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        conversion = chr(node.conversion) if node.conversion >= 0 else ""
        return apply(
            "field", self.visit(node.value), conversion, self.visit(node.format_spec) if node.format_spec else ""
        )

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        return ast.YieldFrom(apply("python_iter", self.visit(node.value)))
