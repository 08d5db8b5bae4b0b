"""The gradient of a recursion: each function gets a backward one, and each call a backward call.

A backward function takes the number of the call that it reverses, and the gradients of that call's results. It gives
those of the operands. The gradient of an invariant parameter is also passed in, and added to, so that to read one
element of a large array costs one element. For

    def total(x, k):
        return x[k] ** 2 + total(x, k + 1) if k < len(x) else 0.0

that is, with `k` a residual of the call:

    def total_backward(call, g, gx):
        if k < len(x):
            gx = total_backward(number of the inner call, g, gx)
            gx[k] += 2 * x[k] * g
        return gx

As with a loop's carries, the signatures start empty, and widen until every call fits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...analysis.recursions import RecursiveGroup
from ...ir import INT, Descriptor, Dim, Function, Kind, Node, Value, callee_of, join, sizes, weak
from ...ir.descriptor import join_dims
from ...ops.primitives.conversion import track
from ..residual_nodes import Reversal, call_number, mark
from .builder import BackwardBuilder
from .cotangents import Cotangent, CotangentForm, Cotangents, unpack, widen_forms

ReverseBlock = Callable[[Sequence[Node], Sequence[tuple[Value, Cotangent]], dict[Value, Cotangent]], Cotangents]


class _WiderSignature(Exception):
    """A backward function turned out to need another signature than it was declared with."""


class _GradientRow:
    """The gradients that a backward function takes, or gives, by the forward one's parameters and results."""

    def __init__(self, function: Function) -> None:
        self.forms: dict[Value, CotangentForm] = {}
        self._types: list[Descriptor] = []  # of their values, where RAGGED is any size
        self._own_sizes = {dim for type in function.parameters if type.kind is Kind.ARRAY for dim in type.shape}

    def pack(
        self, state: Cotangents, primals: dict[Value, Value], found: dict[Value, Cotangent | None]
    ) -> tuple[list[Value], bool]:
        """The values for these gradients, and whether the row had to widen. `primals` says what each key stands for."""
        is_new = widen_forms(self.forms, {key: found.get(key) for key in [*self.forms, *found]})
        packed = [(x, key) for key, form in self.forms.items() for x in state.pack(primals[key], found.get(key), form)]
        types = [self._in_own_sizes(value.type, primals[key].type, key.type) for value, key in packed]
        old = types if is_new else self._types
        self._types = list(map(_met, old, types))
        return [value for value, _ in packed], is_new or self._types != old

    def _in_own_sizes(self, gradient: Descriptor, primal: Descriptor, declared: Descriptor) -> Descriptor:
        """A size that is proved to be the primal's gets the function's name for it. Native code then copies nothing."""

        def named(dim: Dim, expected: Dim, own: Dim) -> Dim:
            if dim == expected and own in self._own_sizes and gradient.kind is Kind.ARRAY:
                return own
            return dim if sizes.is_fixed(dim) else sizes.RAGGED

        return gradient.but(shape=tuple(map(named, gradient.shape, primal.shape, declared.shape)))

    def declared(self) -> list[Descriptor]:
        return [type.with_symbols() for type in self._types]


def _met(a: Descriptor, b: Descriptor) -> Descriptor:
    return join(a, b).but(shape=tuple(join_dims(m, n, in_list=True) for m, n in zip(a.shape, b.shape, strict=True)))


class _BackwardSignature:
    def __init__(self, function: Function) -> None:
        self.results = [Value(type) for type in function.results]  # keys, since a function may yield one value twice
        self.taken, self.given = _GradientRow(function), _GradientRow(function)


class CallReverser:
    def __init__(self, builder: BackwardBuilder, active: set[Value], reverse_block: ReverseBlock) -> None:
        self.builder, self.active, self.reverse_block = builder, active, reverse_block
        self._signatures: dict[Function, _BackwardSignature] = {}
        self._built: dict[RecursiveGroup, dict[Function, Function]] = {}

    def reverse(self, state: Cotangents, call: Node, incoming: dict[Value, Cotangent]) -> None:
        recursion = self.builder.forward.recursion_of(callee_of(call).body)
        assert recursion, "the normal form has inlined or copied each function that a gradient goes through"
        if call is not recursion.entry:
            return self._call(state, call, incoming, recursion)
        count = len(self.builder.block.nodes)
        while True:
            self._built[recursion] = {}
            try:
                return self._call(state, call, incoming, recursion)
            except _WiderSignature:
                del self.builder.block.nodes[count:]

    def _call(self, state: Cotangents, call: Node, incoming: dict[Value, Cotangent], recursion: RecursiveGroup) -> None:
        builder, function, built = self.builder, callee_of(call), self._built[recursion]
        signature = self._signatures.setdefault(function, _BackwardSignature(function))
        primals = dict(zip([*function.body.args, *signature.results], [*call.inputs, *call.outputs], strict=True))
        invariant = [key for key in signature.given.forms if key in recursion.invariant]
        totals = {primals[key]: key for key in invariant}  # An operand that is passed twice hands its total to one.
        found: dict[Value, Cotangent | None] = dict.fromkeys(invariant)
        found |= {key: state.get(primal) for primal, key in totals.items()}
        found |= {key: incoming[primals[key]] for key in signature.results if primals[key] in incoming}
        operands, is_wider = signature.taken.pack(state, primals, found)
        if function not in built:
            self._define(function, signature, built)
        elif is_wider:
            raise _WiderSignature
        builder.source = call.source
        results = builder.make_call(built[function], [*builder.emit(call_number, [], {"of": call}), *operands])
        builder.block.nodes[-1].checked = True  # its frames may be larger than the forward ones
        mark(builder.block.nodes[-1], Reversal(call, frozenset(), built if call is recursion.entry else {}))
        gradients = self._unpacked(results, signature.given, primals)
        state.known.update({primal: gradients.pop(key) for primal, key in totals.items()})
        for key, gradient in gradients.items():
            if primals[key] in self.active:
                state.add(primals[key], gradient.value, gradient.live, gradient.used)

    def _define(self, function: Function, signature: _BackwardSignature, built: dict[Function, Function]) -> None:
        body, taken, given = function.body, signature.taken, signature.given
        backward = Function.declare(f"{function.name}_backward", [weak(INT), *taken.declared()], given.declared())
        built[function] = backward
        primals = dict(zip([*body.args, *signature.results], [*body.args, *body.yields], strict=True))
        with self.builder.inside(backward.body):
            entering = self._unpacked(backward.body.args[1:], taken, primals)
            seeds = [(primals[key], entering.pop(key)) for key in signature.results if key in entering]
            end = self.reverse_block(body.nodes, seeds, entering)
            backward.body.yields, is_wider = given.pack(end, primals, {x: g for x in body.args if (g := end.get(x))})
        if is_wider:
            raise _WiderSignature

    def _unpacked(
        self, values: Sequence[Value], row: _GradientRow, primals: dict[Value, Value]
    ) -> dict[Value, Cotangent]:
        return {
            key: replace(g, value=self._sized(g.value, primals[key]), used=g.used and self._sized(g.used, primals[key]))
            for key, g in unpack(values, row.forms).items()
        }

    def _sized(self, gradient: Value, primal: Value) -> Value:
        """A gradient has the sizes of its primal. Where a signature cannot say so, the rules would test it."""
        if gradient.type.kind is Kind.LIST or gradient.type.shape == primal.type.shape:
            return gradient
        if gradient.producer is None:  # a parameter, whose descriptor is part of the signature
            gradient = self.builder.emit(track, [gradient], {"tracking": gradient.type.tracking})[0]
        gradient.type = gradient.type.but(shape=primal.type.shape)
        return gradient
