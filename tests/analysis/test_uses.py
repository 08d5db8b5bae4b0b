"""Def-use information, the nesting of blocks, and activity."""

import numpy as np

from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.analysis.liveness import Liveness
from tostatic_runtime.analysis.nesting import Nesting
from tostatic_runtime.analysis.uses import UseIndex
from tostatic_runtime.ir import FLOAT, WHILE, Loop, active, array, sizes
from tostatic_runtime.ops.primitives.shapes import size
from tostatic_runtime.ops.staging.symbolic import trace

VECTOR = array(FLOAT, (sizes.fresh(),))


def shifting(x, y):
    """`x` reaches the last carry only in the second iteration, and the first never."""

    def step(i, steady, first, second):
        return steady * steady, x * first.shape[0], first

    return tuple(active.tracer.repeat(y.shape[0], [y, np.sin(y), np.cos(y)], step))


def loop_program():
    program = trace(shifting, [VECTOR, VECTOR])
    (loop,) = (Loop(node) for node in program.body.nodes if node.op is WHILE)
    return program, loop


def test_operands_and_yields_are_counted_at_any_depth():
    program, loop = loop_program()
    uses, (steady, first, second) = UseIndex(program.body), loop.args
    assert uses.users(steady) == [loop.nexts[0].producer] * 2
    assert [uses.count(value) for value in (steady, first, second, program.inputs[0])] == [2, 2, 0, 1]


def test_a_value_dies_at_its_last_reader_or_is_yielded():
    program, loop = loop_program()
    liveness = Liveness(program.body)
    assert all(liveness.free_values(block) == block.free_values() for block in program.body.walk_blocks())
    last = liveness.last_readers(program.body)
    assert [last[value] for value in (*program.inputs, *program.outputs)] == [loop.node] * 2 + [None] * 3


def test_an_ignored_node_uses_nothing():
    program, loop = loop_program()
    assert UseIndex(program.body, ignores=lambda node: node.op is size).users(loop.args[1]) == ()


def test_the_size_of_a_carry_is_traced_to_an_input():
    program, loop = loop_program()
    nesting = Nesting([program.body])
    assert nesting.size_origin(loop.args[1], 0) == (program.inputs[1], 0)
    assert nesting.path(loop.body) == [loop.body] and nesting.loop_of(loop.body).node is loop.node
    assert nesting.is_inner(loop.index) and not nesting.is_inner(loop.results[0])


def test_activity_goes_round_a_loop():
    program, _ = loop_program()
    found = active_values(program.body.nodes, program.inputs[:1])
    assert [value in found for value in program.outputs] == [False, True, True]
