"""Dropout with cheap random bits."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


class Dropout(nn.Module):
    """Zero each value with probability `rate`, and scale the rest to keep the mean."""

    rate: float

    @nn.compact
    def __call__(self, x: Float[Array, "..."], train: bool) -> Float[Array, "..."]:
        if not train or self.rate == 0:
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


def keep_mask(key: PRNGKeyArray, shape: tuple[int, ...], rate: float) -> Bool[Array, "..."]:
    """Hash each value's index with the key, using MurmurHash3's finaliser.

    These few integer operations fuse into their neighbours. `jax.random.bernoulli` runs twenty
    rounds of Threefry for each value, which dropout does not need.
    """
    first, second = jax.random.key_data(key)[-2:]
    start = first + second * jnp.uint32(0x9E3779B9)  # keys that differ at all start far apart
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + start
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16) >= jnp.uint32(int(rate * 2**32))
