"""Long programs and long tapes work, and the work on them grows linearly. `benchmarks.endurance` times them."""

import collections
import functools
import itertools
import re
import sys

import numpy as np
import pytest

import tostatic as ts
from stress.long_programs import FORMS, X, branches, chain, layers
from tostatic_runtime import passes
from tostatic_runtime.backends.cpu.emit import bodies
from tostatic_runtime.backends.cpu.jit import linking


def value_and_gradient(fn):
    x = ts.to_tensor(X, stop_gradient=False)
    result = fn(x)
    return result.numpy(), ts.grad(result.sum(), [x])[0].numpy()


def assert_same_with_gradient(static, fn):
    for found, expected in zip(value_and_gradient(static), value_and_gradient(fn), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9)


def calls_made(run):
    calls = itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        run()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("form", [chain, layers])
def test_work_grows_linearly_from_capture_to_loading(form, tmp_path):
    def use(ops):
        static = ts.to_static(form(ops), backend="numpy")
        value_and_gradient(static)
        ts.save(static, tmp_path / "long.tsp")
        ts.load(tmp_path / "long.tsp", backend="numpy")(X)

    use(18)
    assert calls_made(lambda: use(216)) < 3.2 * calls_made(lambda: use(72))


def lines_run(run):
    counts = collections.Counter()

    def count(frame, event, _):
        counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return count

    sys.settrace(count)
    try:
        run()
    finally:
        sys.settrace(None)
    return counts


def returned_parameters(ops):
    parameters = [ts.Parameter(np.ones(16)) for _ in range(ops)]
    return lambda x: (functools.reduce(np.multiply, parameters, x), list(parameters))


@pytest.mark.parametrize("form", [layers, returned_parameters])
def test_no_line_of_saving_is_quadratic(form, tmp_path):
    """One such line is lost in a total, and a comprehension makes no calls."""

    def lines_to_save(ops):
        static = ts.to_static(form(ops), backend="numpy")
        static(X)
        return lines_run(lambda: ts.save(static, tmp_path / "long.tsp"))

    lines_to_save(18)
    small, large = lines_to_save(36), lines_to_save(108)
    assert large.total() < 3.2 * small.total()
    assert not {line: count for line, count in large.items() if count > 1000 + 5 * small[line]}


def test_a_program_of_20000_ops(monkeypatch):
    monkeypatch.setattr(passes, "verify_each_pass", False)
    steps = [np.negative, np.abs, np.sqrt, np.negative] * 5000

    def fn(x):
        for step in steps:
            x = step(x)
        return x

    static = ts.to_static(fn)
    np.testing.assert_array_equal(static(X), fn(X))
    assert len(static.programs[0].body.nodes) == 20_000


def in_a_loop(ops):
    body = branches(ops)

    def fn(x):
        trips = 0
        while trips < x.max() + 1:
            x, trips = body(x), trips + 1
        return x

    return fn


@pytest.mark.parametrize("form", [*FORMS, in_a_loop])
def test_llvm_is_given_long_functions_in_pieces(form, monkeypatch):
    value_and_gradient(ts.to_static(layers(6)))  # The shared routines are made at the usual size.
    for name, length in [("LONGEST_BODY", 10), ("PIECE", 20), ("_LONGEST_OPTIMISED", 100)]:
        monkeypatch.setattr(bodies, name, length)
    texts, original = [], linking.load
    monkeypatch.setattr(linking, "load", lambda module, *rest: texts.append(str(module)) or original(module, *rest))
    fn = form(36)
    assert_same_with_gradient(ts.to_static(fn), fn)
    assert all(len(re.findall(r"define .*@piece\.", text)) > 1 for text in texts)


def multiplied(x):
    return x * 1.00001


def multiplied_in_place(x):
    x *= 1.00001
    return x


@pytest.mark.parametrize(
    ("step", "count", "slope"),
    [
        (ts.to_static(multiplied), 100_000, 1.00001),
        (multiplied_in_place, 5000, 1.00001),
        (np.flip, 5000, 1),
    ],
)
def test_a_long_tape_runs_backward_and_is_freed(step, count, slope):
    x = ts.to_tensor(np.ones(2), stop_gradient=False)
    y = x * 1
    for _ in range(count):
        y = step(y)
    y[0] += 1
    y.sum().backward(retain_graph=True)  # so that all of it is still there to be freed
    del y
    np.testing.assert_allclose(x.grad.numpy(), slope**count)


def test_an_expression_too_deep_to_rewrite_is_traced(tmp_path, jit):
    path, names = tmp_path / "generated.py", {}
    path.write_text("def f(x):\n    return " + " + ".join(f"x * {k}" for k in range(600)))
    exec(compile(path.read_text(), path, "exec"), names)
    np.testing.assert_allclose(jit(names["f"])(X), names["f"](X))
