"""Makes a compiled program a builtin function of CPython."""

from .executable import compile_native

__all__ = ["compile_native"]
