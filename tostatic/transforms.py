"""The function transforms that capture carries out. Called outside converted code, each converts its function."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import optree

from tostatic_runtime.eager import FunctionTransform, grad_enabled, stop_gradient
from tostatic_runtime.eager.functional import as_argnums
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.errors import without_library_frames
from tostatic_runtime.ir import active

from .capture.semantics.replacements import replaces
from .capture.static_callable import StagedTransform, StaticCallable, Transform
from .static_function import StaticFunction, argument_labels, own_name

Maker = TypeVar("Maker", bound=Callable[..., Any])

_MOST_FUNCTIONS = 256  # whose programs are kept; the one that was used longest ago goes first
_DEEPEST_KEY = 8


def _runs_as_it_is(maker: Maker) -> Maker:
    """Converted code calls it unconverted, since it only wraps its arguments."""
    replaces(maker)(maker)
    return maker


class Transformed(StagedTransform):
    """A function under a transform that has no eager twin."""

    @without_library_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _caller_for(_code_of(self, _DEEPEST_KEY))(self, *args, **kwargs)


@_runs_as_it_is
def _call(transformed: Transformed, /, *args: Any, **kwargs: Any) -> Any:
    from .capture.operators import call

    return call(transformed)(*args, **kwargs)


@_runs_as_it_is
def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """Forward mode: `(value, tangent)`, or with `has_aux` `(value, tangent, aux)`.

    The tangent is the derivative of `fn(*primals)` in the direction of `tangents`, which are nested and shaped like the
    primals. No intermediate value is kept.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes a tuple of primals and a tuple of tangents, as in jvp(fn, (x,), (v,))")
    return Transformed(fn, Transform.JVP, (has_aux, len(primals)))(*primals, *tangents)


@_runs_as_it_is
def jacobian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, mode: str = "auto"
) -> Callable[..., Any]:
    """A function that returns the Jacobian of `fn`, or with `has_aux` `(jacobian, aux)`.

    For each array of the value it holds an array for each array of the arguments at `argnums`, whose shape is that of
    the one and then that of the other. `mode="forward"` costs a pass for each element of the arguments, and
    `"reverse"` one for each element of the value; `"auto"` takes the fewer. `fn` itself runs once.
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f"mode is 'auto', 'forward' or 'reverse', not {mode!r}")
    return Transformed(fn, Transform.JACOBIAN, (as_argnums(argnums), has_aux, mode))


@_runs_as_it_is
def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian of the Jacobian of `fn`."""
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux)


@_runs_as_it_is
@without_library_frames
def implicit(residual: Callable[[Any], Any], solution: Any, solve: Callable[..., Any] | None = None) -> Any:
    """A copy of `solution`, with the derivative that keeps `residual(solution) == 0`, however it was found.

    Gradients go to the values that `residual` reads besides its argument. It must have no effect, and give as many
    numbers as `solution` has. `solve(matvec, b)` gives the `x` with `matvec(x) == b`, where `matvec` multiplies by the
    residual's Jacobian or by its transpose, and `b` is like the solution. By default that matrix is built and factored.
    """
    transformed = Transformed(residual, Transform.IMPLICIT, (solve,))
    if not (solve is None or callable(solve)):
        raise TypeError(f"the solve of ts.implicit is a function `solve(matvec, b)`, not {type(solve).__name__}")
    if active.tracer is None:
        solution = stop_gradient(solution)
        if not (grad_enabled() and _may_need_gradient(residual, stop_gradient(solution))):
            return solution
    return transformed(solution)


def _may_need_gradient(fn: Callable[[Any], Any], x: Any) -> bool:
    try:
        return any(map(needs_gradient, optree.tree_leaves(fn(x))))
    except Exception:  # as when it does with a gradient what only converted code can
        return True


@_runs_as_it_is
def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` on each row of its arguments, with the results stacked. It means the Python loop and `np.stack`.

    `in_axes` gives the axis that holds the rows, or None for an argument that every row gets whole. It is one for all
    the positional arguments, or a tuple with one for each, or for each part of a nested one. Keyword arguments are
    mapped on axis 0. `out_axes` says likewise where the rows go in the results.
    """
    return Transformed(fn, Transform.VMAP, (in_axes, out_axes))


class _Checkpointed(StagedTransform):
    """On the tape it is the function itself."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return own_name(self) or (checkpoint, (self.fn,))


@_runs_as_it_is
def checkpoint(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, marked so that a converted gradient keeps its arguments, and recomputes the rest in the backward pass."""
    if not callable(fn):
        raise TypeError(f"checkpoint needs a function, not {type(fn).__name__}")
    return _Checkpointed(fn, Transform.CHECKPOINT, ())


class _Caller(StaticFunction[..., Any]):
    """Takes the transformed function as its first argument, so a new wrapper or closure finds the old programs."""

    _switch = types.SimpleNamespace(on=True)

    def _labels(self, args: tuple[Any, ...]) -> list[str]:
        return [args[0].name, *argument_labels(args[0], len(args) - 1)]


@functools.lru_cache(_MOST_FUNCTIONS)
def _caller_for(code: Hashable) -> _Caller:
    return _Caller(_call, None, "native", "error", None)


def _code_of(fn: Any, depth: int) -> Any:
    """A key under which callables share programs. Guards tell them apart, so it only has to keep each list short."""
    if isinstance(fn, FunctionTransform):
        parts = [fn.name, fn.fn]
    elif isinstance(fn, types.FunctionType):
        parts = [fn.__code__, *filter(callable, map(_contents, fn.__closure__ or ()))]
    elif isinstance(fn, StaticCallable | types.MethodType | functools.partial):
        parts = [next(getattr(fn, name) for name in ("func", "__func__", "__wrapped__") if hasattr(fn, name))]
    else:
        return fn if isinstance(fn, types.CodeType | str) else (type(fn), str(getattr(fn, "__name__", "")))
    return tuple(_code_of(part, depth - 1) for part in parts) if depth else None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return None
