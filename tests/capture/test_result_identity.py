"""What is one object, or one piece of memory, in eager code's result is so in the program's."""

import copy
import types

import numpy as np
import pytest

import tostatic as ts

SETTINGS = [1.0]


def shared_on_one_path(x):
    return [[]] * 2 if x[0] > 0 else [[], []]


def outer_on_one_path(x):
    return [SETTINGS, SETTINGS if x[0] > 0 else [2.0, x[0]]]


def older_on_one_path(x):
    record = types.SimpleNamespace(best=x[0])
    return [record, record if x[0] > 0 else types.SimpleNamespace(best=x[1])]


def repeated(x):
    return [[x[0]]] * int(abs(x[0]))


def kept_for_some_iterations(x):
    records, best = [], {"at": -1}
    for k in range(int(abs(x[0]))):
        if x[k] > 0:
            best = {"at": k}
        records.append(best)
    return records


def keywords_of_each_iteration(x):
    return [(lambda **named: named)(at=k) for k in range(int(abs(x[0])))]


def copied(x):
    records = [{"at": k} for k in range(int(abs(x[0])))]
    return records + copy.deepcopy(records)


@pytest.mark.parametrize(
    "fn",
    [
        *(shared_on_one_path, outer_on_one_path, older_on_one_path, repeated),
        *(kept_for_some_iterations, keywords_of_each_iteration, copied),
    ],
)
def test_containers_and_instances(fn, jit):
    def identities(items):
        return [[a is b for b in [*items, SETTINGS]] for a in items]

    static = jit(fn)
    for x in np.array([3.0, -1.0, 2.0]), np.array([-3.0, -1.0, 2.0]):
        found, expected = static(x), fn(x)
        assert found == expected and identities(found) == identities(expected)
    assert len(static.programs) == 1


def test_views_of_an_iterations_temporary(jit):
    def windows(x):
        found = []
        for k in range(int(x[0])):
            y = x * k
            found.append(y[:2])
            if x[k] > 0:
                found.append(y[1:])
            found.append(y)
        return found

    def sharing(arrays):
        return [(a.tolist(), [np.shares_memory(a, b) for b in arrays]) for a in arrays]

    x = np.array([2.0, -1.0, 5.0])
    assert sharing(jit(windows)(x)) == sharing(windows(x))


def test_a_view_of_a_memmap_is_a_memmap(jit, tmp_path):
    def views(x):
        return x[1:].T, x[0] if x[0, 0] > 0 else x[1], np.asarray(x)[0], np.broadcast_to(x, (2, 2, 2))

    table = np.memmap(tmp_path / "table", float, "w+", shape=(2, 2))
    found = jit(views)(table)
    assert list(map(type, found)) == list(map(type, views(table)))
    assert found[0].filename == table.filename


def test_the_class_of_a_chosen_memmap_is_not_guessed(jit, tmp_path):
    table = np.memmap(tmp_path / "table", float, "w+", shape=(2, 2))
    assert jit(lambda x: isinstance(x[0] if x[0, 0] > 0 else x[1], np.memmap))(table)
    with pytest.raises(ts.UnsupportedError, match="memmap"):
        jit(lambda x: isinstance(x if x[0, 0] > 0 else np.zeros((2, 2)), np.memmap))(table)


def test_a_method_of_an_array_is_not_copied(jit):
    held = [np.ones(2).dot]
    assert jit(lambda: copy.deepcopy(held))()[0] is held[0]
