"""The loss of a batch, taken a chunk of tokens at a time so that the logits never exist whole.

They are a batch's largest array. Each chunk's gradient is taken at once, by autodiff, so nothing
of their size is kept for the backward pass, and nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from flax_transformer.data.batches import Batch
from flax_transformer.devices.hardware import detect, without_tf32
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.training import lora
from flax_transformer.training.loss import summed_loss

SMALLEST_CHUNK = 256  # tokens; fewer would slow the matrix products
MOST_CHUNKS = 8


def batch_loss(
    model: FastTransformer,
    params: Params,
    batch: Batch,
    smoothing: float,
    dropout_key: PRNGKeyArray | None = None,
    updates: Params | None = None,
) -> Float[Array, ""]:
    """`summed_loss` of the model's logits, which are made for a few tokens at a time.

    LoRA's `updates` count as if they were merged into `params`.
    """
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    bound, train = model.bind({"params": params}, rngs=rngs), bool(rngs)
    with lora.applying(updates) if updates else nullcontext():
        x = bound.features(batch.src, batch.tgt, train, batch.src_segments, batch.tgt_segments)

    # The kernel is a transposed copy of the table, which only pays if the table gets a gradient.
    as_table = bool(updates) and not model.fast.bf16_products
    kernel, bias = bound.output_weights()

    def logits_of(x: Array, kernel: Array, bias: Array | None) -> Array:
        logits = model.score_outputs(x, kernel)
        return logits if bias is None else logits + bias

    def loss_of_chunk(weights: tuple, chunk: tuple) -> Array:
        (x, labels, real), (matrix, bias, new_tokens) = chunk, weights
        logits = logits_of(x, matrix.T if as_table else matrix, bias)
        if new_tokens:
            update = logits_of(x, *new_tokens)
            logits += jnp.pad(update, [(0, 0), (logits.shape[1] - update.shape[1], 0)])
        return summed_loss(logits, labels, real, smoothing)

    new_tokens = lora.output_updates(updates or {}, model.config)
    weights = kernel.T if as_table else kernel, bias, new_tokens
    return sum_in_chunks(loss_of_chunk, weights, (x, batch.labels, batch.tgt_segments > 0))


_compiled_loss = jax.jit(batch_loss, static_argnames=("model", "smoothing"))


@without_tf32()
def validation_loss(
    model: Transformer, params: Params, batches: Sequence[Batch], smoothing: float
) -> float:
    """The mean over the target tokens of all `batches`, without dropout."""
    model = FastTransformer(model.config, model.dtype, FastPaths(barriers=not detect().on_cpu))
    sums = [_compiled_loss(model, params, batch, smoothing) for batch in batches]
    tokens = sum(np.count_nonzero(batch.tgt_segments) for batch in batches)
    return float(np.sum(jax.device_get(sums), dtype=float) / tokens)


def count_chunks(tokens: int) -> int:
    return min(max(tokens // SMALLEST_CHUNK, 1), MOST_CHUNKS)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_in_chunks(loss: Callable, weights: Any, rows: tuple) -> Float[Array, ""]:
    """`loss(weights, rows)`, for a loss that is a sum over tokens, to which zeros add nothing.

    `rows` are arrays of [batch, length, ...]. The weights and the first array get gradients.
    """
    return _forward(loss, weights, rows)[0]


def _forward(loss: Callable, weights: Any, rows: tuple) -> tuple[Array, tuple]:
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


def _backward(loss: Callable, gradients: tuple, scale: Array) -> tuple:
    return jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients)


sum_in_chunks.defvjp(_forward, _backward)
