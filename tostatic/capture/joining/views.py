"""Views that stay views across a join, such as `row = m[i] if c else m[j]`, so that a later write reaches their base.

That takes a branch at each use of a variable that may be views of several shapes. So views are first merged like any
arrays, and are kept only if a write then makes a conflict.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tostatic_runtime.ir import BOOL, Block, Descriptor, Value, weak
from tostatic_runtime.ops.symbolic import Symbolic

from ..state.aliases import Step
from ..state.arrays import Buffer, Traced, handle
from ..state.layouts import merged_layout
from ..state.trace import Trace, current
from ..state.values import Conflict
from .patterns import Pattern, Roots, Side, placeholder

_MOST_STEPS = 4  # `rest = rest[1:]` in a loop has no last form


def view_family(value: Any, start: int) -> Hashable | None:
    """For a view of an array that is older than `start`: what it shares with views that differ in integers alone."""
    if not (isinstance(value, Traced) and 0 < len(value.steps) <= _MOST_STEPS and value.buffer.born < start):
        return None
    return value.buffer, tuple((step.op, repr(step.attrs)) for step in value.steps)


def operands_of(view: Traced) -> list[Symbolic]:
    return [Symbolic(operand) for step in view.steps for operand in step.operands]


def merged(value: Any) -> Any:
    """A view as an array that may share memory with its base, which joins with others into one."""
    if not (isinstance(value, Traced) and value.steps):
        return value
    buffer = Buffer(value.value, value.buffer.roots, layouts=value.layouts)
    buffer.shares(value.aliases)
    return Traced(buffer)


class JoinedView(Traced):
    """On a path where it does not exist its operands are placeholders, so it is computed only where it is read."""

    __slots__ = ("exists",)
    exists: Value

    def value_to_pass_on(self, state: Symbolic | Conflict) -> Value:
        trace = current()
        return trace.branch(self.exists, lambda: [self.value_given(state)], lambda: [placeholder(trace, self.type)])[0]

    def copy_where_it_exists(self) -> Traced:
        return handle(self.value_to_pass_on(self.buffer.state))


class View(Pattern):
    """Views of one family. Its children are the patterns of their operands."""

    def __init__(self, views: Sequence[Traced], family: Hashable, children: Sequence[Pattern]) -> None:
        self.buffer, self.steps, self.family, self.children = views[0].buffer, views[0].steps, family, children
        options = zip(*(view.layouts.options for view in views), strict=True)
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
        if isinstance(self.buffer.state, Conflict):
            return self.buffer.state
        steps = tuple(Step(op, tuple(next(operands) for _ in old), attrs) for op, old, attrs in self.steps)
        view = JoinedView(self.buffer, steps)
        view.exists, view.layouts = exists, self.layouts
        view.seen_state = None  # type: ignore[assignment]
        with current().inside(Block()):  # only for its type
            view.first_value = view.value
        return view
