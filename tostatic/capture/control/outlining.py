"""Outlines a recursive function by widening: its body is traced until the patterns of its signature are a fixed point.

Its inputs are its arguments and its *state*, which is each older location that it writes. Its outputs are its result
and that state. What it only reads from outside becomes further parameters at the end. For

    def down(x, depth):
        return depth if x < 1 else down(x / 2, depth + 1)

called as `down(y, 0)`:

    pass 1  The inputs are `y` and 0 themselves. The inner call widens both, and is taken not to return. It gives 0.
    pass 2  The inputs are a float and an int. The inner call fits, and gives 0. The result widens to an int.
    pass 3  The inner call gives an int, and so does the body: the signature is stable.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tostatic_runtime.errors import JoinError, LimitError
from tostatic_runtime.ir import Block, Descriptor, Function, Node, Value, sizes
from tostatic_runtime.ir.descriptor import join, widen
from tostatic_runtime.ir.exits import needs_cover
from tostatic_runtime.ir.functions import functions_called, with_any_sizes
from tostatic_runtime.ir.lifting import lift_free_values

from ..boundary.tracer import covering_of
from ..joining.joins import Join, Sample
from ..joining.patterns import Items, Pattern, Roots, Side, Struct
from ..joining.views import Narrowed
from ..state.arrays import Traced
from ..state.journal import Location
from ..state.trace import Trace, Unreachable, bookkeeping
from ..state.values import DEAD, Poison, next_serial
from .parameters import CopyOut, MutableParameters, ParameterWritten, update_aliases
from .returned_errors import ReturnedErrors

_MOST_PASSES, _MOST_DEPTHS = 48, 4
_TREES = "hold a tree or a chain in arrays or in a flat list, and pass or return an index into it."
_RESULT, _ERROR = "", "the error"
Row = Mapping[Any, Any]  # by the name of an argument, the key of a location, a `CopyOut`, `_RESULT` or `_ERROR`


@dataclass(frozen=True)
class RowPlan:
    """The patterns of a function's inputs or of its outputs. `types` are those of their IR values, once known."""

    patterns: Mapping[Any, Pattern] = field(default_factory=dict)
    signature: Hashable = None
    types: Sequence[Descriptor] | None = None

    @bookkeeping()
    def flatten(self, trace: Trace, row: Row, side: Side) -> list[Value]:
        return [flat for key, each in self.patterns.items() for flat in each.flatten(trace, row.get(key, DEAD), side)]

    @bookkeeping()
    def build(self, values: Sequence[Value], roots: Roots) -> dict[Hashable, Any]:
        remaining = iter(values)
        return {key: pattern.build(remaining, roots) for key, pattern in self.patterns.items()}

    def example(self) -> Row:
        """A row that stands for all that it fits."""
        types = (type for pattern in self.patterns.values() for type in pattern.types())
        return self.build([Value(type.with_symbols()) for type in types], Roots())

    def is_like(self, other: RowPlan) -> bool:
        return (self.signature, self.types) == (other.signature, other.types)


class _SignatureJoin(Join):
    step, whole = "call", "first call"

    def __init__(self, trace: Trace, start: int, site: Hashable, before: Side) -> None:
        super().__init__(trace, start, (site,), before, "between the calls of a recursive function")

    def _leaf(self, samples: Sequence[Sample]) -> Pattern:
        """Slices of one older array are passed as their bounds. A gradient would then cost the whole array a call."""
        leaf, first = super()._leaf(samples), samples[0][0]
        if self._in_list or not isinstance(first, Traced) or self.trace.may_need_gradient(first.first_value):
            return leaf
        if narrowed := Narrowed.fitting(leaf.types()[0], samples, self.start):
            self.sharers.pop(leaf, None)
        return narrowed or leaf

    def _view_family(self, value: Any) -> Hashable | None:
        """Any other view is passed by copy-in, copy-out."""
        return None


class OutlinedFunction:
    def __init__(self, trace: Trace, site: Hashable, name: str, run: Callable[[dict[str, Any]], Any]) -> None:
        self.trace, self.site, self.name, self.run = trace, site, name, run
        self.start, self.depth = next_serial(), len(trace.journal.frames)
        self.parameters = MutableParameters(trace, self.start)
        self.errors = ReturnedErrors(trace)
        self.state: dict[Hashable, Location] = {}
        self.depths: dict[Hashable, set[int]] = defaultdict(set)  # that the patterns of each input and output have had
        self.inputs, self.outputs = RowPlan(), RowPlan(types=[])  # with no result, it is not known to return

    def define(self, arguments: dict[str, Any]) -> bool:
        """Make the function for this first call. False if that turns out not to recurse."""
        self.arguments, self.is_called = arguments, False
        self.errors.note_call()
        for _ in range(_MOST_PASSES):
            if self._trace_once() or not self.is_called:
                return self.is_called
        cause = f"The arguments or results of `{self.name}` change their structure on every call."
        raise LimitError(cause, "keep each to one type.")

    def first_call(self) -> Any:
        trace, arguments = self.trace, self.arguments
        trace.unfinished.remove(self.function)
        node = self._emit(self.function, self.first_operands)
        if trace.unfinished.isdisjoint(functions_called(self.function.body)):  # or that one's turn lifts both
            lift_free_values(node)
        if needs_cover(node) and trace.is_covering:
            trace.cover(node)
        return self._receive(node, self._row(arguments), self.outputs)

    def call(self, arguments: dict[str, Any]) -> Any:
        """A call from inside the function itself."""
        (inputs, outputs), self.is_called = self.declared, True
        self.errors.note_call()
        logs = self.trace.journal.frames[self.depth + 1 :]  # a write may be undone by the end, as a `pop` does
        self._note_writes(at for log in logs for at, old in log.old.values() if not at.unchanged(old, at.get()))
        row = self._row(arguments)
        operands, callee = self._pass(row), self.function
        if self.inputs.types is not None:
            flows = zip(self.inputs.types, self.first_operands, operands, strict=True)
            self.inputs = replace(self.inputs, types=[widen(own, first.type, x.type) for own, first, x in flows])
        if not self.inputs.is_like(inputs):  # this pass is thrown away, but may yet learn more
            callee = Function.declare(self.name, [with_any_sizes(x.type) for x in operands], callee.results)
            self.trace.unfinished.add(callee)
        node = self._emit(callee, operands)
        with covering_of(self.trace).raising((RecursionError,)):  # any other is returned, if a handler could tell
            self.trace.cover(node)
        return self._receive(node, row, outputs)

    def _trace_once(self) -> bool:
        """One pass. Tells whether the signature has proved stable."""
        trace, errors = self.trace, self.errors.signature()
        self.first_operands = self._pass(self._row(self.arguments))
        if self.inputs.types is None:
            self.inputs = replace(self.inputs, types=[value.type.but() for value in self.first_operands])
        inputs, outputs = self.declared = self.inputs, self.outputs
        self.function = Function.declare(
            self.name, inputs.types or (), [*map(Descriptor.with_symbols, outputs.types or ())]
        )
        trace.unfinished.add(self.function)
        trace.loops.update(dict.fromkeys(self.function.body.args, (self.site, *self.first_operands)))
        try:
            self._trace_body(self.function.body)
        except ParameterWritten as written:
            if written.parameters is not self.parameters:
                raise
            self._forget_state()
            return False
        return self.inputs.is_like(inputs) and self.outputs.is_like(outputs) and self.errors.signature() == errors

    def _trace_body(self, body: Block) -> None:
        trace = self.trace
        with trace.transaction(staged=True, block=body, start=self.start):
            row = self.inputs.build(body.args, Roots())
            for key, location in self.state.items():
                trace.journal.write(location, row[key])
            self.parameters.receive(row)
            with trace.transaction(staged=True, block=body) as inner:
                result, error = self.errors.trace_body(inner, lambda: self._enter(row))
            end = Side(body, inner.finals)
            leaving = {} if error is DEAD else {_RESULT: result, _ERROR: error, **self._written(end)}
            body.yields = self._give(leaving, end)

    def _enter(self, row: Row) -> Any:
        self.trace.begin_iteration()
        return self.run({name: row[name] for name in self.arguments})

    def _written(self, end: Side) -> Row:
        """The state and the written parameters at the end of the body."""
        written = [location for location, _ in end.finals.values()]
        self._note_writes(written)
        keys = [key for key in self.outputs.patterns if isinstance(key, CopyOut)]
        locations: dict[Any, Any] = self.state | dict(zip(keys, map(self.parameters.location_of, keys), strict=True))
        locations |= self.parameters.copy_outs(written)
        return {key: end.read(location) for key, location in locations.items() if location}

    def _note_writes(self, written: Iterable[Location]) -> None:
        self.state |= {location.key: location for location in written if location.born < self.start}

    def _forget_state(self) -> None:
        """Earlier passes took a write to a parameter for one to what the first call passes."""
        patterns = {name: self.inputs.patterns[name] for name in self.arguments}
        self.state, self.inputs, self.outputs = {}, RowPlan(patterns), RowPlan(types=[])

    def _pass(self, row: Row) -> list[Value]:
        """Widen the inputs to fit this row, and flatten it."""
        self.inputs = self._widened(self.inputs, row, here := Side(self.trace.block), is_input=True)
        return self.inputs.flatten(self.trace, row, here)

    def _give(self, row: Row, end: Side) -> list[Value]:
        """Widen the outputs to fit this row, and flatten it."""
        old = self.outputs
        plan = self._widened(old, row, end, is_input=False)
        values = plan.flatten(self.trace, row, end)
        own = {dim for type in self.function.parameters for dim in type.shape}
        earlier = old.types if plan.signature == old.signature else None
        types = [join(x.type, type) for x, type in zip(values, earlier or [x.type for x in values], strict=True)]
        kept = [type.keeping_sizes(lambda dim: sizes.is_fixed(dim) or dim in own) for type in types]
        self.outputs = replace(plan, types=kept)
        return values

    @bookkeeping()
    def _widened(self, plan: RowPlan, row: Row, side: Side, *, is_input: bool) -> RowPlan:
        """The plan that fits all that `plan` does, and this row. The first call's row may hold any older object."""
        trace, shared, known = self.trace, len(self.trace.sharing), Side(Block())
        with trace.inside(known.block):
            rows = [(plan.example(), known), (row, side)]
        is_first_call = len(trace.journal.frames) == self.depth
        join = _SignatureJoin(trace, self.start, self.site, side if is_first_call else known)
        patterns = {
            key: join.pattern(self._name_of(key), [(row.get(key, DEAD), side) for row, side in rows])
            for key in dict.fromkeys(key for row, _ in rows for key in row)
        }
        del trace.sharing[shared:]
        for key, pattern in patterns.items():
            self._refuse_if_nesting(key, pattern, is_input)
        if is_input:
            join.sharers = {each: self.parameters.without_proxies(roots) for each, roots in join.sharers.items()}
        signature = tuple((key, pattern.signature()) for key, pattern in patterns.items()), join.finish()
        return RowPlan(patterns, signature, plan.types if signature == plan.signature else None)

    def _refuse_if_nesting(self, key: Hashable, pattern: Pattern, is_input: bool) -> None:
        """A linked structure has no fixed point, and a tree's pattern would double on each pass."""
        depths = self.depths[key, is_input]
        depths.add(_depth(pattern))
        if len(depths) > _MOST_DEPTHS:
            subject = f"`{name}`" if (name := self._name_of(key)).isidentifier() else name.capitalize() or "The result"
            cause = f"{subject} of `{self.name}` is nested more deeply with each call."
            raise JoinError(cause, _TREES, values=(self.site,))

    def _name_of(self, key: Hashable) -> str:
        return key if isinstance(key, str) else self.state[key].name if key in self.state else "an argument"

    def _row(self, arguments: dict[str, Any]) -> Row:
        return {**arguments, **{key: location.get() for key, location in self.state.items()}}

    def _emit(self, callee: Function, operands: Sequence[Value]) -> Node:
        self.trace.loops.update(dict.fromkeys(self.trace.make_exact_call(callee, operands), (self.site,)))
        return self.trace.block.nodes[-1]

    def _receive(self, call: Node, inputs: Row, plan: RowPlan) -> Any:
        """Make the writes of a call, and give its result."""
        trace, passed, shared = self.trace, self.parameters.at_call(inputs), len(self.trace.sharing)
        outputs = plan.build(call.outputs, passed)
        given, trace.sharing[shared:] = trace.sharing[shared:], []  # these have seen the writes already
        for key, value in outputs.items():
            if key in self.state:
                trace.journal.write(self.state[key], value)
                update_aliases(trace, self.state[key], self.start)
        trace.advance_clock()  # the callee has just run the code that follows
        for key, value in outputs.items():
            if isinstance(key, CopyOut):
                passed.copy_out(key, value)
        trace.sharing += given
        self.errors.raise_again(outputs.get(_ERROR))
        if (result := outputs.get(_RESULT, DEAD)) is DEAD:
            raise Unreachable
        if isinstance(result, Poison):
            result.fail()
        return result


def _depth(pattern: Pattern) -> int:
    """How deeply its containers nest."""
    inner = [pattern.item] if isinstance(pattern, Items) else pattern.children
    return isinstance(pattern, Items | Struct) + max(map(_depth, inner), default=0)
