"""Captures one method for all the calls that its file is to serve.

A loaded program cannot capture again. So where a live function would, the file holds a variant beforehand: for each
mode, for numbers of each kind, for Tensors and their gradients, and for arrays that are not in C order.

For `f(x, k) = x * k` with a matrix and an open int, each kind of `k` that behaves differently gives two variants: one
for `x` in C order, and one that takes the layout of `x` as an input. A call runs the first whose guards hold.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from tostatic_runtime.archive.model import Method, Variant, argument_names
from tostatic_runtime.eager import Parameter
from tostatic_runtime.errors import ConversionError
from tostatic_runtime.ir import Kind, Tracking
from tostatic_runtime.ops.primitives.effects import certain_failure
from tostatic_runtime.signature import Guard, Tree
from tostatic_runtime.signature.guards import C_ORDER, KEYWORD_ORDER, KIND, ROW_MAJOR, TRACKING_TESTS, Test
from tostatic_runtime.signature.overlap import data_of

from ..capture.boundary.hints import Hints
from ..capture.capture import CaptureRequest, capture
from ..capture.control.recursion import long_recursions
from ..capture.entry import Capture
from ..static_function import _innermost
from .portable import StateCollector, portable_variant
from .stand_ins import ArgumentLeaf, CallSpec, StandIns

T = TypeVar("T")
Leaves = tuple[ArgumentLeaf, ...]
MOST_KINDS = 16  # combinations of the kinds of a call's open numbers
MOST_TRACKINGS = 27  # combinations of ndarrays and Tensors among the arguments whose class the code tests
_MOST_CAPTURES = 16  # Past this, other kinds of numbers get no such combinations, or the limits would multiply.
_MOST_REFUSALS = 2
_KIND_NAMES = {Kind.WEAK: "a Python number", Kind.SCALAR: "a NumPy scalar", Kind.ARRAY: "a 0-d array"}


class _Form(NamedTuple):
    """How the stand-ins of one capture differ from the arguments as they are declared."""

    differentiable: bool = False
    any_layout: Leaves = ()
    fortran: Leaves = ()


@dataclass
class _VariantGroup:
    """The variants for one call's arguments, and the captures behind them with the stand-ins of each."""

    arguments: CallSpec
    hints: Hints  # what its captures so far had to restart for
    variants: list[Variant] = field(default_factory=list)
    captures: list[tuple[Capture, StandIns]] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)  # besides the one that it was captured in
    tested: list[ArgumentLeaf] = field(default_factory=list)  # those whose class its captures test, with repeats
    captured: set[Hashable] = field(default_factory=set)  # the optional forms that some kinds of numbers have
    refusals: Counter[Hashable] = field(default_factory=Counter)

    def laid_out(self) -> Leaves:
        """The arguments that its latest capture needs in C order."""
        return tuple(_guarded(*self.captures[-1], (ROW_MAJOR, C_ORDER)))

    def still_holds(self) -> bool:
        """Whether the guards of its first capture hold for the outer state as it is now."""
        found, given = self.captures[0]
        return not found.miss(given.args, given.kwargs)


class MethodFreezer:
    """Captures the variants of one method: at once for the present mode, and for others by `add_mode`."""

    def __init__(self, fn: Any, calls: Sequence[CallSpec], state: StateCollector, hints: Hints) -> None:
        self.fn, self.state, self.hints = fn, state, hints
        parameters = inspect.signature(_innermost(fn)).parameters.values()
        self.parameters = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.present: list[_VariantGroup] = []  # in the mode that the layers are in
        self.others: list[_VariantGroup] = []
        for arguments in calls:
            if not self._is_served(arguments):
                self.present.append(self._group(arguments))

    def _is_served(self, arguments: CallSpec) -> bool:
        """Whether an earlier capture accepts these arguments. Stand-ins can show that only for fixed sizes."""
        given = arguments.stand_ins()
        return arguments.is_fixed and any(not f.captures[0][0].miss(given.args, given.kwargs) for f in self.present)

    def reached(self, cls: type[T]) -> list[T]:
        """The outer objects of this class that the method reads."""
        objects: dict[int, T] = {}
        for found, given in (group.captures[0] for group in self.present):
            subjects = (subject.detail for guard in found.signature.guards for subject in guard.subjects)
            paths = dict.fromkeys(step for path in subjects for step in path.ancestry() if issubclass(step.type, cls))
            objects.update((id(x), x) for x in found.signature.find(list(paths), given.args, given.kwargs))  # type: ignore[union-attr]
        return list(objects.values())

    def add_mode(self, mode: str) -> None:
        """Add variants for `mode`, which the caller has put the layers in. One that fails to convert is left out."""
        for group in self.present:
            if group.still_holds():
                group.modes.append(mode)
                continue
            with contextlib.suppress(ConversionError):
                self.others.append(replace(self._group(group.arguments), modes=[mode]))

    def method(self, present: tuple[str, ...]) -> Method:
        variants = [replace(v, modes=(*present, *group.modes)) for group in self.present for v in group.variants]
        variants += [replace(v, modes=tuple(group.modes)) for group in self.others for v in group.variants]
        variants.sort(key=lambda variant: bool(certain_failure(variant.program)))
        return Method(self.parameters, variants)

    def _group(self, arguments: CallSpec) -> _VariantGroup:
        """The variants for each combination of the kinds of the open numbers: Python's, NumPy's or 0-d arrays."""
        group = _VariantGroup(arguments, self.hints)
        own = tuple(leaf.kind for leaf in arguments.numbers)
        by_kinds = {own: self._for_each_tracking(arguments, group)}

        def variants(kinds: tuple[Kind, ...]) -> list[Variant]:
            if kinds not in by_kinds:
                by_kinds[kinds] = []
                with contextlib.suppress(ConversionError):
                    by_kinds[kinds] = self._for_each_tracking(arguments.with_kinds(kinds), group)
            return by_kinds[kinds]

        weak, scalars, arrays = (variants((kind,) * len(own)) for kind in _KIND_NAMES)
        if not own:
            return replace(group, variants=by_kinds[own])
        groups: dict[Kind, tuple[Kind, ...]] = {kind: (kind,) for kind in _KIND_NAMES}
        if list(map(_behaviour, scalars)) == list(map(_behaviour, arrays)):
            kept = next((kind for kind in own if kind is not Kind.WEAK), Kind.ARRAY)
            groups = {Kind.WEAK: (Kind.WEAK,), kept: (Kind.ARRAY, Kind.SCALAR)}
        for kinds in dict.fromkeys([own, *itertools.islice(_combinations(list(groups), len(own)), MOST_KINDS)]):
            accepted = [groups.get(kind, (kind,)) for kind in kinds]
            group.variants += [_for_kinds(variant, accepted) for variant in variants(kinds)]
        for each in itertools.islice(arguments.with_ints(), MOST_KINDS // 2):
            with contextlib.suppress(ConversionError):
                group.variants += [
                    _for_kinds(v, [(Kind.WEAK,)] * len(own)) for v in self._for_each_tracking(each, group)
                ]
        if weak and certain_failure(weak[0].program):  # the last variants have no guard, and so convert the numbers
            group.variants = [*(v for v in group.variants if not certain_failure(v.program)), *by_kinds[own]]
        return group

    def _for_each_tracking(self, arguments: CallSpec, group: _VariantGroup) -> list[Variant]:
        """The variants for each answer, where the code tests whether an argument is a Tensor or needs a gradient."""
        start, has_room = len(group.tested), len(group.captures) < _MOST_CAPTURES
        variants = self._with_and_without_gradients(arguments, group)
        tested = set(group.tested[start:])
        leaves = [leaf for leaf in dict.fromkeys(arguments.leaves) if leaf in tested]
        for each in itertools.islice(arguments.with_trackings(leaves), MOST_TRACKINGS if leaves and has_room else 0):
            with contextlib.suppress(ConversionError):
                served = list(map(_served, variants))
                variants += [v for v in self._with_and_without_gradients(each, group) if _served(v) not in served]
        return variants

    def _with_and_without_gradients(self, arguments: CallSpec, group: _VariantGroup) -> list[Variant]:
        """The variants for the arguments as given, and for all floats needing a gradient if that differs.

        It may, since a capture leaves out `no_grad` where nothing needs a gradient.
        """
        group.hints = group.hints.for_other_arguments()
        given = self._variant(arguments, _Form(), group)
        values = [self.state.entries[each.state].value for each in given.signature.inputs if each.state is not None]
        frozen = [x for x in values if isinstance(x, Parameter) and x.stop_gradient and x.dtype.kind in "fc"]
        floats = [leaf for leaf in arguments.leaves if leaf.spec.dtype.kind in "fc" and leaf.kind is not Kind.WEAK]
        laid_out, form, tracked = group.laid_out(), _Form(differentiable=True), list[Variant]()
        if frozen or any(leaf.tracking < Tracking.GRADIENT for leaf in floats):
            with _trainable(frozen):
                if dense := self._optional(arguments, form, group):
                    tracked = self._for_each_layout(dense, group.laid_out(), arguments, form, group)
                    if _behaviour(dense) == _behaviour(given) and _assumed(dense) <= _assumed(given):
                        return tracked
        return [*self._for_each_layout(given, laid_out, arguments, _Form(), group), *tracked]

    def _for_each_layout(
        self, dense: Variant, leaves: Leaves, arguments: CallSpec, form: _Form, group: _VariantGroup
    ) -> list[Variant]:
        """`dense`, which needs `leaves` in C order, and a variant for any layout or else for Fortran order."""
        variants = [dense]
        if leaves and (wide := self._optional(arguments, form._replace(any_layout=leaves), group)):
            variants = [wide] if _behaviour(wide) == _behaviour(dense) else [dense, wide]
            leaves = group.laid_out()
        matrices = tuple(leaf for leaf in leaves if sum(n != 1 for n in leaf.spec.shape) > 1)
        if matrices and (fortran := self._optional(arguments, form._replace(fortran=matrices), group)):
            variants.append(fortran)
        return variants

    def _optional(self, arguments: CallSpec, form: _Form, group: _VariantGroup) -> Variant | None:
        """A variant that the file can do without, or None if it is refused.

        A refusal is the slowest capture, as it takes back each speculation in turn. It seldom depends on the kinds of
        numbers, so a form that has only ever been refused is given up.
        """
        key = form, tuple((leaf.tracking, leaf.keeps_tracking) for leaf in arguments.leaves)
        if key in group.captured or group.refusals[key] < _MOST_REFUSALS:
            with contextlib.suppress(ConversionError):
                variant = self._variant(arguments, form, group)
                group.captured.add(key)
                return variant
            group.refusals[key] += 1
        return None

    def _variant(self, arguments: CallSpec, form: _Form, group: _VariantGroup) -> Variant:
        given = arguments.stand_ins(differentiable=form.differentiable, fortran=form.fortran)
        labels = argument_names(self.parameters, len(given.args))
        call = CaptureRequest(self.fn, given.args, given.kwargs, labels, given.specs, is_for_saving=True)
        opened = frozenset(id(given.leaves[leaf]) for leaf in form.any_layout)
        found, hints = capture(call, replace(group.hints, open_layouts=opened, kinds=given.kinds), "numpy")
        group.hints = hints.for_other_arguments()
        group.hints.specialised |= long_recursions(hints.specialised)  # for the other forms of these arguments
        group.captures.append((found, given))
        group.tested += _guarded(found, given, TRACKING_TESTS)
        return _with_guards(portable_variant(found, given, self.state), self._keyword_guards(given))

    def _keyword_guards(self, given: StandIns) -> Iterator[Guard]:
        """A guard on the order of the keywords that go to `**kwargs`, since the function can see it."""
        gathered = tuple(name for name in given.kwargs if name not in self.named)
        if len(gathered) > 1:
            yield Guard(KEYWORD_ORDER, (), gathered, f"the `**` keywords come in the order {', '.join(gathered)}")


def _combinations(kinds: Sequence[Kind], count: int) -> Iterator[tuple[Kind, ...]]:
    """Tuples of `count` of `kinds`, whose first is WEAK: those all alike, then those with the most Python numbers."""
    yield from ((kind,) * count for kind in kinds)
    for others in range(1, count + 1):
        for places in itertools.combinations(range(count), others):
            for chosen in itertools.product(kinds[1:], repeat=others):
                yield tuple(dict(zip(places, chosen, strict=True)).get(k, Kind.WEAK) for k in range(count))


def _for_kinds(variant: Variant, accepted: Sequence[tuple[Kind, ...]]) -> Variant:
    """`variant` with a guard on the kind of each open number. `accepted` is in the order of the arguments."""
    signature, guards = variant.signature, []
    given = dict.fromkeys(tree.detail for tree in signature.arguments.walk() if tree.sort == "input")
    fixed = {guard.subjects[0].detail for guard in signature.guards if guard.test is KIND}
    numbers = [k for k in given if not signature.inputs[k].shape and k not in fixed]
    for k, kinds in zip(numbers, accepted, strict=True):
        says = f"{signature.inputs[k].name} is {' or '.join(_KIND_NAMES[kind] for kind in kinds)}"
        guards.append(Guard(KIND, (Tree("input", k),), kinds, says))
    return _with_guards(variant, guards)


def _with_guards(variant: Variant, guards: Iterable[Guard]) -> Variant:
    return replace(variant, signature=replace(variant.signature, guards=[*guards, *variant.signature.guards]))


def _guarded(found: Capture, given: StandIns, tests: Collection[Test]) -> list[ArgumentLeaf]:
    """The arguments that one of these tests is applied to."""
    paths = [guard.subjects[0].detail for guard in found.signature.guards if guard.test in tests]
    objects = set(map(id, found.signature.find(paths, given.args, given.kwargs))) if paths else set()  # type: ignore[arg-type]
    return [leaf for leaf, stand_in in given.leaves.items() if objects & {id(stand_in), id(data_of(stand_in))}]


def _served(variant: Variant) -> Any:
    """A key that is equal for two variants of one group if they accept the same calls."""
    return _assumed(variant), [each.differentiable for each in variant.signature.inputs]


def _assumed(variant: Variant) -> set[str]:
    return {guard.description for guard in variant.signature.guards}


def _behaviour(variant: Variant) -> Any:
    """A key that is equal for two variants if they have the same ops and trees, whatever the types of the inputs."""
    signature, bodies = variant.signature, variant.program.bodies
    blocks = [block for body in bodies for block in body.walk_blocks()]
    numbers = {value: k for k, value in enumerate(value for block in blocks for value in block.own_values())}
    nodes = [(node.op, repr(node.attrs), [numbers[value] for value in node.inputs]) for x in blocks for node in x.nodes]
    parts = (part for tree in [*signature.trees(), *signature.exit_trees()] for part in tree.walk())
    trees = [(part.sort, repr(part.detail), len(part.parts)) for part in parts]
    yields = [[numbers[value] for value in block.yields] for block in blocks]
    return nodes, yields, trees, [store.write for store in signature.stores], [x.state for x in signature.inputs]


@contextlib.contextmanager
def _trainable(frozen: Sequence[Parameter]) -> Iterator[None]:
    try:
        for parameter in frozen:
            parameter.stop_gradient = False
        yield
    finally:
        for parameter in frozen:
            parameter.stop_gradient = True
