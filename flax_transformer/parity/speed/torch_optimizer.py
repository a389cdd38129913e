"""The twin's optimizers in few kernels: fused AdamW, and Muon on stacks of matrices."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from flax_transformer.config import TrainConfig
from torch_reference.training.muon import ADAM_RMS, EMBEDDING_BOOST, ITERATIONS, QUINTIC


class TunedOptimizer:
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self.config, self.parameters = config, list(model.parameters())
        self.muon_dtype = torch.float32
        owners = {each: owner for owner in model.modules() for each in owner.parameters(False)}
        stacks: dict[torch.Size, list[Tensor]] = defaultdict(list)
        by_boost: dict[int, list[Tensor]] = defaultdict(list)
        for weight, owner in owners.items():
            if config.optimizer != "muon":
                by_boost[1].append(weight)
            elif isinstance(owner, nn.Linear) and weight is owner.weight:
                stacks[weight.shape].append(weight)
            else:
                by_boost[EMBEDDING_BOOST if isinstance(owner, nn.Embedding) else 1].append(weight)
        # Each stack of matrices of one shape, with its momentum.
        self.stacks = [(it, torch.zeros_like(torch.stack(it))) for it in stacks.values()]
        # AdamW multiplies the decay by a group's rate, but the boost must leave the decay alone.
        groups = [
            {"params": weights, "boost": boost, "weight_decay": config.weight_decay / boost}
            for boost, weights in by_boost.items()
        ]
        betas = config.beta1, config.beta2
        self.adamw = torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        config = self.config
        if config.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, config.clip_norm, foreach=True)
        for group in self.adamw.param_groups:
            group["lr"] = rate * group["boost"]
        self.adamw.step()
        for weights, momentum in self.stacks:
            gradients = torch.stack([each.grad for each in weights])  # type: ignore[misc]
            momentum.lerp_(gradients, 1 - config.beta1)
            nesterov = gradients.lerp_(momentum, config.beta1)
            directions = orthogonalize(nesterov.to(self.muon_dtype)).float().contiguous()
            size = ADAM_RMS * math.sqrt(max(weights[0].shape))
            torch._foreach_mul_(weights, 1 - rate * config.weight_decay)
            torch._foreach_add_(weights, directions.unbind(), alpha=-rate * size)


def orthogonalize(x: Tensor) -> Tensor:  # [matrices, rows, columns]
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    a, b, c = QUINTIC
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for iteration in range(ITERATIONS):
        gram = x @ x.mT
        if iteration == 0:
            bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-12
            x, gram = x / bound.sqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
