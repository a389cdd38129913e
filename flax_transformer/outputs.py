"""Writing a file that the user named: never over an input, and whole or not at all."""

import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from flax_transformer.errors import InputError


def check_output(path: Path, option: str, inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, a path that cannot be written or that an input holds."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}; give {option} a file in a folder that exists")
    holders = [path.resolve(), *path.resolve().parents] if path.is_file() else []
    existing = [each for each in inputs if each and each.exists()]
    # `samefile` sees through links, and through a disk that ignores case.
    if any(holder.samefile(each) for holder in holders for each in existing):
        raise InputError(f"{path} is an input, which would be lost; give {option} another file")


@contextmanager
def replacing(path: Path, made_from: Iterable[Path] = ()) -> Iterator[Path]:
    """A draft to write, which then becomes `path`. A pipe or a device is written to directly.

    A replaced file keeps its permissions. A new one is as private as what it is `made_from`.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    real = path.resolve()  # so that a link still points to the file
    with TemporaryDirectory(prefix=".unfinished", dir=real.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        if real.exists():
            shutil.copymode(real, draft)
        else:
            for source in filter(Path.is_file, made_from):
                allowed = source.stat().st_mode | stat.S_IRWXU  # the owner keeps every right
                draft.chmod(draft.stat().st_mode & allowed)
        draft.replace(real)
