"""The memory layout that NumPy would give each traced array.

A program has no layouts. Capture follows them all the same, because they decide whether a reshape is a view, what
`order="K"` means, and how a result is handed out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tostatic_runtime.ir import INT, Attrs, Descriptor, Dim, Kind, Op, Shape, Value, sizes
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.indexing import diagonal_of, fill, index
from tostatic_runtime.ops.primitives.parts import part_of
from tostatic_runtime.ops.primitives.shapes import broadcast, inverse_order, transpose
from tostatic_runtime.ops.primitives.signals import windows
from tostatic_runtime.ops.staging.symbolic import Symbolic

from .trace import current

if TYPE_CHECKING:
    from .storage import Storage

_MOST_COMPARISONS = 8  # a longer table is an array, which the program indexes

Strides = tuple[Dim | None, ...]  # in elements; None is one that is not known


class ArrayLayout(NamedTuple):
    order: tuple[int, ...]  # the axes, from the longest stride to the shortest
    strides: Strides | None = None  # None if the elements are dense in that order

    @classmethod
    def dense(cls, order: Sequence[int], shape: Shape) -> ArrayLayout:
        """An axis of size 1 has no say in the order, and stays in its place."""
        others = (axis for axis in order if shape[axis] != 1)
        return cls(tuple(axis if n == 1 else next(others) for axis, n in enumerate(shape)))

    @classmethod
    def strided(cls, order: Sequence[int], strides: Sequence[Dim | None], shape: Shape) -> ArrayLayout:
        """Axes of equal stride, as sliding windows have, count as in C order."""
        ranks = {strides[axis]: place for place, axis in enumerate(order) if strides[axis] and shape[axis] != 1}
        ranked = sorted((strides[axis] == 0, ranks.get(strides[axis], place), axis) for place, axis in enumerate(order))
        dense = cls.dense([axis for _, _, axis in ranked], shape)
        triples = zip(shape, strides, dense.strides_for(shape), strict=True)
        if all(n == 1 or a == b for n, a, b in triples):
            return dense
        return cls(dense.order, tuple(None if n == 1 else stride for n, stride in zip(shape, strides, strict=True)))

    @classmethod
    def of(cls, array: np.ndarray[Any, Any]) -> ArrayLayout:
        """Strides that are not dense, 0 or equal stay unknown, so that one program serves them all."""
        if array.flags.c_contiguous:
            return cls(tuple(range(array.ndim)))
        dense = cls.dense(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])), array.shape)
        if array.transpose(dense.order).flags.c_contiguous:
            return dense
        strides = [stride if n > 1 else None for n, stride in zip(array.shape, array.strides, strict=True)]
        known = (stride if stride == 0 or strides.count(stride) > 1 else None for stride in strides)
        return cls(dense.order, tuple(stride and stride // array.itemsize for stride in known))

    @property
    def is_c_ordered(self) -> bool:
        """Whether its strides fall from the first axis to the last, with or without gaps."""
        return self.order == tuple(range(len(self.order)))

    @property
    def is_c_contiguous(self) -> bool:
        return self.strides is None and self.is_c_ordered

    @property
    def is_broadcast(self) -> bool:
        return self.strides is not None and 0 in self.strides

    @property
    def is_row_major(self) -> bool:
        """Whether results from it are laid out as from an array in C order."""
        known = [stride for stride in self.strides or () if stride is not None]
        return self.is_c_ordered and not self.is_broadcast and len(set(known)) == len(known)

    @property
    def special_strides(self) -> Strides:
        """The strides that are 0 or equal to another, and None for the rest. They affect the order of results."""
        strides = self.strides or (None,) * len(self.order)
        return tuple(s if s == 0 or (type(s) is int and strides.count(s) > 1) else None for s in strides)

    def repeats(self, axis: int) -> bool:
        return self.strides is not None and self.strides[axis] == 0

    def strides_for(self, shape: Shape) -> Strides:
        if self.strides is not None:
            return self.strides
        inner = [shape[axis] for axis in self.order]
        return tuple(sizes.product(inner[place + 1 :]) for place in inverse_order(self.order))


class Layouts(NamedTuple):
    """The layouts that an array may have after a join, with the run-time tag `which`."""

    options: tuple[ArrayLayout, ...]
    which: Value | None = None
    inputs: frozenset[Storage] | None = frozenset()  # those whose order they follow from; None for any of them

    @property
    def is_c_contiguous(self) -> bool:
        return all(option.is_c_contiguous for option in self.options)

    def each(self, rule: Callable[[ArrayLayout], ArrayLayout]) -> Layouts:
        return self._replace(options=tuple(map(rule, self.options)))


@functools.cache
def c_order(ndim: int) -> Layouts:
    return Layouts((ArrayLayout(tuple(range(ndim))),))


def combined(operands: Sequence[Layouts], rule: Callable[[list[ArrayLayout]], ArrayLayout]) -> Layouts:
    """The layouts that `rule` gives for each combination of those of the operands."""
    sources = [each.inputs for each in operands if len(each.options[0].order) > 1]
    inputs = None if None in sources else frozenset().union(*filter(None, sources))
    counts = {each.which: len(each.options) for each in operands if each.which}
    if counts:
        current().environment.inputs.will_tabulate_layouts(math.prod(counts.values()))
    found = []
    for picks in itertools.product(*map(range, counts.values())):
        chosen = dict(zip(counts, picks, strict=True))
        found.append(rule([each.options[chosen[each.which] if each.which else 0] for each in operands]))
    options = tuple(dict.fromkeys(found))
    if len(options) == 1:
        return Layouts(options, None, inputs)
    return Layouts(options, looked_up([options.index(layout) for layout in found], counts), inputs)


def looked_up(table: Sequence[int], selectors: dict[Value, int]) -> Value:
    """An entry of a table in C order that has an axis, of the given size, for each selector."""
    if len(selectors) == 1 and list(table) == list(range(len(table))):
        return next(iter(selectors))
    trace = current()
    with trace.on_values(), trace.unchecked():
        place: Any = 0
        for which, count in selectors.items():
            place = place * count + Symbolic(which)
        if len(table) > _MOST_COMPARISONS:
            entry = Symbolic(trace.const(np.array(table, INT)))[place]
            return trace.lift(cast(entry, dtype=INT, kind=Kind.WEAK))
        return trace.lift(sum((place == k) * entry for k, entry in enumerate(table) if entry))


def merged_layout(layouts: Sequence[ArrayLayout]) -> ArrayLayout:
    """The most precise layout that covers all of these, which have one axis order, whatever their sizes."""
    order = layouts[0].order
    if all(layout.strides is None for layout in layouts):
        return ArrayLayout(order)
    by_axis = zip(*(layout.special_strides for layout in layouts), strict=True)
    return ArrayLayout(order, tuple(strides[0] if len(set(strides)) == 1 else None for strides in by_axis))


def laid_out(data: np.ndarray[Any, Any], layout: ArrayLayout) -> np.ndarray[Any, Any]:
    """A real array of these elements in such a layout. On an axis that repeats, it has the first of them."""
    spacing = 1 if layout.strides is None else 2
    spaced = np.empty([*(data.shape[axis] for axis in layout.order), spacing], data.dtype)[..., 0]
    result = spaced.transpose(inverse_order(layout.order))
    result[...] = data
    if not layout.is_broadcast:
        return result
    return np.broadcast_to(result[tuple(slice(1 if layout.repeats(k) else None) for k in range(data.ndim))], data.shape)


def of_elementwise(operands: Sequence[ArrayLayout], shapes: Sequence[Shape], shape: Shape) -> ArrayLayout:
    """The layout of a ufunc's result, which keeps the axis order of its operands as far as they agree."""
    if all(layout.is_c_ordered for layout in operands):
        return ArrayLayout(tuple(range(len(shape))))
    small = [tuple(1 if n == 1 else 2 for n in each) for each in (*shapes, shape)]
    return ArrayLayout.dense(_iteration_order(tuple(zip(operands, small, strict=False)), small[-1]), shape)


@functools.lru_cache(maxsize=1024)
def _iteration_order(
    operands: tuple[tuple[ArrayLayout, tuple[int, ...]], ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    arrays = [np.broadcast_to(laid_out(np.zeros(own, bool), layout), shape) for layout, own in operands]
    return ArrayLayout.of(np.nditer([*arrays, None]).operands[-1]).order


def of_view(base: ArrayLayout, op: Op, operands: Sequence[Descriptor], attrs: Attrs, shape: Shape) -> ArrayLayout:
    """The layout of any view but a reshape. The first operand is the base."""
    if op not in _VIEWS:
        return base
    axes = _VIEWS[op](operands, shape, **attrs)
    old, places = base.strides_for(operands[0].shape), inverse_order(base.order)
    strides = [0 if axis is None else _times(old[axis], step) for axis, step in axes]
    order = sorted(range(len(shape)), key=lambda k: 0 if (axis := axes[k][0]) is None else places[axis])
    return ArrayLayout.strided(order, strides, shape)


def _times(stride: Dim | None, step: Dim | None) -> Dim | None:
    return 0 if stride == 0 else None if stride is None or step is None else stride * step


# For each axis of a view: the axis of its base that it runs along, if any, and by what step.
_Axes = list[tuple[int | None, Dim | None]]


def _index_axes(operands: Sequence[Descriptor], shape: Shape, *, key: tuple[Any, ...], view: bool = False) -> _Axes:
    found: _Axes = []
    axes = itertools.count()
    for entry in fill(key, (operand.known for operand in operands[1:])):
        axis = None if entry is None else next(axes)
        if entry is None or type(entry) is tuple:
            found.append((axis, 1 if entry is None or entry[2] is None else entry[2]))
    return found


def _broadcast_axes(operands: Sequence[Descriptor], shape: Shape) -> _Axes:
    old = operands[0].shape
    kept = [(None if n == 1 else k, 1 if n == shape[k - len(old)] else None) for k, n in enumerate(old)]
    return [*[(None, 1)] * (len(shape) - len(old)), *kept]


_VIEWS: dict[Op, Callable[..., _Axes]] = {
    index: _index_axes,
    broadcast: _broadcast_axes,
    transpose: lambda operands, shape, axes: [(axis, 1) for axis in axes],
    windows: lambda operands, shape, axis: [(k, 1) for k in (*range(len(shape) - 1), axis)],
    diagonal_of: lambda operands, shape, **_: [(k, 1 if k < len(shape) - 1 else None) for k in range(len(shape))],
    part_of: lambda operands, shape, **_: [(k, 2) for k in range(len(shape))],
}


def is_dense(layout: ArrayLayout, shape: Shape) -> bool | None:
    """Whether the elements leave no gaps in their order; None if that is not known."""
    if layout.strides is None or 0 in shape:
        return True
    return (
        False
        if all(
            isinstance(n, int) and (n == 1 or isinstance(stride, int))
            for n, stride in zip(shape, layout.strides, strict=True)
        )
        else None
    )


def is_contiguous(layout: ArrayLayout, shape: Shape) -> bool | None:
    """`flags.c_contiguous`; None if it is not known, as where a size may be 1."""
    if layout.is_c_ordered or 0 in shape:
        return is_dense(layout, shape)
    return False if sizes.is_static(shape) else None


def reshapes_in_place(base: ArrayLayout, old: Shape, new: Shape) -> bool | None:
    """Whether NumPy's reshape is a view; None if that is not known. Axes that it merges must lie end to end."""
    if base.is_c_contiguous or 0 in old:
        return True
    strides, is_known = base.strides_for(old), True
    for merged, _ in _groups(old, new):
        for outer, inner in itertools.pairwise(merged):
            if None in (strides[outer], strides[inner]):
                if sizes.is_static(old) and base.order.index(inner) < base.order.index(outer):
                    return False
                is_known = False
            elif strides[outer] != _times(strides[inner], old[inner]):
                if sizes.is_static(old) and not any(isinstance(stride, sizes.Size) for stride in strides):
                    return False
                is_known = False
    return is_known or None


def of_reshaped_view(base: ArrayLayout, old: Shape, new: Shape) -> ArrayLayout:
    if base.is_c_contiguous or 0 in old:
        return ArrayLayout(tuple(range(len(new))))
    old_strides = base.strides_for(old)
    strides: list[Dim | None] = [None] * len(new)
    places = [0] * len(new)
    for merged, split in _groups(old, new):
        for k, axis in enumerate(split if merged else ()):
            strides[axis] = _times(old_strides[merged[-1]], sizes.product(new[inner] for inner in split[k + 1 :]))
            places[axis] = base.order.index(merged[0])
    return ArrayLayout.strided(sorted(range(len(new)), key=places.__getitem__), strides, new)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old axes and of new ones that are proved to hold the same elements."""
    before, after = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while before or after:
        ends = {sizes.product(new[axis] for axis in after[:j]): j for j in range(1, len(after) + 1)}
        totals = ((i, sizes.product(old[axis] for axis in before[:i])) for i in range(1, len(before)))
        i, j = next(((i, ends[total]) for i, total in totals if total in ends), (len(before), len(after)))
        groups.append((before[:i], after[:j]))
        before, after = before[i:], after[j:]
    return groups
