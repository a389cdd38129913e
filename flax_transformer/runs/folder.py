"""Taking hold of a run's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from flax_transformer.errors import InputError
from flax_transformer.runs import files, saved_model
from flax_transformer.runs.files import LOCK, RECORD, locked
from flax_transformer.runs.metrics import has_begun
from flax_transformer.runs.saved_model import SavedModel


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
    if not saved.config.output_vocab_size:
        tokenizer = tokenizer.all_writable()  # or fine-tuning would narrow the model
    with claimed(out) as run:
        saved_model.write_architecture(run, saved.settings, tokenizer)
        saved_model.write_weights(run, saved.params)
    return run


def own_paths(run: str | Path) -> list[Path]:
    """What the run cannot do without, as far as it exists."""
    names = "model", files.STATE, RECORD, files.METRICS, files.SENTENCES, files.SCORE
    return [path for name in names if (path := files.find_run(run) / name).exists()]


def describing_files(run: Path) -> list[Path]:
    """The record, the config and the tokenizer: all that says what the run's job is."""
    weights = run / files.WEIGHTS
    return [
        run / RECORD,
        *(
            path
            for path in run.glob("model/*")
            if path.is_file() and not path.name.startswith(weights.name)
        ),
    ]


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
