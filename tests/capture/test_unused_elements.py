"""An element that the result does not use adds nothing to a gradient, whatever its own slope."""

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.passes import optimize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.array([-1.0, 0.0, 2.0, 3.0])  # `sqrt` and `log` have no finite slope at the first two
W = np.array([[0.3, -0.2], [0.5, 0.7]])
DATA = np.array([[1.0, 2.0], [np.nan, 0.5], [0.3, np.inf], [-1.0, 0.4]])
VALID = np.isfinite(DATA).all(axis=1)

WAYS = {
    "eager": lambda fn: fn,
    "interpreter": lambda fn: ts.to_static(fn, backend="numpy"),
    "native": lambda fn: ts.to_static(fn, backend="native"),
}
each_way = pytest.mark.parametrize("convert", WAYS.values(), ids=WAYS)


def each(**cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases)


def differences(fn, x, step=1e-6):
    units = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(fn(x + unit) - fn(x - unit)) / (2 * step) for unit in units], x.shape)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


def slope_along(fn, direction):
    return lambda x: np.sum(ts.value_and_grad(fn)(x)[1] * direction)


def direction_for(x):
    return np.cos(np.arange(x.size)).reshape(x.shape)


def pair_energy(x):
    r = np.sqrt((x[:, None] - x) ** 2)
    np.fill_diagonal(r, np.inf)
    return np.sum(1 / r)


def overwritten(x):
    y = np.sqrt(x)
    y[:2] = x[2:]
    return np.sum(y**3)


def overwritten_through_a_view(x):
    y = np.log(x).reshape(2, 2)
    y.T[:, 0] = 1.0
    return np.sum(y**2)


def written_twice(x):
    y = x[2:] * 0
    y[[0, 1, 0, 1]] = np.sqrt(x)
    return np.sum(y)


def written_under_a_mask(x):
    y = np.log(x)
    y[x < 1] = 0
    return y @ y


def read_in_a_loop(x):
    y, total, k = np.sqrt(x), 0.0, 3
    while x[k] > 1:
        total, k = total * y[k] + y[k], k - 1
    return total


def written_in_a_loop(x):
    y, k = np.log(x), 0
    while x[k] < 1:
        y[k] = y[3] / x[2]
        k += 1
    return np.sum(y * y)


def carried_round_a_loop(x):
    y = x
    while y[3] > 1.2:
        y = np.sqrt(y)
    return y[2] * y[3]


def chosen_in_a_branch(x):
    y = np.sqrt(x)
    total = np.sum(y[2:])
    if x[3] < 0:
        total = total + np.sum(y)
    return total


def appended(x):
    rows, y = [], x
    while y[3] < 20:
        rows.append(np.log(y))
        y = y * 2
    return np.sum(np.stack(rows)[:, 2:] ** 2)


def appended_and_read(x):
    rows, y = [], x
    while y[3] < 20:
        rows += [np.sqrt(y), y * y]
        y = y * 2
    return rows[2][3] + np.sum(rows[-1]) + np.sum(np.concatenate(rows)[2::4])


def attention(x):
    keys = np.sqrt(x)[:, None] * W[0]
    scores = np.where(np.outer(x > 1, x > 1), keys @ keys.T, -np.inf)  # two rows have nothing to attend to
    weights = np.exp(scores - np.max(scores, axis=1, keepdims=True))
    return np.sum((weights / np.sum(weights, axis=1, keepdims=True) @ np.arange(4.0))[2:])


UNUSED = each(
    where=lambda x: np.where(x > 0.5, np.sqrt(x), 1.0).sum(),
    select=lambda x: np.select([x > 2.5, x > 0.5], [np.log(x), np.sqrt(x)]).sum(),
    scalar_where=lambda x: np.where(x[1] > 0.5, 1 / x[1], x[2] ** 3) + 0,
    mask=lambda x: np.log(x)[x > 0.5].sum(),
    where_argument=lambda x: np.divide(1.0, x, out=np.zeros_like(x), where=x > 0.5).sum(),
    mean_where=lambda x: np.mean(np.log(x), where=x > 0.5),
    nansum=lambda x: np.nansum(np.sqrt(x - 0.5)),
    nanstd=lambda x: np.nanstd(np.log(x - 0.5)) + np.nanmedian(np.sqrt(x - 0.5)),
    maximum=lambda x: np.maximum(np.log(x * x), -5).sum(),
    fmax=lambda x: np.fmax(np.sqrt(x), 0.5).sum(),
    max=lambda x: np.max(np.cbrt(x)) + np.maximum.accumulate(np.cbrt(x)[::-1]).sum(),
    clip=lambda x: np.clip(1 / (x * x), 0, 2).sum(),
    triu=lambda x: np.triu(1 / (x[:, None] - x), 1).sum(),
    sliced=lambda x: np.sum(np.exp(np.sqrt(x) * x[3])[2:]),
    gathered=lambda x: np.sqrt(x)[[3, 2, 3]].sum(),
    diagonal=lambda x: np.trace(np.sqrt(np.outer(x + 0.5, x + 0.5))),
    sorted=lambda x: np.sort(np.sqrt(x - 0.5))[:2] @ W[0],
    joined=lambda x: np.concatenate([np.sqrt(x[::-1]), np.log(x)])[[0, 7]].prod(),
    scans=lambda x: np.cumsum(np.sqrt(x[::-1]))[1] + np.cumprod(np.log(x[::-1]))[1],
    convolved=lambda x: np.convolve(np.sqrt(x), x[2:], "valid")[2],
    row_sums=lambda x: np.sum(np.sqrt(x).reshape(2, 2), axis=1)[1] + np.prod(np.log(x).reshape(2, 2), axis=1)[1],
    row_norms=lambda x: np.linalg.norm(np.log(x).reshape(2, 2), axis=1)[1],
    missing_data=lambda x: np.nansum((x[2] * DATA[:2] - x[3]) ** 2),
    rows_of_a_product=lambda x: np.sum(np.tanh(DATA @ x.reshape(2, 2))[VALID]),
    columns_of_a_product=lambda x: np.sum(np.sin(x.reshape(2, 2) @ DATA.T)[:, VALID]),
    matrix_times_vector=lambda x: np.where(VALID, (DATA @ x[2:]) ** 2, 0).sum(),
    both_factors=lambda x: np.sum((np.sqrt(x).reshape(2, 2) @ (W * x[3]))[1] ** 2),
    stacked_product=lambda x: np.sum((np.log(x).reshape(2, 1, 2) @ (W * x[3]))[1] ** 2),
    stacked_inverse=lambda x: np.linalg.inv(np.sqrt(x)[:, None, None] * W + np.eye(2))[2:].sum(),
    singular_slogdet=lambda x: np.linalg.slogdet(x[:, None, None] * W)[1][2:].sum(),
    right_hand_sides=lambda x: np.linalg.solve(W * x[3], np.log(x).reshape(2, 2).T)[:, 1].sum(),
    other_triangle=lambda x: np.linalg.cholesky(np.sqrt(x[[3, 0, 2, 3]].reshape(2, 2))).sum(),
    pair_energy=pair_energy,
    overwritten=overwritten,
    overwritten_through_a_view=overwritten_through_a_view,
    written_twice=written_twice,
    written_under_a_mask=written_under_a_mask,
    read_in_a_loop=read_in_a_loop,
    written_in_a_loop=written_in_a_loop,
    carried_round_a_loop=carried_round_a_loop,
    chosen_in_a_branch=chosen_in_a_branch,
    appended=appended,
    appended_and_read=appended_and_read,
    attention=attention,
)


@each_way
@UNUSED
def test_first_order(fn, convert):
    assert_close(convert(ts.value_and_grad(fn))(X)[1], differences(fn, X))


@pytest.mark.parametrize("way", ["eager", "interpreter"])
@UNUSED
def test_second_order(fn, way):
    slope = slope_along(fn, direction_for(X))
    assert_close(WAYS[way](ts.value_and_grad(slope))(X)[1], differences(slope, X))


@each_way
@each(where=lambda x: np.where(x > 0.5, np.exp(np.sqrt(x) * x[3]), 0).sum(), loop=carried_round_a_loop)
def test_third_order(fn, convert):
    curvature = slope_along(slope_along(fn, direction_for(X)), X + 2)
    assert_close(convert(ts.value_and_grad(curvature))(X)[1], differences(curvature, X))


@each_way
def test_a_zero_by_arithmetic_is_not_unused(convert):
    fn = ts.value_and_grad(lambda x: np.where(x >= 0, np.sqrt(x) ** 2 + np.exp(np.log(x)), 0).sum())
    np.testing.assert_allclose(convert(fn)(X)[1], [0, np.nan, 2, 2])


@each_way
def test_a_used_nan_still_shows(convert):
    for fn in (lambda x: np.sum((DATA @ x[2:])[:2]), lambda x: np.max(np.sqrt(x))):
        assert np.isnan(convert(ts.value_and_grad(fn))(X)[1]).any()


def roots(x):
    return np.sqrt(x)


def last_two(y):
    return np.sum(y[2:] ** 3)


def growing(x):
    rows, y = [], x
    while y[3] < 20:
        rows.append(np.log(y))
        y = y * 2
    return rows


def ends_of(rows):
    total = 0.0
    for row in rows:
        total = total + row[2] * row[3]
    return total


@pytest.mark.parametrize("backend", ["numpy", "native"])
@each(
    masked_afterwards=lambda jit: lambda x: last_two(jit(roots)(x)),
    masked_inside=lambda jit: lambda x: jit(last_two)(roots(x)),
    both=lambda jit: lambda x: jit(last_two)(jit(roots)(x)),
    all_inside=lambda jit: jit(carried_round_a_loop),
    lists=lambda jit: lambda x: jit(ends_of)(jit(growing)(x)),
    unused_scalar=lambda jit: lambda x: np.where(x[1] > 1, jit(lambda x: np.log(x[1]))(x), x[2] ** 3) + 0,
)
def test_between_the_tape_and_a_program(fn, backend):
    converted = {}
    plain, mixed = fn(lambda f: f), fn(lambda f: converted.setdefault(f.__code__, ts.to_static(f, backend=backend)))
    x, direction = ts.Parameter(X), direction_for(X)
    mixed(x).backward()
    assert_close(x.grad.numpy(), differences(plain, X))
    (slope,) = ts.grad(mixed(x), [x], create_graph=True)
    (curvature,) = ts.grad(np.sum(slope * direction), [x])
    assert_close(curvature.numpy(), differences(slope_along(plain, direction), X))


@each_way
def test_a_hook_can_make_an_element_used(convert):
    def loss(x):
        y = np.sqrt(x)
        y.register_hook(lambda g: g + np.array([0.0, 0.0, 1.0, 0.0]))
        return y[3]

    x = ts.Parameter(X)
    convert(loss)(x).backward()
    assert_close(x.grad.numpy(), [0, 0, *(0.5 / np.sqrt(X[2:]))])


def stencil(u):
    u = u.copy()
    while u[0] < 5:
        u[0] += 1
        for i in range(1, len(u) - 1):
            u[i] = np.tanh(u[i - 1] * u[i + 1])
    return np.sum(u**2)


def gated(w):
    h, states = np.ones((2, 2)), []
    while len(states) < w[0, 0] + 50:
        z = h @ w
        h = np.tanh(z[:, :2]) / (1 + np.exp(z[:, 2:]))
        states.append(h)
    return np.sum(np.stack(states))


@pytest.mark.parametrize(("fn", "shape"), [(stencil, 100), (gated, (2, 4))])
def test_a_mask_that_no_pole_reads_is_not_computed(fn, shape):
    static = ts.to_static(ts.value_and_grad(fn), backend="numpy")
    static(np.ones(shape))
    results = [value.type for node in optimize(static.programs[0]).body.walk() for value in node.outputs]
    assert not [type for type in results if type.dtype == bool and type.shape]
