"""Pattern inference: finds the least general pattern that fits the values which meet at a join.

Values are grouped into *families* that can merge, and containers are joined part by part. For

    best = (k, x[:k]) if c else None

the tuple and None are two families, which gives `OneOf(Struct(tuple, [LeafPattern, ArrayLeaf]), Same(None))`. Each arm
flattens its value to the same row: a tag, an int, an array and the array's bookkeeping. The arm with None fills in
placeholders. From the results of the `if`, the pattern builds a `TaggedUnion` of a traced tuple and None. Values that
no pattern fits become `Poison`.
"""

from __future__ import annotations

import enum
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tostatic_runtime.errors import JoinError
from tostatic_runtime.ir import MAX_INT, Descriptor, Kind, promoted, sizes
from tostatic_runtime.ir.descriptor import WEAK_DTYPES
from tostatic_runtime.ops.staging.symbolic import Staged, Symbolic

from ...convert import is_generated
from ..state.aliases import TRACKED_ALIASES
from ..state.arrays import Traced, TracedBuffer
from ..state.forms import DICTS, ContainerForm, table_parts
from ..state.journal import Entries, Field
from ..state.storage import MERGED_VIEWS, Storage, storage_of
from ..state.text import Text, pieces_of
from ..state.trace import Trace
from ..state.values import DEAD, MISSING, Opaque, Poison, ScalarUnion, TaggedUnion, identity, is_primitive
from .arrays import array_pattern, joined_shape
from .enclosed import enclosed_state
from .patterns import (
    EncodedText,
    InnerItems,
    Items,
    LeafPattern,
    ListSegment,
    ObjectLeaf,
    OneOf,
    Pattern,
    Same,
    Side,
    Struct,
    WithIdentity,
    Words,
    has_an_item,
)
from .scalars import Scalars, descriptor_of, options_of, scalar_type
from .views import ViewPattern, view_family

Sample = tuple[Any, Side]
Family = Callable[[Any, Side], Hashable]
_NUMBER, _ARRAY = "number", "array"
_MOST_OPTIONS, _MOST_OBJECTS, _DEEPEST = 32, 8, 16


class _Mismatch(Exception):
    def __init__(self, what: str, cure: str = "give it one type on every path, or use two names.") -> None:
        self.what, self.cure = what, cure


class Join:
    """The pattern inference for one join point. Whatever was born before `start` is visible on all of its paths."""

    step, whole = "iteration", "loop"  # for messages

    def __init__(
        self, trace: Trace, start: int, blamed: tuple[Any, ...], before_loop: Side | None = None, place: str = ""
    ) -> None:
        self.trace, self.start, self.blamed, self.before_loop = trace, start, blamed, before_loop
        self.is_among_cases = False  # it joins what one operation gave for each option of a `TaggedUnion`
        # A loop that is sure to run is better off peeling that iteration.
        self.first_iteration_follows: Side | None = None
        self.iteration_end: Side | None = None
        self.sharers: dict[Pattern, set[Storage]] = {}
        self._enclosures: list[tuple[Same, set[Any], Poison]] = []  # each with the new storage that it holds
        self._place = place or ("round this loop" if before_loop else "after this branch")
        self._name, self._depth, self._in_list = "", 0, False

    def pattern(self, name: str, samples: Sequence[Sample]) -> Pattern:
        self._name = name
        return self._infer(samples)

    def flatten_rows(self, names: Sequence[str], rows: Sequence[Sequence[Any]], sides: Sequence[Side]) -> list[Pattern]:
        """Make each side's block yield its row of values. Returns the pattern of each column."""
        columns = zip(*rows, strict=True)
        patterns = [
            self.pattern(name, list(zip(c, sides, strict=True))) for name, c in zip(names, columns, strict=True)
        ]
        self.finish()
        for side, row in zip(sides, rows, strict=True):
            with self.trace.inside(side.block):
                pairs = zip(patterns, row, strict=True)
                side.block.yields = [flat for each, value in pairs for flat in each.flatten(self.trace, value, side)]
        return patterns

    def one_list(self, elements: Sequence[Any], side: Side) -> Pattern:
        """The pattern that packs `elements` into one list segment."""
        self._name, self._place = "an item", "in a list that is indexed or measured at run time"
        pattern = self._items(ContainerForm(list), [(element, side) for element in elements])
        self.finish()
        return pattern

    def finish(self) -> Hashable:
        """Give each pattern its may-alias sets. Returns them as a key, so that a loop can test for a fixed point."""
        holders: dict[Storage, list[Pattern]] = defaultdict(list)
        for pattern, roots in self.sharers.items():
            pattern.roots = frozenset(root for root in roots if root.born < self.start)
            for root in roots - pattern.roots:
                holders[root].append(pattern)
        for same, state, poison in self._enclosures:  # the join makes a new array or list, and this has the old one
            same.value = same.value if state.isdisjoint(holders) else poison
        numbers = {pattern: k for k, pattern in enumerate(self.sharers)}
        for pattern, roots in self.sharers.items():
            partners = {other for root in roots for other in holders.get(root, ()) if other is not pattern}
            pattern.partners = sorted(partners, key=numbers.__getitem__)
        return tuple((pattern.roots, tuple(numbers[other] for other in pattern.partners)) for pattern in self.sharers)

    def _infer(self, samples: Sequence[Sample]) -> Pattern:
        samples = [sample for sample in samples if sample[0] is not DEAD]
        if not samples:
            return Same(DEAD)
        if len({identity(value) for value, _ in samples}) > 1:
            samples = [(self.trace.environment.resolved(value), side) for value, side in samples]
        first = samples[0][0]
        if all(identity(value) == identity(first) for value, _ in samples) and self._is_old(first):
            return Same(first)
        options = _options(samples)
        for option in options:
            if (poison := _poison_in(*option)) is not None:
                return Same(poison)
        self._depth += 1
        try:
            family = self._with_views_apart(options, self._way_to_tell_apart(samples))
            return self._of_families(options, self._for_items(family) if self._in_list else family)
        except _Mismatch as mismatch:
            return Same(self._poison(mismatch))
        finally:
            self._depth -= 1

    def _way_to_tell_apart(self, samples: Sequence[Sample]) -> Family:
        """The family function for these samples. Arrays of different types stay apart only if they already were."""
        if self.is_among_cases or any(
            isinstance(value, TaggedUnion) and _has_several_numbers(value, side) for value, side in samples
        ):
            return _family_by_type
        # A sum that starts from a plain 0 becomes an array only if something is added to it.
        scalars = [(value, side) for value, side in _options(samples) if _family_by_rank(value, side) == _NUMBER]
        are_plain = all(
            type(value) in WEAK_DTYPES and side is not self.first_iteration_follows for value, side in scalars
        )
        return _family_by_rank if are_plain else family_of

    def _with_views_apart(self, options: Sequence[Sample], family: Family) -> Family:
        """`family`, refined to keep views as views, if merging them has led an earlier attempt to poison."""
        types = {_family_by_type(*option) for option in options if family_of(*option) == _NUMBER}
        if len(types) > 1 or not any(self._view_family(value) for value, _ in options):
            return family
        if MERGED_VIEWS not in self.trace.specialised:
            self.trace.speculated.add(MERGED_VIEWS)
            return family
        return lambda value, side: view_family(value, self.start) or family(value, side)

    def _for_items(self, family: Family) -> Family:
        """`family`, for a list. That has no column for objects, so it holds an old one by a tag, and text as bytes."""

        def of_item(value: Any, side: Side) -> Hashable:
            if EncodedText.fits(value):
                return EncodedText
            return id(value) if isinstance(value, Opaque) and self._is_old(value) else family(value, side)

        return of_item

    def _view_family(self, value: Any) -> Hashable | None:
        return None if self._in_list else view_family(value, self.start)

    def _poison(self, mismatch: _Mismatch) -> Poison:
        name = self._name
        subject = "The result" if is_generated(name) or not name else name.capitalize() if " " in name else f"`{name}`"
        if self._depth > 1:
            subject = f"A part of {subject[0].lower()}{subject[1:]}"
        return Poison(
            JoinError, f"{subject} {mismatch.what}, {self._place}.", mismatch.cure, self.trace.where(), self.blamed
        )

    def _is_old(self, value: Any) -> bool:
        if isinstance(value, Traced | ListSegment | TaggedUnion | Text | Opaque):
            return value.born < self.start
        if id(value) in self.trace.storages:
            return self.trace.storages[id(value)].born < self.start
        if inspect.isbuiltin(value) and id(value.__self__) in self.trace.storages:
            return self._is_old(value.__self__)
        return self._is_stable(value)

    def _is_stable(self, value: Any) -> bool:
        """Whether it holds nothing that was traced, and is the same object each time that a block is traced."""
        lasting = is_primitive(value) or isinstance(value, enum.Enum | Poison | np.ufunc) or inspect.isbuiltin(value)
        return lasting or inspect.isclass(value) or inspect.ismodule(value) or self.trace.environment.holds(value)

    def _of_families(self, options: Sequence[Sample], family: Family) -> Pattern:
        if self._depth > _DEEPEST:
            raise _Mismatch("is nested too deeply, or holds itself")
        if len(objects := self._old_objects(options)) > 1:
            return OneOf(list(objects), list(map(Same, objects.values())), lambda value, side: id(value))
        families = _grouped(options, family)
        if len(families) == 1:
            return self._of_family(options)
        members = [samples[0] for samples in families.values()]
        present = [(value, side) for value, side in members if value is not None and value is not MISSING]
        sorts = {family_of(*member) for member in present}
        if len(sorts) > 1 and not self.is_among_cases and any(_is_data(*member) for member in present):
            raise _Mismatch(f"is {_sort_of(present[0][0])} on one path and {_sort_of(present[1][0])} on another")
        are_many = len(families) > _MOST_OBJECTS or any(map(_is_built_up, options))
        if are_many and not self._in_list and all(isinstance(value, str | Text) for value, _ in options):
            pieces = self._items(
                ContainerForm(tuple), [(piece, side) for value, side in options for piece in pieces_of(value)]
            )
            return Words(pieces) if isinstance(pieces, Items) else pieces
        if len(families) > (_MOST_OBJECTS if self.before_loop and not self._in_list else _MOST_OPTIONS):
            raise _Mismatch("takes too many different values that are not numbers")
        return self._one_of(families, family)

    def _one_of(self, families: dict[Hashable, list[Sample]], family: Family) -> OneOf:
        pattern = OneOf(list(families), list(map(self._of_family, families.values())), family)
        pattern.last = self._last_of(dict(enumerate(families.values())))
        return pattern

    def _last_of(self, groups: dict[Any, list[Sample]]) -> Any:
        """The key of the only group that occurs at the end of a loop's iteration, or None."""
        keys = [key for key, samples in groups.items() if any(side is self.iteration_end for _, side in samples)]
        return keys[0] if len(keys) == 1 else None

    def _old_objects(self, options: Sequence[Sample]) -> dict[int, Any]:
        """The options by id, if they are a few lists or instances from before the join. Those need no merging."""
        objects = {id(value): value for value, _ in options}
        alike = len({type(value) for value in objects.values()}) == 1
        are_old = all(key in self.trace.storages and self._is_old(value) for key, value in objects.items())
        return objects if alike and are_old and len(objects) <= _MOST_OBJECTS else {}

    def _of_family(self, samples: Sequence[Sample]) -> Pattern:
        first = samples[0][0]
        if all(identity(value) == identity(first) for value, _ in samples) and self._is_old(first):
            return Same(first)
        if MERGED_VIEWS in self.trace.specialised and (views := self._views(samples)):
            return views
        if family_of(*samples[0]) == _NUMBER:
            return self._numbers(samples)
        if self._in_list and EncodedText.fits(first):
            return EncodedText()
        if isinstance(first, Opaque):
            if self._in_list:
                raise _Mismatch("holds an error or a new random generator", "keep `str(error)`, or a seed, instead.")
            return ObjectLeaf(first.cls)
        if (parts := [side.parts(value) for value, side in samples])[0]:
            return self._container(samples, parts)  # type: ignore[arg-type]
        if self.before_loop and all(side is not self.before_loop for _, side in samples):
            raise _Mismatch(
                f"is {_sort_of(first)} that each {self.step} makes anew", f"make it before the {self.whole}."
            )
        return self._enclosure(samples)

    def _enclosure(self, samples: Sequence[Sample]) -> Pattern:
        """The pattern of an object that cannot be taken apart, and so has the state in which tracing left it."""
        same = Same(samples[0][0])
        state = [(x, side) for _, side in samples for x in enclosed_state(self.trace, same.value, side, self.start)]
        mismatch = _Mismatch("is an iterator or a function with state of its own", "make it before the `if` or `try`.")
        if any(side.has_changed(x) for x, side in state):
            raise mismatch
        storages = {x.buffer if isinstance(x, Traced) else self.trace.storages.get(id(x)) for x, _ in state}
        self._enclosures += [(same, storages, self._poison(mismatch))] if state else []
        return same

    def _numbers(self, samples: Sequence[Sample]) -> Pattern:
        """The pattern for numbers or arrays. Only those without axes may differ in type."""
        if any(type(value) is int and abs(value) > MAX_INT for value, _ in samples):
            raise _Mismatch("is an int past 64 bits on one path", "make it a float.")
        if any(isinstance(value, Symbolic) or _has_axes(value) for value, _ in samples):
            return self._leaf(samples)
        if len(families := _grouped(samples, _family_by_mutability)) > 1:
            return self._one_of(families, _family_by_mutability)
        options = [(option, side) for value, side in samples for option in options_of(value)]
        types = _grouped(options, lambda option, side: scalar_type(option))
        if len(types) == 1:
            return self._leaf(samples)
        patterns = {key: self._of_family(group) for key, group in types.items()}
        return Scalars(patterns, self._last_of(types), self._variable, self._in_list)

    @property
    def _variable(self) -> str:
        return self._name if self._name.isidentifier() and not is_generated(self._name) else ""

    def _views(self, samples: Sequence[Sample]) -> ViewPattern | None:
        """The pattern that keeps the samples as views, if all are views of one family."""
        views = [view for view, _ in samples]
        family, *others = set(map(self._view_family, views))
        return None if family is None or others else ViewPattern(views, family)

    def _container(self, samples: Sequence[Sample], parts: Sequence[tuple[ContainerForm, Sequence[Any]]]) -> Pattern:
        is_keyed = parts[0][0].cls in (Entries, set, *DICTS)
        if is_keyed and (parts[0][0].is_table or len({each.identity() for each, _ in parts}) > 1):
            parts = [table_parts(*each) for each in parts]
        form, sides = parts[0][0], [side for _, side in samples]
        columns = list(zip(*(children for _, children in parts), strict=False))
        aligned = len({len(children) for _, children in parts}) == 1 and all(map(self._is_aligned, columns))
        if len({each.identity() for each, _ in parts}) > 1:
            raise _Mismatch("has different attributes on different paths", "give it all of them beforehand.")
        if aligned and not form.is_table:
            pattern: Pattern = Struct(form, [self._infer(list(zip(c, sides, strict=True))) for c in columns])
        elif form.is_sequence:
            pattern = self._items(
                form, [(c, side) for (_, children), side in zip(parts, sides, strict=True) for c in children]
            )
            if isinstance(pattern, Items):
                empty = [side for (_, children), side in zip(parts, sides, strict=True) if not has_an_item(children)]
                pattern.is_filled, pattern.ends_filled = (
                    not empty,
                    all(side is not self.iteration_end for side in empty),
                )
        else:
            raise _Mismatch("has different lengths on different paths")
        if form.is_mutable and form.cls is not Text:
            self.sharers[pattern] = {root for value, _ in samples for root in storage_of(value).roots}
            if TRACKED_ALIASES in self.trace.specialised and not isinstance(pattern, Same):
                return WithIdentity(pattern)
        return pattern

    def _is_aligned(self, column: Sequence[Any]) -> bool:
        segments = [element for element in column if isinstance(element, ListSegment)]
        return not segments or (all(element is segments[0] for element in column) and self._is_old(segments[0]))

    def _items(self, form: ContainerForm, elements: Sequence[Sample]) -> Pattern:
        """The pattern of a sequence that may hold any of `elements`, any number of times."""
        is_inner = self._in_list
        outer, self.sharers, self._in_list = self.sharers, {}, True
        try:
            samples = []
            for element, side in elements:
                with self.trace.inside(side.block):
                    is_segment = isinstance(element, ListSegment) and _poison_in(element, side) is None
                    samples.append((element.at(0) if is_segment else element, side))
            item = self._infer(samples)
            if form.is_table and _poisoned_parts(item):
                item = self._rows_by_key(samples)
        finally:
            held, self.sharers, self._in_list = self.sharers, outer, is_inner
        if broken := _poisoned_parts(item):
            return broken[0]
        if is_inner and not all(sizes.is_static(type.shape) for type in item.types()):
            raise _Mismatch(
                "is a list of lists of arrays, all of run-time length", "join each inner list into one array."
            )
        pattern = (InnerItems if is_inner else Items)(form, item)
        self.sharers[pattern.held] = set().union(*held.values())
        return pattern

    def _rows_by_key(self, rows: Sequence[Sample]) -> Pattern:
        """The row pattern for a dict whose values differ in type: each key is a family of its own."""
        families: dict[Hashable, list[Sample]] = defaultdict(list)
        for row, side in _options(rows):
            if not isinstance(row, tuple) or not is_primitive(row[0]):
                raise _Mismatch("has keys that are known only at run time, and values of different types")
            families[_key_of(row, side)].append((row, side))
        return OneOf(list(families), list(map(self._infer, families.values())), _key_of)

    def _leaf(self, samples: Sequence[Sample]) -> Pattern:
        values = [value for value, _ in samples]
        type_ = _common_type(list(map(descriptor_of, values)))
        handles = [value for value in values if isinstance(value, Traced)]
        is_state, name = isinstance(values[0], Symbolic), self._variable
        if type_.kind is Kind.ARRAY and not is_state:
            leaf = array_pattern(type_, name, samples, self.start, in_list=self._in_list)
        else:
            leaf = LeafPattern(type_, is_state=is_state, name=name)
        shared = [each.buffer.roots for each in handles if each.kind is Kind.ARRAY]
        if shared:
            self.sharers[leaf] = set().union(*shared)
            self.trace.items_overlap |= self._in_list and self._repeats_a_temporary(samples)
        return leaf

    def _repeats_a_temporary(self, samples: Sequence[Sample]) -> bool:
        """Whether one path gives several arrays that may be views of one which the innermost loop's body has made."""
        loops = [transaction.start for transaction in self.trace.transactions if transaction.block.args]
        start = self.start if self.before_loop else max(loops, default=self.start)
        roots = ((id(side), root) for x, side in samples if isinstance(x, Traced) for root in x.buffer.roots)
        return any(
            n > 1 and isinstance(root, TracedBuffer) and root.born > start for (_, root), n in Counter(roots).items()
        )


def _options(samples: Sequence[Sample]) -> list[Sample]:
    """The samples, with each tagged union replaced by its options. A union of scalars counts as one number."""
    return [(option, side) for v, side in samples for option in (v.options if type(v) is TaggedUnion else [v])]


def _grouped(samples: Sequence[Sample], family: Family) -> dict[Any, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[family(*sample)].append(sample)
    return groups


def _is_built_up(sample: Sample) -> bool:
    return isinstance(sample[0], Text) and any(isinstance(piece, ListSegment) for piece in pieces_of(sample[0]))


def _poisoned_parts(pattern: Pattern) -> list[Pattern]:
    return [part for part in pattern.walk() if isinstance(part, Same) and isinstance(part.value, Poison)]


def _key_of(row: tuple[Any, Any], side: Side) -> Hashable:
    return identity(row[0])  # type: ignore[no-any-return]


def family_of(value: Any, side: Side) -> Any:
    """The family of a value: a key that is equal for values which can merge into one."""
    if isinstance(value, Staged | ScalarUnion | np.ndarray | np.number | np.bool) or type(value) in WEAK_DTYPES:
        return _NUMBER
    parts = side.parts(value)
    if parts is None:
        return (Opaque, value.cls) if isinstance(value, Opaque) else identity(value)
    form, children = parts
    if isinstance(value, BaseException):
        return form.identity()
    if form.cls is Text:  # each field is formatted from one type
        return form.identity(), *(scalar_type(x) for x in children if isinstance(x, Traced) and not x.ndim)
    return form.cls


def _family_by_rank(value: Any, side: Side) -> Hashable:
    family = family_of(value, side)
    return _ARRAY if family == _NUMBER and _has_axes(value) else family


def _family_by_type(value: Any, side: Side) -> Hashable:
    family = _family_by_rank(value, side)
    if family == _NUMBER:
        return _family_by_mutability(value, side)
    return (value.dtype, value.ndim) if family == _ARRAY else family


def _has_axes(number: Any) -> bool:
    return type(number) not in (*WEAK_DTYPES, ScalarUnion) and bool(number.ndim)


def _family_by_mutability(number: Any, side: Side) -> Hashable:
    """The family of a number. An array without axes can be written to, so it stays apart from scalars."""
    is_array = isinstance(number, np.ndarray) or (isinstance(number, Staged) and number.kind is Kind.ARRAY)
    return (number.dtype, 0) if is_array else _NUMBER


def _has_several_numbers(union: TaggedUnion, side: Side) -> bool:
    numbers = [option for option in union.options if family_of(option, side) == _NUMBER]
    return len(numbers) > 1 and any(map(_has_axes, numbers))


def _is_data(value: Any, side: Side) -> bool:
    """Whether it is an array or a container, which may not share a variable with another sort of value."""
    is_whole = isinstance(value, Text | BaseException)
    return not is_whole and (_family_by_rank(value, side) == _ARRAY or side.parts(value) is not None)


def _poison_in(value: Any, side: Side) -> Poison | None:
    if isinstance(value, Traced):
        value = side.state_of(value.buffer)
    elif isinstance(value, ListSegment):
        value = side.read(Field(value, "fault", value.born))
    elif isinstance(value, Entries) and value.keys:
        value = value.keys[0]
    return value if isinstance(value, Poison) else None


def _common_type(types: Sequence[Descriptor]) -> Descriptor:
    first = types[0]
    for other in types:
        if other.ndim != first.ndim:
            cure = "give it the same number of axes on every path, or use two names."
            raise _Mismatch(f"is {_spelled(first)} on one path and {_spelled(other)} on another", cure)
        if first.ndim and other.dtype != first.dtype:
            cure = f"give it one dtype on every path, as with `.astype(np.{np.result_type(first.dtype, other.dtype)})`."
            raise _Mismatch(f"is {_spelled(first)} on one path and {_spelled(other)} on another", cure)
    if first.ndim:
        return Descriptor(Kind.ARRAY, first.dtype, joined_shape(types))
    if all((type.kind, type.dtype) == (first.kind, first.dtype) for type in types):
        return Descriptor(first.kind, first.dtype)
    return Descriptor(Kind.SCALAR, promoted(*types))


def _spelled(type: Descriptor) -> str:
    if type.kind is Kind.WEAK:
        return f"a Python {type}"
    shape = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in type.shape)
    return f"{type.dtype}[{shape}]" if type.shape else f"a {type.dtype} scalar"


def _sort_of(value: Any) -> str:
    if isinstance(value, Staged | ScalarUnion):
        return _spelled(descriptor_of(value))
    return "a str" if isinstance(value, Text) else f"a {type(value).__name__}"
