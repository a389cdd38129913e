"""Faster forms of the model's textbook lines. A test holds each one to the line it replaces."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

KEYS_PER_QUERY = 16

Kernel = Literal["cudnn", "xla"]


@dataclass(frozen=True)
class FastPaths:
    kernel: Kernel | None = None  # for attention, wherever it has no dropout and no relative bias
    remat: bool = False  # keep only each layer's input, and redo the layer in the backward pass
    bf16_products: bool = False  # round the factors of each product with weights, as a CPU needs
    transposed: bool = False  # the weights are as `transposed_weights` gives them
    laid_out: bool = False  # transpose in memory for each kernel's gradient, as a CPU needs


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


def has_few_queries(scores: Float[Array, "batch heads queries keys"]) -> bool:
    return 1 < scores.shape[2] <= scores.shape[3] / KEYS_PER_QUERY


def swapped_scores(
    queries: Float[Array, "batch heads queries head_dim"],
    keys: Float[Array, "batch heads keys head_dim"],
) -> Float[Array, "batch heads queries keys"]:
    """Q·Kᵀ as (K·Qᵀ)ᵀ. XLA repacks the right factor, so that should be the smaller one."""
    swapped = jax.lax.dot_general(keys, queries, (((3,), (3,)), ((0, 1), (0, 1))))
    return jax.lax.optimization_barrier(swapped).mT  # or XLA would swap them back


def bernoulli(key: PRNGKeyArray, chance: float, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    """Like `jax.random.bernoulli`, which spends twenty rounds of Threefry on each value.

    This hashes each value's index with the key, by MurmurHash3's finaliser. Those few integer
    operations fuse into their neighbours, and are random enough for dropout.
    """
    first, second = jax.random.key_data(key)[-2:]
    start = first + second * jnp.uint32(0x9E3779B9)  # keys that differ at all start far apart
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + start
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16) < jnp.uint32(int(chance * 2**32))


@jax.custom_jvp
def unrounded_logits(
    x: Float[Array, "... embed"], kernel: Float[Array, "embed vocab"]
) -> Float[Array, "... vocab"]:
    """x·kernel from bf16 factors, in float32. Its gradient's products stay in bf16, for speed."""
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)


@unrounded_logits.defjvp
def _narrow_tangent(factors: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    _, tangent = jax.jvp(jnp.matmul, factors, tangents)
    return unrounded_logits(*factors), tangent.astype(jnp.float32)
