"""A run's files: their names, writing each whole or not at all, and reading them with checks."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from flax_transformer.errors import InputError

FORMAT_VERSION = 3

RECORD = "run.json"
METRICS = "metrics.jsonl"
CONFIG = "model/config.json"
WEIGHTS = "model/model.safetensors"
SCORE = "score.json"
SENTENCES = "sentences.npy"
STATE = "state"
TENSORBOARD = "tensorboard"
REPORT = "report.html"
LOCK = ".lock"

Tensors = dict[str, np.ndarray]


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
        cause = getattr(error, "strerror", None) or repr(error)[:200]
        raise InputError(
            f"cannot write {path} ({cause}). If no space is left on the disk, free some, and "
            "continue with --resume. What was saved is whole"
        ) from error


def write_tensors(path: Path, params: Mapping[str, Any], checksums: dict[str, int]) -> None:
    """As safetensors: the header's length, the header, and each tensor's memory in turn.

    That library's `save` would first build the whole file in memory, twice.
    """
    from flax.traverse_util import flatten_dict

    flat = flatten_dict(params, sep=".")
    tensors = {name: np.ascontiguousarray(flat[name], "<f4") for name in sorted(flat)}
    notes = {"checksums": json.dumps({WEIGHTS: _checksum(tensors)} | checksums)}
    header: dict[str, Any] = {"__metadata__": notes}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    memory = (tensor.data for tensor in tensors.values())
    replace(path, len(text).to_bytes(8, "little"), text, *memory)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, int]]:
    """The tensors, and the checksums of other files. A damaged file raises a `ValueError`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            checksums = dict(json.loads((file.metadata() or {}).get("checksums", "{}")))
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(error) from error
    if checksums and checksums.pop(WEIGHTS, None) != _checksum(tensors):
        raise ValueError("its checksum is wrong")
    return tensors, checksums


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, zlib.crc32(name.encode(), checksum))
    return checksum
