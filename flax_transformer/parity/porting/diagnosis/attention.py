"""Causes inside attention, read from the queries, keys, values and weights of both sides."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flax_transformer.parity.porting.diagnosis.segment import Hypothesis, Segment
from flax_transformer.parity.porting.tracing.masks import masked
from flax_transformer.parity.porting.tracing.patches import mask_patches
from flax_transformer.parity.porting.tracing.trace import Attention

_POLARITY = (
    "a mask's polarity is inverted: the port hides what PyTorch keeps. True means 'attend' in "
    "Flax, but 'ignore' in nn.MultiheadAttention and masked_fill"
)


def attention_causes(segment: Segment) -> Iterator[Hypothesis]:
    for attention in segment.trace.attentions:
        if attention.softmax in segment.steps:
            yield from (Hypothesis(_POLARITY, patch=p) for p in mask_patches(segment.port.run))
            yield from _weights(segment, attention)
            yield from _grouped_heads(segment, attention)
            yield from _rotations(segment, attention)


def _weights(segment: Segment, attention: Attention) -> Iterator[Hypothesis]:
    """The port's weights come from the same scores, but with another mask or another scale."""
    trace, value = segment.trace, attention.softmax.outputs[0]
    expected, shown = trace[value], ~masked(trace[attention.softmax.inputs[0]])
    for actual in segment.candidates(value):
        actual = np.nan_to_num(actual).clip(-2, 2)
        sums = actual.sum(-1, keepdims=True)
        if (actual < 0).any() or (np.minimum(sums, abs(sums - 1)) > 1e-2).any():
            continue
        # A query that sees no key spreads its weight evenly, or gives none.
        sighted = shown.any(-1, keepdims=True) & (np.ptp(actual, axis=-1, keepdims=True) > 0)
        extra = sighted & ~shown & (actual > 0)
        lost = sighted & (expected > 1e-20) & (actual == 0)
        # The logarithms of the weights are the scores, up to one number for each query.
        both = sighted & (expected > 0) & (actual > 0)
        mine, theirs = (np.log(np.where(both, weights, 1)) for weights in (actual, expected))
        counts = both.sum(-1, keepdims=True).clip(1)
        mine, theirs = (both * (x - x.sum(-1, keepdims=True) / counts) for x in (mine, theirs))
        factor = (mine * theirs).sum() / ((theirs**2).sum() or 1)
        if np.abs(mine - factor * theirs).max() > 1e-3 * np.abs(mine).max():
            continue
        causes = []
        if extra.any():
            text = "a mask is missing or too weak: the port attends to what PyTorch hides"
            causes.append(f"{text}, namely {_which(extra, ~shown)}")
        if lost.any():
            text = "the port's mask hides positions that PyTorch attends to"
            causes.append(f"{text}, namely {_which(lost, ~sighted | (actual == 0))}")
        if factor > 0 and abs(factor - 1) > 1e-4:
            causes.append(f"attention's scale: the port's scores are PyTorch's times {factor:.4g}")
        if causes:
            yield segment.suppose("; ".join(causes), {value: actual})


def _which(entries: np.ndarray, hidden: np.ndarray) -> str:
    """Name some of the entries that a mask hides."""
    unseen = hidden.all(-2, keepdims=True)
    padding = unseen & ~unseen.all(0)  # hidden from every query, but only in some rows
    queries, keys = np.indices(entries.shape[-2:])
    back = np.broadcast_to(queries - keys, entries.shape)[entries & ~padding]
    window = back[back > 0].min(initial=keys.size)
    kinds = {
        "the padding": (entries & padding).any(),
        "later positions, which a causal mask hides": (back < 0).any(),
        "the query's own position": (back == 0).any(),
        f"keys outside a sliding window of {window}": (back > 0).any(),
    }
    return " and ".join(kind for kind, is_among in kinds.items() if is_among)


def _grouped_heads(segment: Segment, attention: Attention) -> Iterator[Hypothesis]:
    arrays = {v: segment.trace[v] for v in (attention.scores.inputs[-1], attention.mix.inputs[-1])}
    if any(array.ndim != 4 for array in arrays.values()):
        return
    keys = arrays[attention.scores.inputs[-1]]
    heads, groups = keys.shape[1], np.unique(keys, axis=1).shape[1]
    if 1 < groups < heads:
        tiled = np.arange(heads) % groups * (heads // groups)
        cause = "the order of grouped heads: the port tiles the keys and values, PyTorch repeats"
        arrays = {value: array[:, tiled] for value, array in arrays.items()}
        yield segment.suppose(cause, arrays, attention.scores, attention.mix)


class Rotation(NamedTuple):
    """Rotary positions turn each pair of features by position × frequency."""

    layout: str
    frequencies: np.ndarray


def _rotations(segment: Segment, attention: Attention) -> Iterator[Hypothesis]:
    """Find the values that PyTorch gets by turning an earlier one, and see how the port turns."""
    trace, found = segment.trace, defaultdict(dict)  # type: ignore[var-annotated]

    def upstream(value: int) -> list[int]:
        return segment.values_of(set(trace.ancestors([value])) & set(segment.steps))

    for value in {v for operand in attention.scores.inputs for v in upstream(operand)}:
        if value in segment.matches or len(trace.shapes[value]) != 4:
            continue
        alike = (v for v in upstream(value) if trace.shapes[v] == trace.shapes[value])
        start = trace[next(alike, value)]
        for axis in (2, 1):
            if own := _fit(start, trace[value], axis):
                for actual in segment.candidates(value):
                    if other := _fit(start, actual, axis):
                        found[_rotary_cause(other, own)].setdefault(value, actual)
                missing = "the port leaves out the rotary positions of the queries or the keys"
                found[missing][value] = start
    yield from (segment.suppose(cause, arrays) for cause, arrays in found.items())


def _fit(start: np.ndarray, end: np.ndarray, axis: int) -> Rotation | None:
    """The rotation that gives `end`, if there is one with its positions along this axis."""
    start, end = np.moveaxis(start, axis, 2), np.moveaxis(end, axis, 2)
    half = start.shape[-1] // 2
    layouts = {
        "halves": (slice(half), slice(half, 2 * half)),
        "interleaved neighbours": (slice(0, 2 * half, 2), slice(1, 2 * half, 2)),
    }
    for layout, (a, b) in layouts.items() if start.shape[2] > 1 else ():
        before, after = (x[..., a] + 1j * x[..., b] for x in (start, end))
        turns = np.exp(1j * np.angle((after * before.conj()).sum(1, keepdims=True)))
        frequencies = np.angle(turns[0, 0, -1] / turns[0, 0, -2])
        if frequencies.any() and np.abs(before * turns - after).max() < 1e-5 * np.abs(start).max():
            return Rotation(layout, frequencies) if np.abs(frequencies).max() > 1e-3 else None
    return None


def _rotary_cause(port: Rotation, own: Rotation) -> str:
    if port.layout != own.layout:
        return f"the rotary layout: the port pairs {port.layout}, and PyTorch {own.layout}"
    mine, theirs = port.frequencies, own.frequencies
    widths = [2 * np.count_nonzero(np.abs(f) > 1e-12) for f in (mine, theirs)]
    if widths[0] != widths[1]:
        return "the rotary width: the port turns {} features, PyTorch {}".format(*widths)
    if np.allclose(mine, theirs, 1e-3, 1e-6):
        return "the rotary positions: the port numbers the tokens differently"
    if len(mine) > 1 and math.isclose(mine[0], theirs[0], rel_tol=1e-3) and mine[0] * mine[1] > 0:
        # Pair i has the frequency base^(-2i/width).
        port_base, own_base = (float(f"{(f[0] / f[1]) ** len(f):.3g}") for f in (mine, theirs))
        return f"the rotary base is {port_base:.10g} in the port but {own_base:.10g} in PyTorch"
    return f"the rotary frequencies: the port's first is PyTorch's times {mine[0] / theirs[0]:.3g}"
