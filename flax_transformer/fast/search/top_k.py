"""The few highest of many scores. On a CPU, XLA's top-k and argmax look at one score at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK_SIZES = range(128, 31, -1)


def top_k(
    scores: Float[Array, "batch count"], k: int
) -> tuple[Float[Array, "batch k"], Int[Array, "batch k"]]:
    """`jax.lax.top_k`, ties included. The k highest lie in the k blocks with the highest maxima."""
    batch, count = scores.shape
    size = min(BLOCK_SIZES, key=lambda size: -count % size)  # padding costs a copy
    if count <= k * size:
        return jax.lax.top_k(scores, k)
    padded = jnp.pad(scores, [(0, 0), (0, -count % size)], constant_values=-jnp.inf)
    blocks = padded.reshape(batch, -1, size)
    kept = jnp.sort(jax.lax.top_k(blocks.max(-1), k)[1])
    candidates = jax.vmap(lambda row, index: row[index])(blocks, kept)
    best, places = jax.lax.top_k(candidates.reshape(batch, -1), k)
    return best, jnp.take_along_axis(kept, places // size, 1) * size + places % size
