"""Excel workbooks (.xlsx)."""

import warnings
from typing import Any

from flax_transformer.data.readers.tables import Rows, plain
from flax_transformer.data.readers.text import File
from flax_transformer.data.summary import Reading
from flax_transformer.errors import InputError

_UNREADABLE = object()


def sheet_rows(file: File, reading: Reading) -> Rows:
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
        yield from _rows(found[0])


def _has_two_columns(sheet: Any) -> bool:
    return any(sum(bool(plain(cell)) for cell in cells) > 1 for _, cells in _rows(sheet))


def _rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        # A sheet leaves out a row's last cells if they are empty.
        width = max(width, len(cells))
        yield number, [*map(_value, cells), *[None] * (width - len(cells) if cells else 0)]


def _value(cell: Any) -> Any:
    """Text as it is. A date, an error or 0.5 shown as 50% is no longer what was typed."""
    value = cell.value
    if cell.data_type == "e":
        return _UNREADABLE
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.15g}" if cell.number_format in ("General", "@", "0") else _UNREADABLE
    return value
