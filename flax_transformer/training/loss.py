"""Label-smoothed cross-entropy."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from flax_transformer.config import BANNED_LOGIT, TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.devices.mesh import Placement
from flax_transformer.errors import warn
from flax_transformer.model.transformer import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.training import lora
from flax_transformer.training.chunking import sum_in_chunks


def summed_loss(
    logits: Float[Array, "*tokens vocab"],
    labels: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    smoothing: float,
) -> Float[Array, ""]:
    """The sum over real tokens of −(1 − ε)·log p(label) − ε·mean(log p), with ε = `smoothing`."""
    # log p = logits − logsumexp(logits). Left unexpanded, it needs no array of the logits' size.
    gold = logits.sum(-1, where=jnp.arange(logits.shape[-1]) == labels[..., None])
    losses = jax.nn.logsumexp(logits, -1) - (1 - smoothing) * gold - smoothing * logits.mean(-1)
    return losses.sum(where=real)


def batch_loss(
    model: Transformer,
    params: Params,
    batch: Batch,
    smoothing: float,
    dropout_key: PRNGKeyArray | None = None,
    placement: Placement | None = None,
    updates: Params | None = None,
) -> Float[Array, ""]:
    """`summed_loss` of the model's logits, which are made for a few tokens at a time.

    LoRA's `updates` count as if they were merged into `params`.
    """
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    bound, train = model.bind({"params": params}, rngs=rngs), bool(rngs)
    with lora.applying(updates) if updates else nullcontext():
        x = bound.features(batch.src, batch.tgt, train, batch.src_segments, batch.tgt_segments)

    # The kernel would be a transposed copy of the table. Only the table's gradient repays that.
    as_table = bool(updates) and not model.fast.bf16_products
    kernel, bias = bound.output_weights()

    def of_tokens(weights: tuple, tokens: tuple) -> Array:
        (x, labels, real), (matrix, bias, of_new) = tokens, weights
        logits = model.project_to_outputs(x, matrix.T if as_table else matrix, bias)
        if of_new:
            more = model.project_to_outputs(x, *of_new)
            logits += jnp.pad(more, [(0, 0), (logits.shape[1] - more.shape[1], 0)])
        return summed_loss(logits, labels, real, smoothing)

    loss = partial(sum_in_chunks, of_tokens)
    of_new = lora.output_updates(updates or {}, model.config)
    weights = kernel.T if as_table else kernel, bias, of_new
    rows = x, batch.labels, batch.tgt_segments > 0
    return placement.sum_over_rows(loss, weights, rows) if placement else loss(weights, rows)


def mean_loss(
    model: Transformer,
    params: Params,
    batch: Batch,
    smoothing: float = TrainConfig.label_smoothing,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, ""]:
    """The mean over the batch's real target tokens. Dropout is on if a key is given."""
    model.check_ids("labels", batch.labels, model.config.tgt_vocab_size)
    params = params.get("params", params)  # as `model.init` gives them, or bare
    banned = jnp.sum(batch.labels >= model.config.num_outputs, where=batch.tgt_segments > 0)
    if not isinstance(banned, jax.core.Tracer) and banned:
        warn("some labels are tokens that the model never writes; encode them with target=True")
    # No column of the output layer matches such a label, so `batch_loss` takes its logit for 0.
    total = batch_loss(model, params, batch, smoothing, dropout_key)
    return (total - (1 - smoothing) * BANNED_LOGIT * banned) / count_targets(batch)


def count_targets(batch: Batch) -> Int[Array, ""]:
    return jnp.maximum(jnp.sum(batch.tgt_segments > 0), 1)
