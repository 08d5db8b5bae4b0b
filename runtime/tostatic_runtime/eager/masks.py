"""The masks that go with the gradients of a backward pass over the tape."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ops.gradients import Patch, add_gradient
from . import tensor
from .tape import Edge, GradNode, Masks


class UsedElements(dict[Edge, Any]):
    """Which elements are used, for each gradient that is waiting. One that is wholly used has no entry."""

    def __init__(self) -> None:
        self._owned: set[Edge] = set()  # the masks that nothing else can see, and that may be written to

    def add(self, edge: Edge, used: Any, *, is_first: bool) -> None:
        """Note the mask of one more contribution to the gradient at `edge`."""
        if used is None:
            self.pop(edge, None)
        elif type(used) is Patch and edge in self._owned and type(self.get(edge)) is np.ndarray and _is_plain(used):
            used.add_in_place(self[edge])
        elif edge[0].edges and (is_first or edge in self):
            total = add_gradient(self.get(edge), used)
            self[edge] = total._data if type(total) is tensor.Tensor else total
            if type(used) is Patch:
                self._owned.add(edge)

    def take(self, node: GradNode) -> Masks:
        """The masks of a node's outputs, now that they are complete."""
        masks, is_partial = [], False
        for index in range(node.output_count):
            mask = self.pop((node, index), None)
            if isinstance(mask, np.ndarray | np.generic) and np.count_nonzero(mask) == mask.size:
                mask = None
            masks.append(mask)
            is_partial = is_partial or mask is not None
        return masks if is_partial else None


def _is_plain(patch: Patch) -> bool:
    return all(isinstance(x, np.ndarray | np.generic | int) for x in (patch.part, *patch.operands))
