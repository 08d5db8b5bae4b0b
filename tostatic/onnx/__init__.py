"""Export to ONNX. It needs the `onnx` package, which is imported only when a function is exported."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

from tostatic_runtime.errors import without_library_frames

from ..saving import freeze

__all__ = ["export_onnx"]


@without_library_frames
def export_onnx(obj: Any, path: str | os.PathLike[str], input_spec: Any = None) -> None:
    """Write a converted function, a Layer or a loaded program as an ONNX model of standard ops.

    The graph's inputs are the array arguments, in order. Its outputs are the result's leaves, in order, and then the
    new value of each argument that the function writes to. `input_spec` is by default the latest signature captured.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("ts.export_onnx needs the onnx package: pip install onnx", name="onnx")
    from .files import write
    from .model import build

    write(*build(freeze(obj, input_spec, for_export=True)), path)
