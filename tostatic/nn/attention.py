"""Multi-head attention."""

from __future__ import annotations

from typing import Any

from . import functional
from .basic import Linear
from .checks import check_probability, check_sizes
from .layer import Layer


class MultiHeadAttention(Layer):
    """Attention over (batch, length, features). `kdim` and `vdim` are the features of keys and values, if others."""

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, kdim: int | None = None, vdim: int | None = None
    ) -> None:
        check_sizes(embed_dim=embed_dim, num_heads=num_heads)
        check_probability(dropout)
        if embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} must be a multiple of num_heads {num_heads}")
        self.q_proj = Linear(embed_dim, embed_dim)
        self.k_proj = Linear(embed_dim if kdim is None else kdim, embed_dim)
        self.v_proj = Linear(embed_dim if vdim is None else vdim, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim)
        self.num_heads, self.dropout = num_heads, dropout

    def forward(
        self, query: Any, key: Any = None, value: Any = None, attn_mask: Any = None, *, is_causal: bool = False
    ) -> Any:
        """`key` is by default `query`, and `value` is by default `key`.

        The mask broadcasts to (batch, heads, queries, keys). Floats are added to the scores; elsewhere false hides
        a key.
        """
        key = query if key is None else key
        value = key if value is None else value
        heads = [self._heads(x) for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))]
        mixed = functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], attn_mask, self.dropout, is_causal, self.training
        )
        return self.out_proj(mixed.reshape(query.shape))

    def _heads(self, x: Any) -> Any:
        if x.ndim != 3:
            raise ValueError(f"MultiHeadAttention takes (batch, length, features), not {x.ndim} axes")
        return x.reshape(x.shape[0], x.shape[1], self.num_heads, x.shape[2] // self.num_heads)
