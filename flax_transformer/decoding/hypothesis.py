"""What a search finds."""

from typing import NamedTuple


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


class Cut(Hypothesis):
    """The limit on its length ended it, or ended a better one."""
