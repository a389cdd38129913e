"""One optimizer step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import TrainConfig
from ..model import Transformer
from .batches import Batch
from .loss import summed_loss
from .optimizer import clip_gradients
from .schedule import learning_rate


class StepMetrics(NamedTuple):
    loss: float
    lr: float
    grad_norm: float


def mean_loss(model: Transformer, batch: Batch, smoothing: float) -> Tensor:
    """The mean over the batch's real target tokens."""
    real = batch.labels != model.config.pad_id
    logits = model(batch.src, batch.tgt)[..., : model.config.num_outputs]
    loss = summed_loss(logits, batch.labels, real, smoothing)
    return loss / real.sum().clamp(min=1)


def train_step(
    model: Transformer,
    config: TrainConfig,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    progress: float,
) -> StepMetrics:
    """Update `model` in place. Step n of N, counted from 0, has `progress` n / N."""
    model.train()
    optimizer.zero_grad()
    loss = mean_loss(model, batch, config.label_smoothing)
    loss.backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    norm = clip_gradients(gradients, config.clip_norm)
    rate = learning_rate(progress, config)
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    return StepMetrics(loss.item(), rate, norm.item())
