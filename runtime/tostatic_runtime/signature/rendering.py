"""Generates the Python source that follows paths, checks guards and builds trees.

Nothing of the user's, and nothing from a file, goes into its text: names, keys and functions are constants.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..eager.tape import needs_gradient
from ..ir import Attrs, Op
from ..ops.primitives.conversion import detach, overwrite
from ..ops.primitives.effects import render
from ..tracebacks import GENERATED
from .guards import Guard, Miss
from .stores import Store
from .trees import Container, Path, Tree, keys_of


class Renderer:
    """The body of one function. It has the program's outputs as `o0`, `o1`, ..., and its inputs as `inputs`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}
        self._names: dict[Path | Tree, str] = {}
        self._is_conditional = False  # inside an option or an item, which is built only when its turn comes

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def unpack_outputs(self, count: int, expression: str) -> None:
        self.lines.append(f"{''.join(f'o{k}, ' for k in range(count)) or '_'} = {expression}")

    def on_error_of_last_line(self, statement: str) -> None:
        """Run `statement`, which may name the `error`, before that goes on."""
        self.lines[-1:] = [f"try: {self.lines[-1]}", f"except BaseException as error: {statement}; raise"]

    def enclose(self, start: int, manager: str) -> None:
        """Put the lines from `start` on in a `with` block."""
        self.lines[start:] = [f"with {manager}:", *(f"    {line}" for line in self.lines[start:])]

    def compile(self, parameters: Sequence[str], result: str) -> Callable[..., Any]:
        text = "\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines, f"return {result}"])
        namespace = dict(self._namespace)
        exec(compile(text, GENERATED, "exec"), namespace)
        return namespace.pop("generated")  # type: ignore[no-any-return]

    def _assign(self, key: Path | Tree, expression: str) -> str:
        self._names[key] = name = expression if expression.isidentifier() else f"v{len(self.lines)}"
        if name != expression:
            self.lines.append(f"{name} = {expression}")
        return name

    # Paths and guards

    def path(self, path: Path) -> str:
        return self._names.get(path) or self._assign(path, self.step(path, list(map(self.path, path.parents))))

    def step(self, path: Path, parents: Sequence[str]) -> str:
        """An expression for the last step of `path`, from those for its parents."""
        step, detail, parent = path.step, path.detail, ", ".join(parents)
        if step == "argument":
            return f"args[{detail}]" if type(detail) is int else f"kwargs[{self.constant(detail)}]"
        if step == "object":
            return self.constant(detail)
        if step == "attribute":  # of a built-in type, so the name is ours
            return f"{parent}.{detail}"
        if step == "item":
            return f"{parent}[{detail if type(detail) is int else self.constant(detail)}]"
        if step == "lookup":
            return f"{parent}.get({', '.join(map(self.constant, detail))})"
        if step == "call":
            return self.call(detail, *parents)
        return f"tuple({parent})" if step == "keys" else f"tuple({parent}.values())"

    def follow_paths(self, trees: Iterable[Tree], inputs: Sequence[str]) -> None:
        """Find the outer objects in these trees now, before a host call or a store can change what is there."""
        for tree in mentions(trees):
            if tree.sort in ("outer", "input"):
                self._names[tree] = self.path(tree.detail) if tree.sort == "outer" else inputs[tree.detail]

    def check(self, guard: Guard, subjects: Sequence[str] | None = None) -> None:
        """Return a `Miss` unless it holds."""
        names = list(map(self.tree, guard.subjects)) if subjects is None else subjects
        uses = {name: self.constant(value) for name, value in [*guard.test.uses.items(), ("expected", guard.expected)]}
        holds = guard.test.source.format(*names, all=", ".join(names), count=len(names), **uses)
        self.lines.append(f"if not ({holds}): return {self.constant(Miss(guard.description))}")

    # Trees and stores

    def finish(self, stores: Sequence[Store], result: Tree) -> str:
        """Store to arrays, which a result may be a reshape of; build all else; store that. Gives the result's name."""
        self._store_all([store for store in stores if store.is_to_array])
        others = [store for store in stores if not store.is_to_array]
        trees = [*(tree for store in others for tree in store[:3]), result]
        self.lines += ["shared = {}"] * any(tree.sort == "shared" for tree in mentions(trees))
        self.build_shared(trees)
        name = self.tree(result)
        self._store_all(others)
        return name

    def _store_all(self, stores: Sequence[Store]) -> None:
        operands = [list(map(self.tree, store[:3])) for store in stores]
        self.lines += [self.store(store.write, *names) for store, names in zip(stores, operands, strict=True)]

    def build_shared(self, trees: Iterable[Tree]) -> None:
        """Build each tree that is mentioned twice, so that it is one object whichever option of a choice is taken."""
        for tree, count in mentions(trees).items():
            if count > 1 and tree.sort != "run" and not _mentions_column(tree):
                self.tree(tree)

    def tree(self, tree: Tree) -> str:
        if tree in self._names:
            return self._names[tree]
        expression = self._expression(tree)
        return expression if self._is_conditional or tree.sort == "run" else self._assign(tree, expression)

    def _expression(self, tree: Tree) -> str:
        sort, detail = tree.sort, tree.detail
        if sort in _LEAVES:
            return _LEAVES[sort].format(int(detail))
        if sort in ("constant", "outer"):
            return self.constant(detail) if sort == "constant" else self.path(detail)
        if sort == "choice":
            which = self.tree(tree.parts[0])
            with self._conditional():
                return self.choice(which, keys_of(tree), list(map(self.tree, tree.parts[1:])))
        if sort == "run":
            length, *columns = map(self.tree, tree.parts[1:])
            with self._conditional():
                return self.run(self.tree(tree.parts[0]), [f"item{k}" for k in range(len(columns))], length, columns)
        parts = list(map(self.tree, tree.parts))
        if sort == "container":
            return self.container(detail, parts)
        if sort == "shared":
            return self.shared(*parts)
        if sort == "text":
            return self.text(self.constant(detail), parts)
        return self.view(*map(self.constant, detail), *parts) if sort == "view" else self.call(detail, *parts)

    @contextlib.contextmanager
    def _conditional(self) -> Iterator[None]:
        before, self._is_conditional = self._is_conditional, True
        yield
        self._is_conditional = before

    # A loaded model that is called from a converted function builds traced values, and overrides the rest.

    def store(self, write: Callable[[Any, Any], None], target: str, new: str, happened: str) -> str:
        return f"if {happened}: {self.call(write, target, new)}"

    def choice(self, which: str, keys: Sequence[int], options: Sequence[str]) -> str:
        tests = (f"{option} if {which} == {int(key)} else " for key, option in zip(keys, options, strict=False))
        return f"({''.join(tests)}{options[-1]})"

    def shared(self, identity: str, array: str) -> str:
        return f"shared.setdefault({identity}, {array})"

    def run(self, item: str, names: Sequence[str], length: str, columns: Sequence[str]) -> str:
        return f"*[{item} for {tuple_of(['_', *names])} in zip(range({length}), {', '.join(columns)})]"

    def container(self, container: Container, items: Sequence[str]) -> str:
        if container.cls is list:
            return f"[{', '.join(items)}]"
        return tuple_of(items) if container.cls is tuple else self.call(container.make, tuple_of(items))

    def text(self, template: str, operands: Sequence[str]) -> str:
        return self.call(render, template, tuple_of(operands))

    def view(self, op: str, attrs: str, *operands: str) -> str:
        return self.call(view_of, op, attrs, *operands)


_LEAVES = {"output": "o{}", "input": "inputs[{}]", "argument": "containers[{}]", "column": "item{}"}


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def mentions(trees: Iterable[Tree]) -> Counter[Tree]:
    counts, waiting = Counter[Tree](), list(trees)
    while waiting:
        tree = waiting.pop()
        counts[tree] += 1
        waiting += tree.parts if counts[tree] == 1 else ()
    return counts


def _mentions_column(tree: Tree) -> bool:
    """Whether the tree differs for each item of the run around it."""
    return tree.sort == "column" or any(map(_mentions_column, tree.parts[tree.sort == "run" :]))


def view_of(op: Op, attrs: Attrs, base: Any, *operands: Any) -> Any:
    if op is overwrite:  # a view that is made already, with the history of an output that has the same elements
        (view,) = operands
        if needs_gradient(base) and getattr(view, "_view", None):
            view._edge, view._view.version = base._edge, view._version
        return view
    return base.detach() if op is detach else op(base, *operands, **attrs)
