"""Look for the values that PyTorch computes among the port's, in any order of axes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from flax_transformer.parity.porting import arrays
from flax_transformer.parity.porting.tracing.graph import Patch
from flax_transformer.parity.porting.tracing.original import Stop
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.tracing.trace import Overrides, Step, Trace, replacing
from flax_transformer.parity.porting.verdict import Verdict
from flax_transformer.parity.record import arrays_in, named_arrays, to_numpy

VIEWS = {"view", "reshape", "transpose", "permute", "contiguous", "clone", "unsqueeze", "expand"}
_CANDIDATES = 8

Key = tuple[str, int, str]  # a submodule, which call of it, and which of its outputs


@dataclass(eq=False)
class Layer:
    """One output of one call of a submodule. The module itself has the name ""."""

    key: Key
    array: np.ndarray
    value: int  # its number in the trace
    copy: int  # the number of the copy that later layers are given, so that it can be replaced
    input: int | None

    @property
    def name(self) -> str:
        return self.key[0]


class Match(NamedTuple):
    error: float
    source: int | None = None  # the number of the port's value in its graph


class PortValues:
    """Every real value that the port computes on the way to its outputs."""

    def __init__(self, verdict: Verdict, tolerance: float) -> None:
        self.verdict, self.tolerance, self.run = verdict, tolerance, verdict.trial.run
        self.padding = Padding(verdict.trial.original)
        self.by_size: defaultdict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        for value, array in sorted(self.run.all_values().items()):
            if array.size and array.dtype == np.float64:
                self.by_size[array.size].append((value, array))
        self.match, self._sorted = cache(self._match), cache(self._sort)

    def run_layers(self, overrides: Overrides, until: Key | None = None) -> tuple[Trace, dict]:
        """Run PyTorch on the trial that failed, as far as `until`. Gives its layers by key."""
        layers: dict[Key, Layer] = {}
        calls: Counter[str] = Counter()

        def watch(trace: Trace, name: str, args: tuple, result: Any) -> Any:
            calls[name] += 1
            given = next(iter(arrays_in(args)), None)
            copies: dict[int, torch.Tensor] = {}
            for path, tensor in named_arrays(result) if not name or result is not given else ():
                is_number = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
                if (is_number and tensor.numel()) if name else path in self.verdict.outputs:
                    key = name, calls[name], path
                    copy = copies.setdefault(id(tensor), tensor.clone())
                    numbers = trace.value(tensor), trace.value(copy), trace.numbers.get(id(given))
                    layers[key] = Layer(key, to_numpy(copy).copy(), *numbers)
                    if key == until:
                        raise Stop
            if type(result) is tuple:
                return tuple(copies.get(id(item), item) for item in result)
            return copies.get(id(result), result)

        return self.verdict.trial.original.run(overrides, watch), layers

    def _match(self, layer: Layer) -> Match:
        if layer.name:
            return self.find(layer.array)
        source = self.run.graph.outputs[self.verdict.outputs[layer.key[2]].position]
        return Match(self.verdict.output_error(layer.key[2], layer.array), source)

    def holds(self, wanted: np.ndarray) -> bool:
        return self.find(wanted).error <= self.tolerance

    def find(self, wanted: np.ndarray) -> Match:
        """The port's closest value, which may differ at padded positions."""
        best = Match(math.inf)
        for ignore in [np.zeros(wanted.shape, bool), *self.padding.layouts(wanted.shape)]:
            like = np.where(ignore, 0, wanted)
            for source, array in self._likeliest(wanted[~ignore], wanted.size):
                arranged = arrays.reorder(array, like, arrays.best_order(array, like))
                if (gap := arrays.error(arranged, wanted, ignore)) < best.error:
                    best = Match(gap, source)
                if best.error <= self.tolerance:
                    return best
        return best

    def _sort(self, size: int) -> list[np.ndarray]:
        return [np.sort(arrays.visible(array), None) for _, array in self.by_size[size]]

    def _likeliest(self, numbers: np.ndarray, size: int) -> list[tuple[int, np.ndarray]]:
        """The few values of this size that hold numbers nearest to a sample of these."""
        probes = np.sort(arrays.visible(numbers))[:: max(1, len(numbers) // 32)]
        gaps = []
        for ascending in self._sorted(size) if len(probes) else ():
            above = ascending.searchsorted(probes)
            around = ascending.take([above, above - 1], mode="clip")
            gaps.append(np.abs(around - probes).min(0).mean())
        return [self.by_size[size][n] for n in np.argsort(gaps, kind="stable")[:_CANDIDATES]]


class Hypothesis(NamedTuple):
    """A possible cause, with a change to either side that makes the two agree if it holds."""

    cause: str
    overrides: Overrides = {}  # noqa: RUF012
    patch: Patch = {}  # noqa: RUF012
    # A value put in by hand may match for that reason alone, so the next layer has to agree too.
    confirm: bool = False


class Segment:
    """The PyTorch operations between the last layers that match and one that does not."""

    def __init__(self, trace: Trace, port: PortValues, layers: Sequence[Layer]) -> None:
        self.trace, self.port, self.layers = trace, port, layers
        *self.earlier, self.layer = layers
        good = [layer for layer in self.earlier if port.match(layer).error <= port.tolerance]
        known = {value for layer in good for value in (layer.value, layer.copy)}
        self.steps = trace.ancestors([self.layer.copy], known)

    def values_of(self, steps: Iterable[Step]) -> list[int]:
        """The real values that these steps read or write, in order."""
        values = {value for step in steps for value in (*step.inputs, *step.outputs)}
        tensors = self.trace.tensors
        return [v for v in sorted(values) if tensors[v].is_floating_point() and tensors[v].numel()]

    @cached_property
    def matches(self) -> set[int]:
        """The values that the port computes as well."""
        values = self.values_of(self.steps)
        return {
            v for v in values if arrays.varies(self.trace[v]) and self.port.holds(self.trace[v])
        }

    @cached_property
    def suspects(self) -> list[Step]:
        """The steps after the last values that match, as far as an attention's products reach."""
        stop, depths = self.matches - {self.layer.value, self.layer.copy}, self.trace.depths
        limit = 3 + max((depths[value] for value in self.matches), default=max(depths))
        steps = self.trace.ancestors([self.layer.copy], stop)
        return [step for step in steps if step in self.steps and depths[step.outputs[0]] <= limit]

    def candidates(self, value: int) -> Iterator[np.ndarray]:
        """The port's values of this size that lie as many products deep, in each likely layout."""
        like = self.trace[value]
        for source, array in self.port.by_size.get(like.size, ()):
            if abs(self.port.run.graph.depths[source] - self.trace.depths[value]) <= 1:
                orders = arrays.orders(array, like)
                gaps = {o: arrays.distance(*arrays.samples(array, like, o)) for o in orders}
                closest = sorted(orders, key=gaps.__getitem__)[:3]
                for order in dict.fromkeys([arrays.best_order(array, like), orders[0], *closest]):
                    yield arrays.reorder(array, like, order)

    def subject(self, value: int) -> str:
        """What to call a value."""
        if value in self.trace.weights:
            return self.trace.weights[value]
        if names := [p.name for p in self.layers if value in (p.value, p.copy)]:
            return f"the output of {names[0] or 'the model'}"
        step = self.trace.maker.get(value)
        if not step or not step.inputs:
            return "the input" if value in self.trace.inputs else "a constant"
        if step.name in VIEWS:
            return self.subject(step.inputs[0])
        return f"the result of {step.name} at {step.line}"

    def suppose(self, cause: str, values: dict, *steps: Step, confirm: bool = True) -> Hypothesis:
        """The hypothesis that these steps, or all, read these arrays in place of these values."""
        readers = steps or [step for value in values for step in self.trace.users[value]]
        return Hypothesis(cause, replacing(readers, values), confirm=confirm)
