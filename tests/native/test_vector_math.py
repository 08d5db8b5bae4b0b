import ctypes
import functools
import itertools
import math

import numpy as np
import pytest

from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.llvm.target import generic_target, host_target
from tostatic_runtime.backends.cpu.llvm.values import I64, scalar_type
from tostatic_runtime.backends.cpu.math import vector_math

NAMES = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "power"]
COUNT = 48_000

every_function = pytest.mark.parametrize("name", NAMES)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_target = pytest.mark.parametrize("target", [host_target(), generic_target()], ids=["host", "generic"])


@functools.cache
def compiled(name, dtype, lanes, target):
    pointer, arity = scalar_type("f", np.dtype(dtype).itemsize).pointer, 1 + (name == "power")
    module = LLModule(target)
    with module.function("apply", None, [I64, *[pointer] * (arity + 1)], export=True) as fn:
        count, out, *inputs = fn.arguments
        with fn.range(0, count, lanes) as i:
            (out + i).store(getattr(vector_math, name)(*[(x + i).load(lanes) for x in inputs]))
    return linking.load(module).function("apply", None, ctypes.c_int64, *[ctypes.c_void_p] * (arity + 1))


def apply(name, arguments, target, lanes=8):
    count = len(arguments[0])
    padded = [np.resize(x, count + -count % lanes) for x in arguments]
    out = np.empty_like(padded[0])
    compiled(name, out.dtype.type, lanes, target)(len(out), out.ctypes.data, *[x.ctypes.data for x in padded])
    return out[:count]


@np.errstate(all="ignore")
def reference(name, arguments):
    if name == "erf":
        return np.array([math.erf(x) for x in arguments[0].tolist()])
    return getattr(np, name)(*[x.astype(np.longdouble) for x in arguments])


@np.errstate(all="ignore")
def errors_in_ulp(got, exact):
    rounded = exact.astype(got.dtype)
    unit = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(got.dtype).max, 0, dtype=got.dtype)))
    errors = np.nan_to_num(abs(got - exact) / unit, nan=np.inf)
    return np.where(
        np.isnan(exact), np.where(np.isnan(got), 0, np.inf), np.where(np.isinf(got) & (got == rounded), 0, errors)
    )


@np.errstate(all="ignore")
def samples(name, dtype, count=COUNT, seed=0):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    any_bits = np.where(np.isnan(any_bits), np.nan, any_bits)
    reach = 1.08 * np.log(info.max)
    spread = [rng.uniform(-limit, limit, count) for limit in (0.5, 2, 20, reach)]
    sizes = np.exp2(rng.uniform(-30, 30, count)) * rng.choice([-1, 1], count)
    right_angles = np.round(np.exp2(rng.uniform(0, 24, count))) * (np.pi / 2)
    x = np.concatenate([any_bits, *spread, sizes, 1 + sizes * 1e-8, right_angles]).astype(dtype)
    if name != "power":
        return [x]
    y = rng.uniform(-reach, reach, len(x)) / np.log(abs(x))  # Results that span the whole range.
    return [x, np.where(x < 0, np.round(y), y).astype(dtype)]


@every_target
@every_dtype
@every_function
def test_within_four_ulp(name, dtype, target):
    arguments = samples(name, dtype)
    errors = errors_in_ulp(apply(name, arguments, target), reference(name, arguments))
    assert errors.max() <= 4, [x[errors.argmax()] for x in arguments]


@every_target
@every_dtype
@every_function
def test_special_values_are_numpys(name, dtype, target):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.5, 2.0**info.nmant + 1, info.max, np.inf, np.nan]
    values = [sign * size for size in sizes for sign in (1, -1)]
    arguments = list(np.array(list(itertools.product(values, repeat=1 + (name == "power"))), dtype).T)
    got, exact = apply(name, arguments, target), reference(name, arguments)
    with np.errstate(all="ignore"):
        expected = exact.astype(dtype)
    assert errors_in_ulp(got, exact).max() <= 4
    is_landmark = np.isin(abs(expected), [0, info.smallest_subnormal, 1, np.inf])
    np.testing.assert_array_equal(got[is_landmark], expected[is_landmark])
    np.testing.assert_array_equal(np.signbit(got[is_landmark]), np.signbit(expected[is_landmark]))


@every_dtype
@every_function
def test_every_lane_count_gives_the_same_answer(name, dtype):
    arguments = samples(name, dtype, 500)
    for lanes in (1, 2, 16):
        np.testing.assert_array_equal(
            apply(name, arguments, host_target(), lanes), apply(name, arguments, host_target())
        )


@every_dtype
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, dtype):
    assert np.nanmax(abs(apply(name, samples(name, dtype), host_target()))) == 1


@every_dtype
def test_whole_powers_are_exact(dtype):
    pairs = [(x, y) for x in range(-300, 300) for y in range(24) if abs(x**y) <= 2 ** np.finfo(dtype).nmant]
    got = apply("power", list(np.array(pairs, dtype).T), host_target())
    assert got.tolist() == [x**y for x, y in pairs]
