"""Builtins, `math`, and Python's own rules for numbers, on run-time values."""

import bisect
import copy
import heapq
import itertools
import math
import numbers
import statistics

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, matches, outcome, refused

FLOATS = [2.5, -3.5, 0.0, -0.0, 1e308, math.inf, math.nan, 0.5]
ON_FLOATS = {
    "divide": lambda a: 1 / a,
    "floor_divide": lambda a: 7 // a,
    "modulo": lambda a: -7.5 % a,
    "divmod": lambda a: divmod(a, 2),
    "square": lambda a: a**2,
    "reciprocal": lambda a: a**-1,
    "round": lambda a: round(a / 1e300 if a > 1e300 else a),
    "round_to_digits": lambda a: round(a * 1.07, 1),
    "int": lambda a: int(min(a, 1e9)),
    "bool": lambda a: (bool(a), not a),
    "max": lambda a: (max(a, 1.0), max(1.0, a), min(a, 0.0)),
    "sqrt": lambda a: math.sqrt(a),
    "log": lambda a: math.log(a),
    "log_base": lambda a: math.log(8, a),
    "exp": lambda a: math.exp(a),
    "sin": lambda a: math.sin(a),
    "acos": lambda a: math.acos(a),
    "pow": lambda a: math.pow(a, 0.5),
    "floor": lambda a: math.floor(min(a, 9.0)) + math.ceil(min(a, 9.0)) + math.trunc(min(a, 9.0)),
    "tests": lambda a: (math.isnan(a), math.isinf(a), math.isfinite(a), math.isclose(a, 2.5)),
    "copysign": lambda a: math.copysign(2, a),
    "fmod": lambda a: math.fmod(a, 2),
    "hypot": lambda a: math.hypot(a, 1, 2) + math.atan2(a, -1),
    "gamma": lambda a: math.lgamma(a) + math.erf(a),
    "is_integer": lambda a: a.is_integer(),
    "parts": lambda a: (a.real, a.imag, a.conjugate()),
    "times_float32": lambda a: np.ones(2, np.float32) * min(a, 9.0),
}
INTS = [7, -7, 0, 1, 2, 300]
ON_INTS = {
    "divide": lambda n: (10 / n, 10 // n, 10 % n),
    "shift": lambda n: (1 << min(n, 40), 1000 >> n),
    "bits": lambda n: (~n, n & 5, n | 8, n ^ 3, n.bit_length()),
    "power": lambda n: n**3,
    "modular_power": lambda n: pow(3, abs(n), 11),
    "bools_add": lambda n: ((n > 0) + (n > 1), -(n > 0), (n > 0) & (n > 1), (n > 0) * 2.5, (n > 0) - (n > 1)),
    "round": lambda n: (round(n), round(n, -1)),
    "gcd": lambda n: (math.gcd(n, 21), math.isqrt(n)),
    "factorial": lambda n: math.factorial(min(n, 10)) + math.comb(9, n),
    "out_of_range_for_uint8": lambda n: np.ones(2, np.uint8) + n,
    "stored_in_int8": lambda n: np.array([n], np.int8),
    "compared_with_uint8": lambda n: np.full(2, 44, np.uint8) < n,
    "in_tuple": lambda n: (n in (1, 2), n not in range(0, 9, 7), n in {300: 1}),
    "array_index": lambda n: X[n],
    "size": lambda n: np.zeros(n).shape,
    "repeat_list": lambda n: len([1.0] * n),
    "tuple_index": lambda n: (1.5, 2.5, 3.5)[n],
}


def each_number(operation, values):
    def steps(jit):
        static = jit(lambda a: operation(a.item()))
        for value in values:
            yield outcome(static, np.array(value))

    return steps


@pytest.mark.parametrize("name", ON_FLOATS)
def test_run_time_float_keeps_the_rules_of_python(name, jit):
    assert_same_steps(each_number(ON_FLOATS[name], FLOATS), jit)


@pytest.mark.parametrize("name", ON_INTS)
def test_run_time_int_keeps_the_rules_of_python(name, jit):
    assert_same_steps(each_number(ON_INTS[name], INTS), jit)


@pytest.mark.parametrize(
    "grow", [lambda n: n * n, lambda n: n + n, lambda n: n << 2, lambda n: n**2, lambda n: -n - n - n]
)
def test_int_past_64_bits_is_an_overflow_error(grow, jit):
    with pytest.raises(OverflowError):
        jit(lambda a: grow(int(a)))(np.array(2**62))


@pytest.mark.parametrize(("base", "exponent"), [(2, -1), (-8.0, 0.5)])
def test_power_that_changes_type_is_refused(base, exponent, jit):
    with pytest.raises(ts.UnsupportedError, match="power"):
        jit(lambda a, b: a.item() ** b.item())(np.array(base), np.array(exponent))


@matches(gradients=False)
def test_isinstance_and_type(x):
    values = x, x[0], float(x[0]), int(x[0]), x[0] > 0, bool(x[0]), x.astype(np.float32)[0], [x], f"{x[0]}"
    classes = np.ndarray, float, int, bool, np.floating, np.generic, numbers.Real, numbers.Integral, list, str
    return [[isinstance(v, c) for c in classes] for v in values], [type(v).__name__ for v in values]


@matches(gradients=False)
def test_duck_typing(x):
    values = x, x[0], float(x[0])
    return [(hasattr(v, "__len__"), hasattr(v, "shape"), np.isscalar(v), np.ndim(v), np.iterable(v)) for v in values]


@matches
def test_an_array_is_not_callable(x):
    return callable(x), x.dtype == np.float64, x.dtype.kind, x.itemsize, x.nbytes


@matches
def test_sorted_is_stable_in_both_directions(x):
    keys = np.sign(x)
    return sorted(range(4), key=lambda k: keys[k]), sorted(range(4), key=lambda k: keys[k], reverse=True), sorted(x)


@matches
def test_sorted_tuples(x):
    return sorted((np.sign(v), -k) for k, v in enumerate(x))


@matches
def test_max_takes_the_first_of_equals(x):
    return max(range(4), key=lambda k: np.sign(x[k])), min(x[x > 0], default=x[0])


@matches
def test_max_of_nothing(x):
    return max(v for v in x if v > 0)


@matches
def test_zip_stops_at_the_shortest_unless_strict(x):
    loose = [a * b for a, b in zip(x[x > 0], x, strict=False)]
    return loose, [a * b for a, b in zip(x[x > 0], x[:3], strict=True)]


@matches
def test_itertools(x):
    pairs = [b - a for a, b in itertools.pairwise(x)] + [a * b for a, b in itertools.combinations(x, 2)]
    return pairs, list(itertools.accumulate(x)), list(itertools.chain(x[:1], x[2:])), list(itertools.islice(x, 2))


@matches
def test_itertools_on_a_list_of_run_time_length(x):
    kept = [v for v in x if v > 0]
    return len(list(itertools.chain.from_iterable([kept, kept])))


@refused(ts.RunTimeValueError)
def test_takewhile(x):
    return list(itertools.takewhile(lambda v: v > 0, x))


@matches
def test_heap(x):
    heap = []
    for v in x:
        heapq.heappush(heap, v)
    return heapq.heappop(heap)


@matches(gradients=False)
def test_bisect(x):
    return bisect.bisect([-1.0, 0.0, 1.0], x[0])


@matches(gradients=False)
def test_statistics(x):
    return statistics.fmean(x), math.fsum(x)


@matches(gradients=False)
def test_set_of_run_time_values(x):
    return len({int(v) for v in x})


@matches
def test_set_of_run_time_elements(x):
    return len(set(np.sign(x)))


@matches
def test_dict_keyed_by_run_time_values(x):
    counts = {}
    for v in np.sign(x):
        counts[v] = counts.get(v, 0) + 1
    return len(counts)


@matches
def test_tuples_compare_in_order(x):
    return bool((x[0] > 0, x[1]) < (x[2] > 0, x[3])), [x[0], 1] == [abs(x[0]), 1], x[0] in [0.5, 3.0]


@refused(ts.RunTimeValueError)
def test_dicts_compare_by_value(x):
    return {"a": x[0]} == {"a": abs(x[0])}


@matches(gradients=False)
def test_copies(x):
    nested = {"a": [x]}
    shallow, deep = copy.copy(nested), copy.deepcopy(nested)
    x += 1
    return shallow, deep, copy.copy(x) is x


@matches(gradients=False)
def test_tolist_gives_python_numbers(x):
    values = x[x > 0].tolist()
    return values, [type(v) is float for v in values], x.reshape(2, 2).tolist()


@matches
def test_complex_numbers(x):
    z = complex(x[0].item(), 1) ** 2 + 1j
    return z.real, abs(z), z.conjugate()
