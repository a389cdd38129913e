"""Faster forms of attention: a fused kernel for a GPU, and scores for a CPU's beam search."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flax_transformer.model.positions import Bias, Heads

KEYS_PER_QUERY = 16

Kernel = Literal["cudnn", "xla"]


def fused_attention(
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Bool[Array, "batch queries keys"],
    bias: Bias | None,
    kernel: Kernel,
) -> Heads:
    """Attention whose weights are never stored. With a mask, cuDNN needs even lengths."""
    padding = [(0, 0), (0, mask.shape[1] % 2), (0, mask.shape[2] % 2)]

    def even(x: Array) -> Array:
        return jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, x.shape[2] % 2), (0, 0), (0, 0)])

    mask = jnp.pad(mask, padding)
    if bias is not None:
        bias = jnp.pad(bias, padding)[None].astype(queries.dtype)
    # No kernel defines a query that sees nothing, so it is shown everything, and then zeroed.
    blind = ~mask.any(-1, keepdims=True)
    heads = jax.nn.dot_product_attention(
        even(queries),
        even(keys),
        even(values),
        bias,
        (mask | blind)[:, None],
        implementation=kernel,
    )
    return jnp.where(blind[..., None], 0, heads)[:, : queries.shape[2]].swapaxes(1, 2)


def scores_for_few_queries(queries: Heads, keys: Heads) -> Float[Array, "batch heads queries keys"]:
    """Q·Kᵀ, as (K·Qᵀ)ᵀ in a step of beam search: XLA copies the right factor, so keep it small."""
    if not 1 < queries.shape[2] <= keys.shape[2] / KEYS_PER_QUERY:
        return queries @ keys.mT
    swapped = jax.lax.dot_general(keys, queries, (((3,), (3,)), ((0, 1), (0, 1))))
    return jax.lax.optimization_barrier(swapped).mT  # or XLA would swap them back
