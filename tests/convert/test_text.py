"""Printing, and the messages of errors. Its asserts stay as users write them: PYTEST_DONT_REWRITE"""

import logging
import sys
import traceback
import warnings

import numpy as np
import pytest

import tostatic as ts
from differential import VECTORS, X, leaf, matches, refused, scenario


class Diverged(ArithmeticError):
    def __init__(self, step, size):
        super().__init__(f"step {step}: {size:.2f}")
        self.step = step


def raised(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return type(error), str(error), vars(error), type(error.__cause__)


@matches
def test_print_in_loops_and_branches(x):
    for k in range(50):
        if k % 20 == 0 or x[k % 4] * k > 100:
            print(k, x[k % 4], x * k, sep=" | ", end=";\n")


@matches
def test_formats(x):
    n, width = int(x[0] * 4), 8
    print(f"{x[0]:+.3e} {n:03d} {x[1]!r} {x=} {x[2]:{width}.{2}f} {x[0] > 0} {{}} {float(x[3]):.0%}")
    print("%d and %5.2f and %s%%" % (n, x[0], x), "{0} {v:.1f}".format(n, v=x[1]))  # noqa: UP031, UP032
    print([x[0], n], (x,), {"k": x[1]}, str(x[0]) + "!", repr(x), x.shape, x.dtype, x[x > 0].shape, None)


@matches
def test_print_shows_the_value_at_that_time(x):
    text = f"{x}"
    print(x)
    x += 1
    print(x, text)
    return text


@matches
def test_print_list_of_run_time_length(x):
    kept = [v for v in x if v > 0]
    print(kept, len(kept), *kept)


@matches
def test_join_of_formatted_values(x):
    print(", ".join(f"{v:.1f}" for v in x))


@matches
def test_bar_of_run_time_length(x):
    print("#" * int(abs(x[0]) * 4))


@matches
def test_text_built_up_in_a_loop(x):
    text = ""
    for k in range(int(abs(x[1]) * 2)):
        text += f"{k},"
    return text


@refused(ts.UnsupportedError)
def test_print_options_hold_while_printing(x):
    with np.printoptions(precision=1):
        print(x / 3)


@matches
def test_prints_before_an_error_are_kept(x):
    print("before")
    assert x[0] > 0
    print("after")


@scenario
def test_messages_of_errors(jit):
    @jit
    def check(x):
        assert x[0] < 1, f"too large: {x[0]:.1f}"
        if x[1] > 1:
            raise Diverged(int(x[1]), x[2])
        if x[1] < -1.7:
            raise KeyError(x[1], "two")
        raise NotImplementedError

    for x in VECTORS:
        yield raised(check, x)


@scenario
def test_raise_from(jit):
    @jit
    def check(x):
        if x[0] > 0:
            raise ValueError("outer") from KeyError("inner")

    yield raised(check, X)


@scenario
def test_message_of_an_assert_is_computed_only_if_it_fails(jit):
    @jit
    def check(x):
        assert x[0] > 0, print("failed") or "message"

    for x in VECTORS:
        yield raised(check, x)


@scenario
def test_tensors_print_as_they_do_eagerly(jit):
    @jit
    def show(t):
        print(t, f"{t.sum():.2f}", [t], repr(t * 2))

    yield show(leaf())


def test_standard_error_warnings_and_logs_happen_on_each_call(jit, capsys, caplog):
    log = logging.getLogger("example")

    @jit
    def noisy(x):
        if x[0] > 0:
            print("err", x[0], file=sys.stderr)
            warnings.warn(f"large {x[0]}", stacklevel=1)
            log.warning("saw %s", x[0])

    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in VECTORS:
            noisy(x)
    assert capsys.readouterr().err == "err 0.5\nerr 3.0\n"
    assert [str(each.message) for each in caught] == ["large 0.5", "large 3.0"]
    assert caplog.messages == ["saw 0.5", "saw 3.0"]


def lookup(x, k):
    return x[k]


def insist(x, k):
    if k > 3:
        raise IndexError("mine")


@pytest.mark.parametrize(("fn", "line"), [(lookup, "return x[k]"), (insist, 'raise IndexError("mine")')])
def test_traceback_ends_at_the_line_of_the_user(fn, line, backend, jit):
    with pytest.raises(IndexError) as caught:
        jit(fn, backend=backend)(X, np.int64(9))
    assert traceback.extract_tb(caught.tb)[-1].line == line
