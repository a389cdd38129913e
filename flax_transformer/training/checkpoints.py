"""Checkpoints: the arrays of a `TrainState`, which Orbax saves, and the loop's own state."""

import errno
import json
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from flax_transformer.errors import InputError, warn
from flax_transformer.runs import files
from flax_transformer.training.state import TrainState

KEEP = 2
ARRAYS, NOTES = "arrays", "notes/metadata"  # in a checkpoint's folder


def save_checkpoint(folder: Path, state: TrainState, loop: dict[str, Any]) -> None:
    """It is written under a temporary name and then renamed, so a numbered folder is complete."""
    arrays = jax.device_get(state)
    notes = {"tally": loop, "checksum": _checksum(arrays, loop)}
    path = folder.absolute() / str(int(arrays.step))
    part = path.with_suffix(".tmp")
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    with files.saving(path):
        # Orbax would print pages of tracebacks. A mount that knows no size reports a total of 0.
        if (disk := shutil.disk_usage(folder.parent)).total and disk.free < size:
            raise OSError(errno.ENOSPC, f"it needs {size / 1e6:,.1f} MB")
        (part / NOTES).parent.mkdir(parents=True)
        files.replace(part / NOTES, json.dumps(notes).encode())
        with _checkpointer() as checkpointer:
            checkpointer.save(part / ARRAYS, args=ocp.args.StandardSave(arrays))
        part.rename(path)
    _remove(_numbered(folder)[KEEP:])


def has_checkpoint(folder: Path) -> bool:
    """Also if it is damaged or half-written."""
    return any(folder.glob("[0-9]*"))


def restore_checkpoint(
    folder: Path, make_state: Callable[[], TrainState]
) -> tuple[TrainState, dict[str, Any]] | None:
    """The newest whole checkpoint, as NumPy arrays in the shapes of `make_state`; None if none."""
    for path in folder.glob("[0-9]*.*tmp*"):
        warn(f"{path} is a half-written checkpoint; continuing from the last whole one")
        _remove([path])
    paths = _numbered(folder)
    for damaged, path in enumerate(paths):
        like = make_state()
        try:
            restored = _read(path, like)
        except Exception as error:  # Orbax, TensorStore and json each raise their own
            warn(f"checkpoint {path} is damaged ({str(error)[:80]!r}); trying the one before")
        else:
            _remove(paths[:damaged])
            return restored
    if paths:
        raise InputError(
            f"every checkpoint in {folder} is damaged; start a new run from the best model with "
            f"--init-from {folder.parent}"
        )
    return None


def _read(path: Path, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
    notes = json.loads((path / NOTES).read_bytes())
    with _checkpointer() as checkpointer:
        arrays = checkpointer.restore(path.absolute() / ARRAYS, args=ocp.args.StandardRestore(like))
    if _checksum(arrays, notes["tally"]) != notes["checksum"]:
        raise ValueError("its checksum is wrong")
    return arrays, notes["tally"]


def _checksum(arrays: TrainState, loop: dict[str, Any]) -> int:
    checksum = zlib.crc32(repr(sorted(loop.items())).encode())
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


def _checkpointer() -> ocp.Checkpointer:
    """Only process 0 saves and restores, so Orbax must not wait for the others."""
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _numbered(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: -int(path.name))


def _remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
