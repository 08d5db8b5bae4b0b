"""Which function each name belongs to, and which names are written from outside their own function body."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .syntax import all_parameters, is_generator, is_temporary, walk_scope


def stored_names(body: Iterable[ast.AST]) -> list[str]:
    found = []
    for node in walk_scope(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            found.append(node.name)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
    return [name for name in dict.fromkeys(found) if not is_temporary(name)]


def runs_cleanup(body: Iterable[ast.AST]) -> bool:
    """Whether code in it may run, and so raise, after a jump has begun."""
    return any(isinstance(node, ast.With) or getattr(node, "finalbody", None) for node in walk_scope(body))


def _declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def _walrus_targets(body: Iterable[ast.AST]) -> Iterator[str]:
    for node in walk_scope(body):
        if isinstance(node, ast.NamedExpr):
            yield node.target.id
        elif isinstance(node, ast.FunctionDef) and hasattr(node, "is_comprehension"):
            yield from _walrus_targets(node.body)


@dataclass(frozen=True)
class LexicalScope:
    parent: LexicalScope | None
    own: frozenset[str]
    shared: tuple[str, ...]  # own names that a block or a nested function writes: their cells are journalled
    globals: frozenset[str] = frozenset()
    forgotten: tuple[str, ...] = ()  # shared names that nothing can read once the function has returned
    outlines: bool = False  # a generator or a class body keeps Python's own control flow
    is_class: bool = False
    is_inlined: bool = False  # it is a comprehension that Python runs in the frame round it

    @property
    def frame(self) -> LexicalScope:
        return self.parent.frame if self.is_inlined and self.parent else self

    def owner(self, name: str) -> LexicalScope | None:
        """The scope that binds `name` as seen from here; None for a global."""
        scope: LexicalScope | None = self
        while scope and name not in scope.globals:
            if name in scope.own and (scope is self or not scope.is_class):
                return scope
            scope = scope.parent
        return None


def closure_scope(names: Iterable[str]) -> LexicalScope:
    return LexicalScope(None, frozenset(names), tuple(names))


def class_scope(node: ast.ClassDef, parent: LexicalScope) -> LexicalScope:
    return LexicalScope(
        LexicalScope(parent, frozenset(["__class__"]), ()), frozenset(stored_names(node.body)), (), is_class=True
    )


def function_scope(node: ast.FunctionDef, parent: LexicalScope) -> LexicalScope:
    nodes, walrus = list(walk_scope(node.body)), set(_walrus_targets(node.body))
    in_globals = _declared(nodes, ast.Global)
    own = {*(parameter.arg for parameter in all_parameters(node.args)), *stored_names(node.body)}
    own = own - walrus if hasattr(node, "is_comprehension") else own | walrus
    own -= in_globals | _declared(nodes, ast.Nonlocal)
    nested = [inner for item in nodes if isinstance(item, ast.FunctionDef | ast.ClassDef) for inner in ast.walk(item)]
    written = {*walrus, *_declared(nested, ast.Nonlocal)}
    written |= {item.id for item in nodes if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Del)}
    if outlines := not is_generator(node):
        written |= set(
            stored_names(item for item in nodes if isinstance(item, ast.If | ast.For | ast.While | ast.Try | ast.With))
        )
    shared = tuple(sorted(own & written))
    guarded = [item.body for item in nodes if isinstance(item, ast.Try | ast.With)]
    has_cleanup = any(getattr(item, "finalbody", None) for item in nodes) or any(map(runs_cleanup, guarded))
    captured = {item.id for item in nested if isinstance(item, ast.Name)}
    forgotten = () if has_cleanup else tuple(name for name in shared if name not in captured)
    is_inlined = hasattr(node, "is_comprehension") and sys.version_info >= (3, 12)
    return LexicalScope(parent, frozenset(own), shared, frozenset(in_globals), forgotten, outlines, False, is_inlined)
