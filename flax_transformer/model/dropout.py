"""Dropout: noise that keeps a model from leaning on any one value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt32


class Dropout(nn.Module):
    """Zero each value with probability `rate`, and scale the rest to keep the mean."""

    rate: float

    def __call__(self, x: Float[Array, "..."], train: bool) -> Float[Array, "..."]:
        if not train or self.rate == 0:
            return x
        index = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
        return jnp.where(self.keep_mask(index), x * (1 / (1 - self.rate)), 0)

    def keep_mask(self, index: UInt32[Array, "..."]) -> Bool[Array, "..."]:
        return random_bits(self.make_rng("dropout"), index) >= jnp.uint32(int(self.rate * 2**32))


def random_bits(key: PRNGKeyArray, index: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A hash of the key and each index, by MurmurHash3's finaliser.

    It is random enough for dropout. A value's draw depends on its index alone, so it stays the
    same however a batch is split over devices.
    """
    first, second = jax.random.key_data(key)[-2:]
    bits = index + (first + second * jnp.uint32(0x9E3779B9))
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
