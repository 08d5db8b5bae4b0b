"""Calls of ufuncs, with their keywords and their methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...ir import BOOL, DType, Kind, Op, active, python_type, sizes
from ..operands.dispatch import NO_VALUE, NotComposed, composes, composition_of
from ..operands.operand import Operand, kind_of
from ..operands.queries import dims_of, dtype_of, ndim_of, shape_of
from ..primitives import reductions
from ..primitives.elementwise import UFUNCS, where
from ..primitives.generic import call_generic
from ..primitives.indexing import keep_axes, scatter_extreme, scatter_with
from ..primitives.outputs import output_check
from ..primitives.shapes import broadcast, broadcasts_statically, filled, reshape
from .basics import (
    accumulate_into,
    as_axes,
    as_element,
    asarray,
    astype,
    numeric_dtype,
    operand,
    require,
    store,
    strong,
    unwrapped,
    without_gradient,
)
from .subscripts import Subscript, getitem, setitem


def _from_op(op: Op) -> Callable[..., Any]:
    return lambda *operands: op(*operands)


for _ufunc, _op in UFUNCS.items():
    composes(_ufunc)(_from_op(_op))


def stand_in(x: Any, rank: int = 1) -> Any:
    """A value of no size or no weight that promotes as `x` does, on which NumPy can make its own checks."""
    return python_type(dtype_of(x))() if kind_of(x) is Kind.WEAK else np.empty((0,) * rank, x.dtype)


def _with_leading_axes_of(out: Any, result: Any) -> Any:
    """A generalised ufunc's `out` may add axes to loop over, and leave out those of size 1."""
    if (extra := out.ndim - result.ndim) > 0:
        return broadcast(result, *out.shape[:extra], *result.shape)
    for size in result.shape[:-extra]:
        require(size == 1, ValueError, "output operand requires a reduction, but the reduction is not enabled")
    return reshape(result, *result.shape[-extra:]) if extra else result


@composes(np.ufunc.__call__)
def call_ufunc(ufunc: np.ufunc, /, *args: Any, **options: Any) -> Any:
    if len(args) == ufunc.nin and not options and ufunc in UFUNCS:
        return UFUNCS[ufunc](*map(operand, args))
    if not ufunc.nin <= len(args) <= ufunc.nargs:
        raise TypeError(f"{ufunc.__name__}() takes from {ufunc.nin} to {ufunc.nargs} positional arguments")
    inputs, out = [operand(x) for x in args[: ufunc.nin]], options.pop("out", args[ufunc.nin :])
    outs = list(out) if isinstance(out, tuple) else [out]
    outs += [None] * (ufunc.nout - len(outs))
    mask = options.pop("where", True)
    if active.tracer and ufunc.nout == 1 and not ufunc.signature and isinstance(outs[0], Operand):
        _check_output(outs[0], inputs, mask)
    results = _computed(ufunc, inputs, options)
    for k, (target, result) in enumerate(zip(outs, results, strict=True)):
        if target is ...:
            results[k] = asarray(result)
        elif target is not None:
            _check_cast(ufunc, result.dtype, dtype_of(target), options.get("casting", "same_kind"))
            chosen = result if mask is True else where(operand(mask), astype(result, target.dtype), target)
            if ufunc.signature and target.ndim:
                chosen = _with_leading_axes_of(target, chosen)
            results[k] = store(target, chosen, fresh=True, exact_shape=ufunc.signature is not None)
        elif mask is not True:
            results[k] = unwrapped(where(operand(mask), result, result.dtype.type(0)))
    return results[0] if ufunc.nout == 1 else tuple(results)


def _check_output(out: Any, inputs: Sequence[Any], mask: Any) -> None:
    """Only where run-time sizes leave a doubt. With fixed ones the call fails now, and is replayed for its message."""
    operands = [*inputs, out, *([] if mask is True else [operand(mask)])]
    shapes, target = list(map(dims_of, operands)), dims_of(out)
    is_proved = all(len(shape) <= len(target) and broadcasts_statically(shape, target) for shape in shapes)
    if out.kind is Kind.ARRAY and not is_proved and not all(map(sizes.is_static, shapes)):
        output_check(*(n for x in operands for n in shape_of(x)), ranks=tuple(map(ndim_of, operands)), out=len(inputs))


def _check_cast(ufunc: np.ufunc, found: DType, wanted: DType, casting: Any) -> None:
    if found != wanted and not np.can_cast(found, wanted, casting):
        try:
            np.maximum(np.empty(0, found), np.empty(0, found), out=np.empty(0, wanted), casting=casting)
        except TypeError as error:  # NumPy's class for this is private, and names the ufunc
            raise type(error)(ufunc, casting, found, wanted, ufunc.nin) from None


def _computed(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    composition = composition_of(ufunc)
    if composition is None or options.keys() - {"dtype", "casting", "subok"}:
        results = call_generic(ufunc, inputs, options)
    elif options.get("dtype") is None and options.get("casting", "same_kind") in ("same_kind", "unsafe"):
        results = composition.run(*inputs)
    else:
        results = composition.run(*map(astype, inputs, _chosen_loop(ufunc, inputs, options)))
    return list(results) if ufunc.nout > 1 else [results]


def _chosen_loop(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[DType, ...]:
    given = [type(stand_in(x)) if kind_of(x) is Kind.WEAK and dtype_of(x) != BOOL else dtype_of(x) for x in inputs]
    dtype = None if options.get("dtype") is None else numeric_dtype(options["dtype"])
    signature, casting = (*[None] * ufunc.nin, *[dtype] * ufunc.nout), options.get("casting", "same_kind")
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature, casting=casting)


_REDUCTIONS = {**reductions.REDUCTIONS, np.logical_or: reductions.sum_, np.logical_and: reductions.prod}


def _accumulator(ufunc: np.ufunc, x: Any, dtype: Any) -> Any:
    """`x` in the dtype that NumPy reduces it in."""
    return astype(x, ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype and numeric_dtype(dtype)).dtype)


@composes(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    (out,) = out if isinstance(out, tuple) else (out,)
    if out is not None:
        return accumulate_into(out, lambda own: reduce(ufunc, array, axis, own, None, keepdims, initial, where), dtype)
    if ufunc not in _REDUCTIONS and (ufunc is not np.logaddexp or where is not True or initial is not NO_VALUE):
        raise NotComposed
    x = _accumulator(ufunc, strong(array), dtype)
    axes = as_axes(axis, x.ndim)
    start = None if initial is NO_VALUE or initial is None else as_element(operand(initial), x.dtype)
    require(start is None or not start.ndim, ValueError, "setting an array element with a sequence.")
    if where is not True and where is not NO_VALUE:
        x = _masked(ufunc, x, operand(where), start)
    if start is not None and ufunc.identity is None:
        x = _never_empty(x, axes, start)
    result = log_sum_exp(x, axes) if ufunc is np.logaddexp else _REDUCTIONS[ufunc](x, axes=axes)
    if start is not None:
        result = UFUNCS[ufunc](start, result)
    return keep_axes(result, axes) if keepdims and keepdims is not NO_VALUE else result


def _masked(ufunc: np.ufunc, x: Any, mask: Any, start: Any) -> Any:
    if ufunc.identity is None and start is None:
        raise ValueError(
            f"reduction operation '{ufunc.__name__}' does not have an identity, so to use a where mask "
            "one has to specify 'initial'"
        )
    return where(broadcast(mask, *x.shape), x, start if ufunc.identity is None else x.dtype.type(ufunc.identity))


def _never_empty(x: Any, axes: tuple[int, ...], start: Any) -> Any:
    """`x` with `start` added on each of these axes that may be empty."""
    for axis in axes:
        if not isinstance(dims_of(x)[axis], int) or not dims_of(x)[axis]:
            x = np.concatenate([x, filled(start, x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))], axis)
    return x


def log_sum_exp(x: Any, axes: tuple[int, ...], weights: Any = None) -> Any:
    """`log(sum(exp(x)))` without overflow."""
    top = finite_top(x if weights is None else where(weights == 0, -math.inf, x), axes)
    terms = np.exp(x - keep_axes(top, axes))
    if weights is not None:  # A term of no weight adds nothing, but is still the slope of its weight.
        terms = where((weights == 0) & ~np.isfinite(terms), 0, terms) * weights
        return np.log(reductions.sum_(terms, axes=axes)) + top
    # Where every term is -inf, so is the result nearby. Its slope there is 0, and not the 0 / 0 of the logarithm's.
    is_empty = (total := reductions.sum_(terms, axes=axes)) == 0
    return np.log(total + is_empty) + unwrapped(where(is_empty, -math.inf, top))


def finite_top(x: Any, axes: tuple[int, ...]) -> Any:
    """The greatest element, or 0 if that is not finite: a shift that cancels, and so needs no gradient."""
    top = reductions.max_(_never_empty(without_gradient(x), axes, -math.inf if x.dtype.kind == "f" else 0), axes=axes)
    return unwrapped(where(np.isfinite(top), top, 0))


@composes(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    (out,) = out if isinstance(out, tuple) else (out,)
    if out is not None:
        return accumulate_into(out, lambda own: accumulate(ufunc, array, axis, own), dtype)
    if ufunc not in reductions.SCANS or axis is None:
        raise NotComposed
    x = _accumulator(ufunc, strong(array), dtype)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    return reductions.SCANS[ufunc](x, axis=normalize_axis_index(axis, x.ndim))


@composes(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    if ufunc.nin != 2 or ufunc.signature:
        raise NotComposed
    a, b = strong(a), strong(b)
    return call_ufunc(ufunc, keep_axes(a, tuple(range(a.ndim, a.ndim + b.ndim))), b, **options)


@composes(np.ufunc.at)
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if ufunc not in UFUNCS or ufunc.nin != 2 or b is None:
        raise NotComposed
    if kind_of(a) is not Kind.ARRAY:
        raise TypeError("first operand must be array")
    places, b = Subscript(a, indices), strong(b)
    if not places.arrays:
        setitem(a, indices, astype(UFUNCS[ufunc](getitem(a, indices), b), a.dtype))
    elif ufunc in (np.add, np.subtract) and np.result_type(a.dtype, b.dtype).kind == a.dtype.kind:
        places.write(b if ufunc is np.add else np.negative(astype(b, a.dtype)), add=True)
    else:
        combine = scatter_extreme if ufunc in (np.maximum, np.minimum) else scatter_with
        places.write(b, combine=combine, function=ufunc.__name__)
