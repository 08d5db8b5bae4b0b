"""Chooses how a recursion is traced: inlined if it is short, else outlined as a function, else inlined after all.

Each change of mind restarts the capture, so a recursion that turns out to be endless is left at once, at any depth.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NoReturn

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ir import MAX_INT

from ..state.arrays import Traced
from ..state.storage import new
from ..state.trace import Restart, Trace, current, is_users
from ..state.values import TaggedUnion, identity, is_primitive
from .loops import MOST_NODES, MOST_OPEN_STEPS
from .outlining import OutlinedFunction

INLINED_RECURSION = "inlined recursion"  # a switch: outline only what cannot be inlined
MOST_STAGED_LEVELS = 33  # the outermost call, and 32 branches
_SHORT_NODES, _SHORT_CALLS, _SHORT_STAGED_LEVELS, _SHORT_PYTHON_CALLS = 1000, 64, 4, 4000
_MARGIN = 10  # on an estimate, since a tree of calls may be lopsided
_LEVELS_TO_BLAME = 4  # for a stack that overflows while tracing
_LONG, _ENDLESS = "long recursion", "endless recursion"
_WRAPPER = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def call_function(fn: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call of a converted function, which may turn out to be recursive."""
    if not _may_be_outlined(fn):
        return fn(*args, **kwargs)
    trace = current()
    key = fn, grad_enabled(), len(trace.warning_scopes)  # a body is traced under one state of these
    if key in trace.recursions:
        return trace.recursions[key].call(args, kwargs)
    is_long = (_LONG, fn.__code__) in trace.specialised
    site = (fn.__code__, trace.where()) if is_long else None
    is_outlined = is_long and (site not in trace.specialised or (_ENDLESS, site) in trace.specialised)
    try:
        if is_outlined:
            outlined = trace.recursions[key] = _Outlined(trace, fn, site)
            if outlined.define(args, kwargs):
                return outlined.function.first_call()
        inlined = trace.recursions[key] = _Inlined(trace, fn, site)
        return inlined.start(args, kwargs)
    finally:
        del trace.recursions[key]


def _may_be_outlined(fn: FunctionType) -> bool:
    """A decorator's wrapper is not: the function inside it has the clearer signature."""
    code = fn.__code__
    is_wrapper = code.co_flags & _WRAPPER == _WRAPPER and not code.co_argcount
    return is_users(code) and not is_wrapper and not code.co_flags & inspect.CO_GENERATOR


@dataclass
class _Inlined:
    """The outermost call of a function, and all its calls below that. It has a `site` if it could not be outlined."""

    trace: Trace
    fn: FunctionType
    site: Hashable | None
    calls: int = 0
    deepest: int = 0
    is_worth_outlining: bool = True
    open_calls: list[tuple[int, Sequence[Any]]] = field(default_factory=list)  # staged blocks, and arguments

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.work_before = self.trace.work
        self.is_worth_outlining = self.site is None and INLINED_RECURSION not in self.trace.specialised
        try:
            return self.call(args, kwargs)
        except RecursionError:
            if self.deepest < _LEVELS_TO_BLAME:
                raise
        except _TooLong as found:
            if found.recursion is not self:
                raise
            if self.is_worth_outlining:
                self._restart((_LONG, self.fn.__code__))
        self._restart((_LONG, self.fn.__code__), (_ENDLESS, (self.fn.__code__, self.trace.where())))

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        staged = sum(transaction.staged for transaction in self.trace.transactions)
        self.open_calls.append((staged, [*args, *kwargs.values()]))
        calls, work = self.calls, self.trace.work
        try:
            if len(self.open_calls) > 1:
                self._check_size()
            result = self.fn(*args, **kwargs)
        finally:
            self.open_calls.pop()
        self._extrapolate(self.calls - calls + 1, self.trace.work - work)
        self.is_worth_outlining &= not (type(result) is int and abs(result) > MAX_INT)
        return result

    def _check_size(self) -> None:
        self.calls, self.deepest = self.calls + 1, max(self.deepest, len(self.open_calls))
        nodes, levels = self.trace.work - self.work_before, len({staged for staged, _ in self.open_calls})
        if self.is_worth_outlining:  # which a walk over a constant tree of objects is not
            self.is_worth_outlining = self._objects(self.open_calls[0][1]) == self._objects(self.open_calls[-1][1])
        is_large = nodes > _SHORT_NODES and (self.calls > _SHORT_CALLS or levels > _SHORT_STAGED_LEVELS)
        if self.is_worth_outlining and (is_large or self.calls > _SHORT_PYTHON_CALLS or self._repeats()):
            raise _TooLong(self)
        if levels > MOST_STAGED_LEVELS or nodes > MOST_NODES or self.calls > MOST_OPEN_STEPS:
            raise _TooLong(self)

    def _extrapolate(self, calls: int, nodes: int) -> None:
        """Give up early on a recursion over numbers whose open calls will each branch as a finished one has."""
        height, above = self.deepest - len(self.open_calls), len(self.open_calls)
        if self.site and above and calls > _SHORT_CALLS and nodes > _SHORT_NODES and height > _SHORT_STAGED_LEVELS:
            is_over_numbers = all(isinstance(x, Traced | TaggedUnion) or is_primitive(x) for x in self.open_calls[0][1])
            if is_over_numbers and nodes * calls ** (above / height) > _MARGIN * MOST_NODES:
                raise _TooLong(self)

    def _objects(self, values: Sequence[Any]) -> set[int]:
        return {id(x) for x in values if self.trace.environment.holds(x) and not isinstance(x, Traced)}

    def _repeats(self) -> bool:
        """Whether this call is under a staged test, and knows no more of its arguments than one that led to it."""
        staged, values = self.open_calls[-1]
        earlier = [others for before, others in self.open_calls if before < staged]
        return any([*map(_known_part, values)] == [*map(_known_part, others)] for others in earlier)

    def _restart(self, *choices: Hashable) -> NoReturn:
        self.trace.specialised.update(choices)
        raise Restart


class _TooLong(Restart):
    def __init__(self, recursion: _Inlined) -> None:
        self.recursion = recursion


def _known_part(value: Any) -> Any:
    if isinstance(value, Traced):
        return [dim if isinstance(dim, int) else None for dim in value.first_value.type.shape]
    return [] if isinstance(value, TaggedUnion) else identity(value)


@dataclass
class _Outlined:
    """The outermost call of a function that becomes a function of the program."""

    trace: Trace
    fn: FunctionType
    site: Hashable

    def define(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        self.signature = inspect.signature(self.fn, follow_wrapped=False)
        self.function = OutlinedFunction(self.trace, self.site, self.fn.__name__, self._run)
        is_endless = (_ENDLESS, self.site) in self.trace.specialised
        if not is_endless:
            self.trace.speculated.add(self.site)
        try:
            return self.function.define(self._bound(args, kwargs))
        except ConversionError as error:
            if is_endless and not error.mentions_unrolling:
                reason = f"`{self.fn.__name__}` calls itself too often to be inlined, so all calls share one body."
                error.args, error.mentions_unrolling = (f"{error.args[0]} {reason}",), True
            raise

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.function.call(self._bound(args, kwargs))

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            given = self.signature.bind(*args, **kwargs)
        except TypeError:
            self.fn(*args, **kwargs)  # for Python's own message
            raise
        given.apply_defaults()
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                new(given.arguments[name])
        return given.arguments

    def _run(self, arguments: dict[str, Any]) -> Any:
        given = inspect.BoundArguments(self.signature, arguments)
        return self.fn(*given.args, **given.kwargs)
