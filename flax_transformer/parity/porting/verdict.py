"""The verdict: a port passes only if its outputs and gradients are PyTorch's in every trial.

Both models run in float64. The first trial uses the given weights and inputs. The next three use
random ones of three sizes, because ones, zeros and small activations hide faults. The rest change
the ids, the padding and the lengths. What cannot be compared fails, unless the user excuses it.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.arrays import error, masked
from flax_transformer.parity.porting.names import is_under
from flax_transformer.parity.porting.tracing.graph import Run, is_inexact
from flax_transformer.parity.porting.tracing.original import ROOT, Original
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.trials.outputs import Output, pair_outputs
from flax_transformer.parity.porting.trials.trial import EXTREME, GIVEN, Trial, Trials
from flax_transformer.parity.porting.trials.variations import LEFT_PADDING
from flax_transformer.parity.porting.trials.weights import GradientPair, gradient_floor
from flax_transformer.parity.record import to_numpy
from flax_transformer.parity.report import Check

TOLERANCE = 1e-5
GRADIENT_FACTOR = 10  # gradients may differ by this many times the tolerance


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


class Verdict:
    """Runs the trials until one fails. `checks` then holds that trial's, or else the worst ones."""

    def __init__(self, original: Original, port: Port, settings: Settings) -> None:
        self.port, self.settings = port, settings
        self.tolerance = settings.tolerance or TOLERANCE
        self.trials = trials = Trials(original, port, settings.own_inputs, settings.excused)
        self.weights, self.notes, self.warnings = trials.weights, trials.notes, trials.warnings
        self.failed_gradients: list[GradientPair] = []
        self.all_trials_agree = False
        worst: dict[tuple[str, str], Check] = {}
        for trial in trials:
            self.trial = trial
            self.checks = self._compare(trial)
            if not self.ok:
                return
            for check in self.checks:
                rival = worst.setdefault((check.name, check.what), check)
                if check.error / check.tolerance > rival.error / rival.tolerance:
                    worst[check.name, check.what] = check
        self.all_trials_agree = True
        self.checks = [*worst.values(), *self._left_over()]

    @property
    def ok(self) -> bool:
        return bool(self.checks) and all(check.ok for check in self.checks)

    def _compare(self, trial: Trial) -> list[Check]:
        if trial.name == GIVEN:
            self.outputs = pair_outputs(trial, self.settings.own_inputs)
        if trial.name not in ("smaller", "larger"):  # they have the padding of the trial before
            # A model that reads its first position reads padding, if that is put on the left.
            self.padded = Padding(trial.original).in_outputs(trial.name != LEFT_PADDING)
        checks = [*trial.dropout.checks(trial.original.trace.dropouts), *self._output_checks(trial)]
        # Other shapes would need a new trace of the gradients, and extreme values saturate them.
        if not all(c.ok for c in checks) or trial.port is not self.port or trial.name == EXTREME:
            return checks

        cotangents = self._cotangents(trial)
        actual = self._port_gradients(trial, cotangents) if cotangents else []
        expected = self._torch_gradients(cotangents) if cotangents else {}
        # The gradients tell equal weights apart, so they are needed to link the two sets.
        self.weights.link(trial.original, trial.leaves, expected, actual)
        if trial.name == GIVEN and self.weights.change_form(expected):
            trial.original = trial.original.but(weights=self.weights.original.weights)
            expected = self._torch_gradients(cotangents)
            self.weights.link(trial.original, trial.leaves, expected, actual)
        if expected:
            checks += self._gradient_checks(cotangents, expected, actual)
        elif any(array.any() for array in actual if is_inexact(array)):
            checks += self._not_compared("gradients", "PyTorch computes none, as under no_grad")
        else:
            self.notes["The gradients were not compared."] = None
        return checks

    def output_error(self, name: str, expected: np.ndarray, skip: Any = False) -> float:
        """How far the port's output in the current trial is from this one of PyTorch's."""
        output = self.outputs[name]
        actual = output.arrange(self.trial.run.outputs[output.position], expected.shape)
        return error(actual, expected, self.padded.get(name, False) | skip)

    def _output_checks(self, trial: Trial) -> Iterator[Check]:
        in_float32 = cache(lambda: trial.original.run(dtype=torch.float32).outputs)
        for name in self.outputs:
            expected = trial.original.outputs[name]
            skip = self._left_out(name, expected)
            gap = self.output_error(name, expected, skip)
            check = Check(ROOT, gap, self.tolerance, f"output{name}")
            if not check.ok and math.isfinite(gap):
                rounding = error(to_numpy(in_float32()[name]), expected, skip)
                check = _allowing_for(rounding, check, trial)
            yield check

    def _left_out(self, name: str, expected: np.ndarray) -> np.ndarray:
        """The entries of an output that mean nothing in PyTorch."""
        skip = self.padded.get(name, np.zeros(expected.shape, bool))
        if skip.any():
            self.notes[f"Padded positions of output{name} were left out."] = None
        if self.trial.name != GIVEN and not np.isfinite(expected[~masked(expected)]).all():
            self.warnings[f"PyTorch gives NaN or infinity in the trial {self.trial.name!r}."] = None
            return skip | ~np.isfinite(expected)
        return skip

    def _cotangents(self, trial: Trial) -> dict[Output, np.ndarray]:
        """The gradients are those of a sum of the outputs, with a random factor for each entry."""
        random, cotangents = np.random.default_rng(0), {}
        for name, output in self.outputs.items() if self.settings.gradients else ():
            expected = trial.original.outputs[name]
            if expected.dtype.kind in "fc":
                skip = self._left_out(name, expected) | masked(expected)
                cotangents[output] = np.where(skip, 0, random.standard_normal(skip.shape))
        return cotangents

    def _port_gradients(self, trial: Trial, cotangents: Mapping) -> list[np.ndarray]:
        factors = [np.zeros(output.shape) for output in trial.run.outputs]
        for output, cotangent in cotangents.items():
            factors[output.position] = output.restore(cotangent, factors[output.position])
        return Run(self.port.backward, trial.leaves, trial.inputs + factors).outputs

    def _torch_gradients(self, cotangents: Mapping, dtype: torch.dtype = torch.float64) -> dict:
        trace = self.trial.original.run(gradients=True, dtype=dtype)
        terms = (trace.outputs[output.name] * torch.tensor(x) for output, x in cotangents.items())
        return self.weights.gradients(trace, sum(term.real.sum() for term in terms))

    def _gradient_checks(self, cotangents: Mapping, expected: dict, actual: list) -> list[Check]:
        trial = self.trial
        in_float32 = cache(lambda: self._torch_gradients(cotangents, torch.float32))
        floor, of_inputs = gradient_floor(expected), actual[len(trial.leaves) :]
        pairs = [*self.weights.gradient_pairs(expected, actual)]
        pairs += self.trials.inputs.gradient_pairs(trial.original.inputs, expected, of_inputs)
        checks = []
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
                checks += self._not_compared(pair.name, pair.lacking, check)
            if checks and not checks[-1].ok:
                self.failed_gradients.append(pair)
        errors = [check.error for check in checks if not check.ok]
        if errors and np.isfinite(errors).all() and trial.name == GIVEN and trial.is_on_kink():
            reason = "The given weights put an activation at exactly 0, where it has no one slope"
            self.warnings[f"{reason}, so gradients were compared on the other weights."] = None
            self.failed_gradients.clear()
            return []
        return checks

    def _left_over(self) -> Iterator[Check]:
        """The trials that could not be made, and what only one of the two models has."""
        for name in self.trials.missed:
            yield from self._not_compared(name, f"PyTorch gives no result on {name} weights")
        if own := [f"output{n}" for n in self.weights.original.outputs if n not in self.outputs]:
            self.warnings[f"Only PyTorch returns: {', '.join(own)}."] = None
        for position, name in enumerate(self.port.output_names):
            if all(output.position != position for output in self.outputs.values()):
                check = Check(ROOT, math.inf, self.tolerance, f"the port's output{name}")
                reason = "PyTorch returns nothing of its name or its shape"
                yield from self._not_compared(f"output{name}", reason, check)
        for name, reason, trial in self.trials.with_moved_constants():
            self.trial, self.padded = trial, Padding(trial.original).in_outputs()
            if not all(check.ok for check in self._output_checks(trial)):
                yield from self._not_compared(name, reason)

    def _not_compared(self, name: str, reason: str, check: Check | None = None) -> list[Check]:
        """What cannot be compared fails, unless the user has excused it."""
        if is_under(name, self.settings.excused):
            self.notes[f"{name} was excused: {reason}."] = None
            return []
        detail = f"It was not compared, since {reason}. If that is meant, add {name!r} to `excuse`."
        check = check or Check(name, math.inf, self.tolerance, "not compared")
        return [replace(check, error=math.inf, detail=detail)]


def _allowing_for(rounding: float, check: Check, trial: Trial) -> Check:
    """The port's constants are float32, so it may differ as much as float32 PyTorch does.

    Large weights make a deep model chaotic, so only their allowance has no limit.
    """
    limit = 1.0 if trial.name in ("larger", EXTREME) else 100 * check.tolerance
    return replace(check, tolerance=max(check.tolerance, min(10 * rounding, limit)))


def tensor_check(name: str, what: str, gap: float, tolerance: float) -> Check:
    """A check that is named after the layer which holds this tensor."""
    layer, _, own = name.rpartition(".")
    return Check(layer or own, gap, tolerance, f"{what} of {own}" if layer else what)
