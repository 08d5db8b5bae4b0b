"""Views that stay views across a join, such as `row = m[i] if c else m[j]`, so that a later write reaches their base.

That takes a branch at each use of a variable that may be views of several shapes. So views are first merged like any
arrays, and are kept only if a write then makes poison.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tostatic_runtime.ir import BOOL, INT, Block, Descriptor, Value, sizes, weak
from tostatic_runtime.ops.primitives.indexing import ALL, SLOT, index
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.aliases import Aliases, ViewStep
from ..state.arrays import Traced, TracedBuffer, handle, view
from ..state.layouts import Layouts, merged_layout
from ..state.trace import Trace, current
from ..state.values import Poison
from .folding import BOUNDS, FoldedView, ViewForm, open_entry
from .patterns import Pattern, Roots, Side

_MOST_PARTS = 4  # `a = a.reshape(2, -1)[::-1]` in a loop has no last form
_NARROWED = "narrowed views"  # a choice that capture takes back if the code needs their sizes or strides
_SMALL = 1024  # elements


def view_family(value: Any, start: int) -> Hashable | None:
    """A key that is equal for views with a common form. None unless the base is older than `start`."""
    if not (isinstance(value, Traced) and value.steps and value.buffer.born < start):
        return None
    folded = FoldedView(value.steps)
    if len(folded.parts) > _MOST_PARTS:
        return None
    orders = tuple((layout.order, layout.special_strides) for layout in value.layouts.options)
    return value.buffer, folded.skeleton, orders, _NARROWED in current().specialised and folded.keys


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
        return trace.branch(self.exists, lambda: [self.value_given(state)], lambda: [trace.placeholder(self.type)])[0]

    def copy_where_it_exists(self) -> Traced:
        return handle(self.value_to_pass_on(self.buffer.state))


class ViewPattern(Pattern):
    """Views of one family. The program carries whether there is one, and its integers.

    Fixed bounds that all of them share stay fixed, and so do the sizes that follow.
    """

    can_flatten_absent = True

    def __init__(self, views: Sequence[Traced], family: Hashable) -> None:
        self.buffer, self.family = views[0].buffer, family
        folded = [FoldedView(each.steps) for each in views]
        self.form = ViewForm(folded)
        if any(each.keys != self.form.keys for each in folded):
            current().speculated.add(_NARROWED)
        options = zip(*(each.layouts.options for each in views), strict=True)
        self.layouts = views[0].layouts._replace(options=tuple(map(merged_layout, options)))

    def types(self) -> list[Descriptor]:
        return [weak(BOOL), *self.form.types()]

    def signature(self) -> Hashable:
        return self.family, self.form.keys, self.layouts.options

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        exists = value.exists if isinstance(value, JoinedView) else trace.const(True)
        return [exists, *FoldedView(value.steps).integers(trace, side.state_of(self.buffer), self.form.keys)]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        exists, steps = next(values), self.form.steps(values)
        if isinstance(self.buffer.state, Poison):
            return self.buffer.state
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
        keys = [FoldedView(value.steps).only_key(buffer.form[1]) for value, _ in samples]
        if None in keys:
            return None
        key = tuple(map(_common_entry, zip(*keys, strict=True)))
        return cls(buffer, key) if None not in key and BOUNDS in key and _may_lose_sizes(type) else None

    def types(self) -> list[Descriptor]:
        return [weak(BOOL), *[weak(INT)] * (1 + self.key.count(SLOT) + 2 * self.key.count(BOUNDS))]

    def signature(self) -> Hashable:
        return self.buffer, self.key

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        is_joined = isinstance(value, JoinedView)
        row = [value.exists if is_joined else True, is_joined and value.is_whole or int(not value.steps)]
        steps = value.steps or [ViewStep(index, (), {"key": (ALL,) * len(self.key)})]
        return [*map(trace.lift, row), *FoldedView(steps).integers(trace, side.state_of(self.buffer), [self.key])]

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


def _common_entry(entries: Sequence[Any]) -> Any:
    """The entry of a key that can stand for each of these, or None."""
    if len({type(entry) is tuple for entry in entries}) > 1:
        return None
    common = ALL if set(entries) == {ALL} else open_entry(entries)
    return common if common in (ALL, BOUNDS, SLOT) else None
