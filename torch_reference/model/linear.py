"""The affine map that every projection uses."""

from torch import nn


class Linear(nn.Linear):
    """x·weightᵀ + bias. PyTorch stores the transpose of Flax's kernel."""

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
