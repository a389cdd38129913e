"""Searching many sentences in one fixed shape: as rows finish, new sentences take them over.

In a plain batch every row waits for the longest translation, and about half the work is wasted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_transformer.decoding.search import Rows, beam_step, greedy_step, start_rows
from flax_transformer.model.transformer import Cache, Transformer

TURNOVER = 4  # new sentences enter up to a quarter of the rows at a time


class Pool(NamedTuple):
    """The shape of a search. Each one compiles a program."""

    rows: int
    width: int  # most tokens in a source
    room: int  # most tokens in a translation
    beam: int = 1
    n_best: int = 1


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


class Arrivals(NamedTuple):
    """New sentences, packed for the encoder. A place with no sentence has a limit of 0."""

    src: Int[np.ndarray, "packed slots"]
    segments: Int[np.ndarray, "packed slots"]
    starts: Int[np.ndarray, "places"]  # in the flattened `src`
    lengths: Int[np.ndarray, "places"]
    limits: Int[np.ndarray, "places"]

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.limits))


@partial(jax.jit, static_argnames=("model", "pool"), donate_argnames="state")
def admit_and_search(
    model: Transformer,
    pool: Pool,
    params: dict[str, Any],
    state: tuple[Rows, Cache],
    arrivals: Arrivals,
    seats: Int[Array, "places"],
    wanted: Int[Array, ""],
    length_penalty: float,
) -> tuple[Rows, Cache]:
    """Put `arrivals` in the rows `seats`, then search until `wanted` rows are done."""

    def seat(old: Array, new: Array) -> Array:
        return old.at[seats].set(new, mode="drop")

    def unpack(packed: Array) -> Array:
        tokens = packed.swapaxes(1, 2).reshape(arrivals.src.size, packed.shape[1], -1)
        places = arrivals.starts[:, None] + jnp.arange(pool.width)
        return jnp.take(tokens, places, axis=0, mode="clip").swapaxes(1, 2)

    rows, cache = state
    src, segments = jnp.asarray(arrivals.src), jnp.asarray(arrivals.segments)
    sources = model.bind({"params": params}).read_source(src, segments)
    new_rows = start_rows(model, jnp.asarray(arrivals.limits), pool.beam, pool.n_best, pool.room)
    real = jnp.arange(pool.width) < arrivals.lengths[:, None, None]
    cache = cache._replace(
        sources=jax.tree.map(seat, cache.sources, jax.tree.map(unpack, sources)),
        source_mask=seat(cache.source_mask, real),
    )
    step = greedy_step if pool.beam == 1 else beam_step

    def advance(state: tuple[Rows, Cache]) -> tuple[Rows, Cache]:
        rows, cache = step(model, params, *state, length_penalty)
        return rows._replace(done=rows.done | (rows.length >= pool.room)), cache

    state = jax.tree.map(seat, rows, new_rows), cache
    return jax.lax.while_loop(lambda state: state[0].done.sum() < wanted, advance, state)


def search_in_pool(
    model: Transformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    limits: Sequence[int],
    pool: Pool,
    length_penalty: float = 1.0,
    program: Callable[..., tuple[Rows, Cache]] = admit_and_search,
) -> list[list[Hypothesis] | None]:
    """Each source's best hypotheses, or None if it used up the pool's room before its limit."""
    found: list[list[Hypothesis] | None] = [None] * len(sources)
    # Longest first, so that the pool drains quickly at the end.
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    groups = list(_arrivals([(sources[i], limits[i]) for i in order], pool, model.config.pad_id))
    state, seated, waiting = _empty(model, pool), np.full(pool.rows, -1), iter(order)
    for arrivals, wanted in zip(groups, [*(g.size for g in groups[1:]), pool.rows], strict=False):
        free = np.flatnonzero(seated < 0)[: arrivals.size]
        seated[free] = [next(waiting) for _ in free]
        seats = np.pad(free, (0, len(arrivals.limits) - len(free)), constant_values=pool.rows)
        state = program(model, pool, params, state, arrivals, seats, wanted, length_penalty)

        rows = state[0]
        done, length, finished = jax.device_get((rows.done, rows.length, rows.finished))
        for row in np.flatnonzero(done & (seated >= 0)):
            if length[row] < pool.room or limits[seated[row]] <= pool.room:
                found[seated[row]] = [
                    Hypothesis(ids[ids != model.config.pad_id].tolist(), float(score))
                    for ids, score in zip(finished.tokens[row], finished.scores[row], strict=True)
                    if score != -np.inf
                ]
        seated[done] = -1
    return found


def _empty(model: Transformer, pool: Pool) -> tuple[Rows, Cache]:
    """Every row done. On a CPU NumPy fills the arrays, as JAX would compile a program for each."""
    zeros: Any = np.zeros if jax.default_backend() == "cpu" else jnp.zeros

    def shapes() -> tuple[Rows, Cache]:
        rows = start_rows(model, jnp.zeros(pool.rows, jnp.int32), pool.beam, pool.n_best, pool.room)
        return rows, model.empty_cache(pool.rows, pool.width, pool.room * pool.beam)

    rows, cache = jax.tree.map(lambda x: zeros(x.shape, x.dtype), jax.eval_shape(shapes))
    return jax.device_put((rows._replace(done=np.ones(pool.rows, bool)), cache))


def _arrivals(
    queue: Sequence[tuple[Sequence[int], int]], pool: Pool, pad_id: int
) -> Iterator[Arrivals]:
    """The sources and their limits, in order, as many at a time as fit one shape."""
    places = math.ceil(pool.rows / TURNOVER)
    slots = min(max(2 * pool.width, 64), places * pool.width)
    shape = math.ceil(places * pool.width / 2 / slots), slots  # a source fills about half its width
    taken = 0
    while taken < len(queue):
        src, segments = np.full(shape, pad_id, np.int32), np.zeros(shape, np.int32)
        arrivals, start = Arrivals(src, segments, *np.zeros((3, places), np.int32)), 0
        for place, (ids, limit) in enumerate(queue[taken : taken + places]):
            if start % slots + len(ids) > slots:
                start += -start % slots
            if start == src.size:
                break
            end = start + len(ids)
            src.flat[start:end], segments.flat[start:end] = ids, place + 1
            arrivals.starts[place], arrivals.lengths[place] = start, len(ids)
            arrivals.limits[place], start = limit, end
        taken += arrivals.size
        yield arrivals
