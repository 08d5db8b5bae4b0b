"""A run of writes to most of one array is made in one pass, which reads nothing outside its parts."""

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import assert_agree, check, optimized, program_of, stages
from native.fences import fenced
from tostatic_runtime.backends.loops.ir.expressions import Predicated
from tostatic_runtime.ops.primitives.indexing import SLOT, index, update

SLICES = [(None, None, None), (1, -1, None), (2, None, None), (None, -2, None), (1, None, None), (None, -1, None)]


def passes_of_patches(program):
    return [stage for stage in stages(program) if isinstance(stage.source.expr, Predicated)]


def unchecked(program):
    """As in a backward program, where the sizes of the parts are known to fit."""
    for node in program.body.nodes:
        node.checked, node.reassoc = False, True
    return program


@pytest.mark.parametrize("seed", range(8))
def test_any_run_of_writes_agrees_with_the_interpreter(seed):
    rng = np.random.default_rng(seed)
    ndim, dtype = 1 + seed // 2 % 2, ["float64", "float32"][seed % 2]
    writes = [(tuple(SLICES[k] for k in rng.integers(6, size=ndim)), rng.random() < 0.7) for _ in range(4)]

    def written(x, y):
        result = x
        for k, (key, add) in enumerate(writes):
            part = index([x, y, y[::-1], np.broadcast_to(y[..., :1], y.shape)][k], key=key)
            result = update(result, part * 2 if k % 2 else part, key=key, add=bool(add))
        return result

    def operand(n, at_end):
        array = fenced(n**ndim, dtype, at_end).reshape([n] * ndim)
        array[...] = rng.normal(size=array.shape)
        return array

    calls = [(operand(n, n % 2), operand(n, n % 3)) for n in (35, 0, 1, 2, 3, 4, 9, 21, 22)]
    assert_agree(unchecked(program_of(written, *calls[0], run_time_sizes=True)), *calls)
    assert_agree(program := program_of(written, *calls[0]), calls[0])
    assert passes_of_patches(program)


@pytest.mark.parametrize("others", [0, 1, -1])
def test_a_run_of_writes_to_one_row_may_read_any_row(others):
    def written(x, i):
        result = x = x * 2
        for entry in SLICES[1:4]:
            result = update(result, index(x, i + others, key=(SLOT, SLICES[1])), i, key=(SLOT, entry), add=True)
        return result

    x = np.random.default_rng(0).random((4, 50))
    assert_agree(unchecked(program_of(written, x, 1, run_time_sizes=True)), (x, 1), (x[:, :3], -2), (x[:, :1], 2))
    assert_agree(program := unchecked(program_of(written, x, 1)), (x, 1), (x, -2))
    assert len(passes_of_patches(program)) == 1


def test_elements_outside_a_part_keep_their_bits():
    def written(x, y):
        return update(update(x, y[1:], key=(SLICES[4],), add=True), y[2:], key=(SLICES[2],), add=True)

    x, y = np.full(39, -0.0), np.array([np.nan, *[-0.0] * 38])
    (result,) = check(written, x, y).run(x, y)
    assert np.all(result == 0) and np.all(np.signbit(result))


def test_the_gradient_of_a_stencil_is_one_pass_for_each_sweep():
    def relax(grid):
        grid = grid.copy()
        for _ in range(50):
            grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
        return np.sum(grid**2)

    grid, both = np.random.default_rng(0).random((300, 301)), ts.value_and_grad(relax)
    static = ts.to_static(both)
    np.testing.assert_allclose(static(grid)[1], both(grid)[1], rtol=1e-12)
    program = optimized(static, grid)
    assert len(passes_of_patches(program)) == 1 and not any(stage.store in stage.loads for stage in stages(program))


def test_formulas_that_outlive_a_write_share_one_copy_of_what_they_read():
    def written(x):
        x = x * 2
        row = index(x, key=(0, SLICES[0]))
        formulas = row + 1, row * 3, -row
        x = update(x, 0.0, key=(0, SLICES[0]))
        return x.sum(0) + sum(formulas)

    check(written, x := np.random.default_rng(0).random((4, 50)))
    copies = [stage for stage in stages(program_of(written, x)) if stage.source.is_stored and not stage.combiner]
    assert [copy.shape for copy in copies] in ([], [(50,)])
