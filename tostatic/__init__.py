"""Turns plain NumPy, control flow and all, into one static program that is differentiable and runs as native code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tostatic_runtime.custom import custom_op
from tostatic_runtime.devices import DeviceError, FallbackWarning
from tostatic_runtime.distributed.world import watch_for_failure
from tostatic_runtime.eager import Parameter, Tensor, grad, no_grad, stop_gradient, to_tensor, value_and_grad, vjp
from tostatic_runtime.errors import (
    AliasError,
    ConversionError,
    GradientError,
    JoinError,
    LimitError,
    LoadError,
    RunTimeValueError,
    SourceError,
    UnsupportedError,
)

from .host import host_call
from .spec import InputSpec
from .static_function import enable_to_static, not_to_static, to_static
from .transforms import checkpoint, hessian, implicit, jacobian, jvp, vmap

if TYPE_CHECKING:
    from . import distributed, nn, optim, testing
    from .nn.random import seed
    from .onnx import export_onnx
    from .saving import load, save

__all__ = [
    "AliasError",
    "ConversionError",
    "DeviceError",
    "FallbackWarning",
    "GradientError",
    "InputSpec",
    "JoinError",
    "LimitError",
    "LoadError",
    "Parameter",
    "RunTimeValueError",
    "SourceError",
    "Tensor",
    "UnsupportedError",
    "checkpoint",
    "custom_op",
    "distributed",
    "enable_to_static",
    "export_onnx",
    "grad",
    "hessian",
    "host_call",
    "implicit",
    "jacobian",
    "jvp",
    "load",
    "nn",
    "no_grad",
    "not_to_static",
    "optim",
    "save",
    "seed",
    "stop_gradient",
    "testing",
    "to_static",
    "to_tensor",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Imported on first use, to keep `import tostatic` quick. None stands for a submodule of that name.
_LAZY = {
    "distributed": None,
    "nn": None,
    "optim": None,
    "testing": None,
    "seed": "nn.random",
    "export_onnx": "onnx",
    "load": "saving",
    "save": "saving",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tostatic' has no attribute {name!r}")
    module = importlib.import_module(f".{_LAZY[name] or name}", __name__)
    return getattr(module, name) if _LAZY[name] else module


watch_for_failure()  # at import: a rank may raise before it first uses `distributed`
