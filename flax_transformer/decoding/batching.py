"""Searching many sentences: sorted by length, in a few fixed shapes so that compiles are few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from flax_transformer.decoding.search import beam_search, greedy_search
from flax_transformer.errors import InputError
from flax_transformer.model import Transformer

NARROWEST = 16


@dataclass(frozen=True)
class SearchConfig:
    beam: int = 4
    n_best: int = 1
    length_penalty: float = 1.0
    batch_size: int | None = None  # by default, as many as suit the length and the device
    cut_short: bool = False  # hold greedy search to beam search's tighter limit, to save time

    def __post_init__(self) -> None:
        for name in ("beam", "n_best", "batch_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.n_best > self.beam:
            raise InputError(f"--n-best {self.n_best} needs a --beam of at least {self.n_best}")
        if not 0 <= self.length_penalty < math.inf:
            raise InputError(f"length_penalty must be 0 or more, not {self.length_penalty}")


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


def search_all(
    model: Transformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    search: SearchConfig,
    width: int | None = None,
) -> list[list[Hypothesis]]:
    """Each source's best hypotheses, in order. A `width` puts all batches in one shape."""
    waiting = sorted(range(len(sources)), key=lambda i: len(sources[i]))
    results: list[list[Hypothesis]] = [[] for _ in sources]
    while waiting:
        longest = max(len(sources[waiting[-1]]), NARROWEST)
        columns = width or min(1 << (longest - 1).bit_length(), model.config.max_length)
        rows = batch_rows(len(sources), columns, search.batch_size, search.beam)
        group = waiting[-rows:]
        del waiting[-rows:]
        found = _search_batch(model, params, [sources[i] for i in group], (rows, columns), search)
        for i, hypotheses in zip(group, found, strict=False):
            results[i] = hypotheses
    return results


def batch_rows(sentences: int, width: int, batch_size: int | None, beam: int = 1) -> int:
    slots = 1024 if jax.default_backend() == "cpu" else 8192
    slots //= math.ceil(beam / 8)  # a row's attention grows with the square of the beam
    next_power_of_4 = 4 ** math.ceil(math.log2(sentences) / 2)
    return min(batch_size or max(slots // width, 1), next_power_of_4)


def _search_batch(
    model: Transformer,
    params: dict[str, Any],
    sources: Sequence[Sequence[int]],
    shape: tuple[int, int],
    search: SearchConfig,
) -> list[list[Hypothesis]]:
    config = model.config

    def limit(source_length: int) -> int:
        fixed = search.beam == 1 and not search.cut_short
        return config.greedy_limit if fixed else config.output_limit(source_length)

    src, limits = np.full(shape, config.pad_id, np.int32), np.zeros(shape[0], np.int32)
    for row, ids in enumerate(sources):
        src[row, : len(ids)], limits[row] = ids, limit(len(ids))
    steps, penalty = limit(shape[1]), float(search.length_penalty)
    if search.beam == 1:
        found = greedy_search(model, params, src, limits, steps, penalty)
    else:
        found = beam_search(model, params, src, limits, steps, search.beam, search.n_best, penalty)
    return [
        [
            Hypothesis(ids[ids != config.pad_id].tolist(), float(score))
            for ids, score in zip(tokens, scores, strict=True)
            if score != -np.inf
        ]
        for tokens, scores in zip(*jax.device_get(found), strict=True)
    ]
