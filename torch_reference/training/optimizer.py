"""Clipping, AdamW and Muon."""

import torch
from torch import Tensor, nn

from ..config import TrainConfig
from .muon import Muon


def adamw(model: nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """Every weight decays, biases and norms too. Each training step sets the rate."""
    betas = config.beta1, config.beta2
    return torch.optim.AdamW(
        model.parameters(), config.lr, betas, config.adam_eps, config.weight_decay
    )


def make_optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    """Both optimizers keep the same state: Adam's moments."""
    return adamw(model, config) if config.optimizer == "adamw" else Muon(model, config)


def clip_gradients(gradients: list[Tensor], limit: float) -> Tensor:
    """Scale in place by limit / max(norm, limit); a limit of 0 means none. Returns the norm before.

    `clip_grad_norm_` differs: it divides by norm + 1e-6.
    """
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    if limit:
        factor = limit / norm.clamp(min=limit)
        for gradient in gradients:
            gradient.mul_(factor)
    return norm
