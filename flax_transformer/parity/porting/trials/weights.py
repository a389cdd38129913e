"""The weights of both models, linked so that both can be given other ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from flax_transformer.parity.porting.arrays import is_constant
from flax_transformer.parity.porting.tracing.graph import HALF_TYPES, is_inexact, widen
from flax_transformer.parity.porting.tracing.original import Original, is_statistic
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.tracing.trace import Trace
from flax_transformer.parity.porting.trials.link import Link, Tensor, joined, port_tensors, split
from flax_transformer.parity.record import to_numpy


class GradientPair(NamedTuple):
    name: str
    actual: np.ndarray  # zero wherever the port lacks the weight
    expected: np.ndarray  # zero wherever PyTorch lacks it
    keys: Sequence[Any] = ()  # the PyTorch gradients that make up `expected`
    skip: Any = False  # entries to leave out
    lacking: str | None = None  # why these entries have no partner


class Weights:
    def __init__(self, original: Original, port: Port) -> None:
        self.port = port
        real = [n for n, leaf in enumerate(port.leaves) if is_inexact(leaf) and leaf.size]
        self.learned = [n for n in real if port.kinds[n] not in ("rngs", "cache")]
        self.leaves = [widen(leaf) for leaf in port.leaves]
        for half in {port.leaves[n].dtype for n in self.learned}.intersection(HALF_TYPES):
            # The port's variables were rounded when they were stored, so round all weights alike.
            for n in (n for n in self.learned if port.kinds[n] in ("params", "batch_stats")):
                self.leaves[n] = widen(self.leaves[n].astype(half))
            names = [n for n in original.weights if n in original.parameters or is_statistic(n)]
            rounded = {name: widen(original.weights[name].astype(half)) for name in names}
            original = original.but(weights=original.weights | rounded)
        self.original = original
        trainable = {name for name, tensor in original.parameters.items() if tensor.requires_grad}
        self.trained = trainable or set(original.parameters)
        self.merged: dict[str, int] = {}  # for a recurrent bias_hh, the entries moved to bias_ih
        self.derived: set[str] = set()  # weights that the port holds only as a function of them
        self.offsets: dict[str, np.ndarray] = {}
        self.links: list[Link] = []

    def gradients(self, trace: Trace, total: Any) -> dict[Any, np.ndarray]:
        """The gradient of `total` for each weight that PyTorch uses, and for each input."""
        last_use = {value: step.index for step in trace.ops for value in step.inputs}
        used = sorted(trace.weights.keys() & last_use.keys(), key=lambda value: -last_use[value])
        keys = [trace.weights[value] for value in used] + list(range(len(trace.inputs)))
        free = [(key, trace.leaves[key]) for key in keys if key not in self.derived]
        free = [*_derived_values(trace, self.derived), *free]
        free = [(key, tensor) for key, tensor in free if tensor.requires_grad and tensor.numel()]
        if not free or not getattr(total, "requires_grad", False):
            return {}
        found = torch.autograd.grad(total, [tensor for _, tensor in free], materialize_grads=True)
        gradients: dict[Any, np.ndarray] = {}
        for (key, _), gradient in zip(free, found, strict=True):
            gradients[key] = gradients.get(key, 0) + to_numpy(gradient.to_dense())
        for name, count in self.merged.items():
            gradients[name][:count] = 0
        return gradients

    def link(self, original: Original, leaves: list, expected: Mapping, actual: list) -> None:
        """Link the two sets of weights, unless an earlier trial has left no doubt."""
        if self.links and not self._lacking(expected) and not any(len(x.tied) for x in self.links):
            return
        read = {original.trace.weights.get(v) for step in original.trace.ops for v in step.inputs}
        arrays = {name: array for name, array in original.weights.items() if name in read}
        arrays |= {k: to_numpy(t) for k, t in _derived_values(original.trace, self.derived)}
        names = [n for n, x in arrays.items() if is_inexact(x) and x.size and n not in self.derived]
        theirs = [Tensor(name, arrays[name], expected.get(name)) for name in names]
        learned = {n: leaves[n] for n in self.learned}
        mine = port_tensors(self.port.paths, learned, dict(enumerate(actual)))
        buffers = [t for t in theirs if t.name in original.tensors.keys() - original.parameters]
        params = [t for t, n in zip(mine, learned, strict=True) if self.port.kinds[n] == "params"]
        weights = Link([tensor for tensor in theirs if tensor not in buffers], params)
        self.offsets = weights.offsets

        # PyTorch's buffers have no gradient, so only their values can find them among the rest.
        taken, graph = self._taken(), self.port.graph
        rest = [
            Tensor(t.name.removeprefix(f"{self.port.kinds[n]}."), t.values, None, t.start)
            for t, n in zip(mine, learned, strict=True)
            if graph.users[graph.variables[n]] and not taken[t.start]
        ]
        buffers = [b for b in buffers if is_statistic(b.name) or any(map(b.may_equal, rest))]
        for buffer in buffers:
            buffer.trusts_name = buffer.values.squeeze().ndim < 2 and not is_statistic(buffer.name)
        self.links = [weights, Link(buffers, rest)]
        self.offsets = weights.offsets | self.links[1].offsets

    def flat(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The entries for the port's weights, end to end, and a zero for the offset -1 to read."""
        return joined([*(arrays[n] for n in self.learned), np.zeros(1)])

    def _taken(self) -> np.ndarray:
        """Which of the port's numbers are linked."""
        taken = np.zeros(sum(self.leaves[n].size for n in self.learned) + 1, bool)
        for offsets in self.offsets.values():
            taken[offsets] = True
        return taken[:-1]

    def _lacking(self, expected: Mapping) -> set[str]:
        """PyTorch's weights that have an effect, but no partner."""
        noise = 1e-3 * gradient_floor(expected)
        names = self.offsets.keys() & expected.keys()
        return {n for n in names if (np.abs(expected[n][self.offsets[n] < 0]) > noise).any()}

    def change_form(self, expected: Mapping) -> bool:
        """Seek the weights that the port lacks in the form in which PyTorch applies them.

        True means that there are some, so the gradients and the link must be found again.
        """
        weights, lacking = dict(self.original.weights), self._lacking(expected)
        for second in (name for name in list(weights) if "bias_hh" in name):
            first = second.replace("bias_hh", "bias_ih")
            matrix = weights.get(second.replace("bias_hh", "weight_hh"))
            if matrix is not None and lacking & {first, second}:
                # A recurrent layer adds its two biases, and Flax's cells hold the sum. A GRU's
                # reset gate multiplies the last third of bias_hh, so that part stays apart.
                rows, width = matrix.shape
                count = self.merged[second] = 2 * width if rows == 3 * width else rows
                moved = np.where(np.arange(rows) < count, weights[second], 0)
                weights |= {first: weights[first] + moved, second: weights[second] - moved}
                lacking = lacking - {first, second}
        self.original = self.original.but(weights=weights) if self.merged else self.original
        found = _derived_values(self.original.trace, lacking & self.trained)
        self.derived = {name for key, _ in found for name in key.weights}
        self.links = [] if self.merged or self.derived else self.links
        return not self.links

    def redraw(self, size: float, random: Generator, signed: bool) -> tuple[dict, list]:
        """Other weights for PyTorch, and the same for the port. Those with no partner are kept."""
        given = self.original.weights
        flat = self.flat(self.leaves)
        # A buffer that is no statistic and no constant is a table, which has a meaning as it is.
        tables = {n for n in given if n not in self.original.parameters and not is_statistic(n)}
        names = [name for name in given if name in self.offsets]
        names = [name for name in names if name not in tables or is_constant(given[name])]

        def drawn(name: str) -> np.ndarray:
            # A matrix is scaled to keep its input's size, and a vector to be 0.5 or more.
            array, shape = given[name], given[name].squeeze().shape
            scale = (shape[0] / array.size) ** 0.5 if shape[1:] else max(0.5, np.abs(array).mean())
            power = 2 if name.endswith("var") else 1  # a variance is a square, and has no sign
            new = redrawn(array, size**power * scale, random, signed and power == 1)
            # A padding_idx row of zeros is never trained, so a port may rely on it.
            return np.where(_padding_row(self.original.trace, name) & (array == 0), 0, new)

        def store(name: str, array: np.ndarray) -> None:
            offsets = self.offsets[name]
            flat[offsets[offsets >= 0]] = array[offsets >= 0]

        for name in names:
            store(name, drawn(name))
        for link in self.links:
            flat[link.tied] = flat[link.leaders]
        weights = dict(given)
        for name in names:
            weights[name] = np.where(self.offsets[name] >= 0, flat[self.offsets[name]], given[name])
        if self.derived:
            weights |= {n: drawn(n) for n in sorted(self.derived)}
            trace = self.original.but(weights=weights).trace
            for key, tensor in _derived_values(trace, self.derived):
                store(key, to_numpy(tensor))
        parts = self._split(flat)
        return weights, [parts.get(n, leaf) for n, leaf in enumerate(self.leaves)]

    def unlinked_constants(self) -> Iterator[str]:
        """PyTorch's saved but untrained tensors of zeros or ones that the port does not hold."""
        trace, saved = self.original.trace, self.original.module.state_dict()
        for value, name in trace.weights.items():
            is_held = (self.offsets.get(name, np.array(-1)) >= 0).any() or name in self.merged
            is_held |= is_statistic(name) and "batch_stats" in self.port.kinds
            is_fixed = name in saved and name not in self.trained and trace.users[value]
            if is_fixed and not is_held and is_neutral(self.original.weights[name]):
                yield name

    def _split(self, flat: np.ndarray) -> dict[int, np.ndarray]:
        parts = split(flat, [self.leaves[n] for n in self.learned])
        return dict(zip(self.learned, parts, strict=True))

    def gradient_pairs(self, expected: Mapping, actual: list, skip_pads: bool = True) -> Iterator:
        """The two gradients of each trained weight, from the output backwards, then the rest."""
        flat = self.flat(actual)
        trace, lacking = self.original.trace, []
        for name, theirs in expected.items():
            if name in self.trained or isinstance(name, Derived):
                offsets = self.offsets.get(name, np.full(theirs.shape, -1))
                pair, unlinked = GradientPair(name, flat[offsets], theirs, [name]), offsets < 0
                if not unlinked.all():
                    skip = unlinked | (_padding_row(trace, name) if skip_pads else False)
                    yield pair._replace(skip=skip)
                if unlinked.any():
                    reason = "the port's variables do not hold its values"
                    lacking.append(pair._replace(skip=~unlinked, lacking=reason))
        yield from lacking
        for n, skip in self._split(self._taken()).items():
            if self.port.kinds[n] == "params" and not skip.all():
                reason = "no weight of PyTorch's holds its values"
                yield GradientPair(self.port.paths[n], actual[n], 0 * actual[n], (), skip, reason)


def gradient_floor(gradients: Mapping[Any, np.ndarray]) -> float:
    """The least scale for a gradient. Some are truly zero, as a key's bias is, but for rounding."""
    finite = (np.abs(array[np.isfinite(array)]).max(initial=0) for array in gradients.values())
    return 1e-4 * float(max(finite, default=0))


class Derived(str):
    """The name of a value that PyTorch computes from weights alone, such as a weight norm's."""

    weights: frozenset[str]


def _derived_values(trace: Trace, names: set[str]) -> list[tuple[Derived, torch.Tensor]]:
    """The values that are made from these weights and no input, and then meet an input's."""
    if not names:
        return []
    data = trace.descendants(trace.inputs)
    made = trace.descendants(v for v, name in trace.weights.items() if name in names) - data
    found = []
    for value in sorted(made - trace.weights.keys()):
        if any(step.outputs[0] in data for step in trace.users[value]):
            steps = trace.ancestors([value])
            weights = [trace.weights[v] for s in steps for v in s.inputs if v in trace.weights]
            key = Derived(f"{weights[0]} after {', '.join(step.name for step in steps)}")
            key.weights = frozenset(weights) & names
            found.append((key, trace.tensors[value]))
    return found


def _padding_row(trace: Trace, name: str) -> np.ndarray | bool:
    """PyTorch gives an embedding's padding_idx row no gradient. A port may or may not."""
    for step in trace.ops:
        if step.name == "embedding" and name in map(trace.weights.get, step.inputs):
            rows = np.arange(len(trace.leaves[name]))
            return rows[:, None] == step.argument(2, "padding_idx")
    return False


def is_neutral(array: np.ndarray) -> bool:
    """Whether these are real zeros or ones, which a model may leave out with no difference."""
    return array.dtype.kind == "f" and array.size > 0 and (not array.any() or (array == 1).all())


def redrawn(array: np.ndarray, scale: float, random: Generator, signed: bool) -> np.ndarray:
    """Random numbers of this root mean square, with the array's signs unless `signed`."""
    if not np.isfinite(array).all():
        return array
    noise = random.standard_normal(array.shape)
    drawn = array * np.exp(0.3 * noise) if array.any() else noise
    # A negative scale gives the opposite random signs.
    drawn = drawn * random.choice([-1, 1], array.shape) * np.sign(scale) if signed else drawn
    return np.asarray(drawn * (abs(scale) * drawn.size**0.5 / (np.linalg.norm(drawn) or 1)))
