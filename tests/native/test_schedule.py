"""What scheduling makes of small programs, read from the loop IR."""

import numpy as np
import pytest

from native.against_interpreter import check, loop, program_of, statements
from tostatic_runtime.backends.loops.ir.statements import (
    Allocate,
    CallHost,
    Check,
    For,
    FusedKernel,
    Intrinsic,
    MatMul,
    Statement,
)
from tostatic_runtime.ir import FLOAT, array, sizes
from tostatic_runtime.ops.primitives import effects
from tostatic_runtime.ops.staging.symbolic import trace

rng = np.random.default_rng(0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_rows_fuse_into_one_kernel_that_stores_only_the_result():
    check(softmax, x := rng.random((6, 50, 300)))
    (kernel,) = statements(program_of(softmax, x), FusedKernel)
    assert kernel.rows == 300 and [len(nest) for nest in kernel.nests] == [1, 2, 1]
    assert {stage.output for stage in kernel.stages[:-1]} == kernel.tiles.keys()


def test_a_shared_temporary_stays_in_registers():
    def both(x):
        e = np.exp(x)
        return e + 1, e * 2

    (kernel,) = statements(program_of(both, rng.random(5000)), FusedKernel)
    assert len(kernel.nests) == 1 and kernel.registers == [kernel.stages[0].output]


def test_work_on_both_sides_of_a_total_fuses():
    def standardised(x):
        mean = x.sum() / x.size
        spread = (x * x).sum() - mean
        return x - mean, x / spread

    check(standardised, x := rng.random(1000))
    assert [len(kernel.stages) for kernel in statements(program_of(standardised, x), FusedKernel)] == [2, 2]


def test_checks_and_effects_keep_their_order_while_stages_wait():
    def fn(x, i):
        total = x.sum(0)
        effects.print_(template=("",), stream="stdout", flush=False)
        return total, x[i, 0], x.max(0)

    found = statements(program_of(fn, rng.random((9, 40)), 1), Statement)
    kinds = [type(x) for x in found if isinstance(x, CallHost | FusedKernel | Check)]
    assert kinds == [Check, CallHost, Check, FusedKernel]  # The first is of the argument's shape.


@pytest.mark.parametrize(("length", "is_threaded"), [(1000, False), (1_000_000, True)])
def test_only_large_kernels_are_cut_into_tasks_each_with_its_own_total(length, is_threaded):
    (kernel,) = statements(program_of(lambda x: np.exp(x).sum(), np.empty(length)), FusedKernel)
    assert (kernel.tasks > 1, bool(kernel.partials)) == (is_threaded, is_threaded)
    assert kernel.tasks * kernel.span >= length


def test_a_loops_kernel_writes_over_the_carry_that_it_reads():
    def fn(x):
        return loop(5, lambda i, y: [y + np.tanh(x)], x * 2)

    check(fn, x := rng.random(500))
    (repeated,) = statements(program_of(fn, x), For)
    (kernel,) = repeated.body.statements
    assert [*kernel.reuses.values()] == [repeated.body.arguments[1].buffer]


def test_small_buffers_go_on_the_stack_unless_they_escape():
    program = program_of(lambda x: (x / x.sum(0), x.max(1)), rng.random((3, 4)))
    assert {x.buffer.shape: x.on_stack for x in statements(program, Allocate)} == {(4,): 1, (3, 4): 0, (3,): 0}


def test_a_transposed_matrix_is_packed_once_before_the_loop():
    def fn(x, w):
        return loop(4, lambda i, h: [np.tanh(h @ w.T)], x)

    check(fn, *(arguments := (rng.random((20, 48)), rng.random((48, 48)))))
    pack, repeated, product = statements(program_of(fn, *arguments), Intrinsic | For | MatMul)
    assert pack.name == "pack" and product in repeated.body.statements and product.packed is pack.arguments[1]


def test_a_matrix_that_only_a_check_in_the_loop_puts_in_bounds_is_not_packed():
    types = [array(FLOAT, (20, 48)), array(FLOAT, (sizes.fresh(), 48, 48))]
    (product,) = statements(trace(lambda x, w: loop(4, lambda i, h: [h @ w[2].T], x), types), MatMul)
    assert product.packed is None


def test_a_product_is_added_in_place_to_a_total_that_dies():
    def fn(a, b):
        return a @ b + b @ a, a + a @ a

    check(fn, *(arguments := rng.random((2, 30, 30))))
    assert [product.accumulates for product in statements(program_of(fn, *arguments), MatMul)] == [False, True, False]
