"""Which two columns of a table hold the source and the target."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from flax_transformer.data.readers.labels import Label, find_column, is_position, label_of
from flax_transformer.data.summary import Reading, excerpt, printable
from flax_transformer.errors import InputError

Cells = Sequence[str]

CREDIT = re.compile(r"CC[- ]BY|CC0|Attribution:|©|^https?://\S+$|^www\.\S+$")
SENTENCE_END = re.compile(r"[.!?…。！？؟।։።][\s\"'”’»」』）)]*$")
_CODE = re.compile(r"[\W\d_]+|(?a:(?=.*\d)[\w#:/.@-]+)")  # no letters, or an identifier
_NUMBER = re.compile(r"(?i)[-+−]?[\d.,]*\d(e[-+]?\d+)? ?%?|nan")
_ID = re.compile(r"\d?[A-Za-z]+[ _.:#-]?[\d_.:-]*\d")  # such as s17 or GEN 1:1
_FRACTION = re.compile(r"(?i)[-+−]?(\d?[.,]\d+|\d+\.\d+|[01])(e[-+]?\d+)?|nan")


class Column(NamedTuple):
    at: int  # from 0
    name: str
    label: Label
    values: Cells  # its filled cells in the first rows

    def mostly(self, test: Callable[[str], object], share: float = 0.9) -> bool:
        passed = sum(bool(test(value)) for value in self.values)
        return bool(self.values) and passed >= share * len(self.values)

    def __str__(self) -> str:
        return f"{self.at + 1}" + (f" ({printable(self.name[:40])})" if self.name else "")


def columns_of(names: Cells, rows: Sequence[Cells], width: int) -> list[Column]:
    names = [*names, *[""] * width]
    return [Column(at, names[at], label_of(names[at]), column_at(rows, at)) for at in range(width)]


def column_at(rows: Sequence[Cells], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def choose_columns(
    columns: list[Column], reading: Reading, in_order: bool = False
) -> tuple[int, int]:
    """The source's and the target's index. The choice goes into `reading`, to be printed.

    `in_order` is for two columns that the user has put side by side.
    """
    if reading.wanted:
        source, target = (_asked_for(part, columns, reading) for part in reading.wanted)
        if source is target:
            raise InputError(f"--columns names column {source} twice; give two different ones")
    elif preferred := _preferred(columns, reading):
        source, target = preferred
    else:
        source, target = both = columns if in_order else _inferred(columns, reading)
        _refuse_numbers(both, reading, declared=in_order or all(map(_is_named_side, both)))
        if not in_order and (source.label.role == "target" or target.label.role == "source"):
            source, target = target, source
        if unused := ", ".join([str(it) for it in columns if it.values and it not in both][:8]):
            reading.notes.append(f"not used: column {unused}; --columns picks others")
    reading.columns = f"{source} → {target}"
    reading.languages = [source.label.language, target.label.language]
    return source.at, target.at


def _preferred(columns: Sequence[Column], reading: Reading) -> list[Column]:
    """The columns for a model's source and target, if just one is named for each."""
    named = [it for it in columns if it.label.language and not _is_named_about(it)]
    found = [[it for it in named if it.label.language == own] for own in reading.preferred or ()]
    is_clear = list(map(len, found)) == [1, 1] and found[0] != found[1]
    return [each[0] for each in found] if is_clear else []


def _asked_for(part: str, columns: Sequence[Column], reading: Reading) -> Column:
    if is_position(part):
        found = [int(part) - 1] if 1 <= int(part) <= len(columns) else []
    else:
        found = find_column(part, [column.name for column in columns])
    if len(found) != 1:
        raise InputError(
            f"{reading.name} has {'more than one' if found else 'no'} column {part!r}; "
            f"give --columns two of these, by name or by number from 1:{_listing(columns)}"
        )
    return columns[found[0]]


def _inferred(columns: list[Column], reading: Reading) -> list[Column]:
    """The two named as languages or sides; or else the two left once annotations are set aside."""
    left = [it for it in columns if it.values or _is_named_side(it)]
    if len(left) < 2:
        raise InputError(
            f"{reading.name} has text in only one column, and a pair needs two; if the "
            f"translations are in another file, give both as a.en,a.zh{_listing(left)}"
        )
    for test in (_is_named_about, _is_credit, _is_code, _is_repetitive):  # the surest first
        left = _without(test, left)
    named = [it for it in left if it.label.certain]
    languages = [it for it in left if it.label.language and (it in named or _is_prose(it))]
    if len(languages) == 2:
        return languages
    # A column named `source` may say where a pair came from, so it counts only beside a `target`.
    if sorted(it.label.role or "" for it in named) == ["source", "target"]:
        return named
    if len(languages) < 2:
        fullest = max(len(it.values) for it in left)
        left = _without(lambda it: len(it.values) < fullest / 2, left)
        # Beside two columns of sentences, short unpunctuated text is no third translation.
        sizes = [_mean_bytes(it) for it in left if it.mostly(SENTENCE_END.search, 0.6)]
        left = [it for it in left if len(sizes) != 2 or _mean_bytes(it) >= 0.75 * min(sizes)]
    if len(left) > 2:
        likely = sorted(left, key=lambda it: it not in languages)[:2]
        example = ",".join(it.name or str(it.at + 1) for it in likely)
        raise InputError(
            f"{reading.name} has {len(left)} columns that could be sides of a pair; pick the "
            f"source and the target with --columns, such as --columns {example}{_listing(left)}"
        )
    return left


def _without(test: Callable[[Column], bool], columns: list[Column]) -> list[Column]:
    """Set aside what `test` finds, unless fewer than two columns would remain."""
    others = [column for column in columns if not test(column)]
    return others if len(others) >= 2 else columns


def _refuse_numbers(both: list[Column], reading: Reading, declared: bool) -> None:
    """Scores or row IDs are no translation, though a `declared` side may be whole numbers."""
    numbers = [it for it in both if it.mostly((_FRACTION if declared else _NUMBER).fullmatch, 0.7)]
    if not declared and not numbers and both[0].mostly(_ID.fullmatch):
        has_text = both[1].mostly(lambda value: not re.search(r"\d", value), 0.5)
        numbers = both[:1] if has_text and len(both[0].values) > 2 else []
    if (len(numbers) == 1 or any(map(_is_named_about, numbers))) and not reading.config.as_text:
        raise InputError(
            f"{reading.name}: column {numbers[0]} holds numbers, such as scores or row IDs; "
            f"if it really is one side of the pairs, say so with --columns{_listing(both)}"
        )


def is_annotation(column: Column) -> bool:
    """Whether its cells alone show that a column is not running text."""
    return _is_credit(column) or _is_code(column) or _is_repetitive(column)


def _is_credit(column: Column) -> bool:
    return column.mostly(CREDIT.search)


def _is_prose(column: Column) -> bool:
    return column.mostly(lambda value: " " in value or SENTENCE_END.search(value), 0.3)


def _is_named_about(column: Column) -> bool:
    if column.name.lower() in ("id", "no"):  # or Indonesian and Norwegian
        return not _is_prose(column)
    return column.label.role == "about"


def _is_named_side(column: Column) -> bool:
    return column.label.certain and column.label.is_side and not _is_named_about(column)


def _is_code(column: Column) -> bool:
    """Numbers, dates, identifiers, the codes of languages, or `note 3`."""

    def is_code(value: str) -> object:
        label = label_of(value)
        is_language = label.language and (label.certain or column.values.count(value) > 1)
        return _CODE.fullmatch(value) or is_language or label.role == "about"

    return column.mostly(is_code)


def _is_repetitive(column: Column) -> bool:
    return len(set(column.values)) <= max(1, len(column.values) // 10) < len(column.values)


def _mean_bytes(column: Column) -> float:
    return fmean(len(value.encode(errors="replace")) for value in column.values or [""])


def _listing(columns: Sequence[Column]) -> str:
    shown = [f"\n  {it}: {excerpt(it.values[0]) if it.values else 'empty'}" for it in columns[:12]]
    return "".join(shown) + ("\n  …" if len(columns) > 12 else "")
