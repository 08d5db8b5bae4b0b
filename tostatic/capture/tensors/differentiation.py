"""`value_and_grad`, `grad` of a function, `vjp` and `jvp` in a trace: the function, and then its derivative."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree

from tostatic_runtime import eager
from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.analysis.uses import reads_for_results
from tostatic_runtime.eager import grad_enabled
from tostatic_runtime.eager.differentiation import Differentiation, Pullback, leaves_like
from tostatic_runtime.eager.mode import grad_mode
from tostatic_runtime.errors import ConversionError, GradientError, UnsupportedError
from tostatic_runtime.ir import FLOAT, Block, Kind, Node, Tracking, Value
from tostatic_runtime.ops.backward.gradients import zeros_like
from tostatic_runtime.ops.primitives.conversion import cast, detach, track
from tostatic_runtime.ops.primitives.shapes import filled
from tostatic_runtime.transforms.jvp.forward import Tangent, jvp
from tostatic_runtime.transforms.leaves import inner_leaves

from ...host import host_call
from ...spec import InputSpec
from ..boundary.environment import current_environment
from ..control.branches import cases, require
from ..semantics import calls, operands, sequences, unions
from ..semantics.provenance import adopted
from ..semantics.replacements import replaces
from ..state.arrays import Traced, handle
from ..state.trace import Trace, current
from ..state.values import TaggedUnion
from ..static_callable import Transform
from .gradients import (
    custom_ops,
    differentiate,
    map_traced,
    mend_cure,
    open_nodes,
    require_finished,
    typed_like,
)
from .packing import as_traced, flatten, is_numeric, pack, refuse_run_time_lists, settled, unpack

replaces(eager.value_and_grad)(eager.value_and_grad)


class InTheTrace(Differentiation):
    nodes: list[Node]  # the function's

    def inputs_for(self, leaves: list[Any]) -> list[Any]:
        self.trace, self.given = current(), list(map(self._float_operand, leaves))
        inputs = [track(x, tracking=Tracking.GRADIENT if x.tracking else Tracking.PLAIN) for x in self.given]
        self.against = [x.value for x in inputs]
        return inputs

    def _float_operand(self, leaf: Any) -> Traced:
        refuse_run_time_lists(self.name, [leaf])
        if not is_numeric(leaf):
            self.require_float(np.dtype(object), leaf)
        value = as_traced(leaf)
        self.require_float(value.dtype, leaf)
        return cast(value, dtype=value.dtype, kind=value.kind)  # type: ignore[no-any-return]

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.trace.transaction(staged=False) as transaction, differentiating(self.trace, self.against):
            result = calls.invoke(self.fn, *args, **kwargs)
            if isinstance(result, TaggedUnion) and any(option is None for option in result.options):
                result = cases(result, self._unless_none)
            self._find_outputs(result)  # here, so that its casts and packing are among `nodes`
        self.nodes = transaction.block.nodes
        for op, rule in itertools.product(custom_ops(self.nodes), ("gradient", "tangent")):
            current_environment().part(op, rule)  # a guard, since the rule may be defined again
        self.start = len(self.trace.block.nodes) - len(self.nodes)
        return result

    def _find_outputs(self, result: Any) -> None:
        value, *aux = self.parts(result)
        self._value = settled(value)
        self._leaves, self._structure = flatten(self._value)
        self._packed = [pack(x) if sequences.has_segment(x) else x for x in self._leaves]
        others = optree.tree_leaves(operands.map_unions(unions.as_promoted, aux))
        self.outputs = [leaf.value for leaf in [*self._packed, *others] if isinstance(leaf, Traced)]

    def _unless_none(self, result: Any) -> Any:
        """A path that ends without a `return` is an error only if it is taken."""
        if result is None:
            raise TypeError(f"{self.name} needs a function that returns a scalar or arrays, but it returned a NoneType")
        return result

    def scalar_of(self, result: Any) -> Any:
        return super().scalar_of((self._value, None) if self.has_aux else self._value)

    def outputs_of(self, result: Any) -> tuple[list[Any], optree.PyTreeSpec]:
        """A list of run-time length is one vector."""
        for leaf in self._packed:
            if isinstance(leaf, TaggedUnion):
                raise UnsupportedError(
                    f"{self.name} needs to know which arrays the function returns, and only the running program does.",
                    "return the same containers, ranks and dtypes on every path.",
                    values=(leaf.which,),
                )
        self.require_numbers(self._packed)
        return [handle(as_traced(leaf).value) for leaf in self._packed], self._structure

    def for_value(self, found: Sequence[Any], *, as_tangents: bool) -> Any:
        """Something for each of `outputs_of`, nested like the value."""
        with self.trace.unchecked():
            pairs = zip(self._leaves, found, strict=True)
            own = [unpack(x, y, as_tangents=as_tangents) if sequences.has_segment(x) else y for x, y in pairs]
        return self.rebuilt(self._structure, own)

    def other_history(self, result: Any) -> list[Any]:
        outer = Block([], self.nodes, self.outputs).free_values(reads_for_results)
        sources = [value for value in outer if value.type.tracking is Tracking.GRADIENT and value not in self.against]
        sources += inner_leaves(Block(nodes=self.nodes))
        return [] if active_values(self.nodes, sources).isdisjoint(self.outputs) else list(map(handle, sources))

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, Traced) and bool(x.tracking)

    def needs_gradient(self, x: Any) -> bool:
        return isinstance(x, Traced) and not x.stop_gradient

    def seeds_from(self, cotangents: Sequence[Any]) -> list[Any]:
        pairs = zip(self._leaves, cotangents, strict=True)
        return [pack(g) if sequences.has_segment(x) and g is not None else g for x, g in pairs]

    def gradients(self, seeds: Sequence[tuple[Any, Any]], *, is_last: bool, masks: Sequence[Value] = ()) -> list[Any]:
        nodes = self.nodes if is_last else self._nodes_in_scope()
        seeds = [(y, g if g is None else like(g, y, "cotangent")) for y, g in seeds if isinstance(y, Traced)]
        found = differentiate(self.trace, nodes, seeds, self.against, masks)
        return [typed_like(zeros_like(x) if g is None else g, x) for x, (g, _) in zip(self.given, found, strict=True)]

    def _nodes_in_scope(self) -> list[Node]:
        """Each backward pass may rewrite the function's nodes, so a later one has to look for them."""
        nodes = open_nodes(current())
        if not {value.producer for value in self.against}.issubset(nodes):
            raise GradientError(
                "This pullback is called outside the branch or the iteration that made it.",
                "call it there, or move `ts.vjp` out of that block.",
            )
        return nodes

    def tangents(
        self,
        seeds: Sequence[Tangent],
        outputs: Sequence[Traced],
        directions: Value | None = None,
        is_strict: bool = False,
    ) -> list[Any]:
        """Forward mode. The nodes since the call, which make the seeds, move ahead of the function's."""
        nodes, end = self.trace.block.nodes, self.start + len(self.nodes)
        require_finished(self.trace, self.nodes)
        block, moving = Block(nodes=self.nodes), [y.value for y in outputs if y.dtype.kind in "fc"]
        found = iter(jvp(block, dict(zip(self.against, seeds, strict=True)), moving, directions, is_strict=is_strict))
        nodes[self.start :] = [*nodes[end:], *block.nodes]
        extra = [handle(directions)] if directions else []
        return [handle(next(found)) if y.dtype.kind in "fc" else filled(0, FLOAT, (*extra, *y.shape)) for y in outputs]

    def rebuilt(self, structure: optree.PyTreeSpec, leaves: Sequence[Any]) -> Any:
        return adopted(super().rebuilt(structure, leaves))

    def finish(self, results: Any) -> Any:
        return map_traced(self._finished, results)

    def _finished(self, x: Traced) -> Any:
        if grad_enabled() and not (self.as_tensors or self.has_history or x.tracking):
            return x
        if self.has_history and grad_enabled() and not x.stop_gradient:
            return track(x, tracking=Tracking.GRADIENT)
        # A transform around this one differentiates NumPy values too, so they are cut only under `no_grad`.
        tracking = Tracking.TENSOR if self.as_tensors else Tracking.PLAIN
        return track(x if grad_enabled() else detach(x, tracking=tracking), tracking=tracking)

    def as_numpy_float(self, value: Any) -> Any:
        return cases(unions.by_value(value), super().as_numpy_float)


@contextlib.contextmanager
def differentiating(trace: Trace, inputs: Sequence[Value]) -> Iterator[None]:
    outer, trace.differentiated = trace.differentiated, {*trace.differentiated, *inputs}
    try:
        with grad_mode(True):
            yield
    except ConversionError as error:
        mend_cure(trace, error)
        raise
    finally:
        trace.differentiated = outer | trace.differentiated.intersection(trace.open[0].args)  # boxes met meanwhile


def like(given: Any, x: Traced, name: str, owner: str = "its value") -> Traced:
    """A tangent or a cotangent of `x`, in its dtype."""
    given = as_traced(operands.as_operand(unions.as_promoted(given)))
    if given.ndim != x.ndim or (given.dtype.kind == "c" and x.dtype.kind != "c"):
        raise GradientError(f"A {name} is {given.type}, but {owner} is {x.type}.")
    for axis, (m, n) in enumerate(zip(given.shape, x.shape, strict=True)):
        require(m == n, GradientError, f"A {name} has size ", m, f" on axis {axis}, but {owner} has ", n, ".")
    return typed_like(given.reshape(x.shape) if x.ndim else given, x)  # type: ignore[no-any-return]


def by_case(transform: Callable[[list[Any]], Any], args: Sequence[Any], positions: Iterable[int]) -> Any:
    """`transform(args)`, in a branch for each type that the arguments at these positions may have."""

    def run(chosen: Mapping[int, Any]) -> Any:
        return transform([chosen.get(k, arg) for k, arg in enumerate(args)])

    return operands.nested_cases({k: args[k] for k in positions}, run)


def gradient(name: str, fn: Any, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    start = functools.partial(InTheTrace, name, fn, argnums, has_aux)
    return by_case(lambda args: start().gradient(args, kwargs), args, start().positions(len(args)))


@replaces(eager.vjp)
def _vjp(fn: Any, /, *primals: Any, has_aux: bool = False) -> Any:
    primals = operands.map_unions(unions.as_promoted, primals)  # a pullback cannot leave a branch
    return InTheTrace("vjp", fn, tuple(range(len(primals))), has_aux).vjp(primals)


def call_pullback(pullback: Pullback, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(pullback.call, InTheTrace):
        return pullback(*args, **kwargs)
    return _replayed(pullback, *args, **kwargs)


def _replayed(pullback: Pullback, cotangent: Any, /) -> Any:
    """A pullback that was made eagerly goes back over its tape, on the host."""
    env, call = current_environment(), pullback.call
    env.read("call", _types_of, env.root(pullback), label="the pullback's types", found=_types_of(pullback))
    if call.has_history or call.as_tensors:
        raise GradientError(
            "This pullback was made eagerly, from Tensors or under another derivative, whose gradient would be lost.",
            "call `ts.vjp` in the same converted function as its pullback.",
        )
    specs = [InputSpec(x.shape, x.dtype) for x in call.inputs]
    return call.for_arguments(adopted(list(host_call(_pulled_back, pullback, cotangent, returns=specs))))


def _pulled_back(pullback: Pullback, cotangent: Any) -> list[Any]:
    return optree.tree_leaves(pullback(cotangent))


def _types_of(pullback: Pullback) -> str:
    call = pullback.call
    return repr([call.structure, call.has_history, call.as_tensors, [(x.shape, x.dtype) for x in call.inputs]])


@replaces(Transform.JVP)
def _jvp(fn: Any, has_aux: bool, count: Any, /, *given: Any) -> Any:
    def run(args: Sequence[Any]) -> Any:
        call, primals = InTheTrace("jvp", fn, tuple(range(count)), has_aux), tuple(args[:count])
        leaves, structure = optree.tree_flatten(primals)  # type: ignore[arg-type,var-annotated]
        with grad_mode(True):  # before the function runs, since it may write to them
            points = list(map(call._float_operand, leaves))
            pairs = zip(
                leaves_like(structure, given[count:], "tuple of tangents", "tuple of primals"), points, strict=True
            )
            seeds = [like(zeros_like(x) if t is None else t, x, "tangent") for t, x in pairs]
        with call.evaluating(primals, {}) as result:
            call.also_read(seeds)
            outputs = call.outputs_of(result)[0]
            found = call.tangents([Tangent(seed.value) for seed in seeds], outputs)
            owned = [_owned_tangent(t, y) for t, y in zip(found, outputs, strict=True)]
            value, *aux = call.parts(result)
            return call.finish((value, call.for_value(owned, as_tangents=True), *aux))

    count = count.__index__()
    return by_case(run, given, range(count))


def _owned_tangent(tangent: Traced, y: Traced) -> Any:
    if y.dtype.kind in "fc":
        return typed_like(tangent, y)
    return cast(tangent, dtype=FLOAT, kind=Kind.ARRAY if y.kind is Kind.ARRAY else Kind.SCALAR)
