"""Look for the output of each PyTorch submodule among the port's values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from flax_transformer.parity.porting.diagnosis.matching import Match, Values, varies
from flax_transformer.parity.porting.tracing.masks import error
from flax_transformer.parity.porting.tracing.original import Stop
from flax_transformer.parity.porting.tracing.trace import Overrides, Trace
from flax_transformer.parity.porting.verdict.judge import Verdict
from flax_transformer.parity.record import arrays_in, named_arrays, to_numpy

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
