"""Builds ONNX graphs: wires, nodes, nested graphs, and checks that stop the runtime.

ONNX has no op that raises, but `Gather` must fail on an index that is out of bounds. A check is a `Gather` named after
its error. It gives True, and later checks, branches, loops and the results all read that, so that no runtime may drop
a check, or enter a loop that the check would have kept it from.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import optree
from numpy.typing import DTypeLike
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tostatic_runtime.errors import LimitError, Source
from tostatic_runtime.ir import BOOL, FLOAT, INT, DType

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_DEEPEST = 31  # protobuf parses 100 levels of messages, and a nested graph takes three


def _operator(name: str, *, reflected: bool = False, dtype: DType | None = None) -> Callable[[Wire, Any], Wire]:
    def apply(self: Wire, other: Any) -> Wire:
        operands = self, lift(other, self.dtype)
        a, b = operands[::-1] if reflected else operands
        if self.dtype == FLOAT and name in _NEUTRAL and any(_may_seem(_NEUTRAL[name], x) for x in operands):
            return _not_eliminated(name, a, b)
        return op(name, a, b, dtype=dtype)

    return apply


def _may_seem(neutral: int, x: Wire) -> bool:
    """Whether onnxruntime may take a float64 for 0 or 1 by mistake, since it compares constants in float32."""
    if x.constant is None:
        return x.is_foldable
    with np.errstate(all="ignore"):
        return bool(x.constant.size == 1 and x.constant.astype(np.float32) == neutral and x.constant != neutral)


def _not_eliminated(name: str, a: Wire, b: Wire) -> Wire:
    """Exactly the op's result, in a form that the optimiser does not drop as `x + 0` or `x * 1`."""
    if name in ("Add", "Sub"):
        return op("Sum", a, b if name == "Add" else -b)
    flips = {x: _is_nearly_one(x) for x in (a, b) if _may_seem(1, x)}
    result = op(name, *(op("Where", flips[x], -x, x, dtype=FLOAT) if x in flips else x for x in (a, b)))
    for flip in (flips[x] for x in (a, b) if x in flips):
        result = op("Mul", result, op("Where", flip, constant(-1.0), constant(1.0), dtype=FLOAT))
    return result


def _is_nearly_one(x: Wire) -> Wire:
    """Whether it is one number, and 1 in float32. The optimiser folds this, and the choices that are made by it."""
    first = op("ReduceSum", op("Slice", op("Reshape", x, [-1]), [0], [1]), keepdims=0)
    return first.cast(np.float32).equals(1) & op("Size", x, dtype=INT).equals(1)


@dataclass(frozen=True, eq=False)
class Wire:
    """A tensor of the graph, or a sequence of them. Its operators are ONNX's: `/` on integers truncates."""

    name: str
    dtype: DType
    is_sequence: bool = False
    constant: Any = None
    is_foldable: bool = False  # it follows from constants alone, so a runtime may make a constant of it
    ndim: int | None = None  # stated only for a loop's records, which lack it if there is no iteration

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less", dtype=BOOL), _operator("LessOrEqual", dtype=BOOL)
    __gt__, __ge__ = _operator("Greater", dtype=BOOL), _operator("GreaterOrEqual", dtype=BOOL)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals = _operator("Equal", dtype=BOOL)

    def __invert__(self) -> Wire:
        return op("Not", self)

    def __neg__(self) -> Wire:
        return 0 - self if self.dtype.kind == "u" else op("Neg", self)

    def __abs__(self) -> Wire:
        return op("Abs", self)

    def cast(self, dtype: DTypeLike) -> Wire:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else op("Cast", self, to=element_type(dtype), dtype=dtype)

    def declared(self, shape: Sequence[int | str | None] | None = None) -> ValueInfoProto:
        make = helper.make_tensor_sequence_value_info if self.is_sequence else helper.make_tensor_value_info
        shape = shape if self.ndim is None else [None] * self.ndim
        return make(self.name, element_type(self.dtype), shape)


@dataclass
class GraphScope:
    """A graph that is being built. `entry` gives a True that the runtime cannot compute before it gets here."""

    entry: Callable[[], Wire] = lambda: constant(True)
    serials: Iterator[int] = field(default_factory=itertools.count)
    unread: dict[str, GraphProto] = field(default_factory=dict)  # constants that go into their graph once read
    source: Source | None = None
    depth: int = 0
    graph: GraphProto = field(default_factory=GraphProto)
    weights: dict[str, Any] | None = None  # if given, it takes the data of large initializers
    passed: Wire | None = None  # the result of its last check
    constants: dict[tuple[Any, ...], Wire] = field(default_factory=dict)

    @contextlib.contextmanager
    def opened(self) -> Iterator[GraphScope]:
        token = _scope.set(self)
        try:
            yield self
        finally:
            _scope.reset(token)

    def inner(self, entry: Callable[[], Wire]) -> GraphScope:
        if self.depth == _DEEPEST:
            cause = f"An ONNX file cannot nest more than {_DEEPEST} branches and loops."
            raise LimitError(cause, "use `np.select` for a long chain of cases.", source=self.source)
        return GraphScope(entry, self.serials, self.unread, self.source, self.depth + 1, weights=self.weights)

    def new_wire(self, dtype: DType, is_sequence: bool = False) -> Wire:
        return Wire(f"%{next(self.serials)}", dtype, is_sequence)

    def proof(self) -> Wire:
        with self.opened():
            return self.passed or self.entry()

    def finish(self, outputs: Sequence[Wire]) -> GraphProto:
        """The nested graph. ONNX wants each of its outputs to come from a node of its own."""
        unclaimed = {name for node in self.graph.node for name in node.output}
        with self.opened():
            for wire in outputs:
                own = wire if wire.name in unclaimed else op("Identity", wire, is_sequence=wire.is_sequence)
                unclaimed.discard(own.name)
                self.graph.output.append(replace(wire, name=own.name).declared())
        self.graph.name = f"block{next(self.serials)}"
        return self.graph


_scope: ContextVar[GraphScope] = ContextVar("scope")
scope = _scope.get


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def constant(data: Any, dtype: DTypeLike | None = None, name: str = "") -> Wire:
    data, here = np.asarray(data, dtype), scope()
    key = (data.dtype, data.shape, data.tobytes()) if data.size < 64 and not name else (object(),)
    if key not in here.constants:
        here.constants[key] = Wire(name or here.new_wire(data.dtype).name, data.dtype, constant=data, is_foldable=True)
        here.unread[here.constants[key].name] = here.graph
    return here.constants[key]


def lift(operand: Any, dtype: DType = INT) -> Wire:
    return operand if isinstance(operand, Wire) else constant(operand, dtype)


def _initializer(name: str, data: Any) -> TensorProto:
    weights = scope().weights
    if weights is None or data.nbytes < 1024:  # shape inference reads the small ones
        return numpy_helper.from_array(data, name)
    weights[name] = data
    return TensorProto(name=name, dims=data.shape, data_type=element_type(data.dtype))


def add_node(kind: str, inputs: Sequence[Any], outputs: Sequence[Wire], label: str = "", **attrs: Any) -> None:
    """An input that is not a wire is an int64 constant. The node's name, which errors quote, has the user's line."""
    here = scope()
    line = f" at {PurePath(here.source.file).name}:{here.source.line}" if here.source else ""
    operands = list(map(lift, inputs))
    for wire in operands:
        if wire.name in here.unread:
            here.unread.pop(wire.name).initializer.append(_initializer(wire.name, wire.constant))
    names = [wire.name for wire in operands], [wire.name for wire in outputs]
    here.graph.node.append(helper.make_node(kind, *names, f"{label or kind}{line} #{next(here.serials)}", **attrs))


def op(kind: str, *inputs: Any, dtype: DType | None = None, is_sequence: bool = False, **attrs: Any) -> Wire:
    """The one result of a new node, by default of its first input's dtype."""
    result = scope().new_wire(lift(inputs[0]).dtype if dtype is None else dtype, is_sequence)
    add_node(kind, inputs, [result], **attrs)
    is_foldable = all(x.is_foldable for x in inputs if isinstance(x, Wire))
    return replace(result, is_foldable=True) if is_foldable else result


def require(holds: Wire, error: str) -> None:
    """Stop the runtime unless every element of `holds` is true."""
    failed = op("ReduceMax", op("Concat", op("Reshape", ~holds, [-1]).cast(INT), [0], axis=0), keepdims=0)
    _fail_if(failed, error)


def require_scalar(holds: Wire, error: str) -> None:
    _fail_if((~holds).cast(INT), error)


def _fail_if(failed: Wire, error: str) -> None:
    scope().passed = op("Gather", op("Unsqueeze", scope().proof(), [0]), failed, label=error)


def of_rank(wire: Wire, ndim: int) -> Wire:
    return replace(wire, ndim=ndim)


def after_checks(condition: Wire) -> Wire:
    passed = scope().passed
    return condition & passed if passed else condition


def _flatten(tree: Any) -> tuple[list[Wire], optree.PyTreeSpec]:
    return optree.tree_flatten(tree)


def _like(wires: Sequence[Wire]) -> list[Wire]:
    return [scope().new_wire(wire.dtype, wire.is_sequence) for wire in wires]


def branch(condition: Wire, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`, for any nest of wires."""
    outer, condition = scope(), after_checks(condition)
    scopes, yields = [outer.inner(lambda: condition), outer.inner(lambda: ~condition)], []
    for inner, arm in zip(scopes, (then, otherwise), strict=True):
        with inner.opened():
            wires, structure = _flatten(arm())
            yields.append(wires)
    proves = not wires or any(inner.passed for inner in scopes)
    if proves:
        yields = [[*wires, inner.proof()] for wires, inner in zip(yields, scopes, strict=True)]
    results = _like(yields[0])
    first, second = map(GraphScope.finish, scopes, yields)
    add_node("If", [condition], results, then_branch=first, else_branch=second)
    if proves:
        outer.passed = results.pop()
    return structure.unflatten(results)


def loop(limit: Any, condition: Any, start: Any, step: Callable[[Wire, Any], tuple[Any, Any, Any]]) -> tuple[Any, Any]:
    """An ONNX `Loop`. Gives the last state, and the records of all iterations stacked.

    `step(index, state)` gives `(condition, state, record)`.
    States and records are nests of wires. With no iterations, a stack is empty and of no particular shape.
    """
    outer, condition = scope(), after_checks(lift(condition, BOOL))
    starts, states = _flatten(start)
    index, going, carries = outer.new_wire(INT), outer.new_wire(BOOL), _like(starts)
    with outer.inner(lambda: going).opened() as inner:
        again, state, record = step(index, states.unflatten(carries))
        again, ends, (rows, records) = after_checks(lift(again, BOOL)), _flatten(state)[0], _flatten(record)
    proves = bool(inner.passed) or not (ends or rows)
    if proves:
        starts, carries, ends = [*starts, outer.proof()], [*carries, outer.new_wire(BOOL)], [*ends, inner.proof()]
    inner.graph.input.extend([index.declared(()), going.declared(()), *(carry.declared() for carry in carries)])
    finals, stacks = _like(ends), _like(rows)
    add_node("Loop", [limit, condition, *starts], [*finals, *stacks], body=inner.finish([again, *ends, *rows]))
    if proves:
        outer.passed = finals.pop()
    return states.unflatten(finals), records.unflatten(stacks)
