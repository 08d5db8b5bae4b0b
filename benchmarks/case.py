"""A function to time, and how to make its arguments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    function: Callable
    size: int
    make: Callable[[np.random.Generator, int], tuple]
    differentiate: bool = False  # one call gives the value and its gradient with respect to the first argument
    transform: Callable = lambda library, function: function  # what is timed, given `tostatic` or `jax`

    def arguments(self, extra=0, times=1):
        return self.make(np.random.default_rng(extra), self.size * times + extra)
