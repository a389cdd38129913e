"""The sets of weights and inputs on which the two models are compared."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.parity.porting.arrays import error
from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.tracing.port import Arrays, Port
from flax_transformer.parity.porting.trials.dropout import SharedDropout
from flax_transformer.parity.porting.trials.inputs import Inputs, Sides
from flax_transformer.parity.porting.trials.weights import Weights, is_neutral

GIVEN, OTHER_NUMBERS = "given", "other numbers"
# The size of each trial's weights and inputs. Small ones show an epsilon, and large ones a clamp.
SIZES = {"perturbed": 1.0, "smaller": 0.05, "larger": 3.0}
_KINKED = ("relu", "leaky_relu", "prelu", "abs")  # at zero, a framework may pick any slope


class Trial:
    """Both models on one set of weights and inputs, with the same dropout masks."""

    def __init__(self, name: str, original: Original, port: Port, leaves: list, inputs: list):
        self.name, self.port, self.leaves, self.inputs = name, port, leaves, inputs
        self.run = Run(port.graph, leaves, inputs)
        self.dropout = SharedDropout(self.run, port, original.training)
        self.original = original.but(draw=self.dropout.draw) if original.training else original


class Trials:
    """Gives the trials one by one, since the gradients of each help to link the next's weights."""

    def __init__(
        self, original: Original, port: Port, own_inputs: bool, excused: Collection[str]
    ) -> None:
        self.port, self.excused = port, excused
        self.weights = Weights(original, port)
        self.inputs = Inputs(original, port, own_inputs)
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def __iter__(self) -> Iterator[Trial]:
        unvaried, given = list(self.inputs.doubtful()), self.inputs.original.inputs
        for trial in self._trials():
            unvaried = [n for n in unvaried if np.isin(trial.original.inputs[n], given[n]).all()]
            yield trial
        for position in unvaried:
            self.warnings[f"Input {position} was not varied, so it may hide a fault."] = None

    def _trials(self) -> Iterator[Trial]:
        given = Trial(GIVEN, self.weights.original, self.port, self.weights.leaves, self.inputs.own)
        yield given
        self.base = self._redrawn("perturbed") or given  # what the later inputs are made from
        yield from [] if self.base is given else [self.base]
        yield from filter(None, map(self._redrawn, ("smaller", "larger")))
        for name, trials in self._further():
            if name in self.excused:
                self.notes[f"The trial with {name} was excused."] = None
            elif trial := next(filter(None, trials), None):
                yield trial
            else:
                warning = f"A trial with {name} was left out, as a model cannot take it."
                self.warnings[warning] = None

    def _further(self) -> Iterator[tuple[str, Iterator[Trial | None]]]:
        base = self.base.original.inputs, self.base.inputs
        for name, options in self.inputs.variations(base):
            yield name, map(partial(self._varied, name), options)
        # An argument such as temperature=1.0 hides what a port does with it.
        for path, number in Arrays(self.weights.original.arguments).numbers.items():
            if self.port.arguments.numbers.get(path) == number:
                others = (0.7 * number, 1.3 * number) if number else (0.3,)
                yield OTHER_NUMBERS, map(partial(self._with_number, path), others)

    def _with_number(self, path: str, number: float) -> Trial | None:
        base = self.base.original
        arguments = Arrays(base.arguments).with_number(path, number).tree(base.inputs)
        original = self.weights.original.but(weights=base.weights, inputs=base.inputs)
        original = original.but(arguments=arguments)
        own = self.port.arguments.with_number(path, number)
        try:
            port = self.port.resized(self.base.inputs, own)
        except Exception:  # a port that is written for one value says so itself
            return None
        if not _runs(original, allow_nan=False):
            return None
        return Trial(OTHER_NUMBERS, original, port, self.base.leaves, self.base.inputs)

    def can_leave_kink(self, trial: Trial) -> bool:
        """Whether the given weights put an activation on its kink, and others can be tried."""
        trace = trial.original.trace
        kinks = (step.inputs[0] for step in trace.ops if step.name in _KINKED)
        is_on_kink = trial.name == GIVEN and any((trace[value] == 0).any() for value in kinks)
        return is_on_kink and self._redrawn("perturbed") is not None

    def _redrawn(self, name: str) -> Trial | None:
        """Random signs if PyTorch can take them; a logarithm or a square root cannot."""
        random = np.random.default_rng(list(SIZES).index(name))
        for signed in (True, False):
            theirs, mine = self.inputs.redraw(SIZES[name], random, signed)
            weights, leaves = self.weights.redraw(SIZES[name], random, signed)
            original = self.weights.original.but(weights=weights, inputs=theirs)
            if _runs(original, allow_nan=not signed):
                return Trial(name, original, self.port, leaves, mine)
        self.warnings[f"PyTorch fails on the {name} weights and inputs."] = None
        return None

    def _varied(self, name: str, sides: Sides) -> Trial | None:
        (theirs, mine), port = sides, self.port
        original = self.weights.original.but(weights=self.base.original.weights, inputs=theirs)
        if not _runs(original, allow_nan=False):
            return None
        if [array.shape for array in mine] != [array.shape for array in port.inputs]:
            try:
                port = port.resized(mine)
            except Exception:  # a port that is written for one length says so itself
                return None
        return Trial(name, original, port, self.base.leaves, mine)

    def with_moved_constants(self) -> Iterator[tuple[str, str, Trial]]:
        """For each tensor of zeros or ones on one side alone: its name, a reason and a trial.

        As it is, it changes nothing, so no other trial shows that the other side ignores it.
        """
        original, leaves, inputs = self.base.original, self.base.leaves, self.base.inputs
        plain = self.weights.original.but(weights=original.weights, inputs=original.inputs)
        for name in self.weights.unlinked_constants():
            moved = plain.but(weights=plain.weights | {name: _moved(plain.weights[name])})
            if _runs(moved, allow_nan=True):
                reason = "the port does not hold it, and a checkpoint may give it other values"
                yield name, reason, Trial(name, moved, self.port, leaves, inputs)
        for m in (m for m in self.inputs.port_only if is_neutral(self.inputs.own[m])):
            name = f"input {self.port.arguments.paths[m].partition('.')[2]}"
            other = [*inputs[:m], _moved(inputs[m]), *inputs[m + 1 :]]
            reason = "only the port takes it, and other values change its result"
            yield name, reason, Trial(name, plain, self.port, leaves, other)


def _runs(original: Original, allow_nan: bool) -> bool:
    with suppress(Exception):  # a module may refuse its inputs in any way
        return not any(np.isnan(x).any() and not allow_nan for x in original.outputs.values())
    return False


def _moved(array: np.ndarray) -> np.ndarray:
    return np.asarray(array + np.random.default_rng(0).uniform(0.2, 0.6, array.shape))


class Output(NamedTuple):
    name: str  # the path within PyTorch's result
    position: int  # among the port's outputs
    axes: tuple[int, ...]  # these put the port's axes in PyTorch's order
    squeezed: bool  # whether axes of length 1 may differ

    def arrange(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The port's output in PyTorch's layout."""
        if array.ndim == len(self.axes):  # a squeeze leaves a larger batch with one more axis
            array = array.transpose(self.axes)
        same = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
        return array.reshape(shape) if same and self.squeezed else array

    def restore(self, array: np.ndarray, like: np.ndarray) -> np.ndarray:
        """An array in PyTorch's layout, in that of the port's output."""
        return array.reshape(like.transpose(self.axes).shape).transpose(np.argsort(self.axes))


def _shared_ending(path: str, paths: list[str], other: str, others: list[str]) -> int:
    """How many last steps two outputs' paths share, in like containers under different keys."""

    def siblings(path: str, paths: list[str]) -> set[str]:
        parent = path.rpartition("[")[0]
        return {name.removeprefix(parent) for name in paths if name.rpartition("[")[0] == parent}

    steps, other_steps = (re.findall(r"\[.*?\]", name)[::-1] for name in (path, other))
    is_nested = min(len(steps), len(other_steps)) > 1 or len(paths) == len(others)
    if "'" not in path + other or not is_nested or siblings(path, paths) != siblings(other, others):
        return 0
    same = [a == b for a, b in zip(steps, other_steps, strict=False)]
    return [*same, False].index(False)


def pair_outputs(original: Original, port: Port, run: Run, own_inputs: bool) -> dict[str, Output]:
    """Pair outputs by their names or their order, and where neither tells, by their values."""
    expected, padding = original.outputs, Padding(original)
    # Outputs with no names keep their order, unless the first already shows another convention.
    keeps_order = run.outputs[0].size == next(iter(expected.values())).size
    theirs = [original.trace.output_fields.get(name, name) for name in expected]
    mine = [port.output_fields.get(name, name) for name in port.output_names]
    if not any("'" in name and name in mine for name in theirs):  # no field has a namesake
        theirs, mine = list(expected), port.output_names
    ranked: list[tuple] = []
    for rank, (name, wanted) in enumerate(expected.items()):
        ignored: list[Any] = [False, *padding.layouts(wanted.shape)]
        for position, array in enumerate(run.outputs):
            orders = [tuple(range(array.ndim))]
            if array.ndim > 2 and original.has_channels:
                orders.append((0, array.ndim - 1, *range(1, array.ndim - 1)))
            if array.ndim > 2 and own_inputs:
                orders.append((1, 0, *range(2, array.ndim)))
            # PyTorch's pooling leaves an image's height and width behind as axes of length 1.
            squeezed = own_inputs or (original.has_channels and array.ndim < wanted.ndim)
            label, other = theirs[rank], mine[position]
            is_namesake = label == other and ("'" in label or theirs == mine)
            in_order = rank == position and "'" not in label + other
            for axes in orders:
                output = Output(name, position, axes, squeezed)
                gap = min(error(output.arrange(array, wanted.shape), wanted, i) for i in ignored)
                fits = output.arrange(array, wanted.shape).shape == wanted.shape
                renamed = not (is_namesake or (in_order and fits and keeps_order))
                shared = _shared_ending(label, theirs, other, mine) if renamed and fits else 0
                ranked.append((renamed, -shared, gap, abs(rank - position), len(ranked), output))
    pairs: dict[str, Output] = {}
    for renamed, _, gap, *_, output in sorted(ranked):
        is_leftover = pairs and renamed and gap == np.inf
        if not is_leftover and all(output.position != other.position for other in pairs.values()):
            pairs.setdefault(output.name, output)
    return {name: pairs[name] for name in expected if name in pairs}
