"""What the layers compute, as functions of arrays or Tensors. Images are (batch, channels, height, width)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tostatic_runtime.eager import no_grad, stop_gradient
from tostatic_runtime.ops.primitives.special import erf, expit

from . import random
from .checks import Pair, as_array, check_flag, check_indices, check_probability, is_tanh_form, padding_row, pair

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "softmax",
    "tanh",
]


def relu(x: Any) -> Any:
    return np.where(x <= 0, 0, x)  # `np.maximum` would give the slope 1/2 at 0


def sigmoid(x: Any) -> Any:
    return expit(x)


def tanh(x: Any) -> Any:
    return np.tanh(x)


def gelu(x: Any, approximate: bool | str = False) -> Any:
    if is_tanh_form(approximate):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _below_maximum(x: Any, axis: int) -> Any:
    """A shift that keeps `exp` in range. It cancels in a softmax, so no gradient need pass through it."""
    return x - stop_gradient(np.max(x, axis=axis, keepdims=True))


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(_below_maximum(x, axis))
    return weights / np.sum(weights, axis=axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = _below_maximum(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight + bias`, with `weight` (in, out)."""
    x = as_array(x)
    if x.ndim == 0 or x.shape[-1] != weight.shape[0]:
        raise ValueError(f"linear: the weight takes {weight.shape[0]} features, but the input has shape {x.shape}")
    if x.ndim > 2:  # one large product, and one for the weight's gradient, rather than a stack of small ones
        rows = linear(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, bias)
        return rows.reshape(*x.shape[:-1], weight.shape[1])
    return x @ weight if bias is None else x @ weight + bias


def embedding(x: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """The rows of `weight` that the integers `x` name; zeros for `padding_idx`."""
    x = as_array(x)
    check_indices(x, weight.shape[0], "embedding: the indices")
    rows = np.take(weight, x, axis=0)
    if padding_idx is None:
        return rows
    return np.where(np.expand_dims(x == padding_row(padding_idx, weight.shape[0]), -1), 0, rows)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    """Zero each element with probability `p`, and scale the others so that the mean stays."""
    check_probability(p)
    check_flag(training, "dropout: training", "; there is no `axis`")
    if not training or p == 0:
        return x
    kept = random.generator.random(x.shape, dtype=np.float32) >= p
    return np.where(kept, x * (1 / (1 - p) if p < 1 else 1.0), 0)


def _scale_and_shift(x: Any, weight: Any, bias: Any) -> Any:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def layer_norm(
    x: Any, normalized_shape: int | tuple[int, ...], weight: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Normalise over the last axes, whose sizes are `normalized_shape`."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm: the input's shape must end in {shape}, but it is {x.shape}")
    axes = tuple(range(-len(shape), 0))
    centred = x - np.mean(x, axis=axes, keepdims=True)
    variance = np.mean(centred * centred, axis=axes, keepdims=True)
    return _scale_and_shift(centred * (1 / np.sqrt(variance + epsilon)), weight, bias)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
) -> Any:
    """Normalise each channel (axis 1). Training uses the batch's statistics, and updates the running ones in place:
    `running = momentum * running + (1 - momentum) * batch`, with the unbiased variance.
    """
    check_flag(training, "batch_norm: training")
    if x.ndim < 2 or x.shape[1] != running_mean.shape[0]:
        raise ValueError(f"batch_norm: axis 1 must have {running_mean.shape[0]} channels, but the shape is {x.shape}")
    x = np.moveaxis(x, 1, -1)
    if training:
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if count < 2:
            raise ValueError("batch_norm: training needs more than one value for each channel; see Layer.eval()")
        mean = np.mean(x, axis=axes)
        centred = x - mean
        variance = np.mean(centred * centred, axis=axes)
        with no_grad():
            running_mean[...] = momentum * running_mean + (1 - momentum) * mean
            running_var[...] = momentum * running_var + (1 - momentum) * count / (count - 1) * variance
    else:
        centred, variance = x - running_mean, running_var
    scale = _scale_and_shift(1 / np.sqrt(variance + epsilon), weight, None)
    return np.moveaxis(_scale_and_shift(centred, scale, bias), -1, 1)


def _windows(x: Any, size: Pair, stride: Pair, padding: Pair, dilation: Pair = 1, fill: float = 0) -> list[Any]:
    """For each place in a window, what it sees as the window slides: (batch, height, width, channels)."""
    if x.ndim != 4:
        raise ValueError(f"images must be (batch, channels, height, width), not shape {x.shape}")
    (rows, columns), (down, right) = pair(size, "kernel_size"), pair(stride, "stride")
    (top, left), (row_gap, column_gap) = pair(padding, "padding", 0), pair(dilation, "dilation")
    x = np.transpose(x, (0, 2, 3, 1))
    if top or left:
        x = np.pad(x, ((0, 0), (top, top), (left, left), (0, 0)), constant_values=fill)
    height, width = x.shape[1] - (rows - 1) * row_gap, x.shape[2] - (columns - 1) * column_gap
    if height < 1 or width < 1:
        raise ValueError(f"a window of {rows} x {columns} does not fit in padded images of {x.shape[1]} x {x.shape[2]}")
    return [
        x[:, i * row_gap : i * row_gap + height : down, j * column_gap : j * column_gap + width : right]
        for i in range(rows)
        for j in range(columns)
    ]


def conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, groups: int = 1
) -> Any:
    """Cross-correlation with `weight` (out channels, in channels / groups, height, width)."""
    outputs, inputs, rows, columns = weight.shape
    windows = _windows(x, (rows, columns), stride, padding, dilation)
    if x.shape[1] != inputs * groups or outputs % groups:
        raise ValueError(f"conv2d: a weight {weight.shape} in {groups} group(s) does not fit images {x.shape}")
    kernel = np.transpose(weight, (2, 3, 1, 0)).reshape(rows * columns * inputs, outputs)
    if groups == 1:
        result = linear(np.concatenate(windows, axis=3), kernel, bias)
    else:
        places = windows[0].shape[:3]
        patches = np.concatenate([window.reshape(math.prod(places), groups, inputs) for window in windows], axis=2)
        kernels = kernel.reshape(rows * columns * inputs, groups, outputs // groups)
        products = np.swapaxes(patches, 0, 1) @ np.swapaxes(kernels, 0, 1)
        result = _scale_and_shift(np.swapaxes(products, 0, 1).reshape(*places, outputs), None, bias)
    return np.transpose(result, (0, 3, 1, 2))


def _pooling_windows(x: Any, size: Pair, stride: Pair | None, padding: Pair, fill: float) -> list[Any]:
    (rows, columns), (top, left) = pair(size, "kernel_size"), pair(padding, "padding", 0)
    if 2 * top > rows or 2 * left > columns:
        raise ValueError(f"pooling: the padding {padding} must be at most half of the kernel_size {size}")
    return _windows(x, size, size if stride is None else stride, padding, fill=fill)


def max_pool2d(x: Any, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Any:
    """The maximum of each window. In a tie, the gradient goes to the first."""
    windows = _pooling_windows(x, kernel_size, stride, padding, -np.inf)
    best = windows[0]
    for window in windows[1:]:
        best = np.where((window > best) | np.isnan(window), window, best)
    return np.transpose(best, (0, 3, 1, 2))


def avg_pool2d(
    x: Any, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, *, exclusive: bool = True
) -> Any:
    """The mean of each window. With `exclusive`, padding does not count."""
    windows = _pooling_windows(x, kernel_size, stride, padding, 0)
    count = len(windows)
    if exclusive and pair(padding, "padding", 0) != (0, 0):
        count = sum(_pooling_windows(np.ones((1, 1, *x.shape[2:]), x.dtype), kernel_size, stride, padding, 0))
    return np.transpose(sum(windows[1:], windows[0]) / count, (0, 3, 1, 2))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
) -> Any:
    """Attention over (batch, length, heads, size) inputs.

    The mask broadcasts to (batch, heads, queries, keys). Floats are added to the scores; elsewhere false hides a key.
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(f"attention takes (batch, length, heads, size), not {query.shape}, {key.shape}, {value.shape}")
    scores = np.swapaxes(query, 1, 2) @ np.transpose(key, (0, 2, 3, 1)) * query.shape[-1] ** -0.5
    if is_causal:
        scores = np.where(np.arange(query.shape[1])[:, None] >= np.arange(key.shape[1]), scores, -np.inf)
    if attn_mask is not None:
        additive = attn_mask.dtype.kind == "f"
        scores = scores + attn_mask.astype(scores.dtype) if additive else np.where(attn_mask != 0, scores, -np.inf)
    return np.swapaxes(dropout(softmax(scores), dropout_p, training) @ np.swapaxes(value, 1, 2), 1, 2)


def _reduce(losses: Any, reduction: str, count: Any) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else np.sum(losses) if reduction == "sum" else np.sum(losses) / count


def mse_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    if np.shape(input) != np.shape(label):
        raise ValueError(f"mse_loss: the input has shape {np.shape(input)}, but the label has {np.shape(label)}")
    errors = input - label
    return _reduce(errors * errors, reduction, np.size(errors))


def cross_entropy(input: Any, label: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """The loss of logits (..., classes) against integer labels (...). A label equal to `ignore_index` is left out."""
    input, label = as_array(input), as_array(label)
    if label.ndim == input.ndim and label.shape[-1] == 1:
        label = label[..., 0]
    if label.shape != input.shape[:-1]:
        raise ValueError(f"cross_entropy: logits of shape {input.shape} do not fit labels of shape {label.shape}")
    counted = label != ignore_index
    check_indices(np.where(counted, label, 0), input.shape[-1], "cross_entropy: the labels")
    shifted = _below_maximum(input, -1)
    chosen = np.sum(np.where(np.expand_dims(label, -1) == np.arange(input.shape[-1]), shifted, 0), axis=-1)
    losses = np.where(counted, np.log(np.sum(np.exp(shifted), axis=-1)) - chosen, 0)
    return _reduce(losses, reduction, np.sum(counted).astype(losses.dtype))
