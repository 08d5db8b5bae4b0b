"""Dicts, sets, heaps and nested lists whose contents depend on run-time values."""

import bisect
import collections
import heapq

import numpy as np

import tostatic as ts
from differential import matches, refused, scenario

KEYS = [np.array(keys) for keys in ([3, 1, 3, 2, 1], [0, 0, 0, 0, 0], [5, 4, 3, 2, 1], [1, 2, 2, 0, 7])]


@matches(calls=KEYS)
def test_dict_keeps_the_order_of_first_insertion(keys):
    last = {}
    for place, key in enumerate(keys.tolist()):
        last[key] = place
    return last, list(last), sum(last.values()), 2 in last, last.get(2, -1)


@matches(calls=KEYS)
def test_missing_key_is_a_key_error(keys):
    return {int(key): key * 2 for key in keys}[3]


@matches(calls=KEYS)
def test_keys_are_deleted_and_added_again(keys):
    table = {}
    for key in keys.tolist():
        if key in table:
            del table[key]
        table.setdefault(key, 0)
    return list(table), table.pop(3, -1), len(table)


@matches(calls=KEYS)
def test_dict_that_grows_while_it_is_looped_over_is_an_error(keys):
    table = {int(key): 0 for key in keys}
    for key in table:
        if key == 3:
            table[9] = 1
    return len(table)


@refused(ts.RunTimeValueError, given=KEYS[0])
def test_view_of_a_dict_follows_it(keys):
    table = {int(keys[0]): 1}
    names = table.keys()
    table[int(keys[1])] = 2
    return len(names)


@matches(calls=KEYS)
def test_equal_keys_of_two_types_are_one_key(keys):
    table = {3: "int"}
    table[float(keys[0])] = "float"
    return len(table), table[3]


@refused(ts.UnsupportedError, given=KEYS[0])
def test_tuples_as_keys(keys):
    seen = collections.Counter()
    for pair in zip(keys[:-1].tolist(), keys[1:].tolist(), strict=True):
        seen[pair] += 1
    return seen[0, 0], len(seen), seen.most_common(1)


@refused(ts.AliasError, given=KEYS[0])
def test_groups(keys):
    groups = collections.defaultdict(list)
    for place, key in enumerate(keys.tolist()):
        groups[key].append(place)
    return dict(groups)


@refused(ts.AliasError, given=KEYS[0])
def test_arrays_in_a_dict_are_written_in_place(keys):
    sums = {}
    for key in keys.tolist():
        sums.setdefault(key, np.zeros(2))[0] += 1
    return sums


@matches(calls=KEYS)
def test_set_remembers_what_was_seen(keys):
    seen, repeats = set(), 0
    for key in keys:
        repeats += key in seen
        seen.add(key)
    return repeats, len(seen), sorted(seen)


@refused(ts.UnsupportedError, given=KEYS[0])
def test_order_of_a_set(keys):
    return list(set(keys.tolist()))


@matches(calls=KEYS)
def test_algebra_of_sets(keys):
    found = set(keys.tolist())
    return len(found & {1, 2}), len(found | {1}), len(found - {3}), found == {0}, found <= {0, 1}, {0} == found


@matches(calls=KEYS)
def test_set_is_returned(keys):
    found = set(keys.tolist())
    found.discard(3)
    found.remove(1)
    return found


@refused(ts.RunTimeValueError, given=KEYS[0])
def test_dicts_are_compared_copied_and_merged(keys):
    table = {int(key): 1 for key in keys}
    twin = table.copy()
    twin[9] = 2
    return table == {0: 1}, len(table), {**table, **twin}, isinstance(table, dict), type(table) is dict, f"{table}"


@matches(calls=KEYS)
def test_heap_of_tuples(keys):
    heap, order = [], []
    for place, key in enumerate(keys):
        heapq.heappush(heap, (key, place))
    layout = list(heap)
    while heap:
        order.append(heapq.heappop(heap)[1])
    return layout, order


@matches(calls=KEYS)
def test_heapify_and_insort_leave_the_same_lists(keys):
    heap, ordered = keys.tolist(), []
    heapq.heapify(heap)
    for key in keys.tolist():
        bisect.insort(ordered, key)
    return heapq.heappushpop(heap, 2), heap, heapq.nlargest(2, heap), ordered, bisect.bisect_left(ordered, 2)


@matches(calls=KEYS)
def test_lists_of_run_time_lists(keys):
    rows = [list(range(key)) for key in keys[keys > 1]]
    return rows, [len(row) for row in rows]


@refused(ts.AliasError, given=KEYS[0])
def test_inner_list_grows_after_it_was_appended(keys):
    runs, run = [], []
    for key in keys[keys > 0]:
        if key > 2:
            run = []
            runs.append(run)
        run.append(key)
    return runs


@matches(calls=KEYS)
def test_list_shrinks_while_it_is_looped_over(keys):
    items = keys[keys > 0].tolist()
    for item in items:
        if item > 2:
            items.pop(0)
    return items


@matches(calls=KEYS)
def test_list_is_written_while_it_is_looped_over_backwards(keys):
    items, seen = keys[keys > 0].tolist(), []
    for item in reversed(items):
        items[0] += 1
        seen.append(item)
    return seen


@matches(calls=KEYS)
def test_sum_of_no_arrays_is_the_number_that_it_started_as(keys):
    total = 0
    for key in keys[keys > 0]:
        total = total + keys * key
    return total


@matches(calls=KEYS)
def test_sum_that_starts_as_a_number_is_not_written_in_place_on_its_first_trip(keys):
    total = 0
    for key in keys[keys >= 0]:
        total += keys if key else keys * 2
    return total, keys


@refused(ts.RunTimeValueError, given=KEYS[0])
def test_generator_stops_where_its_reader_does(keys):
    def loud():
        try:
            for key in keys[keys >= 0]:
                print("made", key)
                yield key
            print("ended")
        finally:
            keys[0] = -1

    for key in loud():
        if key == 2:
            break
    return keys


@refused(ts.UnsupportedError, given=KEYS[0])
def test_handler_in_a_generator_does_not_see_the_errors_of_its_reader(keys):
    def guarded():
        try:
            yield from keys
        except KeyError:
            print("caught")

    for _ in guarded():
        raise KeyError


@refused(ts.UnsupportedError, given=KEYS[0])
def test_generator_is_resumed(keys):
    items = (key for key in keys if key > 0)
    return next(items, 0), next(items, 0)


@matches(calls=KEYS)
def test_sum_runs_its_generator_once(keys):
    def loud(key):
        print(key)
        return keys * key

    return sum(loud(key) for key in keys[keys >= 0])


@scenario
def test_outer_dict_gains_run_time_keys(jit):
    counts = {}

    @jit
    def count(keys):
        for key in keys.tolist():
            counts[key] = counts.get(key, 0) + 1

    for keys in KEYS:
        yield count(keys), counts


@scenario
def test_outer_dict_is_read_at_a_run_time_key(jit):
    prices = {0: 1.5, 3: 2.5}
    price = jit(lambda keys: prices.get(keys[0], 0.0))
    for keys in KEYS:
        yield price(keys)
        prices[5] = 9.0


@matches
def test_keywords_from_a_dict_that_the_data_chose(x):
    first, second = {"at": 0, "value": x[0]}, {"at": 1, "value": x[1]}
    best = first if x[0] > x[1] else second
    return "{value:.2f} at {at}".format(**best), {**best, "count": len(x)}
