"""Look for the output of each PyTorch submodule among the port's values, in any order of axes."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from flax_transformer.parity.porting.tracing.axes import (
    arrange,
)
from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.masks import Padding, error, masked, visible
from flax_transformer.parity.porting.tracing.original import Stop
from flax_transformer.parity.porting.tracing.trace import Overrides, Trace
from flax_transformer.parity.porting.verdict.judge import Verdict
from flax_transformer.parity.record import arrays_in, named_arrays, to_numpy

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


Key = tuple[str, int, str]  # a submodule, which call of it, and which of its outputs


@dataclass(eq=False)
class Layer:
    """One output of one call of a submodule. The module itself has the name ""."""

    key: Key
    value: int  # its number in the trace
    copy: int  # the number of the copy that later layers are given, so that it can be replaced
    match: Match
    varies: bool
    input: int | None
    after_dropout: str | None  # a dropout layer that ran since the previous layer

    @property
    def name(self) -> str:
        return self.key[0]


class LayerRun:
    """One PyTorch run, up to the layer `until`. The layers in `known` need no new search."""

    def __init__(
        self,
        verdict: Verdict,
        values: Values,
        overrides: Overrides | None = None,
        known: Mapping[Key, Layer] | None = None,
        until: Key | None = None,
    ) -> None:
        self.verdict, self.values, self.known, self.until = verdict, values, known or {}, until
        self.outputs = {output.name: output for output in verdict.outputs}
        self.layers: dict[Key, Layer] = {}
        self.calls: dict[str, int] = {}
        self.dropout: str | None = None
        self.trace = verdict.trial.original.run(overrides, self._watch)

    def _watch(self, trace: Trace, name: str, module: Any, args: tuple, result: Any) -> Any:
        call = self.calls[name] = self.calls.get(name, -1) + 1
        kind, given = type(module).__name__, next(iter(arrays_in(args)), None)
        if "Dropout" in kind or "DropPath" in kind:
            self.dropout = name
        if name and result is given:
            return result
        copies = {}
        for path, tensor in named_arrays(result):
            is_number = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            if (is_number and tensor.numel()) if name else path in self.outputs:
                copies[id(tensor)] = self._visit(trace, (name, call, path), tensor, given)
        if type(result) is tuple:
            return tuple(copies.get(id(item), item) for item in result)
        return copies.get(id(result), result)

    def _visit(self, trace: Trace, key: Key, tensor: torch.Tensor, given: Any) -> torch.Tensor:
        name, _, path = key
        copy = tensor.clone()
        with trace.paused():
            array = to_numpy(copy)
            if name:
                match = self.known[key].match if key in self.known else self.values.find(array)
            else:
                output = self.outputs[path]
                actual = output.arrange(self.values.outputs[output.position], array.shape)
                gap = error(actual, array, self.verdict.padded.get(path, False))
                match = Match(gap, actual, self.verdict.port.graph.outputs[output.position])
            numbers = trace.value(tensor), trace.value(copy)
        source = trace.numbers.get(id(given))
        self.layers[key] = Layer(key, *numbers, match, varies(array), source, self.dropout)
        # A container that ends in a dropout layer hands the blame for it on to the next layer.
        if not (self.dropout or "").startswith(f"{name}."):
            self.dropout = None
        if key == self.until:
            raise Stop
        return copy
