"""The sets of weights and inputs on which the two models are compared."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from flax_transformer.parity.porting.arrays import is_constant
from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Arrays, Port
from flax_transformer.parity.porting.trials.dropout import SharedDropout
from flax_transformer.parity.porting.trials.inputs import CLAMPS, Inputs, Sides
from flax_transformer.parity.porting.trials.variations import Variations
from flax_transformer.parity.porting.trials.weights import Weights, is_neutral

GIVEN, PERTURBED, OTHER_NUMBERS, EXTREME = "given", "perturbed", "other numbers", "extreme values"
# The size of each trial's weights and inputs. Small ones show an epsilon, and large ones a clamp.
SIZES = {PERTURBED: 1.0, "smaller": 0.05, "larger": 3.0}
_KINKED = ("relu", "leaky_relu", "prelu", "abs")  # at zero, a framework may pick any slope


class Trial:
    """Both models on one set of weights and inputs, with the same dropout masks."""

    def __init__(self, name: str, original: Original, port: Port, leaves: list, inputs: list):
        self.name, self.port, self.leaves, self.inputs = name, port, leaves, inputs
        self.run = Run(port.graph, leaves, inputs)
        self.dropout = SharedDropout(self.run, port, original.training)
        self.original = original.but(draw=self.dropout.draw) if original.training else original

    def is_on_kink(self) -> bool:
        """Whether an activation is at exactly 0, where it has no one slope."""
        trace = self.original.trace
        return any((trace[op.inputs[0]] == 0).any() for op in trace.ops if op.name in _KINKED)


class Trials:
    """Gives the trials one by one, since the gradients of each help to link the next's weights."""

    def __init__(self, original: Original, port: Port, own_inputs: bool, excused: Collection[str]):
        self.port, self.excused = port, excused
        self.weights, self.inputs = Weights(original, port), Inputs(original, port, own_inputs)
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.missed = list(SIZES)  # the trials that a pass needs, and that have not been made

    def __iter__(self) -> Iterator[Trial]:
        unvaried = list(self.inputs.doubtful())
        for trial in self._trials():
            now = trial.original.inputs
            unvaried = [k for k in unvaried if np.isin(now[k.position], k.array).all()]
            yield trial
        for known in unvaried:
            self.warnings[f"Input {known.name} was not varied, so it may hide a fault."] = None

    def _trials(self) -> Iterator[Trial]:
        weights = self.weights
        # Later inputs are made from those of `base`, which is the perturbed trial once it has run.
        self.base = Trial(GIVEN, weights.original, self.port, weights.leaves, self.inputs.own)
        yield self.base
        for name, size in SIZES.items():
            if trial := self._redrawn(name, size):
                self.missed.remove(name)
                self.base = trial if name == PERTURBED else self.base
                yield trial
        for name, trials in self._further():
            if name in self.excused:
                self.notes[f"The trial with {name} was excused."] = None
            elif trial := next(filter(None, trials), None):
                yield trial
            else:
                self.warnings[f"A trial with {name} was left out, as it cannot be run."] = None

    def _further(self) -> Iterator[tuple[str, Iterator[Trial | None]]]:
        sides = self.base.original.inputs, self.base.inputs
        for name, options in Variations(self.inputs, sides):
            yield name, map(partial(self._varied, name, {}), options)
        # An argument such as temperature=1.0 hides what a port does with it.
        theirs = Arrays(self.weights.original.arguments).numbers
        for path, number in sorted(theirs.items() & self.port.arguments.numbers.items()):
            others = (0.7 * number, 1.3 * number) if number else (0.3,)
            yield OTHER_NUMBERS, (self._varied(OTHER_NUMBERS, {path: n}, sides) for n in others)
        # After one layer, weights and inputs of twice a bound's square root give values beyond it.
        for bound in _one_sided_bounds(self.base)[-1:]:
            for size in (2 * bound**0.5, -2 * bound**0.5, bound, -bound):
                yield EXTREME, map(self._redrawn, [EXTREME], [size])

    def _redrawn(self, name: str, size: float) -> Trial | None:
        """A model may need its signs, as for a logarithm, or its inputs. Overflow halves `size`."""
        random = np.random.default_rng([*SIZES, EXTREME].index(name))
        given = self.inputs.original.inputs, self.inputs.own
        for share, kept in product((1, 0.5, 0.25), ("nothing", "signs", "inputs")):
            draw = share * size, random, kept == "nothing"
            theirs, mine = given if kept == "inputs" else self.inputs.redraw(*draw)
            weights, leaves = self.weights.redraw(*draw)
            original = self.weights.original.but(weights=weights, inputs=theirs)
            if _runs(original, np.any if kept == "nothing" else np.all):
                return Trial(name, original, self.port, leaves, mine)
        return None

    def _varied(self, name: str, numbers: Mapping[str, float], sides: Sides) -> Trial | None:
        """The trial with these inputs and plain numbers, unless a model refuses them."""
        (theirs, mine), port = sides, self.port
        original, weights = self.weights.original, self.base.original.weights
        arguments = Arrays(original.arguments).tree(theirs, numbers)
        original = original.but(weights=weights, inputs=theirs, arguments=arguments)
        if not _runs(original, np.any):
            return None
        if numbers or [array.shape for array in mine] != [array.shape for array in port.inputs]:
            try:
                port = port.resized(mine, numbers)
            except Exception:  # a port that is written for one length or value says so itself
                return None
        return Trial(name, original, port, self.base.leaves, mine)

    def with_moved_constants(self) -> Iterator[tuple[str, str, Trial]]:
        """For each tensor of zeros or ones on one side alone: its name, a reason and a trial.

        As it is, it changes nothing, so no other trial shows that the other side ignores it.
        """
        base, leaves, inputs = self.base.original, self.base.leaves, self.base.inputs
        plain = self.weights.original.but(weights=base.weights, inputs=base.inputs)
        for name in self.weights.unlinked_constants():
            moved = plain.but(weights=plain.weights | {name: _moved(plain.weights[name])})
            if _runs(moved, np.all):
                reason = "the port does not hold it, and a checkpoint may give it other values"
                yield name, reason, Trial(name, moved, self.port, leaves, inputs)
        for known in (k for k in self.inputs.torch_only if k.is_mask and is_constant(k.array)):
            name, (theirs, _) = f"input {known.name}", known.padded((base.inputs, inputs))
            if not known.table_rows() and _runs(moved := plain.but(inputs=theirs), np.all):
                reason = "the example has no padding, and the port has no such mask to put some in"
                yield name, reason, Trial(name, moved, self.port, leaves, inputs)
        for m in (m for m in self.inputs.port_only if is_neutral(self.inputs.own[m])):
            name = f"input {self.port.arguments.paths[m].partition('.')[2]}"
            other = [*inputs[:m], _moved(inputs[m]), *inputs[m + 1 :]]
            reason = "only the port takes it, and other values change its result"
            yield name, reason, Trial(name, plain, self.port, leaves, other)


def _runs(original: Original, is_spoilt: Callable[[np.ndarray], Any]) -> bool:
    """Whether PyTorch gives outputs. `is_spoilt` is told which entries of each are NaN."""
    with suppress(Exception):  # a module may refuse its inputs in any way
        return not any(x.size and is_spoilt(np.isnan(x)) for x in original.outputs.values())
    return False


def _moved(array: np.ndarray) -> np.ndarray:
    return np.asarray(array + np.random.default_rng(0).uniform(0.2, 0.6, array.shape))


def _one_sided_bounds(trial: Trial) -> list[float]:
    """The sizes of the large numbers at which one model clamps values and the other does not."""
    trace = trial.original.trace
    clamps = [step for step in trace.ops if step.name.startswith(CLAMPS)]
    clamps = [step for step in clamps if trace[step.outputs[0]].dtype.kind == "f"]
    operands = [x for step in clamps for x in (step.number, *step.args[2:], *step.kwargs.values())]
    theirs = [x for x in operands if isinstance(x, int | float)]
    mine = [number for *_, number in trial.run.constant_operands(["min", "max", "clamp"])]
    first, second = (Counter(f"{x:.6g}" for x in xs if 3 < abs(x) < 1e6) for xs in (theirs, mine))
    return sorted(abs(float(bound)) for bound in (first - second) + (second - first))
