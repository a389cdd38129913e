"""What was asked of a run and what that came to, in `run.json`; and its result, in `score.json`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, TypedDict, cast

import numpy as np

from flax_transformer.config import CORPORA, Request, Settings
from flax_transformer.data.readers.sources import local_paths, recorded_source
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.data.splitting import UNKNOWN, Sentences, Split, restore_split
from flax_transformer.errors import InputError
from flax_transformer.runs import files, migrate
from flax_transformer.runs.files import CONFIG, RECORD, SCORE
from flax_transformer.runs.metrics import Row, read_metrics
from flax_transformer.runs.pairs import checked, open_corpora, read_sentences, sentences_of
from flax_transformer.runs.saved_model import read_config

GIVEN_IN_PYTHON = "(pairs given in Python)"
TYPES: dict[str, Any] = {
    **dict.fromkeys(CORPORA, list),
    "chosen": dict,
    **dict.fromkeys(("settings", "checksums"), (dict, NoneType)),
    **dict.fromkeys(("init_from", "fingerprint", "held_out"), (str, NoneType)),
}


@dataclass(frozen=True)
class Record:
    """A run records its request at once, and the rest when it has read its corpus."""

    request: Request
    settings: Settings | None = None
    fingerprint: str = ""  # of the training and validation pairs
    held_out: Sequence[int] = ()  # the positions of the pairs that are not trained on
    checksums: Mapping[str, int] = field(default_factory=dict)  # of the config and the tokenizer


class Score(TypedDict):
    bleu: float
    chrf: float
    pairs: int | None
    step: int
    search: str  # such as "beam 4"


def write_record(run: Path, record: Record) -> None:
    """Paths are written so that they hold from any working directory, and URLs without secrets."""
    request, base = record.request, record.request.init_from  # a folder, or else a Hub id
    table = {
        **{name: list(map(_recorded, getattr(request, name))) for name in CORPORA},
        "chosen": request.choices(),
        "init_from": base and str(Path(base).absolute() if Path(base).exists() else base),
        "settings": record.settings and record.settings.table(),
        "fingerprint": record.fingerprint,
        "held_out": " ".join(map(str, record.held_out)),
        "checksums": record.checksums,
    }
    files.write_json(run / RECORD, table)


def _recorded(source: Any) -> str:
    return recorded_source(str(source)) if isinstance(source, str | Path) else GIVEN_IN_PYTHON


def read_record(run: Path) -> Record:
    path = run / RECORD
    table = migrate.record(*files.read_json(path))
    files.check_keys(table, TYPES, path)
    for key, value in table.items():
        if not isinstance(value, TYPES.get(key, ())):
            raise InputError(f"{path} is damaged at {key!r}; restore it from a copy")
    if table["settings"] is not None:
        files.check_keys(table["settings"], migrate.MODEL_KEYS + migrate.TRAINING_KEYS, path)
    request = Request(table["data"], table["valid"], table["train_only"], table["init_from"])
    try:
        return Record(
            request.choosing(table["chosen"]),
            table["settings"] and Settings.from_table(table["settings"]),
            table["fingerprint"],
            list(map(int, (table["held_out"] or "").split())),
            table["checksums"] or {},
        )
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a copy") from error


def read_settings(run: str | Path) -> dict[str, Any]:
    """A flat table to show. The model's own settings are as its config.json has them now."""
    run, table = files.find_run(run), {}
    if (run / RECORD).is_file():
        record = read_record(run)
        for name in CORPORA:
            if sources := getattr(record.request, name):
                table[name] = ", ".join(map(without_secrets, sources))
        table |= record.settings.table() if record.settings else record.request.choices()
    if (run / CONFIG).is_file():
        table |= read_config(run).table()
    return table


def read_split(run: Path, record: Record) -> Split:
    """The run's own training and validation pairs, read again from the corpora of `record`."""
    assert record.settings
    config, held = record.settings.data, np.array(sorted({*record.held_out}), int)
    if split := migrate.split(run, record.request, config, held):
        return split
    return checked(restore_split(*open_corpora(record.request, config), held), record.fingerprint)


def sentences_seen(run: str | Path, later_runs: tuple[Path, ...] = ()) -> Sentences:
    """What a model has trained on, so that fine-tuning it holds none of that out for validation.

    If the run has no list of them, they come from its corpus, as long as that is still the same.
    """
    try:
        run = files.find_run(run).resolve()
        if (saved := read_sentences(run)) is not None:
            return saved
        record = read_record(run)
        request = record.request
        paths = [path for source in request.data + request.valid for path in local_paths(source)]
        if run in later_runs or not record.settings or any(path.is_fifo() for path in paths):
            return UNKNOWN
        training = read_split(run, record).training
    except InputError:
        return UNKNOWN
    earlier = sentences_seen(request.init_from, (*later_runs, run)) if request.init_from else None
    return sentences_of(training, earlier)


def read_history(run: str | Path) -> list[Row]:
    """The metrics, in which each validation says whether its weights were kept."""
    return migrate.mark_best(read_metrics(run))


def final_score(run: str | Path) -> Score | None:
    """The score that the run ended with. One that has not ended has that of a greedy validation."""
    run = files.find_run(run)
    with suppress(InputError):
        table = files.read_json(run / SCORE)[0]
        files.check_keys(table, Score.__annotations__, run / SCORE)
        return cast(Score, table)
    kept = [row for row in read_history(run) if row.get("best")]
    if not kept:
        return None
    bleu, chrf, step = kept[-1]["bleu"], kept[-1].get("chrf", float("nan")), kept[-1]["step"]
    return Score(bleu=bleu, chrf=chrf, pairs=None, step=step, search="greedy")
