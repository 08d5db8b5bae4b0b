"""Holds the derivatives of a converted function of one array against those of the tape."""

import numpy as np

import tostatic as ts


def assert_first_order(fn, x, backend):
    """Gives the program."""
    static = ts.to_static(ts.value_and_grad(fn), backend=backend)
    for found, expected in zip(static(x), ts.value_and_grad(fn)(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, equal_nan=False)
    return static.programs[0]


def assert_second_order(fn, x, backend):
    assert_first_order(lambda x: np.sum(np.sin(ts.value_and_grad(fn)(x)[1])), x, backend)


def assert_tensor_gradients(fn, x, backend):
    def derivatives(fn):
        leaf = ts.to_tensor(x, stop_gradient=False)
        (first,) = ts.grad(fn(leaf), leaf, create_graph=True)
        return first.numpy(), ts.grad((first**2).sum(), leaf)[0].numpy()

    np.testing.assert_allclose(derivatives(ts.to_static(fn, backend=backend)), derivatives(fn), rtol=1e-9, atol=1e-12)


def differences(fn, x, step=1e-6):
    """The Jacobian by central differences, with the axes of the value first."""
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    columns = [(np.asarray(fn(x + nudge)) - fn(x - nudge)) / (2 * step) for nudge in nudges]
    return np.moveaxis(columns, 0, -1).reshape(*np.shape(columns[0]), *x.shape)
