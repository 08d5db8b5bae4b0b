"""What lowering asks of the machine that will run the loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ...ir import DType


class Machine(Protocol):
    def cost(self, instruction: str, dtypes: Sequence[DType]) -> int | None:
        """The simple instructions that it takes on operands of these dtypes, or None if the machine lacks it."""

    def has_routine(self, name: str, dtype: DType) -> bool:
        """Whether an intrinsic can call this routine of a library, such as a sort or a sampler."""

    def packed_size(self, dtype: DType, m: int, n: int, k: int) -> int:
        """The elements of a `k` by `n` matrix that is packed for products with `m` rows; 0 if that would not pay."""
