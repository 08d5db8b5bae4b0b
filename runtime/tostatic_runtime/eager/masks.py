"""The masks that go with the gradients of a backward pass over the tape."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ops.backward.gradients import SparseCotangent, add_gradient
from ..ops.operands.queries import PLAIN
from . import tensor
from .tape import Edge, GradNode, Masks


class UsedElements(dict[GradNode, list[Any]]):
    """The masks of the outputs of the nodes that are waiting. A node whose outputs are wholly used needs no entry."""

    def __init__(self) -> None:
        self._owned: set[Edge] = set()  # the masks that nothing else can see, and that may be written to

    def add(self, edge: Edge, used: Any, *, is_first: bool) -> None:
        """Note the mask of one more contribution to the gradient at `edge`."""
        node, index = edge
        if node not in self:
            if not (is_first and node.edges):
                return
            self[node] = [None] * node.output_count
        masks = self[node]
        if used is None or (masks[index] is None and not is_first):
            masks[index] = None
        elif (
            type(used) is SparseCotangent
            and edge in self._owned
            and type(masks[index]) is np.ndarray
            and _is_plain(used)
        ):
            used.add_in_place(masks[index])
        else:
            total = add_gradient(masks[index], used)
            masks[index] = total._data if type(total) is tensor.Tensor else total
            if type(used) is SparseCotangent:
                self._owned.add(edge)

    def take(self, node: GradNode) -> Masks:
        """The masks of a node's outputs, now that they are complete."""
        masks, is_partial = self.pop(node), False
        for index, mask in enumerate(masks):
            if isinstance(mask, PLAIN) and np.count_nonzero(mask) == mask.size:
                masks[index] = None
            elif mask is not None:
                is_partial = True
        return masks if is_partial else None


def _is_plain(sparse: SparseCotangent) -> bool:
    return all(isinstance(x, (*PLAIN, int)) for x in (sparse.part, *sparse.operands))
