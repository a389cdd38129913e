"""Ways to compute the same numbers in less time or memory."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

KEYS_PER_QUERY = 32

Kernel = Literal["cudnn", "xla"]


@dataclass(frozen=True)
class FastPaths:
    kernel: Kernel | None = None  # for attention, wherever no dropout acts on its weights
    remat: bool = False  # keep only each layer's input, and redo the layer in the backward pass


def fused_attention(
    queries: Float[Array, "batch heads queries head_dim"],
    keys: Float[Array, "batch heads keys head_dim"],
    values: Float[Array, "batch heads keys head_dim"],
    mask: Bool[Array, "batch queries keys"],
    kernel: Kernel,
) -> Float[Array, "batch heads queries head_dim"]:
    """Attention whose weights are never stored. cuDNN takes packing as a mask of even sides."""

    def even(x: Array) -> Array:
        return jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, x.shape[2] % 2), (0, 0), (0, 0)])

    mask = jnp.pad(mask, [(0, 0), (0, mask.shape[1] % 2), (0, mask.shape[2] % 2)])
    # No kernel defines a query that sees nothing, so it is shown everything, and then zeroed.
    blind = ~mask.any(-1, keepdims=True)
    heads = jax.nn.dot_product_attention(
        even(queries), even(keys), even(values), mask=(mask | blind)[:, None], implementation=kernel
    )
    return jnp.where(blind[..., None], 0, heads)[:, : queries.shape[2]].swapaxes(1, 2)


def dot_products(
    queries: Float[Array, "batch heads queries head_dim"],
    keys: Float[Array, "batch heads keys head_dim"],
) -> Float[Array, "batch heads queries keys"]:
    """Q·Kᵀ. XLA repacks the right factor, so a beam's few queries go there, not its many keys."""
    if 1 < queries.shape[2] <= keys.shape[2] / KEYS_PER_QUERY:
        swapped = jax.lax.dot_general(keys, queries, (((3,), (3,)), ((0, 1), (0, 1))))
        return jax.lax.optimization_barrier(swapped).mT  # or XLA would swap them back
    return jnp.einsum("bhqd,bhkd->bhqk", queries, keys)
