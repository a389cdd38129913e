"""Label-smoothed cross-entropy, straight from the decoder's output.

The logits of a batch are its largest array. Here they exist for one chunk of tokens at a time,
and each chunk's gradient is taken at once, so nothing of their size is kept for the backward pass.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.model.transformer import project_to_vocabulary

Vectors = Float[Array, "*tokens embed"]
Table = Float[Array, "vocab embed"]
Bias = Float[Array, "vocab"] | None
Gradients = tuple[Vectors, Table, Bias]

SMALLEST_CHUNK = 256  # tokens; fewer would slow the matrix products
MOST_CHUNKS = 8


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def summed_loss(
    x: Vectors,
    table: Table,
    bias: Bias,
    labels: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    smoothing: float,
) -> Float[Array, ""]:
    """The sum over real tokens of −(1 − ε)·log p(label) − ε·mean(log p), with ε = `smoothing`."""
    return _loss_and_gradients(x, table, bias, labels, real, smoothing)[0]


def _loss_and_gradients(
    x: Vectors, table: Table, bias: Bias, labels: Array, real: Array, smoothing: float
) -> tuple[Array, Gradients]:
    def add_chunk(totals: tuple, chunk: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
        loss, (d_x, d_table, d_bias) = _one_chunk(chunk[0], table, bias, *chunk[1:], smoothing)
        return jax.tree.map(jnp.add, totals, (loss, d_table, d_bias)), d_x

    count = labels.size
    chunks = min(max(count // SMALLEST_CHUNK, 1), MOST_CHUNKS)

    def cut(array: Array) -> Array:
        flat = array.reshape(count, *array.shape[labels.ndim :])
        flat = jnp.pad(flat, [(0, -count % chunks)] + [(0, 0)] * (flat.ndim - 1))
        return flat.reshape(chunks, -1, *flat.shape[1:])

    zeros = jax.tree.map(jnp.zeros_like, (table[0, 0], table, bias))
    (loss, d_table, d_bias), d_x = jax.lax.scan(add_chunk, zeros, (cut(x), cut(labels), cut(real)))
    d_x = d_x.reshape(-1, x.shape[-1])[:count].reshape(x.shape)
    return loss, (d_x, d_table, d_bias)


def _one_chunk(
    x: Vectors, table: Table, bias: Bias, labels: Array, real: Array, smoothing: float
) -> tuple[Array, Gradients]:
    logits = project_to_vocabulary(x, table, bias)
    vocab = logits.shape[-1]
    top = logits.max(-1, keepdims=True)
    odds = jnp.exp(logits - top)
    total = odds.sum(-1, keepdims=True)
    gold = jnp.take_along_axis(logits, labels[:, None], axis=-1)
    losses = jnp.log(total) + top - (1 - smoothing) * gold
    losses -= smoothing * logits.mean(-1, keepdims=True)

    # d loss / d logits = p − (1 − ε)·[token is the label] − ε / vocab
    is_label = jnp.arange(vocab) == labels[:, None]  # fused into the next line, never stored
    d_logits = odds / total - jnp.where(is_label, 1 - smoothing, 0) - smoothing / vocab
    d_logits = jnp.where(real[:, None], d_logits, 0).astype(x.dtype)
    d_x = d_logits @ table.astype(x.dtype)
    d_table = jnp.matmul(d_logits.T, x, preferred_element_type=table.dtype)
    d_bias = None if bias is None else d_logits.sum(0, dtype=bias.dtype)
    return jnp.where(real, losses[:, 0], 0).sum().astype(table.dtype), (d_x, d_table, d_bias)


def _backward(smoothing: float, gradients: Gradients, scale: Array) -> tuple:
    return *jax.tree.map(lambda g: (g * scale).astype(g.dtype), gradients), None, None


summed_loss.defvjp(_loss_and_gradients, _backward)
