"""Random programs of views, writes, reductions, lists, branches and loops, on integers so that answers are exact."""

import os
import random

import numpy as np
import pytest

from native.against_interpreter import assert_agree, branch, loop, program_of
from tostatic_runtime.ir import FLOAT, INT, Kind
from tostatic_runtime.ops.primitives import indexing, lists, reductions, shapes
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.indexing import ALL, SLOT

PROGRAMS = int(os.environ.get("TOSTATIC_TEST_PROGRAMS", 24))
SIZES = [(5, 7), (1, 9), (16, 16), (3, 70), (190, 130), (900, 33)]


class Writer:
    """Makes values that all have the shape of the program's arguments, so that any can stand for any other."""

    def __init__(self, seed, arrays, numbers, items):
        self.random, self.arrays, self.numbers, self.items = random.Random(seed), list(arrays), list(numbers), items
        self.rows, self.columns = arrays[0].shape

    def array(self):
        return self.arrays[-1 - min(int(self.random.expovariate(0.6)), len(self.arrays) - 1)]

    def number(self):
        return self.random.choice(self.numbers)

    def part(self):
        """A key and its operands, and another of the same shape."""
        i, j = self.number() % self.rows, self.number() % self.columns
        return self.random.choice(
            [
                (((SLOT, ALL), i), ((-1, ALL),)),
                (((ALL, SLOT), j), ((ALL, 0),)),
                (((SLOT, SLOT), i, j), ((0, -1),)),
                ((((1, None, None), ALL),), (((None, -1, None), ALL),)),
                ((((1, -1, None), (1, -1, None)),), (((2, None, None), (None, -2, None)),)),
                (((ALL, (None, SLOT, None)), j), (((None, None, -1), (None, SLOT, None)), j)),
                (((ALL, (None, None, 2)),), ((ALL, (None, None, -2)),)),
            ]
        )

    def arithmetic(self):
        other = self.random.choice([self.array, self.array, self.number, self.reduced])()
        return self.random.choice([np.add, np.subtract, np.multiply, np.maximum, np.bitwise_xor])(self.array(), other)

    def reduced(self):
        reduce = self.random.choice([np.sum, np.max, np.min])
        return reduce(self.array(), axis=self.random.choice([0, 1, None]), keepdims=True)

    def product(self):
        a, b = (cast(self.array() % 5, dtype=FLOAT, kind=Kind.ARRAY) for _ in range(2))
        total = (
            a @ (b[:9].T @ b[:9]) + self.random.choice([lambda: a, lambda: b * 2, lambda: b @ (a[:9].T @ b[:9]).T])()
        )
        return cast(total, dtype=INT, kind=Kind.ARRAY)

    def view(self):
        x, reverse = self.array(), (None, None, -1)
        return self.random.choice(
            [
                lambda: indexing.index(x, key=self.random.choice([(reverse, ALL), (ALL, reverse)])),
                lambda: shapes.reshape(x.T, self.rows, self.columns),
                lambda: shapes.reshape(x, self.columns, self.rows).T,
                lambda: shapes.broadcast(self.reduced(), self.rows, self.columns),
                lambda: shapes.broadcast(np.int64(3), self.rows, self.columns),
                lambda: shapes.reshape(np.concatenate([x[1:], x[:1]]), self.rows, self.columns),
                lambda: reductions.cumsum(x, axis=self.random.randrange(2)),
                lambda: indexing.gather(x, self.array()[:, 0] % self.rows),
            ]
        )()

    def write(self):
        (key, *operands), (other_key, *other_operands) = self.part()
        x = self.array()
        new = indexing.index(self.random.choice([x, self.array()]), *other_operands, key=other_key)
        if self.random.random() < 0.5:
            new = new + indexing.index(x, *operands, key=key)
        return indexing.update(x, new, *operands, key=key, add=self.random.random() < 0.3)

    def scatter(self):
        rows = self.array()[:, 0] % self.rows
        return indexing.scatter(self.array(), self.array(), rows, add=self.random.random() < 0.5)

    def scalar(self):
        x = self.array()
        self.numbers.append(self.random.choice([lambda: x[0, -1], x.sum, lambda: np.argmax(x[0])])())

    def listed(self):
        length = lists.list_length(self.items)
        position = self.number() % length
        if self.random.random() < 0.5:
            return shapes.reshape(lists.list_get(self.items, position), self.rows, self.columns)
        self.items = lists.list_put(self.items, self.random.choice([length, position]), self.array())

    def block(self, seed, depth, count, arrays, numbers, items):
        inner = Writer(seed, [*self.arrays, *arrays], [*self.numbers, *numbers], items)
        inner.rows, inner.columns = self.rows, self.columns
        inner.run(inner.random.randrange(6), depth + 1)
        return *(inner.array() for _ in range(count)), inner.items

    def control(self, depth):
        seed, count = self.random.random(), self.random.randrange(1, 4)
        if self.random.random() < 0.5:
            arms = [lambda k=k: self.block(seed + k, depth, count, [], [], self.items) for k in range(2)]
            *arrays, self.items = branch(self.number() % 2 == 0, *arms)
        else:
            starts = [self.array() for _ in range(count)]
            body = lambda i, *carries: self.block(seed, depth, count, carries[:-1], [i], carries[-1])  # noqa: E731
            *arrays, self.items = loop(self.number() % 4, body, *starts, self.items)
        self.arrays += arrays

    def run(self, steps, depth=0):
        moves = (
            [self.arithmetic] * 4 + [self.write] * 4 + [self.view, self.view, self.scatter, self.scalar, self.listed]
        )
        moves.append(self.product)
        for _ in range(steps):
            if depth < 2 and self.random.random() < 0.15:
                self.control(depth)
            elif (result := self.random.choice(moves)()) is not None:
                self.arrays.append(result)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed):
    def fn(a, b, n):
        items = lists.list_put(lists.list_new(dtype=INT, shape=(None, None), kind=Kind.ARRAY), 0, a)
        writer = Writer(seed, [a, b], [n], items)
        writer.run(14)
        return writer.array(), writer.array(), writer.array()[1:], writer.number(), writer.items

    rng = np.random.default_rng(seed)
    calls = [(*rng.integers(-9, 9, (2, *SIZES[seed // 2 % len(SIZES)])), n) for n in (2, 3, 7)]
    if seed % 2:
        calls += [(*rng.integers(-9, 9, (2, *shape)), 3) for shape in SIZES]
    assert_agree(program_of(fn, *calls[0], run_time_sizes=bool(seed % 2)), *calls)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_kernel(seed):
    """Straight code on four axes of mixed dtypes, which gives the scheduler most to decide."""

    def fn(x, y):
        choose, arrays = random.Random(seed), [x, y]

        def pick():
            return arrays[-choose.randint(1, min(len(arrays), 4))]

        def some_axes():
            return tuple(sorted(choose.sample(range(4), choose.randint(1, 3))))

        def written():
            key = tuple(choose.choice([ALL, ALL, (1, None, None), (None, None, 2)]) for _ in range(4))
            base, new = (shapes.broadcast(pick(), *x.shape) for _ in range(2))
            return indexing.update(base, indexing.index(new, key=key), key=key, add=choose.random() < 0.5)

        moves = [
            lambda: pick() + pick() * 3,
            lambda: np.where(pick() > pick(), pick(), x) - y,
            lambda: pick() ^ choose.choice([np.max, np.sum])(pick(), some_axes(), keepdims=True),
            lambda: np.min(pick(), some_axes(), keepdims=True) // 3,
            lambda: pick().astype(choose.choice(["i1", "i2", "i4"])),
            lambda: shapes.reshape(shapes.broadcast(pick(), *x.shape).transpose(choose.sample(range(4), 4)), *x.shape),
            written,
        ]
        for _ in range(12):
            arrays.append(choose.choice(moves)())
        return arrays[-1], pick(), choose.choice(arrays).sum(some_axes())

    rng = np.random.default_rng(seed)
    lengths = [[1, 2, 3, 8], [1, 3, 16, 37], [2, 4, 33, 128]][seed % 3]
    calls = [tuple(rng.integers(-99, 99, (2, *rng.permutation(lengths)))) for _ in range(1 + 3 * (seed % 2))]
    assert_agree(program_of(fn, *calls[0], run_time_sizes=bool(seed % 2)), *calls)
