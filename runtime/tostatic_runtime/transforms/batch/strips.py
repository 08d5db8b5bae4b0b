"""Strip-mining: batches a few rows at a time, where all of them at once would take too much memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...analysis.cost import grows_as_fast, likely_size
from ...ir import INT, SAFEPOINT, WHILE, Block, Cost, Dim, Kind, Loop, Value, sizes
from ...ops.primitives.conversion import cast
from ...ops.primitives.lists import list_attrs, list_concatenate, list_new, list_put
from ...ops.primitives.shapes import iota
from ...ops.staging.symbolic import Symbolic
from .batcher import Batcher
from .row_loop import declare_shape, dim_of, length_of, stacked_type, symbols_in, symbols_of

_MOST_BYTES = 2**24  # of one temporary, unless it is not much larger than the arguments and the results
_MOST_GROWTH = 4
_LIKELY_ITERATIONS = 256


def _bytes(value: Value) -> Dim:
    return value.type.dtype.itemsize * sizes.product(value.type.shape)


def _repeats(loops: Sequence[Loop], outer: set[sizes.Atom]) -> Dim:
    """The iterations of a nest. Those that the `outer` sizes do not decide are guessed once, for the whole nest."""
    limits = (loop.limit.type.known for loop in loops if loop.is_counted)
    counts = [limit for limit in limits if limit is not None and symbols_of(limit) <= outer]
    return sizes.product(counts) * (_LIKELY_ITERATIONS if len(counts) < len(loops) else 1)


def _temporaries(body: Block, is_batched: Callable[[Value], bool]) -> Iterator[Dim]:
    """The bytes that each batched array or tensor array takes for one row."""
    outer, waiting = symbols_in(body.free_values()), [(node, list[Loop]()) for node in body.nodes]
    while waiting:
        node, loops = waiting.pop()
        if node.op is list_put and is_batched(node.output):
            yield _bytes(node.inputs[-1]) * _repeats(loops, outer)
        elif node.op.cost is not Cost.FREE or any(map(is_batched, node.inputs[1:])):  # a view for each row is a copy
            yield from (_bytes(value) for value in node.outputs if is_batched(value) and value.type.kind is Kind.ARRAY)
        inside = [*loops, Loop(node)] if node.op is WHILE else loops
        waiting += ((inner, inside) for block in node.blocks for inner in block.nodes)


def rows_per_strip(body: Block, count: Value, is_batched: Callable[[Value], bool]) -> Any:
    """An int or a staged one; or None if all the rows may be one batch."""
    arguments = (value for node in body.nodes if body.args[0] in node.inputs for value in node.outputs)
    given = sum(map(_bytes, [*arguments, *body.yields]))
    found = set(_temporaries(body, is_batched)).difference(map(_bytes, body.yields))
    large = {each for each in found if not grows_as_fast(_MOST_GROWTH * given, each)}
    if all(isinstance(total := each * dim_of(count), int) and total <= _MOST_BYTES for each in large):
        return None
    outer, largest = body.free_values(), 1
    for each in sorted(large, key=str):
        exact = length_of(each, outer)
        largest = _larger(largest, likely_size(each) if exact is None else exact)
    return _larger(_MOST_BYTES // largest, 1)


def _larger(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else cast(np.maximum(a, b), dtype=INT, kind=Kind.WEAK)


def in_strips(batcher: Batcher, body: Block, count: Value, strip: Any) -> list[Value]:
    """The stacked results of a row function, for `strip` rows at a time."""
    total: Any = Symbolic(count)

    def step(k: Any, *parts: Symbolic) -> list[Any]:
        batcher.checked = False
        batcher.emit(SAFEPOINT, [], {})
        first = k * strip
        stacks = batcher.rows(body, first, iota(np.minimum(strip, total - first)).shape[0])
        batcher.checked = False
        return [list_put(items, k, stack) for items, stack in zip(parts, stacks, strict=True)]

    starts = [list_new(**list_attrs(stacked_type(value.type, sizes.RAGGED))) for value in body.yields]
    joined = [list_concatenate(parts).value for parts in batcher.repeat((total - 1) // strip + 1, starts, step)]
    shapes = ([dim_of(count), *new.type.shape[1:]] for new in joined)
    return list(map(declare_shape, joined, shapes))
