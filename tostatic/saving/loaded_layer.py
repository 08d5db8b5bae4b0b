"""A loaded model as a Layer, which a converted function can call: its program becomes part of the caller's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.archive.arguments import Binding
from tostatic_runtime.archive.loaded import NO_SUBLAYERS, LoadedMethod, LoadedModel
from tostatic_runtime.archive.objects import ObjectFlow
from tostatic_runtime.archive.rebuilding import check_preconditions
from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import AliasError
from tostatic_runtime.ir import Attrs, Descriptor, Kind, LandingPad, Op, Tracking, Value, sizes
from tostatic_runtime.ops.numpy import basics
from tostatic_runtime.ops.operands.operand import kind_of
from tostatic_runtime.ops.operands.queries import dims_of
from tostatic_runtime.ops.primitives.conversion import cast, detach, overwrite
from tostatic_runtime.ops.primitives.lists import list_get
from tostatic_runtime.ops.primitives.shapes import reshape
from tostatic_runtime.signature import Container, Guard, Input, Signature, stores
from tostatic_runtime.signature import guards as tests
from tostatic_runtime.signature.layouts import LayoutTable
from tostatic_runtime.signature.rendering import Renderer, tuple_of, view_of
from tostatic_runtime.signature.stores import overwrite_with_history, refill
from tostatic_runtime.signature.trees import constant

from ..capture.boundary.environment import current_environment, environment_of
from ..capture.boundary.open_layouts import as_stride_order
from ..capture.control.branches import as_condition, cases, if_, require
from ..capture.prelude.basics import mapped
from ..capture.semantics import attributes, calls
from ..capture.semantics.arithmetic import is_
from ..capture.semantics.provenance import adopted
from ..capture.state.arrays import Traced, TracedBuffer, handle, layouts_of, rely_on_layout
from ..capture.state.exceptions import CaughtError
from ..capture.state.layouts import ArrayLayout, Layouts, looked_up
from ..capture.state.storage import will_write
from ..capture.state.text import Text
from ..capture.state.trace import current
from ..capture.state.trackings import has_tracking
from ..capture.state.values import Opaque, TaggedUnion
from ..capture.tensors.gradients import open_nodes, require_self_contained
from ..nn import Layer
from .inlining import inline


class LoadedLayer(LoadedModel, Layer):
    """A saved function or Layer. Call it as you did that; each saved method is an attribute."""

    def _walk(self, prefix: str = "", outer: tuple[Layer, ...] = ()) -> list[tuple[str, Any]]:
        return [(prefix + name, tensor) for name, tensor in self.state_dict().items()]

    def named_sublayers(self) -> list[tuple[str, Layer]]:
        """Raises if the original had any, since a loop over none would silently do nothing."""
        if self._model.sublayers:
            raise TypeError(f"the sublayers of {self._model.name} cannot be listed: {NO_SUBLAYERS}")
        return []

    def _inline(self, method: LoadedMethod, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        env = current_environment()
        env.root(self)
        env.guard_identity(self)
        state, mode = (attributes.load_attribute(self, name) for name in ("_state", "_mode"))
        binding: Any = method.bind(args, kwargs, mode, functools.partial(_TracedBinding, state=state))
        outputs = inline(current(), binding.variant.program, binding.values(), binding.store_before_error)
        return binding.finish(binding.signature, outputs, binding.variant.program.outputs)


class _TracedBinding(Binding):
    """Binds traced arguments, where a converted function calls a loaded model."""

    def describe(self, value: Any) -> Descriptor | None:
        return value.value.type if isinstance(value, Traced) else super().describe(value)

    def concrete(self, value: Any) -> Any:
        is_scalar = isinstance(value, Traced) and value.kind is not Kind.ARRAY
        return value._concrete("as the constant that a loaded model was saved with") if is_scalar else value

    def may_equal(self, size: Any, wanted: Any) -> bool:
        return sizes.same(size, wanted) is not False

    def converted(self, value: Any, wanted: Input) -> Any:
        return cast(value, dtype=wanted.dtype, kind=wanted.kind)

    def layout_position(self, array: Any, table: LayoutTable) -> Any:
        layouts = _guarded_layouts(array)
        positions = [table.position(as_stride_order(layout, dims_of(array))) for layout in layouts.options]
        return handle(looked_up(positions, {layouts.which: len(positions)})) if layouts.which else positions[0]

    def failed_guard(self) -> str | None:
        return next((guard.description for guard in self.signature.guards if not self._holds(guard)), None)

    def _holds(self, guard: Guard) -> bool:
        """Whether a guard of the saved program holds. It may add a guard or a run-time check to the caller's."""
        test = guard.test
        subjects = [(self.inputs if x.sort == "input" else self.containers)[x.detail] for x in guard.subjects]
        if test.name == tests.DISJOINT.name:
            return self._are_disjoint(subjects, guard.expected)
        if test is tests.DISTINCT:
            return all(is_(a, b) is False for a, b in itertools.combinations(subjects, 2))
        if test is tests.C_ORDER:
            return rely_on_layout(subjects[0]) and subjects[0].layouts.is_c_contiguous
        if test is tests.ROW_MAJOR:
            return all(layout.is_row_major for layout in _guarded_layouts(subjects[0]).options)
        if test is tests.F_ORDER:
            layouts = _guarded_layouts(subjects[0])
            fortran = ArrayLayout.dense(range(subjects[0].ndim)[::-1], subjects[0].type.shape)
            return layouts.options == (fortran,) and not fortran.is_c_ordered and rely_on_layout(subjects[0])
        if test is tests.NOT_NEGATIVE:
            require(subjects[0] >= 0, ValueError, f"a loaded model needs it to be true that {guard.description}")
            return True
        if test is tests.KEYWORD_ORDER:
            return tests.keywords_in_order(self.keywords, guard.expected)
        if test is tests.KIND:
            return kind_of(subjects[0]) in guard.expected
        if test in tests.TRACKING_TESTS:
            return _reaches(subjects[0], test) is guard.expected
        if test is tests.GRAD_ENABLED:
            current_environment().inputs.grad_mode_matters()
            return grad_enabled() is guard.expected
        if test is tests.NO_GRADIENT:
            return not getattr(subjects[0], "tracking", None) or attributes.load_attribute(subjects[0], "grad") is None
        if test is tests.NOT_TRANSFORMED and isinstance(subjects[0], Traced):
            current_environment().inputs.require_untransformed(subjects[0].value)
            return bool(subjects[0].tracking) or not _is_transformed(subjects[0].value)
        if test is tests.IS_LEAF:
            return getattr(subjects[0], "is_leaf", True) is guard.expected
        if test is tests.NO_HOOKS and isinstance(subjects[0], Traced) and not subjects[0].stop_gradient:
            require_self_contained(subjects[0].buffer, may_have_history=True)
        return test in (tests.NO_HOOKS, tests.NOT_TRANSFORMED, tests.WRITABLE, tests.SILENT_FLOAT_ERRORS)

    def _are_disjoint(self, subjects: Sequence[Any], written: int) -> bool:
        for k, target in enumerate(subjects[:written]):
            others = (x for x in subjects[k + 1 :] if isinstance(x, Traced))
            if not isinstance(target, Traced) or any(x.buffer.roots & target.buffer.roots for x in others):
                raise AliasError("A loaded model writes to an array that may overlap another.", "pass a copy.")
        return True

    def values(self) -> list[Value]:
        """The program's inputs, with any size that only the running program knows checked."""
        named: dict[str, Any] = {}
        return [self._value(x, wanted, named) for x, wanted in zip(self.operands, self.signature.inputs, strict=True)]

    def finish(self, signature: Signature, outputs: Sequence[Value], loaded: Sequence[Value]) -> Any:
        """Stage the stores and build the result. `loaded` has the values that `outputs` are copies of."""
        traced = list(map(self._as_traced, outputs, loaded))
        return signature.finisher(len(outputs), _TracedRenderer())(self.inputs, self.containers, traced)

    def _as_traced(self, value: Value, loaded: Value) -> Any:
        if value.type.kind is not Kind.OBJECT:
            return handle(value)
        if loaded in ObjectFlow(self.variant.program).errors():
            return CaughtError(Opaque(value, BaseException), (BaseException,))
        return Opaque(value, object)

    def store_before_error(self, pad: LandingPad, yields: Sequence[Value]) -> None:
        """Stage the stores of a pad for the caller."""
        for position, new, loaded in zip(pad.written, yields, pad.body.yields, strict=False):
            is_detached = loaded.producer and loaded.producer.op is detach
            _store(
                stores.overwrite if is_detached else overwrite_with_history, self.inputs[position], handle(new), True
            )
        if pad.exit is not None:
            exit = replace(self.signature, stores=self.signature.exits[pad.exit], result=constant(None))
            self.finish(exit, yields[len(pad.written) :], pad.exit_values)

    def _value(self, operand: Any, wanted: Input, named: dict[str, Any]) -> Value:
        trace = current()
        if wanted.kind is Kind.OBJECT:
            return environment_of(trace).inputs.opaque(environment_of(trace).root(operand))
        x = handle(trace.lift(operand))
        if x.tracking is Tracking.GRADIENT and not grad_enabled():
            x = detach(x, tracking=Tracking.TENSOR)
        pairs = zip(x.shape, wanted.shape, strict=True)
        shape = [n if dim is None else named.setdefault(dim, n) if type(dim) is str else dim for n, dim in pairs]
        unproved = [same for n, size in zip(x.shape, shape, strict=True) if (same := n == size) is not True]
        for same in unproved:
            require(same, ValueError, f"`{wanted.name}` of a loaded model must be {wanted}")
        return reshape(x, *shape).value if unproved else x.value


def _guarded_layouts(array: Any) -> Layouts:
    """The layouts of an argument, with guards on the caller's inputs that they follow from."""
    layouts = layouts_of(array)
    current_environment().inputs.order_matters(layouts)
    return layouts


class _TracedRenderer(Renderer):
    """Builds traced values, where the running program decides among options and counts the items."""

    def store(self, write: Callable[[Any, Any], None], target: str, new: str, happened: str) -> str:
        return self.call(_store, self.constant(write), target, new, happened)

    def choice(self, which: str, keys: Sequence[int], options: Sequence[str]) -> str:
        return self.call(_choice, which, self.constant(keys), tuple_of(f"lambda: {option}" for option in options))

    def shared(self, identity: str, array: str) -> str:
        return array

    def run(self, item: str, names: Sequence[str], length: str, columns: Sequence[str]) -> str:
        return "*" + self.call(_run, f"lambda {', '.join(names)}: {item}", length, *columns)

    def container(self, container: Container, items: Sequence[str]) -> str:
        return self.call(adopted, super().container(container, items))

    def text(self, template: str, operands: Sequence[str]) -> str:
        return self.call(_text, template, tuple_of(operands))

    def view(self, op: str, attrs: str, *operands: str) -> str:
        return self.call(_checked_view, op, attrs, *operands)


def _store(write: Callable[[Any, Any], None], target: Any, new: Any, happened: Any) -> None:
    """Stage a store. An array takes `new` and not a copy, so that the caller stores only the written elements."""

    def store() -> None:
        if write is refill:
            will_write(target)
            return refill(target, new)
        with grad_mode(write is overwrite_with_history and grad_enabled()):
            basics.store(target, new, fresh=True)

    is_plain = isinstance(target, Traced) and not target.tracking  # `new` is then right either way
    if_(is_plain or as_condition(happened), store)


def _text(template: Any, operands: Sequence[Any]) -> Text:
    return Text(template, tuple(x.real if isinstance(x, CaughtError) else x for x in operands))


def _choice(which: Traced, keys: Sequence[int], options: Sequence[Callable[[], Any]]) -> Any:
    which = sum(((which == key) * (k - len(keys)) for k, key in enumerate(keys)), which * 0 + len(keys))
    return cases(TaggedUnion(which.value, options=range(len(options))), lambda k: options[k]())


def _run(item: Callable[..., Any], length: Any, *columns: Any) -> Any:
    def at(position: Any) -> Any:
        return item(*(list_get(column, position) for column in columns))

    return calls.invoke(mapped, at, calls.invoke(range, length))


def _checked_view(op: Op, attrs: Attrs, *operands: Any) -> Any:
    check_preconditions(op, operands, attrs)
    return _with_history(*operands) if op is overwrite else view_of(op, attrs, *operands)


def _with_history(output: Traced, view: Traced) -> Traced:
    """`view`, with the value of an output that has the same elements, and on which other outputs may depend."""
    if view.steps:
        view.read_as(output.value)
    elif view.buffer.identity is None:  # a view on some paths
        buffer = TracedBuffer(output.value, view.buffer.roots, layouts=view.layouts)
        buffer.shares(view.aliases)
        return Traced(buffer)
    return view


def _is_transformed(value: Value) -> bool:
    trace = current()
    return value in active_values(open_nodes(trace), trace.differentiated)


def _reaches(subject: Any, test: tests.Test) -> bool | Value:
    """Whether `subject` is a Tensor or needs a gradient. If that depends on the path, a value, which fits no guard."""
    if not isinstance(subject, Traced):
        return False
    current_environment().inputs.tracking_matters(subject.value, test)
    return has_tracking(current(), subject.value, tests.TRACKING_TESTS[test])
