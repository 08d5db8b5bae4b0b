import numpy as np

from programs import program


@program(lambda rng: (rng.normal(size=(16, 2)), rng.integers(0, 2, 16)))
def logistic_regression_by_reweighting(features, labels):
    design = np.column_stack([np.ones(len(features)), features])
    beta = np.zeros(design.shape[1])
    for _ in range(25):
        p = 1 / (1 + np.exp(-design @ beta))
        hessian = design.T * (p * (1 - p)) @ design + 0.1 * np.eye(3)
        step = np.linalg.solve(hessian, design.T @ (labels - p) - 0.1 * beta)
        beta += step
        if np.linalg.norm(step) < 1e-4:
            break
    return beta, np.sqrt(np.diag(np.linalg.inv(hessian)))


@program(lambda rng: (np.concatenate([rng.normal(-2, 1, 6), rng.normal(2, 1, 6)]),))
def mixture_by_expectation_maximisation(data):
    means, spreads, weights = np.array([data.min(), data.max()]), np.ones(2), np.full(2, 0.5)
    history = [-np.inf]
    while len(history) < 3 or history[-1] - history[-2] > 1e-2:
        joint = weights / spreads * np.exp(-0.5 * ((data[:, None] - means) / spreads) ** 2)
        share = joint / joint.sum(axis=1, keepdims=True)
        weights, means = share.mean(0), data @ share / share.sum(0)
        spreads = np.sqrt((share * (data[:, None] - means) ** 2).sum(0) / share.sum(0) + 0.01)
        history.append(np.log(joint.sum(1)).sum())
    return means, history[1:]


@program(lambda rng: (rng.normal(size=8),))
def pool_adjacent_violators(y):
    blocks = []
    for value in y:
        blocks.append([value, 1])
        while len(blocks) > 1 and blocks[-2][0] > blocks[-1][0]:
            (b, n), (a, m) = blocks.pop(), blocks.pop()
            blocks.append([(a * m + b * n) / (m + n), m + n])
    return np.concatenate([np.full(count, mean) for mean, count in blocks]) ** 2


@program(lambda rng: (rng.standard_t(2, 15),))
def sigma_clipping(sample):
    while True:
        keep = np.abs(sample - np.median(sample)) < 2 * sample.std()
        if keep.all():
            return sample.std(ddof=1), len(sample)
        sample = sample[keep]


@program(lambda rng: (rng.normal(size=8), rng.integers(1, 6, 8), rng.random(8) < 0.7))
def cox_partial_likelihood(scores, times, observed):
    total = 0
    for t in np.unique(times[observed]):
        events = observed & (times == t)
        total += scores[events].sum() - events.sum() * np.log(np.exp(scores[times >= t]).sum())
    return -total


@program(lambda rng: (rng.normal(size=(8, 3)), rng.normal(size=8)))
def lasso_by_coordinates(a, y, penalty=1.0):
    w, change = np.zeros(a.shape[1]), np.inf
    while change > 1e-3:
        change = 0
        for j, column in enumerate(a.T):
            rho = column @ (y - a @ w + column * w[j])
            new = np.sign(rho) * max(abs(rho) - penalty, 0) / (column @ column)
            change, w[j] = max(change, abs(new - w[j])), new
    return w


@program(lambda rng: (rng.uniform(0.1, 0.4, 3), np.where(rng.random(40) < 0.1, np.nan, rng.normal(size=40))))
def garch_with_missing_returns(theta, returns):
    omega, alpha, beta = theta
    variance, terms = np.nanvar(returns), []
    for r in returns:
        if np.isnan(r):
            variance = omega + (alpha + beta) * variance
            continue
        terms.append(np.log(variance) + r**2 / variance)
        variance = omega + alpha * r**2 + beta * variance
    return 0.5 * sum(terms)


@program(lambda rng: (rng.normal(size=9), rng), smooth=False)
def bootstrap_interval(sample, rng):
    means = [rng.choice(sample, size=len(sample)).mean() for _ in range(50)]
    low, high = np.percentile(means, [5, 95])
    print(f"mean {sample.mean():.3f} in [{low:.3f}, {high:.3f}]")
    return {"low": low, "high": high, "covers": bool(low < 0 < high)}
