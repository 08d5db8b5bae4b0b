"""Handlers, recursion and the writes before an error, in a loaded program: called directly, and inlined in another."""

import signal
import sys

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, outcome
from tostatic_runtime.ir import CALLER, LandingPad
from tostatic_runtime.ir.exits import covers
from tostatic_runtime.passes import optimize

GOOD, BAD = np.arange(40) % 4, np.r_[np.arange(37) % 4, 9, 0, 1]


class Diverged(ArithmeticError):
    pass


class Both(ValueError, KeyError):
    pass


def spread(x, log, places):
    log.append("start")
    for place in places:
        x[0] += 1
        x[place] *= 0.5
        log.append(x[0])
    return x.sum()


def cleaned_up(x, log, places):
    try:
        for place in places:
            x[place] += 1
    finally:
        x[1] = -x.sum()
        log.append(x[1:])
        print("done")
    return x[0]


def writes_only_to_fail(x, log, places):
    if places.max() > 3:
        x[0] = 7
        log.append(1)
        raise IndexError("too far")
    return x[0]


def handled(x, log, places):
    total, last = 0.0, None
    for place in places:
        try:
            total = total + x[place] * (1 / int(place))
        except (ZeroDivisionError, IndexError) as error:
            x[0] += 1
            last = error
    print(f"{type(last).__name__}: {last}")
    if isinstance(last, IndexError) or places[-1] == 1:
        raise last
    return total


def own_class(x, log, places):
    try:
        if places.max() > 3:
            raise Diverged(f"at {places.max()}")
        return np.fft.rfft(x).real[1] / int(places[0])
    except Diverged as error:
        print(type(error).__name__, error, str(error))
        return x[0]


def described(x, log, places):
    try:
        return f"{x[places].sum()}", None
    except IndexError as error:
        return f"{type(error).__name__}: {error}", error


FUNCTIONS = [spread, cleaned_up, writes_only_to_fail, handled, own_class, described]


def steps_of(fn):
    for places in (GOOD, BAD):
        yield outcome(fn, x := X.copy(), log := [], places), x, log


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_a_loaded_program_does_what_its_source_does(fn, reloaded, backend):
    loaded = reloaded(fn, input_spec=[X, [], GOOD], backend=backend)
    assert_same_steps(lambda jit: steps_of(jit(fn)), lambda _: loaded)


def plain_caller(callee):
    def caller(x, log, places):
        x[3] = 5
        return [callee(x, log, places)]

    return caller


def catching_caller(callee):
    def caller(x, log, places):
        y, seen = x * 2, []
        try:
            x[2] = 3
            total = callee(y, seen, places)
        except IndexError as error:
            print(error, len(seen))
            total = y.sum()
        finally:
            x[0] = y[0]
        return total

    return caller


@pytest.mark.parametrize("caller_of", [plain_caller, catching_caller])
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_a_loaded_program_in_a_converted_function(fn, caller_of, reloaded):
    static = ts.to_static(caller_of(reloaded(fn, input_spec=[X, [], GOOD])), backend="numpy")
    assert_same_steps(lambda jit: steps_of(jit(caller_of(fn))), lambda _: static)


def test_a_caller_of_a_loaded_program_is_saved_again(reloaded, backend):
    again = reloaded(
        catching_caller(reloaded(handled, input_spec=[X, [], GOOD])), input_spec=[X, [], GOOD], backend=backend
    )
    assert_same_steps(lambda jit: steps_of(jit(catching_caller(handled))), lambda _: again)


def test_a_node_that_must_fail_on_the_sizes_of_the_caller(reloaded):
    def fn(x):
        try:
            return x[5] if x[0] > 0 else x[0]
        except IndexError:
            return x.sum()

    loaded = reloaded(fn, input_spec=[ts.InputSpec([None], "float64")])
    static = ts.to_static(lambda x: loaded(x), backend="numpy")
    assert [static(X), static(-X)] == [fn(X), fn(-X)]


class Counter(ts.nn.Layer):
    def __init__(self):
        self.weight = ts.Parameter(X)
        self.register_buffer("seen", np.zeros(4))

    def forward(self, places):
        for place in places:
            self.seen[place] += 1
        return (self.weight * self.seen).sum()


def test_the_state_of_a_layer_keeps_its_writes(reloaded, backend):
    layer = Counter()
    loaded = reloaded(layer, input_spec=[GOOD], backend=backend)
    assert outcome(layer, BAD) is outcome(loaded, BAD) is outcome(ts.to_static(lambda x: loaded(x)), BAD) is IndexError
    assert loaded.state_dict()["seen"].tolist() == (2 * layer.seen).tolist()


def test_what_an_exit_stores_has_the_class_of_its_path(reloaded):
    def fn(x, y, log, i):
        log.append(x * 2 if i % 2 else y * 3)
        return x[i]

    def steps(jit):
        run = jit(fn)
        for x, y in [(X, X), (ts.to_tensor(X), X), (X, ts.to_tensor(X))]:
            yield from ((outcome(run, x, y, log := [], np.array(i)), log) for i in (8, 9))

    assert_same_steps(steps, lambda fn: reloaded(fn, input_spec=[X, X, [], np.array(0)]))


def test_ctrl_c_keeps_the_progress(reloaded, backend):
    def simulate(u):
        while u[0] >= 0:
            u += 1

    loaded, u = reloaded(simulate, input_spec=[X], backend=backend), np.zeros(4)
    loaded(-np.ones(4))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            loaded(u)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert u[0] > 0 and len(set(u)) == 1


STATE = {"busy": False}


def busy(x, i):
    x[0], STATE["busy"] = 1, True
    y = x[i]
    STATE["busy"] = False
    return y


class Reporter:
    def __enter__(self):
        pass

    def __exit__(self, cls, error, traceback):
        if error is not None:
            ts.host_call(print, "failed")


def reported(x, i):
    with Reporter():
        x[0] = 1
        return x[i]


@pytest.mark.parametrize(("fn", "reason"), [(busy, "changes `STATE"), (reported, "host call of `print`")])
def test_an_exit_that_a_file_cannot_hold_is_refused_when_it_is_taken(fn, reason, reloaded):
    loaded = reloaded(fn, input_spec=[X, np.array(0)])
    assert loaded(X.copy(), np.array(2)) == X[2]
    with pytest.raises(ts.UnsupportedError, match=f"IndexError: index 9 .*{reason}") as caught:
        loaded(x := X.copy(), np.array(9))
    assert caught.value.cure and x[0] == 1


@ts.custom_op(name="saved_exits_root")
def root(x):
    if x.min() < 0:
        raise Diverged
    return np.sqrt(x)


def test_a_handler_for_a_class_that_a_custom_op_may_raise(reloaded):
    def catching(cls):
        def fn(x):
            try:
                return root(x)
            except cls:
                return x

        return fn

    assert reloaded(catching((Diverged, ArithmeticError)), abs(X))(X).tolist() == X.tolist()
    with pytest.raises(ts.UnsupportedError, match="tells a `Diverged` from a `ArithmeticError`") as caught:
        reloaded(catching(Diverged), abs(X))
    assert caught.value.source.function == "fn"


def test_a_cleanup_that_would_mistake_a_class_is_refused(reloaded):
    def fn(x, i):
        try:
            if x[i] < 0:
                raise Both("negative")
        finally:
            print(isinstance(sys.exception(), KeyError))

    with pytest.raises(ts.UnsupportedError, match="tells a `Both` from a `ValueError`"):
        reloaded(fn, input_spec=[X, np.array(0)])


def test_a_check_that_only_the_loader_makes_keeps_no_array_alive(reloaded):
    def fn(x, places):
        x[0] = 1
        return ts.value_and_grad(lambda y: sum(y[place] ** 3 for place in places))(x * 2)

    program = optimize(reloaded(fn, input_spec=[X, GOOD]).programs[0])
    last = [pad for node, pad in covers(program.body) if node.errors][-1]
    assert LandingPad(last).label == CALLER and not LandingPad(last).body.yields


def integral(p):
    def f(t):
        return np.exp(-p[0] * t * t) * np.cos(p[1] * t)

    def halve(a, b, whole):
        middle = (a + b) / 2
        left, right = (middle - a) * (f(a) + f(middle)) / 2, (b - middle) * (f(middle) + f(b)) / 2
        return left + right if abs(left + right - whole) < 1e-3 else halve(a, middle, left) + halve(middle, b, right)

    return halve(0.0, 2.0, 10.0)


P = np.array([1.0, 3.0])


def test_recursion_and_its_gradient(reloaded, backend):
    loaded, (value, gradient) = reloaded(integral, input_spec=[P], backend=backend), ts.value_and_grad(integral)(P)
    assert loaded.programs[0].functions and type(loaded(P)) is type(value) and loaded(P) == pytest.approx(value)
    loaded(p := ts.to_tensor(P, stop_gradient=False)).backward()
    np.testing.assert_allclose(p.grad.numpy(), gradient)


def test_recursion_inlined_and_a_saved_gradient(reloaded):
    loaded, expected = reloaded(integral, input_spec=[P]), ts.value_and_grad(integral)(P)
    assert type(ts.to_static(lambda p: loaded(p), backend="numpy")(P)) is np.float64
    for found in (ts.to_static(ts.value_and_grad(loaded), backend="numpy"), reloaded(ts.value_and_grad(integral), P)):
        np.testing.assert_allclose(np.hstack(found(P)), np.hstack(expected))


def test_recursion_that_writes_and_fails(reloaded, backend):
    def walk(links, seen, i):
        seen[i] += 1
        return 0 if links[i] < 0 else 1 + walk(links, seen, links[i])

    def steps(jit):
        run = jit(walk)
        for links in ([1, 2, -1], [2, 0, 7]):
            yield outcome(run, np.array(links), seen := np.zeros(3), np.int64(0)), seen

    spec = [np.zeros(3, int), np.zeros(3), np.int64(0)]
    assert_same_steps(steps, lambda fn: reloaded(fn, input_spec=spec, backend=backend))


def test_endless_recursion(reloaded, backend):
    def down(x):
        return 1 + down(x - 1) if x != 0 else 0

    loaded = reloaded(down, input_spec=[np.array(0.0)], backend=backend)
    assert outcome(loaded, np.array(0.5)) is RecursionError and loaded(np.array(200.0)) == 200
