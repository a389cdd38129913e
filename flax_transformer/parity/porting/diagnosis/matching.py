"""Find a PyTorch value among the port's, whatever the order of its axes."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.tracing.axes import (
    arrange,
)
from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.masks import Padding, error, masked, visible

NEAR = 1e-2  # values this close are the same quantity
_CANDIDATES = 8


def varies(array: np.ndarray) -> bool:
    """False for a mask or a constant, which could match by chance."""
    shown = array[~masked(array)]
    return bool(shown.size and shown.min() != shown.max())


class Match(NamedTuple):
    error: float
    values: np.ndarray | None = None  # the port's, in PyTorch's layout
    source: int | None = None  # their number in the port's graph


class Values:
    """Every floating-point value that the port computes on the way to its outputs."""

    def __init__(self, run: Run, padding: Padding, tolerance: float) -> None:
        self.run, self.padding, self.tolerance, self.outputs = run, padding, tolerance, run.outputs
        self.by_size: defaultdict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        for value, array in sorted(run.values.items()):
            if array.size and array.dtype == np.float64:
                self.by_size[array.size].append((value, array))
        self._sorted = cache(self._sort)

    def _sort(self, size: int) -> list[np.ndarray]:
        return [np.sort(visible(array), None) for _, array in self.by_size[size]]

    def find(self, wanted: np.ndarray) -> Match:
        """The port's closest value, which may differ at padded positions."""
        best = self._closest(wanted, np.zeros(wanted.shape, bool))
        for padded in self.padding.layouts(wanted.shape):
            if best.error > self.tolerance:
                best = min(best, self._closest(wanted, padded), key=lambda match: match.error)
        return best

    def _closest(self, wanted: np.ndarray, ignore: np.ndarray) -> Match:
        """The best among the values that hold numbers nearest to a sample of the wanted ones."""
        kept = np.sort(visible(wanted)[~ignore])
        if not kept.size or not self.by_size.get(wanted.size):
            return Match(math.inf)
        probes, gaps = kept[np.linspace(0, kept.size - 1, 33).astype(int)], []
        for ascending in self._sorted(wanted.size):
            above = ascending.searchsorted(probes)
            around = ascending.take([above, above - 1], mode="clip")
            gaps.append(np.abs(around - probes).min(0).mean())
        best = Match(math.inf)
        for position in np.argsort(gaps, kind="stable")[:_CANDIDATES]:
            source, array = self.by_size[wanted.size][position]
            arranged = arrange(array, np.where(ignore, 0, wanted))
            if (gap := error(arranged, wanted, ignore)) < best.error:
                best = Match(gap, arranged, source)
            if best.error <= self.tolerance:
                break
        return best
