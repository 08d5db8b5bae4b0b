"""Make SciPy's Bessel function an op, give it two orders of gradient, and check both inside a converted loop."""

import numpy as np
from scipy import special

import tostatic as ts


@ts.custom_op
def bessel(x, *, order):
    return special.jv(order, x)


@bessel.backward
def bessel_grad(x, out_grad, *, order):
    return special.jvp(order, x) * out_grad


@bessel_grad.backward
def bessel_grad2(x, out_grad, x_grad_grad, *, order):
    return special.jvp(order, x, 2) * out_grad * x_grad_grad, special.jvp(order, x) * x_grad_grad


def settle(x):
    while np.max(np.abs(x)) > 0.1:
        x = bessel(x, order=1)
    return np.sum(x * x)


def main():
    start, direction, step = np.array([0.5, 1.5, 2.5]), np.array([1.0, -2.0, 0.5]), 1e-4
    x = ts.to_tensor(start, stop_gradient=False)
    (gradient,) = ts.grad(ts.to_static(settle)(x), x, create_graph=True)
    (hessian_product,) = ts.grad(gradient @ direction, x)
    found = gradient.numpy() @ direction, hessian_product.numpy() @ direction

    left, middle, right = (settle(start + k * step * direction) for k in (-1, 0, 1))
    expected = (right - left) / (2 * step), (right - 2 * middle + left) / step**2
    for name, ours, theirs in zip(["slope", "curvature"], found, expected, strict=True):
        print(f"{name:9} {ours:+.8f}, by finite differences {theirs:+.8f}")
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    return found


if __name__ == "__main__":
    main()
