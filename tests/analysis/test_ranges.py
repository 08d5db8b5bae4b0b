"""The prover against brute force, and the facts that it has to prove."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tostatic_runtime.analysis.ranges import Ranges
from tostatic_runtime.ir import sizes
from tostatic_runtime.ir.sizes import SMALL, atom_of

N, M, I, J, K = (sizes.function_of(name) for name in "nmijk")  # noqa: E741
X, Y = (sizes.function_of(name, nonnegative=False) for name in "xy")
CHEAPLY = settings(max_examples=120, derandomize=True, database=None, deadline=None)


def wrapped(n):
    return (n + 2**63) % 2**64 - 2**63


def evaluate(dim, point):
    def number(atom):
        if atom.operands:
            return {"max": max, "min": min}[atom.name](wrapped(evaluate(x, point)) for x in atom.operands)
        return point[atom.name]

    return sum(n * math.prod(map(number, atoms)) for atoms, n in sizes.terms_of(dim))


def triangle():
    """Inside `for i in range(n): for j in range(i + 1): for k in range(m)`."""
    ranges = Ranges()
    for length in (N, M):
        ranges.assume(length, small=True)
    for counter, limit in ((I, N), (J, I + 1), (K, M)):
        ranges.assume_index(counter, limit)
    return ranges


FACTS = {
    "an index is below its limit": lambda r: N - 1 - I,
    "bounds chain": lambda r: N - 1 - J,
    "an inner index is below an outer": lambda r: I - J,
    "a flat index is in range": lambda r: N * M - 1 - (I * M + K),
    "a slope may need a proof of its own": lambda r: K * (I - J),
    "a maximum is above both": lambda r: r.maximum(I - 3, K) - I + 3,
    "a maximum is below what both are below": lambda r: N - 1 - r.maximum(I - 3, J),
    "a minimum is below both": lambda r: M - r.minimum(N, M),
    "a minimum is above what both are above": lambda r: r.minimum(I + 5, N) - I - 1,
    "a clamp is in range": lambda r: N - r.minimum(r.maximum(X, 0), N),
    "a descriptor's size needs no assumption": lambda r: N - sizes.at_least_zero(N - 2),
}


@pytest.mark.parametrize("claim", FACTS.values(), ids=FACTS)
def test_facts_that_must_be_proved(claim):
    ranges = triangle()
    assert ranges.proves(claim(ranges))
    assert not ranges.proves(claim(ranges) - 4)


def test_a_loop_over_a_clamped_length_has_a_positive_limit():
    ranges = Ranges()
    ranges.assume_index(I, sizes.at_least_zero(N - 2))
    assert ranges.proves(N - 3 - I)


def test_a_limit_that_may_wrap_is_not_taken_at_its_exact_value():
    """At x = -2**63, y = 1 the loop runs, although `x - y` is negative."""
    for limit in (X - Y, sizes.at_least_zero(X - Y)):
        ranges = Ranges()
        ranges.assume_index(I, limit)
        assert not ranges.proves(X - Y - 1 - I)
        ranges.assume(X, small=True)
        ranges.assume(Y, small=True)
        ranges.assume_index(J, limit)
        assert ranges.proves(X - Y - 1 - J)


def test_extremes_are_decided_where_they_can_be():
    ranges = triangle()
    assert (ranges.maximum(I, J), ranges.minimum(I + 1, N), ranges.maximum(X, X)) == (I, I + 1, X)
    assert atom_of(ranges.maximum(X + 1, X)).name == "max"  # the sum may wrap


def test_a_scope_forgets():
    ranges = triangle()
    with ranges.scope():
        ranges.assume(X, lower=[2], upper=[N, M])
        ranges.assume(I, lower=[1])
        ranges.assume(Y, small=True)
        assert all(map(ranges.holds, [X - 2, N - X, M - X, I - 1])) and ranges.is_exact(Y * 2)
    assert not any(map(ranges.proves, [X - 2, N - X, I - 1])) and not ranges.is_exact(Y * 2)
    assert ranges.holds(N - 1 - I)


def test_what_may_wrap_does_not_hold():
    ranges = triangle()
    assert ranges.holds(255 * N + I + 2**56) and ranges.cannot_overflow(I - N)
    assert ranges.proves(N * M) and not ranges.holds(N * M)
    assert ranges.is_exact(X) and not ranges.cannot_overflow(X) and not ranges.is_exact(-X)


def test_bounds_may_go_round_in_a_circle():
    ranges = Ranges()
    ranges.assume(X, upper=[Y])
    ranges.assume(Y, upper=[X])
    assert not ranges.proves(-X)


def polynomials(draw, atoms, coefficients=(-2, -1, -1, 1, 1, 2)):
    monomials = st.lists(st.sampled_from(atoms), min_size=1, max_size=draw(st.sampled_from([1, 1, 2])))
    terms = draw(st.lists(st.tuples(st.sampled_from(coefficients), monomials), min_size=1, max_size=3))
    return draw(st.integers(-2, 2)) + sum(n * math.prod(factors) for n, factors in terms)


@CHEAPLY
@given(st.data())
def test_what_is_proved_is_true_at_every_point(data):
    ranges, atoms, claims = Ranges(), [N, X], []
    ranges.assume(N, small=True)
    ranges.assume(X, small=True)
    for atom in (I, Y):
        low, high = (polynomials(data.draw, atoms) for _ in range(2))
        ranges.assume(atom, lower=[low], upper=[high], small=True)
        claims += [atom - low, high - atom]
        atoms.append(atom)
    points = (
        dict(zip("nxiy", p, strict=True)) for p in itertools.product(range(3), range(-2, 3), range(4), range(-3, 4))
    )
    points = [point for point in points if all(evaluate(claim, point) >= 0 for claim in claims)]
    for extreme, truth in ((ranges.maximum, max), (ranges.minimum, min)):
        a, b = (polynomials(data.draw, atoms) for _ in range(2))
        atoms.append(found := extreme(a, b))
        assert all(evaluate(found, p) == truth(evaluate(a, p), evaluate(b, p)) for p in points)
    # The least false claim of each family is the hardest not to prove.
    for dim in (polynomials(data.draw, atoms), *claims, claims[1] + claims[2], atoms[-1] - atoms[-2]) if points else ():
        values = [evaluate(dim, point) for point in points]
        assert not ranges.proves(dim - min(values) - 1) and not ranges.proves(max(values) - 1 - dim)
        assert ranges.interval(dim).low <= min(values) and max(values) <= ranges.interval(dim).high


@CHEAPLY
@given(st.data())
def test_what_holds_is_true_when_arithmetic_wraps(data):
    ranges, atoms, coefficients = Ranges(), [N, M, X], (-(2**11), -1, 1, 1, 3, 2**11)
    ranges.assume(N, small=True)
    edges = itertools.product([0, 1, SMALL], [0, 2**62, 2**63 - 1], [-(2**63), -1, 0, 2**63 - 1])
    points = [dict(zip("nmx", point, strict=True)) for point in edges]
    for extreme, truth in ((ranges.maximum, max), (ranges.minimum, min)):
        a, b = (polynomials(data.draw, atoms, coefficients) for _ in range(2))
        atoms.append(found := extreme(a, b))
        for p in points:
            assert wrapped(evaluate(found, p)) == truth(wrapped(evaluate(a, p)), wrapped(evaluate(b, p)))
        for dim in (a, b, found, found - a, b - found):
            values = [evaluate(dim, point) for point in points]
            assert not ranges.is_exact(dim) or values == list(map(wrapped, values))
            assert not ranges.holds(dim) or min(map(wrapped, values)) >= 0
