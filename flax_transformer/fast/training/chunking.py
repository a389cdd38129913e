"""A sum over tokens, taken a chunk at a time so that the logits never exist whole.

They are a batch's largest array. Each chunk's gradient is taken at once, by autodiff, so nothing
of their size is kept for the backward pass, and nothing is computed twice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Loss = Callable[[Any, tuple], Float[Array, ""]]

SMALLEST_CHUNK = 256  # tokens; fewer would slow the matrix products
MOST_CHUNKS = 8


def count_chunks(tokens: int) -> int:
    return min(max(tokens // SMALLEST_CHUNK, 1), MOST_CHUNKS)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_in_chunks(loss: Loss, weights: Any, rows: tuple) -> Float[Array, ""]:
    """`loss(weights, rows)`, for a loss that is a sum over tokens, to which zeros add nothing.

    `rows` are arrays of [batch, length, ...]. The weights and the first array get gradients.
    """
    return _forward(loss, weights, rows)[0]


def _forward(loss: Loss, weights: Any, rows: tuple) -> tuple[Array, tuple]:
    x = rows[0]
    count = x.shape[0] * x.shape[1]
    chunks = count_chunks(count)

    def cut(array: Array) -> Array:
        flat = array.reshape(count, *array.shape[2:])
        flat = jnp.pad(flat, [(0, -count % chunks)] + [(0, 0)] * (flat.ndim - 1))
        return flat.reshape(chunks, -1, *flat.shape[1:])

    def add_chunk(total: Any, chunk: tuple) -> tuple[Any, tuple]:
        with_gradients = jax.value_and_grad(lambda w, x: loss(w, (x, *chunk[1:])), (0, 1))
        value, (d_weights, d_x) = with_gradients(weights, chunk[0])
        return jax.tree.map(jnp.add, total, d_weights), (value, d_x)

    zeros = jax.tree.map(jnp.zeros_like, weights)
    d_weights, (values, d_x) = jax.lax.scan(add_chunk, zeros, jax.tree.map(cut, rows))
    d_x = d_x.reshape(-1, *x.shape[2:])[:count].reshape(x.shape)
    return values.sum(), (d_weights, (d_x, *[None] * (len(rows) - 1)))


def _backward(loss: Loss, gradients: tuple, scale: Array) -> tuple:
    return jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients)


sum_in_chunks.defvjp(_forward, _backward)
