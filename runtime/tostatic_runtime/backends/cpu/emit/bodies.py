"""Emits bodies, with their branches and loops.

LLVM's time grows faster than a function's length, so a long body is outlined in pieces, which share a frame.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...loops.ir.expressions import Scalar
from ...loops.ir.statements import Body, Conditional, For, Statement
from ..llvm.indices import least, most
from ..llvm.values import I64, Index, LLValue
from ..runtime.context import FIRST_BUDGET
from .environment import EmitEnv
from .expressions import noncomplex
from .passing import PhiVariables
from .statements import emit_simple

LONGEST_BODY = 1500  # in statements
PIECE = 1000  # in lines
_LONGEST_OPTIMISED = 10_000  # Past this, pieces without loops are not optimised, and compile four times as quickly.
_ITERATIONS_BETWEEN_POLLS, _STATEMENTS_BETWEEN_POLLS = 4096, 2**18
_WORK_OF_AN_ITERATION = 1024


def length_of(part: Body | Statement) -> int:
    return sum(1 for _ in part.walk())


class BodyEmitter:
    """`pieces` must be defined only when all is emitted, since a later one may make an earlier one spill a value."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, EmitEnv, str]] = []  # with their names and attributes

    def body(self, env: EmitEnv, body: Body) -> None:
        if env.frame is None or (length := length_of(body)) <= LONGEST_BODY:
            for statement in body.statements:
                self._statement(env, statement)
            return
        rest = body.statements[::-1]
        while rest:
            if _is_long(rest[-1]):
                self._statement(env, rest.pop())
            else:
                self._piece(env, rest, skips_optimisation=length > _LONGEST_OPTIMISED)

    def _piece(self, env: EmitEnv, rest: list[Statement], skips_optimisation: bool) -> None:
        """Outline the next statements, which it pops."""
        assert env.frame is not None
        piece, name = env.new_piece(), f"piece.{len(env.fn.module.declarations)}"
        env.require_ok(env.fn.call(name, I64, env.context, env.frame[1]))
        while rest and piece.fn.length < PIECE and not _is_long(rest[-1]):
            skips_optimisation = skips_optimisation and not any(isinstance(inner, For) for inner in rest[-1].walk())
            self._statement(piece, rest.pop())
        piece.finish()
        self.pieces.append((name, piece, "noinline optnone" if skips_optimisation else "noinline"))

    def _statement(self, env: EmitEnv, statement: Statement) -> None:
        if isinstance(statement, Conditional):
            self._conditional(env, statement)
        elif isinstance(statement, For):
            self._loop(env, statement)
        else:
            emit_simple(env, statement)

    def _conditional(self, env: EmitEnv, branch: Conditional) -> None:
        results = PhiVariables(env, branch.results)
        with env.fn.if_else(
            noncomplex(env, branch.condition), likely=False if branch.is_unlikely else None
        ) as otherwise:
            self.body(env, branch.then)
            results.put(branch.then.yields)
            otherwise()
            self.body(env, branch.otherwise)
            results.put(branch.otherwise.yields)
        results.bind(branch.results)

    def _loop(self, env: EmitEnv, loop: For) -> None:
        body, (index, *arguments) = loop.body, loop.body.arguments
        assert isinstance(index, Scalar)
        carries = PhiVariables(env, arguments)
        carries.put(loop.starts)
        with _iterations(env, loop) as (position, leave_if):
            env.bind(index.atom, position)
            carries.bind(arguments)
            self.body(env, body)
            carries.put(body.yields)
            if body.proceeds:
                leave_if(~noncomplex(env, body.proceeds))
        carries.bind(loop.results)


def _is_long(statement: Statement) -> bool:
    return any(length_of(body) > LONGEST_BODY for body in statement.bodies())


@contextlib.contextmanager
def _iterations(env: EmitEnv, loop: For) -> Iterator[tuple[LLValue, Callable[[LLValue], None]]]:
    """A loop with safepoints. An innermost one is strip-mined and has them between the strips, so it stays tight."""
    fn, count = env.fn, env.index(loop.count)
    if not loop.has_safepoints:
        with fn.loop() as leave_if:
            with fn.range(0, count) as index:
                yield index, leave_if
            leave_if(True)
        return
    is_innermost = not any(isinstance(inner, For) and inner.has_safepoints for inner in loop.body.walk())
    length = length_of(loop)
    strip = min(_ITERATIONS_BETWEEN_POLLS, 1 + _STATEMENTS_BETWEEN_POLLS // length)
    is_short = isinstance(count, int) and count <= strip
    if not env.loop_depth:
        env.safepoint(least(most(count, 0), FIRST_BUDGET + 1) * max(len(loop.body.statements), 1))
    env.loop_depth += 1
    position = fn.variable(0)
    with fn.loop() as leave_if:
        start: Index = 0
        stop = count
        if is_innermost and not is_short:
            start = position.value
            stop = position.value = start + fn.minimum(count - start, strip)
        with fn.range(start, stop) as index:
            if not is_innermost:
                env.safepoint(_WORK_OF_AN_ITERATION)
            yield index, leave_if
        leave_if(stop is count or stop >= count)
        env.safepoint(strip * length)
    env.loop_depth -= 1
