"""Layer normalisation, and its cheaper form."""

import torch
from torch import Tensor, nn

from ..config import ModelConfig


class LayerNorm(nn.Module):
    """(x − mean) / √(variance + eps) · weight + bias, over each token's features."""

    def __init__(self, embed_dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(embed_dim))
        self.bias = nn.Parameter(torch.zeros(embed_dim))

    def forward(self, x: Tensor) -> Tensor:  # [..., embed]
        wide = at_least_float32(x)
        centred = wide - wide.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return (centred * torch.rsqrt(variance + self.eps) * self.weight + self.bias).to(x.dtype)


class RMSNorm(nn.Module):
    """x / √(mean(x²) + eps) · weight: a layer norm with no mean and no bias."""

    def __init__(self, embed_dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(embed_dim))

    def forward(self, x: Tensor) -> Tensor:  # [..., embed]
        wide = at_least_float32(x)
        mean_square = wide.square().mean(-1, keepdim=True)
        return (wide * torch.rsqrt(mean_square + self.eps) * self.weight).to(x.dtype)


def make_norm(config: ModelConfig) -> nn.Module:
    """Every norm of the tokens' vectors is made here."""
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.embed_dim, config.norm_eps)


def at_least_float32(x: Tensor) -> Tensor:
    """Sums over many terms lose too much in bf16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
