"""Continuous batching: a search of one fixed shape, in which new sentences take over done rows.

In a plain batch every row waits for the longest translation, and about half the work is wasted.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_transformer.config import ModelConfig, Sampling
from flax_transformer.decoding.bans import Bans
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache, start_cache
from flax_transformer.fast.search.steps import Requests, Rows, beam_step, greedy_step, start_rows
from flax_transformer.model.weights import Params

TURNOVER = 4  # new sentences enter a quarter of the rows at a time

State = tuple[Rows, Cache]


class SearchShape(NamedTuple):
    """The shape of a search. Each one compiles a program."""

    rows: int
    width: int  # most tokens in a source
    room: int  # most tokens in a translation
    beam: int = 1
    n_best: int = 1
    sampling: Sampling | None = None
    bans: Bans = Bans()


class Query(NamedTuple):
    """One sentence to search for."""

    source: Sequence[int]
    limit: int  # most tokens to write
    seed: int = 0
    banned: Collection[int] = ()


def as_requests(queries: Sequence[Query], rows: int, width: int, config: ModelConfig) -> Requests:
    """As NumPy arrays of a fixed shape. A spare row has a limit of 0."""
    source = np.full((rows, width), config.pad_id, np.int32)
    segments = np.zeros((rows, width), np.int32)
    limit, seed = np.zeros(rows, np.int32), np.zeros(rows, np.uint32)
    banned = np.zeros((rows, config.num_outputs), bool)
    for row, query in enumerate(queries):
        source[row, : len(query.source)], segments[row, : len(query.source)] = query.source, 1
        limit[row], seed[row] = query.limit, query.seed
        banned[row, [id for id in query.banned if id < config.num_outputs]] = True
    arrays: Any = source, segments, limit, seed, banned
    return Requests(*arrays)


@partial(jax.jit, static_argnames=("model", "shape"))
def start_state(
    model: FastTransformer, shape: SearchShape, params: Params, requests: Requests
) -> State:
    """With the sources encoded, and nothing written yet."""
    rows = start_rows(model, requests, shape.beam, shape.n_best, shape.room)
    slots = shape.room * shape.beam
    return rows, start_cache(model, params, requests.source, requests.segments, slots)


@partial(jax.jit, static_argnames=("model", "shape"), donate_argnames="state")
def admit_and_search(
    model: FastTransformer,
    shape: SearchShape,
    params: Params,
    state: State,
    arrivals: Requests,
    free_rows: Int[Array, "arrivals"],
    wanted: Int[Array, ""],
    length_penalty: float,
) -> State:
    """Put `arrivals` in the rows `free_rows`, then search until `wanted` rows are done."""

    def fill(old: Any, new: Any) -> Any:
        return jax.tree.map(lambda old, new: old.at[free_rows].set(new, mode="drop"), old, new)

    def advance(state: State) -> State:
        step: Any = beam_step if shape.beam > 1 else partial(greedy_step, sampling=shape.sampling)
        rows, cache = step(model, params, *state, length_penalty, shape.bans)
        return rows._replace(done=rows.done | (rows.length >= shape.room)), cache

    (rows, cache), (new_rows, new) = state, start_state(model, shape, params, arrivals)
    sources, mask = fill((cache.sources, cache.source_mask), (new.sources, new.source_mask))
    state = fill(rows, new_rows), cache._replace(sources=sources, source_mask=mask)
    return jax.lax.while_loop(lambda state: state[0].done.sum() < wanted, advance, state)


def search_continuously(
    model: FastTransformer,
    params: Params,
    queries: Sequence[Query],
    shape: SearchShape,
    length_penalty: float = 1.0,
    program: Callable[..., State] = admit_and_search,
) -> list[list[Hypothesis] | None]:
    """Each query's best hypotheses, or None if it used up the room before its limit."""
    config, most = model.config, math.ceil(shape.rows / TURNOVER)
    found: list[list[Hypothesis] | None] = [None] * len(queries)
    # Longest first, so that the batch drains quickly at the end.
    waiting = sorted(range(len(queries)), key=lambda index: -len(queries[index].source))
    # On a CPU NumPy fills the arrays, as JAX would compile a program for each.
    zeros: Any = np.zeros if jax.default_backend() == "cpu" else jnp.zeros
    rows, cache = jax.tree.map(
        lambda x: zeros(x.shape, x.dtype), state_shapes(model, shape, params)
    )
    state = jax.device_put((rows._replace(done=np.ones(shape.rows, bool)), cache))
    query_in = np.full(shape.rows, -1)
    while waiting:
        arriving, waiting = waiting[:most], waiting[most:]
        free = np.flatnonzero(query_in < 0)[: len(arriving)]
        query_in[free] = arriving
        arrivals = as_requests([queries[index] for index in arriving], most, shape.width, config)
        free = np.pad(free, (0, most - len(free)), constant_values=shape.rows)  # which is no row
        # Search until the next arrivals have room, or at the end until every row is done.
        wanted = min(len(waiting), most) if waiting else shape.rows
        state = program(model, shape, params, state, arrivals, free, wanted, length_penalty)

        rows = jax.device_get(state[0]._replace(requests=None, ancestors=None))  # type: ignore[arg-type]
        length, (tokens, scores) = rows.length, rows.finished
        # A beam ends every hypothesis, so it is cut if a live one still leads at the limit.
        leading = rows.alive.scores[:, 0] / length.clip(1) ** length_penalty > scores[:, 0]
        unfinished = leading if shape.beam > 1 else rows.last[:, 0] != config.eos_id
        for row in np.flatnonzero(rows.done & (query_in >= 0)):
            at_limit = length[row] >= queries[query_in[row]].limit
            if at_limit or length[row] < shape.room:
                kind = Cut if at_limit and unfinished[row] else Hypothesis
                found[query_in[row]] = [
                    kind(ids[ids != config.pad_id].tolist(), float(score))
                    for ids, score in zip(tokens[row], scores[row], strict=True)
                    if score != -np.inf
                ]
        query_in[rows.done] = -1
    return found


def state_shapes(model: FastTransformer, shape: SearchShape, params: Params) -> State:
    requests = as_requests([], shape.rows, shape.width, model.config)
    return start_state.eval_shape(model, shape, params, requests)
