"""Read-after-write hazards in an assignment between two 1-D views of one array, such as `a[::2] = a[:4]`.

NumPy copies an overlapping source first, unless both sides have one axis and run the same way in memory. Then it only
chooses which end to start from, and with unequal strides it may read an element that it has just overwritten.
Programs and gradient rules read the source first, so capture and the tape both refuse just those cases.
"""

from __future__ import annotations

from typing import Any

import numpy as np

CAUSE = "These two views overlap with unequal strides, so NumPy would read elements that it has overwritten."
CURE = "assign a `.copy()` of the view."


def is_hazard(i: Any, n: Any, target: tuple[Any, Any], source: tuple[Any, Any]) -> Any:
    """Whether NumPy writes element `i` of the target before it reads the element of the source that lies there.

    Each side is the address of its first element and its stride, and has `n` elements. The numbers may be staged.
    """
    (to, step), (start, source_step) = target, source
    moves = (step != 0) & (source_step != 0) & ((step < 0) == (source_step < 0))
    source_step = source_step + (source_step == 0)
    offset = to + i * step - start
    j = offset // source_step
    hits = moves & (offset % source_step == 0) & (i >= 0) & (i < n) & (j >= 0) & (j < n)
    # NumPy goes up through memory, or down if the target's lowest address lies inside the source.
    falls = (step < 0) * 1
    gap = to - start + falls * (n - 1) * (step - source_step)
    goes_down = (gap > 0) & (gap < n * source_step * (1 - 2 * falls))
    return hits & (i != j) & ((i < j) == (goes_down == (step < 0)))


def has_hazard(target: Any, source: np.ndarray[Any, Any]) -> bool:
    """Whether `target[...] = source` has one, for real arrays."""
    if np.shape(target) != source.shape or target.strides == source.strides:
        return False
    sides = ((view.ctypes.data, view.strides[0]) for view in (target, source))
    return bool(np.any(is_hazard(np.arange(len(source)), len(source), *sides)))
