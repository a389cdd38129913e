"""A corpus: the pairs of one or more sources, less those that the filters drop."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from flax_transformer.config import DataConfig
from flax_transformer.data.readers.sources import has_scheme
from flax_transformer.data.store import HELD_OUT, KEPT, STATUS, Positions, Source, Store, open_store
from flax_transformer.data.summary import FIRST_PLACES, Direction, Drop, Pair, Place, Summary
from flax_transformer.errors import InputError


@dataclass(frozen=True, eq=False)
class Corpus:
    """Pairs on disk. A pair's position is its place among those kept, from 0."""

    stores: Sequence[Store]
    builtins: Sequence[str]  # their names, if the corpus is made of built-in ones alone
    config: DataConfig
    num_train_only: int = 0  # this many of the last sources give no validation pairs

    def __len__(self) -> int:
        return sum(map(len, self.stores))

    def __iter__(self) -> Iterator[Pair]:
        for store, records in self._blocks():
            yield from store.pairs(records)

    def entries(self) -> Iterator[tuple[int, Drop | None, Pair]]:
        """Every pair that was read, in order: its line, why it was dropped, and its texts."""
        reasons = {status: reason for reason, status in STATUS.items()}
        for store in self.stores:
            for records, status in store.blocks():
                why = map(reasons.get, status.tolist())
                yield from zip(records["number"].tolist(), why, store.pairs(records), strict=True)

    def sample(self, count: int) -> list[Pair]:
        """At most `count` pairs, in order and spread over the corpus; always the same ones."""
        return self.take(spread(len(self), count))

    def take(self, positions: Positions) -> list[Pair]:
        """The pairs at these rising positions."""
        return [pair for store, records in self._at(positions) for pair in store.pairs(records)]

    def without(self, positions: Positions, reason: Drop | None = None) -> "Corpus":
        """The other pairs. Given a reason, the summary counts these as dropped."""
        shares = zip(self.stores, _shared_out(positions, map(len, self.stores)), strict=True)
        return replace(self, stores=[store.without(own, reason) for store, own in shares])

    def only(self, index: int) -> "Corpus":
        """The pairs of one source."""
        return Corpus([self.stores[index]], self.builtins, self.config)

    @property
    def validated(self) -> "Corpus":
        """The sources that may give validation pairs. Their pairs keep their positions."""
        count = len(self.stores) - self.num_train_only
        return Corpus(self.stores[:count], self.builtins, self.config)

    @property
    def parts(self) -> list["Corpus"]:
        """In a mixture, each source alone; or else all of them as one."""
        return list(map(self.only, range(len(self.stores)))) if self.config.is_mixture else [self]

    def in_parts(self, positions: Positions) -> list[Positions]:
        """For each part, those of these positions that lie in it, counted from its start."""
        return _shared_out(positions, map(len, self.parts))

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
        dropped: dict[Drop, int] = {}
        first: dict[Drop, list[Place]] = defaultdict(list)
        for reason, status in STATUS.items():
            for store in (store for store in self.stores if status in store.status):
                found = np.flatnonzero(store.status == status)
                dropped[reason] = dropped.get(reason, 0) + len(found)
                numbers = store.numbers()[found[: FIRST_PLACES - len(first[reason])]].tolist()
                first[reason] += [Place(store.layout.name, store.layout.unit, n) for n in numbers]
        kept = sum(int(np.count_nonzero(store.status <= HELD_OUT)) for store in self.stores)
        return Summary([store.layout for store in self.stores], kept, dropped, first)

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
        for store in self.stores:
            for records, status in store.blocks():
                yield store, records[status == KEPT]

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
    corpus = Corpus(stores, names if len(names) == len(stores) else [], config, len(train_only))
    if not all(map(len, stores)):
        raise corpus.summary.refusal(f"{min(stores, key=len).layout.name} holds no usable pairs")

    if not (config.keep_copies or held_out):
        is_copy = np.concatenate([_copies(corpus, index) for index in range(len(stores))])
        corpus = corpus.without(np.flatnonzero(is_copy), Drop.COPY)
    if ratio := config.max_length_ratio:  # of bytes, which unlike words are alike across scripts
        lopsided = corpus.where("sizes", lambda sizes: sizes.max(1) > ratio * sizes.min(1))
        corpus = corpus.without(lopsided, Drop.LOPSIDED)
    if config.drop_duplicates:
        corpus = corpus.without(repeats(corpus.whole_column("hashes")), Drop.DUPLICATE)
    if not len(corpus):
        raise corpus.summary.refusal("after filtering, the corpus holds no usable pairs")
    return corpus


def check_enough_left(corpus: Corpus) -> None:
    """A source that loses most of its pairs is more likely misread than noisy."""
    for index, store in enumerate(corpus.stores):
        summary = corpus.only(index).summary
        kept = summary.kept + summary.dropped.get(Drop.DUPLICATE, 0)
        lost = summary.read - kept
        if store.layout.format == "TMX" and corpus.config.columns:
            lost -= summary.dropped.get(Drop.MISSING_COLUMN, 0)  # these are in other languages
        if lost > kept:
            raise summary.refusal(
                f"{store.layout.name} loses {lost:,} of its {summary.read:,} pairs",
                ". To train on only the rest, save them with "
                "`flax-transformer data SRC --dump > rest.jsonl`",
            )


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


def _shared_out(positions: Positions, sizes: Iterable[int]) -> list[Positions]:
    edges = pairwise(accumulate(sizes, initial=0))
    return [positions[(low <= positions) & (positions < high)] - low for low, high in edges]


def _copies(corpus: Corpus, index: int) -> np.ndarray:
    """Which pairs of a source are untranslated: none, if it has one language on both sides."""
    layout, given = corpus.stores[index].layout, corpus.config.languages or []
    stated = Direction(*given[index].split(":")) if index < len(given) else layout.direction
    source, target = stated.standard()
    is_monolingual = layout.name == "builtin:copy" or (source is not None and source == target)
    return corpus.only(index).whole_column("is_copy") & (not is_monolingual)
