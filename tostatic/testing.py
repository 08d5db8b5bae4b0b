"""Holds a converted function against the function as it was written."""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from tostatic_runtime.eager import Tensor, grad, to_tensor
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ops.operands.queries import is_complex

from .capture.state.values import has_own_equality
from .static_function import StaticFunction, to_static

__all__ = ["assert_static_matches_eager"]

_TOLERANCES = {2: 1e-2, 4: 2e-4, 8: 1e-8}  # by the bytes of a float


@dataclass
class _Outcome:
    """All that a caller can see of one call."""

    arguments: Any
    printed: str = ""
    result: Any = None
    error: Exception | None = None


def assert_static_matches_eager(
    fn: Callable[..., Any], /, *args: Any, backend: str = "native", gradients: bool = True
) -> None:
    """Raise AssertionError unless converting `fn` changes nothing that a call on `args` shows.

    That covers results, exception types, printed text, writes to the arguments, and the gradients for every
    argument that holds floats: against eager Tensors, or finite differences where those refuse. `fn` may be
    converted already. Each run gets its own copy of `args`; outer state is the caller's concern.
    """
    static = fn if isinstance(fn, StaticFunction) else to_static(fn, backend=backend)
    expected, found = _observe(static.__wrapped__, args), _observe(static, args)
    if expected.error or found.error:
        if not isinstance(found.error, type(expected.error)) or expected.error is None:
            raise AssertionError(f"eager raised {expected.error!r}, and static {found.error!r}") from found.error
    else:
        _assert_same(found.result, expected.result, "result")
        _assert_same(found.arguments, expected.arguments, "arguments after the call")
    if found.printed != expected.printed:
        raise AssertionError(f"static printed {found.printed!r}, and eager {expected.printed!r}")
    if gradients and not expected.error:
        _assert_same_gradients(static, args)


def _observe(fn: Callable[..., Any], args: Sequence[Any]) -> _Outcome:
    outcome = _Outcome(copy.deepcopy(args))
    with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
        try:
            outcome.result = fn(*outcome.arguments)
        except Exception as error:
            if isinstance(error, ConversionError) and isinstance(fn, StaticFunction):
                raise
            outcome.error = error
    outcome.printed = printed.getvalue()
    return outcome


def _data(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _assert_same(found: Any, expected: Any, where: str) -> None:
    if isinstance(expected, np.ndarray | np.generic | Tensor | int | float | complex):
        _assert_same_numbers(found, expected, where)
        return
    if type(found) is not type(expected):
        raise AssertionError(f"{where}: static gives a {type(found).__name__}, eager a {type(expected).__name__}")
    children, expected_children = _children(found), _children(expected)
    if children is None or expected_children is None:
        if found != expected and has_own_equality(expected):
            raise AssertionError(f"{where}: static gives {found!r}, eager {expected!r}")
    elif list(children) != list(expected_children):
        raise AssertionError(f"{where}: static has the keys {list(children)}, eager {list(expected_children)}")
    else:
        for key, child in children.items():
            _assert_same(child, expected_children[key], f"{where}[{key!r}]")


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None if callable(value) else getattr(value, "__dict__", None)


def _assert_same_numbers(found: Any, expected: Any, where: str) -> None:
    a, b = np.asarray(_data(found)), np.asarray(_data(expected))
    # Python's float or int may be returned as NumPy's float64 or int64.
    is_promoted = (type(expected), type(found)) in ((float, np.float64), (int, np.int64))
    if (
        a.shape != b.shape
        or a.dtype.kind not in "biufc"
        or not (is_promoted or (type(found), a.dtype) == (type(expected), b.dtype))
    ):
        raise AssertionError(
            f"{where}: static gives a {type(found).__name__} of {a.dtype}{list(a.shape)}, "
            f"eager a {type(expected).__name__} of {b.dtype}{list(b.shape)}"
        )
    if a.dtype.kind in "biu":
        np.testing.assert_array_equal(a, b, err_msg=where)
    else:
        tolerance = _TOLERANCES.get(np.finfo(a.dtype).dtype.itemsize, 1e-8)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=where)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Tensor) and value.dtype.kind in "fc"


def _loss(result: Any) -> Any:
    """A fixed weighting of the floats in `result`."""
    floats = [leaf for leaf in optree.tree_leaves(result) if _is_float(leaf) or type(leaf) in (float, complex)]
    parts = [part for leaf in floats for part in ((leaf.real, leaf.imag) if is_complex(leaf) else (leaf,))]
    return sum(
        np.sum(part * np.cos(np.arange(np.size(part)) + k).reshape(np.shape(part))) for k, part in enumerate(parts)
    )


def _assert_same_gradients(static: StaticFunction[..., Any], args: Sequence[Any]) -> None:
    leaves, structure = optree.tree_flatten(tuple(args))  # type: ignore[arg-type,var-annotated]
    chosen = [k for k, leaf in enumerate(leaves) if _is_float(leaf) and not isinstance(leaf, np.generic)]
    points = [np.array(_data(leaves[k])) for k in chosen]

    def loss(fn: Callable[..., Any], values: Sequence[Any]) -> Any:
        replaced, others = dict(zip(chosen, values, strict=True)), copy.deepcopy(leaves)
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            return _loss(fn(*structure.unflatten(replaced.get(k, leaf) for k, leaf in enumerate(others))))

    def backward(fn: Callable[..., Any]) -> list[Any]:
        inputs = [to_tensor(leaves[k], stop_gradient=False, device=_device_for(leaves[k], leaves)) for k in chosen]
        value = loss(fn, [x.copy() for x in inputs])  # not leaves, since they may be written to
        reached = isinstance(value, Tensor) and not value.stop_gradient
        found = grad(value, inputs, allow_unused=True) if reached else [None] * len(inputs)
        return [np.zeros_like(point) if g is None else g.numpy() for g, point in zip(found, points, strict=True)]

    if not chosen:
        return
    found = backward(static)
    try:
        expected = backward(static.__wrapped__)
    except (ConversionError, TypeError, ValueError):
        seen = optree.tree_leaves([_observe(static.__wrapped__, args).result, points])  # type: ignore[arg-type,var-annotated]
        step = 1e-6 if all(leaf.dtype in (np.float64, np.complex128) for leaf in seen if _is_float(leaf)) else 1e-3
        slopes = _differences(lambda values: loss(static.__wrapped__, values), points, step)
        for k, g, (direction, slope) in zip(chosen, found, slopes, strict=True):
            tolerance = 1e-4 if step < 1e-3 else 1e-2
            np.testing.assert_allclose(
                np.vdot(g, direction).real, slope, tolerance, tolerance, err_msg=f"slope of leaf {k}"
            )
    else:
        for k, g, wanted in zip(chosen, found, expected, strict=True):
            _assert_same_numbers(g, wanted, f"gradient of argument leaf {k}")


def _device_for(leaf: Any, leaves: Sequence[Any]) -> Any:
    """A Tensor's own device. An ndarray has none, and takes that of the first Tensor."""
    return next((x.device for x in [leaf, *leaves] if isinstance(x, Tensor)), "cpu")


def _differences(
    loss: Callable[[Sequence[Any]], Any], points: Sequence[Any], step: float
) -> Iterator[tuple[Any, float]]:
    """For each point, a direction and the slope of `loss` along it."""
    rng = np.random.default_rng(0)
    for k, point in enumerate(points):
        direction = rng.normal(size=point.shape)
        direction = direction + 1j * rng.normal(size=point.shape) if is_complex(point) else direction
        ends = [
            loss([np.array(p + offset * direction if j == k else p, p.dtype) for j, p in enumerate(points)])
            for offset in (step, -step)
        ]
        yield direction, float(ends[0] - ends[1]) / (2 * step)
