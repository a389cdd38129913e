"""Two files in which line n of one translates line n of the other."""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import PurePath

from flax_transformer.data.readers.columns import choose_columns, columns_of
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.readers.text import TextFile
from flax_transformer.data.summary import Entry, Pair, Reading, excerpt
from flax_transformer.errors import InputError

_INLINE = "a|b|i|u|g|x|br|em|big|small|span|strong|font|code|tt|sub|sup|ph|unk"
# What both of two aligned lines may be instead of text, and from what share it is no accident.
_NOT_TEXT = {
    "SGML or XML markup": (rf"<(?!(?:{_INLINE})\b)(\w+)(?:\s[^<>]*>|(?:\s[^<>]*)?>.+</\1>)", 0.01),
    "timed text": (r"\[?\d+(:)\d\d(?:\]?|[:.,]\d\d.*)", 0.2),
}


def read_aligned(files: list[TextFile], reading: Reading) -> Iterator[Entry]:
    reading.format, (first, second) = "two aligned files", files
    has_ids = _is_table(first) and _is_table(second)
    if has_ids:
        reading.notes.append("the first column of both files is an ID, and is left out")
    languages = _suffix_languages(files)
    names = side_names(first.name, second.name) or languages
    head = islice(zip(first.lines(), second.lines(), strict=False), 99)
    source, target = choose_columns(columns_of(names, list(head), 2), reading, in_order=True)
    if languages and not any(reading.languages):  # as in src.en,tgt.en
        reading.languages = [languages[source], languages[target]]

    suspects: dict[str, list[str]] = {kind: [] for kind in _NOT_TEXT}
    for number, lines in _line_pairs(first, second):
        if has_ids:
            lines = _without_ids(lines, number, reading)
        for kind in _markup_in(lines):
            suspects[kind].append(excerpt(lines[0]))
        yield number, (lines[source], lines[target])
    for kind, found in suspects.items():
        if len(found) > max(1, _NOT_TEXT[kind][1] * number) and not reading.config.as_text:
            raise InputError(
                f"{reading.name} is {kind}, with lines such as {found[0]}; keep only the "
                "sentences, or give --as-text if those lines are meant to be translated"
            )


def _suffix_languages(files: list[TextFile]) -> list[str]:
    """`en` and `de` for `news.en` and `forward.de`; none, unless each file names just one."""
    labels = (map(label_of, PurePath(file.name).suffixes) for file in files)
    found = [[it.language for it in own if it.certain and not it.variety] for own in labels]
    named = [list(filter(None, own)) for own in found]
    return [own[0] for own in named] if all(len(own) == 1 for own in named) else []


def _line_pairs(first: TextFile, second: TextFile) -> Iterator[tuple[int, Pair]]:
    for number, (one, other) in enumerate(zip_longest(first.lines(), second.lines()), 1):
        if one is not None and other is not None:
            yield number, (one.strip(" "), other.strip(" "))
        elif (one or other or "").strip():  # blank lines at the end shift nothing
            counts = [sum(1 for _ in file.lines()) for file in (first, second)]
            raise InputError(
                f"{second.name} has {counts[1]} lines but {first.name} has {counts[0]}; "
                "the files must align line by line"
            )


def _without_ids(lines: Pair, number: int, reading: Reading) -> Pair:
    """Two tables are the sides of one corpus only if each line is a shared ID, a tab and a text."""
    (one_id, _, one), (other_id, _, other) = (line.partition("\t") for line in lines)
    is_id = one_id == other_id and re.search(r"\d", one_id) and one_id.count(" ") < 3
    if "".join(lines).strip() and not (is_id and "\t" not in (one + other).strip()):
        raise InputError(
            f"{reading.name}: both files hold columns, but line {number} is not the same ID in the "
            "first column and then one text. If they are two languages, align them and remove all "
            "but the text; if each holds whole pairs, repeat --data"
        )
    return one, other


def _markup_in(lines: Pair) -> Iterator[str]:
    """The kinds of markup that both lines are."""
    if lines[0][:1] in "<[0123456789":  # most lines are spared the patterns
        for kind, (pattern, _) in _NOT_TEXT.items():
            one, other = (re.fullmatch(pattern, line, re.IGNORECASE) for line in lines)
            if one and other and one[1] == other[1]:
                yield kind


def side_names(first: str, second: str) -> list[str]:
    """`en` and `pt_BR` for `a.en` and `a.pt_BR`: where two names differ, if that names sides."""
    for marks in (r"./\\", r"\s./\\_-"):  # whole suffixes first, which keeps zh_CN in one piece
        found = re.fullmatch(rf"(.*[{marks}]|)(.+?)([{marks}].*|)\0\1(.+)\3", f"{first}\0{second}")
        names = [name.replace(".", " ") for name in found.group(2, 4)] if found else []
        spelt = any(f".{'-'.join(order)}." in first for order in (names, names[::-1]))  # by OPUS
        if names and (spelt or all(label_of(name).is_side for name in names)):
            return names
    return []


def source_first(members: list[str], archive: str) -> list[str]:
    """By `src` and `tgt`, or by a direction such as `en-zh` in a name; or else as they stand."""
    names = side_names(*members)
    labels = [label_of(name) for name in names]
    context = f"{members[0]} {archive.rpartition('/')[2]}"
    backwards = labels[0].role == "target" or any(
        f"{second}-{first}" in context and f"{first}-{second}" not in context
        for first, second in (names, [str(label.language) for label in labels])
    )
    return members[::-1] if backwards else members


def _is_table(file: TextFile) -> bool:
    head = list(islice(filter(str.strip, file.lines()), 100))
    marks = "\t,;" if file.suffix == ".csv" else "\t"
    return any(sum(mark in line.strip() for line in head) > 0.9 * len(head) for mark in marks)
