"""Positions that act inside attention, where only the distance from query to key matters."""

import math

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from .embeddings import sinusoids

Heads = Tensor  # [batch, heads, length, head_dim]

Rotary = Tensor  # [batch, length, head_dim]; see `rotary_table`
Bias = Tensor  # [heads, queries, keys], added to the scores of self-attention


def rotary_table(config: ModelConfig, positions: Tensor) -> Rotary | None:
    """For each position, the sine and the cosine of each angle by which `rotate` turns."""
    if config.positions != "rotary":
        return None
    return sinusoids(positions.shape[1], config.head_width).to(positions.device)[positions]


def rotate(x: Heads, rotary: Rotary | None) -> Heads:
    """Turn features i and i + head_dim / 2 by position / 10000^(2i / head_dim) (Su et al. 2021)."""
    if rotary is None:
        return x
    sin, cos = (rotary[:, None, :, start::2].to(x.dtype) for start in (0, 1))
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def offsets(length: int, device: torch.device | None = None) -> Tensor:  # [length, length]
    """Each key's position minus each query's."""
    index = torch.arange(length, device=device)
    return index - index[:, None]


def distance_buckets(count: int, farthest: int) -> Tensor:  # [distance]
    """Half the buckets hold one distance each. The others widen geometrically up to `farthest`."""
    exact, distance = count // 2, torch.arange(farthest + 1, dtype=torch.float64)
    share = torch.log2(distance.clip(exact) / exact) / math.log2(farthest / exact)
    buckets = torch.where(distance < exact, distance, exact + share * (count - exact))
    return buckets.long().clip(max=count - 1)


def initial_bias(config: ModelConfig, causal: bool) -> Tensor:  # [buckets, heads]
    """The initial relative bias. It falls with the distance, most steeply in the first heads.

    In the encoder, even heads start by favouring the token before, and odd ones the token after.
    """
    count, head = config.relative_buckets // (1 if causal else 2), torch.arange(config.num_heads)
    buckets = distance_buckets(count, config.relative_distance)
    distances, rank = torch.searchsorted(buckets, torch.arange(count))[:, None], head
    if not causal:
        favoured = 2 * (head % 2) - 1
        distances = abs(torch.vstack([-distances, distances]) - favoured)
        rank = head // 2 * 2  # a pair of heads shares a slope
    return (2 - distances / 16 ** (rank / config.num_heads)).clip(min=-6)


class RelativeBias(nn.Module):
    """B[bucket(key's position − query's)], which every layer adds to its scores, as in T5."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.config = config
        self.causal = causal  # or else later keys get the second half of the buckets
        self.table = nn.Embedding.from_pretrained(initial_bias(config, causal), freeze=False)

    def forward(self, offsets: Tensor) -> Tensor:  # [queries, keys] → [heads, queries, keys]
        count = self.config.relative_buckets // (1 if self.causal else 2)
        farthest = self.config.relative_distance
        distances = (-offsets if self.causal else abs(offsets)).clip(0, farthest)
        buckets = distance_buckets(count, farthest).to(offsets.device)[distances]
        if not self.causal:
            buckets = buckets + count * (offsets > 0)
        return self.table(buckets).permute(2, 0, 1)
