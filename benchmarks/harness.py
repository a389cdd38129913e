"""What the benchmarks share: the checkout's folder, and tables in Markdown."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def table_of(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row names its own columns."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    return table(header, [[row.get(name, "") for name in header] for row in rows])
