"""A host call is a barrier: it sees every earlier write, and later code sees what it changed, or that is an error."""

import collections
import dataclasses
import functools
import io
import logging
from types import SimpleNamespace

import numpy as np
import pytest

import tostatic as ts
from differential import assert_same_steps, outcome

SCALE = 1.0


def on_both(steps):
    """The steps give the same on each back end as undecorated."""

    def test(backend):
        assert_same_steps(steps, functools.partial(ts.to_static, backend=backend))

    return test


# What the call sees


@on_both
def test_it_sees_each_sort_of_write(jit):
    state, table, log, seen, count = SimpleNamespace(step=-1), {"loss": 0.0}, [], [], 0

    def look():
        seen.append((state.step, dict(table), list(log), count, SCALE, getattr(state, "best", None)))

    @jit
    def run(x):
        nonlocal count
        global SCALE
        for step in range(40):
            x = x * 0.9
            state.step, table["loss"], SCALE = step, float(x[0]), float(step)
            if x[0] > 0.5:
                log.append(step)
                state.best = x.copy()
                count += 1
            ts.host_call(look)
        SCALE = 1.0

    run(np.ones(2))
    yield seen, log, table, count, state.best


@on_both
def test_it_sees_arrays_however_they_are_written(jit):
    grid, seen = np.arange(400.0).reshape(20, 20), []

    @jit
    def run(u, row):
        for k in range(40):
            u[1:-1] = (u[2:] + u[:-2]) / 2
            row[k % 20] = k
            if k % 7 == 0:
                row += 1
            ts.host_call(lambda: seen.append((grid.sum(), flat.sum())))

    flat = np.zeros(20)
    run(grid.T, flat)
    yield seen, grid, flat


@on_both
def test_a_checkpoint_has_the_weights_and_gradients_so_far(jit):
    model = ts.nn.Linear(2, 1)
    with ts.no_grad():
        for parameter in model.parameters():
            parameter[...] = 0.5
    optimizer, saved = ts.optim.SGD(0.1, parameters=model.parameters()), []

    def checkpoint():
        saved.append([{k: v.numpy() for k, v in model.state_dict().items()}, model.weight.grad.numpy()])
        optimizer.set_lr(optimizer.get_lr() / 2)

    @jit
    def train(batches):
        for k, x in enumerate(batches):
            (model(x) ** 2).sum().backward()
            optimizer.step()
            if k % 10 == 0:
                ts.host_call(checkpoint)
            optimizer.clear_grad()

    for _ in range(2):
        train(np.linspace(0, 1, 80, dtype=model.weight.dtype).reshape(40, 1, 2))
        yield saved, model.weight, model.weight.grad


@on_both
def test_a_write_with_a_gradient_is_seen_and_keeps_it(jit):
    weight, seen = ts.Parameter(np.ones(2)), []
    total = weight * 0

    @jit
    def add(total):
        for k in range(3):
            total += weight * k
            ts.host_call(lambda: seen.append(outer.numpy()))

    outer = total
    add(total)
    total.sum().backward()
    yield seen, weight.grad


@on_both
def test_text_and_log_records_show_the_present_state(jit):
    @dataclasses.dataclass
    class Progress:
        step: int = 0

    class Stamping(logging.Handler):
        def emit(self, record):
            stream.write(f"{progress.step}: {record.getMessage()}\n")

    progress, stream, history, logger = Progress(), io.StringIO(), [], logging.Logger("progress")
    logger.addHandler(Stamping())

    @jit
    def run(n):
        for _ in range(n):
            progress.step += 1
            history.append(progress.step)
            print(progress)
            logger.warning("%s", history)

    run(np.int64(3))
    yield stream.getvalue(), history


@on_both
def test_a_memoised_function_sees_the_writes(jit):
    state = SimpleNamespace(scale=1.0, calls=0)

    @functools.cache
    def scaled(k):
        state.calls += 1
        return state.scale * k

    @jit
    def run(keys):
        total = 0.0
        for k in keys:
            state.scale += 1
            total += scaled(k) + state.calls
        return total

    yield run(np.array([1, 2, 1, 3])), state.calls


def test_a_call_stores_only_what_has_changed(backend):
    state, log, seen = SimpleNamespace(), [], []

    @ts.to_static(backend=backend)
    def run(x, log):
        state.start = x * 2
        for k in range(50):
            log.append(x + k)
            ts.host_call(lambda log: seen.append((state.start, log[0])), log)

    run(np.ones(2), log)
    assert len(log) == len(seen) == 50
    assert all(start is state.start and first is log[0] for start, first in seen)


def test_a_list_that_the_function_makes_is_stored_once_and_then_extended(backend):
    state, seen = SimpleNamespace(), []

    @ts.to_static(backend=backend)
    def run(n):
        state.history = {"loss": []}
        for k in range(n):
            state.history["loss"].append(k * 0.5)
            ts.host_call(lambda: seen.append((state.history["loss"], len(state.history["loss"]))))
        state.history["loss"].append(-1.0)
        return state.history

    assert run(np.int64(3)) is state.history and state.history == {"loss": [0, 0.5, 1, -1]}
    assert [(losses is state.history["loss"], count) for losses, count in seen] == [(True, 1), (True, 2), (True, 3)]
    assert run(np.int64(0)) is state.history and state.history == {"loss": [-1]}


@on_both
def test_what_is_stored_and_then_changed_in_place_is_stored_again(jit):
    state, log, seen = SimpleNamespace(), [], []

    @jit
    def run(x):
        state.total, state.items, y = x * 0, [], x * 1
        for k in range(40):
            state.total += k
            state.items.append(k)
            log.append(y)
            ts.host_call(lambda: seen.append((state.total.copy(), len(state.items), log[0].copy())))
            y += 1
        return state.items

    yield run(np.ones(2)) is state.items, seen, log, state.total


@on_both
def test_a_hook_sees_the_writes_before_the_backward_pass(jit):
    state, seen, weight = SimpleNamespace(step=0), [], ts.Parameter(np.ones(2))

    @jit
    def run():
        y = weight * 2
        y.register_hook(lambda _: seen.append(state.step))
        state.step += 1
        y.sum().backward()

    yield run(), seen


# What later code sees


@on_both
def test_early_stopping(jit):
    class Stopper:
        stop, seen = False, 0

        def update(self, loss):
            self.seen += 1
            self.stop = loss < 1

    stopper = Stopper()

    @jit
    def train(x):
        for step in range(100):  # noqa: B007
            x = x * 0.9
            ts.host_call(stopper.update, x.sum())
            if stopper.stop:
                break
        return step, stopper.seen, stopper.stop

    for start in (1.0, 5.0, 0.1):
        yield train(np.full(2, start))


@on_both
def test_a_scheduler_sets_numbers_wherever_they_are(jit):
    settings, counter, rate = {"rate": 0.5, "note": "", "done": False}, [0], 1.0

    def schedule():
        global SCALE
        nonlocal rate
        counter[0] += 1
        rate, SCALE = rate * 0.9, SCALE + 1
        settings.update(rate=np.cos(counter[0]), note=str(counter), done=counter[0] > 40, other=None)

    @jit
    def run(x):
        global SCALE
        while not settings["done"]:
            x = x - settings["rate"] * rate + SCALE / (counter[0] + 1)
            ts.host_call(schedule)
        SCALE = 1.0
        return x, rate

    yield run(np.ones(2))


@on_both
def test_a_rate_for_float32(jit):
    state = SimpleNamespace(rate=0.5)

    @jit
    def run(x):
        for _ in range(50):
            x = x - state.rate * x
            ts.host_call(lambda: setattr(state, "rate", state.rate / 2))
        return x

    yield run(np.ones(2, np.float32))


@on_both
def test_arrays_that_it_changes_in_place(jit):
    noise, weight, state = np.zeros(3), ts.Parameter(np.ones(3)), SimpleNamespace()

    def perturb():
        noise[:] += 1
        state.made[0] = -1
        with ts.no_grad():
            weight[...] *= 0.5

    @jit
    def run(x):
        first, view, total = noise.copy(), noise[1:], 0.0
        for k in range(40):
            state.made = made = x * k
            before = noise * 1
            ts.host_call(perturb)
            total = total + (noise - before).sum() + view[0] + weight.detach().sum() + made.sum()
            noise[2] = 0
        return first, total

    yield run(np.ones(3)), noise, weight


@on_both
def test_a_callback_clips_the_gradients_and_the_weights(jit):
    weight = ts.Parameter(np.ones(2))
    optimizer = ts.optim.SGD(0.01, parameters=[weight])

    def clip():
        with ts.no_grad():
            weight.grad[...], weight[...] = np.clip(weight.grad, -1, 1), np.maximum(weight, 0.9)

    @jit
    def train(rows):
        for row in rows:
            ((weight * row).sum() ** 2).backward()
            ts.host_call(clip)
            optimizer.step()
            optimizer.clear_grad()

    yield train(np.ones((40, 2))), weight


@on_both
def test_a_gradient_goes_past_host_calls(jit):
    weight = ts.Parameter(np.ones(2))

    def loss_of(rows):
        total = (weight * weight).sum()
        for row in rows:
            total = total + (weight * row).sum() ** 2
            ts.host_call(abs, 1)
        return total

    @jit
    def inside(rows):
        loss = loss_of(rows)
        (found,) = ts.grad([loss], [weight], retain_graph=True)
        loss.backward()
        return found

    @jit
    def from_before_the_loop(n):
        square = (weight * weight).sum()
        for _ in range(n):
            ts.host_call(abs, 1)
            (square + weight.sum()).backward(retain_graph=True)

    rows = np.arange(80.0).reshape(40, 2)
    yield inside(rows), weight.grad
    jit(loss_of)(rows).backward()
    yield weight.grad
    from_before_the_loop(np.int64(3))
    yield weight.grad


@on_both
def test_it_calls_the_converted_function_again(jit):
    state, log, cells = SimpleNamespace(depth=0, calls=0), [], np.zeros(4)

    def again():
        if state.depth < 3:
            visit(np.float64(state.depth))

    @jit
    def visit(x):
        state.depth += 1
        state.calls += 1
        cells[state.depth] += x + 1
        log.append(state.depth)
        ts.host_call(again)
        log.append(state.calls + cells.sum())
        state.depth -= 1

    visit(np.float64(5))
    yield vars(state), log, cells


@on_both
def test_the_last_write_stays(jit):
    state, table, log, cells, name = SimpleNamespace(), {"a": 0, "b": 0}, [], np.zeros(2), None

    def reset():
        nonlocal name
        state.last, table["a"], table["c"], name, cells[0] = None, "host", 1, "host", -1
        log.clear()

    @jit
    def run(x):
        nonlocal name
        for k in range(40):
            state.last, table["a"], name, cells[0] = x * k, k, "function", k
            log.append(k)
            if k % 2 == x[0]:
                ts.host_call(reset)
        table["b"] = 2

    for x in (0.0, 1.0):
        run(np.full(2, x))
        yield vars(state), table, log, cells, name


@on_both
def test_a_write_on_another_path_stores_nothing(jit):
    state = SimpleNamespace(flag=False, out=None)

    def change():
        state.flag, state.out = True, np.full(2, 7.0)

    @jit
    def run(x):
        state.out = y = x * 2
        ts.host_call(change)
        ts.host_call(change)
        if x[0] > 0:
            state.flag = False
        return y + 1

    yield run(-np.ones(2)), vars(state)


@on_both
def test_it_may_change_what_is_not_read_afterwards(jit):
    state = SimpleNamespace(mode="a", data=np.ones(2))

    def change(log):
        state.mode, state.data = state.mode + "a", np.ones(3)
        state.events.append(1)
        log.append(2)

    @jit
    def run(log):
        y, state.events = state.data * len(state.mode), []
        for _ in range(40):
            ts.host_call(change, log)
        return y

    yield run(log := []), log, vars(state)


@on_both
def test_a_constant_that_is_needed_leaves_other_numbers_free(jit):
    state = SimpleNamespace(which=1, plots=False, stop=False)

    @jit
    def run(x):
        while not state.stop:
            x = x + 1
            ts.host_call(lambda top: setattr(state, "stop", bool(top > 50)), x.max())
            x = x.reshape((-1,) + (1,) * state.which).ravel()
            if state.plots:
                open("plot")  # noqa: SIM115
        return x

    yield run(np.ones(2))


@on_both
def test_an_error_stores_nothing_twice_and_undoes_nothing(jit):
    state, log, cells = SimpleNamespace(), [], np.zeros(2)

    def check(k, last):
        state.step, cells[0] = "host", -1
        if k == last:
            raise KeyError(k)

    @jit
    def run(x, last):
        for k in range(40):
            state.step, cells[:] = k, cells + 1
            log.append(k)
            ts.host_call(check, k, last)
            log.append(x[k])

    for size, last in ((50, 3), (3, 50)):
        yield outcome(run, np.arange(size), np.int64(last)), vars(state), log, cells


@on_both
def test_a_handler_sees_what_the_call_changed_before_it_failed(jit):
    state, cells = SimpleNamespace(tries=0), np.zeros(2)

    def fetch():
        state.tries += 1
        cells[0] += 1
        if state.tries % 3:
            raise OSError
        return np.ones(state.tries)

    @jit
    def run(n):
        total = 0.0
        for _ in range(n):
            try:
                total += ts.host_call(fetch, returns=ts.InputSpec([None], "float64")).sum()
            except OSError:
                cells[1] += cells[0] * state.tries
        return total

    yield run(np.int64(7)), cells


@on_both
def test_a_call_inside_a_recursion(jit):
    state, cells, seen = SimpleNamespace(calls=0, stop=False), np.zeros(2), []

    def look():
        seen.append((state.calls, cells[0]))
        cells[1] += 1
        state.stop = state.calls > 11

    def walk(n):
        state.calls += 1
        cells[0] += n
        ts.host_call(look)
        return cells[1] if n < 2 or state.stop else walk(n - 1) + walk(n - 2) + cells[1]

    yield jit(walk)(np.int64(8)), seen, cells


# What is an error

CHANGES = {
    "rebound `state.data`": (lambda s: setattr(s, "data", np.ones(2)), lambda s: s.data.sum()),
    "rebound `state.name`": (lambda s: setattr(s, "name", "b"), lambda s: len(s.name)),
    "rebound `state.best`": (lambda s: setattr(s, "best", 1.0), lambda s: s.best is None),
    "int to float, the type of `state.count`": (lambda s: setattr(s, "count", 0.5), lambda s: s.count),
    "int to NoneType": (lambda s: setattr(s, "count", None), lambda s: s.count is None),
    "deleted `state.count`": (lambda s: delattr(s, "count"), lambda s: s.count),
    "rebound `state.count`": (lambda s: setattr(s, "count", 2), lambda s: np.ones((2,) * s.count)),
    "the items of `state.items`": (lambda s: s.items.append(1), lambda s: len(s.items)),
    "changed `state.made` in place": (lambda s: s.made.append(1), lambda s: len(s.made)),
    "rebound `state.logs": (lambda s: s.logs.update(loss=[]), lambda s: s.logs["loss"].append(1)),
    "added an attribute": (lambda s: setattr(s, "other", 1), lambda s: len(vars(s))),
}


@pytest.mark.parametrize("message", CHANGES)
def test_another_change_that_later_code_would_see_is_an_error(jit, message):
    change, use = CHANGES[message]

    @jit
    def run(state):
        state.made = []
        ts.host_call(change, state)
        return use(state)

    with pytest.raises(ts.UnsupportedError, match=message) as caught:
        run(SimpleNamespace(data=np.zeros(2), name="a", best=None, count=1, items=[0], logs={"loss": []}))
    assert "ts.host_call(change, state)" in str(caught.value) and caught.value.cure


class Idle:
    def rate(self, base=1.0):
        return base


class Busy(Idle):
    pass


def _held_in_a_list(state):
    state.made.append(y := state.data * 2)
    return y


def _no_longer_stored(state):
    y = state.best = state.data * 2
    ts.host_call(lambda: state.items.append(state.best))
    state.best = None
    return y


HIDDEN_CHANGES = {
    "the class of `state.mode`": (lambda s: setattr(s.mode, "__class__", Busy), lambda s: s.mode.rate()),
    "__dict__": (lambda s: setattr(s.mode, "__dict__", {"rate": float}), lambda s: s.mode.rate()),
    "__code__": (lambda s: setattr(s.scale, "__code__", Idle.rate.__code__), lambda s: s.scale()),
    "__defaults__": (lambda s: setattr(s.scale, "__defaults__", (3,)), lambda s: s.scale()),
    "rebound `numpy.cbrt`": (lambda s: setattr(np, "cbrt", np.sqrt), lambda s: np.cbrt(s.data)),
    "the shape or the dtype": (lambda s: s.data.resize((2, 1), refcheck=False), lambda s: s.data.ndim),
    "the items of `state.queue`": (lambda s: s.queue.move_to_end("a"), lambda s: list(s.queue)),
    "whether a gradient": (lambda s: setattr(s.weight, "stop_gradient", True), lambda s: s.weight.stop_gradient),
    "np.geterr": (lambda s: np.seterr(divide="raise"), lambda s: 1 / s.data),
    "`state.made` in place": (lambda s: s.made[-1].fill(1), None, _held_in_a_list),
    "`state.best` in place": (lambda s: s.items[-1].fill(1), None, _no_longer_stored),
}


@pytest.mark.parametrize("message", HIDDEN_CHANGES)
def test_a_change_that_rebinds_no_variable_is_an_error(message, monkeypatch):
    change, use, make = (*HIDDEN_CHANGES[message], None)[:3]
    monkeypatch.setattr(np, "cbrt", np.cbrt)
    state = SimpleNamespace(data=np.zeros(2), mode=Idle(), scale=lambda k=2: k, made=[], items=[], best=None)
    state.queue, state.weight = collections.OrderedDict(a=1, b=2), ts.Parameter(np.ones(1))

    @ts.to_static(backend="numpy")
    def run(state):
        made = make(state) if make else None
        ts.host_call(change, state)
        return use(state) if use else made

    with np.errstate(), pytest.raises(ts.UnsupportedError, match=message):
        run(state)


@on_both
def test_a_change_shows_through_views_that_cannot_be_written(jit):
    data = np.zeros(3)
    locked, spread = data[:], np.broadcast_to(data, (2, 3))
    locked.flags.writeable = False

    @jit
    def run(count):
        total = locked * spread
        for _ in range(count):
            ts.host_call(lambda: np.add(data, 1, out=data))
            total += locked * spread
        return total

    yield run(np.int64(3))


@on_both
def test_custom_ops_hooks_and_log_handlers_are_barriers(jit):
    state, logger = SimpleNamespace(scale=1.0, calls=0, data=np.ones(1)), logging.Logger("barriers")
    logger.addFilter(lambda record: np.add(state.data, 1, out=state.data) is None)

    def count(_):
        state.calls += 100

    @ts.custom_op
    def scaled(x):
        state.calls += 1
        if x[0] > 50:
            raise ValueError("too large")
        return x * state.scale

    @scaled.backward
    def scaled_grad(out_grad):
        state.data[0] += 10
        return out_grad * state.scale

    @jit
    def run(x):
        state.scale, before = 2.0, state.data * 2
        logger.error("starting")
        y = scaled(x * (state.data * 2))
        y.register_hook(count)
        y.sum().backward()
        try:
            scaled(y * 100)
        except ValueError:
            return before, x.grad, state.data * 2, state.calls

    yield run(ts.Parameter(np.ones(1)))


@on_both
def test_changes_to_keywords_and_caches_and_the_grad_mode(jit):
    state, seen, weight = SimpleNamespace(rate=1.0), [], ts.Parameter(np.ones(1))
    rate = functools.cache(lambda: state.rate)
    shifted = functools.partial(lambda x, *, by, scale=1.0: scale * x + by, by=1.0)

    def change():
        state.rate, shifted.keywords["by"], shifted.func.__kwdefaults__["scale"] = 2.0, 3.0, 5.0
        rate.cache_clear()
        seen.append((weight * 2).stop_gradient)

    @jit
    def run(x):
        before = shifted(x) * rate()
        with ts.no_grad():
            ts.host_call(change)
        return before, shifted(x) * rate()

    yield run(np.ones(1)), seen


def test_a_change_is_an_error_if_the_next_iteration_would_see_it(jit):
    queue = ["a"]

    @jit
    def run():
        for item in queue:
            ts.host_call(lambda item: queue.append("b") if item == "a" else None, item)

    with pytest.raises(ts.UnsupportedError, match="the items of `queue`"):
        run()


def test_a_change_to_a_local_variable_is_an_error(jit):
    @jit
    def run():
        stop = False

        def callback():
            nonlocal stop
            stop = True

        ts.host_call(callback)
        return stop

    with pytest.raises(ts.UnsupportedError, match="only a copy"):
        run()


@on_both
def test_a_list_of_run_time_length_reaches_the_host_as_tensors(jit):
    seen = []

    @jit
    def run(x, n):
        ts.host_call(lambda items: seen.extend(map(type, items)), [x * i for i in range(n)])

    run(ts.to_tensor(np.ones(2)), np.int64(2))
    yield [cls is ts.Tensor for cls in seen]


@pytest.mark.parametrize("caught", [ValueError, KeyboardInterrupt])
def test_a_handler_in_a_generator_refuses_a_host_call(caught):
    def items(x):
        try:
            yield ts.host_call(len, x)
        except caught:
            yield None

    with pytest.raises(ts.UnsupportedError, match="would catch it"):
        ts.to_static(lambda x: list(items(x)))(np.ones(2))
