"""From token ids and their positions to vectors."""

import math

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from .dropout import Dropout
from .norm import make_norm


def sinusoids(length: int, embed_dim: int) -> Tensor:  # [length, embed]
    """Column 2i is sin(position / 10000^(2i / width)), and column 2i + 1 is its cosine."""
    column = torch.arange(embed_dim, dtype=torch.float64)
    angles = torch.arange(length)[:, None] / 10_000 ** (2 * (column // 2) / embed_dim)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())


def fairseq_sinusoids(length: int, embed_dim: int) -> Tensor:  # [length, embed]
    """All sines, then all cosines, at rates from 1 to 1/10000. Positions count from 2."""
    rates = 10_000 ** -torch.linspace(0, 1, embed_dim // 2, dtype=torch.float64)
    angles = torch.arange(2, length + 2)[:, None] * rates
    return torch.hstack([angles.sin(), angles.cos(), angles.new_zeros(length, embed_dim % 2)])


FIXED_POSITIONS = {"sinusoidal": sinusoids, "fairseq": fairseq_sinusoids}


def make_table(rows: int, config: ModelConfig) -> nn.Embedding:
    """A learned vector for each token, or for each position."""
    table = nn.Embedding(rows, config.embed_dim)
    if config.embed_init == "xavier":
        nn.init.xavier_uniform_(table.weight)
    else:
        nn.init.normal_(table.weight, std=config.embed_dim**-0.5)  # PyTorch's default is 1
    return table


class PositionalEncoding(nn.Module):
    """Scale the token vectors and add a vector for each position, unless attention gets those."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        if config.positions == "learned":
            self.table = make_table(config.max_length, config)
        if config.embed_norm:
            self.norm = make_norm(config)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,  # [batch, length, embed]
        positions: Tensor,  # [batch, length]
    ) -> Tensor:
        config = self.config
        if config.scale_embeddings:
            x = x * math.sqrt(config.embed_dim)
        if config.positions == "learned":
            x = x + self.table(positions)
        elif make_sinusoids := FIXED_POSITIONS.get(config.positions):
            x = x + make_sinusoids(x.shape[1], config.embed_dim).to(x)[positions]
        if config.embed_norm:
            x = self.norm(x)
        return self.dropout(x)
