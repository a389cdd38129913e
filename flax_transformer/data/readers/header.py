"""Whether a table has a header, and in which of its first rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from flax_transformer.data.readers.columns import SENTENCE_END, column_at
from flax_transformer.data.readers.labels import UNMISTAKABLE, find_column, is_position, label_of

SEARCHED_ROWS = 30
Cells = Sequence[str]


def find_header(rows: Sequence[Cells], wanted: Sequence[str]) -> tuple[int | None, int]:
    """The header's index, if there is one, and that of the first row below it and any title."""
    header = named_header(rows, wanted)
    if header is None:
        start = _below_details(rows)
        full = [at for at in range(start, len(rows)) if sum(map(bool, rows[at])) >= 2]
        if len(full) < 3 or not _is_unlike(rows[full[0]], [rows[at] for at in full[1:200]]):
            return None, start
        header = full[0]
    # Of two rows of names the lower is the header, unless it names other languages than the upper.
    if rows[header + 2 :] and named_header(rows[header + 1 :], wanted) == 0:
        upper, lower = ({label_of(it).language for it in row} for row in rows[header : header + 2])
        if len(upper - {None}) < 2 or lower - {None} <= upper:
            header += 1
    return header, header + 1


def named_header(rows: Sequence[Cells], wanted: Sequence[str] = ()) -> int | None:
    """The row that holds the names in --columns, or names that are known for what they are."""
    names = [part for part in wanted if not is_position(part)]
    is_below_pair = False  # a row just above might be one
    for index, row in enumerate(rows[:SEARCHED_ROWS]):
        below = [it for it in rows[index + 1 : index + 200] if any(it)]
        filled = {at: cell for at, cell in enumerate(row) if cell}
        own = filled
        if len(filled) > 2:  # in a column of language codes, `en` is a value and no name
            own = {at: it for at, it in filled.items() if not _is_code(it, column_at(below, at))}
        if names and all(find_column(name, list(own.values())) for name in names):
            return index
        if sum(bool(SENTENCE_END.search(cell)) for cell in row) >= 2:
            return None
        # In a column of `note 1`, `note 2`, a cell that repeats its neighbours is no name.
        around = [other for other in rows[max(index - 1, 0) : index + 2] if other != row]
        cells = [it for at, it in own.items() if not _is_among(it, column_at(around, at))]
        if is_below_pair:  # in a list of words `it` and `es` are a pair, so only full names count
            cells = [it for it in cells if _is_spelt_out(it) and label_of(it).is_side]
        elif _names_one_language_twice(cells) or _names_rare_languages(cells, below):
            return index
        if len({label for label in map(label_of, cells) if label.certain}) >= 2:
            return index
        is_below_pair = bool(filled) and (is_below_pair or len(filled) >= 2)
    return None


def _names_one_language_twice(row: Cells) -> bool:
    """As `en, en` does above corrections of grammar. `no, no` is more likely a pair."""
    repeated = (label_of(cell) for cell in row if row.count(cell) > 1 and cell.lower() != "no")
    return any(label.language and label.certain for label in repeated)


def _names_rare_languages(row: Cells, below: Sequence[Cells]) -> bool:
    """`fr, bam` and `French, Bambara` are headers, but `sun, sol` may be a pair.

    So it takes two of three signs: both cells could name a side; one clearly names a language;
    the rows below are sentences that use neither word.
    """
    labels = {label_of(cell) for cell in row}
    clear = [label_of(cell) for cell in row if _is_spelt_out(cell) or cell.lower() in UNMISTAKABLE]
    words = set(re.findall(r"\w+", " ".join(map(" ".join, below)).lower()))
    signs = [
        sum(label.is_side for label in labels) >= 2,
        any(label.language and label.certain for label in clear),
        sum(map(could_be_names, below)) < len(below) / 2 and words.isdisjoint(map(str.lower, row)),
    ]
    return len(labels) >= 2 and sum(signs) >= 2 and all(re.fullmatch(r"[\w-]+", it) for it in row)


def _is_unlike(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether a first row shows by its form that it holds names, in whatever language."""
    filled = [cell for cell in row if cell]
    if len(set(filled)) < len(filled) or not could_be_names(row):
        return False
    if filled == [str(number) for number in range(len(filled))]:  # as pandas names columns
        return any(map(str.isalpha, "".join(below[0])))
    own_scripts = {script_of([cell]) for cell in filled}
    for at, name in enumerate(row):
        if len(cells := column_at(below, at)) < 2:
            continue
        is_numbered = all(map(is_position, cells)) and not is_position(name)
        is_coded = _is_code(cells[0], cells) and len(set(cells)) == 1
        is_about = label_of(name).role == "about" and not _is_among(name, cells[:1])
        if len(row) > 2 and (is_numbered or is_about or (is_coded and name not in cells)):
            return True
        if re.fullmatch(r"\w+_\w+", name) and "_" not in "".join(cells):
            return True
        # Names are all in one script, while the columns under them may each have their own.
        scripts = {script_of([cell]) for cell in cells} - {None}
        if name and scripts and len(own_scripts) == 1 and own_scripts.isdisjoint([*scripts, None]):
            return True
    return False


def _below_details(rows: Sequence[Cells]) -> int:
    """Past a block such as `Exported: 2024-05-01` that an empty row parts from the table."""
    end = next((at for at, row in enumerate(rows[:SEARCHED_ROWS]) if not any(row)), 0)
    filled = [[cell for cell in row if cell] for row in rows]
    block, below = filled[:end], [row for row in filled[end:] if row]

    def is_detail(cells: Cells) -> bool:
        return cells[0].endswith(":") or bool(re.fullmatch(r"[\d\s:/.,TZ+-]+", cells[-1]))

    if not below or any(SENTENCE_END.search(row[-1]) for row in block if len(row) > 1):
        return 0
    marked = any(len(row) == 1 or is_detail(row) for row in block)
    all_titles = all(len(row) == 1 for row in block)
    unlike = not any(map(is_detail, below)) and not all(map(could_be_names, below))
    return end if marked and (all_titles or unlike) else 0


def could_be_names(row: Cells) -> bool:
    return all(len(cell.split()) <= 3 and len(cell) <= 40 for cell in row) and not any(
        SENTENCE_END.search(cell) for cell in row if cell.lower() not in ("no.", "nr.")
    )


def script_of(texts: Iterable[str]) -> str | None:
    """The commonest script among the letters, such as LATIN or CJK."""
    letters = (letter for text in texts for letter in text[:60] if letter.isalpha())
    scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in letters)
    scripts["CJK"] += scripts.pop("HIRAGANA", 0) + scripts.pop("KATAKANA", 0)
    script, count = scripts.most_common(1)[0]
    return script if count else None


def _is_code(cell: str, below: Cells) -> bool:
    codes = (bool(label_of(other).language) for other in below)
    return bool(label_of(cell).language) and sum(codes) > 0.8 * len(below)


def _is_spelt_out(name: str) -> bool:
    return len(name.encode(errors="replace")) > 3


def _is_among(cell: str, others: Cells) -> bool:
    """Whatever their digits."""
    return re.sub(r"\d+", "", cell) in (re.sub(r"\d+", "", other) for other in others)
