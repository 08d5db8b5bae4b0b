"""Recursion that data ends becomes a function of the program, and does what Python's does."""

import copy
import functools
import itertools

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, matches, outcome
from tostatic.capture.state.trace import Trace
from tostatic_runtime.ops.primitives.stores import first_writes
from tostatic_runtime.passes import optimize
from tostatic_runtime.passes.donation import donate

RNG = np.random.default_rng(0)
SHUFFLED = [RNG.permutation(13) * 1.0 for _ in range(2)]
COUNTS = [np.int64(0), np.int64(1), np.int64(7)]


def recurses(*calls, on_both=True):
    """One program, with a recursive function, gives and writes and prints what `fn` does."""

    def decorate(fn):
        def steps(jit):
            static = statics[jit] = jit(fn)
            for args in copy.deepcopy(calls):
                args = args if isinstance(args, tuple) else (args,)
                yield outcome(static, *args), [arg for arg in args if not isinstance(arg, np.random.Generator)]

        def test(jit):
            assert_same_steps(steps, jit)
            (program,) = statics[jit].programs
            assert any(function.is_recursive for function in program.functions)

        statics = {}
        return (lambda backend: test(functools.partial(ts.to_static, backend=backend))) if on_both else test

    return decorate


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


test_direct = recurses(*COUNTS)(fibonacci)


def is_even(n):
    return n == 0 or is_odd(n - 1)


def is_odd(n):
    return n != 0 and is_even(n - 1)


test_mutual = recurses(*COUNTS)(is_even)


@recurses(*COUNTS)
def test_two_that_call_themselves_and_each_other(n):
    step = n * 0.5

    def outer(k):
        def inner(j):
            return outer(k - 1) + step if j <= 0 else inner(j - 2) + k

        return 1 if k <= 0 else inner(k) * 2

    return outer(n)


@recurses((np.int64(2), np.int64(3)), (np.int64(0), np.int64(0)))
def test_a_call_among_the_arguments_of_another(m, n):
    def ackermann(m, n):
        if m == 0:
            return n + 1
        return ackermann(m - 1, 1) if n == 0 else ackermann(m - 1, ackermann(m, n - 1))

    return np.int64(ackermann(m, n))


@recurses(X, X * 40)
def test_defaults_keywords_and_a_tuple_result(x):
    def settle(x, depth=0, *, scale=2, **options):
        if np.abs(x).max() < options["tolerance"]:
            return x, depth
        return settle(x / scale, depth=depth + 1, **options)

    return settle(x, tolerance=1)


@recurses((np.arange(2000.0), np.float64(7)), (np.arange(2000.0), np.float64(7.5)), on_both=False)
def test_a_result_that_may_be_none(table, wanted):
    def search(part, offset):
        if len(part) == 0:
            return None
        middle = len(part) // 2
        if part[middle] == wanted:
            return offset + middle
        return (
            search(part[:middle], offset) if wanted < part[middle] else search(part[middle + 1 :], offset + middle + 1)
        )

    return search(table, 0)


def merge_sort(x):
    if len(x) < 2:
        return x
    left, right = merge_sort(x[: len(x) // 2]), merge_sort(x[len(x) // 2 :])
    merged, i = np.empty_like(x), 0
    for k in range(len(x)):
        is_left = k - i >= len(right) or (i < len(left) and left[i] <= right[k - i])
        merged[k] = left[i] if is_left else right[k - i]
        i += is_left
    return merged


test_slices_of_run_time_size = recurses(*SHUFFLED)(lambda x: merge_sort(x[x > 1]))


def fft(x):
    if len(x) == 1:
        return x
    even, odd = fft(x[::2]), fft(x[1::2])
    turned = np.exp(-2j * np.pi * np.arange(len(x) // 2) / len(x)) * odd
    return np.concatenate([even + turned, even - turned])


test_a_large_inlining_gives_way = recurses(RNG.normal(size=256) + 0j, on_both=False)(lambda x: np.abs(fft(x)))


def partition(a, low, high):
    i = low
    for j in range(low, high):
        if a[j] < a[high]:
            a[i], a[j] = a[j], a[i]
            i += 1
    a[i], a[high] = a[high], a[i]
    return i


def quicksort(a, low, high):
    if low < high:
        p = partition(a, low, high)
        quicksort(a, low, p - 1)
        quicksort(a, p + 1, high)


def sort_views(a):
    if len(a) > 1:
        p = partition(a, 0, len(a) - 1)
        sort_views(a[:p])
        sort_views(a[p + 1 :])
    return a


test_writes_to_an_argument = recurses(*SHUFFLED)(lambda a: quicksort(a, 0, len(a) - 1))
test_writes_to_views = recurses(*SHUFFLED)(sort_views)


def sort_copies(a):
    if len(a) > 1:
        left, right = a[a < a[0]], a[a > a[0]]
        sort_copies(left)
        sort_copies(right)
        a[:] = np.concatenate([left, a[:1], right])


test_writes_to_the_callers_own_array = recurses(*SHUFFLED)(sort_copies)


@recurses(*((X.copy(), -X, n) for n in COUNTS))
def test_two_arrays_that_change_places(a, b, n):
    def relax(source, target, n):
        if n > 0:
            target[1:] += source[:-1]
            relax(target, source, n - 1)
            source[0] += target[-1]

    relax(a, b, n)


@recurses(((RNG.normal(size=(6, 7)) > 0.6).astype(int), np.int64(3), np.int64(3)))
def test_a_generator_expression(grid, i, j):
    def flood(i, j):
        if not (0 <= i < len(grid) and 0 <= j < grid.shape[1]) or grid[i, j] != 0:
            return 0
        grid[i, j] = 2
        return 1 + sum(flood(i + di, j + dj) for di, dj in [(0, 1), (1, 0), (0, -1), (-1, 0)])

    return flood(i, j)


@recurses(*SHUFFLED)
def test_lists_as_arguments_and_results(x):
    def ordered(items):
        if len(items) < 2:
            return items
        return ordered([y for y in items if y < items[0]]) + [items[0]] + ordered([y for y in items if y > items[0]])

    return ordered(x.tolist())


@recurses(np.int64(0), np.int64(4), on_both=False)
def test_backtracking(n):
    found, path, visits = [], [], 0

    def place(row):
        nonlocal visits
        visits += 1
        if row == n:
            found.append(path[:])
            return
        for column in range(n):
            if all(column != c and abs(column - c) != row - r for r, c in enumerate(path)):
                path.append(column)
                place(row + 1)
                path.pop()

    place(0)
    return found, path, visits


@recurses((np.int64(3), [1.0]))
def test_prints_and_a_list_from_outside(n, moves):
    def hanoi(n, source, target, spare):
        if n > 0:
            hanoi(n - 1, source, spare, target)
            print("move", n, "from", source, "to", target)
            moves.append(n * 1.5)
            hanoi(n - 1, spare, target, source)

    hanoi(n, "a", "b", "c")


@recurses(*((np.random.default_rng(seed), X) for seed in range(3)))
def test_draws_keep_their_order(rng, x):
    def family(rng, chance):
        return rng.normal() + sum(family(rng, chance * 0.7) for _ in range(2) if rng.random() < chance)

    return family(rng, x[0] + 0.4), rng.random()


@recurses(*COUNTS)
def test_a_generator_made_inside_and_a_lambda(n):
    rng = np.random.default_rng(1)
    walk = lambda k: 0.0 if k == 0 else rng.random() - walk(k - 1)  # noqa: E731
    return walk(n)


@recurses(*COUNTS)
def test_a_result_that_is_the_argument_on_some_paths(n):
    def halved(x, n):
        return x if n == 0 else halved(x / 2, n - 1)

    first = np.ones(3)
    second = halved(first, n)
    second[0] = 5
    return first, second, first is second


@recurses(*COUNTS)
def test_a_write_to_an_older_array_reaches_the_callers_alias(n):
    shared = np.zeros(2)

    def visit(k):
        if k <= 0:
            return 0.0
        seen = shared if k % 2 else np.ones(2)
        below = visit(k - 1)
        shared[0] += 1
        return below + seen[0]

    return float(visit(n)), shared


class Tally:
    def __init__(self):
        self.total, self.best = 0, None

    def add(self, x):
        if len(x) > 1:
            self.add(x[: len(x) // 2])
            self.add(x[len(x) // 2 :])
        elif self.best is None or x[0] > self.best:
            self.total, self.best = self.total + x[0], x[0]


@recurses(*SHUFFLED)
def test_a_method_that_sets_attributes(x):
    tally = Tally()
    tally.add(x[x > 2])
    return tally.total, tally.best


@recurses(*COUNTS)
def test_a_write_to_the_callers_own_list_and_object(n):
    def count(k, out, tally):
        tally.total += 1
        if k > 0:
            inner, own = [], Tally()
            count(k - 1, inner, own)
            out.append(len(inner) + sum(inner) + own.total)

    count(n, out := [], tally := Tally())
    return out, tally.total


@matches(calls=[np.int64(2)], gradients=False)
def test_a_written_argument_keeps_its_identity(n):
    def fill(items, k):
        items.append(k + 100 * (items is first))
        if k > 0:
            fill(inner := [], k - 1)
            items.append(inner[0])

    fill(first := [], n)
    return first


CALLS = 0


def test_outer_state(jit):
    def counted(n):
        global CALLS
        CALLS += 1
        return 1 if n < 2 else counted(n - 1) + counted(n - 2)

    def steps(jit):
        global CALLS
        CALLS, tally = 0, Tally()
        static, add = jit(counted), jit(tally.add)
        for n in COUNTS:
            yield static(n), CALLS
        yield add(np.tile(SHUFFLED[0], 9)), tally.total, tally.best

    assert_same_steps(steps, jit)


@recurses(np.array(0.5), np.array(200.0))
def test_pythons_limit(x):
    def down(x):
        return 1 + down(x - 1) if x != 0 else 0

    return down(x)


@recurses(X)
def test_a_function_that_never_returns(x):
    def forever(x):
        return forever(x + 1)

    return forever(x)


@recurses(np.int64(3), np.int64(9))
def test_an_error_passes_through_the_calls(n):
    def pick(k):
        if k == 6:
            raise KeyError("six")
        return 0.0 if k == 0 else X[k % 4] + pick(k - 1)

    return pick(n)


def test_many_calls_on_constants(jit):
    assert (static := jit(lambda x: x * fibonacci(19)))(1) == 4181
    assert static.programs[0].functions


def barnes_hut(points, mass, opening=0.7):
    """The pull on each point, from a quadtree that is built and walked recursively."""
    children, total = np.full((4 * len(points), 4), -1), np.zeros(4 * len(points))
    centre, nodes = np.zeros((len(total), 2)), 0

    def build(members, corner, width):
        nonlocal nodes
        node, nodes = nodes, nodes + 1
        total[node] = mass[members].sum()
        centre[node] = mass[members] @ points[members] / total[node]
        if len(members) > 1:
            quadrant = (points[members] >= corner + width / 2) @ np.array([1, 2])
            for k in range(4):
                if (quadrant == k).any():
                    offset = np.array([k % 2, k // 2]) * width / 2
                    children[node, k] = build(members[quadrant == k], corner + offset, width / 2)
        return node

    def pull(node, width, point):
        offset = centre[node] - point
        distance = np.linalg.norm(offset)
        if (children[node] < 0).all() or width < opening * distance:
            return total[node] * offset / (distance**2 + 1e-4) ** 1.5
        return sum(pull(child, width / 2, point) for child in children[node] if child >= 0)

    build(np.arange(len(points)), np.zeros(2), 1.0)
    return np.array([pull(0, 1.0, point) for point in points])


test_barnes_hut = recurses(*((RNG.random((40, 2)), RNG.random(40)) for _ in range(2)), on_both=False)(barnes_hut)


def mark_halves(a, low, high):
    a[low] += 1
    if a[low] < high - low:
        mark_halves(a, (low + high) // 2, high)


@pytest.mark.parametrize("step", [1, -1, 3])
def test_a_recursion_stores_straight_to_the_callers_memory(backend, step):
    static, (found, expected) = ts.to_static(mark_halves, backend=backend), np.zeros((2, 300_000))
    for fn, memory in [(static, found), (mark_halves, expected)]:
        fn(memory[::step], np.int64(0), 100_000)
    np.testing.assert_array_equal(found, expected)
    (function,) = optimize(donate(static.programs[0], {0: 0})).functions
    assert len(first_writes(function.body)) == 1 and not any(type.shape for type in function.results)


def linked(x):
    return None if len(x) == 0 else (x[0], linked(x[x < x[0]]), linked(x[x > x[0]]))


def continued(x, then=abs):
    return then(x) if x[0] < 0 else continued(x - 1, lambda y: then(y) + 1)


def stacked(x):
    return x.sum() if x.sum() > 100 else stacked(np.stack([x, x]))


def labelled(x, depth=18):
    return x * len(str(depth)) if depth == 0 or x[0] > 50 else labelled(x + 1, depth - 1) + labelled(x * 2, depth - 1)


def twice(a, b=None):
    a += 1
    if a[0] < 5:
        twice(own := a.copy(), own)
    return a if b is None else b * 1


def descended(w):
    if w[0] < 0:
        return w
    return ts.value_and_grad(lambda v: descended(v - 1).sum())(w)[1]


@pytest.mark.parametrize(
    ("fn", "error", "cause"),
    [
        (linked, ts.JoinError, "nested more deeply with each call"),
        (continued, ts.JoinError, "`then` is a function that each call makes anew"),
        (stacked, ts.JoinError, "`x` is float64.4. on one path"),
        (labelled, ts.RunTimeValueError, "`depth` as text"),
        (twice, ts.AliasError, "under another name"),
        (descended, ts.GradientError, "inside a recursive function"),
    ],
)
def test_a_refusal_comes_after_little_work(fn, error, cause, jit, monkeypatch):
    nodes, append = itertools.count(), Trace.append
    monkeypatch.setattr(Trace, "append", lambda *args: (next(nodes), append(*args))[1])
    with pytest.raises(error, match=cause) as caught:
        jit(fn)(X.copy())
    assert caught.value.source.file == __file__ and caught.value.cure
    assert next(nodes) < 6000


def test_a_constant_tree_and_a_small_depth_are_inlined(jit):
    def grow(depth):
        return {"at": depth % 4, "left": grow(depth - 1), "right": grow(depth - 1)} if depth else float(RNG.random())

    def predict(node, x):
        return node if isinstance(node, float) else predict(node["left"] if x[node["at"]] < 0 else node["right"], x)

    tree = grow(5)
    for fn in (lambda x: predict(tree, x), lambda x: labelled(x, 3)):
        ts.testing.assert_static_matches_eager(static := jit(fn), X)
        assert not static.programs[0].functions


def test_only_a_call_that_recurses_makes_a_function(jit):
    def fn(n):
        return fibonacci(n) + fibonacci(1)

    assert (static := jit(fn))(np.int64(6)) == 9
    assert len(static.programs[0].functions) == 1
