"""The real beam search, a step at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.config import BEAM, SearchConfig
from flax_transformer.decoding.bans import Bans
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
    quotas: Mapping[int, int] | None = None,
) -> dict[str, Any]:
    """For each step, the hypotheses kept, continued and ended."""
    model = FastTransformer(model.config, model.dtype)
    steps: list[dict[str, Any]] = []
    limit = search.output_limit(model.config, len(source))
    ids, most = np.array([*(quotas or {}).items()], np.int32).reshape(-1, 2).T
    request = Request(*map(jnp.array, ([limit], np.zeros(1, np.uint32), [ids], [most])))
    rows, cache = _start(model, params, np.array([source]), request, limit, search.n_best)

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
    model: FastTransformer, params: Params, src: Any, request: Request, limit: int, n_best: int
) -> tuple[Rows, Cache]:
    cache = empty_cache(model, 1, src.size, limit * BEAM)._replace(
        sources=read_source(model, params, src, jnp.ones_like(src)),
        source_mask=jnp.ones((1, *src.shape), bool),
    )
    return start_rows(model, request, BEAM, n_best, limit), cache


@partial(jax.jit, static_argnames=("model", "search"))
def _step(
    model: FastTransformer, params: Params, rows: Rows, cache: Cache, search: SearchConfig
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
