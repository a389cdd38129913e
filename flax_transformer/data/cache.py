"""Folders of derived data, named by what they were made from, that appear whole or not at all.

They hold the text of corpora, so only their owner may read them.
"""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import DTypeLike

from flax_transformer.config import cache_folder
from flax_transformer.errors import InputError

MANIFEST = "sizes.json"
DAY = 24 * 60 * 60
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
    """An empty folder to build in. What a killed process leaves behind is removed a day later."""
    root = cache_folder() / "partial"
    try:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        for other in root.iterdir():
            with suppress(OSError):  # its owner may finish at this very moment
                if other.stat().st_mtime < time.time() - DAY:
                    shutil.rmtree(other)
        folder = TemporaryDirectory(dir=root, ignore_cleanup_errors=True)
    except OSError as error:
        raise _unwritable(error) from error
    try:
        with folder:
            yield Path(folder.name)
    except OSError as error:
        if error.errno in CANNOT_WRITE:
            raise _unwritable(error) from error
        raise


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


def folder_digest(folder: Path) -> str:
    return cache_key(digests(sorted(folder.iterdir())))


def digests(paths: Iterable[Path]) -> list[tuple[str, str]]:
    """Each file's name and content. A change can keep a file's size and modification time."""
    found = []
    for path in paths:
        with path.open("rb") as file:
            found.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return found


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """A file as a read-only flat array, paged in on demand."""
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


@cache
def _code_digest() -> list[tuple[str, str]]:
    files = sorted(Path(__file__).parent.rglob("*"))
    return digests(file for file in files if file.suffix in (".py", ".toml"))


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST).read_text())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _unwritable(error: OSError) -> InputError:
    return InputError(
        f"cannot write to the cache in {cache_folder()}: {error.strerror or error}; "
        "free some space, or set FLAX_TRANSFORMER_CACHE to another folder"
    )
