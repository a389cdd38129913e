"""Which reader a file needs, by its content; and the readers of workbooks and Parquet."""

import re
import tomllib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flax_transformer.data.readers.aligned import read_aligned
from flax_transformer.data.readers.delimited import read_delimited
from flax_transformer.data.readers.json_files import json_records
from flax_transformer.data.readers.tables import NOT_TEXT, Rows, read_records, read_table, text_of
from flax_transformer.data.readers.text import File, TextFile
from flax_transformer.data.readers.tmx import tmx_units
from flax_transformer.data.summary import Entry, Reading
from flax_transformer.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_REFUSED = tomllib.loads(Path(__file__).with_name("refused.toml").read_text(encoding="utf-8"))
_ROOT = r"\A(?:\s|<\?[^>]*>|<!--(?s:.*?)-->|<![^>\[]*(?:\[[^\]]*\])?>)*+<(?:\w+:)?"
_JSON = re.compile(r'\s*(?=(\[\s*)?(\[\s*"|\{\s*"))[^\t\n]*(\n|\Z)')


def read_files(unpacked: Iterable[File], reading: Reading) -> Iterator[Entry]:
    """The entries of one file, of two aligned ones, or of Parquet's shards."""
    files = list(unpacked)
    kinds = [_binary_kind(file) for file in files]
    if not any(kinds):
        texts = [TextFile(file, reading) for file in files]
        kinds = [_text_kind(text, reading.config.as_text) for text in texts]
        reading.encoding = " and ".join(dict.fromkeys(text.encoding for text in texts))
    if kinds == ["plain"]:
        yield from read_delimited(texts[0], reading)
    elif kinds == ["plain", "plain"]:
        yield from read_aligned(texts, reading)
    elif kinds == ["json"]:
        yield from read_records(json_records(texts[0], reading), reading, schemaless=True)
    elif kinds == ["tmx"]:
        units = enumerate(tmx_units(texts[0], reading), 1)
        yield from read_records(units, reading, schemaless=True)
    elif kinds == ["xlsx"]:
        yield from read_table(_workbook_rows(files[0], reading), reading, extras="any")
    elif set(kinds) == {"parquet"}:
        yield from read_records(enumerate(_parquet_rows(files, reading), 1), reading)
    else:
        raise InputError(
            f"{reading.name}: files joined by a comma must be two plain text files that align "
            "line by line; to train on several corpora, repeat --data"
        )


def _binary_kind(file: File) -> str | None:
    head = file.head()
    for what, pattern in _REFUSED["binary"].items():
        if re.match(pattern.encode(), head):
            raise InputError(f"{file.name} is {what}")
    return "parquet" if head[:5] == b"PAR1\x15" else "xlsx" if head[:4] == b"PK\x03\x04" else None


def _text_kind(text: TextFile, as_text: bool) -> str:
    if re.match(rf"{_ROOT}tmx[\s>]", text.head, re.IGNORECASE):
        return "tmx"
    top = re.sub("\r\n?", "\n", text.head[:10_000])
    for name, pattern in _REFUSED["text"].items():
        if not as_text and re.search("(?im)" + pattern.replace("ROOT", _ROOT), top):
            raise InputError(
                f"{text.name} is {name}, which is not read; export its sentences as TSV, as TMX "
                "or as plain text with one on each line (--as-text reads it as it stands)"
            )
    is_json = text.suffix in JSON_SUFFIXES or _JSON.match(top)
    return "json" if is_json else "plain"


def _parquet_rows(files: list[File], reading: Reading) -> Iterator[dict]:
    from pyarrow.parquet import ParquetFile

    reading.format, reading.unit = "Parquet", "row"
    batches = (batch for file in files for batch in ParquetFile(file.path).iter_batches(2000))
    return (row for batch in batches for row in batch.to_pylist())


def _workbook_rows(file: File, reading: Reading) -> Rows:
    from openpyxl import load_workbook

    reading.format, reading.unit = "xlsx", "row"
    with file.path.open("rb") as opened, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it drops
        sheets = load_workbook(opened, read_only=True, data_only=True, keep_links=False).worksheets
        if file.part:
            found = [sheet for sheet in sheets if sheet.title.casefold() == file.part.casefold()]
        else:
            visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
            found = list(filter(_has_two_columns, visible)) or sheets[:1]
        titles = ", ".join(sheet.title for sheet in sheets)
        if len(found) != 1:
            problem = f"has no sheet {file.part!r}" if file.part else "has tables on several sheets"
            example = f"{file.name}#{(found or sheets)[0].title}"
            raise InputError(f"{file.name} {problem}; name one of {titles}, as in {example!r}")
        reading.format = f"xlsx, sheet {found[0].title}"
        if not file.part and len(sheets) > 1:
            reading.notes.append(f"its sheets are {titles}; FILE#SHEET picks another")
        yield from _sheet_rows(found[0])


def _has_two_columns(sheet: Any) -> bool:
    texts = ([it for it in cells if it not in ("", NOT_TEXT)] for _, cells in _sheet_rows(sheet))
    return any(len(row) > 1 for row in texts)


def _sheet_rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        # A sheet leaves out a row's last cells if they are empty.
        width = max(width, len(cells))
        yield number, [*map(_cell_text, cells), *[""] * (width - len(cells) if cells else 0)]


def _cell_text(cell: Any) -> str:
    """An error, or 0.5 shown as 50%, is no longer what was typed."""
    if type(cell.value) in (int, float):
        return f"{cell.value:.15g}" if cell.number_format in ("General", "@", "0") else NOT_TEXT
    return NOT_TEXT if cell.data_type == "e" else text_of(cell.value).replace("_x000D_", "\r")
