"""Residual reuse: finds the values of a loop that can be read back from an array, and so need no stack.

A recurrence, a substitution or a factorisation reads what earlier iterations wrote, and never writes there again, so
the value lies in the array that the loop leaves. A sweep also reads what no iteration has written yet, which lies in
the array that the loop starts with. The dependence test proves both.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.cost import grows_as_fast
from ...analysis.dependence import DependenceTest, WriteChain
from ...analysis.iterations import IterationContext
from ...analysis.nesting import Nesting
from ...ir import Block, Node, Shape, Value, sizes, view_of
from ...ops.primitives.indexing import Key, index, key_operands, update

_MOST_WASTE = 3  # how many times larger an array may be than the stack that it stands in for
_MOST_WRITES = 32  # that a read is held against, or a long body would take quadratic time
_FEWEST_SLICES = 8  # of one array in one iteration, which is how an unrolled sweep shows


class ReadBack(NamedTuple):
    """The part of `array` that the key of `access`, a read or a write, picks."""

    array: Value
    access: Node
    result: Value | None = None  # the result of a region that the array is or becomes, if it is later than the access
    is_final: bool = False  # whether it is a result of a top-level node; to keep any other array takes a copy


class ResidualReuse:
    def __init__(self, nesting: Nesting) -> None:
        self._nesting, self._test = nesting, DependenceTest(nesting)
        self._fixed_reads = functools.cache(_fixed_reads)

    def candidates(self, value: Value) -> list[ReadBack]:
        """The arrays that hold the value and are worth keeping, the outermost first."""
        if self._nesting.recursion_of(self._nesting.block_of(value)):  # whose writes the dependence test cannot order
            return []
        found = [each for array, access in self._accesses(value) for each in self._later_arrays(array, access)]
        if value.producer and value.producer.op is index:
            found += self._earlier_arrays(value.producer)
        worthy = [each for each in found if each.is_final or self._is_well_used(each, value)]
        return sorted(worthy, key=lambda each: len(self._path(each.array)))

    def result_with(self, read: Node, region: Node) -> Value | None:
        """The result of a region that still has the part which a read inside it has taken."""
        if self._nesting.recursion_of(self._nesting.block_of(read.output)):
            return None
        return next((x.array for x in self._later_arrays(read.inputs[0], read) if x.array in region.outputs), None)

    def first_state(self, array: Value) -> Value:
        """The array before its own block wrote to it."""
        return self._test.write_chain(array, self._nesting.block_of(array)).origin

    def _path(self, value: Value) -> list[Block]:
        return self._nesting.path(self._nesting.block_of(value))

    def _is_well_used(self, found: ReadBack, value: Value) -> bool:
        """Whether the stacks that it saves would take nearly as much memory as its array."""
        blocks, whole, part = self._path(value), found.array.type.shape, value.type.shape
        between = blocks[: len(blocks) - len(self._path(found.array))]
        loops = [loop for loop in map(self._nesting.loop_of, between) if loop and loop.is_counted]
        reads = 1 if key_operands(found.access) else len(self._fixed_reads(blocks[0])[whole, part])
        is_unrolled = part and reads >= _FEWEST_SLICES
        if not (between or is_unrolled) or len(loops) < len(between):
            return False
        iterations = sizes.product(map(self._test.now.limit, loops))
        return grows_as_fast(_MOST_WASTE * iterations * reads * sizes.product(part), sizes.product(whole))

    def _accesses(self, value: Value) -> Iterator[tuple[Value, Node]]:
        """The read that gave `value` and the writes that store it, each with the array that then holds it."""
        if value.producer and value.producer.op is index:
            yield value.producer.inputs[0], value.producer
        for node in self._nesting.block_of(value).nodes if value.type.dtype.kind in "fc" else ():
            if node.op is update and node.inputs[1] is value and not node.attrs.get("add"):
                operands = key_operands(node)
                part = index.infer(node.output.type, *(x.type for x in operands), key=node.attrs["key"])
                is_exact_fit = (part.kind, part.shape) == (value.type.kind, value.type.shape)
                if is_exact_fit and all(map(self._comes_of_integers, operands)):
                    yield node.output, node

    def _comes_of_integers(self, value: Value) -> bool:
        """Then to find a position again cannot need the float that is written there."""
        node = value.producer if self._nesting.is_inner(value) else None
        return value.type.dtype.kind in "biu" and (node is None or all(map(self._comes_of_integers, node.inputs)))

    def _later_arrays(self, array: Value, access: Node) -> Iterator[ReadBack]:
        """Goes out through the blocks around `array`, for as long as no later write can touch the part."""
        nesting, test, now = self._nesting, self._test, self._test.now
        while nesting.is_inner(array):
            loop = nesting.loop_of(block := nesting.block_of(array))
            region = nesting.parent_op(block)
            if view_of(region).repeats and not loop:  # the dependence test can order only the iterations of a `while`
                return
            exits = zip(loop.nexts if loop else block.yields, region.outputs, strict=True)
            ways_out = ((end, result, chain) for end, result in exits if (chain := test.chain_between(array, end)))
            if (way_out := next(ways_out, None)) is None:
                return
            end, array, chain = way_out
            if not test.misses(access, chain.writes, now.within(block)):
                return
            yield ReadBack(end, access, array)
            if loop:
                iteration = test.chain_between(loop.carry_of(array).arg, end)
                if not (iteration and test.misses(access, iteration.writes, now.later_iteration(loop))):
                    return
            yield ReadBack(array, access, array, is_final=not nesting.is_inner(array))

    def _earlier_arrays(self, read: Node) -> Iterator[ReadBack]:
        """Goes out through the loops around a read, for as long as no earlier write can have touched the part."""
        nesting, test, now, array = self._nesting, self._test, self._test.now, read.inputs[0]

        def is_missed_by(chain: WriteChain | None, when: IterationContext) -> bool:
            return chain is not None and len(chain.writes) <= _MOST_WRITES and test.misses(read, chain.writes, when)

        while nesting.is_inner(array):
            chain = test.write_chain(array, block := nesting.block_of(array))
            if not is_missed_by(chain, now.within(block)):
                return
            yield ReadBack(chain.origin, read)
            if (loop := nesting.loop_of(block)) is None or chain.origin not in loop.args:
                return
            carry = loop.carry_of(chain.origin)
            if not is_missed_by(test.chain_between(carry.arg, carry.next), now.earlier_iteration(loop)):
                return
            yield ReadBack(array := carry.start, read)


def _fixed_reads(block: Block) -> dict[tuple[Shape, Shape], set[Key]]:
    """The constant keys that a block reads with, by the shapes of the array and of the part."""
    keys: dict[tuple[Shape, Shape], set[Key]] = defaultdict(set)
    for node in block.nodes:
        if node.op is index and not key_operands(node):
            keys[node.inputs[0].type.shape, node.output.type.shape].add(node.attrs["key"])
    return keys
