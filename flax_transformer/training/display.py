"""What the user sees of a run: a live bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from flax_transformer.errors import note

SECONDS_BETWEEN_LINES = 10
RECENT_STEPS = 100  # over which the loss and the speed are averaged


class Display:
    def __init__(self) -> None:
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._next_line = 0.0
        self._live = sys.stderr.isatty()
        self._bar = Progress(
            BarColumn(bar_width=12),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True, soft_wrap=True),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=1)

    def shown(self) -> AbstractContextManager:
        return self._bar if self._live else nullcontext()

    def step(self, row: dict[str, Any], progress: float) -> None:
        self._recent.append(row | {"progress": progress})
        if self._live:
            self._bar.update(self._task, completed=progress, description=self._status())
        elif time.monotonic() >= self._next_line or progress >= 1:
            note(f"{progress:4.0%}  {self._status()}")
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def _status(self) -> str:
        old, new = self._recent[0], self._recent[-1]
        loss = sum(row["loss"] for row in self._recent) / len(self._recent)
        status = f"step {new['step']:,}  loss {loss:.3f}  lr {new['lr']:.1e}"
        seconds, tokens, progress = (new[it] - old[it] for it in ("seconds", "tokens", "progress"))
        if seconds > 0 and progress > 0:
            left = timedelta(seconds=round(seconds * max(1 - new["progress"], 0) / progress))
            status += f"  {tokens / seconds:,.0f} tokens/s  {left} left"
        return status
