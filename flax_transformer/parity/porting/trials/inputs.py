"""Other inputs for both models: random numbers, other ids, other padding and other lengths."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.arrays import best_order, reorder
from flax_transformer.parity.porting.tracing.graph import is_key, widen
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Arrays, Port
from flax_transformer.parity.porting.tracing.trace import Trace
from flax_transformer.parity.porting.trials.weights import GradientPair, redrawn

OTHER_IDS, REAL_VALUES = "other ids", "real values"
LEFT_PADDING, OTHER_LENGTHS = "left padding", "other lengths"
OTHER_POSITIONS, LARGER_BATCH = "other positions", "a larger batch"
OTHER_SIZES, UNEQUAL_PADDING = "other image sizes", "unequal padding"
EMPTY_ROW = "an empty row"

_HIDDEN = -1e9  # what an additive mask holds for padding
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le", "bool")
_PAD_IDS = range(4)
_EXTRA_POSITIONS = (64, 16, 4, 1, -1)  # the first that both models accept is taken

Sides = tuple[list, list]  # PyTorch's inputs and the port's


class Input(NamedTuple):
    """One of PyTorch's inputs, with the positions at which each model takes it."""

    array: np.ndarray
    is_mask: bool
    in_torch: list[int]
    in_port: dict[int, np.ndarray]  # for each, which entry of `array` lies where in the port's


class Inputs:
    def __init__(self, original: Original, port: Port, own_inputs: bool) -> None:
        self.original, self.port, self.trace = original, port, original.trace
        self.own = [widen(array) for array in port.inputs]
        # Random keys are typed, or else pairs of unsigned integers.
        self.keys = [m for m, x in enumerate(self.own) if is_key(x) or x.dtype == "uint32"]
        free = [m for m in range(len(self.own)) if m not in self.keys]
        # An argument that both take in one place is varied alone, even if it equals another.
        places = {} if own_inputs else {port.arguments.paths[m]: m for m in free}
        paths = Arrays(original.arguments).paths
        self.known: list[Input] = []
        for n in sorted(range(len(paths)), key=lambda n: paths[n] not in places):
            array = original.inputs[n]
            alike = (known for known in self.known if known.array.dtype.kind == array.dtype.kind)
            equal = [known for known in alike if np.array_equal(known.array, array)]
            if equal and paths[n] not in places:
                equal[0].in_torch.append(n)
                continue
            candidates = [places[paths[n]]] if paths[n] in places else free
            found = {m: _entries(array, self.own[m]) for m in candidates}
            copies = {m: where for m, where in found.items() if where is not None}
            free = [m for m in free if m not in copies]
            self.known.append(Input(array, _is_mask(self.trace, n), [n], copies))
        self.shared = [known for known in self.known if known.in_port]

        # The port's mask may have the opposite polarity, or axes of length 1.
        self.port_masks = {
            known.in_torch[0]: [m for m in free if _is_alike_mask(self.own[m], known.array)]
            for known in self.known
            if known.is_mask and not known.in_port
        }
        self.port_only = [m for m in free if not any(m in ms for ms in self.port_masks.values())]
        alone = (k for k in self.known if not k.in_port and not self.port_masks.get(k.in_torch[0]))
        # What only one side takes may have been computed from the ids or the padding.
        self.one_sided = [known.array for known in alone] + [self.own[m] for m in self.port_only]

    def redraw(self, size: float, random: np.random.Generator, signed: bool) -> Sides:
        """Random real numbers of this size, and padding where the example has none."""
        sides = list(self.original.inputs), list(self.own)
        for turn, known in enumerate(self.known):
            array, masks = known.array, self.port_masks.get(known.in_torch[0], [])
            if known.is_mask and _is_constant(array) and (known.in_port or masks):
                array = _padded(array, turn)
                for m in masks:
                    sides[1][m] = _padded(self.own[m], turn)
            elif known.in_port and not known.is_mask and array.dtype.kind == "f":
                array = redrawn(array, size * max(1, np.abs(array).mean()), random, signed)
            elif known.in_port and not self.one_sided and not self.port_masks:
                for pad in [pad for pad in self._pad_ids(known) if pad not in array][:1]:
                    array = np.where(_tail(array.shape), pad, array)
            sides = self._with(sides, known, array)
        return sides

    def _with(self, sides: Sides, known: Input, array: np.ndarray) -> Sides:
        theirs = [array if n in known.in_torch else old for n, old in enumerate(sides[0])]
        mine = list(sides[1])
        for m, entries in known.in_port.items():
            mine[m] = array.ravel()[entries].astype(self.own[m].dtype)
        return theirs, mine

    def variations(self, sides: Sides) -> Iterator[tuple[str, list[Sides]]]:
        """Each further trial that these inputs call for, with its inputs in order of preference."""
        for known in self.shared:
            if known.is_mask and _may_be_weights(self.trace, known):
                # A logarithm or a square root cannot take a negative number.
                positive = np.random.default_rng(0).uniform(0.5, 2, known.array.shape)
                signed = np.where(positive == positive.min(), -0.5, positive)
                yield REAL_VALUES, [self._with(sides, known, new) for new in (signed, positive)]

        can_vary = all(_is_constant(x) or _is_causal(x) or _counts_up(x) for x in self.one_sided)
        if tables := [(known, rows) for known in self.shared if (rows := self._table_rows(known))]:
            other = sides
            for known, rows in tables:
                other = self._with(other, known, self._other_ids(known, sides[0], rows))
            yield OTHER_IDS, [other] if can_vary else []

        for known in self.shared:
            if known.array.ndim == 2 and _counts_up(known.array):
                others = _other_positions(known.array) if can_vary else ()
                yield OTHER_POSITIONS, [self._with(sides, known, new) for new in others]
        if any(array.ndim > 1 and len(array) == 1 for array in sides[0][:1]):
            yield LARGER_BATCH, self._with_second_example(sides)

        for known in self.known:
            array = sides[0][known.in_torch[0]]
            pattern = array != 0 if known.is_mask else np.isin(array, self._pad_ids(known))
            if _is_padded_alike(pattern):
                yield UNEQUAL_PADDING, [_first_row_shifted(sides, pattern)] if can_vary else []
            if known.is_mask and known.in_port and _is_guarded(self.trace, known):
                # Only a model that guards against a row of padding alone expects to get one.
                emptied = np.concatenate([array[:-1], np.zeros_like(array[-1:])])
                filled = np.concatenate([array[:-1], np.ones_like(array[-1:])])
                for new in (emptied, filled):  # either value may mean padding
                    yield EMPTY_ROW, [self._with(sides, known, new)] if can_vary else []
        if self.original.has_channels and any(_is_picture(known.array) for known in self.shared):
            options = self._enlarged(sides, 2) + self._enlarged(sides, 1)
            yield OTHER_SIZES, options if can_vary else []

        lengths = self._sequence_lengths()
        if lengths and any(known.is_mask or self._pad_ids(known) for known in self.known):
            # Positions that only one side takes may have to follow the padding.
            can_reverse = can_vary and not any(map(_counts_up, self.one_sided))
            reversal = {length: np.arange(length)[::-1] for length in lengths}
            yield LEFT_PADDING, self._gathered(sides, reversal) if can_reverse else []
        if lengths and not can_vary:
            yield OTHER_LENGTHS, []
        for length in lengths if can_vary else ():
            yield OTHER_LENGTHS, self._stretched(sides, length, _EXTRA_POSITIONS)
            if self.original.has_channels:  # a stride may pad odd and even lengths differently
                yield OTHER_LENGTHS, self._stretched(sides, length, (1, -1))
            for known in self.shared:
                array = known.array
                if _is_constant(array) and _may_hold_lengths(array, length):
                    shorter = np.linspace(array[0], 1, len(array), dtype=array.dtype)
                    yield OTHER_LENGTHS, [self._with(sides, known, shorter)]

    def _enlarged(self, sides: Sides, first_axis: int) -> list[Sides]:
        """Images that are one pixel larger, if their height is on this axis."""
        theirs, mine = map(list, sides)
        for known in (known for known in self.shared if _is_picture(known.array)):
            image = theirs[known.in_torch[0]]
            for axis in range(first_axis, first_axis + image.ndim - 2):
                image = image.take(range(image.shape[axis] + 1), axis, mode="wrap")
            for n in known.in_torch:
                theirs[n] = image
            index = np.arange(known.array.size).reshape(known.array.shape)
            for m, entries in known.in_port.items():
                orders = permutations(range(image.ndim))
                fitting = [way for way in orders if np.array_equal(index.transpose(way), entries)]
                if not fitting:
                    return []
                mine[m] = image.transpose(fitting[0])
        return [(theirs, mine)]

    def _stretched(self, sides: Sides, length: int, extras: tuple[int, ...]) -> list[Sides]:
        counts = [length + extra for extra in extras]
        stretches = [{length: np.arange(count) * length // count} for count in counts]
        return [new for at in stretches for new in self._gathered(sides, at)]

    def _with_second_example(self, sides: Sides) -> list[Sides]:
        """A batch of one with another example after it, if both models take the batch first."""
        batched = [known for known in self.known if known.array.shape[:1] == (1,)]
        places = [n for known in batched for n in known.in_torch]
        own_places = [m for known in batched for m in known.in_port]
        is_batch_first = all(self.own[m].shape[:1] == (1,) for m in own_places)
        if self.one_sided or self.port_masks or not is_batch_first:
            return []
        second, random = sides, np.random.default_rng(0)
        for known in batched:
            array = sides[0][known.in_torch[0]]
            if _is_data(array):
                array = redrawn(array, np.abs(array).mean(), random, signed=False)
            elif array.ndim == 2 and not _counts_up(array):  # ids or a mask, with no padding
                array = array[:, :1].repeat(array.shape[1], axis=1)
            second = self._with(second, known, array)
        theirs, mine = map(list, sides)
        for n in places:
            theirs[n] = np.concatenate([theirs[n], second[0][n]])
        for m in own_places:
            mine[m] = np.concatenate([mine[m], second[1][m]])
        return [(theirs, mine)]

    def _compared_ids(self, known: Input) -> list[int]:
        steps = (step for n in known.in_torch for step in self.trace.users[self.trace.inputs[n]])
        numbers = (step.number for step in steps if step.name in _COMPARISONS)
        is_ids = known.array.dtype.kind == "i" and not known.is_mask
        return [int(number) for number in numbers if is_ids and number is not None]

    def _pad_ids(self, known: Input) -> list[int]:
        return [number for number in self._compared_ids(known) if number in _PAD_IDS]

    def _table_rows(self, known: Input) -> int:
        """The size of the smallest table that PyTorch looks these integers up in, or else 0."""
        trace, rows = self.trace, []
        fed = trace.descendants(trace.inputs[n] for n in known.in_torch)
        for step in trace.ops if known.array.dtype.kind == "i" else ():
            if step.name in ("embedding", "getitem") and len(step.inputs) == 2:
                ids, table = sorted(step.inputs, key=lambda value: trace[value].dtype.kind == "f")
                is_table = step.name == "embedding" or table in trace.weights
                if is_table and ids in fed and np.isin(trace[ids], known.array).all():
                    rows.append(len(trace[table]))
        return min((count for count in rows if count > known.array.max()), default=0)

    def _other_ids(self, known: Input, inputs: list, rows: int) -> np.ndarray:
        """Random ids, among them those that either model may treat specially. Padding stays."""
        ids, pads = inputs[known.in_torch[0]], self._pad_ids(known)
        if known.in_torch[0] > 0 and _counts_up(ids):  # positions, which must go on counting
            return ids + (rows - 1 - ids.max())
        scalars = (x for x in self.port.graph.constants.values() if not (x.shape or is_key(x)))
        numbers = [x.item() for x in scalars if x.dtype.kind == "i"]
        special = dict.fromkeys([*self._compared_ids(known), *numbers, *_PAD_IDS, rows - 1])
        random, free = np.random.default_rng(0), ~np.isin(ids, pads)
        allowed = np.setdiff1d(np.arange(rows), pads)
        drawn = [n for n in special if n in allowed] + [*random.choice(allowed, free.sum())]
        other = ids.copy()
        other[free] = random.permutation(drawn[: free.sum()])
        return other

    def _sequence_axes(self, array: np.ndarray) -> range:
        """The axes that may run along a sequence, which an image's and a vector's never do."""
        if not _is_data(array):
            return range(array.ndim)
        has_window = any(word in step.name for step in self.trace.ops for word in ("conv", "pool"))
        if self.original.has_channels and (has_window or array.ndim > 2):
            return range(array.ndim if array.ndim < 4 else 0)
        return range(array.ndim - 1)

    def _sequence_lengths(self) -> list[int]:
        keys = {self.trace.shapes[a.softmax.outputs[0]][-1] for a in self.trace.attentions}
        lengths = {
            array.shape[axis]
            for array in self.original.inputs
            for axis in self._sequence_axes(array)
            if array.shape[axis] in keys or (axis > 0 and array.ndim < 4)
        }
        # The channels that a first convolution takes are no sequence, unless nothing else is.
        first = next((step for step in self.trace.ops if step.name == "conv1d"), None)
        shape = self.trace.shapes[first.inputs[0]] if first else (0, 0)
        channels = {shape[-2]} - {shape[-1]} - keys
        return sorted(lengths - channels - {0, 1} or lengths - {0, 1})

    def _gathered(self, sides: Sides, indices: Mapping[int, np.ndarray]) -> list[Sides]:
        """The inputs with each sequence of these lengths read at these indices, if all can be."""
        theirs = [self._gather(array, indices) for array in sides[0]]
        mine = [x if m in self.keys else self._gather(x, indices) for m, x in enumerate(sides[1])]
        return [] if any(array is None for array in theirs + mine) else [(theirs, mine)]

    def _gather(self, array: np.ndarray, indices: Mapping[int, np.ndarray]) -> np.ndarray | None:
        for length, at in indices.items():
            if _holds_lengths(array, length) and not _counts_up(array):  # it cannot pad on the left
                return np.searchsorted(at, array).astype(array.dtype) if at[0] == 0 else None
            if array.shape[-1:] == (length,) and _counts_up(array):
                return array[..., :1] + np.arange(len(at), dtype=array.dtype)
            if array.shape[-2:] == (length, length) and _is_two_valued(array):
                is_batch = any(x.shape[:2] == array.shape for x in self.original.inputs[:1])
                if _is_causal(array):
                    return _causal(array, len(at))
                if not is_batch and not (array == array[..., :1, :]).all():
                    return None
        is_data = _is_data(array)
        for axis in self._sequence_axes(array):
            if array.shape[axis] in indices:
                array = np.moveaxis(array, axis, -1)[..., indices[array.shape[axis]]]
                # Equal neighbours would tie in a sort, which the frameworks break differently.
                array = array * (1 + 0.1 * np.cos(range(array.shape[-1]))) if is_data else array
                array = np.moveaxis(array, -1, axis)
        return array

    def doubtful(self) -> Iterator[int]:
        """PyTorch's inputs that could hide a fault unless they vary: all but masks and ids."""
        for known in self.known:
            is_number = not _is_two_valued(known.array) and not self._table_rows(known)
            if is_number or _is_constant(known.array):
                yield known.in_torch[0]

    def gradient_pairs(
        self, inputs: list, expected: Mapping, actual: list
    ) -> Iterator[GradientPair]:
        for known in self.shared:
            first = known.in_torch[0]
            if first in expected and not (known.is_mask and _is_two_valued(inputs[first])):
                mine = np.zeros_like(known.array)
                for m, entries in known.in_port.items():
                    mine.flat[entries.ravel()] += actual[m].ravel()
                theirs = np.sum([expected[n] for n in known.in_torch], axis=0)
                yield GradientPair(f"input {first}", mine, theirs, known.in_torch)


def _is_constant(array: np.ndarray) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())


def _is_two_valued(array: np.ndarray) -> bool:
    return array.ndim > 0 and bool((np.isin(array, (0, 1)) | (array.real < -9e3)).all())


def _is_data(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not _is_two_valued(array)


def _is_picture(array: np.ndarray) -> bool:
    return array.ndim > 3 and array.dtype.kind in "fu"


def _is_alike_mask(array: np.ndarray, mask: np.ndarray) -> bool:
    return _is_two_valued(array) and array.squeeze().shape == mask.squeeze().shape


def _counts_up(array: np.ndarray) -> bool:
    is_row = array.dtype.kind == "i" and array.ndim > 0 and array.shape[-1] > 2
    return is_row and bool((np.diff(array) == 1).all())


def _other_positions(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions with a gap in each row, and for a table too short for that, with a repeat."""
    rows, columns = np.indices(positions.shape)
    is_later = columns > rows % (positions.shape[1] - 1)
    return positions + is_later, positions - is_later


def _holds_lengths(array: np.ndarray, longest: int) -> bool:
    return array.dtype.kind == "i" and array.ndim == 1 and array.max(initial=0) == longest


def _may_hold_lengths(array: np.ndarray, longest: int) -> bool:
    return any(_holds_lengths(array, length) for length in range(2, longest + 1))


def _is_padded_alike(pattern: np.ndarray) -> bool:
    """Whether there are several rows, which all have the same padding."""
    if pattern.ndim < 2 or len(pattern) < 2 or _is_constant(pattern):
        return False
    return pattern.size > 0 and bool((pattern == pattern[(0,) * (pattern.ndim - 1)]).all())


def _first_row_shifted(sides: Sides, pattern: np.ndarray) -> Sides:
    """The ids and masks, with the first row's padding one position nearer to the middle."""
    row = pattern[(0,) * (pattern.ndim - 1)]
    step = 1 if (row == row[0]).mean() > 0.5 else -1
    at = (np.arange(len(row)) + step).clip(0, len(row) - 1)

    def shifted(array: np.ndarray) -> np.ndarray:
        fits = array.ndim > 1 and (len(array), array.shape[-1]) == (len(pattern), len(row))
        if not fits or is_key(array) or _is_data(array) or _counts_up(array) or _is_causal(array):
            return array
        return np.concatenate([array[:1][..., at], array[1:]])

    return [*map(shifted, sides[0])], [*map(shifted, sides[1])]


def _causal(mask: np.ndarray, length: int) -> np.ndarray:
    return np.where(np.tri(length), mask[..., -1:, :1], mask[..., :1, -1:])


def _is_causal(array: np.ndarray) -> bool:
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2] > 0
    return is_square and np.array_equal(array, _causal(array, array.shape[-1]))


def _entries(array: np.ndarray, copy: np.ndarray) -> np.ndarray | None:
    """If `copy` is the array with its axes in some order, the index of each of its entries."""
    if array.size != copy.size or array.dtype.kind != copy.dtype.kind or not array.size:
        return None
    order = best_order(array, copy)
    entries = reorder(np.arange(array.size).reshape(array.shape), copy, order)
    return entries if np.allclose(array.ravel()[entries], copy, 1e-6, 0) else None


def _made_from_alone(trace: Trace, position: int) -> set[int]:
    """The values that PyTorch computes from this input and no other."""
    value = trace.inputs[position]
    return trace.descendants([value]) - trace.descendants(set(trace.inputs) - {value})


def _is_mask(trace: Trace, position: int) -> bool:
    """Whether an input has a mask's two values. Real numbers that meet a weight alone are data."""
    array = trace[trace.inputs[position]]
    if array.dtype.kind != "f" or not _is_two_valued(array):
        return _is_two_valued(array)
    alone = _made_from_alone(trace, position)
    if len(trace.inputs) == 1 or alone & trace.descendants(trace.weights):
        return False
    # Zeros are data too, such as a first state, unless they are tested or added to scores.
    steps = [
        s for a in trace.attentions for s in trace.ancestors(a.softmax.inputs, a.scores.outputs)
    ]
    steps += [step for step in trace.ops if step.name in _COMPARISONS]
    return bool(array.any()) or any(alone.intersection(step.inputs) for step in steps)


def _is_guarded(trace: Trace, known: Input) -> bool:
    """Whether PyTorch clamps a count that it takes of this mask."""
    made = _made_from_alone(trace, known.in_torch[0])
    counts = [step.outputs[0] for step in trace.ops if step.name == "sum"]
    counted = made & trace.descendants(made.intersection(counts))
    clamps = (step for step in trace.ops if step.name.startswith(("clamp", "clip", "maximum")))
    return any(counted.intersection(step.inputs) for step in clamps)


def _may_be_weights(trace: Trace, known: Input) -> bool:
    """Whether these are real ones that PyTorch neither tests nor turns into minus infinity."""
    if known.array.dtype.kind != "f" or not (known.array == 1).all():
        return False
    made = _made_from_alone(trace, known.in_torch[0]) & trace.maker.keys()
    return all(trace[v].dtype.kind == "f" and abs(trace.maker[v].number or 0) < 1e3 for v in made)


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
