"""Finds the syntax tree of a code object, and makes sure that it is the code that was loaded."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
import textwrap
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.Lambda

# These differ with the module's other statements, which a notebook compiles one at a time.
_INCIDENTAL = {"PUSH_NULL", "PRECALL", "CALL", "EXTENDED_ARG", "NOP", "RESUME", "CALL_KW"}
_RELOADED_CLASS = "__autoreload_class__"  # IPython compiles an edited method in a class of this name


class NoSource(Exception):
    """Says why a function has no usable source."""


def find_function(code: CodeType, namespace: dict[str, Any]) -> tuple[Function, str | None]:
    """A copy of the tree that `code` was compiled from, and the name of the class around it.

    Each function inside the tree has its own loaded code as `original`.
    """
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, namespace) or _typed_lines(code))
        if found := _find_in(text.removeprefix("\ufeff"), code):  # a zip archive's loader leaves a BOM in
            return _with_originals(copy.deepcopy(found[0]), code), found[1]
        linecache.checkcache(code.co_filename)  # the cached text may be older than a reloaded module
    if "IPython.extensions.autoreload" in sys.modules and (found := _find_reloaded(code, namespace)):
        return found
    has_file = text and code.co_filename != "<string>"  # `exec` shares that name with the text of `python -c`
    raise NoSource("its file has changed since it was imported" if has_file else "its source cannot be found")


def _with_originals(tree: Function, code: CodeType) -> Function:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            vars(node)["original"] = next((inner for inner in nested_code(code) if is_code_of(inner, node)), None)
    return tree


def _find_reloaded(code: CodeType, namespace: dict[str, Any]) -> tuple[Function, str | None] | None:
    """`%autoreload` compiles an edited function alone, from `ast.unparse`. So do we, and then restore its lines."""
    file, name = namespace.get("__file__") or "", code.co_qualname.removeprefix(f"{_RELOADED_CLASS}.")
    linecache.checkcache(file)
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    for edited in ast.walk(module):
        if isinstance(edited, ast.FunctionDef) and edited.name == name.partition(".")[0]:
            text = ast.unparse(edited)
            if name != code.co_qualname:
                text = f"class {_RELOADED_CLASS}:\n{textwrap.indent(text, '    ')}"
            if found := _find_in(text, code):
                tree = _with_originals(copy.deepcopy(found[0]), code)
                written = next((node for node in ast.walk(edited) if _outline(node) == _outline(tree)), tree)
                for node, placed in zip(ast.walk(tree), ast.walk(written), strict=True):
                    ast.copy_location(node, placed)
                return tree, found[1]
    return None


def _outline(tree: ast.AST) -> list[type]:
    return [type(node) for node in ast.walk(tree)]


def _typed_lines(code: CodeType) -> list[str]:
    """Recent Pythons keep the text of the prompt and of `python -c` apart from that of files, as `inspect` knows."""
    return getattr(linecache, "_getlines_from_code", lambda code: [])(code)


def _find_in(text: str, code: CodeType) -> tuple[Function, str | None] | None:
    try:
        functions, compiled = _parse(text, code.co_filename, code.co_flags & __future__.annotations.compiler_flag)
    except SyntaxError:
        return None
    for node, owner in functions.get(code.co_firstlineno, []):
        if is_code_of(code, node):
            twins = (twin for twin in compiled.get(code.co_firstlineno, []) if is_code_of(twin, node))
            return (node, owner) if any(_same_code(code, twin, node) for twin in twins) else None
    return None


@functools.lru_cache(maxsize=16)
def _parse(text: str, file: str, flags: int) -> tuple[dict[int, list[Any]], dict[int, list[CodeType]]]:
    """The functions of a file by first line, innermost first, as trees and as code."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # the user saw them on import
        tree = ast.parse(text, file)
        module = compile(tree, file, "exec", flags, dont_inherit=True)
    functions: dict[int, list[Any]] = {}
    compiled: dict[int, list[CodeType]] = {}
    for node, owner in _functions(tree, None):
        functions.setdefault(first_line(node), []).append((node, owner))
    for code in nested_code(module):
        compiled.setdefault(code.co_firstlineno, []).append(code)
    return functions, compiled


def _functions(node: ast.AST, owner: str | None) -> Iterator[tuple[Function, str | None]]:
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def first_line(node: Function) -> int:
    return min(item.lineno for item in [node, *getattr(node, "decorator_list", [])])


def is_code_of(code: CodeType, node: Function) -> bool:
    if code.co_firstlineno != first_line(node) or code.co_name != getattr(node, "name", "<lambda>"):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    # Lambdas may share a line, so go by where the instructions came from.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    places = (i.positions for i in dis.get_instructions(code) if i.opname != "RETURN_VALUE")
    spans = [((p.lineno, p.col_offset), (p.end_lineno, p.end_col_offset)) for p in places if p and p.end_col_offset]
    return all(start <= first and last <= end for first, last in spans)


def _same_code(loaded: CodeType, compiled: CodeType, node: Function) -> bool:
    # pytest rewrites the asserts of a test module, which also moves the jumps around them.
    rewritten = any("@pytest_ar" in code.co_names for code in [loaded, *nested_code(loaded)])
    asserts = (item for item in ast.walk(node) if rewritten and isinstance(item, ast.Assert))
    skipped = {line for item in asserts for line in range(item.lineno, (item.end_lineno or 0) + 1)}
    return _fingerprint(loaded, skipped) == _fingerprint(compiled, skipped)


def _fingerprint(function: CodeType, skipped_lines: set[int]) -> set[Any]:
    arguments = function.co_argcount + function.co_kwonlyargcount
    found: set[Any] = {function.co_varnames[:arguments]}
    for code in [function, *nested_code(function)]:
        for item in dis.get_instructions(code):
            if item.opname in _INCIDENTAL or not item.positions or item.positions.lineno in skipped_lines:
                continue
            if item.arg is not None and item.opcode not in dis.hasjrel:
                if not (skipped_lines and (item.argval is None or not item.positions.lineno)):
                    operand = code.co_consts[item.arg or 0] if item.opname == "KW_NAMES" else item.argval
                    found.add((item.positions, _operand(operand)))
            elif not skipped_lines:
                found.add((item.positions, item.opname))
    return found


def _operand(value: Any) -> Any:
    return value.co_name if isinstance(value, CodeType) else value if isinstance(value, frozenset) else repr(value)
