"""Object identity in results: a list, dict or instance that is another one on some paths comes back as that one.

After `items = given if c else [x]`, `items` is a new list whose contents are joined. The program also carries the
identity of the original. The call then returns `given` itself if the identity is its own, and builds one object for
each other identity, however many places of the result hold it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tostatic_runtime.signature import Tree
from tostatic_runtime.signature.trees import outer, rewriter

from ..joining.patterns import ListSegment
from ..state.aliases import require_tracking
from ..state.storage import ObjectStorage
from ..state.trace import Trace
from .aliasing import chosen, computed
from .environment import environment_of
from .results import Describer


class IdentityDescriber(Describer):
    """Describes the results and stores of a whole call."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._objects: dict[Tree, ObjectStorage] = {}
        self._items: set[Tree] = set()  # those that a run-time list may hold many times
        self._open_lists = 0

    def _describe(self, value: Any) -> Tree:
        self._open_lists += isinstance(value, ListSegment)
        tree, storage = super()._describe(value), self.trace.storages.get(id(value))
        self._open_lists -= isinstance(value, ListSegment)
        if (
            storage
            and not environment_of(self.trace).holds(value)
            and not environment_of(self.trace).inputs.is_for_saving
        ):
            self._objects[tree] = storage
            self._items.update([tree] if self._open_lists else [])
        return tree

    def placed(self, trees: Iterable[Tree]) -> list[Tree]:
        holders = Counter(root for storage in self._objects.values() for root in storage.roots)

        def identified(tree: Tree) -> Tree | None:
            if (storage := self._objects.get(tree)) is None:
                return None
            options = self._outer_objects(storage)
            if not (options or tree in self._items or any(holders[root] > 1 for root in storage.roots)):
                return None
            if storage.identity is None:
                require_tracking(self.trace)
            number, built = storage.number(self.trace), Tree(tree.sort, tree.detail, tuple(map(rewrite, tree.parts)))
            return chosen(number, options | {0: Tree("shared", None, (computed(number), built))})

        rewrite = rewriter(identified)
        return super().placed(list(map(rewrite, trees)))

    def _outer_objects(self, storage: ObjectStorage) -> dict[int, Tree]:
        """Those that it may be, by their identities."""
        roots = [root for root in storage.roots if isinstance(root, ObjectStorage)]
        paths = {root.serial: environment_of(self.trace).path_of(root.held) for root in roots}
        return {serial: outer(path) for serial in sorted(paths) if (path := paths[serial])}
