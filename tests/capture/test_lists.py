"""Lists whose length or index is known only at run time."""

import collections

import numpy as np
import pytest

import tostatic as ts
from differential import matches, refused


def test_a_list_repeated_past_all_memory_fails_at_once(jit):
    def f(n):
        try:
            items = [1.0] * n
        except Exception:
            items = []
        return len(items)

    assert jit(f)(np.int64(3)) == 3
    with pytest.raises(MemoryError):
        jit(lambda n: len([1.0] * n))(np.int64(2**54))


def positive(x):
    return [v for v in x if v > 0]


@matches
def test_stack_of_nothing_is_an_error(x):
    return np.stack([x * v for v in positive(x)])


@matches
def test_array_sum_and_mean_of_a_list(x):
    kept = positive(x)
    return np.array(kept), np.sum(kept), sum(kept), len(kept), bool(kept)


def test_array_of_an_empty_list(jit):
    """NumPy gives float64[0] for both. One program cannot for the second: the manual states this limit."""
    nothing, positions = -np.ones(4), jit(lambda x: np.array([k for k in range(4) if x[k] > 0]))
    assert (positions(nothing).dtype, positions(-nothing).dtype) == (float, int)
    with pytest.raises(ValueError):
        jit(lambda x: np.array([x * v for v in positive(x)]))(nothing)


@matches
def test_ends_and_slices(x):
    kept = [x[3], *positive(x)]
    return kept[-1], kept[1:], kept[::-1], kept[-2:], kept[:-1], kept + kept, kept * 2, kept[2]


@matches
def test_pop_from_a_list_that_may_be_empty(x):
    kept = positive(x)
    return kept.pop(), kept


@matches
def test_insert_delete_reverse_and_sort(x):
    kept = [x[0], *positive(x)]
    kept.insert(0, x[1])
    del kept[1]
    kept.extend(x[:2])
    kept.reverse()
    other = kept.copy()
    other.sort(reverse=True)
    return kept, other


@matches
def test_searches(x):
    places = [k for k in range(4) if x[k] > 0]
    return 1 in places, places.count(2), places.index(3)


@matches
def test_remove(x):
    places = [0, 1, 2, 3]
    places.remove(int(np.argmax(x)))
    return places


@matches
def test_insert_at_a_run_time_place(x):
    items = [x[0], x[1]]
    items.insert(int(x[0] > 0), x[2])
    return items


@matches
def test_clear_on_one_path(x):
    kept = positive(x)
    if x[0] > 1:
        kept.clear()
    return kept


@matches
def test_queue_of_tuples(x):
    queue, leaves = collections.deque([(x[0], 0)]), []
    while queue:
        v, depth = queue.popleft()
        if abs(v) < 0.3 or depth == 3:
            leaves.append(v)
        else:
            queue.append((v / 2, depth + 1))
            queue.append((v / 3, depth + 1))
    return leaves


@matches
def test_window_of_fixed_length(x):
    recent = collections.deque(maxlen=2)
    for v in x[x > 0]:
        recent.append(v)
    return sum(recent), len(recent)


@matches
def test_list_grows_while_it_is_looped_over(x):
    work = [np.abs(x[0])]
    for v in work:
        if v > 0.2:
            work.append(v / 2)
    return work


@matches
def test_list_of_dicts(x):
    log = []
    while np.abs(x).max() > 0.4:
        x = x / 2
        log.append({"x": x, "step": len(log)})
    return log, log[-1]["x"] * log[0]["step"]


@matches
def test_unzip(x):
    values, places = zip(*[(v, k) for k, v in enumerate(x) if v > -1], strict=True)
    return values, places


@matches
def test_two_names_for_one_list(x):
    a = b = []
    for v in x[x > 0]:
        a += [v]
    c = a + [x[0]]
    return b, c, a is b


@matches
def test_callee_appends(x):
    def keep(items, v):
        if v > 0:
            items.append(v * 2)

    items = []
    for v in np.tile(x, 10):
        keep(items, v)
    return items


@matches
def test_table_of_numbers_is_written_at_run_time_places(x):
    counts = [0] * 3
    for v in x:
        counts[int(abs(v)) % 3] += 1
    return counts


@matches
def test_nested_table_of_known_size(x):
    table = [[0.0] * 4 for _ in range(4)]
    for i in range(1, 4):
        for j in range(1, 4):
            table[i][j] = max(table[i - 1][j], table[i][j - 1]) + x[i] * x[j]
    return table[3][3]


@matches
def test_nested_table_is_written_at_run_time_places(x):
    table = [[0, 0], [0, 0]]
    for v in x:
        table[int(v > 0)][int(v > 1)] += 1
    return table


@matches
def test_one_row_repeated(x):
    table = [[0.0] * 2] * int(abs(x[1]) + 2)
    table[0][0] = x[0]
    return table[1][0]


@matches
def test_write_after_append_is_seen_in_the_list(x):
    states = []
    while np.abs(x).max() > 0.4:
        x *= 0.5
        states.append(x)
    return np.stack(states)


@refused(ts.AliasError)
def test_write_to_an_item_is_seen_in_the_list(x):
    rows = [x * v for v in x[x > -1]]
    rows[0][1] = 9
    for row in rows:
        row += 1
    return np.stack(rows)


@refused(ts.AliasError)
def test_write_to_a_dict_in_a_list(x):
    rows = [{"v": v} for v in x[x > -1]]
    rows[-1]["v"] = x[0]
    return rows


@matches
def test_copies_are_snapshots(x):
    states = []
    while np.abs(x).max() > 0.4:
        x *= 0.5
        states.append(x.copy())
    return np.stack(states)


@matches
def test_array_chosen_from_a_short_list_is_that_array(x):
    arrays = [x * 1, x * 2]
    arrays[int(x[0] > 0)][0] = 9
    return arrays


@matches
def test_none_among_items(x):
    return [v if v > 0 else None for v in x[x > -1]]


@matches
def test_strings_among_items(x):
    return ["up" if v > 0 else "down" for v in x[x > -1]]


@refused(ts.JoinError)
def test_items_of_two_dtypes(x):
    items = [x.astype(np.float32)]
    for v in positive(x):
        items.append(x * v)
    return items


@matches
def test_list_as_an_index(x):
    return x[[k for k in range(4) if x[k] > 0]]


@matches
def test_stack_checks_that_sizes_agree(x):
    return np.stack([x[: int(abs(v)) + 1] for v in x[:2][x[:2] > -5]])


@matches(calls=[(np.array([1.0, -2.0]), [0.5]), (np.array([-1.0, -2.0]), [0.5])])
def test_list_argument_is_appended_to(x, log):
    for v in x:
        if v > 0:
            log.append(float(v))


@pytest.mark.parametrize("count", [6, 60])
def test_an_array_of_sums_that_start_from_zero(jit, count):
    def fn(rows, floor):
        return np.array([sum(row for row in rows if row[0] > floor + k % 2) for k in range(count)])

    rows, static = np.arange(80.0).reshape(40, 2), jit(fn)
    np.testing.assert_array_equal(static(rows, np.array(3.0)), fn(rows, 3.0))
    with pytest.raises(ts.UnsupportedError, match="is still the number"):
        static(rows, np.array(77.5))


@pytest.mark.parametrize("join", [np.hstack, lambda x: np.concatenate(x, -1), lambda x: np.concatenate(x, None)])
def test_items_of_unequal_widths_are_joined(join):
    def staircase(x, n):
        return join([x[:, :k] * k for k in range(n)])

    ts.testing.assert_static_matches_eager(staircase, np.arange(8.0).reshape(2, 4), np.int64(4), backend="numpy")
