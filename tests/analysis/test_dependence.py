"""The dependence test against brute force, and the loops that it has to tell apart."""

import contextlib
import itertools
import random
from collections import defaultdict

import numpy as np
import pytest

from tostatic_runtime.analysis.dependence import DependenceKind, DependenceTest
from tostatic_runtime.analysis.nesting import Nesting
from tostatic_runtime.ir import FLOAT, INT, WHILE, Kind, Loop, active, array, sizes, view_of
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.effects import print_
from tostatic_runtime.ops.primitives.indexing import SLOT, index, key_operands, numpy_key, update
from tostatic_runtime.ops.staging.symbolic import Symbolic, trace

FLOW, ANTI, OUTPUT, RECURRENCE, CONTROL, EFFECT = DependenceKind
SQUARE = array(FLOAT, (sizes.fresh(),) * 2)


def keyed(entries):
    """A key and its operands, from integers, staged integers and `(start, stop, step)` triples of them."""
    operands = []

    def spelt(entry):
        if isinstance(entry, Symbolic):
            operands.append(entry)
            return SLOT
        return tuple(map(spelt, entry)) if type(entry) is tuple else entry

    return spelt(entries), operands


def read(y, *entries):
    key, operands = keyed(entries)
    return index(y, *operands, key=key)


def write(y, new, *entries):
    key, operands = keyed(entries)
    return update(y, new, *operands, key=key)


def repeat(count, y, step):
    return active.tracer.repeat(count, [y], lambda i, y: [step(i, y)])[0]


def loops_of(program):
    return [Loop(node) for node in program.body.walk() if node.op is WHILE]


def kinds(fn):
    """For each loop, from the outermost inwards."""
    program = trace(fn, [SQUARE])
    test = DependenceTest(Nesting([program.body]))
    return [{found.kind for found in test.carried_by(loop)} for loop in loops_of(program)]


def as_numpy(i):
    return cast(i, dtype=INT, kind=Kind.SCALAR)


BODIES = {
    "its own element": (lambda y, i, j, n: write(y, read(y, i, j), i, j), set(), set()),
    "the row above": (lambda y, i, j, n: write(y, read(y, i, j), i + 1, j), {FLOW}, set()),
    "the next column": (lambda y, i, j, n: write(y, read(y, i, j + 1), i, j), set(), {ANTI}),
    "a sum along a row": (lambda y, i, j, n: write(y, read(y, i, 0), i, 0), set(), {FLOW, ANTI, OUTPUT}),
    "odd from even": (lambda y, i, j, n: write(y, read(y, i, 2 * j), i, 2 * j + 1), set(), set()),
    "from the far end": (lambda y, i, j, n: write(y, 0.0, -1 - i, n - 1 - j), set(), set()),
    "a flat position": (lambda y, i, j, n: write(y, 0.0, 0, i * n + j), set(), set()),
    "NumPy's integers": (lambda y, i, j, n: write(y, 0.0, as_numpy(i) + 1, as_numpy(j) * 3), set(), set()),
    "a product that wraps": (lambda y, i, j, n: write(y, 0.0, i, as_numpy(j) * 2**62 * 4), set(), {OUTPUT}),
    "all of the array": (lambda y, i, j, n: write(y, np.sum(y), i, j), {FLOW}, {FLOW}),
    "only its size": (lambda y, i, j, n: write(y, y.shape[0], i, j), set(), set()),
    "a new array": (lambda y, i, j, n: y + 1.0, {RECURRENCE}, {RECURRENCE}),
    "a print": (lambda y, i, j, n: print_(template=(), stream="stdout", flush=False) or y, {EFFECT}, {EFFECT}),
}


@pytest.mark.parametrize(("body", "outer", "inner"), BODIES.values(), ids=BODIES)
def test_loops_that_must_be_told_apart(body, outer, inner):
    def nest(y):
        n = y.shape[0]
        return repeat(n, y, lambda i, y: repeat(n, y, lambda j, y: body(y, i, j, n)))

    assert kinds(nest) == [outer, inner]


def test_an_induction_variable_is_no_dependence():
    def strided(y):
        return active.tracer.repeat(y.shape[0], [y, 1], lambda i, y, k: [write(y, read(y, 0, 0), k, 0), k + 2])[0]

    assert kinds(strided) == [set()]


def test_a_loop_that_may_end_early_has_a_control_dependence():
    def searching(y):
        builder = active.tracer
        builder.loop(builder.const(9), builder.const(True), [], lambda i: [(read(y, Symbolic(i), 0) > 0).value])
        return y

    assert kinds(searching) == [{CONTROL}]


def test_a_copy_that_is_written_to_on_the_side_reads_the_whole_array():
    def side(i, y):
        return write(y, read(write(y, 1.0, i, 0), 0, 1), i, 1)

    assert kinds(lambda y: repeat(y.shape[0], y, side)) == [{FLOW}]


def random_nest(rng, y):
    """Loops and branches that copy parts of `y` to other parts, at positions made of indices and counters."""

    def number(names):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        forms = [lambda: a] * 6 + [lambda: a + rng.choice([1, 2, -1])] * 3
        forms += [lambda: -1 - a, lambda: b - a, lambda: a + b, lambda: 2 * a + rng.choice([0, 1]), lambda: a // 2]
        forms += [lambda: np.maximum(a - 1, 0), lambda: np.minimum(a, b), lambda: rng.choice([0, -1])]
        return rng.choice(forms)()

    def entry(names):
        if rng.random() < 0.75:
            return number(names)
        return rng.choice([None, number(names)]), rng.choice([None, number(names)]), rng.choice([None, None, 2, -1])

    def statement(y, names, depth):
        if depth == 0 or (depth < 3 and rng.random() < 0.4):
            step = rng.choice([1, 2, -1])

            def body(i, y, k):
                return block(y, [*names, k, i] if rng.random() < 0.3 else [*names, i], depth + 1), k + step

            return active.tracer.repeat(number(names), [y, rng.choice([0, 1])], body)[0]
        if depth < 3 and rng.random() < 0.2:
            return active.tracer.choose(names[-1] % 2 == 0, lambda: block(y, names, 3), lambda: y)
        return write(y, np.sum(read(y, entry(names), entry(names))), entry(names), entry(names))

    def block(y, names, depth):
        for _ in range(rng.choice([1, 1, 2])):
            y = statement(y, names, depth)
        return y

    return statement(y, [y.shape[0]], 0)


def run(block, args, values, on_access, iterations=()):
    """Computes the integers alone. Tells of each access its elements, and the iteration of each loop around it."""
    values.update(zip(block.args, args, strict=True))
    for node in block.nodes:
        operands = [values[x] for x in node.inputs]
        if node.blocks:
            steps, found, execution = view_of(node).execute(operands), None, object()
            try:
                while True:
                    inner, inner_args = steps.send(found)
                    here = [(node, execution, inner_args[0])] if node.op is WHILE else []
                    found = run(inner, inner_args, values, on_access, (*iterations, *here))
            except StopIteration as end:
                results = end.value
        elif node.op in (index, update):
            with contextlib.suppress(IndexError):
                key = numpy_key(node.attrs["key"], [values[x] for x in key_operands(node)])
                on_access(node, set(np.ravel(operands[0][key])), iterations)
            results = operands[:1]
        else:
            results = [node.op.kernel(*operands, **node.attrs) if node.output.type.dtype != FLOAT else None]
        values.update(zip(node.outputs, results, strict=True))
    return [values[x] for x in block.yields]


def actual_dependences(program, n):
    touched = defaultdict(lambda: defaultdict(set))

    def note(access, elements, iterations):
        for loop, execution, i in iterations:
            touched[loop, execution][access, i] |= elements

    run(program.body, [np.arange(n * n).reshape(n, n)], {}, note)
    for (loop, _), accesses in touched.items():
        for ((a, i), some), ((b, later), others) in itertools.product(accesses.items(), repeat=2):
            if i < later and update in (a.op, b.op) and some & others:
                yield loop, ANTI if a.op is index else FLOW if b.op is index else OUTPUT, a, b


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_no_dependence_is_missed(first):
    independent = occurring = 0
    for seed in range(first, first + 50):
        program = trace(lambda y, seed=seed: random_nest(random.Random(seed), y), [SQUARE])
        test, loops = DependenceTest(Nesting([program.body])), loops_of(program)
        found = {(loop.node, each.kind, each.source, each.sink) for loop in loops for each in test.carried_by(loop)}
        actual = {each for n in (2, 3, 5) for each in actual_dependences(program, n)}
        assert actual <= found, f"seed {seed}\n{program}"
        independent += len(loops) - len({loop for loop, *_ in found})
        occurring += len(actual)
    assert independent > 10 and occurring > 50
