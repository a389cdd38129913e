"""How likely the model finds a given translation."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_transformer.config import SearchConfig
from flax_transformer.data.batches import Batch, Layout, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.decoding.bans import Bans
from flax_transformer.decoding.widths import bucket_width
from flax_transformer.devices.hardware import without_tf32
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params

BATCH_SLOTS = 512  # on each side; every target slot has logits for the whole vocabulary


@without_tf32()
def log_probabilities(
    model: Transformer,
    params: Params,
    ids: Sequence[tuple[Sequence[int], Sequence[int]]],
    search: SearchConfig,
) -> list[float]:
    """log p(target | source) of each pair of ids, summed over the target's tokens."""
    pairs, found = TokenizedPairs.from_ids(ids), np.zeros(len(ids))
    by_width = defaultdict(list)
    for index, longer in enumerate(pairs.lengths.max(1).tolist()):
        by_width[bucket_width(longer, model.config)].append(index)
    for width, members in by_width.items():
        shape = Shape(max(BATCH_SLOTS // width, 1), width, width)
        for start in range(0, len(members), shape.rows):
            chosen = members[start : start + shape.rows]
            batch = fill_batch(pairs, Layout([[index] for index in chosen], shape), model.config)
            of_rows = np.asarray(_of_rows(model, params, batch, Bans.of(search)))
            found[chosen] = of_rows[: len(chosen)]
    return found.tolist()


@partial(jax.jit, static_argnames=("model", "bans"))
def _of_rows(model: Transformer, params: Params, batch: Batch, bans: Bans) -> Float[Array, " rows"]:
    bound = model.bind({"params": params})
    logits = bound(batch.src, batch.tgt, False, batch.src_segments, batch.tgt_segments)
    if bans.renormalize:  # as search does
        is_first = jnp.arange(logits.shape[1]) == 0
        logits = jnp.where(bans.mask(model.config, is_first, logits.shape[-1]), -jnp.inf, logits)
    gold = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.labels[..., None], -1)[..., 0]
    return gold.sum(-1, where=batch.tgt_segments > 0)
