"""Layer normalisation, and its cheaper form."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_transformer.config import ModelConfig


class LayerNorm(nn.Module):
    """(x − mean) / √(variance + eps) · scale + bias, over each token's features.

    `flax.linen.LayerNorm` defaults to eps 1e-6 and to E[x²] − E[x]², which cancels badly.
    """

    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "... embed"]) -> Float[Array, "... embed"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        wide = at_least_float32(x)
        centred = wide - wide.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return (centred * jax.lax.rsqrt(variance + self.eps) * scale + bias).astype(x.dtype)


class RMSNorm(nn.Module):
    """x / √(mean(x²) + eps) · scale: a layer norm with no mean and no bias."""

    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "... embed"]) -> Float[Array, "... embed"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        wide = at_least_float32(x)
        mean_square = jnp.square(wide).mean(-1, keepdims=True)
        return (wide * jax.lax.rsqrt(mean_square + self.eps) * scale).astype(x.dtype)


def make_norm(config: ModelConfig) -> nn.Module:
    """Every norm of the tokens' vectors is made here."""
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.norm_eps)


def at_least_float32(x: Array) -> Array:
    """Sums over many terms lose too much in bf16."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
