"""The state of one capture: the program so far, the journal, and the open transactions."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from tostatic_runtime.errors import ConversionError, HostCallCure, Source, UnsupportedError, is_taken, with_cleanup
from tostatic_runtime.ir import (
    CALLER,
    SAFEPOINT,
    Attrs,
    Block,
    Descriptor,
    Errors,
    Function,
    Kind,
    Node,
    Op,
    Tracking,
    Value,
    active,
    tracing,
)
from tostatic_runtime.ir.exits import needs_cover
from tostatic_runtime.ir.op import Tracer
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic
from tostatic_runtime.tracebacks import OWN_FOLDERS as OWN_FOLDERS
from tostatic_runtime.tracebacks import is_users as is_users
from tostatic_runtime.tracebacks import user_frame

from ...convert import is_generated
from .journal import Field, Journal, UndoLog, Writes
from .outer import OuterState
from .values import BEFORE_TRACING, TensorUse

if TYPE_CHECKING:
    from .storage import ObjectStorage, Storage


_MOST_IDENTITIES = 2**24  # more buffers than a capture makes


class Restart(BaseException):
    """Raised to trace the call again, after a speculation has been taken back or a hint added."""


class CaptureFault(Exception):
    """A bug in capture, with the error as its cause. No handler of the user's may take it, nor any program raise it."""


class Unreachable(BaseException):
    """Raised to end the open block, since every path through it has come to a staged `raise`."""


NOT_THE_USERS = (ConversionError, Restart, RecursionError, CaptureFault, Unreachable)


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """Surrounds work that eager code does not do, such as a join. An error there cannot be the user's."""
    try:
        with current().uncovered():
            yield
    except NOT_THE_USERS:
        raise
    except Exception as error:
        raise CaptureFault from error


class _Lines:
    """A line table for one code object. `f_lineno` searches from the top, which is quadratic in a long function."""

    def __init__(self, frame: FrameType) -> None:
        self.code, self.first = frame.f_code, Source.of(frame.f_code)
        self.starts, _, self.lines = zip(*self.code.co_lines(), strict=True)

    def source_at(self, offset: int) -> Source:
        line = self.lines[bisect.bisect_right(self.starts, offset) - 1]
        return Source(self.first.file, line or self.first.line, self.first.function)


def current() -> Trace:
    trace: Trace | None = getattr(active.tracer, "trace", None)
    if trace is None:
        raise UnsupportedError(
            "An array or a function from inside a converted function is being used after its capture has ended.",
            HostCallCure("return what you need, or pass it to `ts.host_call`."),
        )
    return trace


@dataclass(eq=False)
class Transaction:
    """A stretch of tracing whose nodes and writes can be rolled back: a staged block, or a tentative one."""

    block: Block
    staged: bool
    start: int = 0
    irreversible: bool = False  # it has advanced an iterator that is older than itself
    keep: bool = False
    has_raised: bool = False  # no path reaches its end
    finals: Writes = field(default_factory=dict)
    sharing: Sequence[Storage] = ()


@dataclass(frozen=True, eq=False)
class Catcher:
    """An open `try`, which may swallow errors of these classes. One with no transaction is Python's own."""

    classes: Errors
    transaction: Transaction | None = None  # of its body
    has_cleanup: bool = False  # it does something on any error
    label: int = CALLER

    @property
    def start(self) -> int:
        return self.transaction.start if self.transaction else BEFORE_TRACING

    def refuse_any(self, errors: Sequence[type[BaseException]], blamed: Sequence[Value]) -> None:
        """Refuse if it may take one of these errors: Python's own handler is gone by the time the program runs."""
        for error in errors:
            if is_taken([error], self.classes) is not False:
                raise UnsupportedError(
                    f"This may raise {error.__name__} when the program runs, and a generator, an `except*` or a "
                    "protocol such as `hasattr` would catch it.",
                    "test for the case with `if`, or put a plain `try` around it in a function of its own.",
                    values=tuple(blamed),
                )


class Trace(Staging):
    """The program so far, and what tracing must remember. `boundary/tracer.py` has the class that capture runs."""

    def __init__(self, environment: OuterState, specialised: set[Hashable]) -> None:
        super().__init__()
        self.environment = environment
        # Speculation: capture first tries the general form of each choice, such as a staged loop or a run-time size.
        self.speculated: set[Hashable] = set()  # the choices that this trace made so, and that an error may take back
        self.specialised = specialised  # those that an earlier attempt took back
        self.trace = self
        self.journal = Journal()
        self.transactions: list[Transaction] = []
        self.sharing: list[Storage] = []  # storage that may be, or may hold, some other storage
        self.storages: dict[int, ObjectStorage] = {}  # of containers and objects, by id
        self.births: dict[int, tuple[int, Any]] = {}  # of cells and iterators, by id
        self.catchers: list[Catcher] = []
        self.handled: dict[int, BaseException] = {}  # by id, the exceptions that converted code has raised or caught
        self.is_covering = True
        self.loops: dict[Value, tuple[Any, ...]] = {}  # a loop's arguments and results: its site and its inputs
        self.long_loops: set[Any] = set()
        self.varying: set[Value] = set()  # found not to be constants
        self.constants: dict[Value, Any] = {}
        self.differentiated: set[Value] = set()  # the inputs of the function transforms that are open
        self.recomputed: set[Value] = set()  # by backward code, since `ts.checkpoint` had marked them
        self.gradient_notes: list[str] = []  # for `.explain()`
        self.leaves: dict[Any, Value] = {}  # the buffers whose `.grad` a backward() fills, with their first values
        self.made_tensors: dict[Any, Value] = {}  # likewise, all that are leaves, Parameters or may have a `.grad`
        self.tensor_uses: list[tuple[Value, TensorUse, Source | None]] = []  # of values taken to be none of those
        self.hooks: list[tuple[Any, Node, Any]] = []  # each Tensor that was given one, its node, and the function
        self.work = self.fallible = self.effects = 0  # counts of nodes, those thrown away included
        self.refused_failures = range(0)  # counts of `fallible` between which any error becomes a refusal
        self.spent: set[Value] = set()  # a backward() has freed their history
        self.placeholders: set[Value] = set()  # for paths on which nothing reads them
        self.assumed: list[tuple[Value, Tracking, Any]] = []  # taken to reach a level on every path, and by what site
        self.next_identity = itertools.count(1).__next__
        self.has_segments = False  # until then, no list needs to be searched for one
        self.items_overlap = False  # one iteration has put several views of its own array in a run-time list
        self.warning_scopes: list[Any] = []  # the open `catch_warnings` blocks
        self.float_modes: dict[str, Any] = {}  # those that the open `np.errstate` blocks have set
        self.scratch_cache: Any = None  # only in a trace that examines a memoised function
        self.barriers: Any = None  # those of its host calls, once it has one
        self.iterations = 0  # made in Python
        self.recursions: dict[Hashable, Any] = {}  # of each function that is being called
        self.open_generators: list[tuple[Any, int]] = []  # each one's call, and the staged blocks round it
        self.cache_tables: dict[int, list[Any]] = {}  # by the id of a memoised function that is being inlined
        self.unfinished: set[Function] = set()  # their bodies are being traced, or were thrown away
        self._lines: dict[int, _Lines] = {}  # by the id of a code object, whose hash takes time in its length
        self.clock = Symbolic(self.const(0))  # added to an identity, it tells apart the buffers of different iterations
        self.clock_field = Field(self, "clock", BEFORE_TRACING, "a count")

    def require_specialised(self, *choices: Hashable) -> None:
        """Restart the capture with these choices taken back, unless they are already."""
        if not self.specialised.issuperset(choices):
            self.specialised.update(choices)
            raise Restart

    def advance_clock(self) -> None:
        """Call it wherever code may start to run again, so that the buffers which it makes get new identities."""
        with self.on_values(), self.unchecked():
            self.journal.write(self.clock_field, self.clock + _MOST_IDENTITIES)

    def begin_iteration(self) -> None:
        """Advance the clock, and look for Ctrl-C. Call it first in a staged loop's body."""
        self.advance_clock()
        self.emit(SAFEPOINT, [], {})

    def scope(self) -> int | None:
        return next((transaction.start for transaction in reversed(self.transactions) if transaction.staged), None)

    def hides(self, warning: Warning) -> bool:
        return bool(self.warning_scopes) and self.warning_scopes[0].hides(warning)

    def may_need_gradient(self, value: Value) -> bool:
        """Whether a gradient may flow through `value`. Under a transform or in a saved program, any float qualifies."""
        if self.differentiated or self.environment.inputs.is_for_saving:
            return value.type.dtype.kind in "fc"
        return not value.type.stop_gradient

    def on_values(self) -> contextlib.AbstractContextManager[None]:
        """A context in which ops give immutable `Symbolic`s rather than handles."""
        return tracing(_OnValues(self))

    @with_cleanup
    def unchecked(self) -> Iterator[None]:
        """A context for nodes whose run-time checks are known to pass."""
        before, self.checked = self.checked, False
        try:
            yield
        finally:
            self.checked = before

    def placeholder(self, type: Descriptor) -> Value:
        value = super().placeholder(type)
        if type.kind not in (Kind.LIST, Kind.OBJECT):
            self.placeholders.add(value)
        return value

    def where(self) -> Source | None:
        """The user's line that is being traced."""
        frame = user_frame()
        if frame is None:
            return None
        if id(frame.f_code) not in self._lines:
            self._lines[id(frame.f_code)] = _Lines(frame)
        return self._lines[id(frame.f_code)].source_at(frame.f_lasti)

    def variable_holding(self, is_it: Callable[[Any], bool]) -> str:
        """The name of a variable of the user's, for a message."""
        frame = user_frame()
        names = (name for name, value in (frame.f_locals if frame else {}).items() if is_it(value))
        return next((name for name in names if not is_generated(name)), "")

    def append(self, op: Op, inputs: Sequence[Value], attrs: Attrs, blocks: Sequence[Block] = ()) -> Node:
        node = super().append(op, inputs, attrs, blocks)
        node.source = self.source or self.where()
        self.work += 1
        return node

    def emit(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value]:
        outputs = super().emit(op, inputs, attrs)
        node = self.block.nodes[-1]
        self.effects += op.effect
        self.fallible += bool(node.errors)
        if self.is_covering and needs_cover(node):
            self.cover(node)
        return outputs

    def make_exact_call(self, callee: Function, operands: Sequence[Value]) -> list[Value]:
        self.effects, self.fallible = self.effects + 1, self.fallible + 1  # its body may not be known yet
        return super().make_exact_call(callee, operands)

    def cover(self, node: Node) -> None:
        """See to it that an error of `node`, the last of the open block, lands on a pad with the present state."""
        raise NotImplementedError

    @contextlib.contextmanager
    def uncovered(self) -> Iterator[None]:
        """A context for nodes that eager code has no part in, or that do not run where they stand."""
        before, self.is_covering = self.is_covering, False
        try:
            yield
        finally:
            self.is_covering = before

    @with_cleanup
    def caught_by(self, catcher: Catcher) -> Iterator[None]:
        self.catchers.append(catcher)
        try:
            yield
        finally:
            self.catchers.remove(catcher)

    def catching(self, *errors: type[BaseException]) -> contextlib.AbstractContextManager[None]:
        """A context in which Python itself catches these errors. A node that may raise one is refused there."""
        return self.caught_by(Catcher(errors))

    @property
    def staged_catchers(self) -> list[Catcher]:
        return [catcher for catcher in self.catchers if catcher.transaction]

    def abandon(self) -> None:
        """Roll back what the innermost transaction has done so far."""
        self.journal.undo()
        self.journal.frames.append(UndoLog(self.transactions[-1].start))
        self.block.nodes.clear()

    @with_cleanup
    def transaction(
        self, *, staged: bool, block: Block | None = None, start: int | None = None
    ) -> Iterator[Transaction]:
        """Open a transaction. A staged one is always rolled back; any other commits, unless its `keep` is cleared."""
        frame = UndoLog() if start is None else UndoLog(start)
        transaction = Transaction(block or Block(), staged, start=frame.start, keep=not staged)
        shared = len(self.sharing)
        self.journal.frames.append(frame)
        self.transactions.append(transaction)
        try:
            with self.inside(transaction.block):
                yield transaction
        finally:
            self.transactions.pop()
            if transaction.keep:
                self.journal.keep()
                self.block.nodes += transaction.block.nodes
            else:
                transaction.finals, transaction.sharing = self.journal.undo(), self.sharing[shared:]
                del self.sharing[shared:]

    def redo(self, transaction: Transaction) -> None:
        """Apply the nodes and writes of a transaction that was rolled back, as if it had run here."""
        self.block.nodes += transaction.block.nodes
        self.sharing += transaction.sharing
        for location, value in transaction.finals.values():
            self.journal.write(location, value)


class _OnValues(Tracer):
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return Staging.apply(self.trace, op, operands, attrs)

    def scope(self) -> int | None:
        return self.trace.scope()

    def only_if(self, condition: Any, effect: Callable[[], Any]) -> None:
        self.trace.only_if(condition, effect)

    def hides(self, warning: Warning) -> bool:
        return self.trace.hides(warning)
