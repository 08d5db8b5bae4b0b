"""The native back end: a whole program, control flow included, as one call into machine code."""

from .compiler import compile_native

__all__ = ["compile_native"]
