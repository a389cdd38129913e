"""The real beam search, a step at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.config import SearchConfig
from flax_transformer.decoding.bans import Bans
from flax_transformer.explaining.stages import quick_jit
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache, empty_cache, read_source
from flax_transformer.fast.search.steps import (
    Hypotheses,
    Request,
    Rows,
    beam_step,
    start_rows,
)
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params


def follow_search(
    model: Transformer,
    params: Params,
    source: list[int],
    search: SearchConfig,
    quotas: Mapping[int, int],
) -> dict[str, Any]:
    """For each step, the hypotheses kept, and each earlier one's best continuation and ending."""
    model = FastTransformer(model.config, model.dtype)
    steps: list[dict[str, Any]] = []
    limit = search.output_limit(model.config, len(source))
    ids, most = np.array([*quotas.items()], np.int32).reshape(-1, 2).T
    request = Request(*map(jnp.array, ([limit], np.zeros(1, np.uint32), [ids], [most])))
    rows, cache = _start(model, params, np.array([source]), request, limit, search.beam)

    def listed(found: Hypotheses, penalty: float) -> list[dict[str, Any]]:
        length = len(steps) + 1
        return [
            {"ids": ids[:length].tolist(), "score": score, "sum": score * length**penalty}
            for ids, score in zip(found.tokens, found.scores.tolist(), strict=True)
            if score > -np.inf
        ]

    while not rows.done.item():
        rows, cache, outcomes = _step(model, params, rows, cache, search)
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


@partial(quick_jit, static_argnames=("model", "limit", "beam"))
def _start(
    model: FastTransformer, params: Params, src: Any, request: Request, limit: int, beam: int
) -> tuple[Rows, Cache]:
    cache = empty_cache(model, 1, src.size, limit * beam)._replace(
        sources=read_source(model, params, src, jnp.ones_like(src)),
        source_mask=jnp.ones((1, *src.shape), bool),
    )
    return start_rows(model, request, beam, n_best=beam, room=limit), cache  # as `translate` asks


@partial(quick_jit, static_argnames=("model", "search"))
def _step(
    model: FastTransformer, params: Params, rows: Rows, cache: Cache, search: SearchConfig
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
