"""Fitting sentence pairs into rows of fixed width, with little room to spare."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Lengths = Int[np.ndarray, "pairs 2"]

WINDOW = 1024  # pairs packed together: more would fill rows better, and take longer
GOOD_FILL = 0.95


class Shape(NamedTuple):
    """A batch's rows, and the slots in each for source and for target tokens."""

    rows: int
    source: int
    target: int

    @property
    def slots(self) -> int:
        return self.rows * (self.source + self.target)


def pack(lengths: Lengths, source_width: int, target_width: int) -> list[list[int]]:
    """Rows of indices into `lengths`, holding every pair once.

    A row starts with the largest pair left. It then takes, among the pairs that fit, the one whose
    lengths have the largest dot product with the room left, which fills both sides evenly.
    """
    if np.any(lengths > (source_width, target_width)):
        raise ValueError("a pair is wider than the rows")
    waiting, rows = _Waiting(lengths), []
    while waiting.sources:
        row, source_room, target_room = [], source_width, target_width
        while best := waiting.best_fit(source_room, target_room):
            row.append(waiting.pop(best))
            source_room -= best[0]
            target_room -= best[1]
        rows.append(row)
    return rows


class _Waiting:
    """The pairs that have no row yet, arranged by length so that a search looks at few of them."""

    def __init__(self, lengths: Lengths) -> None:
        self.indices: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, both in enumerate(zip(*lengths.T.tolist(), strict=True)):
            self.indices[both].append(index)
        # The distinct source lengths, and for each the target lengths that go with it, all sorted.
        self.targets: dict[int, list[int]] = defaultdict(list)
        for source, target in sorted(self.indices):
            self.targets[source].append(target)
        self.sources = list(self.targets)

    def best_fit(self, source_room: int, target_room: int) -> tuple[int, int] | None:
        """The lengths with the largest dot product. The shorter source wins a tie."""
        best, best_product = None, 0
        for source in reversed(self.sources[: bisect_right(self.sources, source_room)]):
            if source * source_room + target_room * target_room < best_product:
                break  # not even a target that fills its room would win
            targets = self.targets[source]
            if fitting := bisect_right(targets, target_room):
                product = source * source_room + targets[fitting - 1] * target_room
                if product >= best_product:
                    best, best_product = (source, targets[fitting - 1]), product
        return best

    def pop(self, lengths: tuple[int, int]) -> int:
        """The index of a pair of these lengths."""
        indices = self.indices[lengths]
        if len(indices) == 1:
            source, target = lengths
            self.targets[source].remove(target)
            if not self.targets[source]:
                self.sources.remove(source)
        return indices.pop()


def choose_shape(lengths: Lengths, batch_tokens: int, row_multiple: int = 1) -> Shape:
    """The narrowest rows that hold the longest pair and pack well: attention costs width²."""
    longest, mean = lengths.max(0).tolist(), lengths.mean(0)
    sample = lengths[np.random.default_rng(0).integers(len(lengths), size=WINDOW)]

    def shape_with(rows: int) -> Shape:
        width = max(batch_tokens // rows, sum(longest))
        source = min(max(round(width * mean[0] / mean.sum()), longest[0]), width - longest[1])
        return Shape(rows, source, width - source)

    def fill(shape: Shape) -> float:
        batches = len(pack(sample, shape.source, shape.target)) / shape.rows
        return sample.sum() / (batches * max(shape.slots, batch_tokens))

    most = batch_tokens / max(sum(longest), 3 * mean.sum())
    counts = {max(int(most / 1.1**n) // row_multiple, 1) * row_multiple for n in range(12)}
    fills = {}
    for shape in map(shape_with, sorted(counts, reverse=True)):
        fills[shape] = fill(shape)
        if fills[shape] >= GOOD_FILL:
            break
    return max(fills, key=fills.__getitem__)
