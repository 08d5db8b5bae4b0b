"""Errors that an outlined function returns as values, so that its caller gets what it wrote before them.

Its body is then one `try` whose handler keeps the error, and each call raises that again after making the writes. If
nothing could see those writes or handle the error, the function has no `try`, and an error just passes through it.
"""

from __future__ import annotations

from typing import Any

from tostatic_runtime.ir import Errors

from ..boundary.tracer import covering_of
from ..state.exceptions import CaughtError
from ..state.journal import Field
from ..state.trace import Trace, Transaction
from ..state.values import DEAD, next_serial
from .branches import RAISED, Thunk, cases, trace_block
from .handlers import TryStatement

_OF_A_SIGNAL: dict[type[BaseException], type[BaseException]] = {BaseException: KeyboardInterrupt}  # as for any `try`


class ReturnedErrors:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.is_needed = trace, False
        self._handled: dict[type[BaseException], None] = {}  # the classes that some caller has a clause for
        self._raised: dict[type[BaseException], None] = {}  # those of the running program's errors in the body

    def signature(self) -> tuple[Any, ...]:
        return self.is_needed, tuple(self._handled), tuple(self._raised)

    def note_call(self) -> None:
        self.is_needed |= bool(self.trace.catchers)
        self._handled |= {cls: None for catcher in self.trace.catchers for cls in catcher.classes}

    def trace_body(self, body: Transaction, run: Thunk) -> tuple[Any, Any]:
        """The result, which is DEAD where there is an error; and the error, which is None where there is not."""
        covering, ending = covering_of(self.trace), _Ending(self.trace)

        def run_catching() -> None:
            clauses: list[Errors] = [tuple(self._handled)]
            TryStatement(lambda: ending.set("result", run()), keep, clauses, has_cleanup=True).run()

        def keep(error: BaseException) -> None:
            if isinstance(error, CaughtError):  # without its classes, so that it has one form on every pass
                self._raised |= {_OF_A_SIGNAL.get(cls, cls): None for cls in error.classes}
                error = CaughtError(error.real, ())
            ending.set("error", error)

        with covering.in_function(body) as frame:
            ended = trace_block(self.trace, run_catching if self.is_needed else lambda: ending.set("result", run()))
        self.is_needed |= frame.drops_writes and bool(covering.outer_writes())
        return (DEAD, DEAD) if ended is RAISED else (ending.result, ending.error)

    def raise_again(self, returned: Any) -> None:
        def again(error: Any) -> None:
            if error is not None and error is not DEAD:
                error = CaughtError(error.real, tuple(self._raised)) if isinstance(error, CaughtError) else error
                raise self.trace.handled.setdefault(id(error), error)

        cases(returned, again)


class _Ending:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.born = trace, next_serial()
        self.result: Any = DEAD
        self.error: Any = None

    def set(self, name: str, value: Any) -> None:
        self.trace.journal.write(Field(self, name, self.born, f"the {name}"), value)
