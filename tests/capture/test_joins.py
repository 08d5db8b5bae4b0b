"""What a variable is after paths meet."""

import numpy as np
import pytest

import tostatic as ts
from differential import X, leaf, matches, scenario


@matches
def test_sizes_that_differ(x):
    y = x[:2] if x[0] > 0 else np.concatenate([x, x])
    return y * len(y), y.shape


@matches
def test_run_time_size_of_one_broadcasts(x):
    return x + x[x > 0]


@matches
def test_mismatch_that_is_never_read(x):
    if x[0] > 0:
        scratch = np.outer(x, x)
        y = scratch.sum(0)
    else:
        scratch = "text"
        y = x * len(scratch)
    return y


@matches
def test_temporary_changes_its_type_within_a_trip(x):
    for _ in range(int(abs(x[1]) * 2)):
        t = np.outer(x, x)
        t = t.astype(np.float32).sum() > 0
        x = x + t
    return x


@matches
def test_carries_widen_one_after_another(x):
    a = b = c = 0
    for _ in range(3 + int(abs(x[1]))):
        a, b, c = b, c, c + x[0]
    return a


@matches
def test_both_sizes_of_a_matrix_grow(x):
    m = x[None]
    while m.sum() < 40 and len(m) < 5:
        m = np.pad(m, ((0, 1), (1, 0)), constant_values=3)
    return m


@matches
def test_dict_and_tuple_join_leaf_by_leaf(x):
    return {"a": (x, 1), "b": None} if x[0] > 0 else {"a": (x[:2], 2), "b": x}


@matches
def test_key_added_on_one_path(x):
    table = {}
    if x[0] > 0:
        table["a"] = x
    return table.get("a", -x), len(table)


@matches
def test_keys_in_another_order(x):
    return list({"a": x, "b": -x} if x[0] > 0 else {"b": x, "a": -x})


@matches
def test_signed_zero_survives(x):
    return np.copysign(1, 0.0 if x[0] > 0 else -0.0)


@matches
def test_list_chosen_by_data_is_appended_to(x):
    low, high = [], []
    for v in x:
        (high if v > 0 else low).append(v)
    return low, high


@matches
def test_object_chosen_by_data_is_written(x):
    a, b = {"v": x[0]}, {"v": x[1]}
    (a if x[0] > 0 else b)["v"] = x[2]
    return a, b


@matches(gradients=False)
def test_large_int_does_not_lose_digits_beside_a_small_one(x):
    return np.int8(1) if x[0] > 5 else 2**53 + 1


@scenario
def test_needing_a_gradient_on_one_path(jit):
    f = jit(lambda t, u: (t * 2 if u[0] > 0 else u * 3).sum() + t[0])
    for u in (X, -X):
        t = leaf()
        f(t, ts.to_tensor(u)).backward()
        yield t.grad


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (lambda x: x.astype(np.float32), "float32"),
        (lambda x: x.sum(), "scalar"),
        (lambda x: "text", "str"),
        (lambda x: (x, x), "tuple"),
    ],
)
def test_mismatch_that_is_read_names_the_variable(other, said, jit):
    @jit
    def f(x):
        state = x
        if x[0] > 0:
            state = other(x)
        return state

    with pytest.raises(ts.JoinError, match=f"`state`.*{said}"):
        f(X)


@pytest.mark.parametrize("turn", [0.0, 2.0])
def test_spectrum_is_real_or_complex_as_the_data_has_it(turn):
    def spectrum(m):
        values, vectors = np.linalg.eig(m)
        np.testing.assert_allclose(m @ vectors, vectors * values, atol=1e-12)
        return values, np.abs(np.linalg.eigvals(m)).max(), np.sort(np.roots([1.0, m[0, 0], m[0, 1]]).real)

    ts.testing.assert_static_matches_eager(spectrum, np.array([[1.0, turn], [-turn, 2.0]]), gradients=False)


@matches
def test_two_carries_of_unknown_size_that_start_from_none(x):
    previous = current = None
    for k in range(int(abs(x[0]) * 10)):
        previous, current = current, x[x > k / 10]
    return 0.0 * x[0] if previous is None else previous.sum()
