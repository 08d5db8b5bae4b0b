"""Builds a program that came from a file by the descriptor rules alone, believing nothing that it says of itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir import BOOL, CONST, INT, MAX_INT, Attrs, Descriptor, Dim, Kind, Node, Op, Program, Value, sizes
from ..ir.descriptor import WEAK_DTYPES
from ..ops.primitives.effects import check
from ..ops.staging.symbolic import Staging, Symbolic
from . import limits
from .contracts import CONTRACTS
from .data import DTYPES
from .validity import Invalid, expect

_HEAVIEST_SIZE = 200
_MOST_TERMS = 4096


def rebuild(program: Program, inputs: Sequence[Descriptor]) -> Program:
    """`program`, whose own descriptors are not looked at, for inputs like these."""
    builder = _Checking(limits.REBUILDS_PER_OP * sum(1 for _ in program.body.walk()))
    for type, given in zip(inputs, program.inputs, strict=True):
        builder.block.add_arg(_well_formed(type), given.name)
    builder.block.yields = builder.replay(program.body, builder.block.args)
    return Program(program.name, builder.block)


class _Checking(Staging):
    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget = min(budget, 4 * limits.MOST_OPS)

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        self.budget -= 1
        expect(self.budget >= 0, "its loops are nested so that checking them would take too long")
        operands = [values[value] for value in node.inputs]
        if node.blocks:
            _expect_scalars(operands, [BOOL] if len(node.blocks) == 2 else [INT, BOOL])
            results = super().replay_node(node, values)
            expect(all(value.type.kind is not Kind.OBJECT for value in results), "a block yields an object")
            if len(node.blocks) == 1:
                _expect_scalars(self.block.nodes[-1].blocks[0].yields, [BOOL])
            return results
        try:
            return self._checked(node.op, operands, node.attrs)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Invalid) as error:
            raise Invalid(f"`{node.op.name}` is not valid: {error}") from None

    def _checked(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
        if op is CONST:
            _expect_number(attrs["data"])
        elif fault := CONTRACTS[op.name].fault([value.type for value in operands], attrs):
            raise Invalid(fault)
        if op.name == "reshape":
            _expect_few_terms(value.type.known or 1 for value in operands[1:])
        with self.active():
            check_preconditions(op, list(map(Symbolic, operands)), attrs)
        results = self.stage(op, operands, attrs)
        for value in results:
            value.type = _well_formed(value.type)
        return results


def _same_shapes(*operands: Any, **_: Any) -> list[Any]:
    return [m == n for x in operands[1:] for m, n in zip(operands[0].shape, x.shape, strict=True)]


def _own_size_or_one(x: Any, *dims: Any) -> list[Any]:
    pairs = zip(dims, x.shape, strict=True)
    return [(dim == n) is True or (dim == 1) is True or (dim == n) | (dim == 1) for dim, n in pairs]


# What these ops leave to their callers, as tests that the program makes when it runs, unless they are proved.
_PRECONDITIONS: dict[str, Callable[..., Iterable[Any]]] = {
    "overwrite": _same_shapes,
    "recurrence": _same_shapes,
    "sum_to": _own_size_or_one,
    "windows": lambda x, width, axis: [width >= 0, width <= x.shape[axis]],
    "with_part": lambda x, part, imaginary: _same_shapes(x, part),
    "merged_momentum": lambda *xs, **_: [same for k in range(2, len(xs), 5) for same in _same_shapes(*xs[k : k + 3])],
}


def check_preconditions(op: Op, operands: Sequence[Any], attrs: Attrs) -> None:
    for holds in _PRECONDITIONS[op.name](*operands, **attrs) if op.name in _PRECONDITIONS else ():
        if holds is not True:
            check(holds, error=ValueError, message=(f"the sizes given to {op.name} do not fit",))


def _expect_scalars(values: Sequence[Value], dtypes: Sequence[Any]) -> None:
    found = [(v.type.dtype, v.type.shape, v.type.kind is Kind.LIST) for v in values[: len(dtypes)]]
    expect(found == [(dtype, (), False) for dtype in dtypes], "a condition or a loop's limit has the wrong type")


def _expect_number(data: Any) -> None:
    is_number = type(data) in WEAK_DTYPES and not (type(data) is int and not -MAX_INT - 1 <= data <= MAX_INT)
    expect(is_number or isinstance(data, np.ndarray | np.generic), f"{data!r:.40} is not a number or an array")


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
