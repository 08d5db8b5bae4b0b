"""Eager mode: Tensors that run each op at once, and the tape that differentiates them."""

from . import engine, recording, writes  # noqa: F401  (they fill `tensor.kernels`)
from .differentiation import FunctionTransform, ValueAndGrad
from .functional import grad, stop_gradient, value_and_grad, vjp
from .mode import grad_enabled, no_grad
from .tape import GradNode
from .tensor import Parameter, Tensor, to_tensor, wrap

__all__ = [
    "FunctionTransform",
    "GradNode",
    "Parameter",
    "Tensor",
    "ValueAndGrad",
    "grad",
    "grad_enabled",
    "no_grad",
    "stop_gradient",
    "to_tensor",
    "value_and_grad",
    "vjp",
    "wrap",
]
