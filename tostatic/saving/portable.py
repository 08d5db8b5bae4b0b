"""Turns a capture into a variant that refers to no object of the user's: each becomes state or a constant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.archive.data import NotPlain, encode
from tostatic_runtime.archive.model import TENSOR_ROLES, StateEntry, Variant
from tostatic_runtime.archive.signatures import portable
from tostatic_runtime.distributed import collectives
from tostatic_runtime.eager import Parameter, Tensor
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.execute.exits import plain_unless
from tostatic_runtime.ir import CALLER, ON_ERROR, Block, Kind, LandingPad, Program
from tostatic_runtime.ir.exits import pads_to
from tostatic_runtime.ops.primitives.draws import GENERATORS
from tostatic_runtime.ops.primitives.effects import host
from tostatic_runtime.passes import remove_dead_code
from tostatic_runtime.signature import Container, Guard, Input, Miss, Path, Signature, Store, Tree
from tostatic_runtime.signature.guards import IS_LEAF, KIND, NEEDS_GRADIENT, NO_GRADIENT, NO_HOOKS, NOT_NEGATIVE, InFile
from tostatic_runtime.signature.layouts import LayoutTable
from tostatic_runtime.signature.overlap import data_of
from tostatic_runtime.signature.stores import refill
from tostatic_runtime.signature.trees import constant, rewriter

from ..capture.control.raising import raise_in_full
from ..capture.entry import Capture
from ..capture.state.forms import PLAIN_CONTAINERS, container_parts
from .error_classes import keep_built_in_classes
from .exits import end_covers, freeze_exits, refuse_when_taken
from .stand_ins import ARGUMENT_CURE, StandIns, preorder

_ON_STATE = (NEEDS_GRADIENT, IS_LEAF, NO_HOOKS)  # what a user can change of a loaded model's own Tensors
_RESULT_CURE = "return arrays, numbers, strings, None, and containers or dataclasses of them."


class StateCollector:
    """Collects the state of a model: the outer objects that its programs read, each once."""

    def __init__(self, named: Sequence[tuple[str, Tensor]] = ()) -> None:
        self.entries: list[StateEntry] = []
        self._positions: dict[int, int] = {}
        self._bits: dict[int, Any] = {}  # each Generator, by the id of its bit generator
        self._layer_names = [name for name, _ in named]
        self._taken = set(self._layer_names)
        for name, tensor in named:
            if id(tensor) in self._positions:
                self.entries[self._positions[id(tensor)]].names.append(name)  # type: ignore[attr-defined]
            else:
                self._add(name, "parameter" if isinstance(tensor, Parameter) else "buffer", tensor)

    @property
    def tensor_names(self) -> list[str]:
        return self._layer_names or [entry.names[0] for entry in self.entries if entry.role in TENSOR_ROLES]

    def position(self, value: Any, label: str) -> int:
        if id(value) not in self._positions:
            if (
                isinstance(value, np.random.Generator)
                and self._bits.setdefault(id(value.bit_generator), value) is not value
            ):
                raise UnsupportedError(f"`{label}` shares its bit generator with another.", "draw from one Generator.")
            if isinstance(value, Tensor) and value._view:
                self.position(value._view.base, f"{label}.base")
            name = label.removeprefix("self.")
            self._add(f"{name}#{len(self.entries)}" if name in self._taken else name, self._role(value), value)
        return self._positions[id(value)]

    def _role(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return "generator" if isinstance(value, GENERATORS) else "constant"
        if self._layer_names or value._view:
            return "constant"  # its `state_dict` is to stay the Layer's own
        return "parameter" if isinstance(value, Parameter) or not value.stop_gradient else "buffer"

    def _add(self, name: str, role: str, value: Any) -> None:
        self._positions[id(value)] = len(self.entries)
        self._taken.add(name)
        self.entries.append(StateEntry([name], role, value))


def _remove_host_calls(block: Block) -> None:
    """Drop the host calls that rebuild an error, which keeps its class and message. Refuse others, and collectives.

    One that only a cleanup makes, after an error, is refused when that error comes.
    """
    block.nodes = [n for n in block.nodes if n.op is not host or n.attrs["fn"].__name__ != raise_in_full.__name__]
    for node in block.nodes:
        if node.op is host:
            raise UnsupportedError(
                f"This is a host call of `{node.attrs['fn'].__name__}`, and a saved program cannot go back to Python.",
                "do it outside the function that you save.",
                source=node.source,
            )
        if node.op in collectives.OPS:
            raise UnsupportedError(*collectives.NOT_PORTABLE, source=node.source)
        try:
            for inner in node.blocks:
                _remove_host_calls(inner)
        except UnsupportedError as refusal:
            if node.op is not ON_ERROR or (pad := LandingPad(node)).label != CALLER:
                raise
            node.attrs, pad.body.nodes, pad.body.yields = {"to": CALLER}, [], []
            refuse_when_taken(pad, refusal.args[0])


def portable_variant(found: Capture, given: StandIns, state: StateCollector) -> Variant:
    """The variant for a capture that was made on `given`. `state` gains what it reads from outside."""
    program = found.compiled.program.clone()
    del program.outputs[len(program.outputs) - len(found.compiled.flagged) :]  # a loader makes its own flags
    for body in program.bodies:
        _remove_host_calls(body)
        remove_dead_code(body)
    keep_built_in_classes(program)
    variant = _SignatureFreezer(found.signature, given).variant(program, state)
    for body in program.bodies:
        end_covers(body)
    return variant


class _SignatureFreezer:
    """Replaces each path of a live signature by an input, an argument, an entry of the state or a constant."""

    def __init__(self, signature: Signature, given: StandIns) -> None:
        self.signature = signature
        trees = [*signature.trees(), *(subject for guard in signature.guards for subject in guard.subjects)]
        self.paths = [*(each.path for each in signature.inputs if each.path), *_paths_among(trees)]
        paths = [*self.paths, *_paths_among(signature.exit_trees())]
        objects = signature.find(paths, given.args, given.kwargs)
        if isinstance(objects, Miss):
            cure = "save it while nothing else changes what it reads."
            raise UnsupportedError(f"As soon as it is captured, it is no longer true that {objects.guard}.", cure)
        self.objects: dict[Path, Any] = dict(zip(paths, objects, strict=True))
        self.inputs = objects[: len(signature.inputs)]
        steps = {k: each.path for k, each in enumerate(signature.inputs) if each.path}
        self.layout_inputs = {k: path for k, path in steps.items() if isinstance(path.detail, LayoutTable)}
        arguments = preorder((given.args, tuple(given.kwargs.values())))
        mutable = (x for x in arguments if type(x) in PLAIN_CONTAINERS)
        # What a loaded program is given too, by id.
        self.given = {id(x): Tree("argument", k) for k, x in enumerate(mutable)}
        for k, real in reversed([*enumerate(self.inputs)]):
            if k not in self.layout_inputs:
                self.given[id(real)] = self.given[id(data_of(real))] = Tree("input", k)
        self.tree = rewriter(self._frozen_tree)
        self.leaves = set(map(id, given.leaves.values()))

    def variant(self, program: Program, state: StateCollector) -> Variant:
        live = self.signature
        arguments = replace(
            live.arguments, parts=tuple(map(_argument, live.arguments.parts, live.arguments.detail.keys))
        )
        stores, result = list(map(self._store, live.stores)), self.tree(live.result)
        exits = freeze_exits(program.body, live.exits, self._store)
        remove_dead_code(program.body)
        all_stores = itertools.chain(stores, *exits)
        kept = _drop_unused_inputs(program, [arguments, result, *(tree for store in all_stores for tree in store[:3])])
        numbers = {old: Tree("input", new) for new, old in enumerate(kept)}
        renumber = rewriter(lambda tree: numbers[tree.detail] if tree.sort == "input" else None)
        passed = _inputs_among([arguments])
        signature = Signature(
            [self._input(k, None if k in passed else state, kept) for k in kept],
            renumber(arguments),
            [guard._replace(subjects=tuple(map(renumber, guard.subjects))) for guard in self._guards(set(kept))],
            [store.rewritten(renumber) for store in stores],
            renumber(result),
            [[store.rewritten(renumber) for store in each] for each in exits],
        )
        return Variant(program, signature)

    def _input(self, k: int, state: StateCollector | None, kept: Sequence[int]) -> Input:
        each = self.signature.inputs[k]
        if path := self.layout_inputs.get(k):
            array = self.given[id(self.objects[path.parents[0]])].detail
            return replace(each, path=None, layout_of=(kept.index(array), path.detail))
        return replace(each, path=None, state=None if state is None else state.position(self.inputs[k], each.name))

    def _guards(self, inputs: set[int]) -> Iterator[Guard]:
        """The guards that the file keeps. Most on outer objects alone go, since the objects are frozen."""
        for guard in self.signature.guards:
            paths = [subject.detail for subject in guard.subjects]
            steps = {step.step for path in paths if _is_from_argument(path) for step in path.ancestry()}
            is_frozen = paths and not steps and guard.test not in _ON_STATE
            if is_frozen or (guard.test.in_file is InFile.IMPLIED and steps.isdisjoint(["call", "lookup"])):
                continue
            found = [self.given.get(id(self.objects[path])) for path in paths]
            subjects = tuple(x for x in found if x and (x.sort == "argument" or x.detail in inputs))
            if guard.test in _ON_STATE and not (subjects or steps):  # an outer array that the program does not read
                continue
            if guard.test.in_file is not InFile.KEPT or (len(subjects) < len(paths) and not guard.test.is_variadic):
                cause = f"The function is right only while {guard.description}, which a saved program cannot check."
                raise UnsupportedError(cause, "do that step outside the function that you save.")
            if subjects or not paths:
                yield guard._replace(subjects=subjects)
        yield from self._gradient_guards()
        yield from self._scalar_guards()
        for k in sorted(inputs & self.layout_inputs.keys()):
            says = f"{self.layout_inputs[k].parents[0].label} is in C order, or in another layout that was saved"
            yield Guard(NOT_NEGATIVE, (Tree("input", k),), None, says)

    def _scalar_guards(self) -> Iterator[Guard]:
        """A guard for each NumPy scalar of an `input_spec`. It is an input, but has no variants for other kinds."""
        for k in sorted(_inputs_among([self.signature.arguments])):
            each = self.signature.inputs[k]
            if each.kind is Kind.SCALAR and id(self.inputs[k]) not in self.leaves:
                yield Guard(KIND, (Tree("input", k),), (Kind.SCALAR,), f"{each.name} is a NumPy scalar")

    def _gradient_guards(self) -> Iterator[Guard]:
        """A guard for each `.grad` that the code reads. A backward pass changes it, so it cannot be frozen."""
        steps = dict.fromkeys(step for path in self.paths for step in path.ancestry())
        for step in steps:
            if step.detail is getattr and step.parents[1].detail == "_grad":
                tensor = self.objects[step.parents[0]]
                if tensor._grad is not None:
                    cause = f"The function reads `{step.label}`, which a saved program cannot follow."
                    raise UnsupportedError(cause, "pass the gradient as an argument.")
                yield Guard(NO_GRADIENT, (self.given[id(tensor)],), None, f"{step.label} is None")

    def _store(self, store: Store) -> Store:
        if store.target.sort == "constant":  # of an exit that capture could not describe, and this is why
            raise UnsupportedError(store.target.detail)
        target = store.target if store.is_to_array else self.given.get(id(self.objects[store.target.detail]))
        if target is None or not (store.is_to_array or store.write is refill):
            label = getattr(store.write, "label", store.target.detail.label)
            raise UnsupportedError(
                f"Each call changes `{label}`, which is Python state outside the function, and is not saved.",
                "return the new value, or keep it in an array and write to that in place.",
            )
        return Store(target, self.tree(store.new), self.tree(store.happened), store.write)

    def _frozen_tree(self, tree: Tree) -> Tree | None:
        if tree.sort == "call" and tree.detail is plain_unless:  # a loader makes its own flags
            return self.tree(tree.parts[0])
        if tree.sort == "call":
            _refuse_result("a function, a dict with run-time keys, or an array that is not numbers")
        if tree.sort == "container":
            return _container(tree.detail, tuple(map(self.tree, tree.parts)))
        if tree.sort in ("outer", "constant"):
            return self._frozen(self.objects[tree.detail] if tree.sort == "outer" else tree.detail)
        return None

    def _frozen(self, real: Any) -> Tree:
        if id(real) in self.given:
            return self.given[id(real)]
        if parts := container_parts(real):
            return _container(parts[0], tuple(map(self._frozen, parts[1])))
        return constant(_plain(real))


def _is_from_argument(path: Path) -> bool:
    return any(step.step == "argument" for step in path.ancestry())


def _drop_unused_inputs(program: Program, trees: Sequence[Tree]) -> list[int]:
    """Keep those that the program, a pad or a tree uses, and every Tensor. Gives their old positions."""
    pads = [pad for pad in pads_to(CALLER, program.body) if pad.written]
    read = set(Block([], program.body.nodes, program.outputs).free_values())
    mentioned = _inputs_among(trees).union(*(pad.written for pad in pads))
    kept = [k for k, value in enumerate(program.inputs) if value in read or k in mentioned or value.type.tracking]
    program.body.args, numbers = [program.inputs[k] for k in kept], {old: new for new, old in enumerate(kept)}
    for pad in pads:
        pad.node.attrs = pad.node.attrs | {"written": tuple(numbers[k] for k in pad.written)}
    return kept


def _paths_among(trees: Iterable[Tree]) -> list[Path]:
    return list(dict.fromkeys(part.detail for tree in trees for part in tree.walk() if part.sort == "outer"))


def _inputs_among(trees: Sequence[Tree]) -> set[int]:
    return {part.detail for tree in trees for part in tree.walk() if part.sort == "input"}


def _argument(tree: Tree, name: str) -> Tree:
    if tree.sort == "container":
        return _container(tree.detail, tuple(_argument(part, name) for part in tree.parts))
    try:
        encode(tree.detail)
    except NotPlain:
        raise UnsupportedError(f"The argument `{name}` holds what cannot be saved.", ARGUMENT_CURE) from None
    return tree


def _container(container: Container, parts: tuple[Tree, ...]) -> Tree:
    _plain(container.keys)
    return Tree("container", portable(container), parts)


def _plain(value: Any) -> Any:
    try:
        encode(value)
    except NotPlain as what:
        _refuse_result(str(what))
    return value


def _refuse_result(what: str) -> NoReturn:
    raise UnsupportedError(f"What the function gives back holds {what}, which cannot be saved.", _RESULT_CURE) from None
