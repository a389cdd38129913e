"""Timing on a machine whose speed changes: short turns, and ratios taken within each round."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Self

import psutil

from flax_transformer.errors import note


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    def show(self, form: str = "{:,.0f}") -> str:
        median, low, high = map(form.format, self)
        return f"{median} ({low} to {high})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    """Round by round, so that a slow spell of the machine cancels."""
    return Spread.of([one / other for one, other in zip(above, below, strict=True)])


def take_turns(names: Collection[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Each round's number with each name. The order alternates, so that a drift favours nobody."""
    for number in range(rounds):
        note(f"  round {number + 1} of {rounds}")
        for name in reversed(list(names)) if number % 2 else names:
            yield number, name


def per_second(work: Callable[[], object], amount: float, seconds: float = 0.0) -> float:
    """Repeat `work`, which gets `amount` done each time, until `seconds` have passed."""
    began, done = time.perf_counter(), 0.0
    while not done or time.perf_counter() - began < seconds:
        work()
        done += amount
    return done / (time.perf_counter() - began)


def cpu_seconds() -> tuple[float, float]:
    """Of the cores that this process may use: the time that others took so far, and all time."""
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    if hasattr(process, "cpu_affinity"):
        cores = [core for number, core in enumerate(cores) if number in process.cpu_affinity()]
    ours = sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))
    total, idle = sum(map(sum, cores)), sum(it.idle + getattr(it, "iowait", 0) for it in cores)
    return total - idle - ours, total
