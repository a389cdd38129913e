"""Whether a table has a header, and in which of its first rows."""

import re
from collections.abc import Sequence

from flax_transformer.data.readers.columns import SENTENCE_END, Cells, column_at
from flax_transformer.data.readers.labels import UNMISTAKABLE, find_column, is_position, label_of
from flax_transformer.data.scripts import script_of

SEARCHED_ROWS = 30


def find_header(rows: Sequence[Cells], wanted: Sequence[str]) -> tuple[int | None, int]:
    """The header's index, if there is one, and that of the first row below it and any title."""
    header = named_header(rows, wanted)
    if header is None:
        start = _below_details(rows)
        full = [at for at in range(start, len(rows)) if sum(map(bool, rows[at])) >= 2]
        if len(full) < 2 or not _looks_like_names(rows[full[0]], [rows[at] for at in full[1:200]]):
            return None, start
        header = full[0]
    elif rows[header + 2 :] and named_header(rows[header + 1 :], wanted) == 0:
        # A second row of names must add the languages, or the sides, that the first one lacks.
        upper, lower = (sum(map(_names_a_language, row)) for row in rows[header : header + 2])
        roles = {label_of(cell).role for cell in rows[header + 1]}
        if (lower >= 2 and not upper) or {"source", "target"} <= roles:
            header += 1
    return header, header + 1


def named_header(rows: Sequence[Cells], wanted: Sequence[str] = ()) -> int | None:
    """The row that holds the names in --columns, or two names that are known for what they are."""
    asked = [part for part in wanted if not is_position(part)]
    is_below_pair = False  # a row just above might be one
    for index, row in enumerate(rows[:SEARCHED_ROWS]):
        near = [it for it in rows[max(index - 1, 0) : index + 200] if any(it) and it != row]
        names = [it for at, it in enumerate(row) if not _is_value(it, column_at(near, at), row)]
        if asked and all(find_column(name, names) for name in asked):
            return index
        if sum(bool(SENTENCE_END.search(cell)) for cell in row) >= 2:
            return None
        if is_below_pair:  # in a list of words, `it` and `es` are a pair
            names = list(filter(_clearly_names_a_side, names))
        elif _names_rare_languages(list(filter(None, names)), near):
            return index
        if len({label for label in map(label_of, names) if label.certain}) >= 2:
            return index
        is_below_pair = any(row) and (is_below_pair or sum(map(bool, row)) >= 2)
    return None


def _is_value(cell: str, near: Cells, row: Cells) -> bool:
    """`note 1` beside `note 2` is no name, and nor is `en` in a column of language codes."""
    if len(row) > 2 and label_of(cell).language:
        return sum(bool(label_of(other).language) for other in near) > 0.8 * len(near)
    return any(re.sub(r"\d+", "", cell) == re.sub(r"\d+", "", other) for other in near[:2])


def _clearly_names_a_side(cell: str) -> bool:
    is_clear = len(cell.encode(errors="replace")) > 3 or cell.lower() in UNMISTAKABLE
    return is_clear and label_of(cell).certain and label_of(cell).is_side


def _looks_like_names(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether a first row shows by its form that it holds names, in whatever language."""
    names = [cell for cell in row if cell]
    if not could_be_names(row):
        return False
    if len(set(names)) < len(names):  # as `en, en` above corrections of grammar
        return any(names.count(name) > 1 and _names_a_language(name) for name in names)
    if names == [str(number) for number in range(len(names))]:  # as pandas names columns
        return any(map(str.isalpha, "".join(below[0])))
    own_scripts = {script_of([name]) for name in names}
    for at, name in enumerate(row):
        if len(cells := column_at(below, at)) < (2 if name else max(2, len(below))):
            continue
        scripts = {script_of([cell]) for cell in cells} - {None}
        is_one_code = len(set(cells)) == 1 and label_of(cells[0]).language and name != cells[0]
        heads_numbers = not scripts and not re.search(r"\d|^n/?an?$", name, re.IGNORECASE)
        is_about = label_of(name).role == "about" and not _is_value(name, cells, row)
        if len(row) > 2 and (is_one_code or heads_numbers or is_about):
            return True
        if re.fullmatch(r"\w+_\w+", name) and "_" not in "".join(cells):
            return True
        # Names are all in one script, while the columns under them may each have their own.
        if name and scripts and len(own_scripts) == 1 and own_scripts.isdisjoint([*scripts, None]):
            return True
    return False


def _names_a_language(cell: str) -> bool:
    return bool(label_of(cell).language) and label_of(cell).certain and cell.lower() != "no"


def _names_rare_languages(row: Cells, below: Sequence[Cells]) -> bool:
    """`fr, bam` and `French, Bambara` are headers, but `sun, sol` may be a pair.

    So it takes two of three signs: both cells could name a side; one clearly names a language;
    the rows below are sentences that use neither word.
    """
    labels = set(map(label_of, row))
    words = set(re.findall(r"\w+", " ".join(map(" ".join, below)).lower()))
    signs = [
        sum(label.is_side for label in labels) >= 2,
        any(_clearly_names_a_side(cell) and label_of(cell).language for cell in row),
        sum(map(could_be_names, below)) < len(below) / 2 and words.isdisjoint(map(str.lower, row)),
    ]
    return len(labels) >= 2 and sum(signs) >= 2 and all(re.fullmatch(r"[\w-]+", it) for it in row)


def _below_details(rows: Sequence[Cells]) -> int:
    """Past a block such as `Exported: 2024-05-01` that an empty row parts from the table."""
    end = next((at for at, row in enumerate(rows[:SEARCHED_ROWS]) if not any(row)), 0)
    filled = [[cell for cell in row if cell] for row in rows]
    block, below = [row for row in filled[:end] if len(row) > 1], list(filter(None, filled[end:]))

    def is_detail(row: Cells) -> bool:
        return row[0].endswith(":") or bool(re.fullmatch(r"[\d\s:/.,TZ+-]+", row[-1]))

    if not below or any(SENTENCE_END.search(row[-1]) for row in block):
        return 0
    is_marked = len(block) < end or any(map(is_detail, block))  # by a title, or by such a row
    is_unlike = not any(map(is_detail, below)) and not all(map(could_be_names, below))
    return end if not block or (is_marked and is_unlike) else 0


def could_be_names(row: Cells) -> bool:
    return all(len(cell.split()) <= 3 and len(cell) <= 40 for cell in row) and not any(
        SENTENCE_END.search(cell) for cell in row if cell.lower() not in ("no.", "nr.")
    )
