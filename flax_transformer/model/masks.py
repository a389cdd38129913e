"""Who may attend to whom. In every mask, True means that the query may see the key.

Training packs several sentences into a row. Its segment ids number them from 1, and 0 marks
padding. A row of one sentence is the simplest case: its ids are 1 at the real tokens.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def padding_mask(
    real_queries: Bool[Array, "batch queries"], real_keys: Bool[Array, "batch keys"]
) -> Bool[Array, "batch queries keys"]:
    """Padding sees nothing, and nothing sees it."""
    return real_queries[:, :, None] & real_keys[:, None, :]


def causal_mask(length: int) -> Bool[Array, "length length"]:
    """A token sees itself and those before it."""
    return jnp.tril(jnp.ones((length, length), dtype=bool))


def sentence_positions(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position, within its own sentence: [1, 1, 1, 2, 2] → [0, 1, 2, 0, 1]."""
    index = jnp.arange(segments.shape[1])
    # Padding starts no sentence, so a <pad> inside one does not reset the count.
    latest = jax.lax.cummax(segments, axis=1)
    starts = jnp.where(latest > jnp.roll(latest, 1, axis=1), index, 0)
    return index - jax.lax.cummax(starts, axis=1)


def segment_mask(
    query_segments: Int[Array, "batch queries"], key_segments: Int[Array, "batch keys"]
) -> Bool[Array, "batch queries keys"]:
    """`padding_mask` for packed rows, where a token sees only its own sentence."""
    same_sentence = query_segments[:, :, None] == key_segments[:, None, :]
    return padding_mask(query_segments > 0, key_segments > 0) & same_sentence
