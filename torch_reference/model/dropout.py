"""Dropout, with its random mask drawn apart so that a comparison can replay another."""

import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    """Zero each value with probability `rate`, and scale the rest to keep the mean."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        return torch.where(self.keep_mask(x), x / (1 - self.rate), 0)

    def keep_mask(self, x: Tensor) -> Tensor:
        return torch.rand(x.shape, device=x.device) >= self.rate
