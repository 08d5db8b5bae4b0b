"""A loaded model as a Layer, which a converted function can call: its program becomes part of the caller's."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tostatic_runtime.archive.arguments import Binding, Misfit
from tostatic_runtime.archive.loaded import LoadedMethod, LoadedModel, store
from tostatic_runtime.archive.model import Input, Tree
from tostatic_runtime.archive.trees import Assembler
from tostatic_runtime.devices.programs import with_new_tensors_on
from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.errors import AliasError
from tostatic_runtime.ir import Descriptor, Kind, Tracking, Value, sizes
from tostatic_runtime.ops.conversion import cast, detach
from tostatic_runtime.ops.lists import list_get
from tostatic_runtime.ops.shapes import reshape

from ..capture.control.branches import as_condition, cases, if_, require
from ..capture.python import attributes, calls
from ..capture.python.prelude.basics import mapped
from ..capture.python.provenance import adopted
from ..capture.state.arrays import Traced, handle
from ..capture.state.storage import will_write
from ..capture.state.text import Text
from ..capture.state.trace import current
from ..capture.state.values import Either
from ..nn import Layer


class LoadedLayer(LoadedModel, Layer):
    """A saved function or Layer. Call it as you did that; each saved method is an attribute."""

    def _walk(self, prefix: str = "", outer: tuple[Layer, ...] = ()) -> list[tuple[str, Any]]:
        return [(prefix + name, tensor) for name, tensor in self.state_dict().items()]

    def _inline(self, method: LoadedMethod, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outside = current().outside
        outside.root(self)
        outside.pin_identity(self)
        state, training = (attributes.load_attribute(self, name) for name in ("_state", "training"))
        binding: Any = method.bind(args, kwargs, training, functools.partial(_TracedBinding, state=state))
        variant = binding.variant
        build = _TracedAssembler(binding.inputs, binding.containers, _replayed(binding)).build
        for target, new, happened, tracked in variant.stores:
            if target.sort == "container":
                will_write(build(target))
            if_(as_condition(build(happened)), functools.partial(store, build(target), build(new), tracked))
        return build(variant.result)


def _replayed(binding: _TracedBinding) -> list[Traced]:
    trace, inputs = current(), binding.values()
    source, program = trace.source, binding.variant.program
    if device := next((value.type.device for value in inputs if value.type.device), None):
        program = with_new_tensors_on(program, device)
    try:
        with trace.on_values():
            outputs = trace.replay(program.body, inputs)
    finally:
        trace.source = source
    return list(map(handle, outputs))


class _TracedBinding(Binding):
    def describe(self, value: Any) -> Descriptor | None:
        return value.value.type if isinstance(value, Traced) else super().describe(value)

    def concrete(self, value: Any) -> Any:
        is_scalar = isinstance(value, Traced) and value.kind is not Kind.ARRAY
        return value._concrete("as the constant that a loaded model was saved with") if is_scalar else value

    def may_equal(self, size: Any, wanted: Any) -> bool:
        return sizes.same(size, wanted) is not False

    def converted(self, value: Any, wanted: Input) -> Any:
        return cast(value, dtype=wanted.dtype, kind=wanted.kind)

    def check_memory(self) -> None:
        arrays = {k: x for k, x in enumerate(self.inputs) if isinstance(x, Traced) and x.kind is Kind.ARRAY}
        if self.variant.c_order:
            current().outside.layout_matters = True
            if not all(x.contiguous for x in arrays.values()):
                raise Misfit(ValueError, "its arrays must be known to be in C order: pass copies")
        for k in (target.detail for target, *_ in self.variant.stores if target.sort == "input"):
            if k not in arrays or any(j != k and x.buffer.roots & arrays[k].buffer.roots for j, x in arrays.items()):
                name = self.variant.inputs[k].name
                raise AliasError(f"A loaded model writes to `{name}`, which may overlap another array.", "pass a copy.")

    def values(self) -> list[Value]:
        """The program's inputs, with any size that only the running program knows checked."""
        named: dict[str, Any] = {}
        return [self._value(x, wanted, named) for x, wanted in zip(self.operands, self.variant.inputs, strict=True)]

    def _value(self, operand: Any, wanted: Input, named: dict[str, Any]) -> Value:
        trace = current()
        if wanted.kind is Kind.OBJECT:
            return trace.outside.inputs.opaque(trace.outside.root(operand))
        x = handle(trace.lift(operand))
        if x.tracking is Tracking.GRADIENT and not grad_enabled():
            x = detach(x, tracking=Tracking.TENSOR)
        pairs = zip(x.shape, wanted.shape, strict=True)
        shape = [n if dim is None else named.setdefault(dim, n) if type(dim) is str else dim for n, dim in pairs]
        unproved = [same for n, size in zip(x.shape, shape, strict=True) if (same := n == size) is not True]
        for same in unproved:
            require(same, ValueError, f"`{wanted.name}` of a loaded model must be {wanted}")
        return reshape(x, *shape).value if unproved else x.value


class _TracedAssembler(Assembler):
    def container(self, sort: str, detail: Any, items: list[Any]) -> Any:
        return adopted(super().container(sort, detail, items))

    def choice(self, which: Any, options: Sequence[Tree]) -> Any:
        return cases(Either(which.value, options=range(len(options))), lambda k: self.build(options[k]))

    def text(self, template: Any, operands: Sequence[Any]) -> Any:
        return Text(template, tuple(operands))

    def run(self, tree: Tree) -> Iterator[Any]:
        item, length, *columns = tree.parts

        def at(position: Any) -> Any:
            return self.item(item, [list_get(self.build(column), position) for column in columns])

        yield from calls.invoke(mapped, at, calls.invoke(range, self.build(length)))
