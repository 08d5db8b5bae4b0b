"""Sample a logistic regression with the No-U-Turn Sampler, recursive as in Hoffman and Gelman's Algorithm 3."""

import numpy as np

import tostatic as ts

TRUE_WEIGHTS = np.array([1.5, -2.0, 0.5])


def log_posterior(weights, features, labels):
    scores = features @ weights
    return np.sum(labels * scores - np.logaddexp(0, scores)) - weights @ weights / 50


def leapfrog(density, theta, r, grad, step):
    r = r + step / 2 * grad
    theta = theta + step * r
    log_p, grad = density(theta)
    return theta, r + step / 2 * grad, grad, log_p


def goes_on(left, right):
    """Whether neither end of the trajectory has turned back. An end is a position, a momentum and a gradient."""
    span = right[0] - left[0]
    return span @ left[1] >= 0 and span @ right[1] >= 0


def build_tree(density, start, log_u, direction, depth, step, rng):
    """Both ends of 2**depth steps, a proposal, how many points lie in the slice, and whether to go on."""
    if depth == 0:
        theta, r, grad, log_p = leapfrog(density, *start, direction * step)
        joint, end = log_p - r @ r / 2, (theta, r, grad)
        return end, end, theta, int(log_u <= joint), log_u < joint + 1000
    left, right, proposal, count, alive = build_tree(density, start, log_u, direction, depth - 1, step, rng)
    if alive:
        if direction == -1:
            left, _, other, more, alive = build_tree(density, left, log_u, direction, depth - 1, step, rng)
        else:
            _, right, other, more, alive = build_tree(density, right, log_u, direction, depth - 1, step, rng)
        if rng.random() < more / max(count + more, 1):
            proposal = other
        count, alive = count + more, alive and goes_on(left, right)
    return left, right, proposal, count, alive


def transition(density, theta, step, rng):
    r, (log_p, grad) = rng.standard_normal(len(theta)), density(theta)
    log_u = log_p - r @ r / 2 - rng.exponential()
    left = right = (theta, r, grad)
    depth, count, alive = 0, 1, True
    while alive:
        if rng.random() < 0.5:
            left, _, proposal, more, alive = build_tree(density, left, log_u, -1, depth, step, rng)
        else:
            _, right, proposal, more, alive = build_tree(density, right, log_u, 1, depth, step, rng)
        if alive and rng.random() < more / count:
            theta = proposal
        depth, count, alive = depth + 1, count + more, alive and goes_on(left, right)
    return theta


def sample(features, labels, draws, rng, step=0.05):
    def density(weights):
        return ts.value_and_grad(log_posterior)(weights, features, labels)

    chain = np.zeros((draws + 1, features.shape[1]))
    for k in range(draws):
        chain[k + 1] = transition(density, chain[k].copy(), step, rng)
    return chain[1:]


def make_data(rng, rows=1000):
    features = rng.normal(size=(rows, len(TRUE_WEIGHTS)))
    return features, 1.0 * (rng.logistic(size=rows) < features @ TRUE_WEIGHTS)


def main():
    rng = np.random.default_rng(0)
    chain = ts.to_static(sample)(*make_data(rng), 2000, rng)[200:]
    for truth, mean, spread in zip(TRUE_WEIGHTS, chain.mean(axis=0), chain.std(axis=0), strict=True):
        print(f"{mean:5.2f} +- {spread:.2f}; the truth is {truth}")
    return chain


if __name__ == "__main__":
    main()
