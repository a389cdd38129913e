"""JSON and JSON Lines: where in the file the records are.

Arrays and JSON Lines are read a record at a time. ijson would do that too, but it refuses the NaN
that pandas writes, and cannot name a broken line.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from flax_transformer.data.readers.header import named_header
from flax_transformer.data.readers.labels import is_position
from flax_transformer.data.readers.text import MAX_CHARACTERS, TextFile
from flax_transformer.data.summary import Reading
from flax_transformer.errors import InputError

MOST_COLUMNS = 64  # a list with more texts than this is a whole column, and no record

# A number stays as it was written: 1.50 is not 1.5 to a translator. NaN is how pandas says empty.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
# In one JSON value, a comma would stand between two objects.
_NEXT_OBJECT = re.compile(r"\}\s*[\r\n]\ufeff?\s*\{|[\r\n]\}\{")
# What stands before the first record, between two, and after the last.
_ARRAY = [re.compile(gap) for gap in (r"[\s\ufeff]*\[\s*", r"\s*,\s*", r"\s*(,\s*)?\]\s*")]
_LINES = [re.compile(r"[\s\ufeff]*")] * 3


def json_records(file: TextFile, reading: Reading) -> Iterator[tuple[int, Any]]:
    reading.format, reading.unit = "JSON", "record"
    if re.match(r"\s*\[\s*[\[{]", file.head):
        return enumerate((record for _, record in _values(file, *_ARRAY)), 1)
    if re.match(r"\s*\{", file.head) and not _NEXT_OBJECT.search(file.head):
        try:
            document = _DECODER.decode("".join(file.chunks()).lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            raise _invalid(file, error.lineno, error.msg) from None
        return enumerate(_records_in(document, reading), 1)
    reading.format, reading.unit = "JSON Lines", "line"
    return _values(file, *_LINES)


def _values(
    file: TextFile, gap: re.Pattern, between: re.Pattern, last: re.Pattern
) -> Iterator[tuple[int, Any]]:
    """One value after another, each with its line, from a window that moves over the file."""
    chunks, text, at = file.chunks(), "", 0
    line, counted = 1, 0  # the line at the window's position `counted`
    number = 0  # identifies a record, so two that share a line are numbered as if they did not
    while True:
        if len(text) - at <= MAX_CHARACTERS and (more := "".join(islice(chunks, 32))):
            text, at, counted = text[counted:] + more, at - counted, 0
        if last.fullmatch(text, at):
            return
        if not (found := gap.match(text, at)):
            problem = "expecting ',' or the end" if text[at:].strip() else "the file ends too soon"
            raise _invalid(file, line + text.count("\n", counted, at), problem)
        line, counted, gap = line + text.count("\n", counted, found.end()), found.end(), between
        try:
            value, at = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
            if end - counted > MAX_CHARACTERS:
                raise file.too_long(f"the record on line {line}") from None
            line += text[counted : error.pos].rstrip().count("\n")
            raise _invalid(file, line, error.msg) from None
        if isinstance(value, list) and len(value) > MOST_COLUMNS:
            raise _invalid(file, line, "expecting a pair, not one long list of texts")
        number = max(line, number + 1)
        yield number, value


def _records_in(document: dict[str, Any], reading: Reading) -> Iterable[Any]:
    """The records of a file that is one object."""
    values = list(document.values())
    if all(map(is_position, document)) and not any(isinstance(it, str) for it in values):
        return values
    arrays = dict(_arrays(document))
    lists = [key for key, items in arrays.items() if items and isinstance(items[0], list | dict)]
    if lists:
        found = [key for key in lists if len(lists) == 1 or key.split(".")[-1] in ("train", "data")]
        keys = ", ".join(lists[:8])
        if len(found) != 1:
            raise InputError(f"{reading.name} holds several lists ({keys}); save one on its own")
        reading.notes.append(f"records are under the key {found[0]} (of {keys})")
        if found == ["data"] and "columns" in arrays:  # pandas's orient="split"
            return (dict(zip(arrays["columns"], row or (), strict=False)) for row in arrays["data"])
        return arrays[found[0]]
    if 2 <= len(arrays) < MOST_COLUMNS:
        reading.format = "JSON, one key for each column"
        if len(set(map(len, arrays.values()))) > 1:
            sizes = ", ".join(f"{key} has {len(items):,}" for key, items in arrays.items())
            raise InputError(f"{reading.name}: the columns must align entry by entry, but {sizes}")
        return (dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True))
    objects = {key: it for key, it in document.items() if isinstance(it, dict)}
    rows = dict.fromkeys(chain.from_iterable(objects.values()))
    if len(objects) >= 2 and all(map(is_position, rows)):  # pandas's columns, by row number
        return ({key: column.get(row) for key, column in objects.items()} for row in rows)
    if len(objects) == len(values):
        return values
    if objects or named_header([list(document)[:MOST_COLUMNS]], reading.wanted) == 0:
        return [document]
    reading.format = "JSON, each key a text and its value the translation"
    return ({"source": key, "target": value} for key, value in document.items())


def _arrays(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list]]:
    """Each array, by its dotted key."""
    for key, value in document.items():
        if isinstance(value, list):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _arrays(value, f"{prefix}{key}.")


def _invalid(file: TextFile, line: int, problem: str) -> InputError:
    return InputError(
        f"{file.name}: line {line} is not valid JSON ({problem.removesuffix(' at').lower()}); "
        "mend or remove it, or fetch the file again if it was cut off"
    )
