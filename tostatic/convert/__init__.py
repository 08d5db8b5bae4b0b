"""From a function's source to code whose blocks, calls, loads and stores go through operators.

The passes only rearrange. Whether a block runs in Python or is staged is decided by the operators, as it runs.
"""

from __future__ import annotations

import ast
import weakref
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from .desugar import Desugar, lambda_to_def, mangle
from .outline import Outline
from .scopes import closure_scope
from .source import NoSource, find_function, first_line, nested_code
from .syntax import GLOBALS, OPERATORS, Names, define, is_generated, parameters

__all__ = ["GLOBALS", "OPERATORS", "Converted", "NoSource", "convert", "is_converted", "is_generated", "original_code"]


@dataclass(frozen=True)
class Converted:
    tree: ast.FunctionDef
    code: CodeType

    def instantiate(self, like: FunctionType, closure: dict[str, CellType]) -> FunctionType:
        """The converted function. `closure` has the original's free variables, `OPERATORS` and `GLOBALS`."""
        cells = tuple(closure[name] for name in self.code.co_freevars)
        function = FunctionType(self.code, like.__globals__, like.__name__, None, cells)
        function.__qualname__ = like.__qualname__
        return function


# Equal code objects may come from different files, so these are keyed by identity.
_converted: dict[int, Converted] = {}
_originals: dict[int, CodeType | None] = {}


def convert(function: FunctionType) -> Converted:
    """Raises NoSource."""
    code = function.__code__
    if id(code) not in _converted:
        try:
            _remember(_converted, code, _convert(code, function.__globals__))
        except RecursionError:
            raise NoSource("its code is nested too deeply to be rewritten") from None
    return _converted[id(code)]


def is_converted(code: CodeType) -> bool:
    return id(code) in _originals


def original_code(code: CodeType) -> CodeType | None:
    """For a function that converted code defined: what it would have been without conversion."""
    return _originals[id(code)]


def _remember(table: dict[int, Any], code: CodeType, value: Any) -> None:
    table[id(code)] = value
    weakref.finalize(code, table.pop, id(code), None)


def _convert(code: CodeType, namespace: dict[str, Any]) -> Converted:
    node, class_name = find_function(code, namespace)
    for inner in ast.walk(node):
        name = getattr(inner, "id", None) or getattr(inner, "arg", None) or ""
        if name in (OPERATORS, GLOBALS) or is_generated(name):
            raise NoSource(f"its variable `{name}` has a name that conversion needs for itself")
    tree = lambda_to_def(node, "lambda_") if isinstance(node, ast.Lambda) else node
    tree.decorator_list, tree.args.defaults, tree.args.kw_defaults = [], [], [None] * len(tree.args.kwonlyargs)
    if class_name:
        mangle(tree, class_name)
    names = Names()
    Desugar(names).visit(tree)
    Outline(names, closure_scope(code.co_freevars)).visit(ast.fix_missing_locations(tree))
    return Converted(tree, _compile(tree, code))


def _compile(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    factory = define("_factory0_", parameters(OPERATORS, GLOBALS, *like.co_freevars), [tree])
    module = ast.fix_missing_locations(ast.Module([ast.copy_location(factory, tree)], []))
    _, compiled, *_ = nested_code(compile(module, like.co_filename, "exec", dont_inherit=True))
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    originals = {(node.name, first_line(node)): getattr(node, "original", None) for node in definitions}

    def renamed(code: CodeType, around: CodeType) -> CodeType:
        """Under the name of the user's function that it is, or is a block of, which is what frames then show."""
        original = originals.get((code.co_name, code.co_firstlineno))
        named = original or around
        constants = tuple(renamed(each, named) if isinstance(each, CodeType) else each for each in code.co_consts)
        code = code.replace(co_name=named.co_name, co_qualname=named.co_qualname, co_consts=constants)
        _remember(_originals, code, original)
        return code

    return renamed(compiled, like)
