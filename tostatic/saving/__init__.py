"""Saving a converted function or a Layer, and loading it again."""

from __future__ import annotations

import os
from typing import Any

from tostatic_runtime.archive.files import read_model, write_model
from tostatic_runtime.errors import without_library_frames

from .freezing import freeze
from .loaded_layer import LoadedLayer

__all__ = ["LoadedLayer", "freeze", "load", "save"]


@without_library_frames
def save(obj: Any, path: str | os.PathLike[str], input_spec: Any = None) -> None:
    """Write a function, a method or a Layer to one file, by convention `*.tsp`, with the arrays that it reads.

    input_spec: an `InputSpec`, a container of them or a constant for each argument; for a Layer, it may be a dict of
        such lists by method name. By default, the arguments of every capture so far.
    """
    write_model(freeze(obj, input_spec), os.fspath(path))


def load(path: str | os.PathLike[str], *, backend: str = "native") -> LoadedLayer:
    """What `save` wrote, as a Layer. Raises `LoadError` if the file is at fault."""
    return LoadedLayer(read_model(path), backend)
