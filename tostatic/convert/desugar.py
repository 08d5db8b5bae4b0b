"""Reduces Python to a smaller language, so that later passes meet fewer kinds of node.

Afterwards there are no lambdas, comprehensions, `match`, `assert`, augmented assignments or chained comparisons. A
`with` has one item, and a `try` has either handlers or a `finally`.
"""

from __future__ import annotations

import ast
import copy
from typing import Any

from .generators import emit_or_return, split_generator
from .patterns import match_to_ifs
from .syntax import Names, all_parameters, apply, assign, define, is_generated, load, operator, parameters, placed

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_COLLECTORS = {ast.ListComp: "list_of", ast.SetComp: "set_of", ast.DictComp: "dict_of"}


def mangle(node: ast.AST, class_name: str) -> None:
    """Spell private names as the compiler does inside a class, since converted code is compiled outside it."""
    for field in ("id", "attr", "arg")[: 2 if isinstance(node, ast.keyword) else 3]:
        name = getattr(node, field, None)
        if isinstance(name, str) and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{class_name.lstrip('_')}{name}")
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.ClassDef):
            mangle(child, class_name)


def lambda_to_def(node: ast.Lambda, name: str) -> ast.FunctionDef:
    function = define(name, node.args, placed([ast.Return(node.body)], node.body))
    function.__dict__["original"] = getattr(node, "original", None)
    return ast.copy_location(function, node)


class Desugar(ast.NodeTransformer):
    def __init__(self, names: Names) -> None:
        self.names = names
        self.hoisted: list[ast.stmt] = []  # definitions that go before the current statement
        self.receiver: str | None = None  # the first parameter of the function, for `super()`
        self.in_class = False

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return ast.copy_location(super().visit(node), node)
        outer, self.hoisted = self.hoisted, []
        result = super().visit(node)
        statements, self.hoisted = [*self.hoisted, *(result if isinstance(result, list) else [result])], outer
        return placed(statements, node)

    def statements(self, nodes: list[ast.stmt], origin: ast.AST) -> list[ast.stmt]:
        return [new for node in placed(nodes, origin) for new in self.visit(ast.fix_missing_locations(node))]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        for parameter in all_parameters(node.args):
            parameter.annotation = None
        node.returns, node.args = None, self.visit(node.args)
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        outer, positional = (self.receiver, self.in_class), [*node.args.posonlyargs, *node.args.args]
        split_generator(node, self.names)
        if positional and not is_generated(positional[0].arg):
            self.receiver = positional[0].arg
        self.in_class = False
        node.body = self.statements(node.body, node)
        self.receiver, self.in_class = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self.in_class = self.in_class, True
        self.generic_visit(node)
        self.in_class = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        name, args = self.names.fresh("lambda"), node.args
        # Defaults are evaluated where the lambda stands, not where its definition goes.
        defaults = ast.Tuple(args.defaults, ast.Load())
        named = {arg.arg: value for arg, value in zip(args.kwonlyargs, args.kw_defaults, strict=True) if value}
        args.defaults, args.kw_defaults = [], [None] * len(args.kwonlyargs)
        definition = self.visit(lambda_to_def(node, name))
        self.hoisted += definition
        keywords = ast.Dict([ast.Constant(key) for key in named], list(named.values()))
        return self.generic_visit(apply("as_lambda", load(name), defaults, keywords))  # type: ignore[return-value]

    def visit_comprehension_(self, node: Comprehension) -> ast.expr:
        """A function that hands each element to `emit`, until `emit` says to stop."""
        name, items, emit = map(self.names.fresh, ("comprehension", "items", "emit"))
        element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        body = emit_or_return(emit, element)
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = ast.If(condition, [body], [])
            body = ast.For(clause.target, load(items) if clause is node.generators[0] else clause.iter, [body], [])
        function = define(name, parameters(items, emit), [body])
        function.__dict__["is_comprehension"] = True
        definition = self.statements([function], node)
        self.hoisted += definition
        is_one_to_one = len(node.generators) == 1 and not node.generators[0].ifs
        elements = apply("generator", load(name), self.visit(node.generators[0].iter), is_one_to_one)
        return apply(_COLLECTORS[type(node)], elements) if type(node) in _COLLECTORS else elements

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_comprehension_

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        return self.statements(match_to_ifs(node, self.names), node)

    def visit_With(self, node: ast.With) -> Any:
        if len(node.items) > 1:
            node.items, node.body = node.items[:1], placed([ast.With(node.items[1:], node.body)], node)
        node.items, node.body = [self.visit(node.items[0])], self.statements(node.body, node)
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        if node.finalbody and node.handlers:
            node.body = placed([ast.Try(node.body, node.handlers, node.orelse, [])], node)
            node.handlers, node.orelse = [], []
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        error = ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], [])
        return self.statements([check if __debug__ else ast.Pass()], node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        """`y = a if c else b` joins at `y`, so that a mismatch has a name and matters only if `y` is read."""
        (target, *others), value = node.targets, node.value
        if others or not isinstance(target, ast.Name) or not isinstance(value, ast.IfExp) or is_generated(target.id):
            return self.generic_visit(node)
        arms: list[list[ast.stmt]] = [[assign(target.id, arm)] for arm in (value.body, value.orelse)]
        return self.statements([ast.If(value.test, *arms)], node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if self.in_class:  # a dataclass reads it
            node.value = node.value and self.visit(node.value)
            return node
        return self.statements([assign(node.target, node.value) if node.value else ast.Pass()], node)

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, steps = node.target, []

        def once(value: ast.expr) -> ast.Name:
            name = self.names.fresh("target")
            steps.append(assign(name, value))
            return load(name)

        if not isinstance(target, ast.Name):
            target.value = once(target.value)
        if isinstance(target, ast.Subscript):
            target.slice = once(ast.Subscript(operator("key"), target.slice, ast.Load()))
        current = copy.deepcopy(target)
        current.ctx = ast.Load()
        updated = apply("i" + BINARY[type(node.op)].rstrip("_"), current, node.value)
        return self.statements([*steps, assign(target, updated)], node)

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        """Each name is bound again to a module that is guarded."""
        bound = [(a.asname, a.name) if a.asname else (a.name.partition(".")[0],) * 2 for a in node.names]
        return [node, *(assign(name, apply("module", module, load("__package__"))) for name, module in bound)]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        """What is imported is read from its module like any other attribute, so that it is guarded."""
        module = apply("module", "." * node.level + (node.module or ""), load("__package__"))
        reads = [assign(a.asname or a.name, ast.Attribute(module, a.name, ast.Load())) for a in node.names]
        return [node, *reads]

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        middle = self.names.fresh("middle")
        first = ast.Compare(
            node.left, node.ops[:1], [ast.NamedExpr(ast.Name(middle, ast.Store()), node.comparators[0])]
        )
        both = ast.BoolOp(ast.And(), [first, ast.Compare(load(middle), node.ops[1:], node.comparators[1:])])
        return self.visit(ast.fix_missing_locations(ast.copy_location(both, node)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self.receiver:
            node.args = [load("__class__"), load(self.receiver)]
        return self.generic_visit(node)


# Each operator's name in the `operator` module.
BINARY: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitOr: "or_", ast.BitXor: "xor", ast.BitAnd: "and_"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in_", ast.NotIn: "not_in"},
}
