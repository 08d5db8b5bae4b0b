import ctypes
import dataclasses
import itertools

import numpy as np
import pytest

from native.fences import fenced
from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.llvm.target import Target, generic_target, host_target
from tostatic_runtime.backends.cpu.llvm.values import I64, scalar_type
from tostatic_runtime.backends.cpu.matmul import Matrix, matmul, pack, packed_size, plan


class WideTarget(Target):
    """Sizes tiles as for AVX-512; LLVM splits the vectors to fit this machine."""

    vector_bytes, vector_registers = 64, 32


TARGETS = {"host": host_target(), "generic": generic_target(), "wide": WideTarget(*dataclasses.astuple(host_target()))}
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
LAYOUTS = ["rows", "columns", "sliced", "strided", "reversed"]
SIZES = [0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 23, 24, 33, 50, 67, 130]
LARGE = [(200, 530, 400), (530, 70, 800), (1, 4100, 300), (1, 70, 9000), (4099, 1, 70), (1, 1, 9001), (700, 3, 500)]
LARGE += [(3, 1030, 385), (300, 517, 1), (97, 1025, 30), (9, 4200, 50), (1, 9, 40_001)]


def operand(rng, shape, layout, dtype):
    """A view of small whole numbers, whose products are exact, and the buffer behind it."""
    *batch, rows, columns = shape
    stored, view = {
        "rows": ((rows, columns), lambda x: x),
        "columns": ((columns, rows), lambda x: x.mT),
        "sliced": ((rows, columns + 3), lambda x: x[..., 3:]),
        "strided": ((rows, 2 * columns), lambda x: x[..., 1::2]),
        "reversed": ((rows, columns), lambda x: x[..., ::-1, ::-1]),
    }[layout]
    buffer = fenced(np.prod([*batch, *stored], dtype=int), dtype, rng.random() < 0.7).reshape(*batch, *stored)
    buffer[...] = rng.integers(-4, 5, buffer.shape)
    return view(buffer), buffer


def describe(a, b, c):
    return [*c.shape, a.shape[-1], *(stride // c.itemsize for x in (a, b, c) for stride in x.strides)]


def build(a, b, c, known, target=None, accumulate=False, packs=False):
    """Compile for operands like these. `known(i)` says whether the i-th size or stride is fixed at compile time."""
    element, rank = scalar_type("f", c.itemsize), c.ndim
    module = LLModule(target)
    with module.function("multiply", None, [element.pointer] * 4 + [I64.pointer], export=True) as fn:
        *pointers, buffer, given = fn.arguments
        numbers = [number if known(i) else given[i] for i, number in enumerate(describe(a, b, c))]
        *batch, m, n, k = numbers[: rank + 1]
        strides = [numbers[start : start + rank] for start in range(rank + 1, len(numbers), rank)]
        left, right, out = (Matrix(p, s[-2], s[-1], s[:-2]) for p, s in zip(pointers, strides, strict=True))
        right = pack(fn, right, n, k, buffer) if packs else right
        matmul(fn, left, right, out, m, n, k, batch=batch, accumulate=accumulate)
    function = linking.load(module).function("multiply", None, *[ctypes.c_void_p] * 5)

    def run(a, b, c):
        buffer = fenced(packed_size(module, element, *b.shape[:-3:-1]) if packs else 0, c.dtype, True)
        numbers = np.array(describe(a, b, c), np.int64)
        function(*(x.ctypes.data for x in (a, b, c, buffer, numbers)))

    return run


def check(rng, m, n, k, layouts, dtype, run=None, batches=((), (), ()), known=lambda i: True, **options):
    shapes = [(*batch, *shape) for batch, shape in zip(batches, [(m, k), (k, n), (m, n)], strict=True)]
    (a, _), (b, _), (c, buffer) = (operand(rng, *pair, dtype) for pair in zip(shapes, layouts, strict=True))
    a, b = (np.broadcast_to(x, c.shape[:-2] + x.shape[-2:]) for x in (a, b))
    before = c.copy() if options.get("accumulate") else np.full_like(c, np.nan)
    c[...] = a @ b + np.nan_to_num(before)
    expected = buffer.copy()
    c[...] = before
    (run or build(a, b, c, known, **options))(a, b, c)
    assert np.array_equal(buffer, expected), (m, n, k, layouts, batches, options)


@every_target
@every_dtype
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("accumulate", [False, True])
def test_sizes_and_strides_known_only_at_run_time(dtype, target, accumulate, packs):
    rng, sample = np.random.default_rng(0), np.ones((2, 2), dtype)
    options = {"accumulate": accumulate, "packs": packs}
    run = build(sample, sample, sample, lambda i: False, target, **options)
    for _ in range(300):
        check(rng, *rng.choice(SIZES, 3).tolist(), rng.choice(LAYOUTS, 3), dtype, run, **options)
    for shape, layouts in itertools.product(LARGE, [["rows"] * 3, ["columns", "columns", "rows"], ["strided"] * 3]):
        check(rng, *shape, layouts, dtype, run, **options)


@every_dtype
@pytest.mark.parametrize("known_share", [1, 0.7])
def test_sizes_and_strides_known_at_compile_time(dtype, known_share):
    rng = np.random.default_rng(1)
    for shape in [*rng.choice(SIZES, (80, 3)).tolist(), *LARGE]:
        options = {name: bool(rng.random() < 0.3) for name in ("accumulate", "packs")}
        layouts = rng.choice(LAYOUTS, 3, p=[0.5, 0.2, 0.1, 0.1, 0.1])
        check(rng, *shape, layouts, dtype, known=lambda i: rng.random() < known_share, **options)


@pytest.mark.parametrize("shape", [(3, 3, 3), (1, 20, 9), (20, 1, 9), (70, 45, 60), (0, 4, 4), (5, 9, 0)])
@pytest.mark.parametrize(
    "batches", [[(7,)] * 3, [(2, 5), (), (2, 5)], [(3, 1), (1, 4), (3, 4)], [(), (40, 1), (40, 1)], [(0,)] * 3]
)
def test_batches_broadcast(shape, batches):
    rng = np.random.default_rng(2)
    for layouts, is_known in (["rows"] * 3, True), (rng.choice(LAYOUTS, 3), True), (rng.choice(LAYOUTS, 3), False):
        options = {"known": lambda i, is_known=is_known: is_known, "accumulate": True}
        check(rng, *shape, layouts, np.float32, batches=batches, **options)


@pytest.mark.parametrize("shape", LARGE)
def test_rounding_is_small_and_does_not_depend_on_threads(shape, monkeypatch):
    (m, n, k), rng = shape, np.random.default_rng(3)
    a, b = rng.normal(size=(m, k)).astype("f"), rng.normal(size=(k, n)).astype("f")
    results = np.empty((4, m, n), "f")
    for c, count in zip(results, (1, 2, 5, 64), strict=True):
        monkeypatch.setattr(plan, "thread_count", lambda count=count: count)
        build(a, b, c, lambda i: True)(a, b, c)
    assert (results == results[0]).all()
    assert (abs(results[0] - a.astype("d") @ b) <= 1e-6 * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("shape", [(7, 19, 5), (1, 19, 5), (7, 1, 19), (50, 3, 9)])
def test_nan_and_infinity_reach_only_their_own_row_and_column(shape):
    m, n, k = shape
    a, b, c = np.ones((m, k)), np.ones((k, n)), np.empty((m, n))
    a[-1, -1], b[0, -1] = np.inf, np.nan
    build(a, b, c, lambda i: True)(a, b, c)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(c, (a[:, :, None] * b).sum(1))
