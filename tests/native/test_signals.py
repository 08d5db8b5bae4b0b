"""The exception of a signal handler surfaces only where the program is ready for it, on both back ends."""

import contextlib
import io
import signal

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import loop, program_of
from native.test_error_paths import attempt, pad
from tostatic_runtime import signals
from tostatic_runtime.backends import compile_program
from tostatic_runtime.backends.exits import take_exit
from tostatic_runtime.ir import CALLER, SAFEPOINT
from tostatic_runtime.ops.primitives import effects
from tostatic_runtime.ops.primitives.elementwise import add


@contextlib.contextmanager
def alarm():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            yield caught
        assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler and not signals.held
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def ring_in(seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)


class InterruptedOutput(io.StringIO):
    def write(self, text):
        if text == "3":
            signal.raise_signal(signal.SIGALRM)
        return super().write(text)


def counting(count, effect):
    """Exit 0 is taken at the top of the loop, and exit 1 in `effect`."""

    def step(i, done):
        pad(lambda error: [done], to=CALLER, exit=0)
        SAFEPOINT()
        pad(lambda error: [done], to=CALLER, exit=1)
        effect(i)
        return [add(done, 1, weak=True)]

    return loop(count, step, 0)


def printed(i):
    effects.print_(i, template=((0, "", ""),), stream="stdout", flush=False)


def exit_of(caught):
    taken = take_exit(caught.value)
    return taken.exit, *(data for data, _ in taken.values)


def test_a_print_is_finished_and_the_next_safepoint_takes_the_interrupt(backend):
    run = compile_program(program_of(lambda n: counting(n, printed), 1), backend).run
    with contextlib.redirect_stdout(InterruptedOutput()) as output, alarm() as caught:
        run(10**9)
    assert (output.getvalue(), exit_of(caught)) == ("0123", (0, 4))


def test_a_host_call_is_interrupted_at_once(backend):
    def stop_at_three(i):
        if i == 3:
            signal.raise_signal(signal.SIGALRM)
        return seen.append(i) or ()

    seen, program = [], program_of(lambda n: counting(n, lambda i: effects.host(i, fn=stop_at_three, returns=())), 1)
    with alarm() as caught:
        compile_program(program, backend).run(10**9)
    assert (seen, exit_of(caught)) == ([0, 1, 2], (1, 3))


def test_a_handler_gets_the_state_at_the_safepoint_of_a_tight_loop(backend):
    def step(i, a, b):
        pad(lambda error: [a - b, a - 2 * i], to=1)
        SAFEPOINT()
        return True, a + 2, b + 2

    program = program_of(lambda a: attempt(1, lambda: loop(None, step, a, a + 5), lambda *state: state), np.int64(0))
    run = compile_program(program, backend).run
    with alarm():
        ring_in(0.01)
        assert run(np.int64(0)) == (-5, 0)
        raise KeyboardInterrupt


def test_no_handler_takes_an_interrupt_in_a_numpy_kernel(backend):
    def step(i, x):
        def body():
            pad(lambda error: [], to=1)
            return [np.partition(x, i % 3)]

        SAFEPOINT()
        return attempt(1, body, lambda: [x])

    run = compile_program(program_of(lambda x, n: loop(n, step, x), np.ones(9), 1), backend).run
    for k in range(1, 6):
        with alarm():
            ring_in(k / 1000)
            run(np.ones(9), 10**6)


@pytest.mark.parametrize("step", [1, 2])
def test_arrays_are_left_as_at_some_point_of_the_eager_run(backend, step):
    @ts.to_static(backend=backend)
    def advance(u, v, count):
        for _ in range(count):
            u += 1
            v[:] = u[: len(v)] * 2

    u, v = np.zeros(200_000)[::step], np.zeros(50_000)
    advance(u, v, np.int64(1))
    for k in range(8):  # until the loop has started in time
        with alarm():
            ring_in(2**k / 100)
            advance(u, v, np.int64(10**9))
        if u[0] > 1:
            break
    assert u[0] > 1 and np.ptp(u) == np.ptp(v) == 0 and 2 * u[0] - v[0] in (0, 2)


def test_a_dense_copy_is_written_back_after_an_error(backend):
    @ts.to_static(backend=backend)
    def sweep(a, table):
        for k in range(1000):
            a += table[table[k]]

    a = np.zeros((40, 2), int)
    with pytest.raises(IndexError):
        sweep(a[:, 0], np.r_[np.ones(700, int), 5000, np.ones(299, int)])
    assert a.tolist() == [[700, 0]] * 40


@pytest.mark.parametrize("size", [3, 100_000])
def test_no_interrupt_falls_between_a_run_and_its_stores(backend, size):
    state, u = {"calls": 0}, np.zeros(size)

    @ts.to_static(backend=backend)
    def step(u):
        state["calls"] += 1
        u += 1

    for _ in range(3):
        step(u)
    for k in range(1, 20):
        state["calls"] = int(u[0])
        with alarm():
            ring_in(k / 10_000)
            while True:
                step(u)
        assert state["calls"] - u[0] in (0, 1)
