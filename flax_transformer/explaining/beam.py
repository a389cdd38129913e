"""The real beam search, a step at a time."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.config import SearchConfig
from flax_transformer.decoding.bans import Bans
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache
from flax_transformer.fast.search.continuous import Query, SearchShape, as_requests, start_state
from flax_transformer.fast.search.steps import Hypotheses, Rows, beam_step
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.parity.compiling import quick_jit


def follow_search(
    model: Transformer,
    params: Params,
    source: list[int],
    search: SearchConfig,
    banned: Collection[int],
) -> dict[str, Any]:
    """For each step, the hypotheses kept, and each earlier one's best continuation and ending."""
    model = FastTransformer(model.config, model.dtype)
    steps: list[dict[str, Any]] = []
    limit = search.output_limit(model.config, len(source))
    shape = SearchShape(1, len(source), limit, search.beam, search.beam)  # as `translate` asks
    requests = as_requests([Query(source, limit, 0, banned)], 1, len(source), model.config)
    rows, cache = quick_jit(start_state, 0, 1)(model, shape, params, requests)

    def listed(found: Hypotheses, penalty: float) -> list[dict[str, Any]]:
        length = len(steps) + 1
        return [
            {"ids": ids[:length].tolist(), "score": score, "sum": score * length**penalty}
            for ids, score in zip(found.tokens, found.scores.tolist(), strict=True)
            if score > -np.inf
        ]

    advance = quick_jit(_step, 0, 1)
    while not rows.done.item():
        rows, cache, outcomes = advance(model, search, params, rows, cache)
        kept, continued, ended = jax.device_get(outcomes)
        # Only an ending's score has been divided by its length.
        step = {"kept": listed(kept, 0), "continued": listed(continued, 0)}
        steps.append(step | {"ended": listed(ended, search.length_penalty)})
    return {
        "steps": steps,
        "beam": search.beam,
        "limit": limit,
        "length_penalty": search.length_penalty,
    }


def _step(
    model: FastTransformer, search: SearchConfig, params: Params, rows: Rows, cache: Cache
) -> tuple[Rows, Cache, tuple[Hypotheses, ...]]:
    """A step forgets its losers, so it is also taken with each hypothesis alone in the beam."""

    def step_with(present: jax.Array | np.ndarray) -> tuple[Rows, Cache]:
        alive = jnp.where(present, rows.alive.scores, -jnp.inf)
        finished = jnp.where(present.all(), rows.finished.scores, -jnp.inf)
        before = rows._replace(
            alive=rows.alive._replace(scores=alive),
            finished=rows.finished._replace(scores=finished),
        )
        return beam_step(model, params, before, cache, search.length_penalty, Bans.of(search))

    # The first case has the whole beam. All cases share one pass through the decoder.
    cases = np.vstack([np.ones(search.beam, bool), np.eye(search.beam, dtype=bool)])
    results, next_cache = jax.vmap(step_with, out_axes=(0, None))(cases)
    after = jax.tree.map(lambda x: x[0], results)
    kept = jax.tree.map(lambda x: x[0], after.alive)
    alone = jax.tree.map(lambda x: x[1:, 0, 0], (results.alive, results.finished))
    return after, next_cache, (kept, *alone)
