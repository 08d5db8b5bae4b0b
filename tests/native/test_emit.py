import ctypes
import operator

import numpy as np
import pytest

from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.llvm.values import F32, F64, I64, scalar_type
from tostatic_runtime.backends.cpu.math.elements import fold_lanes


def run(emit, *arrays):
    """Call `emit(fn, *pointers)` to write a function, and run it on the arrays."""
    module = LLModule()
    pointers = [scalar_type(array.dtype.kind, array.itemsize).pointer for array in arrays]
    with module.function("main", None, pointers, export=True) as fn:
        emit(fn, *fn.arguments)
    linking.load(module).function("main", None, *[ctypes.c_void_p] * len(arrays))(
        *(array.ctypes.data for array in arrays)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float32"])
@pytest.mark.parametrize(
    "formula", [lambda x, y: 3 - x * y + 1, lambda x, y: abs(-x), operator.lt, lambda x, y: ~(x >= y) | (y > 100)]
)
def test_operators_agree_with_numpy(dtype, formula):
    x, y = np.random.default_rng(0).integers(-128, 128, (2, 8)).astype(dtype)
    expected = formula(x, y)
    got = np.zeros_like(expected)
    run(lambda fn, x, y, out: out.store(formula(x.load(8), y.load(8))), x, y, got)
    np.testing.assert_array_equal(got, expected)


def test_masks_gathers_and_reductions():
    def emit(fn, x, out):
        mask = fn.first_lanes(x[3].cast(I64), 4)
        out.store((x + fn.vector(I64, [6, 4, 2, 2**40])).load(mask=mask), mask)
        out[4] = fold_lanes(x.load(8, fn.first_lanes(7, 8)), operator.add)

    out = np.full(5, -1.0)
    run(emit, np.arange(7.0), out)
    assert out.tolist() == [6, 4, 2, -1, 21]


@pytest.mark.parametrize("bounds", [(0, 10, 3), (5, 5, 1), (7, 2, 1), (9, -1, -2), (0, 4, -1)])
def test_range_counts_as_pythons(bounds):
    def emit(fn, out):
        with fn.range(*bounds) as i:
            out[0] += i * i + 1

    out = np.zeros(1, np.int64)
    run(emit, out)
    assert out[0] == sum(i * i + 1 for i in range(*bounds))


def test_branches_and_loops_carry_variables():
    def collatz(fn, x):
        n, steps = fn.variable(x[0]), fn.variable(0)
        with fn.loop() as leave_if:
            now = n.value
            leave_if(now.eq(1))
            with fn.if_else((now & 1).eq(0)) as otherwise:
                n.value = (now + 2) // 2 - 1
                otherwise()
                n.value = (now + 2) * 3 - 5  # The first branch's `now + 2` must not be reused.
            steps.value += 1
        x[0] = steps.value

    x = np.array([27])
    run(collatz, x)
    assert x[0] == 111


def test_nested_closures_capture_values():
    def emit(fn, x):
        with fn.closure([x, x[2]], F64) as outer:
            with outer.fn.closure([*outer.captured, *outer.arguments]) as inner:
                out, number, factor = inner.captured
                out[0] += number * factor
            outer.fn.call(inner.address, None, inner.environment)
        for factor in (10.0, 100.0):
            fn.call(outer.address, None, outer.environment, factor)

    x = np.arange(4.0)
    run(emit, x)
    assert x[0] == 220


def test_mixed_types_and_python_branches_are_refused():
    with LLModule().function("main", None, [F32, F64]) as fn:
        single, double = fn.arguments
        with pytest.raises(TypeError, match="expected float"):
            single + double
        with pytest.raises(TypeError, match="no truth value"):
            bool(single < 1)
