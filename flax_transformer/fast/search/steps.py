"""One step of greedy search, sampling and beam search, over a KV cache and in fixed shapes.

Each row holds one sentence and keeps its own count of steps, so a row that is done can go to the
next sentence while the others go on. A hypothesis scores its summed log-probability divided by
length ** length_penalty; its length counts the end token.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from flax_transformer.config import Sampling
from flax_transformer.decoding.bans import Bans
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache, decode_step
from flax_transformer.fast.search.top_k import top_k
from flax_transformer.model.weights import Params


class Hypotheses(NamedTuple):
    """Best first. Tokens are padded after their end; an empty entry scores −inf."""

    tokens: Int[Array, "batch count room"]
    scores: Float[Array, "batch count"]


class Requests(NamedTuple):
    """What is asked of each row's search."""

    source: Int[Array, "batch width"]
    segments: Int[Array, "batch width"]  # 1 for the source's tokens, and 0 for padding
    limit: Int[Array, "batch"]  # most tokens to write; 0 for a row with no sentence
    seed: UInt32[Array, "batch"]  # a row's own, so that its samples do not depend on the batch
    banned: Bool[Array, "batch vocab"]


class Rows(NamedTuple):
    """How far the search of each row has come."""

    requests: Requests
    length: Int[Array, "batch"]
    done: Bool[Array, "batch"]
    last: Int[Array, "batch beam"]
    alive: Hypotheses  # scores are plain sums
    finished: Hypotheses
    endings: Int[Array, "batch"]  # how often the end token was among the beam's likeliest
    ancestors: Bool[Array, "batch beam slots"]  # the cache's slots that hold each beam's tokens


def start_rows(
    model: FastTransformer, requests: Requests, beam: int, n_best: int, room: int
) -> Rows:
    """Rows that have written nothing yet, with `room` for that many tokens."""
    batch, dtype = len(requests.limit), jnp.promote_types(model.dtype, jnp.float32)

    def blank(count: int) -> Hypotheses:
        tokens = jnp.full((batch, count, room), model.config.pad_id, jnp.int32)
        return Hypotheses(tokens, jnp.full((batch, count), -jnp.inf, dtype))

    alive = blank(beam)
    return Rows(
        requests=requests,
        length=jnp.zeros(batch, jnp.int32),
        done=requests.limit <= 0,
        last=jnp.full((batch, beam), model.config.start_id, jnp.int32),
        # All beams start alike, so only the first may continue.
        alive=alive._replace(scores=alive.scores.at[:, 0].set(0)),
        finished=blank(n_best),
        endings=jnp.zeros(batch, jnp.int32),
        ancestors=jnp.zeros((batch, beam, room * beam), bool),
    )


def greedy_step(
    model: FastTransformer,
    params: Params,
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
        done=(last[:, 0] == model.config.eos_id) | (length >= rows.requests.limit),
        last=last,
        alive=Hypotheses(tokens, sums),
        finished=Hypotheses(tokens, _score(sums, length, length_penalty)),
        ancestors=visible,
    )
    return _unless_done(rows, after), cache


def beam_step(
    model: FastTransformer,
    params: Params,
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
    hopeless = _score(best, rows.requests.limit, length_penalty)[:, 0] <= finished.scores[:, -1]
    lagging = _score(best, length, length_penalty)[:, 0] <= finished.scores[:, 0]
    done = hopeless | (lagging & (endings >= beam)) | (length >= rows.requests.limit)
    ancestors = _take(visible, parents)
    after = Rows(rows.requests, length, done, last, alive, finished, endings, ancestors)
    return _unless_done(rows, after), cache


def _next_log_probs(
    model: FastTransformer, params: Params, rows: Rows, cache: Cache, bans: Bans
) -> tuple[Float[Array, "batch beam vocab"], Bool[Array, "batch beam slots"], Cache]:
    """Log-probabilities, with −inf for what may not come next, and the slots each beam saw."""
    _, beam, slots = rows.ancestors.shape
    own_slots = cache.next_slot + jnp.arange(beam)
    visible = rows.ancestors | (jnp.arange(slots) == own_slots[:, None])
    logits, cache = decode_step(model, params, rows.last, rows.length, visible, cache)

    banned = bans.mask(model.config, (rows.length == 0)[:, None], logits.shape[-1])
    banned |= rows.requests.banned[:, None]
    log_probs = jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits))
    if bans.no_repeat_ngram:
        for_beams = jax.vmap(partial(_ban_repeats, bans.no_repeat_ngram), (0, 0, None))
        log_probs = jax.vmap(for_beams)(log_probs, rows.alive.tokens, rows.length)
    return jax.nn.log_softmax(log_probs) if bans.renormalize else log_probs, visible, cache


def _ban_repeats(
    n: int, log_probs: Float[Array, " vocab"], tokens: Int[Array, " room"], length: Int[Array, ""]
) -> Float[Array, " vocab"]:
    """Ban each token that came after the same n − 1 tokens as were written last."""
    positions = jnp.arange(len(tokens))
    follows = (n - 1 <= positions) & (positions < length)
    for back in range(1, n):
        follows &= jnp.roll(tokens, back) == tokens[length - back]
    return log_probs.at[jnp.where(follows, tokens, len(log_probs))].set(-jnp.inf, mode="drop")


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
    keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(rows.requests.seed), rows.length)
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
