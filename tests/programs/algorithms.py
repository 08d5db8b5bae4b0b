from collections import deque

import numpy as np

from programs import program


@program(lambda rng: (rng.normal(size=(4, 4)),))
def determinant_by_pivoting(a):
    sign = 1
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
            sign = -sign
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])
    return sign * np.prod(a.diagonal())


@program(lambda rng: (rng.uniform(1, 3, 2),))
def adaptive_simpson(theta):
    def f(x):
        return np.sin(theta[0] * x) * np.exp(-theta[1] * x)

    def rule(a, b):
        return (b - a) / 6 * (f(a) + 4 * f((a + b) / 2) + f(b))

    total, pending = 0.0, [(0.0, 2.0, rule(0.0, 2.0))]
    while pending:
        a, b, whole = pending.pop()
        middle = (a + b) / 2
        left, right = rule(a, middle), rule(middle, b)
        if abs(left + right - whole) < 1e-4:
            total += left + right
        else:
            pending += [(a, middle, left), (middle, b, right)]
    return total


@program(lambda rng: (rng.uniform(1, 9, (5, 5)),))
def dijkstra(weights):
    distance, unseen = np.full(len(weights), np.inf), np.ones(len(weights), bool)
    distance[0] = 0
    while unseen.any():
        u = np.where(unseen, distance, np.inf).argmin()
        unseen[u] = False
        for v in np.flatnonzero(unseen):
            if (through := distance[u] + weights[u, v] ** 2) < distance[v]:
                distance[v] = through
    return distance


@program(lambda rng: (rng.normal(size=(8, 2)),))
def area_of_the_convex_hull(points):
    def half(ordered):
        chain = []
        for p in ordered:
            while len(chain) >= 2:
                (ax, ay), (bx, by) = chain[-1] - chain[-2], p - chain[-2]
                if ax * by - ay * bx > 0:
                    break
                chain.pop()
            chain.append(p)
        return chain[:-1]

    points = points[np.argsort(points[:, 0])]
    x, y = np.array(half(points) + half(points[::-1])).T
    return 0.5 * abs(x @ np.roll(y, 1) - y @ np.roll(x, 1))


@program(lambda rng: (rng.uniform(-0.5, 0.5, 2),))
def descent_with_backtracking(x):
    def cost(v):
        return (1 - v[0]) ** 2 + 3 * (v[1] - v[0] ** 2) ** 2

    for _ in range(4):
        bend = 6 * (x[1] - x[0] ** 2)
        slope, size = np.array([2 * x[0] - 2 - 2 * x[0] * bend, bend]), 1
        while cost(x - size * slope) > cost(x) - 0.3 * size * slope.dot(slope):
            size /= 2
        x = x - size * slope
    return x


@program(lambda rng: (rng.random((5, 5)) < 0.55,), smooth=False)
def label_islands(land):
    labels, count = np.zeros(land.shape, np.int32), 0
    for start in np.argwhere(land):
        if labels[tuple(start)]:
            continue
        count += 1
        queue = deque([tuple(start)])
        while queue:
            i, j = queue.popleft()
            if 0 <= i < 5 and 0 <= j < 5 and land[i, j] and not labels[i, j]:
                labels[i, j] = count
                queue.extend((i + di, j + dj) for di, dj in [(0, 1), (1, 0), (0, -1), (-1, 0)])
    return labels, count


@program(lambda rng: (rng.integers(0, 3, 7, np.uint8), rng.integers(0, 3, 5, np.uint8)), smooth=False)
def edit_distance(a, b):
    previous = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        row = [i]
        for j, right in enumerate(b, 1):
            row.append(min(row[-1] + 1, previous[j] + 1, previous[j - 1] + int(left != right)))
        previous = row
    return previous[-1]


@program(lambda rng: (rng.integers(0, 8, (6, 2)),), smooth=False)
def union_find(pairs):
    parent = np.arange(8)

    def find(k):
        while parent[k] != k:
            parent[k] = k = parent[parent[k]]
        return k

    for a, b in pairs:
        parent[find(a)] = find(b)
    return [find(k) for k in range(8)]
