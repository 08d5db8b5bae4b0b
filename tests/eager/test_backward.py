import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tostatic_runtime.eager import GradNode, Parameter, Tensor, grad, no_grad, to_tensor, value_and_grad, wrap
from tostatic_runtime.eager.tape import spent
from tostatic_runtime.errors import GradientError


class Spy(GradNode):
    """Passes gradients through, and records its calls."""

    def __init__(self, *inputs):
        super().__init__(inputs, len(inputs))
        self.calls = []
        self.outputs = [wrap(x.numpy(), (self, k)) for k, x in enumerate(inputs)]

    def backward(self, grads, wanted, create_graph):
        self.calls.append(([g is not None for g in grads], list(wanted)))
        return grads


def test_gradients_add_up_until_cleared():
    x = Parameter(np.float32([1, 2]))
    (x * x + x).sum().backward()
    (x * np.float64(2)).backward(np.array([1, 10]))
    assert (x.grad.tolist(), x.grad.dtype) == ([5, 25], np.float32)
    x.clear_grad()
    assert x.grad is None


def test_gradients_own_their_memory():
    x, y = Parameter([1.0, 2.0]), Parameter([1.0, 2.0])
    (x + y).sum().backward()
    x.grad[0] = 7
    assert y.grad.tolist() == [1, 1]


def test_second_backward_needs_retain_graph():
    x = Parameter(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(GradientError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


def test_a_spent_result_refuses_a_second_pass():
    with pytest.raises(GradientError, match="retain_graph"):
        (spent(to_tensor(1.0)) * 2).backward()


def test_a_view_of_a_parameter_serves_many_passes():
    w = Parameter(np.ones((2, 2)))
    transposed = w.T
    for _ in range(2):
        (transposed * 2).sum().backward()
    assert w.grad.tolist() == [[4, 4], [4, 4]]


def test_backward_frees_saved_values():
    hidden = np.tanh(Parameter([1.0]))
    loss, saved = hidden.sum(), weakref.ref(hidden._data)
    del hidden
    loss.backward()
    assert saved() is None


def test_a_long_chain_runs_and_is_freed():
    x = y = Parameter(0.0)
    for _ in range(100_000):
        y = y + x
    assert grad(y, x, retain_graph=True)[0].item() == 100_001
    del y


def test_only_what_leads_to_the_inputs_is_visited():
    x, y = Parameter(1.0), Parameter(1.0)
    both, other, unused = Spy(x, y), Spy(y), Spy(x)
    grad(both.outputs[0] + other.outputs[0], x)
    assert (both.calls, other.calls, unused.calls) == ([([True, False], [True, False])], [], [])
    assert x.grad is None


def test_a_node_that_gets_no_gradient_is_skipped():
    x = Parameter(0.0)
    Spy(np.sqrt(x), x).outputs[1].backward()
    assert x.grad.item() == 1


def test_gradients_of_any_order():
    x = Parameter(2.0)
    y = x**4
    for expected in (32, 48, 48, 24):
        (y,) = grad(y, x, create_graph=True)
        assert y.item() == expected


def test_gradient_for_an_intermediate_value_and_for_the_seed():
    x, seed = Parameter([1.0, 2.0]), Parameter([1.0, 1.0])
    h = x * 3
    dh, dx = grad(h * h, [h, x], seed, create_graph=True)
    assert (dh.tolist(), dx.tolist()) == ([6, 12], [18, 36])
    assert grad(dh.sum(), seed)[0].tolist() == [6, 12]


def test_index_gradients_accumulate_without_touching_shared_ones():
    x, y = Parameter(np.zeros(3)), Parameter(np.zeros(3))
    seed = np.ones(3)
    total = x[0] + x[0] + x[[1, 1]].sum() + (x + y)
    total.backward(seed)
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist()) == ([7, 7, 1], [1, 1, 1], [1, 1, 1])


def test_unused_inputs():
    x, y = Parameter(1.0), Parameter(1.0)
    with pytest.raises(GradientError, match="input 1"):
        grad(x * 2, [x, y])
    assert grad(x * 2, [x, y], allow_unused=True)[1] is None


def test_hooks_see_the_total_and_may_replace_it():
    x = Parameter([1.0, 2.0])
    h, seen = x * 2, []
    h.register_hook(lambda g: seen.append(g.tolist()))
    h.register_hook(lambda g: g * 10)
    x.register_hook(lambda g: g + 1)
    x.register_hook(lambda g: g * 0).remove()
    (h[0] + h.sum()).backward()
    assert (seen, x.grad.tolist()) == ([[2, 1]], [41, 21])


def test_a_failed_pass_changes_no_grad():
    x, y = Parameter([1.0]), Parameter([1.0])
    x.register_hook(lambda g: np.ones(3))
    with pytest.raises(GradientError, match="hook.*shape"):
        (x * y).sum().backward()
    assert y.grad is None


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x.detach().backward(), GradientError, "no gradient history"),
        (lambda x: (x * 2).backward(np.ones(3)), GradientError, r"shape \(3,\)"),
        (lambda x: x.detach().register_hook(print), GradientError, "never run"),
        (lambda x: grad(x * 2, x.detach()), GradientError, "needs no gradient"),
        (lambda x: grad(x * 2, np.ones(2)), TypeError, "must be Tensors"),
        (lambda x: grad(x * 2, x, [None, None]), ValueError, "2 grad_outputs"),
        (lambda x: value_and_grad(np.sin)(x), TypeError, r"scalar.*\(2,\)"),
        (lambda x: value_and_grad(np.sin)(1), TypeError, "int64"),
        (lambda x: value_and_grad(np.sum, 1)(x), TypeError, "argnums=1"),
        (lambda x: value_and_grad(np.sum, has_aux=True)(x), TypeError, "aux"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(Parameter([1.0, 2.0]))


def weighted(params, scale, *, shift=0.0):
    return np.sum(params["w"] ** 2) * scale + shift, {"first": params["w"][0]}


def test_value_and_grad_on_containers_gives_plain_values():
    fn = pickle.loads(pickle.dumps(value_and_grad(weighted, (0, 1), has_aux=True)))
    with no_grad():
        (value, aux), (dparams, dscale) = fn({"w": np.array([1.0, 2.0]), "unused": [np.ones(2)]}, 3.0, shift=1.0)
    assert (value, aux, dscale) == (16, {"first": 1}, 5)
    assert type(value) is type(aux["first"]) is type(dscale) is np.float64
    assert list(dparams) == ["w", "unused"]
    assert (dparams["w"].tolist(), dparams["unused"][0].tolist()) == ([6, 12], [0, 0])


def test_value_and_grad_nests_without_confusing_its_levels():
    def outer(x):
        return x * value_and_grad(lambda y: x * y * y)(x)[1]

    assert value_and_grad(outer)(3.0) == (54, 54)


def test_value_and_grad_keeps_the_history_of_what_it_closes_over():
    w = Parameter(2.0)
    value, slope = value_and_grad(lambda x: np.sin(w * x))(0.5)
    assert isinstance(value, Tensor)
    slope.backward()
    assert_allclose(w.grad.item(), np.cos(1) - np.sin(1))


def test_value_and_grad_of_a_plain_tensor_or_a_constant():
    value, slope = value_and_grad(lambda x: x * x)(to_tensor(3.0))
    assert (value.item(), slope.item(), slope.stop_gradient) == (9, 6, True)
    assert value_and_grad(lambda x: 1.0)(3.0) == (1, 0)
