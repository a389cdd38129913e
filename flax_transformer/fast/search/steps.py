"""One step of greedy search, sampling and beam search, over a KV cache and in fixed shapes.

Each row holds one sentence and keeps its own count of steps, so a row that is done can go to the
next sentence while the others go on. A hypothesis scores its summed log-probability divided by
length ** length_penalty; its length counts the end token.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from flax_transformer.config import Sampling
from flax_transformer.decoding.bans import Bans
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache, decode_step
from flax_transformer.fast.search.top_k import top_k


class Hypotheses(NamedTuple):
    """Best first. Tokens are padded after their end; an empty entry scores −inf."""

    tokens: Int[Array, "batch count room"]
    scores: Float[Array, "batch count"]


class Request(NamedTuple):
    """What is asked of each row's search."""

    limit: Int[Array, "batch"]  # most tokens to write; 0 for a row with no sentence
    seed: UInt32[Array, "batch"]  # a row's own, so that its samples do not depend on the batch
    limited_ids: Int[Array, "batch limited"]
    quotas: Int[Array, "batch limited"]  # how often each of `limited_ids` may be written


class Rows(NamedTuple):
    """How far the search of each row has come."""

    request: Request
    length: Int[Array, "batch"]
    done: Bool[Array, "batch"]
    last: Int[Array, "batch beam"]
    alive: Hypotheses  # scores are plain sums
    finished: Hypotheses
    endings: Int[Array, "batch"]  # how often the end token was among the beam's likeliest
    ancestors: Bool[Array, "batch beam slots"]  # the cache's slots that hold each beam's tokens


def blank_request(batch: int, limited: int) -> Request:
    """NumPy arrays to fill in: limits of 0, and quotas that no row can reach."""
    zeros: Any = np.zeros((batch, limited), np.int32)
    limit: Any = np.zeros(batch, np.int32)
    return Request(limit, limit.astype(np.uint32), zeros, zeros + np.iinfo(np.int32).max)


def start_rows(model: FastTransformer, request: Request, beam: int, n_best: int, room: int) -> Rows:
    """Rows that have written nothing yet, with `room` for that many tokens."""
    batch, dtype = len(request.limit), jnp.promote_types(model.dtype, jnp.float32)

    def blank(count: int) -> Hypotheses:
        tokens = jnp.full((batch, count, room), model.config.pad_id, jnp.int32)
        return Hypotheses(tokens, jnp.full((batch, count), -jnp.inf, dtype))

    alive = blank(beam)
    return Rows(
        request=request,
        length=jnp.zeros(batch, jnp.int32),
        done=request.limit <= 0,
        last=jnp.full((batch, beam), model.config.start_id, jnp.int32),
        # All beams start alike, so only the first may continue.
        alive=alive._replace(scores=alive.scores.at[:, 0].set(0)),
        finished=blank(n_best),
        endings=jnp.zeros(batch, jnp.int32),
        ancestors=jnp.zeros((batch, beam, room * beam), bool),
    )


def greedy_step(
    model: FastTransformer,
    params: dict[str, Any],
    rows: Rows,
    cache: Cache,
    length_penalty: float,
    bans: Bans,
    sampling: Sampling | None = None,
) -> tuple[Rows, Cache]:
    """Take the likeliest token, or draw one. A row ends with the end token, or at its limit."""
    log_probs, visible, cache = _next_log_probs(model, params, rows, cache, bans)
    log_probs, length = log_probs[:, 0], rows.length + 1
    if sampling:
        last = _draw(log_probs, sampling, rows)[:, None]
        highest = jnp.take_along_axis(log_probs, last, 1)
    else:
        highest, last = top_k(log_probs, 1)
    tokens, sums = _write(rows.alive.tokens, rows.length, last), rows.alive.scores + highest
    after = rows._replace(
        length=length,
        done=(last[:, 0] == model.config.eos_id) | (length >= rows.request.limit),
        last=last,
        alive=Hypotheses(tokens, sums),
        finished=Hypotheses(tokens, _score(sums, length, length_penalty)),
        ancestors=visible,
    )
    return _unless_done(rows, after), cache


def beam_step(
    model: FastTransformer,
    params: dict[str, Any],
    rows: Rows,
    cache: Cache,
    length_penalty: float,
    bans: Bans,
) -> tuple[Rows, Cache]:
    """Every live hypothesis may end here, and the likeliest other continuations stay alive.

    The beams of a sentence share one row of the cache, and each attends to its ancestors' slots.
    Only that mask is ever reordered.
    """
    eos_id, (batch, beam), length = model.config.eos_id, rows.last.shape, rows.length + 1
    log_probs, visible, cache = _next_log_probs(model, params, rows, cache, bans)
    sums = rows.alive.scores[:, :, None] + log_probs

    ended = sums[:, :, eos_id]
    tokens = _write(rows.alive.tokens, rows.length, jnp.full_like(rows.last, eos_id))
    finished = _best(rows.finished, Hypotheses(tokens, _score(ended, length, length_penalty)))

    vocab = sums.shape[-1]
    going_on = jnp.where(jnp.arange(vocab) == eos_id, -jnp.inf, sums)
    scores, chosen = top_k(going_on.reshape(batch, -1), beam)
    parents, last = jnp.divmod(chosen, vocab)
    alive = Hypotheses(_write(_take(rows.alive.tokens, parents), rows.length, last), scores)
    # With slices in place of these, XLA would miss the top-k and sort the whole vocabulary.
    best, worst = scores.max(1, keepdims=True), scores.min(1, keepdims=True)

    # The rule for stopping is that of `decoding.search.beam_search`.
    endings = rows.endings + jnp.sum(ended > worst, 1, dtype=jnp.int32)
    hopeless = _score(best, rows.request.limit, length_penalty)[:, 0] <= finished.scores[:, -1]
    lagging = _score(best, length, length_penalty)[:, 0] <= finished.scores[:, 0]
    done = hopeless | (lagging & (endings >= beam)) | (length >= rows.request.limit)
    ancestors = _take(visible, parents)
    after = Rows(rows.request, length, done, last, alive, finished, endings, ancestors)
    return _unless_done(rows, after), cache


def _next_log_probs(
    model: FastTransformer, params: dict[str, Any], rows: Rows, cache: Cache, bans: Bans
) -> tuple[Float[Array, "batch beam vocab"], Bool[Array, "batch beam slots"], Cache]:
    """Log-probabilities, with −inf for what may not come next, and the slots each beam saw."""
    _, beam, slots = rows.ancestors.shape
    own_slots = cache.next_slot + jnp.arange(beam)
    visible = rows.ancestors | (jnp.arange(slots) == own_slots[:, None])
    logits, cache = decode_step(model, params, rows.last, rows.length, visible, cache)

    vocab = logits.shape[-1]
    banned = bans.mask(model.config, (rows.length == 0)[:, None], vocab)
    log_probs = jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits))

    def ban(log_probs: Array, tokens: Array, length: Array, request: Request) -> Array:
        """For one beam. An id of `vocab` is out of range, and so bans nothing."""
        counts = (tokens == request.limited_ids[:, None]).sum(1)
        ids = jnp.where(counts >= request.quotas, request.limited_ids, vocab)
        if bans.no_repeat_ngram:
            repeats = _would_repeat(bans.no_repeat_ngram, tokens, length)
            ids = jnp.concatenate([ids, jnp.where(repeats, tokens, vocab)])
        return log_probs.at[ids].set(-jnp.inf, mode="drop")

    ban_in_row = jax.vmap(ban, (0, 0, None, None))
    log_probs = jax.vmap(ban_in_row)(log_probs, rows.alive.tokens, rows.length, rows.request)
    return jax.nn.log_softmax(log_probs) if bans.renormalize else log_probs, visible, cache


def _would_repeat(
    n: int, tokens: Int[Array, " room"], length: Int[Array, ""]
) -> Bool[Array, " room"]:
    """True at each token that came after the same n − 1 tokens as were written last."""
    positions = jnp.arange(len(tokens))
    follows = (n - 1 <= positions) & (positions < length)
    for back in range(1, n):
        follows &= jnp.roll(tokens, back) == tokens[length - back]
    return follows


def _draw(
    log_probs: Float[Array, "batch vocab"], sampling: Sampling, rows: Rows
) -> Int[Array, "batch"]:
    logits = (log_probs - log_probs.max(-1, keepdims=True)) / sampling.temperature
    vocab = logits.shape[-1]
    if sampling.top_k or sampling.top_p < 1:
        kept, _ = top_k(logits, min(sampling.top_k or vocab, vocab))
        likelier = jnp.cumsum(chances := jax.nn.softmax(kept), -1) - chances
        within = likelier < (sampling.top_p if sampling.top_p < 1 else math.inf)
        least = kept.min(-1, keepdims=True, where=within, initial=0)
        logits = jnp.where(logits < least, -jnp.inf, logits)
    keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(rows.request.seed), rows.length)
    return jax.vmap(jax.random.categorical)(keys, logits).astype(jnp.int32)


def _score(
    sums: Float[Array, "batch count"], lengths: Int[Array, "batch"], length_penalty: float
) -> Float[Array, "batch count"]:
    return sums / lengths[:, None].astype(sums.dtype) ** length_penalty


def _write(
    tokens: Int[Array, "batch count room"], at: Int[Array, "batch"], new: Int[Array, "batch count"]
) -> Int[Array, "batch count room"]:
    return jnp.where(jnp.arange(tokens.shape[2]) == at[:, None, None], new[:, :, None], tokens)


def _best(kept: Hypotheses, rivals: Hypotheses) -> Hypotheses:
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), kept, rivals)
    scores, chosen = jax.lax.top_k(both.scores, kept.scores.shape[1])
    return Hypotheses(_take(both.tokens, chosen), scores)


def _take(rows: Array, chosen: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, index: row[index])(rows, chosen)


def _unless_done(before: Rows, after: Rows) -> Rows:
    return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(before.done, old, new), before, after)
