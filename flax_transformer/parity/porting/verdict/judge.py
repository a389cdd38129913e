"""The verdict: a port passes only if its outputs and gradients are PyTorch's in every trial.

Both models run in float64. The first trial uses the given weights and inputs. The others use random
ones of three sizes, because ones, zeros and small activations hide faults.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.masks import error, masked
from flax_transformer.parity.porting.tracing.names import is_under
from flax_transformer.parity.porting.tracing.original import ROOT, Original
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.verdict.dropout import SharedDropout
from flax_transformer.parity.porting.verdict.inputs import Inputs
from flax_transformer.parity.porting.verdict.outputs import Output, padded_positions, pair_outputs
from flax_transformer.parity.porting.verdict.weights import GradientPair, Weights, gradient_floor
from flax_transformer.parity.record import to_numpy
from flax_transformer.parity.report import Check

TOLERANCE = 1e-5
GRADIENT_FACTOR = 10  # gradients may differ by this many times the tolerance
GIVEN = "given"
# The size of each trial's weights and inputs. Small ones show an epsilon, and large ones a clamp.
SIZES = {"perturbed": 1.0, "smaller": 0.05, "larger": 3.0}


@dataclass(frozen=True)
class Settings:
    tolerance: float | None = None
    gradients: bool = True
    excused: Collection[str] = ()
    own_inputs: bool = False  # whether the user gave the port inputs of its own

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise InputError(f"tolerance must lie between 0 and 1, but is {self.tolerance}")
        if isinstance(self.excused, str):
            raise InputError(f"excuse must be a list of names, as in excuse=[{self.excused!r}]")


@dataclass
class Trial:
    """Both models on one set of weights and inputs."""

    name: str
    original: Original
    run: Run
    leaves: list[Any]
    inputs: list[Any]
    cotangents: dict[Output, np.ndarray] = field(default_factory=dict)


class Verdict:
    """Runs the trials until one fails. `checks` then holds that trial's, or else the worst ones."""

    def __init__(self, original: Original, port: Port, settings: Settings) -> None:
        self.port, self.settings = port, settings
        self.tolerance = settings.tolerance or TOLERANCE
        self.weights = Weights(original, port)
        self.inputs = Inputs(original, port, settings.own_inputs)
        self.outputs: list[Output] = []
        self.padded: dict[str, np.ndarray] = {}
        self.failed: list[GradientPair] = []
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        worst: dict[tuple[str, str], Check] = {}
        for name in (GIVEN, *SIZES):
            self.checks = self._compare(name)
            if not self.ok:
                return
            for check in self.checks:
                rival = worst.setdefault((check.name, check.what), check)
                if check.error / check.tolerance > rival.error / rival.tolerance:
                    worst[check.name, check.what] = check
        for position in self.inputs.unvaried():
            self.warnings[f"Input {position} was not varied, so it may hide a fault."] = None
        self.checks = [*worst.values(), *self._unpaired_outputs()]

    @property
    def ok(self) -> bool:
        return bool(self.checks) and all(check.ok for check in self.checks)

    def _compare(self, name: str) -> list[Check]:
        self.trial = trial = self._prepare(name)
        checks = self.dropout.checks(trial.original.trace.dropouts)
        checks += self._output_checks(trial)
        if not all(check.ok for check in checks):
            return checks
        self._choose_cotangents(trial)
        expected, actual = self._gradients(trial)
        # The gradients tell equal weights apart, so they are needed to link the two sets.
        self.weights.link(trial.original, trial.leaves, expected, actual)
        if name == GIVEN and self.weights.change_form(expected):
            trial.original = trial.original.but(weights=self.weights.original.weights)
            expected = self._torch_gradients(trial, torch.float64)
            self.weights.link(trial.original, trial.leaves, expected, actual)
        if not self.settings.gradients:
            self.notes["The gradients were not compared."] = None
            return checks
        return checks + self._gradient_checks(trial, expected, actual)

    def _redraw(self, name: str) -> tuple[Original, list, list]:
        """Random signs if PyTorch can take them; a logarithm or a square root cannot."""
        random = np.random.default_rng(list(SIZES).index(name))
        for signed in (True, False):
            torch_inputs, inputs = self.inputs.redraw(SIZES[name], random, signed)
            weights, leaves = self.weights.redraw(SIZES[name], random, signed)
            original = self.weights.original.but(weights=weights, inputs=torch_inputs)
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                has_nan = any(np.isnan(to_numpy(x)).any() for x in original.trace.outputs.values())
                if not (signed and has_nan):
                    return original, leaves, inputs
        self.warnings[f"PyTorch fails on the {name} weights and inputs."] = None
        return self.weights.original, self.weights.leaves, self.port.inputs

    def _prepare(self, name: str) -> Trial:
        given = self.weights.original, self.weights.leaves, self.port.inputs
        original, leaves, inputs = given if name == GIVEN else self._redraw(name)
        run = Run(self.port.graph, leaves, inputs)
        self.dropout = SharedDropout(run, self.port, original.training)
        original = original.but(draw=self.dropout.draw) if original.training else original
        if name == GIVEN:
            self.outputs = pair_outputs(original, self.port, run, self.settings.own_inputs)
        if name in (GIVEN, "perturbed"):  # later trials have the same padding as the second
            self.padded = padded_positions(original)
        return Trial(name, original, run, leaves, inputs)

    def _output_checks(self, trial: Trial) -> list[Check]:
        in_float32 = cache(lambda: trial.original.run(dtype=torch.float32).outputs)
        checks = []
        for output in self.outputs:
            expected = to_numpy(trial.original.trace.outputs[output.name])
            actual = output.arrange(trial.run.outputs[output.position], expected.shape)
            skip = self._left_out(trial, output.name, expected)
            check = Check(
                ROOT, error(actual, expected, skip), self.tolerance, f"output{output.name}"
            )
            if not check.ok and actual.shape == expected.shape:
                rounding = error(to_numpy(in_float32()[output.name]), expected, skip)
                check = _allowing_for(rounding, check, trial)
            checks.append(check)
        return checks

    def _left_out(self, trial: Trial, name: str, expected: np.ndarray) -> np.ndarray:
        """The entries of an output that mean nothing in PyTorch."""
        skip = self.padded.get(name, np.zeros(expected.shape, bool))
        if skip.any():
            self.notes[f"Padded positions of output{name} were left out."] = None
        if trial.name != GIVEN and not np.isfinite(expected[~masked(expected)]).all():
            self.warnings[f"PyTorch gives NaN or infinity on the {trial.name} weights."] = None
            return skip | ~np.isfinite(expected)
        return skip

    def _choose_cotangents(self, trial: Trial) -> None:
        """The gradients are those of a sum of the outputs, with a random factor for each entry."""
        random = np.random.default_rng(0)
        for output in self.outputs if self.settings.gradients else ():
            expected = to_numpy(trial.original.trace.outputs[output.name])
            if expected.dtype.kind in "fc":
                skip = self._left_out(trial, output.name, expected) | masked(expected)
                trial.cotangents[output] = np.where(skip, 0, random.standard_normal(skip.shape))

    def _gradients(self, trial: Trial) -> tuple[dict[Any, np.ndarray], list[np.ndarray]]:
        if not trial.cotangents:
            return {}, []
        cotangents = [np.zeros(output.shape) for output in trial.run.outputs]
        for output, cotangent in trial.cotangents.items():
            cotangents[output.position] = output.restore(cotangent, cotangents[output.position])
        run = Run(self.port.backward, trial.leaves, trial.inputs + cotangents)
        return self._torch_gradients(trial, torch.float64), run.outputs

    def _torch_gradients(self, trial: Trial, dtype: torch.dtype) -> dict[Any, np.ndarray]:
        trace = trial.original.run(gradients=True, dtype=dtype)
        total = sum(
            (trace.outputs[output.name] * torch.tensor(cotangent)).real.sum()
            for output, cotangent in trial.cotangents.items()
        )
        return self.weights.gradients(trace, total)

    def _gradient_checks(self, trial: Trial, expected: dict, actual: list) -> list[Check]:
        if not expected:
            self.warnings["No gradient was compared, since PyTorch computes none here."] = None
            return []
        in_float32 = cache(lambda: self._torch_gradients(trial, torch.float32))
        floor = gradient_floor(expected)
        checks = []
        pairs = [*self.weights.gradient_pairs(expected, actual)]
        pairs += self.inputs.gradient_pairs(expected, actual[len(trial.leaves) :])
        for pair in pairs:
            skip = pair.skip | (trial.name != GIVEN) & ~np.isfinite(pair.expected)
            # A tiny gradient may be the only sign of a fault, so it is judged at its own scale.
            gap = error(pair.actual, pair.expected, skip, 1e-6 * floor)
            check = tensor_check(pair.name, "gradient", gap, GRADIENT_FACTOR * self.tolerance)
            if not check.ok:
                rounded = sum((in_float32()[key] for key in pair.keys), 0 * pair.expected)
                rounding = error(rounded, pair.expected, skip)
                if rounding > 0.1 or not pair.expected.any():  # it is zero but for rounding
                    check = replace(check, error=error(pair.actual, pair.expected, skip, floor))
                    rounding = error(rounded, pair.expected, skip, floor)
                check = _allowing_for(rounding, check, trial)
            if pair.lacking is None:
                checks.append(check)
            elif not check.ok:  # a weight with no partner is harmless only if it has no effect
                checks += self._not_compared(pair.name, check, pair.lacking)
            if checks and not checks[-1].ok:
                self.failed.append(pair)
        return checks

    def _unpaired_outputs(self) -> Iterator[Check]:
        own = self.weights.original.trace.outputs.keys() - {output.name for output in self.outputs}
        if own:
            names = ", ".join(f"output{name}" for name in sorted(own))
            self.warnings[f"Only PyTorch returns: {names}."] = None
        for position, name in enumerate(self.port.output_names):
            if all(output.position != position for output in self.outputs):
                check = Check(ROOT, math.inf, self.tolerance, f"the port's output{name}")
                reason = "PyTorch returns nothing of its name or its shape"
                yield from self._not_compared(f"output{name}", check, reason)

    def _not_compared(self, name: str, check: Check, reason: str) -> list[Check]:
        """What cannot be compared fails, unless the user has excused it."""
        if is_under(name, self.settings.excused):
            self.notes[f"{name} was excused: {reason}."] = None
            return []
        detail = f"It was not compared, since {reason}. If that is meant, add {name!r} to `excuse`."
        return [replace(check, error=math.inf, detail=detail)]


def _allowing_for(rounding: float, check: Check, trial: Trial) -> Check:
    """The port's constants are float32, so it may differ as much as float32 PyTorch does.

    Large weights make a deep model chaotic, so only that trial's allowance has no limit.
    """
    limit = 1.0 if trial.name == "larger" else 100 * check.tolerance
    return replace(check, tolerance=max(check.tolerance, min(10 * rounding, limit)))


def tensor_check(name: str, what: str, gap: float, tolerance: float) -> Check:
    """A check that is named after the layer which holds this tensor."""
    layer, _, own = name.rpartition(".")
    return Check(layer or own, gap, tolerance, f"{what} of {own}" if layer else what)


def first_or_worst(errors: Mapping[str, float], tolerance: float, what: str) -> Check:
    """One check for many tensors: the first that differs, or else the worst."""
    wrong = (name for name, gap in errors.items() if not gap <= tolerance)
    name = next(wrong, None) or max(errors, key=errors.__getitem__, default=ROOT)
    return tensor_check(name, what, errors.get(name, 0), tolerance)
