"""The one path of every custom op, eager or staged, forward or a gradient of any order.

A call is the op `custom`. Its operands are the arrays in the input slots. A gradient does not always read the
inputs that it belongs to, so there the sizes of its results follow as further operands.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..eager.inplace import check_targets, naming
from ..eager.recording import OpNode
from ..eager.tape import needs_gradient
from ..eager.tensor import Tensor
from ..errors import GradientError, RunTimeValueError
from ..ir import ComplexRule, Descriptor, DType, Kind, Op, Schema, Size, array, computed, conform, describe, sizes
from ..ir.descriptor import WEAK_DTYPES
from ..ir.schema import Operands, each, is_count, is_dtype, is_flag, is_text, or_none, row
from ..ops.backward.gradients import zeros_like
from ..ops.numpy.basics import assign
from ..ops.operands.queries import dtype_of, ndim_of, shape_of
from ..ops.primitives.shapes import shape_from
from ..ops.staging.symbolic import Staged
from . import arguments
from .arguments import Layout

if TYPE_CHECKING:
    from .definition import CustomOp

_Slot = tuple[Layout, Callable[[int], Any]]  # its layout, and the value for each position in that
_REGISTERED: dict[str, CustomOp] = {}


class OpName(str):
    """A name with a reference to its op, so that a program keeps its own when another op takes that name."""

    op: CustomOp


def register(op: CustomOp) -> CustomOp:
    op.name.op = _REGISTERED[str(op.name)] = op
    return op


@dataclass(frozen=True)
class CustomCall:
    """The attributes of a `custom` node. They are plain data, so that a program can be saved."""

    name: str
    attributes: tuple[tuple[str, Any], ...]
    inputs: Layout
    outputs: Layout
    like: tuple[tuple[DType, int, bool], ...] | None = None  # each gradient's dtype and rank, and if it is required

    @property
    def op(self) -> CustomOp:
        if isinstance(self.name, OpName):
            return self.name.op
        if self.name not in _REGISTERED:
            raise LookupError(f"the program uses the custom op `{self.name}`: import the module that defines it first")
        return _REGISTERED[self.name]

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes if name in self.op.attributes}

    def apply(self, operands: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = custom(*operands, **vars(self))
        edge = next((result._edge for result in results if isinstance(result, Tensor) and result._edge), None)
        if edge and isinstance(edge[0], OpNode):
            edge[0].keep_only(*self._read_by_gradient())
        return results

    def _read_by_gradient(self) -> tuple[list[int], list[int]]:
        """The positions of the operands, and of the results, that its gradient names."""
        op = self.op
        named = op.gradient.inputs if op.gradient else ()

        def positions(names: Sequence[str], layout: Layout) -> list[int]:
            return [k for k, label in arguments.labels(names, layout).items() if label.partition("[")[0] in named]

        return positions(op.inputs, self.inputs), positions(op.outputs, self.outputs)

    def infer(self, operands: Sequence[Descriptor]) -> list[Descriptor]:
        if self.like is None:
            return _declared(self.op, arguments.regroup(self.inputs, operands.__getitem__), self.keywords)[1]
        dims = iter(shape_from(operands[len(operands) - sum(ndim for _, ndim, _ in self.like) :]))
        return [computed(dtype, tuple(itertools.islice(dims, ndim))) for dtype, ndim, _ in self.like]

    def run(self, operands: Sequence[Any], expected: Sequence[Descriptor] | None = None) -> tuple[Any, ...]:
        """The kernel's results, checked against `expected`: by default, what the operands imply."""
        op = self.op
        expected = self.infer([describe(operand) for operand in operands]) if expected is None else expected
        given = {
            slot: arguments.regroup(layout, lambda k, slot=slot: _lend(operands[k], slot in op.inplace))  # type: ignore[misc]
            for slot, layout in zip(op.inputs, self.inputs, strict=True)
        }
        returned = _per_output(op, op.kernel(*given.values(), **self.keywords), "give")
        for slot, output in op.inplace.items():
            if returned[op.outputs.index(output)] is None:
                returned[op.outputs.index(output)] = given[slot]
        labels = arguments.labels(op.outputs, self.outputs)
        found = arguments.match(op.name, op.outputs, self.outputs, returned)
        return tuple(
            self._checked(value, expected[k], labels[k], not self.like or self.like[k][2]) for k, value in found
        )

    def _checked(self, value: Any, expected: Descriptor, slot: str, required: bool) -> Any:
        if value is None:
            if required:
                raise ValueError(f"`{self.name}` gave None for `{slot}`, which is required")
            value = np.zeros(expected.shape, expected.dtype)
        fits = type(value) in WEAK_DTYPES and np.result_type(value, expected.dtype) == expected.dtype
        data = np.array(value, expected.dtype if fits else None, order="C")  # the kernel may keep or reuse its own
        pairs = zip(data.shape, expected.shape, strict=False)
        if data.dtype != expected.dtype or data.ndim != expected.ndim or any(sizes.same(*p) is False for p in pairs):
            raise ValueError(
                f"`{self.name}` gave {data.dtype} with shape {data.shape} for `{slot}`, "
                f"which must be {expected.dtype} with shape {expected.shape}"
            )
        return conform(data, expected.kind)

    def gradients(self, wanted: Sequence[bool], g: Sequence[Any], out: Sequence[Any], operands: Sequence[Any]) -> Any:
        op, gradient = self.op, self._gradient_op(wanted)

        def output_gradient(k: int) -> Any:
            return zeros_like(out[k]) if g[k] is None else g[k]

        inputs, values = self._picked(gradient, op.offered, operands, out, [(x, output_gradient) for x in self.outputs])
        wrt = tuple(self.inputs[op.inputs.index(slot)] for slot in gradient.wrt)
        outputs, positions = arguments.flatten(
            arguments.regroup(wrt, lambda k: k if dtype_of(operands[k]).kind in "fc" else None)
        )
        like, dims = _like([operands[k] for k in positions], [wanted[k] for k in positions])
        results = CustomCall(gradient.name, self.attributes, inputs, outputs, like).apply([*values, *dims])
        found = dict(zip(positions, results, strict=True))
        return [found.get(k) for k in range(len(operands))]

    def tangents(self, given: Sequence[Any], out: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        """By the op's rule for forward mode. `given` has None for an operand that does not move."""
        op, rule = self.op, self.op.tangent
        assert rule is not None
        for k, label in arguments.labels(op.inputs, self.inputs).items():
            if given[k] is not None and (slot := f"{label.partition('[')[0]}_tangent") not in rule.inputs:
                cure = f"give `{rule.name}` a parameter `{slot}`, or pass that input through ts.stop_gradient."
                raise GradientError(f"The forward rule of `{op.name}` takes no tangent for `{label}`.", cure)

        def input_tangent(k: int) -> Any:
            return zeros_like(operands[k]) if given[k] is None else given[k]

        tangents = [(layout, input_tangent) for layout in self.inputs]
        inputs, values = self._picked(rule, op.offered_forwards, operands, out, tangents)
        like, dims = _like(out, [dtype_of(y).kind in "fc" for y in out])
        return CustomCall(rule.name, self.attributes, inputs, self.outputs, like).apply([*values, *dims])

    def _picked(
        self, rule: CustomOp, names: list[str], operands: Sequence[Any], out: Sequence[Any], more: Sequence[_Slot]
    ) -> tuple[Layout, list[Any]]:
        """The operands of a derivative's kernel. It picks by `names` from the inputs, the outputs, and `more`."""
        offered = [
            *((x, operands.__getitem__) for x in self.inputs),
            *((y, out.__getitem__) for y in self.outputs),
            *more,
        ]
        return arguments.flatten([arguments.regroup(*offered[names.index(slot)]) for slot in rule.inputs])

    def _gradient_op(self, wanted: Sequence[bool]) -> CustomOp:
        op, gradient = self.op, self.op.gradient
        for slot, layout in zip(op.inputs, self.inputs, strict=True):
            if any(wanted[k] for k in arguments.labels([slot], [layout])) and not (gradient and slot in gradient.wrt):
                cure = f"add it to the wrt= of `{gradient.name}`" if gradient else f"define it with @{op.name}.backward"
                raise GradientError(
                    f"The gradient of `{op.name}` for its slot `{slot}` is needed, but none is registered.",
                    f"{cure}, or pass that input through ts.stop_gradient.",
                )
        assert gradient is not None
        return gradient


def _is_layout(layout: Any, _: Operands) -> bool:
    return layout is None or is_count(layout) or each(_is_layout)(layout, ())


_ATTRIBUTES = {
    "name": is_text,
    "attributes": each(row(is_text, lambda *_: True)),
    "inputs": each(_is_layout),
    "outputs": each(_is_layout),
    "like": or_none(each(row(is_dtype, is_count, is_flag))),
}

# An effect, since a kernel may raise anything: it is neither dropped nor moved, and keeps its own traceback.
custom = Op(
    "custom",
    lambda *operands, **attrs: CustomCall(**attrs).run(operands),
    lambda *operands, **attrs: CustomCall(**attrs).infer(operands),
    lambda wanted, g, out, *operands, **attrs: CustomCall(**attrs).gradients(wanted, g, out, operands),
    raises=lambda node: (BaseException,),
    on_complex=ComplexRule.ADJOINT,
    effect=True,
    many=True,
    named_by="name",
    schema=Schema("N*", _ATTRIBUTES),
)


def call_in_place(op: CustomOp, given: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """A user's call: a value for each output slot, which for an in-place one is the caller's own input."""
    inputs, operands = arguments.flatten(given)
    labels = arguments.labels(op.inputs, inputs)
    frozen = tuple((name, _frozen(op, name, value)) for name, value in attributes.items())
    types = [_describe(op, labels[k], operand) for k, operand in enumerate(operands)]
    if op.wrt:
        outputs, belongs_to = arguments.flatten([_input_of_gradient(op, given, slot) for slot in op.wrt])
        like, dims = _like(belongs_to, [True] * len(belongs_to))
    else:
        outputs, like, dims = _output_layout(op, inputs, operands, types, dict(frozen)), None, []

    targets: dict[int, int] = {}  # by the position of the result
    for slot, output in op.inplace.items():
        written = arguments.labels([slot], [inputs[op.inputs.index(slot)]])
        positions = arguments.labels([output], [outputs[op.outputs.index(output)]])
        targets.update(zip(positions, written, strict=True))
    check_targets(op.name, {labels[k]: operands[k] for k in targets.values()})
    for k in targets.values():
        if isinstance(operands[k], np.ndarray) and any(map(needs_gradient, operands)):
            raise GradientError(
                f"`{op.name}` writes to `{labels[k]}` in place, but an ndarray cannot hold the result's gradient.",
                "make it with ts.to_tensor.",
            )

    results = list(CustomCall(op.name, frozen, inputs, outputs, like).apply([*operands, *dims]))
    for position, k in targets.items():
        with naming(op.name, labels[k]):  # a traced value is checked only here
            assign(operands[k], results[position])
        results[position] = operands[k]
    return arguments.regroup(outputs, results.__getitem__)  # type: ignore[no-any-return]


def _output_layout(
    op: CustomOp, inputs: Layout, operands: Sequence[Any], types: Sequence[Descriptor], keywords: Mapping[str, Any]
) -> Layout:
    try:
        return _declared(op, arguments.regroup(inputs, types.__getitem__), keywords)[0]
    except TypeError as error:
        varying = tuple(x.value for x in operands if isinstance(x, Staged) and not sizes.is_static(x.type.shape))
        if not varying:
            raise
        raise RunTimeValueError(
            f"The infer= of `{op.name}` failed on a size that is known only when the program runs: {error}",
            "such sizes can be added, subtracted and multiplied; give None for any other.",
            values=varying,
        ) from error


def _declared(op: CustomOp, given: list[Any], keywords: Mapping[str, Any]) -> tuple[Layout, list[Descriptor]]:
    """The layout and the descriptors of the results of a forward op."""
    given = [_as_arrays(slot) for slot in given]
    declared = _per_output(op, op.infer(*given, **keywords), "infer") if op.infer else given[:1] * len(op.outputs)
    for slot, output in op.inplace.items():
        declared[op.outputs.index(output)] = given[op.inputs.index(slot)]
    layout, flat = arguments.flatten(declared)
    return layout, [_descriptor(op, label, flat[k]) for k, label in arguments.labels(op.outputs, layout).items()]


def _as_arrays(slot: Any) -> Any:
    if isinstance(slot, list):
        return [_as_arrays(member) for member in slot]
    return None if slot is None else array(slot.dtype, slot.shape)


def _descriptor(op: CustomOp, slot: str, declared: Any) -> Descriptor:
    if not (hasattr(declared, "shape") and hasattr(declared, "dtype")):
        raise ValueError(
            f"the infer= of `{op.name}` must give something with .shape and .dtype for `{slot}`, such as "
            f"`x.but(shape=...)` or a ts.InputSpec, not {arguments.sketch(declared)}"
        )
    shape = tuple(
        dim if isinstance(dim, Size) else sizes.fresh() if dim is None or isinstance(dim, str) else operator.index(dim)
        for dim in declared.shape
    )
    return computed(np.dtype(declared.dtype), shape)


def _per_output(op: CustomOp, returned: Any, verb: str) -> list[Any]:
    if len(op.outputs) == 1 or returned is None:
        return [returned] * len(op.outputs)
    if not isinstance(returned, tuple | list) or len(returned) != len(op.outputs):
        raise ValueError(
            f"`{op.name}` must {verb} a tuple of ({', '.join(op.outputs)}), not {arguments.sketch(returned)}"
        )
    return list(returned)


def _like(values: Sequence[Any], required: Sequence[bool]) -> tuple[tuple[tuple[DType, int, bool], ...], list[Any]]:
    """The attribute and the size operands that describe gradients for `values`."""
    like = tuple((dtype_of(x), ndim_of(x), bool(flag)) for x, flag in zip(values, required, strict=True))
    return like, [dim for x in values for dim in shape_of(x)]


def _input_of_gradient(op: CustomOp, given: Sequence[Any], slot: str) -> Any:
    if slot not in op.inputs:
        raise TypeError(f"`{op.name}` cannot be called by itself: it does not take `{slot}`, whose gradient it gives")
    return given[op.inputs.index(slot)]


def _lend(operand: Any, writable: bool) -> Any:
    """The array that a kernel sees: a copy if it may write, so that a failure changes nothing."""
    lent = np.array(operand) if writable else np.asarray(operand).view()
    lent.flags.writeable = writable
    return lent


def _describe(op: CustomOp, slot: str, x: Any) -> Descriptor:
    if isinstance(x, Tensor):
        return Descriptor(x.kind, x.dtype, x.shape)
    is_plain = isinstance(x, np.ndarray | np.generic) or type(x) in WEAK_DTYPES
    found = describe(x) if is_plain else x.type if isinstance(x, Staged) else None
    if found is None or found.dtype.kind not in "biufc" or found.kind is Kind.LIST:
        raise TypeError(
            f"the slot `{slot}` of `{op.name}` takes an array, a list of arrays or None, not {arguments.sketch(x)}; "
            "anything else is an attribute, which goes after a `*`"
        )
    return found


def _frozen(op: CustomOp, name: str, value: Any) -> Any:
    """An attribute's value, with lists as tuples."""
    if isinstance(value, list | tuple):
        return tuple(_frozen(op, name, item) for item in value)
    if isinstance(value, Staged):
        raise RunTimeValueError(
            f"The attribute `{name}` of `{op.name}` is known only when the program runs.",
            "make it a slot, by putting it before the `*`.",
            values=(value.value,),
        )
    if not (value is None or isinstance(value, bool | int | float | complex | str | np.generic | np.dtype)):
        raise TypeError(
            f"the attribute `{name}` of `{op.name}` takes a number, a string, a dtype, None or a list of them, "
            f"not {arguments.sketch(value)}; an array is a slot, which goes before the `*`"
        )
    return value
