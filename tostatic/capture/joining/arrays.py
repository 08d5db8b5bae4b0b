"""The pattern of an array: its elements, and the run-time bookkeeping of its layout and its aliases."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tostatic_runtime.ir import INT, Block, Descriptor, Value, array, sizes, weak
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.aliases import TRACKED_ALIASES, UNTRACKED, Alias, Aliases
from ..state.arrays import Traced, TracedBuffer, handle, layouts_of
from ..state.layouts import ArrayLayout, Layouts, looked_up, merged_layout
from ..state.trace import Trace, current
from ..state.values import Poison
from .folding import FoldedView, ViewForm
from .patterns import LeafPattern, Pattern, Roots, Side
from .views import Narrowed

Sample = tuple[Any, Side]
_MOST_PARTS, _MOST_OLD_BASES = 6, 16


def array_pattern(type: Descriptor, name: str, samples: Sequence[Sample], start: int, *, in_list: bool) -> Pattern:
    """The pattern for arrays that meet at a join. Whatever was born before `start` is visible on all paths."""
    tracks = TRACKED_ALIASES in current().specialised
    handles = [value for value, _ in samples if isinstance(value, Traced)]
    orders = _Orders([layouts_of(value) for value, _ in samples])
    if (tracks or not in_list) and all(not each.steps and each.buffer.identity is not None for each in handles):
        is_outer = len(handles) == len(samples) and all(each.buffer.is_outer for each in handles)
        return ArrayLeaf(type, name, orders, _WholeBuffer(is_outer))
    if tracks and not in_list and (narrowed := Narrowed.fitting(type, samples, start)):
        return narrowed
    return ArrayLeaf(type, name, orders, _AliasFamilies(samples, start) if tracks else _Memory())


class ArrayLeaf(LeafPattern):
    def __init__(self, type: Descriptor, name: str, orders: _Orders, memory: _Memory) -> None:
        super().__init__(type, is_state=False, name=name)
        self.orders, self.memory = orders, memory

    def types(self) -> list[Descriptor]:
        return [self.type, *self.orders.types(), *self.memory.types()]

    def signature(self) -> Hashable:
        return self.type, self.layout()

    def layout(self) -> Hashable:
        return super().layout(), self.orders.options, self.memory.signature()

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        (data,) = super()._flatten(trace, value, side)
        traced = value if isinstance(value, Traced) else handle(data)
        return [data, *self.orders.row(layouts_of(value)), *self.memory.row(trace, traced, side)]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        value = next(values)
        value.name = value.name or self.name
        buffer = TracedBuffer(value, roots.of(self), layouts=self.orders.build(values))
        self.memory.describe(buffer, values)
        return Traced(buffer)


class _Orders:
    """The layouts that meet at a join. If they have several axis orders, the program carries a tag."""

    def __init__(self, met: Sequence[Layouts]) -> None:
        by_order: dict[Hashable, list[ArrayLayout]] = defaultdict(list)
        for layout in (layout for each in met for layout in each.options):
            by_order[layout.order, layout.special_strides].append(layout)
        self.orders = sorted(by_order, key=repr)
        self.options = tuple(merged_layout(by_order[order]) for order in self.orders)

    def types(self) -> list[Descriptor]:
        return [weak(INT)] * (len(self.orders) > 1)

    def row(self, layouts: Layouts) -> list[Value]:
        if len(self.orders) == 1:
            return []
        table = [self.orders.index((layout.order, layout.special_strides)) for layout in layouts.options]
        return [looked_up(table, {layouts.which: len(table)} if layouts.which else {})]

    def build(self, values: Iterator[Value]) -> Layouts:
        inputs = None if len(self.options[0].order) > 1 else frozenset[Any]()
        return Layouts(self.options, next(values) if len(self.orders) > 1 else None, inputs)


class _Memory:
    """The alias information that a program carries with an array. This base class carries none."""

    def types(self) -> list[Descriptor]:
        return []

    def signature(self) -> Hashable:
        return None

    def row(self, trace: Trace, array: Traced, side: Side) -> list[Value]:
        return []

    def describe(self, buffer: TracedBuffer, values: Iterator[Value]) -> None:
        buffer.shares(UNTRACKED)


class _WholeBuffer(_Memory):
    """For an array that is a whole buffer on every path: the program carries that buffer's identity."""

    def __init__(self, is_outer: bool) -> None:
        self.is_outer = is_outer

    def types(self) -> list[Descriptor]:
        return [weak(INT)]

    def signature(self) -> Hashable:
        return self.is_outer

    def row(self, trace: Trace, array: Traced, side: Side) -> list[Value]:
        return [array.buffer.number(trace)]

    def describe(self, buffer: TracedBuffer, values: Iterator[Value]) -> None:
        buffer.identity, buffer.is_outer = next(values), self.is_outer


class _AliasFamily(NamedTuple):
    """Aliases with a common form, which may differ in their bases if those are younger than the join."""

    base: TracedBuffer | ArrayLeaf
    form: ViewForm

    def types(self) -> list[Descriptor]:
        return [*(() if isinstance(self.base, TracedBuffer) else self.base.types()), *self.form.types()]

    def signature(self) -> Hashable:
        return isinstance(self.base, Pattern) and self.base.signature(), self.form.keys


class _AliasFamilies(_Memory):
    """For an array that is a view on some paths: the program carries a tag, then a row for each alias family."""

    def __init__(self, samples: Sequence[Sample], start: int) -> None:
        trace = current()
        members: dict[Hashable, list[tuple[Alias, Side]]] = defaultdict(list)
        with trace.inside(Block()):  # a constant's node is not kept
            handles = [(value if isinstance(value, Traced) else handle(trace.lift(value)), s) for value, s in samples]
        met = [(alias, side) for value, side in handles for alias in value.aliases.options]
        old = {alias.base for alias, _ in met if alias and alias.base.born < start}
        # One that a write has poisoned on some path cannot be read after the join, so its elements are carried.
        old -= {base for base in old for _, s in samples if not base.path and isinstance(s.state_of(base), Poison)}
        self.old = old if len(old) <= _MOST_OLD_BASES else {base for base in old if base.path}
        for alias, side in met:
            key = self._key(alias, side)
            members[key] += [(alias, side)] if alias and key else []
        self.families = {key: self._family(aliases) for key, aliases in members.items()}

    def _key(self, alias: Alias | None, side: Side) -> Hashable:
        """The key of an alias's family. None if it cannot be tracked."""
        if alias is None or not isinstance(state := side.state_of(alias.base), Symbolic):
            return None
        skeleton = FoldedView(alias.steps).skeleton
        base = alias.base if alias.base in self.old else (state.dtype, state.ndim)
        return (base, skeleton) if len(skeleton) <= _MOST_PARTS else None

    def _family(self, members: Sequence[tuple[Alias, Side]]) -> _AliasFamily | None:
        if not members:
            return None
        base, form = members[0][0].base, ViewForm([FoldedView(alias.steps) for alias, _ in members])
        if base in self.old:
            return _AliasFamily(base, form)
        types = [side.state_of(alias.base).type for alias, side in members]
        orders = _Orders([alias.base.layouts for alias, _ in members])
        identity = _WholeBuffer(all(alias.base.is_outer for alias, _ in members))
        return _AliasFamily(ArrayLeaf(array(types[0].dtype, joined_shape(types)), "", orders, identity), form)

    def types(self) -> list[Descriptor]:
        return [weak(INT), *(type for family in self.families.values() if family for type in family.types())]

    def signature(self) -> Hashable:
        return tuple((key, family and family.signature()) for key, family in self.families.items())

    def row(self, trace: Trace, array: Traced, side: Side) -> list[Value]:
        options, which = array.aliases
        unread = functools.cache(trace.placeholder)
        blank = [list(map(unread, family.types() if family else ())) for family in self.families.values()]

        def among(k: int) -> list[Value]:
            if which is None or k == len(options) - 1:
                return self._row_of(trace, options[k], side, blank)
            with trace.on_values():
                chosen = trace.lift(Symbolic(which) == k)
            return trace.branch(chosen, lambda: self._row_of(trace, options[k], side, blank), lambda: among(k + 1))

        return among(0)

    def _row_of(self, trace: Trace, alias: Alias | None, side: Side, blank: Sequence[Sequence[Value]]) -> list[Value]:
        own, parts = list(self.families).index(key := self._key(alias, side)), list(blank)
        if alias and (family := self.families[key]):
            integers = FoldedView(alias.steps).integers(trace, side.state_of(alias.base), family.form.keys)
            parts[own] = [*_base_row(trace, family.base, alias.base, side), *integers]
        return [trace.const(own), *itertools.chain.from_iterable(parts)]

    def describe(self, buffer: TracedBuffer, values: Iterator[Value]) -> None:
        which, roots = next(values), Roots(buffer.roots)
        options: list[Alias | None] = []
        for family in self.families.values():
            if family is None:
                options.append(None)
                continue
            base = family.base if isinstance(family.base, TracedBuffer) else family.base.build(values, roots).buffer
            options.append(Alias(base, family.form.steps(values)))
        buffer.shares(Aliases(options, which))


def _base_row(trace: Trace, pattern: TracedBuffer | ArrayLeaf, base: TracedBuffer, side: Side) -> list[Value]:
    if isinstance(pattern, TracedBuffer):
        return []
    return [side.state_of(base).value, *pattern.orders.row(base.layouts), base.number(trace)]


def joined_shape(types: Sequence[Descriptor]) -> tuple[sizes.Dim, ...]:
    """The shape that fits arrays of all these types: it keeps only the fixed sizes that they agree on."""
    dims = zip(*(type.shape for type in types), strict=True)
    return tuple(d[0] if isinstance(d[0], int) and len(set(d)) == 1 else sizes.RAGGED for d in dims)
