"""Label-smoothed cross-entropy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from flax_transformer.config import BANNED_LOGIT, TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.errors import warn
from flax_transformer.model.transformer import Transformer
from flax_transformer.model.weights import Params


def summed_loss(
    logits: Float[Array, "*tokens vocab"],
    labels: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    smoothing: float,
) -> Float[Array, ""]:
    """The sum over real tokens of −(1 − ε)·log p(label) − ε·mean(log p), with ε = `smoothing`."""
    # This substitutes log p = logits − logsumexp(logits), so that no array of log p is needed.
    gold = logits.sum(-1, where=jnp.arange(logits.shape[-1]) == labels[..., None])
    losses = jax.nn.logsumexp(logits, -1) - (1 - smoothing) * gold - smoothing * logits.mean(-1)
    return losses.sum(where=real)


def mean_loss(
    model: Transformer,
    params: Params,
    batch: Batch,
    smoothing: float = TrainConfig.label_smoothing,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, ""]:
    """The mean over the batch's real target tokens. Dropout is on if a key is given."""
    model.check_ids("labels", batch.labels, model.config.tgt_vocab_size)
    variables = params if "params" in params else {"params": params}
    train = dropout_key is not None
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    bound = model.bind(variables, rngs=rngs)
    logits = bound(batch.src, batch.tgt, train, batch.src_segments, batch.tgt_segments)
    outputs, real = model.config.num_outputs, batch.tgt_segments > 0
    total = summed_loss(logits[..., :outputs], batch.labels, real, smoothing)

    # The slice above dropped the logit of any label that the model never writes, so add it here.
    banned = jnp.sum(batch.labels >= outputs, where=real)
    if not isinstance(banned, jax.core.Tracer) and banned:
        warn("some labels are tokens that the model never writes; encode them with target=True")
    return (total - (1 - smoothing) * BANNED_LOGIT * banned) / count_targets(batch)


def count_targets(batch: Batch) -> Int[Array, ""]:
    return jnp.maximum(jnp.sum(batch.tgt_segments > 0), 1)
