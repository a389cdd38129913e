"""Pair the port's slots with PyTorch's tensors by shape, role and place in the computation.

No values are compared here, so a fault in the port cannot mislead it. Where several pairings fit
equally, all are listed for `search` to choose among.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.names import parts as named_parts
from flax_transformer.parity.porting.transfer.uses import Slot, Source


class Part(NamedTuple):
    """A range of a source's output features, as shares of the whole."""

    source: Source
    start: float = 0
    stop: float = 1

    def cut(self, array: np.ndarray) -> np.ndarray:
        width = array.shape[-1]
        return array[..., round(self.start * width) : round(self.stop * width)]


@dataclass(frozen=True)
class Pick:
    """What fills a slot."""

    parts: tuple[Part, ...]
    axes: tuple[int, ...] | None = None  # set for a tensor that is copied as stored
    rows: tuple[int, int] | None = None  # see the inputs as a grid of this shape, and transpose it
    columns: tuple[int, int] | None = None  # likewise for groups of outputs
    bias: bool = False  # whether it is the parts' biases that are meant
    second: Source | None = None  # a recurrent layer's other bias, where the port has one for both
    folded: bool = False  # whether the port holds weight norm's g·v/|v| as one matrix

    @property
    def names(self) -> list[str]:
        sources = [part.source.bias if self.bias else part.source for part in self.parts]
        sources += [part.source.gain for part in self.parts if self.folded]
        return [source.name for source in (*sources, self.second) if source]

    def array(self, slot: Slot) -> np.ndarray:
        if self.axes is not None:
            return self.parts[0].source.stored.squeeze().transpose(self.axes).reshape(slot.shape)
        blocks = []
        for part in self.parts:
            matrix = part.source.folded if self.folded else part.source.matrix
            bias = part.source.bias_values
            assert matrix is not None
            if self.bias:
                matrix = np.zeros_like(matrix[:1]) if bias is None else bias[None]
                matrix = matrix + self.second.stored if self.second else matrix
            blocks.append(part.cut(matrix))
        joined = regroup(np.concatenate(blocks, axis=1), self.columns)
        if self.bias:
            return joined.reshape(slot.shape)
        return slot.store(regroup(joined.T, self.rows).T)


def regroup(array: np.ndarray, grid: tuple[int, int] | None) -> np.ndarray:
    """See the last axis as `grid` (with any remainder innermost), and swap the grid's axes."""
    if grid is None:
        return array
    return array.reshape(*array.shape[:-1], *grid, -1).swapaxes(-3, -2).reshape(array.shape)


Choices = dict[Slot, int | Pick]  # the number of an option, or a pick that is not among them


class Pairing:
    """One complete pairing. `choices` says which of its equal options a slot takes."""

    def __init__(
        self, slots: list[Slot], sources: list[Source], pins: dict[str, set[str]], choices: Choices
    ) -> None:
        self.slots, self.sources, self.pins = slots, sources, pins
        self.pinned = set().union(*pins.values())
        self.picks: dict[Slot, Pick] = {}
        self.options: dict[Slot, list[Pick]] = {}
        self.taken: defaultdict[Hashable, list[Part]] = defaultdict(list)
        self.placed: set[Hashable] = set()
        self.spoken_for: set[Source] = set()
        for slot in slots:
            options = self.options[slot] = self._options(slot)
            choice = choices.get(slot, 0)
            if options:
                self._take(
                    slot, choice if isinstance(choice, Pick) else options[choice % len(options)]
                )
        self._add_second_biases()

    def _add_second_biases(self) -> None:
        """PyTorch adds two biases to each gate of an LSTM or GRU, where most ports have one."""
        named = {source.name: source for source in self.sources}
        for slot, pick in self.picks.items():
            source, start, stop = pick.parts[0]
            pattern = r"(.*)weight_([ih])h(.*)"
            if pick.bias and len(pick.parts) == 1 and (name := re.fullmatch(pattern, source.name)):
                other, hidden, gated = (
                    named.get(name.expand(rf"\1{word}\3"))
                    for word in ("bias_hh" if name[2] == "i" else "bias_ih", "weight_hh", "bias_hh")
                )
                if other and hidden and gated and self._is_free(part := Part(other, start, stop)):
                    # A GRU's reset gate multiplies the last third of bias_hh, so it stays apart.
                    rows, width = hidden.stored.shape
                    if not (rows == 3 * width and stop == 1 and gated.stored[-width:].any()):
                        self.picks[slot] = replace(pick, second=other)
                        self.taken[other.piece].append(part)

    def _take(self, slot: Slot, pick: Pick) -> None:
        gains = [part.source.gain for part in pick.parts if part.source.gain]
        if len(gains) == len(pick.parts) and slot.matrix_shape and not slot.rescaled:
            pick = replace(pick, folded=True)
            self.spoken_for.update(gains)
            for gain in gains:
                self.taken[gain.piece].append(Part(gain))
        self.picks[slot] = pick
        self.placed.update(pick.names)
        for part in pick.parts:
            source = part.source.bias if pick.bias else part.source
            if source:
                self.taken[source.piece].append(part._replace(source=source))
            if pick.axes is None and part.source.bias:
                self.spoken_for.add(part.source.bias)
            # A tensor that the port ties as well has no use left over for a second copy.
            if (count := len(slot.products) + (slot.role != "product")) > 1:
                uses = [other for other in self.sources if other.piece == part.source.piece]
                if count >= len(uses) and (part.start, part.stop) == (0, 1):
                    self.spoken_for.update(uses)

    def _is_free(self, part: Part) -> bool:
        taken = self.taken.get(part.source.piece, ())
        overlaps = [other for other in taken if other.start < part.stop and part.start < other.stop]
        same_use = any(other.source is part.source for other in overlaps)
        return not same_use and len(overlaps) < part.source.aliases

    def unused(self) -> list[Source]:
        """One source for each tensor that is not wholly in the port."""
        shares: defaultdict[str, float] = defaultdict(float)
        for parts in self.taken.values():
            for source, start, stop in parts:
                size = source.view[1] / source.stored.size if source.view else 1
                shares[source.name] += (stop - start) * size
        return list({s.name: s for s in self.sources if shares[s.name] < 1 - 1e-9}.values())

    def _options(self, slot: Slot) -> list[Pick]:
        leader = self.picks.get(slot.leader) if slot.leader else None
        if leader and leader.axes is None and any(part.source.bias for part in leader.parts):
            own = replace(leader, bias=True, folded=False)
            if self.pins.get(slot.path, set(own.names)).issuperset(own.names):
                return [own]
        allowed = self.pins.get(slot.path)
        named = [source for source in self.sources if source.name in (allowed or ())]
        sources = named if allowed else [s for s in self.sources if self._fits(s, slot)]
        picks = [*_matrix_picks(slot, sources), *_stored_picks(slot, sources)]
        free = [pick for pick in picks if all(map(self._is_free, pick.parts))]
        picks = picks if allowed and not free else free
        # The slot's parents, under their PyTorch names.
        parents = {parent for parent in slot.parents if not isinstance(parent, Slot)}
        parents.update(*(pick.names for other, pick in self.picks.items() if other in slot.parents))
        misfits = [self._misfit(slot, parents, pick) for pick in picks]
        least = min(misfits, default=())
        best = [pick for pick, misfit in zip(picks, misfits, strict=True) if misfit == least]
        # A tensor that is used many times gives the same pick for each use.
        distinct = {_identity(p): p for p in sorted(best, key=lambda p: _preference(slot, p))[::-1]}
        return sorted(distinct.values(), key=lambda pick: _preference(slot, pick))

    def _fits(self, source: Source, slot: Slot) -> bool:
        if source.name in self.pinned or source in self.spoken_for:
            return False
        if slot.kind not in ("params", "batch_stats") and source.trainable:
            return False
        # A bias that PyTorch's layer lacks must not take the next norm's shift.
        if slot.role == "bias" and source.step and source.step.name.endswith("_norm"):
            return False
        if slot.role == "bias" and source.role == "bias" and not source.parents <= self.placed:
            return False
        return (source.role == "idle") == (slot.role == "idle")

    def _misfit(self, slot: Slot, parents: set[Hashable], pick: Pick) -> tuple:
        """How badly a pick suits a slot, gravest matter first."""
        source = pick.parts[0].source
        either = parents | source.parents
        overlap = len(parents & source.parents) / len(either) if either else 1
        return (
            (slot.role == "product") != (source.role == "product"),
            overlap == 0,
            any(isinstance(parent, str) for parent in source.parents - self.placed),
            source.trainable != (slot.kind == "params"),
            source.role.replace("bias", "shift") != slot.role.replace("bias", "shift"),
            -overlap,
            len(pick.parts) > 1 or pick.parts[0][1:] != (0, 1),
        )


def _matrix_picks(slot: Slot, sources: Sequence[Source]) -> Iterator[Pick]:
    """A whole matrix, a share of a fused one, or several to fuse."""
    if not slot.matrix_shape:
        return
    rows, columns = slot.matrix_shape
    narrower = defaultdict(list)
    for source in sources:
        if source.matrix is None or len(source.matrix) != rows:
            continue
        width = source.matrix.shape[1]
        if width < columns:
            narrower[source.parents].append((source, width))
        elif width % columns == 0:
            for start in range(0, width, columns) if width <= 66 * columns else ():
                yield Pick((Part(source, start / width, (start + columns) / width),))
        elif (width - columns) % 2 == 0 and columns % ((width - columns) // 2) == 0:
            yield Pick((Part(source, 0, columns / width),))  # queries beside narrower keys
    for siblings in narrower.values():
        for count in (2, 3, 4):
            for group in permutations(siblings[:12] if count < 4 else siblings[:4], count):
                if sum(width for _, width in group) == columns:
                    yield Pick(tuple(Part(source) for source, _ in group))


def _stored_picks(slot: Slot, sources: Sequence[Source]) -> Iterator[Pick]:
    """A tensor of the slot's size, with its axes in any order that gives the slot's shape."""
    shape = tuple(length for length in slot.shape if length != 1)
    for source in sources:
        if source.stored.size != math.prod(shape):
            continue
        if slot.matrix_shape and source.matrix is not None:
            continue
        own = source.stored.squeeze().shape
        orders = list(permutations(range(len(own))))
        fitting = [axes for axes in orders if tuple(own[axis] for axis in axes) == shape]
        if not fitting and len(own) != len(shape) and (len(own) > 1) == (slot.role == "product"):
            fitting = orders[:6]  # heads have an axis of their own on one side only
        if slot.role == "idle" and slot.path.endswith("kernel"):
            fitting.reverse()
        for axes in fitting if slot.role == "product" or len(own) > 2 else fitting[:1]:
            yield Pick((Part(source),), axes)


def _identity(pick: Pick) -> Hashable:
    return pick.axes, *((source.piece, start) for source, start, _ in pick.parts)


def claims(slot: Slot, pick: Pick) -> list[tuple[str, str]]:
    """For each part of a pick, what the port's name and PyTorch's call it, such as "q" and "k"."""
    wanted, found = named_parts(slot.path), []
    for n, (source, start, stop) in enumerate(pick.parts):
        said = named_parts(source.name)
        if source.view:
            start, stop = np.cumsum(source.view) / source.stored.size
        is_one_part = math.isclose((stop - start) * len(said), 1)
        mine = wanted[n] if len(wanted) == len(pick.parts) else ""
        found.append((mine, said[round(start * len(said))] if is_one_part else ""))
    return found


def _preference(slot: Slot, pick: Pick) -> tuple:
    """Among equal options, names that agree come first, as `query` and `q_proj` do; then order."""
    usual = "qkv" if len(pick.parts) == 3 else ""
    discord = 0
    for n, (mine, theirs) in enumerate(claims(slot, pick)):
        _, start, stop = pick.parts[n]
        # Where no name says otherwise, three fused parts are queries, keys and values.
        mine = mine or usual[n : n + 1]
        theirs = theirs or ("qkv"[round(3 * start)] if math.isclose(stop - start, 1 / 3) else "")
        if mine and theirs:
            discord += -1 if mine == theirs else 1
    return discord, [(part.source.order, part.start) for part in pick.parts]
