"""Puts the arrays that leave a converted function in the memory where NumPy would have them.

One that is an outer array, another result, or a view of either, is built as just that, from integers that the program
gives. Any other is an output of the program, with its axes in NumPy's order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.errors import AliasError
from tostatic_runtime.ir import Value
from tostatic_runtime.ops.primitives.conversion import overwrite
from tostatic_runtime.ops.primitives.shapes import broadcast, contiguous, inverse_order, transpose
from tostatic_runtime.ops.primitives.signals import windows
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature import Path, Tree
from tostatic_runtime.signature.trees import outer

from ..joining.views import JoinedView
from ..state.aliases import Alias, ViewStep, require_tracking
from ..state.arrays import Traced, TracedBuffer
from ..state.layouts import ArrayLayout
from ..state.storage import Storage
from ..state.trace import Trace
from ..state.values import Poison
from .environment import environment_of
from .uses import LeavingUses


def computed(value: Value) -> Tree:
    """A leaf that becomes an output of its own, so that two arrays that are equal are still two."""
    return Tree("value", value)


class Placer:
    """Decides the memory of each array that leaves. `items` are the values that stand for items of list segments."""

    def __init__(self, trace: Trace, arrays: Sequence[Traced], items: Collection[Value]) -> None:
        self.trace, self.items = trace, items
        self._users = Counter(root for array in arrays for root in _inner_roots(array.buffer))
        self._buffers = Counter(root for buffer in {array.buffer for array in arrays} for root in _inner_roots(buffer))
        self._leaving = {array.buffer for array in arrays}
        self._wholes: dict[TracedBuffer, Tree] = {}
        self._uses = LeavingUses(trace)

    def place(self, array: Traced) -> Tree:
        """The tree that builds `array`.

        A view is made after the run, with the history of an output if others use it.
        """
        value, tree = self._uses.value_in_use(array), self._in_memory(array)
        is_view = any(part.sort == "view" for part in tree.walk())
        return Tree("view", (overwrite, {}), (computed(value), tree)) if value and is_view else tree

    def _in_memory(self, array: Traced) -> Tree:
        buffer = array.buffer
        if not (_outer_roots(buffer) or self._needs_its_base(array) or self._is_item(buffer)):
            return self._alone(array)
        options, which = array.aliases
        return chosen(which, {k: self._as_alias(array, option) for k, option in enumerate(options)})

    def _is_item(self, buffer: TracedBuffer) -> bool:
        return isinstance(buffer.state, Symbolic) and buffer.state.value in self.items

    def _needs_its_base(self, array: Traced) -> bool:
        """Whether another array that leaves may be in the same new memory, or it may be a joined view with gaps.

        Only the path taken knows such a view's strides, and whether it is read-only.
        """
        buffer = array.buffer
        has_gaps = any(layout.strides is not None for layout in buffer.layouts.options) and not array.type.device
        return (has_gaps and buffer.identity is None) or any(self._users[root] > 1 for root in _inner_roots(buffer))

    def _as_alias(self, array: Traced, alias: Alias | None) -> Tree:
        if alias is None:
            raise self._untracked(array)
        base, steps = alias
        if base.path:
            return self._outer_view(array, base.path, steps)
        options: dict[int, Tree] = {}
        if isinstance(base.identity, Value):
            alike = (root for root in _outer_roots(base) if root.form == base.form)
            options = {root.serial: self._outer_view(array, root.path, steps) for root in alike if root.path}
        if not (base.is_outer and options):
            options[0] = self._in_new_memory(array, alias)
        return chosen(base.number(self.trace), options)

    def _outer_view(self, array: Traced, path: Path, steps: Sequence[ViewStep]) -> Tree:
        view, is_joined = _viewed(outer(path), steps), not array.buffer.path
        keeps_class = array.is_memmap or (is_joined and not any(step.op in (broadcast, windows) for step in steps))
        if path.type is np.memmap and steps and keeps_class and not environment_of(self.trace).inputs.is_for_saving:
            return Tree("call", _as_memmap, (view, outer(path)))
        return view

    def _untracked(self, array: Traced) -> BaseException:
        require_tracking(self.trace)
        maker = array.first_value.producer
        return AliasError(
            "An array that leaves this function may be a view of another, by more steps than a program can follow.",
            "return a `.copy()` of it.",
            source=maker.source if maker else None,
        )

    def _in_new_memory(self, array: Traced, alias: Alias) -> Tree:
        base, steps = alias
        # Views in a list keep the arrays of past iterations alive only if several may overlap.
        repeats = self._is_item(array.buffer) and (self.trace.items_overlap or not (steps and self._is_item(base)))
        if not (repeats or self._needs_its_base(array)):
            return self._alone(array)
        if not steps and base is not array.buffer and isinstance(base.identity, Value):
            return self._shared(base, self._new(array))  # so that the program need not carry the same elements twice
        if isinstance(base.state, Poison):
            base.state.fail()
        if base not in self._wholes:
            others = any(self._buffers[root] > (base in self._leaving) for root in _inner_roots(base))
            whole = self._new(Traced(base))
            self._wholes[base] = self._shared(base, whole) if others or self._is_item(base) else whole
        return _viewed(self._wholes[base], steps)

    def _shared(self, base: TracedBuffer, whole: Tree) -> Tree:
        return Tree("shared", None, (computed(base.number(self.trace)), whole))

    def _alone(self, array: Traced) -> Tree:
        """The tree for an array that aliases nothing visible.

        A view is computed densely, unless its flags would show it.
        """
        is_dense = all(layout.strides is None for layout in array.layouts.options) and not array.is_read_only
        if is_dense or not array.steps or array.type.device:
            return self._new(array)
        return _viewed(self._new(Traced(array.buffer)), array.steps)

    def _new(self, array: Traced) -> Tree:
        """The tree for an array in new memory. A program gives C order, so for another order it gives the transpose."""
        value = array.value_to_pass_on(array.buffer.state) if isinstance(array, JoinedView) else array.value
        layouts = array.layouts
        if value.type.device:
            return computed(value)
        environment_of(self.trace).inputs.order_matters(layouts)
        if layouts.which or value in self.items:
            dense = computed(value)
            return chosen(layouts.which, {k: _reordered(dense, each) for k, each in enumerate(layouts.options)})
        (layout,) = layouts.options
        if layout.is_c_ordered:
            return computed(value)
        there, back = _transposes(layout)
        return _viewed(computed(self.trace.emit(transpose, [value], there.attrs)[0]), [back])


def _as_memmap(view: Any, base: Any) -> Any:
    """Restore the class of a view of a memmap, which view ops drop."""
    mapped = view.view(np.memmap)
    mapped.__array_finalize__(base)
    return mapped


def _outer_roots(buffer: TracedBuffer) -> list[TracedBuffer]:
    return sorted(
        (root for root in buffer.roots if isinstance(root, TracedBuffer) and root.path), key=lambda x: -x.serial
    )


def _inner_roots(buffer: TracedBuffer) -> frozenset[Storage]:
    return buffer.roots.difference(_outer_roots(buffer))


def chosen(which: Value | None, options: Mapping[int, Tree]) -> Tree:
    """A tree that selects the option whose key is `which`, or else the last."""
    if which is None or len(options) == 1:
        return next(iter(options.values()))
    return Tree("choice", tuple(options)[:-1], (computed(which), *options.values()))


def _viewed(base: Tree, steps: Sequence[ViewStep]) -> Tree:
    for op, operands, attrs in steps:
        base = Tree("view", (op, attrs), (base, *map(computed, operands)))
    return base


def _transposes(layout: ArrayLayout) -> list[ViewStep]:
    return [ViewStep(transpose, (), {"axes": axes}) for axes in (layout.order, inverse_order(layout.order))]


def _reordered(dense: Tree, layout: ArrayLayout) -> Tree:
    """`dense` copied into another axis order, where the program cannot give the transpose."""
    there, back = _transposes(layout)
    return dense if layout.is_c_ordered else _viewed(dense, [there, ViewStep(contiguous, (), {}), back])
