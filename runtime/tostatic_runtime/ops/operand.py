"""The base of everything that stands in for an ndarray: eager Tensors, and values being traced."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ir import DType, Kind
from ..ir.descriptor import WEAK_DTYPES


class Operand:
    """Turns ndarray's operators and methods, and NumPy's protocols, into calls of ops.

    A subclass gives `shape`, `dtype`, `kind` and, if it can be written to, `_assign`.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, or weak integer operands for sizes known only at run time."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _assign(self, new: Any) -> None:
        """Overwrite this array, and what it is a view of, with `new`, which has its dtype and shape."""
        raise TypeError(f"a {type(self).__name__} cannot be written to")


def kind_of(x: Any) -> Kind:
    if isinstance(x, Operand):
        return x.kind
    return Kind.WEAK if type(x) in WEAK_DTYPES else Kind.SCALAR if isinstance(x, np.generic) else Kind.ARRAY
