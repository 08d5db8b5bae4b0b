"""A loaded model lays out its results as NumPy does, whatever the layouts of its arguments."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tostatic as ts
from saving.editing import index_of, write_index
from tostatic.capture.boundary.open_layouts import as_layout, as_stride_order, layout_table
from tostatic_runtime.signature.overlap import data_of

GRID = np.arange(16.0).reshape(4, 4) / 8
CUBE = np.arange(64.0).reshape(4, 4, 4) / 8
MATRICES = [
    *(GRID, GRID.T, GRID[::-1], GRID.T[::-1]),
    *(np.broadcast_to(each, (4, 4)) for each in (GRID[0], GRID[:, :1], 0.5)),
    sliding_window_view(np.arange(7.0), 4),
]
CUBES = [*map(CUBE.transpose, itertools.permutations(range(3))), np.broadcast_to(GRID.T, (4, 4, 4)), CUBE.T[::-1]]


def any_size(ndim):
    return ts.InputSpec([None] * ndim, "float64")


def seen(result):
    if isinstance(result, tuple):
        return list(map(seen, result))
    data = data_of(result)
    strides = [abs(stride) for stride, n in zip(data.strides, data.shape, strict=True) if n > 1]
    return np.argsort(strides).tolist(), data.round(6).tolist()


def pointwise(x, y):
    return x + 1, x.T * 2, x - y, np.where(x > 1, x, y.T), np.sort(y), np.concatenate([x, y]), x.copy()


def in_a_loop(x, y):
    while x.sum() < 40:
        x = x * 2
    return x + 0, (x if x[1, 1] > y[1, 1] + 2 else y) * 2


def split_axis(x, y):
    return x.reshape(2, 2, 4) + 1, y.reshape(-1) + 1


@pytest.mark.parametrize("route", ["loaded", "saved again"])
@pytest.mark.parametrize("fn", [pointwise, in_a_loop, split_axis])
def test_every_pair_of_matrices(fn, route, reloaded):
    specs = [GRID if fn is split_axis else any_size(2), any_size(2)]
    loaded = reloaded(fn, input_spec=specs)
    if route == "saved again":
        loaded = reloaded(loaded, input_spec=specs)
    for x, y in itertools.product(MATRICES, repeat=2):
        assert seen(loaded(x, y)) == seen(fn(x, y))


def test_inside_a_converted_function(reloaded):
    def fn(x, y):
        return x.T * 2, x - y

    loaded = reloaded(fn, input_spec=[any_size(2)] * 2)
    caller = ts.to_static(lambda x, y: loaded(x, y.T), backend="numpy")
    for x in MATRICES:
        assert seen(caller(x, GRID)) == seen(fn(x, GRID.T))


def test_three_axes_and_sizes_of_one(reloaded, backend):
    def fn(x, y):
        return x + y, x.sum(axis=1)

    loaded = reloaded(fn, input_spec=[any_size(3)] * 2, backend=backend)
    for x, y in itertools.product(CUBES, repeat=2):
        assert seen(loaded(x, y)) == seen(fn(x, y))
        assert seen(loaded(x[:1], y[:1])) == seen(fn(x[:1], y[:1]))


def test_tensors_keep_their_layout_and_gradient(reloaded):
    loaded = reloaded(lambda x: np.tanh(x) * 2, input_spec=[any_size(3)])
    for axes in itertools.permutations(range(3)):
        leaf = ts.to_tensor(CUBE, stop_gradient=False)
        result = loaded(leaf.transpose(axes))
        assert seen(result) == seen(np.tanh(CUBE.transpose(axes)) * 2)
        result.sum().backward()
        np.testing.assert_allclose(leaf.grad.numpy(), 2 / np.cosh(CUBE) ** 2)


@pytest.mark.parametrize("route", ["loaded", "saved again"])
@pytest.mark.parametrize("held", [*MATRICES, CUBE[:, :, 1], CUBE[:, ::2].T], ids=lambda held: str(held.strides))
def test_an_outer_array_that_is_returned_keeps_its_memory(held, route, reloaded, backend):
    row = held[1]

    def fn():
        return held, row, held.T, held + 1, held.ravel(), held.T.reshape(-1)

    def facts(results):
        shared = [np.shares_memory(a, b) for a, b in itertools.combinations(results, 2)]
        return seen(results), [(x.strides, x.flags.writeable) for x in results], shared

    loaded = reloaded(fn, input_spec=[], backend=backend)
    assert facts((reloaded(loaded, backend=backend) if route == "saved again" else loaded)()) == facts(fn())


def test_an_outer_array_that_is_only_read_is_saved_without_its_gaps(path):
    column = np.ones((100, 1000))[:, 0]
    ts.save(lambda: column * 2, path, [])
    assert path.stat().st_size < 10_000


def test_one_program_is_enough_if_no_result_depends_on_the_layout(reloaded):
    loaded = reloaded(lambda x: (x * 2).copy(), input_spec=[any_size(3)])
    assert [len(program.inputs) for program in loaded.programs] == [1]
    assert seen(loaded(CUBE.T)) == seen((CUBE.T * 2).copy())


def test_a_layout_that_the_file_has_no_room_for_is_refused(reloaded):
    loaded, x = reloaded(lambda x: x + 1, input_spec=[any_size(6)]), CUBE.reshape([2] * 6)
    assert seen(loaded(x.T)) == seen(x.T + 1)
    with pytest.raises(ValueError, match="x is in C order"):
        loaded(x.swapaxes(1, 2))


def test_many_matrices_in_one_op(reloaded):
    def fn(*parts):
        return np.concatenate(parts)

    loaded = reloaded(fn, input_spec=[any_size(2)] * 12)
    for x in (GRID, GRID.T):
        assert seen(loaded(*map(np.copy, [x] * 12))) == seen(fn(*[x] * 12))


@pytest.mark.parametrize(("shape", "count"), [((5,), 3), ((5, 5), 8), ((5, 1, 5), 8), ((5,) * 3, 32), ((5,) * 4, 174)])
def test_a_table_lists_each_layout_once(shape, count):
    table = layout_table(shape, 256)
    assert [table.position(as_stride_order(as_layout(order), shape)) for order in table.orders] == list(range(count))


@pytest.mark.parametrize("layout_of", [[1, [[True, 2, 1]]], [7, []], [0, [[True, 1]]], [0, [[True, "2", 1]]]])
def test_a_malformed_table_does_not_load(layout_of, path):
    ts.save(lambda x: x + 1, path, [GRID])
    index = index_of(path)
    index["methods"]["forward"]["variants"][-1]["inputs"][1]["layout_of"] = layout_of
    write_index(path, index)
    with pytest.raises(ts.LoadError):
        ts.load(path)
