"""The real beam search, a step at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.config import BEAM, SearchConfig
from flax_transformer.decoding.bans import Bans
from flax_transformer.fast.search.steps import (
    Hypotheses,
    Rows,
    beam_step,
    blank_request,
    start_rows,
)
from flax_transformer.model.transformer import Cache, Transformer
from flax_transformer.model.weights import Params


def follow_search(
    model: Transformer, params: Params, source: list[int], search: SearchConfig
) -> dict[str, Any]:
    """For each step, the hypotheses kept, continued and ended."""
    steps: list[dict[str, Any]] = []
    limit = search.output_limit(model.config, len(source))
    rows, cache = _start(model, params, np.array([source]), limit, search.n_best)

    def listed(found: Hypotheses) -> list[dict[str, Any]]:
        tokens, scores = np.asarray(found.tokens)[..., : len(steps) + 1], np.asarray(found.scores)
        return [
            {"ids": ids.tolist(), "score": float(score)}
            for ids, score in zip(tokens, scores, strict=True)
            if score > -np.inf
        ]

    while not rows.done.item():
        rows, cache, outcomes = _step(model, params, rows, cache, search)
        steps.append({name: listed(found) for name, found in outcomes.items()})
    return {"steps": steps, "beam": BEAM, "limit": limit}


@partial(jax.jit, static_argnames=("model", "limit", "n_best"))
def _start(
    model: Transformer, params: Params, src: Any, limit: int, n_best: int
) -> tuple[Rows, Cache]:
    cache = model.empty_cache(1, src.size, limit * BEAM)._replace(
        sources=model.bind({"params": params}).read_source(src, jnp.ones_like(src)),
        source_mask=jnp.ones((1, *src.shape), bool),
    )
    request = blank_request(1, 0)._replace(limit=jnp.array([limit]))
    return start_rows(model, request, BEAM, n_best, limit), cache


@partial(jax.jit, static_argnames=("model", "search"))
def _step(
    model: Transformer, params: Params, rows: Rows, cache: Cache, search: SearchConfig
) -> tuple[Rows, Cache, dict[str, Hypotheses]]:
    def unrivalled(beam: jax.Array) -> dict[str, Hypotheses]:
        """A step forgets its losers. With no rivals, a beam keeps its best token and its ending."""
        alive = rows.alive._replace(scores=jnp.where(beam, rows.alive.scores, -jnp.inf))
        finished = rows.finished._replace(scores=rows.finished.scores - jnp.inf)
        alone = rows._replace(alive=alive, finished=finished)
        after, _ = beam_step(model, params, alone, cache, search.length_penalty, Bans.of(search))
        return jax.tree.map(lambda x: x[0, 0], {"continued": after.alive, "ended": after.finished})

    outcomes = jax.vmap(unrivalled)(jnp.eye(BEAM, dtype=bool))
    after, next_cache = beam_step(
        model, params, rows, cache, search.length_penalty, Bans.of(search)
    )
    return after, next_cache, outcomes | {"kept": jax.tree.map(lambda x: x[0], after.alive)}
