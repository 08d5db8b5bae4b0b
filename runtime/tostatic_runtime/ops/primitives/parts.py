"""Ops between complex numbers and their real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import ComplexRule, Cost, Descriptor, DType, Kind, Op, Schema, computed, promoted, real_dtype
from ...ir.axes import broadcasting
from ...ir.schema import is_flag, same_shapes
from ..operands.queries import is_complex
from .conversion import cast
from .shapes import broadcast_errors, broadcast_shapes


def conjugated(x: Any) -> Any:
    """Its conjugate if it is complex, else itself. None stays None."""
    return np.conjugate(x) if x is not None and is_complex(x) else x


def adjoint(x: Any) -> Any:
    """The conjugate transpose of each matrix."""
    return conjugated(x).mT


def squared_magnitude(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if is_complex(x) else np.square(x)


def partwise(function: Callable[[Any], Any], x: Any) -> Any:
    """A function of real numbers on `x`, or on each of its parts if it is complex."""
    return from_parts(function(x.real), function(x.imag)) if is_complex(x) else function(x)


def _from_parts(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(np.result_type(real, imag), np.complex64))
    result.real, result.imag = real, imag
    return result[()]


def _complex_dtype(real: Descriptor, imag: Descriptor) -> DType:
    return np.result_type(promoted(real, imag), np.complex64)


# `real + 1j * imag`, except that an infinite part does not spoil the other.
from_parts: Op = Op(
    "from_parts",
    _from_parts,
    lambda real, imag: computed(_complex_dtype(real, imag), broadcast_shapes(real.shape, imag.shape)),
    lambda wanted, g, *_: [g.real, g.imag],
    raises=broadcast_errors,
    operand_dtypes=lambda real, imag: [real_dtype(_complex_dtype(real, imag))] * 2,
    cost=Cost.CHEAP,
    elementwise=True,
    linear=True,
    on_complex=ComplexRule.ADJOINT,
    schema=Schema("NN", holds=lambda real, imag: real.dtype.kind == "f" and real.dtype == imag.dtype),
)


def _takes_complex(x: Descriptor, *_: Any, **__: Any) -> bool:
    return x.dtype.kind == "c"


def _with_part(x: Any, part: Any, *, imaginary: bool) -> Any:
    result = np.array(x)
    (result.imag if imaginary else result.real)[...] = part
    return result


def _joined(x: Any, part: Any, *, imaginary: bool) -> Any:
    return from_parts(x.real, part) if imaginary else from_parts(part, x.imag)


def _with_part_gradient(wanted: Sequence[bool], g: Any, *_: Any, imaginary: bool) -> list[Any]:
    return [_joined(g, 0, imaginary=imaginary) if wanted[0] else None, part_of(g, imaginary=imaginary)]


with_part = Op(
    "with_part",
    _with_part,
    lambda x, part, imaginary: x.but(kind=Kind.ARRAY),
    _with_part_gradient,
    decomposition=lambda x, part, imaginary: cast(
        _joined(x, part, imaginary=imaginary), dtype=x.dtype, kind=Kind.ARRAY
    ),
    axes=broadcasting,
    linear=True,
    on_complex=ComplexRule.ADJOINT,
    updates=True,
    schema=Schema("NN", {"imaginary": is_flag}, holds=_takes_complex, preconditions=same_shapes),
)

# The real or the imaginary part of complex numbers.
part_of: Op = Op(
    "part_of",
    lambda x, imaginary: x.imag if imaginary else x.real,
    lambda x, imaginary: x.but(dtype=real_dtype(x.dtype)),
    lambda wanted, g, out, x, imaginary: [from_parts(0, g) if imaginary else from_parts(g, 0)],
    write_back=with_part,
    axes=broadcasting,
    cost=Cost.FREE,
    linear=True,
    on_complex=ComplexRule.ADJOINT,
    schema=Schema("N", {"imaginary": is_flag}, holds=_takes_complex),
)
