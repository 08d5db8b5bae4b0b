"""Fit a predator-prey model with SciPy, using gradients through an ODE solver that chooses its own steps."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import tostatic as ts

TRUE_RATES, START = np.array([1.1, 0.4, 0.1, 0.4]), np.array([6.0, 2.0])


def lotka_volterra(y, rates):
    prey, predators = y
    return np.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


def solve(rates, times, tolerance=1e-7):
    """The populations at `times`, by the Bogacki-Shampine method."""
    y, t, h, path = START, 0.0, 0.1, []
    for stop in times:
        while t < stop:
            step = min(h, stop - t)
            k1 = lotka_volterra(y, rates)
            k2 = lotka_volterra(y + 0.5 * step * k1, rates)
            k3 = lotka_volterra(y + 0.75 * step * k2, rates)
            proposal = y + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
            mismatch = step * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * lotka_volterra(proposal, rates)) / 72
            error = np.abs(mismatch).max().item() / tolerance  # .item(): no gradient through the choice of steps
            if error <= 1:
                y, t = proposal, t + step
            h = step * min(5.0, max(0.2, 0.9 * (error + 1e-12) ** (-1 / 3)))
        path.append(y)
    return np.stack(path)


def misfit(log_rates, times, observed):
    return np.mean(np.log(solve(np.exp(log_rates), times) / observed) ** 2)


def main(plot="fit_ode.png"):
    times = np.linspace(0.5, 12, 24)
    observed = solve(TRUE_RATES, times) * np.random.default_rng(0).lognormal(0, 0.03, (len(times), 2))
    fit = minimize(
        ts.to_static(ts.value_and_grad(misfit)),
        np.log([0.8, 0.3, 0.15, 0.6]),
        args=(times, observed),
        jac=True,
        method="L-BFGS-B",
        callback=lambda intermediate_result: print(f"misfit {intermediate_result.fun:.6f}"),
    )
    rates, fine = np.exp(fit.x), np.linspace(0, 12, 200)

    plt.plot(fine, solve(rates, fine), label=["prey", "predators"])
    plt.plot(times, observed, "k.")
    plt.gca().set(xlabel="time", ylabel="population", title="Observations, and the fitted model")
    plt.legend()
    plt.savefig(plot)
    print(f"fitted {rates.round(3)} in {fit.nfev} evaluations; the truth is {TRUE_RATES}; see {plot}")
    return rates


if __name__ == "__main__":
    main()
