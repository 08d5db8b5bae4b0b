"""Calls of `functools.cache` and `lru_cache`. The cache is the user's state, so the real one is asked on each call.

Where it can be, it is asked before the program runs, and its answer is an outer object like any other. That takes
constant arguments, and either a place that every call reaches first or a function that neither acts nor reads state.
Otherwise the program asks it through a host call. The function is inlined only where no cache could make a difference.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import optree

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import CALL, SAFEPOINT, Block, Descriptor, Kind, Tracking, describe, sizes, tracing
from tostatic_runtime.ir.descriptor import WEAK_DTYPES
from tostatic_runtime.ir.functions import functions_called
from tostatic_runtime.ops.primitives.effects import check
from tostatic_runtime.ops.primitives.generic import exact_test
from tostatic_runtime.signature.guards import Test

from ..boundary.environment import Environment, environment_of
from ..boundary.float_errors import in_float_modes
from ..boundary.hints import Hints
from ..boundary.host import Flatten, HostFunction, checked_results, host_function, staged_results
from ..boundary.roles import exact_value, role_of
from ..boundary.tracer import CaptureTrace
from ..control.barriers import Changes
from ..control.host_calls import stage_barrier
from ..control.recursion import is_being_outlined, starts_outlining
from ..prelude.tables import remembered
from ..semantics import calls
from ..semantics.exposure import will_compare
from ..semantics.provenance import adopted, advance, borrowed, is_outer
from ..state.arrays import Traced, constant_if_known, eager_type, handle
from ..state.forms import parts_of
from ..state.storage import new
from ..state.trace import NOT_THE_USERS, Restart, Trace, current
from ..state.values import MISSING, has_own_equality, is_primitive

_ON_HOST = "memoised calls on the host"  # a choice that capture takes back if their results must be outer objects
_EVICTS = "evicting cache"  # with the id of a cache that must be asked in the order of the code
_REORDERED = "reordered cache"  # with the id of a cache that a branch or a loop asks again for one of several keys
_CURE = "call it outside the converted function and pass the result in, or take the cache off it."
_ASKED = Test("asked", "{0} is {0}")  # it always holds: following the path is what counts


@dataclass(frozen=True)
class _CacheCall:
    fn: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def given(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def leaves(self) -> list[Any]:
        return optree.tree_leaves(self.given, is_leaf=is_outer)  # type: ignore[arg-type]

    @property
    def key(self) -> Hashable:
        return id(self.fn), tuple(self.kwargs), tuple(exact_value(x) or id(x) for x in self.given)

    def map(self, change: Any) -> _CacheCall:
        return _CacheCall(self.fn, *optree.tree_map(change, (tuple(self.args), dict(self.kwargs)), is_leaf=is_outer))  # type: ignore[arg-type]

    def refuse(self, why: str) -> NoReturn:
        blamed = (_ON_HOST, *(x.value for x in self.leaves if isinstance(x, Traced)))
        raise UnsupportedError(f"`{self.fn.__name__}` is memoised, and {why}.", _CURE, values=blamed)


@dataclass(frozen=True)
class _Behaviour:
    """The effect summary of a memoised function, from tracing it on its own."""

    result: Any
    has_effects: bool
    reads_state: bool
    reads: frozenset[Hashable]  # its `Environment.footprint`
    writes: set[Hashable]  # the part of that which it writes
    writes_to_a_cache: bool  # to an array that another memoised function has given it
    recurses: bool  # so that its cache saves more than one call

    @property
    def is_pure(self) -> bool:
        """Whether no code could tell a cached result from a new one."""
        leaves = optree.tree_leaves(self.result, is_leaf=lambda x: not isinstance(x, tuple | None))
        is_immutable = all(is_primitive(x) or isinstance(x, Traced) and x.kind is not Kind.ARRAY for x in leaves)
        return is_immutable and not (self.has_effects or self.reads_state)


def call_memoised(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace, call = current(), _CacheCall(fn, args, kwargs)
    for value in call.given:
        _require_hashable(value)
    call = call.map(lambda x: x if isinstance(x, Traced) and x.tracking else constant_if_known(x))
    if id(fn) in trace.births or trace.scratch_cache:
        return _call_inner(trace, call)
    if any(isinstance(x, Traced) and x.tracking and x.buffer.path for x in call.leaves):
        call.refuse("would find a Tensor from outside by its identity")
    if all(is_outer(x) or _is_constant(x) for x in call.given):
        return _with_constants(trace, call)
    made = [x for x in call.leaves if not (isinstance(x, Traced) and not x.tracking or is_outer(x) or _is_constant(x))]
    if any(not isinstance(x, Traced) and has_own_equality(x) for x in made):
        call.refuse("is given an object that holds run-time values")
    if made:
        return _inlined(trace, call)  # what has just been made, and goes by identity, is in no cache
    is_for_saving = environment_of(trace).inputs.is_for_saving
    if is_for_saving and fn.cache_info().currsize and (behaviour := _behaviour(trace, call)) and behaviour.reads_state:
        cause = f"The cache of `{fn.__name__}` may hold results from earlier values of the variables that it reads."
        raise UnsupportedError(cause, f"call `{fn.__name__}.cache_clear()` before you save, since no cache is saved.")
    if is_for_saving or any(trace.may_need_gradient(x.value) for x in _traced(call.leaves)):
        return _inlined(trace, call)
    return _on_host(trace, call, _behaviour(trace, call))


def _require_hashable(value: Any) -> None:
    if isinstance(value, Traced):
        hash(np.empty(0) if value.kind is Kind.ARRAY and not value.tracking else None)
    elif isinstance(value, tuple):
        for item in value:
            _require_hashable(item)
    elif type(value).__hash__ is None:
        hash(value)


def _traced(leaves: Sequence[Any]) -> list[Traced]:
    return [leaf for leaf in leaves if isinstance(leaf, Traced)]


def _is_constant(value: Any) -> bool:
    """Whether it is a constant, or a new key that is made of constants, such as a frozen dataclass."""
    if isinstance(value, Traced):
        return False
    parts = None if is_outer(value) or not has_own_equality(value) else parts_of(value)
    return all(map(_is_constant, parts[1])) if parts else role_of(value).is_constant


def _has_effects(trace: Trace, block: Block) -> bool:
    if not trace.unfinished.isdisjoint(called := functions_called(block)):  # their bodies are not known yet
        return True
    blocks = [block, *(function.body for function in called)]
    return any(node.op.effect and node.op not in (CALL, SAFEPOINT) for each in blocks for node in each.walk())


def _with_constants(trace: Trace, call: _CacheCall) -> Any:
    env = environment_of(trace)
    if id(call.fn) in env.caches_on_host and call.fn.cache_parameters()["maxsize"] is not None:
        return _on_host(trace, call, _behaviour(trace, call))  # an earlier call may have evicted this key
    if call.key in env.memoised and env.accesses.has_barrier and _may_be_stale(trace, call):
        return _on_host(trace, call, _behaviour(trace, call))
    if call.key in env.memoised and trace.scope() is not None and _reorders_stale_results(trace, call):
        trace.require_specialised((_REORDERED, id(call.fn)))
    if call.key not in env.memoised or trace.scope() is None:
        env.memoised_uses.append(call.key)
    result = env.memoised[call.key][0] if call.key in env.memoised else _first_use(trace, call)
    if call.key in env.memoised and (_REORDERED, id(call.fn)) in trace.specialised:
        _lean_asking(trace, call, [], lambda _: []).emit()  # a hit, which only moves the key to the end
    return result


def _may_be_stale(trace: Trace, call: _CacheCall) -> bool:
    """Whether the function could give another answer, were a host call to clear its cache."""
    behaviour = None if _ON_HOST in trace.specialised else _behaviour(trace, call)
    if is_stale := bool(behaviour and behaviour.reads_state):
        trace.speculated.add(_ON_HOST)
    return is_stale


def _reorders_stale_results(trace: Trace, call: _CacheCall) -> bool:
    """Whether this use changes which key is evicted next, and the function would not simply repeat its result."""
    env = environment_of(trace)
    keys = [key for key in env.memoised_uses if key in env.memoised and env.memoised[key][1].fn is call.fn]
    if call.fn.cache_parameters()["maxsize"] is None or env.inputs.is_for_saving or keys[-1] == call.key:
        return False
    behaviour = _behaviour(trace, call)
    return behaviour is None or behaviour.reads_state or behaviour.has_effects


def _first_use(trace: Trace, call: _CacheCall) -> Any:
    env = environment_of(trace)
    if _may_evict(trace, call) and not ((behaviour := _behaviour(trace, call)) and behaviour.is_pure):
        trace.require_specialised((_EVICTS, id(call.fn)))
        return _on_host(trace, call, behaviour)
    before = {node.op for block in trace.open for node in block.walk()}
    is_in_turn = trace.scope() is None and not any(op.effect for op in before)
    is_sure, written = trace.scope() is None and check not in before, env.written().keys()
    read = _arrays_in_use(trace, call)
    if is_sure and _would_act_unreached(trace, call):
        trace.speculated.add(_ON_HOST)
        return _on_host(trace, call, _behaviour(trace, call))
    if is_in_turn and is_sure and not written and not read:
        return _asked_beforehand(trace, call)
    behaviour = _behaviour(trace, call)
    if behaviour and read and (behaviour.writes & read or (behaviour.writes_to_a_cache and env.memoised)):
        call.refuse("writes to an array that the converted function has read")
    if is_in_turn and is_sure and not written:
        return _asked_beforehand(trace, call)
    if behaviour is None and is_in_turn:
        _refuse_named_writes(env, call)
        return _asked_beforehand(trace, call)
    if behaviour and not written.isdisjoint(behaviour.reads):
        return _on_host(trace, call, behaviour)
    if behaviour is None or (behaviour.has_effects and not (is_in_turn and is_sure)):
        return _on_host(trace, call, behaviour)
    is_sure = is_sure and not env.accesses.has_barrier  # which may change what it reads
    if behaviour.reads_state and not (is_sure or env.inputs.is_for_saving or _ON_HOST in trace.specialised):
        trace.speculated.add(_ON_HOST)
        return _on_host(trace, call, behaviour)
    return _asked_beforehand(trace, call)


def _would_act_unreached(trace: Trace, call: _CacheCall) -> bool:
    """Whether the function has effects, and an error may come before the place where eager code calls it."""
    if _ON_HOST in trace.specialised or environment_of(trace).inputs.is_for_saving:
        return False
    may_fail = any(node.errors for block in trace.open for node in block.walk())
    return may_fail and (behaviour := _behaviour(trace, call)) is not None and behaviour.has_effects


def _may_evict(trace: Trace, call: _CacheCall) -> bool:
    """Whether one call uses more keys than the cache holds. Asking it twice for one may then run the function twice."""
    limit, used = (
        call.fn.cache_parameters()["maxsize"],
        sum(c.fn is call.fn for _, c in environment_of(trace).memoised.values()),
    )
    return limit is not None and (used >= limit or ((_EVICTS, id(call.fn)) in trace.specialised))


def _arrays_in_use(trace: Trace, call: _CacheCall) -> set[Hashable]:
    """The outer arrays that the program reads before this call, and that the call could reach and overwrite first."""
    used = {value for block in trace.open for node in block.walk() for value in node.reads()}
    arrays = (
        each for each in environment_of(trace).inputs.all if each.value in used and each.value.type.kind is Kind.ARRAY
    )
    is_given_objects = any(map(is_outer, call.leaves))
    return {id(each.example) for each in arrays if each.path.step != "argument" or is_given_objects}


def _asked_beforehand(trace: Trace, call: _CacheCall) -> Any:
    env, outer = environment_of(trace), [x for x in call.given if is_outer(x)]
    ask = _asker(call, is_outer)
    try:
        with tracing(None):
            result = ask(call.fn, *outer)
    except NOT_THE_USERS:
        raise
    except Exception:  # no cache keeps an error
        return _inlined(trace, call)
    shown = ", ".join(env.root(x).label if is_outer(x) else repr(x) for x in call.given)
    paths = map(env.root, [call.fn, *outer])
    found = env.read("call", ask, *paths, label=f"{call.fn.__name__}({shown})", found=result)
    return env.memoised.setdefault(call.key, (found, call))[0]


def restore_cache_order(trace: Trace) -> None:
    """Ask again in the order of each key's last use, if that is not the order of their first. Eviction goes by it."""
    env = environment_of(trace)
    latest = [key for key in dict.fromkeys(reversed(env.memoised_uses)) if key in env.memoised][::-1]
    caches = {id(call.fn): call.fn for _, call in env.memoised.values()}
    for fn in () if env.inputs.is_for_saving else caches.values():
        keys = [key for key in latest if env.memoised[key][1].fn is fn]
        if fn.cache_parameters()["maxsize"] is None or keys == list(filter(set(keys).__contains__, env.memoised)):
            continue
        for call in (env.memoised[key][1] for key in keys):
            paths = map(env.root, [fn, *filter(is_outer, call.given)])
            answer = env.guards.follow("call", functools.partial(_asker(call, is_outer)), *paths)  # a path of its own
            env.guards.require(_ASKED, answer, says=f"the cache of {fn.__name__} is asked in the order of the code")


def _asker(call: _CacheCall, is_gap: Callable[[Any], bool]) -> Callable[..., Any]:
    """A function that asks the cache. It takes the cache, then the arguments for which `is_gap` holds."""
    if not any(map(is_gap, call.given)):
        return operator.methodcaller("__call__", *call.args, **call.kwargs)
    if all(map(is_gap, call.given)) and not call.kwargs:
        return operator.call
    return functools.partial(_ask, [MISSING if is_gap(x) else x for x in call.given], list(call.kwargs))


def _ask(given: Sequence[Any], names: Sequence[str], fn: Any, *outer: Any) -> Any:
    """The `outer` objects fill the gaps in `given`, whose last items have these `names`."""
    remaining, count = iter(outer), len(given) - len(names)
    values = [next(remaining) if x is MISSING else x for x in given]
    return fn(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _refuse_named_writes(env: Environment, call: _CacheCall) -> None:
    """An untraceable function has no footprint, so a write to what its code names is taken to matter to it."""
    if not inspect.isfunction(fn := inspect.unwrap(call.fn)):
        return
    names, owners = fn.__code__.co_names, [env.root(x).label for x in call.leaves if is_outer(x)]
    named = [*fn.__code__.co_freevars, *names, *(f"{owner}.{name}" for owner in owners for name in names)]
    for label in env.written().values():
        if any(f"{label}.".startswith((f"{name}.", f"{name}[")) for name in named):
            call.refuse(f"cannot be converted, and may read `{label}`, which the converted function has written")


def _on_host(trace: Trace, call: _CacheCall, behaviour: _Behaviour | None) -> Any:
    if behaviour is None:
        call.refuse("cannot be converted, so it can be called only with constants, outside branches and long loops")
    leaves, structure = optree.tree_flatten(behaviour.result, is_leaf=lambda x: not isinstance(x, tuple | None))
    if behaviour.is_pure and ((_has_exact_key(call) and not behaviour.recurses) or not all(map(_is_numeric, leaves))):
        return _inlined(trace, call)
    types = [_type_of(leaf, call) for leaf in leaves]
    environment_of(trace).caches_on_host.add(id(call.fn))
    if any(isinstance(x, tuple) and not _is_constant(x) for x in call.given):
        asking = host_function(call.fn, call.args, call.kwargs, types, structure.flatten_up_to, is_barrier=True)
    else:
        asking = _lean_asking(trace, call, types, structure.flatten_up_to)
    is_barrier = behaviour.reads_state or behaviour.has_effects
    may_change = Changes.ANYTHING if behaviour.writes else Changes.NOTHING
    values = stage_barrier(asking, may_change) if is_barrier else asking.emit()
    return _from_cache(call, structure.unflatten(staged_results(values)))


def _has_exact_key(call: _CacheCall) -> bool:
    """Whether an equal key is the same value. To a cache `np.int64(3)` is `np.float64(3)`, and 0.0 is -0.0."""
    numbers = _traced(call.leaves)
    if not numbers or not all(x.dtype.kind in "biu" for x in numbers):
        return not numbers
    is_lone_int = len(call.given) == 1 and not call.kwargs and eager_type(call.args[0]) is int
    return is_lone_int or (call.fn.cache_parameters()["typed"] and not any(isinstance(x, tuple) for x in call.given))


def _is_numeric(leaf: Any) -> bool:
    is_number = type(leaf) in WEAK_DTYPES or isinstance(leaf, np.number | np.bool)
    return is_number or (isinstance(leaf, Traced) and not leaf.tracking)


def _lean_asking(trace: Trace, call: _CacheCall, types: Sequence[Descriptor], flatten: Flatten) -> HostFunction:
    """A host call of the cache, with no container to rebuild or watch, since it may be in a tight loop."""
    env, name, ask = environment_of(trace), call.fn.__name__, _asker(call, lambda x: not _is_constant(x))
    tests = [exact_test((type_.kind, type_.dtype, (None,) * type_.ndim)) for type_ in types]

    def run(*operands: Any) -> tuple[Any, ...]:
        results = flatten(ask(*operands))
        if all(map(operator.call, tests, results)):
            return tuple(results)
        if any(np.asarray(x).dtype != type_.dtype for x, type_ in zip(results, types, strict=False)):
            cause = f"The cache of `{name}` holds a result of another type for this key, or for an equal one."
            raise UnsupportedError(cause, "make it with `lru_cache(typed=True)`, or give it arguments of one type.")
        return checked_results(run, results, types)

    run.__name__ = name
    gaps = [call.fn, *(x for x in call.given if not _is_constant(x))]
    operands = [x.value if isinstance(x, Traced) else env.inputs.opaque(env.root(x)) for x in gaps]
    return HostFunction(in_float_modes(run), operands, tuple(types))


def _type_of(leaf: Any, call: _CacheCall) -> Descriptor:
    if not _is_numeric(leaf):
        call.refuse("here it must give arrays or numbers of one type, or a tuple of them")
    type_ = leaf.first_value.type if isinstance(leaf, Traced) else describe(leaf)
    return type_.but(shape=(sizes.RAGGED,) * type_.ndim, tracking=Tracking.PLAIN)


def _from_cache(call: _CacheCall, result: Any) -> Any:
    return borrowed(result, f"the cache of `{call.fn.__name__}`")


class _ScratchCache:
    """Stands for the caches that a function asks while it is only being examined."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._first_states: list[tuple[Any, Any]] = []  # of each buffer that it has given

    def call(self, call: _CacheCall) -> Any:
        key = call.fn, tuple(call.args), tuple(call.kwargs.items())
        if key not in self._results or not is_primitive(self._results[key]):
            self._results[key] = result = calls.invoke(call.fn.__wrapped__, *call.args, **call.kwargs)
            self._first_states += [(x.buffer, x.buffer.state) for x in _traced(optree.tree_leaves(result))]
        return self._results[key]

    @property
    def has_changed(self) -> bool:
        """Whether an array that it gave has been written to."""
        return any(buffer.state is not first for buffer, first in self._first_states)


def _call_inner(trace: Trace, call: _CacheCall) -> Any:
    """Call a cache that was made while tracing. It does its own work, unless a staged block would have to undo it."""
    is_keyed = all(map(_is_constant, call.given))
    if is_keyed and trace.scratch_cache:
        return trace.scratch_cache.call(call)
    born = trace.births.get(id(call.fn), [-1])[0]
    if not is_keyed or (trace.scope() or -1) > born or starts_outlining(_as_traced(trace, call.fn.__wrapped__)):
        return _inlined(trace, call)
    advance(born)
    will_compare(tuple(call.given))
    return adopted(call.fn(*call.args, **call.kwargs))


def _as_traced(trace: Trace, wrapped: Any) -> Any:
    """The converted function that a cache calls. One that was made while tracing calls it through `invoke`."""
    if isinstance(wrapped, functools.partial) and wrapped.func is calls.invoke:
        wrapped = wrapped.args[0]
    return environment_of(trace).converted.get(id(wrapped), wrapped)


def _inlined(trace: Trace, call: _CacheCall) -> Any:
    """A recursion keeps its results in a table of the program, without which it could take exponential time."""
    wrapped, table = calls.invoke(getattr, call.fn, "__wrapped__"), trace.cache_tables.get(id(call.fn))
    if table is not None and is_being_outlined(_as_traced(trace, wrapped)):
        key = *call.given, *call.kwargs  # The outermost call looks for effects, once the body is finished.
        return _from_cache(call, calls.invoke(remembered, table, key, wrapped, call.args, call.kwargs))
    result, has_effects = _traced_call(trace, call)
    if has_effects:
        call.refuse("it draws, prints or writes, which its cache would not repeat")
    return _from_cache(call, result)


def _traced_call(trace: Trace, call: _CacheCall) -> tuple[Any, bool]:
    """The function's result, and whether it does more than compute that."""
    tables = trace.cache_tables
    with trace.transaction(staged=False) as transaction:
        trace.cache_tables = {id(call.fn): new([])} | tables
        try:
            result = calls.invoke(calls.invoke(getattr, call.fn, "__wrapped__"), *call.args, **call.kwargs)
        finally:
            trace.cache_tables = tables
        writes = [at for at, old in trace.journal.frames[-1].old.values() if not at.unchanged(old, at.get())]
    has_written = any(at.key != trace.clock_field.key for at in writes)
    return result, has_written or _has_effects(trace, transaction.block)


def _behaviour(caller: Trace, call: _CacheCall) -> _Behaviour | None:
    """Summarise the function in a scratch trace. None if it cannot be converted."""
    environment_of(caller).guard_identity(call.fn)
    outer, hints = [x for x in [call.fn, *call.leaves] if is_outer(x)], Hints()
    types = call.map(lambda x: x.type.but() if isinstance(x, Traced) else x)
    while True:
        trace = CaptureTrace(hints, {})
        trace.scratch_cache = cache = _ScratchCache()
        try:
            with trace.active():
                for real in outer:
                    environment_of(trace).root(real)
                own = types.map(lambda x, to=trace.block: handle(to.add_arg(x)) if isinstance(x, Descriptor) else x)
                result, has_effects = _traced_call(trace, own)
            env, changed = environment_of(trace), cache.has_changed
            state = env.has_read_state(), env.footprint(), set(env.written())
            return _Behaviour(result, has_effects, *state, changed, bool(functions_called(trace.block)))
        except Restart:
            continue
        except Exception:  # a refusal, or an error of its own
            return None
