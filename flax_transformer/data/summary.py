"""The account of a corpus: how it was read, and what became of every pair."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from flax_transformer.config import DataConfig
from flax_transformer.data.readers.labels import label_of
from flax_transformer.errors import InputError

FIRST_PLACES = 5
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Drop(StrEnum):
    """Why a pair is not kept."""

    EMPTY_SIDE = "empty side"
    MISSING_COLUMN = "missing column"
    EXTRA_COLUMNS = "extra columns"
    BROKEN_QUOTES = "broken quotes"
    TITLE = "title"
    NOT_TEXT = "not text"
    REPEATED_HEADER = "repeated header"
    COPY = "untranslated copy"
    DUPLICATE = "duplicate"
    LOPSIDED = "lopsided"
    TOO_LONG = "too long"
    SWAPPED = "swapped sides"
    WRONG_LANGUAGE = "wrong language"
    REPEATED_TARGET = "repeated target"
    MISALIGNED = "misaligned"
    CUT_SHORT = "cut short"


REMEDIES = {
    Drop.EXTRA_COLUMNS: "check --separator, and put quotes around a cell that holds it",
    Drop.BROKEN_QUOTES: "give --no-quoted if the quotes are part of the text",
    Drop.NOT_TEXT: "check --encoding, and that the cells hold text",
    Drop.COPY: "give --keep-copies if a target is meant to equal its source",
    Drop.LOPSIDED: "raise --max-length-ratio",
    Drop.TOO_LONG: "raise --max-length, or split the texts into sentences",
}


class Dropped(NamedTuple):
    """A row or a record that gives no pair, and the texts that it holds."""

    reason: Drop
    cells: Collection[str] = ()


Pair = tuple[str, str]
Entry = tuple[int, Pair | Dropped]  # what a reader yields, with the line's or record's number


class Direction(NamedTuple):
    """The languages of the source and the target, where they are known."""

    source: str | None = None
    target: str | None = None

    def __str__(self) -> str:
        return f"{self.source or '?'}:{self.target or '?'}"

    @property
    def back(self) -> "Direction":
        return Direction(self.target, self.source)

    @property
    def name(self) -> str | None:
        """Such as en:de, if both languages are known."""
        return str(self) if all(self) else None

    def standard(self) -> "Direction":
        """As the readers spell languages: `deu_Latn` and `German` are both `de`."""
        return Direction(*(code and (label_of(code).language or code) for code in self))

    def contradicts(self, other: "Direction") -> bool:
        """Whether both name the language of a side, and not the same one."""
        return any(a and b and a != b for a, b in zip(self, other, strict=True))


@dataclass
class Layout:
    """What was chosen in reading one source."""

    name: str
    format: str = ""
    encoding: str | None = None
    columns: str | None = None
    languages: list[str | None] = field(default_factory=list)  # as the columns' names give them
    unit: str = "line"  # what the numbers in messages count
    notes: list[str] = field(default_factory=list)

    @property
    def direction(self) -> Direction:
        return Direction(*self.languages)

    def lines(self) -> list[str]:
        columns = self.columns and f"columns {self.columns}"
        chosen = "; ".join(filter(None, [self.format, self.encoding, columns]))
        return [f"{self.name}: {chosen}", *(f"  {note}" for note in self.notes)]


@dataclass(kw_only=True)
class Reading(Layout):
    """A layout that the readers fill in as they go, and what the user asked of them."""

    config: DataConfig
    wanted: list[str]  # the two parts of --columns, or none
    preferred: Direction | None = None  # a model's direction, for columns that name it


class Place(NamedTuple):
    source: str
    unit: str
    number: int


@dataclass(frozen=True)
class Summary:
    layouts: list[Layout]
    kept: int
    dropped: dict[Drop, int]
    first: dict[Drop, list[Place]]  # the first few that were dropped for each reason

    @property
    def read(self) -> int:
        return self.kept + sum(self.dropped.values())

    def lines(self) -> list[str]:
        lines = [line for layout in self.layouts for line in layout.lines()]
        dropped = self.read - self.kept
        lines.append(f"pairs: {self.read:,} read, {self.kept:,} kept, {dropped:,} dropped")
        for reason, count in self.dropped.items():
            more = ", …" if count > FIRST_PLACES else ""
            lines.append(f"  {reason}: {count:,} ({self._where(reason)}{more})")
        return [printable(line) for line in lines]

    def refusal(self, problem: str, advice: str = "") -> InputError:
        """An error with the remedy for the commonest loss, and then this whole account."""
        lost = [reason for reason in self.dropped if reason != Drop.DUPLICATE]
        commonest = max(lost, key=self.dropped.__getitem__, default=Drop.EMPTY_SIDE)
        remedy = REMEDIES.get(commonest, "check the file, --columns and --separator")
        return InputError("\n".join([f"{problem}; {remedy}{advice}", *self.lines()]))

    def _where(self, reason: Drop) -> str:
        """Such as `lines 3, 7`."""
        groups = []
        for (source, unit), places in groupby(self.first[reason], lambda place: place[:2]):
            numbers = [str(place.number) for place in places]
            group = f"{unit if len(numbers) == 1 else unit + 's'} {', '.join(numbers)}"
            groups.append(f"{source} {group}" if len(self.layouts) > 1 else group)
        return "; ".join(groups)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out so that a terminal ignores them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(text: object, width: int = 40) -> str:
    """The start of some text, quoted for a message."""
    text = str(text)
    return repr(text if len(text) <= width else text[: width - 1] + "…")
