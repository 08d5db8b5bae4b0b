"""Ops that slide one array along another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import ComplexRule, Descriptor, Errors, Node, Op, Schema, array, sizes
from ...ir.schema import AXIS, are_alike, integers_after, one_of
from .indexing import gather, keep_axes, scatter
from .shapes import filled, iota, refuse_write, value_error_unless


def _infer_convolve(a: Descriptor, v: Descriptor, *, mode: str) -> Descriptor:
    (m,), (n,) = a.shape, v.shape
    if 0 in (m, n):
        raise ValueError("an array to convolve cannot be empty")
    overhang = abs(m - n) if isinstance(m - n, int) else sizes.function_of("abs", m - n)  # type: ignore[arg-type]
    return array(a.dtype, (m + n - 1 if mode == "full" else overhang + 1,))


def _convolve_gradient(wanted: Sequence[bool], g: Any, out: Any, a: Any, v: Any, *, mode: str) -> list[Any]:
    if mode == "valid":
        ends = filled(0, g.dtype, ((a.shape[0] + v.shape[0] - 1 - out.shape[0]) // 2,))
        g = np.concatenate([ends, g, ends])
    return [convolve(g, other[::-1], mode="valid") if on else None for on, other in zip(wanted, (v, a), strict=True)]


def _errors_unless_static(node: Node) -> Errors:
    return value_error_unless(all(sizes.is_static(x.type.shape) for x in node.inputs))


# Two vectors of one dtype; `mode` is "full" or "valid".
convolve = Op(
    "convolve",
    np.convolve,
    _infer_convolve,
    _convolve_gradient,
    raises=_errors_unless_static,
    on_complex=ComplexRule.HOLOMORPHIC,
    schema=Schema("vv", {"mode": one_of("full", "valid")}, holds=are_alike),
)


def _infer_windows(x: Descriptor, width: Any, *, axis: int) -> Descriptor:
    count = x.shape[axis] - width.known + 1
    if isinstance(count, int) and (count < 1 or isinstance(width.known, int) and width.known < 0):
        raise ValueError("window shape cannot be negative, or larger than input array shape")
    return array(x.dtype, (*x.shape[:axis], count, *x.shape[axis + 1 :], width.known))


def _window_places(x: Any, width: Any, axis: int) -> Any:
    return keep_axes(iota(x.shape[axis] - width + 1), (1,)) + iota(width)


def _gathered_windows(x: Any, width: Any, *, axis: int) -> Any:
    return np.moveaxis(gather(np.moveaxis(x, axis, 0), _window_places(x, width, axis)), (0, 1), (axis, -1))


def _windows_gradient(wanted: Any, g: Any, out: Any, x: Any, width: Any, *, axis: int) -> list[Any]:
    zeros = filled(0, g.dtype, (x.shape[axis], *x.shape[:axis], *x.shape[axis + 1 :]))
    total = scatter(zeros, np.moveaxis(g, (axis, -1), (0, 1)), _window_places(x, width, axis), add=True)
    return [np.moveaxis(total, 0, axis), None]


def _width_fits(x: Any, width: Any, *, axis: int) -> list[Any]:
    return [width >= 0, width <= x.shape[axis]]


# `sliding_window_view` on one axis. Its caller checks a width that is known only at run time.
windows = Op(
    "windows",
    np.lib.stride_tricks.sliding_window_view,
    _infer_windows,
    _windows_gradient,
    decomposition=_gathered_windows,
    write_back=refuse_write,
    linear=True,
    on_complex=ComplexRule.REAL_SLOPES,
    schema=Schema("N[is]", AXIS, holds=integers_after(1), preconditions=_width_fits),
)
