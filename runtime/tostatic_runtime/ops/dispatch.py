"""Finds what stands for a NumPy function: its composition from primitive ops, or else the generic op."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..ir import active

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


def _unbound(fn: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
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
        return composition_of(fn if isinstance(fn, np.ufunc) else _unbound(fn, ())[0]) is not None
    except TypeError:  # not hashable
        return False


def call_numpy(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `fn(*args, **kwargs)` gives in NumPy, computed by ops."""
    return _compose(fn, args, kwargs) if active.tracer is None else active.tracer.call(_compose, fn, args, kwargs)


def _compose(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function, operands = _unbound(fn, args)
    composition = composition_of(function)
    if composition is not None:
        try:
            if composition.takes(operands, kwargs):
                return composition.run(*operands, **kwargs)
            return _call_respelled(composition, function, operands, kwargs)
        except NotComposed:
            pass
    from .generic import call_generic

    return call_generic(fn, args, kwargs)


def _call_respelled(composition: Composition, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call with the extra arguments by name, less those that only repeat a default, and see to `out`."""
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:
        parameters = inspect.Signature().parameters
    extra = args[composition.positional :]
    names = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL][composition.positional :]
    named = dict(zip(names, extra, strict=False))
    if len(named) < len(extra) or named.keys() & kwargs.keys():
        raise NotComposed
    named.update(kwargs)
    out = named.pop("out", None)
    given = {
        name: value
        for name, value in named.items()
        if composition.takes((), {name: value}) or not _is_default(value, parameters.get(name))
    }
    if not composition.takes((), given):
        raise NotComposed
    if out is None:
        return composition.run(*args[: composition.positional], **given)
    return _run_into(out, composition, args[: composition.positional], given)


def _run_into(out: Any, composition: Composition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from .compositions.basics import accumulate_into, store

    if "dtype" not in (composition.keywords or ()):
        return store(out, composition.run(*args, **kwargs), exact_shape=True)
    bound = inspect.signature(composition.run).bind(*args, **kwargs)

    def run(dtype: Any) -> Any:
        bound.arguments["dtype"] = dtype
        return composition.run(*bound.args, **bound.kwargs)

    return accumulate_into(out, run, bound.arguments.get("dtype"))


def _is_default(value: Any, parameter: inspect.Parameter | None) -> bool:
    default = None if parameter is None else parameter.default
    return value is NO_VALUE or value is default or (isinstance(value, str | int | float) and value == default)
