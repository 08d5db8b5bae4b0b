"""Running a program on Tensors."""

from .compiled import Compiled
from .run import run_program

__all__ = ["Compiled", "run_program"]
