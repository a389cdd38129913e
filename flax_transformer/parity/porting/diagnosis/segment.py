"""The PyTorch operations between the last layers that match and one that does not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.parity.porting.diagnosis.matching import Layer, Values, varies
from flax_transformer.parity.porting.tracing.axes import (
    best_order,
    distance,
    orders,
    reorder,
    samples,
)
from flax_transformer.parity.porting.tracing.graph import Patch
from flax_transformer.parity.porting.tracing.trace import Overrides, Step, Trace, replacing

VIEWS = {"view", "reshape", "transpose", "permute", "contiguous", "clone", "unsqueeze", "expand"}


class Hypothesis(NamedTuple):
    """A possible cause, with a change to either side that makes the two agree if it holds."""

    cause: str
    overrides: Overrides = {}  # noqa: RUF012
    patch: Patch = {}  # noqa: RUF012
    # A value put in by hand may match for that reason alone, so the next layer has to agree too.
    confirm: bool = False


class Segment:
    def __init__(self, trace: Trace, port: Values, layers: Sequence[Layer], layer: Layer) -> None:
        self.trace, self.port, self.layers, self.layer = trace, port, layers, layer
        good = [p for p in layers[: layers.index(layer)] if p.match.error <= port.tolerance]
        self.steps = trace.ancestors([layer.copy], {v for p in good for v in (p.value, p.copy)})

    def values_of(self, steps: Iterable[Step]) -> list[int]:
        """The floating-point values that these steps read or write, in order."""
        values = {value for step in steps for value in (*step.inputs, *step.outputs)}
        tensors = self.trace.tensors
        return [v for v in sorted(values) if tensors[v].is_floating_point() and tensors[v].numel()]

    @cached_property
    def matches(self) -> set[int]:
        """The values that the port computes as well."""
        values = (v for v in self.values_of(self.steps) if varies(self.trace[v]))
        return {v for v in values if self.port.find(self.trace[v]).error <= self.port.tolerance}

    @cached_property
    def suspects(self) -> list[Step]:
        """The steps after the last values that match, as far as an attention's products reach."""
        stop, depths = self.matches - {self.layer.value, self.layer.copy}, self.trace.depths
        limit = 3 + max((depths[value] for value in self.matches), default=max(depths))
        steps = self.trace.ancestors([self.layer.copy], stop)
        return [step for step in steps if step in self.steps and depths[step.outputs[0]] <= limit]

    def candidates(self, value: int) -> Iterator[np.ndarray]:
        """The port's values of this size that lie as many products deep, in each likely layout."""
        mine, theirs = self.trace.depths[value], self.port.run.graph.depths
        like = self.trace[value]
        for source, array in self.port.by_size.get(like.size, ()):
            if abs(theirs[source] - mine) <= 1:
                gaps = {o: distance(*samples(array, like, o)) for o in orders(array, like)}
                closest = sorted(gaps, key=gaps.__getitem__)[:3]
                for order in dict.fromkeys([best_order(array, like), next(iter(gaps)), *closest]):
                    yield reorder(array, like, order)

    def subject(self, value: int) -> str:
        """What to call a value."""
        trace = self.trace
        if value in trace.weights:
            return trace.weights[value]
        if names := [p.name for p in self.layers if value in (p.value, p.copy)]:
            return f"the output of {names[0] or 'the model'}"
        step = trace.maker.get(value)
        if not step or not step.inputs:
            return "the input" if value in trace.inputs else "a constant"
        if step.name in VIEWS:
            return self.subject(step.inputs[0])
        return f"the result of {step.name} at {step.line}"

    def suppose(
        self, cause: str, arrays: Mapping[int, Any], *steps: Step, confirm: bool = True
    ) -> Hypothesis:
        """The hypothesis that these steps, or all, read these arrays in place of these values."""
        readers = steps or [step for value in arrays for step in self.trace.users[value]]
        return Hypothesis(cause, replacing(readers, arrays), confirm=confirm)
