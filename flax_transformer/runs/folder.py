"""Taking hold of a run's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from flax_transformer.errors import InputError
from flax_transformer.runs import files
from flax_transformer.runs.files import LOCK, RECORD
from flax_transformer.runs.metrics import has_begun
from flax_transformer.runs.saved_model import SavedModel, write_architecture, write_weights

NEEDED = "model", files.STATE, RECORD, files.METRICS, files.SENTENCES, files.SCORE


@contextmanager
def claimed(out: str | Path | None, resume: bool = False) -> Iterator[Path]:
    """The folder, for this process alone. The system frees the lock if the process dies.

    A new run that fails before its first step is undone, so the mended command can use its name.
    """
    if resume and out is None:
        raise InputError("--resume needs the run's folder: add --out RUN")
    existed = out is not None and Path(out).exists()
    run = _new_folder() if out is None else Path(out)
    _check_usable(run, resume)
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another process is training in {run}; stop it first, or choose another --out"
        ) from None
    try:
        with lock:
            yield run
    except BaseException as error:
        can_resume = not isinstance(error, Exception) and (run / RECORD).is_file()
        if not (resume or can_resume or has_begun(run)):
            _clear(run)
            if not existed:
                with suppress(OSError):
                    run.rmdir()
        raise


def create_run(out: str | Path, saved: SavedModel) -> Path:
    """A run that holds only a model, as an import gives."""
    tokenizer = saved.tokenizer
    if not saved.config.output_vocab_size:
        # Otherwise a fine-tuning would ban tokens that this model can write.
        tokenizer = tokenizer.all_writable()
    with claimed(out) as run:
        write_architecture(run, saved.settings, tokenizer)
        write_weights(run, saved.params)
    return run


def own_paths(run: str | Path) -> list[Path]:
    """What the run cannot do without, as far as it exists."""
    return [path for name in NEEDED if (path := files.find_run(run) / name).exists()]


def _new_folder() -> Path:
    """A folder named after the time, which no other process has taken."""
    stamp, numbers = datetime.now().strftime("%Y%m%d-%H%M%S"), count(1)
    while True:
        folder = Path("runs", stamp if (number := next(numbers)) == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder


def _check_usable(run: Path, resume: bool) -> None:
    if resume:
        if not (run / RECORD).is_file():
            raise InputError(f"{run} holds no run to resume; leave out --resume to start one")
    elif run.exists() and not run.is_dir():
        raise InputError(f"{run} is a file; choose another --out")
    elif (run / RECORD).is_file():
        raise InputError(
            f"{run} already holds a run; add --resume to continue it, or choose another --out"
        )
    elif run.exists() and any(each.name not in (LOCK, f"{RECORD}.part") for each in run.iterdir()):
        raise InputError(f"{run} already holds files; choose an empty or new folder for --out")


def _clear(run: Path) -> None:
    for name in (*NEEDED, files.TENSORBOARD, LOCK):
        shutil.rmtree(run / name, ignore_errors=True)
        with suppress(OSError):
            (run / name).unlink()
