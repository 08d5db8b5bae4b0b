"""Makes a faulty case small. Cutting the syntax tree takes far fewer runs than shrinking the choices behind it."""

import ast
import warnings
from dataclasses import replace

_BLOCKS = ("body", "handlers", "orelse", "finalbody")


def shrink(case, still_fails):
    while True:
        smaller = _fewer_calls(_smaller_source(_fewer_calls(case, still_fails), still_fails), still_fails)
        if smaller == case:
            return case
        case = smaller


def _fewer_calls(case, still_fails):
    for call in case.calls[::-1]:
        fewer = replace(case, calls=tuple(other for other in case.calls if other != call))
        case = fewer if fewer.calls and still_fails(fewer) else case
    return case


def _smaller_source(case, still_fails):
    """One pass over the cuts. After one that holds, the next has its number."""
    position = 0
    while position < len(sources := list(_cuts(case.source))):
        smaller = replace(case, source=sources[position])
        if still_fails(smaller):
            case = smaller
        else:
            position += 1
    return case


def _cuts(source):
    tree = ast.parse(source)
    nodes = list(ast.walk(tree.body[0]))
    for cut in (_without_statement, _without_operation):
        for node in nodes:
            for _ in cut(node):
                if _is_valid(text := ast.unparse(tree) + "\n"):
                    yield text


def _is_valid(source):
    try:
        with warnings.catch_warnings(action="error"):
            compile(source, "<cut>", "exec")
    except SyntaxError:
        return False
    return True


def _without_statement(node):
    """Changes `node` in each way in turn, and puts it back."""
    for name in _BLOCKS:
        block = getattr(node, name, None)
        for k, statement in reversed(list(enumerate(block))) if isinstance(block, list) else ():
            inner = [getattr(statement, each, None) for each in _BLOCKS if "handlers" not in (name, each)]
            for kept in [[], *filter(None, inner)]:
                setattr(node, name, [*block[:k], *kept, *block[k + 1 :]])
                yield
            setattr(node, name, block)


def _without_operation(node):
    """Drops an entry of a dict, or puts one of its operands in the place of an expression."""
    if isinstance(node, ast.Dict):
        keys, values = node.keys, node.values
        for k in range(len(keys)):
            node.keys, node.values = keys[:k] + keys[k + 1 :], values[:k] + values[k + 1 :]
            yield
        node.keys, node.values = keys, values
    for name, child in list(ast.iter_fields(node)):
        if name == "func":
            continue
        children = child if isinstance(child, list) else [child]
        for k, old in enumerate(children):
            for new in _operands(old):
                setattr(node, name, [*child[:k], new, *child[k + 1 :]] if children is child else new)
                yield
        setattr(node, name, child)


def _operands(node):
    if isinstance(node, ast.Call):
        receiver = getattr(node.func, "value", None)
        return [*node.args, *([receiver] if receiver and ast.unparse(receiver) not in ("np", "math") else [])]
    if isinstance(node, ast.Subscript | ast.Attribute):
        return [node.value]
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.IfExp | ast.Compare):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return []
