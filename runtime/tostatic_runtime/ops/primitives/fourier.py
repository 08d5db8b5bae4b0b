"""The discrete Fourier transform along one axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import INT, ComplexRule, Descriptor, Op, Schema, array, real_dtype, sizes
from ...ir.axes import Labels, Shapes
from ...ir.schema import AXIS, one_of
from .indexing import positions

INVERSES = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
# For each `norm`, the one that scales the inverse transform as that scales the forward one.
OPPOSITE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _infer(x: Descriptor, n: Descriptor, *, transform: str, axis: int, norm: str) -> Descriptor:
    assert n.known is not None
    dtype = real_dtype(x.dtype) if transform == "irfft" else np.result_type(x.dtype, np.complex64)
    length = sizes.floor_divide(n.known, 2) + 1 if transform == "rfft" else n.known
    return array(dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def _gradient(wanted: Any, g: Any, out: Any, x: Any, n: Any, *, transform: str, axis: int, norm: str) -> list[Any]:
    """The adjoint is the inverse, scaled as this is. In a half spectrum, all but the ends stand for two terms."""

    def adjoint(y: Any) -> Any:
        return fft(y, n, transform=INVERSES[transform], axis=axis, norm=OPPOSITE_NORMS[norm])

    if transform in ("fft", "ifft"):
        return [adjoint(g), None]
    k, real = positions((x if transform == "irfft" else out).shape[axis], axis, x.ndim), real_dtype(x.dtype).type
    weights = np.where((k == 0) | (k + k == n), real(1), real(2 if transform == "irfft" else 0.5))
    return [adjoint(g) * weights if transform == "irfft" else adjoint(g * weights), None]


def _axes(shapes: Shapes, result: Any, *, axis: int, **_: Any) -> list[Labels]:
    labels = [None if k == axis else k for k in range(len(result))]
    return [labels, [], labels]


def _has_its_dtype(x: Descriptor, n: Descriptor, *, transform: str, **_: Any) -> bool:
    return x.dtype.char in ("fd" if transform == "rfft" else "FD")


def _has_its_length(x: Any, n: Any, *, transform: str, axis: int, **_: Any) -> list[Any]:
    return [n >= 1, x.shape[axis] == (n // 2 + 1 if transform == "irfft" else n)]


# The function of `np.fft` that `transform` names, on `n` points. Its caller has cut or padded the operand to fit.
fft: Op = Op(
    "fft",
    lambda x, n, transform, axis, norm: getattr(np.fft, transform)(x, n, axis, norm),
    _infer,
    _gradient,
    operand_dtypes=lambda x, n, **_: [None, INT],
    axes=_axes,
    linear=True,
    on_complex=ComplexRule.ADJOINT,
    named_by="transform",
    schema=Schema(
        "[vm]i",
        {"transform": one_of(*INVERSES), **AXIS, "norm": one_of(*OPPOSITE_NORMS)},
        holds=_has_its_dtype,
        preconditions=_has_its_length,
    ),
)
