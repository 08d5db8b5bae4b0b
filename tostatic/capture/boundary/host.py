"""Calls that go back to Python each time that the program reaches them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import numpy as np
import optree

from tostatic_runtime.devices import placed
from tostatic_runtime.eager import Tensor, grad_enabled, stop_gradient, wrap
from tostatic_runtime.eager.boxes import Box
from tostatic_runtime.eager.tape import needs_gradient
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import BOOL, OBJECT, Descriptor, Kind, Tracking, Value, conform, weak
from tostatic_runtime.ops.primitives.conversion import detach, track
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.signature import Tree
from tostatic_runtime.signature.rendering import Renderer

from ..state.arrays import Traced, handle
from ..state.forms import PLAIN_CONTAINERS
from ..state.text import Deferred, Text
from ..state.trace import current
from .environment import environment_of
from .float_errors import in_float_modes
from .lending import Loan
from .results import Describer, numbered
from .tracer import covering_of
from .watches import CallSite, fingerprint, reference_counts

Flatten = Callable[[Any], Sequence[Any]]


@dataclass(frozen=True)
class HostFunction:
    """What a host node runs on its `operands`."""

    run: Callable[..., tuple[Any, ...]]
    operands: Sequence[Value]
    returns: tuple[Descriptor, ...]
    meets_objects: bool = True  # whether it is given an outer object, or one that has the user's code
    loan: Loan | None = None

    @property
    def name(self) -> str:
        return self.run.__name__

    def emit(self) -> list[Value]:
        return current().emit(host, self.operands, {"fn": self.run, "returns": self.returns})


def call_on_host(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor] = (),
    flatten: Flatten = lambda result: (),
) -> list[Value]:
    """Stage `flatten(fn(*args, **kwargs))`, which must give one value for each of `returns`. It is no barrier."""
    return host_function(fn, args, kwargs, returns, flatten).emit()


def tested_on_host(test: Callable[..., bool], *args: Any) -> Traced:
    with covering_of(current()).raising(()):
        return handle(call_on_host(test, args, {}, [weak(BOOL)], lambda result: [result])[0])


def host_function(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Descriptor],
    flatten: Flatten,
    *,
    is_barrier: bool = False,
    loan: Loan | None = None,
) -> HostFunction:
    trace, code, name = current(), Renderer(), getattr(fn, "__name__", "host")
    call = fn, tuple(args), dict(kwargs), loan.parts if loan else ()
    described = Describer(trace, for_host=True, is_barrier=is_barrier).describe(call)
    (called,), values = numbered([described], environment_of(trace).inputs.opaque)
    convert_operands(code, values, read_only)
    build = code.compile([f"o{k}" for k in range(len(values))], code.finish([], called))
    copied = _copied_classes([described.parts[0], described.parts[1], *described.parts[2].parts])
    objects = [k for k, value in enumerate(values) if value.type.kind is Kind.OBJECT]

    def run(*operands: Any) -> tuple[Any, ...]:
        function, args, kwargs, lent = given = build(*operands)
        if loan and loan.watched:
            counts = reference_counts(watched := [lent[k] for k in loan.watched])
        if copied:
            before = fingerprint(given, copied, outer := [id(operands[k]) for k in objects], reads_arrays=False)
        result = flatten(function(*args, **kwargs))
        if copied and before != fingerprint(given, copied, outer, reads_arrays=False):
            cause = f"`{name}` changed a list, a dict, an object or a variable of which it got only a copy."
            raise UnsupportedError(cause, "return what it makes, or keep that outside the converted function.")
        result = checked_results(run, result, returns) if returns or result else ()
        if loan and loan.watched:
            site.refuse_if_kept("what it is given", watched, counts)
        return result

    run.__name__, site = name, CallSite(name, trace.where())
    meets_objects = not copied.issubset(PLAIN_CONTAINERS) or any(x.sort == "outer" for x in described.walk())
    return HostFunction(in_float_modes(run), values, tuple(returns), meets_objects, loan)


def _copied_classes(trees: Sequence[Tree]) -> set[type]:
    """The mutable classes of which these trees build objects. A closure is mutable through its cells."""
    parts = [part for tree in trees for part in tree.walk()]
    found = {part.detail.cls for part in parts if part.sort == "container" and part.detail.is_mutable}
    return found | ({CellType, FunctionType} if any(part.detail is CellType for part in parts) else set())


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


def text_operands(text: str | Text | None) -> list[Value]:
    """The values that an op needs in order to render it."""
    return [
        call_on_host(x.make, x.args, {}, [OBJECT], lambda made: [made])[0] if isinstance(x, Deferred) else x.value
        for x in getattr(text, "operands", ())
    ]


def staged_results(values: Sequence[Value]) -> tuple[Any, ...]:
    """Handles on the results of a user's host call. It may raise anything, so a handler of Python's own is refused."""
    trace = current()
    blamed = trace.block.nodes[-1].inputs if trace.block.nodes else ()
    for catcher in trace.catchers:
        if catcher.transaction is None:
            catcher.refuse_any((Exception, BaseException), blamed)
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


def read_only(value: Any) -> Any:
    """A read-only copy of an array for a host call, since the program would not see a write to it."""
    if not isinstance(value, np.ndarray):
        return value
    value = value.copy()
    value.flags.writeable = False
    return value


def convert_operands(code: Renderer, values: Sequence[Value], copy: Callable[[Any], Any]) -> None:
    """Add the lines that turn a host node's operands `o0`, `o1`, ... into the objects that eager code holds."""
    for k, value in enumerate(values):
        if convert := _converter(value.type, copy):
            code.lines.append(f"o{k} = {code.call(convert, f'o{k}')}")


def _converter(type: Descriptor, copy: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """None if the data needs no conversion. An array is copied, since its memory is the program's."""
    if type.kind is Kind.LIST:
        convert = _converter(type.item(), copy)
        return convert and (lambda items: [item if item is None else convert(item) for item in items])
    if type.is_tensor and type.kind is not Kind.OBJECT:
        return lambda data: wrap(placed(copy(data) if type.kind is Kind.ARRAY else data, type.device))
    return copy if type.kind is Kind.ARRAY else None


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
