"""A corpus: the pairs of one or more sources, less those that the filters drop."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt8

from flax_transformer.config import DataConfig
from flax_transformer.data.readers.sources import has_scheme
from flax_transformer.data.store import BLOCK, Store, open_store
from flax_transformer.data.summary import FIRST_PLACES, Direction, Drop, Dropped, Pair, Summary
from flax_transformer.errors import InputError

Positions = Int[np.ndarray, " count"]
Source = str | Path | Iterable

KEPT, HELD_OUT = 0, 1
STATUS = {reason: number for number, reason in enumerate(Drop, HELD_OUT + 1)}


@dataclass(frozen=True, eq=False)
class Corpus:
    """Pairs on disk. A pair's position is its place among those kept, from 0."""

    stores: Sequence[Store]
    status: UInt8[np.ndarray, " stored"]  # of each stored pair: kept, held out, or why dropped
    builtins: Sequence[str]  # their names, if the corpus is made of built-in ones alone
    config: DataConfig
    num_train_only: int = 0  # this many of the last sources give no validation pairs

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_kept))

    def __iter__(self) -> Iterator[Pair]:
        for store, records in self._blocks():
            yield from store.pairs(records)

    def entries(self) -> Iterator[tuple[int, Drop | None, Pair]]:
        """All that was read from one source, in order: its line, why it was dropped, and itself."""
        (store,), reasons = self.stores, {status: reason for reason, status in STATUS.items()}

        def stored() -> Iterator[tuple[int, Drop | None, Pair]]:
            for start in range(0, len(store), BLOCK):
                records = store.records(start, BLOCK)
                why = map(reasons.get, self.status[start : start + BLOCK].tolist())
                yield from zip(records["number"].tolist(), why, store.pairs(records), strict=True)

        return heapq.merge(stored(), store.dropped(), key=lambda entry: entry[0])

    def sample(self, count: int) -> list[Pair]:
        """At most `count` pairs, in order and spread over the corpus; always the same ones."""
        return self.take(spread(len(self), count))

    def take(self, positions: Positions) -> list[Pair]:
        """The pairs at these rising positions."""
        return [pair for store, records in self._at(positions) for pair in store.pairs(records)]

    def without(self, positions: Positions, reason: Drop | None = None) -> "Corpus":
        """The other pairs. Given a reason, the summary counts these as dropped."""
        kept = np.full(len(self), KEPT, np.uint8)
        kept[positions] = STATUS[reason] if reason else HELD_OUT
        status = self.status.copy()
        status[self._is_kept] = kept
        return replace(self, status=status)

    def only(self, index: int) -> "Corpus":
        """The pairs of one source."""
        return self._sources(index, index + 1)

    @property
    def validated(self) -> "Corpus":
        """The sources that may give validation pairs. Their pairs keep their positions."""
        return self._sources(0, len(self.stores) - self.num_train_only)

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
    def summary(self) -> Summary:
        drops: dict[Drop, Dropped] = {}
        for index, store in enumerate(self.stores):
            for reason, dropped in [*store.drops.items(), *self.only(index)._filtered()]:
                drops[reason] = drops.get(reason, Dropped()) + dropped
        kept = int(np.count_nonzero(self.status <= HELD_OUT))
        return Summary(tuple(store.layout for store in self.stores), kept, drops)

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

    @cached_property
    def _is_kept(self) -> Bool[np.ndarray, " stored"]:
        return self.status == KEPT

    def _sources(self, first: int, last: int) -> "Corpus":
        starts = list(accumulate(map(len, self.stores), initial=0))
        status = self.status[starts[first] : starts[last]]
        return replace(self, stores=self.stores[first:last], status=status, num_train_only=0)

    def _filtered(self) -> Iterator[tuple[Drop, Dropped]]:
        """What the filters have dropped from a corpus of one source."""
        (store,) = self.stores
        for reason, status in STATUS.items():
            if len(found := np.flatnonzero(self.status == status)):
                numbers = [store.records(at, 1)["number"][0] for at in found[:FIRST_PLACES]]
                yield reason, Dropped(len(found), store.places(numbers))

    def _blocks(self) -> Iterator[tuple[Store, np.ndarray]]:
        stored = 0
        for store in self.stores:
            for start in range(0, len(store), BLOCK):
                records = store.records(start, BLOCK)
                yield store, records[self._is_kept[stored : stored + len(records)]]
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
    sources: Sequence[Source],
    config: DataConfig,
    held_out: bool = False,
    train_only: Sequence[Source] = (),
    direction: Direction | None = None,
) -> Corpus:
    """Read each source into the cache, unless it is there, and apply the filters.

    `held_out` is for pairs to score on: a built-in corpus then gives the pairs that training never
    sees, and untranslated copies stay. Columns that name the languages of `direction` are read in
    its order.
    """
    if not sources:
        raise InputError("no corpus was given; name one with --data")
    sources = [*sources, *train_only]
    stores = [open_store(source, config, held_out, direction) for source in sources]
    names = [str(it).removeprefix("builtin:") for it in sources if has_scheme(it, "builtin")]
    builtins = names if len(names) == len(stores) else []
    status = np.full(sum(map(len, stores)), KEPT, np.uint8)
    corpus = Corpus(stores, status, builtins, config, len(train_only))
    if not all(map(len, stores)):
        raise _no_pairs(min(stores, key=len).layout.name, corpus.summary)

    if not (config.keep_copies or held_out):
        corpus = corpus.without(_copies(corpus), Drop.COPY)
    if config.max_length_ratio:
        corpus = corpus.without(_lopsided(corpus, config.max_length_ratio), Drop.LOPSIDED)
    if config.drop_duplicates:
        corpus = corpus.without(repeats(corpus.whole_column("hashes")), Drop.DUPLICATE)
    if not len(corpus):
        raise _no_pairs("after filtering, the corpus", corpus.summary)
    return corpus


def repeats(rows: np.ndarray) -> Positions:
    """The rows that equal an earlier one."""
    order = np.lexsort(rows.T)  # stable, so the first of equal rows stays first
    is_repeat = (rows[order[1:]] == rows[order[:-1]]).all(axis=1)
    return np.sort(order[1:][is_repeat])


def spread(total: int, count: int) -> Positions:
    """A random position in each of `count` equal stretches, so no pattern in a file biases it."""
    if count >= total:
        return np.arange(total)
    edges = np.arange(count + 1) * total // max(count, 1)
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])


def _is_monolingual(corpus: Corpus, index: int) -> bool:
    """Whether both sides of a source are said to be in one language, as in grammar correction."""
    layout, given = corpus.stores[index].layout, corpus.config.languages or []
    stated = Direction(*given[index].split(":")) if index < len(given) else layout.direction
    source, target = stated.standard()
    return layout.name == "builtin:copy" or (source is not None and source == target)


def _copies(corpus: Corpus) -> Positions:
    is_copy = [
        corpus.only(index).whole_column("is_copy") & (not _is_monolingual(corpus, index))
        for index in range(len(corpus.stores))
    ]
    return np.flatnonzero(np.concatenate(is_copy))


def _lopsided(corpus: Corpus, ratio: float) -> Positions:
    """Lengths are UTF-8 bytes: unlike words or characters, they are alike across scripts."""
    return corpus.where("sizes", lambda sizes: sizes.max(1) > ratio * sizes.min(1))


def _no_pairs(name: str, summary: Summary) -> InputError:
    advice = f"{name} holds no usable pairs; {summary.remedy()}"
    return InputError("\n".join([advice, *summary.lines()]))
