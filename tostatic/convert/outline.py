"""Makes each block a function, and each compound statement a call of an operator that decides how to run it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from .expressions import RouteExpressions
from .jumps import lower_jumps
from .scopes import LexicalScope, class_scope, function_scope, stored_names
from .syntax import (
    Names,
    all_parameters,
    apply,
    assign,
    cells,
    define,
    is_generated,
    is_generator,
    is_operator,
    load,
    operator,
    parameters,
    placed,
    thunk,
)


class Outline(RouteExpressions):
    def __init__(self, names: Names, closure: LexicalScope) -> None:
        self.names, self.scope = names, closure

    def statements(self, nodes: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for node in nodes:
            notice, result = self._notice_of_free_variables(node), self.visit(node)
            done += placed([*(result if isinstance(result, list) else [result]), *notice], node)
        return done

    def _notice_of_free_variables(self, node: ast.stmt) -> list[ast.stmt]:
        """The statement that says which variables from outside the converted function `node` has just bound."""
        is_binding = isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)
        owners = {name: self.scope.owner(name) for name in (stored_names([node]) if is_binding else ())}
        free = [name for name, owner in owners.items() if owner and owner.parent is None]
        return [ast.Expr(apply("assigned", cells(free)))] if free else []

    def _block_body(self, body: Sequence[ast.stmt], local: frozenset[str] = frozenset()) -> list[ast.stmt]:
        """`body`, after it has told the journal which variables of other functions it may write."""
        written = [name for name in stored_names(body) if name not in local and self.scope.owner(name)]
        announcement = [ast.Nonlocal(written), ast.Expr(apply("writes", cells(written)))] if written else []
        return [*announcement, *self.statements(body)]

    def _outlined(self, stem: str, body: Sequence[ast.stmt], *args: str) -> ast.FunctionDef:
        return define(self.names.fresh(stem), parameters(*args), self._block_body(body))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        node.args = self.visit(node.args)
        node.decorator_list = [apply("call", self.visit(decorator)) for decorator in node.decorator_list]
        if not is_generator(node):
            lower_jumps(node, self.names)
        outer, self.scope = self.scope, function_scope(node, self.scope)
        named = {parameter.arg for parameter in all_parameters(node.args)}
        start: list[ast.stmt] = [
            ast.AnnAssign(ast.Name(name, ast.Store()), load("object"), None, 1)  # makes it local, and leaves it unbound
            for name in self.scope.shared
            if name not in named
        ]
        if self.scope.shared:
            start.append(ast.Expr(apply("declare", cells(self.scope.shared))))
        if node.args.kwarg:
            start.append(ast.Expr(apply("new", load(node.args.kwarg.arg))))
        node.body, self.scope = [*start, *self._block_body(node.body, self.scope.own)] or [ast.Pass()], outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.stmt:
        return assign(node.name, apply("refuse", "`async def`"))

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        bases = [self.visit(base) for base in node.bases]
        node.bases = [base if isinstance(base, ast.Starred) else apply("base_class", base) for base in bases]
        node.keywords = list(map(self.visit, node.keywords))
        for keyword in node.keywords:
            keyword.value = apply("base_class", keyword.value) if keyword.arg == "metaclass" else keyword.value
        node.decorator_list = [apply("call", self.visit(decorator)) for decorator in node.decorator_list]
        outer, self.scope = self.scope, class_scope(node, self.scope)
        node.body, self.scope = self.statements(node.body), outer
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal | ast.Global) -> ast.stmt:
        return ast.Pass()

    visit_Global = visit_Nonlocal

    def visit_Expr(self, node: ast.Expr) -> Any:
        call = node.value
        if isinstance(call, ast.Call) and is_operator(call.func) and call.func.attr == "forget":  # type: ignore[attr-defined]
            names = [name for name in self.scope.forgotten if not is_generated(name)]
            return [ast.Expr(apply("forget", cells(names)))] if names else []
        return self.generic_visit(node)

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for target in node.targets:
            if isinstance(target, ast.Tuple | ast.List):
                done += self.visit_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Name) and self.scope.owner(target.id) and not self.scope.is_class:
                done.append(ast.Expr(apply("unbind", cells([target.id]))))
            else:
                done.append(ast.Delete([self.visit(target)]))
        return done

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value, done = self.visit(node.value), []
        if len(node.targets) > 1:
            done.append(assign(shared := self.names.fresh("value"), value))
            value = load(shared)
        for target in node.targets:
            layout = _take_layout(target)
            done.append(assign(self.visit(target), value if layout is None else apply("unpack", value, layout)))
        return list(done)

    def visit_If(self, node: ast.If) -> Any:
        if not self.scope.outlines:
            return self._kept(node, test=apply("python_truth", self.test(node.test)))
        arms = [self._outlined(stem, body) for stem, body in (("then", node.body), ("else", node.orelse)) if body]
        return [*arms, ast.Expr(apply("if_", self.test(node.test), *(load(arm.name) for arm in arms)))]

    def visit_While(self, node: ast.While) -> Any:
        if not self.scope.outlines:
            return self._kept(node, test=apply("python_truth", self.test(node.test)))
        body = self._outlined("body", node.body)
        return [body, ast.Expr(apply("while_", thunk(self.test(node.test)), load(body.name), *_stop(node)))]

    def visit_For(self, node: ast.For) -> Any:
        item, items = self.names.fresh("item"), self.visit(node.iter)
        node.body[:0] = placed([assign(node.target, load(item))], node)
        if not self.scope.outlines:
            return self._kept(node, target=ast.Name(item, ast.Store()), iter=apply("python_iter", items))
        body = self._outlined("body", node.body, item)
        return [body, ast.Expr(apply("for_", items, load(body.name), *_stop(node)))]

    def _kept(self, node: ast.If | ast.While | ast.For, **fields: ast.expr) -> ast.stmt:
        node.__dict__.update(fields, body=self.statements(node.body), orelse=self.statements(node.orelse))
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return ast.Expr(apply("raise_", *map(self.visit, filter(None, [node.exc, node.cause])))) if node.exc else node

    def visit_With(self, node: ast.With) -> Any:
        (item,), value = node.items, self.names.fresh("entered")
        manager = self.visit(item.context_expr)
        node.body[:0] = placed([assign(item.optional_vars, load(value))] if item.optional_vars else [], node)
        if not self.scope.outlines:
            kept = ast.withitem(apply("context", manager), ast.Name(value, ast.Store()))
            return ast.With([kept], self.statements(node.body))
        body = self._outlined("body", node.body, value)
        return [body, ast.Expr(apply("with_", manager, load(body.name)))]

    def visit_Try(self, node: ast.Try) -> list[ast.stmt]:
        if not self.scope.outlines:
            return self.visit_TryStar(node)
        rebound = set(stored_names(node.body))
        body = self._outlined("try", node.body)
        if not node.handlers:
            final = self._outlined("finally", node.finalbody)
            jumped = [thunk(load(node.jumped))] if hasattr(node, "jumped") else []
            return [body, final, ast.Expr(apply("finally_", load(body.name), load(final.name), *jumped))]
        handlers = list(map(self._handler, node.handlers))
        otherwise = [self._outlined("else", node.orelse)] if node.orelse else []
        clauses = [self._clause(a.type, b.name, rebound) for a, b in zip(node.handlers, handlers, strict=True)]
        call = apply("try_", load(body.name), ast.Tuple([*clauses], ast.Load()), *(load(x.name) for x in otherwise))
        return [body, *handlers, *otherwise, ast.Expr(call)]

    def _clause(self, classes: ast.expr | None, handler: str, rebound: set[str]) -> ast.expr:
        parts = list(ast.walk(classes)) if classes else []
        is_plain = all(isinstance(x, ast.Name | ast.Attribute | ast.Tuple | ast.Load) for x in parts)
        is_settled = is_plain and rebound.isdisjoint(x.id for x in parts if isinstance(x, ast.Name))
        caught = thunk(self.visit(classes) if classes else operator("ANY_ERROR"))
        return ast.Tuple([caught, ast.Constant(is_settled), load(handler)], ast.Load())

    def _handler(self, node: ast.ExceptHandler) -> ast.FunctionDef:
        error = self.names.fresh("error")
        node.body[:0] = placed([assign(node.name, load(error))] if node.name else [], node)
        function = self._outlined("except", node.body, error)
        if node.name and self.scope.owner(node.name):
            function.body += placed([ast.Expr(apply("clear", cells([node.name])))], node)
        return ast.copy_location(function, node)

    def visit_TryStar(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        """It stays Python's own."""
        node.body, node.orelse = self.statements(node.body), self.statements(node.orelse)
        for handler in node.handlers:
            handler.type, handler.body = handler.type and self.visit(handler.type), self.statements(handler.body)
        if node.handlers:
            caught = [handler.type or operator("ANY_ERROR") for handler in node.handlers]
            node.body = [ast.With([ast.withitem(apply("catching", *caught))], node.body)]
            node.handlers.insert(0, ast.ExceptHandler(operator("NOT_THE_USERS"), None, [ast.Raise()]))
        if not node.finalbody:
            return [node]
        if hasattr(node, "jumped"):  # it would swallow any error, a run-time one too
            node.finalbody = placed([ast.Expr(apply("refuse", "A jump out of this `finally`"))], node.finalbody[0])
        mark = self.names.fresh("mark")
        node.finalbody = [ast.With([ast.withitem(apply("cleanup", load(mark)))], self.statements(node.finalbody))]
        return [assign(mark, apply("mark")), node]


def _stop(loop: ast.While | ast.For) -> list[ast.expr]:
    flags = getattr(loop, "stop", [])
    return [thunk(apply("none_of", *map(load, flags)))] if flags else []


def _take_layout(target: ast.expr) -> Any:
    """How a target unpacks: None, "*", or a tuple of these. Its stars are removed, as `unpack` makes their lists."""
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    layout = tuple("*" if isinstance(item, ast.Starred) else _take_layout(item) for item in target.elts)
    target.elts = [item.value if isinstance(item, ast.Starred) else item for item in target.elts]
    return layout
