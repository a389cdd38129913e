"""Continuous batching: a search of one fixed shape, in which new sentences take over done rows.

In a plain batch every row waits for the longest translation, and about half the work is wasted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from flax_transformer.config import Sampling
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.fast.search.steps import Bans, Rows, beam_step, greedy_step, start_rows
from flax_transformer.model.transformer import Cache, Transformer

TURNOVER = 4  # new sentences enter up to a quarter of the rows at a time


class SearchShape(NamedTuple):
    """The shape of a search. Each one compiles a program."""

    rows: int
    width: int  # most tokens in a source
    room: int  # most tokens in a translation
    beam: int = 1
    n_best: int = 1
    sampling: Sampling | None = None
    bans: Bans = Bans()


class Arrivals(NamedTuple):
    """New sentences, packed for the encoder. A place with no sentence has a limit of 0."""

    src: Int[np.ndarray, "packed slots"]
    segments: Int[np.ndarray, "packed slots"]
    starts: Int[np.ndarray, "places"]  # in the flattened `src`
    lengths: Int[np.ndarray, "places"]
    limits: Int[np.ndarray, "places"]
    seeds: UInt32[np.ndarray, "places"]

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.limits))


@partial(jax.jit, static_argnames=("model", "shape"), donate_argnames="state")
def admit_and_search(
    model: Transformer,
    shape: SearchShape,
    params: dict[str, Any],
    state: tuple[Rows, Cache],
    arrivals: Arrivals,
    free_rows: Int[Array, "places"],
    wanted: Int[Array, ""],
    length_penalty: float,
) -> tuple[Rows, Cache]:
    """Put `arrivals` in the rows `free_rows`, then search until `wanted` rows are done."""

    def fill(old: Array, new: Array) -> Array:
        return old.at[free_rows].set(new, mode="drop")

    def unpack(packed: Array) -> Array:
        tokens = packed.swapaxes(1, 2).reshape(arrivals.src.size, packed.shape[1], -1)
        places = arrivals.starts[:, None] + jnp.arange(shape.width)
        return jnp.take(tokens, places, axis=0, mode="clip").swapaxes(1, 2)

    rows, cache = state
    src, segments = jnp.asarray(arrivals.src), jnp.asarray(arrivals.segments)
    sources = model.bind({"params": params}).read_source(src, segments)
    new_rows = start_rows(model, jnp.asarray(arrivals.limits), shape.beam, shape.n_best, shape.room)
    new_rows = new_rows._replace(seed=jnp.asarray(arrivals.seeds))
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
    model: Transformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    limits: Sequence[int],
    shape: SearchShape,
    length_penalty: float = 1.0,
    program: Callable[..., tuple[Rows, Cache]] = admit_and_search,
    seeds: Sequence[int] = (),
) -> list[list[Hypothesis] | None]:
    """Each source's best hypotheses, or None if it used up the room before its limit."""
    found: list[list[Hypothesis] | None] = [None] * len(sources)
    # Longest first, so that the batch drains quickly at the end.
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    queue = [(sources[i], limits[i], seeds[i] if seeds else 0) for i in order]
    groups = list(_arrivals(queue, shape, model.config.pad_id))
    state, source_in, waiting = _empty(model, shape), np.full(shape.rows, -1), iter(order)
    for arrivals, wanted in zip(groups, [*(g.size for g in groups[1:]), shape.rows], strict=False):
        free = np.flatnonzero(source_in < 0)[: arrivals.size]
        source_in[free] = [next(waiting) for _ in free]
        free_rows = np.pad(free, (0, len(arrivals.limits) - len(free)), constant_values=shape.rows)
        state = program(model, shape, params, state, arrivals, free_rows, wanted, length_penalty)

        rows = jax.device_get(state[0]._replace(ancestors=None))  # type: ignore[arg-type]
        done, length, finished = rows.done, rows.length, rows.finished
        # A beam ends every hypothesis, so it is cut if a live one still leads at the limit.
        leading = rows.alive.scores[:, 0] / length.clip(1) ** length_penalty > finished.scores[:, 0]
        unfinished = leading if shape.beam > 1 else rows.last[:, 0] != model.config.eos_id
        for row in np.flatnonzero(done & (source_in >= 0)):
            if length[row] < shape.room or limits[source_in[row]] <= shape.room:
                kind = Cut if unfinished[row] and length[row] >= rows.limit[row] else Hypothesis
                found[source_in[row]] = [
                    kind(ids[ids != model.config.pad_id].tolist(), float(score))
                    for ids, score in zip(finished.tokens[row], finished.scores[row], strict=True)
                    if score != -np.inf
                ]
        source_in[done] = -1
    return found


def _empty(model: Transformer, shape: SearchShape) -> tuple[Rows, Cache]:
    """Every row done. On a CPU NumPy fills the arrays, as JAX would compile a program for each."""
    zeros: Any = np.zeros if jax.default_backend() == "cpu" else jnp.zeros
    rows, cache = jax.tree.map(lambda x: zeros(x.shape, x.dtype), _start.eval_shape(model, shape))
    return jax.device_put((rows._replace(done=np.ones(shape.rows, bool)), cache))


@partial(jax.jit, static_argnames=("model", "shape"))
def _start(model: Transformer, shape: SearchShape) -> tuple[Rows, Cache]:
    rows = start_rows(model, jnp.zeros(shape.rows, jnp.int32), shape.beam, shape.n_best, shape.room)
    return rows, model.empty_cache(shape.rows, shape.width, shape.room * shape.beam)


def _arrivals(
    queue: Sequence[tuple[Sequence[int], int, int]], shape: SearchShape, pad_id: int
) -> Iterator[Arrivals]:
    """The sources with their limits and seeds, in order, as many at a time as fit one shape."""
    places = math.ceil(shape.rows / TURNOVER)
    slots = min(max(2 * shape.width, 64), places * shape.width)
    # A source fills about half its width.
    packed = math.ceil(places * shape.width / 2 / slots), slots
    taken = 0
    while taken < len(queue):
        src, segments = np.full(packed, pad_id, np.int32), np.zeros(packed, np.int32)
        starts, lengths, limits = np.zeros((3, places), np.int32)
        seeds, start = np.zeros(places, np.uint32), 0
        for place, (ids, limit, seed) in enumerate(queue[taken : taken + places]):
            if start % slots + len(ids) > slots:
                start += -start % slots
            if start == src.size:
                break
            end = start + len(ids)
            src.flat[start:end], segments.flat[start:end] = ids, place + 1
            starts[place], lengths[place] = start, len(ids)
            limits[place], seeds[place], start = limit, seed, end
        arrivals = Arrivals(src, segments, starts, lengths, limits, seeds)
        taken += arrivals.size
        yield arrivals
