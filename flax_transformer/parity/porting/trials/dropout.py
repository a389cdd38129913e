"""Give PyTorch the very dropout masks that the port draws."""

import math
from typing import NamedTuple

import jax
import numpy as np

from flax_transformer.parity.porting.arrays import best_order, distance, reorder, unit
from flax_transformer.parity.porting.tracing.graph import Run, is_inexact
from flax_transformer.parity.porting.tracing.original import ROOT, without_dropout
from flax_transformer.parity.porting.tracing.port import SEEDS, Port, is_function
from flax_transformer.parity.porting.tracing.trace import Dropout
from flax_transformer.parity.report import Check

_ROUNDING = 1e-6


class Draw(NamedTuple):
    """One random mask of the port's."""

    mask: np.ndarray
    share: float  # the chance that an entry of it is true
    dropped: np.ndarray  # the first activation that it is applied to, afterwards


class SharedDropout:
    """Hands each of the port's masks to one of PyTorch's dropouts.

    A poor choice of mask can only make the outputs differ, so it cannot pass a wrong port.
    """

    def __init__(self, run: Run, port: Port, training: bool) -> None:
        self.free, self.key_fault = _draws(run, port) if training else ([], None)
        self.masks: list[np.ndarray] = []
        self.pairs: list[tuple[Dropout, Draw | None]] = []
        self.misplaced: list[int] = []  # the dropouts whose input the port does not drop

    def draw(self, request: Dropout) -> np.ndarray:
        if request.number == len(self.masks):
            self.masks.append(self._choose(request))
        return self.masks[request.number]

    def _choose(self, request: Dropout) -> np.ndarray:
        data, size = request.data, math.prod(request.shape)
        ranked = []
        draw: Draw | None
        for n, draw in enumerate(self.free):
            if draw.dropped.size == data.size:
                order = best_order(data, draw.dropped)
                arranged = reorder(data, draw.dropped, order)
                kept = (draw.dropped != 0) & (arranged != 0)
                gap = distance(unit(arranged[kept]), unit(draw.dropped[kept]))
                ranked.append((round(gap, 3), n))
            elif draw.mask.size == size:
                ranked.append((np.inf, n))
        gap, n = min(ranked, default=(np.inf, -1))
        draw = self.free.pop(n) if ranked else None
        self.pairs.append((request, draw))
        if gap > 0:
            self.misplaced.append(request.number)
        if draw is None or draw.mask.size != size:
            return without_dropout(request)
        mask = draw.mask
        if gap < np.inf and _spreads(draw):
            entries = np.arange(data.size).reshape(data.shape)
            entries = reorder(entries, draw.dropped, best_order(data, draw.dropped))
            spread = np.empty(data.shape, bool)
            spread.flat[entries] = np.broadcast_to(mask, entries.shape)
            mask = spread[tuple(map(slice, request.shape))]
        mask = mask.reshape(request.shape)
        return ~mask if _zeroes(draw) else mask

    def checks(self, names: list[str]) -> list[Check]:
        """Masks that agree in number, in size and in rate, and that are drawn independently."""
        for request, draw in self.pairs:
            name, rate, size = names[request.number], request.rate, math.prod(request.shape)
            if draw is None:
                request = self.pairs[self.misplaced[0]][0]
                return _failure(names[request.number], _rates(0, request.rate))
            own = draw.share if _zeroes(draw) else 1 - draw.share
            if abs(own - rate) > _ROUNDING:
                return _failure(name, _rates(own, rate))
            if draw.mask.size != size:
                cause = (
                    f"the port draws a dropout mask of shape {list(draw.mask.shape)} and PyTorch "
                    f"one of {list(request.shape)}; Flax's attention shares its mask over the "
                    "batch and the heads unless it has broadcast_dropout=False"
                )
                return _failure(name, cause, "dropout mask")
        if self.free:
            return _failure(ROOT, _rates(1 - self.free[0].share, 0))
        if self.key_fault:
            return _failure(ROOT, self.key_fault, "dropout mask")
        return [Check(ROOT, 0, _ROUNDING, "dropout masks")] if self.pairs else []


def _spreads(draw: Draw) -> bool:
    """Whether the mask is applied in the shape in which it is drawn."""
    lengths = zip(draw.mask.shape[::-1], draw.dropped.shape[::-1], strict=False)
    return draw.mask.ndim <= draw.dropped.ndim and all(own in (1, other) for own, other in lengths)


def _zeroes(draw: Draw) -> bool:
    """Whether the mask marks the entries to drop, and not those to keep."""
    is_alive = draw.dropped != 0
    return _spreads(draw) and is_alive.any() and not (draw.mask & is_alive).any()


def _rates(port: float, original: float) -> str:
    return f"the dropout rate is {port:.4g} in the port but {original:.4g} in PyTorch"


def _failure(name: str, cause: str, what: str = "dropout rate") -> list[Check]:
    return [Check(name, math.inf, _ROUNDING, what, cause)]


def _draws(run: Run, port: Port) -> tuple[list[Draw], str | None]:
    """Each comparison of uniform numbers with a constant, and what is wrong with their keys."""
    graph = run.graph
    arguments = zip(graph.variables + graph.inputs, port.leaves + port.inputs, strict=True)
    data = graph.descendants(value for value, array in arguments if is_inexact(array))
    random, needed = graph.random_values - data, set(graph.ancestors(graph.outputs))
    draws: list[Draw] = []
    used: list[int] = []
    for op, _, limit in run.constant_operands(["lt", "le", "gt", "ge"]):
        is_test = op in needed and op.inputs[0] in random and 0 < limit < 1
        if is_test and (dropped := graph.descendants(op.outputs) & data):
            share = limit if op.name in ("lt", "le") else 1 - limit
            draws.append(Draw(run[op.outputs[0]], share, run[min(dropped)]))
            used += op.outputs
    keys = [op.inputs[0] for op in graph.ancestors(used) if op.name == "random_bits"]
    rows = [bytes(row) for v in keys for row in np.asarray(jax.random.key_data(run[v].ravel()))]
    if len(set(rows)) < len(rows):
        return draws, "the port draws two masks from one random key"
    seeds = [op.inputs[0] for op in graph.ops if op.name == "random_seed"]
    given = graph.variables + graph.inputs + [value for value in seeds if run[value] in SEEDS]
    if not is_function(port.module) and not graph.descendants(given).issuperset(keys):
        return draws, "the port makes a fixed random key, so it drops the same entries at each step"
    return draws, None
