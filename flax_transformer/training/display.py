"""What the user sees of a run: a live bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from flax_transformer.data.summary import printable
from flax_transformer.errors import note
from flax_transformer.training.scores import Scores

SECONDS_BETWEEN_LINES = 10
RECENT_STEPS = 50


class Display:
    def __init__(self) -> None:
        self._recent: deque[tuple[dict[str, Any], float]] = deque(maxlen=RECENT_STEPS)
        self._first: tuple[float, float] | None = None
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

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def step(self, row: dict[str, Any], progress: float) -> None:
        self._recent.append((row, progress))
        self._first = self._first or (row["seconds"], progress)
        if self._live:
            self._bar.update(self._task, completed=progress, description=self._status())
        elif time.monotonic() >= self._next_line or progress >= 1:
            note(f"{progress:4.0%}  {self._status()}")
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def validation(self, step: int, scores: Scores, best: bool) -> None:
        verdict = "  (best so far)" if best else ""
        kind = "mean validation" if scores.sets else "validation"
        note(f"step {step:,}: {kind} {_figures(scores)}{verdict}")
        for name, own in scores.sets.items():
            note(printable(f"  {name}: {_figures(own)}"))
        for sample in scores.samples:
            note(printable(f"    {sample['source'][:100]}  →  {sample['translation'][:100]}"))

    def _status(self) -> str:
        (old, _), (new, progress) = self._recent[0], self._recent[-1]
        loss = sum(row["loss"] for row, _ in self._recent) / len(self._recent)
        status = f"step {new['step']:,}  loss {loss:.3f}  lr {new['lr']:.1e}"
        if self._first and new["seconds"] > old["seconds"] and progress > self._first[1]:
            speed = (new["tokens"] - old["tokens"]) / (new["seconds"] - old["seconds"])
            left = (new["seconds"] - self._first[0]) * (1 - progress) / (progress - self._first[1])
            status += f"  {speed:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        return status


def _figures(scores: Scores) -> str:
    return f"loss {scores.valid_loss:.3f}, BLEU {scores.bleu:.1f}, chrF {scores.chrf:.1f}"
