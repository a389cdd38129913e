"""One source's pairs in the cache, so that memory does not grow with the corpus."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8

from flax_transformer.config import READING, DataConfig
from flax_transformer.data import cache
from flax_transformer.data.progress import progress
from flax_transformer.data.readers.sources import read_object, read_source
from flax_transformer.data.readers.text import MAX_CHARACTERS
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.data.summary import Direction, Drop, Dropped, Entry, Layout, Pair, Reading
from flax_transformer.errors import InputError, require

Positions = Int[np.ndarray, " count"]
Source = str | Path | Iterable

# One for each pair that was read, kept or not. A field of two values has one for each side.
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
BLOCK = 2048  # records are read and written this many at a time
KEPT, HELD_OUT = 0, 1
STATUS = {reason: number for number, reason in enumerate(Drop, HELD_OUT + 1)}

# What tells a model which way to translate: >>de<<, <2de>, [de], __de__, deu_Latn, `de:`, or T5's
# `translate English to German:`.
_TAGS = re.compile(
    rb"(?:(?:>>\S+?<<|<[^<>]{1,20}>|\[[^\]]{1,20}\]|__\w+__|(?:[a-z]{2,3}_\w{2,4}|2[a-z]{2,3}) "
    rb"|(?:[a-z2>_-]{2,9}|[A-Z]{2}|(?i:translate|(?:\w+ )?(?:in)?to) [\w ]{1,40}):) *)+(?=.)"
)


@dataclass(frozen=True, eq=False)
class Store:
    folder: Path
    layout: Layout
    status: UInt8[np.ndarray, " read"]  # of each pair: kept, held out, or why it is dropped

    def __len__(self) -> int:
        return int(np.count_nonzero(self.status == KEPT))

    def without(self, positions: Positions, reason: Drop | None) -> "Store":
        kept = np.full(len(self), KEPT, np.uint8)
        kept[positions] = STATUS[reason] if reason else HELD_OUT
        status = self.status.copy()
        status[self.status == KEPT] = kept
        return replace(self, status=status)

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the records, with their status."""
        with (self.folder / "records.bin").open("rb") as file:
            for start in range(0, len(self.status), BLOCK):
                yield np.fromfile(file, RECORD, BLOCK), self.status[start : start + BLOCK]

    def numbers(self) -> np.ndarray:
        """Where each pair stands in the source, also one that was dropped."""
        return cache.map_array(self.folder / "records.bin", RECORD)["number"]

    def pairs(self, records: np.ndarray) -> list[Pair]:
        pairs = []
        with (self.folder / "text.bin").open("rb") as text:
            starts, sizes = records["start"].tolist(), records["sizes"].tolist()
            for start, (source, target) in zip(starts, sizes, strict=True):
                text.seek(start)
                pairs.append((text.read(source).decode(), text.read(target).decode()))
        return pairs


def open_store(
    source: Source, config: DataConfig, held_out: bool, direction: Direction | None
) -> Store:
    """One source's pairs. Whatever a library raises in reading it becomes an `InputError`."""
    name = without_secrets(str(source)) if isinstance(source, str | Path) else "the given pairs"
    reading = Reading(name, config=config, wanted=_checked_columns(config), preferred=direction)
    try:
        folder = _stored(source, held_out, reading)
    except InputError:
        raise
    except Exception as error:
        if not isinstance(source, str | Path):  # the caller's own iterator has failed
            raise
        if isinstance(error, ModuleNotFoundError) and error.name:
            require(error.name.partition(".")[0], f"reading {name}")
        cause = " ".join(str(error).split())[:600] or type(error).__name__
        kind = f" as {reading.format}" if reading.format else ""
        remedy = "if it is damaged or cut off, fetch or save it again"
        raise InputError(f"cannot read {name}{kind}: {cause}; {remedy}") from error
    layout = Layout(**json.loads((folder / "layout.json").read_text()) | {"name": name})
    return Store(folder, layout, np.fromfile(folder / "status.bin", np.uint8))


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


def _stored(source: Source, held_out: bool, reading: Reading) -> Path:
    """The source's folder in the cache. It is read unless the same bytes were read this way."""
    with cache.scratch() as scratch:
        if not isinstance(source, str | Path):  # it has no bytes to look up in the cache
            _write(scratch, read_object(source, reading), reading)
            return cache.publish(scratch, "corpora", cache.folder_digest(scratch))

        paths, entries = read_source(source, held_out, scratch, reading)
        times = [path.stat().st_mtime_ns for path in paths]

        def build(folder: Path) -> None:
            _write(folder, entries, reading)
            if times != [path.stat().st_mtime_ns for path in paths]:
                raise InputError(f"{reading.name} changed while it was being read; try again")

        # A path's end may name a format or an archive's member. Its folder changes nothing.
        name = re.sub(r"^[^#]*[/\\]", "", reading.name) if paths else [source, held_out]
        options = [getattr(reading.config, option) for option in READING]
        key = cache.cache_key(cache.digests(paths), name, options, reading.preferred)
        return cache.cached("corpora", key, build)


def _write(folder: Path, entries: Iterator[Entry], reading: Reading) -> None:
    with (
        (folder / "text.bin").open("wb") as text,
        (folder / "records.bin").open("wb") as records,
        (folder / "status.bin").open("wb") as status,
        progress("reading", None, "pairs") as advance,
    ):
        while block := list(islice(entries, BLOCK)):
            statuses, pairs = zip(*(_encoded(pair) for _, pair in block), strict=True)
            sides = list(chain.from_iterable(pairs))
            records.write(_records([number for number, _ in block], sides, text.tell()).tobytes())
            text.write(b"".join(sides))
            status.write(bytes(statuses))
            advance(len(block))
    layout = {it.name: getattr(reading, it.name) for it in fields(Layout)}
    (folder / "layout.json").write_text(json.dumps(layout))


def _encoded(pair: Pair | Dropped) -> tuple[int, list[bytes]]:
    """A pair's status, and its sides less the white space around them."""
    if isinstance(pair, Dropped):
        first, *rest = pair.cells or [""]
        texts = first, "\t".join(rest)
        return STATUS[pair.reason], [text.encode(errors="backslashreplace") for text in texts]
    try:
        sides = [pair[0].strip().encode(), pair[1].strip().encode()]
    except UnicodeEncodeError:  # the readers give a lone surrogate for whatever is not text
        return STATUS[Drop.NOT_TEXT], [side.encode(errors="backslashreplace") for side in pair]
    if len(pair[0]) > MAX_CHARACTERS or len(pair[1]) > MAX_CHARACTERS:
        return STATUS[Drop.TOO_LONG], sides
    return KEPT if all(sides) else STATUS[Drop.EMPTY_SIDE], sides


def _records(numbers: list[int], sides: list[bytes], start: int) -> np.ndarray:
    records = np.zeros(len(numbers), RECORD)
    records["number"] = numbers
    records["sizes"] = np.reshape(list(map(len, sides)), (-1, 2))
    sizes = records["sizes"].sum(axis=1)
    records["start"] = start + sizes.cumsum() - sizes
    records["hashes"] = hashes_of(sides)
    untagged = [side[tags.end() :] if (tags := _TAGS.match(side)) else side for side in sides]
    records["untagged"] = records["hashes"] if untagged == sides else hashes_of(untagged)
    normalized = (side.decode().translate(_NORMALIZING).encode() for side in untagged)
    records["sentences"] = hashes_of(normalized)
    records["is_copy"] = [
        source == target and any(map(str.isalpha, source.decode()))
        for source, target in zip(sides[::2], sides[1::2], strict=True)
    ]
    return records


def hashes_of(sides: Iterable[bytes]) -> np.ndarray:
    """[pairs, 2], for sources and targets in turn."""
    digests, empty = [], hashlib.blake2b(digest_size=8)
    for side in sides:  # a copy is made faster than a new one
        (one := empty.copy()).update(side)
        digests.append(one.digest())
    return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2)


class _Normalizing(dict[int, str | None]):
    """A table for `str.translate` that folds case, and removes punctuation and white space."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        is_removed = character.isspace() or unicodedata.category(character).startswith("P")
        self[code] = None if is_removed else character.casefold()
        return self[code]


_NORMALIZING = _Normalizing()
