"""Which elements of an op's operands are used, given which elements of its result are.

A mask is a boolean array of its value's shape, a `SparseCotangent` of one, or None if every element is used. It
follows from what an op selects and moves, and never from a gradient that happens to be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import BOOL, Attrs, Kind, Op
from ..operands.operand import kind_of
from ..operands.queries import dims_of, dtype_of, ndim_of, shape_of
from ..primitives import conversion, fourier, indexing, linalg, parts, reductions, shapes, signals, sorting, special
from ..primitives.elementwise import UFUNCS, where
from ..primitives.indexing import keep_axes
from ..primitives.shapes import broadcast, filled
from .gradients import SparseCotangent, unbroadcast


class Step(NamedTuple):
    """One op in a backward pass. If the op has many results, `g`, `used` and `out` are tuples."""

    op: Op
    g: Any
    used: Any  # the mask of the result; None if that of every result is
    out: Any
    operands: Sequence[Any]
    attrs: Attrs


Rule = Callable[[Step, Sequence[bool]], Sequence[Any]]
_RULES: dict[Op, Rule] = {}
SELECTING: set[Op] = set()  # the ops that may leave an element unused although all of their result is used


def operand_masks(step: Step, needed: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    """The mask that goes with each of `gradients`, where it is `needed`."""
    needed = [on and gradient is not None for on, gradient in zip(needed, gradients, strict=True)]
    if True not in needed or (step.used is None and step.op not in SELECTING):
        return [None] * len(needed)
    if step.op in (indexing.index, indexing.gather):  # the mask goes where the gradient went
        sparse = gradients[0]
        if type(sparse) is SparseCotangent:
            part = np.True_ if step.used is None else step.used
            return [
                SparseCotangent(sparse.shape, part, sparse.write, sparse.operands, sparse.attrs),
                *[None] * (len(needed) - 1),
            ]
        if step.used is None:
            return [None] * len(needed)
    return masks_by_rule(step, needed)


def masks_by_rule(step: Step, needed: Sequence[bool]) -> list[Any]:
    rule = _RULES.get(step.op, _passed_on if step.op.elementwise else _all_or_nothing)
    found = zip(rule(step, needed), step.operands, needed, strict=False)
    masks = [_fitted(mask, x) if on else None for mask, x, on in found]
    return masks + [None] * (len(needed) - len(masks))


def _fitted(mask: Any, x: Any) -> Any:
    if mask is None or type(mask) is SparseCotangent:
        return mask
    return unbroadcast(mask if dtype_of(mask) == BOOL else mask != 0, x)


def _rule(*ops: Op, selects: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        SELECTING.update(ops if selects else ())
        return rule

    return register


def _spread(mask: Any, shape: Sequence[Any]) -> Any:
    is_everything = isinstance(mask, np.ndarray | np.generic) and mask.all()
    return None if is_everything else broadcast(mask, *shape)


def _both(mask: Any, other: Any) -> Any:
    return mask if other is None else np.logical_and(mask, other)


def any_along(mask: Any, *axes: int) -> Any:
    """Whether any element is used along these axes, which stay with size 1."""
    axes = tuple(sorted(axis % ndim_of(mask) for axis in axes))
    return keep_axes(reductions.sum_(mask, axes=axes), axes) if axes else mask


@_rule(parts.part_of, parts.with_part)
def _passed_on(step: Step, needed: Sequence[bool]) -> list[Any]:
    return [step.used] * len(needed)


# For each operand, where it is the one chosen. At a tie both are.
_CHOICES: dict[Op, tuple[Any, ...]] = {
    where: (None, lambda out, c, a, b: c if dtype_of(c) == BOOL else c != 0, lambda out, c, a, b: np.logical_not(c)),
    UFUNCS[np.maximum]: (lambda out, x, y: np.logical_not(x < y), lambda out, x, y: np.logical_not(y < x)),
    UFUNCS[np.minimum]: (lambda out, x, y: np.logical_not(x > y), lambda out, x, y: np.logical_not(y > x)),
    UFUNCS[np.heaviside]: (lambda out, x, y: np.False_, lambda out, x, y: np.equal(x, 0)),
    UFUNCS[np.copysign]: (lambda out, x, y: np.True_, lambda out, x, y: np.False_),
    **dict.fromkeys(
        [UFUNCS[np.fmax], UFUNCS[np.fmin]],
        (lambda out, x, y: (x == out) | np.isnan(out), lambda out, x, y: (y == out) | np.isnan(out)),
    ),
}


@_rule(*_CHOICES, selects=True)
def _chosen(step: Step, needed: Sequence[bool]) -> list[Any]:
    def mask(choice: Callable[..., Any]) -> Any:
        chosen = _both(choice(step.out, *step.operands), step.used)
        return chosen if dims_of(chosen) == dims_of(step.g) else _spread(chosen, shape_of(step.g))

    return [mask(choice) if on and choice else None for choice, on in zip(_CHOICES[step.op], needed, strict=True)]


@_rule(reductions.max_, reductions.min_, selects=True)
def _extreme(step: Step, needed: Sequence[bool]) -> list[Any]:
    (x,), axes = step.operands, step.attrs["axes"]
    loses = np.less if step.op is reductions.max_ else np.greater
    used = None if step.used is None else keep_axes(step.used, axes)
    return [_both(np.logical_not(loses(x, keep_axes(step.out, axes))), used)]


@_rule(indexing.index, indexing.gather, indexing.diagonal_of, indexing.scatter_extreme, selects=True)
@_rule(reductions.cummax, reductions.cummin, selects=True)
@_rule(shapes.broadcast, shapes.reshape, shapes.transpose, shapes.concatenate, shapes.contiguous, shapes.sum_to)
@_rule(conversion.track, conversion.transfer, conversion.overwrite, reductions.sum_, reductions.cumsum)
@_rule(signals.windows, sorting.sort, sorting.partition)
def _moved(step: Step, needed: Sequence[bool]) -> Sequence[Any]:
    """These ops only move and add elements. On booleans `+` is `or`, so their gradient rule serves for masks too."""
    rule = step.op.gradient
    assert rule is not None
    used = broadcast(np.True_, *shape_of(step.g)) if step.used is None else step.used
    return rule(needed, used, step.out, *step.operands, **step.attrs)


MOVING = frozenset(op for op, rule in _RULES.items() if rule in (_moved, _extreme)) | {
    indexing.update,
    indexing.scatter,
}


@_rule(indexing.update, indexing.scatter, selects=True)
def _written(step: Step, needed: Sequence[bool]) -> Sequence[Any]:
    if step.used is None and step.attrs.get("add"):
        return []
    may_lose_new = step.used is not None or step.op is indexing.scatter
    return _moved(step, [needed[0], needed[1] and may_lose_new])


@_rule(reductions.prod, reductions.norm)
def _reduced(step: Step, needed: Sequence[bool]) -> Sequence[Any]:
    return _moved(step._replace(op=reductions.sum_, operands=step.operands[:1]), needed)


@_rule(reductions.cumprod, reductions.recurrence)
def _scanned(step: Step, needed: Sequence[bool]) -> list[Any]:
    return [*_moved(step._replace(op=reductions.cumsum, operands=step.operands[:1]), needed)] * len(needed)


@_rule(signals.convolve)
def _convolved(step: Step, needed: Sequence[bool]) -> Sequence[Any]:
    dtype = dtype_of(step.g)
    ones = [filled(1, dtype, shape_of(x)) for x in step.operands]
    return _moved(step._replace(used=step.used.astype(dtype), operands=ones), needed)


@_rule(fourier.fft)
def _whole_rows(step: Step, needed: Sequence[bool]) -> list[Any]:
    return [_spread(any_along(step.used, step.attrs["axis"]), shape_of(step.operands[0]))]


def _over_matrices(mask: Any, x: Any) -> Any:
    return _spread(mask, (*mask.shape[:-2], *x.shape[-2:]))


@_rule(reductions.matmul)
def _rows_and_columns(step: Step, needed: Sequence[bool]) -> list[Any]:
    sides = zip(step.operands, (-1, -2), needed, strict=True)
    return [_over_matrices(any_along(step.used, axis), x) if on else None for x, axis, on in sides]


def _any_result(step: Step, rank: int) -> Any:
    """Whether any element of any result is used, for each index on the first `rank` axes."""
    if step.used is None:
        return None
    masks = [mask for g, mask in zip(step.g, step.used, strict=True) if g is not None] if step.op.many else [step.used]
    if any(mask is None for mask in masks):
        return None
    found = [reductions.sum_(m, axes=tuple(range(rank, m.ndim))) if m.ndim > rank else m for m in masks]
    return functools.reduce(np.logical_or, found)


def _all_or_nothing(step: Step, needed: Sequence[bool]) -> list[Any]:
    """For an op of which nothing is known. The gradient of a collective comes from the other ranks too."""
    used = None if step.op.communicates else _any_result(step, 0)
    if used is None:
        return []
    pairs = zip(step.operands, needed, strict=True)
    return [_spread(used, shape_of(x)) if on and kind_of(x) is not Kind.LIST else None for x, on in pairs]


@_rule(special.fresnel)
def _elementwise_pair(step: Step, needed: Sequence[bool]) -> list[Any]:
    return [_any_result(step, ndim_of(step.operands[0]))]


_ONE_TRIANGLE = (linalg.cholesky, linalg.eigh, linalg.eigvalsh, linalg.eigh_pencil, linalg.solve_triangular)
SOLVERS = (linalg.solve, linalg.solve_triangular, linalg.solve_banded)


@_rule(*_ONE_TRIANGLE, selects=True)
@_rule(linalg.solve, linalg.solve_banded, linalg.inv, linalg.det, linalg.cofactors, linalg.slogdet, linalg.expm)
@_rule(linalg.svd, linalg.svdvals, linalg.qr, linalg.as_pseudoinverse)
def _matrices(step: Step, needed: Sequence[bool]) -> list[Any]:
    """Each matrix of a stack is on its own, and so is each column of a right-hand side."""
    rank = max(map(ndim_of, step.operands)) - 2
    used = _any_result(step, rank)

    def mask(k: int, x: Any) -> Any:
        if k and step.op in SOLVERS:
            return None if used is None else _over_matrices(any_along(step.used, -2), x)
        whole = None if used is None else _over_matrices(keep_axes(used, (rank, rank + 1)), x)
        if step.op not in _ONE_TRIANGLE:
            return whole
        triangle = np.tril if step.attrs.get("lower", True) else np.triu
        return triangle(broadcast(np.True_, *x.shape) if whole is None else whole)

    return [mask(k, x) if needed[k] else None for k, x in enumerate(step.operands)]
