"""Find the first layer whose output the port gets wrong, and test hypotheses about the cause."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from flax_transformer.parity.porting.arrays import varies
from flax_transformer.parity.porting.diagnosis.causes import DROPOUT, all_causes, faint_causes
from flax_transformer.parity.porting.diagnosis.matching import (
    Hypothesis,
    Layer,
    PortValues,
    Segment,
)
from flax_transformer.parity.porting.tracing.original import ROOT, is_statistic, without_dropout
from flax_transformer.parity.porting.verdict import Verdict
from flax_transformer.parity.report import Check

NO_CAUSE = "No known cause explains it."
_NEAR = 1e-2  # values this close are the same quantity
_FAINT = 5e-7  # the port's float32 constants explain errors up to this size
_VANISHED = 4  # a cause must shrink the error at least this many times


def explain(verdicts: list[Verdict]) -> tuple[Verdict, list[Check]]:
    """The verdict whose layout of the inputs suits the port best, and its checks, explained."""
    locator = max(map(Locator, verdicts), key=lambda locator: len(locator.matched))
    verdict, checks = locator.verdict, list(locator.verdict.checks)
    at, first = next((n, check) for n, check in enumerate(checks) if not check.ok)
    if first.cause:
        return verdict, checks
    if moved := _moved_dropout(verdict, first):
        checks[at] = moved
    elif layers := locator.checks():
        explained = layers[-1].name, layers[-1].what
        checks = layers + [check for check in checks if (check.name, check.what) != explained]
    elif first.what.startswith("gradient"):
        checks[at] = _explain_gradient(verdict, first)
    return verdict, checks


class Locator:
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.tolerance = max(c.tolerance for c in verdict.checks if c.what.startswith("output"))
        self.port = PortValues(verdict, self.tolerance)
        self.trace, layers = self.port.run_layers({})
        self.layers = list(layers.values())
        self.errors = {layer: self.port.match(layer).error for layer in self.layers}
        self.matched = [layer for layer in self.layers if self.errors[layer] <= self.tolerance]
        unmatched = [layer for layer in self.layers if layer not in self.matched]
        # A value without a match is at fault only if the damage reaches an output. Otherwise the
        # port merely gets to the same result by another road.
        found = [layer.value for layer in self.matched if varies(layer.array)]
        # A fused layer's output is right if the port has the first piece that is cut from it.
        for layer in unmatched:
            pieces = [v for step in self.trace.users[layer.copy] for v in step.outputs[:-1]]
            if pieces and self.port.holds(self.trace[pieces[0]]):
                found.append(layer.value)
        ends = [layer.value for layer in unmatched if not layer.name]
        damaging = self.trace.upstream(ends) - self.trace.upstream(found)
        self.failed = [layer for layer in unmatched if not layer.name or layer.value in damaging]

    def _earlier(self, layer: Layer) -> list[Layer]:
        return self.layers[: self.layers.index(layer)]

    def _matched_before(self, layer: Layer) -> list[Layer]:
        return [other for other in self._earlier(layer) if other in self.matched and other.name]

    def _segment(self, layer: Layer) -> Segment:
        return Segment(self.trace, self.port, [*self._earlier(layer), layer])

    def checks(self) -> list[Check]:
        """The layers in order up to the first that differs, or nothing if there is none."""
        before = self._earlier(self.failed[0]) if self.failed else self.layers
        # An epsilon of 1e-6 for 1e-5 changes its own layer by less than the tolerance.
        for layer in [layer for layer in before if _FAINT < self.errors[layer] < _NEAR][:3]:
            if hypothesis := self._best(faint_causes(self._segment(layer)), layer):
                check = replace(self._described(layer, hypothesis.cause), tolerance=_FAINT)
                return [*map(self._check, self._matched_before(layer)), check]
        if not self.failed:
            return []
        layer = self.failed[0]
        return [*map(self._check, self._matched_before(layer)), self._explain(layer)]

    def _check(self, layer: Layer) -> Check:
        _, call, path = layer.key
        what = f"output{path}, call {call}" if call > 1 else f"output{path}"
        return Check(layer.name or ROOT, self.errors[layer], self.tolerance, what)

    def _explain(self, layer: Layer) -> Check:
        # A value that the port merely lacks may come before the one that it gets wrong.
        later = layer
        if layer.name and self.errors[layer] > _NEAR:
            later = self._after_product(layer, [layer.value], self.failed)
        for target in dict.fromkeys([layer, later]):
            if hypothesis := self._best(all_causes(self._segment(target)), target):
                # A norm may hide a factor from the first layer that the change flows into.
                fed = self.trace.descendants(self._altered(hypothesis))
                first = next((p for p in self._earlier(target) if p.copy in fed), target)
                check = self._described(first if first in self.failed else layer, hypothesis.cause)
                dropout = self._dropout_before(first) if hypothesis.cause == DROPOUT else None
                return replace(check, name=dropout or first.name or ROOT)
        # A table that is computed from no weights may just have another form in the port.
        used = map(self.trace.weights.get, self.trace.upstream([layer.value]))
        is_table = self.verdict.weights.trained.isdisjoint(used) and self._matched_before(layer)
        return self._described(later if is_table else layer, None)

    def _dropout_before(self, layer: Layer) -> str | None:
        """The dropout layer that passed on the last value that matches, if there is one."""
        start = max((other.value for other in self._matched_before(layer)), default=0)
        return next((n for n, v in self.trace.idle_dropouts if start <= v < layer.value), None)

    def _altered(self, hypothesis: Hypothesis) -> list[int]:
        return [v for index, _ in hypothesis.overrides for v in self.trace.ops[index].outputs]

    def _after_product(self, layer: Layer, values: list[int], among: list[Layer]) -> Layer:
        """The first output, or layer with a matrix product between it and these values."""
        fed = self.trace.descendants(values)
        products = (op.outputs[0] for op in self.trace.ops if op.name in self.trace.products)
        mixed = self.trace.descendants(fed.intersection(products))
        later = (p for p in among if p.copy >= layer.copy and p.copy in (mixed if p.name else fed))
        return next(later, layer)

    def _best(self, causes: Iterable[Hypothesis], layer: Layer) -> Hypothesis | None:
        """The hypothesis that holds, from the first step at which one does.

        Several may hold there, as 1e-12 nearly does for an epsilon of 1e-6, so the best is taken.
        """
        for _, rivals in groupby(causes, key=lambda h: (set(h.overrides), set(h.patch))):
            results = [(self._test(hypothesis, layer), hypothesis) for hypothesis in rivals]
            left, best = min(results, key=lambda result: max(result[0], _FAINT / _VANISHED))
            if left <= min(self.tolerance, self.errors[layer] / _VANISHED):
                return best
        return None

    def _test(self, hypothesis: Hypothesis, layer: Layer) -> float:
        """The error that is left at `layer`, and at the others that the change must not spoil."""
        altered = self._altered(hypothesis)
        last = self._after_product(layer, altered, self.layers) if hypothesis.confirm else layer
        fed = self.trace.descendants(altered)
        watched = [last, layer, *(p for p in self._matched_before(last) if p.copy in fed)]
        try:
            found = self.port.run_layers(hypothesis.overrides, last.key)[1]
            changed = [found[p.key] for p in watched]
        except Exception:  # a shape no longer fits, or the module refuses the changed value
            return math.inf
        kept = [p for p in self._matched_before(last) if p.copy not in fed and not hypothesis.patch]
        with self.port.run.patched(hypothesis.patch):
            port = PortValues(self.verdict, self.tolerance) if hypothesis.patch else self.port
            # Zeros, or a value that PyTorch had before, are in the port whatever its fault is.
            is_old = port.match(changed[0]).source in {port.match(p).source for p in kept}
            if last.name and (is_old or not varies(changed[0].array)):
                return math.inf
            return max(port.match(p).error for p in changed)

    def _described(self, layer: Layer, cause: str | None) -> Check:
        sentences, graph = [], self.port.run.graph
        if layer.name and layer.input is not None and self.trace[layer.input].dtype.kind == "f":
            if self.port.holds(self.trace[layer.input]):
                sentences.append("Its input has a match in the port.")
            else:
                since = [f"after {other.name} and " for other in self._matched_before(layer)[-1:]]
                sentences.append(f"Its input differs already: look {''.join(since)}before it.")
        if missing := ", ".join(self._missing_weights(layer)):
            sentences.append(f"The port's variables do not hold the values of {missing}.")
        gap, source = self.port.match(layer)
        if source is not None and np.isnan(self.port.run[source]).any():
            sentences.append("The port's output holds NaN.")
        elif source is not None and gap == math.inf:
            shapes = layer.array.shape, graph.shapes[source]
            sentences.append("Its shape is {} in PyTorch, {} in Flax.".format(*shapes))
        elif gap < 0.5 and source in graph.maker and (line := graph.maker[source].line):
            sentences.append(f"The port's closest value comes from {line}.")
        sentences += [] if cause else [NO_CAUSE]
        return replace(self._check(layer), cause=cause, detail=" ".join(sentences))

    def _missing_weights(self, layer: Layer) -> Iterable[str]:
        used = {value for step in self._segment(layer).steps for value in step.inputs}
        held = [self.verdict.trial.leaves[n] for n in self.verdict.weights.learned]
        for value, name in self.trace.weights.items():
            if value in used and (name in self.verdict.weights.trained or is_statistic(name)):
                largest = self.trace[value].real.max()
                if not any(np.isclose(array, largest, 1e-6, 0).any() for array in held):
                    yield name


def _moved_dropout(verdict: Verdict, check: Check) -> Check | None:
    """Blame a dropout whose input the port does not drop, if the two agree without dropout."""
    trial = verdict.trial
    if not trial.dropout.misplaced or not check.what.startswith("output"):
        return None
    with trial.run.patched(trial.run.without_dropout()):
        outputs = trial.original.but(draw=without_dropout).outputs.items()
        errors = [verdict.output_error(*item) for item in outputs if item[0] in verdict.outputs]
    if max(errors) > check.tolerance:
        return None
    cause = "dropout in another place: the port drops another value than PyTorch does here"
    name = trial.original.trace.dropouts[trial.dropout.misplaced[0]]
    return replace(check, name=name, cause=cause)


def _explain_gradient(verdict: Verdict, check: Check) -> Check:
    detail = "The outputs agree, so the fault is in the backward pass, at or after this place."
    pair, port, graph = verdict.failed_gradients[0], verdict.port, verdict.port.graph
    # Softmax stops the gradient of its maximum, which changes nothing.
    stops = [op for op in graph.ops if op.name == "stop_gradient" and op.line]
    stops = [op for op in stops if graph.shapes[op.inputs[0]][-1:] != (1,)]
    if stops and not pair.lacking and not pair.actual.any():
        lines = ", ".join(dict.fromkeys(op.line or "" for op in stops))
        cause = f"stop_gradient in the port ({lines}) blocks a gradient that PyTorch passes"
        return replace(check, cause=cause, detail=detail)
    weight = np.sort(verdict.trial.original.weights.get(pair.name, np.zeros(0)), None)
    alike = (n for n in verdict.weights.learned if port.leaves[n].size == weight.size)
    copies = [n for n in alike if np.allclose(np.sort(verdict.trial.leaves[n], None), weight)]
    if len(copies) > 1 and weight[0] < weight[-1]:
        names = " and ".join(port.paths[n] for n in copies)
        cause = f"an untied weight: {names} are one tensor in PyTorch, with the summed gradient"
        return replace(check, cause=cause, detail=detail)
    return check if pair.lacking else replace(check, detail=f"{detail} {NO_CAUSE}")
