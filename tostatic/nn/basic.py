"""Dense layers, embeddings, normalisation, dropout and activations."""

from __future__ import annotations

from typing import Any

import numpy as np

from tostatic_runtime.eager import Parameter

from . import functional, random
from .checks import check_probability, check_sizes, has_bias, is_tanh_form, padding_row
from .layer import Layer


class Linear(Layer):
    """`x @ weight + bias`, with `weight` (in_features, out_features)."""

    def __init__(self, in_features: int, out_features: int, *, bias_attr: bool | None = True) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        self.weight = random.uniform_parameter((in_features, out_features), in_features)
        self.bias = random.uniform_parameter((out_features,), in_features) if has_bias(bias_attr) else None

    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight, self.bias)


class Embedding(Layer):
    """A table of vectors, looked up by integers. `padding_idx` gives zeros, and is not trained."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        table = random.generator.standard_normal((num_embeddings, embedding_dim), np.float32)
        if padding_idx is not None:
            padding_idx = padding_row(padding_idx, num_embeddings)
            table[padding_idx] = 0
        self.weight, self.padding_idx = Parameter(table), padding_idx

    def forward(self, x: Any) -> Any:
        return functional.embedding(x, self.weight, self.padding_idx)


class LayerNorm(Layer):
    """Normalises over the last axes, whose sizes are `normalized_shape`."""

    def __init__(self, normalized_shape: int | tuple[int, ...], epsilon: float = 1e-5) -> None:
        self.weight = Parameter(np.ones(normalized_shape, np.float32))
        self.bias = Parameter(np.zeros(normalized_shape, np.float32))
        self.epsilon = epsilon

    def forward(self, x: Any) -> Any:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class Dropout(Layer):
    """In training, zeroes each element with probability `p` and scales up the rest."""

    def __init__(self, p: float = 0.5) -> None:
        check_probability(p)
        self.p = p

    def forward(self, x: Any) -> Any:
        return functional.dropout(x, self.p, self.training)


class ReLU(Layer):
    def forward(self, x: Any) -> Any:
        return functional.relu(x)


class GELU(Layer):
    def __init__(self, approximate: bool | str = False) -> None:
        self.approximate = is_tanh_form(approximate)

    def forward(self, x: Any) -> Any:
        return functional.gelu(x, self.approximate)


class Tanh(Layer):
    def forward(self, x: Any) -> Any:
        return np.tanh(x)


class Sigmoid(Layer):
    def forward(self, x: Any) -> Any:
        return functional.sigmoid(x)
