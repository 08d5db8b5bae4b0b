"""Runs and differentiates saved programs, with none of the code that made them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .errors import LoadError

if TYPE_CHECKING:
    from .archive.loaded import LoadedModel

__all__ = ["LoadError", "load"]


def load(path: str | os.PathLike[str], *, backend: str = "native") -> LoadedModel:
    """The function or Layer that `tostatic.save` wrote to `path`."""
    from .archive.files import read_model
    from .archive.loaded import LoadedModel

    return LoadedModel(read_model(path), backend)
