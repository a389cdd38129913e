"""From token ids and their positions to vectors."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.dropout import Dropout
from flax_transformer.model.norm import make_norm


def sinusoids(length: int, embed_dim: int) -> Float[np.ndarray, "length embed"]:
    """Column 2i is sin(position / 10000^(2i / width)), and column 2i + 1 is its cosine."""
    column = np.arange(embed_dim)
    angles = np.arange(length)[:, None] / 10_000 ** (2 * (column // 2) / embed_dim)
    return np.where(column % 2 == 0, np.sin(angles), np.cos(angles))


def fairseq_sinusoids(length: int, embed_dim: int) -> Float[np.ndarray, "length embed"]:
    """All sines, then all cosines, at rates from 1 to 1/10000. Positions count from 2."""
    angles = np.arange(2, length + 2)[:, None] / 10_000 ** np.linspace(0, 1, embed_dim // 2)
    return np.hstack([np.sin(angles), np.cos(angles), np.zeros((length, embed_dim % 2))])


FIXED_POSITIONS = {"sinusoidal": sinusoids, "fairseq": fairseq_sinusoids}


def make_table(rows: int, config: ModelConfig) -> nn.Embed:
    """A learned vector for each token, or for each position."""
    if config.embed_init == "xavier":
        return nn.Embed(rows, config.embed_dim, embedding_init=nn.initializers.xavier_uniform())
    start = nn.initializers.normal(config.embed_dim**-0.5)
    return nn.Embed(rows, config.embed_dim, embedding_init=start)


class PositionalEncoding(nn.Module):
    """Scale the token vectors and add a vector for each position, unless attention gets those."""

    config: ModelConfig

    def setup(self) -> None:
        if self.config.positions == "learned":
            self.table = make_table(self.config.max_length, self.config)
        if self.config.embed_norm:
            self.norm = make_norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def __call__(
        self,
        x: Float[Array, "batch length embed"],
        positions: Int[Array, "batch length"],
        train: bool,
    ) -> Float[Array, "batch length embed"]:
        config = self.config
        if config.scale_embeddings:
            x = x * math.sqrt(config.embed_dim)
        if config.positions == "learned":
            # Padding at the end of a packed row can count past the table.
            x = x + self.table(jnp.minimum(positions, config.max_length - 1)).astype(x.dtype)
        elif make_sinusoids := FIXED_POSITIONS.get(config.positions):
            table = make_sinusoids(max(config.max_length, x.shape[1]), config.embed_dim)
            x = x + jnp.asarray(table, x.dtype)[positions]
        if config.embed_norm:
            x = self.norm(x)
        return self.dropout(x, train)
