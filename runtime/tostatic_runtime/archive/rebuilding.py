"""Builds a program that came from a file by the descriptor rules alone, believing nothing that it says of itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..ir import CALL, Attrs, Descriptor, Dim, Function, Kind, Node, Op, Program, Value, callee_of, sizes, view_of
from ..ir.descriptor import WEAK_DTYPES
from ..ir.functions import with_any_sizes
from ..ops.primitives.draws import draw
from ..ops.primitives.effects import check
from ..ops.primitives.shapes import reshape
from ..ops.staging.symbolic import Staging, Symbolic
from . import limits
from .data import DTYPES
from .validity import Invalid, expect

_HEAVIEST_SIZE = 200
_MOST_TERMS = 4096


def rebuild(program: Program, inputs: Sequence[Descriptor]) -> Program:
    """`program`, whose own descriptors are not looked at, for inputs like these. Every node is checked."""
    functions = {old: _declared_for_any_sizes(old) for old in program.functions}
    builder = _Checking(limits.REBUILDS_PER_OP * sum(1 for body in program.bodies for _ in body.walk()), functions)
    for type, given in zip(inputs, program.inputs, strict=True):
        builder.block.add_arg(_well_formed(type), given.name)
    builder.block.yields = builder.replay(program.body, builder.block.args)
    for old, new in functions.items():
        builder.define(new, lambda *args, body=old.body: builder.replay(body, args))
        expect(not (fault := new.result_fault()), f"`{new}` {fault}")
    return Program(program.name, builder.block)


def _declared_for_any_sizes(function: Function) -> Function:
    expect(all(type.kind is not Kind.OBJECT for type in function.results), "a function gives an object")
    signature = ([_well_formed(with_any_sizes(x)) for x in types] for types in (function.parameters, function.results))
    return Function.declare(function.name, *signature)


class _Checking(Staging):
    def __init__(self, budget: int, functions: dict[Function, Function]) -> None:
        super().__init__()
        self.budget, self.functions = min(budget, 4 * limits.MOST_OPS), functions

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        self.budget -= 1
        expect(self.budget >= 0, "its loops are nested so that checking them would take too long")
        operands = [values[value] for value in node.inputs]
        with _blaming(node.op):
            if node.op is CALL:
                return self.make_call(self.functions[callee_of(node)], operands)
            assert node.op.schema, "the decoder lets no other op through"
            if fault := node.op.schema.fault([value.type for value in operands], node.attrs):
                raise Invalid(fault)
            if not node.blocks:
                return self._staged(node.op, operands, node.attrs)
        results = super().replay_node(node, values)
        expect(all(value.type.kind is not Kind.OBJECT for value in results), "a block yields an object")
        expect(not (fault := view_of(self.block.nodes[-1]).type_fault()), f"`{node}` {fault}")
        return results

    def _staged(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
        # NumPy indexes with the position in such a state unchecked.
        expect(op is not draw or attrs["method"] != "set_state", "a file may not call `set_state`")
        if op is reshape:
            _expect_few_terms(value.type.known or 1 for value in operands[1:])
        with self.active():
            check_preconditions(op, list(map(Symbolic, operands)), attrs)
        results = self.stage(op, operands, attrs)
        for value in results:
            value.type = _well_formed(value.type)
        return results


@contextlib.contextmanager
def _blaming(op: Op) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Invalid) as error:
        raise Invalid(f"`{op.name}` is not valid: {error}") from None


def check_preconditions(op: Op, operands: Sequence[Any], attrs: Attrs) -> None:
    for holds in op.schema.preconditions(*operands, **attrs) if op.schema else ():
        if holds is not True:
            check(holds, error=ValueError, message=(f"the sizes given to {op.name} do not fit",))


def _well_formed(type: Descriptor) -> Descriptor:
    """With any size that has grown too intricate forgotten, which costs at most a run-time check."""
    kind = type.item_kind or type.kind
    if kind is Kind.OBJECT:
        return type
    fixed = [dim for dim in type.shape if isinstance(dim, int)]
    expect(type.dtype.name in DTYPES, f"a program cannot hold {type.dtype}")
    expect(kind is Kind.ARRAY or not type.shape, "a scalar has axes")
    expect(kind is not Kind.WEAK or type.dtype in WEAK_DTYPES.values(), f"no Python number is {type.dtype}")
    expect(type.ndim <= limits.MOST_AXES and min(fixed, default=0) >= 0, "a shape is not valid")
    expect(math.prod(filter(None, fixed)) <= limits.MOST_ELEMENTS, f"an array is past {limits.MOST_ELEMENTS} elements")
    shape = tuple(sizes.fresh() if _weight(dim) > _HEAVIEST_SIZE else dim for dim in type.shape)
    known = sizes.fresh(nonnegative=False) if _weight(type.known) > _HEAVIEST_SIZE else type.known
    _expect_few_terms(shape)
    return type if shape == type.shape and known is type.known else replace(type, shape=shape, known=known)


def _weight(dim: Dim | None) -> int:
    if not isinstance(dim, sizes.Size):
        return 1
    return sum(
        1 + n.bit_length() // 8 + sum(1 + sum(map(_weight, atom.operands)) for atom in atoms) for atoms, n in dim.terms
    )


def _expect_few_terms(dims: Iterable[Dim]) -> None:
    terms = math.prod(len(dim.terms) for dim in dims if isinstance(dim, sizes.Size))
    expect(terms <= _MOST_TERMS, "a shape is too intricate to check")
