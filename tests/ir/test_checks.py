"""Bounds checks become nodes, and only those that cannot fail are removed."""

import contextlib
import itertools
import random
from collections import Counter

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.backends.interpreter import run_block, run_kernel
from tostatic_runtime.ir import FLOAT, INT, Block, Program, Value, array, sizes, weak
from tostatic_runtime.ops.primitives.elementwise import add, less, maximum, multiply, subtract
from tostatic_runtime.ops.primitives.indexing import SLOT, bounds_check, index, update
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic
from tostatic_runtime.passes import optimize

VECTOR, MATRIX = ts.InputSpec([None], "float64"), ts.InputSpec([None, None], "float64")


def checked_ops(program):
    return Counter(node.op.name for node in program.body.walk() if node.errors)


def optimized(fn, *specs):
    static = ts.to_static(fn, input_spec=list(specs), backend="numpy")
    static(*(np.ones([3] * len(spec.shape)) for spec in specs))
    return optimize(static.programs[0])


def test_a_loop_over_an_arrays_own_indices_needs_no_check():
    def differences(a):
        total = 0.0
        for i in range(1, a.shape[0]):
            for j in range(a.shape[1]):
                total += a[i, j] * a[i - 1, -1 - j]
        return total

    assert not checked_ops(optimized(differences, MATRIX))


def test_a_check_is_made_once_even_if_its_read_is_unused():
    def f(x, y):
        total = 0.0
        for i in range(len(x)):
            y[i]
            total += x[i] * y[i]
        return total

    assert checked_ops(optimized(f, VECTOR, VECTOR)) == {"bounds_check": 1}


@pytest.mark.parametrize("i, j", [(2, 0), (-3, 0), (0, 3), (0, -4), (5, 7), (-2, -3)])
def test_errors_are_numpys_and_in_its_order(i, j, backend):
    def f(a, key):
        a[None, key[0], key[1]]
        a[key[1], -3] = 5.0
        return a

    def outcome(fn):
        try:
            return fn(np.zeros((2, 3)), np.array([i, j])).tolist()
        except IndexError as error:
            return str(error)

    static = ts.to_static(f, input_spec=[MATRIX, ts.InputSpec([2], "int64")], backend=backend)
    assert outcome(static) == outcome(f)


def random_nest(rng):
    """Some loops that read two arrays at affine indices, under branches and with early exits."""
    staging = Staging(Block([*(Value(array(FLOAT, (sizes.fresh(),))) for _ in range(2)), Value(weak(INT))]))

    def number(terms):
        total = rng.choice([0, 0, 0, -1, 1])
        for term in rng.sample(terms, rng.choice([1, 1, 1, 2])):
            total = add(total, multiply(term, rng.choice([1, 1, 1, 1, -1, 2]), weak=True), weak=True)
        return total

    def statements(indices):
        for _ in range(rng.randint(1, 3)):
            choice, terms = rng.random(), [*indices, *indices, *lengths]
            if len(indices) < 2 and choice < 0.7 - 0.3 * len(indices):
                loop(rng.choice(limits) if rng.random() < 0.7 else number(terms), indices)
            elif choice < 0.9:
                index(rng.choice(arrays), number(indices * 2 or terms), key=(SLOT,))
            else:
                taken = less(number(terms), 1, weak=True).value
                staging.branch(taken, lambda: statements(indices), lambda: [])
        return []

    def loop(limit, indices):
        def body(i):
            backwards = subtract(subtract(limit, 1, weak=True), i, weak=True)
            statements([*indices, rng.choice([Symbolic(i), backwards])])
            return [staging.lift(rng.random() < 0.8 or less(i, 0, weak=True))]

        staging.loop(maximum(limit, 0, weak=True).value, staging.lift(True), [], body)

    with staging.active():
        *arrays, n = map(Symbolic, staging.block.args)
        lengths = [*(x.shape[0] for x in arrays), n]
        limits = [n, rng.choice(lengths)]
        for _ in range(3):
            statements([])
    return Program("nest", staging.block)


def test_the_first_error_is_kept_in_random_nests():
    def first_error(program, args):
        try:
            run_block(program.body, args, {})
        except IndexError as error:
            return str(error)

    before = after = 0
    for seed in range(150):
        program = random_nest(random.Random(seed))
        quick = optimize(program)
        assert all(node.op is not index for node in quick.body.walk()), "only the checks are left to raise"
        before, after = before + checked_ops(program)["index"], after + checked_ops(quick)["bounds_check"]
        for p, q, n in itertools.product([0, 2, 7], [1, 5], [-1, 1, 3]):
            args = np.zeros(p), np.zeros(q), n
            assert first_error(quick, args) == first_error(program, args), (seed, p, q, n)
    assert after < 0.8 * before


def test_an_overflow_check_stays_unless_it_is_proved(backend):
    def f(x, n):
        total = 0
        for i in range(len(x)):
            total = int(n) + i
        return total

    static = ts.to_static(f, input_spec=[VECTOR, ts.InputSpec([], "int64")], backend=backend)
    assert static(np.zeros(2), np.array(2**63 - 2)) == 2**63 - 1
    with pytest.raises(OverflowError):
        static(np.zeros(3), np.array(2**63 - 2))


def product(a, x):
    y = np.zeros(len(a))
    for i in range(a.shape[0]):
        for j in range(1, a.shape[1]):
            y[i] += a[i, j] * x[j - 1] * x[i] + x[i] * x[i]
    return np.sum(y * y)


def triangle(a, x):
    total = np.float64(0)
    for i in range(len(x)):
        for j in range(i):
            total += a[i, j] * x[j] * x[i]
    return total


def recurrence(a, x):
    s = x[0]
    for i in range(len(x)):
        for j in range(i):
            s = np.sin(s * x[j] + a[i, j])
    return s


def captured_and_loaded(fn, path):
    slope = ts.value_and_grad(fn, argnums=(0, 1))
    static = ts.to_static(slope, input_spec=[MATRIX, VECTOR], backend="numpy", gradient_memory=np.inf)
    static(np.ones((3, 3)), np.ones(3))
    captured = static.programs[0]
    ts.save(static, path)
    return optimize(captured), optimize(ts.load(path).programs[0])


def updates(program):
    return [sum(node.op is update for node in block.nodes) for block in program.body.walk_blocks()]


@pytest.mark.parametrize("fn", [product, triangle])
def test_a_loaded_gradient_has_the_checks_and_updates_of_the_captured_one(fn, tmp_path):
    captured, loaded = captured_and_loaded(fn, tmp_path / "f.tsp")
    assert checked_ops(loaded) == checked_ops(captured) == {"bounds_check": 2}
    assert updates(loaded) == updates(captured)


def test_a_loaded_gradient_still_checks_the_reads_of_its_stacks(tmp_path):
    captured, loaded = captured_and_loaded(recurrence, tmp_path / "f.tsp")
    assert (checked_ops(loaded) - checked_ops(captured)).keys() == {"list_get", "add"}
    assert updates(loaded) == updates(captured)


def test_a_loaded_gradient_reads_nothing_out_of_range(tmp_path):
    def watched(node, operands):
        try:
            return run_kernel(node, operands)
        except IndexError:
            assert node.op is bounds_check
            raise

    _, loaded = captured_and_loaded(product, tmp_path / "f.tsp")
    ended = 0
    for m, n, k in itertools.product(range(4), repeat=3):
        with contextlib.suppress(IndexError):
            ended += bool(run_block(loaded.body, [np.ones((m, n)), np.ones(k)], {}, watched))
    assert 0 < ended < 4**3
