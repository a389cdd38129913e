"""General causes: one value is altered in a simple way, or a connection is."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from flax_transformer.parity.porting.diagnosis.matching import varies
from flax_transformer.parity.porting.diagnosis.segment import VIEWS, Hypothesis, Segment
from flax_transformer.parity.porting.tracing.masks import masked, visible

_NEARBY = 12  # how many layers away the port may have taken a value from


def altered_values(segment: Segment) -> Iterator[Hypothesis]:
    """Give PyTorch a value of the port's that is simply related to its own."""
    trace = segment.trace
    for value in segment.values_of(segment.suspects):
        expected, seen = trace[value], set()
        if not varies(expected) or (value in segment.matches and expected.size > 2**18):
            continue
        for actual in segment.candidates(value):
            text = relation(actual, expected, segment.port.tolerance)
            if text and text not in seen:
                seen.add(text)
                cause = f"in the port, {segment.subject(value)} is PyTorch's {text}"
                yield segment.suppose(cause, {value: np.where(masked(expected), expected, actual)})
    for step in (step for step in segment.suspects if step.name == "embedding"):
        ids, table = step.inputs[:2]
        for move in (-1, 1, -2, 2) if trace[ids].dtype.kind == "i" else ():
            cause = f"the port reads {segment.subject(table)} at indices off by {move:+}"
            moved = (trace[ids] + move).clip(0, len(trace[table]) - 1)
            yield segment.suppose(cause, {ids: moved}, step, confirm=False)


def relation(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """Words for the factor, the offset or the permutation that turns `expected` into `actual`."""
    shown = ~masked(actual) & ~masked(expected)
    actual, expected = (visible(array) * shown for array in (actual, expected))
    gap = np.abs(actual - expected).max()
    if gap <= tolerance * np.abs(expected).max() or shown.sum() < 3 or not varies(actual[shown]):
        return None
    # A relation must explain nearly all of the difference, however small that is.
    allowed = min(tolerance * np.abs(actual).max(), gap / 30)

    def fits(array: np.ndarray, wanted: np.ndarray = actual) -> bool:
        return bool(np.abs((array - wanted) * shown).max() <= allowed)

    factor = (actual * expected).sum() / ((expected**2).sum() or 1)
    if fits(expected * factor):
        return f"times {factor:.4g}"
    if fits(expected + (offset := (actual - expected)[shown].mean())):
        return f"plus {offset:.4g}"
    if fits(expected - expected.mean(-1, keepdims=True)):
        return "less its mean, as in LayerNorm but not RMSNorm"
    for axis in range(actual.ndim):
        if fits(np.sort(actual, axis), np.sort(expected, axis)):
            return f"in another order along axis {axis}"
    return None


def missing_steps(segment: Segment) -> Iterator[Hypothesis]:
    """Let PyTorch leave out a term of a sum, a transpose or any other step."""
    trace, subject = segment.trace, segment.subject
    floats = segment.values_of(segment.suspects)
    starts = [v for v in floats if v in segment.matches and v not in trace.weights]
    for step in (s for s in segment.suspects if s.outputs[0] in floats and s.name not in VIEWS):
        end = step.outputs[0]
        for kept in dict.fromkeys([*(v for v in step.inputs if v in floats), *starts]):
            if trace.shapes[kept] != trace.shapes[end] or end not in trace.descendants([kept]):
                continue
            cause = f"a step is missing: the port goes on with {subject(kept)}, PyTorch with "
            cause += subject(end)
            terms = set(step.inputs) - {kept}
            if step.number and not terms and step.name in ("add", "mul", "div"):
                cause = (
                    f"the port lacks PyTorch's {step.name} of {subject(kept)} by {step.number:g}"
                )
            elif step.name in ("add", "iadd") and len(terms) == 1:
                kind = "a residual connection" if kept in trace.descendants(terms) else "a term"
                cause = f"{kind} is missing: the port does not add {subject(*terms)} to "
                cause += subject(kept)
            yield segment.suppose(cause, {end: trace[kept]})

    groups = defaultdict(list)
    for step in (s for s in segment.steps if s.name in ("transpose", "permute")):
        # One step alone, those that split queries, keys and values, and those with the merge too.
        for key in (step.index, (step.args[1:], trace.depths[step.outputs[0]]), step.args[1:]):
            groups[repr(key)].append(step)
    for steps in sorted(dict.fromkeys(map(tuple, groups.values())), key=len):
        subjects = " and ".join(subject(step.inputs[0]) for step in steps)
        cause = f"a transpose is missing: the port only reshapes {subjects}"
        yield Hypothesis(cause, {step.site: _reshaping for step in steps}, confirm=True)


def _reshaping(func: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.reshape(func(x, *args, **kwargs).shape)


def crossed_wires(segment: Segment) -> Iterator[Hypothesis]:
    """Let PyTorch read another layer's output than it does."""
    trace, subject = segment.trace, segment.subject
    earlier = segment.layers[: segment.layers.index(segment.layer)][-_NEARBY:]
    nearby = [*(layer.copy for layer in reversed(earlier)), *trace.inputs]
    read = {value for step in segment.steps for value in step.inputs}
    for own, other in product([value for value in nearby if value in read], nearby):
        if trace.shapes[own] != trace.shapes[other] or np.allclose(trace[own], trace[other]):
            continue
        cause = f"the port exchanges {subject(other)} and {subject(own)}"
        yield segment.suppose(cause, {own: trace[other], other: trace[own]})
        for step in (s for s in segment.steps if own in s.inputs and other < s.outputs[0]):
            reader = f"PyTorch's {step.name} at {step.line}"
            cause = f"the port reads {subject(other)} where {reader} reads {subject(own)}"
            yield segment.suppose(cause, {own: trace[other]}, step)
