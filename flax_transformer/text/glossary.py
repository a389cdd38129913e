"""A glossary: terms whose translation is given. Each one that a text holds becomes a span."""

import csv
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import regex

from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.summary import Pair, excerpt
from flax_transformer.data.variation import UNSPACED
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
        return Glossary(read_terms(Path(terms), languages))
    if not isinstance(terms, Glossary | Mapping | None):
        raise InputError(f"glossary takes a dict of terms or a file, not {excerpt(terms)}")
    return terms if isinstance(terms, Glossary) else Glossary(terms or {})


def _composed(unit: str) -> str:
    return " " if unit.isspace() else unicodedata.normalize("NFC", unit).replace("’", "'")


def read_terms(path: Path, languages: Sequence[str | None]) -> list[Pair]:
    """The first two columns of a TSV or CSV file, or those that its header names.

    The first row is a header only if it names two different languages or sides.
    """
    try:
        text = decode(path.read_bytes(), "text").lstrip("\ufeff")
    except (OSError, InputError) as error:
        raise InputError(f"cannot read the glossary {path}: {error}") from error
    rows = [(number, row) for number, row in enumerate(_table(text), 1) if "".join(row).strip()]

    columns = [0, 1]
    names = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    labels = [label_of("source" if name == "term" else name) for name in names]
    named = [label.language or label.role if label.certain else None for label in labels]
    if len(named) > 1 and all(label.is_side for label in labels[:2]) and None not in named[:2]:
        if named[0] != named[1]:
            del rows[0]
        for wanted in [label_of(it or "").language for it in languages], ["source", "target"]:
            if all(it and it in named for it in wanted):
                columns = list(map(named.index, wanted))
    for number, row in rows:
        if len(row) <= max(columns):
            raise InputError(
                f"line {number} of the glossary {path} has no translation; put a tab or a comma "
                "between a term and its translation"
            )
    return [(row[columns[0]], row[columns[1]]) for _, row in rows]


def _table(text: str) -> list[list[str]]:
    lines = text.splitlines()
    if "\t" in text:
        return [_unquoted(line.split("\t")) for line in lines]
    separators = sorted(",;", key=lambda it: -text.count(it))
    tables = [list(csv.reader(lines, delimiter=it, skipinitialspace=True)) for it in separators]
    return max(tables, key=lambda table: sum(len(row) > 1 for row in table))


def _unquoted(cells: list[str]) -> list[str]:
    """A spreadsheet quotes all cells, or those with a comma or a quote. Other quotes are text."""
    texts = []
    for cell in cells:
        quoted = QUOTED.fullmatch(cell)
        if quoted and (regex.search('[,"]', quoted[1]) or all(map(QUOTED.fullmatch, cells))):
            cell = quoted[1].replace('""', '"')
        texts.append(cell)
    return texts
