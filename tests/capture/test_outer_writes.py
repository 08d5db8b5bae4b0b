"""Writes to state outside the function, and draws from the user's generators, happen on each call."""

import collections
import random

import numpy as np
import pytest

import tostatic as ts
from differential import (
    VECTORS,
    X,
    assert_refused_at_step,
    assert_same_steps,
    outcome,
    scenario,
)

calls = 0


class Meter:
    made = 0

    def __init__(self):
        Meter.made += 1
        self.mean, self.count, self.best, self.history = np.zeros(4), 0, None, []

    def update(self, x):
        self.count += 1
        self.mean += (x - self.mean) / self.count
        if self.best is None or x[0] > self.best[0]:
            self.best = x
        self.history.append(x.sum())


@scenario
def test_global_counts_trips(jit):
    global calls
    calls = 0

    @jit
    def f(x):
        global calls
        for v in x:
            if v > 0:
                calls += 1

    for x in VECTORS * 2:
        yield f(x), calls


@scenario
def test_attributes_of_an_instance(jit):
    meter, update = Meter(), jit(Meter.update)
    mean = meter.mean
    for x in VECTORS * 2:
        update(meter, x)
        yield vars(meter), meter.mean is mean


def test_a_growing_log_and_a_counter_do_not_capture_again_and_again(jit):
    meter, update = Meter(), jit(Meter.update)
    for k in range(30):
        update(meter, X + k)
    assert len(meter.history) == 30 and len(update.programs) <= 4


@scenario
def test_log_that_is_read_as_well(jit):
    losses = []

    @jit
    def f(x):
        losses.append(x.sum())
        return len(losses), losses[-1] - losses[0]

    for k in range(20):
        yield f(X * k)


@scenario
def test_class_attribute_counts_instances(jit):
    Meter.made = 0
    f = jit(lambda x: Meter().mean + x)
    for x in VECTORS:
        yield f(x), Meter.made


@scenario
def test_attribute_set_on_some_calls_and_deleted_on_others(jit):
    meter = Meter()

    @jit
    def f(x):
        if x[0] > 0:
            meter.flag = x[0]
        else:
            del meter.flag

    for x in [*VECTORS, -X]:
        yield outcome(f, x), hasattr(meter, "flag")


@scenario
def test_array_that_is_stored_stays_that_array(jit):
    state = {}

    @jit
    def f(x):
        state["given"], state["made"] = x, x * 2
        return state["made"]

    x = X.copy()
    yield f(x) is state["made"], state["given"] is x


@scenario
def test_outer_buffers_are_swapped(jit):
    a, b = np.zeros(4), np.ones(4)
    state = {"now": a, "next": b}

    @jit
    def step(x):
        state["next"][:] = state["now"] + x
        state["now"], state["next"] = state["next"], state["now"]

    for x in VECTORS:
        yield step(x), a, b, state["now"] is a


@scenario
def test_outer_array_replaced_on_some_paths_keeps_its_identity_on_the_others(jit):
    first = np.zeros(4)
    state = {"w": first}

    @jit
    def step(x):
        if x[0] > 0:
            state["w"] = state["w"] + x

    step(-X)
    first[0] = 5
    yield state["w"]


@scenario
def test_mutable_default(jit):
    @jit
    def f(x, seen=[], total=np.zeros(4)):  # noqa: B006, B008
        seen.append(1)
        total += x
        return total.copy(), len(seen)

    for x in VECTORS:
        yield f(x)


@scenario
def test_memo_is_filled_once(jit):
    memo = {}

    @jit
    def f(x):
        if "scale" not in memo:
            print("filling")
            memo["scale"] = np.abs(x).max()
        return x / memo["scale"]

    for x in VECTORS:
        yield f(x)


@scenario
def test_other_containers(jit):
    recent, groups, names = collections.deque(maxlen=2), collections.defaultdict(list), set()

    @jit
    def f(x):
        recent.append(x[0])
        groups["all"].append(x[1])
        names.add(len(names))

    for x in VECTORS:
        yield f(x), list(recent), dict(groups), sorted(names)


@scenario
def test_two_arguments_are_one_list_on_some_calls(jit):
    @jit
    def f(a, b):
        a.append(1)
        return len(b)

    shared = []
    yield f([], []), f(shared, shared), f([], [])


@scenario
def test_two_arguments_are_one_object_on_some_calls(jit):
    @jit
    def f(a, b):
        a.count = 5
        return b.count

    shared = Meter()
    yield f(Meter(), Meter()), f(shared, shared), f(Meter(), Meter())


@scenario
def test_returned_closure_keeps_working(jit):
    @jit
    def make(x):
        scale = x.sum()
        return lambda v: v * scale

    first, second = make(X), make(-X)
    yield first(2), second(2)


def test_refusal_leaves_outer_state_alone(jit):
    log = []

    @jit
    def f(x):
        log.append(1)
        x += 1
        return x if x[0] > 0 else "text"

    x = X.copy()
    with pytest.raises(ts.JoinError):
        f(x)
    assert not log and np.array_equal(x, X)


DRAWS = {
    "normal": lambda rng, x: rng.normal(x, np.abs(x), size=(2, 4)),
    "scalars": lambda rng, x: (rng.random(), rng.integers(5), rng.uniform(x[0], 9), rng.poisson(3)),
    "float32": lambda rng, x: rng.standard_normal(3, dtype=np.float32),
    "choice": lambda rng, x: (rng.choice(4, p=x**2 / (x**2).sum()), rng.choice(x, 2, replace=False)),
    "permutation": lambda rng, x: (x[rng.permutation(len(x))], rng.permuted(x)),
    "shuffle": lambda rng, x: (rng.shuffle(x), x),
    "run_time_size": lambda rng, x: rng.random((int((x > 0).sum()), 2)),
    "size_of_a_mask": lambda rng, x: x[x > 0] + rng.normal(size=x[x > 0].shape),
    "run_time_bounds": lambda rng, x: rng.integers(int(x[0]) - 9, int(abs(x[1])) + 1, size=3),
    "multivariate": lambda rng, x: (rng.multivariate_normal(x, np.diag(x**2)), rng.dirichlet(x**2)),
    "binomial": lambda rng, x: (rng.binomial(10, 1 / (1 + x**2)), rng.multinomial(5, x**2 / (x**2).sum())),
    "unused": lambda rng, x: (rng.random(3), rng.random())[1],
    "bad_scale": lambda rng, x: rng.normal(0, x[0]),
    "in_a_long_loop": lambda rng, x: sum(rng.random() for _ in range(100)),
    "own_generator": lambda rng, x: np.random.default_rng(7).normal(size=2) + np.random.RandomState(1).rand(),
    "legacy": lambda rng, x: (np.random.randn(2), np.random.rand(), np.random.randint(0, 9), np.random.choice(x)),
    "reseeded": lambda rng, x: (np.random.seed(3), np.random.rand()),
    "standard_library": lambda rng, x: (random.random(), random.randint(1, 6), random.gauss(0, 1)),
    "choice_from_a_list": lambda rng, x: (random.choice([1, 2, 3]), rng.choice([-1.0, 1.0])),
    "shuffled_list": lambda rng, x: (rng.shuffle(order := [0, 1, 2, 3]), order),
}
REFUSED_DRAWS = {
    "out": lambda rng, x: (rng.random(out=x), x),
    "spawned": lambda rng, x: rng.spawn(1)[0].random(),
    "state": lambda rng, x: (rng.random(), rng.bit_generator.state["state"]["state"] % 1000),
}


@pytest.mark.parametrize("name", DRAWS | REFUSED_DRAWS)
def test_draws_are_those_of_eager_code(name, jit):
    def steps(jit):
        draw = jit((DRAWS | REFUSED_DRAWS)[name])
        np.random.seed(0)
        random.seed(0)
        for seed, x in enumerate(VECTORS):
            rng = np.random.default_rng(seed)
            yield outcome(draw, rng, x.copy()), rng.random(), np.random.rand(), random.random()

    if name in REFUSED_DRAWS:
        assert_refused_at_step(steps, jit, ts.UnsupportedError)
    else:
        assert_same_steps(steps, jit)
