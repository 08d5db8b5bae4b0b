"""Landing pads in native code: the interpreter's results, no leaked block, and no cost where nothing fails."""

import ctypes
import os
import random
import sys
import weakref

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import branch, loop, native, outcome, program_of, stages, statements
from tostatic_runtime.backends import compile_program
from tostatic_runtime.backends.cpu.adapters.cpython.library import library
from tostatic_runtime.backends.cpu.emit import bodies
from tostatic_runtime.backends.cpu.runtime import heap
from tostatic_runtime.backends.exits import take_exit
from tostatic_runtime.backends.loops.ir.statements import Check, Unshare
from tostatic_runtime.ir import CALLER, FLOAT, INT, OBJECT, SAFEPOINT, Function, Kind, active, array, describe, weak
from tostatic_runtime.ops.primitives import effects, indexing, lists, shapes
from tostatic_runtime.ops.primitives.elementwise import add, subtract
from tostatic_runtime.ops.primitives.exceptions import error_matches, no_error, reraise
from tostatic_runtime.ops.primitives.indexing import SLOT
from tostatic_runtime.ops.staging.symbolic import Symbolic
from tostatic_runtime.passes import optimize

X = np.arange(1.0, 7.0)
PROGRAMS = int(os.environ.get("TOSTATIC_TEST_PROGRAMS", 8))


def pad(state, **attrs):
    staging = active.tracer
    staging.landing_pad(attrs, lambda error: list(map(staging.lift, state(Symbolic(error)))))


def attempt(label, body, handler, state=()):
    staging = active.tracer
    blocks = (lambda *args, f=f: list(map(staging.lift, f(*map(Symbolic, args)))) for f in (body, handler))
    return tuple(map(Symbolic, staging.try_(label, *blocks, [staging.lift(x).type for x in state])))


def put(x, i, item):
    return indexing.update(x, item, i, key=(SLOT,))


def blocks_in_use():
    """In the heap of the last call."""

    def word(address, position=0):
        return ctypes.c_int64.from_address(address + 8 * position).value

    block, count = word(word(library()["idle_heaps"]), heap._BLOCKS), 0
    while block:
        block, count = word(block, heap._NEXT), count + (word(block, heap.REFERENCES) > 0)
    return count


def plain(result):
    if isinstance(result, Exception):
        taken = take_exit(result)
        return repr(result), taken and (taken.exit, plain([data for data, _ in taken.values]))
    if isinstance(result, np.ndarray | np.generic):
        return result.round(6).tolist()
    return [*map(plain, result)] if hasattr(result, "__len__") else result


def assert_agree(program, *calls):
    ours, reference = (compile_program(program, backend) for backend in ("native", "numpy"))
    for args in calls:
        assert plain(outcome(ours, args)) == plain(outcome(reference, args))
        assert blocks_in_use() == 0


def halved(k):
    if k % 5 == 1:
        raise KeyError(k)
    return (np.full(2, k / 2),)


class RandomCode:
    """Statements on a state of two arrays, a tensor array, a counter and the last error. Most of them may fail."""

    def __init__(self, seed):
        self.random, self.labels, self.count, self.function = random.Random(seed), [CALLER], 0, None

    def block(self, state, depth):
        for _ in range(self.random.randint(1, 3)):
            kinds = [self.read, self.write, self.append, self.rebind, self.raises, self.host, self.factor, self.again]
            kinds += [self.call] * 2 * bool(self.function) + [self.loop, self.branch, self.attempt] * 3 * (depth > 0)
            if self.random.random() < 0.8:
                self.cover(state, depth)
            state = self.random.choice(kinds)(depth - 1, *state)
        return state

    def cover(self, state, depth, label=None):
        label = label or self.random.choice([*self.labels, *self.labels[-1:] * 4])
        has_code, keeps_error = depth > 0 and self.random.random() < 0.15, self.random.random() < 0.4

        def leave(error):
            final = self.block((*state[:4], error), 0) if has_code else state
            return (*final[:4], error if keeps_error else final[4])

        pad(leave, to=label, **({"exit": depth} if label == CALLER else {}))

    def position(self, k):
        return k * self.random.randint(1, 5) % 8

    def read(self, depth, a, b, items, k, error):
        return a, b * 0.5 + a[self.position(k)], items, k + 1, error

    def write(self, depth, a, b, items, k, error):
        return put(a, self.position(k), b[0]), b, items, k + 3, error

    def append(self, depth, a, b, items, k, error):
        return a, b, lists.list_put(items, lists.list_length(items), a), k, error

    def rebind(self, depth, a, b, items, k, error):
        return *self.random.choice([(b, a), (a, a), (b[::-1], a + 1), (np.sin(a), b)]), items, k, error

    def raises(self, depth, a, b, items, k, error):
        effects.check(k % 3 != 0, a + 1, error=ValueError, message=((0, "", ""),))
        return a, b, items, k + 1, error

    def host(self, depth, a, b, items, k, error):
        (pair,) = effects.host(k, fn=halved, returns=(describe(X[:2]),))
        return a + pair[0], b, items, k + 2, error

    def factor(self, depth, a, b, items, k, error):
        return a, b + np.linalg.cholesky(np.eye(2) * (k % 3))[0, 0], items, k + 1, error

    def again(self, depth, a, b, items, k, error):
        active.tracer.only_if(error_matches(error, classes=(KeyError,)), lambda: reraise(error, classes=(KeyError,)))
        return a, b, items, k, error

    def loop(self, depth, *state):
        return loop(state[3] % 4, lambda i, *carries: SAFEPOINT() or self.block(carries, depth), *state)

    def branch(self, depth, *state):
        return branch(state[3] % 2 == 0, lambda: self.block(state, depth), lambda: self.block(state, depth))

    def attempt(self, depth, *state):
        def body():
            self.count += 1
            self.labels.append(label)
            self.cover(state, depth, label)
            return self.block(state, depth), self.labels.pop()

        def handler(*caught):
            return self.block(
                [self.random.choice([new, new, old]) for new, old in zip(caught, state, strict=True)], depth
            )

        label = self.count + 1
        return attempt(label, lambda: body()[0], handler, state)

    def call(self, depth, a, b, items, k, error):
        operands = [active.tracer.lift(x) for x in (a, b, k, self.levels)]
        a, b, k = map(Symbolic, active.tracer.make_call(self.function, operands))
        return a, b, items, k, error

    def define_function(self):
        types = [array(FLOAT, X.shape), array(FLOAT, X.shape), describe(np.int64(0))]
        self.function = Function.declare("step", [*types, weak(INT)], types)

        def body(*values):
            a, b, k, levels = map(Symbolic, values)
            state, self.levels = (a, b, new_list(), k, no_error()), subtract(levels, 1, weak=True)
            a, b, _, k, _ = branch(levels > 0, lambda: self.block(self.call(0, *state), 1), lambda: state)
            return [a.value, b.value, k.value]

        active.tracer.define(self.function, body)
        self.levels = 2

    def program(self, x, k):
        if self.random.random() < 0.4:
            self.define_function()
        state = x, x * 2, new_list(), k, no_error()
        return loop(3, lambda i, *carries: self.attempt(2, *carries), *state)


def new_list():
    return lists.list_new(dtype=FLOAT, shape=X.shape, kind=Kind.ARRAY)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs(seed, monkeypatch):
    if seed % 4 == 3:  # so that errors lead from one piece of a long procedure to another
        monkeypatch.setattr(bodies, "LONGEST_BODY", 12)
        monkeypatch.setattr(bodies, "PIECE", 60)
    program = program_of(RandomCode(seed).program, X, np.int64(0))
    assert_agree(optimize(program) if seed % 2 else program, *[(X, np.int64(k)) for k in range(12)])


def tally(x, count):
    """Counts the positions that are in range in `x`, and the others in `missed`."""

    def step(i, x, missed):
        def body():
            pad(lambda error: [], to=1)
            return put(x, i % 9, x[i % 9] + 1), missed

        return attempt(1, body, lambda: (x, put(missed, i % 3, missed[i % 3] + 1)))

    return loop(count, step, x + 0, x * 0)


def test_a_million_caught_errors_enter_no_python_and_copy_nothing():
    program, calls = optimize(program_of(tally, X, 1)), []
    run = compile_program(program, "native").run
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    x, missed = run(X, 3_000_006)
    sys.setprofile(None)
    assert (x[0], missed.sum(), calls, blocks_in_use()) == (333_335, 1_000_002, [], 0)
    assert len(stages(program)) == 2  # before the loop


def test_the_path_without_errors_still_fuses_and_writes_in_place():
    def fn(x, i, has_pad):
        def step(k, y):
            if has_pad:
                pad(lambda error: [y], to=CALLER, exit=0)
            return [put(y, i, np.exp(y * 2 + y[i]).sum() * x[k])]

        return loop(i, step, x + 1)

    bare, covered = (optimize(program_of(lambda x, i, p=p: fn(x, i, p), np.ones(500), 1)) for p in (False, True))
    assert [stage.shape for stage in stages(covered)] == [stage.shape for stage in stages(bare)]
    assert len(statements(covered, Unshare)) == len(statements(bare, Unshare))
    assert len({check.error_path for check in statements(covered, Check)} - {None}) == 1


def test_errors_that_are_carried_round_a_loop_are_let_go():
    class Failure(Exception):
        pass

    made, most_alive = weakref.WeakSet(), []

    def fail(i):
        most_alive.append(len(made))
        made.add(error := Failure(i))
        try:
            raise error
        finally:
            del error

    def step(i, before, last):
        def body():
            pad(lambda error: [error], to=1)
            return effects.host(i, fn=fail, returns=(OBJECT,))

        return last, *attempt(1, body, lambda error: [error])

    errors = native(lambda n: loop(n, step, no_error(), no_error()), 1).run(2000)
    assert [error.args for error in errors] == [(1998,), (1999,)] and max(most_alive) < 20


def test_running_out_of_memory_takes_no_pad(backend):
    def fn(n):
        def body():
            pad(lambda error: [], to=1)
            return [np.cumsum(shapes.broadcast(1.0, add(n, 1, weak=True), 2**20))[-1]]

        return attempt(1, body, lambda: [np.float64(-1)])

    run = compile_program(program_of(fn, 1), backend).run
    with pytest.raises(MemoryError):
        run(2**30)
    assert (run(0), run(-5)) == ((2**20,), (-1,))


def test_pads_and_handlers_see_old_contents_after_a_store(backend):
    def fn(state, a, places):
        for place in places:
            state["before"], row = a[:2] * 1, a[1:].copy()
            a += place
            try:
                a[place] = -1
            except IndexError:
                state["row"] = row
            a[0] = places[place]

    def run(fn):
        state, a = {"before": X[:2], "row": X[1:]}, X.copy()
        with pytest.raises(IndexError):
            fn(state, a, np.array([1, 6, 2, 0, 3, 5, 4, 40, 1]))
        return plain([a, *state.values()])

    assert run(ts.to_static(fn, backend=backend)) == run(fn)
