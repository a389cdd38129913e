"""Greedy and beam search. Each is one compiled loop over a key-value cache, in fixed shapes.

Row i writes at most `limits[i]` tokens, and `steps` is no less than any limit. A hypothesis scores
its summed log-probability divided by length ** length_penalty; its length counts the end token.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.transformer import Cache, Source, Transformer


class Hypotheses(NamedTuple):
    """Best first. Tokens are padded after their end; a place left empty scores −inf."""

    tokens: Int[Array, "batch count steps"]
    scores: Float[Array, "batch count"]


class _Greedy(NamedTuple):
    step: Int[Array, ""]
    last: Int[Array, "batch 1"]
    written: Hypotheses
    done: Bool[Array, "batch 1"]
    cache: Cache


class _Beams(NamedTuple):
    step: Int[Array, ""]
    last: Int[Array, "batch beam"]
    alive: Hypotheses  # scores are plain sums
    finished: Hypotheses
    ancestors: Bool[Array, "batch beam slots"]
    cache: Cache


@partial(jax.jit, static_argnames=("model", "steps"))
def greedy_search(
    model: Transformer,
    params: dict[str, Any],
    src: Source,
    limits: Int[Array, "batch"],
    steps: int,
    length_penalty: float = 1.0,
) -> Hypotheses:
    """Take the likeliest token until it is the end token. At its limit a row is simply cut."""
    config, batch = model.config, len(src)

    def advance(state: _Greedy) -> _Greedy:
        step = state.step
        visible = jnp.broadcast_to(jnp.arange(steps) <= step, (batch, 1, steps))
        log_probs, cache = _next_log_probs(model, params, state.last, step, visible, state.cache)
        best = jnp.where(state.done, config.pad_id, log_probs.argmax(-1)).astype(jnp.int32)
        written = Hypotheses(
            state.written.tokens.at[:, :, step].set(best),
            state.written.scores + jnp.where(state.done, 0, log_probs.max(-1)),
        )
        done = state.done | (best == config.eos_id) | (step + 1 >= limits[:, None])
        return _Greedy(step + 1, best, written, done, cache)

    start = _Greedy(
        step=jnp.int32(0),
        last=jnp.full((batch, 1), config.start_id, jnp.int32),
        written=_blank(model, batch, 1, steps, score=0),
        done=limits[:, None] <= 0,
        cache=_start(model, params, src, steps),
    )
    tokens, sums = jax.lax.while_loop(lambda state: ~state.done.all(), advance, start).written
    lengths = jnp.maximum((tokens != config.pad_id).sum(-1), 1).astype(sums.dtype)
    return Hypotheses(tokens, sums / lengths**length_penalty)


@partial(jax.jit, static_argnames=("model", "steps", "beam", "n_best"))
def beam_search(
    model: Transformer,
    params: dict[str, Any],
    src: Source,
    limits: Int[Array, "batch"],
    steps: int,
    beam: int,
    n_best: int = 1,
    length_penalty: float = 1.0,
) -> Hypotheses:
    """The `n_best` hypotheses that end within their limit.

    At each step, every live hypothesis followed by the end token competes with the finished ones,
    and the `beam` likeliest other continuations stay alive. The search stops only when no live
    hypothesis could still win, so stopping never changes the result.

    The beams of a sentence share one row of the cache: step t of beam k is written to slot
    t·beam + k, and each beam attends to its ancestors' slots. Only that mask is ever reordered.
    """
    config, batch = model.config, len(src)

    def undecided(state: _Beams) -> Bool[Array, ""]:
        # A sum of log-probabilities can only fall, and is divided by the limit at most.
        sums = state.alive.scores[:, 0]
        bound = sums / jnp.maximum(limits, 1).astype(sums.dtype) ** length_penalty
        return jnp.any((state.step < limits) & (bound > state.finished.scores[:, -1]))

    def advance(state: _Beams) -> _Beams:
        step = state.step
        own_slot = jnp.arange(steps * beam) == step * beam + jnp.arange(beam)[:, None]
        visible = state.ancestors | own_slot
        log_probs, cache = _next_log_probs(model, params, state.last, step, visible, state.cache)
        sums = state.alive.scores[:, :, None] + log_probs

        ended = sums[:, :, config.eos_id] / (step + 1).astype(sums.dtype) ** length_penalty
        ended = jnp.where(step < limits[:, None], ended, -jnp.inf)
        rivals = Hypotheses(state.alive.tokens.at[:, :, step].set(config.eos_id), ended)
        finished = _best(state.finished, rivals)

        vocab = sums.shape[-1]
        going_on = jnp.where(jnp.arange(vocab) == config.eos_id, -jnp.inf, sums)
        scores, chosen = jax.lax.top_k(going_on.reshape(batch, -1), beam)
        parents, last = jnp.divmod(chosen, vocab)
        alive = Hypotheses(_take(state.alive.tokens, parents).at[:, :, step].set(last), scores)
        return _Beams(step + 1, last, alive, finished, _take(visible, parents), cache)

    # All beams start alike, so only the first may continue.
    alive = _blank(model, batch, beam, steps, score=-jnp.inf)
    start = _Beams(
        step=jnp.int32(0),
        last=jnp.full((batch, beam), config.start_id, jnp.int32),
        alive=alive._replace(scores=alive.scores.at[:, 0].set(0)),
        finished=_blank(model, batch, n_best, steps, score=-jnp.inf),
        ancestors=jnp.zeros((batch, beam, steps * beam), bool),
        cache=_start(model, params, src, steps * beam),
    )
    return jax.lax.while_loop(undecided, advance, start).finished


def banned_ids(config: ModelConfig) -> list[int]:
    """Tokens that no translation holds."""
    return sorted({config.pad_id, config.start_id} - {config.eos_id, config.forced_first_id})


def _start(model: Transformer, params: dict[str, Any], src: Source, slots: int) -> Cache:
    return model.bind({"params": params}).start_decoding(src, slots)


def _next_log_probs(
    model: Transformer,
    params: dict[str, Any],
    last: Int[Array, "batch beam"],
    step: Int[Array, ""],
    visible: Bool[Array, "batch beam slots"],
    cache: Cache,
) -> tuple[Float[Array, "batch beam vocab"], Cache]:
    """The model's log-probabilities, with −inf for the tokens that may not come next."""
    logits, cache = model.bind({"params": params}).decode_step(last, step, visible, cache)
    config, ids = model.config, jnp.arange(logits.shape[-1])
    banned = jnp.isin(ids, jnp.array(banned_ids(config), jnp.int32))
    if config.forced_first_id is not None:
        banned |= (step == 0) & (ids != config.forced_first_id)
    return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits)), cache


def _blank(model: Transformer, batch: int, count: int, steps: int, score: float) -> Hypotheses:
    tokens = jnp.full((batch, count, steps), model.config.pad_id, jnp.int32)
    scores = jnp.full((batch, count), score, jnp.promote_types(model.dtype, jnp.float32))
    return Hypotheses(tokens, scores)


def _best(kept: Hypotheses, rivals: Hypotheses) -> Hypotheses:
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), kept, rivals)
    scores, chosen = jax.lax.top_k(both.scores, kept.scores.shape[1])
    return Hypotheses(_take(both.tokens, chosen), scores)


def _take(rows: Array, chosen: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, index: row[index])(rows, chosen)
