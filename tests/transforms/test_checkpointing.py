"""A budget changes how much a gradient keeps, and nothing else."""

import math
import pickle
import threading

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime import system
from tostatic_runtime.ops.primitives import draws, generator_states, memory
from tostatic_runtime.passes import optimize

X = np.linspace(0.2, 0.9, 6)


def counted(x):
    h = x
    for i in range(150):
        h = np.sin(h) * x + 0.1 * np.cos(h[::-1] + i)
    return h.sum()


def until_done(x):
    h, time = x.copy(), 0.0
    while time < 40:
        h[1:] += 0.1 * np.tanh(h[:-1] - h[1:]) * x[1:]
        time += 0.3 + 0.01 * h[0] ** 2
    return (h**2).sum() + time


def nested(x):
    total = 0.0
    for shot in range(int(x[0] * 45)):
        h, source, k = x * 0.5, np.exp(-x * shot), 0
        while k < 5 * (shot % 4) ** 2:
            h, k = np.sin(h * x + source), k + 1
        total += (h**2).sum()
        if shot % 3 == 1:
            for _ in range(shot * 3):
                total = total + np.sin(total) * 0.1
    return total


def three_deep(x):
    h, n = x, int(x[0] * 25)
    for _ in range(n):
        for j in range(n):
            for _ in range(j + 3):
                h = np.sin(h) * 0.9 + x * 0.3
            h = h * np.cos(h)
    return h.sum()


def with_lists(x):
    path, recent = [x, x * 0.5], [x * k for k in range(3)]
    for i in range(int(x[0] * 400)):
        recent[i % 3] = np.sin(path[-1] * path[-2]) + 0.3 * np.cos(recent[(i + 1) % 3])
        path.append(recent[i % 3] * x)
    h = x
    for i in range(len(path)):
        h = np.sin(h * path[i])
    return (np.stack(path) ** 2).sum() + h.sum()


def early_exits(x):
    h = x
    for i in range(500):
        if i % 5 == 2:
            continue
        h = np.sin(h + x) if h[0] > 0.7 else h * np.exp(0.1 * x)
        if i > 60 and h[0] > 0.8:
            return (h**2).sum()
    return h.sum()


def with_handlers(x):
    h = x
    for i in range(int(x[0] * 300)):
        try:
            h = np.sin(h) + x[i % 8] * h[0] * (1 / (i % 7))
        except IndexError:
            h = np.cos(h * x)
        except ZeroDivisionError:
            h = np.tanh(h)
    return h.sum()


def with_draws(x):
    rng, h = np.random.default_rng(0), x
    for _ in range(int(x[0] * 400)):
        h = np.sin(h * x) * np.exp(-h * h) + 0.1 * rng.normal()
        if rng.random() < 0.3:
            h = h * np.tanh(h[rng.integers(6)] + 1)
    return h.sum()


def growing(x):
    h = x[:2]
    for i in range(int(x[0] * 300)):
        h = np.concatenate([np.sin(h), x[i % 6 :][:1] * h[-1]])
        h = h[1:] if i % 3 else h
    return (h**2).sum()


def recurrence(x):
    y = np.ones(int(x[0] * 600)) * x[1]
    for i in range(1, len(y)):
        y[i] = np.exp(-x[i % 6] * y[i - 1]) * np.cos(y[i // 2])
    return (y**2).sum()


def with_recursion(x):
    def fold(h, depth):
        return h if depth <= 0 else np.sin(fold(h * x, depth - 1)) + h

    h = x
    for i in range(int(x[0] * 200)):
        h = 0.5 * fold(h, i % 4)
    return h.sum()


def with_history(x):
    u = np.outer(np.ones(int(x[0] * 300)), x)
    for t in range(1, len(u) - 1):
        u[t + 1] = np.exp(-u[t] * x) * np.sin(u[t, ::-1]) + np.tanh(u[t - 1])
    return (u**2).sum()


def with_histories(x):
    return sum(with_history(x + 0.01 * shot) for shot in range(int(x[0] * 15)))


def with_noise(x, make=np.random.default_rng):
    rng, h = make(0), x
    for i in range(int(x[0] * 200)):
        noise = rng.normal(size=(2001, 6)).mean(axis=0) + rng.poisson(ts.stop_gradient(h[0]) ** 2, 300 + i).mean()
        h = np.sin(h * x + noise) * np.exp(-h * h)
    return h.sum() + rng.random()


def side_by_side(x):
    return counted(x) * until_done(x * x) if x[0] > 0 else x.sum()


LOOPS = [counted, until_done, nested, three_deep, with_lists, early_exits, with_handlers, with_draws, growing]
LOOPS += [recurrence, with_recursion, side_by_side, with_history, with_histories, with_noise]


def each(functions):
    return pytest.mark.parametrize("fn", functions, ids=lambda fn: fn.__name__)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=False)


def assert_within(budget, fn):
    static = ts.to_static(ts.value_and_grad(fn), backend="numpy", gradient_memory=budget)
    assert_same(static(X), ts.value_and_grad(fn)(X))
    assert "from snapshots" in static.explain()


def unlimited(fn):
    return ts.to_static(fn, backend="numpy", gradient_memory=math.inf)


def tight(fn, backend="numpy"):
    return ts.to_static(fn, backend=backend, gradient_memory=3_000)


@each(LOOPS)
def test_any_budget_gives_the_gradient_of_the_tape(fn):
    assert_within(int(np.random.default_rng(LOOPS.index(fn)).choice([0, 2_000, 6_000, 12_000])), fn)


def test_every_count_and_size_in_one_native_program():
    def masked(x, n):
        h = x
        for _ in range(n):
            h = np.sin(h + x) * (1 + 0.01 * (h[h > 0.5] ** 2).sum())
        return h.sum()

    slope, spec = ts.value_and_grad(masked), [ts.InputSpec([None], "float64"), None]
    found = ts.to_static(slope, input_spec=spec, gradient_memory=6_000)
    expected = ts.to_static(slope, input_spec=spec, gradient_memory=math.inf)
    for size, count in [(6, 2), (0, 50), (500, 3), *((6, n) for n in range(-1, 140))]:
        arguments = np.linspace(0, 1, size), np.int64(count)
        assert_same(found(*arguments), expected(*arguments))


def test_effects_happen_once(capsys):
    scale, log = X.copy(), []

    def note(step):
        log.append(int(step))
        scale[2] += 0.01 * (step % 37 == 0)

    def noisy(x, scale, state):
        rng = np.random.default_rng(0)
        for step in range(120):
            state[1:] += 0.1 * np.sin(state[:-1] * x[1:]) * scale[1:] + 0.01 * rng.normal()
            ts.host_call(note, step)
            if step % 50 == 0:
                print(step)
        return (state**2).sum()

    def outcome(convert):
        scale[:], log[:], state = X, [], X.copy()
        return *convert(ts.value_and_grad(noisy))(X, scale, state), scale.copy(), state, log[:]

    assert_same(outcome(lambda fn: tight(fn, "native")), outcome(unlimited))
    assert capsys.readouterr().out == "0\n50\n100\n" * 2


def test_what_follows_a_gradient_happens_once_when_the_budget_is_first_exceeded(capsys):
    def descend(x):
        try:
            x -= 0.1 * ts.grad(counted)(x)
        except Exception:
            print("caught")
        print("done")

    found, expected = X.copy(), X.copy()
    tight(descend, "native")(found), descend(expected)
    assert_same([found], [expected])
    assert capsys.readouterr().out == "done\n" * 2


def test_other_transforms_of_a_checkpointed_gradient():
    slope = ts.grad(until_done)
    for fn in (ts.grad(lambda x: np.sin(slope(x)).sum()), lambda x: ts.jvp(slope, (x,), (x,))[1]):
        assert_same([tight(fn)(X)], [unlimited(fn)(X)])
    assert_same(tight(ts.vmap(slope))(np.stack([X, 2 * X])), [slope(X), slope(2 * X)])


def test_backward_through_a_call_to_the_second_order():
    def two_loops(x):
        rng, path = np.random.default_rng(0), [x]
        for i in range(60):
            path.append(np.sin(path[-1] * path[i // 2]) + np.cos(path[-1]) * x + 0.1 * rng.normal())
        h = x
        for i in range(len(path)):
            h = np.sin(h * path[i])
        return h.sum()

    def derivatives(fn):
        leaf = ts.to_tensor(X, stop_gradient=False)
        (first,) = ts.grad(fn(leaf), leaf, create_graph=True)
        return ts.grad(fn(leaf), leaf)[0].numpy(), first.numpy(), ts.grad((first**2).sum(), leaf)[0].numpy()

    assert_same(derivatives(tight(two_loops)), derivatives(two_loops))


def test_a_history_to_the_second_order():
    def derivatives(fn):
        leaf = ts.to_tensor(X, stop_gradient=False)
        (first,) = ts.grad(fn(leaf), leaf, create_graph=True)
        return first.numpy(), ts.grad((first**2).sum(), leaf)[0].numpy()

    assert_same(derivatives(tight(with_history)), derivatives(with_history))


def test_no_snapshot_holds_a_history():
    assert "snapshots of its counters" in tight(ts.grad(with_history)).explain(X)


class OwnBits(np.random.SFC64):
    """Its state is not known to be all that it has."""


@pytest.mark.parametrize("cls", [np.random.Generator, np.random.RandomState])
def test_every_kind_of_generator_goes_on_as_it_does_eagerly(cls, monkeypatch):
    slope, redraws = ts.value_and_grad(lambda x, rng: with_noise(x, lambda _: rng)), []
    monkeypatch.setattr(draws, "generator_at", lambda x: redraws.append(x) or generator_states.generator_at(x))
    static = tight(slope)
    for bits in [*generator_states.BIT_GENERATORS.values(), OwnBits]:
        found, expected, redraws[:] = cls(bits(1)), cls(bits(1)), []
        assert_same([*static(X / 2, found), found.normal()], [*slope(X / 2, expected), expected.normal()])
        assert bool(redraws) is (bits is not OwnBits)
    assert "drawn again from a copy of its generator" in static.explain()


def test_no_state_is_given_for_a_draw_that_another_thread_has_come_before(monkeypatch):
    monkeypatch.setattr(generator_states, "_REENTRANT_LOCK", int)  # as with an older NumPy
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    rng = np.random.default_rng(0)
    drawn, state = generator_states.draw_with_state(rng, lambda source: source.random(9), 100)
    assert_same([generator_states.generator_at(state).random(9)], [drawn])
    assert not generator_states.draw_with_state(rng, lambda source: (rng.random(), source.random(9))[1], 100)[1].size
    with pytest.raises(ValueError, match="not the state"):
        generator_states.generator_at(state[:-1])


def test_what_only_a_replay_reads_may_be_written_before_backward():
    def recur(h, bias, weight):
        for _ in range(200):
            h = np.tanh(h * weight + bias)
        return h.sum()

    def slope(fn):
        start, bias, weight = X.copy(), ts.to_tensor(X.copy()), ts.to_tensor(X, stop_gradient=False)
        loss = fn(start, bias, weight)
        start += 1
        bias += 1
        return ts.grad(loss, weight)[0].numpy()

    assert_same([slope(tight(recur))], [slope(recur)])


def test_a_file_has_the_budget_of_the_process_that_runs_it(tmp_path, monkeypatch):
    slope, asked = ts.value_and_grad(until_done), []
    ts.save(slope, tmp_path / "slope.tsp", [X])
    monkeypatch.setattr(memory, "memory_limit", lambda: asked.append(True) or 9_000)
    assert_same(ts.load(tmp_path / "slope.tsp", backend="numpy")(X), slope(X))
    assert asked


def test_the_budget_of_a_callee_holds_for_a_caller_that_sets_none():
    callee = tight(counted)
    assert "to stay within 2.9 KB" in ts.to_static(ts.grad(lambda x: 2 * callee(x)), backend="numpy").explain(X)


def test_loops_that_cannot_gain_are_left_alone():
    def noise(x):
        rng, h = np.random.default_rng(0), x
        while h[0] < 9:
            h = h + np.sin(h * x) + rng.random((20, 6)).sum(axis=0)
        return h.sum()

    for fn, reason in [(counted, "it keeps at most"), (noise, "cannot run twice")]:
        report = ts.to_static(ts.grad(fn), backend="numpy").explain(X)
        assert "kept for each iteration: h f64[6]" in report and reason in report and "from snapshots" not in report


def test_a_state_of_unknown_size_is_not_taken_to_be_as_small_as_what_is_recorded_of_it():
    def shots(x, receivers):
        total = 0.0
        for shot in range(len(receivers)):
            h, traces = x * shot, np.zeros((900, len(receivers)))
            for t in range(900):
                h = h * h + x
                traces[t] = h[receivers]
            total += traces.sum()
        return total

    spec = [ts.InputSpec([None], "float64"), ts.InputSpec([None], "int64")]
    assert "snapshots of h" in ts.to_static(ts.grad(shots), input_spec=spec, backend="numpy").explain(X, np.arange(2))


class Block:
    @ts.checkpoint
    def forward(self, h, x):
        return np.tanh(np.exp(-np.outer(h, x)) @ x) + h


@pytest.mark.parametrize("count", [2, 100], ids=["unrolled", "staged"])
def test_a_marked_function_runs_again_backwards(count):
    def stack(x):
        h = x
        for _ in range(count):
            h = 0.5 * Block().forward(h, x)
        return h.sum()

    static = ts.to_static(ts.value_and_grad(stack), backend="numpy")
    assert_same(static(X), ts.value_and_grad(stack)(X))
    nodes = list(optimize(static.programs[0]).body.walk())
    assert sum(node.op.name == "exp" for node in nodes) == (4 if count == 2 else 2)
    assert [node.inputs[2].type.shape for node in nodes if node.op.name == "list_put"] == [(6,)] * (count > 2)


def test_a_second_derivative_for_a_value_of_a_marked_function():
    def curvature(x, is_returned):
        held = []

        def part(x):
            held.append(h := np.exp(x))
            return (h**3).sum(), h if is_returned else None

        (slope,) = ts.grad(ts.checkpoint(part)(x)[0], x, create_graph=True)
        return ts.grad(slope.sum(), held)[0]

    static, x = ts.to_static(curvature, backend="numpy"), ts.to_tensor(X, stop_gradient=False)
    assert_same([static(x, True).numpy()], [curvature(x, True).numpy()])
    with pytest.raises(ts.GradientError, match="return the value from the marked function"):
        static(x, False)


def test_a_marked_layer_is_still_a_sublayer():
    model = ts.nn.Sequential(ts.checkpoint(inner := ts.nn.Sequential(ts.nn.Linear(6, 6), ts.nn.Dropout())))
    assert list(model.eval().state_dict()) == ["0.0.weight", "0.0.bias"] and not inner[1].training
    static = ts.to_static(lambda x: model(x).sum() + sum(p.sum() for p in model.parameters()), backend="numpy")
    static(X).backward()
    assert_same([inner[0].bias.grad.numpy()], [np.full(6, 2)])


def test_a_marked_function_keeps_the_mask_of_a_draw():
    slope = ts.value_and_grad(ts.checkpoint(lambda x: np.sin(ts.nn.functional.dropout(np.exp(x))).sum()))
    (static := ts.to_static(slope, backend="numpy"))(X)
    names = [node.op.name for node in optimize(static.programs[0]).body.walk()]
    assert (names.count("exp"), names.count("greater_equal")) == (2, 1)


def test_a_marked_function_is_pickled_as_a_plain_one_is():
    assert pickle.loads(pickle.dumps(Block.forward)) is Block.forward
    assert pickle.loads(pickle.dumps(ts.checkpoint(counted)))(X) == counted(X)


def test_a_marked_loop_takes_snapshots_whatever_the_budget():
    assert_within(None, ts.checkpoint(with_draws))


@pytest.mark.parametrize(("budget", "error"), [("1 GB", TypeError), (True, TypeError), (-1, ValueError)])
def test_a_budget_is_a_number_of_bytes(budget, error):
    with pytest.raises(error, match="number of bytes"):
        ts.to_static(counted, gradient_memory=budget)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": "4096"}),
        ("4:memory:/docker/7", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_limits_of_cgroups(line, files, tmp_path):
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(system._cgroup_limits(tmp_path)) == [4096]
