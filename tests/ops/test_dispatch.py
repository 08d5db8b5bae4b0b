"""How calls find their composition or the generic op, and what is refused."""

import inspect
import math
import operator
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats

from numpy_versions import needs_numpy
from ops.harness import traced
from tostatic_runtime import ops
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.eager import Tensor
from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.ops.operands.dispatch import COMPOSITIONS
from tostatic_runtime.ops.primitives.purity import resolve


def run(fn, *args, then=None):
    return interpret(traced(fn, args, run_time_sizes=True))(*(then or args))


def test_numpy_hands_its_calls_to_a_tensor():
    x, ones = Tensor([1.0, 4.0]), np.ones(2)
    results = np.sqrt(x), ones * x, np.float64(2) * x, np.add.reduce(x), np.stack([ones, x]), np.unique(x)
    assert all(isinstance(result, Tensor) for result in results)
    ones += x
    assert ones.tolist() == [2, 5] and 4.0 in x and 3.0 not in x


def test_methods_of_a_plain_array_take_operands():
    (found,) = run(lambda x: ops.call_numpy(np.arange(3.0).dot, (x,), {}), np.ones(3))
    assert found == 3


def test_what_has_a_composition():
    assert all(map(ops.has_composition, [np.sum, np.add, np.add.at, math.sqrt, np.float32, scipy.linalg.expm]))
    assert not any(map(ops.has_composition, [np.unique, np.frexp, print, []]))


def test_scipy_is_not_imported():
    code = "import sys, tostatic_runtime.ops; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_argument_that_no_composition_handles_goes_to_numpy():
    x = np.array([3.0, 1.0, 2.0, 8.0])
    assert np.gradient(Tensor(x), edge_order=2).tolist() == np.gradient(x, edge_order=2).tolist()
    with pytest.raises(TypeError, match="nonsense"):
        ops.call_numpy(np.sum, (Tensor(x),), {"nonsense": 1})


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (operator.add, (2**62, 2**62)),
        (operator.mul, (2**32, 2**32)),
        (operator.pow, (3, 40)),
        (operator.lshift, (1, 63)),
        (operator.lshift, (-1, 200)),
        (operator.floordiv, (-(2**63), -1)),
        (operator.neg, (-(2**63),)),
        (abs, (-(2**63),)),
    ],
)
def test_a_python_int_overflows_rather_than_wraps(fn, args):
    with pytest.raises(OverflowError):
        run(fn, *args)


def test_a_power_whose_type_depends_on_its_value_says_so():
    assert run(operator.pow, 3, 39) == (3**39,)
    with pytest.raises(ValueError, match="write the base as a float"):
        run(operator.pow, 2, -1)
    with pytest.raises(ValueError, match="complex"):
        run(operator.pow, -8.0, 0.5)


def test_sizes_decide_a_comparison_while_tracing():
    def compare(x):
        n = x.shape[0]
        assert (n >= 0, n + 1 > n, n == x.shape[0], n < 0) == (True, True, True, False)
        return n > 0

    assert run(compare, np.ones(2)) == (True,)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, path: np.save(path, x), "host_call"),
        (lambda x, path: ops.call_numpy(np.random.shuffle, (x,), {}), "host_call"),
        (lambda x, path: ops.call_numpy(scipy.stats.norm.rvs, (x,), {}), "host_call"),
        (lambda x, path: ops.call_numpy(scipy.optimize.fsolve, (np.cos, x), {}), "cannot hold"),
        (lambda x, path: np.array2string(x), "not numbers"),
        (lambda x, path: np.real_if_close(x), "view"),
        (lambda x, path: np.median(x * [[1], [-1]], overwrite_input=True), "overwrite_input"),
        (lambda x, path: np.median(-x, None, None, True), "overwrite_input|writes"),
        (lambda x, path: x.view(np.int64), "astype"),
        (lambda x, path: x.strides, "memory"),
        (lambda x, path: x + np.ma.masked_less([1.0, 2.0, 3.0], 2), "MaskedArray"),
    ],
)
def test_refusals(call, words, tmp_path):
    for attempt in (lambda fn, x: fn(Tensor(x)), run):
        with pytest.raises(UnsupportedError, match=words):
            attempt(lambda x: call(x, tmp_path / "x.npy"), np.array([1.0, 2.0, 3.0]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["numpy.load", "numpy.savetxt", "numpy.ndarray.tofile", "numpy.add.at", "numpy.random.rand", "time.time"]
)
def test_a_saved_program_can_name_only_pure_functions(name):
    with pytest.raises(UnsupportedError):
        resolve(name)


def test_a_generic_result_is_checked_when_it_runs():
    with pytest.raises(UnsupportedError, match="depends on the data"):
        run(lambda x: ops.call_numpy(np.emath.sqrt, (x,), {}), np.ones(2), then=[-np.ones(2)])


@pytest.mark.parametrize("view", [np.diagonal, lambda x: np.broadcast_to(x, (2, 2, 2))])
def test_a_read_only_view_follows_its_base(view):
    x = Tensor(np.zeros((2, 2)))
    seen = view(x)
    x += 1
    assert seen.numpy().min() == 1
    with pytest.raises(ValueError, match="read-only"):
        seen[0] = 2


@needs_numpy("2.4", "some parameters have other names")
def test_compositions_name_their_parameters_as_numpy_does():
    ops.has_composition(print)  # a miss registers SciPy's
    wrong = {}
    for fn, composition in COMPOSITIONS.items():
        try:
            theirs = list(inspect.signature(fn).parameters.values())
        except ValueError:
            continue
        if isinstance(fn, np.ufunc) or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in theirs):
            continue
        ours = inspect.signature(composition.run).parameters.values()
        for position, p in enumerate(ours):
            if p.kind > p.POSITIONAL_OR_KEYWORD or position >= len(theirs):
                continue
            if theirs[position].kind is not p.POSITIONAL_ONLY and theirs[position].name not in (p.name, "self"):
                wrong[fn] = p.name
    assert not wrong
