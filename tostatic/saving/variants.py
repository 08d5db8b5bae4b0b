"""Turns one capture into plain data that needs none of the user's objects."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from tostatic_runtime.archive.data import NotPlain, encode
from tostatic_runtime.archive.model import TENSOR_ROLES, Entry, Input, Store, Tree, Variant
from tostatic_runtime.archive.trees import CONTAINERS, MUTABLE
from tostatic_runtime.distributed import collectives
from tostatic_runtime.eager import Parameter, Tensor
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Block, Kind, Program, Value, rename
from tostatic_runtime.ops.draws import GENERATORS
from tostatic_runtime.ops.effects import host
from tostatic_runtime.passes import remove_dead_code

from ..capture.boundary.results import Template
from ..capture.control.raising import raise_in_full
from ..capture.entry import Capture, OuterWrite
from ..capture.state.forms import Form, container_parts
from .signatures import ARGUMENT_CURE, StandIns, preorder

_RESULT_CURE = "return arrays, numbers, strings, None, and containers or dataclasses of them."


class State:
    """What a model's programs read from outside, each object once."""

    def __init__(self, named: Sequence[tuple[str, Tensor]] = ()) -> None:
        self.entries: list[Entry] = []
        self._positions: dict[int, int] = {}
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
            name = label.removeprefix("self.")
            self._add(f"{name}#{len(self.entries)}" if name in self._taken else name, self._role(value), value)
        return self._positions[id(value)]

    def _role(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return "generator" if isinstance(value, GENERATORS) else "constant"
        if self._layer_names:
            return "constant"  # its `state_dict` is to stay the Layer's own
        return "parameter" if isinstance(value, Parameter) or not value.stop_gradient else "buffer"

    def _add(self, name: str, role: str, value: Any) -> None:
        self._positions[id(value)] = len(self.entries)
        self._taken.add(name)
        self.entries.append(Entry([name], role, value))


def _leave_python_out(block: Block) -> None:
    """An error keeps just its class and its message. Any other host call is refused, as are collectives."""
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
        for inner in node.blocks:
            _leave_python_out(inner)


class Flattener:
    """Numbers the values that a capture's templates mention, as the inputs and outputs of a program of its own."""

    def __init__(self, found: Capture, given: StandIns, labels: Sequence[str]) -> None:
        self.found, self.given = found, given
        self.named = dict(zip(labels, given.args, strict=True)) | given.kwargs
        self.inputs = {value: k for k, value in enumerate(found.compiled.program.inputs)}
        self.variables = found.variables(given.args, given.kwargs)
        self.fetched = [self.variables[path.variable] for path in found.paths]
        self.first_inputs = {id(real): k for k, real in reversed([*enumerate(self.fetched)])}
        mutable = (x for argument in self.named.values() for x in preorder(argument) if isinstance(x, MUTABLE))
        self.containers = {id(x): k for k, x in enumerate(mutable)}
        self.outputs: list[Value] = []
        self._trees: dict[Template, Tree] = {}
        self._row: Sequence[Value] = ()

    def variant(self, state: State) -> Variant:
        renamed: dict[Value, Value] = {}
        body = self.found.compiled.program.body.clone(renamed)
        _leave_python_out(body)
        positional, keywords = self.found.arguments.parts
        templates = [*positional.parts, *keywords.parts]
        arguments = Tree("dict", tuple(self.named), tuple(map(self._argument, templates, self.named)))
        stores = [
            Store(Tree("input", self.inputs[target]), self._tree(new), self._tree(happened), tracked)
            for target, new, happened, tracked in self.found.stores
        ]
        stores += map(self._refill, self.found.outer_writes)
        result = self._tree(self.found.result)
        program = self._program(body, renamed)
        kept = self._needed(program, [arguments, result, *(tree for store in stores for tree in store[:3])])
        program.body.args = [program.inputs[k] for k in kept]
        given = _inputs_among([arguments])
        inputs = [self._input(k, None if k in given else state) for k in kept]
        renumber = functools.partial(_renumbered, {old: new for new, old in enumerate(kept)})
        stores = [Store(renumber(to), renumber(new), renumber(when), tracked) for to, new, when, tracked in stores]
        return Variant(program, inputs, renumber(arguments), renumber(result), stores)

    def _program(self, body: Block, renamed: dict[Value, Value]) -> Program:
        body.yields = rename(self.outputs, renamed)
        remove_dead_code(body)
        return Program(self.found.compiled.program.name, body)

    def _needed(self, program: Program, trees: Sequence[Tree]) -> list[int]:
        """Not an array that merely sits in a container beside those that are read. Every Tensor stays."""
        read, mentioned = set(Block([], program.body.nodes, program.outputs).free_values()), _inputs_among(trees)
        return [k for k, value in enumerate(program.inputs) if value in read or k in mentioned or value.type.tracking]

    def _input(self, k: int, state: State | None) -> Input:
        real, label, type = self.fetched[k], self.found.paths[k].label, self.found.compiled.program.inputs[k].type
        position = None if state is None else state.position(real, label)
        spec = self.given.specs.get(id(real)) if state is None and type.kind is Kind.ARRAY else None
        shape: Any = spec.shape if spec else getattr(real, "shape", ())
        return Input(spec and spec.name or label, type.kind, type.dtype, shape, not type.stop_gradient, position)

    def _argument(self, template: Template, name: str) -> Tree:
        if template.sort == "value":
            return Tree("input", self.inputs[template.detail])
        if template.sort == "form":
            return _container(template.detail, [self._argument(part, name) for part in template.parts])
        try:
            encode(template.detail)
        except NotPlain:
            raise UnsupportedError(f"The argument `{name}` holds what cannot be saved.", ARGUMENT_CURE) from None
        return Tree("constant", template.detail)

    def _refill(self, write: OuterWrite) -> Store:
        container = write.container and self.variables[write.container.variable]
        if id(container) not in self.containers:
            raise UnsupportedError(
                f"Each call changes `{write.label}`, which is Python state outside the function, and is not saved.",
                "return the new value, or keep it in an array and write to that in place.",
            )
        return Store(self._outer(container), self._tree(write.new), Tree("constant", True), False)

    def _tree(self, template: Template) -> Tree:
        if template not in self._trees:
            self._trees[template] = self._translate(template)
        return self._trees[template]

    def _translate(self, template: Template) -> Tree:
        sort, detail = template.sort, template.detail
        if sort == "value" and detail in self._row:
            return Tree("column", self._row.index(detail))
        if sort == "value":
            self.outputs.append(detail)
            return Tree("output", len(self.outputs) - 1)
        if sort in ("outer", "constant"):
            return self._outer(self.variables[detail.variable] if sort == "outer" else detail)
        if sort == "call":
            _refuse_result("a function, a dict with run-time keys, or an array that is not numbers")
        if sort == "run":
            self._row = detail
        parts = tuple(map(self._tree, template.parts))
        if sort == "form":
            return _container(detail, parts)
        if sort == "view":
            return Tree(sort, (detail[0].name, tuple(detail[1].items())), parts)
        return Tree(sort, detail if sort == "text" else None, parts)

    def _outer(self, real: Any) -> Tree:
        if id(real) in self.containers:
            return Tree("container", self.containers[id(real)])
        if parts := container_parts(real):
            return _container(parts[0], list(map(self._outer, parts[1])))
        position = self.first_inputs.get(id(real))
        return Tree("constant", _plain(real)) if position is None else Tree("input", position)


def _inputs_among(trees: Sequence[Tree]) -> set[int]:
    return {part.detail for tree in trees for part in tree.walk() if part.sort == "input"}


def _renumbered(numbers: dict[int, int], tree: Tree) -> Tree:
    detail = numbers[tree.detail] if tree.sort == "input" else tree.detail
    return Tree(tree.sort, detail, tuple(_renumbered(numbers, part) for part in tree.parts))


def _container(form: Form, parts: Sequence[Tree]) -> Tree:
    cls = form.cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Tree("namedtuple", (cls.__name__, cls._fields), tuple(parts))
    sort = next((sort for sort, known in CONTAINERS.items() if issubclass(cls, known)), "object")
    return Tree(sort, _plain(form.option if sort == "deque" else form.keys), tuple(parts))


def _plain(value: Any) -> Any:
    try:
        encode(value)
    except NotPlain as what:
        _refuse_result(str(what))
    return value


def _refuse_result(what: str) -> NoReturn:
    raise UnsupportedError(f"What the function gives back holds {what}, which cannot be saved.", _RESULT_CURE) from None
