"""A corpus as token ids: written once, then memory-mapped."""

import bisect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from flax_transformer.data.cache import cache_key, cached, folder_digest, map_array
from flax_transformer.data.corpus import Corpus, Positions
from flax_transformer.data.directions import turned
from flax_transformer.data.progress import progress
from flax_transformer.data.splitting import Split, restored
from flax_transformer.data.summary import Drop, Pair
from flax_transformer.data.tokenizing.tokenizer import Tokenizer

Ids = NDArray[np.integer]

CHUNK_CHARACTERS = 400_000  # tokenized in one call, over all cores


@dataclass(frozen=True, eq=False)
class TokenizedPairs:
    """Each pair's source ids and then its label ids, end to end in one flat array."""

    ids: Ids
    starts: Positions
    lengths: NDArray[np.integer]  # [pairs, 2]
    skipped: Positions = field(default_factory=lambda: np.zeros(0, np.int64))  # those too long

    @classmethod
    def from_ids(cls, pairs: Sequence[tuple[Collection[int], Collection[int]]]) -> "TokenizedPairs":
        sides = list(chain.from_iterable(pairs))
        lengths = np.fromiter(map(len, sides), np.int32).reshape(-1, 2)
        sizes = lengths.sum(axis=1, dtype=np.int64)
        ids = np.fromiter(chain.from_iterable(sides), np.int32, int(sizes.sum()))
        return cls(ids, np.cumsum(sizes) - sizes, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        start = int(self.starts[index])
        source, labels = self.lengths[index].tolist()
        both = self.ids[start : start + source + labels].astype(np.int32)
        return both[:source], both[source:]

    def gather(self, indices: Positions) -> Ids:
        """The ids of these pairs, end to end. Much faster than asking for one pair at a time."""
        slots = ranges(self.starts[indices], self.lengths[indices].sum(axis=1))
        # A varied pair may be longer than the one that it replaces, and so reach past the end.
        return self.ids.take(slots, mode="clip").astype(np.int32)

    def in_epoch(self, epoch: int) -> "TokenizedPairs":
        """The pairs as this epoch shows them. Only varied ones change, never in length."""
        return self


def ranges(starts: Positions, sizes: Positions) -> np.ndarray:
    """`arange(start, start + size)` for each start and size, end to end."""
    before = np.cumsum(sizes) - sizes
    return np.repeat(starts - before, sizes) + np.arange(sizes.sum())


@dataclass(frozen=True, eq=False)
class JoinedPairs(TokenizedPairs):
    """The pairs of several parts, one part after another. The ids stay with the parts."""

    parts: Sequence[TokenizedPairs] = ()
    firsts: Sequence[int] = ()  # the index of each part's first pair

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        part = bisect.bisect(self.firsts, index) - 1
        return self.parts[part][index - self.firsts[part]]

    def gather(self, indices: Positions) -> Ids:
        part_of_pair = np.searchsorted(self.firsts, indices, side="right") - 1
        part_of_token = np.repeat(part_of_pair, self.lengths[indices].sum(axis=1))
        ids = np.empty(len(part_of_token), np.int32)
        for number, (part, first) in enumerate(zip(self.parts, self.firsts, strict=True)):
            ids[part_of_token == number] = part.gather(indices[part_of_pair == number] - first)
        return ids

    def in_epoch(self, epoch: int) -> "JoinedPairs":
        return replace(self, parts=[part.in_epoch(epoch) for part in self.parts])


def joined(parts: Sequence[TokenizedPairs]) -> TokenizedPairs:
    if len(parts) == 1:
        return parts[0]
    nothing, lengths = np.zeros(0, np.int64), np.concatenate([part.lengths for part in parts])
    firsts = list(accumulate(map(len, parts[:-1]), initial=0))
    return JoinedPairs(nothing, nothing, lengths, parts=parts, firsts=firsts)


def tokenize(
    corpus: Corpus, tokenizer: Tokenizer, max_length: int, backwards: bool = False
) -> TokenizedPairs:
    """`encode_pairs` for a whole corpus, by way of the cache. `backwards` swaps the sides."""
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32
    with TemporaryDirectory() as saved:
        tokenizer.save(Path(saved))
        key = cache_key(corpus.fingerprint, folder_digest(Path(saved)), max_length, backwards)

    def write(folder: Path) -> None:
        position = written = 0
        with (
            (folder / "ids.bin").open("wb") as ids,
            (folder / "starts.bin").open("wb") as starts,
            (folder / "lengths.bin").open("wb") as lengths,
            (folder / "skipped.bin").open("wb") as skipped,
            progress("tokenizing", len(corpus), "pairs") as advance,
        ):
            for chunk in _chunks(corpus):
                block = encode_pairs(turned(chunk) if backwards else chunk, tokenizer, max_length)
                skipped.write((block.skipped + position).tobytes())
                ids.write(block.ids.astype(dtype).tobytes())
                starts.write((block.starts + written).tobytes())
                lengths.write(block.lengths.tobytes())
                written += len(block.ids)
                position += len(chunk)
                advance(len(chunk))

    folder = cached("tokens", key, write)
    return TokenizedPairs(
        map_array(folder / "ids.bin", dtype),
        map_array(folder / "starts.bin", np.int64),
        map_array(folder / "lengths.bin", np.int32).reshape(-1, 2),
        map_array(folder / "skipped.bin", np.int64),
    )


def usable_pairs(split: Split, skipped: Positions, tokenizer: Tokenizer, limit: int) -> Corpus:
    """The training pairs but the `skipped`, and any that were held out and are not too long.

    Its summary is the final account, the same whichever pairs were held out.
    """
    held = encode_pairs(split.whole.take(split.held), tokenizer, limit)
    too_long = np.union1d(restored(skipped, split.held), split.held[held.skipped])
    return split.whole.without(too_long, Drop.TOO_LONG)


def encode_pairs(pairs: Sequence[Pair], tokenizer: Tokenizer, max_length: int) -> TokenizedPairs:
    """The ids of the pairs with no side over `max_length` tokens. The others are never cut."""
    sources = tokenizer.encode([source for source, _ in pairs])
    labels = tokenizer.encode([target for _, target in pairs], target=True)
    both = list(zip(sources, labels, strict=True))
    fits = [len(source) <= max_length and len(label) <= max_length for source, label in both]
    skipped = np.flatnonzero(np.logical_not(fits))
    return replace(TokenizedPairs.from_ids(list(compress(both, fits))), skipped=skipped)


def _chunks(corpus: Corpus) -> Iterator[list[Pair]]:
    chunk, characters = [], 0
    for pair in corpus:
        chunk.append(pair)
        characters += len(pair[0]) + len(pair[1])
        if characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
