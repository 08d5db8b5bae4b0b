"""Lowers the trackings of a call's outputs to what the program's flags say of the path that it took."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..eager import Tensor
from ..eager.boxes import boxed
from ..ir import (
    Kind,
    Tracking,
    Value,
    conform,
)
from ..transforms.tracking_flags import Flagged


def apply_flags(outputs: list[Any], values: Sequence[Value], flagged: Flagged, *, has_boxes: bool) -> None:
    """Take the flags off `outputs`, and make each what they say. A box keeps its gradient, as a NumPy value does."""
    for k, level in reversed(flagged):
        flag = outputs.pop()
        if kind := values[k].type.item_kind:
            pairs = zip(outputs[k], flag, strict=True)
            outputs[k] = [x if holds else _below(level, x, kind, has_boxes) for x, holds in pairs]
        elif not flag:
            outputs[k] = _below(level, outputs[k], values[k].type.kind, has_boxes)


def _below(level: Tracking, x: Any, kind: Kind, has_boxes: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    if has_boxes and not x.stop_gradient:
        return boxed(x, kind) if level is Tracking.TENSOR else x
    if level is Tracking.GRADIENT and kind is not Kind.WEAK:
        return x.detach()
    return conform(np.asarray(x.numpy()), kind)  # a copy, since the backward program may read the Tensor
