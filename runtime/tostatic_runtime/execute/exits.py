"""What a failed call still stores: what its last landing pad yielded, as the objects that eager code holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..backends.exits import take_exit
from ..eager import Tensor, wrap
from ..eager.boxes import Box, boxed
from ..eager.tape import needs_gradient, spent
from ..ir import Descriptor, Kind, Tracking, conform
from ..signature import Signature, Tree
from ..signature.stores import overwrite, overwrite_with_history


def store_after_error(signature: Signature, error: BaseException, inputs: Sequence[Any], held: Sequence[Any]) -> None:
    """`held` has the objects that the signature's exits name by position."""
    if (taken := take_exit(error)) is None:
        return
    has_boxes = any(isinstance(x, Box) for x in inputs)
    for position, (data, type) in taken.written.items():
        new = _as_object(data, type, isinstance(inputs[position], Box))
        (overwrite_with_history if needs_gradient(new) else overwrite)(inputs[position], new)
    if taken.exit is not None:
        values = [_as_object(data, type, has_boxes) for data, type in taken.values]
        signature.exit_maker(taken.exit, len(values))(inputs, held, values)


def _as_object(data: Any, type: Descriptor, may_be_box: bool) -> Any:
    """Convert data to a Tensor, a box or an array. It has no grad node, so a backward pass to it is an error."""
    if type.kind is Kind.LIST:
        return [item if item is None else _as_object(item, type.item(), may_be_box) for item in data]
    is_box = may_be_box and not type.tracking and type.dtype.kind in "fc"
    if not (is_box or type.tracking is Tracking.GRADIENT):
        return wrap(data) if type.is_tensor else data
    result = spent(wrap(conform(data, Kind.SCALAR) if type.kind is Kind.WEAK else data))
    return boxed(result, type.kind) if is_box else result


def plain_unless(given: Any, is_tensor: bool) -> Any:
    return given if is_tensor or not isinstance(given, Tensor) else given.numpy()


def tensor_only_if(tree: Tree, is_tensor: Tree) -> Tree:
    """The tree of a value that is a Tensor on some paths, and an array where the flag `is_tensor` is clear."""
    return Tree("call", plain_unless, (tree, is_tensor))
