"""The verifier: names are defined once and before use, types fit, and each reference is given up once on each path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from ....ir import BOOL, MalformedProgram
from .arrays import LazyArray
from .expressions import Buffer, Ownership, Scalar, accesses
from .printer import show_statement
from .statements import (
    Allocate,
    Binding,
    Body,
    CallProcedure,
    Check,
    Conditional,
    ErrorPath,
    Fallible,
    For,
    FusedKernel,
    Let,
    Name,
    Passed,
    Procedure,
    Retain,
    Stage,
    Statement,
    TryCatch,
    buffers_passed,
    names_defined,
    names_in,
)


def verify_procedure(
    procedure: Procedure, after: str = "", *, is_unwound: bool = False, may_be_caught: bool = False
) -> None:
    """Raises MalformedProgram, which names the pass that it came `after` and the statement at fault.

    Once it `is_unwound`, a failure must leave just the references that its handler holds, and none at all if it leaves
    the procedure and `may_be_caught` outside.
    """
    try:
        _LoopVerifier(is_unwound, may_be_caught).body(procedure.body)
    except MalformedProgram as error:
        raise MalformedProgram(f"in `{procedure.name}`{after and f', after {after}'}: {error}") from None


class _LoopVerifier:
    def __init__(self, is_unwound: bool, may_be_caught: bool) -> None:
        self.is_unwound = is_unwound
        self.defined: set[Name] = set()
        self.references: Counter[Buffer] = Counter()  # of the counted buffers in scope
        self.verified: set[ErrorPath] = set()
        # The references that are held where an error path or a handler starts. None stands for the caller's handler.
        self.held_at: dict[ErrorPath | TryCatch | None, Counter[Buffer]] = {None: Counter()} if may_be_caught else {}

    def body(self, body: Body) -> None:
        own = self._define(body.arguments)
        for statement in body.statements:
            try:
                own += self._statement(statement)
            except MalformedProgram as error:
                raise MalformedProgram(f"{error}\n  in: {show_statement(statement).splitlines()[0]}") from None
        self._use(body.names_at_end())
        self._consume(buffers_passed(body.yields))
        for name in own:
            self.defined.remove(name)
            _require(not (isinstance(name, Buffer) and self.references.pop(name, 0)), f"{name} is never freed")

    def _statement(self, statement: Statement) -> list[Name]:
        self._use(names_in(*statement.operands()) if statement.bodies() else statement.free_names())
        for buffer in statement.written():
            _require(buffer.ownership is not Ownership.BORROWED, f"{buffer} is borrowed, and is written to")
        if isinstance(statement, Retain):
            _require(statement.buffer in self.references, f"{statement.buffer} has no references to count")
            self.references[statement.buffer] += 1
        self._consume(statement.consumed())
        _check_types(statement)
        self._bodies(statement)
        if isinstance(statement, Fallible):
            self._failure(statement)
        return self._define(statement.bindings(), on_stack=isinstance(statement, Allocate) and statement.on_stack)

    def _bodies(self, statement: Statement) -> None:
        before, outcomes = self.references, []
        if isinstance(statement, TryCatch):
            self.held_at[statement] = before - Counter(statement.takes)
        for body in statement.bodies():
            self.references = before.copy()
            if isinstance(statement, TryCatch) and body is statement.handler:
                self._consume(buffer for buffer in statement.takes if buffer in before)
            self.body(body)
            outcomes.append(self.references)
        expected = outcomes[:1] if isinstance(statement, Conditional | TryCatch) else [before]
        _require(all([outcome] == expected for outcome in outcomes), "its paths leave different references")

    def _failure(self, statement: Fallible) -> None:
        before, self.references = self.references, self.references.copy()
        self._consume(statement.releases)
        if path := statement.error_path:
            if path.target in self.held_at:
                self.held_at.setdefault(path, +self.references)
            self._arrive(path)
            self._error_path(path)
        else:
            self._arrive(None)
        self.references = before

    def _error_path(self, path: ErrorPath) -> None:
        self._use(path.needs)
        if path not in self.verified:
            self.verified.add(path)
            left = self.references - Counter(path.takes)
            self.body(path.body)
            _require(+self.references == left, "its error path keeps a reference that it takes")
            _check_flow(path.body.yields, path.target.handler.arguments if path.target else ())
            if path.target:
                self._consume(path.releases)
                self._arrive(path.target)

    def _arrive(self, place: ErrorPath | TryCatch | None) -> None:
        if self.is_unwound and place in self.held_at:
            _require(+self.references == self.held_at[place], "its failure leaves the wrong references")

    def _define(self, bindings: Iterable[Binding], on_stack: bool = False) -> list[Name]:
        names = list(names_defined(bindings))
        for name in names:
            _require(name not in self.defined, f"{name} is defined twice")
            self.defined.add(name)
            if isinstance(name, Buffer) and name.ownership is Ownership.COUNTED and not on_stack:
                self.references[name] = 1
        return names

    def _use(self, names: Iterable[Name]) -> None:
        for name in names:
            _require(name in self.defined, f"{name} is not defined")
            _require(not isinstance(name, Buffer) or self.references.get(name, 1) > 0, f"{name} is used after its end")

    def _consume(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            _require(buffer.ownership is not Ownership.DONATED, f"a reference to the donated {buffer} is kept")
            if buffer.ownership is Ownership.COUNTED:
                _require(self.references[buffer] > 0, f"{buffer} has no reference left to give up")
                self.references[buffer] -= 1


def _check_types(statement: Statement) -> None:
    match statement:
        case Let():
            _require(statement.result.dtype == statement.value.dtype, "its value has another dtype")
        case Stage():
            _check_stage(statement)
        case FusedKernel():
            for nest in statement.nests:
                _require(all(stage.shape == nest[0].shape for stage in nest), "the stages of a nest differ in shape")
                for stage in nest:
                    _check_stage(stage)
        case Check():
            _require(statement.condition.dtype == BOOL, "its condition is not a boolean")
        case Conditional():
            _require(statement.condition.dtype == BOOL, "its condition is not a boolean")
            for body in statement.bodies():
                _check_flow(body.yields, statement.results)
        case TryCatch():
            for body in statement.bodies():
                _check_flow(body.yields, statement.results)
        case For():
            for given in (statement.starts, statement.body.yields):
                _check_flow(given, statement.body.arguments[1:])
                _check_flow(given, statement.results)
        case CallProcedure():
            _check_flow(statement.arguments, statement.callee.body.arguments)
            _check_flow(statement.callee.body.yields, statement.results)


def _check_stage(stage: Stage) -> None:
    _require(stage.target.is_stored and stage.target.dtype == stage.source.dtype, "its target does not fit its source")
    ranks = {len(access.strides) for access in (stage.store, *accesses(stage.source.expr))}
    _require(ranks == {len(stage.shape)}, "an access lacks a stride for some axis")


def _check_flow(given: Sequence[Passed], bindings: Sequence[Binding]) -> None:
    _require(len(given) == len(bindings), f"{len(given)} values are given for {len(bindings)}")
    for item, binding in zip(given, bindings, strict=True):
        if isinstance(binding, Scalar):
            fits = not isinstance(item, LazyArray | Buffer) and item.dtype == binding.dtype
        elif isinstance(item, LazyArray):
            is_laid_out = (
                item.is_stored if binding.strides or binding.buffer.ownership is Ownership.DONATED else item.is_dense
            )
            fits = is_laid_out and (item.dtype, len(item.shape)) == (binding.buffer.dtype, binding.rank)
        else:
            fits = isinstance(item, Buffer) and item.item_rank == binding.buffer.item_rank
        _require(fits, f"{next(names_defined([binding]))} is given a value of another type")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise MalformedProgram(fault)
