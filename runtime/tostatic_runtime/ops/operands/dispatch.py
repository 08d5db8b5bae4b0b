"""The table of compositions: for each NumPy function, the function that spells it in ops."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import active

Function = Callable[..., Any]
NO_VALUE: Any = np._NoValue


class NotComposed(UnsupportedError):
    """Raised by a composition that leaves these arguments to the generic op. An operator has none to leave them to."""

    def __init__(self, *_: Any) -> None:
        super().__init__("An array of numbers is combined with something else.", "make numbers of it first.")


class Composition:
    """A function written in ops. Its parameters have NumPy's names; it may leave out those that it does not handle."""

    def __init__(self, run: Callable[..., Any]) -> None:
        code = run.__code__
        self.run = run
        self.positional = sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        names = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        self.keywords = None if code.co_flags & inspect.CO_VARKEYWORDS else frozenset(names)

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return len(args) <= self.positional and (self.keywords is None or self.keywords.issuperset(kwargs))


COMPOSITIONS: dict[Any, Composition] = {}
# By dotted name: those of SciPy, which join the others once the user has imported their module.
WAITING: dict[str, Composition] = {}


def composes(*functions: Any) -> Callable[[Function], Function]:
    """Register a composition for these functions. A dotted name stands for one that may be absent."""

    def register(run: Function) -> Function:
        for fn in functions:
            (WAITING if isinstance(fn, str) else COMPOSITIONS)[fn] = Composition(run)
        return run

    return register


def _if_imported(dotted: str) -> Any:
    path, _, name = dotted.rpartition(".")
    if path in sys.modules:
        return vars(sys.modules[path]).get(name)
    return getattr(_if_imported(path), name, None) if path else None


def composition_of(fn: Any) -> Composition | None:
    if not isinstance(fn, Hashable):
        return None
    if fn not in COMPOSITIONS:
        for dotted in list(WAITING):
            if (found := _if_imported(dotted)) and (composition := WAITING.get(dotted)):
                COMPOSITIONS[found] = composition
                WAITING.pop(dotted, None)
    return COMPOSITIONS.get(fn)


def unbound(fn: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """A ufunc, or a bound method of a ufunc or an ndarray, as a method of its class and that one's arguments."""
    if isinstance(fn, np.ufunc):
        return np.ufunc.__call__, (fn, *args)
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, np.ufunc | np.ndarray | np.generic):
        return getattr(np.ufunc if isinstance(owner, np.ufunc) else np.ndarray, fn.__name__, fn), (owner, *args)
    return fn, args


def has_composition(fn: Any) -> bool:
    """Whether `fn` is written in primitive ops."""
    try:
        return composition_of(fn if isinstance(fn, np.ufunc) else unbound(fn, ())[0]) is not None
    except TypeError:  # not hashable
        return False


_compose: Function


def composes_calls(compose: Function) -> Function:
    """Register what `call_numpy` runs. It is written in ops, which are written on operands, which call `call_numpy`."""
    global _compose
    _compose = compose
    return compose


def call_numpy(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `fn(*args, **kwargs)` gives in NumPy, computed by ops."""
    return _compose(fn, args, kwargs) if active.tracer is None else active.tracer.call(_compose, fn, args, kwargs)
