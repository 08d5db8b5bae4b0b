"""Describes a traced Python value as a tree, from which each call builds the real one out of IR values."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import CellType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
import optree

from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.tape import spent
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Tracking, Value, conform
from tostatic_runtime.ops.primitives.conversion import detach
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.signature import Path, Tree
from tostatic_runtime.signature.trees import constant, outer, rewriter
from tostatic_runtime.transforms.tracking_flags import tracking_flag

from ...convert import is_converted, original_code
from ..joining.patterns import ListSegment, Roots
from ..joining.views import JoinedView
from ..state.arrays import Traced
from ..state.exceptions import deferred
from ..state.forms import ContainerForm, container_parts, parts_of
from ..state.journal import CellVariable
from ..state.storage import Borrowed
from ..state.text import Deferred, Text
from ..state.trace import Trace
from ..state.trackings import has_tracking
from ..state.values import Opaque, Poison, TaggedUnion, TensorUse
from .aliasing import Placer, computed
from .environment import environment_of
from .guards import Unread
from .leaving import constant_or_copy, refuse_to_leave
from .made_tensors import refuse_view_of_shared_leaf, restored
from .roles import exact_value, is_library


def numbered(trees: Iterable[Tree], as_value: Callable[[Path], Value] | None = None) -> tuple[list[Tree], list[Value]]:
    """`trees` with outputs in the place of IR values, and those values. `as_value` makes outer objects outputs too."""
    values: list[Value] = []

    def output(tree: Tree) -> Tree | None:
        if tree.sort != "value" and not (as_value and tree.sort == "outer"):
            return None
        values.append(as_value(tree.detail) if as_value and tree.sort == "outer" else tree.detail)
        return Tree("output", len(values) - 1)

    return list(map(rewriter(output), trees)), values


class Describer:
    """Builds the tree of each value that leaves. With `for_host`, arrays go by value and closures may be rebuilt."""

    def __init__(self, trace: Trace, *, for_host: bool = False, is_barrier: bool = False) -> None:
        self.trace, self.for_host = trace, for_host
        self._copies_variables = for_host and not is_barrier  # those outer ones that are not stored yet
        self._known: dict[int, tuple[Tree, Any]] = {}
        self._arrays: dict[Tree, Traced] = {}
        self._columns: dict[Value, Tree] = {}  # for the values that stand for each item of a segment
        self._open: set[int] = set()
        self.leaves: list[Value] = []  # the outputs that stand for the leaves that the caller gets
        self.hooks: list[tuple[Traced, Any]] = []  # to register after the run

    def describe(self, value: Any) -> Tree:
        if id(value) not in self._known:
            if id(value) in self._open:
                raise UnsupportedError(
                    "A value that holds itself cannot leave a converted function.", "return its parts."
                )
            self._open.add(id(value))
            self._known[id(value)] = self._describe(value), value
        return self._known[id(value)][0]

    def describe_as(self, value: Any, tree: Tree) -> None:
        self._known[id(value)] = tree, value

    def contents(self, container: Any) -> Tree:
        """A new container like this one, whether or not it stands for an outer one."""
        parts = parts_of(container) or container_parts(
            dict(container) if isinstance(container, dict) else list(container)
        )
        assert parts
        form, children = parts
        if form.is_table:
            return _call(functools.partial(_from_rows, form), self.describe(tuple(children)))
        for key in form.keys:
            if isinstance(key, Poison):
                key.fail()
            self._refuse_local_id(key)
        if any(isinstance(key, Traced | Text) or exact_value(key) is None for key in form.keys):
            pairs = [self.describe(item) for pair in zip(form.keys, children, strict=False) for item in pair]
            keys = Tree(
                "container", ContainerForm(tuple), tuple(pairs[::2] if children else map(self.describe, form.keys))
            )
            return _call(
                lambda keys, *items: ContainerForm(form.cls, keys, form.option).make(items), keys, *pairs[1::2]
            )
        return Tree("container", form, tuple(map(self.describe, children)))

    def _describe(self, value: Any) -> Tree:
        env = environment_of(self.trace)
        if isinstance(value, Unread):
            return self.describe(value.adopted) if value.is_adopted else outer(value.path)
        if isinstance(value, Poison):
            value.fail()
        self._refuse_borrowed(value)
        self._refuse_local_id(value)
        if isinstance(value, JoinedView) and self.for_host:
            value = value.copy_where_it_exists()
        if isinstance(value, Traced):
            return self._array(value)
        if path := env.path_of(value):
            return outer(path)
        if isinstance(value, BaseException):
            return self.describe(deferred(value))
        if isinstance(value, Opaque | Symbolic):
            return computed(value.value)
        if isinstance(value, TaggedUnion):
            return Tree("choice", None, (computed(value.which), *map(self.describe, value.options)))
        if isinstance(value, Text):
            return Tree("text", value.template, tuple(map(self.describe, value.operands)))
        if isinstance(value, Deferred):
            return _call(value.make, *map(self.describe, value.args))
        if isinstance(value, ListSegment):
            return self._run(value)
        if isinstance(value, FunctionType) and is_converted(value.__code__):
            return self._with_attributes(value, self._closure(value))
        if type(value) is functools.partial:
            parts = map(self.describe, (value.func, value.args, dict(value.keywords)))
            return self._with_attributes(value, _call(_partial, *parts))
        if parts_of(value):
            if _holds_locals(type(value)):
                refuse_to_leave(value)
            return self._with_namespace(value) if hasattr(value, "__dict__") else self.contents(value)
        if isinstance(value, type) and _holds_locals(value):
            refuse_to_leave(value)
        return self._other(value)

    def _array(self, array: Traced) -> Tree:
        trace, value = self.trace, array.value  # which fails if a write has made it unreadable
        if self.for_host:
            own = computed(value)
            is_tensor = value in self._columns or has_tracking(trace, value, Tracking.TENSOR)
            return _call(_tensor_if, own, computed(is_tensor)) if isinstance(is_tensor, Value) else own
        if path := environment_of(trace).path_of(array):
            return outer(path)
        array.note_use(TensorUse.LEAVES)
        self._take_hooks(array)
        is_made = array.buffer in trace.made_tensors and not array.steps
        return self._made_tensor(array) if is_made else self._elements(array)

    def _made_tensor(self, tensor: Traced) -> Tree:
        trace, buffer = self.trace, tensor.buffer
        if environment_of(trace).inputs.is_for_saving:
            maker = trace.made_tensors[buffer].producer
            raise UnsupportedError(
                "A saved program cannot give back a leaf, a Parameter or a Tensor with a `.grad` that it has made.",
                "return a `.detach()` of it, and its `.grad` beside that.",
                source=maker.source if maker else None,
            )
        grad = self.describe(buffer.grad.cell_contents if buffer.grad else None)
        if buffer not in trace.leaves:
            return _call(restored, constant(buffer.tensor_class), self._elements(tensor), grad, constant(None))
        self.leaves += trace.emit(detach, [trace.leaves[buffer]], {"tracking": Tracking.TENSOR})
        data = self._elements(tensor.detach())
        return _call(restored, constant(buffer.tensor_class), data, grad, computed(self.leaves[-1]))

    def _take_hooks(self, tensor: Traced) -> None:
        """Take its hooks out of the program. They go on the caller's Tensor, where every later gradient meets them."""
        trace = self.trace
        is_leaf = tensor.buffer in trace.leaves and not tensor.steps  # whose hooks outlast a write
        for on, node, function in () if environment_of(trace).inputs.is_for_saving else trace.hooks:
            if on is tensor and node in trace.block.nodes and (is_leaf or node.inputs[0] is tensor.value):
                trace.block.nodes.remove(node)
                self.hooks.append((tensor, function))

    def _elements(self, array: Traced) -> Tree:
        trace, value = self.trace, array.value
        refuse_view_of_shared_leaf(trace, array)
        own = computed(value)
        if value in trace.spent:
            (had_history,) = trace.emit(tracking_flag, [value], {"level": Tracking.GRADIENT})
            return _call(_spent, self.describe(detach(array, tracking=Tracking.TENSOR)), computed(had_history))
        if array.kind is Kind.ARRAY:
            self._arrays[own] = array
        return own

    def _refuse_local_id(self, value: Any) -> None:
        if not self.for_host:
            environment_of(self.trace).refuse_local_id(value)

    def _refuse_borrowed(self, value: Any) -> None:
        storage = value.buffer if isinstance(value, Traced) else self.trace.storages.get(id(value))
        is_scalar = isinstance(value, Traced) and value.kind is not Kind.ARRAY
        for root in storage.roots if storage and not (is_scalar or self.for_host) else ():
            if isinstance(root, Borrowed):
                root.refuse("returned or stored")

    def _run(self, run: ListSegment) -> Tree:
        if run.fault is not None:
            run.fault.fail()
        row = run.row(0)
        self._columns.update((value, Tree("column", k)) for k, value in enumerate(row))
        item = self.describe(run.item.build(iter(row), Roots(run.roots, keeps_stacks=True)))
        if self.for_host:
            (item,) = self._with_columns([item])
        columns = list(map(computed, run.columns))
        if run.is_stacked:
            columns = [_call(_unstacked, constant(v.type.kind), c) for v, c in zip(row, columns, strict=True)]
        return Tree("run", None, (item, computed(run.length), *columns))

    def _other(self, value: Any) -> Tree:
        if isinstance(value, Tensor):  # made while tracing, so each call must make its own
            return _call(copy.deepcopy, constant(value))
        if not self.for_host and (found := environment_of(self.trace).remade.get(id(value))):
            return outer(found[0])
        is_bound = inspect.isbuiltin(value) or isinstance(value, MethodWrapperType)
        if isinstance(value, MethodType) or (is_bound and self._is_traced_receiver(value.__self__)):
            if self.for_host:
                self._refuse_lost_writes(value.__self__)
            if isinstance(value, MethodType) and not is_library(getattr(value.__func__, "__module__", None)):
                return _call(MethodType, self.describe(value.__func__), self.describe(value.__self__))
            return _call(getattr, self.describe(value.__self__), constant(value.__name__))
        return constant_or_copy(self.trace, value)

    def _with_namespace(self, owner: Any) -> Tree:
        """An instance, or a container that has attributes. Another object may have the same `__dict__`."""
        env, made = environment_of(self.trace), self.contents(owner)
        if id(vars(owner)) in env.assigned_namespaces and not env.inputs.is_for_saving:
            return _call(_given_namespace, made, self.describe(vars(owner)))
        return self._with_attributes(owner, made) if isinstance(owner, tuple | dict) else made

    def _with_attributes(self, owner: Any, made: Tree) -> Tree:
        """`made` with a function's or a container's attributes, and those that `functools.wraps` has given it."""
        wrapped = functools.WRAPPER_ASSIGNMENTS if "__wrapped__" in vars(owner) else ()
        attributes = {name: getattr(owner, name) for name in wrapped if hasattr(owner, name)} | vars(owner)
        return _call(_given, made, self.describe(attributes)) if attributes else made

    def _is_traced_receiver(self, owner: Any) -> bool:
        return (
            id(owner) in self.trace.storages or environment_of(self.trace).holds(owner) and not inspect.ismodule(owner)
        )

    def _refuse_lost_writes(self, value: Any) -> None:
        if id(value) in self.trace.storages and not environment_of(self.trace).holds(value):
            raise UnsupportedError(
                f"A host call gets a copy of a {type(value).__name__} that was made inside the converted function, "
                "so a change to it would be lost.",
                "pass it as an argument and return what you need, or make it outside the function.",
            )

    def _closure(self, function: FunctionType) -> Tree:
        """A function defined while tracing, as it would have been without conversion, on copies of its variables."""
        code = original_code(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if code is None or not cells.keys() >= set(code.co_freevars):
            raise UnsupportedError(
                "This function cannot leave the converted function that defines it.", "define it outside."
            )
        parts = [self.describe(function.__defaults__), self.describe(dict(function.__kwdefaults__ or {}))]
        for name in code.co_freevars:  # closures that share a variable go on sharing it
            if id(cells[name]) not in self._known:
                self._known[id(cells[name])] = self._cell(cells[name], name), cells[name]
            parts.append(self._known[id(cells[name])][0])
        namespace = function.__globals__
        return _call(lambda *made: _function(code, namespace, *made), *parts)

    def _cell(self, cell: CellType, name: str) -> Tree:
        for slot in environment_of(self.trace).slots.values():
            if slot.cell.cell is cell and not (self._copies_variables and slot.has_changed):
                return outer(environment_of(self.trace).real_cells[id(cell)])
        value = CellVariable(cell, name, 0).get()
        if self.for_host:
            self._refuse_lost_writes(value)
        return _call(CellType, self.describe(value))

    def placed(self, trees: Iterable[Tree]) -> list[Tree]:
        """`trees`, with each array in the memory where NumPy would have it."""
        placer = Placer(self.trace, list(self._arrays.values()), self._columns)
        places = {tree: placer.place(array) for tree, array in self._arrays.items()}
        return self._with_columns(map(rewriter(places.get), trees))

    def _with_columns(self, trees: Iterable[Tree]) -> list[Tree]:
        return list(map(rewriter(lambda x: self._columns.get(x.detail) if x.sort == "value" else None), trees))


def _call(function: Callable[..., Any], *parts: Tree) -> Tree:
    return Tree("call", function, parts)


def _tensor_if(given: Any, is_tensor: bool) -> Any:
    """`given` on the paths where it is a Tensor, and else its data, read-only as any array of a host call is."""
    if is_tensor or not isinstance(given, Tensor):
        return given
    if isinstance(data := given.numpy(), np.ndarray):
        data.flags.writeable = False
    return data


def _spent(result: Any, had_history: bool) -> Any:
    return spent(result) if had_history else result


def _partial(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def _given(function: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        setattr(function, name, value)
    return function


def _given_namespace(instance: Any, namespace: dict[str, Any]) -> Any:
    object.__setattr__(instance, "__dict__", namespace)
    return instance


def _holds_locals(cls: type) -> bool:
    """Whether a class that converted code defined holds run-time values, or has methods that hold its variables."""
    members: Any = [member for base in cls.__mro__ for member in vars(base).values()]
    if "<locals>" in cls.__qualname__ and any(isinstance(x, Traced | Text) for x in optree.tree_leaves(members)):
        return True
    codes = (getattr(member, "__code__", None) for member in members)
    originals = (original_code(code) for code in codes if isinstance(code, CodeType) and is_converted(code))
    return any(code and set(code.co_freevars) - {"__class__"} for code in originals)


def _unstacked(kind: Kind, rows: Any) -> list[Any]:
    return list(rows) if isinstance(rows, Tensor) else [conform(row.copy(), kind) for row in rows]


def _from_rows(form: ContainerForm, rows: Sequence[tuple[Any, Any]]) -> Any:
    return ContainerForm(form.cls, tuple(key for key, _ in rows), form.option).make([value for _, value in rows])


def _function(
    code: CodeType, namespace: dict[str, Any], defaults: Any, keywords: Any, *cells: CellType
) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function
