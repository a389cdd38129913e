"""Known causes of a difference, each as a hypothesis that can be tested.

Most tests give PyTorch the suspected fault and see whether it then agrees with the port. That works
however the port is written, with library layers or by hand.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from flax_transformer.parity.porting.diagnosis.attention import attention_causes
from flax_transformer.parity.porting.diagnosis.segment import VIEWS, Hypothesis, Segment
from flax_transformer.parity.porting.diagnosis.wiring import (
    altered_values,
    crossed_wires,
    missing_steps,
)
from flax_transformer.parity.porting.tracing.patches import constant_operands, dropout_patch
from flax_transformer.parity.porting.tracing.trace import Step
from flax_transformer.parity.record import to_numpy

DROPOUT = "dropout left on in the port; pass deterministic=True, or call .eval() on an NNX module"

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu (tanh form)": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softplus": functional.softplus,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "none": torch.clone,
}
_GELU_FORMS = {
    "gelu (tanh form)": "the tanh approximation, PyTorch the exact erf; pass approximate=False",
    "gelu": "the exact erf, PyTorch the tanh approximation; pass approximate=True",
}


def faint_causes(segment: Segment) -> Iterator[Hypothesis]:
    """Causes whose effect can be smaller than the tolerance."""
    yield from _epsilons(segment)
    yield from (h for h in _activations(segment, segment.values_of(segment.steps)) if not h.confirm)


def all_causes(segment: Segment) -> Iterator[Hypothesis]:
    """Every hypothesis, those with the most particular cause first."""
    if patch := dropout_patch(segment.port.run):
        yield Hypothesis(DROPOUT, patch=patch)
    yield from _epsilons(segment)
    for step in segment.suspects:
        yield from _layer_causes(step, segment)
    yield from _activations(segment, sorted(segment.matches))
    yield from attention_causes(segment)
    yield from missing_steps(segment)
    yield from altered_values(segment)
    yield from crossed_wires(segment)


def _setting(**settings: Any) -> Callable[..., Any]:
    return lambda func, *args, **kwargs: func(*args, **(kwargs | settings))


def _second(operand: Any) -> Callable[..., Any]:
    return lambda func, x, _, *args, **kwargs: func(x, operand, *args, **kwargs)


def _epsilons(segment: Segment) -> Iterator[Hypothesis]:
    """Try each small constant that the port adds in place of PyTorch's epsilon."""
    run = segment.port.run
    added = {float(f"{n:.7g}") for *_, n in constant_operands(run, run.graph.ops, ["add"])}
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
