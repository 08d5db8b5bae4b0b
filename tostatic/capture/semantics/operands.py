"""Turns Python values into what ops take. An op needs one type, so an operand that may have several is a branch."""

from __future__ import annotations

import functools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime import ops
from tostatic_runtime.errors import JoinError, TypeChangeError, UnsupportedError
from tostatic_runtime.ir import Kind
from tostatic_runtime.ir.descriptor import WEAK_DTYPES
from tostatic_runtime.ops.operands.operand import Flat

from ..control.branches import cases
from ..joining.patterns import ListSegment
from ..joining.scalars import descriptor_of, in_type, promoted_of
from ..joining.views import merged
from ..prelude import basics
from ..state.arrays import Traced, handle
from ..state.storage import new
from ..state.trace import Unreachable, current
from ..state.values import Poison, ScalarUnion, TaggedUnion
from . import calls, sequences, unions
from .empties import call_or_call_on_empty
from .exposure import will_read
from .iteration import StagedRange
from .provenance import adopted
from .rehearsal import rehearse

_MOST_CASES = 256  # of one call


def holds_traced(value: Any) -> bool:
    return any(
        isinstance(leaf, Traced | ListSegment | TaggedUnion | Poison | StagedRange | Flat) for leaf in _leaves(value)
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.values())
    if sequences.is_sequence(value):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def map_unions(change: Callable[[TaggedUnion], Any], value: Any) -> Any:
    """`value` with each `TaggedUnion` in it changed. Only the containers that hold one are copied."""
    if isinstance(value, TaggedUnion):
        return change(value)
    if not any(isinstance(leaf, TaggedUnion) for leaf in _leaves(value)):
        return value
    part = functools.partial(map_unions, change)
    if isinstance(value, slice):
        return slice(*map(part, (value.start, value.stop, value.step)))
    if optree.is_namedtuple(value) or type(value) in (OrderedDict, defaultdict):
        return optree.tree_map(part, value, is_leaf=lambda each: each is not value)
    if isinstance(value, dict):
        return {key: part(item) for key, item in value.items()}
    return (tuple if isinstance(value, tuple) else list)(map(part, value))


def nested_cases(value: Any, use: Callable[[Any], Any]) -> Any:
    """As `cases`, for each `TaggedUnion` in a nest of sequences, dicts and slices."""
    found = list({id(leaf): leaf for leaf in _leaves(value) if isinstance(leaf, TaggedUnion)}.values())
    if not found:
        return use(value)
    if math.prod(len(union.options) for union in found) > _MOST_CASES:
        raise JoinError(
            "Too many of the values that are used here have a type that depends on the path.",
            "give each one type, as with `np.float64(x)` or `int(x)`.",
            values=tuple(union.which for union in found),
        )
    return cases(
        found[0], lambda option: nested_cases(map_unions(lambda x: option if x is found[0] else x, value), use)
    )


def call_by_case(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that takes no `TaggedUnion`."""
    return nested_cases((args, kwargs), lambda given: fn(*given[0], **given[1]))


def as_operand(value: Any) -> Any:
    """`value` as ops take it, once `nested_cases` has settled its types.

    A list of run-time length is a tensor array, and nothing may be None.
    """
    if isinstance(value, ScalarUnion):
        return value
    if isinstance(value, TaggedUnion | Poison):
        found = cases(value, lambda option: as_operand(_not_none(option)))
        return cases(found, merged) if isinstance(found, TaggedUnion) else found
    if isinstance(value, StagedRange):
        return ops.call_numpy(np.arange, value.bounds, {})
    if isinstance(value, slice):
        return slice(*map(as_operand, (value.start, value.stop, value.step)))
    if not sequences.is_sequence(value):
        will_read(value, "used as an array")
        return value
    sequences.check_readable(value)
    return _segment_as_operand(value) if sequences.has_segment(value) else _list_as_operand(value)


def _list_as_operand(sequence: Any) -> Any:
    are_many_sums = sum(map(_is_array_or_zero, sequence)) > 3
    items = [as_operand(sum_as_array(x) if are_many_sums else x) for x in sequence]
    if sum(isinstance(item, TaggedUnion) for item in items) > 3 and all(map(_is_numeric_on_every_path, items)):
        items = list(map(unions.by_value, items))
        if any(isinstance(item, TaggedUnion) for item in items):
            return _by_common_dtype(new(items), lambda alike: alike)
    return tuple(items) if isinstance(sequence, tuple) else items


def _is_array_or_zero(value: Any) -> bool:
    """Whether it is like a sum of arrays that starts from 0, and so is a Python number if nothing was added."""
    options = value.options if type(value) is TaggedUnion else []
    arrays = [option for option in options if isinstance(option, Traced) and option.ndim]
    return 0 < len(arrays) < len(options) and all(
        unions.is_numeric(option) for option in options if not any(option is array for array in arrays)
    )


def sum_as_array(value: Any) -> Any:
    """Such a sum as an array, by a refusal on the path where it is a number. Anything else stays as it is."""

    def array(option: Any) -> Any:
        if not (isinstance(option, Traced) and option.ndim):
            cause = "A sum of arrays is still the number that it started from, and the program needs an array here."
            current().raise_when_reached(TypeChangeError(cause, "start it from `np.zeros(shape)`."))
            raise Unreachable
        return option

    return cases(value, array) if _is_array_or_zero(value) else value


def _is_numeric_on_every_path(value: Any) -> bool:
    return all(map(unions.is_numeric, value.options if isinstance(value, TaggedUnion) else [value]))


def _segment_as_operand(sequence: Any) -> Any:
    segment = sequences.packed(sequence)
    if _is_array_or_zero(segment.at(0)):
        segment = sequences.packed(calls.invoke(basics.mapped, sum_as_array, new([segment])))
    if sequences.column_of(segment) is None and not isinstance(segment.at(0), ScalarUnion):
        segment = sequences.packed(calls.invoke(basics.mapped, as_array, new([segment])))
    column = sequences.column_of(segment)
    return _by_common_dtype(new([segment]), _column) if column is None else column


def _column(items: list[Any]) -> Traced:
    segment = sequences.packed(items)
    if (column := sequences.column_of(segment)) is None:
        cause = "The items of this list differ in their number of axes."
        raise JoinError(cause, "give them all the same.", values=(segment.length,))
    return column


def _by_common_dtype(items: list[Any], finish: Callable[[list[Any]], Any]) -> Any:
    """Cast the items to their run-time common dtype, with a branch for each dtype and not for each combination."""
    found = calls.invoke(basics.reduce, _promoted_with, items, None)
    dtypes = found.options if isinstance(found, TaggedUnion) else [found]
    made = {
        dtype.name: finish(calls.invoke(basics.mapped, functools.partial(_cast_if_possible, dtype), items))
        for dtype in dtypes
        if dtype is not None
    }
    if len(made) == 1:
        return made.popitem()[1]
    # A dtype is None where there are no items.
    return TaggedUnion(found.which, [made[min(made) if dtype is None else dtype.name] for dtype in dtypes])


def _promoted_with(dtype: Any, item: Any) -> Any:
    def promote(so_far: Any, option: Any) -> Any:
        own = descriptor_of(option).dtype
        return own if so_far is None else np.promote_types(so_far, own)

    return call_by_case(promote, dtype, item)


def _cast_if_possible(dtype: Any, item: Any) -> Any:
    """Cast an item to the common `dtype`. An option that does not fit cannot be the current one, and becomes 0."""

    def fits(option: Any) -> bool:
        return bool(np.can_cast(descriptor_of(option).dtype, dtype))

    def cast(option: Any) -> Any:
        if descriptor_of(option).shape:
            return option.astype(dtype) if fits(option) else ops.call_numpy(np.zeros, (option.shape, dtype), {})
        return handle(in_type(option if fits(option) else 0, dtype))

    is_whole = isinstance(item, ScalarUnion) and all(map(fits, item.options))
    return handle(in_type(item, dtype)) if is_whole else cases(item, cast)


def as_array(value: Any, dtype: Any = None) -> Any:
    return nested_cases(as_operand(value), lambda each: ops.call_numpy(np.array, (each, dtype), {}))


def _not_none(option: Any) -> Any:
    if option is None:
        raise TypeError("a number or an array is needed here, not None")
    return option


def call_on_operands(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function that is written in ops, with its arguments made operands and a branch for each union."""
    given = [*args, *kwargs.values()]

    def call(values: Sequence[Any]) -> Any:
        positional, named = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        if isinstance(owner := getattr(fn, "__self__", None), Traced) and owner.kind is Kind.ARRAY:
            rehearse(getattr(np.ndarray, fn.__name__, None), [owner, *positional], named)
        return adopted(fn(*positional, **named))

    def settle(values: list[Any]) -> Any:
        for k, value in enumerate(values):
            if isinstance(value, TaggedUnion) and not isinstance(value, ScalarUnion):  # None may be an argument
                return cases(value, functools.partial(settle_with, values, k))
        operands = list(map(as_operand, values))
        return nested_cases(operands, lambda each: call_or_call_on_empty(values, each, call))

    def settle_with(values: list[Any], k: int, option: Any) -> Any:
        try:
            return settle([*values[:k], option, *values[k + 1 :]])
        except UnsupportedError as error:
            if option is not None:
                raise
            # None is mostly a first value that no run leaves there, so the refusal waits for one that does.
            current().raise_when_reached(error)
            raise Unreachable from None

    return settle(given)


def promoted_where_unseen(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The arguments of a function of NumPy's or `math`'s, without the unions whose options it would treat alike."""
    leaves = list(_leaves([args, kwargs]))
    if not any(isinstance(leaf, ScalarUnion) for leaf in leaves) or fn in (np.real, np.imag):
        return args, kwargs
    if fn in (np.maximum, np.minimum) and not kwargs and unions.computes_alike(fn.__name__, args):
        return tuple(map(promoted_of, args)), kwargs
    # A Python number gives way only to a narrower dtype than its own.
    if all(x is None or unions.is_numeric(x) and descriptor_of(x).dtype in WEAK_DTYPES.values() for x in leaves):
        return map_unions(unions.by_value, (args, kwargs))  # type: ignore[no-any-return]
    return args, kwargs
