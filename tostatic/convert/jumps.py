"""Turns `break`, `continue` and `return` into flags, so that every block runs to its end."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from .scopes import runs_cleanup
from .syntax import Names, apply, assign, load, operator, placed, walk_scope

Flags = dict[str, None]  # an ordered set of names


@dataclass(frozen=True)
class _LoopFlags:
    broke: str
    continued: str


def lower_jumps(function: ast.FunctionDef, names: Names) -> None:
    """Afterwards the only jump is a last `return`. A loop has a `stop` attribute: the flags that end it."""
    nested = walk_scope(node for node in function.body if not isinstance(node, ast.Return))
    lowering = _Lowering(names, any(isinstance(node, ast.Return) for node in nested))
    if not lowering.returns_early:
        function.body = lowering.block(function.body, None)[0]
        return
    ending = [] if _always_jumps(function.body) else placed([ast.Return(None)], function.body[-1])
    start = [assign(lowering.result, operator("DEAD")), _set(lowering.returned, False)]
    body = lowering.block([*function.body, *ending], None)[0]
    function.body = placed([*start, *body, ast.Return(load(lowering.result))], function)


def _set(flag: str, value: bool) -> ast.stmt:
    return assign(flag, ast.Constant(value))


def _cleared(flags: Flags) -> list[ast.stmt]:
    return [_set(flag, False) for flag in flags]


def _always_jumps(body: list[ast.stmt]) -> bool:
    return any(map(_never_falls_through, body))


def _never_falls_through(node: ast.stmt) -> bool:
    match node:
        case ast.If():
            return _always_jumps(node.body) and _always_jumps(node.orelse)
        case ast.While(test=ast.Constant(value)) if value:
            return not _breaks(node.body)
        case ast.While() | ast.For():
            return not _breaks(node.body) and _always_jumps(node.orelse)
        case ast.Try():
            ways = [[*node.body, *node.orelse], *(handler.body for handler in node.handlers)]
            return all(map(_always_jumps, ways)) or _always_jumps(node.finalbody)
    return isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue)


def _breaks(body: list[ast.stmt]) -> bool:
    nodes = list(walk_scope(body))
    inner = {id(n) for loop in nodes if isinstance(loop, ast.For | ast.While) for n in walk_scope(loop.body)}
    return any(isinstance(node, ast.Break) and id(node) not in inner for node in nodes)


def _unless(flags: Flags, body: list[ast.stmt]) -> list[ast.stmt]:
    if not flags or not body:
        return body
    return placed([ast.If(apply("none_of", *map(load, flags)), body, [])], body[0])


class _Lowering:
    def __init__(self, names: Names, returns_early: bool) -> None:
        self.names, self.returns_early = names, returns_early
        self.result, self.returned = names.fresh("result"), names.fresh("returned")

    def block(self, body: list[ast.stmt], loop: _LoopFlags | None) -> tuple[list[ast.stmt], Flags]:
        """The lowered statements, and the flags that they may set."""
        done: list[ast.stmt] = []
        for position, node in enumerate(body):
            rest = [] if _never_falls_through(node) else body[position + 1 :]
            may_move = self.returns_early or loop  # a function's only `return` is not lowered, and must stay last
            if isinstance(node, ast.If) and rest and may_move and self._absorb(node, rest):
                rest = []
            lowered, flags = self.statement(node, loop)
            done += placed(lowered, node)
            if flags or not rest:
                after, later_flags = self.block(rest, loop)
                return done + _unless(flags, after), flags | later_flags
        return done, {}

    @staticmethod
    def _absorb(node: ast.If, rest: list[ast.stmt]) -> bool:
        """When one arm leaves, what follows belongs to the other, and needs no test of a flag."""
        for leaving, staying in ((node.body, node.orelse), (node.orelse, node.body)):
            if _always_jumps(leaving) and not isinstance(leaving[-1], ast.Raise):
                staying += rest
                return True
        return False

    def statement(self, node: ast.stmt, loop: _LoopFlags | None) -> tuple[list[ast.stmt], Flags]:
        if isinstance(node, ast.Return) and self.returns_early:
            result = assign(self.result, node.value or ast.Constant(None))
            return [result, _set(self.returned, True), ast.Expr(apply("forget"))], {self.returned: None}
        if isinstance(node, ast.Break | ast.Continue) and loop:
            flag = loop.broke if isinstance(node, ast.Break) else loop.continued
            return [_set(flag, True)], {flag: None}
        if isinstance(node, ast.For | ast.While):
            return self.loop(node, loop)
        if isinstance(node, ast.Try | ast.TryStar):
            return self.try_(node, loop)
        if not isinstance(node, ast.If | ast.With):
            return [node], {}
        is_left = _always_jumps(node.body)
        node.body, flags = self.block(node.body, loop)
        if isinstance(node, ast.With) and is_left and len(flags) == 1:  # so that what follows is known not to run
            node.body += placed([_set(flag, True) for flag in flags], node)
        if isinstance(node, ast.If):
            node.orelse, found = self.block(node.orelse, loop)
            flags |= found
        elif flags and runs_cleanup(node.body):  # an error in that cancels the jump, and this manager may swallow it
            cancel = ast.ExceptHandler(None, None, placed([*_cleared(flags), ast.Raise()], node))
            node.body = placed([ast.Try(node.body, [cancel], [], [])], node)
        return [node], flags

    def try_(self, node: ast.Try | ast.TryStar, loop: _LoopFlags | None) -> tuple[list[ast.stmt], Flags]:
        node.body, in_body = self.block(node.body, loop)
        otherwise, flags = self.block(node.orelse, loop)
        node.orelse, flags = _unless(in_body, otherwise), in_body | flags
        for handler in node.handlers:
            lowered, found = self.block(handler.body, loop)
            handler.body, flags = placed(_cleared(in_body), handler) + lowered, flags | found
        node.finalbody, found = self.block(node.finalbody, loop)
        if found:
            self._let_finally_jump(node, found, flags)
        return [node], flags | found

    def _let_finally_jump(self, node: ast.Try | ast.TryStar, own: Flags, pending: Flags) -> None:
        """A jump in `finally` replaces one that had begun. The node's `jumped` names the variable that tells of it."""
        saved = {flag: self.names.fresh("pending") for flag in pending}
        node.__dict__["jumped"] = jumped = self.names.fresh("jumped")
        start = [*(assign(name, load(flag)) for flag, name in saved.items()), *_cleared(pending)]
        tell = assign(jumped, apply("none_of", apply("none_of", *map(load, own))))
        resume = _unless({jumped: None}, placed([assign(flag, load(name)) for flag, name in saved.items()], node))
        node.finalbody = placed([*start, *node.finalbody, tell, *resume], node.finalbody[0])

    def loop(self, node: ast.For | ast.While, outer: _LoopFlags | None) -> tuple[list[ast.stmt], Flags]:
        own = _LoopFlags(self.names.fresh("broke"), self.names.fresh("continued"))
        node.body, flags = self.block(node.body, own)
        if own.continued in flags:
            node.body[:0] = placed([_set(own.continued, False)], node)
        stop = {flag: None for flag in flags if flag != own.continued}
        node.__dict__["stop"] = list(stop)
        (otherwise, escaping), node.orelse = self.block(node.orelse, outer), []
        start = [_set(own.broke, False)] if own.broke in stop else []
        return [*start, node, *_unless(stop, otherwise)], {f: None for f in stop if f != own.broke} | escaping
