"""Writing a run's files whole or not at all, and reading them with their format checked."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flax_transformer.errors import InputError

FORMAT_VERSION = 3

RECORD = "run.json"
METRICS = "metrics.jsonl"
CONFIG = "model/config.json"
WEIGHTS = "model/model.safetensors"
SCORE = "score.json"
SENTENCES = "sentences.npy"
STATE = "state"
FROZEN = "state/frozen.safetensors"
TENSORBOARD = "tensorboard"
REPORT = "report.html"
LOCK = ".lock"


def find_run(run: str | Path) -> Path:
    """The run's folder, given it or its `model` folder."""
    run = Path(run)
    if (run / RECORD).is_file() or (run / CONFIG).is_file():
        return run
    if run.name == "model" and (run.parent / CONFIG).is_file():
        return run.parent
    found = f"has no {CONFIG}" if run.exists() else "does not exist"
    raise InputError(f"{run} {found}; give the folder that `train` or `import` wrote")


def read_json(path: Path) -> tuple[dict[str, Any], int]:
    """The file's content, and its format."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); restore it from a copy") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version; for others' models, use `import`")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads; upgrade flax-transformer"
        )
    return content, version


def check_keys(content: Mapping[str, Any], keys: Iterable[str], path: Path) -> None:
    if missing := [key for key in keys if key not in content]:
        raise InputError(f"{path} is damaged: it lacks {missing[0]!r}; restore it from a copy")


def write_json(path: Path, content: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    replace(path, json.dumps({"format_version": version, **content}, indent=2).encode())


def replace(path: Path, *content: bytes | memoryview) -> None:
    """A crash or a full disk leaves the old file as it was."""
    part = path.with_name(f"{path.name}.part")
    try:
        with saving(path), part.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Explain a failed write. Orbax and tokenizers report one with errors of many types."""
    try:
        yield
    except Exception as error:
        text = str(error)
        if any(sign in text for sign in ("No space left", "quota exceeded", "File too large")):
            cause = "no space is left on the disk; free some"
        elif isinstance(error, OSError):
            cause = f"{error.strerror or error}; mend that"
        else:
            raise
        raise InputError(
            f"cannot write {path}: {cause}, then continue with --resume. What was saved is whole"
        ) from error


def locked(path: Path, refusal: str) -> AbstractContextManager:
    """Keep other processes out. The system frees the lock when this one dies."""
    try:
        return FileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{refusal}, or choose another --out") from None
