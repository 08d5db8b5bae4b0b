"""A Tensor that is a view: a base and a path of ops, from which its history is rebuilt after a write to the base."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..ir import Attrs, Op, tracing
from .mode import grad_mode
from .tape import Edge

if TYPE_CHECKING:
    from .tensor import Tensor


Step = tuple[Op, Sequence[Any], Attrs]  # an op with `write_back`, its other operands, and its attributes


class View:
    __slots__ = ("base", "earlier", "step", "version")

    def __init__(self, source: Tensor, step: Step) -> None:
        self.earlier, self.step = source._view, step
        self.base: Tensor = source if source._view is None else source._view.base
        self.version = self.base._buffer.version  # when the view's history was last built

    @property
    def path(self) -> list[Step]:
        steps, view = [self.step], self.earlier
        while view is not None:
            steps.append(view.step)
            view = view.earlier
        return steps[::-1]

    def rebuild_edge(self) -> Edge | None:
        self.version = self.base._buffer.version
        with grad_mode(True), tracing(None):
            return follow_path(self.base, self.path)._edge  # type: ignore[no-any-return]


def follow_path(base: Any, path: Sequence[Step]) -> Any:
    for op, operands, attrs in path:
        base = op(base, *operands, **attrs)
    return base
