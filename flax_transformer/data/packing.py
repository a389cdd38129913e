"""Fitting sentence pairs into rows of fixed width, with little room to spare."""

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
    # Pairs of equal lengths are interchangeable, so the search is over distinct lengths.
    kinds, kind_of = np.unique(lengths, axis=0, return_inverse=True)
    waiting: list[list[int]] = [[] for _ in kinds]
    for index, kind in enumerate(kind_of.ravel().tolist()):
        waiting[kind].append(index)
    source, target = kinds.T.astype(np.int64)
    if np.any(source > source_width) or np.any(target > target_width):
        raise ValueError("a pair is wider than the rows")
    left, rows = np.ones(len(kinds), bool), []
    while left.any():
        row, source_room, target_room = [], source_width, target_width
        while (fits := left & (source <= source_room) & (target <= target_room)).any():
            kind = int(np.where(fits, source * source_room + target * target_room, -1).argmax())
            row.append(waiting[kind].pop())
            left[kind] = bool(waiting[kind])
            source_room -= int(source[kind])
            target_room -= int(target[kind])
        rows.append(row)
    return rows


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
