"""Converted code as text, for people. Nothing is ever compiled from it."""

from __future__ import annotations

import ast
import textwrap

import astor


class _SourceGenerator(astor.SourceGenerator):  # type: ignore[misc]
    """astor predates `except*`, and prints constants through classes that Python 3.14 removed."""

    def visit_Constant(self, node: ast.Constant) -> None:
        self.write(ast.unparse(node))

    def visit_TryStar(self, node: ast.TryStar) -> None:
        for line in textwrap.dedent(ast.unparse(node)).splitlines():
            self.statement(node, line)


def to_source(tree: ast.AST) -> str:
    return astor.to_source(tree, source_generator_class=_SourceGenerator)  # type: ignore[no-any-return]
