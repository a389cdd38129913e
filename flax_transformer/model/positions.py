"""Positions that act inside attention, where only the distance from query to key matters."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.embeddings import sinusoids

Heads = Float[Array, "batch heads length head_dim"]

Rotary = Float[Array, "batch length head_dim"]  # see `rotary_table`
Bias = Float[Array, "heads queries keys"]  # added to the scores of self-attention


def rotary_table(config: ModelConfig, positions: Int[Array, "batch length"]) -> Rotary | None:
    """For each position, the sine and the cosine of each angle by which `rotate` turns."""
    if config.positions != "rotary":
        return None
    table = sinusoids(max(config.max_length, positions.shape[1]), config.head_width)
    return jnp.asarray(table)[positions]


def rotate(x: Heads, rotary: Rotary | None) -> Heads:
    """Turn features i and i + head_dim / 2 by position / 10000^(2i / head_dim) (Su et al. 2021)."""
    if rotary is None:
        return x
    sin, cos = (rotary[:, None, :, start::2].astype(x.dtype) for start in (0, 1))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def offsets(length: int) -> Int[Array, "length length"]:
    """Each key's position minus each query's. This holds for every sentence of a packed row."""
    return jnp.arange(length) - jnp.arange(length)[:, None]


def distance_buckets(count: int, farthest: int) -> Int[np.ndarray, " distance"]:
    """Half the buckets hold one distance each. The others widen geometrically up to `farthest`."""
    exact, distance = count // 2, np.arange(farthest + 1)
    share = np.log2(distance.clip(exact) / exact) / np.log2(farthest / exact)
    buckets = np.where(distance < exact, distance, exact + share * (count - exact))
    return buckets.astype(int).clip(max=count - 1)


def initial_bias(config: ModelConfig, causal: bool) -> Float[np.ndarray, "buckets heads"]:
    """The initial relative bias. It falls with the distance, most steeply in the first heads.

    In the encoder, even heads start by favouring the token before, and odd ones the token after.
    """
    count, head = config.relative_buckets // (1 if causal else 2), np.arange(config.num_heads)
    buckets = distance_buckets(count, config.relative_distance)
    distances, rank = np.searchsorted(buckets, np.arange(count))[:, None], head
    if not causal:
        favoured = 2 * (head % 2) - 1
        distances = abs(np.vstack([-distances, distances]) - favoured)
        rank = head // 2 * 2  # a pair of heads shares a slope
    return np.maximum(2 - distances / 16 ** (rank / config.num_heads), -6)


class RelativeBias(nn.Module):
    """B[bucket(key's position − query's)], which every layer adds to its scores, as in T5."""

    config: ModelConfig
    causal: bool  # or else later keys get the second half of the buckets

    def setup(self) -> None:
        start = initial_bias(self.config, self.causal)
        buckets, heads = start.shape
        self.table = nn.Embed(buckets, heads, embedding_init=nn.initializers.constant(start))

    def __call__(self, offsets: Int[Array, "queries keys"]) -> Bias:
        count = self.config.relative_buckets // (1 if self.causal else 2)
        farthest = self.config.relative_distance
        distances = (-offsets if self.causal else abs(offsets)).clip(0, farthest)
        buckets = jnp.asarray(distance_buckets(count, farthest))[distances]
        if not self.causal:
            buckets = buckets + count * (offsets > 0)
        return self.table(buckets).transpose(2, 0, 1)
