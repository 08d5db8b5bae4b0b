"""Stages a `try`: traces its body, joins the states in which an error may leave it, and traces the handler once.

    try:                    The body has two landing pads, whose snapshots are {n: 0} and {n: 1, y: x[i]}. Their join
        y = x[i]            gives the handler `n` as a run-time int, and `y` as unbound or a float. The end of the
        n = 1               handler is then joined with the end of the body, as the arms of a branch are.
        y += x[j]
    except IndexError:
        y = n

A handler that always raises, as that of a `finally` does, is copied into the pads instead. The body then needs no
region and no join. If no node of the body has a pad to it, the `try` is Python's own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tostatic_runtime.errors import ConversionError, UnsupportedError, is_taken
from tostatic_runtime.ir import CALLER, Block, Errors, LandingPad, Node, RegionView, rewrite_nodes
from tostatic_runtime.ir.builder import handler_block
from tostatic_runtime.ir.exits import pads_to
from tostatic_runtime.ir.op import InternalOp, structural
from tostatic_runtime.ops.primitives.exceptions import refuse_failed_call

from ..boundary.covering import Cover
from ..boundary.tracer import covering_of
from ..joining.joins import Join
from ..joining.patterns import Roots
from ..state.exceptions import CaughtError, exception_parts
from ..state.trace import Catcher, Trace, Transaction, Unreachable, bookkeeping, current
from ..state.values import DEAD, Opaque
from .branches import RAISED, Thunk, cases, join_arms, trace_block
from .raising import is_users_error


@dataclass(frozen=True)
class TryStatement:
    """A `try`. `handle(error)` is called while Python handles that error, and `otherwise()` if there is none."""

    body: Thunk
    handle: Callable[[BaseException], Any]
    clauses: Sequence[Errors] = ()  # the classes on which `handle` may return, for each of its clauses
    has_cleanup: bool = False  # whether `handle` does anything with other errors
    otherwise: Thunk = lambda: None

    def run(self) -> None:
        trace, fallible = current(), current().fallible
        with trace.transaction(staged=False) as first:
            classes = tuple(cls for clause in self.clauses for cls in clause)
            catcher = Catcher(classes, first, self.has_cleanup, len(trace.staged_catchers) + 1)
            with trace.caught_by(catcher):
                finish = self._trace_body()
            pads = [node for node in first.block.walk() if covering_of(trace).leads_to(node, catcher)]
            if not pads:
                _inline_cleanups(first.block)
            first.keep = not pads
        if not pads:
            finish()
        elif (second := self._trace_handler(trace, catcher, pads, first, fallible)).has_raised:
            _add_cleanup(trace, catcher.label, second.block, first)
            trace.redo(first)
            finish()
        else:
            _join_with_handler(trace, catcher.label, first, finish, second)

    def _trace_body(self) -> Thunk:
        """Returns what is to follow the body on the path on which the program raises nothing."""
        try:
            self.body()
        except Unreachable as unreachable:
            return functools.partial(_raise, unreachable)
        except BaseException as error:
            if not is_users_error(error):
                raise
            return functools.partial(self._handle, error)
        return self.otherwise

    def _handle(self, error: BaseException) -> None:
        current().handled[id(error)] = error
        try:
            raise error
        except BaseException:
            self.handle(error)

    def _trace_handler(
        self, trace: Trace, catcher: Catcher, pads: Sequence[Node], body: Transaction, fallible_before: int
    ) -> Transaction:
        covers = [covering_of(trace).covers[pad] for pad in pads]
        enter = _ErrorState(trace, body.start, covers, self._errors(covers)).enter
        _inline_cleanups(body.block)
        block = handler_block(catcher.label, body.block)
        covering_of(trace).handler_blocks.add(block)
        with trace.transaction(staged=True, block=block) as transaction:
            try:
                ending = trace_block(trace, lambda: cases(enter(block), self._handle))
            except ConversionError as error:
                if self.clauses:
                    raise
                ending = _refuse_when_reached(trace, block, error)
                trace.refused_failures = range(fallible_before, trace.fallible + 1)
        transaction.has_raised = ending is RAISED
        return transaction

    def _errors(self, covers: Sequence[Cover]) -> list[BaseException]:
        """The exception of each pad. The program's errors that go to one clause get one form, and so one trace."""
        keys = [self._clause_for(cover.errors) for cover in covers]
        classes: dict[Hashable, dict[type[BaseException], None]] = defaultdict(dict)
        for key, cover in zip(keys, covers, strict=True):
            classes[key].update({} if cover.raised else dict.fromkeys(cover.errors))
        return [
            cover.raised or CaughtError(Opaque(cover.snapshot.block.args[0], BaseException), tuple(classes[key]))
            for key, cover in zip(keys, covers, strict=True)
        ]

    def _clause_for(self, errors: Errors) -> Hashable:
        answers = (is_taken(errors, clause) for clause in self.clauses)
        return next(((k, answer) for k, answer in enumerate(answers) if answer is not False), None)


def _join_with_handler(trace: Trace, label: int, body: Transaction, finish: Thunk, handler: Transaction) -> None:
    with trace.transaction(staged=True, block=body.block, start=body.start) as whole:
        trace.redo(replace(body, block=Block()))
        whole.has_raised = trace_block(trace, finish) is RAISED
    join = Join(trace, body.start, (), place="after this `try`")
    join_arms(trace, join, functools.partial(trace.make_try, label), [whole, handler], [None, None])


def _raise(error: BaseException) -> None:
    raise error


class _ErrorState:
    """The join of the snapshots of some pads. It fills the pads, and builds the handler's state from their yields."""

    @bookkeeping()
    def __init__(self, trace: Trace, start: int, covers: Sequence[Cover], errors: Sequence[BaseException]) -> None:
        self.trace, sides = trace, [cover.snapshot for cover in covers]
        self.locations = list({root.key: root for side in sides for root in side.roots}.values())
        self.constant = errors[0] if all(error is errors[0] for error in errors) and _is_constant(errors[0]) else None
        join, names = Join(trace, start, (), place="where this `try` may fail"), [x.name for x in self.locations]
        rows = [
            [*map(side.read, self.locations), DEAD if self.constant else error]
            for side, error in zip(sides, errors, strict=True)
        ]
        self.patterns = join.flatten_rows([*names, "the error"], rows, sides)

    @bookkeeping()
    def enter(self, handler: Block) -> Any:
        """Give the variables their joined values, from the arguments of `handler`. Returns the error."""
        values, roots = iter(handler.args), Roots()
        *state, error = (pattern.build(values, roots) for pattern in self.patterns)
        for location, value in zip(self.locations, state, strict=True):
            self.trace.journal.write(location, value)
        return self.constant or error


def _is_constant(value: Any) -> bool:
    """Whether it holds nothing that a block computes, so that the handler may have this very object."""
    if isinstance(value, BaseException | tuple):
        return all(map(_is_constant, value if isinstance(value, tuple) else exception_parts(value)[1]))
    return value is None or isinstance(value, str | int | float)


def _refuse_when_reached(trace: Trace, block: Block, error: ConversionError) -> Any:
    """Replace a cleanup that cannot be converted by a refusal, which is raised only if the body does fail."""
    trace.abandon()
    cause = f"the cleanup that is due cannot be converted. {error.args[0]}"
    cure = "move the `try` or `with` outside the converted function."
    refuse_failed_call(trace, str(UnsupportedError(cause, cure, source=error.source)))
    return RAISED


class _PendingCleanup(RegionView):
    """Holds a handler that always raises, until the `try` around it has filled the pads that it has itself."""

    __slots__ = ()
    titles, repeats = ("cleanup",), False

    def flows(self) -> list[Any]:
        return []

    def inherits_cover(self, block: Block) -> bool:
        return False

    replay = execute = structural


_PENDING = InternalOp("pending_cleanup", structural, structural, many=True, regions=_PendingCleanup)


def _add_cleanup(trace: Trace, label: int, handler: Block, body: Transaction) -> None:
    pads = [pad.node for pad in pads_to(label, body.block)]
    body.block.nodes.insert(0, Node(_PENDING, [], {"pads": pads}, [handler]))
    if not trace.staged_catchers:
        _inline_cleanups(body.block)


def _inline_cleanups(body: Block) -> None:
    def inlined(node: Node) -> list[Node] | None:
        if node.op is not _PENDING:
            return None
        for pad in map(LandingPad, node.attrs["pads"]):
            (handler,) = node.blocks
            renamed = dict(zip(handler.args, pad.body.yields, strict=True))
            pad.body.nodes += Block([], handler.nodes).clone(renamed).nodes
            pad.node.attrs, pad.body.yields = {"to": CALLER}, []
        return []

    rewrite_nodes(body, inlined)
