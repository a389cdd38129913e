"""The network that each token passes through alone."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from flax_transformer.model.dropout import Dropout
from flax_transformer.model.linear import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": partial(nn.gelu, approximate=False),  # Flax defaults to tanh, PyTorch to erf
    "gelu_tanh": partial(nn.gelu, approximate=True),
    "silu": nn.silu,
}


class FeedForward(nn.Module):
    """activation(x·W₁ + b₁)·W₂ + b₂

    If `gated`, the activation takes a projection of its own, and multiplies x·W₁ + b₁.
    """

    embed_dim: int
    hidden_dim: int
    activation: str
    dropout_rate: float
    gated: bool = False
    use_bias: bool = True

    def setup(self) -> None:
        self.expand = Linear(self.hidden_dim, self.use_bias)
        if self.gated:
            self.gate = Linear(self.hidden_dim, self.use_bias)
        self.dropout = Dropout(self.dropout_rate)
        self.contract = Linear(self.embed_dim, self.use_bias)

    def __call__(self, x: Float[Array, "... embed"], train: bool) -> Float[Array, "... embed"]:
        activate, hidden = ACTIVATIONS[self.activation], self.expand(x)
        hidden = activate(self.gate(x)) * hidden if self.gated else activate(hidden)
        return self.contract(self.dropout(hidden, train))
