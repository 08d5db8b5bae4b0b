"""What a `for` can run over. Anything with a length and an index can be staged; other iterators are unrolled."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import gc
import itertools
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MappingView,
    Sequence,
    ValuesView,
)
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

import numpy as np

from tostatic_runtime.errors import HostCallCure, UnsupportedError
from tostatic_runtime.ir import Kind, sizes
from tostatic_runtime.ops.numpy.basics import as_size
from tostatic_runtime.ops.operands.operand import Flat
from tostatic_runtime.ops.primitives.elementwise import UFUNCS

from ..boundary.environment import current_environment
from ..boundary.roles import is_library_class
from ..control.branches import as_condition, cases, if_, require
from ..control.loops import PythonLoop
from ..control.recursion import running_generator
from ..prelude import basics
from ..state.arrays import Traced
from ..state.journal import SEQUENCES
from ..state.storage import new, will_read
from ..state.trace import current
from ..state.values import BEFORE_TRACING, OwnIterator, next_serial
from . import sequences, tables
from .calls import invoke, special_method
from .exposure import will_dispatch_on
from .provenance import advance, is_outer, refuse_if_outer

Test = Callable[[], bool | Traced]


class Reading(enum.IntEnum):
    """What reading an item does, and so whether it may be read late or twice."""

    FIXED = 0  # it gives the same whenever it is done: a number of a range, or a row of a matrix, which is a view
    STORED = 1  # it gives what the last write left
    COMPUTED = 2  # it runs the user's code


@dataclass(eq=False)
class Indexed:
    """A random-access view of an iterable. If it `follows_list`, its `length` may change while a loop runs."""

    length: Callable[[], Any]
    at: Callable[[Any], Any]
    can_stage: bool = True
    follows_list: bool = False
    checks: tuple[Callable[[Test], None], ...] = ()  # run after each item's use; the test says if a next is wanted
    at_end: Callable[[], None] | None = None  # what asking for an item past the last does
    reading: Reading = Reading.STORED

    def has(self, position: int) -> bool:
        """Ask for an item, as Python's `next` does."""
        for check in self.checks if position else ():
            check(lambda: True)
        if not (is_there := bool(position < self.length())) and self.at_end:
            self.at_end()
        return is_there

    def through(self, at: Callable[[Any], Any], reading: Reading = Reading.FIXED) -> Indexed:
        """As many items, of which `at` makes each from the one here."""
        reading = max(reading, self.reading)
        return Indexed(self.length, at, self.can_stage, self.follows_list, self.checks, self.at_end, reading)

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, itertools.takewhile(self.has, itertools.count()))


class StagedRange(Indexed):
    def __init__(self, *bounds: Any) -> None:
        numbers = list(map(as_size, bounds))
        start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        require(step != 0, ValueError, "range() arg 3 must not be zero")
        self.bounds = start, stop, step
        span = stop - start if (start == 0) is not True else stop
        count = span if (step == 1) is True else -span if (step == -1) is True else -(-span // step)
        count = greater(count, 0)

        def at(k: Any) -> Any:
            with current().unchecked():
                offset = k if (step == 1) is True else k * step
                return offset if (start == 0) is True else start + offset

        super().__init__(lambda: count, at, reading=Reading.FIXED)


def greater(a: Any, b: Any) -> Any:
    """`max` of two Python ints, either of which may be traced."""
    if not (isinstance(a, Traced) or isinstance(b, Traced)):
        return max(a, b)
    known = a.type.known if isinstance(a, Traced) else None
    if known is not None and isinstance(b, int) and sizes.is_nonnegative(known - b):
        return a
    return UFUNCS[np.maximum](a, b, weak=True)


def lesser(a: Any, b: Any) -> Any:
    return if_(as_condition(b < a), lambda: b, lambda: a)


@dataclass(eq=False)
class Cursor(OwnIterator):
    """An iterator over `Indexed` items, as `enumerate`, `zip` and their kin give."""

    items: Indexed
    position: int | None = 0  # None once a loop has run over it
    born: int = field(default_factory=next_serial)
    cls: type = type(iter(np.empty(0)))  # of Python's own iterator

    def take(self) -> Indexed:
        """Consume the iterator, and return its remaining items."""
        advance(self.born)
        items, start, self.position = self.items, _require_unspent(self.position), None
        if not start:
            return items
        rest = items.through(lambda k: items.at(k + start))
        rest.length = lambda: greater(items.length() - start, 0)
        return rest

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        advance(self.born)
        position = _require_unspent(self.position)
        if not self.items.has(position):
            raise StopIteration
        self.position = position + 1
        return self.items.at(position)


def _require_unspent(position: int | None) -> int:
    if position is None:
        raise UnsupportedError("This iterator has already been looped over.", "make it a list, if you need it twice.")
    return position


@dataclass(eq=False)
class StagedGenerator(OwnIterator):
    """A generator in push form: `produce(items, emit)` calls `emit` on each element, until that returns True."""

    produce: Callable[[Any, Callable[[Any], Any]], None]
    items: Any
    is_one_to_one: bool  # it has one `for` and no `if`
    start: Callable[[], Iterator[Any]] | None = None  # for a generator function: makes Python's own generator
    sees_errors: bool = False  # it yields inside a `try` or `with`, which must not get the errors of a loop's body
    started: Iterator[Any] | None = None
    position: int | None = 0
    born: int = field(default_factory=next_serial)
    cls: type = GeneratorType  # of Python's own iterator

    def by_position(self) -> Indexed | None:
        """Its elements as a lazy `Indexed`. None if it filters or nests, so that their positions are not known."""
        if not self.is_one_to_one or (source := indexed(self.items)) is None:
            return None
        self._spend()

        def at(k: Any) -> Any:
            emitted: list[Any] = []
            self.produce((source.at(k),), emitted.append)
            return emitted[0]

        return source.through(at, Reading.COMPUTED)

    def pulled(self) -> Any:
        """Python's own generator, for a consumer that takes the items one at a time. Its loops are not staged."""
        assert self.start
        if self.started is None:
            self._spend()
            self.started = self.start()
            current().births[id(self.started)] = self.born, self.started
        return self.started

    def _spend(self) -> None:
        advance(self.born)
        _require_unspent(self.position)
        self.position = None

    def for_with(self) -> StagedGenerator:
        """Consume it for a `with`, whose errors are thrown into it."""
        self._spend()
        return StagedGenerator(self.produce, self.items, False, self.start)

    def each(self, emit: Callable[[Any], Any]) -> None:
        self._spend()
        with running_generator(self.produce) if self.start else contextlib.nullcontext():
            self.produce(self.items, emit)

    def __iter__(self) -> Iterator[Any]:
        return python_iter(self)


def indexed(iterable: Any) -> Indexed | None:
    if isinstance(iterable, Indexed):
        return iterable
    if isinstance(iterable, Cursor):
        return iterable.take()
    if isinstance(iterable, range):
        return StagedRange(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Flat):
        array = iterable.base  # `ravel` may copy, and so miss the loop's writes
        return _rows(array.ravel()).through(lambda k: _rows(array.ravel()).at(k))
    if isinstance(iterable, Traced):
        return _rows(iterable)
    if isinstance(iterable, StagedGenerator):
        return None if iterable.start else iterable.by_position() or _elements(list_of(iterable))
    sequences.check_readable(iterable)
    if is_library_class(type(iterable)):
        refuse_if_outer(iterable, "iterated")
    elif _defines_iteration(iterable):
        return None
    items = _members(iterable)
    for held in _containers_of(iterable) if items else ():
        items.checks += (_same_size(held),)  # type: ignore[union-attr]
    return items


def _members(iterable: Any) -> Indexed | None:
    if tables.is_table(iterable):
        return _elements(tables.keys_of(iterable))
    if view := tables.viewed(iterable):
        table, method = view
        return _elements(tables.rows_of(table)).through(functools.partial(_row_now, table, method))
    if isinstance(iterable, ValuesView | ItemsView) and (mappings := _containers_of(iterable)):
        return _live_values(iterable, *mappings)
    if sequences.is_sequence(iterable):
        return _elements(iterable)
    if type(iterable) is set:
        return _elements(current().journal.in_order(iterable))
    if (
        isinstance(iterable, dict)
        or isinstance(iterable, (str, bytes, np.ndarray, set, frozenset, Mapping, KeysView, ValuesView, ItemsView))
        and is_library_class(type(iterable))
    ):
        return _elements(tuple(iterable))
    return None


def _containers_of(iterable: Any) -> list[Any]:
    """The dict, set or deque that a loop over `iterable` reads, and must not resize."""
    if view := tables.viewed(iterable):
        return [view[0]]
    held = gc.get_referents(iterable) if isinstance(iterable, MappingView) else [iterable]
    return [each for each in held if isinstance(each, dict | set | collections.deque)]


def _row_now(table: Any, method: str, k: Any) -> Any:
    row = _elements(tables.rows_of(table)).at(k)
    return row if method == "items" else row[method == "values"]


def _live_values(view: Any, mapping: dict[Any, Any]) -> Indexed:
    """A dict's values or items, each as it is when the loop reaches it."""
    has_keys, first = isinstance(view, ItemsView), tuple(view)
    keys = list((collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict).keys(mapping))

    def at(k: Any) -> Any:
        if tables.is_table(mapping):
            return _row_now(mapping, "items" if has_keys else "values", k)
        sequences.refuse_poisoned(mapping)
        if isinstance(k, Traced) or not dict.__contains__(mapping, keys[k]):
            return _elements(tuple(view)).at(k)
        value = dict.__getitem__(mapping, keys[k])
        return (keys[k], value) if has_keys else value

    return _elements(first).through(at)


def _same_size(container: Any) -> Callable[[Test], None]:
    is_deque = isinstance(container, collections.deque)
    length = functools.partial(sequences.length if is_deque else tables.length, container)
    noun = "Set" if isinstance(container, set) else "dictionary"
    is_linked = is_deque or isinstance(container, collections.OrderedDict)
    change = f"{type(container).__name__} mutated" if is_linked else f"{noun} changed size"
    size = length()

    def check(continues: Test) -> None:
        if (is_same := length() == size) is not True:
            if_(continues(), lambda: require(is_same, RuntimeError, f"{change} during iteration"))

    return check


def _defines_iteration(value: Any) -> bool:
    return special_method(value, "__iter__") is not None


def _rows(array: Traced) -> Indexed:
    if not array.ndim:
        raise TypeError(
            f"'{array.type}' object is not iterable" if array.kind is not Kind.ARRAY else "iteration over a 0-d array"
        )
    count = array.shape[0]

    def at(k: Any) -> Any:
        with current().unchecked():
            return array[k]

    return Indexed(lambda: count, at, reading=Reading.FIXED if array.ndim > 1 else Reading.STORED)


def _elements(sequence: Any) -> Indexed:
    def at(k: Any) -> Any:
        will_read(sequence)
        with current().unchecked():
            return sequences.get_item(sequence, k)

    def length() -> Any:
        will_read(sequence)
        return sequences.length(sequence)

    can_stage = sequences.has_segment(sequence) or sequences.is_long_table(sequence)
    return Indexed(length, at, can_stage, isinstance(sequence, SEQUENCES))


def combined(parts: Sequence[Indexed], at: Callable[[Any], Any]) -> Indexed:
    """Items that end with the shortest of `parts`."""

    def length() -> Any:
        return functools.reduce(lesser, [part.length() for part in parts]) if parts else 0

    items = Indexed(length, at, all(part.can_stage for part in parts), any(part.follows_list for part in parts))
    items.checks = tuple(check for part in parts for check in part.checks)
    items.reading = max((part.reading for part in parts), default=Reading.FIXED)
    return items


def through_protocol(iterable: Any) -> Any:
    """A generator or a library's iterator in the place of an instance whose own methods say how to iterate."""
    if start := special_method(iterable, "__iter__"):
        step = special_method(iterator := start(), "__next__")
        return invoke(basics.until_stopped, step) if step else iterator
    get = None if hasattr(type(iterable), "__iter__") else special_method(iterable, "__getitem__")
    return invoke(basics.until_out_of_range, get) if get else iterable


def for_(iterable: Any, body: Callable[[Any], None], continues: Test = lambda: True) -> None:
    cases(iterable, lambda each: _for(through_protocol(each), body, continues))


def _for(iterable: Any, body: Callable[[Any], Any], continues: Test) -> None:
    if isinstance(iterable, StagedGenerator) and iterable.started is None and not iterable.sees_errors:
        iterable.each(lambda item: body(item) or negation(continues()))
        return
    items = indexed(iterable)
    if items is None:
        _for_over_iterator(python_iter(iterable), body, continues)
        return

    def test(index: Any) -> bool | Traced:
        if not items.follows_list:
            return continues()
        count = items.length()
        loop.can_stage |= isinstance(count, Traced)  # the body has added to it
        return if_(continues(), lambda: index < count, lambda: False)  # type: ignore[no-any-return]

    def step(index: Any) -> None:
        body(items.at(index))
        for check in items.checks:
            check(continues)

    loop = PythonLoop(body.__code__, step, lambda k: as_condition(test(k)), items.length())
    loop.is_count_fixed, loop.can_stage = not items.follows_list, items.can_stage
    effects = current().effects
    loop.run()
    if current().effects > effects:
        _note_iterated(iterable)
    if items.at_end:
        if_(continues(), items.at_end)


def _note_iterated(iterable: Any) -> None:
    """A loop goes over a copy of a dict's or a set's items, and Python would see a host call's change to those."""
    for held in _containers_of(iterable):
        if isinstance(held, dict | set):
            will_read(held, is_copied=isinstance(iterable, ValuesView | ItemsView))


def _for_over_iterator(iterator: Iterator[Any], body: Callable[[Any], None], continues: Test) -> None:
    pending: list[Any] = []

    def pull() -> bool:
        pending[:] = itertools.islice(iterator, 1)
        return bool(pending)

    PythonLoop(
        body.__code__, lambda k: body(pending[0]), lambda k: if_(continues(), pull, lambda: False), can_stage=False
    ).run()


def while_(test: Test, body: Callable[[], None], continues: Test = lambda: True) -> None:
    PythonLoop(body.__code__, lambda k: body(), lambda k: as_condition(if_(continues(), test, lambda: False))).run()


def negation(condition: bool | Traced) -> bool | Traced:
    return not condition if isinstance(condition, bool) else condition ^ True


def list_of(iterable: Any) -> list[Any]:
    """`list(iterable)`. The result may hold list segments."""
    if sequences.is_sequence(iterable) and not _defines_iteration(iterable):
        sequences.check_readable(iterable)
        return new(list(iterable))  # type: ignore[no-any-return]
    items: list[Any] = new([])
    for_(iterable, lambda item: sequences.append(items, item))
    return items


def python_iter(iterable: Any) -> Iterator[Any]:
    """A real iterator, for Python itself to run. The length must be known during capture."""
    iterable = through_protocol(current_environment().resolved(iterable))
    if isinstance(iterable, Cursor):
        return iterable
    if items := indexed(iterable):
        return iter(items)
    if isinstance(iterable, StagedGenerator):
        iterable = iterable.pulled()
    if is_outer(iterable) and isinstance(iterable, Iterable):
        raise UnsupportedError(
            f"A {type(iterable).__name__} from outside the function is iterated, which a program cannot repeat.",
            HostCallCure("pass a list or an array, or use `ts.host_call`."),
        )
    will_dispatch_on(iterable, "iterated")
    return _watched(iter(iterable), current().births.get(id(iterable), (BEFORE_TRACING,))[0])


def _watched(iterator: Iterator[Any], born: int) -> Iterator[Any]:
    def step() -> Any:
        advance(born)
        return next(iterator)

    return iter(step, object())


def unpack(value: Any, layout: Any) -> Any:
    """`value` as nested tuples that fit a target. `layout` is None for a name, "*" for a star, else a tuple."""
    if layout is None or layout == "*":
        return value
    return cases(value, lambda each: tuple(map(unpack, _unpack_level(each, layout), layout)))


def _unpack_level(value: Any, layout: tuple[Any, ...]) -> Sequence[Any]:
    star, wanted = layout.index("*") if "*" in layout else None, len(layout)
    value = list_of(value) if isinstance(value, StagedGenerator | Cursor) else value
    items = indexed(value) or _elements(
        tuple(itertools.islice(python_iter(value), None if star is not None else wanted + 1))
    )
    count = items.length()
    if star is not None:
        complaint = f"not enough values to unpack (expected at least {wanted - 1}, got "
        require(count >= wanted - 1, ValueError, complaint, count, ")")
        size = count - (wanted - 1)
        starred = Indexed(lambda: size, lambda k: items.at(k + star))
        middle = list_of(starred) if isinstance(size, Traced) else new(list(starred))
        return [*map(items.at, range(star)), middle, *(items.at(size + k) for k in range(star, wanted - 1))]
    require(count >= wanted, ValueError, f"not enough values to unpack (expected {wanted}, got ", count, ")")
    require(count <= wanted, ValueError, f"too many values to unpack (expected {wanted})")
    return [items.at(k) for k in range(wanted)]
