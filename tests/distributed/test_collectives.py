import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic import distributed as dist

NUMPY = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod}


def data_of(rank):
    return np.random.default_rng(rank).uniform(0.5, 2, (2, 3))


def everyones(size):
    return np.stack([data_of(rank) for rank in range(size)])


@pytest.mark.parametrize("op", NUMPY)
def test_all_reduce_is_numpys_reduction_over_the_ranks(op, rank, size):
    for dtype in ["float64", "float32", "float16", "int64", "uint8", "complex128", "bool"]:
        stacked = (everyones(size) * 2 - 1).astype(int).astype(dtype)
        own = stacked[rank].T  # not in C order
        found, expected = dist.all_reduce(own, op=op), NUMPY[op](stacked, axis=0).T
        assert_allclose(found, expected, rtol=1e-3)
        assert found.dtype == (expected.dtype if op == "mean" or (op, dtype) == ("sum", "bool") else dtype)
        assert not np.shares_memory(found, own)


def test_what_collectives_take_and_give(rank, size):
    total = dist.all_reduce(rank)
    assert (type(total), total) == (np.int64, sum(range(size)))
    assert dist.all_reduce(float(rank), dist.ReduceOp.AVG) == (size - 1) / 2
    assert np.isnan(dist.all_reduce(np.nan if rank == size - 1 else 1.0, "max"))
    assert dist.all_reduce(np.zeros((0, 2))).shape == (0, 2)
    assert dist.all_gather([rank, 7]).tolist() == [[k, 7] for k in range(size)]
    assert dist.broadcast(rank == size - 1, src=size - 1) is np.True_
    items = []
    dist.all_gather(items, ts.to_tensor(data_of(rank)))
    assert all(isinstance(item, ts.Tensor) for item in items)
    assert_array_equal(items, everyones(size))
    with pytest.raises(ValueError, match="the ranks are 0 to"):
        dist.broadcast(1.0, src=size)
    with pytest.raises(ValueError, match="not 'median'"):
        dist.all_reduce(1.0, "median")
    with pytest.raises(TypeError, match="not a str"):
        dist.all_gather("text")


def mixed(x):
    total = dist.all_reduce(x * x, "mean") * dist.all_reduce(x, "max") + dist.all_reduce(x, op=dist.ReduceOp.PROD)
    trips = 0
    while trips < dist.all_reduce(2, "max"):
        total, trips = total + dist.broadcast(total * x, src=dist.get_world_size() - 1), trips + 1
    dist.barrier()
    return np.sum(total * dist.all_gather(x**3)) * (1 + dist.get_rank())


def mixed_in_one_process(xs):
    """The sum of every rank's `mixed`."""
    total = np.mean(xs * xs, axis=0) * np.max(xs, axis=0) + np.prod(xs, axis=0)
    for _ in range(2):
        total = total + total * xs[-1]
    return np.sum(total * xs**3) * sum(range(1, len(xs) + 1))


def derivatives(fn, data, orders):
    x = ts.to_tensor(data, stop_gradient=False)
    found = [fn(x)]
    for _ in range(orders):
        found += ts.grad(np.sum(found[-1] ** 2) if len(found) > 1 else found[0], x, create_graph=True)
    return [each.numpy() for each in found]


def test_gradients_are_those_of_the_sum_of_all_losses(interpret, rank, size):
    value, *found = derivatives(interpret(mixed), data_of(rank), orders=2)
    total, *expected = derivatives(mixed_in_one_process, everyones(size), orders=2)
    assert_allclose(dist.all_reduce(value), total)
    assert_allclose(found, np.array(expected)[:, rank])


def test_a_gradient_inside_a_program(backend, rank, size):
    _, gradient = ts.to_static(ts.value_and_grad(mixed), backend=backend)(data_of(rank))
    assert_allclose(gradient, derivatives(mixed_in_one_process, everyones(size), orders=1)[1][rank])


def test_collectives_are_neither_dropped_nor_merged_nor_hoisted(backend, rank, size):
    def program(x, trips):
        dist.all_reduce(x)
        items = [x]
        dist.all_gather(items, x)
        for _ in range(trips):
            x = x + dist.all_reduce(1) + dist.all_reduce(1)
        return x, items

    run = ts.to_static(program, backend=backend) if rank == 0 else program  # the eager ranks keep count
    for trips in (0, 3):
        x, items = run(np.float64(rank), np.int64(trips))
        assert (x, items) == (rank + 2 * size * trips, list(range(size)))


def test_the_source_of_a_broadcast_may_depend_on_data(interpret, rank, size):
    def from_the_best(x, offset):
        return dist.broadcast(x, src=np.argmax(dist.all_gather(x.sum())) + offset).sum()

    run, best = interpret(from_the_best), np.argmax(everyones(size).sum(axis=(1, 2)))
    value, gradient = derivatives(lambda x: run(x, np.int64(0)), data_of(rank), orders=1)
    assert_allclose(value, data_of(best).sum())
    assert_array_equal(gradient, np.full((2, 3), size * (rank == best)))
    with pytest.raises(ValueError, match=f"src={best + size}, but the ranks are"):
        run(data_of(rank), np.int64(size))


def test_tracing_does_not_communicate(rank, size):
    if rank == 0:
        converted = ts.to_static(mixed, backend="numpy")
        converted.explain(data_of(0))
        assert "all_reduce" in str(converted.programs[0])
    assert dist.all_reduce(1) == size


@pytest.mark.parametrize(
    "call",
    [
        lambda odd: dist.all_reduce(np.zeros(2 + odd)),
        lambda odd: dist.all_gather(np.zeros(2, "int64" if odd else "float64")),
        lambda odd: dist.all_reduce(1.0, "max" if odd else "sum"),
        lambda odd: dist.broadcast(1.0, src=int(odd)),
        lambda odd: dist.barrier() if odd else dist.all_reduce(1.0),
    ],
)
def test_ranks_that_disagree_are_all_told(call, several, rank, size):
    with pytest.raises(dist.RankError, match=r"rank 0 is at \w+\(.*\n  rank 1 is at"):
        call(rank == 1)
    assert dist.all_reduce(1) == size


def test_the_gradients_of_two_collectives_are_not_taken_for_each_other(several, interpret, rank):
    x = ts.to_tensor([1.0], stop_gradient=False)
    results = interpret(lambda x: (dist.all_reduce(x * 2), dist.all_reduce(x * 3)))(x)
    with pytest.raises(dist.RankError, match="for the gradient of collective"):
        results[rank == 1].backward()
    assert x.grad is None


@pytest.mark.parametrize("fn", [lambda x: x + dist.get_rank(), lambda x: dist.all_reduce(x)])
def test_a_program_that_depends_on_the_ranks_is_not_saved(fn, tmp_path):
    pytest.importorskip("onnx")
    for write in (ts.save, ts.export_onnx):
        with pytest.raises(ts.UnsupportedError, match="rank"):
            write(ts.to_static(fn, backend="numpy"), tmp_path / "model", [ts.InputSpec([2], "float64")])
    assert not list(tmp_path.iterdir())
