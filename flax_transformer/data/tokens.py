"""A corpus as token ids: written once, then memory-mapped."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
from jaxtyping import Int

from flax_transformer.data.cache import cache_key, cached, map_array
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.progress import progress
from flax_transformer.data.summary import FIRST_PLACES, Dropped, Pair
from flax_transformer.data.tokenizer import Tokenizer, tokenizer_digest

Ids = Int[np.ndarray, " length"]

CHUNK_CHARACTERS = 400_000  # tokenized in one call, over all cores


@dataclass(frozen=True, eq=False)
class TokenizedPairs:
    """Each pair's source ids and then its label ids, end to end in one flat array."""

    ids: Int[np.ndarray, " tokens"]
    starts: Int[np.ndarray, " pairs"]
    lengths: Int[np.ndarray, "pairs 2"]
    too_long: Dropped = field(default_factory=Dropped)

    @classmethod
    def from_ids(cls, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> "TokenizedPairs":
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


def tokenize(corpus: Corpus, tokenizer: Tokenizer, max_length: int) -> TokenizedPairs:
    """The corpus's ids. A pair with a side over `max_length` tokens is dropped, never cut."""
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32
    key = cache_key(corpus.fingerprint, tokenizer_digest(tokenizer), max_length)
    folder = cached("tokens", key, lambda into: _write(into, corpus, tokenizer, max_length, dtype))
    count, first = json.loads((folder / "too_long.json").read_text())
    return TokenizedPairs(
        map_array(folder / "ids.bin", dtype),
        map_array(folder / "starts.bin", np.int64),
        map_array(folder / "lengths.bin", np.int32).reshape(-1, 2),
        corpus.as_dropped(count, np.array(first, np.int64)),
    )


def _write(
    folder: Path, corpus: Corpus, tokenizer: Tokenizer, max_length: int, dtype: type
) -> None:
    position = written = too_long = 0
    first: list[int] = []
    with (
        (folder / "ids.bin").open("wb") as ids,
        (folder / "starts.bin").open("wb") as starts,
        (folder / "lengths.bin").open("wb") as lengths,
        progress("tokenizing", len(corpus), "pairs") as advance,
    ):
        for chunk in _chunks(corpus):
            sources = tokenizer.encode([source for source, _ in chunk])
            labels = tokenizer.encode([target for _, target in chunk], target=True)
            fitting = []
            for pair in zip(sources, labels, strict=True):
                if len(pair[0]) <= max_length and len(pair[1]) <= max_length:
                    fitting.append(pair)
                else:
                    too_long += 1
                    if too_long <= FIRST_PLACES:
                        first.append(position)
                position += 1
            block = TokenizedPairs.from_ids(fitting)
            ids.write(block.ids.astype(dtype).tobytes())
            starts.write((block.starts + written).tobytes())
            lengths.write(block.lengths.tobytes())
            written += len(block.ids)
            advance(len(chunk))
    (folder / "too_long.json").write_text(json.dumps([too_long, first]))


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
