"""Distributed tensors against plain ones. Sizes are such that shards are uneven, and some are empty."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tostatic as ts
from tostatic.distributed import Partial, ProcessMesh, Replicate, Shard, all_reduce, reshard, shard_tensor

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]
A, B, C = (np.random.default_rng(seed).uniform(0.5, 2, shape) for seed, shape in enumerate([(5, 2), (5, 2), (2, 4)]))


@pytest.fixture(params=["all", "some, backwards"])
def mesh(request, size):
    return ProcessMesh(list(range(size)) if request.param == "all" else list(range(size))[::-2])


@pytest.fixture
def everyone(size):
    return ProcessMesh(list(range(size)))


def assert_holds(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.local() is None:
        assert ts.distributed.get_rank() not in found.process_mesh and found.numpy() is None
    else:
        assert_allclose(found.numpy(), expected.numpy() if isinstance(expected, ts.Tensor) else expected, atol=1e-12)


def with_two_orders(fn, inputs):
    result = fn(*inputs)
    first = ts.grad(np.sum(np.sin(result)), inputs, create_graph=True)
    sum(np.sum(g * g) for g in first).backward()
    return [result, *first, *(x.grad for x in inputs)]


def compare(fn, mesh, *pairs):
    """`pairs` are arrays with their placements. Returns the distributed result."""
    inputs = [shard_tensor(data, mesh, placements, stop_gradient=False) for data, placements in pairs]
    plain = [ts.to_tensor(data, stop_gradient=False) for data, _ in pairs]
    found = with_two_orders(fn, inputs)
    for each, expected in zip(found, with_two_orders(fn, plain), strict=True):
        assert_holds(each, expected)
    for x in inputs:
        assert x.grad.placements == [Replicate() if p == Partial() else p for p in x.placements]
    return found[0]


def resharded(x, mesh, placements):
    return x if type(x) is ts.Tensor else reshard(x, mesh, placements)


def test_each_rank_holds_its_part(mesh, rank):
    for axis in (0, 1, -1):
        x = shard_tensor(A, mesh, [Shard(axis)])
        assert (x.shape, x.placements, x.process_mesh, x.stop_gradient) == (A.shape, [Shard(axis % 2)], mesh, True)
        if rank in mesh:
            assert_array_equal(x.local(), np.array_split(A, mesh.shape[0], axis)[mesh.process_ids.index(rank)])
        assert_holds(x, A)
        assert "Shard" in str(x)
    part = shard_tensor(A, mesh, [Partial()]).local()
    assert_array_equal(all_reduce(0 * A if part is None else part), A)


def test_reshard_between_every_pair_of_placements(mesh):
    for old, new in itertools.product(PLACEMENTS, repeat=2):
        assert compare(lambda x, new=new: resharded(x, mesh, [new]), mesh, (A, [old])).placements == [new]


def test_reshard_to_another_mesh(size):
    first, last = ProcessMesh([0]), ProcessMesh(list(range(size))[:-3:-1])
    assert compare(
        lambda x: resharded(resharded(x, last, [Shard(0)]) ** 2, first, [Partial()]), first, (A, [Shard(1)])
    ).size


def test_elementwise_ops_and_matmul_in_every_pair_of_placements(everyone):
    for first, second in itertools.product(PLACEMENTS, repeat=2):
        compare(lambda a, b: (a + b) * np.exp(a) / b - a * b[:1], everyone, (A, [first]), (B, [second]))
        compare(np.matmul, everyone, (A, [first]), (C, [second]))


KEPT = {
    "elementwise": (lambda x: np.where(x > 1, np.tanh(x), B * x + B[0]), Shard(0), Shard(0)),
    "filled": (lambda x: np.full_like(x, x.sum() ** 2 / 100), Shard(0), Shard(0)),
    "sum across": (lambda x: x.sum(axis=1), Shard(0), Shard(0)),
    "sum along": (lambda x: x.sum(axis=0), Shard(0), Partial()),
    "mean along": (lambda x: x.mean(axis=0, keepdims=True), Shard(0), Partial()),
    "mean across": (lambda x: x.mean(axis=0), Shard(1), Shard(0)),
    "max across": (lambda x: x.max(axis=0, keepdims=True), Shard(1), Shard(1)),
    "max along": (lambda x: x.max(axis=1), Shard(1), Replicate()),
    "min of all": (np.min, Shard(0), Replicate()),
    "prod along": (lambda x: x.prod(axis=1), Shard(1), Replicate()),
    "std": (lambda x: x.std(axis=0), Shard(0), Replicate()),
    "rows": (lambda x: x @ C, Shard(0), Shard(0)),
    "columns": (lambda x: C.T @ x.T, Shard(0), Shard(1)),
    "inner": (lambda x: x @ C, Shard(1), Partial()),
    "vector": (lambda x: x @ C[:, 0], Shard(0), Shard(0)),
    "linear": (lambda x: -(x * 2 + x).sum(axis=0) / 3, Partial(), Partial()),
    "affine": (lambda x: x + 1, Partial(), Replicate()),
    "square": (lambda x: x * x, Partial(), Replicate()),
    "cumsum": (lambda x: np.cumsum(x, axis=0), Shard(0), Replicate()),
    "reshape": (lambda x: x.reshape(2, 5), Shard(0), Replicate()),
    "slice": (lambda x: np.concatenate([x[1:4], x[[0, 0]]]), Shard(0), Replicate()),
    "solve": (lambda x: np.linalg.solve(x[:2], x.T), Shard(1), Replicate()),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_keeps_its_shards(name, mesh):
    fn, given, expected = KEPT[name]
    assert compare(fn, mesh, (A, [given])).placements == [expected]


def test_values_that_are_not_floats_or_not_finite(everyone):
    x = shard_tensor(A, everyone, [Shard(1)])
    for fn in (lambda x: np.any(x > 1.9), lambda x: np.all(x > 0.6, axis=1), lambda x: np.argmax(x, axis=0), np.unique):
        assert_holds(fn(x), fn(A))
    assert_holds(x.sum(axis=1).astype(int), A.sum(axis=1).astype(int))
    assert_holds(shard_tensor(A, everyone, [Partial()]) * np.inf, A * np.inf)
    assert (x.sum().item(), bool(x.max() > 5), f"{x.mean():.2f}") == (pytest.approx(A.sum()), False, f"{A.mean():.2f}")
    with pytest.raises(ValueError, match="zero-size"):
        shard_tensor(np.zeros(0), everyone, [Shard(0)]).max()


def test_a_mesh_with_two_axes(size):
    mesh = ProcessMesh(np.arange(size).reshape(2, -1).T if size % 2 == 0 else [list(range(size))])
    choices = [
        list(pair) for pair in itertools.product(PLACEMENTS, repeat=2) if pair not in [(Shard(k),) * 2 for k in (0, 1)]
    ]
    for old, new in zip(choices, choices[5:] + choices[:5], strict=True):
        compare(lambda a, c: (a @ c).max(axis=0) + a.sum() + c.max(), mesh, (A, old), (C, new))
        compare(lambda x, new=new: resharded(x, mesh, new), mesh, (A, old))


def test_a_plain_tensor_counts_as_replicated_and_gets_a_plain_gradient(mesh, rank):
    weight, same = (ts.to_tensor(C, stop_gradient=False) for _ in range(2))
    for w, x in [(weight, shard_tensor(A, mesh, [Shard(0)])), (same, ts.to_tensor(A))]:
        np.sum(np.tanh((w * 2).T @ x.T)).backward()
    assert type(weight) is ts.Tensor
    if rank in mesh:
        assert type(weight.grad) is ts.Tensor
        assert_allclose(weight.grad, same.grad)
    else:
        assert weight.grad is None


def test_value_and_grad_of_a_function_that_reads_one(everyone):
    x = shard_tensor(A, everyone, [Shard(0)])
    value, gradient = ts.value_and_grad(lambda w: np.sum(x * w))(B)
    assert_allclose(value, np.sum(A * B))
    assert_allclose(gradient, A)


def test_value_and_grad_keeps_the_shards_of_its_arguments(mesh):
    x = shard_tensor(A, mesh, [Shard(0)])
    value, gradients = ts.value_and_grad(lambda used, unused: np.sum(used**2), argnums=(0, 1))(x, x)
    for found, expected in zip([value, *gradients], [np.sum(A**2), 2 * A, 0 * A], strict=True):
        assert_holds(found, expected)
    assert [g.placements for g in gradients] == [[Shard(0)]] * 2


def test_gradients_add_up_and_pass_hooks(mesh):
    x = shard_tensor(A, mesh, [Shard(0)], stop_gradient=False)
    x.register_hook(lambda g: g * 2)
    for seed in (B, shard_tensor(B, mesh, [Shard(1)])):
        (x * x).backward(seed)
    assert_holds(x.grad, 8 * A * B)
    assert x.grad.placements == [Shard(0)]


@pytest.mark.parametrize("optimizer", [ts.optim.SGD, ts.optim.Momentum, ts.optim.Adam])
def test_training_a_layer_whose_weight_is_sharded(optimizer, mesh):
    plain = ts.nn.Linear(2, 4).astype("float64")
    plain.set_state_dict({"weight": C, "bias": C[0]})
    layer = copy.deepcopy(plain)
    layer.weight = shard_tensor(layer.weight, mesh, [Shard(1)], stop_gradient=False)
    for model in (plain, layer := copy.deepcopy(layer)):
        updates = optimizer(0.1, parameters=model.parameters())
        for _ in range(2):
            np.mean(np.tanh(model(A / 5)) ** 2).backward()
            updates.step()
            updates.clear_grad()
    assert_holds(layer.weight, plain.weight)
    state = [x for name, x in updates.state_dict().items() if name.startswith("0.")]
    assert all(x.placements == [Shard(1)] for x in [layer.weight, *state])
    with pytest.raises(TypeError, match="holds a distributed tensor"):
        ts.distributed.DataParallel(layer)


def test_writes(mesh):
    def written(x):
        y = x * 1
        y *= x
        y[1] = x[0]
        y[...] = y + B
        return y

    assert compare(written, mesh, (A, [Shard(0)])).placements == [Shard(0)]
    x = shard_tensor(A, mesh, [Shard(0)], stop_gradient=False)
    with pytest.raises(ts.GradientError, match="leaf"):
        x += 1
    with pytest.raises(ValueError, match="read-only copy"):
        (x * 1)[0][0] = 1


def test_mistakes(everyone, size):
    x = shard_tensor(A, everyone, [Shard(0)])
    for mistake, error, message in [
        (lambda: ProcessMesh([0, 0]), ValueError, "each rank once"),
        (lambda: shard_tensor(A, ProcessMesh([size]), [Shard(0)]), ValueError, "the job lacks"),
        (lambda: shard_tensor(A, [0], [Shard(0)]), TypeError, "is a ProcessMesh"),
        (lambda: shard_tensor(A, everyone, [Shard(2)]), ValueError, "does not fit"),
        (lambda: shard_tensor(A, everyone, [Shard(0), Shard(1)]), ValueError, "one placement for each"),
        (lambda: shard_tensor(A, everyone, [Replicate]), TypeError, "placements are"),
        (lambda: shard_tensor(A, ProcessMesh([[0]]), [Shard(0), Shard(0)]), ValueError, "twice"),
        (lambda: x + shard_tensor(A, ProcessMesh([[0]]), [Partial()] * 2), ValueError, "differing meshes"),
        (lambda: x + C, ValueError, "broadcast"),
        (lambda: all_reduce(x), TypeError, "not a distributed tensor"),
        (lambda: pickle.dumps(x), TypeError, "cannot be pickled"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_a_converted_or_loaded_function_refuses_them(everyone, tmp_path):
    x = shard_tensor(A, everyone, [Shard(0)])
    double = ts.to_static(lambda x: x * 2, backend="numpy")
    double(ts.to_tensor(A))
    ts.save(double, tmp_path / "double.tsp")
    makes_one = ts.to_static(lambda a: shard_tensor(a, ProcessMesh([0]), [Shard(0)]), backend="numpy")
    reads_one = ts.to_static(lambda a: a + x, backend="numpy")
    for refused in (lambda: double(x), lambda: makes_one(A), lambda: reads_one(A)):
        with pytest.raises(ts.UnsupportedError, match="distributed tensor"):
            refused()
    with pytest.raises(TypeError, match="istributed"):
        ts.load(tmp_path / "double.tsp", backend="numpy")(x)


def define_cube(spmd, seen):
    @ts.custom_op(spmd=spmd and (lambda x, scale: ([x.placements], [x.placements])))
    def cube(x, *, scale):
        seen.append(x.shape)
        return scale * x**3

    @cube.backward(spmd=spmd and (lambda x, out_grad, scale: ([x, x], [x])))
    def cube_grad(x, out_grad, *, scale):
        seen.append(out_grad.shape)
        return 3 * scale * x**2 * out_grad

    @cube_grad.backward(spmd=spmd and (lambda x, *others, scale: ([x] * 3, [x] * 2)))
    def cube_grad2(x, out_grad, x_grad_grad, *, scale):
        seen.append(x_grad_grad.shape)
        return 6 * scale * x * out_grad * x_grad_grad, 3 * scale * x**2 * x_grad_grad

    return cube


@pytest.mark.parametrize("spmd", [None, True])
def test_a_custom_op_and_its_gradients_see_local_arrays(spmd, mesh, rank):
    seen = []
    cube, x = define_cube(spmd, seen), shard_tensor(A, mesh, [Shard(1)], stop_gradient=False)
    found = with_two_orders(lambda x: cube(x, scale=0.5), [x])
    expected = with_two_orders(lambda x: 0.5 * x**3, [ts.to_tensor(A, stop_gradient=False)])
    for pair in zip(found, expected, strict=True):
        assert_holds(*pair)
    assert (x.placements, found[0].placements) == ([Shard(1)], [Shard(1) if spmd else Replicate()])
    assert seen == ([x.local().shape if spmd else A.shape] * 4 if rank in mesh else [])


def test_a_custom_op_with_lists_absent_slots_and_a_partial_result(mesh):
    @ts.custom_op(
        infer=lambda bias, rows, weight: weight.but(shape=weight.shape[1:]),
        spmd=lambda bias, rows, weight: ([None, Shard(0), Shard(0)], [Partial()]),
    )
    def weighted(bias, rows, weight):
        return np.sum(sum(rows) * weight, axis=0)

    @weighted.backward(wrt="rows")
    def weighted_grad(rows, weight, out_grad):
        return [weight * out_grad] * len(rows)

    x, plain = shard_tensor(A, mesh, [Shard(1)], stop_gradient=False), ts.to_tensor(B)
    result = weighted(None, [plain, x], B)
    result.sum().backward()
    assert_holds(result, np.sum((A + B) * B, axis=0))
    assert_holds(x.grad, B)
    assert (result.placements, x.placements, type(plain)) == ([Partial()], [Shard(1)], ts.Tensor)
    with pytest.raises(ValueError, match="`weighted` mixes tensors on differing meshes"):
        weighted(None, [x], shard_tensor(B, ProcessMesh([[0]]), [Replicate()] * 2))


def test_custom_ops_in_place_with_unknown_sizes_and_with_faulty_rules(mesh, rank):
    x = shard_tensor(A, mesh, [Shard(0)])
    assert ts.custom_op(lambda x: np.negative(x, out=x), inplace={"x": "out"})(x) is x
    assert_holds(x, -A)
    assert x.placements == [Shard(0)]
    large = ts.custom_op(lambda x: x[x < -1], infer=lambda x: x.but(shape=(None,)))(x) * 2
    assert large.local() is None if rank not in mesh else np.array_equal(large.local(), -2 * A[A > 1])
    for rule in (lambda x: None, lambda x: ([], [Shard(0)]), lambda x: ([Shard(0)], [Shard(7)])):
        with pytest.raises(ValueError, match="the spmd= of `<lambda>` is at fault"):
            ts.custom_op(lambda x: x, spmd=rule)(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("placement", [Shard(0), Shard(1)], ids=str)
def test_an_unused_element_adds_nothing(mesh, placement):
    data = A * np.array([-1, 0, 1, 1, 1])[:, None]
    for fn in (lambda x: np.where(x > 0, np.sqrt(x), 0), lambda x: (np.log(x) @ C)[2:]):
        x = shard_tensor(data, mesh, [placement], stop_gradient=False)
        np.sum(fn(x)).backward()
        assert x.grad.local() is None or np.isfinite(x.grad.numpy()).all()
        compare(fn, mesh, (data, [placement]))
