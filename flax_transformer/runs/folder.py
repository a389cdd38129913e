"""Taking hold of a run's folder, and the record of what was asked of the run."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from types import NoneType
from typing import Any

from flax_transformer.data.tokenizing.tokenizer import FastTokenizer
from flax_transformer.errors import InputError
from flax_transformer.runs import files, saved_model
from flax_transformer.runs.files import LOCK, RECORD, locked
from flax_transformer.runs.metrics import has_begun
from flax_transformer.runs.saved_model import SavedModel

RECORD_TYPES: dict[str, Any] = {
    "data": list,
    "valid": list,
    "chosen": dict,
    "init_from": (str, NoneType),
    "settings": (dict, NoneType),
    "fingerprint": (str, NoneType),
    "held_out": (str, NoneType),
    "checksums": (dict, NoneType),
}


@contextmanager
def claimed(out: str | Path | None, resume: bool = False) -> Iterator[Path]:
    """The folder, for this process alone.

    A new run that fails before its first step is undone, so the mended command can use its name.
    """
    if resume and out is None:
        raise InputError("--resume needs the run's folder: add --out RUN")
    existed = out is not None and Path(out).exists()
    run = _new_folder() if out is None else Path(out)
    if not (run / RECORD).is_file():
        if resume:
            raise InputError(f"{run} holds no run to resume; leave out --resume to start one")
        _check_unused(run)
        run.mkdir(parents=True, exist_ok=True)
    undone = False
    try:
        with locked(run / LOCK, f"another process is training in {run}; stop it first"):
            if not resume:
                _check_unused(run)
            try:
                yield run
            except BaseException as error:
                can_resume = not isinstance(error, Exception) and (run / RECORD).is_file()
                if undone := not (resume or can_resume or has_begun(run)):
                    _clear(run)
                raise
    finally:
        if undone:  # only now, since Windows cannot delete a lock that is held
            with suppress(OSError):
                (run / LOCK).unlink(missing_ok=True)
                if not existed:
                    run.rmdir()


def create_run(out: str | Path, saved: SavedModel) -> Path:
    """A run that holds only a model, as an import gives."""
    tokenizer = saved.tokenizer
    if isinstance(tokenizer, FastTokenizer) and not saved.config.output_vocab_size:
        tokenizer = tokenizer.all_writable()  # or fine-tuning would narrow the model
    with claimed(out) as run:
        saved_model.write_architecture(run, saved.settings, tokenizer)
        saved_model.write_weights(run, saved.params)
    return run


def own_paths(run: str | Path) -> list[Path]:
    """What the run cannot do without, as far as it exists."""
    names = "model", files.STATE, RECORD, files.METRICS, files.SENTENCES
    return [path for name in names if (path := files.find_run(run) / name).exists()]


def write_record(run: Path, record: Mapping[str, Any]) -> None:
    files.write_json(run / RECORD, record)


def read_record(run: Path) -> dict[str, Any]:
    path = run / RECORD
    record = {"held_out": None, "checksums": None} | files.read_json(path)[0]  # new in format 2
    files.check_keys(record, RECORD_TYPES, path)
    for key, value in record.items():
        if not isinstance(value, RECORD_TYPES.get(key, ())):
            raise InputError(f"{path} is damaged at {key!r}; restore it from a copy")
    if record["settings"] is not None:
        files.check_keys(record["settings"], files.MODEL_KEYS + files.TRAINING_KEYS, path)
        record["settings"].setdefault("as_text", True)  # format 1 refused no markup or scores
    return record


def read_settings(run: str | Path) -> dict[str, Any]:
    """The run's settings in one flat table; for an imported run, the model's alone."""
    run = files.find_run(run)
    if not (run / RECORD).is_file():
        return saved_model.read_config(run).table()
    record = read_record(run)
    sources = {key: ", ".join(record[key]) for key in ("data", "valid") if record[key]}
    return sources | (record["settings"] or record["chosen"])


def _new_folder() -> Path:
    """A folder named after the time, which no other process has taken."""
    stamp, numbers = datetime.now().strftime("%Y%m%d-%H%M%S"), count(1)
    while True:
        folder = Path("runs", stamp if (number := next(numbers)) == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder


def _check_unused(run: Path) -> None:
    if run.exists() and not run.is_dir():
        raise InputError(f"{run} is a file; choose another --out")
    if (run / RECORD).is_file():
        raise InputError(
            f"{run} already holds a run; add --resume to continue it, or choose another --out"
        )
    if run.exists() and any(each.name not in (LOCK, f"{RECORD}.part") for each in run.iterdir()):
        raise InputError(f"{run} already holds files; choose an empty or new folder for --out")


def _clear(run: Path) -> None:
    for name in ("model", files.STATE, files.TENSORBOARD):
        shutil.rmtree(run / name, ignore_errors=True)
    for name in (RECORD, files.METRICS, files.SENTENCES):
        (run / name).unlink(missing_ok=True)
