"""One encoder layer and one decoder layer: sublayers joined by residuals and norms."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.attention import KeyValues, MultiHeadAttention
from flax_transformer.model.dropout import Dropout
from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.model.feed_forward import FeedForward
from flax_transformer.model.norm import make_norm
from flax_transformer.model.positions import Places

Vectors = Float[Array, "batch length embed"]


class Residual(nn.Module):
    """Pre-norm is x + f(norm(x)); post-norm is norm(x + f(x))."""

    config: ModelConfig

    def setup(self) -> None:
        self.norm = make_norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def branch(self, x: Vectors) -> Vectors:
        """The input of the sublayer f."""
        return self.norm(x) if self.config.pre_norm else x

    def __call__(self, x: Vectors, update: Vectors, train: bool) -> Vectors:
        x = x + self.dropout(update, train)
        return x if self.config.pre_norm else self.norm(x)


class EncoderLayer(nn.Module):
    config: ModelConfig
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        self.self_attention = make_attention(self.config, self.fast)
        self.self_residual = Residual(self.config)
        self.feed_forward = make_feed_forward(self.config, self.fast)
        self.feed_residual = Residual(self.config)

    def __call__(
        self, x: Vectors, mask: Bool[Array, "batch length length"], train: bool, places: Places
    ) -> Vectors:
        y = self.self_residual.branch(x)
        y = self.self_attention(y, self.self_attention.project(y, places), mask, train, places)
        x = self.self_residual(x, y, train)

        y = self.feed_forward(self.feed_residual.branch(x), train)
        return self.feed_residual(x, y, train)


class Past(NamedTuple):
    """A layer's keys and values for the target so far. The slots form a ring."""

    context: KeyValues
    next_slot: Int[Array, ""]

    def extend(self, new: KeyValues) -> "Past":
        def write(old: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, part, self.next_slot, axis=2)

        next_slot = (self.next_slot + new.keys.shape[2]) % self.context.keys.shape[2]
        return Past(jax.tree.map(write, self.context, new), next_slot)

    def offsets(self, beams: int) -> Int[Array, "1 slots"]:
        """Each slot's position less the next token's. Every step fills a slot for each beam."""
        slots = self.context.keys.shape[2]
        return -((self.next_slot // beams - jnp.arange(slots) // beams) % (slots // beams))[None]


class DecoderLayer(nn.Module):
    config: ModelConfig
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        self.self_attention = make_attention(self.config, self.fast)
        self.self_residual = Residual(self.config)
        self.cross_attention = make_attention(self.config, self.fast)
        self.cross_residual = Residual(self.config)
        self.feed_forward = make_feed_forward(self.config, self.fast)
        self.feed_residual = Residual(self.config)

    def __call__(
        self,
        x: Vectors,
        source: KeyValues,
        self_mask: Bool[Array, "batch length keys"],
        cross_mask: Bool[Array, "batch length source"],
        train: bool,
        places: Places,
        past: Past | None = None,
    ) -> tuple[Vectors, Past | None]:
        y = self.self_residual.branch(x)
        context = self.self_attention.project(y, places)
        if past is not None:
            past = past.extend(context)
            context = past.context
        x = self.self_residual(x, self.self_attention(y, context, self_mask, train, places), train)

        y = self.cross_residual.branch(x)
        y = self.cross_attention(y, source, cross_mask, train, places._replace(bias=None))
        x = self.cross_residual(x, y, train)

        y = self.feed_forward(self.feed_residual.branch(x), train)
        return self.feed_residual(x, y, train), past


def make_attention(config: ModelConfig, fast: FastPaths) -> MultiHeadAttention:
    options = config.head_size, config.bias, config.qk_norm
    return MultiHeadAttention(config.embed_dim, config.num_heads, config.inner_rate, *options, fast)


def make_feed_forward(config: ModelConfig, fast: FastPaths) -> FeedForward:
    sizes = config.embed_dim, config.hidden_dim
    return FeedForward(
        *sizes, config.activation, config.inner_rate, config.gated, config.bias, fast
    )
