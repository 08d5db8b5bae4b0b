"""Emits what happens after a failure: references are given up, the error path runs, and its handler is entered.

Failures that have the same error path share its code, and share the frees that they have in common, as the cleanups of
C++ do. A failure that leads to no handler returns its status.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ...loops.ir.expressions import Buffer
from ...loops.ir.statements import Body, Check, ErrorPath, Fallible, Name, TryCatch, names_in
from ..llvm.values import F64, I64, PTR, LLValue
from ..runtime import heap
from ..runtime.context import CATCH_HOOK, WORDS, Status, call_hook
from .environment import EmitEnv, FailureSite
from .passing import read_record, record_words, write_record


@dataclass
class HandlerEntry:
    """A label in the function of `env`, and the record that holds the handler's arguments."""

    env: EmitEnv
    label: str
    record: Callable[[EmitEnv], LLValue]
    code: int  # what a piece returns in order to go here


@dataclass
class FailureEmitter:
    emit_body: Callable[[EmitEnv, Body], None]
    handlers: dict[TryCatch, HandlerEntry] = field(default_factory=dict)
    _labels: dict[Hashable, str] = field(default_factory=dict)
    _wanted: dict[EmitEnv, dict[TryCatch, None]] = field(default_factory=dict)  # the handlers that a piece leaves for

    def open_handler(self, env: EmitEnv, region: TryCatch) -> HandlerEntry:
        record = env.shared_words(record_words(region.handler.arguments))
        entry = self.handlers[region] = HandlerEntry(env, env.fn.label(), record, -1 - len(self.handlers))
        return entry

    def unless(self, env: EmitEnv, holds: LLValue, check: Check) -> None:
        with env.fn.when(~holds, unlikely=True):
            if not _drops_error(check):
                _record_failure(env, check)
            self._unwind(env, check)

    def unless_ok(self, env: EmitEnv, status: LLValue, statement: Fallible) -> None:
        with env.fn.when(status.ne(Status.OK), unlikely=True):
            env.fn.jump_if(status >= Status.NO_MEMORY, env.exit)
            if _drops_error(statement):
                call_hook(env.context, CATCH_HOOK, env.fn.constant(PTR, 0))
            self._unwind(env, statement)

    def after_piece(self, env: EmitEnv, piece: EmitEnv, status: LLValue) -> None:
        for region in self._wanted.pop(piece, ()):
            with env.fn.when(status.eq(self.handlers[region].code), unlikely=True):
                self._enter_handler(env, region)
        env.require_ok(status)

    def _unwind(self, env: EmitEnv, statement: Fallible) -> None:
        """Each free has a label, under which later failures find it and all that follows it."""
        path = statement.error_path
        keys: list[Hashable] = [(env, path, env.versions(path.needs if path else ()))]
        for buffer in reversed(statement.releases):
            keys.append((env, self._label(env, keys[-1]), env.versions([buffer])))
        for key, freed in zip(reversed(keys), [*statement.releases, None], strict=True):
            if not env.place_or_jump(self._label(env, key)):
                return
            with env.fn.isolated():
                if freed:
                    heap.release(env.context, env.block(freed))
                elif path:
                    self._error_path(env, path)
        env.fn.jump(env.exit)

    def _label(self, env: EmitEnv, key: Hashable) -> str:
        if key not in self._labels:
            self._labels[key] = env.fn.label()
        return self._labels[key]

    def _error_path(self, env: EmitEnv, path: ErrorPath) -> None:
        if path.body.arguments:
            record = env.fn.stack(I64, record_words(path.body.arguments))
            env.require_ok(call_hook(env.context, CATCH_HOOK, record))
            read_record(env, record, path.body.arguments)
        self.emit_body(env, path.body)
        if path.target:
            write_record(env, self.handlers[path.target].record(env), path.body.yields, gives_references=True)
            _release(env, path.releases)
            self._enter_handler(env, path.target)

    def _enter_handler(self, env: EmitEnv, region: TryCatch) -> None:
        if (entry := self.handlers[region]).env is env:
            env.fn.jump(entry.label)
        else:
            self._wanted.setdefault(env, {})[region] = None
            env.fn.ret(entry.code)


def _drops_error(statement: Fallible) -> bool:
    return statement.error_path is not None and not statement.error_path.body.arguments


def _release(env: EmitEnv, buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        heap.release(env.context, env.block(buffer))


def _record_failure(env: EmitEnv, check: Check) -> None:
    """The blocks that the record points into keep their data until the next allocation, even once they are freed."""
    values: list[LLValue] = []
    positions: dict[Name, int] = {}
    for name in env.in_order(names_in(*check.arguments)):
        positions[name] = len(values)
        values += env.parts(name)[: 1 if isinstance(name, Buffer) else 2]
    record = env.require_block(env.fn.call("tostatic.fail", WORDS, env.context, len(env.linkage.failures), len(values)))
    for position, value in enumerate(values):
        record[position] = value.cast(F64).bitcast(I64) if value.type.kind == "f" else value.cast(I64)
    env.linkage.failures.append(FailureSite(check.cause, check.arguments, positions))
