"""Find the first layer whose output the port gets wrong, and test hypotheses about the cause."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from flax_transformer.parity.porting.diagnosis.causes import DROPOUT, all_causes, faint_causes
from flax_transformer.parity.porting.diagnosis.matching import NEAR, Layer, LayerRun, Values
from flax_transformer.parity.porting.diagnosis.segment import Hypothesis, Segment
from flax_transformer.parity.porting.tracing.masks import error
from flax_transformer.parity.porting.tracing.original import ROOT, is_statistic, without_dropout
from flax_transformer.parity.porting.tracing.patches import dropout_patch
from flax_transformer.parity.porting.verdict.judge import GIVEN, Verdict
from flax_transformer.parity.record import to_numpy
from flax_transformer.parity.report import Check

NO_CAUSE = "No known cause explains it."
_FAINT = 5e-7  # the port's float32 constants explain errors up to this size
_VANISHED = 4  # a cause must shrink the error at least this many times


class Locator:
    def __init__(self, verdict: Verdict) -> None:
        self.verdict, self.run = verdict, verdict.trial.run
        rows = (check for check in verdict.checks if check.what.startswith("output"))
        self.tolerance = max(check.tolerance for check in rows)
        self.values = Values(self.run, verdict.trial.original.padding, self.tolerance)
        found = LayerRun(verdict, self.values)
        self.trace, self.layers = found.trace, list(found.layers.values())
        self.matched = [layer for layer in self.layers if layer.match.error <= self.tolerance]
        unmatched = [layer for layer in self.layers if layer not in self.matched]
        # A value without a match is at fault only if the damage reaches an output. Otherwise the
        # port merely gets to the same result by another road.
        found_again = [layer.value for layer in self.matched if layer.varies]
        # A fused layer's output is right if the port has the first piece that is cut from it.
        for layer in unmatched:
            pieces = [v for step in self.trace.users[layer.copy] for v in step.outputs[:-1]]
            if pieces and self.values.find(self.trace[pieces[0]]).error <= self.tolerance:
                found_again.append(layer.value)
        harmless = self._upstream(found_again)
        damaging = self._upstream(layer.value for layer in unmatched if not layer.name) - harmless
        self.failed = [layer for layer in unmatched if not layer.name or layer.value in damaging]

    def _upstream(self, values: Iterable[int]) -> set[int]:
        values = set(values)
        return values | {value for op in self.trace.ancestors(values) for value in op.inputs}

    def checks(self) -> list[Check]:
        """The layers in order up to the first that differs, or nothing if there is none."""
        before = self._earlier(self.failed[0]) if self.failed else self.layers
        # An epsilon of 1e-6 for 1e-5 changes its own layer by less than the tolerance.
        faint = [layer for layer in self.layers if _FAINT < layer.match.error < NEAR]
        for layer in [layer for layer in faint if layer in before][:3]:
            if found := self._best(faint_causes(self._segment(layer)), layer):
                check = replace(self._explained(layer, *found), tolerance=_FAINT)
                return [*map(self._check, self._matched_before(layer)), check]
        if not self.failed:
            return []
        return [
            *map(self._check, self._matched_before(self.failed[0])),
            self._explain(self.failed[0]),
        ]

    def _check(self, layer: Layer) -> Check:
        _, index, path = layer.key
        what = f"output{path}, call {index + 1}" if index else f"output{path}"
        return Check(layer.name or ROOT, layer.match.error, self.tolerance, what)

    def _earlier(self, layer: Layer) -> list[Layer]:
        return self.layers[: self.layers.index(layer)]

    def _matched_before(self, layer: Layer) -> list[Layer]:
        return [other for other in self._earlier(layer) if other in self.matched and other.name]

    def _segment(self, layer: Layer) -> Segment:
        return Segment(self.trace, self.values, self.layers, layer)

    def _explain(self, layer: Layer) -> Check:
        # A value that the port merely lacks may come before the one that it gets wrong.
        later = layer
        if layer.name and layer.match.error > NEAR:
            later = self._after_product(layer, [layer.value], self.failed)
        for target in dict.fromkeys([layer, later]):
            if found := self._best(all_causes(self._segment(target)), target):
                left, hypothesis = found
                # A norm may hide a factor from the first layer that the change flows into.
                fed = self.trace.descendants(self._altered(hypothesis))
                first = next((p for p in self._earlier(target) if p.copy in fed), target)
                check = self._explained(first if first in self.failed else layer, left, hypothesis)
                name = first.after_dropout if hypothesis.cause == DROPOUT else None
                return replace(check, name=name or first.name or ROOT)
        # A table that is computed from no weights may just have another form in the port.
        used = map(self.trace.weights.get, self._upstream([layer.value]))
        if self.verdict.weights.trained.isdisjoint(used) and self._matched_before(layer):
            layer = later
        return replace(self._check(layer), detail=f"{self._describe(layer)} {NO_CAUSE}".strip())

    def _explained(self, layer: Layer, left: float, hypothesis: Hypothesis) -> Check:
        detail = f"{self._describe(layer)} Allowing for the cause leaves {left:.1e}."
        return replace(self._check(layer), cause=hypothesis.cause, detail=detail.strip())

    def _altered(self, hypothesis: Hypothesis) -> list[int]:
        return [v for index, _ in hypothesis.overrides for v in self.trace.ops[index].outputs]

    def _after_product(self, layer: Layer, values: list[int], among: list[Layer]) -> Layer:
        """The first output, or layer with a matrix product between it and these values."""
        trace = self.trace
        fed = trace.descendants(values)
        products = (op.outputs[0] for op in trace.ops if op.name in trace.products)
        mixed = trace.descendants(fed.intersection(products))
        later = (p for p in among if p.copy >= layer.copy and p.copy in (mixed if p.name else fed))
        return next(later, layer)

    def _best(self, causes: Iterable[Hypothesis], layer: Layer) -> tuple[float, Hypothesis] | None:
        """The error that is left and the hypothesis, from the first step at which one holds.

        Several may hold there, as 1e-12 nearly does for an epsilon of 1e-6, so the best is taken.
        """
        for _, rivals in groupby(causes, key=lambda h: (set(h.overrides), set(h.patch))):
            results = [(self._test(hypothesis, layer), hypothesis) for hypothesis in rivals]
            left, best = min(results, key=lambda result: max(result[0], _FAINT / 4))
            if left <= min(self.tolerance, layer.match.error / _VANISHED):
                return left, best
        return None

    def _test(self, hypothesis: Hypothesis, layer: Layer) -> float:
        """The error that is left at `layer`, and at the others that the change must not spoil."""
        altered, patch = self._altered(hypothesis), hypothesis.patch
        last = self._after_product(layer, altered, self.layers) if hypothesis.confirm else layer
        fed = self.trace.descendants(altered)
        watched = [p for p in self._matched_before(last) if p.copy in fed] + [layer, last]
        known = {p.key: p for p in self._earlier(last) if not patch and p.copy not in fed}
        with self.run.patched(patch):
            values = Values(self.run, self.values.padding, self.tolerance) if patch else self.values
            try:
                found = LayerRun(self.verdict, values, hypothesis.overrides, known, last.key).layers
            except (RuntimeError, ValueError, IndexError, TypeError):  # a shape no longer fits
                return math.inf
        if any(p.key not in found for p in watched):
            return math.inf
        # Zeros, or a value that PyTorch had before, are in the port whatever its fault is.
        reached = found[last.key]
        seen = {p.match.source for p in known.values() if p in self.matched}
        if last.name and (not reached.varies or reached.match.source in seen):
            return math.inf
        return max(found[p.key].match.error for p in watched)

    def _describe(self, layer: Layer) -> str:
        match, shape, sentences = layer.match, self.trace.shapes[layer.value], []
        if layer.name and layer.input is not None and self.trace[layer.input].dtype.kind == "f":
            if self.values.find(self.trace[layer.input]).error <= self.tolerance:
                sentences.append("Its input has a match in the port.")
            else:
                since = [f"after {other.name} and " for other in self._matched_before(layer)[-1:]]
                sentences.append(f"Its input differs already: look {''.join(since)}before it.")
        if missing := ", ".join(self._missing_weights(layer)):
            sentences.append(f"The port's variables do not hold the values of {missing}.")
        if not layer.name and match.values is not None:
            if match.values.shape != shape:
                sentences.append(f"Its shape is {shape} in PyTorch, {match.values.shape} in Flax.")
            elif np.isnan(match.values).any():
                sentences.append("The port's output holds NaN.")
        maker = self.run.graph.maker.get(match.source) if match.source is not None else None
        if maker and maker.line and match.error < 0.5:
            sentences.append(f"The port's closest value comes from {maker.line}.")
        return " ".join(sentences)

    def _missing_weights(self, layer: Layer) -> Iterable[str]:
        used = {value for step in self._segment(layer).steps for value in step.inputs}
        held = [self.verdict.trial.leaves[n] for n in self.verdict.weights.learned]
        for value, name in self.trace.weights.items():
            if value in used and (name in self.verdict.weights.trained or is_statistic(name)):
                largest = self.trace[value].real.max()
                if not any(np.isclose(array, largest, 1e-6, 0).any() for array in held):
                    yield name


def explain(verdicts: list[Verdict]) -> tuple[Verdict, list[Check]]:
    """The verdict whose layout of the inputs suits the port best, and its checks, explained."""
    locators = {verdict: Locator(verdict) for verdict in verdicts}
    verdict = max(verdicts, key=lambda verdict: len(locators[verdict].matched))
    checks = list(verdict.checks)
    at = next((n for n, check in enumerate(checks) if not check.ok), None)
    if at is None or checks[at].cause:
        return verdict, checks
    first = checks[at]
    if moved := _moved_dropout(verdict, first):
        checks[at] = moved
    elif layers := locators[verdict].checks():
        # The layers' rows end with the outputs that the diagnosis has more to say about.
        explained = {(check.name, check.what) for check in layers if not check.ok}
        checks = layers + [check for check in checks if (check.name, check.what) not in explained]
    elif first.what.startswith("gradient"):
        checks[at] = _explain_gradient(verdict, first)
    at = next(n for n, check in enumerate(checks) if not check.ok)
    if verdict.trial.name != GIVEN and not first.what.startswith("the port's"):
        when = f"The given weights and inputs hide this, and {verdict.trial.name} ones show it."
        checks[at] = replace(checks[at], detail=f"{when} {checks[at].detail}".strip())
    return verdict, checks


def _moved_dropout(verdict: Verdict, check: Check) -> Check | None:
    """Blame a dropout whose input the port does not drop, if the two agree without dropout."""
    trial, misplaced = verdict.trial, verdict.dropout.misplaced
    if not misplaced or not check.what.startswith("output"):
        return None
    outputs = trial.original.but(draw=without_dropout).trace.outputs
    with trial.run.patched(dropout_patch(trial.run)):
        for output in verdict.outputs:
            expected = to_numpy(outputs[output.name])
            actual = output.arrange(trial.run.outputs[output.position], expected.shape)
            if error(actual, expected, verdict.padded.get(output.name, False)) > check.tolerance:
                return None
    return replace(
        check,
        name=trial.original.trace.dropouts[misplaced[0]],
        cause="dropout in another place: the port drops another value than PyTorch does here",
        detail="With the same masks the outputs differ, and without dropout they agree.",
    )


def _explain_gradient(verdict: Verdict, check: Check) -> Check:
    detail = "The outputs agree, so the fault is in the backward pass, at or after this place."
    pair, port, graph = verdict.failed[0], verdict.port, verdict.port.graph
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
