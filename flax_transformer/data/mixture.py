"""Several corpora in one run: their directions, how often each is drawn, and what scores them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from flax_transformer.data.corpus import Corpus, Positions
from flax_transformer.data.directions import directions_of, turned
from flax_transformer.data.splitting import Split
from flax_transformer.data.store import Store
from flax_transformer.data.summary import Direction, Pair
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
    counts = np.diff([round(sum(sizes) * it / sums[-1]) for it in sums]).tolist()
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
        parts = zip(self.orders, self.draws, strict=True)
        drawn = [order[(epoch * count + np.arange(count)) % len(order)] for order, count in parts]
        return np.concatenate(drawn)


class ValidationSet(NamedTuple):
    name: str
    direction: Direction
    pairs: list[Pair]


def validation_sets(split: Split) -> list[ValidationSet]:
    """One for each --valid, or else for each corpus; with --both-ways, two."""
    whole = split.whole.validated
    directions = directions_of(split.whole)[: len(whole.parts)]
    if split.given:
        stores = split.given.stores
        found = [
            (store, _scored_as(stores, at, whole, directions), list(split.given.only(at)))
            for at, store in enumerate(stores)
        ]
    elif len(directions) == 1:
        found = [(whole.stores[0], directions[0], split.valid)]
    else:
        held = zip(whole.parts, whole.in_parts(split.held), strict=True)
        distinct = (list(dict.fromkeys(part.take(positions))) for part, positions in held)
        found = list(zip(whole.stores, directions, distinct, strict=True))

    sets = []
    for store, direction, pairs in found:
        # Without its folders, since a run may be resumed from anywhere.
        name = re.sub(r"[^,]*[/\\](?=[^,])", "", store.layout.name)
        sets.append(ValidationSet(name, direction, pairs))
        if whole.config.both_ways:
            sets.append(ValidationSet(name, direction.back, turned(pairs)))
    return _named_apart([each for each in sets if each.pairs])


def _scored_as(
    valid: Sequence[Store], place: int, corpus: Corpus, directions: Sequence[Direction]
) -> Direction:
    """The direction of one --valid: by the languages that it names, or else by its place."""
    if not corpus.config.is_mixture:
        return directions[0]
    store, named = valid[place], valid[place].layout.direction
    fitting: dict[int, Direction] = {}  # by the number of the corpus
    for number, (own, direction) in enumerate(zip(corpus.stores, directions, strict=True)):
        spellings = own.layout.direction, direction.standard()
        if not named.name or not direction.name or named in spellings:
            fitting[number] = direction
        elif corpus.config.both_ways and named.back in spellings:
            fitting[number] = direction.back

    trained = ", ".join(dict.fromkeys(str(each.name) for each in directions))
    if not fitting:
        raise InputError(
            f"--valid {store.layout.name} is {named.name}, but the corpora are {trained}; swap "
            "its sides, correct --languages, or leave it out"
        )
    in_order = len(valid) == len(directions) and place in fitting
    if len(set(fitting.values())) > 1 and not in_order:
        raise InputError(
            f"--valid {store.layout.name} could be for more than one of {trained}; name its "
            "languages, as in valid.en,valid.de, or give one --valid for every --data, in order"
        )
    return fitting[place if in_order else min(fitting)]


def _named_apart(sets: Sequence[ValidationSet]) -> list[ValidationSet]:
    """By its direction if that is enough; or else also by its file, and then by its number."""
    directions = Counter(each.direction for each in sets)
    names = [
        " ".join(filter(None, [direction.name, name]))
        if directions[direction] > 1
        else direction.name or name
        for name, direction, _ in sets
    ]
    return [
        each._replace(name=f"{name} ({number})" if names.count(name) > 1 else name)
        for number, (each, name) in enumerate(zip(sets, names, strict=True), 1)
    ]
