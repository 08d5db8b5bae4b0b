"""Stores: what a call writes to its arguments and to outer state, once its program has run."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..eager import Tensor, no_grad
from ..eager.races import WriteWatch, refusing_lost_writes
from ..eager.tape import needs_gradient
from ..eager.writes import hand_over
from .trees import Tree

_history_lock = threading.Lock()


class Store(NamedTuple):
    """`write(target, new)`, if `happened`."""

    target: Tree
    new: Tree
    happened: Tree
    write: Callable[[Any, Any], None]

    @property
    def is_to_array(self) -> bool:
        return self.write in (overwrite, overwrite_with_history)

    def rewritten(self, rewrite: Callable[[Tree], Tree]) -> Store:
        return Store(rewrite(self.target), rewrite(self.new), rewrite(self.happened), self.write)


def overwrite(target: Any, new: Any) -> None:
    """Give an array or a Tensor new elements, as under `no_grad`."""
    if not isinstance(target, Tensor):
        is_plain = isinstance(new, Tensor) and new.stop_gradient and not new._device
        np.copyto(target, new._data if is_plain else np.asarray(new))  # free, if the program wrote in place
        return
    with refusing_lost_writes(_watch_of(new)):
        if isinstance(new, Tensor) == bool(target._device):
            hand_over(target, new)
        else:  # a loaded program, on another device than it was saved on
            with no_grad():
                target._assign(new)


def overwrite_with_history(target: Any, new: Any) -> None:
    """Give an array or a Tensor new elements, as a step that gradients go back through."""
    if not isinstance(target, Tensor):
        return overwrite(target, new)
    with _history_lock, refusing_lost_writes(_watch_of(new)):
        target._assign(new)
        if target._view is None and needs_gradient(new):
            target._edge = new._edge  # it is that output of the call, which others may depend on


def _watch_of(new: Any) -> WriteWatch | None:
    return vars(new._buffer).pop("replaces", None) if isinstance(new, Tensor) else None


def flush(memmap: Any, _: None) -> None:
    memmap.flush()


def refill(container: Any, like: Any) -> None:
    """Make a list, deque, dict or set hold what `like` does."""
    fill(container, like, like.values() if isinstance(like, dict) else ())


def set_item(mapping: Any, pair: tuple[Any, Any]) -> None:
    _base_of(mapping).__setitem__(mapping, *pair)


def _base_of(container: Any) -> Any:
    return next(cls for cls in type(container).__mro__ if cls.__module__ in ("builtins", "collections"))


def fill(container: Any, keys: Iterable[Any], values: Iterable[Any]) -> None:
    """Replace a container's items, past any methods of a subclass. For all but a dict, `keys` are the items."""
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(container, key, value)
    elif isinstance(container, list | collections.deque):
        base.extend(container, keys)
    else:
        base.update(container, keys)
