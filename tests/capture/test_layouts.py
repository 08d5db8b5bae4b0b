"""Inside a converted function and in what it stores, arrays have the layouts that NumPy gives them."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tostatic as ts
from ops.test_layouts import flags_of, order_of


def arrays():
    cube = np.arange(64.0).reshape(4, 4, 4)
    return [cube.copy(), cube.copy("F"), cube.transpose(1, 2, 0), cube[:, ::-1], np.tile(cube, 2).copy("F")[:, :, ::2]]


def in_each_order(x):
    made = [[x.copy(o), x.astype(int, o), np.array(x, order=o), np.ones_like(x, order=o)] for o in "CFAK"]
    return [y for each in made for y in each] + [np.zeros((2, 3), order="F"), np.eye(3, order="F") + 1]


def read_in_memory_order(x):
    y = x.transpose(2, 0, 1) * 2
    return [x.ravel("K"), y.ravel("K"), y.flatten("K"), y.T.ravel("A"), (x + 1).reshape(-1, 2, order="A")]


def itself_or_a_copy(x):
    y = x * 1
    tests = [np.ascontiguousarray(y) is y, np.asfortranarray(y) is y, y.astype(float, "F", copy=False) is y]
    return [np.array([*tests, np.isfortran(y)])]


def written_through_reshapes(x):
    y = x + 1
    y.reshape(-1)[0], y.T.reshape(-1)[1], y.ravel("K")[2], y[0].reshape(-1)[3] = -1, -2, -3, -4
    y[:, [0, 1]].reshape(-1)[:] = y[:, :2].T.reshape(2, -1)[0] = -5
    return [y]


def broadcast(x):
    rows = np.broadcast_to(x[0, 0], (3, x.shape[2]))
    return [rows.astype(int), rows + 1, rows + x[0, :1], np.broadcast_to(x.sum(), (2, 2)), (x + 1).diagonal()]


@pytest.mark.parametrize(
    "fn", [in_each_order, read_in_memory_order, itself_or_a_copy, written_through_reshapes, broadcast]
)
def test_one_function_follows_each_layout(fn, jit):
    static = jit(fn)
    for k, x in enumerate(arrays()):
        for found, expected in zip(static(x), fn(x), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
            assert (order_of(found), flags_of(found)) == (order_of(expected), flags_of(expected)), k


def test_outer_state_gets_numpys_layout(jit):
    state = {"w": np.ones((2, 3), order="F")}
    jit(lambda: state.update(w=state["w"] * 2, turned=state["w"].T + 1))()
    assert state["w"].flags.fnc and state["turned"].flags.c_contiguous


def test_a_layout_that_nothing_follows_from_is_not_guarded(jit):
    static = jit(lambda x: (x.sum(), x[0] @ x[0].T, x.T))
    for x in (np.ones((2, 3, 4)), np.ones((2, 3, 4), order="F")):
        static(x)
    assert len(static.programs) == 1


def test_an_order_in_memory_that_is_not_known_is_refused(jit):
    def flat(x, finish):
        return finish(x * 1 if x[0, 0] > 0 else x.T * 1).ravel("K")

    with pytest.raises(ts.UnsupportedError, match=r"`\.copy\(\)`"):
        jit(flat)(np.eye(2), lambda y: y)
    assert jit(flat)(np.eye(2), lambda y: y.copy()).tolist() == [1, 0, 0, 1]


def test_axes_of_equal_stride_count_as_in_c_order(jit):
    def turned(windows, x):
        return windows.T * 2, sliding_window_view(x, 3).T * 2

    static, x = jit(turned), np.arange(6.0)
    for windows in (np.ones((4, 3)), sliding_window_view(x, 3)):
        assert list(map(flags_of, static(windows, x))) == list(map(flags_of, turned(windows, x)))


def test_a_loaded_model_follows_the_order_of_each_matrix(tmp_path):
    def fn(x, y):
        return x + 1, y * 2, x - y

    ts.save(fn, tmp_path / "model.tsp", [ts.InputSpec([None, None], "float64")] * 2)
    loaded, grid = ts.load(tmp_path / "model.tsp", backend="numpy"), np.ones((3, 3))
    for x, y in itertools.product([grid, grid.T, grid.T[::-1]], repeat=2):
        assert list(map(flags_of, loaded(x, y))) == list(map(flags_of, fn(x, y)))


def test_a_loaded_model_keeps_fortran_order_when_it_is_saved_again(tmp_path):
    model = lambda x: x + 1  # noqa: E731
    for name in ("first.tsp", "second.tsp"):
        ts.save(model, tmp_path / name, [ts.InputSpec([None, None], "float64")])
        model = ts.load(tmp_path / name, backend="numpy")
        assert model(np.ones((2, 3), order="F")).flags.fnc and model(np.ones((2, 3))).flags.c_contiguous


def test_a_run_time_count_is_not_taken_for_one(jit):
    x = np.asfortranarray(np.ones((2, 3)))
    assert jit(lambda x, n: np.tile(x, n))(x, np.int64(3)).strides == np.tile(x, 3).strides
