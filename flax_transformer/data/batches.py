"""Training batches: packed by default, or padded as the tutorial's recipe has them.

An epoch's batches follow from the seed and its number alone, so a `Position` is enough to resume.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.packing import WINDOW, Lengths, Shape, choose_shape, pack
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, ranges

Draw = Callable[[int], np.ndarray]
"""From an epoch's number to its pairs: as many as there are, but some repeated and some missing."""


class Batch(NamedTuple):
    """int32 arrays of [rows, width]. Segments number a row's sentences from 1; 0 is padding."""

    src: Any
    tgt: Any  # the decoder's input: the start token, then the labels but the last
    labels: Any
    src_segments: Any
    tgt_segments: Any

    def count_tokens(self) -> int:
        return int(np.count_nonzero(self.src_segments) + np.count_nonzero(self.tgt_segments))


class Layout(NamedTuple):
    """Which pairs go in each row of a batch."""

    rows: Sequence[Sequence[int]]
    shape: Shape

    def indices(self) -> np.ndarray:
        """Its pairs, row after row."""
        return np.fromiter(itertools.chain.from_iterable(self.rows), np.int64)

    def row_sizes(self) -> np.ndarray:
        return np.fromiter(map(len, self.rows), np.int64)

    def only(self, rows: slice) -> "Layout":
        """Some of the batch's rows, such as those that one host feeds to its devices."""
        count = len(range(self.shape.rows)[rows])
        return Layout(self.rows[rows], self.shape._replace(rows=count))


class Position(NamedTuple):
    """The next batch to read."""

    epoch: int = 0
    batch: int = 0


def fill_batch(pairs: TokenizedPairs, layout: Layout, special: ModelConfig | Tokenizer) -> Batch:
    """`special` gives the ids of padding and of the start token."""
    num_rows, source_width, target_width = layout.shape
    indices, row_sizes = layout.indices(), layout.row_sizes()
    ids, lengths = pairs.gather(indices), pairs.lengths[indices]
    ends = np.cumsum(lengths).reshape(-1, 2)  # of each source and each target in `ids`
    row = np.repeat(np.arange(len(row_sizes)), row_sizes)
    first_in_row = (np.cumsum(row_sizes) - row_sizes)[row]
    segment = np.arange(len(indices)) - first_in_row + 1

    def filled(side: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = lengths[:, side]
        before = np.cumsum(sizes) - sizes
        slots = ranges(row * width + before - before[first_in_row], sizes)
        tokens = np.full((num_rows, width), special.pad_id, np.int32)
        segments = np.zeros_like(tokens)
        tokens.reshape(-1)[slots] = ids[ranges(ends[:, side] - sizes, sizes)]
        segments.reshape(-1)[slots] = np.repeat(segment, sizes)
        return tokens, segments

    src, src_segments = filled(0, source_width)
    labels, tgt_segments = filled(1, target_width)
    tgt = np.roll(labels, 1, axis=1)
    tgt[np.diff(tgt_segments, prepend=0) > 0] = special.start_id
    tgt[tgt_segments == 0] = special.pad_id
    return Batch(src, tgt, labels, src_segments, tgt_segments)


class PackedBatches:
    """Several pairs to a row, in one shape. A few very long pairs get a second, wider shape."""

    def __init__(
        self,
        lengths: Lengths,
        batch_tokens: int,
        seed: int,
        row_multiple: int = 1,
        narrow: bool = False,
        draw: Draw | None = None,
    ):
        """With `narrow`, a smaller gain justifies a second shape, as suits a large model."""
        self.lengths, self.seed, self.draw = lengths, seed, draw
        self.groups = [
            (members, choose_shape(lengths[self._typical(members)], batch_tokens, row_multiple))
            for members in _separate_outliers(lengths, batch_tokens, 1.25 if narrow else 2)
        ]
        self.shapes = [shape for _, shape in self.groups]

    def epoch(self, number: int) -> Iterator[Layout]:
        groups = (self._group_epoch(group, number) for group in range(len(self.groups)))
        return (layout for _, layout in heapq.merge(*groups, key=lambda item: item[0]))

    def _drawn(self, members: np.ndarray, number: int) -> np.ndarray:
        if self.draw is None:
            return members
        drawn = self.draw(number)
        return drawn[np.isin(drawn, members)]

    def _typical(self, members: np.ndarray) -> np.ndarray:
        """The pairs that a shape must suit: those of one epoch, and the longest of any epoch."""
        if self.draw is None:
            return members
        return np.concatenate([self._drawn(members, 0), members[self.lengths[members].argmax(0)]])

    def _group_epoch(self, group: int, number: int) -> Iterator[tuple[float, Layout]]:
        """Each batch with the share of the group before it, which interleaves the groups."""
        members, shape = self.groups[group]
        members = self._drawn(members, number)
        rows = self._rows(members, shape, np.random.default_rng([self.seed, number, group]))
        done = 0
        while batch := list(itertools.islice(rows, shape.rows)):
            yield done / len(members), Layout(batch, shape)
            done += sum(map(len, batch))

    def _rows(self, members: np.ndarray, shape: Shape, rng: np.random.Generator) -> Iterator[list]:
        for window in np.array_split(rng.permutation(members), max(len(members) // WINDOW, 1)):
            rows = pack(self.lengths[window], shape.source, shape.target)
            indices = window.tolist()
            for number in rng.permutation(len(rows)).tolist():
                yield [indices[at] for at in rows[number]]


class PaddedBatches:
    """Random pairs, one to a row, padded to the longest and then up to one of a few widths."""

    def __init__(self, lengths: Lengths, batch_pairs: int, seed: int, draw: Draw | None = None):
        self.lengths, self.seed, self.draw = lengths, seed, draw
        self.rows = min(batch_pairs, len(lengths))
        self.steps_per_epoch = math.ceil(len(lengths) / self.rows)
        self.shapes = [self._shape(lengths)]  # the widest

    def epoch(self, number: int) -> Iterator[Layout]:
        order = np.random.default_rng([self.seed, number]).permutation(len(self.lengths))
        order = order if self.draw is None else self.draw(number)[order]
        for start in range(0, len(order), self.rows):
            chosen = order[start : start + self.rows]
            yield Layout(chosen[:, None].tolist(), self._shape(self.lengths[chosen]))

    def _shape(self, lengths: Lengths) -> Shape:
        widths = (base << doublings for doublings in itertools.count() for base in (16, 24))
        width = next(width for width in widths if width >= lengths.max())
        return Shape(self.rows, width, width)


Batches = PackedBatches | PaddedBatches


def make_batches(
    lengths: Lengths, config: TrainConfig, narrow: bool = False, draw: Draw | None = None
) -> Batches:
    if config.batch_pairs:
        return PaddedBatches(lengths, config.batch_pairs, config.seed, draw)
    return PackedBatches(lengths, config.batch_tokens, config.seed, config.accumulate, narrow, draw)


def read_from(batches: Batches, start: Position) -> Iterator[tuple[Layout, Position]]:
    """Epoch after epoch, each batch with the position after it."""
    for epoch in itertools.count(start.epoch):
        skip = start.batch if epoch == start.epoch else 0
        for index, layout in itertools.islice(enumerate(batches.epoch(epoch), 1), skip, None):
            yield layout, Position(epoch, index)


def _separate_outliers(lengths: Lengths, batch_tokens: int, gain: float) -> list[np.ndarray]:
    """One group of all pairs; or two, if the longest 1% would widen rows over `gain` times."""
    size = (lengths / lengths.mean(0).astype(np.float32)).max(1)
    usual = max(np.quantile(size, 0.99), 3)
    # Each group ends its epoch on a part-filled batch, which a small corpus cannot afford.
    if size.max() <= gain * usual or lengths.sum() < 30 * batch_tokens:
        return [np.arange(len(lengths))]
    return [np.flatnonzero(size <= usual), np.flatnonzero(size > usual)]
