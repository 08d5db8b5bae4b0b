"""Ties the size symbols of the graph's descriptors to polynomials over the scalars of the loop IR."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ....ir import Dim, Size, sizes
from ....ir.sizes import atoms_of


class SizeTable:
    def __init__(self) -> None:
        self._defined: dict[Dim, Dim] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what is defined inside."""
        count = len(self._defined)
        yield
        while len(self._defined) > count:
            self._defined.popitem()

    def resolve(self, described: Dim) -> Dim | None:
        """What a size in a descriptor stands for, if that is known yet."""
        if isinstance(described, int):
            return described
        if described in self._defined:
            return self._defined[described]
        known = {atom: self._defined.get(Size(frozenset([((atom,), 1)]))) for atom in atoms_of(described)}
        if None in known.values():
            return None
        return self._defined.setdefault(described, sizes.evaluate(described, lambda atom: known[atom] or 0))

    def define(self, described: Dim, actual: Dim) -> Dim:
        """Note that a descriptor's size is `actual`, and give the one spelling of it."""
        found = self.resolve(described)
        return self._defined.setdefault(described, actual) if found is None else found
