"""The network that each token passes through alone."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from flax_transformer.model.dropout import Dropout
from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.model.linear import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": partial(nn.gelu, approximate=False),  # Flax defaults to tanh, PyTorch to erf
    "silu": nn.silu,
}


class FeedForward(nn.Module):
    """activation(x·W₁ + b₁)·W₂ + b₂"""

    embed_dim: int
    hidden_dim: int
    activation: str
    dropout_rate: float
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        self.expand = Linear(self.hidden_dim, self.fast)
        self.dropout = Dropout(self.dropout_rate)
        self.contract = Linear(self.embed_dim, self.fast)

    def __call__(self, x: Float[Array, "... embed"], train: bool) -> Float[Array, "... embed"]:
        hidden = ACTIVATIONS[self.activation](self.expand(x))
        return self.contract(self.dropout(hidden, train))
