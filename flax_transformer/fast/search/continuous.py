"""Continuous batching: a search of one fixed shape, in which new sentences take over done rows.

In a plain batch every row waits for the longest translation, and about half the work is wasted.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_transformer.config import Sampling
from flax_transformer.decoding.bans import Bans
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.cache import Cache, empty_cache, read_source
from flax_transformer.fast.search.steps import (
    Request,
    Rows,
    beam_step,
    blank_request,
    greedy_step,
    start_rows,
)

TURNOVER = 4  # new sentences enter up to a quarter of the rows at a time
LIMITED_IDS = 32  # up to this many quotas for a source share one compiled program


class SearchShape(NamedTuple):
    """The shape of a search. Each one compiles a program."""

    rows: int
    width: int  # most tokens in a source
    room: int  # most tokens in a translation
    beam: int = 1
    n_best: int = 1
    sampling: Sampling | None = None
    bans: Bans = Bans()
    limited: int = LIMITED_IDS  # most token ids with a quota, for each source


class Arrivals(NamedTuple):
    """New sentences, packed for the encoder. An unused entry has a limit of 0."""

    src: Int[np.ndarray, "packed slots"]
    segments: Int[np.ndarray, "packed slots"]
    starts: Int[np.ndarray, "sentences"]  # in the flattened `src`
    lengths: Int[np.ndarray, "sentences"]
    request: Request

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.request.limit))


@partial(jax.jit, static_argnames=("model", "shape"), donate_argnames="state")
def admit_and_search(
    model: FastTransformer,
    shape: SearchShape,
    params: dict[str, Any],
    state: tuple[Rows, Cache],
    arrivals: Arrivals,
    free_rows: Int[Array, "sentences"],
    wanted: Int[Array, ""],
    length_penalty: float,
) -> tuple[Rows, Cache]:
    """Put `arrivals` in the rows `free_rows`, then search until `wanted` rows are done."""

    def fill(old: Array, new: Array) -> Array:
        return old.at[free_rows].set(new, mode="drop")

    def unpack(packed: Array) -> Array:
        tokens = packed.swapaxes(1, 2).reshape(arrivals.src.size, packed.shape[1], -1)
        indices = arrivals.starts[:, None] + jnp.arange(shape.width)
        return jnp.take(tokens, indices, axis=0, mode="clip").swapaxes(1, 2)

    rows, cache = state
    src, segments = jnp.asarray(arrivals.src), jnp.asarray(arrivals.segments)
    sources = read_source(model, params, src, segments)
    new_rows = start_rows(model, arrivals.request, shape.beam, shape.n_best, shape.room)
    real = jnp.arange(shape.width) < arrivals.lengths[:, None, None]
    cache = cache._replace(
        sources=jax.tree.map(fill, cache.sources, jax.tree.map(unpack, sources)),
        source_mask=fill(cache.source_mask, real),
    )
    step: Any = beam_step if shape.beam > 1 else partial(greedy_step, sampling=shape.sampling)

    def advance(state: tuple[Rows, Cache]) -> tuple[Rows, Cache]:
        rows, cache = step(model, params, *state, length_penalty, shape.bans)
        return rows._replace(done=rows.done | (rows.length >= shape.room)), cache

    state = jax.tree.map(fill, rows, new_rows), cache
    return jax.lax.while_loop(lambda state: state[0].done.sum() < wanted, advance, state)


def search_continuously(
    model: FastTransformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    limits: Sequence[int],
    shape: SearchShape,
    length_penalty: float = 1.0,
    program: Callable[..., tuple[Rows, Cache]] = admit_and_search,
    seeds: Sequence[int] = (),
    quotas: Sequence[Mapping[int, int]] = (),
) -> list[list[Hypothesis] | None]:
    """Each source's best hypotheses, or None if it used up the room before its limit."""
    found: list[list[Hypothesis] | None] = [None] * len(sources)
    # Longest first, so that the batch drains quickly at the end.
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    seeds, quotas = seeds or [0] * len(sources), quotas or [{}] * len(sources)
    queue = [(sources[i], limits[i], seeds[i], quotas[i]) for i in order]
    groups = list(pack_arrivals(queue, shape, model.config.pad_id))
    state, source_in, waiting = _empty(model, shape), np.full(shape.rows, -1), iter(order)
    for arrivals, wanted in zip(groups, [*(g.size for g in groups[1:]), shape.rows], strict=False):
        free = np.flatnonzero(source_in < 0)[: arrivals.size]
        source_in[free] = [next(waiting) for _ in free]
        free_rows = np.pad(free, (0, len(arrivals.starts) - len(free)), constant_values=shape.rows)
        state = program(model, shape, params, state, arrivals, free_rows, wanted, length_penalty)

        rows = jax.device_get(state[0]._replace(request=None, ancestors=None))  # type: ignore[arg-type]
        done, length, finished = rows.done, rows.length, rows.finished
        # A beam ends every hypothesis, so it is cut if a live one still leads at the limit.
        leading = rows.alive.scores[:, 0] / length.clip(1) ** length_penalty > finished.scores[:, 0]
        unfinished = leading if shape.beam > 1 else rows.last[:, 0] != model.config.eos_id
        for row in np.flatnonzero(done & (source_in >= 0)):
            if length[row] < shape.room or limits[source_in[row]] <= shape.room:
                kind = (
                    Cut if unfinished[row] and length[row] >= limits[source_in[row]] else Hypothesis
                )
                found[source_in[row]] = [
                    kind(ids[ids != model.config.pad_id].tolist(), float(score))
                    for ids, score in zip(finished.tokens[row], finished.scores[row], strict=True)
                    if score != -np.inf
                ]
        source_in[done] = -1
    return found


def _empty(model: FastTransformer, shape: SearchShape) -> tuple[Rows, Cache]:
    """Every row done. On a CPU NumPy fills the arrays, as JAX would compile a program for each."""
    zeros: Any = np.zeros if jax.default_backend() == "cpu" else jnp.zeros
    rows, cache = jax.tree.map(
        lambda x: zeros(x.shape, x.dtype), start_state.eval_shape(model, shape)
    )
    return jax.device_put((rows._replace(done=np.ones(shape.rows, bool)), cache))


@partial(jax.jit, static_argnames=("model", "shape"))
def start_state(model: FastTransformer, shape: SearchShape) -> tuple[Rows, Cache]:
    request = blank_request(shape.rows, shape.limited)
    rows = start_rows(model, request, shape.beam, shape.n_best, shape.room)
    return rows, empty_cache(model, shape.rows, shape.width, shape.room * shape.beam)


def pack_arrivals(
    queue: Sequence[tuple[Sequence[int], int, int, Mapping[int, int]]],
    shape: SearchShape,
    pad_id: int,
) -> Iterator[Arrivals]:
    """Sources with their limits, seeds and quotas, in order, as many at a time as fit one shape."""
    most = math.ceil(shape.rows / TURNOVER)
    slots = min(max(2 * shape.width, 64), most * shape.width)
    # A source fills about half its width.
    packed = math.ceil(most * shape.width / 2 / slots), slots
    taken = 0
    while taken < len(queue):
        src, segments = np.full(packed, pad_id, np.int32), np.zeros(packed, np.int32)
        starts, lengths = np.zeros((2, most), np.int32)
        request: Any = blank_request(most, shape.limited)
        start = 0
        for index, (ids, limit, seed, quotas) in enumerate(queue[taken : taken + most]):
            if start % slots + len(ids) > slots:
                start += -start % slots
            if start == src.size:
                break
            end = start + len(ids)
            src.flat[start:end], segments.flat[start:end] = ids, index + 1
            starts[index], lengths[index] = start, len(ids)
            request.limit[index], request.seed[index] = limit, seed
            for column, (token, quota) in enumerate(quotas.items()):
                request.limited_ids[index, column], request.quotas[index, column] = token, quota
            start = end
        arrivals = Arrivals(src, segments, starts, lengths, request)
        taken += arrivals.size
        yield arrivals
