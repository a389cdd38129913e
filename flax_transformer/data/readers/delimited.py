"""TSV, CSV and their kin: which separator, whether quotes are syntax or text, and the rows.

The `csv` module is not used because after one stray quote it joins lines and cannot go back.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, tee

from flax_transformer.data.readers.header import SEARCHED_ROWS, named_header
from flax_transformer.data.readers.tables import SAMPLED_ROWS, Rows, read_table
from flax_transformer.data.readers.text import TextFile
from flax_transformer.data.summary import Drop, Dropped, Entry, Reading, excerpt
from flax_transformer.errors import InputError

SEPARATORS = {"\t": "tabs", "|||": "|||", ";": "semicolons", ",": "commas", "|": "bars"}
OCCUR_IN_PROSE = (",", ";")  # so these are always written with quotes around such cells
MAX_CELL_LINES = 200

_QUOTED = re.compile(r' *"(?:[^"]++|"")*+" *')


def read_delimited(file: TextFile, reading: Reading) -> Iterator[Entry]:
    head = list(islice(filter(str.strip, file.lines()), SAMPLED_ROWS))
    declared = re.fullmatch('"?sep=(.)"?', head[0])  # Excel's hint, which then counts as a title
    given = re.sub(r"^(tab|\\t)$", "\t", reading.config.separator or "")
    separator = given or (declared and declared[1]) or _separator(head, file, reading)
    reading.format = f"text separated by {SEPARATORS.get(separator) or repr(separator)}"
    in_prose, quoted = separator in OCCUR_IN_PROSE, reading.config.quoted
    if quoted or (quoted is None and (in_prose or _is_quoted(file, head, separator, reading))):
        rows = unquoted_rows(file.lines(), separator)
    else:
        split = (list(map(str.strip, line.split(separator))) for line in file.lines())
        rows = enumerate(split, 1)
    return read_table(rows, reading, extras="none" if in_prose else "notes")


def _separator(head: list[str], file: TextFile, reading: Reading) -> str:
    """The one that reveals a header; or else a tab; or else the one that splits lines evenly."""
    shares = {}  # of rows that have the usual number of cells
    for separator in (it for it in SEPARATORS if it in "\n".join(head)):
        rows = [cells if is_valid else [] for _, cells, is_valid in _rows(head, separator)]
        top = [list(map(_unquoted, row)) if len(row) > 1 else [] for row in rows[:SEARCHED_ROWS]]
        if named_header(top, reading.wanted) is not None:
            return separator
        widths = Counter(len(row) for row in rows if len(row) > 1)
        shares[separator] = max(widths.values(), default=0) / len(rows)
        # In prose a space follows each comma; only a .csv file is taken to be written so.
        spaced = [cell.startswith(" ") for row in rows for cell in row[1:]]
        if separator in OCCUR_IN_PROSE and sum(spaced) > len(spaced) / 2:
            shares[separator] *= 0.7 if file.suffix == ".csv" else 0
    for separator in ("\t", "|||"):
        if sum(separator in line for line in head) >= len(head) / 2:
            return separator
    ranked = sorted((it for it in shares if shares[it] >= 0.5), key=lambda it: -shares[it])
    if len(ranked) > 1 and shares[ranked[0]] - shares[ranked[1]] < 0.1:
        raise InputError(
            f"{file.name} splits as well at {SEPARATORS[ranked[0]]} as at {SEPARATORS[ranked[1]]}; "
            f"choose with --separator, such as --separator '{ranked[0]}'"
        )
    if not ranked and not (file.suffix == ".tsv" and "\t" in shares):
        raise InputError(
            f"{file.name} does not look like pairs: no tab, comma, semicolon or bar splits its "
            f"lines evenly (the first is {excerpt(head[0])}). If it holds one language, give both "
            "files as a.en,a.zh; otherwise name the separator with --separator"
        )
    return ranked[0] if ranked else "\t"


def _is_quoted(file: TextFile, head: list[str], separator: str, reading: Reading) -> bool:
    """Whether a spreadsheet or a CSV library wrote this TSV, by the evidence of the whole file."""
    if not any('"' in chunk for chunk in file.chunks()):
        return False
    widths = Counter(len(line.split(separator)) for line in head if separator in line)
    width = max(widths, key=widths.__getitem__, default=2)
    quoted, seen = quoting_of(file.lines(), separator, width)
    if quoted:
        reading.notes.append("quotes around cells are removed; --no-quoted keeps them as text")
    elif seen.keys() & {"wrapped", "commas", "all", "needed"}:
        reading.notes.append("quotes are kept as text; --quoted removes those around a cell")
    return quoted


def quoting_of(lines: Iterable[str], separator: str, width: int) -> tuple[bool, Counter[str]]:
    """Whether quotes around cells look like syntax, and how many rows give each `_evidence`."""
    seen: Counter[str] = Counter()
    for _, cells, is_valid in _rows(lines, separator):
        seen[_evidence(cells, separator, width) if is_valid else "stray"] += 1
        if seen["stray"] > 100 + seen["needed"] + seen["all"]:
            break
    quoted = (
        seen["needed"] > seen["stray"]
        or (seen["all"] and seen["all"] + seen["needed"] >= 0.8 * (seen.total() - seen["title"]))
        or (seen["commas"] > seen["wrapped"] and not seen["stray"] + seen["bare comma"])
    )
    return bool(quoted), seen


def _evidence(cells: list[str], separator: str, width: int) -> str:
    """What one row says about its quotes.

    They are `needed` around a separator, line break or quote; around `all` of its cells; around
    just those with `commas`; `wrapped` around another cell; or `stray`, where CSV has none.
    """
    quoted = [cell.strip()[1:-1] for cell in cells if _QUOTED.match(cell)]
    bare = "".join(cell for cell in cells if not _QUOTED.match(cell))
    if '"' in bare:
        return "stray"
    if not quoted:
        return "title" if len(cells) < 2 else "bare comma" if "," in bare else "none"
    if any(separator in cell or "\n" in cell for cell in quoted):
        # If each line is a whole row as it stands, two stray quotes only happen to match.
        lines = filter(str.strip, separator.join(cells).split("\n"))
        whole = all(len(line.split(separator)) == width for line in lines)
        return "stray" if whole or len(cells) != width else "needed"
    if '"' in "".join(quoted):
        return "needed"
    if not any(map(str.isalpha, bare)):
        return "all"
    # Excel quotes just the cells with a comma. A real quotation shows on the other side too.
    like_excel = all("," in it for it in quoted) and not re.search("[,“”„«»「」『』‘]", bare)
    return "commas" if like_excel else "wrapped"


def unquoted_rows(lines: Iterable[str], separator: str) -> Rows:
    for number, cells, is_valid in _rows(lines, separator):
        # A row typed by hand, as in `"Stop," he said`, is safe only if no quotation is cut in two.
        is_broken = not is_valid and any(cell.count('"') % 2 for cell in cells)
        texts = list(map(_unquoted if is_valid else str.strip, cells))
        yield number, Dropped(Drop.BROKEN_QUOTES, texts) if is_broken else texts


def _unquoted(cell: str) -> str:
    if '"' in cell and _QUOTED.match(cell):
        cell = cell.strip()[1:-1].replace('""', '"')
    return cell.strip()


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str], bool]]:
    """Each row's cells, still in their quotes. A line that is not valid CSV harms no other."""
    cell = re.compile(f'({_QUOTED.pattern}|(?! *").*?){re.escape(separator)}')

    def split(text: str) -> list[str]:
        cells = cell.findall(text + separator)
        return cells if separator.join(cells) == text else []

    numbered: Iterator[tuple[int, str]] = enumerate(lines, 1)
    while first := next(numbered, None):
        number, line = first
        cells = split(line) if '"' in line else line.split(separator)
        if not cells:  # a cell may go on, to the next line that has an odd number of quotes
            (numbered, ahead), text = tee(numbered), line
            for _, following in islice(ahead, MAX_CELL_LINES - 1):
                text += "\n" + following
                if following.count('"') % 2:
                    break
            numbered = ahead if (cells := split(text)) else numbered
        yield number, cells or line.split(separator), bool(cells)
