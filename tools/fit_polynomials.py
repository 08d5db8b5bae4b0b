"""Derive the polynomials of the native back end's vector math, and rewrite `coefficients.py`. Needs mpmath."""

import itertools
from pathlib import Path

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "runtime/tostatic_runtime/backends/cpu/math/coefficients.py"
GRID_POINTS = 600
EXCHANGES = 12
mp.mp.dps = 70


def minimax(function, weight, low, high, terms):
    """Remez's exchange on a grid: the coefficients that minimise the largest weighted error, and that error."""
    grid = [low + (high - low) * (1 - mp.cospi(mp.mpf(i + 0.5) / GRID_POINTS)) / 2 for i in range(GRID_POINTS)]
    wanted, weights = [function(x) for x in grid], [weight(x) for x in grid]
    chosen = [round((i + 0.4) * (GRID_POINTS - 1) / (terms + 1)) for i in range(terms + 1)]
    for _ in range(EXCHANGES):
        rows = [[grid[i] ** p for p in range(terms)] + [(-1) ** n / weights[i]] for n, i in enumerate(chosen)]
        coefficients = list(mp.lu_solve(rows, [wanted[i] for i in chosen]))[:terms]
        errors = [(mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(grid, wanted, weights, strict=True)]
        runs = itertools.groupby(range(GRID_POINTS), key=lambda i, errors=errors: errors[i] > 0)
        chosen = [max(run, key=lambda i, errors=errors: abs(errors[i])) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)
    return coefficients, max(map(abs, errors))


def atanh_tail(z):
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def sinc(z):
    return mp.sinc(mp.sqrt(z))


HALF_LN2 = mp.log(2) / 2 * 1.001
EIGHTH_TURN = mp.pi / 4 * 1.01
LARGEST_RATIO = (3 - 2 * mp.sqrt(2)) ** 2 * 1.001

# Name: what P stands for, P itself, the relative error of the result per error in P, and by bits (low, high, terms).
FITS = {
    "EXP": (
        "exp(r) = 1 + r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        {32: (-HALF_LN2, HALF_LN2, 4), 64: (-HALF_LN2, HALF_LN2, 10)},
    ),
    "EXPM1": (
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        {32: (-HALF_LN2, HALF_LN2, 5), 64: (-HALF_LN2, HALF_LN2, 11)},
    ),
    "COTH": (
        "r coth(r) = 1 + r^2 P(r^2)",
        lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        {32: (0, HALF_LN2**2 / 4, 2), 64: (0, HALF_LN2**2 / 4, 5)},
    ),
    "LOG": (
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        atanh_tail,
        lambda z: z / 2,
        {32: (0, LARGEST_RATIO, 3), 64: (0, LARGEST_RATIO, 7)},
    ),
    "WIDE_LOG": (
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2), to ten bits more than the type has",
        lambda z: (atanh_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        {32: (0, LARGEST_RATIO, 3), 64: (0, LARGEST_RATIO, 7)},
    ),
    "SIN": (
        "sin(r) = r + r^3 P(r^2)",
        lambda z: (sinc(z) - 1) / z,
        lambda z: z / sinc(z),
        {32: (0, EIGHTH_TURN**2, 3), 64: (0, EIGHTH_TURN**2, 6)},
    ),
    "COS": (
        "cos(r) = 1 + r^2 P(r^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        {32: (0, EIGHTH_TURN**2, 4), 64: (0, EIGHTH_TURN**2, 7)},
    ),
    "ERF": (
        "erfc(x) = exp(-x - x P(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {32: (0, mp.mpf(4), 9), 64: (0, mp.mpf(6), 23)},
    ),
}


def main():
    lines = ['"""Minimax polynomials by float width, constant term first. Written by `tools/fit_polynomials.py`."""']
    lines.append("\n# fmt: off")
    for name, (meaning, function, weight, by_bits) in FITS.items():
        lines += [f"# {meaning}", f"{name} = {{"]
        for bits, (low, high, terms) in by_bits.items():
            coefficients, error = minimax(function, weight, low, high, terms)
            numbers = [str(np.dtype(f"float{bits}").type(c)) for c in coefficients]
            lines.append(f"    {bits}: (  # Relative error 2^{float(mp.log(error, 2)):.1f}")
            lines += [f"        {', '.join(numbers[i : i + 4])}," for i in range(0, terms, 4)]
            lines.append("    ),")
        lines.append("}")
    OUTPUT.write_text("\n".join([*lines, "# fmt: on\n"]))


if __name__ == "__main__":
    main()
