"""Flattens what a call gives back, and what it writes to its arguments, into the fixed outputs of one program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from tostatic_runtime.archive.model import Variant
from tostatic_runtime.backends.interpreter import run_block
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import INT, Block, DType, Kind, Program, Value, promoted, rename
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.effects import certain_failure, check, error_text
from tostatic_runtime.ops.primitives.elementwise import UFUNCS
from tostatic_runtime.ops.primitives.lists import list_get
from tostatic_runtime.ops.staging.symbolic import Staging
from tostatic_runtime.passes import remove_dead_code
from tostatic_runtime.signature import Tree

_CURE = "return the same arrays and numbers on every path, and `np.stack` a list whose length varies."


def flattened(variant: Variant) -> tuple[Program, list[str]]:
    """A program whose outputs are those of the graph, and their names."""
    flattener = _Flattener(variant)
    named = [*flattener.leaves(variant.signature.result, "output")]
    named += [(f"{variant.signature.inputs[k].name}_out", value) for k, value in flattener.written.items()]
    if not named:
        _refuse_no_result(variant.program)
    flattener.program.body.yields = [value for _, value in named]
    return flattener.program, [name for name, _ in named]


def _refuse_no_result(program: Program) -> NoReturn:
    if node := certain_failure(program):
        raise UnsupportedError(f"`{program.name}` raises on any such arguments: {error_text(node)}", source=node.source)
    raise UnsupportedError(f"`{program.name}` returns no arrays or numbers for ONNX to output.", _CURE)


class _Flattener:
    def __init__(self, variant: Variant) -> None:
        self.program = variant.program.clone()
        self.staging = Staging(self.program.body)
        self.row: list[Value] = []
        self.written: dict[int, Value] = {}
        for target, new, *_ in variant.signature.stores:
            if target.sort != "input":
                self._refuse(new, "changes a list or a dict among its arguments", "return the new one.")
            if (each := variant.signature.inputs[target.detail]).state is not None:
                cure = "export a Layer after `.eval()`, or pass the array as an argument."
                self._refuse(new, f"writes to `{each.name}`, and a graph keeps no state", cure)
            self.written[target.detail] = self._value(new)
        self.containers = variant.signature.mutable_arguments()

    def leaves(self, tree: Tree, name: str) -> Iterator[tuple[str, Value]]:
        if tree.sort == "argument":
            yield from self.leaves(self.containers[tree.detail], name)
        elif tree.sort == "choice" and not tree.detail:
            yield from self._chosen(tree, name)
        elif tree.sort != "container" or tree.detail.cls is set:
            if tree.sort != "constant" or tree.detail is not None:
                yield name, self._value(tree)
        else:
            keys = getattr(tree.detail.cls, "_fields", tree.detail.keys)
            for k, item in enumerate(self._items(tree)):
                yield from self.leaves(item, f"{name}_{keys[k] if keys else k}")

    def _items(self, container: Tree) -> Iterator[Tree]:
        for part in container.parts:
            if part.sort != "run":
                yield part
                continue
            item, length, *columns = part.parts
            for k in range(self._fixed_length(length)):
                self.row = [self.staging.stage(list_get, [self._value(column), k], {})[0] for column in columns]
                yield item

    def _fixed_length(self, length: Tree) -> int:
        """The length of a list that a staged loop builds, if no input has a say in it."""
        renamed: dict[Value, Value] = {}
        body = self.program.body.clone(renamed)
        alone = Block([], body.nodes, rename([self._value(length)], renamed))
        for node in alone.walk():
            node.checked, node.finite = False, True
        remove_dead_code(alone)
        if alone.free_values() or any(node.op.effect for node in alone.walk()):
            self._refuse(length, "returns a list whose length is known only at run time")
        return int(run_block(alone, [], {})[0])

    def _value(self, tree: Tree) -> Value:
        sort, detail = tree.sort, tree.detail
        if sort == "input":
            return self.written.get(detail, self.program.inputs[detail])
        if sort in ("output", "column"):
            return (self.program.outputs if sort == "output" else self.row)[detail]  # type: ignore[no-any-return]
        if sort == "view":
            return self.staging.stage(detail[0], list(map(self._value, tree.parts)), detail[1])[0]
        if sort == "shared":
            return self._value(tree.parts[1])
        if sort == "choice" and detail:  # among the places where an array may be; only the right one is a valid view
            which, first, *others = tree.parts
            rest = Tree("choice", detail[1:], (which, *others)) if detail[1:] else others[0]
            arms = [lambda option=option: [self._value(option)] for option in (first, rest)]
            return self.staging.branch(self._compared(np.equal, which, detail[0]), *arms)[0]
        if sort == "constant" and _is_numbers(detail):
            return self.staging.lift(detail)
        self._refuse(tree, "returns text, a set or another object")

    def _chosen(self, choice: Tree, name: str) -> Iterator[tuple[str, Value]]:
        """The leaves of a result that is one of several objects, which must be alike."""
        which, *options = choice.parts
        found = {k: dict(self.leaves(option, name)) for k, option in enumerate(options)}
        if not _are_alike(found.values()):
            # `sum(arrays)` is the number 0 if there are none. Only a call that takes that path need fail.
            for k in (k for k, each in enumerate(options) if each.sort == "constant" and _is_numbers(each.detail)):
                message = (f"`{name}` is the number {options[k].detail} here, not the array that the graph declares",)
                self.staging.stage(
                    check, [self._compared(np.not_equal, which, k)], {"error": TypeError, "message": message}
                )
                del found[k]
        if not _are_alike(found.values()):
            self._refuse(choice, "returns a value whose type depends on the path")
        (_, first), *others = found.items()
        for key, value in first.items():
            dtype = _common_dtype([leaves[key] for leaves in found.values()])
            for k, leaves in others:
                arms = [functools.partial(self._as_array, arm, dtype) for arm in (leaves[key], value)]
                (value,) = self.staging.branch(self._compared(np.equal, which, k), *arms)
            yield key, value

    def _compared(self, relation: np.ufunc, which: Tree, k: int) -> Value:
        return self.staging.stage(UFUNCS[relation], [self._value(which), k], {})[0]

    def _as_array(self, value: Value, dtype: DType) -> list[Value]:
        return self.staging.stage(cast, [value], {"dtype": dtype, "kind": Kind.ARRAY})

    def _refuse(self, tree: Tree, what: str, cure: str = _CURE) -> NoReturn:
        makers = (self.program.outputs[part.detail].producer for part in tree.walk() if part.sort == "output")
        source = next((node.source for node in makers if node and node.source), None)
        raise UnsupportedError(f"ONNX cannot say this: `{self.program.name}` {what}.", cure, source=source)


def _is_numbers(data: Any) -> bool:
    return isinstance(data, int | float | complex | np.number | np.bool_ | np.ndarray)


def _are_alike(options: Iterable[dict[str, Value]]) -> bool:
    return len({tuple((key, v.type.ndim) for key, v in leaves.items()) for leaves in options}) == 1


def _common_dtype(values: list[Value]) -> DType:
    """An output has one dtype, which must hold what each path gives. An empty array has no say."""
    values = [value for value in values if 0 not in value.type.shape] or values
    dtype = promoted(*(value.type for value in values))
    if dtype.kind in "iu":
        numbers = [value.constant for value in values if value.type.kind is Kind.WEAK]
        if not all(n is not None and np.iinfo(dtype).min <= n <= np.iinfo(dtype).max for n in numbers):
            return np.promote_types(dtype, INT)
    return dtype
