"""Entries that mean nothing: scores that a mask hides, and positions that are padding."""

import math
from collections.abc import Iterator

import numpy as np

from flax_transformer.parity.porting.tracing.trace import Trace


def masked(array: np.ndarray) -> np.ndarray:
    """The entries that stand for minus infinity. So does -1e4, if all the rest is small."""
    if array.dtype.kind != "f" or not (array < -9e3).any():
        return np.zeros(array.shape, bool)
    low = (array < -6e4) | (np.abs(array + 1e4) < 100)
    if not low.all() and np.abs(array[~low]).max() < 1e3:
        return low
    return array < -1e8 * max(1, array.max() / 1e3)


def visible(array: np.ndarray) -> np.ndarray:
    """The array with zeros for what is masked or not finite."""
    dropped = masked(array) | ~np.isfinite(array)
    return np.where(dropped, 0, array) if dropped.any() else array


def error(
    actual: np.ndarray, expected: np.ndarray, ignore: np.ndarray | bool = False, floor: float = 0
) -> float:
    """The largest difference, as a share of the largest magnitude in `expected` or of `floor`.

    Entries that both sides mask are left out, since they would set the scale. A NaN, another shape,
    or an infinity that the other side lacks gives infinity.
    """
    if actual.shape != expected.shape:
        return math.inf
    skip = masked(actual) & masked(expected) | np.isinf(expected) & (actual == expected) | ignore
    if skip.any():
        actual, expected = actual[~skip], expected[~skip]
    wide = np.result_type(actual, expected, np.float64)
    gap = float(np.abs(np.subtract(actual, expected, dtype=wide)).max(initial=0))
    scale = max(float(np.abs(expected).max(initial=0)), floor)
    if gap == 0:
        return 0.0
    return gap / scale if math.isfinite(gap) and scale else math.inf


class Padding:
    """The keys that an input makes PyTorch's attention hide from every query."""

    def __init__(self, trace: Trace) -> None:
        self.hidden = {}  # for each attention, as [batch × heads, keys]
        self.patterns = {}  # the distinct ones among them, as [batch, keys]
        batch_sizes = {n for value in trace.inputs for n in trace.shapes[value][:2] if n}
        for attention in trace.attentions:
            scores = trace[attention.softmax.inputs[0]]
            hidden = masked(scores).all(-2).reshape(-1, scores.shape[-1])
            if not hidden.any():
                continue
            self.hidden[attention] = hidden
            for batch in (n for n in batch_sizes if len(hidden) % n == 0):
                by_head = hidden.reshape(batch, -1, scores.shape[-1])
                if (by_head == by_head[:, :1]).all():
                    self.patterns[batch, by_head[:, 0].tobytes()] = by_head[:, 0]

    def layouts(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Each way in which the padding could lie in a tensor of this shape."""
        for pattern in self.patterns.values():
            batch, length = pattern.shape
            for axis in range(len(shape)):
                before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
                if shape[axis] == length and axis > 0 and before % batch == 0:
                    yield pattern.repeat(before // batch, axis=0).repeat(after).reshape(shape)
                if axis == 0 and shape[0] == pattern.size:
                    yield pattern.repeat(after).reshape(shape)
                if axis == 1 and shape[:2] == (length, batch):
                    yield pattern.T.repeat(after).reshape(shape)
