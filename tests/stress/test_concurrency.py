"""Threads, forks and pools of processes."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tostatic as ts
from stress.processes import in_own_process
from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.execute import compiled

W = ts.Parameter(np.random.default_rng(0).normal(size=(4, 4)))
LARGE = np.random.default_rng(0).random(2**19)


def settle(x):
    while np.abs(x).max() > 0.1:
        x = np.tanh(x @ W) / 8
    return (x * x).sum()


@ts.to_static
def waves(x):
    return np.sin(x).sum()


class Scaler:
    def __init__(self, scale):
        self.scale = np.array(scale)

    @ts.to_static
    def apply(self, x):
        return x * self.scale


def rows(k, count=3):
    return np.random.default_rng(k).normal(size=(count, 4))


def outcome(fn, x, with_gradients):
    if with_gradients:
        return ts.grad(fn(x), [W])[0].numpy()
    with ts.no_grad():
        return fn(x).numpy()


def assert_threads_agree(static, plain, argument, with_gradients):
    """Eight threads make the first call at once, and twenty more."""
    start = threading.Barrier(8)

    def work(k):
        start.wait()
        return [outcome(static, argument(k), with_gradients(k)) for _ in range(21)]

    with ThreadPoolExecutor(8) as pool:
        for k, found in enumerate(pool.map(work, range(8))):
            np.testing.assert_allclose(found, [outcome(plain, argument(k), with_gradients(k))] * 21, atol=1e-14)


@pytest.fixture
def compilations(monkeypatch):
    names, original = [], compiled.compile_program
    monkeypatch.setattr(compiled, "compile_program", lambda *args: names.append(args[0].name) or original(*args))
    return names


@pytest.mark.parametrize("with_gradients", [False, True])
def test_eight_threads_share_one_compilation(with_gradients, backend, compilations):
    static = ts.to_static(settle, backend=backend)
    assert_threads_agree(static, settle, rows, lambda k: with_gradients)
    assert len(static.programs) == 1
    assert compilations == ["settle", "settle_backward"][: 1 + with_gradients]


def test_threads_differ_in_sizes_and_in_wanting_gradients():
    static = ts.to_static(settle)
    assert_threads_agree(static, settle, lambda k: rows(k, k + 2), lambda k: k % 2)
    assert len(static.programs) <= 4


def test_threads_share_a_loaded_program(tmp_path, compilations):
    ts.save(ts.to_static(settle), tmp_path / "settle.tsp", [ts.InputSpec([None, 4], "float64")])
    assert_threads_agree(ts.load(tmp_path / "settle.tsp"), settle, lambda k: rows(k, k + 1), lambda k: False)
    assert len(compilations) == 1


def test_threads_call_converted_functions_from_within_others():
    inner, hosted = ts.to_static(settle), ts.to_static(lambda x: x.sum())

    def outer(x):
        return inner(x) * ts.host_call(hosted, x, returns=ts.InputSpec([], "float64"))

    assert_threads_agree(ts.to_static(outer), outer, rows, lambda k: True)


def test_threads_add_to_one_gradient():
    weight = ts.Parameter(np.ones(50_000))
    total = ts.to_static(lambda x: (x * weight).sum())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: total(np.ones(50_000)).backward(), range(400)))
    assert (weight.grad.numpy() == 400).all()


def products_on_a_small_stack():
    a = np.random.default_rng(0).random((300, 300))

    def products(a):
        return a.T @ a.T, a[:20, :20] @ a[:20, :20].T, a @ a[:, :3]

    threading.stack_size(256 * 1024)
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(ts.to_static(products), a).result()
    assert all(map(np.allclose, found, products(a)))


def succeeds_in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(not check())
    return os.waitpid(child, 0)[1] == 0


def fork_at_awkward_moments():
    expected = waves(LARGE)  # which starts the pool
    assert succeeds_in_child(lambda: waves(LARGE) == expected and succeeds_in_child(lambda: waves(LARGE) == expected))
    for module, name in [(ts.capture.capture, "_run"), (compiled, "split"), (linking, "_link")]:
        static, original, reached = ts.to_static(settle), getattr(module, name), threading.Event()

        def slowly(*args, original=original, reached=reached):
            reached.set()
            time.sleep(0.05)
            return original(*args)

        def is_right(static=static):
            return np.allclose(outcome(static, rows(0), True), outcome(settle, rows(0), True))

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
            patch.setattr(module, name, slowly)
            in_thread = pool.submit(is_right)
            assert reached.wait(100) and succeeds_in_child(is_right) and in_thread.result()


def process_pools():
    layer = ts.to_static(ts.nn.Linear(4, 2))
    x, expected = rows(0).astype("f4"), waves(LARGE)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1 + (method == "fork")) as pool:
            assert pool.map(waves, [LARGE] * 3) == [expected] * 3
            np.testing.assert_array_equal(pool.apply(Scaler(3.0).apply, [x]), x * np.array(3.0))
            np.testing.assert_allclose(pool.apply(ts.to_static(np.tanh), [x]), np.tanh(x), 1e-6)
            np.testing.assert_allclose(pool.apply(forward, [layer, x]), forward(layer, x), 1e-6)


def forward(layer, x):
    return layer(x).numpy()


def idle_workers():
    waves(LARGE)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.parametrize("scenario", [products_on_a_small_stack, fork_at_awkward_moments, process_pools, idle_workers])
def test_in_a_process_of_its_own(scenario):
    in_own_process(scenario, TOSTATIC_NUM_THREADS="3")


def test_a_converted_function_pickles_after_it_has_run():
    static = ts.to_static(settle, backend="numpy")
    expected = static(rows(0)).item()
    assert pickle.loads(pickle.dumps(static))(rows(0)).item() == expected
    assert pickle.loads(pickle.dumps(waves)) is waves
