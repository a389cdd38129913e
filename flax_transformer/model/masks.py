"""Who may attend to whom. In every mask, True means that the query may see the key.

A row may hold several sentences. Its segment ids number them from 1, and 0 marks padding.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def segment_mask(
    query_segments: Int[Array, "batch queries"], key_segments: Int[Array, "batch keys"]
) -> Bool[Array, "batch queries keys"]:
    """A token sees its own sentence, and never padding."""
    keys = key_segments[:, None, :]
    return (query_segments[:, :, None] == keys) & (keys > 0)


def causal_mask(length: int) -> Bool[Array, "length length"]:
    """A token sees itself and those before it."""
    return jnp.tril(jnp.ones((length, length), dtype=bool))


def segment_positions(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's place in its own sentence: [1, 1, 1, 2, 2] gives [0, 1, 2, 0, 1]."""
    index = jnp.arange(segments.shape[1])
    # Padding starts no sentence, so a <pad> inside one does not reset the count.
    latest = jax.lax.cummax(segments, axis=1)
    starts = jnp.where(latest > jnp.roll(latest, 1, axis=1), index, 0)
    return index - jax.lax.cummax(starts, axis=1)
