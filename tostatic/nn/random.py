"""The random stream behind initial weights and dropout."""

from __future__ import annotations

import numpy as np

from tostatic_runtime.eager import Parameter
from tostatic_runtime.ops.primitives.draws import STREAMS

generator: np.random.Generator = STREAMS["layers"]


def seed(n: int) -> None:
    """Make initial weights and dropout repeatable. Functions that are already converted follow the new stream too."""
    generator.bit_generator.state = np.random.default_rng(n).bit_generator.state


def uniform_parameter(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """float32 weights, uniform within 1 / sqrt(fan_in) of zero."""
    bound = fan_in**-0.5
    return Parameter(generator.uniform(-bound, bound, shape), np.float32)
