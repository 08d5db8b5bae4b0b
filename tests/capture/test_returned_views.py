"""A result that is an argument, another result or a view of either, on some paths, is just that."""

import copy
import itertools

import numpy as np
import pytest

import tostatic as ts


def search(table, key):
    for row in table:
        if row[0] == key:
            return row


def search_or_default(table, key):
    found = np.zeros(2)
    for i in range(len(table)):
        if table[i, 0] <= key:
            found = table[i, :2]
    return {"found": found, "both": (found, found[::-1])}


def one_of_two(table, key):
    other = table[::2]
    return table if table[1, 0] < key else other


def halved(table, key):
    while table.max() > key * 20 + 100:
        table = table / 2
    return table, table[0]


def narrowed(table, key):
    rest = table[:, 1]
    while len(rest) > 1:
        middle = len(rest) // 2
        rest = rest[:middle] if rest[middle] > key else rest[middle:]
    return rest


def trimmed(table, key):
    while len(table) and table[0, 0] < key:
        table = table[1:]
    return table


def spiralled(table, key):
    for _ in range(int(key) % 5):
        table = np.rot90(table[1:])
    return table


def thinned(table, key):
    flat = table[1:].T[1]
    while flat.sum() > 10 * key and len(flat):
        flat = flat[-2::-2]
    return flat


def collected(table, key):
    return [row[1:] for row in table if row[0] < key]


def collected_wholes(table, key):
    history, state = [], table
    for i in range(int(key) % 7):
        history.append(state)
        if i % 2:
            state = state + 1
    return state, history


def rows_of_a_temporary(table, key):
    doubled = table * 2
    return [doubled[i : i + 2] for i in range(int(key) % 7)]


def twins(table, key):
    first = table + 1
    return first, first if key > 10 else first * 2


def parts_of_the_last_state(table, key):
    state = table * 1
    head, tail = state[:3], state[2:]
    for _ in range(int(key) % 3):
        state = state + 1
        head, tail = state[:3], state[2:]
    return head, tail


def parts_and_the_state(table, key):
    state, seen = table * 1, []
    for _ in range(int(key) % 4):
        state = state + 1
        seen.append(state[0])
    return state, seen


def reshaped(table, key):
    return table.reshape(-1), table.ravel(), table[:, 1:].reshape(-1), table.T.ravel()


def reshaped_after_a_write(table, key):
    table[0, 0] = key
    return table.reshape(-1)


def reshaped_on_one_path(table, key):
    return table.reshape(-1) if key > 10 else table[0] * 2


def deep_copied(table, key):
    rows = [row for row in table if row[0] < key]
    return copy.deepcopy(rows)


def in_two_orders(table, key):
    result = table * 2
    for _ in range(int(key) % 2):
        result = np.ones((len(table), len(table))) @ result
    return result + 1, [result.T * 2 for _ in range(int(key) % 3)]


def column_of_a_temporary(table, key):
    return (table + 1)[:, 0] if key > 5 else (table * 2)[0]


def column_of_either(table, key):
    if key > 5:
        table = table + 1
    return max(table.T, key=lambda column: column[1])


def columns_in_a_list(table, key):
    return [(table + k)[:, 0] if k % 2 else (table + k)[::2, 1] for k in range(int(key) % 4)]


FUNCTIONS = [
    *(search, search_or_default, one_of_two, halved, narrowed, trimmed, spiralled, thinned, collected),
    *(collected_wholes, rows_of_a_temporary, twins, parts_of_the_last_state, parts_and_the_state),
    *(reshaped, reshaped_after_a_write, reshaped_on_one_path, deep_copied, in_two_orders),
    *(column_of_a_temporary, column_of_either, columns_in_a_list),
]
KEYS = [-1.0, 0.0, 4.0, 6.0, 9.0, 13.0, 27.0, 118.0, 500.0]
LAYOUTS = {
    "C": lambda x: x,
    "F": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
}


def table_in(layout):
    return LAYOUTS[layout](np.arange(120.0).reshape(40, 3))


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in arrays_in(item)]
    return [] if value is None else [value]


def observed(fn, table, key):
    """The results, and what a write to each one changes."""
    arrays = [table, *arrays_in(fn(table, np.float64(key)))]
    data = [x._data if isinstance(x, ts.Tensor) else x for x in arrays]
    seen = [[x is table for x in arrays], [x.tolist() for x in data]]
    seen.append([(x.flags.c_contiguous, x.flags.f_contiguous) for x in data])
    for k, x in enumerate(arrays):
        x[...] = -k - np.arange(x.size).reshape(x.shape) / 1024
    return [*seen, [x.tolist() for x in data]]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_results_are_in_numpys_memory(fn, backend):
    static = ts.to_static(fn, backend=backend)
    for layout, key in itertools.product(LAYOUTS if backend == "numpy" else ["C"], KEYS):
        assert observed(static, table_in(layout), key) == observed(fn, table_in(layout), key), (layout, key)
    assert len(static.programs) <= len(LAYOUTS)


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_tensors_share_memory_too(fn):
    static = ts.to_static(fn, backend="numpy")
    for key in KEYS:
        found, expected = (observed(each, ts.to_tensor(table_in("C")), key) for each in (static, fn))
        assert found == expected, key


@pytest.mark.parametrize("fn", [search, one_of_two, halved, narrowed, collected_wholes, parts_and_the_state, twins])
def test_gradients_go_through_a_returned_view(fn):
    def gradient(run, key):
        table = ts.to_tensor(table_in("C"), stop_gradient=False)
        sum((k + 1) * (x * x).sum() for k, x in enumerate(arrays_in(run(table, np.float64(key))))).backward()
        return table.grad.numpy()

    static = ts.to_static(fn, backend="numpy")
    for key in (0.0, 6.0, 27.0):
        np.testing.assert_allclose(gradient(static, key), gradient(fn, key))


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_a_loaded_program_shares_memory_too(fn, tmp_path):
    spec = [ts.InputSpec([None, 3], "float64"), ts.InputSpec([], "float64")]
    ts.save(ts.to_static(fn), tmp_path / "model.tsp", input_spec=spec)
    loaded = ts.load(tmp_path / "model.tsp", backend="numpy")
    for layout, key in itertools.product(LAYOUTS, KEYS):
        assert observed(loaded, table_in(layout), key) == observed(fn, table_in(layout), key), (layout, key)


def test_a_view_that_is_stored_in_outer_state(jit):
    class Best:
        row, seen = None, []

    best, table = Best(), table_in("C")

    @jit
    def remember(table, key):
        for row in table:
            if row[0] <= key:
                best.row = row
                Best.seen.append(row[:1])

    remember(table, np.float64(4))
    best.row[1], Best.seen[0][0] = -1, -2
    assert table[:2].tolist() == [[-2, 1, 2], [3, -1, 5]]


def test_a_view_of_an_argument_that_overlaps_another(jit):
    @jit
    def shift(a, b):
        a[0] = 7
        return b[1:], b[:1] if b[0] > 0 else a[:1]

    base = np.zeros(4)
    tail, head = shift(base[1:], base[:-1])
    tail[1], head[0] = 8, 9
    assert base.tolist() == [0, 9, 8, 0]


def test_folded_slices_take_the_same_elements(jit):
    @jit
    def sliced(x, bounds):
        for start, stop, step in bounds:
            x = x[start:stop:step]
        return x

    rng = np.random.default_rng(0)
    for _ in range(300):
        x, bounds = np.arange(12), rng.integers(-14, 15, (rng.integers(4), 3))
        bounds[:, 2] = rng.choice([-2, -1, 1, 1, 2], len(bounds))
        bounds[rng.random(len(bounds)) < 0.5, :2] *= [[0, 2]]
        found, expected = sliced(x, bounds), sliced.__wrapped__(x, bounds)
        assert found.tolist() == expected.tolist() and (not found.size or np.shares_memory(found, x))


def test_a_joined_view_of_a_temporary_is_read_only_where_numpys_is(jit):
    def line(x, k):
        return (x + 1).diagonal() if k > 1 else np.broadcast_to(x[0, 0] * 2, 3) if k else x[0] * 2

    for k in np.arange(3):
        found, expected = (fn(np.eye(3), k) for fn in (jit(line), line))
        assert (found.tolist(), found.strides) == (expected.tolist(), expected.strides)
        assert found.flags.writeable == expected.flags.writeable


def test_a_view_by_ever_more_steps_is_refused(jit):
    def wrapped(x, n, finish):
        for _ in range(n[0]):
            x = x[None].T.reshape(-1)[::-1]
        return finish(x)

    with pytest.raises(ts.AliasError, match=r"`\.copy\(\)`") as refusal:
        jit(wrapped)(np.arange(3), np.array([1]), lambda x: x)
    assert refusal.value.source.file == __file__
    assert jit(wrapped)(np.arange(3), np.array([1]), np.copy).tolist() == [2, 1, 0]


@pytest.mark.parametrize("fn", [search, one_of_two, trimmed, narrowed])
def test_a_returned_view_costs_no_copy(fn):
    static = ts.to_static(fn, backend="numpy")
    static(np.arange(30_000.0).reshape(-1, 3), np.float64(6))
    body = static.programs[0].body
    passed_on = [*body.yields, *(value for node in body.walk() if node.blocks for value in node.outputs)]
    assert passed_on and not any(value.type.ndim for value in passed_on)


def test_a_loop_writes_through_a_view_that_it_keeps_slicing(jit):
    def peel(x, turns):
        rest = x
        for turn in turns:
            rest = rest[::-1] if turn > 0 else rest[1:].T[:7]
            rest[0] += 1
        return rest

    static = jit(peel)
    for turns in np.random.default_rng(0).normal(size=(10, 6)):
        x, y = np.zeros((9, 8)), np.zeros((9, 8))
        found, expected = static(x, turns), peel(y, turns)
        assert (found.tolist(), found.strides, x.tolist()) == (expected.tolist(), expected.strides, y.tolist())
        assert np.shares_memory(found, x)


def test_views_of_one_form_keep_their_own_axis_orders(jit):
    def doubled(x, k):
        part = x.T[:1][:, 1:][:, 1:] if k > 0 else x.T[:3][:, 1:][:, 1:]
        part[0] = 5
        return x, part * 2

    for k in np.arange(3):
        found, expected = (fn(np.ones((5, 4)), k) for fn in (jit(doubled), doubled))
        for a, b in zip(found, expected, strict=True):
            assert (a.tolist(), a.flags.f_contiguous) == (b.tolist(), b.flags.f_contiguous)


def test_joined_slices_keep_their_fixed_sizes_if_python_needs_them(jit):
    def labelled(x, k):
        half = x[:2] if k > 0 else x[2:5]
        half[0] += 1
        return "-" * len(half), x.sum()

    for k in np.arange(2):
        assert jit(labelled)(np.zeros(5), k) == labelled(np.zeros(5), k)
