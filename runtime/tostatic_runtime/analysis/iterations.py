"""Iteration contexts: the integers of a loop nest as exact polynomials in the loops' indices.

A context stands for any one execution of each block. It gives each loop's index a symbol, and tells `Ranges` its
bounds. A second context can be derived from it, such as "any later iteration of this loop": the two share the symbols
of everything outside that loop, so the prover can compare their polynomials.

A value that is not understood gets a symbol of its own, of which nothing is known.
"""

from __future__ import annotations

from ..ir import Block, Dim, Loop, Node, Value, sizes
from ..ir.sizes import SMALL, atom_of
from ..ops.primitives.elementwise import maximum, subtract
from ..ops.primitives.indexing import fill, key_operands
from ..ops.primitives.shapes import size
from .accesses import Span, key_spans
from .integers import has_polynomial, induction_step, never_wraps, polynomial
from .nesting import Nesting
from .ranges import Ranges

_DEEPEST_FORMULA = 64  # An unrolled loop may chain thousands of additions, more than Python's stack holds.


class IterationContext:
    def __init__(self, nesting: Nesting, ranges: Ranges) -> None:
        self.nesting, self.ranges = nesting, ranges
        self._polynomials: dict[Value, Dim] = {}
        self._spans: dict[Node, list[Span]] = {}
        self._derived: dict[tuple[str, Block], IterationContext] = {}
        # The context that it was derived from, and the inner blocks whose execution the two share.
        self._base: IterationContext | None = None
        self._shared: set[Block] = set()

    def within(self, block: Block) -> IterationContext:
        """The same execution of `block`, at any iteration of the loops inside it."""
        if ("within", block) not in self._derived:
            self._derived["within", block] = self._sharing(block)
        return self._derived["within", block]

    def later_iteration(self, loop: Loop) -> IterationContext:
        """Any later iteration of the same execution of a loop."""
        return self._iteration("later", loop, self.polynomial(loop.index) + 1, self.limit(loop) - 1)

    def earlier_iteration(self, loop: Loop) -> IterationContext:
        return self._iteration("earlier", loop, 0, self.polynomial(loop.index) - 1)

    def limit(self, loop: Loop) -> Dim:
        """The most iterations that a loop makes, if it makes any."""
        limit = loop.limit
        while (node := limit.producer) and node.op in (maximum, subtract) and node.inputs[1].constant == 0:
            limit = node.inputs[0]
        return self.polynomial(limit)

    def polynomial(self, value: Value, depth: int = 0) -> Dim:
        """The exact value of an integer scalar."""
        if value not in self._polynomials:
            self._polynomials[value] = self._compute(value, depth)
        return self._polynomials[value]

    def spans(self, access: Node) -> list[Span]:
        """The positions that an `index` or an `update` may touch."""
        if access not in self._spans:
            key = fill(access.attrs["key"], map(self.polynomial, key_operands(access)))
            self._spans[access] = key_spans(key, tuple(map(self._length, access.inputs[0].type.shape)), self.ranges)
        return self._spans[access]

    def _sharing(self, block: Block) -> IterationContext:
        other = IterationContext(self.nesting, self.ranges)
        other._base, other._shared = self, set(self.nesting.path(block))
        return other

    def _iteration(self, which: str, loop: Loop, first: Dim, last: Dim) -> IterationContext:
        if (which, loop.body) not in self._derived:
            other = self._derived[which, loop.body] = self._sharing(self.nesting.parent_block(loop.body))
            other._polynomials[loop.index] = self._index(first, last)
        return self._derived[which, loop.body]

    def _index(self, first: Dim, last: Dim) -> Dim:
        self.ranges.assume(index := sizes.fresh(), lower=[first], upper=[last], small=True)
        return index

    def _compute(self, value: Value, depth: int) -> Dim:
        node, known, is_inner = value.producer, value.type.known, self.nesting.is_inner(value)
        assert known is not None
        if value.constant is not None:
            return known
        if self._base and (not is_inner or self.nesting.block_of(value) in self._shared):
            return self._base.polynomial(value, depth)
        # The symbols in an inner value's descriptor stand for another number in each iteration, so they are of no use.
        if node and node.op is size:
            if not self.nesting.is_invariant_size(value):
                return sizes.fresh()
            if atom_of(known):
                self.ranges.assume(known, small=True)
            return self._length(known)
        if not is_inner and self.ranges.is_exact(known):
            return known
        if node and has_polynomial(node) and depth < _DEEPEST_FORMULA:
            found = polynomial(node, [self.polynomial(x, depth + 1) for x in node.inputs], self.ranges)
            return self._if_exact(found, node)
        if node is None and is_inner and (loop := self.nesting.loop_of(self.nesting.block_of(value))):
            return self._index(0, self.limit(loop) - 1) if value is loop.index else self._carry(loop, value)
        return sizes.fresh(nonnegative=False)

    def _carry(self, loop: Loop, arg: Value) -> Dim:
        """An induction variable follows the index."""
        carry = loop.carry_of(arg)
        if (step := induction_step(carry)) is None:
            return sizes.fresh(nonnegative=False)
        assert carry.next.producer
        return self._if_exact(self.polynomial(carry.start) + step * self.polynomial(loop.index), carry.next.producer)

    def _if_exact(self, found: Dim | None, node: Node) -> Dim:
        if found is not None and (never_wraps(node) or self.ranges.is_exact(found)):
            return found
        return sizes.fresh(nonnegative=False)

    def _length(self, dim: Dim) -> Dim:
        """The size of an axis. Its descriptor is right modulo 2**64, and memory keeps it from 0 to `SMALL`."""
        low, high = self.ranges.interval(dim)
        return dim if low > SMALL - 2**64 and high < 2**64 else sizes.function_of("length", dim)
