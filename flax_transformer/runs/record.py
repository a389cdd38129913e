"""`run.json`: what was asked of a run, and what that came to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from flax_transformer.config import CORPORA, Choices, Request, Settings
from flax_transformer.data.readers.sources import recorded_source
from flax_transformer.data.readers.urls import without_secrets
from flax_transformer.data.splitting import Split, restore_split
from flax_transformer.errors import InputError
from flax_transformer.runs import files, migrate
from flax_transformer.runs.files import CONFIG, RECORD
from flax_transformer.runs.pairs import checked, open_corpora
from flax_transformer.runs.saved_model import read_config

GIVEN_IN_PYTHON = "(pairs given in Python)"
TYPES: dict[str, Any] = {
    **dict.fromkeys(CORPORA, list),
    "chosen": dict,
    "init_from": (str, NoneType),
    "settings": (dict, NoneType),
    "fingerprint": (str, NoneType),
    "held_out": (str, NoneType),
    "checksums": (dict, NoneType),
}


@dataclass(frozen=True)
class Resolved:
    """What a run fixes for good once it has read its corpus."""

    settings: Settings
    fingerprint: str  # of the training and validation pairs
    held_out: list[int]  # the positions of the pairs that are not trained on
    checksums: Mapping[str, int]  # of the config and the tokenizer, should the weights be lost


@dataclass(frozen=True)
class Record:
    request: Request
    resolved: Resolved | None = None  # a run is recorded before it reads its corpus


def write_record(run: Path, record: Record) -> None:
    """Paths are written so that they hold from any working directory, and URLs without secrets."""
    request, resolved = record.request, record.resolved
    table: dict[str, Any] = dict.fromkeys(TYPES)
    table |= {name: list(map(_recorded, getattr(request, name))) for name in CORPORA}
    table["chosen"] = dict(request.chosen.values)
    if base := request.init_from:  # a folder, or else a Hub id
        table["init_from"] = str(Path(base).absolute() if Path(base).exists() else base)
    if resolved:
        table["settings"] = resolved.settings.table()
        table["fingerprint"] = resolved.fingerprint
        table["held_out"] = " ".join(map(str, resolved.held_out))
        table["checksums"] = resolved.checksums
    files.write_json(run / RECORD, table)


def read_record(run: Path) -> Record:
    path = run / RECORD
    table = migrate.record(*files.read_json(path))
    files.check_keys(table, TYPES, path)
    for key, value in table.items():
        if not isinstance(value, TYPES.get(key, ())):
            raise InputError(f"{path} is damaged at {key!r}; restore it from a copy")
    corpora = {name: table[name] for name in CORPORA}
    record = Record(
        Request(**corpora, init_from=table["init_from"], chosen=Choices(table["chosen"]))
    )
    if table["settings"] is None:
        return record
    files.check_keys(table["settings"], migrate.MODEL_KEYS + migrate.TRAINING_KEYS, path)
    try:
        settings = Settings.from_table(table["settings"])
        held_out = list(map(int, (table["held_out"] or "").split()))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a copy") from error
    resolved = Resolved(settings, table["fingerprint"], held_out, table["checksums"] or {})
    return replace(record, resolved=resolved)


def read_settings(run: str | Path) -> dict[str, Any]:
    """A flat table to show. The model's own settings are as its config.json has them now."""
    run, table = files.find_run(run), {}
    if (run / RECORD).is_file():
        record = read_record(run)
        for name in CORPORA:
            if sources := getattr(record.request, name):
                table[name] = ", ".join(map(without_secrets, sources))
        table |= (
            record.resolved.settings.table() if record.resolved else record.request.chosen.values
        )
    if (run / CONFIG).is_file():
        table |= read_config(run).table()
    return table


def read_split(run: Path, request: Request, resolved: Resolved) -> Split:
    """The run's own training and validation pairs, read again from the corpora of `request`."""
    config, held = resolved.settings.data, np.array(sorted({*resolved.held_out}), int)
    if split := migrate.split(run, request, config, held):
        return split
    return checked(restore_split(*open_corpora(request, config), held), resolved.fingerprint)


def _recorded(source: Any) -> str:
    return recorded_source(str(source)) if isinstance(source, str | Path) else GIVEN_IN_PYTHON
