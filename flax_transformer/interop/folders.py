"""The folders of checkpoints: fetching one from the Hub, and writing one whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import safetensors.numpy

from flax_transformer.config import SavedConfig
from flax_transformer.errors import InputError, note

OWN_SETTINGS = "flax_transformer"  # the key of an export's config.json for its run's settings
DRAFTS = ".unfinished"


def locate(source: str) -> Path:
    """The folder `source`, or one with the settings and tokenizer of the Hub's model of that id.

    The weights are fetched later, so that an unusable model is refused cheaply.
    """
    if source and Path(source).is_dir():
        return Path(source)
    if Path(source).exists() or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError(f"there is no folder {source!r}; give a folder or a Hub id, OWNER/NAME")
    return _download(source, ["*.json", "*.spm", "*.model", "merges.txt"])


def weights_file(source: str, folder: Path) -> Path:
    """The weights in the `folder` that `locate` gave, or their first shard."""
    if is_remote := not Path(source).is_dir():
        note(f"fetching the weights of {source}")
    for pattern in "model*.safetensors", "pytorch_model*.bin":
        if is_remote:
            _download(source, [pattern], revision=folder.name)
        if found := sorted(folder.glob(pattern)):
            return found[0]
    raise InputError(f"{source} has no weights; it needs model.safetensors or pytorch_model.bin")


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the Hub's client lets the errors of its HTTP library through
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}; "
            "check the name and the network"
        ) from error


def own_settings(table: dict[str, Any], folder: Path) -> SavedConfig:
    """The run's settings, which each of our exports keeps."""
    try:
        return SavedConfig.from_table({key: table[key] for key in table if key != "format_version"})
    except TypeError as error:
        raise InputError(
            f"the settings in {folder / 'config.json'} are damaged or from a newer release "
            f"({error}); export the run again, or upgrade flax-transformer"
        ) from error


def write_tensors(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors stores an array's memory as it lies, so a strided view must be copied.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content = safetensors.numpy.save(contiguous, metadata={"format": "pt"})
    (folder / "model.safetensors").write_bytes(content)


@contextmanager
def drafting(out: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """An empty folder to write in, and a function that makes it `out` by one rename.

    A rename replaces an empty folder and no other, so nothing is ever lost. Some folders must stay
    where they are, such as a mount point. Their files are moved in singly, and config.json last.
    """
    _check_unused(out)
    out = out.resolve()
    is_writable = os.access(out, os.W_OK) and os.access(out.parent, os.W_OK)
    stays = out.exists() and (out == Path.cwd() or os.path.ismount(out) or not is_writable)
    drafts = out / DRAFTS if stays else out.with_name(f".{out.name}{DRAFTS}")
    draft = drafts / uuid4().hex

    def publish() -> None:
        try:
            if out.is_dir():
                shutil.copystat(out, draft)  # a private folder stays private
            draft.rename(out)
        except OSError:
            _check_unused(out)  # another process may have filled it meanwhile
            for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, out / path.name)
        for leftover in drafts, *out.glob(f"{DRAFTS}*"):  # a killed process leaves its draft
            shutil.rmtree(leftover, ignore_errors=True)

    drafts.mkdir(0o700, parents=True, exist_ok=True)
    try:
        draft.mkdir()
        yield draft, publish
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            drafts.rmdir()


def _check_unused(out: Path) -> None:
    if out.is_file() or any(not path.name.startswith(DRAFTS) for path in out.glob("*")):
        found = "is a file" if out.is_file() else "already holds files"
        raise InputError(f"{out} {found}; choose an empty or new folder for --out")
