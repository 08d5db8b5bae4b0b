import copy
import pickle
import threading

import numpy as np
import pytest

from tostatic_runtime.eager import Parameter, Tensor, grad_enabled, no_grad, to_tensor
from tostatic_runtime.errors import GradientError


def test_conversions_share_no_memory():
    source = np.arange(3.0)
    t = to_tensor(source)
    source[0] = t.numpy()[1] = np.asarray(t)[2] = to_tensor(t)[0] = 9
    assert t.tolist() == [0, 1, 2]


def test_an_element_is_a_scalar_and_a_slice_is_a_view():
    t = to_tensor([1.0, 2.0, 3.0])
    element, part = t[0], t[1:]
    element += 1
    part += 1
    assert t.tolist() == [1, 3, 4]
    assert t._version == part._version == t.detach()._version == 1


def test_text_is_that_of_the_data():
    t = to_tensor([1.5, 2.0], stop_gradient=False)
    assert (str(t), repr(t), f"{t[0]:.2f}") == ("[1.5 2. ]", "Tensor([1.5 2. ])", "1.50")


def test_it_is_a_sequence_hashed_by_identity():
    t = to_tensor([[1, 2], [3, 4]])
    assert [row.tolist() for row in t] == [[1, 2], [3, 4]]
    assert len(t) == len({t, t, to_tensor(t)}) == 2
    with pytest.raises(TypeError):
        iter(to_tensor(1.0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_a_leaf_of_its_own(duplicate):
    p = Parameter([1.0, 2.0])
    (p * p).sum().backward()
    twin = duplicate(p)
    twin.sum().backward()
    with no_grad():
        twin += 1
    assert type(twin) is Parameter
    assert (twin.tolist(), twin.grad.tolist()) == ([2, 3], [3, 5])
    assert (p.tolist(), p.grad.tolist()) == ([1, 2], [2, 4])


def test_copying_never_drops_a_history():
    p = Parameter(2.0)
    copy.copy(p * p).backward()
    assert p.grad.item() == 4
    with pytest.raises(GradientError, match="deep copy"):
        copy.deepcopy([p * p])


@pytest.mark.parametrize("escape", [np.asarray, float, lambda t: np.array([t, t]), lambda t: np.zeros(2).__iadd__(t)])
def test_a_gradient_is_not_lost_silently(escape):
    t = to_tensor(1.0, stop_gradient=False)
    with pytest.raises(GradientError, match="lose the gradient"):
        escape(t)
    escape(t.detach())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: to_tensor("text"), TypeError, "holds numbers"),
        (lambda: to_tensor([1, 2], stop_gradient=False), TypeError, "int64"),
        (lambda: to_tensor(1.0, device="tpu"), ValueError, "tpu"),
        (lambda: setattr(to_tensor([1.0]), "grad", np.ones(2)), ValueError, "shape"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_results_of_plain_tensors_are_tensors_without_history():
    t = to_tensor([1.0, 2.0])
    for result in (np.zeros_like(t), np.ones(2) @ t, t > 1):
        assert isinstance(result, Tensor)
        assert result.stop_gradient and result.is_leaf


def test_no_grad_nests_decorates_and_survives_errors():
    p = Parameter([1.0])
    with pytest.raises(KeyError), no_grad():
        assert no_grad()(lambda: p * 2)().stop_gradient
        assert not grad_enabled()
        raise KeyError
    assert not (p * 2).stop_gradient


def test_no_grad_is_per_thread():
    seen = []
    with no_grad():
        thread = threading.Thread(target=lambda: seen.append(grad_enabled()))
        thread.start()
        thread.join()
    assert seen == [True]
