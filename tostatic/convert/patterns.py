"""Rewrites a `match` statement as a chain of `if`s."""

from __future__ import annotations

import ast

from .syntax import Names, apply, assign, load


def match_to_ifs(node: ast.Match, names: Names) -> list[ast.stmt]:
    subject = names.fresh("subject")
    rest: list[ast.stmt] = []
    for case in reversed(node.cases):
        test = _all([_test(case.pattern, load(subject)), *filter(None, [case.guard])])
        branch = ast.copy_location(ast.If(test, case.body, rest), case.pattern)
        rest = case.body if isinstance(test, ast.Constant) else [branch]
    return [assign(subject, node.subject), *rest]


def _all(tests: list[ast.expr]) -> ast.expr:
    tests = [test for test in tests if not (isinstance(test, ast.Constant) and test.value is True)]
    return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0] if tests else ast.Constant(True)


def _bind(name: str | None, value: ast.expr) -> ast.expr:
    return apply("matched", ast.NamedExpr(ast.Name(name, ast.Store()), value)) if name else ast.Constant(True)


def _item(subject: ast.expr, key: ast.expr) -> ast.expr:
    return ast.Subscript(subject, key, ast.Load())


def _test(pattern: ast.pattern, subject: ast.expr) -> ast.expr:
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchOr(options):
            return ast.BoolOp(ast.Or(), [_test(option, subject) for option in options])
        case ast.MatchAs(inner, name):
            return _all([*([_test(inner, subject)] if inner else []), _bind(name, subject)])
        case ast.MatchSequence(items):
            return _sequence_test(items, subject)
        case ast.MatchMapping(keys, items, rest):
            wanted = ast.Tuple(keys, ast.Load())
            tests = [_test(item, _item(subject, key)) for key, item in zip(keys, items, strict=True)]
            return _all(
                [apply("has_keys", subject, wanted), *tests, _bind(rest, apply("other_items", subject, wanted))]
            )
        case ast.MatchClass(cls, items, attributes, named_items):
            fields = [*range(len(items)), *attributes]
            parts = zip(fields, [*items, *named_items], strict=True)
            tests = [_test(item, apply("matched_field", subject, cls, field)) for field, item in parts]
            return _all([apply("has_fields", subject, cls, tuple(fields)), *tests])
    raise AssertionError(f"unknown pattern {pattern}")


def _sequence_test(items: list[ast.pattern], subject: ast.expr) -> ast.expr:
    star = next((k for k, item in enumerate(items) if isinstance(item, ast.MatchStar)), None)
    tests: list[ast.expr] = [apply("is_sequence", subject, len(items) - (star is not None), star is not None)]
    for k, item in enumerate(items):
        if isinstance(item, ast.MatchStar):
            middle = ast.Slice(ast.Constant(k), ast.Constant(k + 1 - len(items) or None))
            tests.append(_bind(item.name, ast.List([ast.Starred(_item(subject, middle), ast.Load())], ast.Load())))
        else:
            tests.append(_test(item, _item(subject, ast.Constant(k if star is None or k < star else k - len(items)))))
    return _all(tests)
