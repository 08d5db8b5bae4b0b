"""Saving a converted function or a Layer, and loading it again."""

from .freezing import freeze

__all__ = ["freeze"]
