"""Whole programs, exported after one call and run in onnxruntime on inputs that take other paths."""

import copy
from collections import namedtuple

import numpy as np
import pytest

import tostatic as ts

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from export.running import assert_agrees, exported, outcome_of  # noqa: E402

rng = np.random.default_rng(0)
PROGRAMS = []
TRIPS = [np.array(n) for n in (3, 0, 1, 40)]
V, M = rng.normal(size=5), rng.normal(size=(5, 5))
Fit = namedtuple("Fit", "root steps")


def program(*calls):
    """A call is a tuple of arguments, or one argument."""

    def register(fn):
        args = [tuple(map(np.asarray, call if isinstance(call, tuple) else [call])) for call in calls]
        PROGRAMS.append(pytest.param(fn, args, id=fn.__name__))
        return fn

    return register


with_trips = program(*((V, n) for n in TRIPS))


@program((V, 2), (V, 9))
def handlers_that_onnx_has_no_use_for(x, n):
    y, done = x * 2, False
    try:
        for k in range(n):
            y[k] += 1
        done = True
    except KeyboardInterrupt:
        y = y * 0
    finally:
        y[0] = y.sum()
    return y, done


@program(27, 1, 6)
def collatz(n):
    n, seen = int(n), []
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        seen.append(n)
    return len(seen), np.array(seen, np.int64)


@program(2.0, 1.0, 1e6)
def newton(a):
    x, steps = a * 1.0, 0
    while abs(x * x - a) > 1e-9 * a:
        x, steps = (x + a / x) / 2, steps + 1
    return {"fit": Fit(x, steps), "nothing": None, "constant": 3}


@program(30, 2, 100)
def sieve(n):
    is_prime = np.ones(int(n), bool)
    is_prime[:2] = False
    for p in range(2, int(n)):
        if is_prime[p]:
            is_prime[p * p :: p] = False
    return np.nonzero(is_prime)[0]


@program(([1, 2, 3, 4], [2, 3, 5]), ([7, 7, 7, 7], [7, 7, 7]))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table


@program(V, np.sort(V), -V)
def insertion_sort(x):
    x = x.copy()
    for i in range(1, len(x)):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j], x[j - 1]
            j -= 1
    return x


@with_trips
def conditional_appends(x, n):
    kept = [x]
    for i in range(n):
        x = np.sin(x + i)
        if x[0] > 0:
            kept.append(x)
        elif i % 3 == 0:
            kept.append(-x)
            kept.append(x * 2)
    return np.stack(kept)


@with_trips
def appends_that_never_happen(x, n):
    kept = []
    for i in range(n):
        if x[0] > 99:
            kept.append(x[0] * i)
    return np.array(kept)


@with_trips
def nested_appends(x, n):
    rows = [x[0]]
    for i in range(n):
        for j in range(i % 4):
            rows.append(x[j] * i)
    return np.array(rows)


@with_trips
def reads_its_own_history(x, n):
    history = [x, x * 0.5]
    for _ in range(n):
        history.append(np.tanh(history[-1] - history[-2]))
    return np.stack(history)


@with_trips
def reads_its_last_item_if_any(x, n):
    records = []
    for i in range(n):
        value = np.sin(x[0] * i) + i / 9
        if value > 4:
            break
        if not records or value > records[-1]:
            records.append(value)
            if i % 2:
                records.append(records[-1] + records[-2] / 50)
    return np.array(records)


@with_trips
def reads_far_and_near(x, n):
    rows = [x, -x]
    for i in range(n):
        rows.append(rows[-1] * 0.5 + rows[i // 2] * 0.5)
        rows[0] = rows[-2]
    return np.stack(rows)


@with_trips
def overwrites_what_it_reads(x, n):
    rows = [x, -x]
    for _ in range(n):
        rows[-2] = rows[-1] + 1
        rows.append(rows[-2] * 0.5)
    return np.stack(rows)


@with_trips
def overwrites_slots(x, n):
    slots = [x * k for k in range(3)]
    for _ in range(n):
        slots.append(x)
    for i in range(n):
        slots[i % 3] = x + i
    return np.stack(slots)


@with_trips
def ragged_pieces(x, n):
    pieces = [x[:1]]
    for i in range(n):
        pieces.append(x[x > np.sin(i)])
        if i % 5 == 4:
            pieces.pop()
    return np.concatenate(pieces), pieces[-1]


@program(V, -V, np.sort(V))
def monotonic_stack(x):
    stack = []
    for value in x:
        while stack and stack[-1] < value:
            stack.pop()
        stack.append(value)
    return np.array(stack)


@program(V, -V)
def list_of_a_known_length(x):
    states = []
    for _ in range(40):
        x = np.cos(x)
        states.append((x, x.sum()))
    return states


@program(V, -V)
def one_argument_or_a_view(x):
    doubled = x * 2
    return (x if x[0] > 0 else doubled), x[::-2], doubled, doubled[1]


@with_trips
def growing_carry(x, n):
    for i in range(n):
        x = np.concatenate([x, x[-2:].sum(keepdims=True) * 0.5])
        if i > 20:
            break
    return x


@program((M, V), (M.T, -V))
def conjugate_gradients(a, b):
    a = a @ a.T + np.eye(5)
    x, r = np.zeros_like(b), b
    p = r
    while r @ r > 1e-26:
        step = r @ r / (p @ a @ p)
        x, new = x + step * p, r - step * (a @ p)
        p, r = new + new @ new / (r @ r) * p, new
    return x, np.linalg.solve(a, b), np.linalg.slogdet(a)[1], np.linalg.cholesky(a)


@program(rng.normal(size=(30, 2)), rng.normal(size=(30, 2)))
def k_means(points):
    centres = points[:3].copy()
    for _ in range(50):
        labels = np.argmin(((points[:, None] - centres) ** 2).sum(-1), axis=1)
        sums = np.zeros_like(centres)
        np.add.at(sums, labels, points)
        moved = sums / np.maximum(np.bincount(labels, minlength=3), 1)[:, None]
        if np.allclose(moved, centres):
            break
        centres = moved
    return centres, labels


@program(([0, 2, 0, -1, 2], V), ([4, 4, 4, 4, 4], V), ([0, 1, 2, 3, 5], V))
def duplicate_writes(places, values):
    last, largest = np.zeros((5, 2)), np.full(5, -np.inf)
    last[places] = values[:, None]
    np.maximum.at(largest, places, values)
    last[places, 1] += 1
    return last, largest


@program(*((V, a, b, c) for a in (1, -9, 9, -1) for b in (-9, 2, 9) for c in (2, -1, -3, 0)))
def any_slice(x, start, stop, step):
    y = x.copy()
    y[start:stop:step] = 7
    return x[start:stop:step], x[start::step], x[:stop:step], x[start:stop], x[start::-1], y


@program(np.array([200, 7, 255], np.uint8), np.array([0, 1, 128], np.uint8))
def small_integers(x):
    state = np.uint64(14695981039346656037)
    for byte in x:
        state = (state ^ np.uint64(byte)) * np.uint64(1099511628211)
    return state, state >> np.uint64(7), x * x + 100, -x, x.astype(np.int8) // -3, (x > 9) + (x > 0), x.sum()


@program((V, 2), (V, 5), (V, -6), (V * np.nan, 1), (V, 0))
def raises_on_bad_input(x, k):
    assert k != 0, "k is zero"
    if np.isnan(x).any():
        raise ValueError(f"no number at {k}")
    return x[k]


@program(3, -1)
def check_comes_before_an_endless_loop(n):
    if n < 0:
        raise ValueError("negative")
    n = int(n)
    while n != 0:
        n -= 1
    return n


@with_trips
def may_be_unbound(x, n):
    for i in range(n):
        last = x * i
    return last


@program(4, 0)
def python_division(n):
    return 12 // int(n), 1 / float(n)


@program(1, 7, -4)
def unused_read(k):
    V[k]
    return k + 1


@with_trips
def gradient_through_a_loop(x, n):
    def loss(w, x):
        for _ in range(n):
            x = np.tanh(w @ x) if x.sum() > 0 else x * w[0] + 0.3
        return (x**2).sum()

    return ts.value_and_grad(loss, argnums=(0, 1))(M * 0.3, x)


@with_trips
def gradient_through_lists(x, n):
    def loss(x):
        rows, pieces = [x], [x[:2]]
        for i in range(n):
            rows.append(np.sin(rows[-1]) * x)
            pieces.append(rows[i // 2][: i % 4])
        return np.stack(rows).prod(axis=1).sum() + np.cumprod(np.concatenate(pieces)).sum()

    return ts.value_and_grad(loss)(x)


@pytest.mark.parametrize(("fn", "calls"), PROGRAMS)
def test_program(fn, calls, tmp_path):
    static = ts.to_static(fn, backend="numpy")
    static(*copy.deepcopy(calls[0]))
    run = exported(static, tmp_path)
    for args in calls:
        assert_agrees(outcome_of(run, *args), outcome_of(fn, *copy.deepcopy(args)))


@pytest.mark.parametrize("fn", [conditional_appends, reads_its_own_history, gradient_through_a_loop, ragged_pieces])
def test_lists_of_items_with_run_time_sizes(fn, tmp_path):
    spec = [ts.InputSpec([5 if fn is gradient_through_a_loop else None], "float64"), ts.InputSpec([], "int64")]
    run = exported(fn, tmp_path, spec)
    for x in [V, -V] if fn is gradient_through_a_loop else [V, V[:1], np.tile(V, 3)]:
        for n in TRIPS:
            assert_agrees(outcome_of(run, x, n), outcome_of(fn, x, n))


TINY, NEARLY_ONE = np.finfo(float).tiny, 1 + 1e-8
WEIGHT = np.array([1e-30, 1e-8])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.log(np.abs(x) + TINY),
        lambda x: np.log(TINY + np.abs(x)),
        lambda x: np.log(-(-np.abs(x) - TINY)),
        lambda x: np.log(np.abs(x) + WEIGHT[0] ** 2),
        lambda x: np.sin(np.exp(x) * NEARLY_ONE),
        lambda x: np.sin(np.exp(x) / NEARLY_ONE),
        lambda x: np.sin(NEARLY_ONE / np.exp(x) * x),
        lambda x: np.sin(np.exp(x) * (1 + WEIGHT[1:])),
        lambda x: np.sin(np.exp(x) * (2 + WEIGHT[1])),
    ],
)
def test_the_optimiser_keeps_constants_near_zero_and_one(fn, tmp_path):
    x = np.arange(4.0)
    assert_agrees(outcome_of(exported(fn, tmp_path, [ts.InputSpec([4], "float64")]), x), [fn(x)])
