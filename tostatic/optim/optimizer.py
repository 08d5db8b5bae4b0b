"""What all optimisers share.

Whatever changes from step to step lives in arrays that are made up front, so a converted step is captured once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tostatic_runtime.distributed.replicas import wait_for_gradients
from tostatic_runtime.eager import Tensor, no_grad, to_tensor
from tostatic_runtime.eager.state import follow, load_state

from .clip import at_least_float32, working_dtype

Clip = Callable[[list[Any]], list[Any]]


class Trained:
    """A parameter, with its own settings and its part of the optimiser's state."""

    def __init__(self, parameter: Tensor, rate_scale: float, decay: float, has_master: bool) -> None:
        self.parameter, self.rate_scale, self.decay = parameter, rate_scale, decay
        self.master = parameter.detach().astype(np.float32) if has_master else None
        self.state: dict[str, Tensor] = {}

    def add_state(self, *names: str) -> None:
        """Zeros that lie as the parameter does: on its device, or in its shards."""
        for name in names:
            self.state[name] = np.zeros_like(self.parameter, working_dtype(self.parameter))  # type: ignore[assignment]

    def tensors(self) -> dict[str, Tensor]:
        return self.state if self.master is None else {**self.state, "master": self.master}

    def beside(self, shared: Tensor) -> Tensor:
        """What all the parameters share, on the device of this one."""
        return shared._on(self.parameter._device)

    def weights(self) -> Any:
        """The parameter's value at full precision."""
        return at_least_float32(self.parameter) if self.master is None else self.master

    def set_weights(self, new: Any) -> None:
        if self.master is not None:
            self.master[...] = new
        self.parameter[...] = new


class Optimizer:
    """The base of the optimisers.

    parameters: Tensors, or groups `{"params": ..., "learning_rate": multiplier, "weight_decay": ...}`.
    weight_decay: the coefficient of an L2 penalty. grad_clip: maps the list of gradients to those to use.
    multi_precision: keep a float32 master copy of each float16 parameter, so that small updates add up.
    """

    def __init__(
        self,
        learning_rate: float,
        parameters: Iterable[Any] | None,
        weight_decay: float | None,
        grad_clip: Clip | None,
        multi_precision: bool,
    ) -> None:
        if not (grad_clip is None or callable(grad_clip)):
            raise TypeError(f"grad_clip must be a ts.nn.ClipGradByGlobalNorm or None, not {grad_clip!r}")
        rate = _nonnegative(learning_rate, "learning_rate")
        self._clip = grad_clip
        self._trained = [
            Trained(parameter, scale, decay, multi_precision and parameter.dtype == np.float16)
            for parameter, scale, decay in _settings(parameters, weight_decay)
        ]
        self._rate = self._trained[0].beside(to_tensor(rate))
        follow(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        follow(self)

    def _shared_state(self) -> dict[str, Tensor]:
        """What belongs to no one parameter. It lives with the first."""
        return {"learning_rate": self._rate}

    def _follow(self) -> None:
        for tensor in self._shared_state().values():
            tensor._move(self._trained[0].parameter._device)
        for trained in self._trained:
            for tensor in trained.tensors().values():
                tensor._move(trained.parameter._device)

    def step(self) -> None:
        """Update each parameter that has a gradient. No `.grad` changes."""
        wait_for_gradients([trained.parameter for trained in self._trained])
        with no_grad():
            grads = [trained.parameter.grad for trained in self._trained]
            self._update(grads if self._clip is None else self._clip(grads))

    def _update(self, grads: list[Any]) -> None:
        raise NotImplementedError

    def clear_grad(self) -> None:
        """Set each parameter's `.grad` to None."""
        for trained in self._trained:
            trained.parameter.clear_grad()

    def get_lr(self) -> float:
        return self._rate.item()  # type: ignore[no-any-return]

    def set_lr(self, value: float) -> None:
        if not value >= 0:
            raise ValueError(f"the learning rate must not be negative, but is {value}")
        self._rate[...] = value

    def state_dict(self) -> dict[str, Tensor]:
        """Its live state, with parameters named by position."""
        state = self._shared_state()
        for position, trained in enumerate(self._trained):
            state.update({f"{position}.{name}": tensor for name, tensor in trained.tensors().items()})
        return state

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy arrays or Tensors in. If any name is missing, unexpected or misshapen, raise and change nothing."""
        load_state(self.state_dict(), state, type(self).__name__)


def _nonnegative(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        hint = "; the parameters go in `parameters=`" if isinstance(value, Iterable) else ""
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}{hint}")
    if not value >= 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return float(value)


def _settings(parameters: Iterable[Any] | None, weight_decay: float | None) -> list[tuple[Tensor, float, float]]:
    """Each parameter, with the multiplier of its rate and its decay."""
    if isinstance(parameters, Tensor | Mapping) or not isinstance(parameters, Iterable):
        raise TypeError("an optimiser needs a list, such as `parameters=model.parameters()`")
    settings: dict[int, tuple[Tensor, float, float]] = {}
    for entry in parameters:
        group = entry if isinstance(entry, Mapping) else {"params": [entry]}
        if "params" not in group or not group.keys() <= {"params", "learning_rate", "weight_decay"}:
            raise ValueError(f"a group has 'params', and may have 'learning_rate' and 'weight_decay': {list(group)}")
        scale = _nonnegative(group.get("learning_rate", 1.0), "a group's learning_rate")
        decay = _nonnegative(group.get("weight_decay", weight_decay) or 0.0, "weight_decay")
        for parameter in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            _check_trainable(parameter, len(settings))
            if id(parameter) in settings:
                raise ValueError(f"parameter {len(settings)} appears twice, and would be updated twice")
            settings[id(parameter)] = parameter, scale, decay
    if not settings:
        raise ValueError("an optimiser needs at least one parameter")
    return list(settings.values())


def _check_trainable(parameter: Any, position: int) -> None:
    if not isinstance(parameter, Tensor) or parameter.dtype.kind not in "fc":
        found = f"a Tensor of {parameter.dtype}" if isinstance(parameter, Tensor) else f"a {type(parameter).__name__}"
        raise TypeError(f"parameter {position} must be a Parameter or a Tensor of floats, not {found}")
    if not parameter.is_leaf:
        raise ValueError(f"parameter {position} is computed from other Tensors, so it never gets a .grad")
