"""An error leaves arguments and outer state as eager code would have left them."""

import collections
import contextlib
import functools
import types

import numpy as np
import pytest

import tostatic as ts
from differential import X, leaf, outcome, refused_scenario, scenario

CALLS = 0
PLACES = np.r_[np.arange(50) % 4, 9, 0]


@scenario
def test_a_reader_moves_past_a_bad_record(jit):
    reader = types.SimpleNamespace(position=0, data=np.array([1, 2, -1, 4]))

    @jit
    def read():
        value = reader.data[reader.position]
        reader.position += 1
        if value < 0:
            raise ValueError("bad record")
        return value

    yield from ((outcome(read), reader.position) for _ in range(6))


@scenario
def test_every_sort_of_outer_state(jit):
    global CALLS
    CALLS, count, log, table, model = 0, 0, [], {"sum": 0.0}, types.SimpleNamespace()

    @jit
    def fn(x, places):
        global CALLS
        nonlocal count
        CALLS += 1
        model.history = np.zeros(60)
        for k, place in enumerate(places):
            count += 1
            model.history[k] = 1
            log.append(x[place])
            table["sum"] += x[place]
            model.history[k] = 2

    yield outcome(fn, X, PLACES), CALLS, count, log, table, model.history


@scenario
def test_an_unconditional_raise(jit):
    state = {}

    @jit
    def fn(x):
        x[0] = state["first"] = x[1]
        raise KeyError("always")

    yield outcome(fn, x := X.copy()), x, state


@scenario
def test_a_write_that_only_an_error_follows_is_seen_through_an_overlap(jit):
    @jit
    def fn(x, y):
        if y[0] > 0:
            x[0] = 5
            print(y[0])
            raise ValueError

    yield outcome(fn, X.copy()[:2], X.copy()[:2])
    yield outcome(fn, (x := X.copy())[:2], x[:2]), x


@scenario
def test_a_loop_that_runs_on_a_copy(jit):
    @jit
    def diffuse(u, sources):
        for source in sources:
            u[1:-1] = 0.5 * (u[2:] + u[:-2])
            u[source] += 1

    yield outcome(diffuse, u := np.arange(6.0) ** 2, PLACES), u


@scenario
def test_draws_and_prints(jit):
    rng = np.random.default_rng(0)

    @jit
    def fn(x, places):
        for place in places:
            print(round(rng.normal(), 3))
            x = x * x[place] * 0 + rng.uniform()

    yield outcome(fn, X, PLACES), rng.uniform()


@scenario
def test_optimiser_steps_before_a_bad_batch(jit):
    weight = ts.Parameter(np.ones(2))
    optimizer = ts.optim.Adam(0.01, parameters=[weight])

    @jit
    def train(batches):
        for x in batches:
            optimizer.clear_grad()
            loss = ((weight * x) ** 2).sum()
            loss.backward()
            assert np.isfinite(x).all()
            optimizer.step()

    yield outcome(train, np.append(np.ones(40), np.inf)), weight, weight.grad
    yield outcome(train, np.ones(41)), weight


@scenario
def test_cleanups_run_in_order(jit):
    state = {"depth": 0, "closed": []}

    @contextlib.contextmanager
    def nested(name):
        state["depth"] += 1
        try:
            yield
        finally:
            state["depth"] -= 1
            state["closed"].append(name)

    @jit
    def fn(out, places):
        with nested("outer"):
            try:
                with nested("inner"):
                    for place in places:
                        out[place] += 1
            finally:
                out[0] = -out.sum()
                print("done", state["depth"])

    for places in (PLACES, PLACES % 4):
        yield outcome(fn, out := np.zeros(4), places), out, state


@scenario
def test_an_error_in_a_cleanup_replaces_the_first(jit):
    state = {"step": 0}

    @jit
    def fn(x, i, j):
        try:
            state["step"] = 1
            return x[i]
        finally:
            state["step"] += 10 // int(j)
            state["step"] += 100

    yield from ((outcome(fn, X, np.int64(i), np.int64(j)), state) for i, j in [(0, 1), (9, 1), (9, 0), (0, 0)])


@scenario
def test_views_and_identity_in_the_state(jit):
    model = types.SimpleNamespace()

    @jit
    def fn(x, i):
        model.given, model.row, model.new = x, x[1:], x * 2
        model.again = model.new
        return x[i]

    yield outcome(fn, x := X.copy(), np.int64(9))
    yield model.given is x, np.shares_memory(model.row, x), model.new is model.again, model.new


def test_a_gradient_through_the_state_of_a_failed_call_is_an_error(jit):
    model, x = types.SimpleNamespace(), leaf()

    @jit
    def fn(x, i):
        model.hidden = x * 2
        return x[i]

    assert outcome(fn, x, np.int64(9)) is IndexError
    assert model.hidden.tolist() == (2 * X).tolist() and not model.hidden.stop_gradient
    with pytest.raises(ts.GradientError):
        model.hidden.sum().backward()


@refused_scenario(ts.UnsupportedError, step=1)
def test_state_that_cannot_be_stored_is_refused_once_it_is_due(jit):
    model = types.SimpleNamespace(items=None)

    @jit
    def fn(x, i):
        model.items = iter(x)
        y = x[i]
        model.items = None
        return y

    yield from (outcome(fn, X, np.int64(i)) for i in (0, 9))


def test_a_program_with_nothing_to_restore_has_no_pad():
    state = {}

    @ts.to_static
    def fn(x, places):
        total = 0.0
        for place in places:
            total += x[place]
        state["total"] = total

    fn(X, PLACES % 4)
    assert "on_error" not in str(fn.programs[0]) and "safepoint" not in str(fn.programs[0])


@scenario
def test_a_memoised_function_does_not_act_after_an_error(jit):
    @functools.cache
    def logged(k):
        print("computing", k)
        return k + 1

    fn = jit(lambda x, i: x[i] * logged(1))
    yield from ((outcome(fn, X, np.array(i)), logged.cache_info().currsize) for i in (9, 0, 1))


@scenario
def test_the_items_that_a_generator_gave_before_it_failed(jit):
    items, queue, table = [], collections.deque(), {}
    fills = [
        lambda x, i: items.extend(x[k] for k in range(i)),
        lambda x, i: queue.extendleft(map(lambda k: x[k], (0, i))),  # noqa: C417
        lambda x, i: table.update((name, x[k]) for name, k in [("a", 0), ("b", i)]),
    ]
    for fill in fills:
        yield outcome(jit(fill), X, np.array(9)), items, list(queue), table
