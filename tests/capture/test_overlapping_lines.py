"""An assignment between two lines of one array gives NumPy's answer, or is refused where NumPy reads its own writes."""

import itertools

import numpy as np
import pytest

import tostatic as ts

LAYOUTS = {
    "C": lambda m: m,
    "F": lambda m: m.T,
    "rows reversed": lambda m: m[::-1],
    "columns reversed": lambda m: m[:, ::-1],
    "both reversed, transposed": lambda m: m[::-1, ::-1].T,
}


def refusals(assign, jit, make, calls):
    """How many of the calls are refused. Those are just the ones where a copy of the source would change the result."""
    static, count = jit(lambda x, *args: assign(x, x, *args)), 0
    for args in calls:
        eager, from_copy, converted = make(), make(), make()
        assign(eager, eager, *args)
        assign(from_copy, from_copy.copy(), *args)
        if np.array_equal(eager, from_copy):
            static(converted, *args)
            assert np.array_equal(converted, eager), args
        else:
            count += 1
            with pytest.raises(ts.UnsupportedError, match="copy"):
                static(converted, *args)
    return count


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_into_a_column(layout, jit):
    def assign(m, source, at):
        m[:: at[2], at[0]] = source[at[1], :: at[3]]

    calls = [(np.array(at),) for at in itertools.product(range(-1, 4), range(4), [1, -1], [1, -1])]
    assert refusals(assign, jit, lambda: LAYOUTS[layout](np.arange(16.0).reshape(4, 4)), calls)


@pytest.mark.parametrize("direction", [1, -1])
def test_slices_of_one_axis(direction, jit):
    def assign(x, source, at):
        x[at[0] :: at[1]][:4] = source[at[2] :: at[3]][:4]

    lines = [(start, step) for start in (9, 10, 12, 13) for step in (-3, -1, 1, 2, 3)]
    calls = [(np.array([*a, *b]),) for a, b in itertools.product(lines, repeat=2)]
    assert refusals(assign, jit, lambda: np.arange(24.0)[::direction], calls)


def test_constant_slices_need_no_check_when_the_program_runs():
    def spread(x, source):
        x[::2] = source[:4]

    def packed(x):
        x[:4] = x[::2]

    assert refusals(spread, ts.to_static, lambda: np.arange(8.0), [()]) == 1
    static = ts.to_static(packed, backend="numpy")
    static(x := np.arange(8.0))
    assert x[:4].tolist() == [0, 2, 4, 6] and "check" not in str(static.programs[0])
