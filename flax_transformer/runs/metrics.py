"""`metrics.jsonl`, with a row for each step, and the same numbers for TensorBoard."""

import json
import os
from pathlib import Path
from typing import Any

from flax_transformer.errors import require, warn
from flax_transformer.runs.files import METRICS, TENSORBOARD, find_run, replace, saving

Row = dict[str, Any]


def has_begun(run: Path) -> bool:
    """Whether a step has been recorded."""
    return (run / METRICS).is_file() and (run / METRICS).stat().st_size > 0


def read_metrics(run: str | Path) -> list[Row]:
    """The whole rows. A last line without its end is still being written, and is left out."""
    path = find_run(run) / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = [_parsed(line) for line in lines]
    if None in rows:
        warn(f"line {rows.index(None) + 1} of {path} is damaged; such lines are left out")
    return [row for row in rows if row]


class MetricsWriter:
    """Continues a run's metrics after `step`, and drops any later ones."""

    def __init__(self, run: Path, step: int, tensorboard: bool) -> None:
        self._board = None
        if tensorboard:
            require("tensorboardX", "--tensorboard")
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(run / TENSORBOARD), purge_step=step + 1)
        self._path = run / METRICS
        replace(self._path, *(_line(row) for row in read_metrics(run) if row["step"] <= step))
        self._file = self._path.open("ab", buffering=0)

    def add(self, row: Row, sync: bool = False) -> None:
        """With `sync`, wait until the rows so far are on the disk."""
        with saving(self._path):
            self._file.write(_line(row))
            if sync:
                os.fsync(self._file.fileno())
        if self._board:
            for name in row.keys() - {"step", "samples"}:
                self._board.add_scalar(name, row[name], row["step"])

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
