"""The calling convention of a program, as data. Capture makes it, a call compiles it, and a file holds it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..ir import Descriptor, DType, Kind, Tracking, sizes
from ..signals import HeldSignals
from .guards import Guard, Miss
from .layouts import LayoutTable
from .overlap import data_of
from .rendering import Renderer, mentions, tuple_of
from .stores import Store
from .trees import Container, Path, Tree, constant, rewriter

__all__ = ["Container", "Entry", "Guard", "Input", "Miss", "Path", "Signature", "Store", "Tree"]

Entry = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # from `(args, kwargs)`; gives a `Miss` if a guard fails
Finish = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]  # from inputs, containers and outputs


@dataclass(frozen=True)
class Input:
    """What one input of a program must be. None is any size, and equal strings are equal sizes."""

    name: str
    kind: Kind
    dtype: DType
    shape: tuple[int | str | None, ...]
    differentiable: bool  # whether it needed a gradient when the program was captured, and so may need one again
    state: int | None = None  # in a saved model, its position in the state; None for an argument
    path: Path | None = None  # in a converted function, where each call finds it
    # In a saved model, for an integer that gives the layout of another input: that input's position, and the table.
    layout_of: tuple[int, LayoutTable] | None = None

    @property
    def is_argument(self) -> bool:
        """Whether the caller of a saved model passes it."""
        return self.state is None and self.layout_of is None

    def descriptor(self, tracking: Tracking, symbols: dict[str, sizes.Dim]) -> Descriptor:
        def size(dim: int | str | None) -> sizes.Dim:
            return sizes.fresh() if dim is None else symbols.setdefault(dim, sizes.fresh()) if type(dim) is str else dim  # type: ignore[return-value]

        return Descriptor(self.kind, self.dtype, tuple(map(size, self.shape)), tracking)

    def __str__(self) -> str:
        if self.kind is not Kind.ARRAY:
            return str(Descriptor(self.kind, self.dtype)) if self.kind is not Kind.SCALAR else self.dtype.name
        return f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


@dataclass(frozen=True)
class Signature:
    """How a call checks its arguments, finds the inputs, makes the stores and builds the result."""

    inputs: Sequence[Input]
    arguments: Tree  # a dict, by parameter name
    guards: Sequence[Guard]  # in order: each may rely on those before it
    stores: Sequence[Store]
    result: Tree
    exits: Sequence[Sequence[Store]] = ()  # the stores to make instead after an error, by the number that a pad gives
    _exit_makers: dict[int, Finish] = field(default_factory=dict, compare=False, repr=False, init=False)

    def trees(self) -> Iterator[Tree]:
        """The trees that are built once the program has run."""
        for store in self.stores:
            yield from store[:3]
        yield self.result

    def exit_trees(self) -> Iterator[Tree]:
        """The trees that may be built after an error."""
        return (tree for stores in self.exits for store in stores for tree in store[:3])

    def mutable_arguments(self) -> list[Tree]:
        """The lists, deques, sets and dicts among the arguments, as "argument" trees number them."""
        found = (tree for part in self.arguments.parts for tree in part.walk())
        return [tree for tree in found if tree.sort == "container" and tree.detail.is_mutable]

    @functools.cached_property
    def written(self) -> dict[int, int]:
        """For each input that is stored to, the output that is its new value."""
        return {store.target.detail: store.new.detail for store in self.stores if store.is_to_array}

    def entry(
        self,
        run: Callable[..., Sequence[Any]],
        count: int,
        *,
        takes_list: bool,
        on_error: Callable[..., None] | None,
        holds_signals: bool,
    ) -> Entry:
        """The whole of a call of a converted function, as one Python function. `run` gives `count` outputs.

        If it fails, `on_error` gets the error, the inputs and the outer objects of the exits. If it
        `holds_signals`, Ctrl-C cannot come between the run and its stores, or among them.
        """
        code = self._guarded()
        inputs = [code.path(each.path) for each in self.inputs if each.path]
        code.follow_paths(self.trees(), inputs)
        held, start = list(map(code.path, self._exit_paths)), len(code.lines)
        code.unpack_outputs(count, code.call(run, f"[{', '.join(inputs)}]") if takes_list else code.call(run, *inputs))
        if on_error:
            code.on_error_of_last_line(code.call(on_error, "error", tuple_of(inputs), tuple_of(held)))
        result = code.finish(self.stores, self.result)
        if holds_signals:
            code.enclose(start, code.call(HeldSignals))
        return code.compile(["args", "kwargs"], result)

    @functools.cached_property
    def _exit_paths(self) -> dict[Path, int]:
        paths = dict.fromkeys(tree.detail for tree in mentions(self.exit_trees()) if tree.sort == "outer")
        return {path: k for k, path in enumerate(paths)}

    def exit_maker(self, number: int, count: int) -> Finish:
        """The stores of an exit with `count` values. In a converted function, its outer objects are the containers."""
        if number not in self._exit_makers:
            held = rewriter(lambda x: Tree("argument", self._exit_paths[x.detail]) if x.sort == "outer" else None)
            stores = [store.rewritten(held) for store in self.exits[number]]
            self._exit_makers[number] = replace(self, stores=stores, result=constant(None)).finisher(count, Renderer())
        return self._exit_makers[number]

    def find(self, paths: Sequence[Path], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | Miss:
        """What these paths lead to in a call of a converted function, if its guards hold."""
        code = self._guarded()
        return code.compile(["args", "kwargs"], f"[{', '.join(map(code.path, paths))}]")(args, kwargs)  # type: ignore[no-any-return]

    @functools.cached_property
    def checker(self) -> Callable[[Sequence[Any], Sequence[Any], Iterable[str]], Miss | None]:
        """The guards of a loaded program, as a function of its inputs, its mutable arguments and the keywords."""
        code = Renderer()
        for guard in self.guards:
            subjects = map(code.tree, guard.subjects)
            code.check(guard, [code.call(data_of, x) if guard.test.on_data else x for x in subjects])
        return code.compile(["inputs", "containers", "kwargs"], "None")

    def finisher(self, count: int, code: Renderer) -> Finish:
        """The stores and the result of a loaded program, as a function of its inputs, containers and outputs."""
        code.unpack_outputs(count, "outputs")
        return code.compile(["inputs", "containers", "outputs"], code.finish(self.stores, self.result))

    def _guarded(self) -> Renderer:
        code = Renderer()
        for guard in self.guards:
            code.check(guard)
        return code
