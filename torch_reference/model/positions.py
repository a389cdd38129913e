"""Positions that act inside attention, where only the distance from query to key matters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from .embeddings import sinusoids

Heads = Tensor  # [batch, heads, length, head_dim]


class Places(NamedTuple):
    """What attention is told of positions: nothing, if they were added to the embeddings."""

    waves: Tensor | None = None  # [batch, length, head_dim], for `rotate`
    bias: Tensor | None = None  # [heads, queries, keys], for self-attention's scores


NOWHERE = Places()


def rotary_waves(config: ModelConfig, positions: Tensor) -> Tensor | None:
    """The sine and cosine of each angle, in turn."""
    if config.positions != "rotary":
        return None
    return sinusoids(positions.shape[1], config.head_width).to(positions.device)[positions]


def rotate(x: Heads, waves: Tensor | None) -> Heads:
    """Turn features i and i + head_dim / 2 by position / 10000^(2i / head_dim) (Su et al. 2021)."""
    if waves is None:
        return x
    sin, cos = (waves[:, None, :, start::2].to(x.dtype) for start in (0, 1))
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def offsets(length: int, device: torch.device | None = None) -> Tensor:  # [length, length]
    """Each key's position less each query's."""
    index = torch.arange(length, device=device)
    return index - index[:, None]


def distance_buckets(count: int, farthest: int) -> Tensor:  # [distance]
    """Half the buckets hold one distance each. The others widen geometrically up to `farthest`."""
    exact, distance = count // 2, torch.arange(farthest + 1, dtype=torch.float64)
    share = torch.log2(distance.clip(exact) / exact) / math.log2(farthest / exact)
    buckets = torch.where(distance < exact, distance, exact + share * (count - exact))
    return buckets.long().clip(max=count - 1)


def near_tokens_first(config: ModelConfig, causal: bool) -> Tensor:  # [buckets, heads]
    """A bias to start from, which falls with the distance: steeply in the first heads.

    Where both sides are seen, the heads take turns to favour the token before and the one after.
    """
    count, head = config.relative_buckets // (1 if causal else 2), torch.arange(config.num_heads)
    buckets = distance_buckets(count, config.relative_distance)
    apart, rank = torch.searchsorted(buckets, torch.arange(count))[:, None], head
    if not causal:
        apart, rank = abs(torch.vstack([-apart, apart]) - (2 * (head % 2) - 1)), head // 2 * 2
    return (2 - apart / 16 ** (rank / config.num_heads)).clip(min=-6)


class RelativeBias(nn.Module):
    """B[bucket(key's position − query's)], which every layer adds to its scores, as in T5."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.config = config
        self.causal = causal  # or else later keys get the second half of the buckets
        self.table = nn.Embedding.from_pretrained(near_tokens_first(config, causal), freeze=False)

    def forward(self, offsets: Tensor) -> Tensor:  # [queries, keys] → [heads, queries, keys]
        count = self.config.relative_buckets // (1 if self.causal else 2)
        farthest = self.config.relative_distance
        distances = (-offsets if self.causal else abs(offsets)).clip(0, farthest)
        buckets = distance_buckets(count, farthest).to(offsets.device)[distances]
        if not self.causal:
            buckets = buckets + count * (offsets > 0)
        return self.table(buckets).permute(2, 0, 1)
