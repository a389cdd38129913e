"""What the benchmarks share: the checkout's folder, timing in turns, and tables in Markdown."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flax_transformer.parity.speed.turns import per_second, take_turns

ROOT = Path(__file__).resolve().parent.parent


def speeds_in_turns(
    works: Mapping[str, Callable[[], object]], amount: int, rounds: int, seconds: float = 0.0
) -> dict[str, list[float]]:
    """Each one's speed in every round, if a call gets `amount` done and a turn lasts `seconds`."""
    speeds: dict[str, list[float]] = {name: [] for name in works}
    for _, name in take_turns(works, rounds):
        speeds[name].append(per_second(works[name], amount, seconds))
    return speeds


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def table_of(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row names its own columns."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    return table(header, [[row.get(name, "") for name in header] for row in rows])
