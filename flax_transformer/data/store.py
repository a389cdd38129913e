"""One source's pairs in the cache, so that memory does not grow with the corpus."""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import islice
from pathlib import Path

import numpy as np

from flax_transformer.config import READING, DataConfig
from flax_transformer.data import cache
from flax_transformer.data.progress import progress
from flax_transformer.data.readers.sources import read_object, read_source
from flax_transformer.data.readers.text import MAX_CHARACTERS
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.data.summary import (
    FIRST_PLACES,
    Direction,
    Drop,
    Dropped,
    Entry,
    Layout,
    Pair,
    Place,
    Reading,
)
from flax_transformer.errors import InputError, require

# One for each stored pair. A field of two values has one for each side.
RECORD = np.dtype(
    [
        ("start", "<i8"),  # of its UTF-8 in text.bin
        ("number", "<i8"),  # of its line, row or record in the source
        ("sizes", "<i4", 2),  # in bytes
        ("hashes", "<u8", 2),  # of the text as it is
        ("untagged", "<u8", 2),  # of the text less any tag
        ("sentences", "<u8", 2),  # of the text less any tag, case, punctuation and spaces
        ("is_copy", "?"),  # the target equals the source, and holds words, unlike `007`
    ]
)
BLOCK = 2048

# What tells a model which way to translate: >>de<<, <2de>, [de], __de__, deu_Latn, `de:`, or T5's
# `translate English to German:`.
_TAGS = re.compile(
    rb"(?:(?:>>\S+?<<|<[^<>]{1,20}>|\[[^\]]{1,20}\]|__\w+__|(?:[a-z]{2,3}_\w{2,4}|2[a-z]{2,3}) "
    rb"|(?:[a-z2>_-]{2,9}|[A-Z]{2}|(?i:translate|(?:\w+ )?(?:in)?to) [\w ]{1,40}):) *)+(?=.)"
)


class _Normalizing(dict[int, str | None]):
    """A table for `str.translate` that folds case, and removes punctuation and white space."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        is_removed = character.isspace() or unicodedata.category(character).startswith("P")
        self[code] = None if is_removed else character.casefold()
        return self[code]


_NORMALIZING = _Normalizing()


class Store:
    """The files are read a block at a time and never mapped, so that memory stays flat."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        account = json.loads((folder / "account.json").read_text())
        self.layout = Layout(**account["layout"] | {"name": name})
        self.drops = {
            Drop(reason): Dropped(count, self.places(account["first"][reason]))
            for reason, count in account["counts"].items()
        }

    def __len__(self) -> int:
        return (self._folder / "records.bin").stat().st_size // RECORD.itemsize

    def records(self, start: int, count: int) -> np.ndarray:
        offset = start * RECORD.itemsize
        return np.fromfile(self._folder / "records.bin", RECORD, count, offset=offset)

    def numbers(self) -> np.ndarray:
        """Where each pair stands in the source, also one that was dropped."""
        return np.fromfile(self._folder / "numbers.bin", np.int64)

    def dropped(self) -> Iterator[tuple[int, Drop, Pair]]:
        """What the readers dropped. The texts are empty where a row has no two sides."""
        with (self._folder / "dropped.jsonl").open() as file:
            for number, reason, (source, target) in map(json.loads, file):
                yield number, Drop(reason), (source, target)

    def pairs(self, records: np.ndarray) -> list[Pair]:
        pairs = []
        with (self._folder / "text.bin").open("rb") as text:
            starts, sizes = records["start"].tolist(), records["sizes"].tolist()
            for start, (source, target) in zip(starts, sizes, strict=True):
                text.seek(start)
                pairs.append((text.read(source).decode(), text.read(target).decode()))
        return pairs

    def places(self, numbers: Iterable[int]) -> tuple[Place, ...]:
        return tuple(Place(self.layout.name, self.layout.unit, int(it)) for it in numbers)


def open_store(
    source: str | Path | Iterable, config: DataConfig, held_out: bool, direction: Direction | None
) -> Store:
    """One source's pairs, read now unless the very same bytes were read this way before."""
    wanted = _checked_columns(config)
    reading = Reading("the given pairs", config=config, wanted=wanted, preferred=direction)
    with cache.scratch() as folder:
        if not isinstance(source, str | Path):  # it has no bytes to look up in the cache
            reading.format, reading.unit = "Python objects", "item"
            _write(folder, read_object(source, reading), reading)
            key = cache.cache_key(cache.folder_digest(folder))
            return Store(cache.publish(folder, "corpora", key), reading.name)

        def build(into: Path) -> None:
            _write(into, entries, reading)
            if times != [path.stat().st_mtime_ns for path in paths]:
                raise InputError(f"{reading.name} changed while it was being read; try again")

        reading.name = without_secrets(str(source))
        with _reporting(reading):
            paths, entries = read_source(source, held_out, folder, reading)
            times = [path.stat().st_mtime_ns for path in paths]
            # Keyed by content, because a change can keep a file's size and modification time.
            digests = [(path.name, cache.file_digest(path)) for path in paths]
            # A path's end may name a format or an archive's member. Its folder changes nothing.
            name = re.sub(r"^[^#]*[/\\]", "", reading.name) if paths else [source, held_out]
            options = [getattr(config, name) for name in READING]
            key = cache.cache_key(digests, name, options, direction)
            return Store(cache.cached("corpora", key, build), reading.name)


def hashes_of(texts: Iterable[bytes]) -> np.ndarray:
    digests, empty = [], hashlib.blake2b(digest_size=8)
    for text in texts:  # a copy is made faster than a new one
        (one := empty.copy()).update(text)
        digests.append(one.digest())
    return np.frombuffer(b"".join(digests), ">u8")


def _checked_columns(config: DataConfig) -> list[str]:
    try:
        b"text".decode(config.encoding or "utf-8", errors="replace")
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {config.encoding!r} is unknown; try gb18030") from error
    parts = [] if config.columns is None else [it.strip() for it in config.columns.split(",")]
    if len(parts) not in (0, 2) or not all(parts):
        raise InputError(
            f"--columns takes a source and a target, such as 1,2 or en,zh; not {config.columns!r}"
        )
    return parts


@contextmanager
def _reporting(reading: Reading) -> Iterator[None]:
    """Turn the errors of the libraries that unpack and parse into one that names the source."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or getattr(error, "errno", None) in cache.CANNOT_WRITE:
            raise
        if isinstance(error, ModuleNotFoundError) and error.name:
            require(error.name.partition(".")[0], f"reading {reading.name}")
        cause = " ".join(str(error).split())[:600] or type(error).__name__
        kind = f" as {reading.format}" if reading.format else ""
        raise InputError(
            f"cannot read {reading.name}{kind}: {cause}; "
            "if it is damaged or cut off, fetch or save it again"
        ) from error


def _write(folder: Path, entries: Iterator[Entry], reading: Reading) -> None:
    """Store the pairs, less the white space around them, and count those dropped."""
    counts: Counter[str] = Counter()
    first: dict[str, list[int]] = defaultdict(list)
    with (
        (folder / "text.bin").open("wb") as text,
        (folder / "records.bin").open("wb") as records,
        (folder / "numbers.bin").open("wb") as places,
        (folder / "dropped.jsonl").open("w") as dropped,
        progress("reading", None, "pairs") as advance,
    ):
        while block := list(islice(entries, BLOCK)):
            numbers, sides = [], list[bytes]()
            for number, pair in block:
                outcome = pair if isinstance(pair, Drop) else _encoded(pair)
                if isinstance(outcome, Drop):
                    texts = ("", "") if isinstance(pair, Drop) else pair
                    print(json.dumps([number, outcome, texts]), file=dropped)
                    counts[outcome] += 1
                    if counts[outcome] <= FIRST_PLACES:
                        first[outcome].append(number)
                else:
                    numbers.append(number)
                    sides += outcome
            records.write(_records(numbers, sides, text.tell()).tobytes())
            text.write(b"".join(sides))
            places.write(np.array([number for number, _ in block], np.int64).tobytes())
            advance(len(block))
    layout = {it.name: getattr(reading, it.name) for it in fields(Layout)}
    account = {"layout": layout, "counts": counts, "first": first}
    (folder / "account.json").write_text(json.dumps(account))


def _records(numbers: list[int], sides: list[bytes], start: int) -> np.ndarray:
    records = np.zeros(len(numbers), RECORD)
    records["number"] = numbers
    records["sizes"] = np.reshape(list(map(len, sides)), (-1, 2))
    sizes = records["sizes"].sum(axis=1)
    records["start"] = start + sizes.cumsum() - sizes
    records["hashes"] = records["untagged"] = hashes_of(sides).reshape(-1, 2)
    untagged = [side[tags.end() :] if (tags := _TAGS.match(side)) else side for side in sides]
    if untagged != sides:
        records["untagged"] = hashes_of(untagged).reshape(-1, 2)
    normalized = (side.decode().translate(_NORMALIZING).encode() for side in untagged)
    records["sentences"] = hashes_of(normalized).reshape(-1, 2)
    records["is_copy"] = [
        source == target and any(map(str.isalpha, source.decode()))
        for source, target in zip(sides[::2], sides[1::2], strict=True)
    ]
    return records


def _encoded(pair: Pair) -> tuple[bytes, bytes] | Drop:
    if len(pair[0]) > MAX_CHARACTERS or len(pair[1]) > MAX_CHARACTERS:
        return Drop.TOO_LONG  # in a format that is not read line by line
    try:
        source, target = pair[0].strip().encode(), pair[1].strip().encode()
    except UnicodeEncodeError:  # a stray byte, or half of a surrogate pair spelt in JSON
        return Drop.NOT_TEXT
    return (source, target) if source and target else Drop.EMPTY_SIDE
