"""`ts.vmap` in a trace: takes the rows out of the arguments, and puts the stacks into the results."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.numpy.basics import refuse_unless

from ..boundary.environment import current_environment
from ..control.branches import cases, require
from ..semantics import calls, operands, sequences, unions
from ..semantics.provenance import adopted
from ..semantics.replacements import replaces
from ..state.arrays import Traced, TracedBuffer, eager_type, handle
from ..state.forms import DICTS, container_parts
from ..state.trace import Unreachable, current
from ..state.values import Poison, TaggedUnion
from ..static_callable import Transform
from .batching import NO_ROWS, map_rows, options_in
from .stack_layouts import RowLayouts


class _Nest(NamedTuple):
    """The leaves of nested containers that have an axis, and how to put others in their places."""

    leaves: list[Any]
    axes: list[int | None]
    build: Callable[[Iterator[Any]], Any]


@replaces(Transform.VMAP)
def vmap(fn: Any, in_axes: Any, out_axes: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(in_axes, list | tuple) and len(in_axes) != len(args):
        raise ValueError(f"vmap has {len(in_axes)} in_axes, but got {len(args)} positional arguments")
    given = _flatten((args, kwargs), (in_axes, 0), "in_axes")
    return _with_settled(given.leaves, lambda arrays: _mapped(fn, given._replace(leaves=arrays), out_axes))


def _with_settled(values: list[Any], use: Callable[[list[Any]], Any]) -> Any:
    """`use(values)`, in a branch for each option of those whose type depends on the path."""
    for k, value in enumerate(values):
        if isinstance(value, TaggedUnion | Poison):
            return cases(value, lambda option, k=k: _with_settled([*values[:k], option, *values[k + 1 :]], use))  # type: ignore[misc]
    return use(values)


def _mapped(fn: Any, given: _Nest, out_axes: Any) -> Any:
    axes = list(map(_input_axis, given.leaves, given.axes))
    count, results, layouts = _row_count(given.leaves, axes), list[_Nest](), defaultdict[int, RowLayouts](RowLayouts)
    viewed = list[int]()  # the arguments of whose rows a result is a view, when the row is first traced
    states = [x.buffer.state for x in given.leaves]

    def row(i: Any) -> list[Any]:
        with current().unchecked():
            rows = [x[(*[slice(None)] * axis, i)] for x, axis in zip(given.leaves, axes, strict=True)]
        args, kwargs = given.build(iter(rows))
        results.append(_flatten(calls.invoke(fn, *args, **kwargs), out_axes, "out_axes"))
        leaves = results[-1].leaves
        if len(results) == 1:
            viewed.extend(k for k, own in enumerate(rows) if any(_is_view_of(leaf, own) for leaf in leaves))
        rows = [rows[k] for k in viewed]
        items = [x for k, leaf in enumerate(leaves) for x in (_as_item(leaf, rows), layouts[k].tag(leaf))]
        return [*items, *(handle(own.value) for own in rows)]

    stacks = map_rows(count, row, may_be_empty=False)
    for k in reversed(viewed):
        as_returned, x = stacks.pop(), given.leaves[k]
        if x.buffer.state is not states[k]:
            _refuse_later_writes(as_returned, np.moveaxis(x, axes[k], 0))
    return results[-1].build(map(_placed, stacks[::2], results[-1].axes, layouts.values(), stacks[1::2]))


def _flatten(tree: Any, axes: Any, name: str) -> _Nest:
    """`axes` is an axis or None for all of `tree`, or else a container like it. An argument with None is no leaf."""
    is_result, axes = name == "out_axes", _as_axes(axes, name)
    tree = _without_none(tree) if is_result else current_environment().resolved(tree)
    if tree is None or (axes is None and not (is_result and (_is_nest(tree) or _is_numeric(tree)))):
        return _Nest([], [], lambda _: tree)
    if not (_is_nest(tree) or _is_nest(axes)):
        return _Nest([tree], [axes], next)
    if is_result and not _is_nest(axes) and _is_long_list(tree):
        axis = axes if axes is None or axes < 0 else axes + 1
        return _Nest([operands.as_array(tree)], [axis], lambda new: calls.invoke(type(tree), next(new)))
    each = _in_order_of(tree, axes, name) if _is_nest(axes) else itertools.repeat(axes)
    form, children = _parts(tree)
    nests = list(map(_flatten, children, each, itertools.repeat(name)))
    leaves, found = [x for nest in nests for x in nest.leaves], [axis for nest in nests for axis in nest.axes]
    if not (leaves or is_result):
        return _Nest([], [], lambda _: tree)
    return _Nest(leaves, found, lambda new: adopted(form.make([nest.build(new) for nest in nests])))


def _as_axes(axes: Any, name: str) -> Any:
    axes = current_environment().resolved(axes)
    if axes is None or _is_nest(axes):
        return axes
    if isinstance(axes, bool) or not isinstance(axes, int | np.integer | Traced):
        raise TypeError(f"{name} must hold ints and None, in tuples, lists and dicts, not a {type(axes).__name__}")
    return operator.index(axes)


def _is_long_list(value: Any) -> bool:
    """Whether it is a list or a tuple of numbers or of arrays, whose length only the running program knows."""
    return type(value) is not deque and sequences.has_segment(value) and _is_numeric(sequences.packed(value).at(0))


def _is_nest(value: Any) -> bool:
    return isinstance(value, tuple) or type(value) in (list, deque, *DICTS)


def _is_numeric(value: Any) -> bool:
    return all(map(unions.is_numeric, options_in(value)))


def _parts(nest: Any) -> tuple[Any, Sequence[Any]]:
    sequences.check_readable(nest)
    parts = container_parts(nest)
    if parts is None or parts[0].is_table or sequences.has_segment(nest):
        raise UnsupportedError(
            f"vmap needs to know the items of this {type(nest).__name__}, and only the running program does.",
            "make it an array with `np.array` or `np.stack`.",
            values=tuple(each.length for each in nest if hasattr(each, "columns")),
        )
    return parts


def _in_order_of(tree: Any, axes: Any, name: str) -> Sequence[Any]:
    """The items of a container of axes, one for each child of `tree`."""
    (own, items), (form, children) = _parts(axes), _parts(tree if _is_nest(tree) else ())
    is_alike = _is_nest(tree) and isinstance(tree, dict) == isinstance(axes, dict)
    if not (is_alike and len(items) == len(children) and set(own.keys) == set(form.keys)):
        raise ValueError(f"{name} has {_described(axes)} where the value is {_described(tree)}")
    return [items[own.keys.index(key)] for key in form.keys] if form.keys else items


def _described(value: Any) -> str:
    size = (
        f" with the keys {list(value)}" if isinstance(value, dict) else f" of {len(value)}" if _is_nest(value) else ""
    )
    return f"a {eager_type(value).__name__}{size}"


def _without_none(result: Any) -> Any:
    """A result that is None on some paths only cannot be stacked, which is an error if such a path is taken."""

    def unless_none(option: Any) -> Any:
        if option is None:
            cure = "return a number or an array on every path."
            current().raise_when_reached(UnsupportedError("This row gives None, where others may give a value.", cure))
            raise Unreachable
        return option

    result = current_environment().resolved(result)
    is_mixed = isinstance(result, TaggedUnion) and any(option is None for option in result.options)
    return cases(result, unless_none) if is_mixed or isinstance(result, Poison) else result


def _input_axis(x: Any, axis: Any) -> int:
    if not (isinstance(x, Traced) and x.ndim):
        raise ValueError(
            f"vmap cannot take rows of a {eager_type(x).__name__}. Pass an array that has axes, or set its in_axes "
            "to None. Tuples, lists and dicts are containers, whose items are each mapped."
        )
    return normalize_axis_index(axis, x.ndim, "in_axes")


def _row_count(arrays: Sequence[Traced], axes: Sequence[int]) -> Any:
    if not arrays:
        raise ValueError("vmap needs at least one array whose in_axes is not None")
    count, *others = (x.shape[axis] for x, axis in zip(arrays, axes, strict=True))
    for other in others:
        require(other == count, ValueError, "vmap got axes of different sizes to map over: ", count, " and ", other)
    require(count > 0, ValueError, NO_ROWS)
    return count


def _as_item(result: Any, rows: Sequence[Traced]) -> Any:
    if not _is_numeric(result):
        raise UnsupportedError(
            f"vmap stacks numbers and arrays, and this result is a {eager_type(result).__name__}.",
            "return those, in tuples, lists and dicts.",
        )
    # A write to a later row leaves this one alone. Capture could not prove that of a view, so the program checks it.
    return handle(result.value) if any(_is_view_of(result, row) for row in rows) else result


def _is_view_of(result: Any, row: Traced) -> bool:
    shares_memory = isinstance(result, Traced) and bool(row.ndim) and result.buffer is row.buffer
    return shares_memory and result.steps[: len(row.steps)] == row.steps


def _are_equal(a: Any, b: Any) -> Any:
    return np.all((a == b) | ((a != a) & (b != b)))


def _refuse_later_writes(as_returned: Any, now: Any) -> None:
    cause = "vmap's function returns a view of its row, and a later row writes to that."
    refuse_unless(_are_equal(as_returned, now), cause, "return a `.copy()` of it.", UnsupportedError)


def _placed(stack: Any, axis: int | None, layouts: RowLayouts, tags: Any) -> Any:
    """A stack with its rows on this axis; or with None, the one value that all its rows have."""
    if isinstance(stack, TaggedUnion):
        return TaggedUnion(stack.which, [_placed(option, axis, layouts, tags) for option in stack.options])
    if axis is None:
        first, message = stack[0], "vmap has None for the out_axes of a result that differs from row to row"
        require(_are_equal(stack, first), ValueError, message)
        return handle(first.value)
    axis = normalize_axis_index(axis, stack.ndim, "out_axes")
    value = np.moveaxis(stack, 0, axis).value if axis else stack.value
    return Traced(TracedBuffer(value, layouts=layouts.stacked(tags, axis, value.type.shape)))
