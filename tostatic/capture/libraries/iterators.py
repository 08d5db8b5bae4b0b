"""The builtins and the parts of `itertools` that make or advance iterators, in forms that a staged loop can index."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import MAX_INT
from tostatic_runtime.ops.numpy.basics import refuse_unless

from ..control.branches import as_condition, cases, each_case, if_, require
from ..joining.patterns import ListSegment
from ..joining.scalars import options_of
from ..prelude import basics
from ..semantics import calls, items, sequences
from ..semantics.iteration import (
    Cursor,
    Indexed,
    Reading,
    StagedGenerator,
    StagedRange,
    Test,
    combined,
    greater,
    indexed,
    lesser,
    list_of,
    python_iter,
    through_protocol,
)
from ..semantics.operands import call_by_case
from ..semantics.provenance import adopted
from ..semantics.replacements import Register, replaces
from ..semantics.unions import as_integer
from ..state.arrays import Traced
from ..state.constants import constant
from ..state.storage import new
from ..state.trace import current
from ..state.values import TaggedUnion
from . import library_calls


def _makes(cls: type) -> Register:
    """Register the replacement for a class of iterators. What it makes passes for an instance of the class."""

    def register(make: Callable[..., Any]) -> Callable[..., Any]:
        replaces(cls)(functools.wraps(make)(lambda *args, **kwargs: _passing_for(cls, make(*args, **kwargs))))
        return make

    return register


def _passing_for(cls: type, iterator: Any) -> Any:
    if isinstance(iterator, Cursor | StagedGenerator):
        iterator.cls = cls
    return iterator


def _each_iterable(make: Callable[..., Any]) -> Callable[..., Any]:
    """`each_case` for a maker of iterators. Those cannot be joined, so a union of arrays is split for each row."""
    run = each_case(make)
    return functools.wraps(make)(lambda *args, **kwargs: run(*map(_rows_of_union, args), **kwargs))


def _rows_of_union(value: Any) -> Any:
    if not (isinstance(value, TaggedUnion) and all(isinstance(each, Traced) and each.ndim for each in value.options)):
        return value
    count = cases(value, lambda array: array.shape[0])
    return Indexed(lambda: count, lambda k: cases(value, lambda array: _source(array).at(k)))


@replaces(range)
def _range(*bounds: Any) -> Any:
    numbers = list(map(as_integer, bounds))
    known = [constant(current(), n.value) if isinstance(n, Traced) else n for n in numbers]
    return StagedRange(*numbers) if any(n is None for n in known) else range(*known)


_makes(enumerate)(lambda iterable, start=0: _enumerate(iterable, as_integer(start)))


@_each_iterable
def _enumerate(iterable: Any, start: Any) -> Any:
    if isinstance(iterable := through_protocol(iterable), StagedGenerator):
        return calls.invoke(basics.numbered, iterable, start)
    if (source := indexed(iterable)) is None:
        return adopted(enumerate(python_iter(iterable), start))
    return Cursor(source.through(lambda k: (k if (start == 0) is True else k + start, source.at(k))))


@_makes(zip)
@_each_iterable
def _zip(*iterables: Any, strict: bool = False) -> Any:
    if any(isinstance(each, ListSegment) for each in iterables):  # zip(*pairs)
        rows = new(list(iterables))
        width = len(sequences.packed(rows).at(0))
        require(sequences.length(rows) > 0, ValueError, f"not enough values to unpack (expected {width}, got 0)")
        return _iter(tuple(tuple(calls.invoke(basics.mapped, operator.itemgetter(k), rows)) for k in range(width)))
    if any(isinstance(each, StagedGenerator) and not (each.is_one_to_one or each.start) for each in iterables):
        raise UnsupportedError("`zip` is given a generator expression that filters.", "write it as a list: `[...]`.")
    sources = list(map(indexed, iterables))
    found = [source for source in sources if source]
    if len(found) < len(sources):
        iterators = (
            iter(source) if source else python_iter(each) for source, each in zip(sources, iterables, strict=True)
        )
        return adopted(zip(*iterators, strict=strict))
    rows = combined(found, lambda k: tuple(source.at(k) for source in found))
    lazy = [source.reading is Reading.COMPUTED for source in found]
    if strict or any(lazy[:-1]) or any(source.at_end for source in found):
        rows.at_end = lambda: _end_zip(found, lazy, rows.length(), strict)
    return Cursor(rows)


def _reading(iterable: Any) -> Reading:
    if isinstance(iterable, StagedGenerator):
        return Reading.COMPUTED
    return iterable.items.reading if isinstance(iterable, Cursor) else Reading.STORED


def _end_zip(sources: list[Indexed], lazy: list[bool], count: Any, strict: bool) -> None:
    """Python asks each source for one more item, which a lazy one computes, until it finds the one that has ended."""

    def ask(k: int) -> None:
        def pass_on() -> None:
            if lazy[k]:
                sources[k].at(count)
            ask(k + 1)

        if any(lazy[k:]):
            has_more = k + 1 < len(sources) and as_condition(sources[k].length() > count)
            if_(has_more, pass_on, sources[k].at_end or (lambda: None))

    ask(0)
    for word in ("shorter", "longer") if strict else ():
        for position, source in enumerate(sources[1:], start=2):
            others = "argument 1" if position == 2 else f"arguments 1-{position - 1}"
            has_ended = source.length() == count
            fits = has_ended if word == "longer" else (has_ended ^ True) | (sources[0].length() == count)
            require(fits, ValueError, f"zip() argument {position} is {word} than {others}")


@_makes(map)
def _map(function: Any, *iterables: Any) -> Any:
    if len(iterables) == 1 and isinstance(iterables[0], StagedGenerator):
        return calls.invoke(basics.lazily_mapped, function, iterables[0])
    rows = _zip(*iterables)
    if not isinstance(rows, Cursor):
        return adopted(map(lambda row: calls.invoke(function, *row), rows))  # noqa: C417
    source = rows.take()
    return Cursor(source.through(lambda k: calls.invoke(function, *source.at(k)), Reading.COMPUTED))


_makes(filter)(functools.partial(calls.invoke, basics.filtered))


@replaces(reversed)
@_each_iterable
def _reversed(sequence: Any) -> Any:
    if method := calls.special_method(sequence, "__reversed__"):
        return method()
    if isinstance(sequence, Cursor | StagedGenerator):
        raise TypeError("an iterator is not reversible")
    source = _source(sequence)
    count = source.length()
    backwards = source.through(lambda k: source.at(count - 1 - k))
    backwards.length, backwards.follows_list = lambda: count, False
    return Cursor(backwards, cls=type(reversed(_sample(sequence, ()))))


def _sample(iterable: Any, other: Any) -> Any:
    """A real object that has the same class of iterator. Where that is not known, `other`."""
    if isinstance(iterable, StagedRange):
        return range(0)
    return iterable if type(iterable) in (list, tuple, range, str, dict) else other


@replaces(iter)
@_each_iterable
def _iter(iterable: Any, *sentinel: Any) -> Any:
    if sentinel:
        return _passing_for(type(iter(int, 0)), calls.invoke(basics.until_equal, iterable, *sentinel))
    if start := calls.special_method(iterable, "__iter__"):
        return start()
    iterable = through_protocol(iterable)
    if isinstance(iterable, Cursor) or (isinstance(iterable, StagedGenerator) and not iterable.is_one_to_one):
        return iterable
    source = indexed(iterable)
    cls = iterable.cls if isinstance(iterable, StagedGenerator) else type(iter(_sample(iterable, np.empty(0))))
    return Cursor(source, cls=cls) if source else adopted(python_iter(iterable))


@replaces(next)
def _next(iterator: Any, *default: Any) -> Any:
    if step := calls.special_method(iterator, "__next__"):
        return calls.invoke(basics.next_or, step, *default) if default else step()
    if isinstance(iterator, StagedGenerator) and not iterator.start:
        return calls.invoke(basics.first, iterator, *default)
    with current().catching(*[StopIteration] * len(default)):
        return next(python_iter(iterator), *default)


def _source(iterable: Any) -> Indexed:
    source = indexed(iterable) or indexed(list_of(iterable))
    assert source
    return source


@_makes(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Any:
    options = [option for number in (start, step) for option in options_of(number)]
    if not all(calls.invoke(isinstance, option, (int, np.int64)) for option in options):
        return call_by_case(lambda *numbers: adopted(itertools.count(*numbers)), start, step)  # floats are added up
    return Cursor(Indexed(lambda: MAX_INT, functools.partial(calls.invoke, basics.counted, start, step)))


@_makes(itertools.islice)
def _islice(iterable: Any, *bounds: Any) -> Any:
    return cases(iterable, lambda each: _sliced(each, [n if n is None else as_integer(n) for n in bounds]))


def _sliced(iterable: Any, bounds: list[Any]) -> Any:
    """`islice`. Python's own is lazy enough, and is used wherever the bounds are known."""
    is_staged = any(isinstance(n, Traced) and constant(current(), n.value) is None for n in bounds)
    is_lazy = isinstance(iterable, StagedGenerator) and not iterable.is_one_to_one
    filters, source = is_lazy and not iterable.start, None
    if not filters and (not is_staged or is_lazy or (source := indexed(iterable)) is None):
        known = [n if n is None else operator.index(n) for n in bounds]
        return library_calls.call_library(itertools.islice, [iterable, *known], {})
    given = slice(*bounds)
    start, step = 0 if given.start is None else given.start, 1 if given.step is None else given.step
    stop = MAX_INT if given.stop is None else given.stop
    require((start >= 0) & (stop >= 0), ValueError, "Indices for islice() must be None or not negative.")
    require(step > 0, ValueError, "Step for islice() must be a positive integer or None.")
    if source is None:
        return calls.invoke(basics.sliced, iterable, start, stop, step)
    if source.reading is Reading.COMPUTED and ((start == 0) & (step == 1)) is not True:  # it computes what it skips
        return calls.invoke(basics.sliced, Cursor(source), start, stop, step)

    def length() -> Any:
        return StagedRange(start, lesser(stop, source.length()), step).length()

    at = StagedRange(start, stop, step).at

    def end() -> None:
        if_(as_condition(source.length() < stop), source.at_end or (lambda: None))

    kept = source.through(lambda k: source.at(at(k)))
    kept.length, kept.at_end = length, source.at_end and end
    return Cursor(kept)


@_makes(itertools.pairwise)
def _pairwise(iterable: Any) -> Any:
    """Stored items are read twice, so that a loop carries nothing. Those that are computed must be carried."""
    if _reading(iterable) is Reading.COMPUTED:
        return calls.invoke(basics.pairwise, iterable)
    source, is_vector = _source(iterable), isinstance(iterable, Traced) and iterable.ndim == 1
    cause, cure = "`pairwise` would read an item again, and get another.", "give it a new list or a `.copy()`."
    last: list[Any] = []

    def at(k: Any) -> tuple[Any, Any]:
        pair = source.at(k), source.at(k + 1)
        last[:] = k + 1, pair[1], iterable.buffer.state if is_vector else None
        return pair

    def check(continues: Test) -> None:
        position, given, data = last
        if is_vector and iterable.buffer.state is not data:
            now = source.at(position)
            is_same = (now == given) | ((now != now) & (given != given))
        elif isinstance(iterable, list) and isinstance(position, int) and not sequences.has_segment(iterable):
            is_same = position >= len(iterable) or iterable[position] is given
        else:
            return
        is_fine = is_same | (position + 1 >= source.length())
        if is_fine is not True:
            if_(continues(), lambda: refuse_unless(is_fine, cause, cure, UnsupportedError))

    pairs = source.through(at)
    pairs.length, pairs.checks = lambda: greater(source.length() - 1, 0), (*source.checks, check)
    return Cursor(pairs)


def _snapshot(iterable: Any) -> Indexed:
    """The items as they are now, each computed once."""
    if isinstance(iterable, Traced):
        return _source(iterable.copy() if iterable.ndim == 1 else iterable)
    is_fixed = isinstance(iterable, range | Indexed) or _reading(iterable) is Reading.FIXED
    return _source(iterable if is_fixed else list_of(iterable))


@_makes(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Any:
    sources = list(map(_snapshot, iterables)) * repeat
    lengths = [source.length() for source in sources]

    def at(k: Any) -> tuple[Any, ...]:
        row = []
        for source, length in zip(reversed(sources), reversed(lengths), strict=True):
            with current().unchecked():
                k, position = k // length, k % length
            row.append(source.at(position))
        return tuple(reversed(row))

    count = functools.reduce(operator.mul, lengths, 1)
    return Cursor(Indexed(lambda: count, at, all(source.can_stage for source in sources)))


@_makes(np.ndindex)
def _ndindex(*shape: Any) -> Any:
    return _product(*map(_range, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))


@_makes(np.ndenumerate)
def _ndenumerate(array: Any) -> Any:
    array = calls.invoke(np.asarray, array)
    return _map(lambda position: (position, items.load_item(array, position)), _ndindex(array.shape))
