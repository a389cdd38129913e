"""The trainer's step with dropout on, and on packed batches."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from flax_transformer.data.batches import Layout
from flax_transformer.data.packing import Shape, pack
from flax_transformer.fast.model import FastPaths
from flax_transformer.interop.twin import from_torch
from flax_transformer.parity.record import Call, record_torch
from flax_transformer.parity.report import Check
from flax_transformer.parity.twin import values
from flax_transformer.parity.twin.lockstep import RECIPE, STEPS, without_dropout
from flax_transformer.parity.twin.precision import computing_in
from flax_transformer.parity.twin.subject import PAIRS, Subject
from flax_transformer.parity.twin.tolerances import worst_of_each
from flax_transformer.parity.twin.trainers import Trainers, fast_step, optimised_step
from flax_transformer.training import step as flax_step
from torch_reference.model.dropout import Dropout

# Over 512 target slots, and an odd number, so that the loss cuts them into unequal chunks.
SHAPE = Shape(rows=13, source=32, target=41)
LATE = 0.9  # progress at which the rate is low enough to leave trained weights sound
MOST_NUDGES = 100
KINK_MARGIN = 1e-5  # a share of the largest input, and far above float32's rounding


def check_dropout(subject: Subject) -> list[Check]:
    """One step with dropout on, in which the twin drops what Flax dropped."""
    config = subject.config
    rates = {"dropout": config.dropout or 0.1, "inner_dropout": config.inner_dropout or None}
    subject = subject.with_settings(**rates)
    with computing_in("float64"):
        trainers = Trainers(subject, RECIPE, "float64", "dropout")
        in_flax = values.flax_values(subject, "float64", flax_step.step_key(trainers.state))
        for name, module in trainers.twin.named_modules():
            if isinstance(module, Dropout) and name in in_flax:
                # A kept 0 looks dropped, but either way it passes nothing on and nothing back.
                module.keep_mask = partial(_replay, in_flax[name] != 0)  # type: ignore[method-assign]
        in_torch = values.torch_values(subject, trainers.twin.train())
        checks = values.compare_places(in_flax, in_torch, "value, dropout", "float64")
        trainers.step(subject.sample(), LATE)
        return checks + trainers.check_metrics() + trainers.check_tensors()


def check_fast_paths(subject: Subject) -> list[Check]:
    """Fused attention and rematerialisation. That kernel's softmax is float32 at best."""
    return check_packed(replace(subject, fast=FastPaths("xla", remat=True)), "float32")


def check_packed(subject: Subject, precision: str) -> list[Check]:
    """The step that training compiles, on packed rows; the twin pads the same pairs."""
    lengths = np.array([(len(source), len(labels)) for source, labels in subject.pairs[:PAIRS]])
    source, target = np.maximum(lengths.max(0), SHAPE[1:]).tolist()
    # The last row stays empty, as at the end of an epoch.
    rows = pack(lengths, source, target)[: SHAPE.rows - 1]
    layout = Layout(rows, SHAPE._replace(source=source, target=target))
    fused = subject.fast is not None and subject.fast.kernel is not None
    subject = replace(without_dropout(subject), fast=subject.fast or FastPaths())
    if precision == "float32" and subject.config.activation == "relu":
        subject = _clear_of_kinks(subject, layout)
    checks: list[Check] = []
    with computing_in(precision):
        train_step = optimised_step if precision == "float32" and not fused else fast_step
        label = f"{'fused' if fused else 'packed'} {precision}"
        recipe = replace(RECIPE, optimizer="muon")  # train's default; earlier stages take AdamW
        trainers = Trainers(subject, recipe, precision, label, train_step)
        for step in range(2 if precision == "float64" else 1):
            trainers.step(layout, LATE + step / STEPS)
            checks += trainers.check_metrics() + trainers.check_tensors()
            if not all(check.ok for check in checks):
                break
    return worst_of_each(checks)


def _replay(mask: np.ndarray, x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(mask, device=x.device)


def _clear_of_kinks(subject: Subject, layout: Layout) -> Subject:
    """Nudge a few units' weights, until no ReLU's input in this batch is within rounding of 0.

    The compiled step shows nothing of its inside, so its gates cannot be shared with the twin.
    """
    twin, (_, batch) = subject.twin("float64"), subject.batches(layout)

    def shift(call: Call, result: torch.Tensor) -> torch.Tensor:
        if not values.feeds_relu(call, subject.config):
            return result
        ids = batch.src if call.name.startswith("encoder") else batch.labels
        linear: Any = twin.get_submodule(call.name)
        x, real = torch.tensor(call.inputs[0]).to(result), ids != subject.config.pad_id
        margin = KINK_MARGIN * result[real].abs().max()
        raising = x[real] / x[real].square().sum(-1, keepdim=True)  # each token's own input by 1
        for _ in range(MOST_NUDGES):
            if not (near := linear.forward(x[real]).abs() < margin).any():
                break
            linear.weight += 2 * margin * near.T.to(x) @ raising
        return linear.forward(x)

    with torch.no_grad(), record_torch(twin, shift):
        twin(batch.src, batch.tgt)
    return replace(subject, params=from_torch(subject.config, twin.state_dict()))
