"""Emits bodies, with their branches, loops and handlers.

LLVM's time grows faster than a function's length, so a long body is outlined in pieces, which share a frame.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ...loops.ir.expressions import Scalar
from ...loops.ir.statements import (
    Body,
    CallHost,
    CallProcedure,
    Check,
    Conditional,
    ConstantArray,
    FixedError,
    For,
    Free,
    Let,
    Retain,
    Safepoint,
    Statement,
    StoreElement,
    TryCatch,
)
from ..llvm.indices import maximum, minimum
from ..llvm.values import I64, Index, LLValue
from ..runtime.context import FIRST_BUDGET, INTERRUPT_HOOK, MAY_BE_INTERRUPTED, Status, call_hook
from .calls import call_host, call_procedure
from .environment import EmitEnv
from .expressions import noncomplex
from .failures import FailureEmitter
from .passing import PhiVariables, read_record
from .statements import emit_simple

LONGEST_BODY = 1500  # in statements
PIECE = 1000  # in lines
_LONGEST_OPTIMISED = 10_000  # Past this, pieces without loops are not optimised, and compile four times as quickly.
_ITERATIONS_BETWEEN_POLLS, _STATEMENTS_BETWEEN_POLLS = 4096, 2**18
_WORK_OF_AN_ITERATION = 1024
_QUICK = Let, StoreElement, Check, Conditional, TryCatch, Safepoint, ConstantArray, Retain, Free


def length_of(part: Body | Statement) -> int:
    return sum(1 for _ in part.walk())


class BodyEmitter:
    """`pieces` must be defined only when all is emitted, since a later one may make an earlier one spill a value."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, EmitEnv, str]] = []  # with their names and attributes
        self.failures = FailureEmitter(self.body)

    def body(self, env: EmitEnv, body: Body, skipped: Statement | None = None) -> None:
        if env.frame is None or (length := length_of(body)) <= LONGEST_BODY:
            for statement in body.statements:
                if statement is not skipped:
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
        status = env.fn.call(name, I64, env.context, env.frame[1])
        while rest and piece.fn.length < PIECE and not _is_long(rest[-1]):
            skips_optimisation = skips_optimisation and not any(isinstance(inner, For) for inner in rest[-1].walk())
            self._statement(piece, rest.pop())
        piece.finish()
        self.failures.after_piece(env, piece, status)
        self.pieces.append((name, piece, "noinline optnone" if skips_optimisation else "noinline"))

    def _statement(self, env: EmitEnv, statement: Statement) -> None:
        match statement:
            case Conditional():
                self._conditional(env, statement)
            case For():
                self._loop(env, statement)
            case TryCatch():
                self._try(env, statement)
            case Check(cause=FixedError(error=error)) if error is MemoryError:
                env.fail_if(~noncomplex(env, statement.condition), Status.NO_MEMORY)
            case Check():
                self.failures.unless(env, noncomplex(env, statement.condition), statement)
            case Safepoint():
                with env.fn.when(env.context[MAY_BE_INTERRUPTED].ne(0), unlikely=True):
                    self.failures.unless_ok(env, call_hook(env.context, INTERRUPT_HOOK), statement)
            case CallHost():
                call_host(env, statement, self.failures)
            case CallProcedure():
                call_procedure(env, statement, self.failures)
            case _:
                emit_simple(env, statement)

    def _try(self, env: EmitEnv, region: TryCatch) -> None:
        fn, results, entry = env.fn, PhiVariables(env, region.results), self.failures.open_handler(env, region)
        with fn.scope():
            self.body(env, region.body)
            results.put(region.body.yields)
        fn.jump(done := fn.label())
        fn.place(entry.label)
        with fn.scope():
            read_record(env, entry.record(env), region.handler.arguments)
            self.body(env, region.handler)
            results.put(region.handler.yields)
        fn.place(done)
        results.bind(region.results)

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
        lead_in = _up_to_safepoint(loop)

        def start_iteration(position: LLValue, statements: Sequence[Statement] = ()) -> None:
            env.bind(index.atom, position)
            carries.bind(arguments)
            for statement in statements:
                self._statement(env, statement)

        with _iterations(env, loop, lambda position: start_iteration(position, lead_in)) as (position, leave_if):
            start_iteration(position)
            self.body(env, body, skipped=lead_in[-1] if lead_in else None)
            carries.put(body.yields)
            if body.proceeds:
                leave_if(~noncomplex(env, body.proceeds))
        carries.bind(loop.results)


def _is_long(statement: Statement) -> bool:
    return any(length_of(body) > LONGEST_BODY for body in statement.bodies())


def _up_to_safepoint(loop: For) -> list[Statement]:
    """The start of a tight loop's body, if that only computes scalars before a safepoint, which can then be skipped."""
    statements = loop.body.statements
    count = next((k for k, statement in enumerate(statements) if not isinstance(statement, Let)), 0)
    is_tight = all(isinstance(statement, _QUICK) for statement in loop.body.walk())
    return statements[: count + 1] if is_tight and statements and isinstance(statements[count], Safepoint) else []


@contextlib.contextmanager
def _iterations(
    env: EmitEnv, loop: For, before_strip: Callable[[LLValue], None]
) -> Iterator[tuple[LLValue, Callable[[LLValue], None]]]:
    """A loop that counts its work. An innermost one is strip-mined and does that between strips, so it stays tight."""
    fn, count = env.fn, env.index(loop.count)
    if not loop.counts_work:
        with fn.loop() as leave_if:
            with fn.range(0, count) as index:
                yield index, leave_if
            leave_if(True)
        return
    is_innermost = not any(isinstance(inner, For) and inner.counts_work for inner in loop.body.walk())
    length = length_of(loop)
    strip = min(_ITERATIONS_BETWEEN_POLLS, 1 + _STATEMENTS_BETWEEN_POLLS // length)
    is_short = isinstance(count, int) and count <= strip
    if not env.loop_depth:
        env.count_work(minimum(maximum(count, 0), FIRST_BUDGET + 1) * max(len(loop.body.statements), 1))
    env.loop_depth += 1
    position = fn.variable(0)
    with fn.loop() as leave_if:
        start: Index = 0
        stop = count
        if is_innermost and not is_short:
            start = position.value
            stop = position.value = start + minimum(count - start, strip)
        with fn.range(start, stop) as index:
            if not is_innermost:
                env.count_work(_WORK_OF_AN_ITERATION)
            yield index, leave_if
        leave_if(stop is count or stop >= count)
        env.count_work(strip * length)
        before_strip(position.value)
    env.loop_depth -= 1
