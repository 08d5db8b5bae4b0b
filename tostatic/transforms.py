"""The function transforms that capture carries out. Called outside converted code, each converts its function."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tostatic_runtime.eager import FunctionTransform
from tostatic_runtime.errors import without_library_frames

from .capture.semantics.replacements import replaces
from .capture.static_callable import StagedTransform, StaticCallable, Transform
from .static_function import StaticFunction, argument_labels

Maker = TypeVar("Maker", bound=Callable[..., Any])

_MOST_FUNCTIONS = 256  # whose programs are kept; the one that was used longest ago goes first
_DEEPEST_KEY = 8


def _runs_as_it_is(maker: Maker) -> Maker:
    """Converted code calls it unconverted, since it only wraps its arguments."""
    replaces(maker)(maker)
    return maker


class Transformed(StagedTransform):
    """A function under a transform that has no eager twin."""

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"{self.transform.value} needs a function, not {type(self.fn).__name__}")
        super().__post_init__()

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _caller_for(_code_of(self, _DEEPEST_KEY))(self, *args, **kwargs)


@_runs_as_it_is
def _call(transformed: Transformed, /, *args: Any, **kwargs: Any) -> Any:
    from .capture.operators import call

    return call(transformed)(*args, **kwargs)


@_runs_as_it_is
def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` on each row of its arguments, with the results stacked. It means the Python loop and `np.stack`.

    `in_axes` gives the axis that holds the rows, or None for an argument that every row gets whole. It is one for all
    the positional arguments, or a tuple with one for each, or for each part of a nested one. Keyword arguments are
    mapped on axis 0. `out_axes` says likewise where the rows go in the results.
    """
    return Transformed(fn, Transform.VMAP, (in_axes, out_axes))


class _Caller(StaticFunction[..., Any]):
    """Takes the transformed function as its first argument, so a new wrapper or closure finds the old programs."""

    _switch = types.SimpleNamespace(on=True)

    def _labels(self, args: tuple[Any, ...]) -> list[str]:
        return [args[0].transform.value, *argument_labels(args[0], len(args) - 1)]


@functools.lru_cache(_MOST_FUNCTIONS)
def _caller_for(code: Hashable) -> _Caller:
    return _Caller(_call, None, "native", "error")


def _code_of(fn: Any, depth: int) -> Hashable:
    """A key under which callables share programs. Guards tell them apart, so it only has to keep each list short."""
    if isinstance(fn, FunctionTransform):
        parts = [getattr(fn, "transform", None), fn.fn]
    elif isinstance(fn, types.FunctionType):
        parts = [fn.__code__, *filter(callable, map(_contents, fn.__closure__ or ()))]
    elif isinstance(fn, StaticCallable | types.MethodType | functools.partial):
        parts = [next(getattr(fn, name) for name in ("func", "__func__", "__wrapped__") if hasattr(fn, name))]
    else:
        return fn if isinstance(fn, types.CodeType | Transform) else (type(fn), str(getattr(fn, "__name__", "")))
    return tuple(_code_of(part, depth - 1) for part in parts) if depth else None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return None
