"""Choose among the pairings that shapes leave open, by the values that come out.

The port is walked from one matrix product to the next. If the input of a product is not what
PyTorch fed the same layer, the open choices that lead to it are tried in turn. If none gives that
input the port has a fault there: PyTorch's value is put in, so that later layers are judged fairly.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.arrays import best_order, distance, orders, reorder, unit
from flax_transformer.parity.porting.tracing.graph import MOVES, Run
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.padding import Padding
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.transfer.pairing import Choices, Pairing, Part, Pick, regroup
from flax_transformer.parity.porting.transfer.uses import Slot, Source

_EXACT = 2e-5
_CLEARLY_BETTER = 0.7  # short of an exact match, what it takes to overrule the order of use
_MOST_OPTIONS = 120
_CUTS = ("split", "slice", "dynamic_slice", "unstack")


class Probe(NamedTuple):
    """A value of the port's for which PyTorch has a known counterpart."""

    value: int
    slot: Slot | None  # the matrix that is applied to the value; None for an output


class Agreement(NamedTuple):
    error: float
    expected: np.ndarray | None = None  # PyTorch's value in the port's layout
    rows: tuple[int, int] | None = None


class Search:
    """Starts from a pairing, and ends with the one that gives PyTorch's values best."""

    def __init__(self, original: Original, port: Port, leaves: list, pairing: Pairing) -> None:
        self.original, self.padding, self.graph = original, Padding(original), port.graph
        self.slots, self.sources, self.pins = pairing.slots, pairing.sources, pairing.pins
        self.run = Run(self.graph, leaves, port.inputs)
        self.rows: dict[Slot, tuple[int, int] | None] = {}
        self.loaded: dict[Slot, Pick] = {}
        self.open = set(self.slots)
        self.guessed: set[Slot] = set()  # no values spoke for one option over the rest
        self.misses = 0
        self._choose({})
        self.filled = len(self.pairing.picks)

        products = [(op, data, slot) for slot in self.slots for op, data in slot.products]
        products.sort(key=lambda item: item[0].index)
        probes = [Probe(data, slot) for _, data, slot in products]
        probes += [Probe(value, None) for value in self.graph.outputs]
        with self.run.patched(self.run.without_dropout()):
            for probe in probes:
                self._visit(probe)

    def _choose(self, choices: Choices) -> None:
        self.choices = choices
        self.pairing = Pairing(self.slots, self.sources, self.pins, choices)
        for slot, pick in self.pairing.picks.items():
            pick = replace(pick, rows=self.rows.get(slot) or pick.rows)
            if self.loaded.get(slot) != pick:
                self.loaded[slot] = pick
                self.run[slot.value] = pick.array(slot)

    def _visit(self, probe: Probe) -> None:
        if not self._expected(probe):
            return
        reached = self.graph.upstream([probe.value], stop=self.run.given)
        used = [slot for slot in self.slots if slot.value in reached]
        upstream = [slot for slot in used if slot in self.open]
        agreement = self._agreement(probe)
        if agreement.error > _EXACT:
            agreement = self._search(probe, upstream)
        if probe.slot and agreement.rows and probe.slot not in self.rows:
            self.rows[probe.slot] = agreement.rows
            self._choose(self.choices)
        if agreement.error > _EXACT:
            self.misses += 1
            self.open -= set(upstream)
            if probe.slot and agreement.expected is not None:
                self.run[probe.value] = agreement.expected
        else:
            # Twin branches can be exchanged unnoticed until they join, so they stay open till then.
            for group in _siblings(used):
                if len(group) > 1 or len(self.pairing.options[group[0]]) == 1:
                    self.open -= set(group)

    def _uses(self, probe: Probe) -> list[Source]:
        pick = self.pairing.picks.get(probe.slot) if probe.slot else None
        piece = pick.parts[0].source.piece if pick else None
        return [s for s in self.sources if s.piece == piece and s.matrix is not None]

    def _expected(self, probe: Probe) -> list[np.ndarray]:
        read = [use.step.data for use in self._uses(probe) if use.step]
        arrays = read if probe.slot else self.original.outputs.values()
        size = math.prod(self.graph.shapes[probe.value])
        return [x.real.astype(np.float32) for x in arrays if x is not None and x.size == size > 0]

    def _agreement(self, probe: Probe) -> Agreement:
        actual = self.run[probe.value].real.astype(np.float32)
        best = Agreement(math.inf)
        if len(self.pairing.picks) < self.filled:  # this choice leaves another slot with nothing
            return best
        for expected in self._expected(probe):
            ignored = [np.zeros(expected.shape, bool), *self.padding.layouts(expected.shape)]
            for grid, ignore in product([None, *self._flattenings(probe)], ignored):
                order = best_order(regroup(np.where(ignore, 0, expected), grid), actual)
                arranged = reorder(regroup(expected, grid), actual, order)
                shown = reorder(regroup(~ignore, grid), actual, order)
                if (error := distance(actual[shown], arranged[shown])) < best.error:
                    best = Agreement(error, arranged, grid)
                if error <= _EXACT:
                    return best
            is_dense = probe.slot and probe.slot.products[0][0].name == "dot_general"
            if is_dense and actual.shape[-1:] != expected.shape[-1:] and actual.ndim > 2:
                # Patches that are cut by hand hold the image's values in an order of their own.
                error = distance(np.sort(actual, axis=None), np.sort(expected, axis=None))
                best = Agreement(error) if error < 1e-7 else best
        return best

    def _flattenings(self, probe: Probe) -> list[tuple[int, int]]:
        """[channels, positions] for each convolution whose flattened output this layer may read."""
        pick = self.pairing.picks.get(probe.slot) if probe.slot else None
        source = pick.parts[0].source if pick and pick.axes is None else None
        if source is None or source.matrix is None or source.convolves:
            return []
        before = (s.matrix for s in self.sources if s.name in source.parents and s.convolves)
        rows, channels = len(source.matrix), {x.shape[1] for x in before if x is not None}
        return [(n, rows // n) for n in channels if rows % n == 0 and 1 < n < rows]

    def _search(self, probe: Probe, upstream: list[Slot]) -> Agreement:
        """Take the choices that explain the probe best, and say how it then agrees."""
        own = probe.slot
        groups = _siblings(upstream)[::-1] + ([[own]] if own and own in self.open else [])
        groups = [group for group in groups if len(self.pairing.options[group[0]]) > 1]
        # One group's right choice may show only once another's is made, hence a second round.
        second_round = groups if len(groups) > 1 else []
        for group in [*groups, [], *second_round]:
            others = self._reordered(group) if group else self._unusual(upstream)
            options = [self.choices, *others]
            scores: dict[tuple, tuple[float, Choices]] = {}
            for choices in options:
                self._choose(choices)
                if (agreement := self._agreement(probe)).error <= _EXACT:
                    self.guessed -= set(upstream)
                    return agreement
                score = agreement.error + (self._scores_error(probe) if len(options) > 1 else 0)
                scores.setdefault(tuple(self.pairing.picks.values()), (score, choices))
            good = min(score for score, _ in scores.values()) / _CLEARLY_BETTER
            best, *rivals = [choices for score, choices in scores.values() if score <= good]
            self._choose(best)
            self.guessed = self.guessed | set(group) if rivals else self.guessed - set(group)
        return self._agreement(probe)

    def _scores_error(self, probe: Probe) -> float:
        """How unlike PyTorch's the attention scores before the probe are, scale aside.

        They tell queries, keys and values apart even where a fault spoils the attention's output.
        """
        trace, graph = self.original.trace, self.graph
        ends = [v for use in self._uses(probe) if use.step for v in use.step.inputs]
        layers = {use.step.outputs[0] for use in self.sources if use.step and use.role == "product"}
        before = trace.ancestors(ends, layers)
        products = [found.scores for found in trace.attentions if found.softmax in before]
        errors = []
        layers = {op.outputs[0] for slot in self.slots for op, _ in slot.products}
        mine = [op for op in graph.ancestors([probe.value], layers) if op.name in graph.products]
        for op, step in product(mine, products):
            actual = unit(self.run[self._after(op.outputs[0], MOVES)])
            expected = unit(trace[step.outputs[0]])
            for order in orders(actual, expected) if actual.size == expected.size else ():
                if all(axes[-1] == len(axes) - 1 for axes in order):  # the keys stay last
                    errors.append(distance(reorder(actual, expected, order), expected))
        return min(errors, default=0)

    def _after(self, value: int, names: set[str]) -> int:
        """What the value becomes, while its one use is an operation of these kinds."""
        while len(users := self.graph.users[value]) == 1 and users[0].name in names:
            value = users[0].outputs[0]
        return value

    def _reordered(self, group: list[Slot]) -> Iterator[Choices]:
        ranks = product(*(range(min(len(self.pairing.options[slot]), 6)) for slot in group))
        for chosen in islice(ranks, _MOST_OPTIONS):
            if chosen != tuple(self.choices.get(slot, 0) for slot in group):
                yield self.choices | dict(zip(group, chosen, strict=True))

    def _unusual(self, upstream: list[Slot]) -> Iterator[Choices]:
        for slot in reversed(upstream):
            if slot.products and (pick := self.pairing.picks.get(slot)):
                result = self._after(slot.products[0][0].outputs[0], MOVES | {"add"})
                is_cut = any(op.name in _CUTS for op in self.graph.users[result])
                # Beside two layers with the same input, a split is a rotation and no fusion.
                peers = sum(bool(s.products) and s.parents == slot.parents for s in upstream)
                for other in _rearrangements(slot, pick, is_cut and peers < 3, self.sources):
                    yield self.choices | {slot: other}


def _siblings(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Groups of slots that nothing but values can tell apart."""
    groups = defaultdict(list)
    for slot in slots:
        if slot.leader is None:
            groups[slot.parents, slot.role, slot.matrix_shape or slot.shape].append(slot)
    return list(groups.values())


def _rearrangements(slot: Slot, pick: Pick, split: bool, sources: Sequence[Source]) -> list[Pick]:
    """Less usual layouts of a pick. `split` says that the port cuts the layer's output up."""
    source = pick.parts[0].source
    if pick.axes is not None or pick.bias or not slot.matrix_shape or source.matrix is None:
        return []
    rows, columns = slot.matrix_shape
    picks = []
    for count in (n for n in (3, 2) if split and columns % n == 0):
        if len(pick.parts) == 1 and pick.parts[0][1:] == (0, 1):
            shares = [Part(source, n / count, (n + 1) / count) for n in range(count)]
            picks += [replace(pick, parts=parts) for parts in permutations(shares)][1:]
        for heads in (n for n in range(2, 65) if columns // count % n == 0):
            picks += [replace(pick, columns=grid) for grid in ((count, heads), (heads, count))]
    if source.convolves:
        channels = source.stored.shape[1]  # outermost, in patches that are cut by hand
        if slot.products[0][0].name == "dot_general" and rows % channels == 0:
            picks.append(replace(pick, rows=(rows // channels, channels)))
        return picks
    for other in sources:  # the output is reshaped into an image
        if source.name in other.parents and other.convolves:
            assert other.step and other.step.data is not None
            channels = other.step.data.shape[1]
            if columns % channels == 0:
                picks.append(replace(pick, columns=(channels, columns // channels)))
    return picks
