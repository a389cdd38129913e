"""Folders of derived data, named by what they were made from, that appear whole or not at all.

They hold the text of corpora, so only their owner may read them.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from flax_transformer.config import cache_folder
from flax_transformer.errors import InputError

MANIFEST = "sizes.json"
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cached(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`. If it is missing or damaged, `build` fills an empty one first."""
    entry = cache_folder() / kind / key
    if not _is_whole(entry):
        with scratch() as folder:
            build(folder)
            publish(folder, kind, key)
    return entry


def entries(kind: str, prefix: str) -> list[Path]:
    """The undamaged folders whose keys begin with `prefix`, the newest first."""
    found = filter(_is_whole, (cache_folder() / kind).glob(f"{prefix}*"))
    return sorted(found, key=lambda entry: entry.stat().st_mtime_ns, reverse=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder to build in. Its lock tells others that the builder is still alive."""
    root = cache_folder() / "partial"
    folder = root / uuid.uuid4().hex
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        _remove_abandoned(root)
        lock.acquire()
        folder.mkdir(0o700)
    except OSError as error:
        raise _unwritable(error) from error
    try:
        yield folder
    except OSError as error:
        if error.errno in CANNOT_WRITE:
            raise _unwritable(error) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        folder.with_suffix(".lock").unlink(missing_ok=True)


def publish(folder: Path, kind: str, key: str) -> Path:
    """Move a finished folder into the cache. Of two racing processes the first wins."""
    entry = cache_folder() / kind / key
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / MANIFEST).write_text(json.dumps(sizes))
    for file in folder.iterdir():
        file.chmod(0o600)
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    entry.parent.mkdir(exist_ok=True)
    entry.parent.chmod(0o700)
    if entry.exists() and not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        folder.rename(entry)
    except OSError:
        if not _is_whole(entry):
            raise
    return entry


def cache_key(*ingredients: object) -> str:
    """A name for data made from `ingredients` by this very code, so an upgrade is never stale."""
    return hashlib.sha256(json.dumps([_code_digest(), *ingredients]).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digest(folder: Path) -> str:
    digests = [file_digest(file) for file in sorted(folder.iterdir())]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """A file as a read-only flat array, paged in on demand."""
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


@cache
def _code_digest() -> list[str]:
    files = sorted(Path(__file__).parent.rglob("*"))
    return [file_digest(file) for file in files if file.suffix in (".py", ".toml")]


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST).read_text())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _remove_abandoned(root: Path) -> None:
    for folder in root.iterdir():
        if folder.is_dir():
            with suppress(Timeout, OSError):
                with FileLock(folder.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink()


def _unwritable(error: OSError) -> InputError:
    return InputError(
        f"cannot write to the cache in {cache_folder()}: {error.strerror or error}; "
        "free some space, or set FLAX_TRANSFORMER_CACHE to another folder"
    )
