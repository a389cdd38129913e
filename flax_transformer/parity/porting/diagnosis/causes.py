"""Known causes of a difference, each as a hypothesis that can be tested.

Most tests give PyTorch the suspected fault and see whether it then agrees with the port. That works
however the port is written, with library layers or by hand.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from flax_transformer.parity.porting.arrays import masked, varies, visible
from flax_transformer.parity.porting.diagnosis.matching import VIEWS, Hypothesis, Segment
from flax_transformer.parity.porting.tracing.trace import Attention, Step
from flax_transformer.parity.record import to_numpy

DROPOUT = "dropout left on in the port; pass deterministic=True, or call .eval() on an NNX module"
_NEARBY = 12  # how many layers away the port may have taken a value from

_BUILT_IN = ("relu", "silu", "gelu", "softplus", "leaky_relu", "elu", "tanh", "sigmoid")
_ACTIVATIONS: dict[str, Any] = {name: getattr(functional, name) for name in _BUILT_IN} | {
    "gelu (tanh form)": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "none": torch.clone,
}
_GELU_FORMS = {
    "gelu (tanh form)": "the tanh approximation, PyTorch the exact erf; pass approximate=False",
    "gelu": "the exact erf, PyTorch the tanh approximation; pass approximate=True",
}
_POLARITY = (
    "a mask's polarity is inverted: the port hides what PyTorch keeps. True means 'attend' in "
    "Flax, but 'ignore' in nn.MultiheadAttention and masked_fill"
)


def faint_causes(segment: Segment) -> Iterator[Hypothesis]:
    """Causes whose effect can be smaller than the tolerance."""
    yield from _epsilons(segment)
    yield from (h for h in _activations(segment, segment.values_of(segment.steps)) if not h.confirm)


def all_causes(segment: Segment) -> Iterator[Hypothesis]:
    """Every hypothesis, those with the most particular cause first."""
    if patch := segment.port.run.without_dropout():
        yield Hypothesis(DROPOUT, patch=patch)
    yield from _epsilons(segment)
    for step in segment.suspects:
        yield from _layer_causes(step, segment)
    yield from _activations(segment, sorted(segment.matches))
    for attention in (a for a in segment.trace.attentions if a.softmax in segment.steps):
        yield from _inverted_masks(segment)
        yield from _weights(segment, attention)
        yield from _grouped_heads(segment, attention)
        yield from _rotations(segment, attention)
    yield from _missing_steps(segment)
    yield from _missing_transposes(segment)
    yield from _altered_values(segment)
    yield from _crossed_wires(segment)


def _setting(**settings: Any) -> Callable[..., Any]:
    return lambda func, *args, **kwargs: func(*args, **(kwargs | settings))


def _second(operand: Any) -> Callable[..., Any]:
    return lambda func, x, _, *args, **kwargs: func(x, operand, *args, **kwargs)


def _epsilons(segment: Segment) -> Iterator[Hypothesis]:
    """Try each small constant that the port adds in place of PyTorch's epsilon."""
    added = {float(f"{n:.7g}") for *_, n in segment.port.run.constant_operands(["add"])}
    for step in segment.steps:
        is_added = step.name == "add" and 0 < (step.number or 0) <= 1e-2
        own = step.number if is_added else step.kwargs.get("eps")
        for other in (n for n in sorted({0, *added}) if own and 0 <= n <= 0.1 and n != own):
            cause = f"epsilon is {other:g} in the port but {own:g} in PyTorch; set epsilon={own:g}"
            override = _second(other) if is_added else _setting(eps=other)
            yield Hypothesis(cause, {step.site: override})


def _activations(segment: Segment, starts: Iterable[int]) -> Iterator[Hypothesis]:
    """Know PyTorch's activation by its values, however it is written, and try the others."""
    trace = segment.trace
    ends = segment.values_of(step for step in segment.steps if step.name not in VIEWS)
    for start in (v for v in starts if v not in trace.weights and trace.shapes[v]):
        x, fed = trace.tensors[start].detach(), trace.descendants([start])
        some = x.flatten()[:256]
        curves = torch.stack([function(some) for function in _ACTIVATIONS.values()])
        for end in (v for v in ends if v in fed and trace.tensors[v].shape == x.shape):
            gaps = (curves - trace.tensors[end].flatten()[:256]).abs().amax(1)
            own = list(_ACTIVATIONS)[int(gaps.argmin())]
            if not gaps.min() <= 1e-7 * some.abs().max() < gaps[-1]:
                continue
            for name in (name for name in _ACTIVATIONS if name != own):
                cause = f"the activation is {name} in the port but {own} in PyTorch"
                hypothesis = segment.suppose(cause, {end: to_numpy(_ACTIVATIONS[name](x))})
                if {name, own} == _GELU_FORMS.keys():
                    cause = f"GELU's form: the port uses {_GELU_FORMS[name]}"
                    hypothesis = hypothesis._replace(cause=cause, confirm=False)
                yield hypothesis


def _layer_causes(step: Step, segment: Segment) -> Iterator[Hypothesis]:
    """The usual mistakes with each kind of layer."""
    trace, tries = segment.trace, {}
    if step.name in ("linear", "addmm") and len(trace.shapes[step.inputs[-1]]) <= 2:
        value = step.inputs[2 if step.name == "addmm" else 1]
        weight, name = trace[value], segment.subject(value)
        cause = f"a transposed weight: the port holds {name} with its inputs and outputs exchanged"
        if weight.shape == weight.T.shape:
            yield segment.suppose(cause, {value: weight.T}, step, confirm=False)
        cause = f"a transposed weight: {name} was reshaped to the port's shape, not transposed"
        reshaped = weight.reshape(weight.T.shape).T
        yield segment.suppose(cause, {value: reshaped}, step, confirm=False)
    elif step.name in ("conv1d", "conv2d", "conv3d"):
        name, own = segment.subject(step.inputs[1]), step.argument(4, "padding", 0)
        cause = f"a transposed weight: the port holds {name} with its height and width exchanged"
        tries[cause] = _second(step.args[1].mT)
        for op in (op for op in segment.port.run.graph.ops if op.name == "conv_general_dilated"):
            pads = [(int(low), int(high)) for low, high in op.params["padding"]]
            cause = f"convolution padding: the port pads by {pads}, where PyTorch has padding={own}"
            tries[cause] = partial(_padded, pads)
    elif step.name == "batch_norm" and step.kwargs.get("training") is False:
        cause = (
            "batch norm uses the batch's statistics in the port, but the running ones in "
            "PyTorch; pass use_running_average=True, or call .eval() on an NNX module"
        )
        tries[cause] = _setting(training=True)
    elif step.name == "layer_norm" and "eps" in step.kwargs:
        tries["the port's norm divides its variance by n - 1, not n"] = partial(_norm, True)
        tries["the port's norm is RMSNorm, and PyTorch's LayerNorm"] = partial(_norm, False)
    yield from (Hypothesis(cause, {step.site: override}) for cause, override in tries.items())


def _padded(pads: Sequence, func: Callable, x: Any, *args: Any) -> Any:
    weight, bias, stride, _, *rest = args
    flat = [pad for pair in reversed(pads) for pad in pair]
    return func(functional.pad(x, flat), weight, bias, stride, 0, *rest)


def _norm(centred: bool, func: Callable, x: Any, shape: Sequence[int], **kwargs: Any) -> Any:
    axes = tuple(range(-len(shape), 0))
    variance = x.var(axes, keepdim=True) if centred else x.square().mean(axes, keepdim=True)
    y = (x - x.mean(axes, keepdim=True) if centred else x) * (variance + kwargs["eps"]).rsqrt()
    y = y if kwargs["weight"] is None else y * kwargs["weight"]
    return y if kwargs["bias"] is None else y + kwargs["bias"]


def _altered_values(segment: Segment) -> Iterator[Hypothesis]:
    """Give PyTorch a value of the port's that is simply related to its own."""
    trace = segment.trace
    for value in segment.values_of(segment.suspects):
        expected, seen = trace[value], set()
        if not varies(expected) or (value in segment.matches and expected.size > 2**18):
            continue
        for actual in segment.candidates(value):
            text = _relation(actual, expected, segment.port.tolerance)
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


def _relation(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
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


def _missing_steps(segment: Segment) -> Iterator[Hypothesis]:
    """Let PyTorch leave out a term of a sum, or any other step."""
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
            if (number := step.number) and not terms and step.name in ("add", "mul", "div"):
                cause = f"the port lacks PyTorch's {step.name} of {subject(kept)} by {number:g}"
            elif step.name in ("add", "iadd") and len(terms) == 1:
                kind = "a residual connection" if kept in trace.descendants(terms) else "a term"
                cause = f"{kind} is missing: the port does not add {subject(*terms)} to "
                cause += subject(kept)
            yield segment.suppose(cause, {end: trace[kept]})


def _missing_transposes(segment: Segment) -> Iterator[Hypothesis]:
    trace, subject, groups = segment.trace, segment.subject, defaultdict(list)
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


def _crossed_wires(segment: Segment) -> Iterator[Hypothesis]:
    """Let PyTorch read another layer's output than it does."""
    trace, subject = segment.trace, segment.subject
    nearby = [*(layer.copy for layer in segment.earlier[::-1][:_NEARBY]), *trace.inputs]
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


def _inverted_masks(segment: Segment) -> Iterator[Hypothesis]:
    """Invert the port's masks: at all the places that apply one, then at each alone."""
    patch = {
        op: op.changing(0 if op.name == "select_n" else 1 - position, lambda mask: mask == 0)
        for op, position, number in segment.port.run.constant_operands(["select_n", "mul"])
        if number < -999  # a score this low stands for minus infinity
    }
    for part in [patch, *({op: change} for op, change in patch.items())]:
        yield Hypothesis(_POLARITY, patch=part)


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


def _rotations(segment: Segment, attention: Attention) -> Iterator[Hypothesis]:
    """Queries or keys that the port turns otherwise keep their lengths, but point elsewhere."""
    trace, found = segment.trace, defaultdict(dict)  # type: ignore[var-annotated]
    steps = set(trace.ancestors(attention.scores.inputs)) & set(segment.steps)
    for value in (v for v in segment.values_of(steps) if v not in segment.matches):
        is_heads = len(trace.shapes[value]) == 4 and trace.shapes[value][-1] % 2 == 0
        for actual in segment.candidates(value) if is_heads else ():
            if cause := _rotary_cause(actual, trace[value]):
                found[cause][value] = actual
    yield from (segment.suppose(cause, found[cause]) for cause in sorted(found))


def _rotary_cause(actual: np.ndarray, expected: np.ndarray) -> str | None:
    def same_lengths(shape: tuple[int, ...], axis: int) -> bool:
        mine, theirs = (x.reshape(*x.shape[:-1], *shape) ** 2 for x in (actual, expected))
        return np.allclose(mine.sum(axis), theirs.sum(axis), 2e-5, 0)

    if not same_lengths((-1,), -1) or not np.isclose(actual, expected).all(-1).any():
        return None  # the first position is never turned
    if same_lengths((2, -1), -2) or same_lengths((-1, 2), -1):
        return "the rotary base or direction: the port turns the pairs by other angles, or by none"
    return "the rotary layout (halves or neighbours) or width: the port pairs other features"
