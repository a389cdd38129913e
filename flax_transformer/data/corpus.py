"""A corpus: the pairs of one or more sources, filtered as the user asked."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from flax_transformer.config import DataConfig
from flax_transformer.data import checks
from flax_transformer.data.readers.aligned import ALIGNED
from flax_transformer.data.readers.sources import has_scheme
from flax_transformer.data.store import BLOCK, Store, open_store
from flax_transformer.data.summary import FIRST_PLACES, Drop, Dropped, Pair, Summary
from flax_transformer.errors import InputError, warn

Positions = Int[np.ndarray, " count"]

SAMPLED = 2000  # pairs whose content is checked
ALARMING_SHARE = 0.25  # of pairs dropped: more likely a misread file than a noisy one


@dataclass(frozen=True, eq=False)
class Corpus:
    """Pairs on disk. A pair's position is its place among those kept, from 0."""

    stores: Sequence[Store]
    summary: Summary
    keep: Bool[np.ndarray, " stored"]
    builtins: Sequence[str]  # their names, if the corpus is made of built-in ones alone
    config: DataConfig

    def __len__(self) -> int:
        return int(np.count_nonzero(self.keep))

    def __iter__(self) -> Iterator[Pair]:
        for store, records in self._blocks():
            yield from store.pairs(records)

    def sample(self, count: int) -> list[Pair]:
        """At most `count` pairs, in order and spread over the corpus; always the same ones."""
        return self.take(spread(len(self), count))

    def take(self, positions: Positions) -> list[Pair]:
        """The pairs at these rising positions."""
        return [pair for store, records in self._at(positions) for pair in store.pairs(records)]

    def without(self, positions: Positions, reason: str | None = None) -> "Corpus":
        """The other pairs. Given a reason, the summary counts these as dropped."""
        remaining = np.ones(len(self), bool)
        remaining[positions] = False
        keep = self.keep.copy()
        keep[self.keep] = remaining
        summary = self.summary
        if reason:
            first = self._at(positions[:FIRST_PLACES])
            places = (at for store, records in first for at in store.places(records["number"]))
            summary = summary.dropping(reason, Dropped(len(positions), tuple(places)))
        return replace(self, summary=summary, keep=keep)

    def only(self, index: int) -> "Corpus":
        """The pairs of one source. The summary stays that of all."""
        store, start = self.stores[index], sum(map(len, self.stores[:index]))
        return replace(self, stores=[store], keep=self.keep[start : start + len(store)])

    @property
    def parts(self) -> list["Corpus"]:
        """In a mixture, each source alone; or else all of them as one."""
        return list(map(self.only, range(len(self.stores)))) if self.config.is_mixture else [self]

    def in_parts(self, positions: Positions) -> list[Positions]:
        """For each part, those of these positions that lie in it, counted from its start."""
        edges = pairwise(accumulate(map(len, self.parts), initial=0))
        return [positions[(low <= positions) & (positions < high)] - low for low, high in edges]

    def column(self, name: str) -> Iterator[np.ndarray]:
        """One field of every pair's record, a block at a time."""
        return (records[name].copy() for _, records in self._blocks())

    def whole_column(self, name: str) -> np.ndarray:
        return np.concatenate(list(self.column(name)))

    def column_at(self, name: str, positions: Positions) -> np.ndarray:
        return np.concatenate([records[name] for _, records in self._at(positions)])

    def where(self, name: str, test: Callable[[np.ndarray], np.ndarray]) -> Positions:
        return np.flatnonzero(np.concatenate([test(block) for block in self.column(name)]))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the pairs and their order, and on nothing else."""
        digest = hashlib.sha256()
        for hashes in self.column("hashes"):
            digest.update(hashes.tobytes())
        return digest.hexdigest()

    @cached_property
    def text_bytes(self) -> int:
        return sum(int(sizes.sum()) for sizes in self.column("sizes"))

    def _blocks(self) -> Iterator[tuple[Store, np.ndarray]]:
        stored = 0
        for store in self.stores:
            for start in range(0, len(store), BLOCK):
                records = store.records(start, BLOCK)
                yield store, records[self.keep[stored : stored + len(records)]]
                stored += len(records)

    def _at(self, positions: Positions) -> Iterator[tuple[Store, np.ndarray]]:
        start = 0
        for store, records in self._blocks():
            low, high = np.searchsorted(positions, [start, start + len(records)])
            yield store, records[positions[low:high] - start]
            if high == len(positions):
                return
            start += len(records)


def open_corpus(
    sources: Sequence[str | Path | Iterable], config: DataConfig, held_out: bool = False
) -> Corpus:
    """Read each source into the cache, unless it is there, and apply the filters asked for.

    With `held_out`, a built-in corpus gives the pairs that training never sees.
    """
    if not sources:
        raise InputError("no corpus was given; name one with --data")
    stores = [open_store(source, config, held_out) for source in sources]
    drops: dict[str, Dropped] = {}
    for store in stores:
        for reason, dropped in store.drops.items():
            drops[reason] = drops.get(reason, Dropped()) + dropped
    kept = sum(map(len, stores))
    layouts = tuple(store.layout for store in stores)
    summary = Summary(layouts, kept + sum(it.count for it in drops.values()), kept, drops)
    names = [str(it).removeprefix("builtin:") for it in sources if has_scheme(it, "builtin")]
    builtins = names if len(names) == len(stores) else []
    corpus = Corpus(stores, summary, np.ones(kept, bool), builtins, config)
    named = all(all(layout.languages) for layout in layouts)
    directed = config.languages or (config.is_mixture and named)  # then directions may differ
    for index, store in enumerate(stores):
        for warning in store.warnings:
            warn(warning)
        if not directed:
            checks.warn_if_reversed(stores[0], store)
        if store.layout.format == ALIGNED and not config.as_text:
            checks.refuse_markup(store.layout.name, corpus.only(index).sample(SAMPLED))
    if kept and summary.read - kept > ALARMING_SHARE * summary.read:
        reasons = ", ".join(f"{reason} ({each.where()})" for reason, each in drops.items())
        warn(f"{summary.read - kept:,} of {summary.read:,} pairs are unusable: {reasons}")
    if config.max_length_ratio and len(corpus):
        corpus = corpus.without(_lopsided(corpus, config.max_length_ratio), Drop.LOPSIDED)
    if config.drop_duplicates and len(corpus):
        corpus = corpus.without(_duplicates(corpus), Drop.DUPLICATE)
    for store in stores:
        if not len(store):
            raise _no_pairs(store.layout.name, corpus.summary)
    if not len(corpus):
        raise _no_pairs("after filtering, the corpus", corpus.summary)
    checks.warn_of_markers(corpus.sample(SAMPLED), lambda: corpus.whole_column("hashes"))
    return corpus


def _no_pairs(name: str, summary: Summary) -> InputError:
    advice = f"{name} holds no usable pairs; check the file, --columns and the filters"
    return InputError("\n".join([advice, *summary.lines()]))


def _lopsided(corpus: Corpus, ratio: float) -> Positions:
    """Lengths are UTF-8 bytes: unlike words or characters, they are alike across scripts."""
    return corpus.where("sizes", lambda sizes: sizes.max(1) > ratio * sizes.min(1))


def _duplicates(corpus: Corpus) -> Positions:
    hashes = corpus.whole_column("hashes")
    order = np.lexsort(hashes.T)  # stable, so the first of equal pairs stays first
    repeats = (hashes[order[1:]] == hashes[order[:-1]]).all(axis=1)
    return np.sort(order[1:][repeats])


def spread(total: int, count: int) -> Positions:
    """One position from each of `count` equal stretches: even, yet in step with no pattern."""
    if count >= total:
        return np.arange(total)
    edges = np.arange(count + 1) * total // max(count, 1)
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])
