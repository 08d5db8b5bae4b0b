"""The arrays, containers and instances that the function has made, and of which a host call is given copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..state.arrays import Traced
from ..state.forms import parts_of
from ..state.storage import Storage
from ..state.values import BEFORE_TRACING
from .environment import Environment


class Loan:
    """Those among the arguments of one call. It must not keep the `watched` ones, which are written to later.

    An array that is itself an argument is not among them, since eager code copies it too.
    """

    def __init__(self, env: Environment, args: Sequence[Any]) -> None:
        found: dict[int, tuple[Any, Storage | None]] = {}
        waiting = [arg for arg in args if not isinstance(arg, Traced)]
        with env.accesses.paused():
            while waiting:
                if id(part := waiting.pop()) not in found and not env.holds(part):
                    parts = parts_of(part)
                    is_mutable = isinstance(part, Traced) or (parts and parts[0].is_mutable)
                    found[id(part)] = part, env.accesses.storage_of(part) if is_mutable else None
                    waiting += parts[1] if parts else ()
        made = [(part, storage) for part, storage in found.values() if storage and storage.born != BEFORE_TRACING]
        self.parts, self.storages = tuple(part for part, _ in made), [storage for _, storage in made]
        self.watched: list[int] = []  # by position, once the trace has ended
