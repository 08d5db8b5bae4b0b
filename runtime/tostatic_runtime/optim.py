"""`merged_momentum` as users call it: on lists, in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .eager.inplace import check_targets
from .eager.mode import no_grad
from .eager.tensor import check_one_device
from .ir import Kind
from .ops.numpy.basics import assign
from .ops.operands.operand import Operand
from .ops.primitives import momentum
from .ops.primitives.conversion import cast


def merged_momentum(
    param: Sequence[Any],
    grad: Sequence[Any],
    velocity: Sequence[Any],
    learning_rate: Any,
    master_param: Sequence[Any] | None = None,
    mu: float = 0.9,
    use_nesterov: bool = False,
    regularization_method: Sequence[str] = (),
    regularization_coeff: Sequence[float] = (),
    multi_precision: bool = False,
    rescale_grad: float = 1.0,
) -> tuple[list[Any], list[Any], list[Any] | None]:
    """Update lists of parameters, velocities and optional master weights in place, and return those three.

    With p the master if there is one, else the parameter:

        g = grad * rescale_grad, plus regularization_coeff * p where the method is "l2_decay"
        velocity = mu * velocity + g
        p -= learning_rate * velocity, or learning_rate * (g + mu * velocity) with Nesterov

    The parameter then takes p in its own dtype. There is one learning rate, or one for each parameter.
    `multi_precision` demands a master for each float16 parameter. After an error, nothing has changed.
    """
    count = len(_one_each("param", param, None))
    masters = _one_each("master_param", [None] * count if master_param is None else master_param, count)
    written = {"param": param, "velocity": _one_each("velocity", velocity, count), "master_param": masters}
    rates = learning_rate if isinstance(learning_rate, list | tuple) else [learning_rate]
    rates = _one_each("learning_rate", list(rates) * count if len(rates) == 1 else rates, count)
    decayed, coefficients = _decays(regularization_method, regularization_coeff, count)
    _check_like(param, {**written, "grad": _one_each("grad", grad, count)}, multi_precision)

    with no_grad():
        check_targets("merged_momentum", _by_slot(written))
        operands = []
        for k in range(count):
            weights = param[k] if masters[k] is None else masters[k]
            operands += [weights, grad[k], velocity[k], _scalar(rates[k], k), coefficients[k]]
        check_one_device("`merged_momentum`", [*param, *grad])
        results = momentum.merged_momentum(mu, rescale_grad, *operands, nesterov=bool(use_nesterov), decayed=decayed)
        writes = []  # all are computed before any is made
        for k in range(count):
            weights = results[2 * k]
            if masters[k] is not None:
                writes.append((masters[k], weights))
                weights = cast(weights, dtype=param[k].dtype, kind=Kind.ARRAY)
            writes += [(velocity[k], results[2 * k + 1]), (param[k], weights)]
        for target, new in writes:
            assign(target, new)
    return list(param), list(velocity), None if master_param is None else masters


def _one_each(slot: str, values: Sequence[Any], count: int | None) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"`{slot}` of merged_momentum must be a list, not {type(values).__name__}")
    if count is not None and len(values) != count:
        raise ValueError(f"`{slot}` of merged_momentum has {len(values)} items for {count} parameters")
    return list(values)


def _by_slot(lists: dict[str, Sequence[Any]]) -> dict[str, Any]:
    return {f"{slot}[{k}]": x for slot, values in lists.items() for k, x in enumerate(values) if x is not None}


def _decays(methods: Sequence[str], coefficients: Sequence[float], count: int) -> tuple[tuple[bool, ...], list[Any]]:
    if not len(methods) and not len(coefficients):
        return (False,) * count, [0.0] * count
    for method in _one_each("regularization_method", methods, count):
        if method not in ("", "l2_decay"):
            raise ValueError(f"a `regularization_method` of merged_momentum is 'l2_decay' or '', not {method!r}")
    return tuple(method == "l2_decay" for method in methods), _one_each("regularization_coeff", coefficients, count)


def _check_like(param: Sequence[Any], lists: dict[str, Sequence[Any]], multi_precision: bool) -> None:
    for slot, values in lists.items():
        for k, x in enumerate(values):
            if x is None and slot == "master_param":
                if multi_precision and param[k].dtype == np.float16:
                    raise ValueError(f"merged_momentum with multi_precision needs a `master_param[{k}]`")
            elif not isinstance(x, Operand | np.ndarray | np.generic) or x.dtype.kind not in "fc":
                found = getattr(x, "dtype", type(x).__name__)
                raise TypeError(f"`{slot}[{k}]` of merged_momentum must be an array of floats, not {found}")
            elif not _may_be_equal(x.shape, param[k].shape):
                raise ValueError(f"`{slot}[{k}]` of merged_momentum has shape {x.shape}, not {param[k].shape}")


def _may_be_equal(shape: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    pairs = zip(shape, other, strict=True)
    return len(shape) == len(other) and all(m == n for m, n in pairs if type(m) is int and type(n) is int)


def _scalar(rate: Any, position: int) -> Any:
    shape = getattr(rate, "shape", ())
    if shape not in ((), (1,)):
        raise ValueError(f"`learning_rate[{position}]` of merged_momentum must be one number, not shape {shape}")
    return rate[0] if shape else rate
