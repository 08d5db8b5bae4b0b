"""What a call promises: its arguments, results, memory, callbacks, threads and interrupts."""

import collections
import concurrent.futures
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import assert_agree, branch, check, loop, native, program_of, stages
from native.fences import fenced
from tostatic_runtime.backends import compile_program
from tostatic_runtime.errors import Source
from tostatic_runtime.ir import FLOAT, OBJECT, Kind, active, describe
from tostatic_runtime.ops.primitives import effects, indexing, lists, shapes
from tostatic_runtime.ops.primitives.indexing import SLOT
from tostatic_runtime.ops.staging.symbolic import trace

X = np.arange(2400.0).reshape(40, 60)


def test_arguments_of_any_layout():
    unaligned = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), 1)
    unaligned[...] = X
    layouts = [X, np.asfortranarray(X), X[::-1, ::-1], np.broadcast_to(X[0], X.shape), unaligned]
    assert_agree(program_of(lambda x: (x, x, x[1:], x + 1), X), *[(x,) for x in layouts])


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_vector_tails_read_nothing_outside_the_array(dtype):
    def fn(x):
        picked = indexing.gather(x[-1], shapes.iota(x.shape[1]))
        return x * x, x.sum(0), x.sum(1), x[:, ::-1] + x, x[:, 1::2] * 2, x.T * 2, picked, x @ x.T, x[:, -1] * 2

    arrays = [fenced(m * n, dtype, at_end).reshape(m, n) for m, n in [(7, 13), (3, 1), (9, 35)] for at_end in (1, 0)]
    for x in arrays:
        x[...] = X[: len(x), : x.shape[1]] % 99
    check(fn, arrays[0], others=[(x,) for x in arrays])


def test_scalars_keep_their_kinds():
    args = True, -1, 2.5, 1j, np.True_, np.int8(-3), np.float32(1.5), np.complex64(2j), np.float16(3), np.array(4.0)
    assert_agree(program_of(lambda *args: args, *args), args)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ((X[1:],), ValueError),
        ((X[0],), TypeError),
        ((X.astype("f4"),), TypeError),
        ((), TypeError),
        (("x",), TypeError),
    ],
)
def test_arguments_that_do_not_fit_are_refused(args, error):
    with pytest.raises(error, match="the program"):
        native(lambda x: x + 1, X).run(*args)


def test_results_own_their_memory():
    run = native(lambda x: x + 1, X).run
    (first,), (second,) = run(X), run(-X)
    assert first.base is None and first.flags.owndata and first.flags.writeable
    first.resize(5000, refcheck=False)
    second.sort(axis=0)
    run(X * 0)
    np.testing.assert_array_equal(first[: X.size], X.ravel() + 1)
    np.testing.assert_array_equal(second, 1 - X[::-1])


@pytest.mark.parametrize("n", [2**24, 2**32, 2**62])
def test_an_impossible_allocation_is_a_memory_error(n):
    run = native(lambda n: shapes.broadcast(1.0, n, n), 1).run
    with pytest.raises(MemoryError):
        run(n)
    assert run(2)[0].tolist() == [[1, 1], [1, 1]]


def test_errors_stand_at_the_users_line_and_follow_effects(capsys):
    def fn(x, i):
        effects.print_(i, template=("before ", (0, "", "")), stream="stdout", flush=False)
        active.tracer.source = Source("model.py", 14)
        x[i]
        effects.check(i > 0, x[0, :2] + 1, error=KeyError, message=((0, "", ""),))
        effects.print_(template=(" after",), stream="stdout", flush=False)
        return i

    run = native(fn, X, 1).run
    for i, error, message in [(40, IndexError, "index 40 is out of bounds"), (0, KeyError, r"\[1. 2.\]")]:
        with pytest.raises(error, match=message) as caught:
            run(X, i)
        last = traceback.extract_tb(caught.tb)[-1]
        assert (last.filename, last.lineno, capsys.readouterr().out) == ("model.py", 14, f"before {i}")


def test_callbacks_keep_what_they_are_given_and_may_call_again():
    seen, inner = [], native(lambda x: x * 2, X).run

    def remember(x):
        seen.append(x)
        return inner(x)

    def step(i, x):
        (doubled,) = effects.host(x, fn=remember, returns=(describe(X),))
        return [indexing.update(x, doubled[1], i, key=(SLOT, indexing.ALL))]

    executable = native(lambda x: loop(3, step, x + 0), X)
    executable.run(X)
    assert executable.left_to_numpy == ("host",)
    assert [x[:3, 0].tolist() for x in seen] == [[0, 60, 120], [120, 60, 120], [120, 120, 120]]


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_what_was_read_before_a_host_call_does_not_see_its_changes(in_a_loop):
    x, i = np.arange(10.0)[:3], np.arange(3)

    def refill():
        x[:], i[:] = 100, 7
        return ()

    def fn(x, i):
        doubled, picked, total = x * 2, x[i], x.sum(keepdims=True)
        if in_a_loop:
            loop(2, lambda k: effects.host(fn=refill, returns=()) or [])
        else:
            effects.host(fn=refill, returns=())
        return doubled + picked + total

    assert native(fn, x, i).run(x, i)[0].tolist() == [3, 6, 9]


def test_stores_before_an_error_are_all_made(backend):
    def fn(a, b, k):
        a[:] = 1
        b[0] = 2
        return b[k]

    a, b = np.zeros(50), np.zeros(3)
    with pytest.raises(IndexError):
        ts.to_static(fn, backend=backend)(a, b, np.int64(9))
    assert (a.sum(), b[0]) == (50, 2)


def test_threads_in_callbacks_drop_each_others_operands():
    kept = collections.deque(maxlen=3)

    def swap(x):
        kept.append(x)
        time.sleep(0)
        return (x + 1,)

    def step(i, x):
        return [effects.host(x, fn=swap, returns=(describe(X),))[0] - 1]

    run = native(lambda x: loop(200, step, x + 0), X).run
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for k, (found,) in enumerate(pool.map(run, [X + k for k in range(16)])):
            np.testing.assert_array_equal(found, X + k)
    assert all(np.ptp(x - X) == 0 for x in kept)


def test_objects_pass_through_and_are_let_go():
    def fn(item):
        (wrapped,) = effects.host(item, fn=lambda item: ([item],), returns=(OBJECT,))
        effects.host(wrapped, fn=lambda wrapped: (1 / len(wrapped[0]),), returns=(describe(1.0),))
        return wrapped

    run, full, empty = compile_program(trace(fn, [OBJECT]), "native").run, [1], []
    counts = sys.getrefcount(full), sys.getrefcount(empty)
    assert run(full)[0][0] is full
    with pytest.raises(ZeroDivisionError):
        run(empty)
    assert (sys.getrefcount(full), sys.getrefcount(empty)) == counts


def ragged_rows(x, n):
    items = lists.list_new(dtype=FLOAT, shape=(None,), kind=Kind.ARRAY)
    numbers = lists.list_new(dtype=FLOAT, shape=(), kind=Kind.SCALAR)
    return loop(
        n, lambda i, a, b: (lists.list_put(a, i, x[i, :i] + 1), lists.list_put(b, 2 * i, x[i, i])), items, numbers
    )


def test_lists_cross_between_programs():
    def use(items, numbers, i):
        changed = lists.list_drop(lists.list_put(items, 0, lists.list_get(items, i) * 2), 2)
        sizes = lists.list_sizes(items), lists.list_length(numbers), lists.list_has(numbers, i)
        return items, changed, lists.list_drop(numbers, 2 * i), lists.list_concatenate(items), *sizes

    maker = program_of(ragged_rows, X, 1)
    items, numbers = assert_agree(maker, (X, 0), (X, 40), (X, 41)).run(X, 30)
    plain = pickle.loads(pickle.dumps((items, numbers)))
    assert plain[1][:3] == (X[0, 0], None, X[1, 1])
    user = trace(use, [*(value.type for value in maker.outputs), describe(1).but()])
    assert_agree(user, (items, numbers, 3), (*plain, 29), (items, numbers, 30), (items, (), -1))


def test_stacking_needs_equal_items():
    def fn(x, n):
        items, numbers = ragged_rows(x, n)
        return lists.list_stack(items), lists.list_stack(numbers)

    assert_agree(program_of(fn, X, 1), (X, 0), (X, 1), (X, 2))


def test_writes_through_branches_and_lists_copy_nothing():
    def step(i, x, rows):
        row = x[i]
        write = lambda: [indexing.update(x, row[::-1], i + 1, key=(SLOT, indexing.ALL))]  # noqa: E731
        return *branch(row[0] > 99, write, lambda: [x]), lists.list_put(rows, i, row)

    def fn(x):
        return loop(39, step, x + 1, lists.list_new(dtype=FLOAT, shape=(None,), kind=Kind.ARRAY))

    check(fn, X)
    assert [stage.shape for stage in stages(program_of(fn, X))].count(X.shape) == 1  # `x + 1`


def test_many_threads_share_one_program():
    x = np.random.default_rng(0).random((300, 300))
    run = native(lambda x: loop(5, lambda i, y: [np.tanh(y) - y.mean(0)], x), x).run
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda k: run(x + k % 2)[0], range(64)))
    assert all(np.array_equal(result, results[k % 2]) for k, result in enumerate(results))


@pytest.mark.parametrize("nested", [False, True])
def test_an_endless_loop_lets_other_threads_run_and_answers_ctrl_c(nested):
    def trip(i, n):
        return n >= 0, loop(n % 3, lambda j, m: [m ^ 1], n)[0] if nested else n

    run = native(lambda n: loop(None, trip, n), 1).run
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        run(5)
    assert run(-3) == (-3,)


SCRIPT = """
import resource, numpy as np
import tostatic as ts
from native.against_interpreter import native
from native.test_calls import X, ragged_rows
run = native(lambda x, n: (*ragged_rows(x * 2, n), x + 1), X, 1).run
x = np.random.default_rng(0).random((999, 777), "f4")
def peak_after(count):
    for k in range(count):
        try:
            run(X.T.copy().T, 39 + k % 3)
        except IndexError:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert peak_after(100) * 1.02 > peak_after(3000)
print([part.tobytes().hex() for part in native(lambda x: (x.sum(), x.sum(0)), x).run(x)])
"""


def test_memory_stays_flat_and_sums_ignore_the_thread_count():
    def output(threads):
        env = {**os.environ, "TOSTATIC_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run([sys.executable, "-c", SCRIPT], env=env, check=True, stdout=subprocess.PIPE).stdout

    assert output("1") == output("3")
