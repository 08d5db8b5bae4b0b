"""Builds a program that came from a file by the descriptor rules alone, believing nothing that it says of itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..ir import (
    CALL,
    Attrs,
    Block,
    Descriptor,
    Dim,
    Function,
    Kind,
    Node,
    Op,
    Program,
    Tracking,
    Value,
    callee_of,
    sizes,
    view_of,
)
from ..ir.descriptor import WEAK_DTYPES, join
from ..ir.functions import functions_held
from ..ops.primitives.draws import draw
from ..ops.primitives.effects import check
from ..ops.primitives.shapes import reshape
from ..ops.staging.symbolic import Staging, Symbolic
from ..transforms.implicit import implicit
from . import limits
from .data import DTYPES
from .validity import Invalid, expect

_HEAVIEST_SIZE = 200
_MOST_TERMS = 4096


def rebuild(program: Program, inputs: Sequence[Descriptor]) -> Program:
    """`program`, whose own descriptors are not looked at, for inputs like these. Every node is checked.

    The declarations of its functions are first guesses, which are widened until every call and every body fits.
    """
    functions = functions_held(program.body)
    count = sum(1 for body in [program.body, *(each.body for each in functions)] for _ in body.walk())
    budget = min(limits.REBUILDS_PER_OP * count, 4 * limits.MOST_OPS)
    declarations = {old: _Declaration(*map(_first_guess, (old.parameters, old.results))) for old in functions}
    while True:
        builder = _Checking(budget, declarations)
        body = builder.build(program, inputs)
        if not builder.has_widened:
            return Program(program.name, body)
        budget = builder.budget


class _Declaration(NamedTuple):
    parameters: list[Descriptor]
    results: list[Descriptor]


def _first_guess(types: Sequence[Descriptor]) -> list[Descriptor]:
    """With no tracking, and only the fixed sizes of arrays."""
    return [_well_formed(_widened(x, x).but(tracking=Tracking.PLAIN)) for x in types]


def _widened(declared: Descriptor, found: Descriptor) -> Descriptor:
    met = join(declared, found)
    return met.keeping_sizes(lambda dim: isinstance(dim, int) and met.kind is Kind.ARRAY).with_symbols()


def _claims(type: Descriptor) -> tuple[Any, ...]:
    return type.tracking, *(n if isinstance(n, int) else None for n in type.shape)


class _Checking(Staging):
    def __init__(self, budget: int, declarations: dict[Function, _Declaration]) -> None:
        super().__init__()
        self.budget, self.declarations, self.has_widened = budget, declarations, False
        self.functions = {old: Function.declare(old.name, *declared) for old, declared in declarations.items()}

    def build(self, program: Program, inputs: Sequence[Descriptor]) -> Block:
        for type, given in zip(inputs, program.inputs, strict=True):
            self.block.add_arg(type, given.name)
        self.block.yields = self.replay(program.body, self.block.args)
        for old, new in self.functions.items():
            self.define(new, lambda *args, body=old.body: self.replay(body, args))
            expect(self._widen(self.declarations[old].results, new.body.yields), f"`{new}` {new.result_fault()}")
        return self.block

    def _widen(self, declared: list[Descriptor], values: Sequence[Value]) -> bool:
        """Make `declared` describe these values too. False if it cannot."""
        if len(declared) != len(values) or not all(x.is_like(v.type) for x, v in zip(declared, values, strict=True)):
            return False
        before = list(map(_claims, declared))
        declared[:] = map(_widened, declared, (value.type for value in values))
        self.has_widened |= before != list(map(_claims, declared))
        return True

    def _call(self, old: Function, operands: Sequence[Value]) -> list[Value]:
        new = self.functions[old]
        if self._widen(self.declarations[old].parameters, operands) and self.has_widened:
            operands = new.body.args  # This build will be thrown away, and needs only the types of the results.
        return self.make_exact_call(new, operands)

    def _held(self, old: Function, x: Value, *others: Value) -> Function:
        """A function of an `implicit`, declared for what its gradient rule will give it."""
        parameters = self.declarations[old].parameters
        self._widen(parameters, [*[x] * (len(parameters) - len(others)), *others])
        return self.functions[old]

    def replay_node(self, node: Node, values: dict[Value, Value]) -> list[Value]:
        self.budget -= 1
        expect(self.budget >= 0, "its loops are nested so that checking them would take too long")
        operands = [values[value] for value in node.inputs]
        with _blaming(node.op):
            if node.op is CALL:
                return self._call(callee_of(node), operands)
            assert node.op.schema, "the decoder lets no other op through"
            if fault := node.op.schema.fault([value.type for value in operands], node.attrs):
                raise Invalid(fault)
            if node.op is implicit:
                return self._staged(node.op, operands, {k: self._held(f, *operands) for k, f in node.attrs.items()})
            if not node.blocks:
                return self._staged(node.op, operands, node.attrs)
        results = super().replay_node(node, values)
        expect(not (fault := view_of(self.block.nodes[-1]).type_fault()), f"`{node}` {fault}")
        return results

    def replay(self, block: Block, args: Sequence[Value], outer: dict[Value, Value] | None = None) -> list[Value]:
        for arg in args:
            arg.type = _well_formed(arg.type)
        return super().replay(block, args, outer)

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
