"""Asks NumPy how it lays out a function's results, by running the function on small arrays in the same layouts.

No rule covers them all: `x[:, [0, 1]]` is in Fortran order, `np.take` of the same is not, and SciPy's vary.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.ir import Kind
from tostatic_runtime.ops.operands.operand import Flat, Operand, kind_of
from tostatic_runtime.ops.operands.queries import dims_of, known_of
from tostatic_runtime.ops.operands.trials import MOST_AXES, sample_numbers, trial_call
from tostatic_runtime.ops.primitives.elementwise import UFUNCS
from tostatic_runtime.ops.primitives.generic import leaves_of, rebuilt
from tostatic_runtime.ops.primitives.shapes import broadcast

from .arrays import Traced, TracedBuffer, layouts_of
from .layouts import ArrayLayout, combined, laid_out

_ELEMENTWISE_OPERATORS = {fn for fn in vars(operator).values() if callable(fn)} - {operator.getitem, operator.matmul}


class _Scale(NamedTuple):
    """How to shrink the arguments, and keep them valid."""

    size: int  # of an axis or a list
    levels: bool  # whether a shorter axis grows to that size, as it must to match one of run-time size
    largest_int: int  # that stays as it is, since it may be an axis
    style: int  # of the sample numbers

    def of_size(self, n: Any) -> int:
        return n if isinstance(n, int) and n < (2 if self.levels else self.size) else self.size

    def of_int(self, n: int) -> int:
        return n if abs(n) <= self.largest_int else (self.size - 1) * (1 if n > 0 else -1)


_SCALES = [
    _Scale(4, False, MOST_AXES, 1),
    _Scale(3, True, MOST_AXES, 1),
    _Scale(3, True, 2, 1),
    _Scale(3, True, 2, 2),
    _Scale(4, False, MOST_AXES, 3),
]


def with_numpys_layout(result: Any, start: int, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`result`, in which each array that has been made since `start` has the layout that `fn` would give it."""
    leaves = leaves_of(result)
    users = Counter(leaf.buffer for leaf in leaves if isinstance(leaf, Traced))
    new = [k for k, leaf in enumerate(leaves) if _is_new_array(leaf, start) and users[leaf.buffer] == 1]
    if not new or _follows_rule(fn, args, kwargs):
        return result
    run = _DryRun(fn, args, kwargs, leaves)
    for k in new:
        if (found := run.result(k, [layouts.options[0] for layouts in run.layouts])) is not None:
            layouts = combined(run.layouts, lambda given, k=k, found=found: run.result(k, given) or found)  # type: ignore[misc]
            made = Traced(TracedBuffer(leaves[k].value, layouts=layouts))
            leaves[k] = broadcast(made, *made.shape) if leaves[k].is_read_only else made
    return rebuilt(result, iter(leaves))


def _is_new_array(leaf: Any, start: int) -> bool:
    if not isinstance(leaf, Traced) or any(root.born < start for root in leaf.buffer.roots):
        return False
    if any(layout.is_broadcast for layout in leaf.layouts.options):
        return False
    has_choice = leaf.ndim > 1 or not leaf.layouts.is_c_contiguous
    return leaf.kind is Kind.ARRAY and has_choice and leaf.ndim <= MOST_AXES


def _follows_rule(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the layout rules of the ops already give NumPy's answer, as they do for most calls."""
    if fn is operator.matmul or fn is np.matmul:
        return not kwargs and all(getattr(x, "ndim", 3) < 3 for x in args)
    if isinstance(fn, np.ufunc):
        return not kwargs and fn in UFUNCS
    return any(fn is each for each in _ELEMENTWISE_OPERATORS) and not any(x is None for x in args)


class _DryRun:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Sequence[Any]) -> None:
        self.fn, self.arguments, self.traced = fn, (tuple(args), tuple(kwargs.items())), list(traced)
        arrays = {id(x): x for x in leaves_of(self.arguments) if isinstance(x, Operand | np.ndarray)}
        self.places = {key: k for k, key in enumerate(arrays)}
        self.layouts = list(map(layouts_of, arrays.values()))
        self._results: dict[tuple[ArrayLayout, ...], list[Any] | None] = {}

    def result(self, k: int, given: Sequence[ArrayLayout]) -> ArrayLayout | None:
        """The layout of the kth result. None if no small arguments are valid."""
        if (key := tuple(given)) not in self._results:
            self._results[key] = self._best_attempt(given)
        results = self._results[key]
        if results is None:
            return None
        return ArrayLayout.dense(ArrayLayout.of(results[k]).order, self.traced[k].type.shape)

    def _best_attempt(self, given: Sequence[ArrayLayout]) -> list[Any] | None:
        """An axis that has shrunk to 1, as one does whose length is a sampled integer, hides its place in the order."""
        first = None
        for results in filter(None, (self._attempt(scale, given) for scale in _SCALES)):
            pairs = zip(results, self.traced, strict=True)
            if all(np.ndim(real) < 2 or real.shape.count(1) <= dims_of(x).count(1) for real, x in pairs):
                return results
            first = first or results
        return first

    def _attempt(self, scale: _Scale, given: Sequence[ArrayLayout]) -> list[Any] | None:
        try:
            args, kwargs = self._shrunk(self.arguments, scale, given)
            results = leaves_of(trial_call(self.fn, *args, **dict(kwargs)))
            pairs = zip(results, self.traced, strict=True)
            return results if all(np.ndim(real) == getattr(traced, "ndim", 0) for real, traced in pairs) else None
        except Exception:
            return None

    def _shrunk(self, x: Any, scale: _Scale, given: Sequence[ArrayLayout]) -> Any:
        if isinstance(x, tuple):
            return tuple(self._shrunk(item, scale, given) for item in x)
        if isinstance(x, list | range):
            return [self._shrunk(item, scale, given) for item in x[: scale.size]]
        if isinstance(x, slice):
            return slice(0, scale.size if scale.levels else 2)  # so that `np.delete` too leaves more than one
        if isinstance(x, Flat):
            return np.ones(scale.size, x.base.dtype)
        if isinstance(x, int | np.integer | Operand) and not isinstance(x, bool) and isinstance(n := known_of(x), int):
            return scale.of_int(n)
        return self._sample(x, scale, given[self.places[id(x)]]) if id(x) in self.places else x

    def _sample(self, x: Any, scale: _Scale, layout: ArrayLayout) -> Any:
        if x.ndim > MOST_AXES:
            raise ValueError("even a small array of this rank is large")
        data = sample_numbers(tuple(map(scale.of_size, dims_of(x))), x.dtype, scale.style, np.random.default_rng(0))
        if not (x.ndim or scale.levels) and x.dtype.kind in "iu":  # a count of 1 may be special, as it is to `np.tile`
            data = x.dtype.type(2)
        array = laid_out(np.asarray(data), layout)
        samples = {Kind.ARRAY: array, Kind.LIST: [array] * scale.size, Kind.SCALAR: array[()]}
        return samples[kind_of(x)] if kind_of(x) in samples else array.item()
