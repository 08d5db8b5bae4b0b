"""Results that capture cannot take apart: a constant leaves as it is, and a library's object as a copy."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NoReturn

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import tracing
from tostatic_runtime.ops.primitives.draws import STREAMS
from tostatic_runtime.signature import Tree
from tostatic_runtime.signature.trees import constant

from ...convert import is_converted
from ..state.trace import Trace
from .environment import environment_of
from .roles import role_of


def constant_or_copy(trace: Trace, value: Any) -> Tree:
    """The tree for such a result. Each call makes its own copy, since the caller may change it."""
    if _is_shared(value):
        return constant(value)
    is_copied = not isinstance(value, FunctionType)
    for part in _contents(value):
        if hasattr(value, "__next__") or _belongs_to_capture(part) or (is_copied and environment_of(trace).holds(part)):
            refuse_to_leave(value)
    try:
        with tracing(None):
            return Tree("call", _copied, (constant(_copied(value)),))
    except (TypeError, copy.Error):
        refuse_to_leave(value)


def shows_outer(trace: Trace, value: Any) -> bool:
    """Whether its text may depend on an outer object, as that of a bound method or a `partial` does."""
    is_closed = isinstance(value, FunctionType) or _is_shared(value) or _belongs_to_capture(value)
    return any(map(environment_of(trace).holds, [value] if is_closed else _contents(value)))


def _is_shared(value: Any) -> bool:
    return role_of(value).is_constant or any(value is stream for stream in STREAMS.values())


def _copied(value: Any) -> Any:
    """A deep copy that still shares the process's random streams, as a frozen distribution does."""
    return copy.deepcopy(value, {id(stream): stream for stream in STREAMS.values()})


def refuse_to_leave(value: Any) -> NoReturn:
    cure = "return what it is made from, as arrays, numbers and containers of them, and make it outside."
    raise UnsupportedError(f"A {type(value).__name__} cannot leave a converted function.", cure)


def _belongs_to_capture(part: Any) -> bool:
    if isinstance(part, FunctionType) and (is_converted(part.__code__) or type(part.__globals__) is not dict):
        return True
    return type(part).__module__.startswith("tostatic.capture")


def _contents(value: Any) -> Iterator[Any]:
    """The objects reachable from `value`, without constants and the globals of functions."""
    seen, waiting = {id(value)}, [value]
    while waiting:
        yield (part := waiting.pop())
        if isinstance(part, FunctionType):
            parts = [part.__closure__, part.__defaults__, part.__kwdefaults__]
        else:  # a traceback is not copied
            parts = [part.args, vars(part)] if isinstance(part, BaseException) else gc.get_referents(part)
        waiting += (found := [x for x in parts if id(x) not in seen and not _is_shared(x)])
        seen.update(map(id, found))
