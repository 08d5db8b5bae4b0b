"""Views, writes, and names that are one array on some paths only."""

import numpy as np
import pytest

import tostatic as ts
from differential import (
    VECTORS,
    X,
    assert_refused_at_step,
    assert_same_steps,
    matches,
    outcome,
    refused,
    scenario,
)

MATRICES = [np.outer(x[:3], x) + np.arange(4) for x in VECTORS]


@matches
def test_scalar_read_is_a_copy_and_a_row_is_a_view(x):
    m = np.outer(x, x)
    s, row, picked, boxed = m[0, 0], m[1], m[np.array(2)], m[3, 3, ...]
    for part in (s, row, picked, boxed):
        part += 1
    return m, s, picked


@matches
def test_row_at_a_run_time_index_is_a_view(x):
    m = np.outer(x, x)
    row = m[np.argmax(x)]
    row *= 2
    m += 1
    return m, row


@matches
def test_view_keeps_the_index_that_it_was_made_with(x):
    k = int(x[0] > 0)
    tail = x[k:]
    k += 1
    tail[0] = 9
    return x, k


@matches
def test_write_to_whichever_was_chosen(x):
    a, b = x * 1, x * 2
    c = a if x[0] > 0 else b
    c[0] = 7
    a[1] = 8
    return a, b, c.copy(), c is a


@matches
def test_write_to_an_argument_on_some_paths(x):
    y = x if x[0] > 0 else x.copy()
    y *= 2
    return y.sum()


@matches
def test_three_buffers_rotate(x):
    a, b, c = x.copy(), x * 2, x * 3
    first = a
    for _ in range(int(abs(x[1]) * 2)):
        c[:] = a + np.sin(b)
        a, b, c = b, c, a
    return first.copy(), a.copy()


@matches
def test_previous_is_the_same_array_as_current(x):
    current = x.copy()
    previous = np.zeros(4)
    while np.abs(current - previous).max() > 0.1:
        previous = current
        current *= 0.5
    return current.sum()


@matches
def test_best_so_far_is_changed_by_later_writes(x):
    best = work = x.copy()
    for k in range(40):
        work = work + np.sin(k)
        if work[0] > best[0]:
            best = work
        work[1] += 1
    return best.sum()


@matches
def test_carry_is_the_argument_on_its_first_trip_only(x):
    for _ in range(int(abs(x[1]) * 2)):
        x += 1
        x = x * 2
    return x.sum()


@matches
def test_write_to_one_of_two_slices(x):
    part = x[:2] if x[0] > 0 else x[2:]
    part += 1
    return x.sum()


@matches(calls=MATRICES)
def test_row_that_a_loop_picks_is_a_view(m):
    best = None
    for i in range(int(m[0, 0]) + 1):
        if best is None or m[i % 3].sum() > best.sum():
            best = m[i % 3]
    if best is not None:
        best[1:] *= 2
    m[0] += 1
    return best, {"row": best}


@matches
def test_view_on_one_path_and_a_copy_on_another(x):
    part = x[1:]
    if x[0] > 0:
        part = part * 2
    for k in range(40):
        part[k % 3] += x[1]  # which may be one of its elements
        part /= 4
    return part


@matches
def test_joined_view_is_iterated_and_stacked(x):
    part = x[1:] if x[0] > 0 else x[::-1]
    for i, (v, w) in enumerate(zip(part, reversed(part), strict=True)):
        part[i] = v + 2 * w
    return np.stack([part, part])


def test_views_of_different_dtypes_do_not_join(jit):
    def fn(x):
        part = x[1:] if x[0] > 0 else x.astype(int)[1:]
        return part[0]

    with pytest.raises(ts.JoinError):
        jit(fn)(X)


@refused(ts.AliasError)
def test_two_names_for_a_joined_view(x):
    if x[0] > 0:
        one = other = x[:2]
    else:
        one, other = x[2:], x[2:]
    one += 1
    return one is other


@matches
def test_slice_shrinks_round_a_loop(x):
    rest = x
    while len(rest) > 1 and rest[0] > 0:
        rest = rest[1:]
        rest[0] += 1
    return rest.sum()


@matches
def test_zero_dimensional_array_is_written_in_place(x):
    total = np.array(0.0)
    same = total
    for v in np.tile(x, 10):
        total += v
    return same


@matches
def test_asarray_and_astype_copy_only_when_they_must(x):
    np.asarray(x)[0] = 1
    np.array(x)[1] = 1
    x.astype(np.float64)[2] = 1
    x.astype(np.float64, copy=False)[3] = 1
    np.asarray(x, np.float32)[0] = 5
    (+x)[1] = 3
    return x


VIEWS = {
    "transpose": lambda m: m.T,
    "reshape": lambda m: m.reshape(2, -1),
    "ravel": lambda m: m.ravel(),
    "flatten": lambda m: m.flatten(),
    "flip": lambda m: np.flip(m, 0),
    "rot90": lambda m: np.rot90(m),
    "squeeze": lambda m: np.squeeze(m[None]),
    "atleast_3d": lambda m: np.atleast_3d(m),
    "moveaxis": lambda m: np.moveaxis(m, 0, 1),
    "split": lambda m: np.split(m, 2, axis=1)[1],
    "real": lambda m: m.real,
    "view": lambda m: m.view(),
    "view_as_integers": lambda m: m.view(np.int64),
    "diagonal": lambda m: np.diagonal(m),
    "einsum_diagonal": lambda m: np.einsum("ii->i", m[:, :3]),
    "einsum_transpose": lambda m: np.einsum("ij->ji", m),
    "broadcast_to": lambda m: np.broadcast_to(m, (2, 3, 4)),
    "windows": lambda m: np.lib.stride_tricks.sliding_window_view(m, 2, axis=1),
    "ascontiguousarray": lambda m: np.ascontiguousarray(m),
    "asfortranarray": lambda m: np.asfortranarray(m),
    "ravel_of_transpose": lambda m: m.T.ravel(),
    "reshape_of_columns": lambda m: m[:, ::2].reshape(-1),
    "conj": lambda m: m.conj(),
    "diff_zero_times": lambda m: np.diff(m, 0),
    "require": lambda m: np.require(m),
    "nan_to_num": lambda m: np.nan_to_num(m, copy=False),
    "trim_zeros": lambda m: np.trim_zeros(m[0]),
    "meshgrid": lambda m: np.meshgrid(m[0], copy=False)[0],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("side", ["view", "base"])
def test_write_is_seen_where_numpy_shares_memory(name, side, jit):
    make = VIEWS[name]

    def write(m):
        view = make(m)
        (view if side == "view" else m)[...] = 5
        return view.copy(), m.copy()

    def steps(jit):
        static = jit(write)
        for order in "CF":
            m = MATRICES[0].copy(order)
            yield outcome(static, m), m

    if name in ("view_as_integers", "require"):
        assert_refused_at_step(steps, jit, ts.UnsupportedError)
    else:
        assert_same_steps(steps, jit)


@matches(calls=[np.asfortranarray(m) for m in MATRICES], gradients=False)
def test_result_of_a_ufunc_keeps_the_order_of_its_operand(m):
    doubled = m * 2
    doubled.ravel()[0] = 99
    return doubled


@matches(calls=MATRICES)
def test_write_through_a_reshape_of_zeros(m):
    z = np.zeros((3, 4))
    z.reshape(-1)[::5] = m[:, 0]
    z.flat[1] = m[0, 1]
    return z


@matches(calls=MATRICES)
def test_methods_and_functions_that_write(m):
    m[0].sort()
    m[1].fill(m[2, 0])
    np.fill_diagonal(m, 2)
    np.copyto(m[2], m[0], where=m[0] > 1)
    np.clip(m, -1, 3, out=m)
    np.cumsum(m, axis=0, out=m)
    np.put(m, [0], m[2, 2])


@matches
def test_out_is_the_result(x):
    y = np.zeros(4)
    z = np.multiply(x, 2, out=y, where=x > 0)
    z[3] = 1
    return y, z is y


@matches
def test_overlapping_writes(x):
    x[1:] += x[:-1]
    x[::-1] = x
    x[[0, 0, 1]] = x[1:]
    x -= x[0]


@matches(gradients=False)
def test_in_place_casts_follow_numpy(x):
    narrow, whole = np.ones(4, np.float32), np.ones(4, int)
    narrow += x
    if x[0] > 0:
        whole += x
    return narrow, whole


@matches
def test_constants_are_fresh_on_each_call(x):
    z, table = np.zeros(4), np.array([1.0, 2.0, 3.0, 4.0])
    z += x
    table[0] += x[0]
    return z, table


@scenario
def test_results_of_two_calls_share_nothing(jit):
    f = jit(lambda x: (np.arange(3.0), [1], {"a": np.zeros(2)}, x + 0, x + 0))
    first = f(X)
    first[0][0] = first[1][0] = first[2]["a"][0] = first[3][0] = 9
    yield first, f(X), X


@scenario
def test_results_share_memory_as_they_do_eagerly(jit):
    @jit
    def f(x):
        y = x * 2
        return x, x[1:], y, y, y[::2], np.asarray(x)

    x = X.copy()
    same, tail, y, again, evens, plain = f(x)
    tail[0], evens[1] = 7, 8
    yield same is x, plain is x, again is y, x, y


@scenario
def test_read_only_argument(jit):
    @jit
    def f(x, n):
        if n > 0:
            x[0] = 1
            print("written")
        return x.sum()

    x = X.copy()
    x.flags.writeable = False
    yield f(x, np.int64(0))
    yield outcome(f, x, np.int64(1)), x


@scenario
def test_arguments_overlap_on_some_calls(jit):
    @jit
    def f(a, b):
        a += 1
        return a + b

    for pick in [lambda z: (z[:3], z[3:]), lambda z: (z[:3], z[1:4]), lambda z: (z[2:5], z[4:1:-1]), lambda z: (z, z)]:
        z = np.arange(6.0)
        yield f(*pick(z)), z
    yield f(np.ones(6), np.zeros(6))


@scenario
def test_argument_overlaps_a_captured_array(jit):
    table = np.arange(6.0)

    @jit
    def f(a):
        a *= 2
        return table.sum()

    for a in (np.ones(3), table[:3], table[3:], np.ones(3)):
        yield f(a), table


@scenario
def test_is_between_arguments(jit):
    f = jit(lambda a, b: 1 if a is b else 2)
    yield f(X, -X), f(X, X), f(X, X[:]), f(X, -X)
