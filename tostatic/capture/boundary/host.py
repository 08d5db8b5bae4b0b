"""Calls that go back to Python each time that the program reaches them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime.devices import placed
from tostatic_runtime.eager import Tensor, grad_enabled, stop_gradient, wrap
from tostatic_runtime.eager.boxes import Box
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.errors import GradientError, UnsupportedError
from tostatic_runtime.ir import OBJECT, Descriptor, Kind, Tracking, Value, conform
from tostatic_runtime.ops.primitives.conversion import detach, track
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.signature import Tree
from tostatic_runtime.signature.rendering import Renderer

from ...convert import is_converted, original_code
from ..state.arrays import handle
from ..state.text import Deferred, Text
from ..state.trace import current, is_users
from .environment import environment_of
from .results import Describer, numbered

Flatten = Callable[[Any], Sequence[Any]]


def call_on_host(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor] = (),
    flatten: Flatten = lambda result: (),
) -> list[Value]:
    """Stage `flatten(fn(*args, **kwargs))`, which must give one value for each of `returns`."""
    trace, code = current(), Renderer()
    called = Describer(trace, for_host=True).describe((fn, tuple(args), dict(kwargs)))
    environment_of(trace).seen_by_host |= _labels([called], fn)
    (called,), values = numbered([called], environment_of(trace).inputs.opaque)
    build = code.compile([f"o{k}" for k in range(len(values))], code.finish([], called))
    types, name = [value.type for value in values], getattr(fn, "__name__", "host")

    def run(*operands: Any) -> tuple[Any, ...]:
        function, args, kwargs = build(*map(_as_argument, operands, types))
        outer = {id(operand) for operand, type in zip(operands, types, strict=True) if type.kind is Kind.OBJECT}
        before = _contents((args, kwargs), outer)
        result = function(*args, **kwargs)
        if before != _contents((args, kwargs), outer):
            raise UnsupportedError(
                f"`{name}` changed a list or a dict of which it got only a copy.", "return what it makes."
            )
        return checked_results(run, flatten(result), returns)

    run.__name__ = name
    return trace.emit(host, values, {"fn": run, "returns": tuple(returns)})


def call_staged(fn: Any, args: Sequence[Any], returns: Sequence[Descriptor], flatten: Flatten) -> tuple[Any, ...]:
    """`ts.host_call` in a converted function."""
    name, is_recorded = getattr(fn, "__name__", "host"), grad_enabled()

    def without_history(result: Any) -> Sequence[Any]:
        results = flatten(result)
        if is_recorded and any(map(needs_gradient, results)):  # from a Tensor that is no input of the program
            raise GradientError(
                f"`{name}` runs on the host and returns a value that needs a gradient, which would be lost.",
                "call it directly, or apply `ts.stop_gradient` to what it returns.",
            )
        return results

    return staged_results(call_on_host(fn, args, {}, returns, without_history))


def call_eagerly(fn: Any, args: Sequence[Any], returns: Sequence[Descriptor], flatten: Flatten) -> tuple[Any, ...]:
    """`ts.host_call` outside a converted function. The tape gets the same op, for the sake of its refusal."""
    returned = flatten(fn(*map(_without_gradients, args)))
    results = checked_results(fn, returned, returns)
    given: list[Any] = optree.tree_leaves(tuple(args))  # type: ignore[arg-type]
    sources = list(filter(needs_gradient, [*given, *returned]))
    if not sources:
        return results

    def run(*_: Any) -> tuple[Any, ...]:
        return results

    run.__name__ = getattr(fn, "__name__", "host")
    recorded = host(*(source.to("cpu") for source in sources), fn=run, returns=tuple(returns))
    pairs = zip(recorded, results, strict=True)
    return tuple(x._on(sources[0]._device) if x.dtype.kind in "fc" else plain for x, plain in pairs)


def _without_gradients(arg: Any) -> Any:
    """An argument as a program would hand it to the host. A container is rebuilt only if it has to be."""

    def is_tracked(x: Any) -> bool:
        return isinstance(x, Box) or needs_gradient(x)

    if not any(map(is_tracked, optree.tree_leaves(arg))):
        return read_only(arg)
    return optree.tree_map(lambda x: read_only(stop_gradient(x) if is_tracked(x) else x), arg)


def _labels(trees: Sequence[Tree], fn: Any) -> set[str]:
    """The outer objects that a host call is handed, and the globals and free variables that its code names."""
    code = getattr(fn, "__code__", None)
    found = {*code.co_names, *code.co_freevars} if code and is_users(code) else set()
    if code and is_converted(code) and (original := original_code(code)):
        found = {*original.co_names, *original.co_freevars}
    return found | {part.detail.label for tree in trees for part in tree.walk() if part.sort == "outer"}


def text_operands(text: str | Text | None) -> list[Value]:
    """The values that an op needs in order to render it."""
    return [
        call_on_host(x.make, x.args, {}, [OBJECT], lambda made: [made])[0] if isinstance(x, Deferred) else x.value
        for x in getattr(text, "operands", ())
    ]


def staged_results(values: Sequence[Value]) -> tuple[Any, ...]:
    """Handles on the results of a user's host call. It may raise anything, so a handler of Python's own is refused."""
    trace = current()
    trace.refuse_if_caught((Exception,))
    return tuple(map(as_numpy, values))


def as_numpy(value: Value) -> Any:
    """The result of a host call or a draw. It is a Tensor only so that a gradient can reach it, and be refused."""
    if not grad_enabled():
        return detach(value, tracking=Tracking.PLAIN)
    return track(value, tracking=Tracking.PLAIN) if value.type.tracking is Tracking.TENSOR else handle(value)


def checked_results(fn: Any, results: Sequence[Any], returns: Sequence[Descriptor]) -> tuple[Any, ...]:
    name = getattr(fn, "__name__", "the function")
    if len(results) != len(returns):
        raise TypeError(f"`{name}` returned {len(results)} results, but {len(returns)} were declared")
    return tuple(_checked(name, result, type) for result, type in zip(results, returns, strict=True))


def _contents(tree: Any, outer: set[int]) -> Any:
    leaves, structure = optree.tree_flatten(tree, is_leaf=lambda node: id(node) in outer, none_is_leaf=True)
    return list(map(id, leaves)), structure


def read_only(value: Any) -> Any:
    """A read-only copy of an array for a host call, since the program would not see a write to it."""
    if not isinstance(value, np.ndarray):
        return value
    value = value.copy()
    value.flags.writeable = False
    return value


def _as_argument(data: Any, type: Descriptor) -> Any:
    data = read_only(data) if type.kind is Kind.ARRAY else data
    is_tensor = type.tracking > Tracking.PLAIN and type.kind in (Kind.ARRAY, Kind.SCALAR)
    return wrap(placed(data, type.device)) if is_tensor else data


def _checked(name: str, result: Any, type: Descriptor) -> Any:
    if type.kind is Kind.OBJECT:
        return result
    data = np.array(result.numpy() if isinstance(result, Tensor) else result)
    fits = data.ndim == type.ndim and all(
        n == m for n, m in zip(data.shape, type.shape, strict=True) if isinstance(m, int)
    )
    if not fits or not (
        data.dtype == type.dtype or (not hasattr(result, "dtype") and np.can_cast(data.dtype, type.dtype, "same_kind"))
    ):
        raise TypeError(
            f"`{name}` returned {data.dtype}{list(data.shape)}, but {str(type).replace('ragged', '?')} was declared"
        )
    return conform(data.astype(type.dtype, copy=False), type.kind)
