"""Checkpoints, by Orbax: the arrays of a `TrainState` and the loop's own state."""

import logging
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from flax_transformer.errors import InputError, warn
from flax_transformer.runs.files import saving
from flax_transformer.training.state import TrainState

KEEP = 2
LOOP_KEY = "tally"  # as the format names the loop's state
GRACE_SECONDS = 1  # after a failed save, writes still under way would bring its folder back


def save_checkpoint(folder: Path, state: TrainState, loop: dict[str, Any]) -> None:
    """Orbax writes under a temporary name and then renames, so a numbered folder is complete."""
    arrays = jax.device_get(state)
    notes = {LOOP_KEY: loop, "checksum": _checksum(arrays, loop)}
    args = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), notes=ocp.args.JsonSave(notes))
    path = folder.absolute() / str(int(arrays.step))
    try:
        with saving(path), _checkpointer() as checkpointer:
            checkpointer.save(path, args=args)
    finally:
        if _unfinished(folder):
            time.sleep(GRACE_SECONDS)
            _remove(_unfinished(folder))
    _remove(_numbered(folder)[KEEP:])


def has_checkpoint(folder: Path) -> bool:
    """Also if it is damaged or half-written."""
    return bool(_numbered(folder) or _unfinished(folder))


def restore_checkpoint(
    folder: Path, make_state: Callable[[], TrainState]
) -> tuple[TrainState, dict[str, Any]] | None:
    """The newest whole checkpoint, as NumPy arrays in the shapes of `make_state`; None if none."""
    for path in _unfinished(folder):
        warn(f"{path} is a half-written checkpoint; continuing from the last whole one")
        _remove([path])
    damaged: list[Path] = []
    for path in _numbered(folder):
        like = make_state()
        try:
            restored = _read(path, like)
        except Exception as error:  # Orbax, TensorStore and json each raise their own
            warn(f"checkpoint {path} is damaged ({str(error)[:80]!r}); trying the one before")
            damaged.append(path)
        else:
            _remove(damaged)
            return restored
    if damaged:
        raise InputError(
            f"every checkpoint in {folder} is damaged; start a new run from the best model with "
            f"--init-from {folder.parent}"
        )
    return None


def _read(path: Path, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
    args = ocp.args.Composite(arrays=ocp.args.StandardRestore(like), notes=ocp.args.JsonRestore())
    with _checkpointer() as checkpointer:
        restored = checkpointer.restore(path.absolute(), args=args)
    arrays, notes = restored["arrays"], restored["notes"]
    if _checksum(arrays, notes[LOOP_KEY]) != notes["checksum"]:
        raise ValueError("its checksum is wrong")
    return arrays, notes[LOOP_KEY]


def _checksum(arrays: TrainState, loop: dict[str, Any]) -> int:
    checksum = zlib.crc32(repr(sorted(loop.items())).encode())
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


@contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    # Only process 0 saves and restores, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    for kind in ocp.args.StandardSave, ocp.args.StandardRestore:
        handlers.add("arrays", kind, arrays)
    for kind in ocp.args.JsonSave, ocp.args.JsonRestore:
        handlers.add("notes", kind, notes)
    options = ocp.CompositeOptions(multiprocessing_options=alone)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=handlers)
    log = logging.getLogger("absl")
    log.addFilter(_not_from_orbax)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        log.removeFilter(_not_from_orbax)


def _not_from_orbax(record: logging.LogRecord) -> bool:
    """Orbax logs the traceback of each error that it also raises."""
    return "orbax" not in record.pathname


def _numbered(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: -int(path.name))


def _unfinished(folder: Path) -> list[Path]:
    return list(folder.glob("*.orbax-checkpoint-tmp*"))


def _remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
