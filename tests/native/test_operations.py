"""Each native rule against the interpreter: every dtype, edge values, odd sizes and errors."""

import itertools
import math

import numpy as np
import pytest

from native.against_interpreter import assert_agree, check, native, program_of, statements
from numpy_versions import needs_numpy
from tostatic_runtime.analysis.cost import likely_size
from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.math import arithmetic
from tostatic_runtime.backends.loops.ir.statements import MatMul
from tostatic_runtime.ir import INT, Kind, sizes
from tostatic_runtime.ops.primitives import elementwise, indexing, reductions, shapes
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.primitives.indexing import SLOT

DTYPES = [np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]]
rng = np.random.default_rng(0)


def edges(dtype):
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([n for n in (0, 1, -1, 2, -3, 7, 8 * dtype.itemsize, 100, low, high) if n >= low], dtype)
    if dtype.kind == "c":
        return np.array([0, 1j, -2 + 0.5j, 3 - 4j, 1e18 + 1e18j], dtype)
    return np.array([0.0, -0.0, 1.0, -1.0, 0.3, 2.5, -7.0, 1e30, np.inf, -np.inf, np.nan]).astype(dtype)


def has_native_loop(ufunc, dtype):
    has_loop = any(types.startswith(dtype.char * ufunc.nin + "-") for types in ufunc.types)
    return has_loop and arithmetic.instruction(ufunc.__name__, [dtype] * ufunc.nin) is not None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ufuncs_at_edge_values(dtype):
    ops = [(op, u.nin) for u, op in elementwise.UFUNCS.items() if has_native_loop(u, dtype)]
    ops = [(op, count) for op, count in ops if not (op.name == "power" and dtype.kind == "i")]
    a, b = (np.array(column) for column in zip(*itertools.product(edges(dtype), repeat=2), strict=True))

    def apply_all(*operands):
        return tuple(op(*operands[:count]) for op, count in ops)

    assert not assert_agree(program_of(apply_all, a, b), (a, b), rtol=8).left_to_numpy
    assert_agree(program_of(apply_all, a[0], b[0]), *zip(a, b, strict=True), rtol=8)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_remainders_are_exact(dtype):
    b = (rng.normal(size=9999) * 10.0 ** rng.integers(-42, 20, 9999)).astype(dtype)
    multiples = b * np.sort(rng.integers(1, 2 ** rng.integers(1, 56, 9999))).astype(dtype)
    program = program_of(lambda a, b: (np.fmod(a, b), a % b, a // b), b, b)
    calls = [(a, b) for a in (multiples, -np.nextafter(multiples, b * 0), b[::-1])]
    assert_agree(program, *calls, rtol=0)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_functions_at_infinity_and_nan(dtype):
    numbers = [*edges(np.dtype("f4")), 89.0, 710.0]
    z = np.array([complex(*pair) for pair in itertools.product(numbers, repeat=2)], dtype)
    check(lambda z: (np.exp(z).real, np.exp(z).imag, abs(z), np.isinf(z), np.isnan(z)), z, rtol=8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("c8", 1e-5), ("c16", 1e-14)])
def test_complex_functions_on_their_branch_cuts(dtype, tolerance):
    numbers = [0.0, -0.0, 0.5, -1.0, 2.0, -3.0, math.inf, math.nan]
    z = np.array([complex(*pair) for pair in itertools.product(numbers, repeat=2)], dtype)
    functions = [np.sqrt, np.log, np.log10, np.sin, np.tanh, np.arcsin, np.arccosh, np.arctanh, np.reciprocal]

    def fn(z):
        return tuple(part for x in [*(each(z) for each in functions), z[:, None] ** z] for part in (x.real, x.imag))

    assert not native(fn, z).left_to_numpy
    with np.errstate(all="ignore"):
        for found, expected in zip(native(fn, z).run(z), fn(z), strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance)


def test_signs_of_zero():
    def fn(a, b):
        return -a, abs(a), a * b, np.sign(a), a // (b + 1), a % (b - 1), a[1:2].sum(), np.cumsum(a[1:]), np.sqrt(a)

    a, b = np.array([0.0, -0.0, -0.0, 0.0]), np.array([0.0, 0.0, -0.0, -0.0])
    for found, expected in zip(native(fn, a, b).run(a, b), fn(a, b), strict=True):
        np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    x = np.array([0, 1, 2.75, 100, 127.5] * 3).astype(dtype)
    x = np.concatenate([x, edges(dtype)]) if dtype.kind in "iu" else x
    assert_agree(program_of(lambda x: tuple(cast(x, dtype=to, kind=Kind.ARRAY) for to in DTYPES), x), (x,))


def test_python_numbers_raise_where_they_do_not_fit():
    assert_agree(program_of(lambda n: cast(n, dtype=np.dtype("i1"), kind=Kind.SCALAR), 1), (127,), (128,), (-129,))
    floats = [(x,) for x in (-2.5, 2.0**63, -(2.0**63), math.inf, math.nan)]
    assert_agree(program_of(lambda x: cast(x, dtype=INT, kind=Kind.WEAK), 1.0), *floats)
    pairs = list(itertools.product([3, -(2**63), 2**62, 2**63 - 1], repeat=2))
    for fn in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: -a):
        assert_agree(program_of(fn, 1, 1), *pairs)


def test_mixed_signedness_compares_exactly():
    a, b = (np.array(x) for x in zip(*itertools.product(edges(INT), edges(np.dtype("u8"))), strict=True))
    check(lambda a, b: (a < b, a == b, b <= a, b != a), a, b)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_constant_powers(dtype):
    x, exponents = edges(np.dtype(dtype)), [-2.5, -2, -1, -0.5, 1.5, 3, 3.5, 8, 0.3]
    check(lambda x: tuple(np.power(y, n) for n in exponents for y in (x, x[4])), x, rtol=8)


@needs_numpy("2.3", "`np.power` takes no square root")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_run_time_power_of_a_half(dtype):
    x = edges(np.dtype(dtype))
    check(np.power, x, 0.5, others=[(x, 0.25)], rtol=8)


def test_transposed_operands():
    check(lambda x: (x.T.reshape(-1), x[:70].T + x[::-1, :70][:131]), rng.random((150, 131)))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8"])
def test_division_by_constants(dtype):
    x = edges(np.dtype(dtype))
    check(lambda x: tuple(part for n in (1, 2, 7, 64) for y in (x, x[-2]) for part in (y // n, y % n)), x)


def test_integer_powers():
    x = np.arange(-4, 7)
    check(lambda x, n: (x**n, x**5, x[0] ** n[-1]), x, abs(x) * 9, others=[(x, x), (x[:1], x[-1:])])


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(3, 1, 5), (2, 37, 131), (700, 3, 40)], ids=str)
def test_reductions_along_any_axes(dtype, shape):
    def fn(x):
        every = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
        ops = [reductions.sum_] if dtype == "c16" else [reductions.sum_, reductions.max_]
        return tuple(op(x, axes=axes) for axes in every for op in ops)

    x = (rng.random(shape) * 4).astype("i1").astype(dtype)
    assert not assert_agree(program_of(fn, x), (x,)).left_to_numpy


def test_reductions_of_run_time_sizes():
    def fn(x):
        return x.sum(0), x.sum(1), x.sum(), (x * x[:1]).sum(), x.prod(1), np.exp(x - x.sum(1, keepdims=True)).sum(0)

    arrays = [(rng.random(shape) / 500,) for shape in [(0, 3), (3, 0), (1, 1), (7, 3000), (5000, 9), (333, 777)]]
    assert_agree(program_of(fn, *arrays[0], run_time_sizes=True), *arrays, rtol=4096)


@pytest.mark.parametrize("place", [0, 31, 128, 299])
def test_one_element_decides_any_and_all(place):
    x = np.zeros((3, 300), bool)
    x[1, place] = True
    check(lambda x: (x.any(), x.any(1), (~x).all(), (~x).all(1), x.max(1), (~x).min(1), (x * 1.0 < 1).all(1)), x)


def test_extremes_and_their_positions():
    x = rng.normal(size=(40, 70)).round(1)
    holed = np.where(rng.random(x.shape) < 0.02, np.nan, x)

    def fn(x):
        return x.max(0), x.min(1), x.max(), x.argmax(0), x.argmin(1), np.maximum.accumulate(x, 1), x.cumprod(0)

    assert not check(fn, holed, others=[(x,), (x[:0],), (x[:, :0],), (x[:1, :1] - np.inf,)]).left_to_numpy


@pytest.mark.parametrize("shape", [(3_000_001,), (1_000_000, 3)])
def test_long_sums_are_pairwise(shape):
    x = np.full(shape, 0.1, np.float32)
    (total,) = native(lambda x: (x * x[:1]).sum(), x).run(x)
    assert total == pytest.approx(x.size * float(x.flat[0] ** 2), rel=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "?", "c16"])
def test_matmul(dtype):
    def operands(*shapes):
        return [rng.integers(0, 3, shape).astype(dtype) for shape in shapes]

    others = [((1, 5, 1), (3, 1, 4)), ((2, 0, 3), (2, 3, 4)), ((2, 4, 0), (1, 0, 4)), ((2, 4, 3), (2, 4, 3))]
    first = operands((3, 9, 20), (1, 20, 17))
    check(lambda a, b: (a @ b, a[0, :1] @ b[0]), *first, others=[operands(*shapes) for shapes in others])


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_products_go_to_the_real_kernels(dtype):
    a, b = ((rng.random(shape) + 1j * rng.random(shape)).astype(dtype) for shape in [(3, 19, 7), (7, 22)])
    others = [(a[:1, :1], b[:, :1]), (a[:, :, :1], b[:1]), (a[:, :, :0], b[:0])]

    def products(a, b):
        return a @ b, b.T @ a.mT, a[0] @ b + a[-1, :, ::-1] @ b

    check(products, a, b, others=others)
    assert [product.accumulates for product in statements(program_of(products, a, b), MatMul)] == [0, 0, 0, 1]


@pytest.mark.parametrize("shape", [(96, 1000), (203, 210), (500, 97)], ids=str)
def test_a_matrix_times_its_transpose_is_half_mirrored(shape):
    a = rng.random(shape)
    check(lambda a: (a @ a.T, a.T @ a + 1, a[1:] @ a[:-1].T, a @ a.T + a[::-1] @ a.T), a)
    bands = statements(program_of(lambda a: a @ a.T, a), MatMul)
    assert 0 < sum(band.result.size for band in bands) <= 0.75 * len(a) ** 2


def test_reductions_of_transposed_operands():
    a, v = rng.random((300, 1100)), rng.random(300)
    check(lambda a, v: (a.T @ v, a[:9].T.sum(1), np.exp(a.T).max(1), a.reshape(5, 60, -1).T.sum((0, 2))), a, v)


def test_a_size_of_one_broadcasts_at_run_time():
    shapes_ = [(4, 19), (1, 19), (4, 1), (1, 1), (0, 19), (3, 19)]
    calls = [(rng.random(a), rng.random(b)) for a, b in itertools.product(shapes_, repeat=2)]
    assert_agree(
        program_of(lambda a, b: (a * b, shapes.sum_to(a * b, *a.shape)), *calls[0], run_time_sizes=True), *calls
    )


@pytest.mark.parametrize("step", [None, -1, 2, -3, SLOT])
def test_slices_with_any_bounds(step):
    def fn(x, start, stop, n):
        keys = [((SLOT, SLOT, step), start, stop), ((SLOT, None, step), start), ((None, SLOT, step), stop)]
        keys += [((a, b, step),) for a, b in [(1, -1), (-3, None), (2, 50)]]
        return tuple(indexing.index(x, *bounds, *[n] * (step == SLOT), key=(key,)) for key, *bounds in keys)

    bounds, steps = [-(2**63), -12, -11, -3, 0, 4, 11, 2**63 - 1], [1, -2, 0, 2**63 - 1] if step == SLOT else [1]
    calls = list(itertools.product([np.arange(11.0), np.arange(1.0), np.arange(0.0)], bounds, bounds, steps))
    assert_agree(program_of(fn, *calls[0], run_time_sizes=True), *calls)


def test_indices_are_checked():
    x = rng.random((3, 4))
    calls = list(itertools.product([x], [-4, -3, 0, 2, 3, 2**62], [-5, -1, 4]))
    assert_agree(program_of(lambda x, i, j: (x[i, j], x[:, j]), *calls[0]), *calls)
    assert_agree(program_of(lambda x, i, j: indexing.update(x, 1.0, i, j, key=(SLOT, SLOT)), *calls[0]), *calls)


@pytest.mark.parametrize("dtype", ["f4", "i1", "c16", "f2"])
def test_gather_and_scatter(dtype):
    def fn(x, rows, columns):
        picked, whole = indexing.gather(x, rows, columns), indexing.gather(x, rows)
        return (
            picked,
            whole,
            indexing.scatter(x, picked[::-1], rows, columns),
            indexing.scatter(x, whole, rows, add=True),
        )

    x, rows, columns = rng.integers(9, size=(6, 21)).astype(dtype), rng.integers(-6, 6, (5, 1)), np.arange(-9, 10)
    others = [(x, rows[:0], columns), (x, rows * 0 + 6, columns), (x, rows, columns * 0 - 22)]
    check(fn, x, rows, columns, others=others)


@pytest.mark.parametrize("row", [(3,), (8,), (2, 0), (5, 7), (70_001,)], ids=str)
def test_rows_are_scattered_in_order(row):
    def fn(x, new, rows):
        reversed_new = indexing.scatter(x, new[..., ::-1] * 2, rows)
        return reversed_new, indexing.scatter(x + 1, new, rows, add=True), indexing.scatter(x, x[0], rows, add=True)

    check(fn, rng.random((4, *row)), rng.random((2, 3, *row)), np.array([[0, -1, 0], [3, 1, 0]]))


def test_shapes_are_checked():
    def fn(x, y, n):
        return shapes.reshape(x, n, 2), np.concatenate([x, y, x]), shapes.broadcast(y, n, 4), shapes.iota(n - 7)

    x = rng.random((3, 4))
    calls = [(x, x[:1], 6), (x, x[:1], 5), (x, x[:1], -6), (x, x[:1, :3], 6), (x, x, 6)]
    assert_agree(program_of(fn, *calls[0], run_time_sizes=True), *calls)


@pytest.mark.parametrize("share", [0.0, 0.02, 0.5, 1.0])
def test_nonzero_of_long_rows(share):
    x = np.random.default_rng(0).random((3, 200))
    check(lambda x: (*np.nonzero(share > x.T.T), np.flatnonzero(x < share)), x, others=[(x[:, :128],), (x[:, :63],)])


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_a_stack_of_vectors_that_share_a_matrix(dtype):
    a, x = (np.random.default_rng(0).integers(9, size=shape).astype(dtype) for shape in [(19, 19), (2, 23, 19)])
    check(lambda a, x: (a @ x[..., None], x[..., None, :] @ a.T), a, x, others=[(a, x[:, :0]), (a, x[:, :1])])


def test_nonzero():
    x = rng.random((9, 13))
    check(lambda x: (*np.nonzero(x > 0.6), x[x < 0.5]), x, others=[(x * 0,), (x[:0],)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    def fn(table, x):
        return tuple(np.searchsorted(table, items, side) for items in (x, x[3], np.arange(-9, 4)))

    x = edges(np.dtype("f8"))
    table = np.sort(np.tile(x, 2)).astype("f4")
    assert not check(fn, table, x, others=[(table[:0], x), (table[:1], x)]).left_to_numpy


def test_odd_dtypes_are_left_to_numpy():
    x = np.arange(12).reshape(3, 4)
    assert check(lambda x: x.T[::-1] * x[0, 0], x.astype("f2")).left_to_numpy == ("multiply",)
    if np.dtype(np.longdouble).itemsize > 8:
        assert "add" in check(lambda x: x + x, x.astype(np.longdouble)).left_to_numpy


def test_a_slice_of_run_time_length_is_not_guessed_to_be_short():
    """Or the vector lanes would run across the rows of `u[:, 1:]`."""
    n, i = sizes.fresh(), sizes.fresh()
    margin = sizes.function_of("min", 1, n)
    assert likely_size(margin) == 1 and min(likely_size(n - margin), likely_size(n - i)) >= likely_size(n) // 2


def test_a_choice_written_in_place_is_stored_whole(monkeypatch):
    """LLVM would turn it into a masked store, which takes nine times as long on some CPUs."""
    modules, load = [], linking.load
    monkeypatch.setattr(linking, "load", lambda module, *args: load(modules.append(str(module)) or module, *args))

    def clamp(x):
        x, key = x.cumsum(), ((1, None, None),)
        part = indexing.index(x, key=key)
        return indexing.update(x, np.where(part > 9, 0, part), key=key)

    check(clamp, rng.integers(0, 3, 400).astype("f4"))
    assert "store volatile" in modules[-1]


def test_a_gather_from_an_empty_formula():
    program = program_of(lambda x, i: (x * 2)[i], np.ones(0), np.arange(2))
    assert_agree(program, (np.ones(0), np.array([1, 1])))


@pytest.mark.parametrize("exponent", [-4, -3.5, -2, -1.5, -1, -0.5])
def test_a_negative_power_may_be_subnormal(exponent):
    x = np.array([1e10, 1e11, 1e20, 1e27, -3, 3, 0, -0.0, np.inf, -np.inf, 1e-40], "f4")
    (found,) = native(lambda x: x**exponent, x).run(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, x ** np.float32(exponent), rtol=1e-6, atol=3e-45)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_product_is_made_in_order(axis, dtype):
    large = np.finfo(dtype).max ** 0.6
    steps = np.where(np.indices((6, 3, 70)).sum(0) % 2, large, 1 / large).astype(dtype)
    from_zero = np.arange(steps.size).reshape(steps.shape).astype(dtype)
    check(lambda x: np.prod(x, axis=axis), steps, others=[(from_zero,), (steps[:0],), (steps[..., :0],)], rtol=512)
