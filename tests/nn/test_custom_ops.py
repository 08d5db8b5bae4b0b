import gc
import pickle
import traceback
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tostatic as ts
from tostatic_runtime.errors import GradientError


@ts.custom_op(infer=lambda x, **attrs: x)
def cube(x, *, scale=1.0):
    return scale * x**3


@cube.backward
def cube_grad(x, out_grad, *, scale):
    return 3 * scale * x**2 * out_grad


@cube_grad.backward
def cube_grad2(x, out_grad, x_grad_grad, *, scale):
    return 6 * scale * x * out_grad * x_grad_grad, 3 * scale * x**2 * x_grad_grad


@ts.custom_op(infer=lambda parts, bias, **_: (parts[0], [p.but(shape=()) for p in parts]), outputs=("total", "sums"))
def blend(parts, bias=None, *, weights):
    total = sum(w * part for w, part in zip(weights, parts, strict=True))
    return total if bias is None else total + bias, [part.sum() for part in parts]


@blend.backward
def blend_grad(total_grad, sums_grad, *, weights):
    return [w * total_grad + g for w, g in zip(weights, sums_grad, strict=True)], total_grad


@ts.custom_op(inplace={"x": "out"})
def exp_in_place(x):
    np.exp(x, out=x)


@exp_in_place.backward(inplace={"out_grad": "x_grad"})
def exp_in_place_grad(out, out_grad):
    out_grad *= out
    return out_grad


@ts.custom_op(infer=lambda x, where: ts.InputSpec([None], x.dtype))
def pick(x, where):
    return x[where]


@pick.backward
def pick_grad(where, out_grad):
    x_grad = np.zeros(where.shape)
    x_grad[where] = out_grad
    return x_grad, None


def test_plain_arrays_give_plain_results(run):
    result = run(lambda x: cube(x, scale=2.0))(np.float32([1, 2]))
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, np.float32, [2, 16])
    assert cube_grad(np.array(2.0), 1.0, scale=1.0) == 12
    assert pickle.loads(pickle.dumps(cube)) is cube


def test_two_orders_and_an_error_for_the_third(run):
    x = ts.Parameter([1.0, 2.0])
    (first,) = ts.grad(run(lambda x: cube(x, scale=2.0) ** 2)(x), x, create_graph=True)
    (second,) = ts.grad(first, x, create_graph=True)
    assert (first.tolist(), second.tolist()) == ([24, 768], [120, 1920])
    with pytest.raises(GradientError, match="`cube_grad2` for its slot `x`"):
        ts.grad(second, x)


def grow(x):
    while x.sum() < 100:
        x = cube(x, scale=1.5)
    return x


def test_inside_a_loop_on_data(run):
    x = ts.Parameter([1.5])
    (first,) = ts.grad(run(grow)(x), x, create_graph=True)
    assert_allclose([first.item(), ts.grad(first, x)[0].item()], [9 * 1.5**12, 72 * 1.5**11])


def test_list_and_optional_slots(run):
    def fn(a, b, bias):
        total, sums = blend([a, b], bias, weights=[2.0, 3.0])
        return total.sum() + 10 * sums[1]

    a, b, bias = (ts.Parameter([1.0, 2.0]) for _ in range(3))
    run(fn)(a, b, bias).backward()
    run(fn)(a.numpy(), b, None).backward()
    assert (a.grad.tolist(), b.grad.tolist(), bias.grad.tolist()) == ([2, 2], [26, 26], [1, 1])


def test_a_size_that_only_the_kernel_knows(run):
    fn = run(lambda x: pick(x, x > 0) * 2)
    for data in ([1.0, -1.0, 2.0], [-1.0, -1.0, 2.0]):
        x = ts.Parameter(data)
        fn(x).backward()
        assert x.grad.tolist() == [2 * (value > 0) for value in data]


def test_sizes_and_attributes_that_vary(run):
    @ts.custom_op(infer=lambda x, step: x.but(shape=(min(x.shape[0], 4) // step,)))
    def thin(x, *, step):
        return x[: min(len(x), 4) // step]

    fn = run(lambda x, step: thin(x, step=step))
    assert [len(fn(np.ones(n), step)) for n, step in [(2, 1), (3, 1), (6, 1), (6, 2), (6, 4)]] == [2, 3, 4, 2, 1]


def test_in_place(run):
    x = ts.Parameter([0.0, 1.0])
    y = x * 2
    assert run(lambda y: exp_in_place(y))(y) is y
    assert y._version > 0
    y.backward()
    assert_allclose(y.numpy(), np.exp([0, 2]))
    assert_allclose(x.grad.numpy(), 2 * np.exp([0, 2]))


def test_in_place_on_a_leaf_is_refused_before_the_write(run):
    x = ts.Parameter([0.0])
    with pytest.raises(GradientError, match=r"(?s)`exp_in_place` writes to `x`.*leaf"):
        run(lambda x: exp_in_place(x))(x)
    assert x.tolist() == [0]


def test_a_kernels_exception_arrives_intact_and_changes_nothing(run):
    failure = KeyError("mine")

    @ts.custom_op(inplace={"x": "out"})
    def fails(x):
        x += 1
        raise failure

    x = np.zeros(2)
    with pytest.raises(KeyError) as caught:
        run(lambda x: fails(x))(x)
    assert caught.value is failure
    assert "fails" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert x.tolist() == [0, 0]


def test_hooks_run_before_the_gradient_kernel(run):
    x = ts.Parameter([2.0])
    y = run(lambda x: cube(x))(x)
    y.register_hook(lambda g: g * 10)
    y.backward()
    assert x.grad.tolist() == [120]


def test_only_named_tensors_are_kept_and_checked(run):
    x = ts.Parameter([1.0, 2.0])
    unnamed, named = ts.Parameter([0.0, 0.0]), x + 2
    total, kept = run(lambda a, b: blend([a], weights=[2.0])[0] + cube(b))(unnamed, named), weakref.ref(unnamed._data)
    unnamed.detach()[0] = 5
    del unnamed
    total.backward(retain_graph=True)
    assert x.grad.tolist() == [27, 48]
    named.detach()[0] = 0
    with pytest.raises(GradientError, match="modified|written"):
        total.backward()
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x[:1], None, r"`bad` gave float64 with shape \(1,\) for `out`"),
        (lambda x: x.astype("f4"), None, "`bad` gave float32 .* for `out`"),
        (lambda x: None, None, "`bad` gave None for `out`"),
        (lambda x: x.__iadd__(1), None, "read-only"),
        (lambda x: x, lambda out_grad: np.ones(5), r"`bad_grad` gave .*\(5,\) for `x_grad`"),
        (lambda x: x, lambda out_grad: out_grad.astype("f4"), "`bad_grad` gave float32 .* for `x_grad`"),
        (lambda x: x, lambda out_grad: None, "`bad_grad` gave None for `x_grad`"),
    ],
)
def test_results_are_checked(run, forward, backward, message):
    op = ts.custom_op(forward, name="bad")
    op.backward(backward or (lambda out_grad: out_grad), name="bad_grad")
    with pytest.raises(ValueError, match=message):
        run(lambda x: op(x))(ts.Parameter([1.0, 2.0])).backward()


def test_a_gradient_that_was_not_registered_is_an_error_when_needed(run):
    product = ts.custom_op(lambda x, y: x * y, infer=lambda x, y: x, name="product")
    fn, x, y = (lambda x, y: product(x, y)), ts.Parameter(2.0), ts.Parameter(3.0)
    result = run(fn)(x, y)
    with pytest.raises(GradientError, match="`product` for its slot `x`"):
        result.backward()
    product.backward(lambda y, out_grad: y * out_grad, wrt="x")
    with pytest.raises(GradientError, match="`product` for its slot `y`"):
        run(fn)(x, y).backward()
    run(fn)(x, y.detach()).backward()
    assert x.grad.item() == 3


def test_ops_of_one_name_stay_apart(run):
    double, triple = (ts.custom_op(lambda x, k=k: x * k, infer=lambda x, k: x, name="same") for k in (2, 3))
    assert run(lambda x: double(x) + triple(x))(np.ones(1)) == 5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cube.backward(lambda x, y_grad: x), "slot `y_grad`, but `cube` offers `x`, `out`, `out_grad`"),
        (lambda: cube.backward(lambda x, scale: x), r"goes after a `\*`"),
        (lambda: cube.backward(lambda x, *, size: x), "attribute `size`"),
        (lambda: cube.backward(lambda x: x, wrt="y"), "`y`, which is no input of `cube`"),
        (lambda: cube_grad2.backward(lambda x_grad_grad: 0), "ambiguous"),
        (lambda: ts.custom_op(lambda x: x, inplace={"x": "y"}), "`y`, which is no output"),
        (lambda: ts.custom_op(lambda x, y: x), "needs infer="),
        (lambda: ts.custom_op(lambda *xs: xs), "give each slot a name"),
        (lambda: cube(y=np.ones(1)), "cube.*'x'"),
        (lambda: cube("text"), "slot `x` of `cube`"),
        (lambda: cube(np.ones(1), scale=np.ones(1)), "attribute `scale` of `cube`"),
        (lambda: exp_in_place(1.0), "writes to `x` in place"),
    ],
)
def test_mistakes_name_the_op_and_the_slot(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()
