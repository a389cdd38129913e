"""The network that each token passes through alone."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from .dropout import Dropout
from .linear import Linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "silu": nn.functional.silu,
}


class FeedForward(nn.Module):
    """activation(x·W₁ + b₁)·W₂ + b₂

    If `gated`, the activation takes a projection of its own, and multiplies x·W₁ + b₁.
    """

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        activation: str,
        dropout_rate: float,
        gated: bool = False,
        use_bias: bool = True,
    ) -> None:
        super().__init__()
        self.activation, self.gated = activation, gated
        self.expand = Linear(embed_dim, hidden_dim, use_bias)
        if gated:
            self.gate = Linear(embed_dim, hidden_dim, use_bias)
        self.dropout = Dropout(dropout_rate)
        self.contract = Linear(hidden_dim, embed_dim, use_bias)

    def forward(self, x: Tensor) -> Tensor:  # [..., embed]
        activate, hidden = ACTIVATIONS[self.activation], self.expand(x)
        hidden = activate(self.gate(x)) * hidden if self.gated else activate(hidden)
        return self.contract(self.dropout(hidden))
