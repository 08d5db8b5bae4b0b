"""Runs NumPy code on IR values, so that gradient rules and decompositions add nodes to a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...errors import INTEGER_LIMIT, HostCallCure, IntegerLimitError, RunTimeValueError, UnsupportedError
from ...ir import (
    MAX_INT,
    Attrs,
    Block,
    Builder,
    Descriptor,
    Dim,
    DType,
    Kind,
    Op,
    Program,
    Tracking,
    Value,
    tracing,
)
from ...ir.descriptor import WEAK_DTYPES
from ...ir.op import Tracer
from ..operands.operand import ValueOperand
from ..primitives.conversion import cast, track
from ..primitives.effects import check
from ..primitives.elementwise import divide
from ..primitives.exceptions import no_error
from ..primitives.lists import list_attrs, list_get, list_has, list_length, list_new, list_put
from ..primitives.shapes import broadcast, size


class Staged(ValueOperand):
    """A value of the program being built, whose run-time sizes are values too."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(dim if isinstance(dim, int) else size(self, axis=k) for k, dim in enumerate(self.type.shape))

    def _tracked_alike(self, value: Any) -> Any:
        """A NumPy value as a Tensor, on the paths where this is one."""
        return track(value, tracking=Tracking.TENSOR)


class Symbolic(Staged):
    """One fixed value."""

    __slots__ = ("_value",)

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        return self._value

    def __bool__(self) -> bool:
        raise RunTimeValueError("This value is known only when the program runs.", values=(self.value,))


def rule_operand(value: Value) -> Any:
    """Rules see a constant number as itself, so that they can special-case it as they do on the tape."""
    is_number = value.constant is not None and value.type.kind is not Kind.ARRAY
    return value.constant if is_number else Symbolic(value)


class Staging(Builder, Tracer):
    """A builder that is also a tracer: while it is active, calling an op gives a `Symbolic`."""

    def active(self) -> AbstractContextManager[None]:
        return tracing(self)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        results = [Symbolic(value) for value in self.stage(op, operands, attrs)]
        return tuple(results) if op.many else results[0]

    def scope(self) -> int | None:
        return None

    def stage(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> list[Value]:
        inputs = [self.lift(operand) for operand in fitted(op, operands, attrs)]
        if op.operand_dtypes:
            dtypes = op.operand_dtypes(*(value.type for value in inputs), **attrs)
            inputs = [self._cast(value, dtype) for value, dtype in zip(inputs, dtypes, strict=True)]
        return self.emit(op, inputs, attrs)

    def lift(self, operand: Any) -> Value:
        """The value of an operand; a number or an ndarray becomes a constant."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Staged):
            return operand.value
        if type(operand) is int and not -MAX_INT - 1 <= operand <= MAX_INT:
            operand = np.uint64(operand)
        if type(operand) in WEAK_DTYPES:
            return self.const(operand)
        data = operand if isinstance(operand, np.generic) else np.array(operand)
        if data.dtype.kind not in "biufc":
            raise UnsupportedError(
                f"A program holds numbers and arrays of numbers, not a {type(operand).__name__} of {data.dtype}.",
                HostCallCure("compute with it outside the converted function, or in `ts.host_call`."),
            )
        return self.const(data)

    def on_values(self) -> AbstractContextManager[None]:
        """A context in which ops give immutable `Symbolic`s, even if this tracer otherwise gives handles."""
        return self.active()

    def placeholder(self, type: Descriptor) -> Value:
        """An arbitrary value of this type, for a path on which it is never read."""
        with self.on_values():
            if type.kind is Kind.LIST:
                return self.lift(list_new(**list_attrs(type)))
            if type.kind is Kind.OBJECT:
                return self.lift(no_error())
            zero = cast.kernel(0, dtype=type.dtype, kind=type.kind)
            shape = [dim if isinstance(dim, int) else self._placeholder_length(dim) for dim in type.shape]
            return self.lift(broadcast(zero, *shape) if shape else zero)

    def _placeholder_length(self, dim: Dim) -> Any:
        """The length that a placeholder gets for a run-time size."""
        return 0

    def raise_when_reached(self, error: BaseException) -> None:
        """Add a node that raises an error with this class and text. It is checked even if the builder is not."""
        before, self.checked = self.checked, True
        try:
            with self.active():
                check(False, error=type(error), message=(str(error),))
        finally:
            self.checked = before

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Symbolic:
        """`then() if condition else otherwise()`, for one value."""
        arms = (lambda: [self.lift(then())]), (lambda: [self.lift(otherwise())])
        return Symbolic(self.branch(self.lift(condition), *arms)[0])

    def only_if(self, condition: Any, effect: Callable[[], Any]) -> None:
        def then() -> list[Value]:
            effect()
            return []

        self.branch(self.lift(condition), then, list)

    def repeat(self, count: Any, starts: Sequence[Any], step: Callable[..., Sequence[Any]]) -> list[Symbolic]:
        """`for i in range(count): carries = step(i, *carries)`."""

        def body(*args: Value) -> list[Value]:
            return [self.lift(item) for item in (True, *step(*map(Symbolic, args)))]

        return list(map(Symbolic, self.loop(self.lift(count), self.lift(True), list(map(self.lift, starts)), body)))

    def each_item(self, items: Symbolic, change: Callable[[Any], Any], type: Descriptor) -> Symbolic:
        """A tensor array of this type, with `change(item)` in each slot that is filled."""
        empty: Symbolic = list_new(**list_attrs(type))
        if items.value.producer and items.value.producer.op is list_new:
            return empty

        def put(i: Symbolic, new: Symbolic) -> Any:
            return list_put(new, i, cast(change(list_get(items, i)), dtype=type.dtype, kind=type.item_kind))

        def step(i: Symbolic, new: Symbolic) -> list[Symbolic]:
            return [self.choose(list_has(items, i), lambda: put(i, new), lambda: new)]

        before, self.checked = self.checked, False
        (changed,) = self.repeat(list_length(items), [empty], step)
        self.checked = before
        return changed

    def _cast(self, value: Value, dtype: DType | None) -> Value:
        if dtype is None or value.type.dtype == dtype:
            return value
        attrs = {"dtype": dtype, "kind": Kind.ARRAY if value.type.kind is Kind.ARRAY else Kind.SCALAR}
        warns = value.type.dtype.kind == "c" and dtype.kind in "iuf"
        if value.constant is not None and not value.type.shape and not warns:
            with np.errstate(all="ignore"):
                return self.const(cast.kernel(value.constant, **attrs))
        return self.emit(cast, [value], attrs)[0]


def fitted(op: Op, operands: Sequence[Any], attrs: Attrs) -> Sequence[Any]:
    """A Python int past 64 bits takes part as a float, where the op computes in floats."""
    if not any(type(x) is int and not -MAX_INT - 1 <= x <= MAX_INT for x in operands):
        return operands
    dtypes = [x.type.dtype if isinstance(x, Value | Staged) else np.asarray(x).dtype for x in operands]
    if op is divide or any(dtype.kind in "fc" for dtype in dtypes):
        return [float(x) if type(x) is int else x for x in operands]
    if attrs.get("weak"):
        raise IntegerLimitError(INTEGER_LIMIT)
    return operands


def trace(fn: Callable[..., Any], inputs: Sequence[Descriptor]) -> Program:
    """The program of straight-line NumPy code that returns one value or a tuple of them."""
    staging = Staging(Block([Value(type) for type in inputs]))
    with staging.active():
        result = fn(*map(Symbolic, staging.block.args))
        staging.block.yields = [staging.lift(item) for item in (result if isinstance(result, tuple) else [result])]
    return Program(getattr(fn, "__name__", "traced"), staging.block)
