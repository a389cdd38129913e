"""Find which of the port's outputs stands for each of PyTorch's."""

import re
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.parity.porting.arrays import error
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.trials.trial import Trial


class Output(NamedTuple):
    name: str  # the path within PyTorch's result
    position: int  # among the port's outputs
    axes: tuple[int, ...]  # these put the port's axes in PyTorch's order
    squeezed: bool  # whether axes of length 1 may differ

    def arrange(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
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


def pair_outputs(trial: Trial, own_inputs: bool) -> dict[str, Output]:
    """Pair outputs by their names or their order, and where neither tells, by their values."""
    original, port, run = trial.original, trial.port, trial.run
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
                arranged = output.arrange(array, wanted.shape)
                gap = min(error(arranged, wanted, entries) for entries in ignored)
                fits = arranged.shape == wanted.shape
                renamed = not (is_namesake or (in_order and fits and keeps_order))
                shared = _shared_ending(label, theirs, other, mine) if renamed and fits else 0
                ranked.append((renamed, -shared, gap, abs(rank - position), len(ranked), output))
    pairs: dict[str, Output] = {}
    for renamed, _, gap, *_, output in sorted(ranked):
        is_leftover = pairs and renamed and gap == np.inf
        if not is_leftover and all(output.position != other.position for other in pairs.values()):
            pairs.setdefault(output.name, output)
    return {name: pairs[name] for name in expected if name in pairs}
