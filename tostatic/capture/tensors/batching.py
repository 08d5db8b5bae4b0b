"""Stages a function of a row's index for every row, and stacks its results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.ir import SAFEPOINT, Block, DType, Kind, Value, loop_block
from tostatic_runtime.ops.numpy.basics import as_size
from tostatic_runtime.ops.primitives.conversion import cast, track
from tostatic_runtime.ops.primitives.shapes import filled
from tostatic_runtime.transforms.batch.mapping import batch_rows
from tostatic_runtime.transforms.batch.row_loop import length_of, stack_rows

from ..boundary.tracer import covering_of
from ..control.branches import RAISED, cases, require, trace_block
from ..control.loops import PythonLoop
from ..joining.scalars import descriptor_of
from ..semantics import calls, sequences, unions
from ..state.arrays import Traced, handle
from ..state.storage import new
from ..state.trace import Trace, Unreachable, current
from ..state.values import TaggedUnion

Row = Callable[[Any], Sequence[Any]]
NO_ROWS = "need at least one array to stack"


def map_rows(count: Any, row: Row, *, may_be_empty: bool = True) -> list[Any]:
    """`np.stack([row(i)[k] for i in range(count)])` for each `k`. With no rows, the stacks are empty.

    `row` is traced once, unless it writes to something older than itself. Then its rows depend on each other.
    """
    trace, count = current(), as_size(count)
    trace.emit(SAFEPOINT, [], {})  # so that a pad with the present state covers the rows
    with trace.transaction(staged=True, block=(body := loop_block([]))) as transaction:
        trace.begin_iteration()
        traced = trace_block(trace, lambda: list(map(_in_each_form, row(handle(body.args[0])))))
    results = [] if traced is RAISED else traced
    if any(key != trace.clock_field.key for key in transaction.finals):
        stacks = _in_turn(count, row, len(results))
    else:
        body.yields = [value for forms in results for value in forms]
        found = iter(_stacks(trace, body, count) if may_be_empty else _filled_stacks(trace, body, count))
        stacks = [_narrowest([handle(next(found)) for _ in forms]) for forms in results]
    if traced is RAISED:
        trace.raise_when_reached(ValueError(NO_ROWS))
        raise Unreachable
    return stacks


def _in_turn(count: Any, row: Row, width: int) -> list[Any]:
    """The loop as a user would write it."""
    columns = [new([]) for _ in range(width)]

    def iteration(i: Any) -> None:
        if len(items := row(i)) != width:
            raise ValueError("the rows give different numbers of arrays")
        for column, item in zip(columns, items, strict=True):
            sequences.append(column, item)

    PythonLoop(row.__code__, iteration, lambda i: True, count).run()
    return [calls.invoke(np.stack, column) for column in columns]


def _stacks(trace: Trace, body: Block, count: Any) -> list[Value]:
    types, outer = [value.type for value in body.yields], body.free_values()

    def empty() -> list[Value]:
        with trace.on_values(), trace.unchecked():
            shapes = ([length_of(dim, outer) for dim in type.shape] for type in types)
            lengths = ([count, *(0 if n is None else n for n in shape)] for shape in shapes)
            zeros = (filled(0, type.dtype, shape) for type, shape in zip(types, lengths, strict=True))
            return [track(x, tracking=type.tracking).value for x, type in zip(zeros, types, strict=True)]

    if isinstance(count, int):
        return _filled_stacks(trace, body, count) if count else empty()
    return trace.branch(trace.lift(count > 0), lambda: _filled_stacks(trace, body, count), empty)


def _filled_stacks(trace: Trace, body: Block, count: Any) -> list[Value]:
    rows, covering = trace.lift(count), covering_of(trace)
    if (batched := batch_rows(body, rows, cover := covering.present_pad())) is None:
        return stack_rows(trace, body, rows)
    trace.block.nodes += batched.nodes
    if cover in covering.covers and (copy := covering.present_pad()):  # batched code ends under a copy of that pad
        covering.covers[copy] = covering.covers[cover]
    return batched.yields


def options_in(value: Any) -> list[Any]:
    """What a value may be, on one path or another."""
    return [x for option in value.options for x in options_in(option)] if isinstance(value, TaggedUnion) else [value]


def _in_each_form(result: Any) -> list[Value]:
    """What to stack for one result. If its type depends on the path, the stack's depends on the paths of all rows.

    It then gives two values for each dtype and rank that the stack may have: itself in that form, and whether it fits.
    """
    result = unions.by_value(result)
    if not isinstance(result, TaggedUnion):
        return [current().lift(result)]
    own = {(type.dtype, type.ndim) for type in map(descriptor_of, options_in(result))}
    forms = own | {(np.promote_types(a, b), m) for (a, m), (b, n) in itertools.combinations(own, 2) if m == n}
    ordered = sorted(forms, key=lambda f: (f[1], sum(np.can_cast(other, f[0]) for other, _ in forms), f[0].num))
    return [current().lift(x) for form in ordered for x in cases(result, functools.partial(_in_form, *form))]


def _in_form(dtype: DType, ndim: int, option: Any) -> tuple[Any, bool]:
    type = descriptor_of(option)
    fits = type.ndim == ndim and bool(np.can_cast(type.dtype, dtype))
    item = option if fits else filled(0, dtype, option.shape if type.ndim == ndim > 0 else (1,) * ndim)
    return cast(item, dtype=dtype, kind=Kind.ARRAY if ndim else Kind.SCALAR), fits


def _narrowest(stacks: Sequence[Traced]) -> Any:
    """Of the stacks of `_in_each_form`, the first that every row fits."""
    if len(stacks) < 3:
        return stacks[0]
    options, fits = stacks[::2], np.stack([each.all() for each in stacks[1::2]])
    if len({option.ndim for option in options}) > 1:
        require(fits.any(), ValueError, "all input arrays must have the same shape")
    return TaggedUnion(as_size(fits.argmax()).value, options)
