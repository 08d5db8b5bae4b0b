"""Landing pads and `try` regions, built by hand."""

import numpy as np
import pytest

from tostatic_runtime.backends import compile_program
from tostatic_runtime.backends.exits import take_exit
from tostatic_runtime.ir import CALLER, FLOAT, INT, ON_ERROR, TRY, MalformedProgram, active, array, verify, weak
from tostatic_runtime.ops.primitives.exceptions import error_matches, reraise
from tostatic_runtime.ops.staging.symbolic import Symbolic, trace
from tostatic_runtime.passes import optimize

TYPES = [array(FLOAT, (3,)), weak(INT)]
X = np.array([1.0, 2.0, 4.0])


def pad(state, **attrs):
    staging = active.tracer
    staging.landing_pad(attrs, lambda error: list(map(staging.lift, state(Symbolic(error)))))


def attempt(label, body, handler):
    staging = active.tracer
    blocks = (lambda *args, f=f: [staging.lift(f(*map(Symbolic, args)))] for f in (body, handler))
    return Symbolic(staging.try_(label, *blocks)[0])


def running(fn, backend):
    verify(program := trace(fn, TYPES))
    return compile_program(optimize(program), backend).run


def partial_sums(x, count, **attrs):
    def step(i, total):
        pad(lambda error: [total], **attrs)
        return [total + x[i]]

    return active.tracer.repeat(count, [np.float64(0)], step)[0]


def test_a_handler_gets_the_state_of_the_failed_iteration(backend):
    run = running(lambda x, n: attempt(1, lambda: partial_sums(x, n, to=1), lambda total: -total), backend)
    assert [run(X, 2), run(X, 9)] == [(3.0,), (-7.0,)]


def test_the_caller_gets_the_state_of_the_failed_iteration(backend):
    run = running(lambda x, n: partial_sums(x, n, to=CALLER, exit=5), backend)
    with pytest.raises(IndexError, match="index 3") as caught:
        run(X, 9)
    taken = take_exit(caught.value)
    assert (taken.exit, [data for data, _ in taken.values]) == (5, [7.0])


def test_a_pad_may_lead_past_an_inner_handler(backend):
    def fn(x, n):
        def inner():
            pad(lambda error: [], to=2)
            return x[n] + partial_sums(x, n + 2, to=1)

        return attempt(1, lambda: attempt(2, inner, lambda: np.float64(100)), lambda total: -total)

    run = running(fn, backend)
    assert [run(X, 0), run(X, 2), run(X, 3)] == [(4.0,), (-7.0,), (100.0,)]


def test_a_handler_tests_and_raises_the_error_again(backend):
    def fn(x, n):
        def body():
            pad(lambda error: [error], to=1)
            return x[n] + x.reshape(n + 3)[0]

        def handler(error):
            is_other = error_matches(error, classes=(ValueError,))
            active.tracer.only_if(is_other, lambda: reraise(error, classes=(ValueError,)))
            return np.float64(-1)

        return attempt(1, body, handler)

    run = running(fn, backend)
    assert [run(X, 0), run(X, 5)] == [(2.0,), (-1.0,)]
    with pytest.raises(ValueError, match="reshape"):
        run(X, 1)


def test_pads_and_handlers_go_with_the_checks_that_are_proved():
    program = trace(lambda x, n: attempt(1, lambda: partial_sums(x, 3, to=1), lambda total: -total), TYPES)
    assert not {ON_ERROR, TRY} & {node.op for node in optimize(program).body.walk()}


def test_a_pad_needs_its_handler():
    with pytest.raises(MalformedProgram, match="leads to no handler"):
        verify(trace(lambda x, n: partial_sums(x, n, to=1), TYPES))
