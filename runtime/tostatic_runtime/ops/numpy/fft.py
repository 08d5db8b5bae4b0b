"""`numpy.fft`. As in NumPy, a transform over many axes is one along each in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...ir import sizes
from ..operands.dispatch import NotComposed, composes
from ..operands.queries import dims_of, dtype_of, known_of
from ..primitives.fourier import OPPOSITE_NORMS, fft
from ..primitives.indexing import ALL, SLOT, index, update
from ..primitives.parts import conjugated
from ..primitives.shapes import filled, iota
from ..primitives.warning import warn_once_as
from .basics import as_size, asarray, astype, operand, require, store
from .selecting import roll

Length = tuple[Any, int]  # a number of points, or None for the default, and the axis that has it
FROM_HALF = ("irfft", "hfft")  # the transforms that take half a spectrum
_NO_AXES = DeprecationWarning("`axes` should not be `None` if `s` is not `None`")


def _resized(x: Any, n: Any, axis: int) -> Any:
    """`x` cut, or padded with zeros, to `n` elements along an axis."""

    def up_to(stop: Any) -> tuple[Any, ...]:
        return tuple((None, stop, None) if k == axis else ALL for k in range(x.ndim))

    def head(of: Any) -> Any:
        return index(of, key=up_to(n)) if isinstance(n, int) else index(of, n, key=up_to(SLOT))

    m = x.shape[axis]
    if dims_of(x)[axis] == known_of(n):
        return x
    if isinstance(m, int) and isinstance(n, int) and n < m:
        return head(x)
    zeros = filled(0, x.dtype, (*x.shape[:axis], n, *x.shape[axis + 1 :]))
    return update(zeros, head(x), key=up_to(m)) if isinstance(m, int) else update(zeros, head(x), m, key=up_to(SLOT))


def _along(name: str, x: Any, n: Any, axis: int, norm: Any) -> Any:
    """`np.fft.<name>(x, n, axis, norm)` of an array, for a given `n`."""
    norm, axis = "backward" if norm is None else norm, normalize_axis_index(axis, x.ndim)
    require(
        norm in OPPOSITE_NORMS, ValueError, f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".'
    )
    if name == "hfft":
        return _along("irfft", conjugated(x), n, axis, OPPOSITE_NORMS[norm])
    if name == "ihfft":
        return conjugated(_along("rfft", x, n, axis, OPPOSITE_NORMS[norm]))
    if x.dtype.char in "gG":
        raise NotComposed
    require(name != "rfft" or x.dtype.kind != "c", TypeError, "rfft takes only real numbers")
    n = as_size(n)
    require(n >= 1, ValueError, "Invalid number of FFT data points (", n, ") specified.")
    dtype = np.result_type(np.result_type(x.dtype, 1.0), np.float32 if name == "rfft" else np.complex64)
    fitted = _resized(astype(x, dtype), as_size(n // 2 + 1) if name == "irfft" else n, axis)
    result = fft(fitted, n, transform=name, axis=axis, norm=norm)
    return astype(result, x.dtype) if name == "irfft" and x.dtype == np.float16 else result


def over(name: str, x: Any, lengths: Sequence[Length], norm: Any) -> Any:
    """The transform `name` along the last of the axes, and the complex one in its direction along the others."""
    if not lengths:
        raise NotComposed
    other = "ifft" if name.startswith("i") else "fft"
    steps = [(name, lengths[-1]), *((other, length) for length in lengths[-2::-1])]
    shape = x.shape
    for each, (n, axis) in reversed(steps) if name in FROM_HALF else steps:
        if n is None:
            n = shape[axis] * 2 - 2 if each in FROM_HALF else shape[axis]
        x = _along(each, x, n, axis, norm)
    return x


def lengths_from(x: Any, s: Sequence[Any], axes: Sequence[int]) -> list[Length]:
    """Pairs each size with its axis. A size of -1 is the axis's own."""
    require(len(s) == len(axes), ValueError, "Shape and axes have different lengths.")

    def length(n: Any, whole: Any) -> Any:
        return n if sizes.is_nonnegative(known_of(n)) else n + (n == -1) * (whole + 1)  # type: ignore[arg-type]

    return [(length(as_size(n), x.shape[axis]), axis) for n, axis in zip(s, axes, strict=True)]


def _on_one_axis(name: str) -> Callable[..., Any]:
    def transform(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        if out is not None and name == "hfft":  # which ignores it in some releases
            raise NotComposed
        return _into(out, over(name, asarray(a), [(n, axis)], norm), [axis])

    return transform


def _on_many_axes(name: str, suffix: str) -> Callable[..., Any]:
    default_axes = (-2, -1) if suffix == "2" else None

    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Any = None) -> Any:
        x = asarray(a)
        if out is not None and (s is not None or name + suffix not in ("fft2", "fftn", "ifftn")):
            raise NotComposed  # NumPy ignores it, or puts a step of another shape there
        if s is None:
            axes = range(x.ndim) if axes is None else axes
            return _into(out, over(name, x, [(None, axis) for axis in axes], norm), axes)
        if any(n is None for n in s):
            raise NotComposed
        if axes is None:
            warn_once_as(np.fft.fftn, ([0.0], (1,)), like=_NO_AXES)
        return over(name, x, lengths_from(x, list(s), range(-len(s), 0) if axes is None else axes), norm)

    return transform


def _into(out: Any, result: Any, axes: Sequence[int]) -> Any:
    """The other axes broadcast."""
    if out is None:
        return result
    require(np.can_cast(result.dtype, dtype_of(out), "same_kind"), TypeError, "`out` cannot hold the transform")
    for axis in axes:
        fits = out.ndim == result.ndim and out.shape[axis] == result.shape[axis]
        require(fits, ValueError, "output array has wrong shape.")
    return store(out, result)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    composes(f"numpy.fft.{_name}")(_on_one_axis(_name))
    for _suffix in () if "h" in _name else "2n":
        composes(f"numpy.fft.{_name}{_suffix}")(_on_many_axes(_name, _suffix))


def _centring(sign: int) -> Callable[..., Any]:
    def shift(x: Any, axes: Any = None) -> Any:
        x = asarray(x)
        axes = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
        return roll(x, [sign * (x.shape[k] // 2) for k in axes], axes)

    return shift


composes("numpy.fft.fftshift", "scipy.fft.fftshift")(_centring(1))
composes("numpy.fft.ifftshift", "scipy.fft.ifftshift")(_centring(-1))


def _spacing(n: Any, d: Any) -> Any:
    require(dtype_of(operand(n)).kind in "biu", ValueError, "n should be an integer")
    return 1.0 / (n * operand(d))


@composes("numpy.fft.fftfreq", "scipy.fft.fftfreq")
def _fftfreq(n: Any, d: Any = 1.0) -> Any:
    spacing, count = _spacing(n, d), as_size(n)
    require(count >= 0, ValueError, "negative dimensions are not allowed")
    k = iota(count)
    return np.where(k + k < count, k, k - count) * spacing


composes("numpy.fft.rfftfreq", "scipy.fft.rfftfreq")(lambda n, d=1.0: _spacing(n, d) * iota(as_size(n) // 2 + 1))
