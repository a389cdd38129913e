"""Searching many sentences: a pool for each width, in few shapes so that compiles are few."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from numbers import Integral, Real
from typing import Any

import jax

from flax_transformer.decoding.pool import Hypothesis, Pool, search_in_pool
from flax_transformer.device import cpu_cores, without_tf32
from flax_transformer.errors import InputError
from flax_transformer.model import Transformer

NARROWEST = 16
FEW = 16  # sentences; so few are not worth a compile of their own, and join a wider pool
USUAL_ROOM = 0.75  # of `output_ratio` × the width
MOST_THREADS = 4
MOST_PENALTY = 10  # a higher power of a length could overflow float32
CPU_SLOTS, GPU_SLOTS = 4096, 32_768  # for the sources of a greedy pool
CPU_ROWS = 64  # of a greedy pool; more multiply no faster


@dataclass(frozen=True)
class SearchConfig:
    beam: int = 4
    n_best: int = 1
    length_penalty: float = 1.0
    batch_size: int | None = None  # by default, as many as suit the length and the device
    cut_short: bool = False  # hold greedy search to beam search's tighter limit, to save time
    limit: int | None = None  # one limit for every sentence, in benchmarks and rehearsals

    def __post_init__(self) -> None:
        for name in ("beam", "n_best", "batch_size"):
            value = getattr(self, name)
            if value is None and name == "batch_size":
                continue
            if not isinstance(value, Integral) or int(value) < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.n_best > self.beam:
            raise InputError(f"--n-best {self.n_best} needs a --beam of at least {self.n_best}")
        penalty = self.length_penalty
        if not isinstance(penalty, Real) or not 0 <= float(penalty) <= MOST_PENALTY:
            raise InputError(f"length_penalty must be from 0 to {MOST_PENALTY}, not {penalty!r}")


@without_tf32()
def search_all(
    model: Transformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    search: SearchConfig,
    width: int | None = None,
) -> list[list[Hypothesis]]:
    """Each source's best hypotheses, in order. A `width` puts all of them in one pool."""
    config, params = model.config, jax.device_put(params)

    def limit(source_length: int) -> int:
        fixed = search.beam == 1 and not search.cut_short
        return config.greedy_limit if fixed else config.output_limit(source_length)

    by_width = defaultdict(list)
    for i, ids in enumerate(sources):
        power_of_2 = 1 << (max(len(ids), NARROWEST) - 1).bit_length()
        by_width[width or min(power_of_2, config.max_length)].append(i)

    limits = [search.limit or limit(len(ids)) for ids in sources]
    penalty = float(search.length_penalty)
    results: dict[int, list[Hypothesis]] = {}
    waiting: list[int] = []
    for columns in sorted(by_width):
        waiting += by_width[columns]
        rows, room = (
            pool_rows(len(waiting), columns, search),
            max(limit(columns), search.limit or 0),
        )
        if columns < max(by_width):
            if len(waiting) <= max(rows / 2, FEW):
                continue
            # Attention pays for all of the room. What needs more starts again in the next pool.
            room = min(room, math.ceil(USUAL_ROOM * config.output_ratio * columns))
        pool = Pool(rows, columns, room, search.beam, search.n_best)
        run = partial(search_in_pool, model, params, pool=pool, length_penalty=penalty)
        parts = _shares(waiting, rows)
        jobs = [([sources[i] for i in part], [limits[i] for i in part]) for part in parts]
        for part, found in zip(parts, _side_by_side(run, jobs), strict=True):
            results |= {i: each for i, each in zip(part, found, strict=True) if each is not None}
        waiting = [i for i in waiting if i not in results]
    return [results[i] for i in range(len(sources))]


def pool_rows(sentences: int, width: int, search: SearchConfig) -> int:
    """More rows multiply faster, but idle for longer while the pool drains."""
    on_cpu = jax.default_backend() == "cpu"
    most = min(CPU_SLOTS // width, CPU_ROWS) if on_cpu else GPU_SLOTS // width
    most //= math.ceil(math.sqrt(search.beam))
    most //= math.ceil(search.beam / 8)  # a row's attention grows with the square of the beam
    if on_cpu and sentences > FEW:
        needed = max(2 ** math.ceil(math.log2(sentences / 8)), FEW)
    else:
        needed = 4 ** math.ceil(math.log2(sentences) / 2)
    return min(search.batch_size or max(most, 1), needed)


def _shares(waiting: list[int], rows: int) -> list[list[int]]:
    """A step's products are too small to keep a CPU's cores busy, so several pools run at once."""
    most = min(cpu_cores(), MOST_THREADS) if jax.default_backend() == "cpu" else 1
    count = max(min(len(waiting) // (2 * rows), len(waiting) // FEW, most), 1)
    return [waiting[i::count] for i in range(count)]


def _side_by_side(run: Callable[..., Any], jobs: list[tuple[Any, Any]]) -> list[Any]:
    if len(jobs) == 1:
        return [run(*jobs[0])]
    with ThreadPool(len(jobs)) as threads:  # unlike an executor, it lets Ctrl-C through at once
        return threads.starmap(run, jobs)
