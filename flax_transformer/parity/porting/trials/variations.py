"""Other ids, padding, lengths and sizes than those of the example inputs."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from flax_transformer.parity.porting.arrays import is_constant, is_two_valued
from flax_transformer.parity.porting.tracing.graph import is_key, is_seed
from flax_transformer.parity.porting.trials.inputs import PAD_IDS, Input, Inputs, Sides

LEFT_PADDING = "left padding"
_EXTRA_POSITIONS = (64, 16, 4, 1, -1)

# Each trial's name, with inputs for it in order of preference. The first that run are taken.
Options = Iterator[tuple[str, list[Sides]]]


class Variations:
    """The further trials that the inputs call for, made from `sides`."""

    def __init__(self, inputs: Inputs, sides: Sides) -> None:
        self.inputs, self.sides, self.original = inputs, sides, inputs.original
        self.one_sided = [known.array for known in inputs.torch_only]
        self.one_sided += [inputs.own[m] for m in inputs.port_only]

    def __iter__(self) -> Options:
        for known in filter(Input.may_be_weights, self.inputs.shared):
            # A logarithm or a square root cannot take a negative number.
            positive = np.random.default_rng(0).uniform(0.5, 2, known.array.shape)
            signed = np.where(positive == positive.min(), -0.5, positive)
            yield "real values", [known.put(new, self.sides) for new in (signed, positive)]
        # Any other array that only one side takes may have been computed from the rest.
        rows = (x[..., -1, :] if _is_causal(x) else x for x in self.one_sided)
        can_follow = all(is_constant(row) or _counts_up(row) for row in rows)
        for name, options in chain(self._ids(), self._sizes(), self._padding(), self._lengths()):
            yield name, options if can_follow else []

    def _each(self, change: Callable[[np.ndarray], Any]) -> list[Sides]:
        """Every array changed, if each can be and the two models still get the same numbers."""
        theirs, mine = ([x if is_seed(x) else change(x) for x in side] for side in self.sides)
        if any(array is None for array in theirs + mine):
            return []
        pairs = [(theirs[k.position], mine[m]) for k in self.inputs.shared for m in k.in_port]
        alike = (a.size == b.size and np.isclose(abs(a).sum(), abs(b).sum()) for a, b in pairs)
        return [(theirs, mine)] if all(alike) else []

    def _ids(self) -> Options:
        other = self.sides
        for known in filter(Input.table_rows, self.inputs.shared):
            other = known.put(self._other_ids(known), other)
        if other is not self.sides:
            yield "other ids", [other]
        for known in (k for k in self.inputs.shared if k.array.ndim == 2 and _counts_up(k.array)):
            rows, columns = np.indices(known.array.shape)
            gap = columns > rows % columns.max()
            # A table that is too short for a gap in each row takes a repeat.
            others = known.array + gap, known.array - gap
            yield "other positions", [known.put(new, self.sides) for new in others]

    def _other_ids(self, known: Input) -> np.ndarray:
        """Random ids, among them those that either model may treat specially. Padding stays."""
        ids, pads, rows = self.sides[0][known.position].copy(), known.pad_ids(), known.table_rows()
        if known.position > 0 and _counts_up(ids):  # positions, which must go on counting
            return ids + (rows - 1 - ids.max())
        scalars = (x for x in self.inputs.port.graph.constants.values() if not is_key(x))
        numbers = [x.item() for x in scalars if x.dtype.kind == "i" and not x.shape]
        special = dict.fromkeys([*known.compared_ids(), *numbers, *PAD_IDS, rows - 1])
        random, free = np.random.default_rng(0), ~np.isin(ids, pads)
        allowed = np.setdiff1d(np.arange(rows), pads)
        drawn = [n for n in special if n in allowed] + [*random.choice(allowed, free.sum())]
        ids[free] = random.permutation(drawn[: free.sum()])
        return ids

    def _sizes(self) -> Options:
        if any(array.ndim > 1 and len(array) == 1 for array in self.sides[0][:1]):
            yield "a larger batch", self._each(_with_second_example)
        shapes = [known.array.shape for known in self.inputs.shared if _is_picture(known.array)]
        if self.original.has_channels and shapes:
            # The channels come first or last.
            first, last = (partial(_enlarged, sizes) for sizes in (shapes[0][2:], shapes[0][1:-1]))
            yield "other image sizes", self._each(first) + self._each(last)

    def _padding(self) -> Options:
        for known in self.inputs.known:
            array = self.sides[0][known.position]
            pattern = array != 0 if known.is_mask else np.isin(array, known.pad_ids())
            if pattern.ndim > 1 and len(pattern) > 1 and pattern.size and not is_constant(pattern):
                row = pattern[(0,) * (pattern.ndim - 1)]
                if (pattern == row).all():
                    yield "unequal padding", self._each(partial(_first_shifted, len(pattern), row))
            # Only a model that guards against a row of padding alone expects to get one.
            for value in (0, 1) if known.in_port and known.is_guarded() else ():
                filled = np.concatenate([array[:-1], np.full_like(array[-1:], value)])
                yield "an empty row", [known.put(filled, self.sides)]

    def _lengths(self) -> Options:
        lengths = self._sequence_lengths()
        if lengths and any(known.is_mask or known.pad_ids() for known in self.inputs.known):
            options = self._each(partial(self._gather, {n: np.arange(n)[::-1] for n in lengths}))
            # Positions that only one side takes may have to follow the padding.
            yield LEFT_PADDING, [] if any(map(_counts_up, self.one_sided)) else options
        for length in lengths:
            yield "other lengths", self._stretched(length, _EXTRA_POSITIONS)
            if self.original.has_channels:  # a stride may pad odd and even lengths differently
                yield "other lengths", self._stretched(length, (1, -1))
            for known in (known for known in self.inputs.shared if is_constant(known.array)):
                if 2 <= (longest := _longest(known.array)) <= length:
                    shorter = np.linspace(longest, 1, len(known.array), dtype=known.array.dtype)
                    yield "other lengths", [known.put(shorter, self.sides)]

    def _stretched(self, length: int, extras: tuple[int, ...]) -> list[Sides]:
        stretches = [np.arange(length + extra) * length // (length + extra) for extra in extras]
        return [new for at in stretches for new in self._each(partial(self._gather, {length: at}))]

    def _sequence_axes(self, array: np.ndarray) -> range:
        """The axes that may run along a sequence, which an image's and a vector's never do."""
        if not _is_data(array):
            return range(array.ndim)
        has_window = any("conv" in op.name or "pool" in op.name for op in self.original.trace.ops)
        if self.original.has_channels and (has_window or array.ndim > 2):
            return range(array.ndim if array.ndim < 4 else 0)
        return range(array.ndim - 1)

    def _sequence_lengths(self) -> list[int]:
        trace = self.original.trace
        keys = {trace.shapes[attention.softmax.outputs[0]][-1] for attention in trace.attentions}
        axes = [(x, axis) for x in self.original.inputs for axis in self._sequence_axes(x)]
        lengths = {x.shape[n] for x, n in axes if x.shape[n] in keys or (n > 0 and x.ndim < 4)}
        # The channels that a first convolution takes are no sequence, unless nothing else is.
        shape = next(
            (trace.shapes[op.inputs[0]] for op in trace.ops if op.name == "conv1d"), (0, 0)
        )
        channels = {shape[-2]} - {shape[-1]} - keys
        return sorted(lengths - channels - {0, 1} or lengths - {0, 1})

    def _gather(self, indices: Mapping[int, np.ndarray], array: np.ndarray) -> np.ndarray | None:
        """The array with each sequence of these lengths read at these indices."""
        for length, at in indices.items():
            if _longest(array) == length and not _counts_up(array):  # it cannot pad on the left
                return np.searchsorted(at, array).astype(array.dtype) if at[0] == 0 else None
            if array.shape[-1:] == (length,) and _counts_up(array):
                return array[..., :1] + np.arange(len(at), dtype=array.dtype)
            if array.shape[-2:] == (length, length) and is_two_valued(array):
                is_batch = any(x.shape[:2] == array.shape for x in self.original.inputs[:1])
                if not (array == array[..., :1, :]).all() and (_is_causal(array) or not is_batch):
                    return _keys_at(array, at)
        is_data = _is_data(array)
        for axis in self._sequence_axes(array):
            if array.shape[axis] in indices:
                array = np.moveaxis(array, axis, -1)[..., indices[array.shape[axis]]]
                # Equal neighbours would tie in a sort, which the frameworks break differently.
                array = array * (1 + 0.1 * np.cos(range(array.shape[-1]))) if is_data else array
                array = np.moveaxis(array, -1, axis)
        return array


def _with_second_example(array: np.ndarray) -> np.ndarray | None:
    """A batch of one, and after it other real numbers, or ids or a mask with no padding."""
    if array.shape[:1] != (1,):
        return array
    second: Any = array * (1 + 0.5 * np.sin(9 * array)) if _is_data(array) else array
    is_ids = array.ndim == 2 and array.dtype.kind in "iu" and not _counts_up(array)
    if array.ndim > 1 and (is_two_valued(array) or is_ids):
        second = _keys_at(array, np.zeros(array.shape[-1], int))
    return None if second is None else np.concatenate([array, second])


def _enlarged(sizes: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    """An image of this height and width, with one more row and column."""
    for axis in range(1, array.ndim) if _is_picture(array) else ():
        if array.shape[axis] in sizes:
            array = array.take(range(array.shape[axis] + 1), axis, mode="wrap")
    return array


def _first_shifted(batch: int, row: np.ndarray, array: np.ndarray) -> np.ndarray | None:
    """Ids or a mask padded as `row` is, with the first example's padding nearer to the middle."""
    fits = array.ndim > 1 and (len(array), array.shape[-1]) == (batch, len(row))
    if not fits or _is_data(array) or _counts_up(array) or (array.ndim == 2 and _is_causal(array)):
        return array
    step = 1 if (row == row[0]).mean() > 0.5 else -1
    first = _keys_at(array[:1], (np.arange(len(row)) + step).clip(0, len(row) - 1))
    return None if first is None else np.concatenate([first, array[1:]])


def _keys_at(array: np.ndarray, at: np.ndarray) -> np.ndarray | None:
    """The last axis read at these indices, if each query sees the same keys or the earlier ones."""
    if (array == array[..., :1, :]).all():
        return array[..., at]
    return _causal(array, at) if _is_causal(array) else None


def _is_data(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not is_two_valued(array)


def _is_picture(array: np.ndarray) -> bool:
    return array.ndim > 3 and array.dtype.kind in "fu"


def _counts_up(array: np.ndarray) -> bool:
    is_row = array.dtype.kind == "i" and array.ndim > 0 and array.shape[-1] > 2
    return is_row and bool((np.diff(array) == 1).all())


def _longest(array: np.ndarray) -> int:
    """The largest of these lengths, or 0 if they cannot be lengths."""
    return array.max(initial=0) if array.dtype.kind == "i" and array.ndim == 1 else 0


def _causal(mask: np.ndarray, at: np.ndarray) -> np.ndarray:
    """A causal mask with these keys. Its last query tells the padding; its first, how to hide."""
    return np.where(np.tri(len(at)), mask[..., -1:, at], mask[..., :1, -1:])


def _is_causal(array: np.ndarray) -> bool:
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2] > 0
    return is_square and np.array_equal(array, _causal(array, np.arange(array.shape[-1])))
