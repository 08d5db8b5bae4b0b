"""Scientific loop nests in plain NumPy. NumPy, Numba and tostatic all run the same source."""

import numpy as np

from .case import Case


def triangular_solve(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def cholesky(a):
    lower = np.zeros_like(a)
    for j in range(len(a)):
        lower[j, j] = np.sqrt(a[j, j] - np.sum(lower[j, :j] ** 2))
        for i in range(j + 1, len(a)):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


def lu(a):
    a = a.copy()
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def gauss_seidel(u, sweeps):
    u = u.copy()
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


def heat_3d(u, steps):
    u, v = u.copy(), u.copy()
    for _ in range(steps):
        centre = u[1:-1, 1:-1, 1:-1]
        v[1:-1, 1:-1, 1:-1] = centre + 0.1 * (
            (u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1])
            + (u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1])
            + (u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2])
            - 6.0 * centre
        )
        u, v = v, u
    return u


def n_body(position, velocity, mass, steps):
    position, velocity = position.copy(), velocity.copy()
    for _ in range(steps):
        for i in range(len(mass)):
            offset = position - position[i]
            pull = mass / (np.sum(offset**2, axis=1) + 0.01) ** 1.5
            velocity[i] += 0.001 * np.sum(offset * pull[:, None], axis=0)
        position += 0.001 * velocity
    return position


def sparse_matvec(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        row = slice(starts[i], starts[i + 1])
        y[i] = values[row] @ x[columns[row]]
    return y


def mandelbrot(grid, limit):
    counts = np.zeros(grid.shape, np.int64)
    for i in range(grid.shape[0]):
        for j in range(grid.shape[1]):
            z, count = 0j, 0
            while count < limit and abs(z) <= 2.0:
                z = z * z + grid[i, j]
                count += 1
            counts[i, j] = count
    return counts


def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0xEDB88320
            else:
                crc >>= 1
    return crc ^ 0xFFFFFFFF


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i, j] = table[i - 1, j - 1]
            else:
                table[i, j] = 1 + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
    return table[-1, -1]


def convolve(image, kernel):
    height, width = image.shape[0] - kernel.shape[0] + 1, image.shape[1] - kernel.shape[1] + 1
    out = np.zeros((height, width), image.dtype)
    for i in range(kernel.shape[0]):
        for j in range(kernel.shape[1]):
            out += kernel[i, j] * image[i : i + height, j : j + width]
    return out


def gram_schmidt(a):
    q, r = a.copy(), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.sum(q[:, k] ** 2))
        q[:, k] /= r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.sum(q[:, k] * q[:, j])
            q[:, j] -= r[k, j] * q[:, k]
    return q, r


def floyd_warshall(distance):
    distance = distance.copy()
    for k in range(len(distance)):
        for i in range(len(distance)):
            for j in range(len(distance)):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])
    return distance


def conjugate_gradient(a, b):
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    size = residual @ residual
    while size > 1e-20:
        image = a @ direction
        step = size / (direction @ image)
        x += step * direction
        residual -= step * image
        size, previous = residual @ residual, size
        direction = residual + size / previous * direction
    return x


def kalman_filter(motion, readings):
    sensor, state, spread = np.eye(4)[:2].copy(), np.zeros(4), np.eye(4)
    for reading in readings:
        state, spread = motion @ state, motion @ spread @ motion.T + 0.1 * np.eye(4)
        gain = spread @ sensor.T @ np.linalg.inv(sensor @ spread @ sensor.T + np.eye(2))
        state, spread = state + gain @ (reading - sensor @ state), spread - gain @ sensor @ spread
    return state


def metropolis(rng, chain):
    chain = chain.copy()
    for i in range(1, len(chain)):
        proposal = chain[i - 1] + rng.normal()
        is_accepted = rng.random() < np.exp(chain[i - 1] ** 2 - proposal**2)
        chain[i] = proposal if is_accepted else chain[i - 1]
    return chain


def _positive_definite(rng, n):
    factor = rng.normal(size=(n, n))
    return factor @ factor.T / n + 0.1 * np.eye(n)


def _sparse_rows(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(4, 28, size=n))])
    return starts, rng.integers(n, size=starts[-1]), rng.random(starts[-1]), rng.random(n)


def _complex_plane(n):
    return np.linspace(-2.0, 0.5, n) + 1j * np.linspace(-1.25, 1.25, n)[:, None]


LOOP_NESTS = {
    case.function.__name__: case
    for case in [
        Case(triangular_solve, 500, lambda rng, n: (np.linalg.cholesky(_positive_definite(rng, n)), rng.random(n))),
        Case(cholesky, 150, lambda rng, n: (_positive_definite(rng, n),)),
        Case(lu, 200, lambda rng, n: (rng.normal(size=(n, n)),)),
        Case(gauss_seidel, 100, lambda rng, n: (rng.random((n, n)), 10)),
        Case(heat_3d, 48, lambda rng, n: (rng.random((n, n, n)), 20)),
        Case(n_body, 200, lambda rng, n: (*rng.normal(size=(2, n, 3)), rng.random(n), 10)),
        Case(sparse_matvec, 10_000, _sparse_rows),
        Case(mandelbrot, 80, lambda rng, n: (_complex_plane(n), 50)),
        Case(crc32, 20_000, lambda rng, n: (rng.integers(256, size=n, dtype=np.uint8),)),
        Case(edit_distance, 300, lambda rng, n: tuple(rng.integers(4, size=(2, n)))),
        Case(convolve, 400, lambda rng, n: (rng.random((n, n), np.float32), rng.random((7, 7), np.float32))),
        Case(gram_schmidt, 100, lambda rng, n: (rng.normal(size=(2 * n, n)),)),
        Case(floyd_warshall, 50, lambda rng, n: (rng.integers(1, 100, size=(n, n)),)),
        Case(conjugate_gradient, 200, lambda rng, n: (_positive_definite(rng, n), rng.random(n))),
        Case(kalman_filter, 500, lambda rng, n: (rng.random((4, 4)) / 4, rng.random((n, 2)))),
        Case(metropolis, 5000, lambda rng, n: (rng, np.zeros(n))),
    ]
}
