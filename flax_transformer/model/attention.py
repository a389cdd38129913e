"""Multi-head attention: softmax(Q·Kᵀ / √head_dim)·V for each head."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flax_transformer.model.dropout import Dropout
from flax_transformer.model.fast_paths import (
    FastPaths,
    fused_attention,
    has_few_queries,
    swapped_scores,
)
from flax_transformer.model.linear import Linear
from flax_transformer.model.norm import RMSNorm, at_least_float32
from flax_transformer.model.positions import NOWHERE, Places, rotate


class KeyValues(NamedTuple):
    """What attention looks at. Decoding keeps these from step to step."""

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
    """Two `if`s swap in a faster form of the same numbers; the compiler drops the unused one."""

    embed_dim: int
    num_heads: int
    dropout_rate: float
    head_dim: int | None = None  # by default, embed_dim / num_heads
    use_bias: bool = True
    qk_norm: bool = False
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        width = self.num_heads * self.head_dim if self.head_dim else self.embed_dim
        self.query = Linear(width, self.fast, self.use_bias)
        self.key = Linear(width, self.fast, self.use_bias)
        self.value = Linear(width, self.fast, self.use_bias)
        if self.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()
        self.softmax = MaskedSoftmax()
        self.dropout = Dropout(self.dropout_rate)
        self.output = Linear(self.embed_dim, self.fast, self.use_bias)

    def __call__(
        self,
        x: Float[Array, "batch queries embed"],
        context: KeyValues,
        mask: Bool[Array, "batch queries keys"],
        train: bool,
        places: Places = NOWHERE,
    ) -> Float[Array, "batch queries embed"]:
        queries = self.split_heads(self.query(x))
        queries = rotate(self.query_norm(queries) if self.qk_norm else queries, places.waves)
        scores = queries @ context.keys.mT
        if has_few_queries(scores):  # as in a step of beam search
            scores = swapped_scores(queries, context.keys)
        scores = scores / math.sqrt(queries.shape[-1])
        if places.bias is not None:
            scores = scores + places.bias.astype(scores.dtype)
        weights = self.softmax(scores, mask[:, None])
        self.sow("intermediates", "weights", weights)
        heads = self.dropout(weights, train) @ context.values
        if self.fast.kernel and places.bias is None and not (train and self.dropout_rate):
            heads = fused_attention(queries, *context, mask, self.fast.kernel)
        return self.output(heads.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def project(self, x: Float[Array, "batch keys embed"], places: Places = NOWHERE) -> KeyValues:
        """The keys and values of the tokens to attend to."""
        keys = self.split_heads(self.key(x))
        keys = rotate(self.key_norm(keys) if self.qk_norm else keys, places.waves)
        return KeyValues(keys, self.split_heads(self.value(x)))

    @nn.nowrap
    def split_heads(
        self, x: Float[Array, "batch length embed"]
    ) -> Float[Array, "batch heads length head_dim"]:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
