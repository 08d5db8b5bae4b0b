"""Eager mode: Tensors that run each op at once, and the tape that differentiates them."""

from .custom import CustomOp, custom_op
from .functional import ValueAndGrad, grad, stop_gradient, value_and_grad
from .mode import grad_enabled, no_grad
from .momentum import merged_momentum
from .tape import GradNode
from .tensor import Parameter, Tensor, to_tensor, wrap

__all__ = [
    "CustomOp",
    "GradNode",
    "Parameter",
    "Tensor",
    "ValueAndGrad",
    "custom_op",
    "grad",
    "grad_enabled",
    "merged_momentum",
    "no_grad",
    "stop_gradient",
    "to_tensor",
    "value_and_grad",
    "wrap",
]
