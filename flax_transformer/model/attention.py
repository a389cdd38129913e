"""Multi-head attention: softmax(Q·Kᵀ / √head_dim)·V for each head."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flax_transformer.model.dropout import Dropout
from flax_transformer.model.linear import Linear
from flax_transformer.model.norm import RMSNorm, at_least_float32
from flax_transformer.model.positions import Bias, Heads, Rotary, rotate


class KeyValues(NamedTuple):
    """What attention looks at."""

    keys: Float[Array, "batch heads keys head_dim"]
    values: Float[Array, "batch heads keys head_dim"]


class MaskedSoftmax(nn.Module):
    """Weights that sum to 1 over the visible keys; all 0 for a query that sees none."""

    def __call__(
        self, scores: Float[Array, "batch heads queries keys"], mask: Bool[Array, "..."]
    ) -> Float[Array, "batch heads queries keys"]:
        wide = at_least_float32(scores)
        # The lowest finite number, since a row of −inf would give NaN.
        weights = jax.nn.softmax(jnp.where(mask, wide, jnp.finfo(wide.dtype).min))
        return jnp.where(mask, weights, 0).astype(scores.dtype)


class MultiHeadAttention(nn.Module):
    embed_dim: int
    num_heads: int
    dropout_rate: float
    head_dim: int | None = None  # by default, embed_dim / num_heads
    use_bias: bool = True
    qk_norm: bool = False

    def setup(self) -> None:
        width = self.num_heads * self.head_dim if self.head_dim else self.embed_dim
        self.query = Linear(width, self.use_bias)
        self.key = Linear(width, self.use_bias)
        self.value = Linear(width, self.use_bias)
        if self.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()
        self.softmax = MaskedSoftmax()
        self.dropout = Dropout(self.dropout_rate)
        self.output = Linear(self.embed_dim, self.use_bias)

    def __call__(
        self,
        x: Float[Array, "batch queries embed"],
        context: KeyValues,
        mask: Bool[Array, "batch queries keys"],
        train: bool,
        rotary: Rotary | None = None,
        bias: Bias | None = None,
    ) -> Float[Array, "batch queries embed"]:
        queries = self.split_heads(self.query(x))
        queries = rotate(self.query_norm(queries) if self.qk_norm else queries, rotary)
        heads = self.attend(queries, context, mask, train, bias)
        return self.output(heads.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def attend(
        self,
        queries: Heads,
        context: KeyValues,
        mask: Bool[Array, "batch queries keys"],
        train: bool,
        bias: Bias | None,
    ) -> Heads:
        """For each query, a weighted mean of the values."""
        scores = self.scores(queries, context.keys) / math.sqrt(queries.shape[-1])
        if bias is not None:
            scores = scores + bias.astype(scores.dtype)
        weights = self.softmax(scores, mask[:, None])
        self.sow("intermediates", "weights", weights)
        return self.dropout(weights, train) @ context.values

    def scores(self, queries: Heads, keys: Heads) -> Float[Array, "batch heads queries keys"]:
        return queries @ keys.mT

    def project(
        self, x: Float[Array, "batch keys embed"], rotary: Rotary | None = None
    ) -> KeyValues:
        """The keys and values of the tokens to attend to."""
        keys = self.split_heads(self.key(x))
        keys = rotate(self.key_norm(keys) if self.qk_norm else keys, rotary)
        return KeyValues(keys, self.split_heads(self.value(x)))

    @nn.nowrap
    def split_heads(self, x: Float[Array, "batch length embed"]) -> Heads:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
