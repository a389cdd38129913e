"""Timing on a machine whose speed changes: short turns, and ratios taken within each round."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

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


def take_turns(turns: Mapping[str, Callable[[int], Any]], rounds: int) -> dict[str, list[Any]]:
    """Call each with the round's number. The order alternates, so that a drift favours nobody."""
    results: dict[str, list[Any]] = {name: [] for name in turns}
    for number in range(rounds):
        note(f"  round {number + 1} of {rounds}")
        for name in reversed(list(turns)) if number % 2 else turns:
            results[name].append(turns[name](number))
    return results


def per_second(work: Callable[[], object], amount: float, seconds: float = 0.0) -> float:
    """Repeat `work`, which gets `amount` done each time, until `seconds` have passed."""
    began, done = time.perf_counter(), 0.0
    while not done or time.perf_counter() - began < seconds:
        work()
        done += amount
    return done / (time.perf_counter() - began)


class CpuTime(NamedTuple):
    """Seconds so far, summed over the cores that this process may use."""

    total: float
    idle: float
    ours: float  # of this process and its children

    @classmethod
    def now(cls) -> Self:
        process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
        if hasattr(process, "cpu_affinity"):
            cores = [core for number, core in enumerate(cores) if number in process.cpu_affinity()]
        family = [each.cpu_times() for each in (process, *process.children())]
        idle = sum(core.idle + getattr(core, "iowait", 0) for core in cores)
        return cls(sum(map(sum, cores)), idle, sum(each.user + each.system for each in family))

    def share_of_others(self, earlier: "CpuTime") -> float:
        """Of the cores' time since `earlier`, how much went to other programs or machines."""
        total, idle, ours = (now - then for now, then in zip(self, earlier, strict=True))
        return max(total - idle - ours, 0) / total if total else 0.0
