"""What each example input is, where the port takes it, and random ones to put in its place."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from flax_transformer.parity.porting.arrays import best_order, is_constant, is_two_valued, reorder
from flax_transformer.parity.porting.tracing.graph import is_seed, widen
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Arrays, Port
from flax_transformer.parity.porting.trials.weights import GradientPair, redrawn

CLAMPS = ("clamp", "clip", "hardtanh", "maximum", "minimum")
PAD_IDS = range(4)
_HIDDEN = -1e9  # what an additive mask holds for padding
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le", "bool")

Sides = tuple[list, list]  # PyTorch's inputs and the port's


class Input:
    """One of PyTorch's inputs. What PyTorch does with it tells what it is."""

    def __init__(self, original: Original, position: int, in_port: dict[int, np.ndarray]) -> None:
        self.trace = trace = original.trace
        self.array, self.position = original.inputs[position], position
        self.name = Arrays(original.arguments).paths[position].partition(".")[2]
        self.in_torch = [position]  # one array may be passed several times
        self.in_port = in_port  # for each of the port's copies, which entry of `array` lies where
        self.port_masks: list[int] = []  # the port's forms of a mask, of any polarity and axes
        value = trace.inputs[position]
        self._made = trace.descendants([value]) - trace.descendants(set(trace.inputs) - {value})

    @cached_property
    def is_mask(self) -> bool:
        """Whether it has a mask's two values. Real numbers that meet a weight alone are data."""
        trace, made = self.trace, self._made
        if self.array.dtype.kind != "f" or not is_two_valued(self.array):
            return is_two_valued(self.array)
        if len(trace.inputs) == 1 or made & trace.descendants(trace.weights):
            return False
        # Zeros are data too, such as a first state, unless they are tested or added to scores.
        steps = [step for step in trace.ops if step.name in _COMPARISONS]
        for attention in trace.attentions:
            steps += trace.ancestors(attention.softmax.inputs, attention.scores.outputs)
        return bool(self.array.any()) or any(made.intersection(step.inputs) for step in steps)

    def may_be_weights(self) -> bool:
        """Whether these are real ones that PyTorch neither tests nor turns into minus infinity."""
        steps = [step for value, step in self.trace.maker.items() if value in self._made]
        is_real = all(self.trace[step.outputs[0]].dtype.kind == "f" for step in steps)
        is_ones = self.is_mask and self.array.dtype.kind == "f" and (self.array == 1).all()
        return is_ones and is_real and all(abs(step.number or 0) < 1e3 for step in steps)

    def is_guarded(self) -> bool:
        """Whether PyTorch clamps a count that it takes of this mask."""
        counts = [step.outputs[0] for step in self.trace.ops if step.name == "sum"]
        counted = self._made & self.trace.descendants(self._made.intersection(counts))
        clamps = (step for step in self.trace.ops if step.name.startswith(CLAMPS))
        return self.is_mask and any(counted.intersection(step.inputs) for step in clamps)

    def compared_ids(self) -> list[int]:
        steps = (step for n in self.in_torch for step in self.trace.users[self.trace.inputs[n]])
        numbers = (step.number for step in steps if step.name in _COMPARISONS)
        is_ids = self.array.dtype.kind == "i" and not self.is_mask
        return [int(number) for number in numbers if is_ids and number is not None]

    def pad_ids(self) -> list[int]:
        return [number for number in self.compared_ids() if number in PAD_IDS]

    def table_rows(self) -> int:
        """The size of the smallest table that PyTorch looks these integers up in, or else 0."""
        trace, rows = self.trace, []
        fed = trace.descendants(trace.inputs[n] for n in self.in_torch)
        for step in trace.ops if self.array.dtype.kind == "i" else ():
            if step.name in ("embedding", "getitem") and len(step.inputs) == 2:
                ids, table = sorted(step.inputs, key=lambda value: trace[value].dtype.kind == "f")
                is_table = step.name == "embedding" or table in trace.weights
                if is_table and ids in fed and np.isin(trace[ids], self.array).all():
                    rows.append(len(trace[table]))
        return min((count for count in rows if count > self.array.max()), default=0)

    def hides_no_key(self) -> bool:
        """Whether this mask is constant, or lets the last query of each example see every key."""
        shape, batch = self.array.shape, self.trace.shapes[self.trace.inputs[0]][:1]
        by_query = len(shape) > 2 and shape[:1] == batch and shape[-2] == shape[-1]
        return self.is_mask and is_constant(self.array[..., -1, :] if by_query else self.array)

    def put(self, array: np.ndarray, sides: Sides) -> Sides:
        """The two models' inputs, with `array` for this one."""
        theirs = [array if n in self.in_torch else old for n, old in enumerate(sides[0])]
        mine = list(sides[1])
        for m, entries in self.in_port.items():
            mine[m] = array.ravel()[entries].astype(mine[m].dtype)
        return theirs, mine

    def padded(self, sides: Sides) -> Sides:
        """The inputs, with the end of each row hidden in this mask and in the port's forms."""
        tail = _tail(self.array.shape, self.position)
        theirs, mine = self.put(_hiding(tail, self.array), sides)
        return theirs, [_hiding(tail, x) if m in self.port_masks else x for m, x in enumerate(mine)]


class Inputs:
    def __init__(self, original: Original, port: Port, own_inputs: bool) -> None:
        self.original, self.port = original, port
        self.own = [widen(array) for array in port.inputs]
        free = [m for m, array in enumerate(self.own) if not is_seed(array)]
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
            self.known.append(Input(original, n, copies))
        for known in (known for known in self.known if known.is_mask and not known.in_port):
            known.port_masks = [m for m in free if _is_alike_mask(self.own[m], known.array)]

        self.shared = [known for known in self.known if known.in_port]
        self.torch_only = [known for known in self.known if not (known.in_port or known.port_masks)]
        self.port_only = [m for m in free if all(m not in known.port_masks for known in self.known)]

    def redraw(self, size: float, random: np.random.Generator, signed: bool) -> Sides:
        """Random real numbers of this size, and padding where the example has none."""
        sides = self.original.inputs, self.own
        for known in self.known:
            array = known.array
            if known.hides_no_key() and known not in self.torch_only:
                sides = known.padded(sides)
            elif known.in_port and not known.is_mask and array.dtype.kind == "f":
                scale = size * max(1, np.abs(array).mean())
                sides = known.put(redrawn(array, scale, random, signed), sides)
            elif self.shared == self.known and not self.port_only:
                for pad in [pad for pad in known.pad_ids() if pad not in array][:1]:
                    sides = known.put(np.where(_tail(array.shape), pad, array), sides)
        return sides

    def doubtful(self) -> Iterator[Input]:
        """PyTorch's inputs that could hide a fault unless they vary: all but masks and ids."""
        for known in self.known:
            if is_constant(known.array) or not (is_two_valued(known.array) or known.table_rows()):
                yield known

    def gradient_pairs(self, now: list, expected: Mapping, actual: list) -> Iterator[GradientPair]:
        """The two gradients of each input that both models take, unless it is `now` a mask."""
        for known in (known for known in self.shared if known.position in expected):
            if not (known.is_mask and is_two_valued(now[known.position])):
                mine = np.zeros_like(known.array)
                for m, entries in known.in_port.items():
                    mine.flat[entries.ravel()] += actual[m].ravel()
                theirs = np.sum([expected[n] for n in known.in_torch], axis=0)
                yield GradientPair(f"input {known.name}", mine, theirs, known.in_torch)


def _is_alike_mask(array: np.ndarray, mask: np.ndarray) -> bool:
    """Whether they have the same axes, but for the heads and the queries that one may have."""
    short, long = sorted((array.shape, mask.shape), key=len)
    is_spread = len(long) > 2 and (long[0], long[-1]) == short
    return is_two_valued(array) and (is_spread or array.squeeze().shape == mask.squeeze().shape)


def _entries(array: np.ndarray, copy: np.ndarray) -> np.ndarray | None:
    """If `copy` is the array with its axes in some order, the index of each of its entries."""
    if array.size != copy.size or array.dtype.kind != copy.dtype.kind or not array.size:
        return None
    entries = reorder(np.arange(array.size).reshape(array.shape), copy, best_order(array, copy))
    return entries if np.allclose(array.ravel()[entries], copy, 1e-6, 0) else None


def _tail(shape: tuple[int, ...], turn: int = 0) -> np.ndarray:
    """The last positions of each row, but never the first. Each turn gives other lengths."""
    long = [n for n in shape if n > 1] or [1]
    is_batch = len(long) > 1 and shape[0] > 1
    counts = (np.arange(long[0]) + 1 + turn) % 3 if is_batch else np.array(1 + turn % 2)
    counts = np.minimum(counts, long[-1] - 1)
    tail = np.arange(long[-1]) >= long[-1] - counts.reshape(-1, *[1] * (len(long) - 1))
    return np.broadcast_to(tail, long).reshape(shape)


def _hiding(tail: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mask with these keys hidden. Its first entry hides nothing, and so gives its polarity."""
    keys = tail.reshape(len(tail), *[1] * (mask.ndim - 2), -1)[..., -tail.shape[-1] :]
    tail = tail.reshape(mask.shape) if mask.size == tail.size else keys
    is_additive = mask.dtype.kind == "f" and mask.max() == 0
    hidden = (mask.min() or _HIDDEN) if is_additive else not mask.flat[0]
    return np.where(tail, hidden, mask).astype(mask.dtype)
