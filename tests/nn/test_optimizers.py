import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tostatic as ts
from tostatic.optim import SGD, Adam, AdamW, Momentum, merged_momentum
from tostatic_runtime.errors import GradientError

ALL = [SGD, Momentum, Adam, AdamW]


def formula(p, g, v, rate, nesterov, decay, rescale):
    g = g.astype("float64") * rescale + decay * p
    v = 0.8 * v + g
    return p - rate * (g + 0.8 * v if nesterov else v), v


@pytest.mark.parametrize(("nesterov", "decayed", "half"), list(itertools.product([False, True], repeat=3)))
def test_merged_momentum_in_every_combination(nesterov, decayed, half, run):
    decay = {"regularization_method": ["l2_decay", ""], "regularization_coeff": [0.1, 0.7]} if decayed else {}
    update = run(lambda *lists, rescale: merged_momentum(*lists, 0.8, nesterov, rescale_grad=rescale, **decay))
    rng, dtype = np.random.default_rng(0), np.float16 if half else np.float32
    for rates, rescale in itertools.product([[0.1], [0.1, np.float32([0.3])]], [1.0, 0.25]):
        weights, grads, speeds = ([rng.normal(size=s).astype("float32") for s in [(2, 3), ()]] for _ in range(3))
        params, velocities = [ts.Parameter(w, dtype) for w in weights], list(map(ts.to_tensor, speeds))
        grads, masters = [g.astype(dtype) for g in grads], list(map(ts.to_tensor, weights)) if half else None
        returned = update(params, grads, velocities, rates, masters, rescale=rescale)
        assert (returned[2] is None) == (masters is None)
        for k, rate in enumerate([0.1, 0.3] if len(rates) == 2 else [0.1, 0.1]):
            p, v = formula(weights[k], grads[k], speeds[k], rate, nesterov, 0.1 * (decayed and k == 0), rescale)
            assert_allclose((masters or params)[k].numpy(), p, rtol=1e-5)
            assert_allclose(velocities[k].numpy(), v, rtol=1e-5)
            assert params[k].tolist() == (masters or params)[k].numpy().astype(dtype).tolist()
            for own, given in zip(returned, [params, velocities, masters], strict=True):
                assert given is None or (own[k] is given[k] and given[k]._version > 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": [np.ones(2), np.ones(1)]}, r"`grad\[1\]`.* shape \(1,\)"),
        ({"velocity": [np.ones(2)]}, "`velocity`.* 1 items for 2"),
        ({"velocity": [np.ones(2)] * 2}, "same array"),
        ({"velocity": [np.ones(2), np.broadcast_to(1.0, 2)]}, r"`velocity\[1\]`.* read-only"),
        ({"learning_rate": [0.1] * 3}, "`learning_rate`"),
        ({"regularization_method": ["l1", ""], "regularization_coeff": [1, 1]}, "'l1'"),
        ({"multi_precision": True}, r"master_param\[1\]"),
    ],
)
def test_merged_momentum_checks_before_it_writes(changes, message):
    params = [np.ones(2), np.ones(2, "float16")]
    lists = {"grad": [np.ones(2)] * 2, "velocity": [np.ones(2), np.ones(2)], "learning_rate": 0.1}
    with pytest.raises(ValueError, match=message):
        merged_momentum(params, **lists | changes)
    assert np.all(np.array(params) == 1)


def descend(p, optimizer):
    np.sum(p * p).backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("make", ALL)
def test_training_resumes_from_saved_state(make):
    p, q = ts.Parameter([1.0, -2.0]), ts.Parameter([0.0, 0.0])
    first, second = make(0.1, parameters=[p]), make(0.5, parameters=[q])
    descend(p, first)
    second.set_state_dict({name: tensor.numpy() for name, tensor in first.state_dict().items()})
    q.detach()[...] = p.detach()
    descend(p, first), descend(q, second)
    assert (q.tolist(), second.get_lr()) == (p.tolist(), 0.1)


@pytest.mark.parametrize("make", ALL)
def test_a_master_adds_up_steps_that_float16_would_lose(make, run):
    p, exact = ts.Parameter([1.0], "float16"), ts.Parameter([1.0])
    optimizers, step = [make(1e-4, parameters=[x], multi_precision=True) for x in (p, exact)], run(descend)
    for _ in range(20):
        step(p, optimizers[0]), descend(exact, optimizers[1])
    assert p.dtype == np.float16
    assert p.item() == np.float16(exact.item()) < 1


@pytest.mark.parametrize("make", ALL)
def test_a_pending_backward_sees_that_the_weights_moved(make, run):
    p = ts.Parameter([1.0])
    pending = p * p
    run(descend)(p, make(0.1, parameters=[p]))
    with pytest.raises(GradientError, match="modified in place"):
        pending.backward()


@pytest.mark.parametrize("make", ALL)
def test_a_schedule_inside_the_step_is_one_native_program(make):
    p, twin = ts.Parameter(np.float32([1, -2])), ts.Parameter(np.float32([1, -2]))

    def step(p, optimizer):
        descend(p, optimizer)
        optimizer.set_lr(optimizer.get_lr() * 0.5)

    static, optimizers = ts.to_static(step), [make(0.1, parameters=[x]) for x in (p, twin)]
    for _ in range(4):
        static(p, optimizers[0]), step(twin, optimizers[1])
    assert_allclose(p.numpy(), twin.numpy(), rtol=1e-6)
    assert (len(static.programs), optimizers[0].get_lr()) == (1, 0.1 / 16)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: SGD([p]), TypeError, "parameters="),
        (lambda p: SGD(0.1), TypeError, "parameters="),
        (lambda p: SGD(-1, [p]), ValueError, "negative"),
        (lambda p: SGD(0.1, []), ValueError, "at least one"),
        (lambda p: SGD(0.1, [p, p]), ValueError, "twice"),
        (lambda p: SGD(0.1, [p * 2]), ValueError, "never gets a .grad"),
        (lambda p: SGD(0.1, [p.numpy()]), TypeError, "ndarray"),
        (lambda p: SGD(0.1, [{"params": [p], "lr": 1}]), ValueError, "'lr'"),
        (lambda p: SGD(0.1, [p], grad_clip=1.0), TypeError, "grad_clip"),
        (lambda p: SGD(0.1, [p]).set_lr(np.nan), ValueError, "nan"),
        (lambda p: Adam(0.1, [p]), ValueError, "beta1"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make(ts.Parameter([1.0]))
