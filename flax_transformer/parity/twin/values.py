"""The weights carry over, and every value and every gradient agrees."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Array, PRNGKeyArray

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.model import FastPaths
from flax_transformer.interop.twin import from_torch, to_torch, torch_path
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params, TensorMismatch
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.difference import highest_precision
from flax_transformer.parity.record import Call, Replace, record_flax, record_torch
from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin.subject import Subject, computing_in
from flax_transformer.parity.twin.tolerances import EXACT, TOLERANCES, measure
from flax_transformer.training.loss import mean_loss
from torch_reference.model import Transformer as Twin
from torch_reference.training import step as twin_step

Values = dict[str, np.ndarray]  # in the order of computing

SMOOTHING = TrainConfig().label_smoothing

# Values that no module returns are read where they enter one: the end of its path → their names.
ENTERING = {
    "attention.softmax": ("scores", "mask"),
    "attention.output": ("heads",),
    "feed_forward.dropout": ("activation",),
    "positions.norm": ("sum",),
    "positions.dropout": ("sum",),
}


def check_transfer(subject: Subject) -> Report:
    """The weights go to the twin and come back unchanged."""
    what = "weight, round trip"
    try:
        back = from_torch(subject.config, subject.twin("float32").state_dict())
    except TensorMismatch as mismatch:
        return Report([Check(mismatch.name, math.inf, EXACT, what, detail=str(mismatch))])
    sent, returned = (to_torch(subject.config, each) for each in (subject.weights("float32"), back))
    detail = "It holds NaN or infinity, so nothing that follows can be compared."
    checks = [
        measure(name, what, sent[name], returned[name], EXACT)
        if np.isfinite(sent[name]).all()
        else Check(name, math.inf, EXACT, what, detail=detail)
        for name in sent
    ]
    return Report(checks)


def check_values(subject: Subject, precision: str) -> Report:
    """Every module's output, and what lies between them, from the embeddings to the logits."""
    both = flax_values(subject, precision), torch_values(subject, subject.twin(precision))
    return Report(compare_places(*both, f"value, {precision}", precision))


def check_bf16(subject: Subject) -> Report:
    """Flax in bf16 against the twin in float32, with cuDNN's attention if training has it."""
    has_cudnn = detect().has_cudnn("bf16", subject.config.head_width)
    subject = dataclasses.replace(subject, fast=FastPaths("cudnn" if has_cudnn else None))
    ours = flax_values(subject, "bf16")["logits"]
    theirs = torch_values(subject, subject.twin("float32"))["logits"]
    return Report([measure("logits", "value, bf16", ours, theirs, TOLERANCES["logits", "bf16"])])


def check_gradients(subject: Subject, precision: str) -> Report:
    """The loss, then each parameter's gradient."""
    batch, twin_batch = subject.batches(subject.sample)
    with computing_in(precision):
        backward = quick_jit(_backward, 0)(*subject.flax(precision), batch)
        (loss, before_relu), gradients = jax.device_get(backward)
        twin = subject.twin(precision)
        with record_torch(twin, _sharing_gates(before_relu)) as calls:
            twin_loss = twin_step.mean_loss(twin, twin_batch, SMOOTHING)
        twin_loss.backward()
    limit = TOLERANCES["value", precision]
    checks = [measure("loss", f"value, {precision}", loss, twin_loss, limit)]

    # Nearest the loss first, since a fault in the backward pass spoils all that lies below it.
    first_use = {call.name: index for index, call in enumerate(calls) if call.index == 0}
    in_flax, limit = to_torch(subject.config, gradients), TOLERANCES["gradient", precision]
    names = sorted(in_flax, key=lambda name: first_use.get(name.rpartition(".")[0], len(calls)))
    for name in reversed(names):
        parameter = twin.get_parameter(name)
        in_torch = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        checks.append(measure(name, f"gradient, {precision}", in_flax[name], in_torch, limit))
    return Report(checks)


def flax_values(subject: Subject, precision: str, key: PRNGKeyArray | None = None) -> Values:
    """Dropout is on if given a key."""
    batch, _ = subject.batches(subject.sample)
    with computing_in(precision):
        calls = quick_jit(_forward, 0)(*subject.flax(precision), batch, key)
    return _places(jax.device_get(calls), subject.config)


def torch_values(subject: Subject, twin: Twin) -> Values:
    _, batch = subject.batches(subject.sample)
    with highest_precision(), torch.no_grad(), record_torch(twin) as calls:
        twin(batch.src, batch.tgt)
    return _places(calls, subject.config)


def compare_places(in_flax: Values, in_torch: Values, what: str, precision: str) -> list[Check]:
    checks, tolerance = [], TOLERANCES["value", precision]
    for place in in_torch | in_flax:
        if place in in_flax and place in in_torch:
            checks.append(measure(place, what, in_flax[place], in_torch[place], tolerance))
        else:
            detail = f"Only the {'Flax' if place in in_flax else 'PyTorch'} model computes it."
            checks.append(Check(place, math.inf, tolerance, what, detail=detail))
    return checks


def _place_of(call: Call) -> str:
    """A call's name on both sides. A tied table is called twice: for the source, then as `#2`."""
    name = torch_path(call.name) or "logits"
    return f"{name}#{call.index + 1}" if call.index else name


def _places(calls: Sequence[Call], config: ModelConfig) -> Values:
    entering = ENTERING if config.pre_norm else ENTERING | {"residual.norm": ("sum",)}
    places: Values = {}
    for call in calls:
        place = _place_of(call)
        names = next((names for end, names in entering.items() if place.endswith(end)), ())
        for name, value in zip(names, call.inputs, strict=False):
            places.setdefault(f"{place.rpartition('.')[0]}.{name}", value)
        places[place] = call.output
    return places


def _forward(model: Transformer, params: Params, batch: Batch, key: PRNGKeyArray | None) -> Any:
    rngs = None if key is None else {"dropout": key}
    with record_flax() as calls:
        model.apply({"params": params}, batch.src, batch.tgt, key is not None, rngs=rngs)
    return [call for call in calls if call.method == "__call__"]


def _backward(model: Transformer, params: Params, batch: Batch) -> Any:
    def loss_of(params: Params) -> tuple[Array, dict[str, Array]]:
        with record_flax() as calls:
            loss = mean_loss(model, params, batch, SMOOTHING)
        gated = [call for call in calls if feeds_relu(call, model.config)]
        return loss, {_place_of(call): call.output for call in gated}

    return jax.value_and_grad(loss_of, has_aux=True)(params)


def feeds_relu(call: Call, config: ModelConfig) -> bool:
    activated = "feed_forward.gate" if config.gated else "feed_forward.expand"
    return config.activation == "relu" and call.name.endswith(activated)


def _sharing_gates(before_relu: Mapping[str, np.ndarray]) -> Replace:
    """Give the twin Flax's value wherever the two lie on opposite sides of ReLU's kink.

    The values agreed a stage earlier, so such a pair is within rounding of 0. Yet one side would
    pass its whole gradient and the other none.
    """

    def share(call: Call, result: torch.Tensor) -> torch.Tensor:
        if call.name not in before_relu:
            return result
        theirs = torch.tensor(before_relu[call.name]).to(result)
        astride = (theirs > 0) != (result > 0)
        return torch.where(astride, theirs + (result - result.detach()), result)

    return share
