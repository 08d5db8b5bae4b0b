"""Patterns: the structure with which Python values cross from one block to another.

A pattern fits all the values that meet at a join. It flattens any of them into the same row of IR values, and
builds from such a row the one value that stands for them all. `joins.py` has an example.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.errors import RunTimeValueError
from tostatic_runtime.ir import INT, OBJECT, Block, Descriptor, Kind, Value, array, sizes, weak
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.effects import host, render
from tostatic_runtime.ops.primitives.lists import list_get, list_put, list_stack
from tostatic_runtime.ops.staging.symbolic import Symbolic

from ..state.arrays import Traced, TracedBuffer, handle
from ..state.exceptions import exception_parts
from ..state.forms import ContainerForm, parts_of, table_parts
from ..state.journal import Field, Location, Writes
from ..state.layouts import looked_up
from ..state.storage import ObjectStorage, Storage, storage_of
from ..state.text import Deferred, Text, joined, pieces_of
from ..state.trace import Trace, current
from ..state.values import BEFORE_TRACING, DEAD, Opaque, Poison, ScalarUnion, TaggedUnion, identity


@dataclass(eq=False)
class Side:
    """One predecessor of a join: its block, and the final value of each location that it wrote."""

    block: Block
    finals: Writes = field(default_factory=dict)

    def read(self, location: Location) -> Any:
        return self.finals[location.key][1] if location.key in self.finals else location.get()

    def state_of(self, buffer: TracedBuffer) -> Any:
        return self.read(Field(buffer, "state", buffer.born))

    def has_changed(self, value: Any) -> bool:
        """Whether tracing has gone on to change an object that is younger than the join."""
        return False

    def parts(self, value: Any) -> tuple[ContainerForm, Sequence[Any]] | None:
        return self.parts_by(value, self.read)

    @staticmethod
    def parts_by(value: Any, read: Callable[[Location], Any]) -> tuple[ContainerForm, Sequence[Any]] | None:
        if isinstance(value, Text):
            return ContainerForm(Text, value.template), value.operands
        if isinstance(value, BaseException) and not current().environment.holds(value):
            return exception_parts(value)
        return parts_of(value, read)


class Roots:
    """Supplies the may-alias roots of each part of a value while a pattern builds it."""

    def __init__(
        self, for_all: Iterable[Storage] | None = None, *, keeps_stacks: bool = False, follow_an_iteration: bool = False
    ) -> None:
        self.for_all, self.keeps_stacks = for_all, keeps_stacks
        self.follow_an_iteration = follow_an_iteration  # the values come from a loop that is sure to have run
        self._between: dict[frozenset[Pattern], Storage] = {}

    def of(self, pattern: Pattern) -> list[Storage]:
        if self.for_all is not None:
            return list(self.for_all)
        pairs = (frozenset([pattern, partner]) for partner in pattern.partners)
        return [*pattern.roots, *(self._between.setdefault(pair, Storage()) for pair in pairs)]


class Pattern:
    roots: frozenset[Storage] = frozenset()  # storage from before the join that it may be
    partners: Sequence[Pattern] = ()  # other parts of the same join that it may be
    children: Sequence[Pattern] = ()
    can_flatten_absent = False  # its row is right, and cheap, even on a path where the value is only a placeholder

    def types(self) -> list[Descriptor]:
        return [type for child in self.children for type in child.types()]

    def signature(self) -> Hashable:
        """A key that is equal for two patterns which flatten and build alike."""
        return type(self), *(child.signature() for child in self.children)

    def layout(self) -> Hashable:
        """A key for its own columns in a list segment. It leaves out sizes, since a column takes items of any size."""
        return type(self).__name__, len(self.children)

    def flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        """The row of IR values for `value`. It adds nodes to the open block, which must be that of `side`."""
        if value is DEAD:
            return [trace.placeholder(type) for type in self.types()]
        if isinstance(self, Same):
            return []
        value = trace.environment.resolved(value)
        if isinstance(value, TaggedUnion) and not isinstance(value, ScalarUnion):
            return self._flatten_among(trace, value, 0, side)
        return self._flatten(trace, value, side)

    def _flatten_among(self, trace: Trace, union: TaggedUnion, k: int, side: Side) -> list[Value]:
        """Flatten a tagged union, with a branch for each option from the kth on."""
        if k == len(union.options) - 1:
            return self.flatten(trace, union.options[k], side)
        with trace.on_values():
            chosen = trace.lift(Symbolic(union.which) == k)
        return trace.branch(
            chosen,
            lambda: self.flatten(trace, union.options[k], side),
            lambda: self._flatten_among(trace, union, k + 1, side),
        )

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        raise NotImplementedError

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        raise NotImplementedError

    def walk(self) -> Iterator[Pattern]:
        yield self
        for child in self.children:
            yield from child.walk()


class Same(Pattern):
    """The same object on every path."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def signature(self) -> Hashable:
        return Poison if isinstance(self.value, Poison) else identity(self.value)

    def layout(self) -> Hashable:
        return self.signature()

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        return self.value


class LeafPattern(Pattern):
    """A number, or the state of a buffer."""

    def __init__(self, type: Descriptor, *, is_state: bool, name: str) -> None:
        self.type, self.is_state, self.name = type, is_state, name

    def types(self) -> list[Descriptor]:
        return [self.type]

    def signature(self) -> Hashable:
        return self.type

    def layout(self) -> Hashable:
        return self.type.kind, self.type.dtype, self.type.ndim

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        wanted = {"dtype": self.type.dtype, "kind": self.type.kind}
        if isinstance(value, Traced):
            data = value.value_to_pass_on(side.state_of(value.buffer))
        else:
            with np.errstate(all="ignore"):
                data = trace.lift(value if isinstance(value, Symbolic) else cast.kernel(value, **wanted))
        if (data.type.dtype, data.type.kind) != (self.type.dtype, self.type.kind):
            (data,) = trace.emit(cast, [data], wanted)
        return [data]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        value = next(values)
        value.name = value.name or self.name
        if self.is_state:
            return Symbolic(value)
        return handle(value)


class ObjectLeaf(Pattern):
    """A Python object that the running program has made."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def types(self) -> list[Descriptor]:
        return [OBJECT]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        return [value.value]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        return Opaque(next(values), self.cls)


class EncodedText(Pattern):
    """A string that is made from an object of the running program, such as an error's message, as its UTF-8 bytes."""

    _TYPE, _CODEC = array(np.dtype(np.uint8), (sizes.RAGGED,)), ("utf-8", "surrogatepass")

    @classmethod
    def fits(cls, value: Any) -> bool:
        sorts = set(map(type, value.operands)) if isinstance(value, Text) else set()
        return (Opaque in sorts and Deferred not in sorts) or cls._bytes_of(value) is not None

    @classmethod
    def _bytes_of(cls, value: Any) -> Symbolic | None:
        only = value.operands[0] if isinstance(value, Text) and value.template == ((0, "", ""),) else None
        return only.args[0] if isinstance(only, Deferred) and only.make is str else None

    def types(self) -> list[Descriptor]:
        return [self._TYPE]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        if (encoded := self._bytes_of(value)) is not None:
            return [encoded.value]
        template, codec = value.template, self._CODEC

        def encode_text(*operands: Any) -> tuple[Any, ...]:
            return (np.array(bytearray(render(template, operands), *codec), np.uint8),)

        with trace.uncovered():
            return trace.emit(host, [x.value for x in value.operands], {"fn": encode_text, "returns": (self._TYPE,)})

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        return Text(((0, "", ""),), (Deferred(str, (Symbolic(next(values)), *self._CODEC)),))


class Struct(Pattern):
    """A container or an instance of one form."""

    def __init__(self, form: ContainerForm, children: Sequence[Pattern]) -> None:
        self.form, self.children = form, children

    def signature(self) -> Hashable:
        return self.form.identity(), super().signature()

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        parts = side.parts(value)
        assert parts
        pairs = zip(self.children, parts[1], strict=True)
        return [flat for child, part in pairs for flat in child.flatten(trace, part, side)]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        children = [child.build(values, roots) for child in self.children]
        return (
            Text(self.form.keys, tuple(children))
            if self.form.cls is Text
            else _made(self.form, children, roots.of(self))
        )


def _made(form: ContainerForm, children: Sequence[Any], roots: Sequence[Storage]) -> Any:
    made = form.make(children)
    if form.is_mutable:
        ObjectStorage(made, roots).identity = None
    return made


class WithIdentity(Pattern):
    """A mutable container or an instance, followed by its run-time identity."""

    def __init__(self, contents: Pattern) -> None:
        self.children = [contents]

    def types(self) -> list[Descriptor]:
        return [*super().types(), weak(INT)]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        storage = storage_of(value)
        number = storage.number(trace)
        if storage.born == BEFORE_TRACING and not trace.environment.holds(
            value
        ):  # each iteration may have made its own
            with trace.on_values(), trace.unchecked():
                number = trace.lift(side.read(trace.clock_field) + storage.serial)
        return [*self.children[0].flatten(trace, value, side), number]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        made = self.children[0].build(values, roots)
        storage_of(made).identity = next(values)
        return made


class OneOf(Pattern):
    """Values of different families, such as None and an array."""

    last: int | None = None  # the one family that they are of at the end of a loop's iteration, if there is one

    def __init__(self, families: Sequence[Hashable], children: Sequence[Pattern], family_of: Any) -> None:
        self.families, self.children, self._family_of = families, children, family_of

    def types(self) -> list[Descriptor]:
        return [weak(INT), *super().types()]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        which = self.families.index(self._family_of(value, side))
        rows = (child.flatten(trace, value if k == which else DEAD, side) for k, child in enumerate(self.children))
        return [trace.const(which), *itertools.chain.from_iterable(rows)]

    def _flatten_among(self, trace: Trace, union: TaggedUnion, k: int, side: Side) -> list[Value]:
        """A union of views passes its rows on as they are, since a branch for each would fill in all the others."""
        are_nested = any(option is DEAD or type(option) is TaggedUnion for option in union.options)
        if are_nested or not any(child.can_flatten_absent for child in self.children):
            return super()._flatten_among(trace, union, k, side)
        options = list(map(trace.environment.resolved, union.options))
        places = [self.families.index(self._family_of(option, side)) for option in options]
        row = [looked_up(places, {union.which: len(places)})]
        for place, child in enumerate(self.children):
            own = [option if at == place else DEAD for option, at in zip(options, places, strict=True)]
            if places.count(place) == 0 or (places.count(place) == 1 and child.can_flatten_absent):
                row += child.flatten(trace, own[places.index(place)] if place in places else DEAD, side)
            else:
                row += child.flatten(trace, TaggedUnion(union.which, own), side)
        return row

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        union = TaggedUnion(next(values), [child.build(values, roots) for child in self.children])
        return union.options[self.last] if roots.follow_an_iteration and self.last is not None else union


class ListSegment(Storage):
    """A run-time number of items, as one element of a real list or tuple. Each leaf of the item has a tensor array."""

    is_stacked = False  # its columns are arrays, as those of an inner segment are on their way out of the program
    is_filled = False  # it is known to have an item

    def __init__(self, item: Pattern, length: Value, columns: Sequence[Value], roots: Iterable[Storage]) -> None:
        super().__init__(roots)
        self.item, self.length, self.columns = item, length, columns
        self.fault: Poison | None = None
        current().has_segments = True

    def invalidate(self, trace: Trace, poison: Poison) -> None:
        trace.journal.write(Field(self, "fault", self.born), poison)

    def row(self, position: Any) -> list[Value]:
        """The IR values of the item at a position that is known to exist."""
        trace = current()
        if self.is_stacked:
            return [trace.placeholder(type) for type in self.item.types()]
        with trace.unchecked():
            return [trace.stage(list_get, [column, position], {})[0] for column in self.columns]

    def at(self, position: Any) -> Any:
        return self.item.build(iter(self.row(position)), Roots(self.roots))

    def count(self) -> Traced:
        return handle(self.length)

    def refuse(self, *_: Any) -> NoReturn:
        raise RunTimeValueError(
            "This list has a length that is known only when the program runs, and is used in a way that needs it now.",
            "loop over it, index it, or make it an array with `np.stack` or `np.array`.",
            values=(self.length,),
        )

    __array__ = __float__ = __index__ = __str__ = __repr__ = __lt__ = __gt__ = __add__ = __radd__ = refuse


def has_an_item(elements: Iterable[Any]) -> bool:
    """Whether a sequence with these elements is known not to be empty."""
    return any(not isinstance(element, ListSegment) or element.is_filled for element in elements)


class Items(Pattern):
    """A list or a tuple whose length differs between the paths."""

    is_filled = ends_filled = False  # it has an item on every path; at the end of a loop's iteration

    def __init__(self, form: ContainerForm, item: Pattern) -> None:
        self.form, self.item, self.held = form, item, Pattern()  # `held` is what the items may share memory with

    def types(self) -> list[Descriptor]:
        return [weak(INT), *(type.but(kind=Kind.LIST, item_kind=type.kind) for type in self.item.types())]

    def signature(self) -> Hashable:
        return self.form.identity(), self.item.signature(), self.is_filled

    def layout(self) -> Hashable:
        return _layout(self.item)

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        parts = side.parts(value)
        assert parts
        return self.pack(trace, (table_parts(*parts) if self.form.is_table else parts)[1], side)

    def pack(self, trace: Trace, elements: Sequence[Any], side: Side) -> list[Value]:
        row = [trace.placeholder(type) for type in self.types()]
        for k, element in enumerate(elements):
            if not isinstance(element, ListSegment):
                row = self._append(trace, row, element, side)
            elif k == 0 and _layout(element.item) == _layout(self.item):
                row = [element.length, *element.columns]
            else:

                def copy(i: Value, *row: Value, segment: ListSegment = element) -> list[Value]:
                    return [trace.const(True), *self._append(trace, row, segment.at(i), side)]

                row = trace.loop(element.length, trace.const(True), row, copy)
        return row

    def _append(self, trace: Trace, row: Sequence[Value], element: Any, side: Side) -> list[Value]:
        length, *columns = row
        cells = zip(columns, self.item.flatten(trace, element, side), strict=True)
        with trace.on_values(), trace.unchecked():
            return list(map(trace.lift, [Symbolic(length) + 1, *(list_put(c, length, cell) for c, cell in cells)]))

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        length, *columns = itertools.islice(values, len(self.types()))
        segment = ListSegment(self.item, length, columns, roots.of(self.held))
        segment.is_filled = self.is_filled or (roots.follow_an_iteration and self.ends_filled)
        return _made(self.form, [segment], roots.of(self))


class Words(Pattern):
    """A string that is built up piece by piece."""

    def __init__(self, pieces: Pattern) -> None:
        self.children = [pieces]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        return self.children[0].flatten(trace, tuple(pieces_of(value)), side)

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        return joined(self.children[0].build(values, roots))


class InnerItems(Items):
    """A sequence of run-time length inside another. Tensor arrays do not nest, so each of its columns is stacked."""

    def types(self) -> list[Descriptor]:
        return [weak(INT), *(array(type.dtype, (sizes.RAGGED, *type.shape)) for type in self.item.types())]

    def _flatten(self, trace: Trace, value: Any, side: Side) -> list[Value]:
        length, *columns = Items(self.form, self.item)._flatten(trace, value, side)
        ends = [trace.placeholder(type) for type in self.item.types()]  # so that there is something to stack
        with trace.on_values(), trace.unchecked():
            return [length, *(list_stack(list_put(c, length, end)).value for c, end in zip(columns, ends, strict=True))]

    def build(self, values: Iterator[Value], roots: Roots) -> Any:
        trace, plain = current(), Items(self.form, self.item)
        length, *stacked = map(Symbolic, itertools.islice(values, len(self.types())))
        if roots.keeps_stacks:
            made = plain.build(iter([length.value, *(rows.value for rows in stacked)]), roots)
            made[0].is_stacked = True
            return made

        def unstack(i: Symbolic, *columns: Symbolic) -> list[Any]:
            rows = (
                cast(rows[i], dtype=type.dtype, kind=type.kind)
                for rows, type in zip(stacked, self.item.types(), strict=True)
            )
            return [list_put(column, i, row) for column, row in zip(columns, rows, strict=True)]

        empty = [trace.placeholder(type) for type in plain.types()[1:]]
        with trace.on_values(), trace.unchecked():
            columns = trace.repeat(length, empty, unstack)
        return plain.build(iter([length.value, *(column.value for column in columns)]), roots)


def _layout(pattern: Pattern) -> Hashable:
    return tuple(part.layout() for part in pattern.walk())
