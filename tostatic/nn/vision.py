"""Layers for images, which are (batch, channels, height, width)."""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime.eager import Parameter, Tensor

from . import functional, random
from .checks import Pair, check_sizes, has_bias, pair
from .layer import Layer


class Conv2D(Layer):
    """`weight` is (out_channels, in_channels / groups, height, width)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        bias_attr: bool | None = True,
    ) -> None:
        check_sizes(in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups must divide both {in_channels} and {out_channels} channels")
        (rows, columns), inputs = pair(kernel_size, "kernel_size"), in_channels // groups
        fan_in = inputs * rows * columns
        self.weight = random.uniform_parameter((out_channels, inputs, rows, columns), fan_in)
        self.bias = random.uniform_parameter((out_channels,), fan_in) if has_bias(bias_attr) else None
        self.settings = pair(stride, "stride"), pair(padding, "padding", 0), pair(dilation, "dilation"), groups

    def forward(self, x: Any) -> Any:
        return functional.conv2d(x, self.weight, self.bias, *self.settings)


class _Pool(Layer):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        size = pair(kernel_size, "kernel_size")
        self.settings = size, size if stride is None else pair(stride, "stride"), pair(padding, "padding", 0)


class MaxPool2D(_Pool):
    """The stride is by default the kernel's size."""

    def forward(self, x: Any) -> Any:
        return functional.max_pool2d(x, *self.settings)


class AvgPool2D(_Pool):
    """The stride is by default the kernel's size. With `exclusive`, padding does not count in the mean."""

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, *, exclusive: bool = True
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.exclusive = exclusive

    def forward(self, x: Any) -> Any:
        return functional.avg_pool2d(x, *self.settings, exclusive=self.exclusive)


class BatchNorm2D(Layer):
    """Normalises each channel. The buffers `_mean` and `_variance` keep the share `momentum` of their old values."""

    _mean: Tensor
    _variance: Tensor

    def __init__(self, num_features: int, momentum: float = 0.9, epsilon: float = 1e-5) -> None:
        check_sizes(num_features=num_features)
        zeros, ones = np.zeros(num_features, np.float32), np.ones(num_features, np.float32)
        self.weight, self.bias = Parameter(ones), Parameter(zeros)
        self.register_buffer("_mean", zeros)
        self.register_buffer("_variance", ones)
        self.momentum, self.epsilon = momentum, epsilon

    def forward(self, x: Any) -> Any:
        if x.ndim != 4:
            raise ValueError(f"BatchNorm2D takes (batch, channels, height, width), not shape {x.shape}")
        return functional.batch_norm(
            x, self._mean, self._variance, self.weight, self.bias, self.training, self.momentum, self.epsilon
        )
