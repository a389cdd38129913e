"""Other inputs for both models: random ones in place of the examples, and some padding."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.tracing.axes import best_order, reorder
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Arrays, Port
from flax_transformer.parity.porting.tracing.primitives import is_key, widen
from flax_transformer.parity.porting.tracing.trace import Trace
from flax_transformer.parity.porting.verdict.weights import GradientPair, redrawn

_HIDDEN = -1e9  # what an additive mask holds for padding
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le", "bool")


class Input(NamedTuple):
    """One array, with the positions at which each model takes it."""

    array: np.ndarray
    is_mask: bool
    in_torch: list[int]
    in_port: dict[int, np.ndarray]  # for each, which entry of `array` lies where in the port's


class Inputs:
    def __init__(self, original: Original, port: Port, own_inputs: bool) -> None:
        self.original = original
        self.own = [widen(array) for array in port.inputs]
        # Random keys are typed, or else pairs of unsigned integers.
        free = [n for n, x in enumerate(self.own) if not is_key(x) and x.dtype != "uint32"]
        # An argument that both take in one place is varied alone, even if it equals another.
        places = {} if own_inputs else {port.arguments.paths[m]: m for m in free}
        paths = Arrays(original.arguments).paths
        self.shared: list[Input] = []
        for n in sorted(range(len(paths)), key=lambda n: paths[n] not in places):
            array = original.inputs[n]
            equal = [known for known in self.shared if _is_same(known.array, array)]
            if equal and paths[n] not in places:
                equal[0].in_torch.append(n)
                continue
            candidates = [places[paths[n]]] if paths[n] in places else free
            found = {m: _entries(array, self.own[m]) for m in candidates}
            copies = {m: where for m, where in found.items() if where is not None}
            free = [m for m in free if m not in copies]
            self.shared.append(Input(array, _is_mask(original.trace, n), [n], copies))
        self.port_masks = [m for m in free if _is_two_valued(self.own[m])]
        # If one side has an input of its own, that may have been computed from a shared one.
        extra = [m for m in free if m not in self.port_masks and self.own[m].dtype.kind == "f"]
        self.is_whole = not extra and all(known.in_port or known.is_mask for known in self.shared)

    def redraw(self, size: float, random: np.random.Generator, signed: bool) -> tuple[list, list]:
        """PyTorch's inputs and the port's."""
        theirs, mine = list(self.original.inputs), list(self.own)
        for turn, known in enumerate(self.shared):
            array = known.array
            if known.is_mask and _is_constant(array):
                # The port's mask may have the opposite polarity, or axes of length 1.
                others = [] if known.in_port else self.port_masks
                others = [m for m in others if mine[m].squeeze().shape == array.squeeze().shape]
                for m in others:
                    mine[m] = _padded(self.own[m], turn)
                array = _padded(array, turn) if known.in_port or others else array
            elif self.is_whole and not known.is_mask and array.dtype.kind == "f":
                array = redrawn(array, size * max(1, np.abs(array).mean()), random, signed)
            elif self.is_whole and not self.port_masks and array.dtype.kind == "i":
                array = _with_pad_id(self.original.trace, known)
            for n in known.in_torch:
                theirs[n] = array
            for m, entries in known.in_port.items():
                mine[m] = array.ravel()[entries].astype(self.own[m].dtype)
        return theirs, mine

    def unvaried(self) -> list[int]:
        """PyTorch's inputs that could hide a fault, being constant or real, and that stay so."""
        theirs, _ = self.redraw(1, np.random.default_rng(0), signed=False)
        doubtful = (k for k in self.shared if _is_constant(k.array) or not _is_two_valued(k.array))
        kept = (k for k in doubtful if np.array_equal(k.array, theirs[k.in_torch[0]]))
        return [k.in_torch[0] for k in kept if _is_constant(k.array) or k.array.dtype.kind == "f"]

    def gradient_pairs(self, expected: Mapping, actual: list) -> Iterator[GradientPair]:
        for known in self.shared:
            if known.in_port and not known.is_mask and known.in_torch[0] in expected:
                mine = np.zeros_like(known.array)
                for m, entries in known.in_port.items():
                    mine.flat[entries.ravel()] += actual[m].ravel()
                theirs = np.sum([expected[n] for n in known.in_torch], axis=0)
                yield GradientPair(f"input {known.in_torch[0]}", mine, theirs, known.in_torch)


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype.kind == b.dtype.kind and np.array_equal(a, b)


def _is_constant(array: np.ndarray) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())


def _is_two_valued(array: np.ndarray) -> bool:
    return array.ndim > 0 and bool((np.isin(array, (0, 1)) | (array.real < -9e3)).all())


def _entries(array: np.ndarray, copy: np.ndarray) -> np.ndarray | None:
    """If `copy` is the array with its axes in some order, the index of each of its entries."""
    if array.size != copy.size or array.dtype.kind != copy.dtype.kind or not array.size:
        return None
    order = best_order(array, copy)
    entries = reorder(np.arange(array.size).reshape(array.shape), copy, order)
    return entries if np.allclose(array.ravel()[entries], copy, 1e-6, 0) else None


def _is_mask(trace: Trace, position: int) -> bool:
    """Whether an input has a mask's two values. Real numbers that meet a weight alone are data."""
    value = trace.inputs[position]
    array = trace[value]
    if array.dtype.kind != "f" or not _is_two_valued(array):
        return _is_two_valued(array)
    alone = trace.descendants([value]) - trace.descendants(set(trace.inputs) - {value})
    if len(trace.inputs) == 1 or alone & trace.descendants(trace.weights):
        return False
    # Zeros are data too, such as a first state, unless they are tested or added to scores.
    steps = [
        s for a in trace.attentions for s in trace.ancestors(a.softmax.inputs, a.scores.outputs)
    ]
    steps += [step for step in trace.ops if step.name in _COMPARISONS]
    return bool(array.any()) or any(alone.intersection(step.inputs) for step in steps)


def _tail(shape: tuple[int, ...], turn: int = 0) -> np.ndarray:
    """The last positions of each row, but never the first. Each turn gives other lengths."""
    long = [n for n in shape if n > 1]
    if not long:
        return np.zeros(shape, bool)
    counts = (np.arange(long[0]) + 1 + turn) % 3 if len(long) > 1 else np.array(1 + turn % 2)
    counts = np.minimum(counts, long[-1] - 1)
    tail = np.arange(long[-1]) >= long[-1] - counts.reshape(-1, *[1] * (len(long) - 1))
    return np.broadcast_to(tail, long).reshape(shape)


def _padded(mask: np.ndarray, turn: int) -> np.ndarray:
    """A mask that hides nothing, with the end of its rows turned to the other value."""
    is_additive = mask.dtype.kind == "f" and not mask.any()
    other = _HIDDEN if is_additive else mask == 0
    return np.where(_tail(mask.shape, turn), other, mask).astype(mask.dtype)


def _with_pad_id(trace: Trace, known: Input) -> np.ndarray:
    """Token ids with some padding, if PyTorch compares them with a small id that they lack."""
    steps = (step for n in known.in_torch for step in trace.users[trace.inputs[n]])
    for step in steps:
        if step.name in _COMPARISONS and step.number in range(4) and step.number not in known.array:
            return np.where(_tail(known.array.shape), int(step.number or 0), known.array)
    return known.array
