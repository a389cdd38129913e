"""One encoder layer and one decoder layer: sublayers joined by residuals and norms."""

from torch import Tensor, nn

from ..config import ModelConfig
from .attention import KeyValues, MultiHeadAttention
from .dropout import Dropout
from .feed_forward import FeedForward
from .norm import make_norm
from .positions import Bias, Rotary

Vectors = Tensor  # [batch, length, embed]


class Residual(nn.Module):
    """Pre-norm is x + f(norm(x)); post-norm is norm(x + f(x))."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = make_norm(config)
        self.dropout = Dropout(config.dropout)

    def branch(self, x: Vectors) -> Vectors:
        """The input of the sublayer f."""
        return self.norm(x) if self.config.pre_norm else x

    def forward(self, x: Vectors, update: Vectors) -> Vectors:
        x = x + self.dropout(update)
        return x if self.config.pre_norm else self.norm(x)


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = make_attention(config)
        self.self_residual = Residual(config)
        self.feed_forward = make_feed_forward(config)
        self.feed_residual = Residual(config)

    def forward(
        self,
        x: Vectors,
        mask: Tensor,  # [batch, length, length]
        rotary: Rotary | None,
        bias: Bias | None,
    ) -> Vectors:
        y = self.self_residual.branch(x)
        context = self.self_attention.project(y, rotary)
        y = self.self_attention(y, context, mask, rotary, bias)
        x = self.self_residual(x, y)

        y = self.feed_forward(self.feed_residual.branch(x))
        return self.feed_residual(x, y)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = make_attention(config)
        self.self_residual = Residual(config)
        self.cross_attention = make_attention(config)
        self.cross_residual = Residual(config)
        self.feed_forward = make_feed_forward(config)
        self.feed_residual = Residual(config)

    def forward(
        self,
        x: Vectors,
        source: KeyValues,
        self_mask: Tensor,  # [batch, length, length]
        cross_mask: Tensor,  # [batch, length, source]
        rotary: Rotary | None,
        bias: Bias | None,
    ) -> Vectors:
        y = self.self_residual.branch(x)
        context = self.self_attention.project(y, rotary)
        y = self.self_attention(y, context, self_mask, rotary, bias)
        x = self.self_residual(x, y)

        y = self.cross_residual.branch(x)
        y = self.cross_attention(y, source, cross_mask, rotary)
        x = self.cross_residual(x, y)

        y = self.feed_forward(self.feed_residual.branch(x))
        return self.feed_residual(x, y)


def make_attention(config: ModelConfig) -> MultiHeadAttention:
    options = config.head_size, config.bias, config.qk_norm
    return MultiHeadAttention(config.embed_dim, config.num_heads, config.inner_rate, *options)


def make_feed_forward(config: ModelConfig) -> FeedForward:
    sizes = config.embed_dim, config.hidden_dim
    return FeedForward(*sizes, config.activation, config.inner_rate, config.gated, config.bias)
