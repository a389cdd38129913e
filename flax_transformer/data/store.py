"""One source's pairs on disk, so that memory does not grow with the corpus."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np
from jaxtyping import Int

from flax_transformer.data.progress import progress
from flax_transformer.data.summary import (
    EMPTY_SIDE,
    FIRST_PLACES,
    NOT_TEXT,
    Dropped,
    Entry,
    Layout,
    Pair,
    Place,
)

# One for each kept pair: where its UTF-8 starts in text.bin, each side's size and hash, its line.
RECORD = np.dtype([("start", "<i8"), ("sizes", "<i4", 2), ("hashes", "<u8", 2), ("number", "<i8")])
BLOCK = 8192


def sentence_hash(utf8: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(utf8, digest_size=8).digest())


def write_store(folder: Path, entries: Iterable[Entry], layout: Layout) -> None:
    """Store a reader's pairs, less the white space around them, and count those dropped."""
    read = start = 0
    counts: Counter[str] = Counter()
    first: dict[str, list[int]] = defaultdict(list)
    block: list[tuple] = []
    with (
        (folder / "text.bin").open("wb") as text,
        (folder / "records.bin").open("wb") as records,
        progress("reading", None, "pairs") as advance,
    ):
        for number, pair in entries:
            read += 1
            sides = pair if isinstance(pair, str) else _encoded(pair)
            if isinstance(sides, str):
                counts[sides] += 1
                if counts[sides] <= FIRST_PLACES:
                    first[sides].append(number)
                continue
            source, target = sides
            hashes = sentence_hash(source), sentence_hash(target)
            block.append((start, (len(source), len(target)), hashes, number))
            start += text.write(source + target)
            if len(block) == BLOCK:
                records.write(np.array(block, RECORD).tobytes())
                block.clear()
                advance(BLOCK)
        records.write(np.array(block, RECORD).tobytes())
    account = {"layout": asdict(layout), "read": read, "counts": counts, "first": first}
    (folder / "account.json").write_text(json.dumps(account))


def _encoded(pair: Pair) -> tuple[bytes, bytes] | str:
    try:
        source, target = pair[0].strip().encode(), pair[1].strip().encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        return NOT_TEXT
    return (source, target) if source and target else EMPTY_SIDE


class Store:
    """What `write_store` wrote. Passes over it read the files, which keeps no pages resident."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._length = (folder / "records.bin").stat().st_size // RECORD.itemsize
        account = json.loads((folder / "account.json").read_text())
        self.layout = Layout(**account["layout"] | {"name": name})
        self.read: int = account["read"]
        self.drops = {
            reason: Dropped(count, tuple(map(self._place, account["first"][reason])))
            for reason, count in account["counts"].items()
        }

    def __len__(self) -> int:
        return self._length

    def records(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(
            self._folder / "records.bin", RECORD, count, offset=start * RECORD.itemsize
        )

    def pairs(self, records: np.ndarray) -> list[Pair]:
        pairs = []
        with (self._folder / "text.bin").open("rb") as text:
            starts, sizes = records["start"].tolist(), records["sizes"].tolist()
            for start, (source, target) in zip(starts, sizes, strict=True):
                text.seek(start)
                pairs.append((text.read(source).decode(), text.read(target).decode()))
        return pairs

    def places(self, numbers: Int[np.ndarray, " count"]) -> list[Place]:
        return [self._place(number) for number in numbers.tolist()]

    def _place(self, number: int) -> Place:
        return Place(self.layout.name, self.layout.unit, number)
