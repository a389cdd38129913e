"""Muon (Jordan et al. 2024): step each matrix along its momentum, made nearly orthogonal."""

import math

import torch
from torch import Tensor, nn

from ..config import TrainConfig

ITERATIONS = 3  # the usual five cost a small model on a CPU too large a share of its step
QUINTIC = (3.4445, -4.7750, 2.0315)
ADAM_RMS = 0.2  # the usual size of Adam's steps; matching it lets one rate serve both
EMBEDDING_BOOST = 2  # a row of a table gets a gradient only now and then


def orthogonalize(x: Tensor) -> Tensor:
    """Move each singular value s towards 1 by repeating s ← a·s + b·s³ + c·s⁵ (Newton-Schulz)."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T).T
    a, b, c = QUINTIC
    x = x / (x.norm() + 1e-12)
    x = x / ((x @ x.T).norm() + 1e-12).sqrt()  # a tighter bound on the largest s
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Muon for the weights of linear layers, and AdamW for everything else."""

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        super().__init__(model.parameters(), {"lr": config.lr})
        self.config = config
        self.matrices = {each.weight for each in model.modules() if isinstance(each, nn.Linear)}
        self.tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            direction = self.direction(weight, weight.grad)
            weight -= group["lr"] * (direction + self.config.weight_decay * weight)

    def direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        beta1, beta2 = self.config.beta1, self.config.beta2
        state = self.state[weight]
        count = state["step"] = int(state.get("step", 0)) + 1
        first = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * gradient
        second = state["exp_avg_sq"] = (
            beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * gradient**2
        )
        if weight in self.matrices:
            nesterov = beta1 * first + (1 - beta1) * gradient
            return ADAM_RMS * math.sqrt(max(weight.shape)) * orthogonalize(nesterov)
        first, second = first / (1 - beta1**count), second / (1 - beta2**count)
        boost = EMBEDDING_BOOST if weight in self.tables else 1
        return boost * first / (second.sqrt() + self.config.adam_eps)
