"""Views that stay views across a join, such as `row = m[i] if c else m[j]`, so that a later write reaches their base.

That takes a branch at each use of a variable that may be views of several shapes. So views are first merged like any
arrays, and are kept only if a write then makes poison.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tostatic_runtime.ir import BOOL, INT, MAX_INT, Block, Descriptor, Value, sizes, weak
from tostatic_runtime.ops.primitives.indexing import ALL, SLOT, fill, gather, index
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.aliases import Aliases, ViewStep, folded
from ..state.arrays import Traced, TracedBuffer, handle, view
from ..state.layouts import Layouts, merged_layout
from ..state.trace import Trace, current
from ..state.values import Poison
from .patterns import Pattern, Roots, Side, placeholder

_MOST_STEPS = 4  # `rest = rest[1:]` in a loop has no last form
_BOUNDS = (SLOT, SLOT, None)
_NARROWED = "narrowed views"  # a choice that capture takes back if the code needs their sizes
_SMALL = 1024  # elements


def view_family(value: Any, start: int) -> Hashable | None:
    """A key that is equal for views which differ only in integers. None unless the base is older than `start`."""
    if not (isinstance(value, Traced) and 0 < len(value.steps) <= _MOST_STEPS and value.buffer.born < start):
        return None
    return value.buffer, tuple((step.op, repr(step.attrs), *_fixed_operands(step)) for step in value.steps)


def _fixed_operands(step: ViewStep) -> tuple[Value, ...]:
    """The positions of an argument that overlaps another. They say which argument it is, so they are never joined."""
    return step.operands if step.op is gather else ()


def operands_of(array: Traced) -> list[Symbolic]:
    return [Symbolic(operand) for step in array.steps if not _fixed_operands(step) for operand in step.operands]


def merged(value: Any) -> Any:
    """A view as a buffer of its own that may alias its base, so that it can join with any other array."""
    if not (isinstance(value, Traced) and value.steps):
        return value
    buffer = TracedBuffer(value.value, value.buffer.roots, layouts=value.layouts)
    buffer.shares(value.aliases)
    return Traced(buffer)


class JoinedView(Traced):
    """A view after a join. It is computed lazily, since its operands are placeholders on paths where it is absent."""

    __slots__ = ("exists", "is_whole")

    def __init__(self, buffer: TracedBuffer, steps: tuple[ViewStep, ...], exists: Value, layouts: Layouts) -> None:
        super().__init__(buffer, steps)
        self.exists, self.layouts = exists, layouts
        self.is_whole: Value | None = None  # 1 on the paths where it is its buffer's own array
        self.seen_state = None  # type: ignore[assignment]
        with current().inside(Block()):  # only for its type
            self.first_value = self.value

    @property
    def aliases(self) -> Aliases:
        as_view = super().aliases
        if self.is_whole is None or as_view.which:
            return as_view
        return Aliases([*as_view.options, *self.buffer.aliases.options], self.is_whole)

    def value_to_pass_on(self, state: Symbolic | Poison) -> Value:
        if state is self.seen_state:
            return self.first_value
        trace = current()
        return trace.branch(self.exists, lambda: [self.value_given(state)], lambda: [placeholder(trace, self.type)])[0]

    def copy_where_it_exists(self) -> Traced:
        return handle(self.value_to_pass_on(self.buffer.state))


class ViewPattern(Pattern):
    """Views of one family. Its children are the patterns of their operands."""

    def __init__(self, views: Sequence[Traced], family: Hashable, children: Sequence[Pattern]) -> None:
        self.buffer, self.steps, self.family, self.children = views[0].buffer, views[0].steps, family, children
        options = zip(*(each.layouts.options for each in views), strict=True)
        self.layouts = views[0].layouts._replace(options=tuple(map(merged_layout, options)))

    def types(self) -> list[Descriptor]:
        return [weak(BOOL), *super().types()]

    def signature(self) -> Hashable:
        return self.family, self.layouts.options, super().signature()

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        pairs = zip(self.children, operands_of(value), strict=True)
        exists = value.exists if isinstance(value, JoinedView) else trace.const(True)
        return [exists, *(flat for child, operand in pairs for flat in child.flatten(trace, operand, side))]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        exists = next(values)
        operands = iter([child.build(values, roots).value for child in self.children])
        if isinstance(self.buffer.state, Poison):
            return self.buffer.state
        steps = tuple(
            step._replace(operands=_fixed_operands(step) or tuple(next(operands) for _ in step.operands))
            for step in self.steps
        )
        return JoinedView(self.buffer, steps, exists, self.layouts)


class Narrowed(Pattern):
    """The pattern for slices of one older buffer. It carries their bounds, which saves a copy in each iteration."""

    def __init__(self, buffer: TracedBuffer, key: tuple[Any, ...]) -> None:
        self.buffer, self.key = buffer, key

    @classmethod
    def fitting(cls, type: Descriptor, samples: Sequence[tuple[Any, Side]], start: int) -> Narrowed | None:
        buffer, *others = {getattr(value, "buffer", None) for value, _ in samples}
        if others or buffer is None or buffer.born >= start or not type.ndim:
            return None
        with current().inside(Block()):
            keys = [_folded_key(value, side) for value, side in samples]
        if None in keys:
            return None
        key = tuple(map(_common_entry, zip(*keys, strict=True)))
        return cls(buffer, key) if None not in key and _BOUNDS in key and _may_lose_sizes(type) else None

    def types(self) -> list[Descriptor]:
        return [weak(BOOL), *[weak(INT)] * (1 + self.key.count(SLOT) + 2 * self.key.count(_BOUNDS))]

    def signature(self) -> Hashable:
        return self.buffer, self.key

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        is_joined = isinstance(value, JoinedView)
        row = [value.exists if is_joined else True, is_joined and value.is_whole or int(not value.steps)]
        for wanted, entry in zip(self.key, _folded_key(value, side) or (), strict=True):
            if wanted == _BOUNDS:
                row += [0 if entry[0] is None else entry[0], MAX_INT if entry[1] is None else entry[1]]
            elif wanted == SLOT:
                row.append(entry)
        return list(map(trace.lift, row))

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        exists, is_whole, *operands = itertools.islice(values, len(self.types()))
        if isinstance(self.buffer.state, Poison):
            return self.buffer.state
        step = ViewStep(index, tuple(operands), {"key": self.key})
        joined = JoinedView(self.buffer, (step,), exists, self.buffer.layouts)
        joined.layouts = view(Traced(self.buffer), [step], joined.first_value).layouts
        joined.is_whole = None if SLOT in self.key else is_whole
        return joined


def _may_lose_sizes(type: Descriptor) -> bool:
    """Whether to carry bounds, which makes sizes run-time ones. For a small array, static sizes are worth a copy."""
    trace, size = current(), sizes.product(type.shape)
    if _NARROWED in trace.specialised or (isinstance(size, int) and size <= _SMALL):
        return False
    trace.speculated.add(_NARROWED)
    return True


def _folded_key(array: Traced, side: Side) -> tuple[Any, ...] | None:
    """The one index, with values for its integers, that takes a view from its buffer."""
    if any(step.op is gather for step in array.steps):  # an argument that overlaps another
        return None
    base = side.state_of(array.buffer).value
    steps = folded(current(), base, array.steps)
    if len(steps) > 1 or any(step.op is not index or None in step.attrs["key"] for step in steps):
        return None
    return fill(steps[0].attrs["key"], steps[0].operands) if steps else (ALL,) * base.type.ndim


def _common_entry(entries: Sequence[Any]) -> Any:
    """The entry of a key that can stand for each of these, or None."""
    if all(isinstance(entry, Value) for entry in entries):
        return SLOT
    if not all(type(entry) is tuple and entry[2] is None for entry in entries):
        return None
    return ALL if all(entry == ALL for entry in entries) else _BOUNDS
