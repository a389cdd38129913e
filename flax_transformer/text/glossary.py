"""A glossary: terms whose translation is given. Each one that a text holds becomes a span."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import regex

from flax_transformer.data.readers.delimited import unquoted_rows
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.scripts import UNSPACED
from flax_transformer.data.summary import Dropped, Pair, excerpt
from flax_transformer.errors import InputError
from flax_transformer.text.documents import decode
from flax_transformer.text.spans import Found

# Terms are matched unit by unit. A unit is a whole word or number, a run of white space, or else
# one character: a sign, or a letter of a script that has no spaces. So don't is not don, nor C++ C.
UNIT = regex.compile(
    rf"\d++(?:[.,]\d++)++|[\w--[{UNSPACED}\u200c]]++(?:['’]t\b|[+#]++(?![a-z\d]))?|\s++|\X",
    regex.V1,
)
QUOTED = regex.compile(r'"((?:[^"]|"")*+)"')

Key = tuple[str, ...]
Codes = TypeVar("Codes", bound=tuple)  # of the source's language and the target's


class Glossary:
    """Terms match whole words in any case. Of two that differ only in case, the exact one wins."""

    def __init__(self, terms: Mapping[str, str] | Iterable[Pair] = ()) -> None:
        self._terms: dict[Key, dict[Key, str]] = defaultdict(dict)
        self._lengths: dict[str, set[int]] = defaultdict(set)  # of the terms with this first unit
        for term, translation in terms.items() if isinstance(terms, Mapping) else terms:
            if not all(isinstance(it, str) and it.strip() for it in (term, translation)):
                raise InputError(
                    f"the glossary pairs {excerpt(term)} with {excerpt(translation)}; "
                    "a term and its translation must both be text"
                )
            translation = " ".join(translation.strip().splitlines())
            exact = tuple(map(_composed, UNIT.findall(term.strip())))
            key = tuple(map(str.casefold, exact))
            if (other := self._terms[key].setdefault(exact, translation)) != translation:
                raise InputError(
                    f"the glossary translates {excerpt(term)} both as {excerpt(other)} and as "
                    f"{excerpt(translation)}; keep one"
                )
            self._lengths[key[0]].add(len(key))

    def __len__(self) -> int:
        return len(self._terms)

    def find(self, text: str, spans: list[Found]) -> list[Found]:
        """The terms of a text among its other `spans`, in order. The longest is matched first.

        A term may take in a whole span, as "Windows NT4" does, but never a part of one.
        """
        inside = {place for start, end, *_ in spans for place in range(start + 1, end)}
        taken = bytearray(len(text))
        found = []
        for term in sorted(self._matches(text), key=lambda term: term.start - term.end):
            start, end = term.start, term.end
            if start not in inside and end not in inside and not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                found.append(term)
        found += [span for span in spans if not taken[span.start]]
        return sorted(found)

    def _matches(self, text: str) -> Iterable[Found]:
        units = list(UNIT.finditer(text))
        exact = tuple(_composed(unit[0]) for unit in units)
        folded = tuple(map(str.casefold, exact))
        for first, unit in enumerate(folded):
            for length in self._lengths.get(unit, ()):
                last = first + length
                if last <= len(units) and (spellings := self._terms.get(folded[first:last])):
                    translation = spellings.get(exact[first:last]) or next(iter(spellings.values()))
                    yield Found(units[first].start(), units[last - 1].end(), translation)


def open_glossary(
    terms: Glossary | Mapping[str, str] | str | Path | None, languages: Sequence[str | None]
) -> Glossary:
    """From a dict, or from a file, whose header may name the two `languages`."""
    if isinstance(terms, str | Path):
        (pairs,) = read_terms(Path(terms), [tuple(languages)]).values()
        return Glossary(pairs)
    if not isinstance(terms, Glossary | Mapping | None):
        raise InputError(f"glossary takes a dict of terms or a file, not {excerpt(terms)}")
    return terms if isinstance(terms, Glossary) else Glossary(terms or {})


def _composed(unit: str) -> str:
    return " " if unit.isspace() else unicodedata.normalize("NFC", unit).replace("’", "'")


def read_terms(path: Path, directions: Sequence[Codes]) -> dict[Codes, tuple[Pair, ...]]:
    """For each direction that it suits, two columns of a TSV or CSV file.

    The first row is a header only if it names two different languages or sides. With no header,
    the first two columns suit every direction.
    """
    try:
        text = decode(path.read_bytes(), "text").lstrip("\ufeff")
    except (OSError, InputError) as error:
        raise InputError(f"cannot read the glossary {path}: {error}") from error
    rows = {}
    for number, row in _table(text):
        if isinstance(row, Dropped):
            raise InputError(f"line {number} of the glossary {path} has an unclosed quote; mend it")
        if "".join(row).strip():
            rows[number] = row

    names = [cell.strip().lower() for cell in next(iter(rows.values()), [])]
    labels = [label_of("source" if name == "term" else name) for name in names]
    named = [label.language or label.role if label.certain else None for label in labels]
    has_sides = all(label.is_side for label in labels[:2]) and None not in named[:2]
    if len(named) > 1 and has_sides and named[0] != named[1]:
        del rows[min(rows)]
    else:
        named = []

    found = {}
    for codes in directions:
        wanted = [label_of(code or "").language for code in codes]
        sides = next((it for it in (["source", "target"], wanted) if _are_among(it, named)), None)
        # A header of two languages rules out a direction that is known to have others.
        if sides or not (named and all(wanted) and all(label.language for label in labels[:2])):
            found[codes] = _pairs(rows, list(map(named.index, sides)) if sides else [0, 1], path)
    if not found:
        raise InputError(
            f"the glossary {path} is for {names[0]} and {names[1]}, which this model does not "
            "translate; give another, or remove its header"
        )
    return found


def _are_among(wanted: Sequence[str | None], named: Sequence[str | None]) -> bool:
    return all(name and name in named for name in wanted)


def _pairs(rows: Mapping[int, list[str]], columns: list[int], path: Path) -> tuple[Pair, ...]:
    for number, row in rows.items():
        if len(row) <= max(columns):
            raise InputError(
                f"line {number} of the glossary {path} has no translation; put a tab or a comma "
                "between a term and its translation"
            )
    return tuple((row[columns[0]], row[columns[1]]) for row in rows.values())


def _table(text: str) -> list[tuple[int, list[str] | Dropped]]:
    lines = text.splitlines()
    if "\t" in text:
        return [(number, _unquoted(line.split("\t"))) for number, line in enumerate(lines, 1)]
    separators = sorted(",;", key=lambda it: -text.count(it))
    tables = [list(unquoted_rows(lines, separator)) for separator in separators]
    return max(tables, key=lambda table: sum(len(row) > 1 for _, row in table if type(row) is list))


def _unquoted(cells: list[str]) -> list[str]:
    """A spreadsheet quotes all cells, or those with a comma or a quote. Other quotes are text."""
    texts = []
    for cell in cells:
        quoted = QUOTED.fullmatch(cell)
        if quoted and (regex.search('[,"]', quoted[1]) or all(map(QUOTED.fullmatch, cells))):
            cell = quoted[1].replace('""', '"')
        texts.append(cell)
    return texts
