"""Functions such as `np.linalg.eigvals`, whose result is real or complex as the data has it. It is traced as both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import BOOL, COMPLEX, FLOAT, array, sizes, weak

from ..boundary.host import call_on_host
from ..control.branches import if_
from ..state.arrays import Traced, handle

# The rank of each result. Its sizes are the matrix's, except that a polynomial may have any number of roots.
_RANKS = {"eig": (1, 2), "eigvals": (1,), "roots": (1,), "sqrtm": (2,), "logm": (2,)}
_EIGEN_RESULT = type(np.linalg.eig(np.eye(0)))


def is_real_or_complex(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name, module = getattr(fn, "__name__", ""), str(getattr(fn, "__module__", ""))
    is_known = name in _RANKS and module.startswith("scipy" if name.endswith("m") else "numpy")
    return is_known and len(args) == 1 and not kwargs


def call_real_or_complex(fn: Any, operand: Traced) -> Any:
    """Stage such a function of a float64 operand, as a union of a real and a complex result.

    None for other operands.
    """
    ranks = _RANKS[fn.__name__]
    if operand.dtype != FLOAT or operand.ndim != (1 if fn is np.roots else 2):
        return None
    size = sizes.RAGGED if fn is np.roots or not isinstance(operand.shape[0], int) else operand.shape[0]

    def flatten(result: Any) -> list[Any]:
        parts = list(result) if len(ranks) > 1 else [result]
        return [np.iscomplexobj(parts[0]), *(part.astype(COMPLEX) for part in parts)]

    returns = [weak(BOOL), *(array(COMPLEX, (size,) * rank) for rank in ranks)]
    is_complex, *parts = map(handle, call_on_host(fn, [operand], {}, returns, flatten))

    def either(part: Traced) -> Any:
        return if_(is_complex, lambda: part, lambda: part.real.copy(), is_among_cases=True)

    results = list(map(either, parts))
    return _EIGEN_RESULT(*results) if len(results) > 1 else results[0]
