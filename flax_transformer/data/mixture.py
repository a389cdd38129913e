"""Several corpora in one run: each in one direction or in both, and how often each is drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np

from flax_transformer.data.corpus import Corpus, Positions
from flax_transformer.data.directions import Direction, directions_of, turned
from flax_transformer.data.summary import Pair
from flax_transformer.errors import InputError


@dataclass(frozen=True)
class Part:
    """One corpus in one direction. A run with no option for a mixture has one part."""

    corpus: Corpus
    direction: Direction
    weight: float
    backwards: bool  # its targets serve as sources
    start: int  # the position of its first pair among all the training pairs

    @property
    def name(self) -> str:
        return ", ".join(store.layout.name for store in self.corpus.stores)

    def sample(self, count: int) -> list[Pair]:
        pairs = self.corpus.sample(count)
        return turned(pairs) if self.backwards else pairs


def parts_of(training: Corpus) -> list[Part]:
    config, corpora = training.config, training.parts
    sizes = list(map(len, corpora))
    weights = [each / max(config.weight) for each in config.weight] if config.weight else sizes
    starts = accumulate(sizes[:-1], initial=0)
    parts = [
        Part(corpus, direction.back if backwards else direction, weight, backwards, start)
        for corpus, direction, weight, start in zip(
            corpora, directions_of(training), weights, starts, strict=True
        )
        for backwards in ([False, True] if config.both_ways else [False])
    ]
    for part in parts:
        if not len(part.corpus):
            raise InputError(f"the filters leave no pair of {part.name}; leave that corpus out")
    return parts


def sample_of(parts: Sequence[Part], count: int) -> list[Pair]:
    """About `count` pairs in all: half by weight, and half evenly so that a small part counts."""
    total = sum(part.weight for part in parts)
    shares = [(part.weight / total + 1 / len(parts)) / 2 for part in parts]
    samples = (part.sample(math.ceil(count * it)) for part, it in zip(parts, shares, strict=True))
    return list(chain.from_iterable(samples))


def draws_of(parts: Sequence[Part], sizes: Sequence[int]) -> list[int]:
    """How many pairs of an epoch come from each part, if `sizes` of their pairs are usable.

    Weights share out the epoch, and leave its length as it is.
    """
    if not parts[0].corpus.config.weight:
        return list(sizes)
    sums = list(accumulate((part.weight for part in parts), initial=0.0))
    counts = [
        high - low for low, high in pairwise(round(sum(sizes) * it / sums[-1]) for it in sums)
    ]
    for part, count in zip(parts, counts, strict=True):
        if not count:
            raise InputError(
                f"the --weight of {part.name} gives it none of the {sum(sizes):,} pairs of an "
                "epoch; raise it, or leave that corpus out"
            )
    return counts


class Sampler:
    """Each epoch's pairs, as indices into the parts laid end to end.

    A part is shuffled once and read round and round, so no pair comes again before all have come.
    """

    def __init__(self, sizes: Sequence[int], draws: Sequence[int], seed: int) -> None:
        rng, edges = np.random.default_rng(seed), accumulate(sizes, initial=0)
        self.orders = [low + rng.permutation(high - low) for low, high in pairwise(edges)]
        self.draws = draws

    def __call__(self, epoch: int) -> Positions:
        return np.concatenate(
            [
                order[np.arange(epoch * count, (epoch + 1) * count) % len(order)]
                for order, count in zip(self.orders, self.draws, strict=True)
            ]
        )
