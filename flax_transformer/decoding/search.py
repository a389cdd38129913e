"""Greedy and beam search, with no cache: each step runs the decoder over all that is written.

A hypothesis scores its summed log-probability divided by length ** length_penalty, and its length
counts the end token. `translate` runs fast/search/, which finds the same, only sooner.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import log_softmax

from flax_transformer.config import SearchConfig
from flax_transformer.decoding.hypothesis import Hypothesis
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params

# From the tokens that some hypotheses have written, to the log-probabilities of their next ones.
Predict = Callable[[list[list[int]]], Float[np.ndarray, "hypotheses vocab"]]


def greedy_search(
    model: Transformer, params: Params, source: Sequence[int], search: SearchConfig
) -> Hypothesis:
    """Take the likeliest token until it is the end token. At the limit the text is simply cut."""
    limit = search.greedy_limit(model.config)
    predict = predictor(model, params, source, search, limit)
    written: list[int] = []
    total = 0.0
    while len(written) < limit and model.config.eos_id not in written:
        (log_probs,) = predict([written])
        written.append(int(log_probs.argmax()))
        total += float(log_probs.max())
    return Hypothesis(written, total / len(written) ** search.length_penalty)


def beam_search(
    model: Transformer, params: Params, source: Sequence[int], search: SearchConfig
) -> list[Hypothesis]:
    """The `n_best` hypotheses that end within the limit, best first.

    At each step, every live hypothesis followed by the end token competes with the finished ones,
    and the `beam` likeliest other continuations stay alive. The search stops when no live one can
    win, or when `beam` endings have been among the likeliest and the best live one lags.
    """
    eos_id, penalty = model.config.eos_id, search.length_penalty
    limit = search.output_limit(model.config, len(source))
    predict = predictor(model, params, source, search, limit)
    alive: list[list[int]] = [[]]
    alive_sums = np.zeros(1)
    finished: list[Hypothesis] = []
    endings = 0
    for length in range(1, limit + 1):
        sums = alive_sums[:, None] + predict(alive)

        ended = sums[:, eos_id].tolist()
        for ids, total in zip(alive, ended, strict=True):
            if total > -math.inf:
                finished.append(Hypothesis([*ids, eos_id], total / length**penalty))
        finished = sorted(finished, key=lambda each: -each.score)[: search.n_best]

        sums[:, eos_id] = -math.inf
        chosen = np.argsort(-sums, axis=None, kind="stable")[: search.beam]
        parents, last = np.divmod(chosen, sums.shape[1])
        alive = [[*alive[parent], int(token)] for parent, token in zip(parents, last, strict=True)]
        alive_sums = sums[parents, last]

        # A sum can only fall, and is divided by the limit at most, so `hopeless` is exact.
        endings += sum(total > alive_sums[-1] for total in ended)
        to_beat = finished[-1].score if len(finished) == search.n_best else -math.inf
        best = finished[0].score if finished else -math.inf
        hopeless = alive_sums[0] / limit**penalty <= to_beat
        lagging = alive_sums[0] / length**penalty <= best
        if hopeless or (lagging and endings >= search.beam):
            break
    return finished


def predictor(
    model: Transformer, params: Params, source: Sequence[int], search: SearchConfig, limit: int
) -> Predict:
    """The model's log-probabilities for one source, with −inf for tokens that may not come next."""
    config = model.config
    memory = _encode(model, params, np.array([source]))

    def predict(written: list[list[int]]) -> Float[np.ndarray, "hypotheses vocab"]:
        # Padding to the limit keeps one shape, which JAX compiles once. No token sees later ones.
        length = len(written[0])
        tgt = np.full((len(written), limit), config.pad_id)
        tgt[:, : length + 1] = [[config.start_id, *ids] for ids in written]
        logits = np.asarray(_logits_at(model, params, memory, tgt, length), float)
        log_probs = log_softmax(logits[:, : config.num_outputs], -1)

        log_probs[:, search.banned_ids(config)] = -math.inf
        for row, ids in enumerate(written):
            log_probs[row, _would_repeat(ids, search.no_repeat_ngram)] = -math.inf
        if search.forced_first_id is not None and length == 0:
            log_probs[:, np.arange(config.num_outputs) != search.forced_first_id] = -math.inf
        return log_softmax(log_probs, -1) if search.renormalize else log_probs

    return predict


def _would_repeat(ids: list[int], n: int | None) -> list[int]:
    """The tokens that would complete a run of `n` which `ids` holds already."""
    ngrams = [ids[start : start + n] for start in range(len(ids) - n + 1)] if n else []
    return [ngram[-1] for ngram in ngrams if ngram[:-1] == ngrams[-1][1:]]


@partial(jax.jit, static_argnames="model")
def _encode(model: Transformer, params: Params, src: Array) -> Float[Array, "1 source embed"]:
    return model.bind({"params": params}).encode(src, jnp.ones_like(src), False)


@partial(jax.jit, static_argnames="model")
def _logits_at(
    model: Transformer, params: Params, memory: Array, tgt: Int[Array, "batch target"], index: int
) -> Float[Array, "batch vocab"]:
    bound, memory = model.bind({"params": params}), memory.repeat(len(tgt), 0)
    x = bound.decode(memory, jnp.ones(memory.shape[:2], int), tgt, jnp.ones_like(tgt), False)
    return bound.logits(x[:, index])
