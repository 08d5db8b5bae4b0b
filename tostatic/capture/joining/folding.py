"""The normal form of a view, in which each run of indexing and transposing steps is folded into one of each.

Views of one base with the same *skeleton*, which says what axes they keep and in what order, have a common form:

    x[1:][:, i]       the key ((1, None, None), ?)
    x[::-1][2:, 0]    the key ((?, ?, ?), 0), where `subslice` gives the three integers
    both              x[a:b:c, j]: a join carries (1, MAX_INT, 1, i) for the first

Finding a form adds no node, and a base has few skeletons. So a view that a loop keeps slicing soon has a fixed point.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tostatic_runtime.ir import INT, MAX_INT, Descriptor, Value, weak
from tostatic_runtime.ops.primitives.conversion import detach
from tostatic_runtime.ops.primitives.indexing import ALL, SLOT, Key, fill, gather, index
from tostatic_runtime.ops.primitives.parts import part_of
from tostatic_runtime.ops.primitives.shapes import broadcast, contiguous, reshape, size, transpose
from tostatic_runtime.ops.primitives.slices import SliceIndices, subslice
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.aliases import ViewStep, weak_int
from ..state.trace import Trace

BOUNDS, _STRIDED = (SLOT, SLOT, None), (SLOT, SLOT, SLOT)
_GIVE_SIZES, _KEEP_SIZES = (reshape, broadcast, gather), (contiguous, detach, part_of)
SizeOf = Callable[[int], Any]  # stages the size of an axis


class FoldedView:
    """View steps as `parts`: selections, and the steps that do not fold. `keys` has the key of each selection."""

    def __init__(self, steps: Sequence[ViewStep]) -> None:
        self.parts: list[_Selection | ViewStep] = []
        has_sizes = True  # which folding needs
        for step in steps:
            if not (has_sizes and (step.op is transpose or (step.op is index and None not in step.attrs["key"]))):
                self.parts.append(step)
                has_sizes = step.op in _GIVE_SIZES or (has_sizes and step.op in _KEEP_SIZES)
            elif self.parts and isinstance(last := self.parts[-1], _Selection):
                last.add(step)
            else:
                self.parts.append(_Selection(step))
        self.keys = tuple(part.key() for part in self.parts if isinstance(part, _Selection))
        self.skeleton = tuple(map(_skeleton, self.parts))

    def only_key(self, ndim: int) -> Key | None:
        """The key that takes this view from a base of this rank, if one does."""
        if not self.parts:
            return (ALL,) * ndim
        only, *others = self.parts
        return None if others or not isinstance(only, _Selection) or only.axes != sorted(only.axes) else self.keys[0]

    def integers(self, trace: Trace, base: Symbolic, keys: Sequence[Key]) -> list[Value]:
        """Stage the operands of this view, with keys as general as its own or more, given the state of its base."""
        found: list[Any] = []
        remaining = iter(keys)
        size_of: SizeOf = functools.partial(_size_of, base)
        with trace.on_values(), trace.unchecked():
            for part in self.parts:
                if isinstance(part, _Selection):
                    found += part.integers(next(remaining), size_of)
                    size_of = functools.partial(part.size_after, size_of)
                elif part.op is gather:
                    size_of = part.operands[0].type.shape.__getitem__
                else:
                    found += (operands := list(map(weak_int, part.operands)))
                    size_of = operands.__getitem__ if part.op in _GIVE_SIZES else size_of
            return list(map(trace.lift, found))


class ViewForm:
    """The least general steps that fit some views of one skeleton, with SLOT for each integer that a join carries."""

    def __init__(self, views: Sequence[FoldedView]) -> None:
        self.keys = tuple(map(common_key, zip(*(view.keys for view in views), strict=True)))
        keys = iter(self.keys)
        self._steps = [
            step
            for part in views[0].parts
            for step in (part.steps(next(keys)) if isinstance(part, _Selection) else [_with_open_operands(part)])
        ]

    def types(self) -> list[Descriptor]:
        return [weak(INT)] * sum(step.operands.count(SLOT) for step in self._steps)

    def steps(self, integers: Iterator[Value]) -> tuple[ViewStep, ...]:
        """The view of this form with the next of these integers."""
        return tuple(step._replace(operands=fill(step.operands, integers)) for step in self._steps)


def common_key(keys: Sequence[Key]) -> Key:
    """The least general key that fits these, which keep the same axes."""
    return tuple(entries[0] if len(set(entries)) == 1 else open_entry(entries) for entries in zip(*keys, strict=True))


def open_entry(entries: Sequence[Any]) -> Any:
    """The entry without constants that can stand for any of these, or for one after the other."""
    if type(entries[-1]) is not tuple:
        return SLOT
    return BOUNDS if all(step is None for _, _, step in entries) else _STRIDED


def _with_open_operands(step: ViewStep) -> ViewStep:
    """The positions of an argument that overlaps another say which argument it is, so they are never joined."""
    return step if step.op is gather else step._replace(operands=_slots(len(step.operands)))


def _slots(count: int) -> tuple[Any, ...]:
    return (SLOT,) * count


def _skeleton(part: _Selection | ViewStep) -> Any:
    if isinstance(part, _Selection):
        return len(part.chains), *part.axes
    return part.op, _with_open_operands(part).operands, repr(part.attrs)


def _size_of(array: Symbolic, axis: int) -> Any:
    return dim if isinstance(dim := array.type.shape[axis], int) else size(array, axis=axis)


class _Selection:
    """A run of indexing and transposing steps: the entries that each axis meets, and an order of the axes left."""

    def __init__(self, first: ViewStep) -> None:
        self.axes = list(range(len(first.attrs["axes" if first.op is transpose else "key"])))
        self.chains: list[list[Any]] = [[] for _ in self.axes]
        self.add(first)

    def add(self, step: ViewStep) -> None:
        if step.op is transpose:
            self.axes = [self.axes[axis] for axis in step.attrs["axes"]]
            return
        entries = dict(zip(self.axes, fill(step.attrs["key"], step.operands), strict=True))
        for axis, entry in entries.items():
            self.chains[axis] += [entry] * (entry != ALL)
        self.axes = [axis for axis, entry in entries.items() if type(entry) is tuple]

    def key(self) -> Key:
        return tuple(_with_slots(c[0]) if len(c) == 1 else open_entry(c) if c else ALL for c in self.chains)

    def steps(self, key: Key) -> list[ViewStep]:
        """There is at least one, since `x.T.T` is still another object than `x`."""
        axes = tuple(map(sorted(self.axes).index, self.axes))
        operands = _slots(sum(_parts(entry).count(SLOT) for entry in key))
        indexing = ViewStep(index, operands, {"key": key, **({} if axes else {"view": True})})
        transposing = ViewStep(transpose, (), {"axes": axes})
        if all(entry == ALL for entry in key):
            return [transposing]
        return [indexing] if self.axes == sorted(self.axes) else [indexing, transposing]

    def integers(self, key: Key, size_of: SizeOf) -> list[Any]:
        found = []
        for axis, (chain, entry) in enumerate(zip(self.chains, key, strict=True)):
            if len(chain) == 1 and _with_slots(chain[0]) == entry:
                found += [weak_int(part) for part in _parts(chain[0]) if isinstance(part, Value)]
            elif entry != ALL:
                found += self._composed(axis, size_of)[: _parts(entry).count(SLOT)]
        return found

    def size_after(self, size_of: SizeOf, axis: int) -> Any:
        axis = self.axes[axis]
        return SliceIndices.of(self._composed(axis, size_of), size_of(axis)).length

    def _composed(self, axis: int, size_of: SizeOf) -> tuple[Any, ...]:
        """The start, stop and step of all that an axis meets. A position is the start."""
        slices = map(_as_slice, self.chains[axis] or [ALL])
        return functools.reduce(lambda outer, inner: subslice(size_of(axis), *outer, *inner), slices)


def _parts(entry: Any) -> tuple[Any, ...]:
    return entry if type(entry) is tuple else (entry,)


def _with_slots(entry: Any) -> Any:
    return tuple(map(_with_slots, entry)) if type(entry) is tuple else SLOT if isinstance(entry, Value) else entry


def _as_slice(entry: Any) -> tuple[Any, ...]:
    """A key's entry as three integers. A position is the slice that starts there."""
    parts = entry if type(entry) is tuple else (entry, None, None)
    start, stop, step = (weak_int(part) if isinstance(part, Value) else part for part in parts)
    step = 1 if step is None else step
    start = (step < 0) * -1 if start is None else start
    return start, MAX_INT * (1 - 2 * (step < 0)) if stop is None else stop, step
