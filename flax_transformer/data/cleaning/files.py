"""`clean`: a corpus in; its good pairs, and if wanted the others, out."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from flax_transformer.data.cleaning.filters import without_noise
from flax_transformer.data.corpus import Corpus, Source, open_corpus
from flax_transformer.data.pairs import reading_config
from flax_transformer.data.readers.delimited import quoting_of
from flax_transformer.data.readers.formats import JSON_SUFFIXES
from flax_transformer.data.readers.header import find_header
from flax_transformer.data.readers.sources import local_paths
from flax_transformer.data.readers.tables import SAMPLED_ROWS
from flax_transformer.errors import InputError, note
from flax_transformer.outputs import check_output, replacing

Writer = Callable[[Iterable[Any]], object]  # takes one row
Examples = dict[str, list[dict[str, Any]]]

EXAMPLES = 3  # for each reason
# These name a format that is not written. Any other name gets text.
UNWRITTEN = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".xls", ".xlsx", ".parquet", ".tmx")
_BREAKS = re.compile("[\t\r\n]+")


@dataclass(frozen=True)
class Cleaning:
    """What `clean` did. An example has the `line`, `source` and `target` of a dropped pair."""

    read: int
    kept: int
    dropped: dict[str, int]
    examples: Examples


def clean(
    source: Source, out: str | Path, *, rejected: str | Path | None = None, **settings: Any
) -> Cleaning:
    """Write the good pairs of a corpus to `out`, in their order, and the others to `rejected`.

    `source` is what `train` takes as a corpus, and `settings` are those for reading it, such as
    `columns="en,de"`. A file is TSV, unless its name ends in `.csv` or `.jsonl`.
    If the corpus names its languages, so does `out`.
    """
    config = reading_config(settings)
    paths = [Path(path).expanduser() for path in (out, rejected) if path is not None]
    inputs = local_paths(str(source)) if isinstance(source, str | Path) else []
    _check_destinations(paths, inputs)
    try:
        with _rows_to(out, inputs) as keep, _rows_to(rejected or os.devnull, inputs) as reject:
            corpus = open_corpus([source], config)
            note("\n".join(corpus.stores[0].layout.lines()))
            corpus = without_noise(corpus)
            if not len(corpus):
                raise corpus.summary.refusal("cleaning leaves no pair")
            examples = _write(corpus, _readable(corpus, paths[0], keep), reject)
    except OSError as error:
        raise InputError(
            f"cannot write {' or '.join(map(str, paths))}: {error.strerror}; "
            "mend that, or name another file"
        ) from error
    summary = corpus.summary
    dropped = {reason.value: count for reason, count in summary.dropped.items()}
    return Cleaning(summary.read, summary.kept, dropped, examples)


def _write(corpus: Corpus, keep: Writer, reject: Writer) -> Examples:
    examples: Examples = {}
    for line, reason, pair in corpus.entries():
        if reason is None:
            keep(pair)
            continue
        reject([line, reason.value, *pair])
        if len(shown := examples.setdefault(reason.value, [])) < EXAMPLES:
            shown.append({"line": line, "source": pair[0], "target": pair[1]})
    return examples


def _readable(corpus: Corpus, path: Path, write: Writer) -> Writer:
    """Write any header. Gives a writer of pairs that no reader takes for names or for quoting."""
    suffix = path.suffix.lower()
    names = [language for language in corpus.stores[0].layout.languages if language]
    if len(names) < 2:
        head = [list(pair) for pair in islice(corpus, SAMPLED_ROWS)]
        needs_none = suffix != ".csv" and find_header(head, []) == (None, 0)
        names = [] if needs_none else ["source", "target"]
    elif names[0] == names[1]:
        names = [f"source_{names[0]}", f"target_{names[1]}"]
    if suffix in JSON_SUFFIXES and names:
        return lambda pair: write(dict(zip(names, pair, strict=True)))
    if names:
        write(names)
    # A TSV file has no escapes, unless the text's own quotes would be taken for them.
    lines = chain(["\t".join(names)] if names else [], map(_tab_separated, corpus))
    if suffix not in (".csv", *JSON_SUFFIXES) and quoting_of(lines, "\t", 2)[0]:
        return lambda pair: write(['"' + text.replace('"', '""') + '"' for text in pair])
    return write


def _tab_separated(row: Iterable[Any]) -> str:
    return "\t".join(_BREAKS.sub(" ", str(cell)) for cell in row)


def _check_destinations(paths: Sequence[Path], inputs: list[Path]) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"--out and --rejected are both {paths[0]}; give two different files")
    for path, option in zip(paths, ("--out", "--rejected"), strict=False):
        if path.suffix.lower() in UNWRITTEN:
            raise InputError(f"cannot write {path.suffix} files; name a .tsv, .csv or .jsonl file")
        if re.search(r"\.\w+,", str(path)):
            raise InputError(
                f"{option} takes one file for both sides, such as clean.tsv, not {path}"
            )
        check_output(path, option, inputs)


@contextmanager
def _rows_to(name: str | Path, inputs: list[Path]) -> Iterator[Writer]:
    """Gives a function that writes a row. A file is replaced only once all its rows are written."""
    path = Path(name).expanduser()
    with (
        replacing(path, inputs) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if path.suffix.lower() == ".csv":
            yield csv.writer(file).writerow
        elif path.suffix.lower() in JSON_SUFFIXES:
            yield lambda row: print(json.dumps(row, ensure_ascii=False), file=file)
        else:
            yield lambda row: print(_tab_separated(row), file=file)
