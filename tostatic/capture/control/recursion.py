"""Chooses how a recursion is traced: inlined if it is short, else outlined as a function, else inlined after all.

A first call that only sets the others up, as with `seen=None`, is peeled off, and its own calls are outlined.
Each change of mind restarts the capture, so a recursion that turns out to be endless is left at once, at any depth.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any, NoReturn

from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.errors import ConversionError, LimitError, with_cleanup
from tostatic_runtime.ir import MAX_INT

from ..joining.patterns import ListSegment
from ..state.arrays import Traced
from ..state.journal import CONTAINERS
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
_MOST_REPEATS, _REPEATING_NODES = (
    4,
    1500,
)  # of calls that know no more than the ones above, before they count as endless
_LONG, _ENDLESS, _PEELED = "long recursion", "endless recursion", "peeled recursion"
_WRAPPER = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def call_function(fn: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call of a converted function, which may turn out to be recursive."""
    if not _may_be_outlined(fn):
        return fn(*args, **kwargs)
    trace = current()
    # A body is traced under one state of these. With other functions to call, as in a double integral, it is another.
    given = frozenset(x.__code__ for x in (*args, *kwargs.values()) if isinstance(x, FunctionType))
    key = fn, given, grad_enabled(), len(trace.warning_scopes)
    if trace.recursions.get(key):
        return trace.recursions[key].call(args, kwargs)
    if key in trace.recursions or (_PEELED, fn.__code__) not in trace.specialised:
        return _outermost_call(trace, key, fn, args, kwargs)
    with _recursing(trace, key):
        return fn(*args, **kwargs)


def is_being_outlined(fn: Any) -> bool:
    return any(isinstance(each, _Outlined) and each.fn is fn for each in current().recursions.values())


def starts_outlining(fn: Any) -> bool:
    """Whether a call on this line would be the outermost, and be outlined."""
    trace = current()
    is_open = any(each and each.fn is fn for each in trace.recursions.values())
    return isinstance(fn, FunctionType) and not is_open and _is_outlined(trace, _site(trace, fn))


def long_recursions(specialised: Iterable[Hashable]) -> set[Hashable]:
    """The choices among these that say which recursions have proved too long to inline."""
    return {choice for choice in specialised if isinstance(choice, tuple) and choice[0] in (_LONG, _PEELED)}


def _is_outlined(trace: Trace, site: Hashable | None) -> bool:
    return site is not None and (site not in trace.specialised or (_ENDLESS, site) in trace.specialised)


def _site(trace: Trace, fn: FunctionType) -> Hashable | None:
    """The choice to outline it here. None unless it has proved long."""
    return (fn.__code__, trace.where()) if (_LONG, fn.__code__) in trace.specialised else None


@with_cleanup
def _recursing(trace: Trace, key: Hashable) -> Iterator[None]:
    """A context in which the function is being called. Its entry stays None while only a peeled call is open."""
    is_peeled, trace.recursions[key] = key in trace.recursions, None
    try:
        yield
    finally:
        trace.recursions[key] = None
        if not is_peeled:
            del trace.recursions[key]


def _outermost_call(trace: Trace, key: Hashable, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    site = _site(trace, fn)
    with _recursing(trace, key):
        if _is_outlined(trace, site):
            outlined = trace.recursions[key] = _Outlined(trace, fn, site)
            if outlined.define(args, kwargs):
                return outlined.function.first_call()
        inlined = trace.recursions[key] = _Inlined(trace, fn, site)
        return inlined.start(args, kwargs)


@with_cleanup
def running_generator(body: Any) -> Iterator[None]:
    """A context for the body of a generator function. It cannot be outlined, so an endless one is refused early."""
    trace, given = current(), [cell.cell_contents for cell in body.__closure__ or () if cell != CellType()]
    call, staged = (body.__code__, [*map(_known_part, given)]), sum(each.staged for each in trace.transactions)
    if len({before for other, before in trace.open_generators if other == call and before < staged}) >= _MOST_REPEATS:
        cause = f"The generator `{body.__code__.co_name}` calls itself, and only data can end that."
        blamed = tuple(x.first_value for x in given if isinstance(x, Traced))
        raise LimitError(cause, "make it a function that appends to a list.", values=blamed)
    trace.open_generators.append((call, staged))
    try:
        yield
    finally:
        trace.open_generators.pop()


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
    starts_differently: bool = False  # the first call has other mutable arguments than the second, or other dtypes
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
                self._restart((_LONG, self.fn.__code__), *[(_PEELED, self.fn.__code__)] * self.starts_differently)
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
        if len(self.open_calls) == 2:
            self.starts_differently |= self._sorts(self.open_calls[0][1]) != self._sorts(self.open_calls[1][1])
        is_large = nodes > _SHORT_NODES and (self.calls > _SHORT_CALLS or levels > _SHORT_STAGED_LEVELS)
        if self.is_worth_outlining and (is_large or self.calls > _SHORT_PYTHON_CALLS or self._repeats()):
            raise _TooLong(self)
        if self.site and nodes > _REPEATING_NODES and self._repeats() >= _MOST_REPEATS:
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

    def _sorts(self, values: Sequence[Any]) -> Counter[Hashable]:
        arrays = (x.dtype for x in values if isinstance(x, Traced) and x.first_value.type.shape)
        return Counter([*arrays, *(type(x) for x in values if isinstance(x, CONTAINERS))])

    def _repeats(self) -> int:
        """How many of the calls that led to this one through a staged test knew as much of their arguments."""
        staged, values = self.open_calls[-1]
        earlier = [others for before, others in self.open_calls if before < staged]
        return sum([*map(_known_part, values)] == [*map(_known_part, others)] for others in earlier)

    def _restart(self, *choices: Hashable) -> NoReturn:
        self.trace.specialised.update(choices)
        raise Restart


class _TooLong(Restart):
    def __init__(self, recursion: _Inlined) -> None:
        self.recursion = recursion


def _known_part(value: Any) -> Any:
    if isinstance(value, Traced):
        return [dim if isinstance(dim, int) else None for dim in value.first_value.type.shape]
    has_segment = isinstance(value, list | tuple) and any(isinstance(x, ListSegment) for x in value)
    return [] if has_segment or isinstance(value, TaggedUnion) else identity(value)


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
