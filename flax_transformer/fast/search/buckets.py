"""Searching many sentences: a bucket for each width, in few shapes so that compiles are few."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

import jax

from flax_transformer.config import ModelConfig, SearchConfig
from flax_transformer.decoding.bans import Bans
from flax_transformer.decoding.hypothesis import Hypothesis
from flax_transformer.decoding.widths import bucket_width
from flax_transformer.devices.hardware import Hardware, detect, without_tf32
from flax_transformer.devices.memory import check_fits
from flax_transformer.fast.model import FastPaths, FastTransformer, transposed_weights
from flax_transformer.fast.search.continuous import Query, SearchShape, search_continuously
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params

FEW = 16  # sentences; so few are not worth a compile of their own, and join a wider bucket
USUAL_ROOM = 0.75  # of `output_ratio` × the width
MOST_THREADS = 4
CPU_SLOTS, GPU_SLOTS = 4096, 32_768  # for the sources of a greedy batch
MEMORY_SHARE = 0.25  # of the device's, for all searches at once
MOST_COPIED = 2e9  # bytes of weights; a larger model is not copied, to spare the memory
CPU_ROWS = 64  # of a greedy batch; more multiply no faster


@without_tf32()
def search_all(
    model: Transformer,
    params: Params,
    sources: Sequence[Sequence[int]],
    search: SearchConfig,
    width: int | None = None,
    seeds: Sequence[int] = (),
    banned: Sequence[Collection[int]] = (),
) -> list[list[Hypothesis]]:
    """Each source's best hypotheses, in order. A `width` puts all of them in one bucket.

    Each source may have its own `banned` ids, and for sampling its own seed.
    """
    if not sources:
        return []
    config, hardware, penalty = model.config, detect(), float(search.length_penalty)
    fast = search_model(hardware, model, search, len(sources), params)
    params = jax.device_put(params)
    if fast.fast.transposed:
        params = transposed_weights(fast, params)
    results: dict[int, list[Hypothesis]] = {}

    def limit(source_length: int) -> int:
        if search.has_one_limit:
            return search.greedy_limit(config)
        return search.output_limit(config, source_length)

    def run(shape: SearchShape, share: list[int]) -> None:
        found = search_continuously(fast, params, [queries[i] for i in share], shape, penalty)
        results.update((i, it) for i, it in zip(share, found, strict=True) if it is not None)

    def attempt(waiting: list[int], columns: int, room: int) -> list[int]:
        """Search for these sources, and return those that need more room."""
        shape = search_shape(hardware, config, search, len(waiting), columns, room)
        fitting = _rows_that_fit(hardware, config, columns, room, search.beam) // shape.rows
        count = min(len(waiting) // max(2 * shape.rows, FEW), _threads(hardware), fitting)
        if count <= 1:
            run(shape, waiting)
        else:
            with ThreadPool(count) as threads:  # unlike an executor, it lets Ctrl-C through at once
                threads.map(partial(run, shape), [waiting[i::count] for i in range(count)])
        return [i for i in waiting if i not in results]

    queries, by_width, longest = [], defaultdict(list), max(map(len, sources))
    if width and longest > width:
        width = bucket_width(longest, config)
    for i, ids in enumerate(sources):
        seed, bans = seeds[i] if seeds else 0, banned[i] if banned else ()
        queries.append(Query(ids, limit(len(ids)), seed, bans))
        by_width[width or bucket_width(len(ids), config)].append(i)

    waiting: list[int] = []
    widest = max(by_width)
    check_fits(row_bytes(config, widest, limit(widest), search.beam), "lower --beam")
    # Attention's cost grows with the room for a translation, so most sentences get less than
    # their limit. The few that run out of room start again in the next bucket.
    for columns in sorted(by_width):
        waiting += by_width[columns]
        rows = batch_rows(hardware, len(waiting), columns, search)
        if columns < widest and len(waiting) > max(rows / 2, FEW):
            usual = math.ceil(USUAL_ROOM * search.output_ratio * columns)
            waiting = attempt(waiting, columns, min(limit(columns), usual))
    ample = search.output_limit(config, widest)
    if len(waiting) > FEW and limit(widest) > 2 * ample:
        waiting = attempt(waiting, widest, ample)
    if waiting:
        attempt(waiting, widest, limit(widest))
    return [results[i] for i in range(len(sources))]


def search_model(
    hardware: Hardware, model: Transformer, search: SearchConfig, sentences: int, params: Params
) -> FastTransformer:
    """The model in the search's precision. On a CPU a long search repays a copy of the kernels."""
    narrow = hardware.precision(search.precision) == "bf16"
    rounded = hardware.rounds_products(search.precision)
    size = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(params))
    fits = size < min(MEMORY_SHARE * hardware.memory, MOST_COPIED)
    transposed = rounded or (hardware.on_cpu and sentences > FEW and fits)
    fast = FastPaths(bf16_products=rounded, transposed=transposed, barriers=not hardware.on_cpu)
    return FastTransformer(model.config, hardware.dtype("bf16") if narrow else model.dtype, fast)


def search_shape(
    hardware: Hardware,
    config: ModelConfig,
    search: SearchConfig,
    sentences: int,
    width: int,
    room: int,
) -> SearchShape:
    """For so many sources of up to `width` tokens, with `room` for each translation."""
    fitting = _rows_that_fit(hardware, config, width, room, search.beam) // _threads(hardware)
    rows = max(min(batch_rows(hardware, sentences, width, search), fitting), 1)
    return SearchShape(
        rows, width, room, search.beam, search.n_best, search.sampling, Bans.of(search)
    )


def batch_rows(hardware: Hardware, sentences: int, width: int, search: SearchConfig) -> int:
    """More rows multiply faster, but idle for longer while the batch drains."""
    most = min(CPU_SLOTS // width, CPU_ROWS) if hardware.on_cpu else GPU_SLOTS // width
    most //= math.ceil(math.sqrt(search.beam))
    most //= math.ceil(search.beam / 8)  # a row's attention grows with the square of the beam
    if hardware.on_cpu and sentences > FEW:
        needed = max(2 ** math.ceil(math.log2(sentences / 8)), FEW)
    else:
        needed = 4 ** math.ceil(math.log2(sentences) / 2)
    return min(search.batch_size or max(most, 1), needed)


def row_bytes(config: ModelConfig, width: int, room: int, beam: int) -> int:
    """About what one sentence's search holds: its cache, and one step's scores and logits."""
    slots = room * beam
    cache = 2 * config.decoder_layers * config.num_heads * config.head_width * (width + slots)
    scores = config.num_heads * (beam * slots + width**2)
    return 4 * (cache + 3 * scores + 3 * beam * config.num_outputs)


def _rows_that_fit(
    hardware: Hardware, config: ModelConfig, width: int, room: int, beam: int
) -> int:
    return int(MEMORY_SHARE * hardware.memory) // row_bytes(config, width, room, beam)


def _threads(hardware: Hardware) -> int:
    """A step's products are too small to keep a CPU's cores busy, so batches run side by side."""
    return min(hardware.cores, MOST_THREADS) if hardware.on_cpu else 1
