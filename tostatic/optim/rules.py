"""The update rules. See `Optimizer` for the arguments that they share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tostatic_runtime.eager import Tensor, to_tensor
from tostatic_runtime.optim import merged_momentum

from .clip import at_least_float32
from .optimizer import Clip, Optimizer, Trained


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float | np.floating) and 0 <= value < 1):
            raise ValueError(f"{name} must be a number that is at least 0 and less than 1, not {value!r:.40}")


class SGD(Optimizer):
    """`p -= learning_rate * (g + weight_decay * p)`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | None = None,
        grad_clip: Clip | None = None,
        multi_precision: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)

    def _update(self, grads: list[Any]) -> None:
        for trained, g in zip(self._trained, grads, strict=True):
            if g is not None:
                weights = trained.weights()
                rate = (trained.beside(self._rate) * trained.rate_scale).astype(weights.dtype)
                trained.set_weights(weights - rate * (g + trained.decay * weights if trained.decay else g))


class Momentum(Optimizer):
    """SGD with momentum, as one `merged_momentum` op over all the parameters, whatever `use_multi_tensor` says."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
        grad_clip: Clip | None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
    ) -> None:
        _check_fractions(momentum=momentum)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self._momentum, self._use_nesterov, self._rescale_grad = float(momentum), use_nesterov, float(rescale_grad)
        for trained in self._trained:
            trained.add_state("velocity")

    def _update(self, grads: list[Any]) -> None:
        is_on_one_device = all([trained.parameter._device is self._rate._device for trained in self._trained])
        if is_on_one_device and all([g is not None for g in grads]):
            self._merged(self._trained, grads)
        else:  # a converted step may learn only as it runs which parameters were reached
            for trained, g in zip(self._trained, grads, strict=True):
                if g is not None:
                    self._merged([trained], [g])

    def _merged(self, reached: list[Trained], grads: list[Any]) -> None:
        merged_momentum(
            [trained.parameter for trained in reached],
            grads,
            [trained.state["velocity"] for trained in reached],
            [trained.beside(self._rate) * trained.rate_scale for trained in reached],
            [trained.master for trained in reached],
            self._momentum,
            self._use_nesterov,
            ["l2_decay" if trained.decay else "" for trained in reached],
            [trained.decay for trained in reached],
            rescale_grad=self._rescale_grad,
        )


class Adam(Optimizer):
    """Adam. Its `weight_decay` is added to the gradient. A complex number counts as two real ones."""

    _decoupled = False

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | None = None,
        grad_clip: Clip | None = None,
        *,
        multi_precision: bool = False,
    ) -> None:
        _check_fractions(beta1=beta1, beta2=beta2, epsilon=epsilon)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self._constants = float(beta1), float(beta2), float(epsilon)
        # beta1 and beta2 to the power of each parameter's own count of steps
        self._beta_powers = to_tensor(np.ones((len(self._trained), 2)), device=self._rate.device)
        for trained in self._trained:
            trained.add_state("moment1", "moment2")

    def _shared_state(self) -> dict[str, Tensor]:
        return {**super()._shared_state(), "beta_powers": self._beta_powers}

    def _update(self, grads: list[Any]) -> None:
        beta1, beta2, epsilon = self._constants
        powers = self._beta_powers * np.array([beta1, beta2])
        self._beta_powers[...] = np.where(np.array([[g is not None] for g in grads]), powers, self._beta_powers)
        # Both bias corrections are folded into scalars, which leaves one root and one division an element.
        roots = np.sqrt(1 - powers[:, 1])
        step_sizes, floors = self._rate * roots / (1 - powers[:, 0]), epsilon * roots
        for k, (trained, g) in enumerate(zip(self._trained, grads, strict=True)):
            if g is None:
                continue
            weights, g = trained.weights(), at_least_float32(g)
            step_size = trained.beside(step_sizes[k] * trained.rate_scale).astype(g.dtype)
            floor = trained.beside(floors[k]).astype(g.dtype)
            if trained.decay and self._decoupled:
                weights = weights * (1 - trained.beside(self._rate) * trained.rate_scale * trained.decay).astype(
                    g.dtype
                )
            elif trained.decay:
                g = g + trained.decay * weights
            first, second = trained.state["moment1"], trained.state["moment2"]
            first[...] = beta1 * first + (1 - beta1) * g
            if g.dtype.kind == "c":
                second[...] = beta2 * second + (1 - beta2) * (g.real * g.real + 1j * (g.imag * g.imag))
                real = first.real / (np.sqrt(second.real) + floor.real)
                imag = first.imag / (np.sqrt(second.imag) + floor.real)
                trained.set_weights(weights - step_size * (real + 1j * imag))
            else:
                second[...] = beta2 * second + (1 - beta2) * g * g
                trained.set_weights(weights - step_size * first / (np.sqrt(second) + floor))


class AdamW(Adam):
    """Adam with decoupled decay: each step first multiplies the parameter by `1 - learning_rate * weight_decay`."""

    _decoupled = True

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float | None = 0.01,
        *,
        grad_clip: Clip | None = None,
        multi_precision: bool = False,
    ) -> None:
        super().__init__(
            learning_rate, beta1, beta2, epsilon, parameters, weight_decay, grad_clip, multi_precision=multi_precision
        )
