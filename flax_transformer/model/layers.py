"""One encoder layer and one decoder layer: sublayers joined by residuals and norms."""

import flax.linen as nn
from jaxtyping import Array, Bool, Float

from flax_transformer.config import ModelConfig
from flax_transformer.model.attention import KeyValues, MultiHeadAttention
from flax_transformer.model.dropout import Dropout
from flax_transformer.model.feed_forward import FeedForward
from flax_transformer.model.norm import make_norm
from flax_transformer.model.positions import Bias, Rotary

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

    def setup(self) -> None:
        self.self_attention = make_attention(self.config)
        self.self_residual = Residual(self.config)
        self.feed_forward = make_feed_forward(self.config)
        self.feed_residual = Residual(self.config)

    def __call__(
        self,
        x: Vectors,
        mask: Bool[Array, "batch length length"],
        train: bool,
        rotary: Rotary | None,
        bias: Bias | None,
    ) -> Vectors:
        y = self.self_residual.branch(x)
        context = self.self_attention.project(y, rotary)
        y = self.self_attention(y, context, mask, train, rotary, bias)
        x = self.self_residual(x, y, train)

        y = self.feed_forward(self.feed_residual.branch(x), train)
        return self.feed_residual(x, y, train)


class DecoderLayer(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.self_attention = make_attention(self.config)
        self.self_residual = Residual(self.config)
        self.cross_attention = make_attention(self.config)
        self.cross_residual = Residual(self.config)
        self.feed_forward = make_feed_forward(self.config)
        self.feed_residual = Residual(self.config)

    def __call__(
        self,
        x: Vectors,
        source: KeyValues,
        self_mask: Bool[Array, "batch length keys"],
        cross_mask: Bool[Array, "batch length source"],
        train: bool,
        rotary: Rotary | None,
        bias: Bias | None,
    ) -> Vectors:
        y = self.self_residual.branch(x)
        context = self.self_attention.project(y, rotary)
        y = self.self_attention(y, context, self_mask, train, rotary, bias)
        x = self.self_residual(x, y, train)

        y = self.cross_residual.branch(x)
        y = self.cross_attention(y, source, cross_mask, train, rotary)
        x = self.cross_residual(x, y, train)

        y = self.feed_forward(self.feed_residual.branch(x), train)
        return self.feed_residual(x, y, train)


def make_attention(config: ModelConfig) -> MultiHeadAttention:
    options = config.head_size, config.bias, config.qk_norm
    return MultiHeadAttention(config.embed_dim, config.num_heads, config.inner_rate, *options)


def make_feed_forward(config: ModelConfig) -> FeedForward:
    sizes = config.embed_dim, config.hidden_dim
    return FeedForward(*sizes, config.activation, config.inner_rate, config.gated, config.bias)
