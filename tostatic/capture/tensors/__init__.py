"""Tensors and gradients in converted code. Importing the package registers them in `semantics/replacements.py`."""

from . import array_attributes, checkpointing, data_parallel, gradients, methods  # noqa: F401
