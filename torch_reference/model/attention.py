"""Multi-head attention: softmax(Q·Kᵀ / √head_dim)·V for each head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .dropout import Dropout
from .linear import Linear
from .norm import RMSNorm, at_least_float32
from .positions import Bias, Heads, Rotary, rotate


class KeyValues(NamedTuple):
    """What attention looks at."""

    keys: Tensor  # [batch, heads, keys, head_dim]
    values: Tensor  # [batch, heads, keys, head_dim]


class MaskedSoftmax(nn.Module):
    """Weights that sum to 1 over the visible keys; all 0 for a query that sees none."""

    def forward(self, scores: Tensor, mask: Tensor) -> Tensor:
        wide = at_least_float32(scores)
        # The lowest finite number, since a row of −inf would give NaN.
        weights = torch.where(mask, wide, torch.finfo(wide.dtype).min).softmax(-1)
        return torch.where(mask, weights, 0).to(scores.dtype)


class MultiHeadAttention(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout_rate: float,
        head_dim: int | None = None,  # by default, embed_dim / num_heads
        use_bias: bool = True,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        self.num_heads, self.qk_norm = num_heads, qk_norm
        width = num_heads * head_dim if head_dim else embed_dim
        self.query = Linear(embed_dim, width, use_bias)
        self.key = Linear(embed_dim, width, use_bias)
        self.value = Linear(embed_dim, width, use_bias)
        if qk_norm:
            self.query_norm, self.key_norm = (RMSNorm(width // num_heads) for _ in range(2))
        self.softmax = MaskedSoftmax()
        self.dropout = Dropout(dropout_rate)
        self.output = Linear(width, embed_dim, use_bias)

    def forward(
        self,
        x: Tensor,  # [batch, queries, embed]
        context: KeyValues,
        mask: Tensor,  # [batch, queries, keys]
        rotary: Rotary | None = None,
        bias: Bias | None = None,
    ) -> Tensor:  # [batch, queries, embed]
        queries = self.split_heads(self.query(x))
        queries = rotate(self.query_norm(queries) if self.qk_norm else queries, rotary)
        heads = self.attend(queries, context, mask, bias)
        return self.output(heads.transpose(1, 2).reshape(*x.shape[:2], -1))

    def attend(self, queries: Heads, context: KeyValues, mask: Tensor, bias: Bias | None) -> Heads:
        """For each query, a weighted mean of the values."""
        scores = queries @ context.keys.mT / math.sqrt(queries.shape[-1])
        if bias is not None:
            scores = scores + bias.to(scores.dtype)
        weights = self.softmax(scores, mask[:, None])
        return self.dropout(weights) @ context.values

    def project(self, x: Tensor, rotary: Rotary | None = None) -> KeyValues:
        """The keys and values of the tokens to attend to."""
        keys = self.split_heads(self.key(x))
        keys = rotate(self.key_norm(keys) if self.qk_norm else keys, rotary)
        return KeyValues(keys, self.split_heads(self.value(x)))

    def split_heads(self, x: Tensor) -> Tensor:
        """[batch, length, embed] → [batch, heads, length, head_dim]"""
        return x.reshape(*x.shape[:2], self.num_heads, -1).transpose(1, 2)
