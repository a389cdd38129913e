"""Rows of cells, or records with keys, as pairs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, dropwhile, islice
from numbers import Real
from typing import Any, Literal

import numpy as np

from flax_transformer.data.readers.columns import CREDIT, choose_columns, columns_of, is_annotation
from flax_transformer.data.readers.header import could_be_names, find_header
from flax_transformer.data.readers.labels import find_column, is_position
from flax_transformer.data.summary import Drop, Dropped, Entry, Pair, Reading, excerpt
from flax_transformer.errors import InputError

Records = Iterator[tuple[int, Any]]  # each with its number
Rows = Iterator[tuple[int, list[str] | Dropped]]  # the cells are stripped
Extras = Literal["none", "notes", "any"]  # what a row may hold beyond the width, and be kept

SAMPLED_ROWS = 1000  # the header and the columns are chosen from these
NOT_TEXT = "\udcff"  # how Python reads a stray byte; a pair that holds it is dropped


def read_table(rows: Rows, reading: Reading, extras: Extras, bare: bool = False) -> Iterator[Entry]:
    """A pair from each row, below any title and header. A `bare` table has neither."""
    head = list(islice(dropwhile(lambda row: not any(row[1]), rows), SAMPLED_ROWS))
    readable = ([] if isinstance(cells, Dropped) else cells for _, cells in head)
    texts = [["" if cell == NOT_TEXT else cell for cell in cells] for cells in readable]
    header, start = (None, 0) if bare else find_header(texts, reading.wanted)
    start = start if any(map(any, texts)) else len(head)
    for at, (number, cells) in enumerate(head[:start]):
        filled = [cell for cell in texts[at] if cell]
        if at == header:
            reading.notes.append(f"header: {reading.unit} {number}")
        elif len(filled) == 1:
            reading.notes.append(f"title: {reading.unit} {number}, {excerpt(filled[0])}")
        elif filled or isinstance(cells, Dropped):  # it might be a pair, so it is counted as one
            yield number, cells if isinstance(cells, Dropped) else Dropped(Drop.TITLE, cells)
    names = [] if header is None else texts[header]
    body = [row for row in texts[start:] if any(row)]
    if not body and not names:
        return
    short = [could_be_names(row) for row in body[:200]]
    if not (bare or names) and short[0] and sum(short[1:]) < len(short[1:]) / 5:
        reading.notes.append("if the first pair is a header, give its names with --columns")
    width = _width(names, body, reading.wanted, extras)
    columns = columns_of(names, [row for row in body if not any(row[width:])], width)
    source, target = choose_columns(columns, reading, in_order=bare and width == 2)
    last = max(source, target)
    # Where every row ends in a separator, a cell too many spills into that empty last column.
    ends_in_separator = last < width - 1 and len(columns[-1].values) < len(body) / 2
    spill = width - 1 if ends_in_separator else width
    repeat = (names[source], names[target]) if last < len(names) else None

    def pair_in(cells: list[str]) -> Pair | Dropped:
        if len(cells) > width and extras != "any" and any(cells[spill:]):
            return Dropped(Drop.EXTRA_COLUMNS, cells)
        if len(cells) <= last or (len(cells) < width and CREDIT.search(cells[last])):
            return Dropped(Drop.MISSING_COLUMN, cells)
        pair = cells[source], cells[target]
        return Dropped(Drop.REPEATED_HEADER, pair) if pair == repeat else pair

    for number, cells in chain(head[start:], rows):
        if any(cells):
            yield number, cells if isinstance(cells, Dropped) else pair_in(cells)


def read_records(records: Records, reading: Reading, schemaless: bool = False) -> Iterator[Entry]:
    """A pair from each record: all of them lists, or all mappings, which may be nested.

    If `schemaless`, the first list may be a header, and a key may first appear anywhere.
    """
    head = list(islice(records, SAMPLED_ROWS))
    keyed = [_flat(record) for _, record in head if isinstance(record, Mapping)]
    listed = sum(_is_list(record) for _, record in head)
    if head and not keyed and not listed:
        raise InputError(
            f"{reading.name}: {reading.unit} {head[0][0]} is {excerpt(head[0][1])}, not a pair; "
            'write each as ["source", "target"] or {"source": …, "target": …}'
        )
    if listed >= len(keyed):
        rows = ((number, _cells(record)) for number, record in chain(head, records))
        yield from read_table(rows, reading, "notes", bare=not schemaless)
        return
    names = [part for part in reading.wanted if not is_position(part)]
    while schemaless and not all(find_column(name, _keys(keyed)) for name in names):
        if not (more := list(islice(records, SAMPLED_ROWS))):
            break
        yield from ((number, _incomplete(record)) for number, record in head)
        head, keyed = more, [_flat(record) for _, record in more if isinstance(record, Mapping)]
    keys = _keys(keyed)
    languages = [key for key in keys if key.startswith("translation.")]
    if len(languages) >= 2 and not names:
        keys = languages  # Hugging Face's layout: any other field is about the pair
    columns = columns_of(keys, [[it.get(key, "") for key in keys] for it in keyed], len(keys))
    source, target = (keys[index] for index in choose_columns(columns, reading))
    for number, record in chain(head, records):
        flat = _flat(record) if isinstance(record, Mapping) else {}
        whole = source in flat and target in flat
        yield number, (flat[source], flat[target]) if whole else _incomplete(record)


def text_of(value: Any) -> str:
    """A number is written out, but a date or a boolean is no longer what was typed."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    return str(value) if isinstance(value, Real) and not isinstance(value, bool) else NOT_TEXT


def _cells(record: Any) -> list[str] | Dropped:
    if not _is_list(record):
        return _incomplete(record)
    return cells if any(cells := list(map(text_of, record))) else Dropped(Drop.EMPTY_SIDE)


def _incomplete(record: Any) -> Dropped:
    return Dropped(Drop.MISSING_COLUMN, _flat([record]).values())


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _keys(records: Sequence[Mapping[str, str]]) -> list[str]:
    """In the order that most records have, so that one odd record cannot turn the direction."""
    shapes = Counter(map(tuple, records))
    usual_first = sorted(shapes, key=lambda shape: (-shapes[shape], -len(shape)))
    return list(dict.fromkeys(chain.from_iterable(usual_first)))[:SAMPLED_ROWS]


def _flat(record: Any, prefix: str = "") -> dict[str, str]:
    """`{"translation": {"en": …}}` as `{"translation.en": …}`; a list's keys count from 1."""
    flat: dict[str, str] = {}
    for key, value in record.items() if isinstance(record, Mapping) else enumerate(record, 1):
        if not isinstance(value, str) and (isinstance(value, Mapping) or _is_list(value)):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = text_of(value)
    return flat


def _width(names: list[str], body: list[list[str]], wanted: Sequence[str], extras: Extras) -> int:
    counts = Counter(len(row) for row in body if len(row) >= 2)
    usual = min(counts, key=lambda width: (-counts[width], width), default=1)
    widest = max(counts, default=usual)
    if extras == "any":
        return max(len(names), widest)
    if names and list(counts) == [len(names) + 1] and all(is_position(row[0]) for row in body):
        names.insert(0, "")  # R writes row numbers, and no name above them
    if names or extras == "none":
        return len(names) or usual
    width = max([usual, *(int(it) for it in wanted if is_position(it) and int(it) <= widest)])
    beyond = columns_of([], body, min(widest, width + 8))[width:]
    return width + len(beyond) if all(is_annotation(it) for it in beyond if it.values) else width
