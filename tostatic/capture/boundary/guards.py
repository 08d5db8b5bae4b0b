"""Collects the paths that a capture follows to outer objects, and its guards on what it finds there."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.signature import Guard, Path
from tostatic_runtime.signature.guards import Test
from tostatic_runtime.signature.trees import outer

from ..state.values import MISSING


@dataclass(eq=False)
class Unread:
    """An outer object that has been reached but not looked at, and so is not guarded yet."""

    path: Path
    real: Any
    adopted: Any = MISSING
    is_adopted: bool = False


class Guards:
    def __init__(self) -> None:
        self._guards: dict[Hashable, Guard] = {}
        self._paths: dict[Hashable, Path] = {}

    @property
    def all(self) -> list[Guard]:
        return list(self._guards.values())

    @property
    def paths(self) -> list[Path]:
        return list(self._paths.values())

    def follow(self, step: str, detail: Any, *parents: Path, label: str = "", found: Any = None) -> Path:
        """The path one step from `parents`. Equal steps give one path, which a call follows once."""
        path = Path(step, detail, parents, label or parents[0].label, type(found))
        return self._paths.setdefault((step, _key(detail), parents), path)

    def attribute(self, path: Path, name: str) -> Path:
        """The path to an attribute of a built-in type. `name` goes into generated code, so it is never the user's."""
        return self.follow("attribute", name, path)

    def require(self, test: Test, *subjects: Path, expected: Any = None, says: str) -> None:
        guard = Guard(test, tuple(map(outer, subjects)), expected, says)
        self._guards.setdefault((test, subjects, _key(expected)), guard)


def _key(value: Any) -> Any:
    return (type(value), value) if type(value) in (int, str) else id(value)
