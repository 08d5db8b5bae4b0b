"""Describes a traced Python value as a template, from which each call builds the real one out of IR values."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from tostatic_runtime.eager import Tensor
from tostatic_runtime.eager.tape import spent
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ir import Kind, Tracking, Value, conform
from tostatic_runtime.ops.conversion import detach
from tostatic_runtime.ops.indexing import gather

from ...convert import is_converted, original_code
from ..joining.patterns import Roots, Run
from ..joining.views import JoinedView
from ..state.arrays import Buffer, Traced
from ..state.forms import Form, container_parts, parts_of
from ..state.journal import Variable
from ..state.text import Deferred, Text
from ..state.trace import Trace
from ..state.values import DEAD, MISSING, Conflict, Either, Opaque
from .guards import Unread


@dataclass(eq=False)
class Template:
    """One of:

    "value": an IR value. "constant": an object. "outer": what a path leads to.
    "form": a container or instance of `parts`. "view": `(op, attrs)` applied to `parts`. "text": a template of `parts`.
    "choice": the part that the first part numbers, after itself. "call": a function of `parts`.
    "run": many items; `parts` are the item's template, the length, and a column for each IR value in `detail`.
    """

    sort: str
    detail: Any = None
    parts: Sequence[Template] = ()
    floats_if_empty: bool = False


class Describer:
    """With `for_host`, arrays are passed by value, and closures may be rebuilt."""

    def __init__(self, trace: Trace, *, for_host: bool = False) -> None:
        self.trace, self.for_host = trace, for_host
        self.keeps_identity = False  # for what is written to outer state, which may not become a copy
        self._known: dict[int, tuple[Template, Any]] = {}
        self._arrays: list[tuple[Template, Traced]] = []
        self._open: set[int] = set()

    def describe(self, value: Any) -> Template:
        if id(value) not in self._known:
            if id(value) in self._open:
                raise UnsupportedError(
                    "A value that holds itself cannot leave a converted function.", "return its parts."
                )
            self._open.add(id(value))
            self._known[id(value)] = self._describe(value), value
        return self._known[id(value)][0]

    def contents(self, container: Any) -> Template:
        """A new container like this one, whether or not it stands for an outer one."""
        parts = parts_of(container) or container_parts(
            dict(container) if isinstance(container, dict) else list(container)
        )
        assert parts
        form, children = parts
        if form.is_table:
            return Template("call", functools.partial(_from_rows, form), [self.describe(tuple(children))])
        for key in form.keys:
            if isinstance(key, Conflict):
                key.fail()
        if any(isinstance(key, Traced | Text) for key in form.keys):
            pairs = [self.describe(item) for pair in zip(form.keys, children, strict=False) for item in pair]
            keys = Template("form", Form(tuple), pairs[::2] if children else list(map(self.describe, form.keys)))
            return Template(
                "call", lambda keys, *items: Form(form.cls, keys, form.option).make(items), [keys, *pairs[1::2]]
            )
        return Template("form", form, list(map(self.describe, children)))

    def _describe(self, value: Any) -> Template:
        outside = self.trace.outside
        if isinstance(value, Unread):
            return self.describe(value.adopted) if value.is_adopted else Template("outer", value.path)
        if isinstance(value, Conflict):
            value.fail()
        if isinstance(value, JoinedView):
            value = value.copy_where_it_exists()
        if isinstance(value, Traced):
            value.value  # noqa: B018  (fails if a write has made it unreadable)
            if (path := outside.path_of(value)) and not self.for_host:
                return Template("outer", path)
            if value.value in self.trace.spent and not self.for_host:
                return Template("call", spent, [self.describe(detach(value, tracking=Tracking.TENSOR))])
            self._arrays.append((Template("value", value.value, (), value.buffer.from_list is value), value))
            return self._or_outer(value, self._arrays[-1][0]) if self.keeps_identity else self._arrays[-1][0]
        if path := outside.path_of(value):
            return Template("outer", path)
        if isinstance(value, Opaque):
            return Template("value", value.value)
        if isinstance(value, Either):
            return Template("choice", None, [Template("value", value.which), *map(self.describe, value.options)])
        if isinstance(value, Text):
            return Template("text", value.template, list(map(self.describe, value.operands)))
        if isinstance(value, Deferred):
            return Template("call", value.make, list(map(self.describe, value.args)))
        if isinstance(value, Run):
            return self._run(value)
        if parts_of(value):
            return self.contents(value)
        return self._other(value)

    def _or_outer(self, array: Traced, own: Template) -> Template:
        """On the paths where a joined array is one from outside, that very one."""
        buffer, trace = array.buffer, self.trace
        outer = sorted(
            (root for root in buffer.roots if isinstance(root, Buffer) and root.path),
            key=lambda root: str(root.identity),
        )
        if array.steps or not isinstance(buffer.identity, Value) or not outer:
            return own
        with trace.on_values():
            which = trace.lift(sum(buffer.is_same(trace, root) * k for k, root in enumerate(outer, start=1)))
        return Template(
            "choice", None, [Template("value", which), own, *(Template("outer", root.path) for root in outer)]
        )

    def _run(self, run: Run) -> Template:
        if run.fault is not None:
            run.fault.fail()
        row, count = run.row(0), len(self._arrays)
        item = self.describe(run.item.build(iter(row), Roots((), keeps_stacks=True)))
        self._arrays[count:] = [pair for pair in self._arrays[count:] if pair[1].value not in row]
        columns = [Template("value", column) for column in run.columns]
        if run.is_stacked:
            columns = [
                Template("call", functools.partial(_unstacked, v.type.kind), [c])
                for v, c in zip(row, columns, strict=True)
            ]
        return Template("run", row, [item, Template("value", run.length), *columns])

    def _other(self, value: Any) -> Template:
        if isinstance(value, np.ndarray):
            return Template("call", np.array, [Template("constant", value)])
        if isinstance(value, Tensor):  # made while tracing, so each call must make its own
            return Template("call", copy.deepcopy, [Template("constant", value)])
        if isinstance(value, MethodType) or (inspect.isbuiltin(value) and self._is_traced_receiver(value.__self__)):
            if self.for_host:
                self._refuse_lost_writes(value.__self__)
            return Template("call", getattr, [self.describe(value.__self__), Template("constant", value.__name__)])
        if isinstance(value, FunctionType) and is_converted(value.__code__):
            return self._closure(value)
        if (
            type(value).__module__.startswith("tostatic.capture")
            and value is not MISSING
            and value is not DEAD
            or id(value) in self.trace.births
        ):
            raise UnsupportedError(
                f"A {type(value).__name__} cannot leave a converted function.", "make it a list or an array."
            )
        return Template("constant", value)

    def _is_traced_receiver(self, owner: Any) -> bool:
        return id(owner) in self.trace.storages or self.trace.outside.holds(owner) and not inspect.ismodule(owner)

    def _refuse_lost_writes(self, value: Any) -> None:
        if id(value) in self.trace.storages and not self.trace.outside.holds(value):
            raise UnsupportedError(
                f"A host call gets a copy of a {type(value).__name__} that was made inside the converted function, "
                "so a change to it would be lost.",
                "pass it as an argument and return what you need, or make it outside the function.",
            )

    def _closure(self, function: FunctionType) -> Template:
        """A function defined while tracing, as it would have been without conversion, on copies of its variables."""
        code = original_code(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if code is None or not cells.keys() >= set(code.co_freevars):
            raise UnsupportedError(
                "This function cannot leave the converted function that defines it.", "define it outside."
            )
        parts = [self.describe(function.__defaults__), self.describe(dict(function.__kwdefaults__ or {}))]
        parts += [self._cell(cells[name], name) for name in code.co_freevars]
        namespace = function.__globals__
        return Template("call", lambda *made: _function(code, namespace, *made), parts)

    def _cell(self, cell: CellType, name: str) -> Template:
        for slot in self.trace.outside.slots.values():
            if slot.cell.cell is cell and slot.cell.get() is slot.first:
                return Template("outer", self.trace.outside.real_cells[id(cell)])
        value = Variable(cell, name, 0).get()
        if self.for_host:
            self._refuse_lost_writes(value)
        return Template("call", CellType, [self.describe(value)])

    def finish(self) -> None:
        """Make views of the results that share memory with an argument or with each other."""
        users = Counter(array.buffer for _, array in self._arrays)
        wholes = {array.buffer: template for template, array in self._arrays if not array.steps}
        for template, array in self._arrays:
            buffer = array.buffer
            if (
                array.steps
                and not self.for_host
                and (buffer.path or users[buffer] > 1)
                and array.steps[0].op is not gather
            ):
                whole = Template("outer", buffer.path) if buffer.path else Template("value", Traced(buffer).value)
                base = wholes.setdefault(buffer, whole)
                for op, operands, attrs in array.steps:
                    base = Template("view", (op, attrs), [base, *(Template("value", operand) for operand in operands)])
                template.sort, template.detail, template.parts = base.sort, base.detail, base.parts


def _unstacked(kind: Kind, rows: Any) -> list[Any]:
    return list(rows) if isinstance(rows, Tensor) else [conform(row.copy(), kind) for row in rows]


def _from_rows(form: Form, rows: Sequence[tuple[Any, Any]]) -> Any:
    return Form(form.cls, tuple(key for key, _ in rows), form.option).make([value for _, value in rows])


def _function(
    code: CodeType, namespace: dict[str, Any], defaults: Any, keywords: Any, *cells: CellType
) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function
